"""Activation functions."""

from __future__ import annotations

import math
from typing import Literal

from ...backends import Array, Axes, Mask, array_namespace
from ...backends.shapes import check_expands, some_axes
from ...core.statistics import log_sum_of_shifted
from ...dispatch import ALWAYS, op


def _below_maximum(x: Array, axes: tuple[int, ...], where: Mask | None) -> Array:
    """Return ``x`` less its maximum, and ``-inf`` where it is masked out."""
    xp = array_namespace(x)
    if where is not None:
        check_expands("where", where.shape, x.shape, "the shape of x")
        x = xp.where(where, x, -math.inf)
    if 0 in x.shape:
        return x
    shifted = x - xp.max(xp.stop_gradient(x), axis=axes, keepdims=True)
    return shifted if where is None else xp.where(where, shifted, -math.inf)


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
    xp = array_namespace(x)
    axes = some_axes(axis, x.shape)
    terms = xp.exp(_below_maximum(x, axes, where))
    total = xp.sum(terms, axis=axes, keepdims=True)
    if where is None:
        return terms * xp.reciprocal(total)
    return xp.where(where, terms * xp.reciprocal(xp.where(xp.equal(total, 0.0), 1.0, total)), 0.0)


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
    shifted = _below_maximum(x, axes, where)
    result = shifted - log_sum_of_shifted(shifted, axes)
    return result if where is None else xp.where(where, result, -math.inf)


@op("real", fuse_from=ALWAYS)
def gelu(x: Array, approximate: Literal["none", "tanh"] = "none") -> Array:
    """Compute the Gaussian error linear unit, ``x`` times the standard normal probability below ``x``.

    The negative tail keeps its relative accuracy, and ``-inf`` gives 0.

    Parameters
    ----------
    x : array
        Real input.
    approximate : {"none", "tanh"}
        With ``"tanh"``, compute ``x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))``.

    Examples
    --------
    >>> pt.nn.gelu(np.asarray([-10.0, 0.0, 1.0]))
    array([-7.61985302e-23,  0.00000000e+00,  8.41344746e-01])
    """
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', got {approximate!r}")
    xp = array_namespace(x)
    x = xp.maximum(-40.0, x)  # Both forms have underflowed by here, and -inf * 0 would be NaN.
    if approximate == "none":
        return x * 0.5 * xp.erfc(x * -math.sqrt(0.5))
    # (1 + tanh(u)) / 2 is the logistic function of 2u, which does not cancel.
    slope = math.sqrt(8 / math.pi)
    near = xp.minimum(40.0, x)  # An infinite cube would make the gradient NaN.
    logit = near * (near * near * (0.044715 * slope) + slope)
    negative = x < 0
    small = xp.exp(xp.where(negative, logit, logit * -1))
    return xp.where(negative, x * small, x) / (small + 1)
