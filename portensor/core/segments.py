"""Reductions over the slices that share an id."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ..backends import Array, Index, array_namespace
from ..base.indices import laid_along
from ..base.shapes import integer, one_axis
from ..dispatch import op
from .gather import checked
from .scatter import NATIVE_SIZE, combining
from .statistics import checked_correction


class _Segments(NamedTuple):
    """The checked ids of some data's slices, their number, the axis, and any NaNs to leave out."""

    ids: Index
    size: int
    axis: int
    missing: Any

    def reduced(self, reduce: str, values: Any, neutral: float = 0.0) -> Any:
        xp = array_namespace(values, self.ids)
        values = values if self.missing is None else xp.where(self.missing, neutral, values)
        return combining(
            lambda how, x: xp.scatter_reduce(x, self.ids, self.size, self.axis, how), reduce, values
        )

    def spread(self, reduced: Any) -> Any:
        """Give each slice the value of its segment."""
        return array_namespace(reduced, self.ids).gather(reduced, self.ids, self.axis)

    def slices(self, rank: int) -> Any:
        """Return how many slices each segment has."""
        xp = array_namespace(self.ids)
        return laid_along(
            xp, xp.scatter_reduce(xp.ones_like(self.ids), self.ids, self.size, 0, "add"), self.axis, rank
        )

    def counts(self, rank: int) -> Any:
        """Return how many values take part in each result."""
        if self.missing is None:
            return self.slices(rank)
        xp = array_namespace(self.missing, self.ids)
        dtype = xp.int32 if self.ids.shape[0] < 2**31 else self.ids.dtype
        return xp.scatter_reduce(xp.astype(~self.missing, dtype), self.ids, self.size, self.axis, "add")

    def unless_all_missing(self, result: Any, counts: Any = None) -> Any:
        """Put NaN where a segment has slices, but no values."""
        if self.missing is None:
            return result
        xp, counts = array_namespace(result), self.counts(result.ndim) if counts is None else counts
        return xp.where(xp.equal(counts, 0) & (self.slices(result.ndim) > 0), math.nan, result)


def _segments(data: Any, segment_ids: Index, num_segments: int, axis: int, skipna: bool) -> _Segments:
    xp, index, count = (
        array_namespace(data),
        one_axis(axis, data.shape),
        integer(num_segments, "num_segments"),
    )
    if tuple(segment_ids.shape) != (data.shape[index],):
        raise ValueError(
            f"segment_ids is {tuple(segment_ids.shape)}, but it needs one id for each of the "
            f"{data.shape[index]} slices along axis {axis} (data is {tuple(data.shape)})"
        )
    if count < 0:
        raise ValueError(f"num_segments must not be negative, got {count}")
    skips = skipna and xp.isdtype(data.dtype, ("real floating", "complex floating"))
    return _Segments(checked(segment_ids, count, False), count, index, xp.isnan(data) if skips else None)


@op("any", fuse_from=NATIVE_SIZE)
def segment_sum(
    data: Array, segment_ids: Index, num_segments: int, axis: int = 0, *, skipna: bool = False
) -> Array:
    """Add up the slices that have the same id.

    A segment with no slices gives 0, and a NaN spoils only its own segment. Integers keep their dtype.

    Parameters
    ----------
    data : array
    segment_ids : integer array
        One id for each slice, in any order. One outside ``range(num_segments)`` is an ``IndexError``.
    num_segments : int
        The size of ``axis`` in the result.
    axis : int
    skipna : bool
        Whether NaNs are left out. Where a segment holds nothing else, the sum is 0, and the other segment ops
        give NaN.

    Examples
    --------
    >>> pt.segment_sum(np.asarray([1.0, 2.0, 4.0]), [2, 0, 2], 3)
    array([2., 0., 5.])
    """
    result: Array = _segments(data, segment_ids, num_segments, axis, skipna).reduced("add", data)
    return result


def _mean(segments: _Segments, values: Any, counts: Any) -> Any:
    xp = array_namespace(values, segments.ids)
    sizes = xp.astype(xp.where(counts > 0, counts, xp.ones_like(counts)), values.dtype)
    # A power of two is exact, and keeps the sum from overflowing.
    scale = 2.0 ** -values.shape[segments.axis].bit_length()
    values = values if segments.missing is None else xp.where(segments.missing, 0.0, values)
    return xp.scaled_sums(values, segments.ids, segments.size, segments.axis, scale) / (sizes * scale)


