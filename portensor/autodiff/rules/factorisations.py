"""Derivatives of factorisations. Most are derived for the conjugates of our cotangents, as is usual."""

from typing import Any

from .linalg import adjoint, chain, diagonal_mask, eye_like, times_columns, transposed, with_diagonal
from .table import composite, conj, define, is_complex, resized


def _conjugates(xp: Any, g: list[Any]) -> list[Any]:
    return [None if each is None else conj(xp, each) for each in g]


def _hermitian_part(xp: Any, x: Any) -> Any:
    return (x + adjoint(xp, x)) * 0.5


def _off_diagonal_quotient(xp: Any, top: Any, values: Any) -> Any:
    """Divide element (i, j) by ``values[j] - values[i]``, and put 0 on the diagonal."""
    eye = eye_like(xp, top)
    return xp.where(eye, 0, top / xp.where(eye, 1, values[..., None, :] - values[..., :, None]))


def _cholesky(xp: Any, g: Any, y: Any, upper: bool = False) -> Any:
    """The matrix is taken to be Hermitian, and so is its gradient."""
    low, g = (adjoint(xp, y), transposed(xp, g)) if upper else (y, conj(xp, g))
    inner = xp.tril(xp.matmul(adjoint(xp, low), xp.tril(g)))
    inner = _hermitian_part(xp, xp.where(eye_like(xp, inner), inner * 0.5, inner))
    half = xp.linalg.solve(adjoint(xp, low), inner)
    return conj(xp, xp.linalg.solve(adjoint(xp, low), adjoint(xp, half)))


def _eigh(xp: Any, g: list[Any], y: Any) -> Any:
    (values, vectors), (of_values, of_vectors), inner = y, _conjugates(xp, g), None
    if of_vectors is not None:
        turned = xp.matmul(adjoint(xp, vectors), of_vectors)
        inner = _off_diagonal_quotient(xp, (turned - adjoint(xp, turned)) * 0.5, values)
    return conj(xp, chain(xp, vectors, with_diagonal(xp, inner, of_values, vectors), adjoint(xp, vectors)))


def _eig(xp: Any, g: list[Any], y: Any) -> Any:
    (values, vectors), (of_values, of_vectors), inner = y, _conjugates(xp, g), None
    vh = adjoint(xp, vectors)
    if of_vectors is not None:
        turned = xp.matmul(vh, of_vectors)
        # The vectors have length 1, so stretching one changes nothing.
        turned = turned - times_columns(xp.matmul(vh, vectors), xp.real(xp.linalg.diagonal(turned)))
        inner = _off_diagonal_quotient(xp, turned, conj(xp, values))
    return conj(xp, xp.linalg.solve(vh, xp.matmul(with_diagonal(xp, inner, of_values, vectors), vh)))


def _thin(xp: Any, basis: Any, g: Any, rank: int) -> tuple[Any, Any]:
    """Cut a basis and its cotangent to ``rank`` columns. The rest only turn so as to stay at right angles."""
    thin = basis[..., :rank]
    if g is None or basis.shape[-1] == rank:
        return thin, xp.zeros_like(thin) if g is None else g
    return thin, g[..., :rank] - chain(xp, basis[..., rank:], adjoint(xp, g[..., rank:]), thin)


def _tall_qr(xp: Any, q: Any, r: Any, of_q: Any, of_r: Any) -> Any:
    inner = xp.triu(xp.matmul(of_r, adjoint(xp, r)) - xp.matmul(adjoint(xp, q), of_q))
    inner = xp.where(eye_like(xp, inner), inner * 0.5, inner)
    return adjoint(xp, xp.linalg.solve(r, adjoint(xp, xp.matmul(q, inner + adjoint(xp, inner)) + of_q)))


def _qr(xp: Any, g: list[Any], y: Any) -> Any:
    (q, r), (of_q, of_r) = y, _conjugates(xp, g)
    rank = min(r.shape[-2:])
    (q, of_q), r = _thin(xp, q, of_q, rank), r[..., :rank, :]
    of_r = xp.zeros_like(r) if of_r is None else of_r[..., :rank, :]
    if r.shape[-1] == rank:
        return conj(xp, _tall_qr(xp, q, r, of_q, of_r))
    # The columns past the square part of a wide matrix are Q times those of R.
    of_q = of_q + chain(xp, q, r[..., rank:], adjoint(xp, of_r[..., rank:]))
    square = _tall_qr(xp, q, r[..., :rank], of_q, of_r[..., :rank])
    return conj(xp, xp.concat([square, xp.matmul(q, of_r[..., rank:])], axis=-1))


