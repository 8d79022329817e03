"""Vector ``exp``, ``log`` and their relatives, within 4 ulp over the whole range of float32 and float64.

They need no maths library, and only ``remainder`` has a branch.
``tools/fit_polynomials.py`` fits the coefficients.
"""

import math

from ...base.dtypes import BITS
from ...primitives.special import polynomial
from .builder import Value, Variable

# fmt: off
# (exp(r) - 1 - r) / r**2, for |r| <= ln(2) / 2.
_EXP = {
    32: (0.49999998179938643, 0.16666543530349875, 0.041667189740806035, 0.00836653634976171,
         0.0013883391985941079),
    64: (0.5, 0.16666666666666677, 0.04166666666666651, 0.008333333333321648, 0.0013888888888961527,
         0.0001984126988608771, 2.4801587174825663e-05, 2.7557244239523644e-06, 2.7557400210989314e-07,
         2.5109029688631856e-08, 2.087621990432235e-09),
}
# One term fewer is enough where 1 is added.
_EXP_BESIDE_ONE = {
    32: (0.4999923005941714, 0.16667124154246665, 0.04189030823870295, 0.008311885775349323),
    64: _EXP[64],
}
# (2 * atanh(s) / s - 2) / s**2 as a polynomial in s**2, for |s| <= 3 - 2 * sqrt(2).
_LOG = {
    32: (0.6666677691638399, 0.3997746792094947, 0.2987394350045097),
    64: (0.6666666666666735, 0.39999999999407304, 0.28571428744176214, 0.22222198374623886,
         0.18183575398952426, 0.15313748730680454, 0.14799147851174665),
}
# fmt: on
_MANTISSA = {32: 23, 64: 52}
_BIAS = {32: 127, 64: 1023}
_SQRT_HALF_BITS = {32: 0x3F3504F3, 64: 0x3FE6A09E667F3BCD}
# ln(2) in two parts. The first is short, so that its product with an exponent is exact.
_LN2 = {32: (0.693359375, -2.1219444005469057e-4), 64: (0.6931471803691238, 1.9082149292705877e-10)}


def _split_exponential(x: Value, offset: int) -> tuple[Value, Value, Value]:
    """Write ``x`` as ``k * ln(2) + r``. Return ``k``, an integer that ends in ``k + offset``, and ``r``."""
    bits = BITS[x.dtype]
    # Adding this much rounds to a whole number, which is left in the low bits.
    shifter = 1.5 * 2 ** _MANTISSA[bits] + offset
    shifted = x * (1 / math.log(2)) + shifter
    k = shifted - shifter
    return k, shifted.view(f"uint{bits}"), k * -_LN2[bits][1] + (k * -_LN2[bits][0] + x)


def _power_of_two(biased: Value, dtype: str) -> Value:
    return (biased << _MANTISSA[BITS[dtype]]).view(dtype)


def _near_one(r: Value) -> Value:
    """Return ``exp(r)`` for a reduced argument."""
    result: Value = polynomial(r, (1, 1, *_EXP_BESIDE_ONE[BITS[r.dtype]]))
    return result


def exp(x: Value) -> Value:
    code, bits = x.code, BITS[x.dtype]
    bias = _BIAS[bits]
    # At the lower bound both scale factors are zero, which spares masked logits a slow underflow.
    x = code.at_most(code.at_least(x, -2 * bias * math.log(2)), (bias + 2) * math.log(2))
    _, exponent, r = _split_exponential(x, 2 * bias)
    # Scaling in two halves reaches the subnormals and infinity with one rounding.
    half = exponent >> 1
    return _near_one(r) * _power_of_two(half, x.dtype) * _power_of_two(exponent - half, x.dtype)


def exp_of_negative(x: Value) -> Value:
    """Return ``exp(x)`` for an ``x`` from 0 down to just past where that underflows. NaN gives any number."""
    bits = BITS[x.dtype]
    _, exponent, r = _split_exponential(x, 80)
    scaled = _near_one(r).view(exponent.dtype) + (exponent << _MANTISSA[bits])
    return scaled.view(x.dtype) * 2.0**-80


def _expm1_within_range(x: Value) -> Value:
    bits = BITS[x.dtype]
    k, exponent, r = _split_exponential(x, _BIAS[bits] - 1)
    rest = polynomial(r, _EXP[bits]) * (r * r) + r
    half_scale = _power_of_two(exponent, x.dtype)  # the whole scale may overflow where the result does not
    return x.code.where(k.equals(0), rest, (half_scale * rest + (half_scale - 0.5)) * 2)


def expm1(x: Value) -> Value:
    code = x.code
    overflow = (_BIAS[BITS[x.dtype]] + 1.25) * math.log(2)
    return code.intrinsic("copysign", _expm1_within_range(code.at_most(code.at_least(x, -50), overflow)), x)


