"""The order in which a graph's nodes run."""

import math
from collections.abc import Mapping, Sequence

from ..backends import Shape
from ..tracing.graph import Graph
from ..tracing.primitives import INPUT
from ..tracing.windowed import PRODUCTS


def product_siblings(graph: Graph, shapes: Sequence[Shape]) -> dict[int, set[int]]:
    """Return for each product the others that read what the same, much larger, product has made.

    Run together, they find it in cache, and then let go of it.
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
    """Keep the inputs and what the outputs need. Each node runs when it is needed, or after a sibling."""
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
