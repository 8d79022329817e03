"""Checks the numbers that configure optimisers and schedules."""

import math
from numbers import Real
from typing import Any, cast

from ...backends.registry import on_numbers


def in_range(name: str, value: Any, below: float = math.inf) -> float:
    """Return a number as a float, if it is from 0 up to a limit."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a real number, got {type(value).__name__}")
    if not 0 <= (number := on_numbers(float, value)) < below:
        raise ValueError(f"{name} must be at least 0 and less than {below}, got {value}")
    return cast(float, number)
