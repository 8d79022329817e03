"""Vector ``exp``, ``log`` and their relatives, within 4 ulp over the whole range of float32 and float64.

They need no maths library and have no branches. ``tools/fit_polynomials.py`` fits the coefficients.
"""

import math
from collections.abc import Sequence

from ...base.dtypes import BITS
from ...primitives.special import polynomial
from .builder import Value

# fmt: off
# (exp(r) - 1 - r) / r**2, for |r| <= ln(2) / 2.
EXP = {
    32: (0.49999998179938643, 0.16666543530349875, 0.041667189740806035, 0.00836653634976171,
         0.0013883391985941079),
    64: (0.5, 0.16666666666666677, 0.04166666666666651, 0.008333333333321648, 0.0013888888888961527,
         0.0001984126988608771, 2.4801587174825663e-05, 2.7557244239523644e-06, 2.7557400210989314e-07,
         2.5109029688631856e-08, 2.087621990432235e-09),
}
# One term fewer is enough where 1 is added.
_EXP_BESIDE_ONE = {
    32: (0.4999923005941714, 0.16667124154246665, 0.04189030823870295, 0.008311885775349323),
    64: EXP[64],
}
# (2 * atanh(s) / s - 2) / s**2 as a polynomial in s**2, for |s| <= 3 - 2 * sqrt(2).
_LOG = {
    32: (0.6666677691638399, 0.3997746792094947, 0.2987394350045097),
    64: (0.6666666666666735, 0.39999999999407304, 0.28571428744176214, 0.22222198374623886,
         0.18183575398952426, 0.15313748730680454, 0.14799147851174665),
}
# (sinh(x) - x) / x**3 as a polynomial in x**2, for |x| <= 1.
_SINH = {
    32: (0.16666716088686262, 0.008330283225221335, 0.00020372160118823114),
    64: (0.16666666666666669, 0.008333333333333148, 0.00019841269841431892, 2.7557319157072263e-06,
         2.5052123135977092e-08, 1.6057259863070643e-10, 7.758745166186947e-13),
}
# fmt: on
MANTISSA = {32: 23, 64: 52}
BIAS = {32: 127, 64: 1023}
_SQRT_HALF_BITS = {32: 0x3F3504F3, 64: 0x3FE6A09E667F3BCD}
# ln(2) in two parts. The first is short, so that its product with an exponent is exact.
LN2 = {32: (0.693359375, -2.1219444005469057e-4), 64: (0.6931471803691238, 1.9082149292705877e-10)}
_LOG10_OF_2 = {32: (0.30078125, 2.487456639811952e-4), 64: (0.30102999566361177, 3.694239077158931e-13)}


def odd_series(x: Value, coefficients: Sequence[float]) -> Value:
    """Return ``x + x**3 * p(x**2)``."""
    square = x * x
    result: Value = x * square * polynomial(square, coefficients) + x
    return result


def split_exponential(x: Value, offset: int) -> tuple[Value, Value, Value]:
    """Write ``x`` as ``k * ln(2) + r``. Return ``k``, an integer that ends in ``k + offset``, and ``r``."""
    bits = BITS[x.dtype]
    # Adding this much rounds to a whole number, which is left in the low bits.
    shifter = 1.5 * 2 ** MANTISSA[bits] + offset
    shifted = x * (1 / math.log(2)) + shifter
    k = shifted - shifter
    return k, shifted.view(f"uint{bits}"), k * -LN2[bits][1] + (k * -LN2[bits][0] + x)


def _power_of_two(biased: Value, dtype: str) -> Value:
    return (biased << MANTISSA[BITS[dtype]]).view(dtype)


def _near_one(r: Value) -> Value:
    """Return ``exp(r)`` for a reduced argument."""
    result: Value = polynomial(r, (1, 1, *_EXP_BESIDE_ONE[BITS[r.dtype]]))
    return result


def within_exp_range(x: Value) -> Value:
    """Clamp to just beyond where ``exp`` underflows and overflows."""
    bias = BIAS[BITS[x.dtype]]
    # At the lower bound both scale factors are zero, which spares masked logits a slow underflow.
    return x.code.at_most(x.code.at_least(x, -2 * bias * math.log(2)), (bias + 3) * math.log(2))


def scaled(x: Value, exponent: Value) -> Value:
    """Multiply by a power of two, whose exponent has twice the bias."""
    # Scaling in two halves reaches the subnormals and infinity with one rounding.
    half = exponent >> 1
    return x * _power_of_two(half, x.dtype) * _power_of_two(exponent - half, x.dtype)


def exp(x: Value, halved: bool = False) -> Value:
    _, exponent, r = split_exponential(within_exp_range(x), 2 * BIAS[BITS[x.dtype]] - halved)
    return scaled(_near_one(r), exponent)


def exp_of_negative(x: Value) -> Value:
    """Return ``exp(x)`` for an ``x`` from 0 down to just past where that underflows. NaN gives any number."""
    bits = BITS[x.dtype]
    _, exponent, r = split_exponential(x, 80)
    raised = _near_one(r).view(exponent.dtype) + (exponent << MANTISSA[bits])
    return raised.view(x.dtype) * 2.0**-80


