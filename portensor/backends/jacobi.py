"""The thin SVD and the pseudo-inverse by one-sided Jacobi rotations, for libraries that lack them."""

from contextlib import suppress
from typing import Any, NamedTuple

_SWEEPS = 16


class SVDResult(NamedTuple):
    U: Any
    S: Any
    Vh: Any


def _conj(xp: Any, x: Any) -> Any:
    return xp.conj(x) if xp.isdtype(x.dtype, "complex floating") else x


def _adjoint(xp: Any, x: Any) -> Any:
    return _conj(xp, xp.matrix_transpose(x))


def _squares(xp: Any, x: Any) -> Any:
    return xp.sum(xp.abs(x) ** 2, axis=-2, keepdims=True)


def _phase(xp: Any, x: Any) -> Any:
    return xp.where(x == 0, 1, x / xp.where(x == 0, 1.0, xp.abs(x)))


def _rotated(xp: Any, both: Any, rows: int, start: int) -> tuple[Any, Any]:
    """Make neighbouring columns orthogonal in their first rows, and exchange them, so that all pairs meet.

    Return also whether each pair was orthogonal already.
    """
    stop = both.shape[-1] - (both.shape[-1] - start) % 2
    p, q = both[..., start:stop:2], both[..., start + 1 : stop : 2]
    first, second = _squares(xp, p[..., :rows, :]), _squares(xp, q[..., :rows, :])
    inner = xp.sum(_conj(xp, p[..., :rows, :]) * q[..., :rows, :], axis=-2, keepdims=True)
    done = xp.abs(inner) <= xp.sqrt(first) * xp.sqrt(second) * (2 * float(xp.finfo(both.dtype).eps))
    gap = (second - first) / xp.where(done, 1.0, 2 * xp.abs(inner))
    tangent = xp.where(done, 0.0, _phase(xp, gap) / (xp.abs(gap) + xp.sqrt(1 + gap * gap)))
    cosine, q = 1 / xp.sqrt(1 + tangent * tangent), q * _conj(xp, _phase(xp, inner))
    pairs = xp.stack([(q + p * tangent) * cosine, (p - q * tangent) * cosine], axis=-1)
    pairs = xp.reshape(pairs, (*both.shape[:-1], stop - start))
    return xp.concat([both[..., :start], pairs, both[..., stop:]], axis=-1), done


def _normalised(xp: Any, x: Any) -> Any:
    """Scale orthogonal columns to length 1 by reflections, which also find a direction for a zero column."""
    rows, mirrors = xp.iota(x, x.shape[-2])[:, None], []
    for k in range(x.shape[-1]):
        column = xp.where(rows >= k, x[..., k : k + 1], 0)
        sign = _phase(xp, column[..., k : k + 1, :])
        column = column + xp.where(rows == k, sign * xp.sqrt(_squares(xp, column)), 0)
        size = _squares(xp, column)
        mirrors.append((column, _adjoint(xp, column) * (2 / xp.where(size == 0, 1.0, size))))
        x = x - column * xp.matmul(mirrors[-1][1], x)
    basis = xp.where(rows == xp.iota(x, x.shape[-1]), _phase(xp, x), 0)
    for column, row in reversed(mirrors):
        basis = basis - column * xp.matmul(row, basis)
    return basis


def svd(xp: Any, x: Any, /, *, full_matrices: bool = True) -> SVDResult:
    """Return the thin factors. Rotations make the columns orthogonal, and their lengths are the values."""
    *stack, rows, columns = x.shape
    if full_matrices and rows != columns:
        raise ValueError("svd: this library has none of its own, and ours needs full_matrices=False")
    if rows < columns:
        u, values, vh = svd(xp, _adjoint(xp, x), full_matrices=False)
        return SVDResult(_adjoint(xp, vh), values, _adjoint(xp, u))
    top = xp.max(xp.abs(x), axis=(-2, -1), keepdims=True)
    eye = xp.astype(xp.iota(x, columns)[:, None] == xp.iota(x, columns), x.dtype)
    both = xp.concat(
        [x / xp.where(top == 0, 1.0, top), xp.broadcast_to(eye, (*stack, columns, columns))], axis=-2
    )
    for _ in range(_SWEEPS if columns > 1 else 0):
        settled = []
        for turn in range(columns if columns > 2 else 1):
            both, done = _rotated(xp, both, rows, turn % 2)
            settled.append(done)
        with suppress(TypeError, ValueError):  # A lazy library takes every sweep.
            if xp.all(xp.concat(settled, axis=-1)):
                break
    values = xp.sqrt(_squares(xp, both[..., :rows, :]))
    order = xp.argsort(-values, axis=-1)
    both, values = (xp.gather(each, order, x.ndim - 1) for each in (both, values))
    return SVDResult(
        _normalised(xp, both[..., :rows, :]), (values * top)[..., 0, :], _adjoint(xp, both[..., rows:, :])
    )


def pinv(xp: Any, x: Any, /, *, rtol: Any = None) -> Any:
    """Return the pseudo-inverse, without the singular values up to ``rtol`` times the largest."""
    u, values, vh = xp.linalg.svd(x, full_matrices=False)
    rtol = max(x.shape[-2:]) * float(xp.finfo(x.dtype).eps) if rtol is None else rtol
    kept = values > (values[..., 0] * rtol)[..., None]
    inverses = xp.where(kept, 1 / xp.where(kept, values, 1.0), 0.0)
    return xp.matmul(_adjoint(xp, vh) * inverses[..., None, :], _adjoint(xp, u))
