"""Normalisation layers."""

from __future__ import annotations

import math
from typing import Any

from ...backends import Array, Axes, Operand, array_namespace
from ...base.scaling import rescaled
from ...base.shapes import integer, one_axis, some_axes
from ...core.spread import count_of, in_three_sweeps
from ...dispatch import ALWAYS, op
from . import scalars
from .parameters import check_not_a_shape, laid_over

_NORMALISED, _CHANNELS = "the normalised axes of x", "the channels of x"


def _standardized(x: Array, axes: tuple[int, ...], eps: float) -> Array:
    if 0 in x.shape:
        return x * 1
    xp = array_namespace(x)
    moved, _, scale, mean, squares, count = in_three_sweeps(x, axes, least=math.sqrt(eps))
    result: Array = (moved - mean) * xp.reciprocal(
        xp.sqrt(squares / count + xp.square(scale * math.sqrt(eps)))
    )
    return result


def _affine(x: Array, weight: Array | None, bias: Array | None) -> Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _laid(x: Array, axes: tuple[int, ...], what: str, **parameters: Array | None) -> list[Any]:
    return [
        each if each is None else laid_over(name, each, x, axes, what) for name, each in parameters.items()
    ]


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
    check_not_a_shape(weight, x, axis, "layer_norm(x, weight, bias")
    axes, eps = some_axes(axis, x.shape), scalars.not_negative(eps, "eps")
    return _affine(_standardized(x, axes, eps), *_laid(x, axes, _NORMALISED, weight=weight, bias=bias))


@op("real", fuse_from=ALWAYS)
def rms_norm(x: Array, weight: Operand | None = None, axis: Axes = -1, eps: float | None = None) -> Array:
    """Divide by the root mean square along some axes, then scale.

    Computes ``x / sqrt(mean(x**2) + eps) * weight``. The squares neither overflow nor underflow.

    Parameters
    ----------
    x : array
        Real input.
    weight : array, optional
        With the shape of the normalised axes, in the order that they have in ``x``.
    axis : int or tuple of int or None
        The axes to normalise over.
    eps : float, optional
        Finite, and not negative. By default the machine epsilon of float64 for float64, and else of float32.

    Examples
    --------
    >>> pt.nn.rms_norm(np.asarray([[1e300, -1e300]]), [2, 3])
    array([[ 2., -3.]])
    """
    check_not_a_shape(weight, x, axis, "rms_norm(x, weight")
    xp, axes = array_namespace(x), some_axes(axis, x.shape)
    eps = float(xp.finfo(x.dtype).eps) if eps is None else scalars.not_negative(eps, "eps")
    scaled, scale = rescaled(xp, x, axes)
    if scale is not None and eps:  # Values far below sqrt(eps) must not scale that up until it overflows.
        scale = xp.minimum(scale, max(1.0, eps**-0.5))
        scaled = x * scale
    squares = xp.sum(scaled * scaled, axis=axes, keepdims=True) / max(count_of(x, axes, None), 1.0)
    floor = eps if scale is None else xp.square(scale * math.sqrt(eps))
    result = xp.astype(scaled * xp.reciprocal(xp.sqrt(squares + floor)), x.dtype, copy=False)
    return result if weight is None else result * laid_over("weight", weight, x, axes, _NORMALISED)


@op("real", fuse_from=ALWAYS)
def group_norm(
    x: Array, num_groups: int, weight: Operand | None = None, bias: Operand | None = None, eps: float = 1e-5
) -> Array:
    """Normalise each sample's groups of channels as `layer_norm` does, then scale and shift each channel.

    Parameters
    ----------
    x : array
        Real input of shape ``(batch, channels, ...)``.
    num_groups : int
        How many groups of neighbouring channels there are. One for each channel is instance normalisation.
    weight, bias : array, optional
        Of shape ``(channels,)``.
    eps : float
        Added to the variance. Finite, and not negative.

    Examples
    --------
    >>> pt.nn.group_norm(np.asarray([[1.0, 3.0, 50.0, 10.0]]), 2, eps=0)
    array([[-1.,  1.,  1., -1.]])
    """
    xp, groups, eps = array_namespace(x), integer(num_groups, "num_groups"), scalars.not_negative(eps, "eps")
    if x.ndim < 2:
        raise ValueError(f"x must have a batch axis and a channel axis, but is {tuple(x.shape)}")
    if groups < 1 or x.shape[1] % groups:
        raise ValueError(
            f"num_groups must be positive and divide the {x.shape[1]} channels, got {groups} "
            f"(x is {tuple(x.shape)})"
        )
    grouped = xp.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    # A weight that varied inside a group would keep the group's axes from being swept as one.
    result = xp.reshape(_standardized(grouped, tuple(range(2, x.ndim + 1)), eps), x.shape)
    return _affine(result, *_laid(x, (1,), _CHANNELS, weight=weight, bias=bias))


@op("real", fuse_from=ALWAYS)
def batch_norm(
    x: Array,
    mean: Operand | None = None,
    var: Operand | None = None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    axis: int = 1,
    eps: float = 1e-5,
) -> Array:
    """Normalise each channel, with the batch's own statistics or with those given, then scale and shift.

    Computes ``(x - mean) / sqrt(var + eps) * weight + bias``. To train, give no statistics: they are then the
    mean and the biased variance over all the other axes, as accurate as `layer_norm`'s, in float32 for half
    dtypes, and gradients flow through them. The [guide](nn.md#batch-normalisation) shows running averages.

    Parameters
    ----------
    x : array
        Real input.
    mean, var : array, optional
        Of shape ``(channels,)``. Give both or neither.
    weight, bias : array, optional
        Of shape ``(channels,)``.
    axis : int
        The axis of the channels.
    eps : float
        Added to the variance. Finite, and not negative.

    Examples
    --------
    >>> x = np.asarray([[1, 300], [3, -300]], "float16")
    >>> pt.nn.batch_norm(x)
    array([[-1.,  1.],
           [ 1., -1.]], dtype=float16)
    >>> pt.nn.batch_norm(x, mean=[1, 0], var=[4, 90000])
    array([[ 0.,  1.],
           [ 1., -1.]], dtype=float16)
    """
    xp, axis, eps = array_namespace(x), one_axis(axis, x.shape), scalars.not_negative(eps, "eps")
    mean, var, weight, bias = _laid(x, (axis,), _CHANNELS, mean=mean, var=var, weight=weight, bias=bias)
    if (mean is None) != (var is None):
        raise TypeError(f"give both mean and var, or neither; got only {'var' if mean is None else 'mean'}")
    if mean is None:
        others = tuple([each for each in range(x.ndim) if each != axis])
        return _affine(_standardized(x, others, eps), weight, bias)
    # Only a huge mean can make the difference overflow. Halving both sides is then exact.
    shrink = xp.where(xp.abs(mean) > 2.0**100, 0.5, xp.ones_like(mean))
    inverse = xp.reciprocal(xp.sqrt(var + eps) * shrink)
    result: Array = _affine(x * shrink - mean * shrink, inverse if weight is None else inverse * weight, bias)
    return result
