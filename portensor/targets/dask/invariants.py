"""Loop-invariant code motion for tasks: finds the work that several tasks of one layer would each repeat.

In ``x * (w / w.sum())``, with ``w`` in one chunk, fusion would have every chunk of ``x`` sum all of ``w``.
Only work on small arrays is moved. Anything that follows from a large one would change the passes.
"""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from dask.task_spec import Alias

from ...backends import Shape
from ...backends.dask.chunks import OURS, is_iota
from ...backends.dask.memory import chunk_bytes, held_bytes
from ...base.dtypes import BITS
from ...compiler.graph_slices import Cut, operand_cuts
from ...ir.graph import Graph
from .grids import Chunks, largest_block
from .layers import Layers, ancestors, derived_name, is_blockwise
from .stages import is_large_layer

# Work on fewer than one element for this many bytes of a new chunk costs less than a task of its own.
_NEGLIGIBLE = 512
# Work on less than this share of a chunk adds little to each task.
_SHARE = 16


def _has_large_source(x: Any) -> bool:
    graph = Layers([x.dask])
    return any(is_large_layer(graph, name) for name in ancestors(graph, [x.name]))


def invariants(
    graph: Graph,
    shapes: Sequence[Shape],
    chunks: Mapping[int, Chunks],
    arrays: Mapping[int, Any],
    mosaics: Collection[int],
    roots: Sequence[Cut],
    cuts: int,
) -> list[int]:
    """Return the nodes to compute once and hold, before tasks that slice ``roots`` along some ``cuts``."""
    own, costly = {root.node for root in roots}, set[int]()
    blocks = [largest_block(x.chunks) for x in arrays.values() if x.npartitions > 1]
    least = max(chunk_bytes() // _NEGLIGIBLE, max(blocks, default=0) // _SHARE)

    def operands(index: int) -> Sequence[int]:
        return () if index in arrays or index in mosaics else graph.nodes[index].args

    @functools.cache
    def is_small(index: int) -> bool:
        if index in mosaics or math.prod(shapes[index]) * BITS[graph.nodes[index].dtype] // 8 > held_bytes():
            return False
        return index not in arrays or not _has_large_source(arrays[index])

    def all_small(index: int) -> bool:
        behind = {index}
        for each in range(index, -1, -1):
            behind.update(operands(each) if each in behind else ())
        return all(map(is_small, behind))

    for index in sorted(chunks):
        if largest_block(chunks[index]) >= least or not costly.isdisjoint(operands(index)):
            costly.add(index)
    waiting, seen, found = list(roots), set(roots), set()
    while waiting:
        cut = waiting.pop()
        repeated = cut.node not in own and len(set(cut.dims) - {None}) < cuts
        is_work = cut.node in arrays or graph.nodes[cut.node].primitive.kind not in ("view", "leaf")
        if repeated and is_work and cut.node in costly and all_small(cut.node):
            found.add(cut.node)
        elif args := operands(cut.node):
            further = set(map(Cut, args, operand_cuts(graph, shapes, cut) or ())) - seen
            waiting += further
            seen |= further
    return sorted(found)


def computed_once(x: Any) -> Any:
    """Return an array that Dask's optimiser will not fuse into each of the tasks that it is broadcast to."""
    graph = Layers([x.dask])
    if is_iota(x) or not is_blockwise(graph.layers[x.name]):
        return x
    name = derived_name(f"{OURS}once", x.name)
    aliases = {(name, *key[1:]): Alias((name, *key[1:]), key) for key in graph.keys(x.name)}
    return graph.array(graph.add(name, aliases, [x.name], x.name), x)
