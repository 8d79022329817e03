"""The logarithm of the beta function."""

import math
from typing import Any

from .formula import Maths, special
from .gamma import FAR, LOG_SQRT_TAU, gammaln_of_positive, sine_over_pi, stirling_rest


def _of_positive(m: Maths, a: Any, b: Any) -> Any:
    low, high = m.where(a < b, a, b), m.where(a < b, b, a)
    one, both = high > FAR, low > FAR
    first = gammaln_of_positive(m, m.guard(both, 1.0, low))

    def directly() -> Any:
        near = m.guard(one, 1.0, high)
        return first + (gammaln_of_positive(m, near) - gammaln_of_positive(m, m.guard(one, 1.0, low) + near))

    def by_stirling() -> Any:
        # The large terms of gammaln(high) and gammaln(high + low) cancel, and are left out.
        large, also_large = m.guard(one, high, FAR), m.guard(both, low, FAR)
        ratio = low / large
        growth, logarithm = m.log1p(ratio), m.log(large)
        spread = m.where(ratio < 2.0**-60, low, large * growth) + (low - 0.5) * growth
        shared = stirling_rest(m, large) - stirling_rest(m, large + low) - spread
        usual = first + (shared - low * (logarithm - 1))

        def for_both() -> Any:
            own = (also_large - 0.5) * m.log(also_large / large) - logarithm * 0.5
            return own + (shared + (stirling_rest(m, also_large) + LOG_SQRT_TAU))

        return m.patched(usual, both, for_both)

    return m.patched(m.patched(first, ~one, directly), one, by_stirling)


@special(
    "a b",
    lambda xp, g, a, b: -g * xp.digamma_difference(a, b, 0),
    lambda xp, g, a, b: -g * xp.digamma_difference(b, a, 0),
)
def betaln(m: Maths, a: Any, b: Any) -> Any:
    """Return ``log(abs(beta(a, b)))``."""
    low, high = m.where(a < b, a, b), m.where(a < b, b, a)
    negative, total = (low <= 0) & (low > -math.inf) & (high <= math.inf), a + b
    # Reflections give a beta function of positive arguments, which is a factor or else a divisor.
    both, above = high <= 0, total > 0.5

    def arguments() -> tuple[Any, Any]:
        return m.where(both | above, 1 - low, 1 - total), m.where(both, 1 - high, m.where(above, total, high))

    usual = _of_positive(m, *m.patched((a, b), negative, arguments))

    def reflected() -> Any:
        r, s = m.guard(negative, low - m.round(low), 0.25), m.guard(negative, high - m.round(high), 0.25)
        # r + s is the fraction of the total. The larger part is reduced, so that a small sum is exact.
        whole = m.round(r + s)
        rest = m.where(m.abs(r) < m.abs(s), (s - whole) + r, (r - whole) + s)
        of_low, of_high, of_total = (m.abs(sine_over_pi(m, each)) for each in (r, s, rest))
        top = m.where(above, 1.0, of_total / m.where(both, 1 - total, 1.0))
        bottom = m.where(both, of_high, m.where(above, m.guard(negative, high, 1.0), 1.0))
        result = m.log(top) - m.log(of_low) - m.log(bottom) + m.where(both | above, -usual, usual)
        # A pole of gamma(low) is a pole of the result, unless one of gamma(total) cancels it.
        cancelled = m.equal(of_total, 0.0) & ~(both | above)
        pole = m.equal(of_low, 0.0) | m.equal(bottom, 0.0) | (m.equal(high, math.inf) & (of_low > 0))
        return m.where(pole, m.where(cancelled, usual, math.inf), result)

    return m.patched(usual, negative, reflected)
