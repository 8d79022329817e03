"""Factorisations. Most of their VJPs are derived for the conjugates of our cotangents, as is usual.

Where values repeat or are 0, their vectors have no derivative, and the formulas divide by 0. That must not
spoil a loss that does not use those vectors. So such a divisor becomes 1 if their cotangents are all 0, and
only then: a numerator can also be 0 by cancellation, and its limit is then unknown.
"""

import math
from typing import Any

from ..backends.registry import Proxy
from .formulas import conj, fitted, is_complex
from .linalg import adjoint, chain, eye_like, on_matrices, times_columns, transposed, with_diagonal
from .triangular import divided_on_the_right, with_nonzero_diagonal


def _conjugates(xp: Any, g: list[Any]) -> list[Any]:
    return [None if each is None else conj(xp, each) for each in g]


def _hermitian_part(xp: Any, x: Any) -> Any:
    return (x + adjoint(xp, x)) * 0.5


def _zero_columns(xp: Any, g: Any) -> Any:
    return xp.all(g == 0, axis=-2)


def _unused_pairs(xp: Any, unused: Any, of_values: Any) -> Any:
    """Mark the pairs of unused vectors whose values the loss treats alike, so that any basis will do."""
    pairs = unused[..., None, :] & unused[..., :, None]
    return pairs if of_values is None else pairs & (of_values[..., None, :] == of_values[..., :, None])


def _off_diagonal_quotient(xp: Any, top: Any, values: Any, unused: Any) -> Any:
    """Divide element (i, j) by ``values[j] - values[i]``. The diagonal and unused equal pairs give 0."""
    gaps = values[..., None, :] - values[..., :, None]
    skipped = eye_like(xp, top) | (unused & (gaps == 0))
    return xp.where(skipped, 0, top / xp.where(skipped, 1, gaps))


def _repeated(xp: Any, values: Any) -> Any:
    return xp.any((values[..., None, :] == values[..., :, None]) & ~eye_like(xp, values), axis=-1)


def _without_derivative(xp: Any, g: Any, marked: Any) -> Any:
    """Return a cotangent whose marked elements have an infinite derivative, unless they are constants.

    The cotangent of ``sum(values**2)`` is 0 at a value of 0, so in a second derivative its vectors would pass
    for unused, and the result would be finite but wrong.
    """
    return g + xp.where(marked, xp.sqrt(xp.where(marked, g - xp.stop_gradient(g), 1)), 0)


def _cholesky(xp: Any, g: Any, y: Any, upper: bool | None) -> Any:
    """The matrix is taken to be Hermitian, and so is its gradient."""
    low, g = (adjoint(xp, y), transposed(xp, g)) if upper else (y, conj(xp, g))
    inner = xp.tril(xp.matmul(adjoint(xp, low), xp.tril(g)))
    inner = _hermitian_part(xp, xp.where(eye_like(xp, inner), inner * 0.5, inner))
    half = xp.solve_triangular(adjoint(xp, low), inner, False, False)
    return conj(xp, divided_on_the_right(xp, half, low, True))


def _eigh(xp: Any, g: list[Any], y: Any) -> Any:
    (values, vectors), (of_values, of_vectors), inner = y, _conjugates(xp, g), None
    if isinstance(of_values, Proxy):
        of_values = _without_derivative(xp, of_values, _repeated(xp, values))
    if of_vectors is not None:
        turned = xp.matmul(adjoint(xp, vectors), of_vectors)
        unused = _unused_pairs(xp, _zero_columns(xp, of_vectors), of_values)
        inner = _off_diagonal_quotient(xp, (turned - adjoint(xp, turned)) * 0.5, values, unused)
    return conj(xp, chain(xp, vectors, with_diagonal(xp, inner, of_values, vectors), adjoint(xp, vectors)))


def _eig(xp: Any, g: list[Any], y: Any) -> Any:
    (values, vectors), (of_values, of_vectors), inner = y, _conjugates(xp, g), None
    vh = adjoint(xp, vectors)
    if isinstance(of_values, Proxy):
        of_values = _without_derivative(xp, of_values, _repeated(xp, values))
    if of_vectors is not None:
        turned = xp.matmul(vh, of_vectors)
        # The vectors have length 1, so stretching one changes nothing.
        turned = turned - times_columns(xp.matmul(vh, vectors), xp.real(xp.linalg.diagonal(turned)))
        unused = _unused_pairs(xp, _zero_columns(xp, of_vectors), of_values)
        inner = _off_diagonal_quotient(xp, turned, conj(xp, values), unused)
    return conj(xp, xp.linalg.solve(vh, xp.matmul(with_diagonal(xp, inner, of_values, vectors), vh)))


def _thin(xp: Any, basis: Any, g: Any, rank: int) -> tuple[Any, Any]:
    """Cut a basis and its cotangent to ``rank`` columns. The rest only turn so as to stay at right angles."""
    thin = basis[..., :rank]
    if g is None or basis.shape[-1] == rank:
        return thin, xp.zeros_like(thin) if g is None else g
    return thin, g[..., :rank] - chain(xp, basis[..., rank:], adjoint(xp, g[..., rank:]), thin)