def _svd(xp: Any, g: list[Any], y: Any) -> Any:
    (u, s, vh), (of_u, of_s, of_vh) = y, _conjugates(xp, g)
    rank = s.shape[-1]
    if not rank:
        return None
    if of_u is None and of_vh is None:
        return conj(xp, xp.matmul(times_columns(u[..., :rank], of_s), vh[..., :rank, :]))
    u, of_u = _thin(xp, u, of_u, rank)
    vh, of_vh = (
        adjoint(xp, x)
        for x in _thin(xp, adjoint(xp, vh), None if of_vh is None else adjoint(xp, of_vh), rank)
    )
    left, right = xp.matmul(adjoint(xp, u), of_u), xp.matmul(vh, adjoint(xp, of_vh))
    turn_u, turn_v = left - adjoint(xp, left), right - adjoint(xp, right)
    inner = _off_diagonal_quotient(xp, times_columns(turn_u, s) + s[..., None] * turn_v, s * s)
    if is_complex(xp, u):  # the phase of each pair of vectors
        inner = with_diagonal(xp, inner, xp.linalg.diagonal(turn_u) / (s * 2), u)
    part = chain(xp, u, with_diagonal(xp, inner, of_s, u), vh)
    if u.shape[-2] > rank:
        part = part + xp.matmul(times_columns(of_u - xp.matmul(u, left), 1 / s), vh)
    if vh.shape[-1] > rank:
        part = part + xp.matmul(times_columns(u, 1 / s), of_vh - xp.matmul(adjoint(xp, right), vh))
    return conj(xp, part)


@composite("linalg.eigvals")
def _eigvals(xp: Any, x: Any, /) -> Any:
    return xp.linalg.eig(x)[0]  # A second factorisation might give them in another order.


define("linalg.cholesky", "x upper", x=_cholesky)
define("linalg.eigh", "x", x=_eigh)
define("linalg.eigvalsh", "x", x=lambda xp, g, x: _eigh(xp, [g, None], xp.linalg.eigh(x)))
define("linalg.eig", "x", x=_eig)
define("linalg.qr", "x mode", x=_qr)
define("linalg.svd", "x full_matrices", x=_svd)
define(
    "linalg.svdvals", "x", x=lambda xp, g, x: _svd(xp, [None, g, None], xp.linalg.svd(x, full_matrices=False))
)


def _lu(xp: Any, g: list[Any], y: Any) -> Any:
    """The pivots stay as they are. What lies beyond the square part follows from that part."""
    permutation, lower, upper = y
    rank = lower.shape[-1]
    if 0 in lower.shape or 0 in upper.shape:
        return None
    of_lower, of_upper = (
        xp.zeros_like(x) if part is None else part for part, x in zip(g[1:], y[1:], strict=True)
    )
    left, square, of_upper = transposed(xp, lower[..., :rank, :]), upper[..., :rank], xp.triu(of_upper)
    square = xp.where(diagonal_mask(xp, rank, rank, square) & (square == 0), 1, square)  # as in the division
    inner = xp.matmul(left, of_lower[..., :rank, :]) - xp.matmul(of_upper, transposed(xp, upper))
    inner = xp.tril(inner, k=-1)
    if tall := lower.shape[-2] > rank:
        beyond = xp.matmul(transposed(xp, lower[..., rank:, :]), of_lower[..., rank:, :])
        inner = xp.concat([inner - xp.triu(beyond), of_lower[..., rank:, :]], axis=-2)
    inner = transposed(xp, xp.linalg.solve(square, transposed(xp, inner)))
    part = xp.linalg.solve(left, of_upper + resized(xp, inner[..., :rank, :], -1, upper.shape[-1]))
    part = xp.concat([part, inner[..., rank:, :]], axis=-2) if tall else part
    return xp.matmul(xp.stop_gradient(permutation), part)


define("lu", "x", x=_lu)
