"""The relatives of softmax, which turn scores into probabilities."""

from __future__ import annotations

import math

from ...backends import Array, Axes, Mask, array_namespace
from ...base.shapes import some_axes
from ...core.softmax import below_maximum, masked_scores, normalized_exp
from ...core.statistics import log_sum_of_shifted
from ...dispatch import ALWAYS, op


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
    return normalized_exp(x * -1, axis, where)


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
    xp, axes, x = array_namespace(x), some_axes(axis, x.shape), masked_scores(x, where)
    if 0 in x.shape:
        return x * 1
    top = xp.maximum(xp.max(xp.stop_gradient(x), axis=axes, keepdims=True), 0.0)
    terms = xp.exp(x - top)
    result = terms * xp.reciprocal(xp.sum(terms, axis=axes, keepdims=True) + xp.exp(top * -1))
    return result if where is None else xp.where(where, result, 0.0)
