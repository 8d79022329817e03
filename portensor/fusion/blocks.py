"""Cuts a graph into blocks, along the axes on which it is independent."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..backends import Shape
from ..backends.gathering import COMBINERS
from ..tracing.graph import Graph, Node
from ..tracing.indexed import SCATTER
from ..tracing.primitives import BROADCAST_TO, CONCAT, INPUT, RESHAPE, SCALAR, SLICE, Following
from ..tracing.windowed import WINDOWS, follows_where
from .kernel import FOLDS, Dims

_COMBINERS = FOLDS | {"all": "logical_and", "any": "logical_or", "matmul": "add", "contract": "add"}


class Cut(NamedTuple):
    """A node, with the number of the cut along each of its axes, and along each axis that it consumes."""

    node: int
    dims: Dims
    consumed: Dims = ()


class Block(NamedTuple):
    """A graph that computes one block of some nodes from blocks of other nodes."""

    graph: Graph
    #: For each input of ``graph``, the node it is a block of, and the cut along each of that node's axes.
    inputs: tuple[tuple[int, Dims], ...]


def independent(graph: Graph, shapes: Sequence[Shape], index: int) -> Sequence[Following] | None:
    """Return the axes of a node that those of its operands follow, or None if it cannot run in blocks.

    Some primitives move elements along a few axes, so that no kernel holds them, but leave the others alone.
    """
    node, shape = graph.nodes[index], shapes[index]
    given, primitive = [shapes[arg] for arg in node.args], node.primitive
    if primitive is SLICE:
        alone = [taken == range(size) for taken, size in zip(node.params[0], given[0], strict=True)]
    elif primitive is RESHAPE:
        alone = list(itertools.takewhile(bool, [a == b for a, b in zip(given[0], shape, strict=False)]))
    elif primitive in (CONCAT, WINDOWS):
        alone = [axis != node.params[primitive is WINDOWS] for axis in range(len(given[0]))]
    elif primitive.follows is None:
        return None
    else:
        return primitive.follows(given, shape, *node.params)
    return [follows_where(each, alone, len(shape)) for each in given]


def combiner(node: Node) -> str | None:
    """Return the function that combines a node's partial results, if it has such."""
    return COMBINERS[node.params[-1]] if node.primitive is SCATTER else _COMBINERS.get(node.primitive.name)


def operand_cuts(graph: Graph, shapes: Sequence[Shape], cut: Cut) -> list[Dims] | None:
    """Return the cuts along the operands' axes, or None if the node does not let them through."""
    followings, numbers = independent(graph, shapes, cut.node), dict(enumerate((*cut.dims, *cut.consumed)))
    wanted = set(cut.dims) - {None}
    if followings is None:
        return None
    found = [tuple([None if axis is None else numbers.get(axis) for axis in each]) for each in followings]
    return found if wanted <= {number for each in found for number in each} else None


def _for_any_size(node: Node, dims: Dims) -> Node:
    """Return a node whose parameters say "as it comes" along the axes that are cut."""
    if node.primitive not in (SLICE, RESHAPE, BROADCAST_TO):
        return node
    sizes = tuple([size if cut is None else None for size, cut in zip(node.params[0], dims, strict=True)])
    return node._replace(params=(sizes,))


def carve(graph: Graph, shapes: Sequence[Shape], roots: Sequence[Cut], whole: Callable[[int], bool]) -> Block:
    """Return as much of the graph behind some nodes as is independent along their cuts.

    Nodes for which ``whole`` is true, and those that are not independent, become inputs. A root that consumes
    an axis that is cut gives its partial result.
    """
    wanted: dict[int, dict[Dims, list[Dims] | None]] = {root.node: {root.dims: None} for root in roots}
    consumed = {root.node: root.consumed for root in roots}
    for index in range(max(wanted), -1, -1):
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
    return Block(Graph(tuple(nodes), tuple([place[root[:2]] for root in roots])), tuple(inputs))
