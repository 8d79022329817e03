"""Reductions that need care to be accurate."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

from ..backends import Array, Axes, Operand, array_namespace
from ..base.scaling import inverse_root, rescaled
from ..base.shapes import check_expands, some_axes
from ..dispatch import ALWAYS, op
from .spread import count_of, spread_of


def log_sum_of_shifted(shifted: Array, axes: tuple[int, ...]) -> Array:
    """Return ``log(sum(exp(shifted)))``, keeping the axes, for values whose maximum is 0."""
    xp = array_namespace(shifted)
    terms = xp.exp(shifted)
    # The largest terms are exactly 1. Counted apart, they do not swallow the small ones.
    ones = xp.floor(terms)
    rest = xp.sum(terms - ones, axis=axes, keepdims=True)
    result: Array = xp.log1p(rest + (xp.sum(ones, axis=axes, keepdims=True) - 1))
    return result


@op("real", fuse_from=ALWAYS)
def logsumexp(x: Array, axis: Axes = None, keepdims: bool = False) -> Array:
    """Compute ``log(sum(exp(x)))`` without overflow or underflow.

    An empty slice, or one of all ``-inf``, gives ``-inf``. NaN passes through.

    Parameters
    ----------
    x : array
        Real input.
    axis : int or tuple of int, optional
        The axes to reduce; by default, all.
    keepdims : bool
        Whether the reduced axes stay, with size 1.

    Examples
    --------
    >>> pt.logsumexp(np.asarray([[1000.0, 1000.0], [0.0, -np.inf]]), axis=1)
    array([1000.69314718,    0.        ])
    """
    xp = array_namespace(x)
    axes = some_axes(axis, x.shape)
    if 0 in x.shape:
        return xp.log(xp.sum(x, axis=axes, keepdims=keepdims))
    top = xp.max(xp.stop_gradient(x), axis=axes, keepdims=True)
    shifted = xp.where(xp.equal(top, -math.inf), 0.0, x - top)  # A NaN here would spoil the gradient.
    result = xp.where(xp.isfinite(top), top + log_sum_of_shifted(shifted, axes), top)
    return result if keepdims else xp.squeeze(result, axis=axes)


def checked_correction(correction: float, name: str = "correction") -> float:
    """Return what a variance takes off its count, or raise."""
    if isinstance(correction, bool) or not isinstance(correction, Real):
        raise TypeError(f"{name} must be a real number, got {correction!r}")
    if not 0 <= correction < math.inf:
        raise ValueError(f"{name} must be finite and not negative, got {correction}")
    return float(correction)


def _variance(xp: Any, squares: Any, count: Any, correction: float) -> Any:
    """Divide by the degrees of freedom. Where there are none, the NaN does not reach a gradient."""
    if isinstance(count, float):
        return squares / (count - correction) if count > correction else xp.full_like(squares, math.nan)
    enough = count > correction
    return xp.where(enough, squares / xp.where(enough, count - correction, 1.0), math.nan)


def _reduced(result: Any, like: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    xp = array_namespace(like)
    result = xp.astype(result, like.dtype, copy=False)
    return result if keepdims else xp.squeeze(result, axis=axes)


@op("real", fuse_from=ALWAYS)
def moments(
    x: Array, axis: Axes = None, correction: float = 0, *, keepdims: bool = False, skipna: bool = False
) -> tuple[Array, Array]:
    """Return the mean and the variance. Neither a large mean nor extreme values cost accuracy.

    Parameters
    ----------
    x : array
        Real input.
    axis : int or tuple of int, optional
        The axes to reduce; by default, all.
    correction : float
        The variance divides by the count less this. If that is not positive, it is NaN.
    keepdims : bool
    skipna : bool
        Whether NaNs are left out. A slice with no values gives NaN.

    Examples
    --------
    >>> pt.moments(np.asarray([1e9 + 1, np.nan, 1e9 + 3]), skipna=True)
    (array(1.e+09), array(1.))
    """
    xp, axes, correction = array_namespace(x), some_axes(axis, x.shape), checked_correction(correction)
    if 0 in x.shape:
        nothing = xp.sum(x, axis=axes, keepdims=keepdims)
        return nothing * math.nan, nothing * math.nan
    _, shift, scale, mean, squares, count = spread_of(x, axes, ~xp.isnan(x) if skipna else None)
    mean = xp.where(count > 0, mean, math.nan) if skipna else mean
    variance = _variance(xp, squares, count, correction)
    if scale is not None:
        mean, variance = mean / scale, variance / scale / scale
    return _reduced(mean + shift, x, axes, keepdims), _reduced(variance, x, axes, keepdims)


@op("real", fuse_from=ALWAYS)
def standardize(x: Array, axis: Axes = 0, correction: float = 0, *, skipna: bool = False) -> Array:
    """Compute ``(x - mean) / sqrt(var)``, with the arguments of `moments`. A constant slice gives 0.

    With ``skipna``, a NaN stays where it is and does not spoil its slice.

    Examples
    --------
    >>> pt.standardize(np.asarray([[1.0, 5.0], [3.0, 5.0]]))
    array([[-1.,  0.],
           [ 1.,  0.]])
    """
    xp, axes, correction = array_namespace(x), some_axes(axis, x.shape), checked_correction(correction)
    if 0 in x.shape:
        return x * 1.0
    valid = ~xp.isnan(x) if skipna else None
    moved, _, _, mean, squares, count = spread_of(x, axes, valid)
    inverse = inverse_root(
        xp, xp.where(xp.equal(squares, 0.0), 0.0, _variance(xp, squares, count, correction))
    )
    result = xp.astype((moved - mean) * inverse, x.dtype, copy=False)
    return result if valid is None else xp.where(valid, result, math.nan)


def _laid_weights(weights: Any, x: Any, axis: Any, axes: tuple[int, ...]) -> Any:
    """Return weights that broadcast to ``x``, given those or ones with the shape of the reduced axes."""
    xp, named = (
        array_namespace(weights),
        [each % x.ndim for each in axis] if isinstance(axis, Sequence) else axes,
    )
    if weights.shape != x.shape and tuple(weights.shape) == tuple([x.shape[each] for each in named]):
        weights = xp.permute_dims(weights, tuple([named.index(each) for each in axes]))
        return xp.reshape(weights, tuple([n if each in axes else 1 for each, n in enumerate(x.shape)]))
    if weights.ndim not in (0, x.ndim):
        raise ValueError(
            f"weights is {tuple(weights.shape)}, but it needs the shape of the reduced axes, or the rank of "
            f"x (x is {tuple(x.shape)})"
        )
    check_expands("weights", weights.shape, x.shape, "the shape of x")
    return weights if weights.ndim else xp.reshape(weights, (1,) * x.ndim)


@op("real", fuse_from=ALWAYS)
def average(
    x: Array,
    axis: Axes = None,
    weights: Operand | None = None,
    *,
    keepdims: bool = False,
    skipna: bool = False,
) -> Array:
    """Compute ``sum(weights * x) / sum(weights)``, without overflow.

    Parameters
    ----------
    x : array
        Real input.
    axis : int or tuple of int, optional
        The axes to reduce; by default, all.
    weights : array, optional
        With the shape of the reduced axes, or with the rank of ``x``, to which it broadcasts. Weights that
        add up to 0 give NaN.
    keepdims : bool
    skipna : bool
        Whether the NaNs of ``x`` are left out, along with their weights.

    Examples
    --------
    >>> pt.average(np.asarray([[1.0, 2.0], [3.0, 7.0]]), axis=1, weights=[3, 1])
    array([1.25, 4.  ])
    """
    xp, axes = array_namespace(x), some_axes(axis, x.shape)
    weights = None if weights is None else _laid_weights(weights, x, axis, axes)
    if 0 in x.shape:
        return xp.sum(x, axis=axes, keepdims=keepdims) * math.nan
    values, valid = xp.widened(x), ~xp.isnan(x) if skipna else None
    values = values if valid is None else xp.where(valid, values, 0.0)
    if weights is None:
        count = count_of(values, axes, valid)
    else:
        weights, _ = rescaled(xp, weights if valid is None else xp.where(valid, weights, 0.0), axes)
        if weights.dtype == x.dtype:  # With the largest at 1 or more, small values do not underflow.
            weights = weights * 2.0**20
        repeats = math.prod([x.shape[each] // weights.shape[each] for each in axes])
        count = xp.sum(weights, axis=axes, keepdims=True) * float(repeats)
    empty = None if isinstance(count, float) else xp.equal(count, 0.0)
    count = count if empty is None else xp.where(empty, 1.0, count)

    def total(terms: Any) -> Any:
        return xp.sum(terms if weights is None else terms * weights, axis=axes, keepdims=True)

    plain = total(values)
    if values.dtype == x.dtype:  # A second sum in the same sweep stands in if the first overflows.
        fits = xp.isfinite(plain)
        result = xp.where(fits, plain, total(values * 2.0**-80)) / count
        result = xp.where(fits, result, result * 2.0**80)
    else:
        result = plain / count
    return _reduced(result if empty is None else xp.where(empty, math.nan, result), x, axes, keepdims)
