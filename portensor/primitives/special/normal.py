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


def _curvature(xp: Any, g: Any, x: Any, y: Any) -> Any:
    return -g * xp.where(xp.isinf(x), xp.astype(x < 0, x.dtype), y * xp.log_ndtr_excess(x))


@special("x", _curvature)
def log_ndtr_slope(m: Maths, x: Any) -> Any:
    """Return the derivative of ``log_ndtr``, which is the density over the probability."""
    t, density, excess = _tail_parts(m, x)
    return m.where(x < 0, t + excess, density / (1 - density / (t + excess)))


def _excess_slope(xp: Any, g: Any, x: Any, y: Any) -> Any:
    # The excess is the continued fraction 1 / (t + 2 / (t + 3 / ...)). Its slope needs the fraction's tail,
    # which far out would cancel if it came from the excess itself.
    far = x < -6
    t, tail = xp.where(far, -x, 6.0), 0.0
    for k in range(24, 1, -1):
        tail = k / (t + tail)
    return g * xp.where(far, y * (tail - y), 1 - xp.log_ndtr_slope(xp.where(far, 0.0, x)) * y)


@special("x", _excess_slope)
def log_ndtr_excess(m: Maths, x: Any) -> Any:
    """Return ``x + log_ndtr_slope(x)``, whose terms cancel for a negative ``x``."""
    t, density, excess = _tail_parts(m, x)
    flat = t > _FLAT[m.bits]
    below = m.where(flat, 1 / m.guard(flat, t, 1.0), excess)
    return m.where(x < 0, below, x + density / (1 - density / (t + excess)))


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
