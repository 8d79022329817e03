"""Products with quantized weights.

The weights are an elementwise function of the codes and the limits, so decoding is the prologue of a product.
"""

from __future__ import annotations

import math
from typing import Any

from ...backends import Array, Index, Operand, array_namespace, backend_of
from ...base.containers import refuse_containers
from ...base.shapes import check_expands
from ...dispatch import named, op, promoted
from .array import QuantizedArray, check_quantized
from .converting import expanded
from .formats import INTEGERS, decoded, steps_in_limit
from .layout import Blocks, extended

#: Up to this many rows of activations, decoding the weights again for each is quicker than packing them.
_FEW_ROWS = 3


def _values(codes: Any, place: Any, bits: int, format: str, dtype: Any) -> Any:
    """Return the codes at some place in each byte: integers as they are, floats as fractions of a limit."""
    xp = array_namespace(codes)
    if bits < 8:  # Shift the field to the top and back, which extends its sign.
        codes = (xp.astype(codes, xp.int32) << (32 - bits - bits * place)) >> (32 - bits)
    return xp.astype(codes, dtype) if format == INTEGERS else decoded(codes, bits, format, dtype)


def _few_rows(inputs: Any, values: Any, limits: Any) -> Any:
    """Multiply rows by weights whose own rows are the terms. The limits come in as late as they can."""
    xp = array_namespace(inputs, values, limits)
    terms = xp.moveaxis(values, -1, 0) * inputs[:, None, :, :, None, None]
    limits = xp.moveaxis(limits, -1, 0)
    sums = xp.sum(xp.sum(terms, axis=-3, keepdims=True) * limits, axis=(-4, -3))
    return xp.moveaxis(sums, 1, -1)


def _in_blocks(
    x: Any, limits: Any, codes: Any, blocks: Blocks, bits: int, format: str, transpose: bool
) -> Any:
    """Multiply by weights whose blocks are single columns, or hold whole bytes.

    Their axes count the blocks of rows, the rows in one, the blocks of bytes, the bytes in one, and the
    places in a byte. Short blocks at the ends are filled with zeros.
    """
    xp, per_byte, count = array_namespace(x, limits, codes), 8 // bits, math.prod(x.shape[:-1])
    (down, across), (height, width) = blocks.counts, blocks.block
    # Blocks of one column give each place in a byte its own limit.
    own, across, width = (per_byte, codes.shape[1], 1) if width == 1 else (1, across, -(-width // per_byte))
    codes = xp.reshape(extended(codes, (down * height, across * width)), (down, height, across, width))
    limits = xp.reshape(extended(limits, (down, across * own)), (down, 1, across, 1, own))
    sides = [(down, height), (across, width, per_byte)]
    inner, outer = sides[::-1] if transpose else sides
    inputs = xp.reshape(extended(x, (*x.shape[:-1], math.prod(inner))), (count, *inner))
    places = xp.astype(xp.iota(codes, per_byte), xp.int32) if bits < 8 else 0
    values = _values(codes[..., None], places, bits, format, x.dtype)
    if format == INTEGERS:  # There are far fewer inputs to divide than weights.
        inputs = inputs * (1 / steps_in_limit(bits, format))
    if count <= _FEW_ROWS and not transpose and backend_of(x).jit is None:
        y = _few_rows(inputs, values, limits)
    else:
        labels = ("nabp", "dhabp", "ndh") if transpose else ("ndh", "dhabp", "nabp")
        y = xp.contract(inputs, values * limits, labels)
    y = xp.reshape(y, (*x.shape[:-1], math.prod(outer)))
    size = blocks.shape[0 if transpose else 1]
    return y if y.shape[-1] == size else y[..., :size]


@op("real", fuse_from=1 << 14)
def _matmul(
    x: Array,
    limits: Operand,
    codes: Index,
    blocks: Blocks,
    bits: int,
    format: str,
    transpose: bool,
    bias: Operand | None = None,
) -> Array:
    xp, width = array_namespace(x, limits, codes), blocks.block[1]
    whole_bytes = width in (1, blocks.shape[1]) or width * bits % 8 == 0
    if whole_bytes and math.prod(x.shape) * math.prod(blocks.shape) and not backend_of(x).lazy:
        y = _in_blocks(x, limits, codes, blocks, bits, format, transpose)
    else:
        w = expanded(limits, codes, blocks, bits, format)
        y = xp.matmul(x, xp.matrix_transpose(w) if transpose else w)
    result: Array = y if bias is None else y + bias
    return result


def _product(x: Any, w: QuantizedArray, bias: Any, transpose: bool) -> Any:
    given = {"x": x, "w": w.limits} | ({} if bias is None else {"bias": bias})
    x, limits, *biases, codes = promoted("real", given, codes=w.codes)
    if w.ndim != 2 or not x.ndim or x.shape[-1] != w.shape[int(transpose)]:
        raise ValueError(
            f"x is {tuple(x.shape)} and the weights are {w.shape}, but they must be (..., k) and "
            + ("(n, k)" if transpose else "(k, n)")
        )
    for each in biases:
        check_expands("bias", tuple(each.shape), (*x.shape[:-1], w.shape[not transpose]))
    blocks = Blocks.of(w.shape, None, w.block)
    return _matmul(x, limits, codes, blocks, w.bits, w.format, transpose, *biases)


@named
def matmul(x: Array, w: QuantizedArray, *, transpose_w: bool = False) -> Array:
    """Multiply by a quantized matrix. So does ``x @ w``.

    Computes ``x @ dequantize(w)``. The CPU's kernels decode the weights as they multiply them, in both
    directions, so the whole matrix is never expanded. ``x`` and the limits of ``w`` have gradients.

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