def _qr(xp: Any, g: list[Any], y: Any) -> Any:
    """The gradient is ``Q @ of_r``, and a term for the turning of Q, which alone divides by R."""
    (q, r), (of_q, of_r) = y, _conjugates(xp, g)
    rank = min(r.shape[-2:])
    if not rank:
        return None
    (q, of_q), r = _thin(xp, q, of_q, rank), r[..., :rank, :]
    of_r = xp.zeros_like(r) if of_r is None else xp.triu(of_r[..., :rank, :])
    square, eye = r[..., :rank], eye_like(xp, q)
    dependent = xp.linalg.diagonal(square) == 0
    if q.shape[-2] == rank and not is_complex(xp, q):  # The other columns leave the last no way to turn.
        dependent = dependent & ~eye[-1, :]
    used = ~(_zero_columns(xp, of_q) & _zero_columns(xp, transposed(xp, of_r)))
    # A column of Q is found from those before it, so it needs their pivots as well as its own.
    broken = xp.any(xp.triu(dependent[..., :, None] & used[..., None, :]), axis=(-2, -1), keepdims=True)
    if isinstance(of_r, Proxy):
        of_r = _without_derivative(xp, of_r, dependent[..., None])
    along = xp.matmul(adjoint(xp, q), of_q)
    inner = xp.matmul(of_r, adjoint(xp, r)) - along
    inner = xp.tril(adjoint(xp, inner) - inner)
    turn = of_q + xp.matmul(q, xp.where(eye, inner * 0.5, inner) - along)
    turn = divided_on_the_right(xp, turn, adjoint(xp, with_nonzero_diagonal(xp, square)), True)
    part = xp.matmul(q, of_r) + fitted(xp, turn, -1, r.shape[-1])
    return conj(xp, xp.where(broken, math.nan, part))


def _svd(xp: Any, g: list[Any], y: Any) -> Any:
    (u, s, vh), (of_u, of_s, of_vh) = y, _conjugates(xp, g)
    rank = s.shape[-1]
    if not rank:
        return None
    if isinstance(of_s, Proxy):
        divides = u.shape[-2] != vh.shape[-1] or is_complex(xp, u)  # by the values, besides their gaps
        of_s = _without_derivative(xp, of_s, _repeated(xp, s) | (s == 0) if divides else _repeated(xp, s))
    if of_u is None and of_vh is None:
        return conj(xp, xp.matmul(times_columns(u[..., :rank], of_s), vh[..., :rank, :]))
    u, of_u = _thin(xp, u, of_u, rank)
    vh, of_vh = (
        adjoint(xp, x)
        for x in _thin(xp, adjoint(xp, vh), None if of_vh is None else adjoint(xp, of_vh), rank)
    )
    left, right = xp.matmul(adjoint(xp, u), of_u), xp.matmul(vh, adjoint(xp, of_vh))
    turn_u, turn_v = left - adjoint(xp, left), right - adjoint(xp, right)
    unused = _zero_columns(xp, of_u) & _zero_columns(xp, transposed(xp, of_vh))
    if of_s is not None:  # A singular value has a kink at 0.
        unused = unused & ((s != 0) | (of_s == 0))
    # s[j]**2 - s[i]**2 is divided by in two steps, as the squares could overflow or underflow.
    pairs, sums = _unused_pairs(xp, unused, of_s), s[..., None, :] + s[..., :, None]
    sums = xp.where((pairs | eye_like(xp, s)) & (sums == 0), 1, sums)
    inner = turn_u * (s[..., None, :] / sums) + (s[..., None] / sums) * turn_v
    inner, divisors = _off_diagonal_quotient(xp, inner, s, pairs), xp.where(unused & (s == 0), 1, s)
    if is_complex(xp, u):  # the phase of each pair of vectors
        inner = with_diagonal(xp, inner, xp.linalg.diagonal(turn_u) / (divisors * 2), u)
    part = chain(xp, u, with_diagonal(xp, inner, of_s, u), vh)
    if u.shape[-2] > rank:
        part = part + xp.matmul((of_u - xp.matmul(u, left)) / divisors[..., None, :], vh)
    if vh.shape[-1] > rank:
        part = part + xp.matmul(u, (of_vh - xp.matmul(adjoint(xp, right), vh)) / divisors[..., None])
    return conj(xp, part)


def singular_values_vjp(xp: Any, g: Any, x: Any) -> Any:
    return _svd(xp, [None, g, None], xp.linalg.svd(x, full_matrices=False))


on_matrices("cholesky", "x; upper", _cholesky)
on_matrices("eigh", "x", _eigh)
on_matrices("eigvalsh", "x", lambda xp, g, x: _eigh(xp, [g, None], xp.linalg.eigh(x)))
on_matrices("eig", "x", _eig)
on_matrices("qr", "x; mode", _qr)
on_matrices("svd", "x; full_matrices", _svd)
on_matrices("svdvals", "x", singular_values_vjp)
