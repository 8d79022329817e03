"""The gamma function, its logarithm, and the derivative of that. Negative arguments are reflected."""

import math
from typing import Any

from . import coefficients as fitted
from .formula import Maths, at_most, polynomial, rational, special

#: Above this, the asymptotic series of ``gammaln`` and ``digamma`` are exact to rounding.
FAR = 8.0
LOG_SQRT_TAU = 0.9189385332046728
# The positive zero of digamma and its first negative one, each in two parts.
_ROOT = {32: (1.4616321325302124, 1.2438149938918909e-08), 64: (1.4616321449683622, 9.549995429965697e-17)}
_DIP = {32: (-0.5040830373764038, 2.911194839933548e-08), 64: (-0.5040830082644554, -8.15428206243813e-18)}
# Up to here gamma is a product, which is exact for every factorial that the dtype holds.
_PRODUCT = {32: 15, 64: 24}
# Past this, gamma overflows, and its reflection underflows even beside a pole.
_OVERFLOW = {32: 45.0, 64: 200.0}


def sine_over_pi(m: Maths, r: Any) -> Any:
    """Return ``sin(pi * r) / pi``, for ``abs(r) <= 1 / 2``."""
    return r + r * (r * r) * polynomial(r * r, fitted.SINE[m.bits])


def stirling_rest(m: Maths, x: Any) -> Any:
    """Return what Stirling's formula lacks of ``gammaln(x)``, for an ``x`` from `FAR` on."""
    inverse = 1 / x
    return inverse * polynomial(inverse * inverse, fitted.STIRLING[m.bits])


def _log_gamma_parts(m: Maths, size: Any) -> tuple[Any, Any, Any]:
    """Return where ``size`` is small, ``gammaln(size + small)`` and ``log(size)``."""
    small, far, logarithm = size < 0.7, size > FAR, m.log(size)
    near, large = m.guard(far, 1.0, size), m.guard(far, size, FAR)
    # The zeros are factors, so that the relative error stays small beside them.
    zeros = (near - 1) * m.where(small, near, near - 2)
    middle = zeros * rational(m.where(small, near + 1, near), fitted.GAMMALN[m.bits])
    stirling = (large - 0.5) * (logarithm - 1) + (stirling_rest(m, large) + (LOG_SQRT_TAU - 0.5))
    return small, m.where(far, stirling, middle), logarithm


def gammaln_of_positive(m: Maths, x: Any) -> Any:
    """Return ``gammaln(x)`` for an ``x`` that is not negative."""
    small, rest, logarithm = _log_gamma_parts(m, x)
    return rest + m.where(small, -logarithm, 0.0)


@special("x", lambda xp, g, x: g * xp.digamma(x))
def gammaln(m: Maths, x: Any) -> Any:
    """Return ``log(abs(gamma(x)))``."""
    size, negative = m.abs(x), x < 0
    small, rest, logarithm = _log_gamma_parts(m, size)

    def reflected() -> Any:
        sine = m.abs(sine_over_pi(m, m.guard(negative, x - m.round(x), 0.5)))
        return m.where(sine > 0, -m.log(sine * m.where(small, 1.0, size)) - rest, math.inf)

    return m.patched(rest + m.where(small, -logarithm, 0.0), negative, reflected)


@special("x", lambda xp, g, x: g * xp.digamma_derivative(x, 1))
def digamma(m: Maths, x: Any) -> Any:
    """Return the derivative of ``gammaln``."""
    negative = x < 0
    y = m.where(negative, 1 - x, x)
    far = y > FAR
    near, large = m.guard(far, 1.0, y), m.guard(far, y, FAR)
    top, bottom = (polynomial(near, each) for each in fitted.DIGAMMA[m.bits])
    high, low = _ROOT[m.bits]
    # One division serves both sides: it gives the result near the origin, and 1 / y far from it.
    ratio = m.where(far, 1.0, (near - high) * top - low * top) / m.where(far, large, bottom * near)
    inverse = m.guard(far, ratio, 0.0)
    series = inverse * (inverse * polynomial(inverse * inverse, fitted.DIGAMMA_SERIES[m.bits]) + 0.5)
    usual = m.where(far, m.log(large) - series, ratio)

    def reflected() -> Any:
        r = m.guard(negative, x - m.round(x), 0.5)
        cosine = sine_over_pi(m, 0.5 - m.abs(r)) * math.pi
        result = m.where(m.equal(r, 0.0), math.nan, usual - cosine / sine_over_pi(m, r))
        high, low = _DIP[m.bits]
        beside = m.abs(x - high) < 0.25  # There the two terms cancel.

        def from_the_zero() -> Any:
            distance = m.guard(beside, x - high, 0.0) - low
            return distance * rational(distance, fitted.DIGAMMA_DIP[m.bits])

        return m.patched(result, beside, from_the_zero)

    return m.patched(usual, negative, reflected)


@special("x", lambda xp, g, x, y: g * (y * xp.digamma(x)))
def gamma(m: Maths, x: Any) -> Any:
    """Return the gamma function."""
    size, negative = m.abs(x), x < 0
    small, far = size < 1, size > _PRODUCT[m.bits]
    near = m.guard(far, 1.0, size)
    product, fraction = 1.0, near - m.floor(near)
    for k in range(_PRODUCT[m.bits] - 1, 0, -1):
        product = m.where(near - k < 1, 1.0, near - k) * product

    def stirling() -> tuple[Any, Any]:
        large = at_most(m, m.guard(far, size, FAR), _OVERFLOW[m.bits])
        root = m.pow(large, large * 0.5 - 0.25)
        scale = polynomial(
            stirling_rest(m, large), [math.sqrt(math.tau) / math.factorial(k) for k in range(6)]
        )
        return root, m.exp(large) / (root * scale)

    # gamma(size + small) is top / bottom. That may overflow where its reflection does not underflow.
    reciprocal = 1 + fraction * polynomial(fraction, fitted.RECIPROCAL_GAMMA[m.bits])
    top, bottom = m.patched((product, reciprocal), far, stirling)

    def reflected() -> Any:
        whole = m.round(x)
        r = m.guard(negative, x - whole, 0.5)
        sine = sine_over_pi(m, m.where(m.floor(whole * 0.5) * 2 < whole, -r, r))
        return m.where(m.equal(r, 0.0), math.nan, bottom / (sine * m.where(small, 1.0, size)) / top)

    return m.patched(m.guard(negative, 1.0, top) / (bottom * m.where(small, x, 1.0)), negative, reflected)
