"""Learning rates as functions of the count of steps so far."""

import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from ...backends import array_namespace
from ...backends.registry import on_numbers
from ...base.shapes import integer
from ...dispatch import named
from .leaves import real_count
from .settings import in_range

_ON_NUMBERS = SimpleNamespace(
    minimum=partial(on_numbers, min), maximum=partial(on_numbers, max), cos=partial(on_numbers, math.cos)
)


def _functions_for(step: Any) -> Any:
    """The count is an array once a state has been through ``jax.jit``."""
    return _ON_NUMBERS if isinstance(step, (int, float)) else array_namespace(step)


def _inverse_sqrt(peak: float, warmup_steps: int, step: Any) -> Any:
    share = (real_count(step) + 1) / warmup_steps
    return peak * _functions_for(step).minimum(share, share**-0.5)


def _cosine(peak: float, total_steps: int, warmup_steps: int, end: float, step: Any) -> Any:
    xp, step = _functions_for(step), real_count(step)
    rise = xp.minimum((step + 1) / max(warmup_steps, 1), 1.0)
    fall = xp.minimum(xp.maximum((step - warmup_steps) / (total_steps - warmup_steps), 0.0), 1.0)
    return rise * (end + (peak - end) * (1 + xp.cos(math.pi * fall)) / 2)


@named
def inverse_sqrt_schedule(peak: float, warmup_steps: int) -> Callable[[Any], Any]:
    """Return a learning rate that rises in a line to ``peak``, then falls as the inverse square root.

    With ``n = step + 1`` it is ``peak * min(n / warmup_steps, sqrt(warmup_steps / n))``, so the first step
    is not wasted on a rate of 0.

    Examples
    --------
    >>> rate = pt.optim.inverse_sqrt_schedule(1.0, warmup_steps=4)
    >>> rate(0), rate(3), rate(15)
    (0.25, 1.0, 0.5)
    """
    if integer(warmup_steps, "warmup_steps") < 1:
        raise ValueError(f"warmup_steps must be at least 1, got {warmup_steps}")
    return partial(_inverse_sqrt, in_range("peak", peak), int(warmup_steps))


@named
def cosine_schedule(
    peak: float, total_steps: int, warmup_steps: int = 0, end: float = 0.0
) -> Callable[[Any], Any]:
    """Return a learning rate that rises in a line to ``peak``, then falls along half a cosine to ``end``.

    The rise is that of `inverse_sqrt_schedule`. ``total_steps`` includes it. After that the rate is ``end``.

    Examples
    --------
    >>> rate = pt.optim.cosine_schedule(1.0, total_steps=10, warmup_steps=2)
    >>> rate(0), rate(2), rate(6), rate(10), rate(99)
    (0.5, 1.0, 0.5, 0.0, 0.0)
    """
    if not 0 <= integer(warmup_steps, "warmup_steps") < integer(total_steps, "total_steps"):
        raise ValueError(
            f"warmup_steps must be at least 0 and less than total_steps, got {warmup_steps} and {total_steps}"
        )
    return partial(_cosine, in_range("peak", peak), int(total_steps), int(warmup_steps), in_range("end", end))
