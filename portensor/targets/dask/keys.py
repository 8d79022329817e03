"""Indexing and assignment on Dask, with the keys that its own operators refuse or take wrongly."""

import math
from typing import Any

import dask.array as da
import numpy as np

from ...backends.dask.arithmetic import REPAIRS as ARITHMETIC
from ...backends.dask.arithmetic import refuse_lazy
from ...backends.dask.chunks import (
    beside,
    check_known,
    chunk_like,
    grid,
    known,
    lazy,
    on_chunks,
)
from ...backends.registry import array_namespace
from ...base import slicing
from ...base.indices import laid_along
from .gather import check_indices, take
from .joins import in_one_pass
from .mosaics import Mosaic, can_assemble, with_strided_box

_reshape = ARITHMETIC["reshape"]


def _items(key: Any) -> tuple[Any, ...]:
    items = key if isinstance(key, tuple) else (key,)
    for item in items:
        if type(item) is slice:
            refuse_lazy("the bounds of a slice", item.start, item.stop, item.step)
    return tuple([item[()] if type(item) is np.ndarray and not item.ndim else item for item in items])


def _kind(item: Any) -> str:
    """Return "b" for a mask, "i" for an array of integers, and "" for any other item of a key."""
    kind = item.dtype.kind if hasattr(item, "ndim") and not isinstance(item, np.integer) else ""
    return {"b": "b", "i": "i", "u": "i"}.get(kind, "")


def _merged(x: Any, first: int, count: int) -> Any:
    sizes = (*x.shape[:first], math.prod(x.shape[first : first + count]), *x.shape[first + count :])
    return x if count == 1 else _reshape(x, sizes)


def _on_one_axis(x: Any, items: tuple[Any, ...]) -> tuple[Any, Any, int] | None:
    """Rewrite a mask, or adjacent integer arrays, as an index on one axis: ``(x, index, axis)``."""
    if len(items) == 1 and _kind(mask := items[0]) == "b" and known(x) and known(mask):
        if mask.shape != x.shape[: mask.ndim]:
            raise IndexError(f"a mask of shape {mask.shape} does not fit an array of shape {x.shape}")
        x, flat = _merged(x, 0, mask.ndim), _merged(mask, 0, mask.ndim)
        return x, flat.rechunk(x.chunks[:1]) if isinstance(flat, da.Array) else np.flatnonzero(flat), 0
    if "b" in map(_kind, items) or not any(_kind(item) and item.ndim for item in items):
        return None
    places = [place for place, item in enumerate(items) if _kind(item) or isinstance(item, (int, np.integer))]
    before, indices, after = items[: places[0]], items[places[0] : places[-1] + 1], items[places[-1] + 1 :]
    whole = all(item is ... or (type(item) is slice and item == slice(None)) for item in (*before, *after))
    if not whole or len(indices) > len(places) or sum(item is not ... for item in items) > x.ndim:
        return None
    first, flat = x.ndim - len(after) - len(indices) if ... in before else len(before), 0
    check_known(x)
    for each, size in zip(indices, x.shape[first:], strict=False):
        flat = flat * size + check_indices(each, size)
    return _merged(x, first, len(indices)), flat, first


def _opened(x: Any, items: tuple[Any, ...]) -> tuple[tuple[Any, ...], dict[int, Any]]:
    """Check a key's integer arrays. If all are 0-d, replace them with ``:`` and return them by axis."""
    widths = [0 if i is None or i is ... else i.ndim if _kind(i) == "b" else 1 for i in items]
    if sum(widths) > x.ndim:
        raise IndexError(f"{sum(widths)} indices are too many for shape {x.shape}")
    checked, scalars, source, axis = list(items), {}, 0, 0
    for place, (item, width) in enumerate(zip(items, widths, strict=True)):
        if _kind(item) == "i":
            check_known(x)
            checked[place] = scalars[axis] = check_indices(item, x.shape[source])
        width = x.ndim - sum(widths) if item is ... else width
        source, axis = source + width, axis + (1 if item is None else width * (not np.isscalar(item)))
    key = tuple([slice(None) if _kind(item) == "i" and not item.ndim else item for item in items])
    return (key, scalars) if slicing.is_basic(key) else (tuple(checked), {})


