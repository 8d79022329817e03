"""Arithmetic on shapes and axes."""

import operator
from typing import Any

from .types import Shape


class AxisError(ValueError, IndexError):
    """An axis is out of range. Like NumPy's, it is both a ``ValueError`` and an ``IndexError``."""


def integer(value: Any, name: str) -> int:
    """Return ``value`` as an int, or raise a ``TypeError`` that names it."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    return operator.index(value)


def sizes_of(shape: Any) -> Shape:
    """Read a shape that a user gave."""
    if not isinstance(shape, (tuple, list)):
        raise TypeError(f"shape must be a tuple of integers, got {shape!r}")
    sizes = tuple([integer(size, "each size in shape") for size in shape])
    if min(sizes, default=0) < 0:
        raise ValueError(f"shape must not hold a negative size, got {sizes}")
    return sizes


def one_axis(axis: Any, shape: Shape, name: str = "axis") -> int:
    """Return ``axis`` counted from the front."""
    index: int = axis if type(axis) is int else integer(axis, name)
    rank = len(shape)
    if not -rank <= index < rank:
        raise AxisError(f"{name} {index} is out of range for shape {tuple(shape)}")
    return index % rank


def some_axes(axis: Any, shape: Shape) -> tuple[int, ...]:
    """Return the axes that an int, a sequence or None names, sorted and counted from the front."""
    if axis is None:
        return tuple(range(len(shape)))
    if not isinstance(axis, (tuple, list)):
        # A 0-d array is its own only slice, as in NumPy's and torch's reductions.
        return () if not shape and axis in (0, -1) else (one_axis(axis, shape),)
    axes = sorted({one_axis(each, shape) for each in axis})
    if len(axes) < len(axis):
        raise ValueError(f"axis {tuple(axis)} names an axis of shape {tuple(shape)} twice")
    return tuple(axes)


def broadcast(first: Shape, second: Shape) -> Shape:
    """Return the shape that two shapes broadcast to."""
    if first == second or not second:
        return first
    if not first:
        return second
    long, short = (first, second) if len(first) >= len(second) else (second, first)
    result = list(long)
    for axis, size in enumerate(short, len(long) - len(short)):
        if result[axis] == 1:
            result[axis] = size
        elif size != 1 and size != result[axis]:
            raise ValueError(f"shapes {tuple(first)} and {tuple(second)} do not broadcast")
    return tuple(result)


def check_expands(name: str, shape: Shape, target: Shape, target_name: str = "the result") -> None:
    """Raise unless ``shape`` broadcasts to ``target`` without making it larger."""
    if shape == target:
        return
    extra = len(target) - len(shape)
    if extra >= 0 and (
        shape == target[extra:] or all(size in (1, target[axis]) for axis, size in enumerate(shape, extra))
    ):
        return
    raise ValueError(f"{name} is {tuple(shape)}, which does not broadcast to {target_name}, {tuple(target)}")


def resized(shape: Shape, axis: int, size: int) -> Shape:
    """Return a shape with another size along one axis."""
    return (*shape[:axis], size, *shape[axis + 1 :])
