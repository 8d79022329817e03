"""Normalisation layers."""

from __future__ import annotations

import math
from numbers import Real

from ...backends import Array, Axes, Operand, array_namespace
from ...backends.shapes import some_axes
from ...core.spread import in_three_sweeps
from ...dispatch import ALWAYS, op


def _laid_over(name: str, parameter: Array, x: Array, axes: tuple[int, ...]) -> Array:
    """Reshape a weight or a bias so that it broadcasts along the normalised axes."""
    wanted = tuple([x.shape[axis] for axis in axes])
    laid = tuple([size if axis in axes else 1 for axis, size in enumerate(x.shape)])
    if parameter.shape in ((), laid):
        return parameter
    if parameter.shape != wanted:
        raise ValueError(
            f"{name} is {tuple(parameter.shape)}, but the normalised axes of x are {wanted} "
            f"(x is {tuple(x.shape)})"
        )
    return array_namespace(parameter).reshape(parameter, laid)


def _standardized(x: Array, axes: tuple[int, ...], eps: float) -> Array:
    xp = array_namespace(x)
    moved, _, scale, mean, squares, count = in_three_sweeps(x, axes, least=math.sqrt(eps))
    result: Array = (moved - mean) * xp.reciprocal(
        xp.sqrt(squares / count + xp.square(scale * math.sqrt(eps)))
    )
    return result


@op("real", fuse_from=ALWAYS)
def layer_norm(
    x: Array, weight: Operand | None = None, bias: Operand | None = None, axis: Axes = -1, eps: float = 1e-5
) -> Array:
    """Normalise to zero mean and unit variance along some axes, then scale and shift.

    Computes ``(x - mean) / sqrt(var + eps) * weight + bias``, with the biased variance. Neither a large mean
    nor values near the limits of the dtype cost accuracy. A constant slice gives ``bias``.

    Parameters
    ----------
    x : array
        Real input.
    weight, bias : array, optional
        With the shape of the normalised axes, in the order that they have in ``x``.
    axis : int or tuple of int or None
        The axes to normalise over.
    eps : float
        Added to the variance. Finite, and not negative.

    Examples
    --------
    >>> pt.nn.layer_norm(np.asarray([[1e300, -1e300]]), bias=[10, 20])
    array([[11., 19.]])
    """
    if not isinstance(eps, Real):
        raise TypeError(f"eps must be a real number, got {type(eps).__name__}")
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps must be finite and not negative, got {eps}")
    axes = some_axes(axis, x.shape)
    result = x * 1 if 0 in x.shape else _standardized(x, axes, eps)
    if weight is not None:
        result = result * _laid_over("weight", weight, x, axes)
    return result if bias is None else result + _laid_over("bias", bias, x, axes)
