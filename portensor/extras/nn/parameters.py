"""Applying weights to an array."""

from __future__ import annotations

from typing import Any

from ...backends import Array, array_namespace
from ...base.shapes import some_axes


def laid_over(name: str, parameter: Array, x: Array, axes: tuple[int, ...], what: str) -> Array:
    """Reshape a parameter so that it runs along some axes of ``x``, which an error calls ``what``."""
    wanted = tuple([x.shape[axis] for axis in axes])
    laid = tuple([size if axis in axes else 1 for axis, size in enumerate(x.shape)])
    if parameter.shape in ((), laid):
        return parameter
    if parameter.shape != wanted:
        raise ValueError(
            f"{name} is {tuple(parameter.shape)}, but {what} are {wanted} (x is {tuple(x.shape)})"
        )
    return array_namespace(parameter).reshape(parameter, laid)


def check_not_a_shape(weight: Array | None, x: Array, axis: Any, call: str) -> None:
    """Raise if ``weight`` looks like the ``normalized_shape`` that torch has in its place."""
    if weight is None or weight.ndim != 1 or not 0 < weight.shape[0] <= x.ndim or weight.shape == x.shape:
        return
    along = None if getattr(axis, "ndim", 0) else tuple([x.shape[i] for i in some_axes(axis, x.shape)])
    if weight.shape != along and (x.ndim > 1 or along != ()):
        axes = tuple(range(-weight.shape[0], 0)) if weight.shape[0] > 1 else -1
        raise ValueError(
            f"weight is {tuple(weight.shape)}, but the normalised axes of x need their own shape (x is "
            f"{tuple(x.shape)}). If that is torch's normalized_shape, leave it out: {call}, axis={axes})"
        )


def cancelled(x: Array, weight: Array | None) -> Array:
    """Return ``x`` with 0 for each infinity whose weight is 0, so that the two never meet."""
    if weight is None:
        return x
    xp = array_namespace(x, weight)
    return xp.where(xp.equal(weight, 0.0) & xp.isinf(x), 0.0, x)


def weighed(x: Array, weight: Array) -> Array:
    """Return ``weight * x``, in which a weight of 0 cancels an infinity."""
    return weight * cancelled(x, weight)
