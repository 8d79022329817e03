"""Gathers and scatters whose indices are known and ascend, as those of a group do. No slice changes chunk."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from ...backends.dask.chunks import chunk_namespace
from ...base.shapes import resized
from ...base.slicing import span
from .mosaics import rechunked
from .stages import end_of_pass, is_large


def _ascend(indices: Any) -> bool:
    return type(indices) is np.ndarray and indices.ndim == 1 and bool((indices[1:] >= indices[:-1]).all())


def _by_chunk(indices: Any, sizes: Sequence[int]) -> list[Any]:
    """Return the indices that fall in each chunk, counted from its start, and in the fewest bytes."""
    starts, dtype = np.cumsum([0, *sizes]), np.min_scalar_type(max(sizes))
    parts = np.split(indices, np.searchsorted(indices, starts[1:-1]))
    return [(part - start).astype(dtype) for part, start in zip(parts, starts, strict=False)]


def _taken_here(indices: Any, axis: int, chunk: Any) -> Any:
    xp = chunk_namespace(chunk)
    return xp.gather(chunk, xp.asarray(indices.astype(np.intp)), axis)


def _scattered_here(indices: Any, size: int, axis: int, reduce: str, chunk: Any) -> Any:
    xp, values = chunk_namespace(chunk), chunk[span(axis, 0, len(indices))]
    return xp.scatter_reduce(values, xp.asarray(indices.astype(np.intp)), size, axis, reduce)


def _from_chunks(name: str, x: Any, axis: int, sizes: Sequence[int], steps: Sequence[tuple[int, Any]]) -> Any:
    """Make each chunk along an axis from one of ``x``, given its number and a function of it."""
    tasks = {}
    for place, (source, function) in enumerate(steps):
        for block in np.ndindex(*resized(x.numblocks, axis, 1)):
            key = (name, *resized(block, axis, place))
            tasks[key] = Task(key, function, TaskRef((x.name, *resized(block, axis, source))))
    chunks = (*x.chunks[:axis], tuple(sizes), *x.chunks[axis + 1 :])
    return da.Array(HighLevelGraph.from_collections(name, tasks, [x]), name, chunks, meta=x._meta)


def take_ascending(x: Any, indices: Any, axis: int) -> Any:
    """Take slices at checked indices. Give None if they do not ascend, or if a chunk would grow much."""
    if not _ascend(indices):
        return None
    parts = {block: part for block, part in enumerate(_by_chunk(indices, x.chunks[axis])) if len(part)}
    if max(sizes := list(map(len, parts.values()))) > 1.5 * max(x.chunks[axis]):
        return None
    steps = [(block, functools.partial(_taken_here, part, axis)) for block, part in parts.items()]
    return _from_chunks(f"take-{tokenize(x.name, indices, axis)}", x, axis, sizes, steps)


def scatter_ascending(values: Any, indices: Any, sizes: Sequence[int], axis: int, reduce: str) -> Any:
    """Do as ``scatter_reduce``, into chunks of some sizes. Give None if one would get many more values."""
    if not _ascend(indices):
        return None
    parts = _by_chunk(indices, sizes)
    if any(len(part) > size for part, size in zip(parts, sizes, strict=True)):
        return None
    counts = tuple(filter(None, map(len, parts)))
    values = rechunked(values, (*values.chunks[:axis], counts, *values.chunks[axis + 1 :]))
    if not is_large(
        values
    ):  # All the tasks are ready as soon as these are, so they must wait with the reads.
        values = end_of_pass(values)
    # A chunk that gets no values still reads a neighbour's, which keeps the tasks in order.
    sources = itertools.accumulate([bool(len(part)) for part in parts], initial=-1)
    steps = [
        (max(source, 0), functools.partial(_scattered_here, part, size, axis, reduce))
        for source, part, size in zip(itertools.islice(sources, 1, None), parts, sizes, strict=True)
    ]
    name = f"scatter-{tokenize(values.name, indices, sizes, axis, reduce)}"
    return _from_chunks(name, values, axis, sizes, steps)
