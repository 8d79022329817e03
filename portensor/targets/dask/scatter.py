"""Scattering on Dask, along chunked axes, without merging their chunks.

``local`` calls a primitive on chunks. The Dask target passes one that uses its kernels.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import array_api_compat.dask.array as compat
import dask.array as da
import numpy as np

from ...backends.dask.chunks import (
    as_it_is,
    chunk_namespace,
    combined,
    filled,
    lazy,
    meta,
    on_chunks,
    spans,
)
from ...backends.dask.memory import chunk_bytes
from ...backends.dask.results import Results
from ...backends.registry import backend_of
from ...base.indices import COMBINERS, identity, laid_along
from ...base.shapes import resized
from ...primitives.gather_scatter import flat_indices
from .grids import Chunks, too_large
from .joins import in_one_pass, read_after, read_apart
from .mosaics import rechunked
from .shuffle import shuffle
from .stages import end_of_pass, is_large

Local = Callable[..., Any]
_LEAST_BATCH = 1 << 22


def _sources(values: Any, indices: Any, axes: tuple[str, ...], axis: int) -> tuple[Any, ...]:
    """Return values and indices in matching chunks, as arguments of ``blockwise``."""
    labels = (*axes[:axis], "source", *axes[axis + 1 :])
    if indices.ndim == 1:
        return values, labels, rechunked(indices, (values.chunks[axis],)), ("source",)
    return values, labels, rechunked(indices, values.chunks), labels


def _part(values: Any, indices: Any, span: Any, axis: int, reduce: str, local: Local) -> Any:
    return local("scatter_reduce", 2, values, indices, int(span[1]), axis, reduce)[None]


def _parts(function: Any, values: Any, indices: Any, size: int, axis: int, **options: Any) -> Any:
    """Scatter each chunk of some values alone. The results lie along a new first axis."""
    axes = tuple(map(str, range(values.ndim)))
    return da.blockwise(
        functools.partial(function, axis=axis, **options),
        ("source", *axes),
        *in_one_pass(_sources(values, indices, axes, axis)),
        *(spans((size,)), (axes[axis],)),
        align_arrays=False,
        adjust_chunks={"source": 1, axes[axis]: size},
        meta=meta(values, values.ndim + 1, values.dtype),
        token="scatter",
    )


def _cut_like(like: Any, chunks: Chunks, axis: int, room: int) -> Chunks:
    """Cut an axis as one of its size is cut in another array, unless the chunks would be too large."""
    for sizes in getattr(like, "chunks", ()):
        alike = (*chunks[:axis], sizes, *chunks[axis + 1 :])
        if sum(sizes) == sum(chunks[axis]) and not too_large(alike, room):
            return alike
    return chunks


def scatter_reduce(
    values: Any,
    indices: Any,
    size: int,
    axis: int,
    reduce: str,
    /,
    *,
    local: Local = on_chunks,
    like: Any = None,
) -> Any:
    """Combine each chunk's values on its own, and then the parts in a fixed tree.

    A result that needs several chunks along the axis is cut as ``like`` is, which it will probably meet.
    """
    values, shape = lazy(values), resized(values.shape, axis, size)
    nothing = identity(compat, reduce, values.dtype)
    if 0 in shape or 0 in values.shape:
        return filled(values, shape, values.dtype, nothing)
    wanted = tuple(["auto" if each == axis else sizes for each, sizes in enumerate(values.chunks)])
    limit = max(math.prod(values.chunksize) * values.itemsize, chunk_bytes())
    chunks = da.core.normalize_chunks(wanted, shape, limit, values.dtype)
    if len(chunks[axis]) > 1:
        chunks = _cut_like(like, chunks, axis, limit // values.itemsize)
        start = da.full(shape, nothing, dtype=values.dtype, chunks=chunks, meta=values._meta)
        return scatter_into(start, indices, values, axis, reduce, local=local)
    parts = _parts(_part, values, lazy(indices), size, axis, reduce=reduce, local=local)
    return combined(parts, COMBINERS[reduce])


def _bound_here(span: Any, values: Any, indices: Any, axis: int) -> Any:
    """Return the positions and values that fall in one chunk of the result. Elements come flattened."""
    xp, places, size = chunk_namespace(values), indices - int(span[0]), int(span[1])
    inside = (places >= 0) & (places < size)
    if indices.ndim > 1:
        return flat_indices(xp, places, size, axis)[xp.reshape(inside, (-1,))], values[inside]
    (chosen,) = xp.nonzero(inside)
    return places[chosen], xp.take(values, chosen, axis=axis)


def _batches(found: Iterable[Any], limit: int) -> Iterator[list[Any]]:
    """Group pieces up to about ``limit`` bytes, since all the values may fall in one chunk."""
    batch, size = [], 0
    for piece in found:
        batch.append(piece)
        if (size := size + piece[1].nbytes) >= limit:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _applied(x: Any, found: Iterable[Any], axis: int, reduce: str, local: Local) -> Any:
    xp, shape = chunk_namespace(x), x.shape
    for batch in _batches(found, max(x.nbytes // 2, _LEAST_BATCH)):
        places, values = zip(*batch, strict=True)
        if values[0].ndim < x.ndim:
            x, axis = xp.reshape(x, (-1,)), 0
        x = local("scatter_into", 3, x, xp.concat(places), xp.concat(values, axis=axis), axis, reduce)
    return xp.reshape(x, shape)


def _written(values: Any, indices: Any, span: Any, axis: int, reduce: str, local: Local) -> Results:
    """Return the places that a chunk of values goes to, as a mask, and what it puts there."""
    xp, size, along = chunk_namespace(values), int(span[1]), axis if indices.ndim > 1 else 0
    hits = local("scatter_reduce", 2, xp.ones_like(indices, dtype=xp.int32), indices, size, along, "max")
    if reduce == "set":
        start = np.zeros_like(values, shape=resized(values.shape, axis, size))
        new = local("scatter_into", 3, start, indices, values, axis, reduce)
    else:
        new = local("scatter_reduce", 2, values, indices, size, axis, reduce)
    return Results([hits > 0 if indices.ndim > 1 else laid_along(xp, hits > 0, axis, values.ndim), new])


def _overwritten(x: Any, written: Results, reduce: str) -> Any:
    xp, (touched, new) = chunk_namespace(x), written.arrays
    if reduce != "set":
        new = backend_of(x).without_warnings(getattr(xp, COMBINERS[reduce]), x, new)
    return xp.where(touched, new, x)


def _merged(reduce: str, parts: Any, axis: Any, keepdims: bool) -> Any:
    """Combine what `_written` gave, in order."""
    if not isinstance(parts, list):  # There is one, or Dask is finding out what the result is like.
        return parts
    touched, total = parts[0].arrays
    for part in parts[1:]:
        touched, total = touched | part.arrays[0], _overwritten(total, part, reduce)
    return Results([touched, total])


def _combined_first(x: Any, indices: Any, values: Any, axis: int, reduce: str, local: Local) -> Any:
    """Scatter many values into an axis of one chunk, in one pass and a fixed tree."""
    # If another pass over the indices ran first, each chunk of them would wait for that of the values.
    indices = read_apart(indices, values.name)
    parts = _parts(_written, values, indices, x.shape[axis], axis, reduce=reduce, local=local)
    options = {"dtype": x.dtype, "meta": x._meta, "concatenate": False, "split_every": 4, "name": "scatter"}
    written = da.reduction(parts, as_it_is, functools.partial(_merged, reduce), 0, **options)
    return da.map_blocks(_overwritten, *in_one_pass([x, written]), reduce, meta=x._meta, token="scatter")


def scatter_into(
    x: Any, indices: Any, values: Any, axis: int, reduce: str, /, *, local: Local = on_chunks
) -> Any:
    """Hand each chunk of ``x`` the slices or the elements that fall in it, in order."""
    x, values, indices = lazy(x), lazy(values), lazy(indices)
    if 0 in (*x.shape, *values.shape):
        return x.copy()
    values = rechunked(values, (*x.chunks[:axis], values.chunks[axis], *x.chunks[axis + 1 :]))
    if values.shape[axis] > 2 * x.shape[axis] and x.numblocks[axis] == 1:
        return _combined_first(x, indices, values, axis, reduce, local)
    if is_large(x) and not is_large(values):
        # The tasks are ready as soon as these are, so all that meets the result must wait for them too.
        values = end_of_pass(values)
    axes = tuple(map(str, range(x.ndim)))
    sources, piece = _sources(values, indices, axes, axis), functools.partial(_bound_here, axis=axis)
    found = shuffle(piece, spans(x.chunks[axis]), sources, axis, is_large(values))
    x = read_after(x, [found])
    options = {"axis": axis, "reduce": reduce, "local": local, "align_arrays": False, "token": "scatter"}
    chunks = dict(zip(axes, x.chunks, strict=True))
    return da.blockwise(_applied, axes, x, axes, found, axes, meta=x._meta, adjust_chunks=chunks, **options)


REPAIRS: dict[str, Any] = {"scatter_into": scatter_into, "scatter_reduce": scatter_reduce}
