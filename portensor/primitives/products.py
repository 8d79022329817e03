"""Matrix products, and contractions over any number of axes."""

import math
import string
from collections.abc import Sequence
from typing import Any

from ..backends.registry import backend_of
from ..base.labels import Labels, groups_of, label_sizes
from ..base.shapes import broadcast
from ..base.types import Shape
from ..ir.batching import BatchedCall, arranged
from ..ir.indexing_maps import aligned
from ..ir.primitive import IndexingMap, Primitive
from ..ir.trace import bind


def _product_shape(shapes: Sequence[Shape]) -> Shape:
    a, b = shapes
    inner, columns = (b[-2], b[-1:]) if len(b) > 1 else (b[0], ())
    if a[-1] != inner:
        raise ValueError(f"matrices of shapes {a} and {b} cannot be multiplied")
    return (*broadcast(a[:-2], b[:-2]), *a[-2:-1], *columns)


def _product_maps(shapes: Sequence[Shape], result: Shape) -> list[IndexingMap]:
    rank = len(result)
    a, b = (aligned(shape, rank) for shape in shapes)
    return [(*a[:-1], rank), (*b[:-2], rank, b[-1])]


def _left_vjp(xp: Any, g: Any, b: Any, shape: Shape) -> Any:
    if b.ndim == 1:
        return g[..., None] * b if g.ndim else g * b
    return xp.matmul(g[..., None, :] if len(shape) == 1 < g.ndim else g, xp.matrix_transpose(b))


def _right_vjp(xp: Any, g: Any, a: Any, shape: Shape) -> Any:
    if a.ndim == 1:
        return g * a if len(shape) == 1 else a[:, None] * g[..., None, :]
    if len(shape) <= 2 < a.ndim and not backend_of(a).lazy:  # one product, not a stack of them to add up
        rows = math.prod(a.shape[:-1])
        a, g = xp.reshape(a, (rows, a.shape[-1])), xp.reshape(g, (rows, *shape[1:]))
    if len(shape) == 1:
        return xp.matmul(g[..., None, :] if g.ndim > 1 else g, a)
    return xp.matmul(xp.matrix_transpose(a), g)


def _of_matrices(args: Sequence[Any], dtype: str, mapped: Sequence[bool] = (False, False)) -> Any:
    """Multiply with each vector as a matrix, and with any batch axis before all the axes that broadcast."""
    ranks = [len(x.shape) - each for x, each in zip(args, mapped, strict=True)]
    rank, operands = max(*ranks, 2), []
    for place, (x, batch) in enumerate(zip(args, mapped, strict=True)):
        order: list[int | None] = list(range(batch, len(x.shape)))
        if len(order) == 1:
            order.insert(place, None)
        operands.append(arranged(x, [0, *[None] * (rank - len(order)), *order] if batch else order))
    product = bind(MATMUL, operands, dtype)
    added = [len(product.shape) - 2 + place for place in range(2) if ranks[place] == 1]
    return arranged(product, [axis for axis in range(len(product.shape)) if axis not in added])


def _batched_matmul(call: BatchedCall) -> Any:
    (a, b), (first, second) = call.args, call.shapes()
    # A batch beside one matrix is one tall product.
    if not call.mapped[1] and len(second) <= 2:
        return call.again(call.args)
    if not call.mapped[0] and len(second) == 1 and len(first) <= 2:
        return call.again([b, arranged(a, range(len(first))[::-1])])
    return _of_matrices(call.args, call.dtype, call.mapped)


#: The standard's product. The compiler sees it only between stacks of matrices.
MATMUL = Primitive(
    "matmul",
    "other",
    "a b",
    shape=_product_shape,
    indexing=_product_maps,
    vjp=[_left_vjp, _right_vjp],
    linear=(0, 1),
    batch=_batched_matmul,
    expand=lambda args, dtype: _of_matrices(args, dtype) if any(len(x.shape) == 1 for x in args) else None,
)


def _as_matrices(xp: Any, x: Any, letters: str, stack: str, rows: str, columns: str) -> Any:
    """Merge axes. The last stays innermost, so that a copy moves long runs, and BLAS does any transposing."""
    if letters and letters[-1] in rows and columns:
        return xp.matrix_transpose(_as_matrices(xp, x, letters, stack, columns, rows))
    shape = [math.prod([x.shape[letters.index(each)] for each in group]) for group in (stack, rows, columns)]
    return xp.reshape(xp.permute_dims(x, tuple(map(letters.index, stack + rows + columns))), tuple(shape))


def contract(xp: Any, a: Any, b: Any, labels: Labels, /) -> Any:
    """Multiply, and sum along the axes that the result lacks."""
    sizes, (first, second, result) = label_sizes(a.shape, b.shape, labels), labels
    stack, rows, columns, terms = groups_of(labels)
    made = stack + rows + columns
    product = xp.matmul(
        _as_matrices(xp, a, first, stack, rows, terms), _as_matrices(xp, b, second, stack, terms, columns)
    )
    product = xp.permute_dims(
        xp.reshape(product, tuple(map(sizes.get, made))), tuple(map(made.index, result))
    )
    return xp.reshape(xp.reshape(product, (math.prod(product.shape),)), product.shape)  # in row-major order


def _contracted_shape(shapes: Sequence[Shape], labels: Labels) -> Shape:
    return tuple(map(label_sizes(shapes[0], shapes[1], labels).__getitem__, labels[2]))


def _contraction_maps(shapes: Sequence[Shape], result: Shape, labels: Labels) -> list[IndexingMap]:
    letters = list(dict.fromkeys(labels[2] + labels[0]))
    return [
        tuple([None if size == 1 else letters.index(letter) for letter, size in zip(*pair, strict=True)])
        for pair in zip(labels, shapes, strict=False)
    ]


def _batched_contraction(call: BatchedCall, labels: Labels) -> Any:
    letter = next(each for each in string.ascii_letters + string.digits if each not in "".join(labels))
    pairs = zip(labels, (*call.mapped, True), strict=True)
    return call.again(call.args, tuple([letter * mapped + each for each, mapped in pairs]))


CONTRACT = Primitive(
    "contract",
    "other",
    "a b; labels",
    portable=contract,
    shape=_contracted_shape,
    indexing=_contraction_maps,
    vjp=[
        lambda xp, g, b, labels: xp.contract(g, b, (labels[2], labels[1], labels[0])),
        lambda xp, g, a, labels: xp.contract(a, g, (labels[0], labels[2], labels[1])),
    ],
    linear=(0, 1),
    batch=_batched_contraction,
)
#: The primitives that multiply matrices.
PRODUCTS = (MATMUL, CONTRACT)
