"""The functions of floats that give the same bits as NumPy's: ``%``, ``//`` and ``nextafter``."""

import math

from ...base.dtypes import BITS
from .builder import Value, Variable
from .elementary import MANTISSA


def _truncated_remainder(a: Value, b: Value) -> Value:
    """Return C's ``fmod(a, b)``, by long division. Each step is exact, and one is mostly enough."""
    code, digits, integer = a.code, MANTISSA[BITS[a.dtype]], f"int{BITS[a.dtype]}"
    a, b = code.align(a, b)
    size, divisor = abs(a), abs(b)
    defined = (size < math.inf) & (divisor > 0)
    rest = Variable(code.where(defined, size, math.nan))
    normal = code.where(divisor.view(integer) < 1 << digits, divisor * 2.0**digits, divisor)
    fraction = normal.view(integer) & (1 << digits) - 1
    going = Variable(code.any(rest.get() >= divisor))
    with code.repeat(going):
        # The divisor times a power of two, such that the quotient is a whole number that a float holds.
        left = rest.get()
        scaled = (left.view(integer) & -(1 << digits)) - ((digits - 2) << digits) + fraction
        step = code.where(left >= normal, code.at_least(scaled, normal.view(integer)).view(a.dtype), divisor)
        less = code.fma(-code.intrinsic("floor", left / step), step, left)
        rest.set(code.where(left >= divisor, code.where(less < 0, less + step, less), left))
        going.set(code.any(rest.get() >= divisor))
    return code.intrinsic("copysign", rest.get(), a)


def _opposed(rest: Value, b: Value) -> Value:
    return ((rest < 0) ^ (b < 0)) & rest.differs(0)


def remainder(a: Value, b: Value) -> Value:
    rest = _truncated_remainder(a, b)
    return a.code.where(_opposed(rest, b), rest + b, a.code.intrinsic("copysign", rest, b))


def floor_divide(a: Value, b: Value) -> Value:
    code, rest = a.code, _truncated_remainder(a, b)
    near = (a - rest) / b  # a whole number, but for rounding
    near = code.where(_opposed(rest, b), near - 1, near)
    whole = code.intrinsic("floor", near)
    whole = code.where(near - whole > 0.5, whole + 1, whole)
    return code.where(b.equals(0), a / b, code.intrinsic("copysign", whole, a / b))


def nextafter(a: Value, b: Value) -> Value:
    code = a.code
    a, b = code.align(a, b)
    raw = code.where(a.equals(0), code.intrinsic("copysign", a, b), a).view(f"int{BITS[a.dtype]}")
    moved = code.where((a < b) ^ (raw < 0), raw + 1, raw - 1).view(a.dtype)
    return code.where((a < b) | (a > b), moved, code.where(a.equals(b), b, math.nan))
