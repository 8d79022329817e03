"""Connectionist temporal classification: a loss over all the alignments of labels with frames."""

from __future__ import annotations

import math
from typing import Any

from ...backends import Array, Index, Mask, array_namespace, backend_of
from ...backends.registry import is_array
from ...base.shapes import integer
from ...core.gather import checked, slices_at
from ...dispatch import NEVER, op
from .losses import Reduction, reduced


@op("real", fuse_from=1)
def _log_likelihoods(log_probs: Array, states: Index, skips: Mask, last: Mask, frames: Index) -> Array:
    """Sum over the paths through each chain of ``states`` that end in its ``last``, or in the one before."""
    xp, times = array_namespace(log_probs), log_probs.shape[0]
    scores = xp.padded(xp.gather(log_probs, states[None, ...], 2), ((0, 1), (0, 0), (0, 0)), 0.0)
    # After its frames, of which there is one to spare, a path can only go to the last state and wait there.
    waiting = xp.where(last, xp.zeros_like(last, dtype=scores.dtype), -math.inf)
    scores = xp.where(xp.iota(scores, times + 1)[:, None, None] < frames[:, None], scores, waiting)
    ends = xp.gather(xp.ctc_forward(scores, skips[None, ...]), xp.iota(scores, 1) + times, 0)
    return xp.max(xp.where(last, ends, -math.inf), axis=(0, 2))


def _lengths(name: str, given: Index, count: int, most: int, what: str) -> Index:
    """Return a length for each sequence, checked wherever values can be read."""
    xp = array_namespace(given)
    if math.prod(given.shape) != count or given.ndim > 1:
        raise ValueError(f"{name} is {tuple(given.shape)}, but there are {count} sequence(s)")
    lengths = xp.astype(xp.reshape(given, (count,)), xp.iota(given, 1).dtype)
    valid = xp.all((lengths >= 0) & (lengths <= most))
    return xp.checked(lengths, valid, f"ctc_loss: {name} must be from 0 to {most}, {what}")


def _in_rows(targets: Index, lengths: Index, width: int) -> Index:
    """Cut concatenated targets into rows, in which anything may follow a row's own labels."""
    xp, total = array_namespace(targets, lengths), targets.shape[0]
    message = f"ctc_loss: target_lengths must add up to {total}, the length of targets"
    ends = xp.checked(xp.cumulative_sum(lengths), xp.sum(lengths) == total, message)
    places = (ends - lengths)[:, None] + xp.iota(targets, width)
    return slices_at(targets, xp.where(places < total, places, 0), 0)


def _chains(labels: Index, lengths: Index, blank: int, classes: int) -> tuple[Index, Mask, Mask]:
    """Put blanks around the labels. Return these states, those that a skip may land on, and the last."""
    xp, (count, width) = array_namespace(labels, lengths), labels.shape
    labels = checked(xp.where(xp.iota(labels, width) < lengths[:, None], labels, blank), classes, False)
    pairs = xp.reshape(xp.stack([xp.full_like(labels, blank), labels], axis=-1), (count, 2 * width))
    states = xp.padded(pairs, ((0, 0), (0, 1)), blank)
    skips = states != xp.padded(states, ((0, 0), (2, 0)), blank)[:, : 2 * width + 1]
    return states, skips, xp.iota(states, 2 * width + 1) == 2 * lengths[:, None]


