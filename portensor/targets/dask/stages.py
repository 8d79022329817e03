"""Passes over data that does not fit in memory.

When a task needs both a chunk and a result that depends on every chunk, Dask keeps all the chunks until that
result is there. So such a result is marked as the end of a pass, and later tasks get a copy of the graph
behind their chunks, which starts only after it. Marks live in the names of layers, so they last from one op
to the next.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import dask.array as da
from dask.base import clone_key, tokenize
from dask.blockwise import Blockwise, blockwise
from dask.core import istask
from dask.delayed import Delayed, delayed
from dask.graph_manipulation import bind
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task, TaskRef

from ...backends.dask.memory import held_bytes

_END, _AGAIN = "pass-", "again-"
# Layers that are never copied: ends of passes, and shuffles, which are too costly to repeat.
_SHARED = (_END, "shuffled-", "rechunk-p2p")


def _first(x: Any, *waited_for: Any) -> Any:
    return x


def end_of_pass(x: Any) -> Any:
    """Mark a small array that depends on all of a large one."""
    return x if x.name.startswith(_END) else da.map_blocks(_first, x, meta=x._meta, token=_END[:-1])


def shuffled(x: Any) -> Any:
    """Mark a large array that later passes must keep, rather than make again."""
    return da.map_blocks(_first, x, meta=x._meta, token="shuffled")


def is_large(x: Any) -> bool:
    """Whether ``x`` is a Dask array that should not be held. One of unknown size may be."""
    return isinstance(x, da.Array) and x.npartitions > 1 and not x.nbytes <= held_bytes()


def is_data(graph: Any, name: str) -> bool:
    """Whether a layer is values, or a handle on them, rather than work."""
    layer = graph.layers.get(name)
    plain = not graph.dependencies.get(name) and isinstance(layer, MaterializedLayer)
    return plain and not any(map(istask, layer.values()))


def in_memory(x: Any) -> Any:
    """Return the array that a Dask array of one chunk only wraps, or None."""
    if x.npartitions == 1 and x.name in x.dask.layers and is_data(x.dask, x.name):
        (value,) = x.dask.layers[x.name].values()
        return value if hasattr(value, "shape") else None
    return None


class _Copyable(MaterializedLayer):  # type: ignore[misc]
    """Dask's own ``clone`` follows the keys in tasks that are tuples, but not in those that are objects."""

    def clone(self, keys: set[Any], seed: Any, bind_to: Any = None) -> tuple[Any, bool]:
        objects = {key: task for key, task in self.items() if hasattr(task, "dependencies")}
        tuples = MaterializedLayer({key: task for key, task in self.items() if key not in objects})
        layer, bound = tuples.clone(keys, seed, bind_to)
        tasks = dict(layer)
        for key, task in objects.items():
            renamed = {each: clone_key(each, seed) for each in task.dependencies if each in keys}
            key = clone_key(key, seed)
            tasks[key] = task.substitute(renamed, key=key)
            if not renamed:
                tasks[key], bound = Task(key, _first, tasks[key], TaskRef(bind_to)), True
        return MaterializedLayer(tasks, self.annotations), bound


def _identity(name: str, source: str, blocks: Sequence[int]) -> Any:
    axes = tuple(range(len(blocks)))
    return blockwise(_first, name, axes, source, axes, numblocks={source: tuple(blocks)})


