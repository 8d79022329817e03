"""Softmax and its relatives, which turn scores into probabilities."""

from __future__ import annotations

import math

from ...backends import Array, Axes, Mask, array_namespace
from ...backends.shapes import check_expands, some_axes
from ...core.statistics import log_sum_of_shifted
from ...dispatch import ALWAYS, op


def _masked(x: Array, where: Mask | None) -> Array:
    if where is None:
        return x
    check_expands("where", where.shape, x.shape, "the shape of x")
    return array_namespace(x, where).where(where, x, -math.inf)


def below_maximum(x: Array, axes: tuple[int, ...], where: Mask | None = None) -> Array:
    """Return ``x`` less its maximum, and ``-inf`` where it is masked out."""
    xp, x = array_namespace(x), _masked(x, where)
    if 0 in x.shape:
        return x
    shifted = x - xp.max(xp.stop_gradient(x), axis=axes, keepdims=True)
    return shifted if where is None else xp.where(where, shifted, -math.inf)


def _softmax(x: Array, axis: Axes, where: Mask | None) -> Array:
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
    return _softmax(x, axis, where)


@op("real", fuse_from=ALWAYS)
def log_softmax(x: Array, axis: Axes = -1, where: Mask | None = None) -> Array:
    """Compute ``log(softmax(x))``, accurately where the probability is near 0 or near 1.

    The arguments are those of `softmax`. Positions that ``where`` leaves out give ``-inf``.

    Examples
    --------
    >>> pt.nn.log_softmax(np.asarray([0.0, -50.0]))
    array([-1.92874985e-22, -5.00000000e+01])
    """
    xp = array_namespace(x)
    axes = some_axes(axis, x.shape)
    shifted = below_maximum(x, axes, where)
    result = shifted - log_sum_of_shifted(shifted, axes)
    return result if where is None else xp.where(where, result, -math.inf)


@op("real", fuse_from=ALWAYS)
def softmin(x: Array, axis: Axes = -1, where: Mask | None = None) -> Array:
    """Compute ``softmax(-x)``, with the arguments of `softmax`.

    Examples
    --------
    >>> pt.nn.softmin(np.asarray([-1000.0, -1000.0, np.inf]))
    array([0.5, 0.5, 0. ])
    """
    return _softmax(x * -1, axis, where)


@op("real", fuse_from=ALWAYS)
def quiet_softmax(x: Array, axis: Axes = -1, where: Mask | None = None) -> Array:
    """Compute ``exp(x) / (1 + sum(exp(x)))`` without overflow, with the arguments of `softmax`.

    A slice of very negative scores gives nearly 0 everywhere, and one of only ``-inf`` gives 0.

    Examples
    --------
    >>> pt.nn.quiet_softmax(np.asarray([[0.0, 0.0, 0.0], [1000.0, 1000.0, -np.inf]]))
    array([[0.25, 0.25, 0.25],
           [0.5 , 0.5 , 0.  ]])
    """
    xp, axes, x = array_namespace(x), some_axes(axis, x.shape), _masked(x, where)
    if 0 in x.shape:
        return x * 1
    top = xp.maximum(xp.max(xp.stop_gradient(x), axis=axes, keepdims=True), 0.0)
    terms = xp.exp(x - top)
    result = terms * xp.reciprocal(xp.sum(terms, axis=axes, keepdims=True) + xp.exp(top * -1))
    return result if where is None else xp.where(where, result, 0.0)
