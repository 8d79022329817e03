"""The modified Bessel function of order 0, and its derivatives, from their power and asymptotic series."""

import math
from typing import Any

from .formula import Maths, at_most, polynomial, special

# From here on the asymptotic series of i0 is exact to rounding. Each derivative moves that out by 2.
_FAR = {32: 10, 64: 20}
_OVERFLOW = {32: 100.0, 64: 720.0}
_NEGLIGIBLE = {32: 2.0**-26, 64: 2.0**-55}


def _power_series(n: int, end: int, bits: int) -> list[float]:
    """Return the n-th derivative, over ``x`` if it is odd, as a polynomial in ``(x / 16)**2``."""
    found: list[float] = []
    k, total, term = (n + 1) // 2, 0.0, 1.0
    while term > total * _NEGLIGIBLE[bits]:
        found.append(math.perm(2 * k, n) * 256 ** len(found) / (4**k * math.factorial(k) ** 2))
        term = found[-1] * (end / 16) ** (2 * len(found) - 2)
        k, total = k + 1, total + term
    return found[:-1]


def _asymptotic_series(n: int, start: int, bits: int) -> list[float]:
    """Return the n-th derivative, over ``exp(x) / sqrt(x)``, as a polynomial in ``1 / x``."""
    found = [1 / math.sqrt(math.tau)]
    for j in range(1, 2 * _FAR[bits]):
        found.append(found[-1] * (2 * j - 1) ** 2 / (8 * j))
    for _ in range(n):
        found = [found[0], *[found[j] - (j - 0.5) * found[j - 1] for j in range(1, len(found))]]
    while abs(found[-1]) < float(start) ** (len(found) - 1) * _NEGLIGIBLE[bits] / 8:
        found.pop()
    return found


def _slope(xp: Any, g: Any, x: Any, y: Any, n: int, scaled: int) -> Any:
    higher = xp.i0_derivative(x, n + 1, scaled)
    return g * (higher - xp.sign(x) * y if scaled else higher)


@special("x; n scaled", _slope)
def i0_derivative(m: Maths, x: Any, n: int, scaled: int) -> Any:
    """Return the n-th derivative of ``i0``, of which the first is ``i1``, times ``exp(-scaled * abs(x))``."""
    start, size = _FAR[m.bits] + 2 * n, m.abs(x)
    far = size > start
    near = m.guard(far, 0.0, x)
    series = polynomial(near * near * (1 / 256), _power_series(n, start, m.bits))
    series = series * m.exp(-m.abs(near)) if scaled else series

    def asymptotic() -> Any:
        large = m.guard(far, size, float(start))
        large = large if scaled else at_most(m, large, _OVERFLOW[m.bits])
        result = polynomial(1 / large, _asymptotic_series(n, start, m.bits)) / m.sqrt(large)
        if not scaled:
            root = m.exp(large * 0.5)  # The whole exponential overflows before the result does.
            result = root * result * root
        return m.copysign(result, x) if n % 2 else result

    return m.patched(series * near if n % 2 else series, far, asymptotic)
