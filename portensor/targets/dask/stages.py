"""Passes over data that does not fit in memory.

When a task needs both a chunk and a result that depends on every chunk, Dask keeps all the chunks until that
result is there. So such a result is marked as the end of a pass, and later tasks get a copy of the graph
behind their chunks, which starts only after it. Marks live in the names of layers, so they last from one op
to the next.
"""

import itertools
from collections.abc import Collection, Iterable
from typing import Any

import dask.array as da
from dask.base import tokenize
from dask.task_spec import Task, TaskRef

from ...backends.dask.chunks import OURS
from ...backends.dask.memory import held_bytes
from .fingerprints import Check, add_table, needed_keys
from .layers import TURN, Layers, ancestors, array_bytes, derived_name, first, is_blockwise, is_data, starts

END, AGAIN, WAIT, SHUFFLED = (f"{OURS}{name}-" for name in ("pass", "again", "wait", "shuffled"))
#: A cluster's own shuffle, whose tasks know each other by their keys.
P2P = "rechunk-p2p"
# The fingerprints of a source's chunks are an end too, so that all who read it again wait alike.
_TABLE = f"{END}fingerprints-"
_WHOLE_TABLE = f"{_TABLE}whole-"
# Layers that are never copied: ends of passes, what orders the reads, and shuffles, which cost too much.
_SHARED = (END, TURN, SHUFFLED, P2P)
# These only move data, and so change nothing. But they may be the first to join small reads into a large
# array.
_MOVES = tuple(
    f"{name}-" for name in "assemble concatenate getitem halos rechunk reshape stack windows".split()
)


def end_of_pass(x: Any) -> Any:
    """Mark a small array that depends on all of a large one."""
    graph = Layers([x.dask])
    return graph.array(_marked(graph, x.name), x)


def _marked(graph: Layers, name: str) -> str:
    return name if starts(name, END) else graph.mapped(END + tokenize(name), name)


def shuffled(x: Any) -> Any:
    """Mark a large array that later passes must keep, rather than make again."""
    return da.map_blocks(first, x, meta=x._meta, token=SHUFFLED[:-1])


def is_large(x: Any) -> bool:
    """Whether ``x`` is a Dask array that should not be held. One of unknown size may be."""
    return isinstance(x, da.Array) and x.npartitions > 1 and not x.nbytes <= held_bytes()


def is_large_layer(graph: Layers, name: str) -> bool:
    """The same for a layer."""
    size = array_bytes(graph.layers[name])
    return (
        size is not None
        and not starts(name, END)
        and not size <= held_bytes()
        and len(graph.layers[name]) > 1
    )


def is_shared(graph: Layers, name: str) -> bool:
    """Whether a layer's results are held, for every pass to use."""
    return starts(name, _SHARED) or is_data(graph, name)


def in_memory(x: Any) -> Any:
    """Return the array that a Dask array of one chunk only wraps, or None."""
    if x.npartitions == 1 and x.name in x.dask.layers and is_data(x.dask, x.name):
        (value,) = x.dask.layers[x.name].values()
        return value if hasattr(value, "shape") else None
    return None


def _starting(names: Iterable[str], prefix: str) -> set[str]:
    return {name for name in names if starts(name, prefix)}


def _ends(graph: Layers, names: Iterable[str]) -> set[str]:
    return _starting(ancestors(graph, names), END)


class _Originals:
    """A graph with earlier re-reads undone, since copies of copies would double at each fork in it."""

    def __init__(self, graph: Layers) -> None:
        self.graph, self.layers = graph, graph.layers
        self.originals = {name: name.partition("@")[2] for name in _starting(graph.layers, AGAIN)}
        self.originals = {name: each for name, each in self.originals.items() if each in graph.layers}
        self.dependencies = graph.dependencies | {name: {each} for name, each in self.originals.items()}

    def behind(self, names: Iterable[str]) -> list[str]:
        """Return the layers that a copy of some would hold."""
        return ancestors(self, names, lambda name: is_shared(self.graph, name))


def _wait(graph: Layers, ends: Collection[str]) -> str:
    """Add a task that is done when some passes are."""
    name = WAIT + tokenize(sorted(ends))
    keys = [TaskRef(key) for end in sorted(ends) for key in sorted(graph.keys(end), key=str)]
    return graph.add(name, {name: Task(name, first, None, *keys)}, ends)


def _is_source(graph: Layers, name: str) -> bool:
    """Whether a layer is an array that might give other chunks, though its own operands stay the same."""
    if starts(name, OURS) or array_bytes(graph.layers[name]) is None:
        return False
    if not is_large_layer(graph, name):
        behind = ancestors(graph, [name], lambda each: is_shared(graph, each))
        return not any(is_large_layer(graph, each) for each in behind)
    read = [each for each in graph.dependencies[name] if each in graph.layers and not is_shared(graph, each)]
    moves = starts(name, _MOVES) and not is_blockwise(
        graph.layers[name]
    )  # A user's function may have any name.
    return not (moves and read and all(is_large_layer(graph, each) for each in read))


