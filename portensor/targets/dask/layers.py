"""Reads and rewrites the layers of a Dask graph. All that relies on more than Dask's public API is here."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask._task_spec import convert_legacy_graph
from dask.base import tokenize
from dask.blockwise import Blockwise, blockwise, blockwise_token
from dask.core import istask
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Alias, DataNode, Task, TaskRef
from dask.utils import key_split

from ...backends.dask.chunks import OURS

Key = Any
TURN = f"{OURS}turn"
_BLOCKWISE_OPTIONS = ("annotations", "concatenate", "io_deps", "new_axes", "output_blocks")


def first(x: Any, *waited_for: Any) -> Any:
    """Return the first of a task's arguments."""
    return x


def name_of(key: Key) -> Any:
    """Return a key without its block index."""
    return key[0] if type(key) is tuple else key


def starts(name: Any, prefix: str | tuple[str, ...]) -> bool:
    """Whether a layer's name, which need not be a string, has some prefix."""
    return isinstance(name, str) and name.startswith(prefix)


def derived_name(name: Any, seed: str) -> str:
    """Return a new name that starts as another does."""
    return f"{key_split(name)}-{tokenize(name, seed)}"


def is_blockwise(layer: Any) -> bool:
    """Whether a layer's tasks follow from one pattern of indices."""
    return isinstance(layer, Blockwise)


def is_data(graph: Any, name: str) -> bool:
    """Whether a layer is values, or a handle on them, rather than work."""
    layer = graph.layers.get(name)
    plain = not graph.dependencies.get(name) and isinstance(layer, MaterializedLayer)
    return plain and not any(istask(x) and not isinstance(x, Alias) for x in layer.values())


def task_objects(tasks: Mapping[Key, Any], keys: Collection[Key] | None = None) -> dict[Key, Any]:
    """Return tasks as objects, though some may be tuples that refer to ``keys``, by default their own."""
    return dict(convert_legacy_graph(tasks, keys))


def _substituted(task: Any, others: Mapping[Key, Any], key: Key) -> Any:
    """Return a task under a key. Some kinds keep their old one unless something else changes."""
    task = task.substitute(others, key=key)
    if task.key == key:
        return task
    return Alias(key, task.target) if isinstance(task, Alias) else Task(key, first, task)


def array_bytes(layer: Any, field: str = "shape") -> float | None:
    """Return the size of the array that a layer makes, or of its ``chunksize``. NaN is an unknown size."""
    notes = layer.collection_annotations or {}
    return math.prod(notes[field]) * notes["dtype"].itemsize if field in notes else None


def ancestors(
    graph: Any, names: Iterable[str], stop: Callable[[str], bool] = lambda name: False
) -> list[str]:
    """Return some layers and all behind them, sources first. The search leaves out what ``stop`` takes."""
    found: dict[str, None] = {}
    waiting, seen = [(name, False) for name in names], set()
    while waiting:
        name, ready = waiting.pop()
        if ready:
            found[name] = None
        elif name not in seen and name in graph.layers:
            seen.add(name)
            if not stop(name):
                waiting += [
                    (name, True),
                    *[(each, False) for each in sorted(graph.dependencies[name], key=str)],
                ]
    return list(found)


class CulledLayer(MaterializedLayer):  # type: ignore[misc]
    """Tasks that are dropped if nothing needs them.

    Dask keeps a whole layer if it has as many tasks as there are keys wanted, of any layers. The unused tasks
    never run, but they set the order of the reads that they hang from.
    """

    def cull(self, keys: set[Key], all_hlg_keys: Collection[Key]) -> Any:
        return super().cull(keys & self.mapping.keys(), all_hlg_keys)


