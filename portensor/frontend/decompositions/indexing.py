"""Indexing, assignment, and the functions that pick elements."""

import operator
from collections import namedtuple
from typing import Any

import numpy as np

from ...base.dtypes import KIND, SCALAR_KINDS
from ...base.shapes import one_axis, resized
from ...base.slicing import items_of
from ...ir.batching import with_shape
from ...ir.trace import NotRecordable, bind, is_differentiated, layers
from ...primitives.gather_scatter import CHECK_INDICES, GATHER
from ...primitives.items import ARRAY, GETITEM, WITH_ITEM, Key, emptied
from ..array import TracedArray, apply, lift
from ..namespace import namespace_for
from ..promotion import as_array, cast
from ..scope import SEQUENCES
from .table import Function, decomposes, index_dtype

_PLAIN = frozenset((int, bool, type(None), type(...)))
_FEW_REPEATS = 4


def _bound(number: Any) -> int | None:
    if getattr(getattr(number, "backend", None), "lazy", False):  # __index__ would compute it
        raise NotRecordable("a lazy bound")
    return None if number is None else operator.index(number)


def _item(x: TracedArray, item: Any) -> Any:
    if type(item) is slice:
        return slice(_bound(item.start), _bound(item.stop), _bound(item.step))
    if isinstance(item, np.integer):
        return int(item)
    array = as_array(item, x)
    if isinstance(item, SEQUENCES) and 0 in array.shape:
        return cast(array, index_dtype(x))
    if array.backend is not x.backend and not x.backend.lazy and not array.backend.lazy:
        return lift(namespace_for(x.backend).asarray(array.exported(np.asarray), device=x.device))
    return array


def _key(x: TracedArray, key: Any) -> tuple[Key, list[Any]]:
    """Return a key for a primitive, and its index arrays."""
    items = items_of(key)
    for item in items:
        if type(item) not in _PLAIN and not (
            type(item) is slice and _PLAIN.issuperset((type(item.start), type(item.stop), type(item.step)))
        ):
            break
    else:
        return items, []
    return emptied(tuple([item if type(item) in _PLAIN else _item(x, item) for item in items]))


def _only_axis(x: TracedArray, key: Key, arrays: list[Any]) -> int | None:
    """Return the axis along which a key takes whole slices with one array of integers, if it does."""
    if len(arrays) != 1 or KIND[arrays[0].dtype_name] not in "iu" or 0 in (*x.shape, *arrays[0].shape):
        return None
    items = [item for item in key if item is not ...]
    if (
        len(items) > x.ndim
        or len(key) > len(items) + 1
        or any(i is not ARRAY and i != slice(None) for i in items)
    ):
        return None
    return items.index(ARRAY) + (x.ndim - len(items) if ... in key[: key.index(ARRAY)] else 0)


@decomposes("getitem", views=True)
def _getitem(host: Function, x: Any, key: Any, /) -> Any:
    template, arrays = _key(x, key)
    if x.backend.lazy and (axis := _only_axis(x, template, arrays)) is not None:
        return _take(host, x, arrays[0], axis)  # which Dask's planner sees through
    values = (x.value, *[each.value for each in arrays]) if arrays else (x.value,)
    return TracedArray(bind(GETITEM, values, x.dtype_name, template))


def assignment(x: TracedArray, key: Any, value: Any) -> tuple[Key, Any, list[Any]]:
    """Return the key of ``x[key] = value`` as a primitive takes it, the value, and the index arrays."""
    template, arrays = _key(x, key)
    if type(value) not in SCALAR_KINDS:
        value = as_array(value, x)
        if KIND[value.dtype_name] == "c" != KIND[x.dtype_name]:
            raise TypeError(f"a {value.dtype_name} value cannot be written into a {x.dtype_name} array")
        value = cast(value, x.dtype_name)
        while value.ndim and value.shape[0] == 1:  # Assignment drops these axes, however many there are.
            value = TracedArray(with_shape(value.value, value.shape[1:]))
    return template, value, arrays


@decomposes("with_item", fuses=False, array=True)
def with_item(host: Any, x: Any, key: Any, value: Any, donate: bool = False, /) -> Any:
    """Return what ``x`` would be after ``x[key] = value``."""
    template, value, arrays = assignment(x := lift(x), key, value)
    return apply(WITH_ITEM, (x, value, *arrays), x.dtype_name, template, donate)


@decomposes("check_indices")
def _check_indices(host: Any, indices: Any, size: int, negative: bool = True, /) -> Any:
    if KIND[lift(indices).dtype_name] not in "iu":
        raise NotRecordable("indices")
    return apply(CHECK_INDICES, (indices,), index_dtype(indices), size, negative)


@decomposes("gather")
def _gather(host: Any, x: Any, indices: Any, axis: int, /) -> Any:
    GATHER.shape([tuple(x.shape), tuple(indices.shape)], axis)
    return apply(GATHER, (lift(x), lift(indices)), x.dtype_name, axis)


@decomposes("take")
def _take(host: Any, x: Any, indices: Any, /, axis: int | None = None) -> Any:
    xp, indices = namespace_for(x.backend), _item(x, np.asarray(indices) if type(indices) is int else indices)
    x, axis = (xp.reshape(x, (-1,)), 0) if axis is None else (x, one_axis(axis, x.shape))
    flat = indices if indices.ndim == 1 else xp.reshape(indices, (-1,))
    taken = _gather(host, x, _check_indices(host, flat, x.shape[axis]), axis)
    return xp.reshape(taken, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@decomposes("take_along_axis")
def _take_along_axis(host: Any, x: Any, indices: Any, /, axis: int = -1) -> Any:
    axis = one_axis(axis, x.shape)
    if indices.ndim != x.ndim:
        raise NotRecordable("indices")
    return _gather(host, x, _check_indices(host, indices, x.shape[axis]), axis)


@decomposes("repeat", fuses=False)
def _repeat(host: Any, x: Any, repeats: Any, /, axis: int | None = None) -> Any:
    xp = namespace_for(x.backend)
    x, axis = (xp.reshape(x, (-1,)), 0) if axis is None else (x, one_axis(axis, x.shape))
    # A kernel then needs no indices. A lazy array's chunks grow, so that is for a few repeats only.
    if type(repeats) is int and repeats >= 0 and not (x.backend.lazy and repeats > _FEW_REPEATS):
        spread = xp.broadcast_to(
            xp.expand_dims(x, axis=axis + 1), (*x.shape[: axis + 1], repeats, *x.shape[axis + 1 :])
        )
        return xp.reshape(xp.astype(spread, x.dtype), resized(x.shape, axis, x.shape[axis] * repeats))
    if not layers(x.value):  # Only the counts are traced, as in the call below.
        raise NotRecordable("counts")
    return _gather(host, x, xp.repeat(xp.iota(x, x.shape[axis]), repeats), axis)


def _unique(name: str, fields: str) -> None:
    """Each value is its first occurrence."""
    make: Any = namedtuple
    result = make(name, fields)

    @decomposes(name, fuses=False)
    def unique(host: Any, x: Any, /) -> Any:
        if not is_differentiated(x.value):
            raise NotRecordable("no derivative is needed")
        xp = namespace_for(x.backend)
        found = xp.unique_all(xp.stop_gradient(x))
        values = xp.take(xp.reshape(x, (-1,)), found.indices)
        others = [getattr(found, field) for field in result._fields[1:]]
        return result(values, *others) if others else values


_unique("unique_values", "values")
_unique("unique_counts", "values counts")
_unique("unique_inverse", "values inverse_indices")
_unique("unique_all", "values indices inverse_indices counts")