def _by_axes(x: Any, items: tuple[Any, ...]) -> Any:
    """Index with several arrays of integers that are apart, beside slices, or an open mesh, or give None."""
    if (
        any(item is None for item in items)
        or "b" in map(_kind, items)
        or sum(i is not ... for i in items) > x.ndim
    ):
        return None
    at = next((place for place, item in enumerate(items) if item is ...), len(items))
    whole = [slice(None)] * (x.ndim - sum(item is not ... for item in items))
    full = (*items[:at], *whole, *items[at + 1 :])
    arrays = {axis: item for axis, item in enumerate(full) if type(item) is not slice}
    ranks = [item.ndim if _kind(item) else 0 for item in arrays.values()]
    if (
        len(arrays) < 2
        or not any(ranks)
        or not all(_kind(i) or slicing.is_basic((i,)) for i in arrays.values())
    ):
        return None
    x = x[tuple([slice(None) if axis in arrays else item for axis, item in enumerate(full)])]
    places = [place for place, item in enumerate(items) if type(item) is not slice and item is not ...]
    first = min(arrays) if places[-1] - places[0] < len(places) else 0
    x = da.moveaxis(x, list(arrays), range(first, first + len(arrays)))
    indices = list(enumerate(arrays.values()))
    if not all(
        rank == len(arrays) and item.size == item.shape[i]
        for rank, (i, item) in zip(ranks, indices, strict=True)
    ):
        merged, flat, axis = _on_one_axis(x, (*[slice(None)] * first, *arrays.values()))  # type: ignore[misc]
        return take(merged, flat, axis=axis)
    for axis, item in indices:  # This is what np.ix_ gives.
        if type(item) is not np.ndarray or not np.array_equal(item.ravel(), np.arange(x.shape[first + axis])):
            x = take(x, _reshape(item, (-1,)), axis=first + axis)
    return x


def _get_item(x: Any, key: Any, /) -> Any:
    """Index with several arrays of integers, or with one of any rank, which Dask's own operator cannot."""
    x, items = lazy(x), _items(key)
    if known(x) and (picked := _by_axes(x, items)) is not None:
        return picked
    if found := _on_one_axis(x, items):
        x, flat, axis = found
        return x[flat] if _kind(flat) == "b" else take(x, flat, axis=axis)
    key, scalars = _opened(x, items)
    x = x[key]
    for axis in reversed(scalars):
        x = take(x, scalars[axis][None], axis=axis)[(*[slice(None)] * axis, 0)]
    return x


def _fitted(value: Any, shape: Any) -> Any:
    """Broadcast the value of an assignment, which may have more leading axes of size 1."""
    check_known(value)
    return da.broadcast_to(_reshape(value, value.shape[max(value.ndim - len(shape), 0) :]), shape)


_UNLIKE = "a value of unknown size must come from the same mask and chunks; call compute_chunk_sizes() on it"


def _filled_here(x: Any, mask: Any, value: Any) -> Any:
    if len(value) != mask.sum():
        raise ValueError(_UNLIKE)
    return on_chunks("with_item", 1, x, mask, value)


