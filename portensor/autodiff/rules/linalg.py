"""Derivatives of products, inverses, determinants and distances."""

import math
from typing import Any

from ...backends import Proxy, Shape, array_namespace, backend_of
from .table import composite, conj, define, is_complex, resized

Shapes = dict[str, Shape]


def transposed(xp: Any, x: Any) -> Any:
    return xp.matrix_transpose(x)


def adjoint(xp: Any, x: Any) -> Any:
    return conj(xp, xp.matrix_transpose(x))


def chain(xp: Any, first: Any, *rest: Any) -> Any:
    for x in rest:
        first = xp.matmul(first, x)
    return first


def diagonal_mask(xp: Any, rows: int, columns: int, like: Any, offset: int = 0) -> Any:
    device = getattr(like, "device", None)
    return xp.arange(rows, device=device)[:, None] + offset == xp.arange(columns, device=device)[None, :]


def eye_like(xp: Any, like: Any) -> Any:
    return diagonal_mask(xp, like.shape[-1], like.shape[-1], like)


def with_diagonal(xp: Any, inner: Any, diagonal: Any, like: Any) -> Any:
    if diagonal is None:
        return inner
    matrix = xp.where(eye_like(xp, diagonal), xp.astype(diagonal, like.dtype)[..., None, :], 0)
    return matrix if inner is None else inner + matrix


def times_columns(x: Any, factors: Any) -> Any:
    return x * factors[..., None, :]


# Products


def _as_matrices(g: Any, shapes: Shapes) -> Any:
    g = g[..., None] if len(shapes["b"]) == 1 else g
    return g[..., None, :] if len(shapes["a"]) == 1 else g


def _left_factor(xp: Any, g: Any, b: Any, shapes: Shapes) -> Any:
    g, b = _as_matrices(g, shapes), b[:, None] if b.ndim == 1 else b
    return xp.matmul(g, transposed(xp, b))


def _right_factor(xp: Any, g: Any, a: Any, shapes: Shapes) -> Any:
    g, a = _as_matrices(g, shapes), a[None, :] if a.ndim == 1 else a
    if (
        len(shapes["b"]) <= 2 < a.ndim and not backend_of(a).lazy
    ):  # one product, not a stack of them to add up
        rows = math.prod(a.shape[:-1])
        a, g = xp.reshape(a, (rows, a.shape[-1])), xp.reshape(g, (rows, g.shape[-1]))
    part = xp.matmul(transposed(xp, a), g)
    return part[..., 0] if len(shapes["b"]) == 1 else part


def _contracted(shapes: Shapes, axes: Any) -> tuple[list[int], list[int]]:
    first, second = len(shapes["a"]), len(shapes["b"])
    if not isinstance(axes, (tuple, list)):
        return list(range(first - axes, first)), list(range(axes))
    ours, theirs = (each if isinstance(each, (tuple, list)) else [each] for each in axes)
    return [axis % first for axis in ours], [axis % second for axis in theirs]


def _tensor_factor(xp: Any, g: Any, other: Any, own: list[int], its: list[int], first: bool) -> Any:
    free = [axis for axis in range(other.ndim) if axis not in its]
    start = g.ndim - len(free) if first else 0
    part = xp.tensordot(g, other, axes=(tuple(range(start, start + len(free))), tuple(free)))
    order = [axis for axis in range(part.ndim) if axis not in own] + [own[its.index(a)] for a in sorted(its)]
    return xp.permute_dims(part, tuple([order.index(axis) for axis in range(part.ndim)]))


def _by_vector(xp: Any, g: Any, other: Any, axis: int) -> Any:
    return xp.expand_dims(g, axis=axis) * other


def _cross(xp: Any, a: Any, b: Any, axis: int) -> Any:
    return xp.linalg.cross(*xp.broadcast_arrays(a, b), axis=axis)


def _diagonal(xp: Any, g: Any, shape: Shape, offset: int = 0) -> Any:
    """Element i of the diagonal is in row i if it lies above the main one, and else in column i."""
    spread = (
        resized(xp, g, -1, shape[-2])[..., None]
        if offset >= 0
        else resized(xp, g, -1, shape[-1])[..., None, :]
    )
    return xp.where(diagonal_mask(xp, shape[-2], shape[-1], g, offset), spread, 0)


def _trace(xp: Any, g: Any, shape: Shape, offset: int = 0) -> Any:
    return xp.where(diagonal_mask(xp, shape[-2], shape[-1], g, offset), g[..., None, None], 0)