def _expm1_within_range(x: Value) -> Value:
    bits = BITS[x.dtype]
    k, exponent, r = split_exponential(x, BIAS[bits] - 1)
    rest = polynomial(r, EXP[bits]) * (r * r) + r
    half_scale = _power_of_two(exponent, x.dtype)  # the whole scale may overflow where the result does not
    return x.code.where(k.equals(0), rest, (half_scale * rest + (half_scale - 0.5)) * 2)


def expm1(x: Value) -> Value:
    code = x.code
    overflow = (BIAS[BITS[x.dtype]] + 1.25) * math.log(2)
    return code.intrinsic("copysign", _expm1_within_range(code.at_most(code.at_least(x, -50), overflow)), x)


def tanh(x: Value) -> Value:
    code = x.code
    grown = _expm1_within_range(code.at_most(abs(x), 20) * 2)
    return code.intrinsic("copysign", grown / (grown + 2), x)


def _exponent(raw: Value, dtype: str) -> tuple[Value, Value]:
    """Write a normal number's bits as ``2**k * m`` with ``m`` near 1. Return ``k``, and its bits in place."""
    bits = BITS[dtype]
    exponent = (raw - _SQRT_HALF_BITS[bits]) >> MANTISSA[bits]
    k = (exponent if bits == 32 else exponent.convert("trunc", "int32")).convert("sitofp", dtype)
    return k, exponent << MANTISSA[bits]


def _log_near_one(f: Value) -> Value:
    """Return ``log(1 + f)`` for a reduced argument."""
    s = f / (f + 2)
    # log(1 + f) = 2 * atanh(s), and 2 * s = f - s * f, in which the leading term has no rounding error.
    result: Value = f - s * (f - s * s * polynomial(s * s, _LOG[BITS[f.dtype]]))
    return result


def split_float(x: Value) -> tuple[Value, Value]:
    """Write a positive, finite ``x`` as ``2**k * (1 + f)`` with a small ``f``. Return ``k`` and ``f``."""
    code, bits = x.code, BITS[x.dtype]
    mantissa = MANTISSA[bits]
    subnormal = x < 2.0 ** (1 - BIAS[bits])
    raw = code.where(subnormal, x * 2.0**mantissa, x).view(f"int{bits}")
    k, in_place = _exponent(raw, x.dtype)
    return k - code.where(subnormal, x.like(mantissa), 0), (raw - in_place).view(x.dtype) - 1


def _split_logarithm(x: Value) -> tuple[Value, Value]:
    k, f = split_float(x)
    return k, _log_near_one(f)


def _joined_logarithm(k: Value, rest: Value) -> Value:
    high, low = LN2[BITS[k.dtype]]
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


def log10(x: Value) -> Value:
    k, rest = _split_logarithm(x)
    high, low = _LOG10_OF_2[BITS[x.dtype]]
    return _with_special_logarithms(x, k * high + (k * low + rest * (1 / math.log(10))))


def log1p(x: Value) -> Value:
    code, bits = x.code, BITS[x.dtype]
    rounded = x + 1
    tiny = rounded.equals(1)  # Its square could underflow, which is slow.
    k, in_place = _exponent(rounded.view(f"int{bits}"), x.dtype)
    # Only k comes from the rounded sum, so no digit of x is lost. The bits of 2**-k itself may not exist.
    scale = (in_place.like((BIAS[bits] + 2) << MANTISSA[bits]) - in_place).view(x.dtype) * 0.25
    rest = _log_near_one(code.where(tiny, 0, x) * scale + (scale - 1))
    return code.where(tiny, x, _with_special_logarithms(rounded, _joined_logarithm(k, rest)))


def logaddexp(a: Value, b: Value) -> Value:
    code = a.code
    a, b = code.align(a, b)
    gap = code.where(a.equals(b), 0, abs(a - b))  # Equal infinities have no difference.
    return code.at_least(a, b) + log1p(exp(-gap))


def sinh(x: Value) -> Value:
    code, size = x.code, abs(x)
    half = exp(size, halved=True)
    result = code.where(size < 1, odd_series(size, _SINH[BITS[x.dtype]]), half - x.like(0.25) / half)
    return code.intrinsic("copysign", result, x)


def cosh(x: Value) -> Value:
    half = exp(abs(x), halved=True)
    return x.code.at_least(half + x.like(0.25) / half, 1)


def _log_of_sum(x: Value, excess: Value) -> Value:
    """Return ``log1p(excess)``, or ``log(2 * (x + 1))`` where ``x`` is so large that they are the same."""
    large = x > 2.0**30
    return log1p(x.code.where(large, x, excess)) + x.code.where(large, x.like(math.log(2)), 0)


def asinh(x: Value) -> Value:
    code, size = x.code, abs(x)
    excess = size * size / (code.intrinsic("sqrt", size * size + 1) + 1) + size
    return code.intrinsic("copysign", _log_of_sum(size - 1, excess), x)


def acosh(x: Value) -> Value:
    above = x.code.where(x < 1, math.nan, x - 1)
    return _log_of_sum(above, above + x.code.intrinsic("sqrt", above * above + (above + above)))


def atanh(x: Value) -> Value:
    size = abs(x)
    return x.code.intrinsic("copysign", log1p((size + size) / (1 - size)) * 0.5, x)
