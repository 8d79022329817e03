"""Passes that need to know nothing about any primitive. Each keeps a graph's inputs and scalars."""

from .graph import Graph, Node
from .primitive import INPUT


def _renumbered(node: Node, place: dict[int, int]) -> Node:
    return node._replace(args=tuple([place[arg] for arg in node.args]))


def exposed(graph: Graph) -> set[int]:
    """Return the nodes whose memory the caller gets: the outputs, and whatever they are views of."""
    found = set(graph.outputs)
    for index in reversed(range(len(graph.nodes))):
        if index in found and graph.nodes[index].primitive.kind == "view":
            found.add(graph.nodes[index].args[0])
    return found


def eliminate_dead_code(graph: Graph) -> Graph:
    """Remove the nodes that no output depends on."""
    live = set(graph.outputs)
    for index in reversed(range(len(graph.nodes))):
        if index in live or graph.nodes[index].primitive is INPUT:
            live.update((index, *graph.nodes[index].args))
    place = {index: new for new, index in enumerate(sorted(live))}
    nodes = [_renumbered(graph.nodes[index], place) for index in place]
    return Graph(tuple(nodes), tuple([place[index] for index in graph.outputs]))


def eliminate_common_subexpressions(graph: Graph) -> Graph:
    """Compute equal nodes once. Outputs keep memory of their own, as the caller may write them."""
    visible = exposed(graph)
    nodes: list[Node] = []
    place: dict[int, int] = {}
    first: dict[Node, int] = {}
    claimed: set[int] = set()
    for index, old in enumerate(graph.nodes):
        node = _renumbered(old, place)
        new = first.setdefault(node, len(nodes))
        if node.primitive.kind in ("library", "call") or (index in visible and new in claimed):
            new = len(nodes)
        if new == len(nodes):
            nodes.append(node)
        if index in visible:
            claimed.add(new)
        place[index] = new
    return Graph(tuple(nodes), tuple([place[index] for index in graph.outputs]))
