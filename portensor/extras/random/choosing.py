"""Turning random numbers into choices and orders."""

from __future__ import annotations

import math
from typing import Any

from ...backends import array_namespace, backend_of
from ...backends.registry import finished
from ...core.gather import take
from ...core.softmax import softmax


def by_logits(logits: Any, axis: int, uniforms: Any) -> Any:
    """Search the running total of the probabilities by halves, so that no draw needs a row of its own."""
    xp = array_namespace(logits, uniforms)
    weights = xp.widened(softmax(xp.moveaxis(xp.stop_gradient(logits), axis, -1)))
    *batch, classes = weights.shape
    # A sum that is taken as a tree need not be monotonic, or stand still at a weight of 0.
    totals = xp.cumulative_extreme(
        xp.where(weights == 0, 0.0, xp.cumulative_sum(weights, axis=-1)), "maximum", len(batch)
    )
    whole = totals[..., -1]
    whole = xp.checked(whole, whole > 0, "each slice of logits needs a finite maximum, and no NaN")
    wanted, flat = xp.widened(uniforms) * whole, xp.reshape(totals, (-1,))
    starts = xp.reshape(xp.iota(flat, math.prod(batch)), tuple(batch)) * classes
    passed = xp.zeros_like(wanted, dtype=starts.dtype)
    for power in reversed(range((classes - 1).bit_length())):
        further = passed + (1 << power)
        total = take(flat, finished(starts + xp.minimum(further, classes) - 1))
        passed = xp.where((total <= wanted) & (total < whole), further, passed)
    return finished(passed)


def in_order_of(high: Any, low: Any) -> Any:
    """Return the indices that sort by 64 random bits, which are given as two words."""
    xp, backend = array_namespace(high), backend_of(high)
    if backend.default_dtype("i", high) == "int64":
        return xp.argsort(xp.astype(high, xp.int64) * (1 << 32) + xp.astype(low, xp.int64), stable=True)
    order = xp.argsort(low, stable=True)
    return xp.gather(order, xp.argsort(xp.gather(high, order, 0), stable=True), 0)
