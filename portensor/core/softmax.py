"""Softmax, which both ``pt.nn`` and ``pt.random`` are built on."""

from __future__ import annotations

import math

from ..backends import Array, Axes, Mask, array_namespace
from ..base.shapes import check_expands, some_axes
from ..dispatch import ALWAYS, op


def masked_scores(x: Array, where: Mask | None) -> Array:
    """Return ``x`` with ``-inf`` where it is masked out."""
    if where is None:
        return x
    check_expands("where", where.shape, x.shape, "the shape of x")
    return array_namespace(x, where).where(where, x, -math.inf)


def below_maximum(x: Array, axes: tuple[int, ...], where: Mask | None = None) -> Array:
    """Return ``x`` less its maximum, and ``-inf`` where it is masked out."""
    xp, x = array_namespace(x), masked_scores(x, where)
    if 0 in x.shape:
        return x
    shifted = x - xp.max(xp.stop_gradient(x), axis=axes, keepdims=True)
    return shifted if where is None else xp.where(where, shifted, -math.inf)


def normalized_exp(x: Array, axis: Axes, where: Mask | None) -> Array:
    """The formula of `softmax`, for the bodies of other ops."""
    xp = array_namespace(x)
    axes = some_axes(axis, x.shape)
    terms = xp.exp(below_maximum(x, axes, where))
    total = xp.sum(terms, axis=axes, keepdims=True)
    if where is None:
        return terms * xp.reciprocal(total)
    return xp.where(where, terms * xp.reciprocal(xp.where(xp.equal(total, 0.0), 1.0, total)), 0.0)


@op("real", fuse_from=ALWAYS)
def softmax(x: Array, axis: Axes = -1, where: Mask | None = None) -> Array:
    """Compute ``exp(x) / sum(exp(x))`` without overflow.

    A slice that holds NaN or ``+inf``, or only ``-inf``, gives NaN.

    Parameters
    ----------
    x : array
        Real input.
    axis : int or tuple of int or None
        The axes that sum to 1.
    where : boolean array, optional
        The positions that take part. The others give 0 whatever they hold, even in a slice with none left.

    Examples
    --------
    >>> pt.nn.softmax(np.asarray([1000.0, 1000.0, np.nan]), where=[True, True, False])
    array([0.5, 0.5, 0. ])
    """
    return normalized_exp(x, axis, where)
