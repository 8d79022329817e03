"""An all-to-all shuffle: every chunk of one array sends a piece to every chunk of another.

Dask would hold all the pieces at once. A cluster spills them by itself; on a local scheduler they go through
a temporary directory, which lasts as long as the graph.
"""

import functools
import os
import pickle
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.layers import ArrayBlockIdDep

from ...backends.dask.memory import cluster
from .stages import end_of_pass, in_one_pass, shuffled

Labels = tuple[str, ...]


class _Scratch:
    """A directory, which is made when it is first used. Only the original removes it, not its copies."""

    def __init__(self) -> None:
        root = dask.config.get("temporary-directory", None) or tempfile.gettempdir()
        self.path = Path(root, f"portensor-{uuid.uuid4().hex}")
        weakref.finalize(self, _remove, self.path, os.getpid())

    def __dask_tokenize__(self) -> str:
        return str(self.path)


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(path, ignore_errors=True)


def _write(piece: Callable[..., Any], scratch: _Scratch, targets: list[Any], name: Any, *sources: Any) -> Any:
    """Write one source's piece for each target to a file. Return its path, and where each piece starts."""
    scratch.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    starts = []
    with tempfile.NamedTemporaryFile(dir=scratch.path, delete=False) as file:
        for target in targets:
            starts.append(file.tell())
            pickle.dump(piece(target, *sources), file, protocol=5)
    return Path(file.name).replace(scratch.path / "-".join(map(str, name))), np.asarray(starts)


class _Spilled:
    """One target's pieces, which are read one at a time."""

    def __init__(self, files: list[Any], target: Any) -> None:
        self.files, self.target = files, int(target[0])

    def __iter__(self) -> Iterator[Any]:
        for path, starts in self.files:
            with path.open("rb") as file:
                file.seek(starts[self.target])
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


def shuffle(piece: Callable[..., Any], targets: Any, sources: Sequence[Any], axis: int, large: bool) -> Any:
    """For each chunk of the vector ``targets``, list ``piece(target, *chunks)`` over the sources' chunks.

    ``sources`` has arrays and their labels, in turn. The first has the labels "0", "1" and so on, but
    "source" at ``axis``. The result stands for a grid of lists, with the chunks of the targets along that
    axis.
    """
    first, count = sources[0], targets.numblocks[0]
    axes = tuple(map(str, range(first.ndim)))
    others = tuple([label for label in axes if label != axes[axis]])

    def layer(function: Any, labels: Labels, *args: Any, token: str) -> Any:
        kind = np.empty((0,) * len(labels))
        return da.blockwise(function, labels, *args, align_arrays=False, meta=kind, token=token)

    if not large or cluster() is not None:
        targets, *sources = in_one_pass([targets, *sources])
        pieces = layer(piece, ("source", *axes), targets, (axes[axis],), *sources, token="piece")
        lists = layer(list, axes, pieces, ("source", *axes), token="pieces")
        return shuffled(lists) if large else lists
    listed, *sources = in_one_pass([_once(layer(list, (), targets, ("target",), token="targets")), *sources])
    grid = (first.chunks[axis], *[sizes for each, sizes in enumerate(first.chunks) if each != axis])
    write, labels = functools.partial(_write, piece, _Scratch()), ("source", *others)
    files = layer(write, labels, listed, (), ArrayBlockIdDep(grid), labels, *sources, token="spill")
    every = _once(layer(list, others, files, labels, token="spilled"))
    numbers = da.from_array(np.arange(count), chunks=1)
    return layer(_Spilled, axes, every, others, numbers, (axes[axis],), token="pieces")
