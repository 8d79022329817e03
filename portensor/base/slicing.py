"""Keys made of integers, slices, None and an ellipsis."""

from numbers import Integral
from typing import Any

import numpy as np

from .types import Shape

_BASIC = (int, slice, type(None), type(...), Integral)
_USUAL = frozenset(_BASIC)


def is_basic(items: tuple[Any, ...]) -> bool:
    """Whether a key is made of integers, slices, None and an ellipsis."""
    return _USUAL.issuperset(map(type, items)) or all(
        isinstance(x, _BASIC) and type(x) is not bool for x in items
    )


def spans(items: tuple[Any, ...], shape: Shape) -> list[range]:
    """Return the indices that a basic key takes along each axis."""
    given = [item for item in items if item is not None]
    place = given.index(...) if ... in given else len(given)
    rest = given[place + 1 :]
    given = [*given[:place], *[slice(None)] * (len(shape) - place - len(rest)), *rest]
    if len(given) != len(shape):
        raise IndexError(f"{len(given)} indices are too many for shape {tuple(shape)}")
    taken = [range(size)[item] for item, size in zip(given, shape, strict=True)]
    return [range(each, each + 1) if isinstance(each, int) else each for each in taken]


def sliced_shape(items: tuple[Any, ...], shape: Shape) -> Shape:
    """Return the shape of what a basic key takes."""
    return tuple(np.broadcast_to(False, shape)[items].shape)


def as_slice(span: range) -> slice:
    """Return the slice that takes these indices, with bounds that the standard allows."""
    if not span:
        return slice(0)
    stop = span[-1] + (1 if span.step > 0 else -1)
    return slice(span.start, None if stop < 0 else stop, span.step)


def backwards(items: tuple[Any, ...]) -> bool:
    """Whether a key has a negative step."""
    return any(type(item) is slice and item.step is not None and item.step < 0 for item in items)


def forwards(taken: list[range]) -> tuple[tuple[slice, ...], tuple[int, ...]]:
    """Return a key that takes the same indices with no negative step, and the axes that it reverses."""
    flipped = tuple([axis for axis, span in enumerate(taken) if span.step < 0])
    return tuple([as_slice(span[::-1] if span.step < 0 else span) for span in taken]), flipped


def span(axis: int, start: int | None, stop: int | None) -> tuple[Any, ...]:
    """Return the key that takes a range along one axis."""
    return (*[slice(None)] * axis, slice(start, stop), ...)


def items_of(key: Any) -> tuple[Any, ...]:
    """Return the items of a key, which need not be a tuple."""
    return key if isinstance(key, tuple) else (key,)
