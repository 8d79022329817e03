"""Spilling for Dask's local schedulers, which by themselves keep every waiting chunk in memory.

The scheduler chooses the order of the tasks, so no rewriting of a graph can rule out that chunks wait. This
bounds the memory of those that do. A cluster's workers spill by themselves.
"""

import functools
import math
import tempfile
import warnings
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import dask
import numpy as np
from dask.callbacks import Callback
from dask.task_spec import Task

from .memory import held_bytes, local_threads, waiting_bytes
from .results import Results

# A chunk is cold once other tasks have made this many times the cache's limit since it was last used.
_COLD = 2


class _Place(NamedTuple):
    """Where an array is in a file. Its axes keep their order in memory, which decides how a sum rounds."""

    start: int
    shape: tuple[int, ...]
    dtype: Any
    order: list[int]


class _File:
    """Arrays in a file that goes when it is closed, or with the process. Freed places are used again."""

    def __init__(self) -> None:
        if folder := dask.config.get("temporary-directory", None):
            Path(folder).mkdir(parents=True, exist_ok=True)
        self.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.end, self.free = 0, defaultdict[int, list[int]](list)

    def write(self, x: Any) -> _Place:
        order = sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis]))
        x, start = x.transpose(order), self.free[x.nbytes].pop() if self.free[x.nbytes] else self.end
        self.end = max(self.end, start + x.nbytes)
        self.file.seek(start)
        self.file.write(x.ravel().view(np.uint8))
        self.file.flush()  # so that a full disk shows while the array is still there
        return _Place(start, x.shape, x.dtype, order)

    def read(self, place: _Place) -> Any:
        x = np.empty(place.shape, place.dtype)
        self.file.seek(place.start)
        self.file.readinto(x.ravel().view(np.uint8).data)
        return x.transpose(np.argsort(place.order))

    def release(self, place: _Place) -> None:
        self.free[math.prod(place.shape) * place.dtype.itemsize].append(place.start)


def _size(value: Any) -> int:
    """Return the bytes that spilling a task's result would free. Only NumPy's arrays are spilled."""
    arrays = value.arrays if type(value) is Results else [value]
    if not all(type(x) is np.ndarray and not x.dtype.hasobject for x in arrays):
        return 0
    broadcast = any(
        size > 1 and not stride for x in arrays for size, stride in zip(x.shape, x.strides, strict=True)
    )
    return 0 if broadcast else sum(x.nbytes for x in arrays)


def _name(key: Any) -> Any:
    return key[0] if type(key) is tuple else key


