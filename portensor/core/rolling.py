"""Sums and means over a moving window."""

from __future__ import annotations

from ..backends import Array, array_namespace
from ..base.shapes import integer, one_axis
from ..dispatch import ALWAYS, op


def _rolling(
    x: Array, window: int, axis: int, center: bool, min_count: int | None, skipna: bool, mean: bool
) -> Array:
    axis, window = one_axis(axis, x.shape), integer(window, "window")
    if window < 1:
        raise ValueError(f"window must be at least 1, got {window}")
    least = window if min_count is None else integer(min_count, "min_count")
    if not 1 <= least <= window:
        raise ValueError(f"min_count must be from 1 to window, which is {window}, got {least}")
    if 0 in x.shape:
        return x * 1.0
    after = (window - 1) // 2 if center else 0
    result: Array = array_namespace(x).rolling(x, axis, window - 1 - after, after, least, bool(skipna), mean)
    return result


@op("real", fuse_from=ALWAYS)
def rolling_sum(
    x: Array,
    window: int,
    axis: int = 0,
    *,
    center: bool = False,
    min_count: int | None = None,
    skipna: bool = False,
) -> Array:
    """Add up the window that ends at each element. The result has the shape of ``x``.

    The cost does not grow with the window. Each sum adds only its own window's values, so a huge value, an
    infinity or a NaN has no effect on any other.

    Parameters
    ----------
    x : array
        Real input.
    window : int
        How many elements a window has. At the ends of the axis it is cut short.
    axis : int
    center : bool
        Whether each window is centred on its element. An even one has one more element before it than after,
        as in pandas and xarray.
    min_count : int, optional
        A window with fewer values than this gives NaN. By default it is ``window``.
    skipna : bool
        Whether NaNs are left out, of the count too. xarray's ``rolling(min_periods=n)`` is
        ``skipna=True, min_count=n``.

    Examples
    --------
    >>> pt.rolling_sum(np.asarray([1e30, 1.0, 2.0, 3.0]), 2)
    array([   nan, 1.e+30, 3.e+00, 5.e+00])
    """
    return _rolling(x, window, axis, center, min_count, skipna, False)


@op("real", fuse_from=ALWAYS)
def rolling_mean(
    x: Array,
    window: int,
    axis: int = 0,
    *,
    center: bool = False,
    min_count: int | None = None,
    skipna: bool = False,
) -> Array:
    """Divide `rolling_sum` by the number of values in each window, without overflow.

    Examples
    --------
    >>> pt.rolling_mean(np.asarray([1.0, 2.0, np.nan, 6.0]), 3, center=True, min_count=1, skipna=True)
    array([1.5, 1.5, 4. , 6. ])
    """
    return _rolling(x, window, axis, center, min_count, skipna, True)
