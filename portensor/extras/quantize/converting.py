"""From floats to codes, and back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...backends import Array, Index, Operand, Shape, array_namespace, backend_of
from ...base.shapes import check_expands
from ...dispatch import named, op, promoted
from .array import QuantizedArray, check_quantized
from .formats import INTEGERS, bits_of, decoded, encoded
from .layout import Blocks, packed, unpacked


def _greatest(x: Any, blocks: Blocks) -> Any:
    """Return the greatest magnitude in each block, in the shape that `Blocks.spread` gives."""
    xp = array_namespace(x)
    return xp.max(xp.abs(x), axis=blocks.within, keepdims=True) if blocks.within else xp.abs(x)


@op("real")
def _calibrate(x: Array, blocks: Blocks) -> Array:
    return array_namespace(x).reshape(_greatest(blocks.split(x), blocks), blocks.counts)


def _finite(limits: Any, found: Any) -> Any:
    xp = array_namespace(limits, found)
    return xp.checked(limits, xp.isfinite(found), "x holds NaN or infinity, which no code stands for")


def _limits_of(x: Any, blocks: Blocks, chosen: Any = None) -> Any:
    """Return the limits that were ``chosen``, or else found. On Dask, all that uses them checks ``x`` too."""
    found = limits = _calibrate(x, blocks)
    if chosen is not None:
        xp = array_namespace(found, chosen)
        check_expands("limits", tuple(chosen.shape), blocks.counts, "the number of blocks")
        limits = xp.chunk_like(xp.astype(xp.broadcast_to(chosen, blocks.counts), chosen.dtype), found)
        valid = xp.isfinite(limits) & (limits >= 0)
        limits = xp.checked(limits, valid, "limits must be finite and not negative")
    return _finite(limits, found)


@named
def calibrate(x: Array, *, axis: int | None = None, block: int | Sequence[int] | None = None) -> Array:
    """Find the limits that `quantize` would use: the greatest magnitude in each block.

    The result has the rank of ``x``, or at least 1, and counts the blocks along each axis. By default the
    whole of ``x`` is one block. NaN or infinity is a ``ValueError`` wherever values can be read; on Dask, at
    compute time.

    Parameters
    ----------
    x : real array
    axis : int, optional
        Give each index along this axis a limit of its own.
    block : int or tuple of int, optional
        Or give one to each run of this length along the last axis, or to each tile of this shape along the
        last axes. Blocks at the end may be short.

    Examples
    --------
    >>> pt.quantize.calibrate(np.asarray([[1.0, -4.0, 2.0], [0.0, 0.0, -3.0]]), block=2)
    array([[4., 2.],
           [0., 3.]])
    """
    (x,) = promoted("real", {"x": x})
    result: Array = _limits_of(x, Blocks.of(x.shape, axis, block))
    return result


def at_least_float32(x: Any) -> Any:
    """Return halves as float32, and other floats as they are."""
    xp = array_namespace(x)
    return xp.astype(x, xp.float32) if xp.finfo(x.dtype).bits < 32 else x


def _codes(x: Any, split: Any, limits: Any, blocks: Blocks, bits: int, format: str, clips: bool) -> Any:
    xp = array_namespace(x, limits)
    codes = blocks.joined(encoded(split, limits, bits, format, clips))
    return packed(xp.chunk_like(codes, x) if x.ndim else codes, bits)


# These two are "ordered" so that the decorator leaves their results' dtypes alone.
@op("ordered")
def _quantize(x: Array, limits: Operand, blocks: Blocks, bits: int, format: str) -> Array:
    split, spread = at_least_float32(blocks.split(x)), at_least_float32(blocks.spread(limits))
    result: Array = _codes(x, split, spread, blocks, bits, format, True)
    return result


@op("ordered")
def _in_one_pass(x: Array, blocks: Blocks, bits: int, format: str) -> tuple[Array, Array]:
    xp, split = array_namespace(x), at_least_float32(blocks.split(x))
    limits = _greatest(split, blocks)
    codes = _codes(x, split, limits, blocks, bits, format, False)
    return xp.reshape(xp.astype(limits, x.dtype, copy=False), blocks.counts), codes


@named
def quantize(
    x: Operand,
    bits: int | None = None,
    *,
    format: str = INTEGERS,
    axis: int | None = None,
    block: int | Sequence[int] | None = None,
    limits: Operand | None = None,
) -> QuantizedArray:
    """Round values to signed codes of a few bits, with a limit for each block.

    A code is ``round(x / limit * n)``, where ``n`` is 127, 7 or 1, and ties go to even. `dequantize` then
    gives each value back within ``limit * (0.5 / n + 2 * eps)``, plus the dtype's smallest subnormal number
    (its smallest normal one, on a backend that flushes those). Zeros and limits come back exactly. NaN or
    infinity is a ``ValueError``, as in `calibrate`.

    In a floating format, a code is the float nearest to ``x / limit * n``, where ``n`` is the greatest one:
    448, 57344 or 6. The [guide](compressed.md#floating-formats) has their error bounds.

    Parameters
    ----------
    x : real array
    bits : {8, 4, 2}, optional
        By default 8, or the width of a floating format. Codes of 4 and 2 bits are packed, two and four to a
        byte.
    format : {"int", "e4m3", "e5m2", "e2m1"}
        Integers, or floats with so many bits of exponent and of mantissa.
    axis, block : optional
        As in `calibrate`.
    limits : array, optional
        Finite and not negative, in place of those of `calibrate`, to whose shape they broadcast. Values
        beyond them are clipped.

    Examples
    --------
    >>> q = pt.quantize.quantize(np.asarray([0.7, -0.1, 0.22]), bits=4)
    >>> q.codes, pt.quantize.dequantize(q)
    (array([247,   2], dtype=uint8), array([ 0.7, -0.1,  0.2]))
    >>> pt.quantize.dequantize(pt.quantize.quantize(np.asarray([6.0, -4.9, 0.6]), format="e2m1"))
    array([ 6. , -4. ,  0.5])
    """
    x, *given = promoted("real", {"x": x} | ({} if limits is None else {"limits": limits}))
    bits, blocks = bits_of(bits, format), Blocks.of(x.shape, axis, block)
    if given or backend_of(x).lazy:  # Lazy codes must follow from checked limits, or nothing would raise.
        limits = _limits_of(x, blocks, *given)
        codes = _quantize(x, limits, blocks, bits, format)
    else:
        limits, codes = _in_one_pass(x, blocks, bits, format)
        limits = _finite(limits, limits)
    return QuantizedArray.unchecked(
        limits=limits, codes=codes, shape=tuple(x.shape), bits=bits, block=blocks.block, format=format
    )


def scaled(limits: Any, signed: Any, blocks: Blocks, bits: int, format: str) -> Any:
    """Return the values that unpacked codes stand for."""
    fractions = decoded(blocks.split(signed), bits, format, limits.dtype)
    return array_namespace(limits, signed).chunk_like(
        blocks.joined(fractions * blocks.spread(limits)), signed
    )


def expanded(limits: Any, codes: Index, blocks: Blocks, bits: int, format: str) -> Any:
    """Return the values that codes stand for."""
    return scaled(limits, unpacked(codes, bits, blocks.shape[-1]), blocks, bits, format)


@op("real")
def _dequantize(limits: Array, codes: Index, shape: Shape, blocks: Blocks, bits: int, format: str) -> Array:
    values: Array = expanded(limits, codes, blocks, bits, format)
    return values if shape else array_namespace(values).reshape(values, ())


@named
def dequantize(q: QuantizedArray) -> Any:
    """Return the array that a quantized one stands for, in the dtype of its limits.

    Examples
    --------
    >>> pt.quantize.dequantize(pt.quantize.quantize(np.asarray([3.0, -2.0, 1.0]), bits=2))
    array([ 3., -3.,  0.])
    """
    check_quantized("q", q)
    return _dequantize(q.limits, q.codes, q.shape, Blocks.of(q.shape, None, q.block), q.bits, q.format)