class SpillingCache(MutableMapping[Any, Any]):
    """A scheduler's cache that keeps the most recently used chunks in memory, and the others in a file."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self.dependents, self.dependencies = state["dependents"], state["dependencies"]
        self.in_memory, self.readers, self.failed = dict(state["cache"]), state["waiting_data"], False
        # Work on data that is in memory anyway may hold as much again.
        self.given, self.threads = sum(map(_size, self.in_memory.values())), local_threads()
        #: The size of each result that may be spilled, and `made` at its last use. Least recently used first.
        self.waiting: OrderedDict[Any, tuple[int, int]] = OrderedDict()
        #: The bytes of all the results so far, which serve as a clock.
        self.made = 0
        self.size = self.largest = self.limit = self.cold_limit = 0
        self.spilled: dict[Any, _Place | list[_Place]] = {}
        self.file: _File | None = None
        self.operands: dict[Any, Counter[Any]] = {}

    def _must_fit(self, key: Any, size: int) -> bool:
        """Whether a chunk is a result, or one of so many that a task takes at once that they must all fit."""
        for task in self.dependents[key]:
            if task not in self.operands:
                self.operands[task] = Counter(map(_name, self.dependencies[task]))
            if size * self.operands[task][_name(key)] > self.limit:
                return True
        return not self.dependents[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        if key in self:
            del self[key]
        self.in_memory[key] = value
        if (size := _size(value)) > self.largest:
            self.largest, self.limit = size, self.given + waiting_bytes(size, self.threads)
            self.cold_limit = self.given + 2 * max(held_bytes(), self.threads * size)
        self.made += size
        if size and not self._must_fit(key, size):
            self.waiting[key], self.size = (size, self.made), self.size + size
        if self._is_full():  # What nothing waits to read is a result, which must fit in any case.
            for each in [each for each in self.waiting if not self.readers.get(each)]:
                self.size -= self.waiting.pop(each)[0]
        while self._is_full():
            self._spill(next(iter(self.waiting)))

    def _is_full(self) -> bool:
        """Chunks that have long been unused get less room, since spilling them adds little to the work."""
        if self.size <= self.cold_limit:
            return False
        _, used = next(iter(self.waiting.values()))
        return self.size > self.limit or self.made - used > _COLD * self.limit

    def _spill(self, key: Any) -> None:
        value, places = self.in_memory[key], None
        if not self.failed:
            try:
                self.file = file = self.file or _File()
                places = list(map(file.write, value.arrays)) if type(value) is Results else file.write(value)
            except OSError as error:
                self.failed = True
                message = (
                    f"waiting chunks stay in memory, as Dask's temporary-directory cannot take them: {error}"
                )
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        self.size -= self.waiting.pop(key)[0]
        if places is not None:
            del self.in_memory[key]
            self.spilled[key] = places

    def close(self) -> None:
        """Give the disk space back."""
        if self.file is not None:
            with suppress(OSError):  # It would write what is left in its buffer.
                self.file.file.close()

    def __getitem__(self, key: Any) -> Any:
        if key in self.waiting:
            self.waiting[key] = self.waiting.pop(key)[0], self.made
        if self.file is None or key not in self.spilled:
            return self.in_memory[key]
        places = self.spilled[key]
        return (
            self.file.read(places) if isinstance(places, _Place) else Results([*map(self.file.read, places)])
        )

    def __delitem__(self, key: Any) -> None:
        if self.file is None or key not in self.spilled:
            del self.in_memory[key]
            self.size -= self.waiting.pop(key, (0, 0))[0]
            return
        places = self.spilled.pop(key)
        for place in [places] if isinstance(places, _Place) else places:
            self.file.release(place)

    def __contains__(self, key: Any) -> bool:
        return key in self.in_memory or key in self.spilled

    def __iter__(self) -> Iterator[Any]:
        return iter([*self.in_memory, *self.spilled])

    def __len__(self) -> int:
        return len(self.in_memory) + len(self.spilled)


def _is_ours(node: Any) -> bool:
    """Whether a task runs a function of ours. Its key would not tell, once the optimiser has fused it."""
    if isinstance(node, dict):
        return any(map(_is_ours, node.values()))
    if isinstance(node, (Task, functools.partial)):
        return any(map(_is_ours, (node.func, *node.args)))
    return callable(node) and str(getattr(node, "__module__", "")).startswith("portensor.")


def _replace_cache(graph: Mapping[Any, Any], state: dict[str, Any]) -> None:
    if type(state["cache"]) is dict and dask.config.get("cache", None) is None:  # It is not the user's own.
        one_of_each = {_name(key): key for key in state["dependencies"] if isinstance(graph.get(key), Task)}
        if any(_is_ours(graph[key]) for key in one_of_each.values()):
            state["cache"] = SpillingCache(state)


def _close_cache(graph: Mapping[Any, Any], state: dict[str, Any], failed: bool) -> None:
    if isinstance(cache := state.get("cache"), SpillingCache):
        state["cache"] = {} if failed else dict(cache)
        cache.close()


def start_spilling(graph: Any = None) -> None:
    """From now on, spill in every graph that has tasks of ours, however it is computed.

    Dask empties its set of callbacks while it computes, and may then keep the empty one if two threads
    overlap. So each computation starts by calling this again.
    """
    Callback(start=start_spilling, start_state=_replace_cache, finish=_close_cache).register()
