"""Euclidean distances between rows, at the speed of a matrix product and the accuracy of differences.

``|a|**2 + |b|**2 - 2 * a @ b`` cancels for rows that are close. Those few pairs are done again directly.
"""

import math
from collections.abc import Callable
from typing import Any

from .registry import array_namespace, backend_of
from .scaling import rescaled, root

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