@op("floating", fuse_from=NATIVE_SIZE)
def segment_mean(
    data: Array, segment_ids: Index, num_segments: int, axis: int = 0, *, skipna: bool = False
) -> Array:
    """Divide `segment_sum` by the number of values in each segment. A segment with no slices gives 0.

    Examples
    --------
    >>> pt.segment_mean(np.asarray([1.0, 2.0, 4.0, np.nan]), [2, 0, 2, 2], 3, skipna=True)
    array([2. , 0. , 2.5])
    """
    segments = _segments(data, segment_ids, num_segments, axis, skipna)
    counts = segments.counts(data.ndim)
    result: Array = segments.unless_all_missing(_mean(segments, data, counts), counts)
    return result


@op("real", fuse_from=NATIVE_SIZE)
def segment_var(
    data: Array,
    segment_ids: Index,
    num_segments: int,
    axis: int = 0,
    *,
    correction: float = 0,
    skipna: bool = False,
) -> Array:
    """Take the variance of each segment, as in `segment_sum`. A large mean costs no accuracy.

    It divides by the count less ``correction``. Where that is not positive, as in a segment with no slices,
    the result is NaN.

    Examples
    --------
    >>> pt.segment_var(np.asarray([1e9 + 1, 2.0, 1e9 + 3]), [2, 0, 2], 3)
    array([ 0., nan,  1.])
    """
    xp: Any = array_namespace(data)
    correction = checked_correction(correction)
    segments = _segments(data, segment_ids, num_segments, axis, skipna)
    counts, wide = segments.counts(data.ndim), xp.widened(data)
    fixed = xp.stop_gradient(data)
    centre = _mean(segments, fixed, counts)
    if wide.dtype == data.dtype:  # Rounding must not move the mean of equal values, which may be huge.
        low, high = segments.reduced("min", fixed, math.inf), segments.reduced("max", fixed, -math.inf)
        centre = xp.where(xp.equal(low, high), low, centre)
    deviations = wide - segments.spread(centre)
    deviations = deviations if segments.missing is None else xp.where(segments.missing, 0.0, deviations)
    # The mean of the deviations is what the rounding of the first mean left. Their squares are scaled by a
    # power of two, so that the sum overflows only if the variance does.
    shrink = 2.0 ** -(data.shape[segments.axis].bit_length() // 2 + 1)
    deviations, whole, counts = (
        deviations * shrink,
        segments._replace(missing=None),
        xp.astype(counts, wide.dtype),
    )
    total, squares = whole.reduced("add", deviations), whole.reduced("add", deviations * deviations)
    squares = xp.where(
        xp.isinf(squares), squares, squares - total * (total / xp.where(counts > 0, counts, 1.0))
    )
    squares = squares - xp.stop_gradient(xp.where(squares < 0, squares, 0.0))
    enough = counts > correction
    variance = squares / (xp.where(enough, counts - correction, 1.0) * shrink**2)
    result: Array = xp.astype(xp.where(enough, variance, math.nan), data.dtype, copy=False)
    return result


@op("ordered", fuse_from=NATIVE_SIZE)
def segment_min(
    data: Array, segment_ids: Index, num_segments: int, axis: int = 0, *, skipna: bool = False
) -> Array:
    """Take the minimum of each segment, as in `segment_sum`. An empty one gives the dtype's greatest value.

    Examples
    --------
    >>> pt.segment_min(np.asarray([1.0, 2.0, 4.0]), [2, 0, 2], 3)
    array([ 2., inf,  1.])
    """
    segments = _segments(data, segment_ids, num_segments, axis, skipna)
    result: Array = segments.unless_all_missing(segments.reduced("min", data, math.inf))
    return result


@op("ordered", fuse_from=NATIVE_SIZE)
def segment_max(
    data: Array, segment_ids: Index, num_segments: int, axis: int = 0, *, skipna: bool = False
) -> Array:
    """Take the maximum of each segment, as in `segment_sum`. An empty one gives the dtype's least value.

    Examples
    --------
    >>> pt.segment_max(np.asarray([1.0, 2.0, 4.0]), [2, 0, 2], 3)
    array([  2., -inf,   4.])
    """
    segments = _segments(data, segment_ids, num_segments, axis, skipna)
    result: Array = segments.unless_all_missing(segments.reduced("max", data, -math.inf))
    return result