@op("real", fuse_from=NEVER)
def _ctc_loss(
    log_probs: Array,
    targets: Index,
    input_lengths: Index,
    target_lengths: Index,
    blank: int,
    reduction: str,
    zero_infinity: bool,
    longest: int | None,
) -> Array:
    xp, batched = array_namespace(log_probs, targets), log_probs.ndim == 3
    if log_probs.ndim not in (2, 3):
        shape = tuple(log_probs.shape)
        raise ValueError(f"log_probs must be (frames, batch, classes) or (frames, classes), but is {shape}")
    log_probs = log_probs if batched else log_probs[:, None, :]
    times, count, classes = log_probs.shape
    if not 0 <= (blank := integer(blank, "blank")) < classes:
        raise ValueError(f"blank must be one of the {classes} classes, got {blank}")
    if targets.ndim != 1 and (targets.ndim != 2 or targets.shape[0] != count):
        raise ValueError(f"targets is {tuple(targets.shape)}, but must be a vector, or have {count} row(s)")
    frames = _lengths("input_lengths", input_lengths, count, times, "the frames of log_probs")
    lengths = _lengths("target_lengths", target_lengths, count, targets.shape[-1], "the length of targets")
    labels = xp.astype(targets, lengths.dtype)
    if labels.ndim == 1 and batched:
        # More labels than frames have no alignment, so rows need be no longer.
        labels = _in_rows(labels, lengths, min(labels.shape[0], times, times if longest is None else longest))
    chains = _chains(labels if labels.ndim == 2 else labels[None, :], lengths, blank, classes)
    likely: Any = _log_likelihoods(log_probs, *chains, frames) if count else xp.sum(log_probs, axis=(0, 2))
    losses = 0 - likely
    if zero_infinity:
        losses = xp.where(losses == math.inf, 0.0, losses)
    if reduction == "mean":
        losses = losses / xp.astype(xp.where(lengths > 0, lengths, 1), losses.dtype)
    result: Array = reduced(losses if batched else xp.reshape(losses, ()), reduction)
    return result


def _longest(lengths: Any) -> int | None:
    """Return a bound on some lengths, if they can be read, rounded up so that few shapes are planned."""
    if is_array(lengths) and not backend_of(lengths).compiling() and backend_of(lengths).readable(lengths):
        lengths = backend_of(lengths).to_host(lengths).tolist()
    if not isinstance(lengths, (list, tuple)) or not all(type(each) is int for each in lengths):
        return None
    return -(-max([0, *lengths]) // 8) * 8


def ctc_loss(
    log_probs: Array,
    targets: Index,
    input_lengths: Index,
    target_lengths: Index,
    blank: int = 0,
    reduction: Reduction = "mean",
    zero_infinity: bool = False,
) -> Array:
    """Compute ``-log`` of the chance that frames spell their target, once repeats and blanks are dropped.

    A target that no alignment spells has a loss of ``inf`` and a gradient of 0. Frames and labels past a
    sequence's lengths have no effect, whatever they hold. The gradient is that of the loss as a function of
    ``log_probs``, which need not be normalised.

    Parameters
    ----------
    log_probs : array
        ``(frames, batch, classes)``, or the same without the batch.
    targets : integer array
        ``(batch, labels)``, padded, or a vector of all the targets, one after another. A label that is not a
        class is an ``IndexError``.
    input_lengths, target_lengths : integer array
        How many frames and labels each sequence has.
    blank : int
        The class that stands for no label.
    reduction : {"mean", "sum", "none"}
        The mean is over the batch, of each loss divided by its number of labels, or by 1 if it has none.
    zero_infinity : bool
        Whether a loss of ``inf`` becomes 0.

    Examples
    --------
    >>> log_probs = np.log(np.full((2, 2, 2), 0.5))
    >>> np.exp(-pt.nn.ctc_loss(log_probs, [[1, 0], [1, 1]], [2, 2], [1, 2], reduction="none"))
    array([0.75, 0.  ])
    """
    if is_array(log_probs) and backend_of(log_probs).compiling():  # A compiler cannot follow a list's checks.
        xp, device = array_namespace(log_probs), backend_of(log_probs).device(log_probs)
        input_lengths, target_lengths = (
            xp.asarray(x, device=device) for x in (input_lengths, target_lengths)
        )
    longest = None if getattr(targets, "ndim", 1) != 1 else _longest(target_lengths)
    return _ctc_loss(
        log_probs, targets, input_lengths, target_lengths, blank, reduction, zero_infinity, longest
    )
