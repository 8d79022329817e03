"""Resampling along one axis: where each new element lies, and the old ones that it reads."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from ...backends import Shape, array_namespace
from ...base.indices import laid_along

# With more taps than this, one gather and a sum is quicker than a gather for each.
_FEW = 4


def places(like: Any, count: int, step: int, start: int, unit: int) -> tuple[Any, Any]:
    """Return the quotient and the remainder of ``(start + i * step) / unit`` for ``i`` in ``range(count)``.

    Both are exact, where a float32 coordinate would be a whole element off on a long axis.
    """
    xp = array_namespace(like)
    i = xp.iota(like, count)
    scaled = i * step + start
    if count * step + start <= xp.iinfo(i.dtype).max:
        return scaled // unit, scaled % unit
    # The product has wrapped, but its small distance from an estimate is still right.
    estimate = xp.astype(xp.astype(i, xp.float32) * (step / unit), i.dtype)
    rest = scaled - estimate * unit
    return estimate + rest // unit, rest % unit


def picked(x: Any, axis: int, indices: Any) -> Any:
    """Return the slices at some indices. One that lies beyond an end gives that end."""
    xp = array_namespace(x)
    return xp.gather(x, xp.clip(indices, 0, x.shape[axis] - 1), axis)


def tapped(x: Any, axis: int, first: Any, weights: Any) -> Any:
    """Return ``sum(weights[i, t] * x[first[i] + t] for t)`` along an axis. A weight of 0 reads nothing."""
    xp, (count, taps) = array_namespace(x), weights.shape

    def times(values: Any, weights: Any) -> Any:
        return xp.where(weights != 0, values, 0) * weights

    if taps <= _FEW:
        terms = [
            times(picked(x, axis, first + tap), laid_along(xp, weights[:, tap], axis, x.ndim))
            for tap in range(taps)
        ]
        return functools.reduce(operator.add, terms)
    values = picked(x, axis, xp.reshape(first[:, None] + xp.iota(x, taps), (count * taps,)))
    values = xp.reshape(values, (*x.shape[:axis], count, taps, *x.shape[axis + 1 :]))
    return xp.sum(times(values, weights[(..., *[None] * (x.ndim - axis - 1))]), axis=axis + 1)


def cheapest_first(axes: Sequence[int], old: Shape, new: Shape) -> list[int]:
    """Order some axes so that the last, which is read one element at a time, meets the least data."""
    shrinking = [axis for axis in axes if new[axis] < old[axis]]
    return [*shrinking, *(axis for axis in reversed(axes) if axis not in shrinking)]
