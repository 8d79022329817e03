"""What a code stands for: an integer, or a float of 8 or 4 bits, as the Open Compute Project defines those.

Either is read as a whole number of the format's smallest steps. The standard cannot read a float's bits, so
all of this is arithmetic, which is exact and which fuses.
"""

import math
from typing import Any, NamedTuple

from ...backends import array_namespace
from ...base.shapes import integer

INTEGERS = "int"


class _Float(NamedTuple):
    """A sign bit, an exponent and a mantissa."""

    bits: int
    mantissa: int
    #: The greatest code that is finite. Those above it are NaN, but for that of infinity.
    last: int
    infinity: int | None = None

    @property
    def top_exponent(self) -> int:
        return (self.last >> self.mantissa) - 1


_FLOATS = {"e4m3": _Float(8, 3, 0x7E), "e5m2": _Float(8, 2, 0x7B, 0x7C), "e2m1": _Float(4, 1, 0x7)}


def bits_of(bits: int | None, format: str) -> int:
    """Check a format and a width of code. The default width is the format's own, or 8."""
    if not isinstance(format, str) or format not in (INTEGERS, *_FLOATS):
        raise ValueError(f"format must be one of {[INTEGERS, *_FLOATS]}, got {format!r}")
    own = 8 if format == INTEGERS else _FLOATS[format].bits
    count = own if bits is None else integer(bits, "bits")
    if format != INTEGERS and count != own:
        raise ValueError(f"format {format!r} has {own} bits, got bits={count}")
    if count not in (8, 4, 2):
        raise ValueError(f"bits must be 8, 4 or 2, got {count}")
    return count


def steps_in_limit(bits: int, format: str) -> int:
    """Return the number of smallest steps in the greatest value, which stands for a block's limit."""
    if format == INTEGERS:
        return (1 << bits - 1) - 1
    float_ = _FLOATS[format]
    return float_.last - (float_.top_exponent << float_.mantissa) << float_.top_exponent


def _steps(x: Any, limits: Any, bits: int, format: str, clips: bool) -> Any:
    """Return ``x`` in smallest steps. A step would underflow for tiny limits, so it is never formed."""
    xp, most = array_namespace(x, limits), steps_in_limit(bits, format)
    # For floats, this leaves a power of two as the last factor. A scale that is one too then rounds nothing,
    # and the codes are those of a cast.
    unit = 1.0 if format == INTEGERS else math.frexp(most)[0]
    # The divisor stays normal, and so does its reciprocal, by which a compiler may multiply instead.
    factor = xp.where((limits > 1) | (limits == 0), 0.25, xp.full_like(limits, 2.0**32))
    divisors = limits * factor if unit == 1 else limits * factor / unit
    fractions = x * factor / xp.where(limits > 0, divisors, math.inf)
    return (xp.clip(fractions, -unit, unit) if clips else fractions) * (most / unit)


def encoded(x: Any, limits: Any, bits: int, format: str, clips: bool) -> Any:
    """Return the nearest codes as int8, with ties to even. Unless ``clips``, ``x`` is within its limits."""
    xp, steps = array_namespace(x, limits), _steps(x, limits, bits, format, clips)
    if format == INTEGERS:
        return xp.astype(xp.round(steps), xp.int8)
    float_, significands = _FLOATS[format], xp.abs(steps)
    # Bisect for the exponent. It starts at the code that says "negative", which is the sign bit of int8.
    codes = xp.astype(xp.signbit(steps), steps.dtype) * -(2.0 ** (bits - 1))
    for place in reversed(range(float_.top_exponent.bit_length())):
        shift = 1 << place
        large = significands >= 2.0 ** (float_.mantissa + shift)
        significands = xp.where(large, significands * 2.0**-shift, significands)
        codes = xp.where(large, codes + float(shift << float_.mantissa), codes)
    return xp.astype(codes + xp.round(significands), xp.int8)  # Rounding up carries into the exponent.


def decoded(codes: Any, bits: int, format: str, dtype: Any) -> Any:
    """Return the fractions of a limit that int8 codes stand for, in a dtype of at least 32 bits."""
    xp, most = array_namespace(codes), float(steps_in_limit(bits, format))
    # The minimum changes no value. It keeps a compiler from dividing the limits, which could underflow.
    if format == INTEGERS:
        return xp.minimum(xp.astype(codes, dtype) / most, 1.0)
    float_, magnitudes = _FLOATS[format], xp.astype(codes, xp.int32) & (1 << bits - 1) - 1
    exponents = xp.maximum(magnitudes >> float_.mantissa, 1) - 1
    significands = xp.astype(magnitudes - (exponents << float_.mantissa), dtype)
    fractions = xp.minimum(significands * xp.astype(1 << exponents, dtype) / most, 1.0)
    if float_.last < (1 << bits - 1) - 1:
        fractions = xp.where(magnitudes > float_.last, math.nan, fractions)
    if float_.infinity is not None:
        fractions = xp.where(magnitudes == float_.infinity, math.inf, fractions)
    return xp.where(codes < 0, -fractions, fractions)
