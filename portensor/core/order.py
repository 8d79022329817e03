"""Ops that depend on the order of values."""

from __future__ import annotations

from ..backends import Array, array_namespace
from ..base.shapes import integer, one_axis
from ..dispatch import op


@op("ordered", fuse_from=1 << 9)
def top_k(x: Array, k: int, axis: int = -1, largest: bool = True) -> tuple[Array, Array]:
    """Return the ``k`` largest or smallest values along an axis, best first, and their indices.

    Ties go to the lowest index, and NaN ranks above everything.

    Examples
    --------
    >>> pt.top_k(np.asarray([2, 7, 7, 7]), 2)
    (array([7, 7]), array([1, 2]))
    """
    index, k = one_axis(axis, x.shape), integer(k, "k")
    if not 0 <= k <= x.shape[index]:
        raise ValueError(f"k must be from 0 to x.shape[{axis}], got {k} (x is {tuple(x.shape)})")
    values, indices = array_namespace(x).top_k(x, k, index, bool(largest))
    return values, indices


def _cumulative_extreme(name: str, x: Array, axis: int | None) -> Array:
    if axis is None and x.ndim != 1:
        raise ValueError(f"axis is needed unless x is 1-D, but x is {tuple(x.shape)}")
    xp, axis = array_namespace(x), one_axis(0 if axis is None else axis, x.shape)
    if x.dtype == xp.bool:
        return xp.astype(xp.cumulative_extreme(xp.astype(x, xp.uint8), name, axis), x.dtype)
    return xp.cumulative_extreme(x, name, axis)


@op("ordered")
def cumulative_max(x: Array, axis: int | None = None) -> Array:
    """Return the largest value so far along an axis. From a NaN on, the result is NaN.

    As in the standard's ``cumulative_sum``, ``axis`` is needed unless ``x`` is 1-D. The gradient goes to the
    latest of equal values.

    Examples
    --------
    >>> pt.cumulative_max(np.asarray([1, 3, 2, 4]))
    array([1, 3, 3, 4])
    """
    return _cumulative_extreme("maximum", x, axis)


@op("ordered")
def cumulative_min(x: Array, axis: int | None = None) -> Array:
    """Return the smallest value so far along an axis, as `cumulative_max` does the largest.

    Examples
    --------
    >>> pt.cumulative_min(np.asarray([3, 1, 2, 0]))
    array([3, 1, 1, 0])
    """
    return _cumulative_extreme("minimum", x, axis)
