"""Solving with a triangular matrix, of which only one triangle is read."""

import math
from typing import Any

from ..backends.base import add_portable
from ..base.shapes import broadcast
from ..ir.batching import broadcasting
from ..ir.primitive import Primitive
from .linalg import adjoint, eye_like, transposed

# Up to this order, one general solve is quicker than more steps in Python.
_BLOCK = 128


def _back_substituted(xp: Any, a: Any, b: Any, unit: bool) -> Any:
    """Solve with an upper triangle, by halves, so that most of the work is in matrix products."""
    if (order := a.shape[-1]) > _BLOCK:
        half = order // 2
        last = _back_substituted(xp, a[..., half:, half:], b[..., half:, :], unit)
        rest = b[..., :half, :] - xp.matmul(a[..., :half, half:], last)
        return xp.concat([_back_substituted(xp, a[..., :half, :half], rest, unit), last], axis=-2)
    if order == 1:
        return b * 1.0 if unit else b / a
    # With zeros below the diagonal, a general solve exchanges no rows. It would raise at a zero pivot.
    rows = xp.iota(a, order)[:, None]
    diagonal, above = rows == xp.iota(a, order), rows <= xp.iota(a, order)
    replaced = diagonal if unit else diagonal & (a == 0)
    x = xp.linalg.solve(xp.where(replaced, 1, xp.where(above, a, 0)), b)
    if unit:
        return x
    return xp.where(xp.any(above & xp.any(replaced, axis=-2, keepdims=True), axis=-1)[..., None], math.nan, x)


def solve_triangular(xp: Any, a: Any, b: Any, lower: bool, unit: bool, /) -> Any:
    """Solve ``a @ x = b`` for stacks of matrices, which broadcast."""
    stack = broadcast(tuple(a.shape[:-2]), tuple(b.shape[:-2]))
    b = xp.broadcast_to(b, (*stack, *b.shape[-2:]))
    if 0 in b.shape:
        return b * 1.0
    a = xp.broadcast_to(a, (*stack, *a.shape[-2:]))
    if not lower:
        return _back_substituted(xp, a, b, unit)
    return xp.flip(_back_substituted(xp, xp.flip(a, axis=(-2, -1)), xp.flip(b, axis=-2), unit), axis=-2)


def divided_on_the_right(xp: Any, b: Any, a: Any, lower: bool, unit: bool = False) -> Any:
    """Solve ``x @ a = b``."""
    return transposed(xp, xp.solve_triangular(transposed(xp, a), transposed(xp, b), not lower, unit))


def cho_solve(xp: Any, c: Any, b: Any, lower: bool, /) -> Any:
    """Solve with a Cholesky factor and with its adjoint."""
    half = xp.solve_triangular(c if lower else adjoint(xp, c), b, True, False)
    return xp.solve_triangular(adjoint(xp, c) if lower else c, half, False, False)


def triangle(xp: Any, a: Any, lower: bool, unit: bool) -> Any:
    """Return the elements that a solve reads, with 0 for the others."""
    return xp.tril(a, k=-unit) if lower else xp.triu(a, k=int(unit))


def with_nonzero_diagonal(xp: Any, a: Any) -> Any:
    """Return a square matrix with 1 for each 0 on its diagonal."""
    return xp.where(eye_like(xp, a) & (a == 0), 1, a)


def _of_right_side(xp: Any, g: Any, a: Any, lower: bool, unit: bool) -> Any:
    return xp.solve_triangular(transposed(xp, a), g, not lower, unit)


def _of_matrix(xp: Any, g: Any, a: Any, y: Any, lower: bool, unit: bool) -> Any:
    return triangle(xp, xp.matmul(-_of_right_side(xp, g, a, lower, unit), transposed(xp, y)), lower, unit)


add_portable("cho_solve", cho_solve)
add_portable("divided_on_the_right", divided_on_the_right)
SOLVE_TRIANGULAR = Primitive(
    "solve_triangular",
    "library",
    "a b; lower unit",
    portable=solve_triangular,
    vjp=[_of_matrix, _of_right_side],
    batch=broadcasting,
)
