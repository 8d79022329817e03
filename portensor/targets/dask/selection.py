"""Order statistics along a chunked axis by radix selection, with one pass for each group of bits."""

import functools
import math
from typing import Any

import dask.array as da
import numpy as np

from ...backends.dask.chunks import combined, lazy, meta, plain_chunk
from ...backends.dask.memory import chunk_bytes, held_bytes
from ...base.shapes import resized
from .joins import in_one_pass
from .stages import end_of_pass
from .tasks import with_kernels

# The most counts that one chunk should give, and how many elements are looked at together.
_COUNTS, _BATCH = 1 << 21, 1 << 18
# With more distinct prefixes than this, sorting a chunk is quicker than comparing it with each.
_COMPARED = 6


def _keys(x: Any) -> Any:
    """Map numbers to unsigned integers that sort in the same order, with NaN last."""
    raw, top = x.view(f"i{x.itemsize}"), 8 * x.itemsize - 1
    if x.dtype.kind in "biu":
        return (raw ^ -(1 << top) if x.dtype.kind == "i" else raw).view(f"u{x.itemsize}")
    keys = raw ^ ((raw >> top) | -(1 << top))
    keys[x != x] = -1
    return keys.view(f"u{x.itemsize}")


def _values(known: Any, dtype: Any) -> Any:
    key, top = known[..., 0].astype(f"u{dtype.itemsize}").view(f"i{dtype.itemsize}"), 8 * dtype.itemsize - 1
    if dtype.kind in "biu":
        return (key ^ -(1 << top) if dtype.kind == "i" else key).view(dtype)
    return (key ^ ((~key >> top) | -(1 << top))).view(dtype)


