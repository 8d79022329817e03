"""Gathering on Dask, along chunked axes, without merging their chunks."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import dask.array as da
import numpy as np
from dask.layers import ArrayChunkShapeDep

from ...backends.dask.arithmetic import REPAIRS as ARITHMETIC
from ...backends.dask.arithmetic import refuse_lazy
from ...backends.dask.chunks import (
    beside,
    check_known,
    chunk_namespace,
    combined,
    filled,
    grid,
    known,
    lazy,
    meta,
    on_chunks,
    spans,
)
from ...backends.dask.memory import chunk_bytes, held_bytes
from ...backends.numpy_dtypes import kind_of
from ...backends.registry import array_namespace
from ...base import slicing
from ...base.indices import laid_along
from ...base.shapes import broadcast, one_axis, resized
from ...base.types import Shape
from .shuffle import shuffle
from .stages import is_large

_reshape = ARITHMETIC["reshape"]
_SAMPLE = 1 << 18


def _check_indices(indices: Any, size: int, negative: bool = True, /) -> Any:
    # Dask answers a lazy index that is out of range with some other element.
    if not isinstance(indices, da.Array):
        return on_chunks("check_indices", 1, np.asarray(indices), size, negative)
    check = functools.partial(on_chunks, "check_indices", 1)
    return da.map_blocks(
        check, indices, size, negative, meta=meta(indices, indices.ndim, np.intp), token="check_indices"
    )


def _take(x: Any, indices: Any, /, *, axis: int | None = None) -> Any:
    x = lazy(x)
    x, axis = (_reshape(x, (-1,)), 0) if axis is None else (x, one_axis(axis, x.shape))
    check_known(x)
    indices = _check_indices(lazy(indices) if isinstance(indices, da.Array) else indices, x.shape[axis])
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if 0 in shape or 0 in x.shape:
        if 0 not in indices.shape and not x.shape[axis]:
            raise IndexError("every index is out of range for an axis of size 0")
        return filled(x, shape, x.dtype, 0)
    flat = indices if indices.ndim == 1 else _reshape(indices, (-1,))
    direct = not isinstance(flat, da.Array) and x.numblocks[axis] > 1 and _streams(x, flat, axis)
    picked = x[(*[slice(None)] * axis, flat)] if direct else _gather(x, flat, axis)
    return picked if indices.ndim == 1 else _reshape(picked, shape)


def _found_here(indices: Any, x: Any, span: Any, axis: int) -> Any:
    """Return where in ``indices`` this chunk's slices are wanted, and those slices."""
    xp = chunk_namespace(x)
    local = xp.asarray(indices) - int(span[0])
    (places,) = xp.nonzero((local >= 0) & (local < x.shape[axis]))
    return places, xp.take(x, local[places], axis=axis)


def _in_order(found: Iterable[Any], shape: Shape, axis: int) -> Any:
    """Put each source's slices in their places as they come, so that they are never all held."""
    result = None
    for places, slices in found:
        result = np.empty_like(slices, order="C", shape=shape) if result is None else result
        result[(*[slice(None)] * axis, places)] = slices
    return result


