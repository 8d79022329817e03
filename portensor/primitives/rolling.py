"""Sums and means of the window around each element, at a cost that does not depend on its length."""

import math
from collections.abc import Sequence
from typing import Any

from ..base.indices import laid_along
from ..base.shapes import resized
from ..base.slicing import span
from ..base.types import Shape
from ..ir.batching import shifting
from ..ir.indexing_maps import whole_along
from ..ir.primitive import IndexingMap, Primitive


def clipped_reach(size: int, before: int, after: int) -> tuple[int, int]:
    """Return how far windows reach on each side, short of what lies outside the axis for all of them."""
    return min(before, size - 1), min(after, size - 1)


def mean_scale(window: int) -> float:
    """Return a power of two that keeps the sum of a window from overflowing."""
    return 2.0 ** -window.bit_length()


def _window_sums(xp: Any, x: Any, axis: int, before: int, after: int) -> Any:
    """Cut the axis into blocks as long as a window, which is then a suffix of one and a prefix of the next.

    This is the method of van Herk, Gil and Werman. Each sum adds the terms of its own window and no others.
    """
    size, window = x.shape[axis], before + after + 1
    blocks, inner = -(-size // window), axis + 1
    margins = [(0, 0)] * x.ndim
    margins[axis] = before, (blocks + 1) * window - before - size
    cut = xp.reshape(xp.padded(x, tuple(margins), 0), (*x.shape[:axis], blocks + 1, window, *x.shape[inner:]))
    suffixes = xp.flip(
        xp.cumulative_sum(xp.flip(cut[span(axis, 0, blocks)], axis=inner), axis=inner), axis=inner
    )
    prefixes = xp.cumulative_sum(cut[span(axis, 1, blocks + 1)], axis=inner)[span(inner, 0, window - 1)]
    sums = suffixes + xp.padded(prefixes, tuple([(int(each == inner), 0) for each in range(cut.ndim)]), 0)
    return xp.reshape(sums, resized(x.shape, axis, blocks * window))[span(axis, 0, size)]


def _lengths(xp: Any, x: Any, axis: int, before: int, after: int) -> Any:
    """Return how much of each window lies inside the axis."""
    places, (before, after) = xp.iota(x, x.shape[axis]), clipped_reach(x.shape[axis], before, after)
    left = x.shape[axis] - 1 - places
    lengths = xp.where(places < before, places, before) + xp.where(left < after, left, after) + 1
    return laid_along(xp, xp.astype(lengths, x.dtype), axis, x.ndim)


def _rolling(
    xp: Any, x: Any, axis: int, before: int, after: int, least: int, skipna: bool, mean: bool, /
) -> Any:
    values, (before, after) = xp.widened(x), clipped_reach(x.shape[axis], before, after)
    if skipna:
        missing = xp.isnan(x)
        counts = _window_sums(xp, xp.astype(~missing, values.dtype), axis, before, after)
        values = xp.where(missing, 0.0, values)
    else:
        counts = _lengths(xp, values, axis, before, after)
    scale = mean_scale(before + after + 1) if mean and values.dtype == x.dtype else 1.0
    sums = _window_sums(xp, values if scale == 1 else values * scale, axis, before, after)
    if mean:
        sums = sums / (xp.where(counts > 0, counts, 1.0) * scale)
    return xp.astype(xp.where(counts < float(least), math.nan, sums), x.dtype, copy=False)


def _rolling_vjp(
    xp: Any, g: Any, x: Any, axis: int, before: int, after: int, least: int, skipna: bool, mean: bool
) -> Any:
    """Each element gets the cotangents of the windows that it is in, which are its own window reversed."""
    if skipna:
        counts = xp.rolling(xp.astype(~xp.isnan(x), g.dtype), axis, before, after, 0, False, False)
    else:
        counts = _lengths(xp, g, axis, before, after)
    shares = g / xp.where(counts > 0, counts, 1.0) if mean else g
    total = xp.rolling(xp.where(counts < float(least), 0.0, shares), axis, after, before, 0, False, False)
    return xp.where(xp.isnan(x), 0.0, total) if skipna else total


def _maps(shapes: Sequence[Shape], result: Shape, axis: int, *rest: Any) -> list[IndexingMap]:
    return [whole_along(shapes[0], axis, len(result))]


#: The sum or the mean from ``before`` places before each element to ``after`` places after it, as far as the
#: axis goes. A window of fewer than ``least`` values gives NaN. ``x`` holds floats, and is not empty.
ROLLING = Primitive(
    "rolling",
    "other",
    "x; axis before after least skipna mean",
    portable=_rolling,
    shape=lambda shapes, *params: shapes[0],
    indexing=_maps,
    vjp=[_rolling_vjp],
    batch=shifting(0),
)
