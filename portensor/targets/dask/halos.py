"""Padding, shifts and sliding windows (im2col) on Dask. Each chunk gets a halo from its neighbours."""

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from ...backends.dask.chunks import beside, check_known, chunk_like, filled, known, lazy, meta, on_chunks
from ...backends.dask.memory import chunk_bytes
from ...backends.registry import array_namespace
from ...base.shapes import one_axis, resized
from ...base.slicing import span
from ...base.types import Axes, Shape
from ...base.windows import Margins, reach, window_count
from .graph_statistics import RESULT_BYTES, result_bytes
from .mosaics import Mosaic, Tile, can_assemble, joined


def _padded(x: Any, margins: Margins, value: Any, /) -> Any:
    x = lazy(x)
    if 0 in x.shape:
        return filled(
            x, tuple([n + sum(each) for n, each in zip(x.shape, margins, strict=True)]), x.dtype, value
        )
    return (
        Mosaic.of(x).padded(margins, value).array()
        if can_assemble(x)
        else da.pad(x, margins, constant_values=value)
    )


def _with_halos(x: Any, axis: int, bounds: Sequence[tuple[int, int]]) -> Any:
    """Return overlapping ranges of an axis, each as one chunk that includes its halo."""
    chunks = (*x.chunks[:axis], tuple([stop - start for start, stop in bounds]), *x.chunks[axis + 1 :])
    if not can_assemble(x):
        return da.concatenate([x[span(axis, *each)] for each in bounds], axis).rechunk(chunks)
    tiles = [
        Tile(
            x,
            (*map(range, x.shape[:axis]), range(*each), *map(range, x.shape[axis + 1 :])),
            resized((0,) * x.ndim, axis, at),
        )
        for each, at in zip(bounds, itertools.accumulate(chunks[axis], initial=0), strict=False)
    ]
    return Mosaic(tuple(tiles), chunks, x._meta).array()


def _roll(x: Any, /, shift: Any, *, axis: Axes = None) -> Any:
    check_known(x := lazy(x))  # Dask's error is "cannot convert float NaN to integer".
    if not can_assemble(x):
        return da.roll(x, shift, axis)
    if axis is None:
        xp = array_namespace(x)
        return chunk_like(xp.reshape(_roll(xp.reshape(x, (-1,)), np.sum(shift), axis=0), x.shape), x)
    result = Mosaic.of(x)
    for count, each in np.broadcast(shift, axis):
        size = x.shape[each := one_axis(int(each), x.shape)]
        if start := -operator.index(count) % size:
            result = joined([result.along(each, start, size), result.along(each, 0, start)], each)
    return result._replace(chunks=x.chunks).array()


def _diff(x: Any, /, *, axis: int = -1, n: int = 1, prepend: Any = None, append: Any = None) -> Any:
    # Dask's computes the ends at once, and doubles the chunks.
    x, axis = lazy(x), one_axis(axis, x.shape)
    ends = [
        each
        if each is None or np.ndim(each)
        else da.broadcast_to(
            each if isinstance(each, da.Array) else beside(x, each), resized(x.shape, axis, 1)
        )
        for each in (prepend, append)
    ]
    x = lazy(da.concatenate([lazy(each) for each in (ends[0], x, ends[1]) if each is not None], axis=axis))
    if not known(x) or not 0 < n < x.shape[axis] or 0 in x.shape:
        return da.diff(x, n=n, axis=axis)
    bounds = sorted({min(end, x.shape[axis] - n) for end in itertools.accumulate(x.chunks[axis], initial=0)})
    with_halos = _with_halos(x, axis, [(start, stop + n) for start, stop in itertools.pairwise(bounds)])
    chunks = (*x.chunks[:axis], tuple(np.diff(bounds).tolist()), *x.chunks[axis + 1 :])
    local = functools.partial(on_chunks, "diff", 1, axis=axis, n=n)
    return da.map_blocks(local, with_halos, chunks=chunks, meta=x._meta, token="diff")


def _ranges(sizes: Sequence[int]) -> list[tuple[int, int]]:
    return list(itertools.pairwise(itertools.accumulate(sizes, initial=0)))


