"""Graph statistics for `explain`: how often a Dask graph reads its data, and how much it holds."""

import math
from collections.abc import Sequence
from typing import Any

from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.utils import key_split

from .stages import is_data


def _size(layer: Any) -> float:
    notes = layer.collection_annotations or {}
    size: float = math.prod(notes["shape"]) * notes["dtype"].itemsize if "shape" in notes else 0
    return size if size > 0 else 0  # It may be unknown.


def reads(arrays: Sequence[Any]) -> int:
    """Return how many times computing some arrays reads their largest source. A few chunks do not count."""
    graph = HighLevelGraph.merge(*[x.dask for x in arrays])
    needed = graph.cull({key for x in arrays for key in flatten(x.__dask_keys__())})
    data = {name for name in graph.layers if is_data(graph, name)}
    sources = {
        name: (key_split(name), before & data)
        for name, before in graph.dependencies.items()
        if name not in data and all(each.startswith("checkpoint-") for each in before - data)
    }
    largest = max(sources, key=lambda name: (bool(sources[name][1]), _size(graph.layers[name])), default="")
    used = {
        name: sum(len(layer) for culled, layer in needed.layers.items() if culled.startswith(name))
        for name, kind in sources.items()
        if kind == sources[largest]
    }
    return max(1, sum(2 * tasks > len(graph.layers[name]) for name, tasks in used.items()))


def shuffled_bytes(arrays: Sequence[Any]) -> int:
    """Return about how much the sorts behind some arrays hold: their data, before and after."""
    layers = {
        name: layer for x in arrays for name, layer in x.dask.layers.items() if name.startswith("shuffled-")
    }
    return int(2 * sum(map(_size, layers.values())))
