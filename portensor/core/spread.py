"""Deviations from a mean, taken so that neither a large mean nor extreme values cost accuracy."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ..backends import Mask, array_namespace
from ..base.scaling import frame


class Spread(NamedTuple):
    """Slices as ``x = (moved / scale) + shift``. All but ``moved`` keep the reduced axes with size 1."""

    moved: Any
    shift: Any
    #: None stands for 1.
    scale: Any
    #: The mean of ``moved``, the sum of the squared deviations from that, and how many values there are.
    mean: Any
    squares: Any
    count: Any


def count_of(x: Any, axes: tuple[int, ...], valid: Mask | None) -> Any:
    """Return how many values of each slice take part."""
    if valid is None:
        return float(math.prod([x.shape[axis] for axis in axes]))
    xp = array_namespace(x)
    return xp.sum(xp.astype(valid, x.dtype), axis=axes, keepdims=True)


def in_three_sweeps(x: Any, axes: tuple[int, ...], valid: Mask | None = None, least: float = 0) -> Spread:
    """Work in the dtype of ``x``. The scale is at most ``1 / least``."""
    xp, fixed = array_namespace(x), array_namespace(x).stop_gradient(x)

    def only_valid(values: Any, otherwise: float) -> Any:
        return values if valid is None else xp.where(valid, values, otherwise)

    low = xp.min(only_valid(fixed, math.inf), axis=axes, keepdims=True)
    high = xp.max(only_valid(fixed, -math.inf), axis=axes, keepdims=True)
    shift, scale = frame(xp, low, high, least)
    moved, count = only_valid(x - shift, 0.0) * scale, count_of(x, axes, valid)
    mean = xp.sum(moved, axis=axes, keepdims=True) / (count if valid is None else xp.maximum(count, 1.0))
    deviations = only_valid(moved - mean, 0.0)
    return Spread(moved, shift, scale, mean, xp.sum(deviations * deviations, axis=axes, keepdims=True), count)


def spread_of(x: Any, axes: tuple[int, ...], valid: Mask | None) -> Spread:
    """Take one sweep where there is a wider dtype, whose spare digits absorb the cancellation."""
    xp = array_namespace(x)
    wide = xp.widened(x)
    if wide.dtype == x.dtype or valid is not None:
        return in_three_sweeps(x, axes, valid)
    # From one of its own values, a slice's squares add up to at most its length times those from its mean.
    first = xp.stop_gradient(x)[(*[slice(1) if axis in axes else slice(None) for axis in range(x.ndim)], ...)]
    shift = xp.widened(xp.where(xp.isfinite(first), first, 0.0))
    moved, count = wide - shift, count_of(x, axes, None)
    total, squares = (xp.sum(terms, axis=axes, keepdims=True) for terms in (moved, moved * moved))
    mean = total / count
    return Spread(moved, shift, None, mean, squares - total * mean, count)