class Layers:
    """A graph that layers can be added to."""

    def __init__(self, graphs: Iterable[Any]) -> None:
        self.layers: dict[str, Any] = {}
        self.dependencies: dict[str, set[str]] = {}
        for graph in graphs:
            self.layers |= graph.layers
            self.dependencies |= graph.dependencies

    def add(self, name: str, layer: Any, dependencies: Iterable[str], like: str = "") -> str:
        """Add a layer, or a dict of tasks. It makes the same kind of array as the layer ``like``."""
        layer = MaterializedLayer(layer) if isinstance(layer, dict) else layer
        if like:
            layer.collection_annotations = self.layers[like].collection_annotations
        self.layers[name], self.dependencies[name] = layer, set(dependencies)
        return name

    def annotate(self, name: str, field: str, value: Any) -> None:
        """Add to what is known of the array that a new layer makes."""
        self.layers[name].collection_annotations = (self.layers[name].collection_annotations or {}) | {
            field: value
        }

    def graph(self, name: str) -> Any:
        """Return the graph of one layer. A layer whose name ends in ``@other`` keeps that one's graph too."""
        names: dict[str, None] = {}
        roots = [name]
        while roots:
            names |= dict.fromkeys(found := ancestors(self, roots, names.__contains__))
            roots = [each.partition("@")[2] for each in map(str, found) if "@" in each]
        return HighLevelGraph({n: self.layers[n] for n in names}, {n: self.dependencies[n] for n in names})

    def array(self, name: str, like: Any) -> Any:
        """Return a layer as an array with the chunks of another."""
        return like if name == like.name else da.Array(self.graph(name), name, like.chunks, meta=like._meta)

    def keys(self, name: str) -> list[Key]:
        """Return the keys of a layer's chunks, or its one key. It may have others for work on the way."""
        keys = [key for key in self.layers[name].get_output_keys() if name_of(key) == name or key == name]
        return [key for key in keys if key == name or not any(isinstance(each, str) for each in key[1:])]

    def count(self, name: str) -> int:
        """Return how many chunks a layer makes. Only a rechunk has far more tasks than that."""
        return len(self.keys(name) if starts(name, "rechunk") else self.layers[name])

    def blocks(self, name: str) -> tuple[int, ...]:
        """Return the number of an array's chunks along each axis."""
        layer = self.layers[name]
        if isinstance(layer, Blockwise):
            return tuple([layer.dims[index] for index in layer.output_indices])
        return tuple([last + 1 for last in max(key[1:] for key in self.keys(name))])

    def tasks(self, name: str, keys: Collection[Key] | None = None) -> dict[Key, Any]:
        """Return a layer's tasks as objects. Given some keys, it may leave others out."""
        layer = self.layers[name]
        if isinstance(layer, Blockwise):
            return dict(layer if keys is None else layer.cull(set(keys), ())[0])
        if not layer.has_legacy_tasks:
            return {key: x for key, x in layer.items() if not isinstance(x, TaskRef)}
        others = [
            self.layers[each].get_output_keys() for each in self.dependencies[name] if each in self.layers
        ]
        return task_objects(dict(layer), set(layer).union(*others))

    def key_names(self, name: str) -> set[Any]:
        """Return the names of a layer's keys, but for those of a cluster's futures."""
        layer = self.layers[name]
        own = (
            ()
            if isinstance(layer, Blockwise)
            else [key for key, x in layer.items() if not isinstance(x, TaskRef)]
        )
        return {name, *map(name_of, own)}

    def outside(self, names: Collection[str]) -> set[str]:
        """Return the other layers that some read."""
        return {each for name in names for each in self.dependencies[name]}.difference(names)

    def mapped(self, name: str, source: str, function: Any = first, beside: Key = None) -> str:
        """Add a function of each chunk as a layer. With a key ``beside``, it also gets that and its index."""
        blocks = self.blocks(source)
        axes = tuple(range(len(blocks)))
        more: tuple[Any, ...] = ()
        if beside is not None:
            more = (TaskRef(beside), None, da.core.ArrayBlockIdDep(tuple([(1,) * n for n in blocks])), axes)
        layer = blockwise(function, name, axes, source, axes, *more, numblocks={source: blocks})
        return self.add(name, layer, [source] if beside is None else [source, beside], source)

    def rewired(self, name: str, names: Mapping[Any, Any], gate: str | None = None) -> str:
        """Add a copy of a layer with other ``names``, for its keys and for those that it reads.

        A task that reads nothing with a new name waits for the ``gate``.
        """
        layer, new = self.layers[name], names[name]
        reads = {names.get(each, each) for each in self.dependencies[name]}

        def renamed(key: Key) -> Key:
            if (other := names.get(name_of(key))) is None:
                return key
            return (other, *key[1:]) if type(key) is tuple else other

        if isinstance(layer, Blockwise):
            indices = [
                (TaskRef(renamed(x.key)) if isinstance(x, TaskRef) else x, None)
                if axes is None
                else (renamed(x), axes)
                for x, axes in layer.indices
            ]
            blocks = {renamed(x): counts for x, counts in layer.numblocks.items()}
            task = layer.task.substitute({}, key=new)
            if gate is not None and reads == self.dependencies[name]:
                tokens = [TaskRef(blockwise_token(len(indices) + place)) for place in range(3)]
                task = Task(new, first, layer.task, *tokens, _data_producer=True)
                turns = self.turns(new, gate, self.blocks(name))
                indices += [(TaskRef(gate), None), *[(each, layer.output_indices) for each in turns]]
                reads, blocks = {*reads, gate, *turns}, blocks | dict.fromkeys(turns, self.blocks(name))
            options = {each: getattr(layer, each) for each in _BLOCKWISE_OPTIONS}
            return self.add(
                new, Blockwise(new, layer.output_indices, task, indices, blocks, **options), reads, name
            )
        tasks, gated = {key: x for key, x in layer.items() if isinstance(x, TaskRef)}, []
        for key, task in self.tasks(name).items():
            others = {each: other for each in task.dependencies if (other := renamed(each)) != each}
            key = renamed(key)
            tasks[key] = task = _substituted(task, others, key)
            if gate is not None and not others:
                gated.append(key)
        if gate is not None and gated:
            turns = self.turns(new, gate, (len(gated),))
            reads |= {gate, *turns}
            for place, key in enumerate(gated):
                waits = [TaskRef(gate), *[TaskRef((each, place)) for each in turns]]
                tasks[key] = Task(key, first, tasks[key], *waits, _data_producer=True)
        return self.add(new, MaterializedLayer(tasks, layer.annotations), reads, name)

    def turns(self, name: str, gate: str, blocks: tuple[int, ...]) -> tuple[str, str]:
        """Add two layers of empty tasks after a gate. Each read is to depend on its own task in both.

        ``dask.order`` would put reads that depend only on the gate right after it, in no useful order, and
        chunks that belong together would then be held for long. It postpones a task until it is needed if
        that task has several dependents, all with other dependencies. The second layer makes that true of
        the first. It postpones roots too, but a root for each read would take it quadratic memory.
        """
        early, late = (derived_name(TURN, f"{name} {number}") for number in range(2))
        for layer, before in ((early, []), (late, [early])):
            tasks = {
                (layer, *index): Task(
                    (layer, *index), first, TaskRef(gate), *[TaskRef((each, *index)) for each in before]
                )
                for index in np.ndindex(*blocks)
            }
            self.add(layer, tasks, [gate, *before])
        return early, late

    def operands(self, name: str) -> Iterator[tuple[str, dict[Any, int]]]:
        """Yield each array that a blockwise layer reads, with the number of chunks along each cut index."""
        layer = self.layers[name]
        for x, axes in layer.indices:
            if axes is not None and x in self.dependencies[name]:
                yield (
                    x,
                    {axis: count for axis, count in zip(axes, layer.numblocks[x], strict=True) if count > 1},
                )

    def inlined(self, name: str, new: str, sources: Mapping[Key, Any], reads: Iterable[str]) -> str:
        """Add a copy of a blockwise layer whose tasks each run the ``sources`` that they would read."""
        tasks = {}
        for (_, *index), task in self.tasks(name).items():
            tasks[new, *index] = task.substitute(sources, key=(new, *index))
        return self.add(new, MaterializedLayer(tasks, self.layers[name].annotations), reads, name)

    def self_contained(self, names: Sequence[str], most: int) -> dict[Key, Any] | None:
        """Return each chunk of the last of some layers as one task that does all their work for it.

        Return None if some chunk would take more than ``most`` tasks of one name.
        """
        tasks = {key: task for name in names for key, task in self.tasks(name).items()}
        found = {}
        for key in self.keys(names[-1]):
            inside, waiting, counts = {}, [key], Counter[Any]()
            while waiting:
                if (each := waiting.pop()) in tasks and each not in inside:
                    # Many tasks will read the chunk, and its turn would make them all run together.
                    turns = [other for other in tasks[each].dependencies if starts(name_of(other), TURN)]
                    inside[each] = _substituted(tasks[each], {x: DataNode(x, None) for x in turns}, each)
                    waiting += tasks[each].dependencies
                    counts[name_of(each)] += 1
                    if counts[name_of(each)] > most or len(inside) > most * most:
                        return None
            found[key] = Task.fuse(*inside.values(), key=key)
        return found

    def repeatable(self, name: str) -> str:
        """Return a layer of Dask's random numbers in a form that draws the same ones each time it runs.

        ``Generator.choice`` leaves a bit generator in each task, which a run advances.
        """
        layer = self.layers[name]

        def draws(task: Any) -> bool:
            return any(isinstance(x, np.random.BitGenerator) for x in getattr(task, "args", ()))

        if not (starts(name, "da.random.") and type(layer) is MaterializedLayer):
            return name
        if not draws(next(iter(layer.values()), None)):
            return name
        new, tasks = derived_name(name, "repeatable"), {}
        for key, task in layer.items():
            args = [
                Task(None, type(x), x.seed_seq) if isinstance(x, np.random.BitGenerator) else x
                for x in task.args
            ]
            tasks[new, *key[1:]] = Task((new, *key[1:]), task.func, *args, **task.kwargs)
        return self.add(new, tasks, self.dependencies[name], name)
