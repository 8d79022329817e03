"""Diagonals, inverses and determinants, of stacks of matrices."""

from collections.abc import Sequence
from typing import Any

from ..backends.base import Backend
from ..backends.registry import backend_of
from ..base.types import Shape
from ..ir.batching import broadcasting
from ..ir.primitive import Primitive, Rule
from .formulas import conj, fitted, is_complex


def on_matrices(name: str, signature: str, *vjp: Rule | None, **fields: Any) -> Primitive:
    """Define a function of ``linalg``. Its parameters are the function's keywords."""
    keywords = signature.partition(";")[2].split()

    def impl(backend: Backend, args: Sequence[Any], dtype: str, *params: Any) -> Any:
        given = {keyword: x for keyword, x in zip(keywords, params, strict=True) if x is not None}
        return getattr(backend.xp.linalg, name)(*args, **given)

    return Primitive(f"linalg.{name}", "library", signature, impl, vjp=vjp, batch=broadcasting, **fields)


def transposed(xp: Any, x: Any) -> Any:
    return xp.matrix_transpose(x)


def adjoint(xp: Any, x: Any) -> Any:
    return conj(xp, xp.matrix_transpose(x))


def chain(xp: Any, first: Any, *rest: Any) -> Any:
    """Multiply matrices. Of three, take first the pair that costs less, which may spare a huge square."""
    if len(rest) == 2:
        (p, q), (r, s) = first.shape[-2:], rest[1].shape[-2:]
        if q * s * (p + r) < p * r * (q + s):
            return xp.matmul(first, xp.matmul(*rest))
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


def _diagonal(xp: Any, g: Any, shape: Shape, offset: int) -> Any:
    """Element i of the diagonal is in row i if it lies above the main one, and else in column i."""
    spread = (
        fitted(xp, g, -1, shape[-2])[..., None] if offset >= 0 else fitted(xp, g, -1, shape[-1])[..., None, :]
    )
    return xp.where(diagonal_mask(xp, shape[-2], shape[-1], g, offset), spread, 0)


def _of_system(xp: Any, g: Any, a: Any, y: Any) -> Any:
    return -xp.matmul(xp.linalg.solve(transposed(xp, a), g), transposed(xp, y))


def _products_of_the_rest(xp: Any, x: Any) -> Any:
    """Return for each element the product of the others in its row, without dividing."""
    before, after = (xp.cumulative_prod(v, axis=-1, include_initial=True) for v in (x, xp.flip(x, axis=-1)))
    return before[..., :-1] * xp.flip(after[..., :-1], axis=-1)


def _by_svd(xp: Any, x: Any, step: Any = None) -> Any:
    """Return the matrix of cofactors, or its derivative along a step, in a way that holds at any rank."""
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


def may_hold(xp: Any, mask: Any) -> bool | None:
    """Whether any of a mask is true, or None if it cannot be read now."""
    try:
        return None if backend_of(mask).lazy else bool(xp.any(mask))
    except (TypeError, RuntimeError):  # under jax.jit or torch.vmap, or on the meta device
        return None


def _determinant(xp: Any, g: Any, x: Any, y: Any) -> Any:
    if 0 in x.shape:
        return None
    singular, g, y = (y == 0)[..., None, None], g[..., None, None], y[..., None, None]
    if may_hold(xp, singular) is False:
        return xp.multiply(g, y) * transposed(xp, xp.linalg.inv(x))
    # Each formula gets a harmless matrix, with distinct singular values, where the other applies.
    steps = xp.astype(xp.arange(1, x.shape[-1] + 1, device=getattr(x, "device", None)), x.dtype)
    harmless = xp.where(eye_like(xp, x), steps, 0)
    regular = y * transposed(xp, xp.linalg.inv(xp.where(singular, harmless, x)))
    return xp.multiply(g, xp.where(singular, xp.cofactors(xp.where(singular, x, harmless)), regular))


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


on_matrices("diagonal", "x; offset", _diagonal, linear=(0,))
#: Its right side is a stack of matrices too.
SOLVE = on_matrices("solve", "a b", _of_system, lambda xp, g, a: xp.linalg.solve(transposed(xp, a), g))
on_matrices("inv", "x", lambda xp, g, y: -chain(xp, transposed(xp, y), g, transposed(xp, y)))
on_matrices("det", "x", _determinant)
on_matrices("slogdet", "x", _log_determinant)
on_matrices("pinv", "x; rtol", _pseudo_inverse)
# The SVD has no derivative where singular values repeat. The Hessian of a determinant is symmetric, so the
# derivative of the cofactors along a cotangent is their VJP.
COFACTORS = Primitive(
    "cofactors", "library", portable=_by_svd, vjp=[lambda xp, g, x: _by_svd(xp, x, g)], batch=broadcasting
)
