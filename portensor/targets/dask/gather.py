"""Gathering on Dask, along chunked axes, without merging their chunks."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import dask.array as da
import numpy as np
from dask.layers import ArrayChunkShapeDep

from ...backends.dask.arithmetic import REPAIRS as ARITHMETIC
from ...backends.dask.chunks import (
    check_known,
    chunk_namespace,
    filled,
    lazy,
    meta,
    on_chunks,
    spans,
)
from ...backends.dask.memory import chunk_bytes, held_bytes
from ...base.shapes import broadcast, one_axis, resized
from ...base.types import Shape
from .ascending import take_ascending
from .grids import Chunks
from .mosaics import rechunked
from .shuffle import Spilled, collect, shuffle, spill, uses_files
from .stages import is_large

_reshape = ARITHMETIC["reshape"]
_SAMPLE = 1 << 18


def check_indices(indices: Any, size: int, negative: bool = True, /) -> Any:
    # Dask answers a lazy index that is out of range with some other element.
    if not isinstance(indices, da.Array):
        return on_chunks("check_indices", 1, np.asarray(indices), size, negative)
    check = functools.partial(on_chunks, "check_indices", 1)
    return da.map_blocks(
        check, indices, size, negative, meta=meta(indices, indices.ndim, np.intp), token="check_indices"
    )


def is_table(chunks: Chunks, itemsize: int, axis: int, count: int) -> bool:
    """Whether an array is short enough along an axis to be one chunk there, and gives more than it has."""
    size = sum(chunks[axis])
    return (
        size < count and math.prod(resized(tuple(map(max, chunks)), axis, size)) * itemsize <= chunk_bytes()
    )


def take(x: Any, indices: Any, /, *, axis: int | None = None) -> Any:
    x = lazy(x)
    x, axis = (_reshape(x, (-1,)), 0) if axis is None else (x, one_axis(axis, x.shape))
    check_known(x)
    indices = check_indices(lazy(indices) if isinstance(indices, da.Array) else indices, x.shape[axis])
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if 0 in shape or 0 in x.shape:
        if 0 not in indices.shape and not x.shape[axis]:
            raise IndexError("every index is out of range for an axis of size 0")
        return filled(x, shape, x.dtype, 0)
    flat = indices if indices.ndim == 1 else _reshape(indices, (-1,))
    if is_table(x.chunks, x.itemsize, axis, flat.shape[0]):
        x = x.rechunk({axis: -1})
    if isinstance(flat, da.Array) or x.numblocks[axis] == 1:
        picked = _gather(x, flat, axis)
    elif (picked := take_ascending(x, flat, axis)) is None:
        picked = x[(*[slice(None)] * axis, flat)] if _streams(x, flat, axis) else _gather(x, flat, axis)
    return picked if indices.ndim == 1 else _reshape(picked, shape)


def _request(indices: Any, places: Any, start: int) -> Any:
    """Return some flat places in a chunk of indices, and their indices within the chunk at ``start``."""
    return (
        (places, indices.reshape(-1)[places].astype(np.intp) - start, indices.shape) if len(places) else None
    )


def _requests(indices: Any, ends: Any) -> Iterator[Any]:
    """Yield what a chunk of indices wants from each chunk of the source in turn, after one sort."""
    xp = chunk_namespace(indices)
    owners = xp.searchsorted(xp.asarray(ends), indices.reshape(-1), side="right")
    order = xp.argsort(owners.astype(np.min_scalar_type(len(ends))), stable=True)
    order, counts = order.astype(np.min_scalar_type(len(order))), np.bincount(owners, minlength=len(ends))
    bounds = itertools.pairwise(itertools.accumulate(counts.tolist(), initial=0))
    for start, (first, stop) in zip([0, *ends[:-1].tolist()], bounds, strict=True):
        yield _request(indices, order[first:stop], start)


def _answer(request: Any, x: Any, axis: int) -> Any:
    """Return the places of a request, and the slices or the elements of a chunk that go there."""
    if request is None:
        return None
    xp = chunk_namespace(x)
    places, local, shape = xp.asarray(request[0]), xp.asarray(request[1]), request[2]
    if len(shape) == 1:
        return places, xp.take(x, local, axis=axis)
    key = np.unravel_index(places, shape)
    return places, x[(*key[:axis], local, *key[axis + 1 :])]


def _answers(x: Any, files: Any, number: Any, axis: int) -> Iterator[Any]:
    return (_answer(request, x, axis) for request in Spilled(files, number))


def _found_here(indices: Any, x: Any, span: Any, axis: int) -> Any:
    """Answer all of a chunk's indices that fall in one chunk of ``x``."""
    start, flat = int(span[0]), indices.reshape(-1)
    (places,) = chunk_namespace(indices).nonzero((flat >= start) & (flat < start + x.shape[axis]))
    return _answer(_request(indices, places, start), x, axis)


def _in_order(found: Iterable[Any], shape: Shape, axis: int) -> Any:
    """Put each source's answer in its places as it comes, so that they are never all held."""
    result = None
    for places, values in filter(None, found):
        result = np.empty_like(values, order="C", shape=shape) if result is None else result
        if values.ndim == len(shape):
            result[(*[slice(None)] * axis, places)] = values
        else:
            result.reshape(-1)[places] = values
    return result


