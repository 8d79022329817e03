"""The arithmetic of strided views. Offsets and strides are in bytes."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..backends.layout import axis_order, dense, phantom
from ..base.dtypes import BITS
from ..base.types import Shape

ITEM = {name: bits // 8 for name, bits in BITS.items()}


@lru_cache(maxsize=4096)
def dense_bytes(shape: Shape, item: int, order: tuple[int, ...] | None = None) -> Shape:
    """Return the strides of an array with no gaps. The default order is row-major."""
    return tuple([stride * item for stride in dense(shape, order)])


def packed(shape: Shape, strides: Shape, item: int) -> Shape:
    """Return the strides of a dense copy whose axes lie in the same order."""
    return dense_bytes(shape, item, tuple(axis_order(shape, strides)) if len(shape) > 1 else None)


def same_strides(shape: Shape, a: Shape, b: Shape) -> bool:
    """Whether two layouts of a shape put every element in the same place."""
    return a == b or all(x == y or size == 1 for size, x, y in zip(shape, a, b, strict=True))


def extent(shape: Shape, strides: Shape, item: int) -> tuple[int, int]:
    """Return the first byte that a view reaches and the byte after its last, from its first element."""
    low = high = 0
    for size, stride in zip(shape, strides, strict=True):
        if not size:
            return 0, 0
        if stride < 0:
            low += (size - 1) * stride
        else:
            high += (size - 1) * stride
    return low, high + item


def indexed(shape: Shape, strides: Shape, items: tuple[Any, ...]) -> tuple[int, Shape, Shape] | None:
    """Return the offset, shape and strides that a key takes, or None unless it is a valid basic key."""
    offset = axis = 0
    sizes: list[int] = []
    steps: list[int] = []
    rank, expanded = len(shape), False
    for item in items:
        kind = type(item)
        if kind is int and axis < rank:
            size = shape[axis]
            if not -size <= item < size:
                raise IndexError(f"index {item} is out of bounds for axis {axis} with size {size}")
            offset += (item + size if item < 0 else item) * strides[axis]
            axis += 1
        elif kind is slice and axis < rank:
            start, stop, step = item.indices(shape[axis])
            size = stop - start if step == 1 else len(range(start, stop, step))
            sizes.append(size if size > 0 else 0)
            steps.append(step * strides[axis])
            offset += start * strides[axis] if size > 0 else 0
            axis += 1
        elif item is None:
            sizes.append(1)
            steps.append(0)
        elif item is ... and not expanded:
            stop = axis + max(rank - sum(each is not None for each in items) + 1, 0)
            sizes += shape[axis:stop]
            steps += strides[axis:stop]
            axis, expanded = stop, True
        else:
            return None
    return offset, (*sizes, *shape[axis:]), (*steps, *strides[axis:])


@lru_cache(maxsize=1024)
def reshaped(shape: Shape, strides: Shape, item: int, wanted: Shape) -> Shape | None:
    """Return the strides of a reshape that is a view, or None if it has to copy."""
    try:
        return tuple(phantom(1, shape, strides, item).reshape(wanted, copy=False).strides)
    except ValueError:
        return None


class AxisMap(NamedTuple):
    """A view as slices of a dense array."""

    #: The coordinates of the view's first element.
    starts: Shape
    #: For each axis of the view, the array's axis and the step along it. A step of 0 stays in place.
    moves: tuple[tuple[int, int], ...]
    #: If it takes all of the array: for each axis of the view, the array's, or None for a new one.
    order: tuple[int | None, ...] | None


@lru_cache(maxsize=4096)
def axis_map(whole: Shape, layout: Shape, offset: int, shape: Shape, strides: Shape) -> AxisMap | None:
    """Read a view as slices of a dense array, or give None if it merges or splits axes."""
    axes = sorted([axis for axis, size in enumerate(whole) if size > 1], key=lambda axis: -layout[axis])
    starts = [0] * len(whole)
    for axis in axes:
        starts[axis], offset = divmod(offset, layout[axis])
    moves, free, complete = [], list(axes), True
    for size, stride in zip(shape, strides, strict=True):
        if size == 1 or not stride:
            moves.append((0, 0))
            continue
        axis = next((each for each in axes if layout[each] <= abs(stride)), -1)
        if axis not in free or stride % layout[axis]:
            return None
        step = stride // layout[axis]
        if not 0 <= starts[axis] + (size - 1) * step < whole[axis]:
            return None
        free.remove(axis)
        moves.append((axis, step))
        complete = complete and step == 1 and size == whole[axis]
    if offset:
        return None
    order = tuple([axis if step else None for axis, step in moves]) if complete and not free else None
    return AxisMap(tuple(starts), tuple(moves), order)


@lru_cache(maxsize=4096)
def interleaved(distance: int, first: tuple[Shape, Shape, int], second: tuple[Shape, Shape, int]) -> bool:
    """Whether two views, each a shape, strides and an item size, have a byte in common."""
    origin = 1 << 46
    try:
        a, b = phantom(origin, *first), phantom(origin + distance, *second)
        return bool(np.shares_memory(a, b, max_work=1 << 10))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