def _without_copies(x: Any) -> tuple[Any, list[str]]:
    """Return ``x`` with earlier re-reads undone, and the layers that a copy would share with it.

    Copies of copies would double at each fork in the graph.
    """
    graph, waiting, shared = x.dask, [x.name], set()
    layers, dependencies = {}, {}
    seen = set(waiting)
    while waiting:
        name = waiting.pop()
        layers[name], dependencies[name] = graph.layers[name], graph.dependencies[name]
        layer = layers[name]
        if name.startswith(_SHARED) or is_data(graph, name):
            shared.add(name)
            layers[name], dependencies[name] = MaterializedLayer({}), set()  # Copying need not look further.
            continue
        if (
            name.startswith(_AGAIN)
            and (original := name.partition("@")[2]) in graph.layers
            and isinstance(layer, Blockwise)
        ):
            layers[name] = _identity(name, original, *layer.numblocks.values())
            dependencies[name] = {original}
        elif not isinstance(layer, Blockwise):
            layers[name] = _Copyable(dict(layer), layer.annotations)
        waiting += (fresh := dependencies[name] - seen)
        seen |= fresh
    return da.Array(HighLevelGraph(layers, dependencies), x.name, x.chunks, meta=x._meta), sorted(shared)


def _read_again(x: Any, ends: dict[str, Any]) -> Any:
    """Return a copy of ``x`` that is computed only after the passes in ``ends`` have finished."""
    original, shared = _without_copies(x)
    if x.name in shared:
        return x
    after = [
        Delayed(key, ends[name], layer=name)
        for name in sorted(ends)
        for key in sorted(ends[name].layers[name].get_output_keys(), key=str)
    ]
    # Equal copies must get equal names, and Dask would name a wait for several keys at random.
    seed = tokenize(sorted(ends))
    wait = delayed(_first)(None, *after, dask_key_name=f"wait-{seed}")
    copy = bind(original, wait, omit=[Delayed(name, x.dask, layer=name) for name in shared], seed=seed)
    name = f"{_AGAIN}{seed}@{x.name}"
    graph = HighLevelGraph.from_collections(name, _identity(name, copy.name, x.numblocks), [copy])
    return da.Array(HighLevelGraph.merge(graph, x.dask), name, x.chunks, meta=x._meta)


def _ends(arrays: Sequence[Any]) -> dict[str, Any]:
    return {name: x.dask for x in arrays for name in x.dask.layers if name.startswith(_END)}


def read_after(x: Any, others: Sequence[Any]) -> Any:
    """Return ``x`` such that, if it is large, it is not held during the passes that other arrays need."""
    ends = _ends([x, *others])
    return _read_again(x, ends) if is_large(x) and ends.keys() - x.dask.layers.keys() else x


def in_one_pass(operands: Sequence[Any]) -> list[Any]:
    """Return the operands of some tasks, such that no large one is held while the tasks wait for another."""
    arrays = {x.name: x for x in operands if isinstance(x, da.Array)}
    large = {name: x for name, x in arrays.items() if is_large(x)}
    if not large or len(arrays) == 1:
        return list(operands)
    small = {name: x for name, x in arrays.items() if name not in large and not is_data(x.dask, name)}
    pairs = itertools.product(small.values(), large.values())
    if not _ends(list(arrays.values())) and not any(itertools.starmap(_waits_for, pairs)):
        return list(operands)
    # Once bound reads may start, a local scheduler runs them all before any task that was ready earlier. So
    # the small operands come first, and all the large ones start together.
    arrays |= {name: end_of_pass(x) for name, x in small.items()}
    arrays |= {name: read_after(x, list(arrays.values())) for name, x in large.items()}
    return [arrays[x.name] if isinstance(x, da.Array) else x for x in operands]


def _waits_for(small: Any, x: Any) -> bool:
    """Whether a chunk of ``small`` needs so much of what ``x`` is made from that it should not be held."""
    graph, waiting, seen = small.dask, [(small.name, False)], set()
    while waiting:
        name, narrow = state = waiting.pop()
        if state in seen or name not in graph.layers or is_data(graph, name):
            continue
        seen.add(state)
        tasks = len(graph.layers[name])
        if narrow and tasks > 1 and name in x.dask.layers:
            return True
        inputs = max([len(graph.layers[each]) for each in graph.dependencies[name]], default=0)
        narrow |= tasks < inputs and not x.nbytes <= tasks * held_bytes()
        waiting += [(each, narrow) for each in graph.dependencies[name]]
    return False