@composite("linalg.matrix_power")
def _matrix_power(xp: Any, x: Any, n: int, /) -> Any:
    identity = xp.linalg.matrix_power(xp.stop_gradient(x), 0)  # which also checks the shape
    result, square = None, xp.linalg.inv(x) if n < 0 else x
    for place, bit in enumerate(reversed(f"{abs(n):b}")):
        square = xp.matmul(square, square) if place else square
        if bit == "1":
            result = square if result is None else xp.matmul(result, square)
    return identity if result is None else result * 1 if result is x else result


define("matmul linalg.matmul", "a b", a=_left_factor, b=_right_factor)
define(
    "tensordot linalg.tensordot",
    "a b axes",
    a=lambda xp, g, b, shapes, axes=2: _tensor_factor(xp, g, b, *_contracted(shapes, axes), True),
    b=lambda xp, g, a, shapes, axes=2: _tensor_factor(xp, g, a, *_contracted(shapes, axes)[::-1], False),
)
define(
    "vecdot linalg.vecdot",
    "a b axis",
    fuses=True,
    a=lambda xp, g, b, axis=-1: conj(xp, _by_vector(xp, g, b, axis)),
    b=lambda xp, g, a, axis=-1: _by_vector(xp, g, conj(xp, a), axis),
)
define("linalg.outer", "a b", a=lambda xp, g, b: xp.matmul(g, b), b=lambda xp, g, a: xp.matmul(a, g))
define(
    "linalg.cross",
    "a b axis",
    a=lambda xp, g, b, axis=-1: _cross(xp, b, g, axis),
    b=lambda xp, g, a, axis=-1: _cross(xp, g, a, axis),
)
define("linalg.diagonal", "x offset", views=True, x=_diagonal)
define("linalg.trace", "x offset dtype", x=_trace)


# Inverses and determinants


def _of_right_side(xp: Any, g: Any, a: Any, shapes: Shapes) -> Any:
    if len(shapes["b"]) == 1:
        return xp.linalg.solve(transposed(xp, a), g[..., None])[..., 0]
    return xp.linalg.solve(transposed(xp, a), g)


def _of_system(xp: Any, g: Any, a: Any, y: Any, shapes: Shapes) -> Any:
    g, y = (g[..., None], y[..., None]) if len(shapes["b"]) == 1 else (g, y)
    return -xp.matmul(xp.linalg.solve(transposed(xp, a), g), transposed(xp, y))


def _products_of_the_rest(xp: Any, x: Any) -> Any:
    """Return for each element the product of the others in its row, without dividing."""
    before, after = (xp.cumulative_prod(v, axis=-1, include_initial=True) for v in (x, xp.flip(x, axis=-1)))
    return before[..., :-1] * xp.flip(after[..., :-1], axis=-1)


def _by_svd(x: Any, step: Any = None) -> Any:
    """Return the matrix of cofactors, or its derivative along a step, in a way that holds at any rank."""
    xp = array_namespace(x, step)
    (u, s, vh), eye = xp.linalg.svd(x), eye_like(xp, x)
    if step is None:
        inner = with_diagonal(xp, None, _products_of_the_rest(xp, s), u)
    else:
        pairs = xp.where(eye, 0, _products_of_the_rest(xp, xp.where(eye, 1, s[..., None, :])))
        step = chain(xp, adjoint(xp, u), step, adjoint(xp, vh))
        diagonal = xp.sum(times_columns(pairs, xp.linalg.diagonal(step)), axis=-1)
        inner = with_diagonal(xp, -pairs * transposed(xp, step), diagonal, u)
    phase = xp.linalg.det(u) * xp.linalg.det(vh)
    return phase[..., None, None] * chain(xp, conj(xp, u), inner, conj(xp, vh))


def _cofactors(x: Any) -> Any:
    from ..custom import custom_vjp  # which imports the rules

    # The SVD has no derivative where singular values repeat. A Hessian is symmetric, so it is its own pull.
    cofactors = custom_vjp(_by_svd)
    cofactors.defvjp(lambda x: (cofactors(x), x), lambda x, g: (_by_svd(x, g),))
    return cofactors(x) if isinstance(x, Proxy) else _by_svd(x)  # JAX's forward mode refuses a custom pull.


def _may_hold(xp: Any, mask: Any) -> bool | None:
    """Whether any of a mask is true, or None if it cannot be read now."""
    try:
        return None if backend_of(mask).lazy else bool(xp.any(mask))
    except (TypeError, RuntimeError):  # under jax.jit or torch.vmap, or on the meta device
        return None


