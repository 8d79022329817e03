"""Gathering on Dask, along chunked axes, without merging their chunks."""

import functools
import itertools
import math
from typing import Any

import dask.array as da
import numpy as np

from .. import slicing
from ..gathering import resized
from ..ordering import span as along
from ..registry import array_namespace
from ..shapes import broadcast, one_axis
from .arithmetic import REPAIRS as ARITHMETIC
from .chunks import check_known, combined, filled, lazy, meta, on_chunks, spans
from .exchange import exchanged
from .memory import chunk_bytes, held_bytes
from .passes import is_large

_reshape = ARITHMETIC["reshape"]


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
    picked = x[(*[slice(None)] * axis, flat)] if direct else _gather(x, lazy(flat), axis)
    return picked if indices.ndim == 1 else _reshape(picked, shape)


def _found_here(indices: Any, x: Any, span: Any, axis: int) -> Any:
    """Return where in ``indices`` this chunk's slices are wanted, and those slices."""
    xp, local = array_namespace(x), indices - int(span[0])
    (places,) = xp.nonzero((local >= 0) & (local < x.shape[axis]))
    return places, xp.take(x, local[places], axis=axis)


def _in_order(found: list[Any], axis: int) -> Any:
    places, slices = zip(*found, strict=True)
    xp = array_namespace(slices[0])
    return xp.take(xp.concat(slices, axis=axis), xp.argsort(xp.concat(places)), axis=axis)


def _gather(x: Any, indices: Any, axis: int) -> Any:
    """Take with lazy indices. Each chunk of ``x`` hands over only the slices that are wanted from it."""
    axes = tuple(map(str, range(x.ndim)))
    slab = math.prod(resized(x.chunksize, axis, x.itemsize))
    if max(indices.chunks[0]) > 1.5 * (longest := max(*x.chunks[axis], chunk_bytes() // slab)):
        indices = indices.rechunk(longest)
    sources = [(x, (*axes[:axis], "source", *axes[axis + 1 :])), (spans(x.chunks[axis]), ("source",))]
    large = is_large(x) and indices.shape[0] * slab > held_bytes()
    found = exchanged(functools.partial(_found_here, axis=axis), indices, sources, axis, large)
    chunks = dict(zip(axes, (*x.chunks[:axis], indices.chunks[0], *x.chunks[axis + 1 :]), strict=True))
    return da.blockwise(
        _in_order, axes, found, axes, axis=axis, adjust_chunks=chunks, meta=x._meta, token="take"
    )


def _streams(x: Any, indices: Any, axis: int) -> bool:
    """Whether known indices use up the chunks in turn, so that few slices wait for their place."""
    slab = math.prod(resized(x.chunksize, axis, x.itemsize))
    if not is_large(x) or len(indices) * slab <= held_bytes():
        return True
    sources = np.searchsorted(np.cumsum(x.chunks[axis]), indices, side="right")
    _, firsts, counts = np.unique(sources, return_index=True, return_counts=True)
    order = np.argsort(firsts)
    waiting = np.cumsum(counts[order]) - firsts[order]
    return bool(waiting.max() * slab <= max(held_bytes(), 2 * max(x.chunks[axis]) * slab))


def _picked_here(x: Any, indices: Any, span: Any, axis: int) -> Any:
    """Take what lies in this chunk. Elsewhere give what adds nothing, even to a negative zero."""
    xp, local = array_namespace(x), indices - int(span[0])
    inside = (local >= 0) & (local < x.shape[axis])
    picked = xp.take_along_axis(x, xp.where(inside, local, 0), axis=axis)
    nothing = xp.zeros((), dtype=x.dtype)
    return xp.where(inside, picked, -nothing if x.dtype.kind in "fc" else nothing)[None, ...]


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


def _windows(x: Any, size: int, axis: int, step: int, /) -> Any:
    """Give each chunk the windows that start in it, with as much of the next chunks as they reach."""
    x, count, pieces = lazy(x), (x.shape[axis] - size) // step + 1, []
    if 0 in x.shape:
        return filled(x, (*resized(x.shape, axis, count), size), x.dtype, 0)
    firsts = {min(-(-start // step), count) for start in itertools.accumulate(x.chunks[axis], initial=0)}
    bounds = list(itertools.pairwise(sorted(firsts)))
    for first, stop in bounds:
        pieces.append(x[along(axis, first * step, (stop - 1) * step + size)])
    reaching = da.concatenate(pieces, axis).rechunk({axis: tuple(piece.shape[axis] for piece in pieces)})
    chunks = (*x.chunks[:axis], tuple(b - a for a, b in bounds), *x.chunks[axis + 1 :], (size,))
    local, kind = functools.partial(on_chunks, "windows", 1), meta(x, x.ndim + 1, x.dtype)
    return da.map_blocks(local, reaching, size, axis, step, chunks=chunks, new_axis=x.ndim, meta=kind)


def _get_item(x: Any, key: Any, /) -> Any:
    """Index with several arrays of integers, or with one of any rank, which Dask's own operator cannot."""
    x, items = lazy(x), key if isinstance(key, tuple) else (key,)
    arrays = [item for item in items if getattr(item, "ndim", 0)]
    if not arrays or any(each.dtype.kind not in "iu" for each in arrays):
        return x[key]
    first = next(place for place, item in enumerate(items) if type(item) is not slice or item != slice(None))
    indices = list(
        itertools.takewhile(lambda item: isinstance(item, int) or hasattr(item, "ndim"), items[first:])
    )
    rest = items[first + len(indices) :]
    if first + len(indices) > x.ndim or not all(
        item is ... or (type(item) is slice and item == slice(None)) for item in rest
    ):
        return x[key]
    sizes, flat = x.shape[first : first + len(indices)], 0
    for each, size in zip(indices, sizes, strict=True):
        flat = flat * size + _check_indices(each, size)
    merged = (*x.shape[:first], math.prod(sizes), *x.shape[first + len(indices) :])
    return _take(_reshape(x, merged), flat, axis=first)


def _with_item(x: Any, key: Any, value: Any, /) -> Any:
    result = lazy(x).copy()
    items = key if isinstance(key, tuple) else (key,)
    if slicing.is_basic(items):  # Dask's own assignment fails on None, and on a key that selects nothing.
        taken = slicing.spans(items, x.shape)
        selected = np.broadcast_to(False, x.shape)[items].shape
        if 0 in selected:
            return result
        if np.ndim(value):
            value = lazy(value)
            whole = da.broadcast_to(
                _reshape(value, value.shape[max(value.ndim - len(selected), 0) :]), selected
            )
            value = _reshape(whole, tuple(map(len, taken)))
        key = tuple(map(slicing.as_slice, taken))
    result[key] = value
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
    x = lazy(x)
    rows, columns = (da.arange(x.shape[axis], chunks=(x.chunks[axis],)) for axis in (-2, -1))
    kept = columns <= rows[:, None] + k if lower else columns >= rows[:, None] + k
    return x if 0 in x.shape else da.where(kept, x, np.zeros((), x.dtype))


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
    "windows": _windows,
    "getitem": _get_item,
    "repeat": _repeat,
    "take": _take,
    "take_along_axis": _take_along_axis,
    "with_item": _with_item,
}
