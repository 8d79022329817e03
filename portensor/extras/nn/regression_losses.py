"""Losses that measure the difference between a prediction and its target."""

from __future__ import annotations

from ...backends import Array, Operand, array_namespace
from ...dispatch import ALWAYS, op
from . import scalars
from .losses import Reduction, check_broadcast, reduced
from .parameters import cancelled, weighed


def _sizes(error: Array) -> Array:
    xp = array_namespace(error)
    sizes: Array = xp.where(xp.equal(error, 0.0), 0.0, xp.abs(error))  # JAX gives abs a slope of 1 at 0.
    return sizes


def _weighted(losses: Array, weight: Array | None, reduction: str) -> Array:
    """Reduce losses, of which a mean is the weighted mean."""
    return reduced(losses if weight is None else weighed(losses, weight), reduction, weight)


@op("real", fuse_from=ALWAYS)
def mse_loss(
    x: Array, target: Operand, reduction: Reduction = "mean", weight: Operand | None = None
) -> Array:
    """Compute the squared error, ``(x - target)**2``, and reduce it.

    Parameters
    ----------
    x : array
        Real predictions.
    target : array
        Broadcasts to the shape of ``x``. So ``(n,)`` beside ``(n, 1)`` is an error, not ``n * n`` losses.
    reduction : {"mean", "sum", "none"}
        A mean overflows only if one of its terms does.
    weight : array, optional
        Multiplies each loss, and broadcasts too. The mean divides by the total weight, and is 0 if that is 0.

    Examples
    --------
    >>> pt.nn.mse_loss(np.asarray([1.0, 5.0]), [0, 2])
    array(5.)
    """
    check_broadcast(x.shape, "x", target=target, weight=weight)
    squares: Array = array_namespace(x, target).square(cancelled(x - target, weight))
    return _weighted(squares, weight, reduction)


@op("real", fuse_from=ALWAYS)
def l1_loss(x: Array, target: Operand, reduction: Reduction = "mean", weight: Operand | None = None) -> Array:
    """Compute the absolute error, with the arguments of `mse_loss`. Where it is 0, so is the gradient.

    Examples
    --------
    >>> pt.nn.l1_loss(np.asarray([1.0, 5.0]), [0, 2])
    array(2.)
    """
    check_broadcast(x.shape, "x", target=target, weight=weight)
    error: Array = x - target
    return _weighted(_sizes(error), weight, reduction)


@op("real", fuse_from=ALWAYS)
def huber_loss(
    x: Array,
    target: Operand,
    reduction: Reduction = "mean",
    delta: float = 1.0,
    weight: Operand | None = None,
) -> Array:
    """Compute half the squared error up to an error of ``delta``, and go on from there in a straight line.

    ``delta`` is positive. The other arguments are those of `mse_loss`, except that, as in torch, the mean
    divides by the number of losses even when they are weighted.

    Examples
    --------
    >>> pt.nn.huber_loss(np.asarray([0.5, 3.0]), 0, reduction="none")
    array([0.125, 2.5  ])
    """
    check_broadcast(x.shape, "x", target=target, weight=weight)
    delta, error = scalars.positive(delta, "delta"), cancelled(x - target, weight)
    slope = array_namespace(error).clip(error, -delta, delta)
    losses: Array = (error - slope * 0.5) * slope
    return reduced(losses if weight is None else weighed(losses, weight), reduction)


@op("real", fuse_from=ALWAYS)
def smooth_l1_loss(x: Array, target: Operand, reduction: Reduction = "mean", beta: float = 1.0) -> Array:
    """Compute ``error**2 / (2 * beta)`` up to an error of ``beta``, and ``abs(error) - beta / 2`` beyond.

    This is `huber_loss` divided by its ``delta``. A ``beta`` of 0 gives `l1_loss`. The other arguments are
    those of `mse_loss`.

    Examples
    --------
    >>> pt.nn.smooth_l1_loss(np.asarray([1.0, 5.0]), 0, reduction="none", beta=2)
    array([0.25, 4.  ])
    """
    check_broadcast(x.shape, "x", target=target)
    xp, beta = array_namespace(x, target), scalars.not_negative(beta, "beta")
    error: Array = x - target
    if beta < float(xp.finfo(x.dtype).smallest_normal):
        return reduced(_sizes(error), reduction)
    near = xp.clip(error, -beta, beta)
    losses: Array = (error - near * 0.5) * (near / beta)
    return reduced(losses, reduction)
