"""Least squares, with the solution of least norm where there are many."""

import math
from typing import Any

from ..base.shapes import broadcast
from ..ir.batching import broadcasting
from ..ir.primitive import Primitive
from .factorisations import singular_values_vjp
from .formulas import conj, is_complex, zeros
from .linalg import adjoint


def _squares(xp: Any, x: Any) -> Any:
    """Add up the squared sizes in each column."""
    return xp.sum(xp.real(x * xp.conj(x)) if is_complex(xp, x) else x * x, axis=-2)


def lstsq(xp: Any, a: Any, b: Any, rcond: float, /) -> tuple[Any, Any, Any, Any]:
    """Return the solutions, the squared residuals, the ranks and the singular values.

    The stacks broadcast, and every result has their common shape in front.
    """
    stack = broadcast(tuple(a.shape[:-2]), tuple(b.shape[:-2]))
    b, integer = xp.broadcast_to(b, (*stack, *b.shape[-2:])), xp.iota(a, 0)
    if 0 in (*stack, *a.shape[-2:]):
        residuals = _squares(xp, b)
        solution = zeros(xp, (*stack, a.shape[-1], b.shape[-1]), b)
        return (
            solution,
            residuals,
            zeros(xp, stack, integer),
            zeros(xp, (*stack, min(a.shape[-2:])), residuals),
        )
    finite = xp.all(xp.isfinite(a), axis=(-2, -1), keepdims=True)  # Some libraries would raise, or hang.
    u, values, vh = xp.linalg.svd(xp.where(finite, a, 0), full_matrices=False)
    values = xp.broadcast_to(xp.where(finite[..., 0], values, math.nan), (*stack, values.shape[-1]))
    kept = values > rcond * values[..., :1]
    along = xp.matmul(adjoint(xp, u), b) / xp.where(kept, values, 1.0)[..., None]
    solution = xp.where(finite, xp.matmul(adjoint(xp, vh), xp.where(kept[..., None], along, 0)), math.nan)
    rank = xp.sum(xp.astype(kept, integer.dtype), axis=-1)
    return solution, _squares(xp, b - xp.matmul(a, solution)), rank, values * 1.0


def _total(*terms: Any) -> Any:
    first, *rest = [each for each in terms if each is not None] or [None]
    return sum(rest, first)


def _conjugate_of_b(xp: Any, g: list[Any], inverse: Any, errors: Any) -> tuple[Any, Any]:
    """Return the parts of the cotangent of ``b`` from the solution and from the residuals, conjugated."""
    direct = None if g[0] is None else xp.matmul(adjoint(xp, inverse), conj(xp, g[0]))
    return direct, None if g[1] is None else errors * (2 * g[1][..., None, :])


def _of_b(xp: Any, g: list[Any], a: Any, b: Any, y: Any, rcond: float) -> Any:
    inverse = None if g[0] is None else adjoint(xp, a) if 0 in a.shape else xp.linalg.pinv(a, rtol=rcond)
    part = _total(*_conjugate_of_b(xp, g, inverse, None if g[1] is None else b - xp.matmul(a, y[0])))
    return None if part is None else conj(xp, part)


def _of_a(xp: Any, g: list[Any], a: Any, b: Any, y: Any, rcond: float) -> Any:
    """The rank stays as it is. The solution moves with the range of ``a``, and with its null space."""
    if 0 in a.shape:
        return None
    of_values = None if g[3] is None else singular_values_vjp(xp, g[3], a)
    if g[0] is None and g[1] is None:
        return of_values
    x, inverse = y[0], None if g[0] is None else xp.linalg.pinv(a, rtol=rcond)
    errors = b - xp.matmul(a, x)
    direct, squared = _conjugate_of_b(xp, g, inverse, errors)
    part = xp.matmul(_total(direct, squared), -adjoint(xp, x))
    if direct is not None:
        unseen = conj(xp, g[0]) - xp.matmul(adjoint(xp, a), direct)
        part = part + xp.matmul(errors, adjoint(xp, xp.matmul(inverse, direct)))
        part = part + xp.matmul(xp.matmul(adjoint(xp, inverse), x), adjoint(xp, unseen))
    return _total(conj(xp, part), of_values)


LSTSQ = Primitive("lstsq", "library", "a b; rcond", portable=lstsq, vjp=[_of_a, _of_b], batch=broadcasting)
