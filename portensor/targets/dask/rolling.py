"""Rolling sums and means along a chunked axis. Each chunk gets halos from the chunks on either side."""

import functools
import math
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from ...backends.dask.chunks import OURS, lazy, plain_chunk
from ...backends.dask.memory import chunk_bytes
from ...base.shapes import resized
from ...base.slicing import span
from ...primitives.rolling import clipped_reach
from .grids import within
from .tasks import with_kernels


def _cut(key: Any, chunk: Any) -> Any:
    return plain_chunk(chunk)[key].copy()


def _halos(x: Any, axis: int, width: int, side: int) -> Any:
    """Return the slices of each chunk that a chunk takes from its neighbour on one side."""
    key = span(axis, -width, None) if side < 0 else span(axis, 0, width)
    chunks = (*x.chunks[:axis], (width,) * x.numblocks[axis], *x.chunks[axis + 1 :])
    return da.map_blocks(functools.partial(_cut, key), x, chunks=chunks, meta=x._meta, token=f"{OURS}halos")


def _rolled_here(params: Any, x: Any, earlier: Any, later: Any) -> Any:
    x, (axis, before, after) = plain_chunk(x), params[:3]
    earlier, later = ([] if halo is None else [halo] for halo in (earlier, later))

    def rolled(pieces: list[Any], start: int, length: int) -> Any:
        joined = np.concatenate(pieces, axis) if len(pieces) > 1 else pieces[0]
        return with_kernels("rolling", 1, joined, *params)[span(axis, start, start + length)]

    size, reach = x.shape[axis], before + after
    if size < 4 * reach:
        return rolled([*earlier, x, *later], before * len(earlier), size)
    # Joining the halos to the chunk would copy it, so its two ends are done again with them.
    result = rolled([x], 0, size)
    if earlier:
        result[span(axis, 0, before)] = rolled([*earlier, x[span(axis, 0, reach)]], before, before)
    if later:
        result[span(axis, size - after, size)] = rolled([x[span(axis, -reach, None)], *later], before, after)
    return result


def _rolled(x: Any, params: Any) -> Any:
    """Roll chunks that are as long as their halos.

    The chunks at the two ends get no stand-in for a halo, since Dask would run that last, and hold them.
    """
    axis, before, after = params[:3]
    halos = {side: _halos(x, axis, width, side) for side, width in ((-1, before), (1, after)) if width}
    name, local = f"{OURS}rolling-{tokenize(x.name, params)}", functools.partial(_rolled_here, params)
    tasks = {}
    for block in np.ndindex(*x.numblocks):
        neighbours = [
            TaskRef((halos[side].name, *resized(block, axis, block[axis] + side)))
            if side in halos and 0 <= block[axis] + side < x.numblocks[axis]
            else None
            for side in (-1, 1)
        ]
        tasks[name, *block] = Task((name, *block), local, TaskRef((x.name, *block)), *neighbours)
    graph = HighLevelGraph.from_collections(name, tasks, [x, *halos.values()])
    return da.Array(graph, name, x.chunks, meta=x._meta)


def _at_least(sizes: tuple[int, ...], least: int) -> tuple[int, ...]:
    """Merge neighbouring chunks until each has some length."""
    merged = [0]
    for size in sizes:
        if merged[-1] and merged[-1] >= least:
            merged.append(0)
        merged[-1] += size
    return tuple(merged) if merged[-1] >= least else (*merged[:-2], sum(merged[-2:]))


def _rolling(x: Any, axis: int, before: int, after: int, /, *options: Any) -> Any:
    x = lazy(x)
    chunks, (before, after) = x.chunks, clipped_reach(x.shape[axis], before, after)
    if (sizes := _at_least(chunks[axis], max(before, after))) != chunks[axis]:
        # With chunks as long as the halos, the work for each element does not grow with the window.
        room = max(math.prod(x.chunksize), chunk_bytes() // x.itemsize)
        others = [each for each in range(x.ndim) if each != axis]
        x = x.rechunk(within((*chunks[:axis], sizes, *chunks[axis + 1 :]), room, others))
    return _rolled(x, (axis, before, after, *options)).rechunk(chunks)


REPAIRS: dict[str, Any] = {"rolling": _rolling}
