"""Losses of scores and probabilities, and the reductions that all losses share."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple, TypeAlias

from ...backends import Array, Index, Mask, Operand, array_namespace
from ...base.indices import laid_along
from ...base.shapes import check_expands, integer, one_axis
from ...core.gather import checked, slices_at
from ...core.softmax import below_maximum
from ...core.statistics import average, log_sum_of_shifted
from ...dispatch import ALWAYS, op
from . import scalars
from .activations import softplus_excess
from .parameters import cancelled, weighed

Reduction: TypeAlias = Literal["none", "mean", "sum"]

_LEAST_LOG = -100.0


def reduced(losses: Array, reduction: str, shares: Array | None = None, choices: str = "") -> Array:
    """Apply a reduction. A mean divides by the sum of ``shares``, if given, and is 0 if that is."""
    xp = array_namespace(losses, shares)
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"reduction must be {choices}'none', 'mean' or 'sum', got {reduction!r}")
    if reduction == "none":
        return losses
    if reduction == "sum" or (shares is not None and 0 in losses.shape):
        return xp.sum(losses)
    if shares is None:
        return average(losses)
    share = average(shares)  # Means, since a sum can overflow where they do not.
    nothing = xp.equal(share, 0.0)
    return xp.where(nothing, 0.0, average(losses) / xp.where(nothing, 1.0, share))


def check_broadcast(shape: tuple[int, ...], of: str, **operands: Operand | None) -> None:
    """Raise unless each operand broadcasts to the shape of the one named ``of``."""
    for name, operand in operands.items():
        if operand is not None:
            check_expands(name, operand.shape, shape, f"the shape of {of}")


def _class_axis(scores: Array, name: str, axis: int | None, weight: Array | None) -> int:
    if not scores.ndim:
        raise ValueError(f"{name} needs an axis of classes, but is 0-d")
    axis = min(1, scores.ndim - 1) if axis is None else one_axis(axis, scores.shape)
    if weight is not None and weight.shape != (scores.shape[axis],):
        raise ValueError(
            f"weight is {tuple(weight.shape)}, but there are {scores.shape[axis]} classes "
            f"({name} is {tuple(scores.shape)}, with the classes along axis {axis})"
        )
    return axis


class _Labels(NamedTuple):
    """Class ids that have been checked."""

    #: With 0 in place of those that are ignored.
    ids: Index
    kept: Mask
    #: What each counts for in a mean: its class's weight, or 0 if it is ignored.
    shares: Any


def _labels(
    scores: Array, name: str, target: Index, weight: Array | None, ignore_index: int, axis: int
) -> _Labels:
    xp, wanted = array_namespace(scores, target), (*scores.shape[:axis], *scores.shape[axis + 1 :])
    if tuple(target.shape) != wanted:
        raise ValueError(
            f"target is {tuple(target.shape)}, but class ids must be {wanted} "
            f"({name} is {tuple(scores.shape)}, with the classes along axis {axis})"
        )
    ids = xp.astype(target, xp.iota(scores, 1).dtype, copy=False)  # which can hold ignore_index
    kept = xp.not_equal(ids, integer(ignore_index, "ignore_index"))
    ids = checked(xp.where(kept, ids, 0), scores.shape[axis], False)
    if weight is None:
        return _Labels(ids, kept, xp.astype(kept, scores.dtype))
    return _Labels(ids, kept, xp.where(kept, slices_at(weight, ids, 0), 0.0))


def _against_probabilities(logits: Array, chances: Array, weight: Any, smoothing: float, axis: int) -> Array:
    xp = array_namespace(logits, chances, weight)
    if smoothing:
        chances = chances * (1 - smoothing) + smoothing / max(logits.shape[axis], 1)
    if weight is not None:
        chances = chances * laid_along(xp, weight, axis, logits.ndim)
    shifted = below_maximum(logits, (axis,))
    return xp.sum(weighed(log_sum_of_shifted(shifted, (axis,)) - shifted, chances), axis=axis)


def _against_labels(logits: Array, labels: _Labels, weight: Any, smoothing: float, axis: int) -> Array:
    xp = array_namespace(logits, labels.ids)
    logits = xp.where(xp.expand_dims(labels.kept, axis=axis), logits, 0.0)
    # A comparison stays inside the pass over the logits, and so does its derivative. A gather would not.
    classes = laid_along(xp, xp.iota(logits, logits.shape[axis]), axis, logits.ndim)
    hot = xp.expand_dims(labels.ids, axis=axis) == classes
    if smoothing:
        losses = _against_probabilities(logits, xp.astype(hot, logits.dtype), weight, smoothing, axis)
        return xp.where(labels.kept, losses, 0.0)
    shifted = below_maximum(logits, (axis,))
    total = xp.squeeze(log_sum_of_shifted(shifted, (axis,)), axis=axis)
    return weighed(total - xp.sum(xp.where(hot, shifted, 0.0), axis=axis), labels.shares)


@op("real", fuse_from=ALWAYS)
def _cross_entropy(
    logits: Array,
    target: Index | None = None,
    probabilities: Operand | None = None,
    weight: Operand | None = None,
    *,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    axis: int | None,
) -> Array:
    axis = _class_axis(logits, "logits", axis, weight)
    smoothing = scalars.fraction(label_smoothing, "label_smoothing")
    if target is not None:
        labels = _labels(logits, "logits", target, weight, ignore_index, axis)
        return reduced(_against_labels(logits, labels, weight, smoothing, axis), reduction, labels.shares)
    if probabilities is None:
        raise TypeError("target must be an array, got NoneType")
    if probabilities.shape != logits.shape:
        raise ValueError(
            f"target is {tuple(probabilities.shape)}, but probabilities need the shape of logits, "
            f"{tuple(logits.shape)}, and class ids one axis fewer"
        )
    if integer(ignore_index, "ignore_index") >= 0:
        raise ValueError(f"ignore_index is {ignore_index}, but target holds probabilities, not class ids")
    return reduced(_against_probabilities(logits, probabilities, weight, smoothing, axis), reduction)


def _rank(x: Any) -> int:
    if isinstance(x, (list, tuple, range)):
        return 1 + (_rank(x[0]) if x else 0)
    return getattr(x, "ndim", 0)


def cross_entropy(
    logits: Array,
    target: Operand,
    weight: Operand | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    *,
    axis: int | None = None,
) -> Array:
    """Compute ``-sum(weight * target * log_softmax(logits))`` over the classes, and reduce that.

    A class with a logit of ``-inf`` costs nothing if its probability or its weight is 0.

    Parameters
    ----------
    logits : array
        Real scores.
    target : array
        Integer class ids, with the shape of ``logits`` less its class axis, or else probabilities, with the
        shape of ``logits``. An id that is neither a class nor ``ignore_index`` is an ``IndexError``.
    weight : array, optional
        One for each class.
    ignore_index : int
        Positions with this id have a loss and a gradient of 0, whatever their logits hold.
    reduction : {"mean", "sum", "none"}
        With ids, the mean divides by the total weight of those that are not ignored, and is 0 if that is 0.
        With probabilities it divides by the number of positions.
    label_smoothing : float
        The share of the target, from 0 to 1, that is spread evenly over the classes.
    axis : int, optional
        The axis of the classes: by default 1, or 0 for a vector. Pass -1 for ``(batch, time, vocabulary)``.

    Examples
    --------
    >>> logits = np.asarray([[0.0, 0.0], [1000.0, 0.0], [np.nan, np.nan]])
    >>> pt.nn.cross_entropy(logits, [0, 1, -100], reduction="none").round(3).tolist()
    [0.693, 1000.0, 0.0]
    >>> pt.nn.cross_entropy(logits[:1], [[0.25, 0.75]])
    array(0.69314718)
    """
    # Probabilities take part in promotion and ids do not, so they are different operands.
    ids, probabilities = (None, target) if _rank(target) == _rank(logits) else (target, None)
    return _cross_entropy(
        logits,
        ids,
        probabilities,
        weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        axis=axis,
    )


@op("real", fuse_from=ALWAYS)
def nll_loss(
    x: Array,
    target: Index,
    weight: Operand | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    *,
    axis: int | None = None,
) -> Array:
    """Compute the negative log likelihood, ``-weight[target] * x[target]``, of log probabilities ``x``.

    The other arguments are those of `cross_entropy` with class ids.

    Examples
    --------
    >>> pt.nn.nll_loss(np.asarray([[-1.0, -2.0], [-3.0, -4.0]]), [1, 0], weight=[3, 1])
    array(2.75)
    """
    xp, axis = array_namespace(x, target), _class_axis(x, "x", axis, weight)
    ids, kept, shares = _labels(x, "x", target, weight, ignore_index, axis)
    picked = xp.squeeze(xp.gather(x, xp.expand_dims(ids, axis=axis), axis), axis=axis)
    return reduced(weighed(xp.where(kept, picked * -1, 0.0), shares), reduction, shares)


@op("real", fuse_from=ALWAYS)
def binary_cross_entropy_with_logits(
    logits: Array,
    target: Operand,
    weight: Operand | None = None,
    reduction: Reduction = "mean",
    pos_weight: Operand | None = None,
) -> Array:
    """Compute ``-pos_weight * target * logsigmoid(logits) - (1 - target) * logsigmoid(-logits)``.

    Confident predictions keep their accuracy, and an infinite logit on the right side costs 0.

    Parameters
    ----------
    logits : array
        Real scores. The other arrays broadcast to its shape.
    target : array
        Probabilities, or booleans.
    weight : array, optional
        Multiplies each loss. The mean still divides by their number.
    reduction : {"mean", "sum", "none"}
    pos_weight : array, optional
        The weight of the positive examples.

    Examples
    --------
    >>> pt.nn.binary_cross_entropy_with_logits(np.asarray([0.0, np.inf]), [1, 1], reduction="none")
    array([0.69314718, 0.        ])
    """
    check_broadcast(logits.shape, "logits", target=target, weight=weight, pos_weight=pos_weight)
    xp = array_namespace(logits, target)
    positive, negative = target if pos_weight is None else target * pos_weight, 1 - target
    straight = weighed(cancelled(logits, weight), xp.where(logits < 0, -positive, negative))
    losses = straight + softplus_excess(logits) * (1 if pos_weight is None else positive + negative)
    return reduced(losses if weight is None else weighed(losses, weight), reduction)


@op("real", fuse_from=ALWAYS)
def binary_cross_entropy(
    x: Array, target: Operand, weight: Operand | None = None, reduction: Reduction = "mean"
) -> Array:
    """Compute ``-target * log(x) - (1 - target) * log(1 - x)`` of probabilities ``x``, and reduce it.

    As in torch, each logarithm is at least -100, so a prediction of 0 or 1 has a finite loss. A logarithm
    that is cut off has no gradient. An ``x`` outside 0 to 1 gives NaN: for scores, use
    `binary_cross_entropy_with_logits`, whose other arguments this shares.

    Examples
    --------
    >>> pt.nn.binary_cross_entropy(np.asarray([0.5, 0.0, 0.0]), [1, 0, 1], reduction="none").round(3).tolist()
    [0.693, 0.0, 100.0]
    """
    check_broadcast(x.shape, "x", target=target, weight=weight)
    xp = array_namespace(x, target)
    # In float32 the bound is subnormal, and JAX takes it for 0.
    low, high = xp.equal(x, 0.0) | (xp.abs(x) < math.exp(_LEAST_LOG)), xp.equal(x, 1.0)
    if_true = xp.where(low, _LEAST_LOG, xp.log(xp.where(low, 1.0, x)))
    if_false = xp.where(high, _LEAST_LOG, xp.log1p(xp.where(high, 0.0, x * -1)))
    losses: Array = (target - 1) * if_false - target * if_true
    return reduced(losses if weight is None else weighed(losses, weight), reduction)


@op("real", fuse_from=ALWAYS)
def kl_div(
    x: Array, target: Operand, reduction: Reduction | Literal["batchmean"] = "mean", log_target: bool = False
) -> Array:
    """Compute the terms of the Kullback-Leibler divergence, ``target * (log(target) - x)``, and reduce them.

    A target of probability 0 costs 0 and has a finite gradient, even where ``x`` is ``-inf``.

    Parameters
    ----------
    x : array
        Log probabilities.
    target : array
        Probabilities, which broadcast to the shape of ``x``.
    reduction : {"mean", "batchmean", "sum", "none"}
        ``"batchmean"`` divides the sum by the size of the first axis, which gives the mean divergence of a
        batch. ``"mean"`` divides it by the number of elements.
    log_target : bool
        Whether ``target`` holds log probabilities too.

    Examples
    --------
    >>> pt.nn.kl_div(np.log([[0.5, 0.5]]), [[1, 0]], reduction="batchmean")
    array(0.69314718)
    """
    check_broadcast(x.shape, "x", target=target)
    xp = array_namespace(x, target)
    if log_target:
        chances, logs = xp.exp(target), xp.where(xp.equal(target, -math.inf), 0.0, target)
    else:
        chances, logs = target, xp.log(xp.where(xp.equal(target, 0.0), 1.0, target))
    losses = weighed(logs - x, chances)
    if reduction == "batchmean":
        return average(xp.sum(losses, axis=tuple(range(1, x.ndim))) if x.ndim > 1 else losses)
    return reduced(losses, reduction, choices="'batchmean', ")
