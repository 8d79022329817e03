"""Products with quantized weights, one tile at a time.

Many rows of activations share an expanded tile. A few are multiplied and summed instead, which fuses with the
decoding, so that the weights are floats only in registers.
"""

from __future__ import annotations

import functools
import itertools
import math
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
from .formats import INTEGERS, decoded, steps_in_limit
from .layout import Blocks

#: The most weights that are expanded at once, and the fewest outputs that they serve if there are as many.
_TILE, _OUTPUTS = 1 << 20, 16
#: Up to this many rows of activations, decoding the weights again for each is quicker than expanding them.
_FEW_ROWS = 4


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


def _values(codes: Any, place: Any, bits: int, format: str, dtype: Any) -> Any:
    """Return the codes at some place in each byte: integers as they are, floats as fractions of a limit."""
    xp = array_namespace(codes)
    if bits < 8:  # Shift the field to the top and back, which extends its sign.
        codes = (xp.astype(codes, xp.int32) << (32 - bits - bits * place)) >> (32 - bits)
    return xp.astype(codes, dtype) if format == INTEGERS else decoded(codes, bits, format, dtype)


def _weighted_sum(terms: Any, limits: Any, first: int, second: int) -> Any:
    """Sum ``terms * limits`` along two axes in turn, multiplying as late as possible."""
    xp = array_namespace(terms, limits)
    for axis in (first, second):
        if limits is not None and limits.shape[axis] != 1:
            terms, limits = terms * limits, None
        if terms.shape[axis] != 1:
            terms = xp.sum(terms, axis=axis, keepdims=True)
    return terms if limits is None else terms * limits


@op("real")
def _matvec(
    x: Array, limits: Operand, codes: Index, blocks: Blocks, bits: int, format: str, transpose: bool
) -> Array:
    """Multiply by a tile that `_is_regular`.

    The last four axes count the blocks of rows, the rows in one, the blocks of bytes, and the bytes in one.
    Where it can, the first sum runs across the bytes, so that they fill vectors with no shuffling.
    """
    xp, per_byte, count = array_namespace(x, limits, codes), 8 // bits, math.prod(x.shape[:-1])
    (down, across), (height, width) = blocks.counts, blocks.block
    # Blocks of one column give each place in a byte its own limit.
    own, across, width = (per_byte, across // per_byte, 1) if width == 1 else (1, across, width // per_byte)
    codes = xp.reshape(codes, (down, height, across, width))
    limits = xp.permute_dims(xp.reshape(limits, (down, 1, across, 1, own)), (4, 0, 1, 2, 3))
    if format == INTEGERS:  # There are far fewer inputs to divide than weights.
        x = x * (1 / steps_in_limit(bits, format))
    if transpose:
        inputs = xp.reshape(x, (count, 1, 1, across, width, per_byte))
        terms = [_values(codes, at, bits, format, x.dtype) * inputs[..., at] for at in range(per_byte)]
        if own == 1:
            terms = [functools.reduce(operator.add, terms)]
        sums = [_weighted_sum(each, limits[at, ...], -2, -1) for at, each in enumerate(terms)]
        y = functools.reduce(operator.add, sums)
    else:
        places = xp.reshape(xp.astype(xp.iota(codes, per_byte), xp.int32), (per_byte, 1, 1, 1, 1))
        inputs = xp.reshape(x, (count, 1, down, height, 1, 1))
        y = _weighted_sum(_values(codes, places, bits, format, x.dtype) * inputs, limits, -3, -4)
        y = xp.moveaxis(y, 1, -1)
    result: Array = xp.reshape(y, (*x.shape[:-1], blocks.shape[0 if transpose else 1]))
    return result


def _is_regular(blocks: Blocks, per_byte: int) -> bool:
    """Whether a tile holds whole bytes, and its blocks are single columns or hold whole bytes too."""
    (rows, columns), width = blocks.shape, blocks.block[1]
    return rows * columns > 0 and columns % per_byte == 0 and (width == 1 or width % per_byte == 0)


def _spans(size: int, block: int, most: int) -> Iterator[slice]:
    """Cut an axis into spans, each of which holds whole blocks of one size or lies within one."""
    most = most - most % 64 or most  # whole bytes and vectors
    whole = max(block, most - most % block)
    starts = sorted({*range(0, size, whole), size - size % block} - {size}) or [0]
    for first, last in itertools.pairwise([*starts, size]):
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
    few = 0 < math.prod(x.shape[:-1]) <= _FEW_ROWS and not backend.lazy and backend.jit is None

    def tile(inner: slice, outer: slice) -> Any:
        rows, columns = (outer, inner) if transpose else (inner, outer)
        shape: Shape = (rows.stop - rows.start, columns.stop - columns.start)
        blocks, skip = Blocks.of(shape, None, w.block), columns.start % per_byte
        arrays = (
            x if inner == slice(0, k) else x[..., inner],
            limits[_coarser(rows, w.block[0]), _coarser(columns, w.block[1])],
            codes[rows, _coarser(columns, per_byte)],
        )
        if few and not skip and _is_regular(blocks, per_byte):
            return _matvec(*arrays, blocks, w.bits, w.format, transpose)
        return _matmul(*arrays, blocks, w.bits, w.format, skip, transpose)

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
    them. For up to four rows of ``x``, the CPU's kernels decode them in registers.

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
