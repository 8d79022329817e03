"""The normal distribution's function, its logarithm and its inverse.

Tails come from the hazard, the density over the tail, which exceeds ``t`` by a rational function of ``t``.
"""

import math
from typing import Any

from . import coefficients as fitted
from .formula import Maths, at_most, polynomial, rational, special

_SQRT_TAU, _PEAK = 2.5066282746310007, 0.3989422804014327
# Just past where the density underflows.
_UNDERFLOW = {32: 14.75, 64: 38.75}
# From here on, the hazard's excess is 1 / t.
_FLAT = {32: 2.0**13, 64: 2.0**28}
# A multiple of this, below the underflow, has an exact square.
_STEP = {32: 2.0**-8, 64: 2.0**-20}


def _density(m: Maths, t: Any) -> Any:
    """Return the density at a ``t`` that is not negative. Rounding its square would cost ``t**2`` ulp."""
    t = at_most(m, t, _UNDERFLOW[m.bits])
    head = m.round(t * (1 / _STEP[m.bits])) * _STEP[m.bits]
    series = [_PEAK * 0.5**k / math.factorial(k) for k in range(5 if m.bits == 32 else 4)]
    return m.exp_of_negative(head * head * -0.5) * polynomial((head - t) * (head + t), series)


def _tail_parts(m: Maths, x: Any) -> tuple[Any, Any, Any]:
    """Return ``abs(x)``, the density there, and the hazard's excess, which is not kept up past `_FLAT`."""
    t = m.where(x < 0, -x, x)
    return t, _density(m, t), rational(at_most(m, t, _FLAT[m.bits]), fitted.HAZARD_EXCESS[m.bits])


@special("x", lambda xp, g, x: g * (xp.exp(x * x * -0.5) * _PEAK))
def ndtr(m: Maths, x: Any) -> Any:
    """Return the probability that a standard normal variable is below ``x``."""
    t, density, excess = _tail_parts(m, x)
    tail = density / (t + excess)
    return m.where(x < 0, tail, 1 - tail)


@special("x", lambda xp, g, x: g * xp.log_ndtr_slope(x))
def log_ndtr(m: Maths, x: Any) -> Any:
    """Return ``log(ndtr(x))``."""
    t, density, excess = _tail_parts(m, x)
    logarithm = m.log1p(m.where(x < 0, (t + excess) * _SQRT_TAU - 1, -density / (t + excess)))
    return m.where(x < 0, t * -0.5 * t - logarithm, logarithm)


@special("x", lambda xp, g, x: g * xp.log_ndtr_curvature(x))
def log_ndtr_slope(m: Maths, x: Any) -> Any:
    """Return the derivative of ``log_ndtr``, which is the density over the probability."""
    t, density, excess = _tail_parts(m, x)
    return m.where(x < 0, t + excess, density / (1 - density / (t + excess)))


def _third_derivative(xp: Any, g: Any, x: Any, y: Any) -> Any:
    # Far down, the plain formula cancels. There the excess is the continued fraction 1 / (t + 2 / (t + ...)),
    # whose tails are the ratios of the truncated distribution's moments. This is its third cumulant.
    far, flat = x < -4, x > 40
    t, tails = xp.where(far, -x, 4.0), [0.0]
    for k in range(40, 0, -1):
        tails.append(k / (t + tails[-1]))
    third, second, first = tails[-3:]
    near = xp.where(far | flat, 0.0, x)
    slope = xp.log_ndtr_slope(near)
    cumulant = first * (second * (third - first * 3) + first * first * 2)
    return g * xp.where(far, cumulant, xp.where(flat, 0.0, -y * (near + slope * 2) - slope))


@special("x", _third_derivative)
def log_ndtr_curvature(m: Maths, x: Any) -> Any:
    """Return ``-slope * (x + slope)``, whose sum is the hazard's excess for a negative ``x``."""
    t, density, excess = _tail_parts(m, x)
    t = at_most(m, t, _FLAT[m.bits])
    slope = density / (1 - density / (t + excess))
    return -m.where(x < 0, (t + excess) * excess, slope * (t + slope))


def _inverse(m: Maths, y: Any, below: Any, above: Any) -> Any:
    """Return ``erfinv(y)``, given also ``1 + y`` and ``1 - y``, which may have more digits."""
    w = -m.log(below * above)
    far = w > 6.25

    def in_the_tail() -> Any:
        root = m.sqrt(-m.log(m.guard(far, m.where(y < 0, below, above), 0.001)))
        size = root + rational(at_most(m, root, 28.0) - 2.5, fitted.ERFINV_TAIL[m.bits])
        return m.where(y < 0, -size, size)

    return m.patched(y * rational(m.guard(far, 0.0, w), fitted.ERFINV[m.bits]), far, in_the_tail)


@special("x", lambda xp, g, y: g * (xp.exp(y * y) * (math.sqrt(math.pi) / 2)))
def erfinv(m: Maths, x: Any) -> Any:
    """Return the inverse of ``erf``."""
    return _inverse(m, x, 1 + x, 1 - x)


@special("x", lambda xp, g, y: g * (xp.exp(y * y * 0.5) * _SQRT_TAU))
def ndtri(m: Maths, x: Any) -> Any:
    """Return the inverse of ``ndtr``."""
    return _inverse(m, x * 2 - 1, x * 2, 2 - x * 2) * math.sqrt(2)