def _determinant(xp: Any, g: Any, x: Any, y: Any) -> Any:
    if 0 in x.shape:
        return None
    singular, g, y = (y == 0)[..., None, None], g[..., None, None], y[..., None, None]
    if _may_hold(xp, singular) is False:
        return xp.multiply(g, y) * transposed(xp, xp.linalg.inv(x))
    # Each formula gets a harmless matrix, with distinct singular values, where the other applies.
    steps = xp.astype(xp.arange(1, x.shape[-1] + 1, device=getattr(x, "device", None)), x.dtype)
    harmless = xp.where(eye_like(xp, x), steps, 0)
    regular = y * transposed(xp, xp.linalg.inv(xp.where(singular, harmless, x)))
    return xp.multiply(g, xp.where(singular, _cofactors(xp.where(singular, x, harmless)), regular))


def _log_determinant(xp: Any, g: list[Any], x: Any, y: Any) -> Any:
    of_sign, weight = g
    if of_sign is not None and is_complex(xp, x):
        turn = xp.astype(xp.imag(of_sign * y[0]), x.dtype) * 1j
        weight = turn if weight is None else turn + weight
    return None if weight is None else weight[..., None, None] * transposed(xp, xp.linalg.inv(x))


def _pseudo_inverse(xp: Any, g: Any, x: Any, y: Any) -> Any:
    gt, yh = transposed(xp, g), adjoint(xp, y)
    left = chain(xp, gt, y, yh)
    right = chain(xp, yh, y, gt)
    part = left - chain(xp, x, y, left) + right - chain(xp, right, y, x) - chain(xp, yh, conj(xp, g), yh)
    return conj(xp, part)


define("linalg.solve", "a b", a=_of_system, b=_of_right_side)
define("linalg.inv", "x", x=lambda xp, g, y: -chain(xp, transposed(xp, y), g, transposed(xp, y)))
define("linalg.det", "x", x=_determinant)
define("linalg.slogdet", "x", x=_log_determinant)
define("linalg.pinv", "x rtol", x=_pseudo_inverse, rtol=None)


# Distances


def _with_pairs(xp: Any, total: Any, chosen: Any, g: Any, y: Any, rows: Any, others: Any) -> Any:
    """Add the terms of some pairs, each from its own difference."""
    (*batch, n, m), columns = y.shape, rows.shape[-1]
    chosen, g, y = (xp.reshape(xp.broadcast_to(x, y.shape), (-1,)) for x in (chosen, g, y))
    flat, rows, others = (
        xp.reshape(xp.broadcast_to(x, (*batch, *x.shape[-2:])), (-1, columns)) for x in (total, rows, others)
    )
    (pairs,), step = xp.nonzero(chosen), max(1 << 20, math.prod(flat.shape)) // columns
    for start in range(0, pairs.shape[0], step):
        some = pairs[start : min(start + step, pairs.shape[0])]
        gaps = xp.gather(rows, some // m, 0) - xp.gather(others, some // (n * m) * m + some % m, 0)
        terms = xp.divide(gaps, xp.gather(y, some, 0)[:, None])
        flat = xp.scatter_into(flat, some // m, xp.multiply(terms, xp.gather(g, some, 0)[:, None]), 0, "add")
    return xp.reshape(flat, total.shape)


def _away_from(xp: Any, g: Any, y: Any, rows: Any, others: Any) -> Any:
    """Add up the unit vectors from ``others`` to each row, weighted. Rows that coincide add nothing."""
    if 0 in (*g.shape, *rows.shape):
        return None
    coarse = float(xp.finfo(y.dtype).eps)
    g, y, rows, others = (xp.widened(x) for x in (g, y, rows, others))
    centre = xp.stop_gradient(others)[..., :1, :]
    moved, apart = rows - centre, y != 0
    # The product below cancels for a pair that is far closer than it is to the centre.
    reach = xp.max(xp.abs(xp.stop_gradient(moved)), axis=-1, keepdims=True)
    close = apart & (y < reach * (float(xp.finfo(y.dtype).eps) / coarse / 256))
    direct = backend_of(close).data_dependent_shapes and _may_hold(xp, close)
    apart = apart & ~close if direct else apart
    weights = xp.where(apart, g, 0) / xp.where(apart, y, 1)
    total = xp.multiply(moved, xp.sum(weights, axis=-1, keepdims=True))
    total = total - xp.matmul(weights, others - centre)
    return _with_pairs(xp, total, close, g, y, rows, others) if direct else total


define(
    "distances",
    "a b",
    a=lambda xp, g, y, a, b: _away_from(xp, g, y, a, b),
    b=lambda xp, g, y, a, b: _away_from(xp, xp.matrix_transpose(g), xp.matrix_transpose(y), b, a),
)
