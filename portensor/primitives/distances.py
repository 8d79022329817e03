"""Euclidean distances between rows, at the speed of a matrix product and the accuracy of differences.

``|a|**2 + |b|**2 - 2 * a @ b`` cancels for rows that are close. Those few pairs are done again directly.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..backends.registry import array_namespace, backend_of
from ..base.scaling import rescaled, root
from ..base.shapes import broadcast
from ..base.types import Shape
from ..ir.batching import broadcasting, stretched
from ..ir.indexing_maps import aligned
from ..ir.primitive import IndexingMap, Primitive
from .linalg import may_hold

#: Takes a function from arrays to a tuple of one array, and the arrays. It may fuse them.
Runner = Callable[..., tuple[Any, ...]]

# Up to this many columns, differences are the quicker way.
_FEW_COLUMNS = 4
# The share of |a|**2 + |b|**2 that a squared distance must be, for the product to be trusted.
_TRUSTED = 1 / 8
_BATCH_ELEMENTS = 1 << 20


def _paired(a: Any, b: Any) -> tuple[Any]:
    xp = array_namespace(a, b)
    gaps, scale = rescaled(xp, a - b, (max(a.ndim, b.ndim) - 1,))
    lengths = root(xp, xp.sum(gaps * gaps, axis=-1))
    return (xp.astype(lengths if scale is None else lengths / scale[..., 0], a.dtype, copy=False),)


def _direct(a: Any, b: Any) -> tuple[Any]:
    return _paired(a[..., :, None, :], b[..., None, :, :])


def _estimated(a: Any, b: Any) -> tuple[Any]:
    """Return the distances by a product, with -1 for those that may be inaccurate."""
    xp = array_namespace(a, b)
    centre = xp.mean(xp.stop_gradient(b), axis=-2, keepdims=True)
    centre = xp.where(xp.isfinite(centre), centre, 0.0)
    a, b = a - centre, b - centre
    total = xp.sum(a * a, axis=-1)[..., :, None] + xp.sum(b * b, axis=-1)[..., None, :]
    squares = xp.matmul(a * -2.0, xp.matrix_transpose(b)) + total
    least = math.sqrt(float(xp.finfo(a.dtype).smallest_normal))
    trusted = (squares > total * _TRUSTED + least) & xp.isfinite(squares)
    return (xp.where(trusted, xp.sqrt(xp.where(trusted, squares, 1.0)), -1.0),)


def distances(a: Any, b: Any, /, fused: Runner | None = None) -> Any:
    """Return the distance from each row of ``a`` to each row of ``b``. Leading axes broadcast."""
    xp, run, columns = array_namespace(a, b), fused or (lambda function, *xs: function(*xs)), a.shape[-1]
    if (
        columns <= _FEW_COLUMNS
        or 0 in (*a.shape, *b.shape)
        or not backend_of(a).data_dependent_shapes
        or not all(backend_of(x).readable(x) for x in (a, b))
    ):
        return run(_direct, a, b)[0]
    (estimate,) = run(_estimated, a, b)
    *batch, rows, others = estimate.shape
    flat = xp.reshape(estimate, (-1,))
    (pairs,) = xp.nonzero(flat < 0)
    count, step = pairs.shape[0], max(1, _BATCH_ELEMENTS // columns)
    if not count:
        return estimate
    if fused and 8 * count > flat.shape[0]:
        return run(_direct, a, b)[0]
    a, b = (xp.reshape(xp.broadcast_to(x, (*batch, *x.shape[-2:])), (-1, columns)) for x in (a, b))
    found: list[Any] = []
    for start in range(0, count, step):
        some = pairs[start : min(start + step, count)]
        of_a, of_b = some // others, some // (rows * others) * others + some % others
        found += run(_paired, xp.gather(a, of_a, 0), xp.gather(b, of_b, 0))
    if fused:
        flat[pairs] = xp.concat(found)
        return xp.reshape(flat, estimate.shape)
    return xp.reshape(xp.scatter_into(flat, pairs, xp.concat(found), 0, "set"), estimate.shape)


def _with_pairs(xp: Any, total: Any, chosen: Any, g: Any, y: Any, rows: Any, others: Any) -> Any:
    """Add the terms of some pairs, each from its own difference."""
    batch, columns = y.shape[:-2], rows.shape[-1]
    g, flat = xp.broadcast_to(g, y.shape), xp.reshape(total, (-1, columns))
    rows, others = (xp.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (rows, others))
    pairs, step = xp.nonzero(chosen), max(1 << 20, math.prod(flat.shape)) // columns
    count = pairs[0].shape[0]
    for start in range(0, count, step):
        *leading, i, j = some = tuple([each[start : min(start + step, count)] for each in pairs])
        targets = xp.zeros_like(i)
        for place, size in zip(some[:-1], y.shape, strict=False):
            targets = targets * size + place
        features = xp.iota(i, columns)
        a, b = (
            x[(*[each[:, None] for each in (*leading, k)], features)] for x, k in ((rows, i), (others, j))
        )
        terms = xp.multiply(xp.divide(a - b, y[some][:, None]), g[some][:, None])
        flat = xp.scatter_into(flat, targets, terms, 0, "add")
    return xp.reshape(flat, total.shape)


def _by_product(wide: bool, recorded: bool, g: Any, y: Any, rows: Any, others: Any) -> tuple[Any, Any]:
    """Return the sums of `away_from`, and the close pairs that they leave out, or None if they have all.

    Unless it is being ``recorded``, it leaves pairs out only if it can see some now.
    """
    xp = array_namespace(g, y, rows, others)
    coarse = float(xp.finfo(y.dtype).eps)
    g, y, rows, others = (xp.widened(x) if wide else x for x in (g, y, rows, others))
    centre = xp.stop_gradient(others)[..., :1, :]
    moved, apart = rows - centre, y != 0
    # The product below cancels for a pair that is far closer than it is to the centre.
    reach = xp.max(xp.abs(xp.stop_gradient(moved)), axis=-1, keepdims=True)
    close = apart & (y < reach * (float(xp.finfo(y.dtype).eps) / coarse / 256 if wide else _TRUSTED))
    direct = recorded or (backend_of(close).data_dependent_shapes and may_hold(xp, close))
    apart = apart & ~close if direct else apart
    weights = xp.where(apart, g, 0) / xp.where(apart, y, 1)
    total = xp.multiply(moved, xp.sum(weights, axis=-1, keepdims=True))
    return total - xp.matmul(weights, others - centre), close if direct else None


def _counted(wide: bool, *arrays: Any) -> tuple[Any, Any, Any]:
    total, close = _by_product(wide, True, *arrays)
    xp = array_namespace(close)
    return total, close, xp.sum(xp.sum(xp.astype(close, total.dtype), axis=-1))


def _by_differences(g: Any, y: Any, rows: Any, others: Any) -> tuple[Any]:
    xp, apart = array_namespace(g, y, rows, others), y != 0
    g, lengths = xp.where(apart, g, 0), xp.where(apart, y, 1)
    sums = [
        xp.sum((rows[..., :, None, k] - others[..., None, :, k]) / lengths * g, axis=-1)
        for k in range(rows.shape[-1])
    ]
    return (xp.stack(sums, axis=-1),)


_IN_OWN_DTYPE, _WIDENED = partial(_counted, False), partial(_counted, True)


def away_from(g: Any, y: Any, rows: Any, others: Any, /, fused: Runner | None = None) -> Any:
    """Add up the unit vectors from ``others`` to each row, weighted. Rows that coincide add nothing."""
    xp, arrays = array_namespace(g, y, rows, others), (g, y, rows, others)
    if not fused:
        total, close = _by_product(True, False, *arrays)
    elif rows.shape[-1] <= _FEW_COLUMNS:
        return fused(_by_differences, *arrays)[0]
    else:
        total, close, count = fused(_IN_OWN_DTYPE, *arrays)
        if 256 * float(count) > math.prod(close.shape):
            total, close, count = fused(_WIDENED, *arrays)  # which is slower, but leaves far fewer pairs out
        close = close if float(count) else None
    if close is not None:
        arrays = arrays if total.dtype == y.dtype else tuple(map(xp.widened, arrays))
        total = _with_pairs(xp, total, close, *arrays)
    return xp.astype(total, y.dtype, copy=False)


def _rows_vjp(xp: Any, g: Any, y: Any, rows: Any, others: Any) -> Any:
    if 0 in (*g.shape, *rows.shape):
        return None
    # As a primitive it can read values in the midst of compiled code. Dask needs to see the product.
    return (away_from if backend_of(y).lazy else xp.away_from)(g, y, rows, others)


def _distances_shape(shapes: Sequence[Shape]) -> Shape:
    a, b = shapes
    return (*broadcast(a[:-2], b[:-2]), a[-2], b[-2])


def _distances_maps(shapes: Sequence[Shape], result: Shape) -> list[IndexingMap]:
    rank = len(result)
    a, b = (aligned(shape, rank) for shape in shapes)
    return [(*a[:-1], rank), (*b[:-2], None if b[-2] is None else rank - 1, rank)]


DISTANCES = Primitive(
    "distances",
    "other",
    "a b",
    portable=lambda xp, a, b: distances(a, b),
    shape=_distances_shape,
    indexing=_distances_maps,
    vjp=[
        lambda xp, g, y, a, b: _rows_vjp(xp, g, y, a, b),
        lambda xp, g, y, a, b: _rows_vjp(xp, xp.matrix_transpose(g), xp.matrix_transpose(y), b, a),
    ],
    batch=broadcasting,
)
#: The VJP of `DISTANCES` for its first operand.
AWAY_FROM = Primitive(
    "away_from",
    "other",
    "g y rows others",
    portable=lambda xp, *arrays: away_from(*arrays),
    shape=lambda shapes: (*broadcast(shapes[0], shapes[1])[:-1], shapes[2][-1]),
    batch=lambda call: call.again([stretched(x, (call.size, *x.shape[1:])) for x in call.aligned()]),
)
