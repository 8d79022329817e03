"""Vector ``sin``, ``cos``, ``tan`` and their inverses, within 4 ulp over the whole range."""

import math

from ...base.dtypes import BITS
from ...primitives.special import polynomial
from .builder import Value, Variable
from .elementary import MANTISSA, odd_series
from .large_angles import reduce_large

# fmt: off
# (sin(r) - r) / r**3 and (cos(r) - 1) / r**2 as polynomials in r**2, for |r| up to a little over pi / 4.
_SIN = {
    32: (-0.16666649894132013, 0.008331872564720195, -0.00019477528864280668),
    64: (-0.1666666666666663, 0.008333333333322037, -0.00019841269829524676, 2.755731359862395e-06,
         -2.505074413164463e-08, 1.5896014914349365e-10),
}
_COS = {
    32: (-0.4999999951829377, 0.04166660164578505, -0.0013886124696570927, 2.433409807508773e-05),
    64: (-0.5, 0.04166666666666647, -0.0013888888888861813, 2.4801587283996846e-05, -2.755731309165896e-07,
         2.0875578838275883e-09, -1.1353116950153682e-11),
}
# The same as for sin, of tan: a numerator and a denominator.
_TAN = {
    32: ((0.3333333314442185, -0.014905816066837744),
         (1.0, -0.4447175215439332, 0.015982533743381294)),
    64: ((0.33333333333333137, -0.020538645038500225, 0.00020095144593480486),
         (1.0, -0.46161593511567817, 0.023344466481061903, -0.00020843414232272364)),
}
# The same of asin up to 1 / 2 and of atan up to 1.
_ASIN = {
    32: (0.16666752509569194, 0.07495295019537743, 0.04547082113280573, 0.024177044081422697,
         0.04217064885063526),
    64: (0.16666666666665408, 0.07500000000336834, 0.04464285682845842, 0.030381959132195848,
         0.022371758154384733, 0.017359703314534382, 0.013885248865320556, 0.012169128459816957,
         0.006528317785793816, 0.01952736824836997, -0.01622290073156636, 0.031911376781096956),
}
_ATAN = {
    32: (-0.3333315249754817, 0.1999376883037901, -0.14211027923528652, 0.10665904649249833,
         -0.07552005475783781, 0.04320938323215433, -0.016366382209639697, 0.0029202996759148878),
    64: (-0.3333333333333307, 0.19999999999951443, -0.14285714282574258, 0.11111111007000989,
         -0.09090907002532828, 0.07692279833776611, -0.06666404011335682, 0.05880527533663524,
         -0.05253517280309225, 0.04722317833967693, -0.04219167328107394, 0.03664167158321421,
         -0.029903475625429797, 0.021984379188808537, -0.013900110272663507, 0.0071961826308688265,
         -0.0028847524703412048, 0.0008312629132940828, -0.00015214803697723134, 1.3223784996349155e-05),
}
# fmt: on
# pi / 2 in three parts, which are enough for angles up to the limit.
_HALF_PI = {
    32: (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15),
    64: (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33),
}
_LIMIT = {32: 2.0**19, 64: 2.0**40}


def _reduced(x: Value) -> tuple[Value, Value]:
    """Write ``abs(x)`` as ``k * pi / 2 + r``. Return an integer that ends in ``k``, and ``r``."""
    code, bits, size = x.code, BITS[x.dtype], abs(x)
    shifter = 1.5 * 2 ** MANTISSA[bits]
    shifted = size * (2 / math.pi) + shifter
    k, r = shifted - shifter, size
    for part in _HALF_PI[bits]:
        r = code.fma(k, -part, r)
    rest, quadrant = Variable(r), Variable(shifted.view(f"int{bits}"))
    reduce_large(size, _LIMIT[bits], rest, quadrant)
    return quadrant.get(), rest.get()


def _flipped(x: Value, sign: Value) -> Value:
    """Negate ``x`` where the integer ``sign`` is negative."""
    return (x.view(sign.dtype) ^ (sign & 1 << BITS[x.dtype] - 1)).view(x.dtype)


def _sine(k: Value, r: Value) -> Value:
    """Return ``sin(k * pi / 2 + r)``."""
    bits = BITS[r.dtype]
    sine, cosine = odd_series(r, _SIN[bits]), polynomial(r * r, (1, *_COS[bits]))
    return _flipped(r.code.where((k & 1).equals(0), sine, cosine), k << bits - 2)


def sin(x: Value) -> Value:
    k, r = _reduced(x)
    return _flipped(_sine(k, r), x.view(k.dtype))


def cos(x: Value) -> Value:
    k, r = _reduced(x)
    return _sine(k + 1, r)


def tan(x: Value) -> Value:
    code, bits = x.code, BITS[x.dtype]
    k, r = _reduced(x)
    top, bottom = (polynomial(r * r, each) for each in _TAN[bits])
    top *= r * r * r
    # tan(r) is r + top / bottom. One division gives either that or its reciprocal.
    even = (k & 1).equals(0)
    ratio = code.where(even, top, bottom) / code.where(even, bottom, code.fma(r, bottom, top))
    return _flipped(code.where(even, ratio + r, -ratio), x.view(k.dtype))


def _arcsine(x: Value) -> tuple[Value, Value]:
    """Return where ``abs(x) <= 1 / 2``, and there ``asin(abs(x))``. Elsewhere it is ``acos(abs(x)) / 2``."""
    code, size = x.code, abs(x)
    small = size <= 0.5
    square = code.where(small, size * size, size * -0.5 + 0.5)
    root = code.where(small, size, code.intrinsic("sqrt", square))
    return small, root * square * polynomial(square, _ASIN[BITS[x.dtype]]) + root


def asin(x: Value) -> Value:
    small, angle = _arcsine(x)
    return x.code.intrinsic("copysign", x.code.where(small, angle, angle * -2 + math.pi / 2), x)


def acos(x: Value) -> Value:
    code = x.code
    small, angle = _arcsine(x)
    signed = code.intrinsic("copysign", angle, x)
    return code.where(small, math.pi / 2 - signed, signed * 2 + code.where(x < 0, x.like(math.pi), 0))


def _arctangent(ratio: Value, inverted: Value) -> Value:
    """Return the arctangent of a ratio from 0 to 1, or of its reciprocal."""
    angle = odd_series(ratio, _ATAN[BITS[ratio.dtype]])
    return ratio.code.where(inverted, math.pi / 2 - angle, angle)


def atan(x: Value) -> Value:
    code, size = x.code, abs(x)
    steep = size > 1
    return code.intrinsic("copysign", _arctangent(code.where(steep, x.like(1) / size, size), steep), x)


def atan2(y: Value, x: Value) -> Value:
    code = x.code
    y, x = code.align(y, x)
    rise, run = abs(y), abs(x)
    steep = rise > run
    ratio = code.where(steep, run, rise) / code.where(steep, rise, run)
    # Two zeros, or two infinities, have an angle too.
    angle = _arctangent(code.where(rise.equals(run), code.where(run > 0, 1, run), ratio), steep)
    return code.intrinsic(
        "copysign", code.where(x.view(f"int{BITS[x.dtype]}") < 0, math.pi - angle, angle), y
    )
