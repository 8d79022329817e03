"""Loop-invariant code motion for tasks: finds the work that several tasks of one layer would each repeat.

In ``x * (w / w.sum())``, with ``w`` in one chunk, fusion would have every chunk of ``x`` sum all of ``w``.
"""

import math
from collections.abc import Callable, Mapping, Sequence

from ...backends import Shape
from ...backends.dask.memory import chunk_bytes, held_bytes
from ...base.dtypes import BITS
from ...compiler.graph_slices import Cut, operand_cuts
from ...ir.graph import Graph
from .grids import Chunks, largest_block

# Work on fewer than one element for this many bytes of a new chunk costs less than a task of its own.
_NEGLIGIBLE = 512


def invariants(
    graph: Graph,
    shapes: Sequence[Shape],
    chunks: Mapping[int, Chunks],
    roots: Sequence[Cut],
    cuts: int,
    is_made: Callable[[int], bool],
) -> list[int]:
    """Return the nodes to compute once and hold, before tasks that slice ``roots`` along some ``cuts``."""
    costly, least = set[int](), chunk_bytes() // _NEGLIGIBLE
    for index in sorted(chunks):
        args = () if is_made(index) else graph.nodes[index].args
        if largest_block(chunks[index]) >= least or not costly.isdisjoint(args):
            costly.add(index)
    waiting, seen, found, own = list(roots), set(roots), set(), {root.node for root in roots}
    while waiting:
        cut = waiting.pop()
        node = graph.nodes[cut.node]
        if is_made(cut.node) or not node.args or cut.node not in costly:
            continue
        repeated = cut.node not in own and len(set(cut.dims) - {None}) < cuts
        fits = math.prod(shapes[cut.node]) * BITS[node.dtype] // 8 <= held_bytes()
        if repeated and fits and node.primitive.kind != "view":
            found.add(cut.node)
        else:
            operands = set(map(Cut, node.args, operand_cuts(graph, shapes, cut) or ()))
            waiting += operands - seen
            seen |= operands
    return sorted(found)
