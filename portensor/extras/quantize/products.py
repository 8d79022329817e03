"""Products with quantized weights, which are expanded one slab at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from ...backends import Array, Index, Operand, Shape, array_namespace
from ...backends.gathering import resized
from ...backends.ordering import span
from ...backends.shapes import check_expands
from ...core.shape import concatenate
from ...dispatch import beside, named, op
from .array import QuantizedArray, check_quantized
from .converting import expanded
from .layout import Blocks

#: About how many weights are expanded at once.
_SLAB = 1 << 20


@op("real", recomputes=True)
def _matmul(
    x: Array, limits: Operand, codes: Index, shape: Shape, bits: int, block: Shape, transpose: bool
) -> Array:
    xp, w = array_namespace(x, limits, codes), expanded(limits, codes, Blocks.of(shape, None, block), bits)
    return xp.matmul(x, xp.matrix_transpose(w) if transpose else w)


def _slabs(w: QuantizedArray, axis: int) -> Iterator[tuple[Any, Any, Shape]]:
    """Yield the limits, codes and shape of slabs along an axis. Each has whole bytes, and whole blocks or part of one."""
    size, block, per_byte = w.shape[axis], w.block[axis], 8 // w.bits if axis else 1
    step = max(1, _SLAB // max(1, w.shape[1 - axis]))
    unit = math.lcm(block, per_byte) if block < size else per_byte
    step = max(unit, step - step % unit)
    for start in range(0, max(size, 1), step):
        stop = min(start + step, size)
        limits, codes = (
            x[(*span(axis, start // each, -(-stop // each)), ...)]
            for x, each in ((w.limits, block), (w.codes, per_byte))
        )
        yield limits, codes, resized(w.shape, axis, stop - start)


@named
def matmul(x: Array, w: QuantizedArray, *, transpose_w: bool = False) -> Array:
    """Multiply by a quantized matrix, without expanding the whole of it.

    Computes ``x @ dequantize(w)``, about a million weights at a time. A backward pass expands them again, so
    it keeps none either. ``x`` and the limits of ``w`` have gradients.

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
    check_quantized("w", w)
    x, _ = beside("real", {"x": x, "w": w.limits})
    if w.ndim != 2 or not x.ndim or x.shape[-1] != w.shape[bool(transpose_w)]:
        raise ValueError(
            f"x is {tuple(x.shape)} and the weights are {w.shape}, but they must be (..., k) and "
            + ("(n, k)" if transpose_w else "(k, n)")
        )
    parts = [_matmul(x, *slab, w.bits, w.block, bool(transpose_w)) for slab in _slabs(w, int(not transpose_w))]
    return concatenate(parts, -1) if len(parts) > 1 else parts[0]


def _linear(x: Any, weight: Any, bias: Any) -> Any:
    for name, each in (("x", x), ("bias", bias)):
        if isinstance(each, QuantizedArray):
            each.refuse(name)
    if bias is None:
        return matmul(x, weight, transpose_w=True)
    x, _, bias = beside("real", {"x": x, "weight": weight.limits, "bias": bias})
    product = matmul(x, weight, transpose_w=True)
    check_expands("bias", tuple(bias.shape), tuple(product.shape))
    return product + bias


QuantizedArray.hooks["linear"] = _linear