def _by_comparing(x: Any, prefixes: Any, done: int, bits: int, dtype: Any) -> Any:
    (lines, count), rest = prefixes.shape, 8 * x.itemsize - done - bits
    counts, step = np.zeros_like(x, dtype, shape=(count, lines << bits)), max(1, _BATCH // lines)
    starts = np.arange(lines, like=x) << bits
    for start in range(0, x.shape[-1], step):
        keys = _keys(x[..., start : start + step]).reshape(lines, -1) >> rest
        if not done:
            np.add.at(counts[0], (starts[:, None] + keys.astype(np.int64)).ravel("K"), dtype(1))
            continue
        # Elements are taken in their order in memory, in which searching for the matches is quickest.
        across = keys.strides[0] < keys.strides[1]
        keys, wanted = (keys.T, prefixes.T[:, None]) if across else (keys, prefixes.T[..., None])
        heads = keys >> bits
        for place in range(count):
            found = np.flatnonzero(heads == wanted[place])
            line = found % lines if across else found // keys.shape[1]
            digits = (keys.take(found) & ((1 << bits) - 1)).astype(np.int64)
            np.add.at(counts[place], (line << bits) + digits, dtype(1))
    return counts.reshape(count, lines, 1 << bits).swapaxes(0, 1)


def _by_sorting(x: Any, prefixes: Any, done: int, bits: int, dtype: Any) -> Any:
    keys = _keys(np.ascontiguousarray(x)).reshape(len(prefixes), -1) >> (8 * x.itemsize - done - bits)
    keys.sort()
    counts = np.empty_like(x, dtype, shape=(*prefixes.shape, 1 << bits))
    digits = np.arange(1 << bits, dtype=keys.dtype, like=x)
    for line, (ordered, firsts) in enumerate(zip(keys, prefixes << bits, strict=True)):
        ends = np.searchsorted(ordered, firsts[:, None] | digits, "right")
        counts[line] = np.diff(ends, prepend=np.searchsorted(ordered, firsts)[:, None])
    return counts


def _counts(x: Any, known: Any = None, *, axis: int, done: int, bits: int, dtype: Any) -> Any:
    """For each line and rank, histogram the next bits of the values that match the known prefix.

    Lines run along ``axis``. The result has the axes (1, lines..., ranks, bits). While nothing is known, one
    histogram serves all the ranks.
    """
    x = np.moveaxis(plain_chunk(x), axis, -1)
    known = np.zeros_like(x, np.uint64, shape=(*x.shape[:-1], 1, 2)) if known is None else known
    prefixes = known[..., 0].reshape(math.prod(x.shape[:-1]), -1).astype(f"u{x.itemsize}")
    # Ranks that have the same prefix in every line are counted once.
    first: dict[bytes, int] = {}
    sources = [first.setdefault(column.tobytes(), place) for place, column in enumerate(prefixes.T)]
    distinct = list(first.values())
    count = _by_comparing if len(distinct) <= _COMPARED else _by_sorting
    counts = count(x, prefixes[:, distinct], done, bits, dtype)[:, list(map(distinct.index, sources))]
    return counts.reshape(1, *x.shape[:-1], len(sources), 1 << bits)


def _narrowed(known: Any, counts: Any, *, bits: int) -> Any:
    """Extend each known prefix, and find the rank that is wanted among the values with that prefix."""
    totals, rank = np.cumsum(counts, -1, counts.dtype), known[..., 1].astype(counts.dtype)
    digit = (totals <= rank[..., None]).sum(-1)
    below = np.take_along_axis(totals - counts, digit[..., None], -1)[..., 0]
    return np.stack([known[..., 0] << bits | digit.astype(np.uint64), (rank - below).astype(np.uint64)], -1)


def _unknown(ranks: Any) -> Any:
    return np.stack([np.zeros_like(ranks), ranks], -1).astype(np.uint64)


def _selected(x: Any, ranks: Any, axis: int) -> Any:
    """Return the values of some ranks in each line. Both have the ranks along their last axis."""
    width, lines = 8 * x.itemsize, tuple(map(str, range(x.ndim - 1)))
    # The histograms of a chunk take no more room than it does, or than a quarter of a new chunk.
    room = min(_COUNTS, max(math.prod(x.chunksize) * x.itemsize, chunk_bytes() / 4) / 4)
    most = min(16, max(4, int(math.log2(room / math.prod(ranks.chunksize)))))
    bits = -(-width // -(-width // most))
    options = {"chunks": (*ranks.chunks, (2,)), "new_axis": x.ndim, "meta": meta(x, x.ndim + 1, np.uint64)}
    known = da.map_blocks(_unknown, ranks, **options)
    dtype = np.int32 if x.shape[axis] < 2**31 else np.int64
    state, counted = (*lines, "rank", "field"), (*lines, "histogram", "bits")
    for done in range(0, width, bits):
        bits = min(bits, width - done)
        labels = (*lines[:axis], "source", *lines[axis:])
        # With no axis dropped, Dask fuses this task with the read. The first pass needs no ranks.
        if done:
            operands = in_one_pass([x, labels, known, state])
            layout = {"adjust_chunks": {"source": 1, "field": 1 << bits}}
        else:
            operands = [x, labels]
            layout = {"adjust_chunks": {"source": 1}, "new_axes": {"rank": 1, "field": 1 << bits}}
        parts = da.blockwise(
            functools.partial(_counts, axis=axis, done=done, bits=bits, dtype=dtype),
            ("source", *state),
            *operands,
            **layout,
            meta=meta(x, x.ndim + 2, dtype),
            token="count",
        )
        narrow = functools.partial(_narrowed, bits=bits)
        counts = combined(parts, "add")
        known = end_of_pass(
            da.blockwise(narrow, state, known, state, counts, counted, concatenate=True, meta=known._meta)
        )
    return da.blockwise(_values, state[:-1], known, state, x.dtype, None, concatenate=True, meta=x._meta)


def _order_statistics(x: Any, ranks: Any, axis: int, /) -> Any:
    x, count = lazy(x), ranks.shape[axis]
    chunks = (*x.chunks[:axis], (count,), *x.chunks[axis + 1 :])
    ranks = lazy(ranks)
    own = tuple([sizes if n > 1 else (1,) for sizes, n in zip(chunks, ranks.shape, strict=True)])
    ranks = da.broadcast_to(ranks.rechunk(own), resized(x.shape, axis, count), chunks)
    if (
        x.numblocks[axis] > 1
        and math.prod(resized(x.chunksize, axis, x.shape[axis])) * x.itemsize > held_bytes()
    ):
        return da.moveaxis(_selected(x, da.moveaxis(ranks, axis, -1), axis), -1, axis)
    local = functools.partial(with_kernels, "order_statistics", 2)
    lines, ranks = in_one_pass([x.rechunk({axis: -1}), ranks])
    return da.map_blocks(local, lines, ranks, axis, chunks=chunks, meta=x._meta, token="select")


REPAIRS: dict[str, Any] = {"order_statistics": _order_statistics}
