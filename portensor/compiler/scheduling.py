"""The order in which a graph's nodes run."""

import math
from collections.abc import Mapping, Sequence

from ..backends import Shape
from ..ir.graph import Graph
from ..ir.primitive import INPUT
from ..primitives.products import PRODUCTS


def product_siblings(graph: Graph, shapes: Sequence[Shape]) -> dict[int, set[int]]:
    """For each product, return the products that consume the same large result of an earlier product.

    If they run back to back, that result is still in cache and can be freed sooner.
    """
    sources: list[set[int]] = []
    readers: dict[int, set[int]] = {}
    for index, node in enumerate(graph.nodes):
        size, behind = math.prod(shapes[index]), {each for arg in node.args for each in sources[arg]}
        if node.primitive in PRODUCTS:
            for source in behind:
                readers.setdefault(source, set()).add(index)
            behind = {index} if size > sum(math.prod(shapes[arg]) for arg in node.args) else set()
        sources.append({each for each in behind if math.prod(shapes[each]) == size})
    siblings: dict[int, set[int]] = {}
    for group in readers.values():
        for index in group if len(group) > 1 else ():
            siblings.setdefault(index, set()).update(group)
    return siblings


def in_order(graph: Graph, siblings: Mapping[int, set[int]] | None = None) -> Graph:
    """Remove dead nodes and order the rest depth first, with each node's siblings right after it."""
    nodes = graph.nodes
    place = {index: n for n, index in enumerate(i for i, node in enumerate(nodes) if node.primitive is INPUT)}
    stack = list(reversed(graph.outputs))
    while stack:
        if waiting := [arg for arg in nodes[stack[-1]].args if arg not in place]:
            stack += reversed(waiting)
        elif (index := stack.pop()) not in place:
            place[index] = len(place)
            stack += sorted((siblings or {}).get(index, ()), reverse=True)
    ordered = [nodes[i]._replace(args=tuple([place[arg] for arg in nodes[i].args])) for i in place]
    return Graph(tuple(ordered), tuple([place[index] for index in graph.outputs]))
