"""Histograms."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

from ..backends import Array, Unpromoted, array_namespace
from ..base.shapes import integer
from ..dispatch import ALWAYS, beside, named, op


def _widest(xp: Any, x: Any) -> Any:
    """Return a small array in the widest floats of its device."""
    if x.dtype == getattr(xp, "float64", None):
        return x
    return xp.astype(x, xp.widened(xp.astype(x, xp.float32)).dtype)


def _spaced(x: Array, count: int, low: Unpromoted | None = None, high: Unpromoted | None = None) -> Array:
    """Space edges as ``numpy.linspace`` does. They are NaN if the range is not finite, or is reversed."""
    xp: Any = array_namespace(x)
    if low is not None and high is not None:
        if low.shape or high.shape:
            raise ValueError(f"range must hold two scalars, got {tuple(low.shape)} and {tuple(high.shape)}")
        low, high = _widest(xp, low), _widest(xp, high)
    elif 0 in x.shape:
        low, high = xp.sum(x), xp.sum(x) + 1
    else:
        low, high = xp.min(x), xp.max(x)
    low = xp.where(xp.isfinite(low) & xp.isfinite(high) & (low <= high), low, math.nan)
    low, high = xp.where(low == high, low - 0.5, low), xp.where(low == high, high + 0.5, high)
    shrink = xp.where(xp.isfinite(high - low), xp.ones_like(low), 0.5)  # Halves cannot overflow.
    places = xp.iota(x, count + 1)
    edges = xp.astype(places, low.dtype) * ((high * shrink - low * shrink) / count) + low * shrink
    result: Array = xp.astype(xp.where(places == count, high, xp.minimum(edges / shrink, high)), x.dtype)
    return result


_spaced.__name__ = "histogram"  # which its errors start with
_even_edges = op("real", fuse_from=ALWAYS)(_spaced)


def _comparable(xp: Any, edges: Any, x: Any) -> Any:
    """Return the edges in the dtype in which values are compared with them."""
    if xp.isdtype(edges.dtype, "real floating"):
        floats = [x.dtype] if xp.isdtype(x.dtype, "real floating") else []
        bits = max([xp.finfo(dtype).bits for dtype in (edges.dtype, *floats)])
        return xp.astype(edges, xp.float64 if bits > 32 else xp.float32, copy=False)
    if edges.dtype == x.dtype and xp.isdtype(x.dtype, "signed integer"):
        return edges
    return xp.astype(edges, x.dtype) if x.dtype == getattr(xp, "float64", None) else _widest(xp, edges)


@op("ordered", fuse_from=ALWAYS)
def _histogram(
    x: Array, edges: Unpromoted, weights: Unpromoted | None = None, density: bool = False
) -> tuple[Array, Array]:
    xp = array_namespace(x)
    if edges.ndim != 1 or edges.shape[0] < 2:
        raise ValueError(
            f"bins must be a number, or a vector of two edges or more, but is {tuple(edges.shape)}"
        )
    if xp.isdtype(edges.dtype, "complex floating"):
        raise TypeError(f"expected real edges, got {edges.dtype}")
    if weights is not None and tuple(weights.shape) != tuple(x.shape):
        raise ValueError(f"weights is {tuple(weights.shape)}, but it needs the shape of x, {tuple(x.shape)}")
    one = xp.reshape(xp.iota(x, 1) + 1, ())
    terms = one if weights is None else weights
    if xp.isdtype(terms.dtype, ("bool", "integral")):
        terms = xp.astype(terms, one.dtype, copy=False)
    elif xp.isdtype(terms.dtype, "real floating") and xp.finfo(terms.dtype).bits < 32:
        terms = xp.astype(terms, xp.float32)
    bounds = _comparable(xp, edges, x)
    counts = xp.tally(terms, xp.stop_gradient(x), xp.stop_gradient(bounds))
    if density:
        bounds = _widest(xp, bounds)
        counts = counts if xp.isdtype(counts.dtype, "complex floating") else _widest(xp, counts)
        counts = counts / (bounds[1:] - bounds[:-1]) / xp.sum(counts)
    elif weights is not None and xp.isdtype(weights.dtype, "real floating"):
        counts = xp.astype(counts, weights.dtype, copy=False)
    return counts, xp.astype(edges, edges.dtype)


def _are_numbers(values: Any) -> bool:
    return isinstance(values, Sequence) and all(isinstance(each, Real) for each in values)


def _check_range(bounds: Any) -> None:
    if not isinstance(bounds, Sequence) or len(bounds) != 2:
        raise TypeError(f"range must be a pair of numbers, got {bounds!r:.60}")
    if _are_numbers(bounds) and not -math.inf < bounds[0] <= bounds[1] < math.inf:
        raise ValueError(f"range must be finite and in order, got {tuple(bounds)}")


@named
def histogram(
    x: Array,
    bins: Unpromoted = 10,
    range: Sequence[Any] | None = None,
    *,
    weights: Unpromoted | None = None,
    density: bool = False,
) -> tuple[Array, Array]:
    """Count the values in each bin, as ``numpy.histogram`` does. Return the counts and the edges.

    A bin includes its left edge, and the last bin its right edge too. NaN, and values outside the edges, are
    not counted. Gradients reach ``weights``, and with ``density`` the edges.

    Parameters
    ----------
    x : array
        Real input, of any shape.
    bins : int, or list or array of edges
        How many bins of equal width there are, or their edges, in order.
    range : pair of floats, optional
        The outer edges, for a number of bins. By default they are the minimum and the maximum of ``x``, which
        must be finite. On Dask, giving them saves a read.
    weights : array, optional
        With the shape of ``x``. Each value counts for its weight. Floats give the counts their dtype.
    density : bool
        Whether the counts are divided by their total and by the width of each bin, in the widest floats.

    Examples
    --------
    >>> pt.histogram(np.asarray([0.5, 1.0, 2.0, np.nan]), 2, range=(0, 2))
    (array([1, 2]), array([0., 1., 2.]))
    """
    if range is not None:
        _check_range(range)
    if isinstance(bins, (Real, str)) or getattr(bins, "shape", None) == ():
        if (count := integer(bins, "bins")) < 1:
            raise ValueError(f"bins must be at least 1, got {count}")
        low, high = range or (None, None)
        edges = _even_edges(x, count, beside(x, low), beside(x, high))
        if not _are_numbers(range):
            xp, message = (
                array_namespace(edges),
                "the range is not finite and in order; if x holds NaN, give range",
            )
            edges = xp.checked(edges, ~xp.isnan(edges), message)
        return _histogram(x, edges, weights, density)
    message = "the edges in bins must be in order"
    if getattr(bins, "ndim", None) == 1 and bins.shape[0] > 1:
        xp = array_namespace(bins)
        bins = xp.checked(bins, xp.all(bins[:-1] <= bins[1:]), message)
    elif _are_numbers(bins) and not all(a <= b for a, b in itertools.pairwise(bins)):
        raise ValueError(message)
    return _histogram(x, bins, weights, density)
