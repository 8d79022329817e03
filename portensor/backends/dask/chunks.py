"""Chunks: running a function on one, and getting them into a form that Dask's own functions can take."""

import itertools
import math
from collections.abc import Sequence
from functools import partial, reduce
from operator import attrgetter
from typing import Any

import array_api_compat.dask.array as compat
import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.core import get
from dask.highlevelgraph import HighLevelGraph
from dask.utils import format_bytes

from ...base.shapes import one_axis, resized
from ...base.types import Shape
from ..numpy import check_plain_array
from ..registry import array_namespace, backend_of, is_array
from .memory import chunk_bytes, memory_bytes


def plain_chunk(x: Any) -> Any:
    """Return a chunk, or raise if it is a masked array or the like. An array's ``meta`` need not tell."""
    if isinstance(x, np.ndarray):
        check_plain_array(x)
    return x


#: How the names of the layers start that give the same chunks for the same operands. No function's name can.
OURS = "pt-"
_FEW_INDICES = 1 << 10


def chunk_namespace(*chunks: Any) -> Any:
    """Return the namespace of the chunks that a task was given."""
    return array_namespace(*map(plain_chunk, chunks))


def on_chunks(name: str, count: int, /, *args: Any, **options: Any) -> Any:
    """Call a function of the namespace of some chunks, which are the first ``count`` arguments."""
    return attrgetter(name)(chunk_namespace(*args[:count]))(*args, **options)


def elementwise(function: Any, /, *operands: Any) -> Any:
    """Apply a special function, which keeps the dtype, to each chunk of some arrays that broadcast."""
    arrays = da.broadcast_arrays(*map(lazy, operands)) if len(operands) > 1 else [lazy(operands[0])]
    task = partial(_special_on_chunks, function.name, function.params)
    return da.map_blocks(task, *arrays, meta=arrays[0]._meta, token=function.name)


def _special_on_chunks(name: str, params: Any, *chunks: Any) -> Any:
    return on_chunks(name, len(chunks), *chunks, *params)


def known(x: Any) -> bool:
    """Whether the sizes of an array are known."""
    return not any(map(math.isnan, x.shape))


def check_known(x: Any) -> None:
    """Raise unless the sizes of an array are known."""
    if not known(x):
        raise ValueError(f"a Dask array of shape {x.shape} has unknown sizes; call compute_chunk_sizes()")


def from_memory(x: Any, chunks: Any = -1) -> Any:
    """Return a Dask array for an array in memory, with a name that tells it from its transpose.

    Dask's own token hashes the bytes in their order in memory, so a square ``w`` and ``w.T`` get the same
    one.
    """
    name = f"array-{tokenize(x, chunks, getattr(x, 'strides', None))}"
    return da.from_array(x, chunks=chunks if x.size else -1, name=name, asarray=False)


def lazy(x: Any) -> Any:
    """Return a Dask array with no empty chunks, from one, or from a scalar or an array in memory."""
    if isinstance(x, da.Array):
        return without_empty_chunks(x)
    return from_memory(x if is_array(x) and not isinstance(x, np.generic) else np.asarray(x))


def meta(like: Any, rank: int, dtype: Any) -> Any:
    """Return the ``meta`` of a result whose chunks are of the same library as those of ``like``."""
    return np.empty_like(like._meta, dtype=dtype, shape=(0,) * rank)


def _moved_chunk(chunk: Any, like: Any) -> Any:
    chunk = np.asarray(plain_chunk(chunk))
    return backend_of(like).receive(chunk, backend_of(chunk), like)


def moved(x: Any, chunk: Any) -> Any:
    """Return a Dask array with chunks of the library of ``chunk``, from NumPy's array or chunks."""
    if isinstance(chunk, (np.ndarray, np.generic)):
        return lazy(x)
    move = partial(_moved_chunk, like=chunk)
    return da.map_blocks(move, x := lazy(x), meta=move(x._meta), token="move")


def beside(like: Any, value: Any, dtype: Any = None) -> Any:
    """Return NumPy's or Python's values as a Dask array, with the same kind of chunks as ``like``."""
    return lazy(np.asarray(value, dtype=dtype, like=like._meta if isinstance(like, da.Array) else None))


def filled(like: Any, shape: Shape, dtype: Any, value: Any) -> Any:
    """Return a constant array whose chunks are of the same library as those of ``like``."""
    chunks = "auto" if all(shape) else tuple((size,) for size in shape)
    return da.full(
        shape,
        value,
        dtype=dtype,
        chunks=chunks,
        meta=meta(like, len(shape), dtype),
    )


def without_empty_chunks(x: Any) -> Any:
    """Drop empty chunks, on which Dask's ``max``, ``reshape`` and broadcasting fail."""
    if not known(x) or not any(0 in sizes and len(sizes) > 1 for sizes in x.chunks):
        return x
    if 0 in x.shape:
        return filled(x, x.shape, x.dtype, 0)
    return x.rechunk(tuple(tuple(filter(None, sizes)) for sizes in x.chunks))


def chunk_like(x: Any, like: Any, /) -> Any:
    """Return ``x`` in the chunks of ``like``, or in its own if that is not lazy."""
    if not isinstance(like, da.Array):
        return x.copy() if isinstance(x, da.Array) else x
    return da.zeros_like(like, dtype=x.dtype) if 0 in x.shape else lazy(x).rechunk(like.chunks).copy()


