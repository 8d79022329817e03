"""Scattering on Dask, along chunked axes, without merging their chunks.

``local`` calls a primitive on chunks. The Dask target passes one that uses its kernels.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import array_api_compat.dask.array as compat
import dask.array as da

from ...backends.dask.chunks import (
    chunk_like,
    chunk_namespace,
    combined,
    filled,
    lazy,
    meta,
    on_chunks,
    spans,
)
from ...backends.dask.memory import chunk_bytes
from ...backends.registry import array_namespace
from ...base.indices import COMBINERS, identity
from ...base.shapes import resized
from ...primitives.gather_scatter import flat_indices, through_reductions
from .joins import read_after
from .mosaics import rechunked
from .shuffle import shuffle
from .stages import is_large

Local = Callable[..., Any]
_LEAST_BATCH = 1 << 22


def _sources(values: Any, indices: Any, axes: tuple[str, ...], axis: int) -> tuple[Any, ...]:
    """Return values and indices in matching chunks, as arguments of ``blockwise``."""
    labels = (*axes[:axis], "source", *axes[axis + 1 :])
    if indices.ndim == 1:
        return values, labels, indices.rechunk((values.chunks[axis],)), ("source",)
    return values, labels, rechunked(indices, values.chunks), labels


def _part(values: Any, indices: Any, span: Any, axis: int, reduce: str, local: Local) -> Any:
    return local("scatter_reduce", 2, values, indices, int(span[1]), axis, reduce)[None]


def scatter_reduce(
    values: Any, indices: Any, size: int, axis: int, reduce: str, /, local: Local = on_chunks
) -> Any:
    """Combine each chunk's values on its own, and then the parts in a fixed tree."""
    values, shape = lazy(values), resized(values.shape, axis, size)
    nothing = identity(compat, reduce, values.dtype)
    if 0 in shape or 0 in values.shape:
        return filled(values, shape, values.dtype, nothing)
    wanted = tuple(["auto" if each == axis else sizes for each, sizes in enumerate(values.chunks)])
    limit = max(math.prod(values.chunksize) * values.itemsize, chunk_bytes())
    chunks = da.core.normalize_chunks(wanted, shape, limit, values.dtype)
    if len(chunks[axis]) > 1:
        start = da.full(shape, nothing, dtype=values.dtype, chunks=chunks, meta=values._meta)
        return scatter_into(start, indices, values, axis, reduce, local)
    axes = tuple(map(str, range(values.ndim)))
    parts = da.blockwise(
        _part,
        ("source", *axes),
        *_sources(values, lazy(indices), axes, axis),
        *(spans((size,)), (axes[axis],)),
        axis=axis,
        reduce=reduce,
        local=local,
        align_arrays=False,
        adjust_chunks={"source": 1, axes[axis]: size},
        meta=meta(values, values.ndim + 1, values.dtype),
        token="scatter",
    )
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


def scatter_into(
    x: Any, indices: Any, values: Any, axis: int, reduce: str, /, local: Local = on_chunks
) -> Any:
    """Hand each chunk of ``x`` the slices or the elements that fall in it, in order."""
    x, values, indices = lazy(x), lazy(values), lazy(indices)
    many = values.shape[axis] > 2 * x.shape[axis]  # Such values are combined before they move.
    if 0 in (*x.shape, *values.shape) or (many and x.numblocks[axis] == 1):
        return chunk_like(through_reductions(array_namespace(x), x, indices, values, axis, reduce), x)
    values = rechunked(values, (*x.chunks[:axis], values.chunks[axis], *x.chunks[axis + 1 :]))
    axes = tuple(map(str, range(x.ndim)))
    sources, piece = _sources(values, indices, axes, axis), functools.partial(_bound_here, axis=axis)
    found = shuffle(piece, spans(x.chunks[axis]), sources, axis, is_large(values))
    x = read_after(x, [found])
    options = {"axis": axis, "reduce": reduce, "local": local, "align_arrays": False, "token": "scatter"}
    chunks = dict(zip(axes, x.chunks, strict=True))
    return da.blockwise(_applied, axes, x, axes, found, axes, meta=x._meta, adjust_chunks=chunks, **options)


REPAIRS: dict[str, Any] = {"scatter_into": scatter_into, "scatter_reduce": scatter_reduce}