def _longest(x: Any, axis: int) -> int:
    """Return how long a chunk may be along an axis."""
    return int(max(x.chunksize[axis], chunk_bytes() // math.prod(resized(x.chunksize, axis, x.itemsize))))


def _windows(x: Any, size: int, axis: int, step: int, dilation: int = 1, /) -> Any:
    """Give each chunk the windows whose middle is in it, so that a convolution keeps the chunks.

    Windows that are far longer than a chunk are cut into parts.
    """
    x, count, length = lazy(x), window_count(x.shape[axis], size, step, dilation), reach(size, dilation)
    if 0 in x.shape:
        return filled(x, (*resized(x.shape, axis, count), size), x.dtype, 0)
    starts = itertools.accumulate(x.chunks[axis], initial=-((length - 1) // 2))
    bounds = list(itertools.pairwise(sorted({min(max(-(-start // step), 0), count) for start in starts})))
    most = size if length <= 2 * _longest(x, axis) else max(_longest(x, axis) // dilation, 1)
    parts = [(start, min(start + most, size)) for start in range(0, size, most)]
    needed = [
        (first * step + start * dilation, (last - 1) * step + reach(stop, dilation))
        for (first, last), (start, stop) in itertools.product(bounds, parts)
    ]
    with_halos, counts = _with_halos(x, axis, needed), tuple(b - a for a, b in bounds)
    chunks = (*x.chunks[:axis], counts, *x.chunks[axis + 1 :], tuple(b - a for a, b in parts))
    local, kind = functools.partial(on_chunks, "windows", 1), meta(x, x.ndim + 1, x.dtype)
    if len(parts) == 1:
        options = {"chunks": chunks, "new_axis": x.ndim, "meta": kind}
        views = da.map_blocks(local, with_halos, size, axis, step, dilation, **options)
    else:
        name, tasks = f"windows-{tokenize(with_halos.name, size, axis, step, dilation)}", {}
        for *block, part in np.ndindex(*map(len, chunks)):
            source = TaskRef((with_halos.name, *resized(tuple(block), axis, block[axis] * len(parts) + part)))
            key = (name, *block, part)
            tasks[key] = Task(key, local, source, chunks[-1][part], axis, step, dilation)
        views = da.Array(HighLevelGraph.from_collections(name, tasks, [with_halos]), name, chunks, meta=kind)
    views.dask.layers[views.name].collection_annotations[RESULT_BYTES] = result_bytes(with_halos)
    return views


def _summed_here(shape: Shape, axis: int, shifts: Sequence[int], kind: Any, *segments: Any) -> Any:
    """Add up the parts of some segments that fall in one chunk. ``shifts`` says where in it each starts."""
    total = np.zeros_like(kind, shape=shape)
    for shift, segment in zip(shifts, segments, strict=True):
        start, stop = max(shift, 0), min(shift + segment.shape[axis], shape[axis])
        total[span(axis, start, stop)] += segment[span(axis, start - shift, stop - shift)]
    return total


def _overlap_add_in_parts(x: Any, length: int, axis: int, step: int, dilation: int) -> Any:
    """Each chunk of some long windows gives a segment, and each chunk of the result sums those in it."""
    longest = max(x.chunksize[-1] * dilation, x.chunksize[axis])
    x = x.rechunk({axis: max(longest // step, 1)}) if (x.chunksize[axis] - 1) * step > longest else x
    sizes = tuple([min(longest, length - start) for start in range(0, length, longest)])
    chunks, kind = (*x.chunks[:axis], sizes, *x.chunks[axis + 1 : -1]), meta(x, x.ndim - 1, x.dtype)
    token, local = (
        tokenize(x.name, length, axis, step, dilation),
        functools.partial(on_chunks, "overlap_add", 1),
    )
    name, part_name = f"overlap_add-{token}", f"segment-{token}"
    windows, parts = _ranges(x.chunks[axis]), _ranges(x.chunks[-1])
    segments, tasks, found = {}, {}, defaultdict(list)
    for block in np.ndindex(*x.numblocks):
        (first, last), (start, stop), key = windows[block[axis]], parts[block[-1]], (part_name, *block)
        at, size = first * step + start * dilation, (last - first - 1) * step + reach(stop - start, dilation)
        segments[key] = Task(key, local, TaskRef((x.name, *block)), size, axis, step, dilation)
        for target in range(at // longest, (at + size - 1) // longest + 1):
            found[resized(block[:-1], axis, target)].append((at - target * longest, TaskRef(key)))
    for block in np.ndindex(*map(len, chunks)):
        shape = tuple([each[place] for each, place in zip(chunks, block, strict=True)])
        summed = functools.partial(_summed_here, shape, axis, [shift for shift, _ in found[block]], kind)
        tasks[name, *block] = Task((name, *block), summed, *[segment for _, segment in found[block]])
    graph = HighLevelGraph.from_collections(part_name, segments, [x])
    graph = HighLevelGraph({**graph.layers, name: tasks}, {**graph.dependencies, name: {part_name}})
    return da.Array(graph, name, chunks, meta=kind)


def _added_here(x: Any, kept: Any, axis: int, step: int, dilation: int, block_id: Any = None) -> Any:
    start, stop = kept[block_id[axis]]
    length = max(stop, (x.shape[axis] - 1) * step + reach(x.shape[-1], dilation))
    return on_chunks("overlap_add", 1, x, length, axis, step, dilation)[span(axis, start, stop)][..., None]


def _overlap_add(x: Any, length: int, axis: int, step: int, dilation: int, /) -> Any:
    """col2im along one axis. Each chunk sums its own windows and a halo of earlier ones that reach it."""
    x = lazy(x)
    if 0 in x.shape:
        return filled(x, resized(x.shape[:-1], axis, length), x.dtype, 0)
    if x.numblocks[-1] > 1 and x.shape[-1] > 2 * _longest(x, x.ndim - 1) and can_assemble(x):
        return _overlap_add_in_parts(x, length, axis, step, dilation)
    behind = (reach(x.shape[-1], dilation) - 1) // step
    own = _ranges(x.chunks[axis])
    bounds = [(max(first - behind, 0), stop) for first, stop in own]
    kept = [
        ((first - low) * step, (length if stop == x.shape[axis] else stop * step) - low * step)
        for (first, stop), (low, _) in zip(own, bounds, strict=True)
    ]
    chunks = (*x.chunks[:axis], tuple(b - a for a, b in kept), *x.chunks[axis + 1 : -1], (1,))
    local = functools.partial(_added_here, kept=kept, axis=axis, step=step, dilation=dilation)
    with_halos = _with_halos(x.rechunk({x.ndim - 1: -1}), axis, bounds)
    return da.map_blocks(local, with_halos, chunks=chunks, meta=x._meta, token="overlap_add")[..., 0]


REPAIRS: dict[str, Any] = {
    "diff": _diff,
    "overlap_add": _overlap_add,
    "padded": _padded,
    "roll": _roll,
    "windows": _windows,
}
