"""LU factorisation with partial pivoting, in the standard's terms.

It recurses on halves of the columns, so nearly all the work is in matrix products.
"""

from typing import Any

from ..ir.batching import broadcasting
from ..ir.primitive import Primitive
from .formulas import fitted
from .linalg import transposed
from .triangular import divided_on_the_right, with_nonzero_diagonal


def _rows(xp: Any, x: Any, order: Any) -> Any:
    return xp.gather(x, order if x.ndim == 2 else order[..., None], x.ndim - 2)


def _unit_lower(xp: Any, packed: Any) -> Any:
    rows, columns = xp.iota(packed, packed.shape[-2])[:, None], xp.iota(packed, packed.shape[-1])
    return xp.where(rows > columns, packed, xp.astype(rows == columns, packed.dtype))


def _packed(xp: Any, x: Any) -> tuple[Any, Any]:
    """Return the order of the rows, and both factors in one matrix."""
    rows = xp.iota(x, x.shape[-2])
    if 0 in x.shape or x.shape[-2] == 1:
        return xp.broadcast_to(rows, x.shape[:-1]), x
    if x.shape[-1] == 1:
        pivot = xp.argmax(xp.abs(x), axis=-2)
        order = xp.where(rows == 0, pivot, xp.where(rows == pivot, 0, rows))
        x = _rows(xp, x, order)
        top = x[..., :1, :]
        return order, xp.concat([top, x[..., 1:, :] / xp.where(top == 0, 1, top)], axis=-2)
    half = min(x.shape[-2:]) // 2
    first, left = _packed(xp, x[..., :half])
    right = _rows(xp, x[..., half:], first)
    corner, below, upper = left[..., :half, :], left[..., half:, :], right[..., :half, :]
    if half > 1:
        upper = xp.solve_triangular(corner, upper, True, True)
    second, rest = _packed(xp, right[..., half:, :] - xp.matmul(below, upper))
    order = xp.concat([first[..., :half], xp.gather(first[..., half:], second, x.ndim - 2)], axis=-1)
    blocks = [[corner, upper], [_rows(xp, below, second), rest]]
    return order, xp.concat([xp.concat(pair, axis=-1) for pair in blocks], axis=-2)


def lu(xp: Any, x: Any, /) -> tuple[Any, Any, Any]:
    """Return ``P``, ``L`` and ``U`` for each matrix, such that ``x = P @ L @ U``."""
    order, packed = _packed(xp, x)
    rank = min(x.shape[-2:])
    permutation = xp.astype(xp.iota(x, x.shape[-2])[:, None] == order[..., None, :], x.dtype)
    return permutation, _unit_lower(xp, packed[..., :rank]), xp.triu(packed[..., :rank, :])


def _lu_vjp(xp: Any, g: list[Any], y: Any) -> Any:
    """The pivots stay as they are. What lies beyond the square part follows from that part."""
    permutation, lower, upper = y
    rank = lower.shape[-1]
    if 0 in lower.shape or 0 in upper.shape:
        return None
    of_lower, of_upper = (
        xp.zeros_like(x) if part is None else part for part, x in zip(g[1:], y[1:], strict=True)
    )
    left, square, of_upper = transposed(xp, lower[..., :rank, :]), upper[..., :rank], xp.triu(of_upper)
    square = with_nonzero_diagonal(xp, square)  # as in the division
    inner = xp.matmul(left, of_lower[..., :rank, :]) - xp.matmul(of_upper, transposed(xp, upper))
    inner = xp.tril(inner, k=-1)
    if tall := lower.shape[-2] > rank:
        beyond = xp.matmul(transposed(xp, lower[..., rank:, :]), of_lower[..., rank:, :])
        inner = xp.concat([inner - xp.triu(beyond), of_lower[..., rank:, :]], axis=-2)
    inner = divided_on_the_right(xp, inner, transposed(xp, square), True)
    part = xp.solve_triangular(
        left, of_upper + fitted(xp, inner[..., :rank, :], -1, upper.shape[-1]), False, True
    )
    part = xp.concat([part, inner[..., rank:, :]], axis=-2) if tall else part
    return xp.matmul(xp.stop_gradient(permutation), part)


LU = Primitive("lu", "library", portable=lu, vjp=[_lu_vjp], batch=broadcasting)
