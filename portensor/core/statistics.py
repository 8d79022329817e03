"""Reductions that need care to be accurate."""

from __future__ import annotations

import math

from ..backends import Array, Axes, array_namespace
from ..backends.shapes import some_axes
from ..dispatch import ALWAYS, op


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