def tanh(x: Value) -> Value:
    code = x.code
    grown = _expm1_within_range(code.at_most(code.intrinsic("fabs", x), 20) * 2)
    return code.intrinsic("copysign", grown / (grown + 2), x)


def _exponent(raw: Value, dtype: str) -> tuple[Value, Value]:
    """Write a normal number's bits as ``2**k * m`` with ``m`` near 1. Return ``k``, and its bits in place."""
    bits = BITS[dtype]
    exponent = (raw - _SQRT_HALF_BITS[bits]) >> _MANTISSA[bits]
    k = (exponent if bits == 32 else exponent.convert("trunc", "int32")).convert("sitofp", dtype)
    return k, exponent << _MANTISSA[bits]


def _log_near_one(f: Value) -> Value:
    """Return ``log(1 + f)`` for a reduced argument."""
    s = f / (f + 2)
    # log(1 + f) = 2 * atanh(s), and 2 * s = f - s * f, in which the leading term has no rounding error.
    result: Value = f - s * (f - s * s * polynomial(s * s, _LOG[BITS[f.dtype]]))
    return result


def _split_logarithm(x: Value) -> tuple[Value, Value]:
    """Write a positive, finite ``x`` as ``2**k * m`` with ``m`` near 1. Return ``k`` and ``log(m)``."""
    code, bits = x.code, BITS[x.dtype]
    mantissa = _MANTISSA[bits]
    subnormal = x < 2.0 ** (1 - _BIAS[bits])
    raw = code.where(subnormal, x * 2.0**mantissa, x).view(f"int{bits}")
    k, in_place = _exponent(raw, x.dtype)
    return k - code.where(subnormal, x.like(mantissa), 0), _log_near_one((raw - in_place).view(x.dtype) - 1)


def _joined_logarithm(k: Value, rest: Value) -> Value:
    high, low = _LN2[BITS[k.dtype]]
    return k * high + (k * low + rest)


def _with_special_logarithms(x: Value, ordinary: Value) -> Value:
    code = x.code
    outside = code.where(x.equals(0), x.like(-math.inf), math.nan)
    return code.where(x > 0, code.where(x < math.inf, ordinary, x), outside)


def log(x: Value) -> Value:
    return _with_special_logarithms(x, _joined_logarithm(*_split_logarithm(x)))


def log2(x: Value) -> Value:
    k, rest = _split_logarithm(x)
    return _with_special_logarithms(x, rest * (1 / math.log(2)) + k)


def log1p(x: Value) -> Value:
    code, bits = x.code, BITS[x.dtype]
    rounded = x + 1
    tiny = rounded.equals(1)  # Its square could underflow, which is slow.
    k, in_place = _exponent(rounded.view(f"int{bits}"), x.dtype)
    # Only k comes from the rounded sum, so no digit of x is lost. The bits of 2**-k itself may not exist.
    scale = (in_place.like((_BIAS[bits] + 2) << _MANTISSA[bits]) - in_place).view(x.dtype) * 0.25
    rest = _log_near_one(code.where(tiny, 0, x) * scale + (scale - 1))
    return code.where(tiny, x, _with_special_logarithms(rounded, _joined_logarithm(k, rest)))


def _any(condition: Value) -> Value:
    if not condition.lanes:
        return condition
    return condition.code.call(f"llvm.vector.reduce.or.v{condition.lanes}i1", [condition], "bool")


def remainder(a: Value, b: Value) -> Value:
    """Return ``a % b`` as Python does, by long division. Each step is exact, and one is mostly enough."""
    code, digits, integer = a.code, _MANTISSA[BITS[a.dtype]], f"int{BITS[a.dtype]}"
    a, b = code.align(a, b)
    size, divisor = code.intrinsic("fabs", a), code.intrinsic("fabs", b)
    defined = (size < math.inf) & (divisor > 0)
    rest = Variable(code.where(defined, size, math.nan))
    normal = code.where(divisor.view(integer) < 1 << digits, divisor * 2.0**digits, divisor)
    fraction = normal.view(integer) & (1 << digits) - 1
    going = Variable(_any(rest.get() >= divisor))
    with code.repeat(going):
        # The divisor times a power of two, such that the quotient is a whole number that a float holds.
        left = rest.get()
        scaled = (left.view(integer) & -(1 << digits)) - ((digits - 2) << digits) + fraction
        step = code.where(left >= normal, code.at_least(scaled, normal.view(integer)).view(a.dtype), divisor)
        less = code.intrinsic("fma", -code.intrinsic("floor", left / step), step, left)
        rest.set(code.where(left >= divisor, code.where(less < 0, less + step, less), left))
        going.set(_any(rest.get() >= divisor))
    signed = code.intrinsic("copysign", rest.get(), a)
    opposed = ((a < 0) ^ (b < 0)) & signed.differs(0)
    return code.where(opposed, signed + b, code.intrinsic("copysign", signed, b))
