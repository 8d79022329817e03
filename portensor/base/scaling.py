"""Keeps sums of squares and products from overflowing or underflowing."""

from typing import Any

#: Scales stay within this factor of 1, so that they and their reciprocals are normal numbers.
SCALE_LIMIT = {32: 2.0**100, 64: 2.0**1000}
# Values of about this size are left exactly as they are.
_ORDINARY = 2.0**20


def rescaled(xp: Any, x: Any, axes: tuple[int, ...]) -> tuple[Any, Any]:
    """Return ``x * scale``, whose squares can be summed along some axes, and the scale, or None for 1.

    Where there is a wider dtype, a cast is enough, and takes no pass of its own.
    """
    wide = xp.widened(x)
    if wide.dtype != x.dtype or 0 in x.shape:
        return wide, None
    limit = SCALE_LIMIT[xp.finfo(x.dtype).bits]
    top = xp.max(xp.abs(xp.stop_gradient(x)), axis=axes, keepdims=True)
    extreme = (top > _ORDINARY) | ((top < 1 / _ORDINARY) & (top > 0))
    scale = xp.reciprocal(xp.where(extreme, xp.minimum(xp.maximum(top, 1 / limit), limit), 1.0))
    return x * scale, scale


def frame(xp: Any, low: Any, high: Any, least: float = 0) -> tuple[Any, Any]:
    """Return a shift and a scale, at most ``1 / least``, for the squares of ``(x - shift) * scale``.

    The point of the range that is nearest 0 takes a large mean off exactly, and the reach from there keeps
    the squares from overflowing or underflowing.
    """
    shift = xp.minimum(xp.maximum(low, 0.0), high)
    shift = xp.where(xp.isfinite(shift), shift, 0.0)
    limit = SCALE_LIMIT[xp.finfo(low.dtype).bits]
    reach = xp.maximum(xp.maximum(high - shift, shift - low), max(least, 1 / limit))
    # Ordinary values are left as they are, so that a mean of small integers is exact.
    ordinary = (reach < _ORDINARY) & (reach > 1 / _ORDINARY)
    return shift, xp.reciprocal(xp.where(ordinary, 1.0, xp.minimum(reach, limit)))


def root(xp: Any, squares: Any) -> Any:
    """Return a square root whose derivative at 0 is 0."""
    zero = xp.equal(squares, 0.0)
    return xp.where(zero, 0.0, xp.sqrt(xp.where(zero, 1.0, squares)))


def inverse_root(xp: Any, squares: Any) -> Any:
    """Return ``1 / sqrt(squares)``, but 0, with a derivative of 0, at 0."""
    zero = xp.equal(squares, 0.0)
    return xp.where(zero, 0.0, xp.reciprocal(xp.sqrt(xp.where(zero, 1.0, squares))))
