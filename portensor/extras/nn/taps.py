"""Resampling along one axis: where each new element lies, and the old ones that it reads."""

from typing import Any

from ...backends import array_namespace
from ...backends.gathering import resized


def places(like: Any, count: int, step: int, start: int, unit: int) -> tuple[Any, Any]:
    """Return the quotient and the remainder of ``(start + i * step) / unit`` for ``i`` in ``range(count)``.

    Both are exact, where a float32 coordinate would be a whole element off on a long axis.
    """
    xp = array_namespace(like)
    i = xp.positions(like, count)
    scaled = i * step + start
    if count * step + start <= xp.iinfo(i.dtype).max:
        return scaled // unit, scaled % unit
    # The product has wrapped, but its small distance from an estimate is still right.
    estimate = xp.astype(xp.astype(i, xp.float32) * (step / unit), i.dtype)
    rest = scaled - estimate * unit
    return estimate + rest // unit, rest % unit


def tapped(x: Any, axis: int, indices: Any, weights: Any) -> Any:
    """Return ``sum(weights[t, i] * x[indices[t, i]] for t)`` along an axis. A weight of 0 reads nothing."""
    xp, (taps, count) = array_namespace(x), indices.shape
    inside = xp.clip(xp.reshape(indices, (taps * count,)), 0, x.shape[axis] - 1)
    picked = xp.reshape(
        xp.gather(x, inside, axis), (*resized(x.shape, axis, taps)[: axis + 1], count, *x.shape[axis + 1 :])
    )
    weights = xp.reshape(weights, (taps, count, *[1] * (x.ndim - axis - 1)))
    return xp.sum(xp.where(weights != 0, picked, 0) * weights, axis=axis)
