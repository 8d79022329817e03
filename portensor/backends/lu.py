"""LU factorisation with partial pivoting, in the standard's terms.

It recurses on halves of the columns, so nearly all the work is in matrix products.
"""

from typing import Any


def _rows(xp: Any, x: Any, order: Any) -> Any:
    return xp.gather(x, order if x.ndim == 2 else order[..., None], x.ndim - 2)


def _unit_lower(xp: Any, packed: Any) -> Any:
    rows, columns = xp.positions(packed, packed.shape[-2])[:, None], xp.positions(packed, packed.shape[-1])
    return xp.where(rows > columns, packed, xp.astype(rows == columns, packed.dtype))


def _packed(xp: Any, x: Any) -> tuple[Any, Any]:
    """Return the order of the rows, and both factors in one matrix."""
    rows = xp.positions(x, x.shape[-2])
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
    if half > 1:  # Backwards, the corner is upper triangular, so solve does not pivot again and lose digits.
        backwards = xp.flip(_unit_lower(xp, corner), axis=(-2, -1))
        upper = xp.flip(xp.linalg.solve(backwards, xp.flip(upper, axis=-2)), axis=-2)
    second, rest = _packed(xp, right[..., half:, :] - xp.matmul(below, upper))
    order = xp.concat([first[..., :half], xp.gather(first[..., half:], second, x.ndim - 2)], axis=-1)
    blocks = [[corner, upper], [_rows(xp, below, second), rest]]
    return order, xp.concat([xp.concat(pair, axis=-1) for pair in blocks], axis=-2)


def lu(xp: Any, x: Any, /) -> tuple[Any, Any, Any]:
    """Return ``P``, ``L`` and ``U`` for each matrix, such that ``x = P @ L @ U``."""
    order, packed = _packed(xp, x)
    rank = min(x.shape[-2:])
    permutation = xp.astype(xp.positions(x, x.shape[-2])[:, None] == order[..., None, :], x.dtype)
    return permutation, _unit_lower(xp, packed[..., :rank]), xp.triu(packed[..., :rank, :])
