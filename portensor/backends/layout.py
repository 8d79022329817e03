"""Where an array's elements lie in memory, and whether two arrays share any."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..base.dtypes import BITS
from ..base.types import Shape
from .base import Backend
from .registry import backend_of


def item_size(x: Any) -> int:
    """Return the bytes that one element takes."""
    return getattr(x, "itemsize", 0) or BITS[backend_of(x).names[x.dtype]] // 8


def element_strides(x: Any) -> Shape:
    """Return the strides in elements. Where they cannot be known, they are taken to be row-major."""
    found = backend_of(x).memory(x) if x.shape else None
    return dense(x.shape) if found is None else tuple([stride // item_size(x) for stride in found[1]])


def axis_order(shape: Shape, strides: Shape) -> list[int]:
    """Return the axes from the outermost in memory. Those that take up none keep their places."""
    telling = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
    ordered = iter(sorted(telling, key=lambda axis: -abs(strides[axis])))
    return [next(ordered) if axis in telling else axis for axis in range(len(shape))]


def dense(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Return the strides, in elements, of an array with no gaps. The default order is row-major."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


def blank(backend: Backend, like: Any, shape: Shape, dtype: str, strides: Shape) -> Any:
    """Allocate an array, without touching its memory, that has the same views as one with these strides."""
    order, steps, expected = axis_order(shape, strides), {}, 1
    for axis in reversed(order):
        if shape[axis] > 1:  # A step of 2 stands for any gap.
            steps[axis] = (1 if abs(strides[axis]) == expected else 2) * (-1 if strides[axis] < 0 else 1)
            expected = abs(strides[axis]) * shape[axis]
    sizes = tuple([shape[axis] * abs(steps.get(axis, 1)) for axis in order])
    x = backend.xp.empty(sizes, dtype=backend.dtypes[dtype], device=backend.device(like))
    if any(step != 1 for step in steps.values()):
        x = x[tuple([slice(None, None, steps.get(axis, 1)) for axis in order])]
    return x if order == sorted(order) else backend.xp.permute_dims(x, tuple(map(order.index, sorted(order))))


def phantom(address: int, shape: Shape, strides: Shape, itemsize: int = 1) -> Any:
    """Return a NumPy array at any address. It must never be read."""
    interface = {
        "data": (address, True),
        "shape": tuple(shape),
        "strides": strides,
        "typestr": f"|V{itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface | {"version": 3}))


def owner_of(x: Any) -> Any:
    """Return the array that a view was taken of, or the array itself if it is no view."""
    while isinstance(x, np.ndarray) and isinstance(x.base, np.ndarray):
        x = x.base
    base = getattr(x, "_base", None)
    return x if base is None else base


def _footprint(x: Any) -> Any:
    if isinstance(x, np.ndarray):
        return x
    found = backend_of(x).memory(x)
    return None if found is None else phantom(found[0], x.shape, found[1], item_size(x))


def shares_memory(a: Any, b: Any) -> bool | None:
    """Whether two arrays, of any libraries, have an element in common. None means that it cannot be known."""
    if isinstance(a, np.generic) or isinstance(b, np.generic) or 0 in a.shape or 0 in b.shape:
        return False
    if a is b or not (backend_of(a).writable and backend_of(b).writable):
        return a is b
    first, second = _footprint(a), _footprint(b)
    if first is None or second is None:
        return None
    try:
        return bool(np.shares_memory(first, second, max_work=1 << 12))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def overlapping(arrays: Sequence[Any]) -> set[int]:
    """Return the positions of the arrays that share memory with another."""
    bounds = [
        (*np.lib.array_utils.byte_bounds(each), place)
        for place, x in enumerate(arrays)
        if backend_of(x).writable and (each := _footprint(x)) is not None
    ]
    found: set[int] = set()
    reaching: list[tuple[int, int]] = []
    for start, stop, place in sorted(bounds):
        reaching = [(end, other) for end, other in reaching if end > start]
        for _, other in reaching:
            if shares_memory(arrays[place], arrays[other]):
                found |= {place, other}
        reaching.append((stop, place))
    return found
