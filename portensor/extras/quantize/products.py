"""Products with quantized weights, which are expanded one tile at a time."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import Any

from ...backends import Array, Index, Operand, Shape, array_namespace, backend_of
from ...base.containers import refuse_containers
from ...base.shapes import check_expands
from ...core.shape import concatenate
from ...dispatch import named, op, promoted
from .array import QuantizedArray, check_quantized
from .converting import expanded
from .layout import Blocks

#: The most weights that are expanded at once, and the fewest outputs that they serve if there are as many.
_TILE, _OUTPUTS = 1 << 20, 16


@op("real")
def _matmul(
    x: Array,
    limits: Operand,
    codes: Index,
    blocks: Blocks,
    bits: int,
    format: str,
    skip: int,
    transpose: bool,
) -> Array:
    xp, w = array_namespace(x, limits, codes), expanded(limits, codes, blocks, bits, format, skip)
    return xp.matmul(x, xp.matrix_transpose(w) if transpose else w)


def _spans(size: int, block: int, most: int) -> Iterator[slice]:
    """Cut an axis into spans, each of which holds whole blocks or lies within one."""
    whole = max(block, most - most % block)
    for first in range(0, max(size, 1), whole):
        last = min(first + whole, size)
        for start in range(first, max(last, 1), most):
            yield slice(start, min(start + most, last))


def _coarser(span: slice, unit: int) -> slice:
    return slice(span.start // unit, -(-span.stop // unit))


def _product(x: Any, w: QuantizedArray, bias: Any, transpose: bool) -> Any:
    given = {"x": x, "w": w.limits} | ({} if bias is None else {"bias": bias})
    x, limits, *biases, codes = promoted("real", given, codes=w.codes)
    if w.ndim != 2 or not x.ndim or x.shape[-1] != w.shape[int(transpose)]:
        raise ValueError(
            f"x is {tuple(x.shape)} and the weights are {w.shape}, but they must be (..., k) and "
            + ("(n, k)" if transpose else "(k, n)")
        )
    order, per_byte = slice(None, None, -1 if transpose else 1), 8 // w.bits
    (k, n), (k_block, n_block) = w.shape[order], w.block[order]
    for each in biases:
        check_expands("bias", tuple(each.shape), (*x.shape[:-1], n))
    backend, dtype = backend_of(x), x.dtype
    working = backend.dtypes[backend.arithmetic_dtype(backend.dtype_name(dtype))]
    x = _cast(x, working)  # so that halves are rounded once

    def tile(inner: slice, outer: slice) -> Any:
        rows, columns = (outer, inner) if transpose else (inner, outer)
        shape: Shape = (rows.stop - rows.start, columns.stop - columns.start)
        return _matmul(
            x if inner == slice(0, k) else x[..., inner],
            limits[_coarser(rows, w.block[0]), _coarser(columns, w.block[1])],
            codes[rows, _coarser(columns, per_byte)],
            Blocks.of(shape, None, w.block),
            w.bits,
            w.format,
            columns.start % per_byte,
            transpose,
        )

    depth = max(1, min(k, _TILE // max(1, min(n, _OUTPUTS))))
    parts = [
        functools.reduce(operator.add, (tile(inner, outer) for inner in _spans(k, k_block, depth)))
        for outer in _spans(n, n_block, _TILE // depth)
    ]
    product = concatenate(parts, -1) if len(parts) > 1 else parts[0]
    return _cast(product + biases[0] if biases else product, dtype)


def _cast(x: Any, dtype: Any) -> Any:
    return x if x.dtype == dtype else array_namespace(x).astype(x, dtype)


@named
def matmul(x: Array, w: QuantizedArray, *, transpose_w: bool = False) -> Array:
    """Multiply by a quantized matrix, without expanding the whole of it. So does ``x @ w``.

    Computes ``x @ dequantize(w)``, with at most ``2**20`` weights expanded at a time. ``x`` and the limits of
    ``w`` have gradients. Where ops are fused, a backward pass expands the weights again instead of keeping
    them.

    Parameters
    ----------
    x : real array
        Of shape ``(..., k)``.
    w : QuantizedArray
        Of shape ``(k, n)``.
    transpose_w : bool
        Whether ``w`` is ``(n, k)`` instead, as the weight of `nn.linear` is.

    Examples
    --------
    >>> w = pt.quantize.quantize(np.asarray([[7.0, 0.0], [1.0, -2.0]]), bits=4)
    >>> pt.quantize.matmul(np.asarray([1.0, 10.0]), w)
    array([ 17., -20.])
    """
    refuse_containers(x=x)
    check_quantized("w", w)
    result: Array = _product(x, w, None, bool(transpose_w))
    return result


def _linear(x: Any, weight: Any, bias: Any) -> Any:
    refuse_containers(x=x, bias=bias)
    return _product(x, weight, bias, True)


QuantizedArray.hooks.update({"@": matmul, "linear": _linear})
