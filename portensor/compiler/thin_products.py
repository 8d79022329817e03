"""Restates the matrix products that BLAS does badly, or not at all, as multiplications and sums."""

import math
from collections.abc import Sequence

from ..backends import Shape
from ..base.dtypes import KIND
from ..ir.graph import Graph, Node
from ..ir.primitive import INPUT, PRIMITIVES, Primitive
from ..primitives.products import MATMUL
from ..primitives.shapes import ARRANGE, SLICE
from .product_fusion import under_views

# BLAS is called once for each matrix of a stack, which takes longer than a product of up to 4 x 4.
_TINY, _LONG_STACK = 4, 256
# Up to this many terms, one block holds a whole sum, so there are no partial results to store.
_INTEGER_TERMS = 1 << 10
# From this many elements, threads read a matrix more quickly.
_THREADED = 1 << 18


def _is_thin(node: Node, shapes: Sequence[Shape], result: Shape) -> bool:
    if node.primitive is not MATMUL or 0 in result or min(len(shapes[arg]) for arg in node.args) < 2:
        return False
    terms = shapes[node.args[0]][-1]
    if KIND[node.dtype] in "iu":
        return 0 < terms <= _INTEGER_TERMS
    tiny = 0 < terms <= _TINY and max(result[-2:]) <= _TINY and math.prod(result[:-2]) >= _LONG_STACK
    return node.dtype in ("float32", "float64") and (tiny or terms == 1)


def _is_matrix_by_vector(graph: Graph, node: Node, shapes: Sequence[Shape], result: Shape) -> bool:
    """Whether a node multiplies a vector and a large matrix that is an input."""
    if node.primitive is not MATMUL or node.dtype not in ("float32", "float64") or 1 not in result:
        return False
    matrix = node.args[result[-1] != 1]
    plain = graph.nodes[under_views(graph, matrix)].primitive is INPUT
    return (
        plain and all(len(shapes[arg]) == 2 for arg in node.args) and math.prod(shapes[matrix]) >= _THREADED
    )


def _multiply_out(nodes: list[Node], node: Node, shapes: Sequence[Shape], rank: int) -> None:
    """Append the nodes of a product, whose operands have these shapes."""

    def emit(primitive: Primitive, args: tuple[int, ...], *params: object) -> int:
        nodes.append(Node(primitive, args, node.dtype, params))
        return len(nodes) - 1

    (a, b), (left, right), terms = node.args, map(len, shapes), shapes[0][-1]
    if terms > _TINY:
        a = emit(ARRANGE, (a,), (*range(left), None))
        b = emit(ARRANGE, (b,), (*range(right - 2), None, right - 2, right - 1))
        emit(PRIMITIVES["sum"], (emit(PRIMITIVES["multiply"], (a, b)),), (rank - 1,), False)
        return
    total = None
    for term in range(terms):
        column = emit(SLICE, (a,), (*[None] * (left - 1), range(term, term + 1))) if terms > 1 else a
        row = emit(SLICE, (b,), (*[None] * (right - 2), range(term, term + 1), None)) if terms > 1 else b
        product = emit(PRIMITIVES["multiply"], (column, row))
        total = product if total is None else emit(PRIMITIVES["add"], (total, product))


def expand_thin_products(graph: Graph, shapes: Sequence[Shape], by_vectors: bool = False) -> Graph:
    """Turn outer products, stacks of tiny products and integer products into work that kernels fuse.

    With ``by_vectors``, a large matrix times a vector is turned too.
    """
    nodes: list[Node] = []
    place: list[int] = []
    for node, shape in zip(graph.nodes, shapes, strict=True):
        new = node._replace(args=tuple([place[arg] for arg in node.args]))
        if _is_thin(node, shapes, shape) or (by_vectors and _is_matrix_by_vector(graph, node, shapes, shape)):
            _multiply_out(nodes, new, [shapes[arg] for arg in node.args], len(shape))
        else:
            nodes.append(new)
        place.append(len(nodes) - 1)
    return Graph(tuple(nodes), tuple([place[index] for index in graph.outputs]))
