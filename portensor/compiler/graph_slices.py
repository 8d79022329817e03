"""Slices a graph: builds the subgraph that computes one slice of some results from slices of its inputs."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..backends import Shape
from ..base.indices import COMBINERS
from ..ir.graph import Graph, Node
from ..ir.indexing_maps import map_leaving
from ..ir.primitive import INPUT, SCALAR, IndexingMap
from ..primitives.gather_scatter import SCATTER
from ..primitives.shapes import BROADCAST_TO, CONCAT, IOTA, RESHAPE, SLICE
from ..primitives.summaries import MERGES
from ..primitives.windows import WINDOWS
from .kernel import REDUCTIONS, Dims

_COMBINERS = (
    REDUCTIONS
    | MERGES
    | {"all": "logical_and", "any": "logical_or", "matmul": "add", "contract": "add", "tally": "add"}
)
_SHORT_IOTA = 1 << 10


class Cut(NamedTuple):
    """A node and how it is sliced: the id of the cut (or None) along each result axis and reduced axis."""

    node: int
    dims: Dims
    consumed: Dims = ()


class GraphSlice(NamedTuple):
    """A graph that computes one slice of some nodes from slices of other nodes."""

    graph: Graph
    #: For each input of ``graph``, the original node and the cut along each of its axes.
    inputs: tuple[tuple[int, Dims], ...]


def indexing_maps(graph: Graph, shapes: Sequence[Shape], index: int) -> Sequence[IndexingMap] | None:
    """Return the indexing map of each operand, or None if the node cannot be sliced.

    Slice, reshape, concat and windows cannot be fused, but can be sliced along the axes that they leave
    alone.
    """
    node, shape = graph.nodes[index], shapes[index]
    given, primitive = [shapes[arg] for arg in node.args], node.primitive
    if primitive is SLICE:
        untouched = [taken == range(size) for taken, size in zip(node.params[0], given[0], strict=True)]
    elif primitive is RESHAPE:
        untouched = list(itertools.takewhile(bool, [a == b for a, b in zip(given[0], shape, strict=False)]))
    elif primitive in (CONCAT, WINDOWS):
        moved = node.params[1 if primitive is WINDOWS else 0]
        untouched = [axis != moved for axis in range(len(given[0]))]
    elif primitive.indexing is None:
        return None
    else:
        return primitive.indexing(given, shape, *node.params)
    return [map_leaving(each, untouched, len(shape)) for each in given]


def combiner(node: Node) -> str | None:
    """Return the name of the function that combines a node's partial results, or None."""
    return COMBINERS[node.params[-1]] if node.primitive is SCATTER else _COMBINERS.get(node.primitive.name)


def operand_cuts(graph: Graph, shapes: Sequence[Shape], cut: Cut) -> list[Dims] | None:
    """Propagate a node's cuts to its operands. Return None if some cut reaches no operand."""
    maps, numbers = indexing_maps(graph, shapes, cut.node), dict(enumerate((*cut.dims, *cut.consumed)))
    wanted = set(cut.dims) - {None}
    if maps is None:
        return None
    found = [tuple([None if axis is None else numbers.get(axis) for axis in each]) for each in maps]
    return found if wanted <= {number for each in found for number in each} else None


def _for_any_size(node: Node, dims: Dims) -> Node:
    """Replace a node's static sizes with None along the cut axes, so that it takes a slice of any size."""
    if node.primitive not in (SLICE, RESHAPE, BROADCAST_TO):
        return node
    sizes = tuple([size if cut is None else None for size, cut in zip(node.params[0], dims, strict=True)])
    return node._replace(params=(sizes,))


def slice_graph(
    graph: Graph,
    shapes: Sequence[Shape],
    roots: Sequence[Cut],
    whole: Callable[[int], bool],
    iotas: bool = False,
) -> GraphSlice:
    """Slice the graph backwards from ``roots``, as far as their cuts propagate.

    Nodes for which ``whole`` is true, and those that cannot be sliced, become inputs. A root that is cut
    along a reduced axis gives a partial result. With ``iotas``, a short iota that is not cut is made again
    rather than taken as an input, unless that would leave none.
    """
    wanted: dict[int, dict[Dims, list[Dims] | None]] = {root.node: {root.dims: None} for root in roots}
    consumed = {root.node: root.consumed for root in roots}
    for index in range(max(wanted), -1, -1):
        short = iotas and graph.nodes[index].primitive is IOTA and shapes[index][0] <= _SHORT_IOTA
        if short and list(wanted.get(index, ())) == [(None,)]:
            wanted[index][None,], wanted[graph.nodes[index].args[0]] = [()], {(): None}
            continue
        for dims in () if whole(index) else wanted.get(index, ()):
            wanted[index][dims] = cuts = operand_cuts(
                graph, shapes, Cut(index, dims, consumed.get(index, ()))
            )
            for arg, arg_dims in zip(graph.nodes[index].args, cuts or (), strict=False):
                wanted.setdefault(arg, {})[arg_dims] = None
    nodes: list[Node] = []
    inputs: list[tuple[int, Dims]] = []
    place: dict[tuple[int, Dims], int] = {}
    for index in sorted(wanted):
        node = graph.nodes[index]
        for dims, operands in wanted[index].items():
            place[index, dims] = len(nodes)
            if operands is not None:
                args = tuple([place[pair] for pair in zip(node.args, operands, strict=True)])
                nodes.append(_for_any_size(node, dims)._replace(args=args))
            elif node.primitive is SCALAR:
                nodes.append(node)
            else:
                nodes.append(Node(INPUT, (), node.dtype, (len(inputs),)))
                inputs.append((index, dims))
    if iotas and not inputs:
        return slice_graph(graph, shapes, roots, whole)
    return GraphSlice(Graph(tuple(nodes), tuple([place[root[:2]] for root in roots])), tuple(inputs))
