"""The inverse of the logistic function."""

from typing import Any

from .formula import Maths, special


@special("x", lambda xp, g, x: g / (x * (1 - x)))
def logit(m: Maths, x: Any) -> Any:
    """Return ``log(x / (1 - x))``, from the odds less 1, which keeps the digits near 1 / 2."""
    below = x < 0.5
    lesser = m.where(below, x, 1 - x)
    tiny = lesser < 2.0**-100  # Its reciprocal may overflow.
    size = m.log1p((1 - lesser * 2) / m.guard(tiny, 0.5, lesser))
    size = m.patched(size, tiny, lambda: -m.log(m.guard(tiny, lesser, 0.5)))
    return m.where(below, -size, size)
