"""Padding and sliding windows (im2col) on Dask. Each chunk gets a halo as wide as its windows reach."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import dask.array as da

from ...backends.dask.chunks import filled, lazy, meta, on_chunks
from ...base.shapes import resized
from ...base.slicing import span
from ...base.windows import Margins, reach, window_count


def _padded_here(x: Any, margins: Margins, value: Any, counts: Any, block_id: Any = None) -> Any:
    ends = [
        (before * (place == 0), after * (place == count - 1))
        for (before, after), place, count in zip(margins, block_id, counts, strict=True)
    ]
    return on_chunks("padded", 1, x, tuple(ends), value)


def _padded(x: Any, margins: Margins, value: Any, /) -> Any:
    """Pad by growing the first and last chunks of each axis."""
    x = lazy(x)
    chunks = [list(sizes) for sizes in x.chunks]
    for sizes, (before, after) in zip(chunks, margins, strict=True):
        sizes[0] += before
        sizes[-1] += after
    if 0 in x.shape:
        return filled(x, tuple(map(sum, chunks)), x.dtype, value)
    local = functools.partial(_padded_here, margins=margins, value=value, counts=x.numblocks)
    return da.map_blocks(local, x, chunks=tuple(map(tuple, chunks)), meta=x._meta, token="padded")


def _with_halos(x: Any, axis: int, bounds: Sequence[tuple[int, int]]) -> Any:
    """Return overlapping ranges of an axis, each as one chunk that includes its halo."""
    pieces = [x[span(axis, start, stop)] for start, stop in bounds]
    return da.concatenate(pieces, axis).rechunk({axis: tuple(piece.shape[axis] for piece in pieces)})


def _windows(x: Any, size: int, axis: int, step: int, dilation: int = 1, /) -> Any:
    """Give each chunk the windows whose middle is in it, so that a convolution keeps the chunks."""
    x, count, length = lazy(x), window_count(x.shape[axis], size, step, dilation), reach(size, dilation)
    if 0 in x.shape:
        return filled(x, (*resized(x.shape, axis, count), size), x.dtype, 0)
    starts = itertools.accumulate(x.chunks[axis], initial=-((length - 1) // 2))
    bounds = list(itertools.pairwise(sorted({min(max(-(-start // step), 0), count) for start in starts})))
    with_halos = _with_halos(x, axis, [(first * step, (stop - 1) * step + length) for first, stop in bounds])
    chunks = (*x.chunks[:axis], tuple(b - a for a, b in bounds), *x.chunks[axis + 1 :], (size,))
    local, kind = functools.partial(on_chunks, "windows", 1), meta(x, x.ndim + 1, x.dtype)
    return da.map_blocks(
        local, with_halos, size, axis, step, dilation, chunks=chunks, new_axis=x.ndim, meta=kind
    )


def _added_here(x: Any, kept: Any, axis: int, step: int, dilation: int, block_id: Any = None) -> Any:
    start, stop = kept[block_id[axis]]
    length = max(stop, (x.shape[axis] - 1) * step + reach(x.shape[-1], dilation))
    return on_chunks("overlap_add", 1, x, length, axis, step, dilation)[span(axis, start, stop)][..., None]


def _overlap_add(x: Any, length: int, axis: int, step: int, dilation: int, /) -> Any:
    """col2im along one axis. Each chunk sums its own windows and a halo of earlier ones that reach it."""
    x = lazy(x)
    if 0 in x.shape:
        return filled(x, resized(x.shape[:-1], axis, length), x.dtype, 0)
    behind = (reach(x.shape[-1], dilation) - 1) // step
    own = list(itertools.pairwise(itertools.accumulate(x.chunks[axis], initial=0)))
    bounds = [(max(first - behind, 0), stop) for first, stop in own]
    kept = [
        ((first - low) * step, (length if stop == x.shape[axis] else stop * step) - low * step)
        for (first, stop), (low, _) in zip(own, bounds, strict=True)
    ]
    chunks = (*x.chunks[:axis], tuple(b - a for a, b in kept), *x.chunks[axis + 1 : -1], (1,))
    local = functools.partial(_added_here, kept=kept, axis=axis, step=step, dilation=dilation)
    with_halos = _with_halos(x.rechunk({x.ndim - 1: -1}), axis, bounds)
    return da.map_blocks(local, with_halos, chunks=chunks, meta=x._meta, token="overlap_add")[..., 0]


REPAIRS: dict[str, Any] = {"overlap_add": _overlap_add, "padded": _padded, "windows": _windows}
