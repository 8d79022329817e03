"""Sorting along a chunked axis, in tasks that each take a few chunks."""

import functools
import math
from typing import Any

import dask
import dask.array as da
import numpy as np

from ...backends.dask.chunks import check_known, lazy, meta, on_chunks, plain_chunk, whole_axes
from ...backends.dask.memory import check_fits, chunk_bytes
from ...base.shapes import one_axis
from .stages import shuffled

# Each chunk gives this many samples for each chunk that there is. A splitter's rank is then within half a
# chunk of where it should be.
_OVERSAMPLING = 2


def _run(chunk: Any, start: int, indexed: bool) -> tuple[Any, Any]:
    """Return a sorted chunk and, if ``indexed``, the original indices of its values."""
    chunk = plain_chunk(chunk)
    if not indexed:
        return np.sort(chunk), None
    order = np.argsort(chunk, kind="stable")
    return chunk[order], order + start


def _samples(run: tuple[Any, Any], step: int) -> Any:
    return run[0][step - 1 :: step].copy()


def _splitters(samples: list[Any], step: int, size: int, count: int) -> list[tuple[Any, int, int]]:
    """Return the value, chunk and place of the element before each multiple of ``size``, roughly."""
    sources = [
        (number, place * step + step) for number, some in enumerate(samples) for place in range(len(some))
    ]
    values = np.concatenate(samples)
    order = np.argsort(values, kind="stable")
    picks = [int(order[min(len(order), bucket * size // step) - 1]) for bucket in range(1, count)]
    return [(values[pick], *sources[pick]) for pick in picks]


def _split(run: tuple[Any, Any], number: int, splitters: list[tuple[Any, int, int]]) -> list[Any]:
    """Cut a run at the splitters. Equal values are told apart by their chunk, so ties do not pile up."""
    cuts = [
        place
        if number == source
        else int(np.searchsorted(run[0], value, "right" if number < source else "left"))
        for value, source, place in splitters
    ]
    bounds = zip([0, *cuts], [*cuts, None], strict=True)
    return [tuple([x if x is None else x[start:stop].copy() for x in run]) for start, stop in bounds]


def _merged(pieces: list[tuple[Any, Any]]) -> Any:
    values = np.concatenate([piece[0] for piece in pieces])
    if pieces[0][1] is None:
        return np.sort(values)
    return np.concatenate([piece[1] for piece in pieces])[np.argsort(values, kind="stable")]


def _window(buckets: list[Any], first: int, lengths: list[int], start: int, stop: int) -> Any:
    offset, parts = sum(lengths[:first]), []
    for bucket in buckets:
        parts.append(bucket[max(start - offset, 0) : max(stop - offset, 0)])
        offset += len(bucket)
    return np.concatenate(parts)


def _lengths(pieces: list[Any]) -> Any:
    return np.asarray([len(piece[0]) for piece in pieces])


def _sample_sorted(line: Any, indexed: bool) -> Any:
    """Sort a vector: cut sorted chunks at splitters from samples, merge the buckets, and even them out."""
    size, task = max(line.chunks[0]), functools.partial(dask.delayed, pure=True)
    chunks = line.rechunk(size).to_delayed(optimize_graph=False)
    count = len(chunks)
    step = max(1, size // (_OVERSAMPLING * count))
    runs = [task(_run)(chunk, number * size, indexed) for number, chunk in enumerate(chunks)]
    splitters = task(_splitters)([task(_samples)(run, step) for run in runs], step, size, count)
    pieces = [task(_split)(run, number, splitters) for number, run in enumerate(runs)]
    lengths = task(sum)([task(_lengths)(each) for each in pieces])
    buckets = [task(_merged)([each[number] for each in pieces]) for number in range(count)]
    kind, parts = meta(line, 1, np.intp if indexed else line.dtype), []
    for number, start in enumerate(range(0, line.shape[0], size)):
        first, stop = max(number - 1, 0), min(start + size, line.shape[0])
        part = task(_window)(buckets[first : number + 2], first, lengths, start, stop)
        parts.append(da.from_delayed(part, (stop - start,), meta=kind))
    return da.concatenate(parts)


def _by_lines(x: Any, indexed: bool, descending: bool) -> Any:
    """Sort along the last axis, each line on its own."""
    if x.ndim > 1:
        return da.stack([_by_lines(each, indexed, descending) for each in x])
    if not descending:
        return _sample_sorted(x, indexed)
    result = _sample_sorted(x[::-1], indexed)[::-1]  # Reversed twice, equal values keep their order.
    return x.shape[0] - 1 - result if indexed else result


def _sorting(name: str, x: Any, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Any:
    # array-api-compat puts the whole axis in one chunk, gives other chunks back, and fails on unknown sizes.
    x, axis, indexed = lazy(x), one_axis(axis, x.shape), name == "argsort"
    check_known(x)
    kind = meta(x, x.ndim, np.intp if indexed else x.dtype)
    step = functools.partial(on_chunks, name, 1, axis=axis, descending=descending, stable=stable)
    if x.numblocks[axis] == 1:
        return da.map_blocks(step, x, meta=kind, token=name)
    slab = math.prod(x.chunksize) // x.chunksize[axis] * x.shape[axis]
    check_fits(name, slab * 2 * (x.itemsize + 8 * indexed))
    if x.shape[axis] * x.itemsize <= 2 * max(chunk_bytes(), math.prod(x.chunksize) * x.itemsize):
        result = da.map_blocks(step, whole_axes(name, x, [axis]), meta=kind, token=name)
    else:
        result = da.moveaxis(_by_lines(da.moveaxis(x, axis, -1), indexed, descending), -1, axis)
    return shuffled(result.rechunk(x.chunks))


REPAIRS: dict[str, Any] = {name: functools.partial(_sorting, name) for name in ("argsort", "sort")}