def _with_mask(x: Any, mask: Any, value: Any) -> Any:
    """Assign through a lazy mask of the first axis. Dask's own assignment takes only a scalar."""
    xp, axes = array_namespace(x), tuple(range(x.ndim))
    if not known(value):  # As in y[mask] = f(x[mask]), each chunk of the value belongs to one of x.
        if value.ndim != x.ndim or value.numblocks[0] != x.numblocks[0] or value.shape[1:] != x.shape[1:]:
            raise ValueError(_UNLIKE)
        value = value.rechunk({axis: x.chunks[axis] for axis in axes[1:]})
        options = {"align_arrays": False, "adjust_chunks": dict(enumerate(x.chunks)), "meta": x._meta}
        return da.blockwise(_filled_here, axes, x, axes, mask, (0,), value, axes, token="fill", **options)
    count = value.shape[-x.ndim] if value.ndim >= x.ndim else 1
    value = _fitted(value, (count, *x.shape[1:]))
    if count != 1:
        message = f"{count} values were assigned through a mask that selects another number"
        mask = xp.checked(mask, da.sum(mask) == count, message)
        value = take(value, da.maximum(da.cumsum(mask, axis=0) - 1, 0), axis=0) if count else x
    return da.where(mask[(..., *[None] * (x.ndim - 1))], value, x)


def _with_item(x: Any, key: Any, value: Any, /) -> Any:
    # Dask's own assignment ignores a lazy index that is out of range. It fails on several arrays of indices,
    # on a 0-d one, on None, and on a key that selects nothing.
    x, items, xp = lazy(x), _items(key), array_namespace(lazy(x))
    value = lazy(value).astype(x.dtype) if hasattr(value, "dtype") else beside(x, value, x.dtype)
    if len(items) == 1 and _kind(mask := items[0]) == "b" and mask.shape == x.shape and not value.ndim:
        return xp.chunk_like(da.where(lazy(mask), value, x), x)  # with no need to flatten either
    if found := _on_one_axis(x, items):
        merged, flat, axis = found
        if _kind(flat) == "b":
            merged = _with_mask(merged, flat, value)
        else:
            value = _fitted(value, (*merged.shape[:axis], *flat.shape, *merged.shape[axis + 1 :]))
            value = _merged(value, axis, flat.ndim)
            merged = xp.scatter_into(merged, _reshape(flat, (-1,)), value, axis, "set")
        return xp.chunk_like(_reshape(merged, x.shape), x)
    key, scalars = _opened(x, items)
    result = x.copy()
    if slicing.is_basic(key):
        check_known(x)
        taken, selected = slicing.spans(key, x.shape), slicing.sliced_shape(key, x.shape)
        if 0 in selected:
            return result
        if value.ndim:
            value = _fitted(value, [size for axis, size in enumerate(selected) if axis not in scalars])
        if scalars:
            old, value = x[key], da.expand_dims(value, tuple(scalars)) if value.ndim else value
            for axis, index in scalars.items():
                (places,) = grid(x, (selected[axis],), np.intp, (old.chunks[axis],))
                value = da.where(laid_along(xp, places, axis, old.ndim) == index, value, old)
        value = _reshape(value, tuple(map(len, taken))) if value.ndim else value
        if can_assemble(x) and all(each.step == 1 for each in taken):
            if not value.ndim:
                chunks = Mosaic.of(x).sliced(taken).chunks
                value = da.broadcast_to(value, tuple(map(len, taken)), chunks)
            return Mosaic.of(x).with_box(tuple(taken), Mosaic.of(lazy(value))).array()
        if can_assemble(x) and all(each.step > 0 for each in taken):
            return with_strided_box(x, tuple(taken), lazy(value))
        key = tuple(map(slicing.as_slice, taken))
    result[key[0] if len(key) == 1 else key] = value  # With unknown sizes, Dask takes only a bare mask.
    return result


def _set_item(x: Any, key: Any, value: Any, /) -> None:
    """Carry out ``x[key] = value``, which gives the array ``x`` a new graph."""
    if not known(x) or not known(np.empty(0) if np.isscalar(value) else lazy(value)):
        x[key] = value
        return
    old, *items, value = in_one_pass([x, *_items(key), value])
    new = chunk_like(_with_item(old, tuple(items), value), x)
    da.maximum(new, new, out=x)  # Only a ufunc has a public way to replace a graph.


REPAIRS: dict[str, Any] = {"set_item": _set_item, "getitem": _get_item, "with_item": _with_item}
