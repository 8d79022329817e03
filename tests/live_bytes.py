"""Counts the bytes that Dask keeps alive, under its deterministic scheduler."""

from collections import Counter
from contextlib import contextmanager

import dask
import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.callbacks import Callback
from dask.local import get_sync


class Stored:
    """Stands for an array on disk: only the chunks that have been read from it take memory."""

    def __init__(self, values):
        self.values, self.shape, self.dtype, self.ndim = values, values.shape, values.dtype, values.ndim

    def __getitem__(self, key):
        return np.array(self.values[key])


def stored(values, chunks=-1):
    """Return a Dask array that reads ``values`` as if from disk."""
    # Names settle ties in the scheduler's order, so they must not be random.
    name, meta = f"stored-{tokenize(values.copy(), chunks)}", np.empty((0,) * values.ndim, values.dtype)
    return da.from_array(Stored(values), chunks, name=name, meta=meta)


def _buffers(value, seen):
    """Yield the arrays that own the memory in a task's result. A view keeps all of its base alive."""
    if isinstance(value, np.ndarray):
        base = value
        while (base := getattr(base, "base", None)) is not None:
            value = base if isinstance(base, np.ndarray) else value
        yield value
    elif id(value) not in seen and not isinstance(value, (Stored, type)) and not callable(value):
        seen.add(id(value))
        parts = value if isinstance(value, (list, tuple, dict)) else getattr(value, "__dict__", ())
        for part in parts.values() if isinstance(parts, dict) else parts:
            yield from _buffers(part, seen)


class LiveBytes:
    """The bytes of the results that the scheduler holds ``now``, their ``peak``, and the ``tasks`` run."""

    def __init__(self):
        self.now = self.peak = self.tasks = 0
        self._holders = Counter()

    def hold(self, buffers):
        self.now += sum(x.nbytes for key, x in buffers.items() if not self._holders[key])
        self._holders.update(buffers.keys())
        self.peak, self.tasks = max(self.peak, self.now), self.tasks + 1

    def release(self, buffers):
        self._holders.subtract(buffers.keys())
        self.now -= sum(x.nbytes for key, x in buffers.items() if not self._holders[key])

    def get(self, graph, keys, **options):
        """Dask's synchronous scheduler. What it returns is counted from then on."""
        return get_sync(graph, keys, cache=_Cache(self))

    def get_spilling(self, graph, keys, **options):
        """The same with the cache that users get, of which only what stays in memory is counted."""
        counted = _Cache(self)

        def count(key, result, graph, state, worker):
            present = getattr(state["cache"], "in_memory", state["cache"])
            for gone in counted.keys() - present.keys():
                del counted[gone]
            for new in present.keys() - counted.keys():
                counted[new] = present[new]

        with Callback(posttask=count), dask.config.set(num_workers=1):
            return get_sync(graph, keys)


class _Cache(dict):
    def __init__(self, live):
        self.live, self.buffers = live, {}

    def __setitem__(self, key, value):
        if key in self:
            del self[key]
        super().__setitem__(key, value)
        self.buffers[key] = {id(x): x for x in _buffers(value, set())}
        self.live.hold(self.buffers[key])

    def __delitem__(self, key):
        super().__delitem__(key)
        self.live.release(self.buffers.pop(key))


@contextmanager
def counting(spilling=False):
    """Give the `LiveBytes` of all that is computed in a block, whether or not its caller asked for it."""
    live = LiveBytes()
    with dask.config.set(scheduler=live.get_spilling if spilling else live.get):
        yield live


class _Sink:
    def __init__(self, x):
        self.chunks = np.empty(x.numblocks, object)

    def __call__(self, chunk, block_id=None):
        self.chunks[block_id] = np.array(chunk)
        return np.empty((0,) * self.chunks.ndim)


def drain(arrays):
    """Compute some arrays together, and return their values. No chunk is held, as if it went to disk."""
    sinks = {i: _Sink(x) for i, x in enumerate(arrays) if isinstance(x, da.Array) and x.ndim}
    ends = [
        da.map_blocks(sinks[i], x, name=f"sink-{i}", meta=np.empty((0,) * x.ndim)) if i in sinks else x
        for i, x in enumerate(arrays)
    ]
    return [
        np.block(sinks[i].chunks.tolist()) if i in sinks else x for i, x in enumerate(dask.compute(*ends))
    ]


def peak_bytes(arrays):
    """Return the most bytes that are alive while some arrays are drained."""
    with counting() as live:
        drain(arrays)
    return live.peak
