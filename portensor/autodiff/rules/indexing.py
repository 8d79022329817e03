"""Derivatives of the functions that pick elements. An element that is picked twice gets both cotangents."""

import math
from collections import namedtuple
from collections.abc import Callable
from typing import Any

from ...backends import Shape, backend_of, gathering, sampling, slicing
from ..tape import Erased, Patch
from .elementwise import nonzero
from .table import composite, define


def _items(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def is_basic(key: Any) -> bool:
    """Whether a key is made of integers, slices, None and an ellipsis, and so gives a view."""
    return type(key) in (int, slice) or slicing.is_basic(_items(key))


def _may_repeat(xp: Any, key: Any) -> list[Any]:
    """Return the items of a key that are lists or arrays of integers."""
    return [
        item
        for item in _items(key)
        if isinstance(item, (list, tuple, range)) or (getattr(item, "ndim", 0) > 0 and item.dtype != xp.bool)
    ]


def _counting(xp: Any, size: int, like: Any) -> Any:
    return xp.positions(like, size)


def scattered(xp: Any, g: Any, shape: Shape, pick: Callable[[Any], Any]) -> Any:
    """Add each cotangent at the position that ``pick`` took its element from."""
    if 0 in g.shape or not shape:
        return None if shape else xp.sum(g)
    positions: Any = 0
    for axis, size in enumerate(shape):
        # Picking from a broadcast view costs the size of the result, not that of the operand.
        coordinates = xp.reshape(_counting(xp, size, g), (size, *[1] * (len(shape) - 1 - axis)))
        positions = positions * size + pick(xp.broadcast_to(coordinates, shape))
    flat = xp.scatter_reduce(xp.reshape(g, (-1,)), xp.reshape(positions, (-1,)), math.prod(shape), 0, "add")
    return xp.reshape(flat, shape)


def _along_axis(xp: Any, g: Any, shape: Shape, indices: Any, axis: int) -> Any:
    """Undo picking whole slices along an axis."""
    if 0 in g.shape:
        return None
    axis %= len(shape)
    if not hasattr(indices, "shape") or backend_of(indices) is not backend_of(g):
        indices = xp.asarray(indices, device=getattr(g, "device", None))
    indices = xp.reshape(xp.check_indices(indices, shape[axis]), (-1,))
    slices = xp.reshape(g, (*shape[:axis], indices.shape[0], *shape[axis + 1 :]))
    return xp.scatter_reduce(slices, indices, shape[axis], axis, "add")


def _get_item(xp: Any, g: Any, shape: Shape, key: Any) -> Any:
    if backend_of(g).assigns_any_view and is_basic(key):
        return Patch(key, g)
    arrays = _may_repeat(xp, key)
    if not arrays:
        if 0 in g.shape:
            return None
        items = _items(key)
        if (any(item is None for item in items) or slicing.backwards(items)) and slicing.is_basic(items):
            taken = slicing.spans(items, shape)
            key, flipped = slicing.forwards(taken)
            g = xp.reshape(g, tuple(map(len, taken)))
            g = xp.flip(g, axis=flipped) if flipped else g
        return Patch(key, g)
    others = [item for item in _items(key) if item is not arrays[0]]
    slices = len(others) == len(_items(key)) - 1 and all(
        type(i) is slice and i == slice(None) for i in others
    )
    if slices and hasattr(arrays[0], "dtype") and xp.isdtype(arrays[0].dtype, "signed integer"):
        axis = next(place for place, item in enumerate(_items(key)) if item is arrays[0])
        return _along_axis(xp, g, shape, arrays[0], axis)
    return scattered(xp, g, shape, lambda x: xp.getitem(x, key))


def _set_value(xp: Any, g: Any, key: Any) -> Any:
    """Where a key repeats, only the value that was written last counts."""
    picked = xp.getitem(g, key)
    if not _may_repeat(xp, key):
        return xp.astype(picked, picked.dtype)  # a copy, as the tape may go on to erase it from g
    ids = xp.reshape(_counting(xp, math.prod(picked.shape), g), picked.shape)
    winners = xp.with_item(xp.zeros_like(g, dtype=ids.dtype), key, ids)
    return xp.where(xp.getitem(winners, key) == ids, picked, 0)


def _take(xp: Any, g: Any, shape: Shape, indices: Any, axis: int | None = None) -> Any:
    if axis is not None:
        return _along_axis(xp, g, shape, indices, axis)
    flat = _along_axis(xp, g, (math.prod(shape),), indices, 0)
    return None if flat is None else xp.reshape(flat, shape)


def _gather(xp: Any, g: Any, shape: Shape, indices: Any, axis: int) -> Any:
    if indices.ndim > 1 and indices.shape != g.shape:
        indices = xp.broadcast_to(indices, g.shape)
    return xp.scatter_reduce(g, indices, shape[axis], axis, "add")


def _take_along_axis(xp: Any, g: Any, shape: Shape, indices: Any, axis: int = -1) -> Any:
    return _gather(xp, g, shape, xp.check_indices(indices, shape[axis]), axis % len(shape))


def _repeat(xp: Any, g: Any, shape: Shape, repeats: Any, axis: int | None = None) -> Any:
    size = math.prod(shape) if axis is None else shape[axis]
    return _take(xp, g, shape, xp.repeat(_counting(xp, size, g), repeats), axis)


def _scatter_reduce(xp: Any, g: Any, indices: Any, axis: int, reduce: str, values: Any, y: Any) -> Any:
    def total(x: Any, how: str = "add") -> Any:
        return xp.scatter_reduce(x, indices, g.shape[axis], axis, how)

    def back(x: Any) -> Any:
        return xp.gather(x, indices, axis)

    if reduce == "add":
        return back(g)
    if reduce != "mul":  # Ties share the cotangent evenly.
        chosen = (values == back(y)) | xp.isnan(values)
        return xp.where(chosen, back(g / nonzero(xp, total(xp.astype(chosen, g.dtype)))), 0)
    # The product of the others, with zeros kept apart so that nothing divides by one. Two zeros still matter
    # to the second derivative.
    zero = values == 0
    safe, zeros = xp.where(zero, 1, values), xp.where(zero, values, 0)
    others = back(total(xp.astype(zero, _counting(xp, 0, g).dtype))) - xp.astype(
        zero, _counting(xp, 0, g).dtype
    )
    lone = xp.where(others == 0, xp.ones_like(values), xp.where(others == 1, back(total(zeros)) - zeros, 0))
    return back(g * total(safe, "mul")) / safe * lone


def _unique(name: str, fields: str) -> None:
    """Each value is its first occurrence."""
    make: Any = namedtuple
    result = make(name, fields)

    @composite(name)
    def unique(xp: Any, x: Any, /) -> Any:
        found = xp.unique_all(xp.stop_gradient(x))
        values = xp.take(xp.reshape(x, (-1,)), found.indices)
        others = [getattr(found, field) for field in result._fields[1:]]
        return result(values, *others) if others else values


define("getitem", "x key", views=True, x=_get_item)
# The value's pull comes first, as the other may write over the cotangent.
define("with_item", "x key value", value=_set_value, x=lambda g, key: Erased(key))
define("take", "x indices axis", x=_take)
define("take_along_axis", "x indices axis", x=_take_along_axis)
define("gather", "x indices axis", x=_gather)
define("checked", "x valid message", x=lambda g: g, valid=None)
composite("sampled")(sampling.sampled)
composite("scatter_into")(gathering.scatter_into)
define("scatter_reduce", "values indices size axis reduce", values=_scatter_reduce)
define("repeat", "x repeats axis", x=_repeat)
_unique("unique_values", "values")
_unique("unique_counts", "values counts")
_unique("unique_inverse", "values inverse_indices")
_unique("unique_all", "values indices inverse_indices counts")
