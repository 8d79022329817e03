"""The median along a chunked axis by radix selection, with one pass for each group of bits."""

import functools
import math
from typing import Any

import dask.array as da
import numpy as np

from ...backends.dask.chunks import combined, lazy, meta, on_chunks, plain_chunk
from ...backends.dask.memory import held_bytes
from ...base.shapes import resized
from .stages import end_of_pass, in_one_pass

# About how many counts one chunk gives, and how many elements are looked at together.
_COUNTS, _BATCH = 1 << 21, 1 << 18


def _keys(x: Any) -> Any:
    """Map floats to unsigned integers that sort in the same order."""
    raw, top = x.view(f"i{x.itemsize}"), 8 * x.itemsize - 1
    return (raw ^ ((raw >> top) | -(1 << top))).view(f"u{x.itemsize}")


def _counts(x: Any, known: Any, *, axis: int, done: int, bits: int, dtype: Any) -> Any:
    """For each median and line, histogram the next bits of the values that match the known prefix.

    Lines run along ``axis``. The result has the axes (1, lines..., lower or upper median, bits).
    """
    x = np.moveaxis(plain_chunk(x), axis, -1)
    lines, rest = math.prod(x.shape[:-1]), 8 * x.itemsize - done - bits
    counts, step = np.zeros_like(x, dtype, shape=(2, lines << bits)), max(1, _BATCH // lines)
    prefixes = known[..., 0].reshape(lines, 2).astype(f"u{x.itemsize}")
    alike = bool((prefixes[:, 0] == prefixes[:, 1]).all())
    starts = np.arange(lines, like=x) << bits
    for start in range(0, x.shape[-1], step):
        keys = _keys(x[..., start : start + step]).reshape(lines, -1) >> rest
        for median in range(1 if alike else 2):
            if done:
                line, place = np.nonzero(keys >> bits == prefixes[:, median, None])
                bins = starts[line] + (keys[line, place] & ((1 << bits) - 1)).astype(np.int64)
            else:
                bins = (starts[:, None] + keys.astype(np.int64)).ravel("K")
            np.add.at(counts[median], bins, dtype(1))
    if alike:
        counts[1] = counts[0]
    return np.moveaxis(counts.reshape(2, *x.shape[:-1], 1 << bits), 0, -2)[None]


def _narrowed(known: Any, counts: Any, *, bits: int) -> Any:
    """Extend each median's known prefix, and find its rank among the values with that prefix."""
    totals, rank = np.cumsum(counts, -1), known[..., 1].astype(np.int64)
    digit = (totals <= rank[..., None]).sum(-1)
    below = np.take_along_axis(totals - counts, digit[..., None], -1)[..., 0]
    return np.stack([known[..., 0] << bits | digit.astype(np.uint64), (rank - below).astype(np.uint64)], -1)


def _values(known: Any, dtype: Any) -> Any:
    key, top = known[..., 0].astype(f"u{dtype.itemsize}").view(f"i{dtype.itemsize}"), 8 * dtype.itemsize - 1
    return (key ^ ((~key >> top) | -(1 << top))).view(dtype)


def _selected(x: Any, axis: int) -> Any:
    """Return the lower and upper median of each line, along a new last axis."""
    across = x.chunks[:axis] + x.chunks[axis + 1 :]
    size, width, lines = x.shape[axis], 8 * x.itemsize, tuple(map(str, range(x.ndim - 1)))
    most = min(16, max(4, int(math.log2(_COUNTS / 2 / math.prod(map(max, across))))))
    bits = -(-width // -(-width // most))
    start = np.asarray([[0, (size - 1) // 2], [0, size // 2]], np.uint64, like=x._meta)
    known = da.broadcast_to(lazy(start), (*map(sum, across), 2, 2), chunks=(*across, 2, 2))
    dtype = np.int32 if size < 2**31 else np.int64
    state, counted = (*lines, "middle", "field"), (*lines, "middle", "bits")
    for done in range(0, width, bits):
        bits = min(bits, width - done)
        chunks, known = in_one_pass([x, known])
        parts = da.blockwise(
            functools.partial(_counts, axis=axis, done=done, bits=bits, dtype=dtype),
            ("source", *state),
            *(chunks, (*lines[:axis], "source", *lines[axis:]), known, state),
            # With no axis dropped, Dask fuses this task with the read.
            adjust_chunks={"source": 1, "field": 1 << bits},
            meta=meta(x, x.ndim + 2, dtype),
            token="count",
        )
        narrow = functools.partial(_narrowed, bits=bits)
        counts = combined(parts, "add")
        known = end_of_pass(
            da.blockwise(narrow, state, known, state, counts, counted, concatenate=True, meta=known._meta)
        )
    return da.blockwise(_values, state[:-1], known, state, x.dtype, None, concatenate=True, meta=x._meta)


def _medians(x: Any, axis: int, /) -> Any:
    x = lazy(x)
    if (
        x.numblocks[axis] > 1
        and math.prod(resized(x.chunksize, axis, x.shape[axis])) * x.itemsize > held_bytes()
    ):
        return da.moveaxis(_selected(x, axis), -1, axis)
    chunks = (*x.chunks[:axis], (2,), *x.chunks[axis + 1 :])
    local = functools.partial(on_chunks, "medians", 1)
    return da.map_blocks(local, x.rechunk({axis: -1}), axis, chunks=chunks, meta=x._meta, token="medians")


REPAIRS: dict[str, Any] = {"medians": _medians}