def _tables(graph: Layers, large: Collection[str], ends: Collection[str], roots: Collection[str]) -> set[str]:
    """Add tables of fingerprints for the sources of some large layers, as far as ``roots`` read them too."""
    originals, earlier = _Originals(graph), set(ancestors(graph, roots))
    seeds = sorted(name.removeprefix(WAIT) for name in _starting(earlier, WAIT))
    known = {name.partition("@")[2] for name in _starting(ends, _WHOLE_TABLE)}
    read: dict[str, list[str]] = {}

    def stop(name: str) -> bool:
        if name in known or is_shared(graph, name):
            return True
        if _is_source(graph, name):
            forms = [name, *[derived_name(name, seed) for seed in seeds]]
            read[name] = [form for form in forms if form in earlier]
        return bool(read.get(name))

    ancestors(originals, sorted(large), stop)
    needed, tables = needed_keys(graph, roots) if any(read.values()) else {}, set()
    for name, forms in read.items():
        choices = [needed[form] or graph.keys(form) for form in forms if form in needed]
        if keys := max(choices, key=len, default=()):
            prefix = _WHOLE_TABLE if len(keys) == len(graph.keys(name)) else _TABLE
            tables.add(add_table(graph, prefix, name, keys, _wait(graph, ends)))
    return tables


def _read_again(graph: Layers, name: str, ends: Collection[str]) -> str:
    """Add a copy of a layer that is computed only after the passes in ``ends`` have finished."""
    originals, seed = _Originals(graph), tokenize(sorted(ends))
    if not (copied := originals.behind([name])):
        return name
    wait = _wait(graph, ends)
    # A table of all of a source's chunks sorts after one of some.
    tables = {table.partition("@")[2]: table for table in sorted(_starting(ends, _TABLE))}
    names: dict[Any, Any] = {}
    for each in copied:
        if (original := originals.originals.get(each)) is not None:
            names[each] = names.get(original, original)
            continue
        names |= {key: derived_name(key, seed) for key in graph.key_names(each)}
        graph.rewired(each, names, wait)
        if each in tables:
            names[each] = graph.mapped(
                derived_name(f"{OURS}unchanged", names[each]), names[each], Check(each), tables[each]
            )
    while name in originals.originals:
        name = originals.originals[name]
    return graph.mapped(f"{AGAIN}{seed}@{name}", names[name])


def _waits_for(graph: Layers, small: str, large: str) -> bool:
    """Whether a chunk of ``small`` needs too much of what ``large`` is made from for that to be held."""
    waiting, seen, sources = [(small, False)], set(), set(ancestors(graph, [large]))
    size = array_bytes(graph.layers[large]) or 0
    while waiting:
        name, narrow = state = waiting.pop()
        if state in seen or name not in graph.layers or is_shared(graph, name):
            continue
        seen.add(state)
        tasks = graph.count(name)
        if narrow and tasks > 1 and name in sources:
            return True
        inputs = max(map(graph.count, graph.dependencies[name]), default=0)
        merged = 8 if starts(name, _MOVES) else 2  # Joining a few neighbours is no reduction.
        narrow |= merged * tasks <= inputs and not starts(name, "halos") and not size <= tasks * held_bytes()
        waiting += [(each, narrow) for each in graph.dependencies[name]]
    return False


def staged_together(
    graph: Layers, names: Collection[str], others: Collection[str] = (), repeated: Collection[str] = ()
) -> dict[str, str]:
    """Return the layers that tasks should read in place of some, so that no large one waits in memory.

    They also come after the passes behind ``others``. Those that are ``repeated`` are to be read many times.
    """
    large = [name for name in names if is_large_layer(graph, name)]
    # A reduction's result is held even if it is large, or else what it reduces would be.
    sizes = {name: array_bytes(graph.layers[name]) or 0 for name in large}
    large = [y for y in large if not any(2 * sizes[y] <= sizes[x] and _waits_for(graph, y, x) for x in large)]
    small = [name for name in names if not (name in large or is_data(graph, name) or starts(name, TURN))]
    if not large or (len(names) == 1 and not others and not repeated):
        return {}
    ends = _ends(graph, [*names, *others])
    if not (ends or repeated or any(_waits_for(graph, *pair) for pair in itertools.product(small, large))):
        return {}
    # Once bound reads may start, a local scheduler runs them all before any task that was ready earlier. So
    # the small operands come first, and all the large ones start together.
    found = {name: _marked(graph, name) for name in small}
    ends |= set(found.values())
    own = {name: _ends(graph, [name]) for name in large}
    if stale := [name for name in large if ends - own[name] or name in repeated]:
        ends |= _tables(graph, stale, ends, [*ends, *repeated])
    return found | {name: _read_again(graph, name, ends) for name in large if ends - own[name]}