def short_as_data(steps: Any) -> Any:
    """Compute a short ``arange`` now. As a task it might run last, while the chunks that meet it wait."""
    if steps.npartitions > 1 or not 0 < steps.size <= _FEW_INDICES:
        return steps
    return from_memory(get(dict(steps.dask), [(steps.name, 0)])[0])


def grid(like: Any, shape: Shape, dtype: Any, chunks: Any, /) -> list[Any]:
    """Return the indices of each axis of a new array, by default in the chunks of ``like`` if they fit."""
    like = like if isinstance(like, da.Array) else lazy(np.empty(0))
    if chunks is None:
        chunks = like.chunks if like.shape == shape else "auto" if all(shape) else -1
    chunks = da.core.normalize_chunks(chunks, shape, chunk_bytes(), np.dtype(float))
    # With arange's own ``like``, Dask would give the same name to the arrays of two libraries.
    return [
        moved(short_as_data(da.arange(size, chunks=(sizes,), dtype=np.dtype(dtype))), like._meta)
        for size, sizes in zip(shape, chunks, strict=True)
    ]


def positions(like: Any, size: int, /) -> Any:
    """Return the indices of an axis, in the chunks of the first axis of that size in ``like``."""
    alike = [(sizes,) for sizes in getattr(like, "chunks", ()) if sum(sizes) == size]
    return grid(like, (size,), np.intp, alike[0] if alike else None)[0]


def is_iota(x: Any) -> bool:
    """Whether a Dask array holds the indices of an axis, and so can be made again in any chunks."""
    likely = x.ndim == 1 and str(x.name).startswith(("arange-", "move-")) and known(x)
    return bool(likely and x.dtype.kind in "iuf" and x.name == grid(x, x.shape, x.dtype, x.chunks)[0].name)


def spans(sizes: tuple[int, ...]) -> Any:
    """Return a lazy array whose chunks each hold the start and the size of a chunk along some axis."""
    pairs = list(zip(itertools.accumulate([0, *sizes]), sizes, strict=False))
    return da.from_array(np.asarray(pairs).reshape(-1), chunks=2)


def as_it_is(x: Any, axis: Any, keepdims: bool) -> Any:
    """The first step of a reduction whose chunks are partial results already."""
    return x


def _folded(name: str, stack: Any, axis: Any, keepdims: bool) -> Any:
    total = reduce(partial(on_chunks, name, 2), list(stack))
    return total[None, ...] if keepdims else total


def combined(parts: Any, name: str) -> Any:
    """Combine parts along their first axis, one for each chunk, in a fixed tree."""
    if parts.shape[0] == 1:
        return parts[0]
    kind = meta(parts, parts.ndim - 1, parts.dtype)
    return da.reduction(
        parts,
        as_it_is,
        partial(_folded, name),
        axis=0,
        dtype=parts.dtype,
        meta=kind,
        name=name,
        split_every=2,  # A part may be as large as a chunk, and in pairs the fewest wait.
    )


def concat(arrays: Sequence[Any], /, *, axis: int | None = 0) -> Any:
    """Join arrays. Where their chunks already agree, skip Dask's checks, which take most of its time."""
    arrays = [from_memory(x, "auto") if isinstance(x, np.ndarray) else x for x in arrays]
    if axis is None or not all(isinstance(x, da.Array) and x.size > 0 for x in arrays) or len(arrays) < 16:
        return compat.concat(arrays, axis=axis)
    first, axis = arrays[0], one_axis(axis, arrays[0].shape)
    if len({(x.dtype, type(x._meta), x.ndim, x.chunks[:axis], x.chunks[axis + 1 :]) for x in arrays}) > 1:
        return compat.concat(arrays, axis=axis)
    name = f"concatenate-{tokenize([x.name for x in arrays], axis)}"
    sources = [(x.name, block) for x in arrays for block in range(x.numblocks[axis])]
    layer = {
        (name, *index[:axis], place, *index[axis + 1 :]): (source, *index[:axis], block, *index[axis + 1 :])
        for index in np.ndindex(*resized(first.numblocks, axis, 1))
        for place, (source, block) in enumerate(sources)
    }
    chunks = (
        *first.chunks[:axis],
        tuple([n for x in arrays for n in x.chunks[axis]]),
        *first.chunks[axis + 1 :],
    )
    return da.Array(HighLevelGraph.from_collections(name, layer, arrays), name, chunks, meta=first._meta)


def fits_in_memory(size: float) -> bool:
    """Whether one task can work on an array of ``size`` bytes, with room for its copies and its results."""
    return size <= memory_bytes() / 8


def whole_axes(name: str, x: Any, axes: Sequence[int]) -> Any:
    """Return ``x`` with one chunk along some axes, for a function that needs them whole."""
    check_known(x)
    axes = [axis % x.ndim for axis in axes]
    if all(x.numblocks[axis] == 1 for axis in axes):
        return x
    sizes = tuple([x.shape[axis] for axis in axes])
    if not fits_in_memory(size := math.prod(sizes) * x.itemsize):
        raise ValueError(
            f"{name} needs each slice of shape {sizes} whole, but one takes {format_bytes(size)}, which is "
            "over an eighth of this machine's memory"
        )
    whole = x.rechunk(dict.fromkeys(axes, -1))
    limit = max(chunk_bytes(), math.prod(x.chunksize) * x.itemsize)
    if math.prod(whole.chunksize) * x.itemsize <= 2 * limit:
        return whole
    return x.rechunk({axis: -1 if axis in axes else "auto" for axis in range(x.ndim)}, block_size_limit=limit)
