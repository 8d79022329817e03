"""Notices a source that gives other data when it is read again."""

import zlib
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
from dask.base import tokenize
from dask.task_spec import Task, TaskRef
from dask.utils import key_split

from ...backends import backend_of
from ...backends.numpy_internals import without_warnings
from ...backends.registry import is_array
from .layers import Key, Layers, ancestors, is_blockwise, name_of

# The runs of a chunk that are summed apart, and the elements that are also hashed in order.
_RUNS, _SAMPLE = 64, 256


def fingerprint(chunk: Any) -> int | None:
    """Return a checksum of every byte of a chunk, at the speed of a sum, or None if it is no array."""
    if not is_array(chunk) or getattr(chunk.dtype, "hasobject", False):
        return None
    if not isinstance(chunk, (np.ndarray, np.generic)):
        chunk = backend_of(chunk).to_host(chunk)
    if np.ma.isMaskedArray(chunk):
        parts = [np.ma.getmaskarray(chunk), chunk.filled(0)]
    elif chunk.dtype.names:  # The padding between fields, and in a long double, may hold anything.
        parts = [chunk[name] for name in chunk.dtype.names]
    elif chunk.dtype.char in "gG":
        parts = [without_warnings(chunk.astype, complex)]
    else:
        return _checksum(np.ravel(np.asarray(chunk)))
    return zlib.crc32(str(list(map(fingerprint, parts))).encode())


def _checksum(flat: Any) -> int:
    data = flat.view(np.uint8)
    whole = data.size // (8 * _RUNS) * (8 * _RUNS)
    sums = data[:whole].view(np.uint64).reshape(_RUNS, -1).sum(axis=1)
    return zlib.crc32(
        b"".join(each.tobytes() for each in (sums, data[whole:], flat[:: flat.size // _SAMPLE | 1]))
    )


def _table(
    indices: list[tuple[int, ...]], after: None, *fingerprints: int | None
) -> dict[tuple[int, ...], int | None]:
    return dict(zip(indices, fingerprints, strict=True))


class Check:
    """Passes on a chunk that has been read again, if it has not changed."""

    def __init__(self, source: str) -> None:
        self.source = key_split(source)

    def __call__(self, chunk: Any, table: dict[tuple[int, ...], int | None], index: tuple[int, ...]) -> Any:
        if index in table and table[index] != fingerprint(chunk):
            raise RuntimeError(
                f"chunk {index} of the Dask array {self.source!r} changed from one read to the next. "
                "It is read more than once to keep memory bounded, so persist it or store it first"
            )
        return chunk


def add_table(graph: Layers, prefix: str, original: str, keys: Collection[Key], after: str) -> str:
    """Add one task that gives the fingerprints of some chunks of a layer, which is or copies ``original``.

    It comes ``after`` the pass that reads them, so that Dask orders the reads to suit that pass.
    """
    keys = sorted(keys)
    source, token = name_of(keys[0]), tokenize(keys)
    each = graph.mapped(f"fingerprint-{token}", source, fingerprint)
    graph.layers[each].collection_annotations = None
    name, indices = f"{prefix}{tokenize(token, after)}@{original}", [key[1:] for key in keys]
    task = Task(name, _table, indices, TaskRef(after), *[TaskRef((each, *index)) for index in indices])
    return graph.add(name, {name: task}, [each, after])


def needed_keys(graph: Layers, roots: Iterable[str]) -> dict[str, set[Key] | None]:
    """Return the keys of each layer that some others need. None stands for all of them."""
    needed: dict[str, set[Key] | None] = dict.fromkeys(roots)
    for name in reversed(ancestors(graph, list(needed))):
        if name not in needed or not graph.dependencies[name]:
            continue
        keys = needed[name]
        if keys is None and is_blockwise(graph.layers[name]):
            needed |= dict.fromkeys(graph.dependencies[name])
            continue
        tasks = graph.tasks(name, keys)
        waiting = list(graph.keys(name) if keys is None else keys)
        seen, read = set(waiting), dict[Any, set[Key]]()
        while waiting:
            if (key := waiting.pop()) in tasks:
                waiting += (fresh := tasks[key].dependencies - seen)
                seen |= fresh
            else:
                read.setdefault(name_of(key), set()).add(key)
        for source in read.keys() & graph.dependencies[name]:
            if (known := needed.setdefault(source, set())) is not None:
                known |= read[source]
                needed[source] = None if len(known) == len(graph.layers[source]) else known
    return needed
