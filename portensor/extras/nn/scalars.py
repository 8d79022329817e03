"""Checks of the numbers that layers take as options. Each gives a Python float, which widens no array."""

import math
import sys
from numbers import Real

_LARGEST = sys.float_info.max


def real(value: object, name: str) -> float:
    """Read any real number."""
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a real number, got {type(value).__name__}")
    return float(value)


def _within(value: object, name: str, wanted: str, low: float, high: float) -> float:
    """Read a number from ``low`` to ``high``, a range that ``wanted`` puts in words."""
    number = real(value, name)
    if not low <= number <= high:
        raise ValueError(f"{name} must be {wanted}, got {value}")
    return number


def bound(value: object, name: str) -> float:
    """Read a number to compare with, which may be infinite."""
    return _within(value, name, "a number", -math.inf, math.inf)


def finite(value: object, name: str) -> float:
    """Read a finite number."""
    return _within(value, name, "finite", -_LARGEST, _LARGEST)


def divisor(value: object, name: str) -> float:
    """Read a finite number other than 0."""
    if not (number := finite(value, name)):
        raise ValueError(f"{name} must not be 0")
    return number


def not_negative(value: object, name: str) -> float:
    """Read a finite number from 0 up."""
    return _within(value, name, "finite and not negative", 0, _LARGEST)


def positive(value: object, name: str) -> float:
    """Read a finite number above 0."""
    return _within(value, name, "positive and finite", sys.float_info.min, _LARGEST)


def fraction(value: object, name: str) -> float:
    """Read a number from 0 to 1."""
    return _within(value, name, "from 0 to 1", 0, 1)
