"""The derivatives of digamma, and their differences.

The n-th is ``(-1)**(n + 1) * n!`` times the sum of ``(x + k)**-(n + 1)``. A few terms are added one by one,
and the rest by the Euler-Maclaurin formula. The order is known when a kernel is made.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from .formula import Maths, polynomial, special
from .gamma import digamma

# The Bernoulli numbers of orders 2, 4, 6 and so on.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
# How many terms are added one by one, and how many corrections follow. They are enough for every order.
_TERMS = {32: (4, 4), 64: (9, 8)}


def _power(x: Any, exponent: int) -> Any:
    result = x
    for bit in f"{exponent:b}"[1:]:
        result = result * result * x if bit == "1" else result * result
    return result


def _corrections(n: int, count: int) -> list[float]:
    """Return the coefficients of ``z**-(n + 2)``, ``z**-(n + 4)`` and so on in the sum from ``z`` on."""
    return [
        _BERNOULLI[j] * (math.perm(n + 2 * j + 1, 2 * j + 1) / math.factorial(2 * j + 2))
        for j in range(count)
    ]


def _scale(n: int) -> tuple[float, float]:
    """Write ``n!`` as ``factor * base**(n + 1)``, with a base that float32 holds and a factor near 1."""
    mantissa, exponent = math.frexp(math.exp(math.lgamma(n + 1) / (n + 1)))
    base = math.ldexp(math.floor(mantissa * 2**20), exponent - 20)
    numerator, denominator = base.as_integer_ratio()
    return base, float(Fraction(math.factorial(n) * denominator ** (n + 1), numerator ** (n + 1)))


def _sum(m: Maths, x: Any, n: int) -> Any:
    """Return the size of the n-th derivative at a positive ``x``. Each term holds its ``n!``."""
    (terms, count), (base, factor) = _TERMS[m.bits], _scale(n)
    ratio = base / (x + terms)
    inverse = ratio * (1 / base)
    series = (inverse * polynomial(inverse * inverse, _corrections(n, count)) + 0.5) * inverse + 1 / n
    # Where the series diverges it is negligible, but must not take an infinity from another.
    total = _power(ratio, n) * (m.abs(series) * base)
    for k in range(terms - 1, -1, -1):
        total = total + _power(base / (x + k), n + 1)
    return total * factor


@special("x; n", lambda xp, g, x, n: g * xp.digamma_derivative(x, n + 1))
def digamma_derivative(m: Maths, x: Any, n: int) -> Any:
    """Return the n-th derivative of digamma, for a positive ``n``."""
    negative = x < 0
    size = _sum(m, m.where(negative, 1 - x, m.abs(x)), n)

    def reflected() -> Any:
        # The sum over all integers has a period of 1. It has too many terms by those of 1 - x.
        r = m.guard(negative, x - m.round(x), 0.5)
        nearer, further = _sum(m, m.abs(r), n), _sum(m, 1 - m.abs(r), n)
        if n % 2:
            return m.where(nearer < math.inf, nearer + (further - size), nearer)
        beyond = m.where(m.equal(m.abs(r), 0.5), 0.0, nearer)
        periodic = m.where(nearer < math.inf, nearer - further, beyond)
        return m.where(m.abs(periodic) < math.inf, size, 0.0) + m.where(r < 0, -periodic, periodic)

    result = m.patched(size, negative, reflected)
    return result if n % 2 else -result


def _divided_difference(coefficients: Sequence[float], u: Any, v: Any) -> Any:
    """Return ``(p(u) - p(v)) / (u - v)`` for a polynomial ``p``, without subtracting."""
    value: Any = coefficients[-1]
    slope = value
    for coefficient in reversed(coefficients[1:-1]):
        value = value * v + coefficient if coefficient else value * v
        slope = slope * u + value
    return slope


@special(
    "a b; n",
    lambda xp, g, a, b, n: g * xp.digamma_difference(a, b, n + 1),
    lambda xp, g, a, b, n: g * xp.digamma_derivative(a + b, n + 1),
)
def digamma_difference(m: Maths, a: Any, b: Any, n: int) -> Any:
    """Return the n-th derivative of digamma at ``a + b`` less that at ``a``, even if ``b`` is far smaller."""
    (terms, count), factorial = _TERMS[m.bits], float(math.factorial(n))
    usual = (a > 0) & (a + b > a * 0.5) & (a + b < math.inf)
    start, step = m.guard(usual, a, 1.0), m.guard(usual, b, 1.0)
    tail = [0.0] * n + [factorial / max(n, 1), factorial / 2]
    for coefficient in _corrections(n, count):
        tail += [coefficient * factorial, 0.0]
    total = 0.0 if n else m.log1p(step / (start + terms))
    for k in range(terms, -1, -1):
        u, v = 1 / (start + k), 1 / (start + step + k)
        term = tail[:-1] if k == terms else [0.0] * (n + 1) + [factorial]
        total = step * v * u * _divided_difference(term, u, v) + total

    def subtracted() -> Any:
        ends = m.guard(usual, 1.0, a + b), m.guard(usual, 1.0, a)
        high, low = (digamma_derivative(m, x, n) if n else digamma(m, x) for x in ends)
        return high - low

    return m.patched(-total if n % 2 else total, ~usual, subtracted)