def _gather(x: Any, indices: Any, axis: int) -> Any:
    """Take with any indices. Each chunk of ``x`` hands over only the slices that are wanted from it."""
    axes = tuple(map(str, range(x.ndim)))
    slab = math.prod(resized(x.chunksize, axis, x.itemsize))
    longest = max(*x.chunks[axis], chunk_bytes() // slab)
    if not isinstance(indices, da.Array):  # The graph holds them, so in the fewest bytes, and only once.
        narrow = indices.astype(np.min_scalar_type(-x.shape[axis] - 1))
        indices = da.from_array(narrow, chunks=longest if len(narrow) > 1.5 * longest else -1, asarray=False)
    elif max(indices.chunks[0]) > 1.5 * longest:
        indices = indices.rechunk(longest)
    sources = [x, (*axes[:axis], "source", *axes[axis + 1 :]), spans(x.chunks[axis]), ("source",)]
    large = is_large(x) and indices.shape[0] * slab > held_bytes()
    found = shuffle(functools.partial(_found_here, axis=axis), indices, sources, axis, large)
    chunks = (*x.chunks[:axis], indices.chunks[0], *x.chunks[axis + 1 :])
    options = {"adjust_chunks": dict(zip(axes, chunks, strict=True)), "align_arrays": False, "meta": x._meta}
    return da.blockwise(
        _in_order, axes, found, axes, ArrayChunkShapeDep(chunks), axes, axis=axis, token="take", **options
    )


def _streams(x: Any, indices: Any, axis: int) -> bool:
    """Whether known indices visit the chunks roughly in order, so that few slices need buffering."""
    slab = math.prod(resized(x.chunksize, axis, x.itemsize))
    if not is_large(x) or len(indices) * slab <= held_bytes():
        return True
    step = -(-len(indices) // _SAMPLE)  # The estimate from all of them would take much memory itself.
    sources = np.searchsorted(np.cumsum(x.chunks[axis]), indices[::step], side="right")
    _, firsts, counts = np.unique(sources, return_index=True, return_counts=True)
    order = np.argsort(firsts)
    waiting = np.cumsum(counts[order]) - firsts[order]
    return bool(waiting.max() * step * slab <= max(held_bytes(), 2 * max(x.chunks[axis]) * slab))


def _picked_here(x: Any, indices: Any, span: Any, axis: int) -> Any:
    """Take the elements in this chunk. Fill the rest with the additive identity, -0.0 for floats."""
    xp, local = chunk_namespace(x), indices - int(span[0])
    inside = (local >= 0) & (local < x.shape[axis])
    picked = xp.take_along_axis(x, xp.where(inside, local, 0), axis=axis)
    nothing = xp.zeros((), dtype=x.dtype)
    return xp.where(inside, picked, -nothing if kind_of(x.dtype) in "fc" else nothing)[None, ...]


def _take_along_axis(x: Any, indices: Any, /, *, axis: int = -1) -> Any:
    x, axis = lazy(x), one_axis(axis, x.shape)
    for each in (x, indices):
        check_known(each)
    if x.ndim != indices.ndim:
        raise ValueError(
            f"take_along_axis: x is {x.shape} and indices is {indices.shape}; the ranks must match"
        )
    indices = lazy(_check_indices(indices, x.shape[axis]))
    shape = broadcast((*x.shape[:axis], 1, *x.shape[axis + 1 :]), indices.shape)
    if 0 in shape:
        return filled(x, shape, x.dtype, 0)
    axes = tuple(map(str, range(x.ndim)))
    x, indices = _aligned(x, indices, axis)
    parts = da.blockwise(
        _picked_here,
        ("source", *axes),
        *(x, (*axes[:axis], "source", *axes[axis + 1 :])),
        *(indices, axes),
        *(spans(x.chunks[axis]), ("source",)),
        axis=axis,
        align_arrays=False,
        adjust_chunks={"source": 1},
        meta=meta(x, x.ndim + 1, x.dtype),
        token="take_along_axis",
    )
    return combined(parts, "add")


def _aligned(x: Any, indices: Any, axis: int) -> tuple[Any, Any]:
    """Give two arrays the same sizes and chunks on every axis but one."""
    shapes = [[max(pair) for pair in zip(x.shape, indices.shape, strict=True)] for _ in range(2)]
    shapes[0][axis], shapes[1][axis] = x.shape[axis], indices.shape[axis]
    chunks = {i: (x if x.shape[i] > 1 else indices).chunks[i] for i in range(x.ndim) if i != axis}
    first, second = (
        da.broadcast_to(each, shape).rechunk(chunks) for each, shape in zip((x, indices), shapes, strict=True)
    )
    return first, second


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
        flat = flat * size + _check_indices(each, size)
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
            checked[place] = scalars[axis] = _check_indices(item, x.shape[source])
        width = x.ndim - sum(widths) if item is ... else width
        source, axis = source + width, axis + (1 if item is None else width * (not np.isscalar(item)))
    key = tuple([slice(None) if _kind(item) == "i" and not item.ndim else item for item in items])
    return (key, scalars) if slicing.is_basic(key) else (tuple(checked), {})


def _get_item(x: Any, key: Any, /) -> Any:
    """Index with several arrays of integers, or with one of any rank, which Dask's own operator cannot."""
    x, items = lazy(x), _items(key)
    if found := _on_one_axis(x, items):
        x, flat, axis = found
        return x[flat] if _kind(flat) == "b" else _take(x, flat, axis=axis)
    key, scalars = _opened(x, items)
    x = x[key]
    for axis in reversed(scalars):
        x = _take(x, scalars[axis][None], axis=axis)[(*[slice(None)] * axis, 0)]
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
        value = _take(value, da.maximum(da.cumsum(mask, axis=0) - 1, 0), axis=0) if count else x
    return da.where(mask[(..., *[None] * (x.ndim - 1))], value, x)


def _with_item(x: Any, key: Any, value: Any, /) -> Any:
    # Dask's own assignment ignores a lazy index that is out of range. It fails on several arrays of indices,
    # on a 0-d one, on None, and on a key that selects nothing.
    x, items, xp = lazy(x), _items(key), array_namespace(lazy(x))
    value = lazy(value).astype(x.dtype) if hasattr(value, "dtype") else beside(x, value, x.dtype)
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
        key = tuple(map(slicing.as_slice, taken))
    result[key[0] if len(key) == 1 else key] = value  # With unknown sizes, Dask takes only a bare mask.
    return result


def _repeat(x: Any, repeats: Any, /, *, axis: int | None = None) -> Any:
    x = lazy(x)
    x, axis = (_reshape(x, (-1,)), 0) if axis is None else (x, one_axis(axis, x.shape))
    if isinstance(repeats, int) and repeats and 0 not in x.shape:
        return da.repeat(x, repeats, axis=axis)
    if not isinstance(repeats, da.Array):
        return _take(x, np.repeat(np.arange(x.shape[axis]), repeats), axis=axis)
    counts = da.broadcast_to(repeats, (x.shape[axis],)).rechunk((x.chunks[axis],))
    axes = tuple(range(x.ndim))
    return da.blockwise(
        functools.partial(on_chunks, "repeat", 2, axis=axis),
        axes,
        *(x, axes),
        *(counts, (axis,)),
        adjust_chunks={axis: lambda _: math.nan},
        meta=x._meta,
        token="repeat",
    )


def _triangle(lower: bool, x: Any, /, *, k: int = 0) -> Any:
    # Dask's own go through the dtype of x for their indices.
    check_known(x := lazy(x))
    rows, columns = grid(x, x.shape[-2:], np.intp, x.chunks[-2:])
    kept = columns <= rows[:, None] + k if lower else columns >= rows[:, None] + k
    return x if 0 in x.shape else da.where(kept, x, x.dtype.type(0))


def _eye(
    n_rows: int, n_cols: int | None = None, /, *, k: int = 0, dtype: Any = None, device: Any = None
) -> Any:
    # Dask's own leaves chunks out of a wide matrix.
    ones = da.ones((n_rows, n_rows if n_cols is None else n_cols), dtype=float if dtype is None else dtype)
    return _triangle(True, _triangle(False, ones, k=k), k=k)


REPAIRS: dict[str, Any] = {
    "check_indices": _check_indices,
    "eye": _eye,
    "tril": functools.partial(_triangle, True),
    "triu": functools.partial(_triangle, False),
    "gather": lambda x, indices, axis: (_take if indices.ndim == 1 else _take_along_axis)(
        x, indices, axis=axis
    ),
    "getitem": _get_item,
    "repeat": _repeat,
    "take": _take,
    "take_along_axis": _take_along_axis,
    "with_item": _with_item,
}
