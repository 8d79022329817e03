"""Vector ``pow`` and ``hypot``. A power is within 1 ulp, and exact if the dtype holds it."""

import math

from ...base.dtypes import BITS
from ...primitives.special import polynomial
from .builder import Value, Variable
from .elementary import BIAS, EXP, LN2, MANTISSA, scaled, split_exponential, split_float, within_exp_range

# fmt: off
# (atanh(s) - s - s**3 / 3) / s**5 as a polynomial in s**2, for |s| <= 3 - 2 * sqrt(2).
_ATANH = {
    32: (0.20000076531151098, 0.14273525162847056, 0.11710264686691652),
    64: (0.20000000000001145, 0.1428571428504126, 0.11111111261560194, 0.09090892037690375,
         0.07693385633693706, 0.06628241335765651, 0.06599764424492814),
}
# fmt: on
_THIRD = {32: (0.3333333432674408, -9.934107481068821e-09), 64: (1 / 3, 1.850371707708594e-17)}


def _exact_product(a: Value, b: Value | float) -> tuple[Value, Value]:
    """Return ``a * b``, which no later sum contracts with, and its rounding error."""
    a, b = a.code.align(a, b)
    product = a.code.emit(f"fmul {a}, {b.ref}", a.dtype, a.lanes)
    return product, a.code.fma(a, b, -product)


def _exact_sum(larger: Value, smaller: Value) -> tuple[Value, Value]:
    total = larger + smaller
    return total, (larger - total) + smaller


def _half_logarithm(x: Value) -> tuple[Value, Value]:
    """Return ``log(x) / 2`` of a positive, finite ``x`` in two parts, with about 12 bits to spare."""
    code, bits = x.code, BITS[x.dtype]
    k, f = split_float(x)
    # log(1 + f) / 2 = atanh(s), whose first two terms are kept in two parts.
    inverse = f.like(1) / (f + 2)
    s, _ = _exact_product(f, inverse)
    s_low = code.fma(-s, f, code.fma(s, -2, f)) * inverse
    square, square_low = _exact_product(s, s)
    cube, cube_low = _exact_product(square, s)
    term, low = _exact_product(cube, _THIRD[bits][0])
    low += (square_low * s + cube_low) * (1 / 3)
    low += s_low * polynomial(square, (1, 1, 1))
    low += cube * polynomial(square, (_THIRD[bits][1], *_ATANH[bits]))
    series, series_low = _exact_sum(s, term)
    total, total_low = _exact_sum(k * (LN2[bits][0] / 2), series)
    return _exact_sum(total, k * (LN2[bits][1] / 2) + (low + series_low + total_low))


def _exponential(high: Value, low: Value) -> Value:
    """Return ``exp(high + low)``, with little error before the last rounding."""
    code, bits = high.code, BITS[high.dtype]
    bounded = within_exp_range(high)
    k, exponent, _ = split_exponential(bounded, 2 * BIAS[bits])
    r, r_low = _exact_sum(
        k * -LN2[bits][0] + bounded, k * -LN2[bits][1] + code.where(bounded.equals(high), low, 0)
    )
    head, tail = _exact_sum(r.like(1), r)
    return scaled(head + (r * r * polynomial(r, EXP[bits]) + (r_low * head + tail)), exponent)


def pow(x: Value, y: Value) -> Value:
    code, size = x.code, abs(x)
    high, low = _half_logarithm(size)
    high = code.where(size < math.inf, code.where(size > 0, high * 2, -math.inf), size)
    product, error = _exact_product(y, high)
    result = _exponential(product, low * (y + y) + error)
    fractional, even = _is_fractional(y), ~_is_fractional(y * 0.5)
    result = code.where(y.equals(0) | size.equals(1), 1, result)
    result = code.where(even | fractional, result, code.intrinsic("copysign", result, x))
    return code.where(fractional & (x < 0) & (size < math.inf), math.nan, result)


def _is_fractional(y: Value) -> Value:
    return y.code.intrinsic("trunc", y).differs(y)


def unsigned_pow(x: Value, y: Value) -> Value:
    """Square and multiply, wrapping on overflow."""
    code = x.code
    x, y = code.align(x, y)
    result, base, left = Variable(x.like(1)), Variable(x), Variable(y)
    going = Variable(code.constant(True, "bool"))
    with code.repeat(going):
        result.set(result.get() * code.where((left.get() & 1).equals(0), 1, base.get()))
        base.set(base.get() * base.get())
        left.set(left.get() >> 1)
        going.set(code.any(left.get().differs(0)))
    return result.get()


def hypot(a: Value, b: Value) -> Value:
    code, bits = a.code, BITS[a.dtype]
    a, b = code.align(abs(a), abs(b))
    # Scale by a power of two near the larger operand. It and its reciprocal are both normal.
    larger = code.at_most(
        code.at_least(code.at_least(a, b), 2.0 ** (1 - BIAS[bits])), 2.0 ** (BIAS[bits] - 1)
    )
    scale = larger.view(f"int{bits}") & -(1 << MANTISSA[bits])
    inverse = ((2 * BIAS[bits] << MANTISSA[bits]) - scale).view(a.dtype)
    p, q = a * inverse, b * inverse
    length = code.intrinsic("sqrt", p * p + q * q) * scale.view(a.dtype)
    return code.where(a.equals(math.inf) | b.equals(math.inf), math.inf, length)
