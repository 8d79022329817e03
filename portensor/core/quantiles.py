"""Quantiles and the median."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any, Literal, NamedTuple, TypeAlias

from ..backends import Array, Axes, Unpromoted, array_namespace
from ..base.indices import laid_along
from ..base.shapes import some_axes
from ..base.slicing import span
from ..dispatch import beside, named, op

Method: TypeAlias = Literal["linear", "lower", "higher", "midpoint", "nearest"]
_ROUNDINGS = {"lower": "floor", "higher": "ceil", "nearest": "round"}


class _Lines(NamedTuple):
    """Slices as the lines along one axis of ``values``. The other fields keep that axis, with size 1."""

    values: Any
    axis: int
    #: The highest rank of a line.
    last: Any
    #: Where the result is NaN, or None for integers.
    undefined: Any


def _lines(x: Any, axes: tuple[int, ...], skipna: bool) -> _Lines:
    xp, kept = array_namespace(x), [each for each in range(x.ndim) if each not in axes]
    axis = axes[0] if len(axes) == 1 else len(kept)
    if len(axes) != 1:
        size = math.prod([x.shape[each] for each in axes])
        x = xp.reshape(xp.permute_dims(x, (*kept, *axes)), (*[x.shape[each] for each in kept], size))
    if not xp.isdtype(x.dtype, "real floating"):
        return _Lines(x, axis, x.shape[axis] - 1, None)
    if not skipna:
        return _Lines(x, axis, x.shape[axis] - 1, xp.any(xp.isnan(x), axis=axis, keepdims=True))
    count = xp.sum(xp.astype(~xp.isnan(x), xp.iota(x, 1).dtype), axis=axis, keepdims=True)
    return _Lines(x, axis, xp.where(count > 0, count - 1, count), xp.equal(count, 0))


def _selected(lines: _Lines, ranks: Any) -> Any:
    """Return the values of some ranks, but 0 where the result is NaN, which keeps that out of gradients."""
    xp = array_namespace(lines.values)
    found = xp.order_statistics(lines.values, ranks, lines.axis)
    return found if lines.undefined is None else xp.where(lines.undefined, 0.0, found)


def _halves(pairs: Any, axis: int) -> tuple[Any, Any]:
    count = pairs.shape[axis] // 2
    return pairs[span(axis, 0, count)], pairs[span(axis, count, 2 * count)]


def _midpoint(xp: Any, low: Any, high: Any) -> Any:
    total = low + high
    return xp.where(xp.isfinite(total), total * 0.5, low * 0.5 + high * 0.5)


def _interpolated(xp: Any, low: Any, high: Any, share: Any, limits: bool) -> Any:
    """Start from the nearer end, as NumPy does. With ``limits``, survive a gap that is not finite."""
    gap = high - low
    if limits:
        finite = xp.isfinite(gap)
        gap = xp.where(finite, gap, 0.0)
    near = xp.where(share < 0.5, low + gap * share, high - gap * (1 - share))
    if not limits:
        return near
    return xp.where(finite, near, low * (1 - share) + xp.where(share > 0, high, 0.0) * share)


def _reduced_shape(x: Any, axes: tuple[int, ...], keepdims: bool) -> tuple[int, ...]:
    return tuple([1 if each in axes else n for each, n in enumerate(x.shape) if keepdims or each not in axes])


def quantiles(
    x: Any, q: Any, axes: tuple[int, ...], keepdims: bool, skipna: bool, method: str, limits: bool = True
) -> Any:
    """The formula of `quantile`, for arrays that are not empty. ``q`` holds floats.

    Integers keep their dtype, so they need a method that does not interpolate. Without ``limits``, the result
    beside an infinity is NumPy's, which is often NaN.
    """
    xp, count, lines = array_namespace(x, q), math.prod(q.shape), _lines(x, axes, skipna)
    axis, rank, last = lines.axis, lines.values.ndim, lines.last
    slots = xp.iota(x, count if method in _ROUNDINGS else 2 * count)
    fractions = laid_along(xp, xp.gather(xp.reshape(q, (count,)), slots % count, 0), axis, rank)
    position = fractions * (float(last) if isinstance(last, int) else xp.astype(last, q.dtype))
    fixed, upper = xp.stop_gradient(position), laid_along(xp, slots >= count, axis, rank)
    if method in _ROUNDINGS:
        ranks = getattr(xp, _ROUNDINGS[method])(fixed)
    else:
        ranks = xp.where(
            upper, xp.ceil(fixed) if method == "midpoint" else xp.floor(fixed) + 1, xp.floor(fixed)
        )
    ranks = xp.astype(xp.where(ranks > 0, ranks, 0.0), slots.dtype)
    found = _selected(lines, xp.where((ranks > last) | (ranks < 0), last, ranks))
    if method == "midpoint":
        found = _midpoint(xp, *_halves(found, axis))
    elif method == "linear":
        share = xp.astype(_halves(position - xp.floor(fixed), axis)[0], x.dtype)
        found = _interpolated(xp, *_halves(found, axis), share, limits)
    if lines.undefined is not None:
        found = xp.where(lines.undefined, math.nan, found)
    return xp.reshape(xp.moveaxis(found, axis, 0), (*q.shape, *_reduced_shape(x, axes, keepdims)))


@op("real", fuse_from=1 << 8)
def _quantile(x: Array, q: Unpromoted, axis: Axes, keepdims: bool, skipna: bool, method: str) -> Array:
    xp, axes = array_namespace(x), some_axes(axis, x.shape)
    if method not in ("linear", "midpoint", *_ROUNDINGS):
        raise ValueError(f"method must be one of linear, midpoint, {', '.join(_ROUNDINGS)}, got {method!r}")
    q = xp.widened(q if q.dtype == getattr(xp, "float64", None) else xp.astype(q, xp.float32))
    if 0 in x.shape or 0 in q.shape:
        nothing = xp.sum(x, axis=axes, keepdims=keepdims) * math.nan
        result: Array = nothing + xp.astype(xp.reshape(q, (*q.shape, *[1] * nothing.ndim)), x.dtype)
    else:
        result = quantiles(x, q, axes, keepdims, skipna, method)
    return result


def _fractions(q: Any) -> Any:
    """Return ``q`` once it is seen to be from 0 to 1."""
    if isinstance(q, (list, tuple, range)):
        for each in q:
            _fractions(each)
    elif isinstance(q, Real):
        if not 0 <= float(q) <= 1:
            raise ValueError(f"q must be from 0 to 1, got {q}")
    elif not hasattr(q, "shape") or array_namespace(q).isdtype(q.dtype, "complex floating"):
        raise TypeError(f"q must be a real number, or a list or an array of them, got {q!r:.60}")
    else:
        return array_namespace(q).checked(q, (q >= 0) & (q <= 1), "q must be from 0 to 1")
    return q


@named
def quantile(
    x: Array,
    q: Unpromoted,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    skipna: bool = False,
    method: Method = "linear",
) -> Array:
    """Return the values below which some fractions of each slice lie, exactly, as ``numpy.quantile`` does.

    The quantile ``q`` of ``n`` sorted values is at position ``q * (n - 1)``. A slice that is empty or holds
    NaN gives NaN. Between a value and an infinity lies that infinity. Equal values share the gradient.

    Parameters
    ----------
    x : array
        Real input.
    q : float, or list or array of floats
        From 0 to 1. Its axes come first in the result, and its dtype does not affect the result's.
    axis : int or tuple of int, optional
        The axes to reduce; by default, all.
    keepdims : bool
    skipna : bool
        Whether NaNs are left out. A slice with no values gives NaN.
    method : {"linear", "lower", "higher", "midpoint", "nearest"}
        What a position between two values gives.

    Examples
    --------
    >>> pt.quantile(np.asarray([4.0, np.nan, 1.0, 2.0]), [0.25, 1], skipna=True)
    array([1.5, 4. ])
    """
    return _quantile(x, beside(x, _fractions(q)), axis, keepdims, skipna, method)


@op("real", fuse_from=1 << 8)
def median(x: Array, axis: Axes = None, keepdims: bool = False, *, skipna: bool = False) -> Array:
    """Return the middle value, or the mean of the two middle values, with the arguments of `quantile`.

    A slice that is empty gives NaN, and so does one that holds NaN unless ``skipna`` is set. Equal values
    share the gradient.

    Examples
    --------
    >>> pt.median(np.asarray([[1, 9, 2, 4]]), axis=1)
    array([3.])
    """
    xp, axes = array_namespace(x), some_axes(axis, x.shape)
    if 0 in x.shape or not axes:
        return xp.sum(x, axis=axes, keepdims=keepdims) * (math.nan if axes else 1.0)
    lines = _lines(x, axes, skipna)
    ranks = (laid_along(xp, xp.iota(x, 2), lines.axis, lines.values.ndim) + lines.last) // 2
    middle = _midpoint(xp, *_halves(_selected(lines, ranks), lines.axis))
    return xp.reshape(xp.where(lines.undefined, math.nan, middle), _reduced_shape(x, axes, keepdims))
