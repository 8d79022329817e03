"""Graph statistics for `explain`: how often a Dask graph reads its data, and how much it holds."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import dask
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.local import get_sync
from dask.task_spec import Alias, DataNode, Task, TaskRef
from dask.utils import key_split

from .joins import READS
from .layers import TURN, Layers, ancestors, array_bytes, first, is_data, name_of, starts, task_objects
from .stages import END, WAIT

#: A layer's annotation for the size of a task's result, where that is not the array that it claims to be.
RESULT_BYTES = "portensor-result-bytes"
_TINY = (WAIT, TURN, f"{END}fingerprints-", "fingerprint-")


def _size(layer: Any) -> float:
    size = array_bytes(layer) or 0
    return size if size > 0 else 0  # It may be unknown.


def result_bytes(x: Any) -> float:
    """Return the memory that an array's largest chunk takes. Overlapping windows share theirs."""
    notes = x.dask.layers[x.name].collection_annotations if x.name in x.dask.layers else None
    return float((notes or {}).get(RESULT_BYTES, math.prod(x.chunksize) * x.itemsize))


def reads(arrays: Sequence[Any]) -> int:
    """Return how many times computing some arrays reads their largest source. A few chunks do not count."""
    graph = HighLevelGraph.merge(*[x.dask for x in arrays])
    needed = graph.cull({key for x in arrays for key in flatten(x.__dask_keys__())})
    data = {name for name in graph.layers if is_data(graph, name)}
    sources = {
        name: (key_split(name), before & data)
        for name, before in graph.dependencies.items()
        if not (name in data or starts(name, TURN))
        and all(starts(each, (WAIT, TURN)) for each in before - data)
    }
    largest = max(sources, key=lambda name: (_size(graph.layers[name]), bool(sources[name][1])), default="")
    used = {
        name: sum(len(layer) for culled, layer in needed.layers.items() if culled.startswith(str(name)))
        for name, kind in sources.items()
        if kind == sources[largest]
    }
    passes = sum(2 * tasks > len(graph.layers[name]) for name, tasks in used.items())
    inlined = [
        (graph.layers[name].collection_annotations or {}).get(READS, 0)
        for name in ancestors(graph, [x.name for x in arrays])
    ]
    return max(1, passes + int(sum(inlined)))


class _Held(dict[Any, float]):
    """A scheduler's cache in which each result stands for its size."""

    now = peak = 0.0

    def __setitem__(self, key: Any, size: float) -> None:
        self.now += size - self.get(key, 0)
        self.peak = max(self.peak, self.now)
        super().__setitem__(key, size)

    def __delitem__(self, key: Any) -> None:
        self.now -= self[key]
        super().__delitem__(key)


def _result_sizes(graph: Layers, roots: Sequence[str]) -> dict[Any, float]:
    """Return the size of a task's result by the name of its key. NaN is a size that cannot be known."""
    sizes: dict[Any, float] = {}
    names = ancestors(graph, roots)
    readers = {source: name for name in names for source in graph.dependencies[name]}
    for name in names:
        layer, sources = graph.layers[name], [sizes.get(each, 0) for each in graph.dependencies[name]]
        size = (layer.collection_annotations or {}).get(RESULT_BYTES, array_bytes(layer, "chunksize"))
        if starts(name, _TINY):
            size = 0
        elif starts(name, "combine") or (size is None and sources):
            size = max(sources)
        elif size is None:  # such as a delayed read, which the next layer makes a chunk of
            size = array_bytes(graph.layers[readers.get(name, name)], "chunksize")
        sizes |= dict.fromkeys(graph.key_names(name), math.nan if size is None else size)
    return sizes


class Projection(NamedTuple):
    """What computing some arrays together would take."""

    tasks: int
    #: The most bytes that one thread's scheduler holds between tasks, and the largest result of a task.
    held: float
    largest: float
    #: A step whose size is not known, if there is one. It counts as nothing.
    unknown: str | None


def projection(arrays: Sequence[Any]) -> Projection:
    """Run Dask's scheduler on the graph of some arrays, with sizes in place of the work."""
    sizes = _result_sizes(Layers([x.dask for x in arrays]), [x.name for x in arrays])
    optimised = dask.optimize(*arrays)
    nodes = task_objects({key: node for x in optimised for key, node in x.dask.items()})
    # A chain of tasks is fused under a new key, and its old one is an alias of that.
    aliases = {node.target: key for key, node in nodes.items() if isinstance(node, Alias)}
    stubs, largest = {}, 0.0
    unknown = next((key_split(name) for name, size in sizes.items() if math.isnan(size)), None)
    for key, node in nodes.items():
        size = (
            0
            if isinstance(node, DataNode)
            else sizes.get(name_of(key), sizes.get(name_of(aliases.get(key)), 0))
        )
        size = 0 if math.isnan(size) else size
        largest = max(largest, size)
        reads = map(TaskRef, node.dependencies)
        stubs[key] = node if isinstance(node, Alias) else Task(key, first, size, *reads)
        stubs[key] = DataNode(key, 0) if isinstance(node, DataNode) else stubs[key]
    # A cluster's futures are in no graph.
    stubs |= {
        key: DataNode(key, 0) for node in nodes.values() for key in node.dependencies if key not in nodes
    }
    # The results are taken to go to a store.
    sinks = {("sink", key): key for x in optimised for key in flatten(x.__dask_keys__())}
    stubs |= {key: DataNode(key, 0) for key in sinks.values() if key not in stubs}
    stubs |= {sink: Task(sink, first, 0, TaskRef(key)) for sink, key in sinks.items()}
    get_sync(stubs, list(sinks), cache=(held := _Held()), callbacks=[])
    tasks = sum(not isinstance(node, (Alias, DataNode)) for node in nodes.values())
    return Projection(tasks, held.peak, largest, unknown)
