"""Rolling sums and means along a chunked axis. Each chunk gets halos from the chunks on either side."""

import functools
import itertools
import math
from typing import Any

import dask.array as da
import numpy as np

from ...backends.dask.chunks import OURS, lazy, plain_chunk
from ...backends.dask.memory import chunk_bytes
from ...base.shapes import resized
from ...base.slicing import span
from ...primitives.rolling import clipped_reach
from .grids import within
from .mosaics import Mosaic, Tile
from .tasks import with_kernels


def _halos(x: Any, axis: int, width: int, side: int) -> Any:
    """Return, for each chunk, the nearest slices of its neighbour on one side, or zeros if it has none."""
    if not width:
        return None
    bounds, tiles = list(itertools.accumulate(x.chunks[axis], initial=0)), []
    for place, start in enumerate([each - width for each in bounds[:-1]] if side < 0 else bounds[1:]):
        box = (*map(range, x.shape[:axis]), range(start, start + width), *map(range, x.shape[axis + 1 :]))
        starts = resized((0,) * x.ndim, axis, place * width)
        inside = 0 <= start < x.shape[axis]
        tiles.append(Tile(x, box, starts) if inside else Tile(0, tuple([range(len(n)) for n in box]), starts))
    return Mosaic(
        tuple(tiles), (*x.chunks[:axis], (width,) * len(tiles), *x.chunks[axis + 1 :]), x._meta
    ).array()


def _rolled_here(x: Any, earlier: Any, later: Any, params: Any, count: int, block_id: Any = None) -> Any:
    x, (axis, before, after) = plain_chunk(x), params[:3]
    earlier = [earlier] if block_id[axis] > 0 and before else []
    later = [later] if block_id[axis] < count - 1 and after else []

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
    local = functools.partial(_rolled_here, params=(axis, before, after, *options), count=len(sizes))
    halos = [_halos(x, axis, before, -1), _halos(x, axis, after, 1)] if len(sizes) > 1 else [None, None]
    return da.map_blocks(local, x, *halos, chunks=x.chunks, meta=x._meta, token=f"{OURS}rolling").rechunk(
        chunks
    )


REPAIRS: dict[str, Any] = {"rolling": _rolling}
