"""Bounds the memory of any Dask graph, whoever built it, where its blockwise layers join large arrays.

A join may make a large array wait for a reduction, which `stages` mends. Or every chunk of one large array
may meet every chunk of another, as in their product. Then each task reads its own chunks.
"""

import math
from collections.abc import Sequence
from typing import Any

import dask.array as da

from ...backends.dask.memory import check_fits, held_bytes
from ...backends.dask.spilling import start_spilling
from ...base.cache import BoundedCache
from .layers import Key, Layers, ancestors, array_bytes, derived_name, is_blockwise, starts
from .stages import P2P, WAIT, end_of_pass, is_large_layer, is_shared, staged_together

#: A layer's annotation for how many times its tasks read a chunk that is not in the graph itself.
READS = "portensor-reads"
#: How the name of a layer starts if its chunks can only be made in order.
IN_TURN = "in-turn-"
# A chunk that needs more of some layer's tasks than this is held, rather than made again for each use.
_MOST_TASKS = 9

# The layers that are bounded, with all that is behind them, by their names and the size that may be held.
_bounded: BoundedCache[tuple[str, int], None] = BoundedCache(1 << 14)


def self_contained(graph: Layers, name: str) -> tuple[dict[Key, Any], set[str]] | None:
    """Return a task for each chunk of a layer that needs no other chunk, and the layers that those read."""
    behind = ancestors(graph, [name], lambda each: is_shared(graph, each) or starts(each, WAIT))
    tasks = graph.self_contained(behind, _MOST_TASKS) if behind else None
    return None if tasks is None else (tasks, graph.outside(behind))


def _renamed(graph: Layers, name: str, names: dict[Any, Any]) -> str:
    """Return a layer that reads the new ``names``, and add those of its own keys to them."""
    changed = sorted([str(names[each]) for each in graph.dependencies[name] if names.get(each, each) != each])
    if not changed:
        return name
    names |= {key: derived_name(key, str(changed)) for key in graph.key_names(name)}
    return graph.rewired(name, names)


def _comes_in_turn(graph: Layers, name: str) -> bool:
    behind = ancestors(graph, [name], lambda each: is_shared(graph, each))
    return any(starts(each, IN_TURN) for each in behind)


def _joined(graph: Layers, name: str) -> str:
    """Return a blockwise layer in a form that holds none of its large operands."""
    operands = list(graph.operands(name))
    large = [(x, cuts) for x, cuts in operands if is_large_layer(graph, x)]
    kept = graph.layers[name].output_indices
    crossed = {axis: count for _, cuts in large for axis, count in cuts.items() if axis in kept}
    uses = {
        x: math.prod([crossed[axis] for axis in crossed.keys() - cuts])
        for x, cuts in large
        if crossed.keys() - cuts
    }
    if sum(bool(crossed.keys() - cuts) for _, cuts in large) < len(large):
        uses = {}  # They are only broadcast to another, which sets the order.
    # Nothing can wait for chunks that come in their own order, nor make them wait.
    if len(large) > 1 and (ordered := [x for x, _ in large if _comes_in_turn(graph, x)]):
        uses = {x: uses.get(x, 1) for x, _ in large if x not in ordered}
    repeated = [x for x in uses if not is_shared(graph, x)]
    names = staged_together(graph, dict(operands), repeated=repeated)
    name, sources = _renamed(graph, name, names), dict[Key, Any]()
    reads = set(graph.dependencies[name])
    for x in repeated:
        if (found := self_contained(graph, source := names.get(x, x))) is None:
            check_fits("a product of large arrays", array_bytes(graph.layers[x]) or 0)
        else:
            sources, reads = sources | found[0], reads - {source} | found[1]
    if sources:
        name = graph.inlined(name, derived_name(name, "inlined"), sources, reads)
        graph.annotate(name, READS, max(uses.values()))
    return name


def _bounded_layers(graph: Layers, roots: Sequence[str]) -> dict[Any, Any]:
    """Return the new name of each layer that has had to change."""
    names: dict[Any, Any] = {}
    start_spilling()
    limit = held_bytes()

    def is_settled(name: str) -> bool:
        return (name, limit) in _bounded or starts(name, P2P)

    for name in ancestors(graph, roots, is_settled):
        new = graph.repeatable(_renamed(graph, name, names))
        if is_blockwise(graph.layers[new]) and len(graph.layers[new].indices) > 1:
            new = _joined(graph, new)
        names |= {name: new} if new != name else {}
        for each in ancestors(graph, [new], is_settled):
            _bounded.keep((each, limit), None)
    return names


def _in_place_of(operands: Sequence[Any], rename: Any) -> list[Any]:
    arrays = [x for x in operands if isinstance(x, da.Array)]
    graph = Layers([x.dask for x in arrays])
    names = _bounded_layers(graph, [x.name for x in arrays])
    roots = {x.name: names.get(x.name, x.name) for x in arrays}
    later = rename(graph, list(dict.fromkeys(roots.values())))
    return [
        graph.array(later.get(roots[x.name], roots[x.name]), x) if isinstance(x, da.Array) else x
        for x in operands
    ]


def bounded(arrays: Sequence[Any]) -> list[Any]:
    """Return some arrays with graphs that hold no large array, and that give the same chunks each time."""
    return _in_place_of(arrays, lambda graph, names: {})


def in_one_pass(operands: Sequence[Any]) -> list[Any]:
    """Return the operands of some tasks, such that no large one is held while the tasks wait for another."""
    return _in_place_of(operands, staged_together)


def read_after(x: Any, others: Sequence[Any]) -> Any:
    """Return ``x`` such that, if it is large, it is not held during the passes that other arrays need."""
    return _in_place_of([x, *others], lambda graph, names: staged_together(graph, names[:1], names[1:]))[0]


def read_apart(x: Any, name: str) -> Any:
    """Return ``x`` such that, if it is large, it has a read that only tasks with this ``name`` share."""
    return read_after(x, [end_of_pass(da.zeros(1, name=f"start-{name}"))])


REPAIRS: dict[str, Any] = {"bounded": bounded, "in_one_pass": in_one_pass}