def _in_pieces(indices: Any, x: Any, axis: int) -> Any:
    """Return lazy indices whose chunks each take no more from ``x`` than a chunk should hold."""
    along = axis if indices.ndim > 1 else 0
    longest = max(*x.chunks[axis], chunk_bytes() // math.prod(resized(x.chunksize, axis, x.itemsize)))
    if not isinstance(indices, da.Array):  # The graph holds them, so in the fewest bytes, and only once.
        narrow = indices.astype(np.min_scalar_type(-x.shape[axis] - 1))
        return da.from_array(narrow, chunks=longest if len(narrow) > 1.5 * longest else -1, asarray=False)
    return indices.rechunk({along: longest}) if max(indices.chunks[along]) > 1.5 * longest else indices


def _gather(x: Any, indices: Any, axis: int) -> Any:
    """Take slices or elements. Each chunk of ``x`` hands over only those that are wanted from it.

    If they are many, the indices are shuffled to the chunks that they point into, and the values back.
    """
    indices, axes = _in_pieces(indices, x, axis), tuple(map(str, range(x.ndim)))
    wanted, labels = (
        indices.chunks[axis if indices.ndim > 1 else 0],
        (*axes[:axis], "source", *axes[axis + 1 :]),
    )
    large = is_large(x) and math.prod(resized(x.shape, axis, sum(wanted))) * x.itemsize > held_bytes()
    if uses_files(large) and x.numblocks[axis] > 1:
        split = functools.partial(_requests, ends=np.cumsum(x.chunks[axis]))
        requests = spill(split, [indices, labels if indices.ndim > 1 else ("source",)])
        numbers = da.from_array(np.arange(x.numblocks[axis]), chunks=1)
        answers = spill(functools.partial(_answers, axis=axis), [x, labels, *requests, numbers, ("source",)])
        found = collect(*answers, len(wanted), axis)
    else:
        sources = [x, labels, spans(x.chunks[axis]), ("source",)]
        piece = functools.partial(_found_here, axis=axis)
        found = shuffle(piece, indices, sources, axis, large and x.numblocks[axis] > 1)
    chunks = (*x.chunks[:axis], wanted, *x.chunks[axis + 1 :])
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


def _take_along_axis(x: Any, indices: Any, /, *, axis: int = -1) -> Any:
    x, axis = lazy(x), one_axis(axis, x.shape)
    for each in (x, indices):
        check_known(each)
    if x.ndim != indices.ndim:
        raise ValueError(
            f"take_along_axis: x is {x.shape} and indices is {indices.shape}; the ranks must match"
        )
    indices = lazy(check_indices(indices, x.shape[axis]))
    shape = broadcast((*x.shape[:axis], 1, *x.shape[axis + 1 :]), indices.shape)
    if 0 in shape:
        return filled(x, shape, x.dtype, 0)
    if not x.shape[axis]:
        raise IndexError("every index is out of range for an axis of size 0")
    return _gather(*_aligned(x, indices, axis), axis)


def _aligned(x: Any, indices: Any, axis: int) -> tuple[Any, Any]:
    """Give two arrays the same sizes and chunks on every axis but one."""
    shapes = [[max(pair) for pair in zip(x.shape, indices.shape, strict=True)] for _ in range(2)]
    shapes[0][axis], shapes[1][axis] = x.shape[axis], indices.shape[axis]
    chunks = [(x if x.shape[i] > 1 else indices).chunks[i] for i in range(x.ndim)]
    first, second = (
        rechunked(da.broadcast_to(each, shape), (*chunks[:axis], each.chunks[axis], *chunks[axis + 1 :]))
        for each, shape in zip((x, indices), shapes, strict=True)
    )
    return first, second


def _repeat(x: Any, repeats: Any, /, *, axis: int | None = None) -> Any:
    x = lazy(x)
    x, axis = (_reshape(x, (-1,)), 0) if axis is None else (x, one_axis(axis, x.shape))
    if isinstance(repeats, int) and repeats and 0 not in x.shape:
        return da.repeat(x, repeats, axis=axis)
    if not isinstance(repeats, da.Array):
        return take(x, np.repeat(np.arange(x.shape[axis]), repeats), axis=axis)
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


def _triangle_here(x: Any, rows: Any, columns: Any, name: str, k: int) -> Any:
    return on_chunks(name, 1, x, k=k + int(rows[0]) - int(columns[0]))


def _triangle(name: str, x: Any, /, *, k: int = 0) -> Any:
    # Dask's own go through the dtype of x for their indices.
    check_known(x := lazy(x))
    if 0 in x.shape:
        return x
    x = da.broadcast_to(x, x.shape * 2, x.chunks * 2) if x.ndim == 1 else x
    axes, (rows, columns) = tuple(range(x.ndim)), map(spans, x.chunks[-2:])
    return da.blockwise(
        functools.partial(_triangle_here, name=name, k=k),
        axes,
        *(x, axes, rows, axes[-2:-1], columns, axes[-1:]),
        adjust_chunks=dict(enumerate(x.chunks)),
        align_arrays=False,
        meta=x._meta,
        token=name,
    )


def _eye(
    n_rows: int, n_cols: int | None = None, /, *, k: int = 0, dtype: Any = None, device: Any = None
) -> Any:
    # Dask's own leaves chunks out of a wide matrix.
    ones = da.ones((n_rows, n_rows if n_cols is None else n_cols), dtype=float if dtype is None else dtype)
    return _triangle("tril", _triangle("triu", ones, k=k), k=k)


REPAIRS: dict[str, Any] = {
    "check_indices": check_indices,
    "eye": _eye,
    "tril": functools.partial(_triangle, "tril"),
    "triu": functools.partial(_triangle, "triu"),
    "gather": lambda x, indices, axis: (take if indices.ndim == 1 else _take_along_axis)(
        x, indices, axis=axis
    ),
    "repeat": _repeat,
    "take": take,
    "take_along_axis": _take_along_axis,
}
