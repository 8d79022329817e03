"""What a matrix product computes besides its sums: an epilogue on them, and a prologue on an operand."""

import math
from collections.abc import Collection, Sequence
from typing import Literal

from ..backends import Shape
from ..base.dtypes import BITS, HALVES
from ..base.labels import groups_of, label_sizes
from ..ir.graph import Graph, Node
from ..primitives.products import CONTRACT, MATMUL
from .kernel import WINDOW_LIMIT

#: Which products become kernels. Contractions are those that BLAS would need copies for, and any product
#: with a prologue. "Fused" adds all the products of a graph in which one has an epilogue.
Gemms = Literal["none", "contractions", "fused", "all"]


def extents(node: Node, shapes: Sequence[Shape]) -> list[int]:
    """Return the numbers of rows, columns and terms of a product."""
    a, b = (shapes[arg] for arg in node.args)
    if node.primitive is MATMUL:
        return [math.prod(a[:-1]) if len(b) == 2 else a[-2], b[-1], a[-1]]
    sizes = label_sizes(a, b, node.params[0])
    return [math.prod(map(sizes.__getitem__, group)) for group in groups_of(node.params[0])[1:]]


def is_thin(node: Node, shapes: Sequence[Shape]) -> bool:
    """Whether a contraction has too little reuse for a GEMM, so should fuse as multiply and sum."""
    if node.primitive is not CONTRACT or node.dtype in HALVES:
        return False
    least, middle, _ = sorted(extents(node, shapes))
    return least <= 2 and middle <= WINDOW_LIMIT


def is_gemm(graph: Graph, shapes: Sequence[Shape], index: int) -> bool:
    """Whether a node is a product that a GEMM kernel can take."""
    node = graph.nodes[index]
    return (
        node.primitive in (MATMUL, CONTRACT)
        and node.dtype in ("float32", "float64")
        and all(0 not in shapes[each] for each in (index, *node.args))
        and not is_thin(node, shapes)
    )


def _is_view(node: Node) -> bool:
    return node.primitive.kind == "view" and node.primitive.indexing is not None


def under_views(graph: Graph, index: int) -> int:
    """Return the node that another permutes or broadcasts."""
    while _is_view(graph.nodes[index]):
        index = graph.nodes[index].args[0]
    return index


def is_prologue(graph: Graph, shapes: Sequence[Shape], operand: int, stored: Collection[int] = ()) -> bool:
    """Whether an operand is an elementwise function of much less data, as a cast or decoded one is."""

    def size(index: int) -> int:
        return math.prod(shapes[index]) * BITS[graph.nodes[index].dtype]

    waiting, seen, sources = [operand := under_views(graph, operand)], set(), 0
    while waiting:
        if (index := waiting.pop()) not in seen:
            seen.add(index)
            node = graph.nodes[index]
            if index not in stored and (node.primitive.kind == "elementwise" or _is_view(node)):
                waiting += node.args
            else:
                sources += size(index)
    return 3 * sources <= 2 * size(operand)


def epilogue_ends(
    graph: Graph,
    shapes: Sequence[Shape],
    products: Sequence[int],
    fusable: Sequence[bool],
    stored: Collection[int],
) -> dict[int, int]:
    """Return the last node of each product's epilogue: elementwise work that all its uses go through."""
    readers: dict[int, set[int]] = {}
    for index, node in enumerate(graph.nodes):
        for arg in node.args:
            readers.setdefault(arg, set()).add(index)
    ends, taken = {}, set()
    for product in reversed(products):
        ends[product], inside, waiting = product, {product}, set(readers.get(product, ()))
        while waiting and ends[product] not in stored:
            waiting.remove(index := min(waiting))
            node = graph.nodes[index]
            pointwise = node.primitive.kind == "elementwise" or (_is_view(node) and not waiting)
            same = math.prod(shapes[index]) == math.prod(shapes[product])
            if index in taken or not (fusable[index] and pointwise and same) or (waiting and index in stored):
                break
            inside.add(index)
            if not waiting and not _is_view(node):
                ends[product] = index
            waiting |= readers.get(index, set())
        taken |= {index for index in inside if index <= ends[product]}
    return ends
