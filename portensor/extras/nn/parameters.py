"""Applying weights to an array."""

from __future__ import annotations

from ...backends import Array, array_namespace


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


def cancelled(x: Array, weight: Array | None) -> Array:
    """Return ``x`` with 0 for each infinity whose weight is 0, so that the two never meet."""
    if weight is None:
        return x
    xp = array_namespace(x, weight)
    return xp.where(xp.equal(weight, 0.0) & xp.isinf(x), 0.0, x)


def weighed(x: Array, weight: Array) -> Array:
    """Return ``weight * x``, in which a weight of 0 cancels an infinity."""
    return weight * cancelled(x, weight)
