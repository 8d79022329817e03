"""An all-to-all shuffle: every chunk of one array sends a piece to every chunk of another.

Dask would hold all the pieces at once. A cluster spills them by itself; on a local scheduler they go through
a temporary directory, which lasts as long as the graph.
"""

import functools
import os
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.layers import ArrayBlockIdDep
from dask.task_spec import Task, TaskRef

from ...backends.dask.chunks import OURS
from ...backends.dask.memory import cluster
from ...base.shapes import resized
from .joins import in_one_pass
from .scratch import Scratch
from .stages import end_of_pass, shuffled

Labels = tuple[str, ...]
#: Takes one chunk of each source, and yields a piece, or None, for each target in turn.
Split = Callable[..., Iterable[Any]]
_OFFSET = np.dtype(np.int64)
# The most pieces, or lists of them, that one task joins.
_FAN_IN = 8


def _write(split: Split, scratch: Scratch, name: Any, *sources: Any) -> Path:
    """Write one source's pieces to a file, and then where each starts, from the last to the first."""
    scratch.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    starts = []
    with tempfile.NamedTemporaryFile(dir=scratch.path, delete=False) as file:
        for piece in split(*sources):
            starts.append(file.tell())
            pickle.dump(piece, file, protocol=5)
        file.write(np.asarray(starts[::-1], _OFFSET).tobytes())
    return Path(file.name).replace(scratch.path / "-".join(["from", *map(str, name)]))


class Spilled:
    """One target's pieces, which are read one at a time."""

    def __init__(self, files: list[Path], target: Any) -> None:
        self.files, self.target = files, int(target[0])

    def __iter__(self) -> Iterator[Any]:
        for path in self.files:
            with path.open("rb") as file:
                file.seek(-(self.target + 1) * _OFFSET.itemsize, os.SEEK_END)
                file.seek(int(np.frombuffer(file.read(_OFFSET.itemsize), _OFFSET)[0]))
                yield pickle.load(file)


def _once(lists: Any) -> Any:
    """Keep tasks that list many chunks from being fused into each task that reads them.

    That would give the scheduler an edge for every pair of chunks.
    """
    graph = lists.dask
    layers = {**graph.layers, lists.name: MaterializedLayer(dict(graph.layers[lists.name]))}
    return end_of_pass(
        da.Array(HighLevelGraph(layers, graph.dependencies), lists.name, lists.chunks, meta=lists._meta)
    )


def _layer(function: Any, labels: Labels, *args: Any, token: str) -> Any:
    kind = np.empty((0,) * len(labels))
    return da.blockwise(function, labels, *args, align_arrays=False, meta=kind, token=token)


def _joined(*items: Any) -> list[Any]:
    """Return one list of some pieces, which may lie in lists."""
    return [piece for item in items for piece in (_joined(*item) if type(item) is list else [item])]


def _listed(pieces: Any, labels: Labels, token: str) -> Any:
    """List a grid of pieces along "source", in a tree.

    Dask makes the operands of one task in any order, and holds what neighbours share in the meantime.
    """
    axis = labels.index("source")
    while (count := pieces.numblocks[axis]) > _FAN_IN:
        name, blocks = (
            f"{OURS}group-{tokenize(pieces.name)}",
            resized(pieces.numblocks, axis, -(-count // _FAN_IN)),
        )
        tasks = {}
        for block in np.ndindex(*blocks):
            group = range(count)[block[axis] * _FAN_IN :][:_FAN_IN]
            members = [TaskRef((pieces.name, *resized(block, axis, each))) for each in group]
            tasks[name, *block] = Task((name, *block), _joined, *members)
        chunks = (*pieces.chunks[:axis], (1,) * blocks[axis], *pieces.chunks[axis + 1 :])
        pieces = da.Array(
            HighLevelGraph.from_collections(name, tasks, [pieces]), name, chunks, meta=pieces._meta
        )
    return _layer(_joined, (*labels[:axis], *labels[axis + 1 :]), pieces, labels, token=token)


def uses_files(large: bool) -> bool:
    """Whether a shuffle goes through files of our own."""
    return large and cluster() is None


def spill(split: Split, sources: Sequence[Any]) -> tuple[Any, Labels]:
    """Write each source's pieces to a file. Return the lists of files along "source", and their labels.

    ``sources`` has arrays and their labels, in turn. The first has all the labels.
    """
    sources = in_one_pass(sources)
    first, labels = sources[:2]
    write, others = functools.partial(_write, split, Scratch()), tuple([x for x in labels if x != "source"])
    files = _layer(write, labels, ArrayBlockIdDep(first.chunks), labels, *sources, token="spill")
    return _once(_listed(files, labels, "spilled")), others


def collect(files: Any, labels: Labels, count: int, axis: int) -> Any:
    """Return a grid of `Spilled`, with ``count`` targets along a new axis, from what `spill` gave."""
    axes, numbers = (*labels[:axis], "target", *labels[axis:]), da.from_array(np.arange(count), chunks=1)
    return _layer(Spilled, axes, files, labels, numbers, ("target",), token="pieces")


def _for_each(piece: Callable[..., Any], *args: Any) -> Iterator[Any]:
    return (piece(target, *args[:-1]) for target in args[-1])


def shuffle(piece: Callable[..., Any], targets: Any, sources: Sequence[Any], axis: int, large: bool) -> Any:
    """For each chunk of ``targets``, list ``piece(target, *chunks)`` over the sources' chunks.

    ``sources`` has arrays and their labels, in turn. The first has the labels "0", "1" and so on, but
    "source" at ``axis``. The result stands for a grid of lists, with the chunks of the targets along that
    axis. ``targets`` is a vector or has the result's axes. If files are used, it is a vector, and is held.
    """
    if uses_files(large):
        # Under a name of its own, this gives the shuffle its own reads. A shared one would wait for both.
        token = f"targets-{tokenize([x.name for x in sources[::2]])}"
        listed = _once(_layer(list, (), targets, ("target",), token=token))
        files = spill(functools.partial(_for_each, piece), [*sources, listed, ()])
        return collect(*files, targets.numblocks[0], axis)
    axes = tuple(map(str, range(sources[0].ndim)))
    targets, *sources = in_one_pass([targets, *sources])
    labels = axes if targets.ndim > 1 else (axes[axis],)
    pieces = _layer(piece, ("source", *axes), targets, labels, *sources, token="piece")
    lists = _listed(pieces, ("source", *axes), "pieces")
    return shuffled(lists) if large else lists
