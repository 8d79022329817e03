"""Activation functions that are made of straight pieces, or of a product of two.

Each test is written so that NaN falls on the side that passes ``x`` on, and a kink on the side whose slope
torch gives it. ``maximum`` would give a kink the mean of the two slopes.
"""

from __future__ import annotations

from ...backends import Array, Operand, array_namespace
from ...dispatch import op
from . import scalars
from .parameters import laid_over, weighed


def _above(x: Array, limit: float, otherwise: float) -> Array:
    xp = array_namespace(x)
    return xp.where(xp.less_equal(x, limit), otherwise, x)


def _between(x: Array, low: float, high: float) -> Array:
    xp = array_namespace(x)
    return xp.where(xp.greater_equal(x, high), high, _above(x, low, low))


def _ramp(x: Array) -> Array:
    return (_between(x, -3.0, 3.0) + 3) * (1 / 6)


@op("real")
def relu(x: Array) -> Array:
    """Compute the rectified linear unit, ``max(x, 0)``. NaN passes through, and the gradient at 0 is 0.

    Examples
    --------
    >>> pt.nn.relu(np.asarray([-1.0, 2.0, np.nan]))
    array([ 0.,  2., nan])
    """
    return _above(x, 0.0, 0.0)


@op("real")
def relu6(x: Array) -> Array:
    """Compute ``min(max(x, 0), 6)``. The gradient at 0 and at 6 is 0.

    Examples
    --------
    >>> pt.nn.relu6(np.asarray([-1.0, 2.0, 7.0]))
    array([0., 2., 6.])
    """
    return _between(x, 0.0, 6.0)


@op("real")
def leaky_relu(x: Array, negative_slope: float = 0.01) -> Array:
    """Compute ``x`` above 0, and ``negative_slope * x`` elsewhere. The gradient at 0 is that slope.

    Examples
    --------
    >>> pt.nn.leaky_relu(np.asarray([-10.0, 2.0]))
    array([-0.1,  2. ])
    """
    xp, slope = array_namespace(x), scalars.finite(negative_slope, "negative_slope")
    return xp.where(xp.greater(x, 0.0), x, x * slope) if slope else _above(x, 0.0, 0.0)


@op("real")
def prelu(x: Array, weight: Operand) -> Array:
    """Compute `leaky_relu` with slopes that can be learnt.

    Parameters
    ----------
    x : array
        Real input. Its channels, if it has two axes or more, are along axis 1.
    weight : array
        One slope, or a vector with one for each channel.

    Examples
    --------
    >>> pt.nn.prelu(np.asarray([[-4.0, -4.0], [1.0, 2.0]]), [0.5, 0.25])
    array([[-2., -1.],
           [ 1.,  2.]])
    """
    xp = array_namespace(x, weight)
    if weight.shape == (1,):
        weight = array_namespace(weight).reshape(weight, ())
    slope = laid_over("weight", weight, x, (1,) if x.ndim > 1 else (), "the channels of x")
    above = xp.greater(x, 0.0)
    return xp.where(above, x, weighed(xp.where(above, 0.0, x), slope))


@op("real")
def threshold(x: Array, threshold: float, value: float) -> Array:
    """Replace whatever is at or below ``threshold`` with ``value``. NaN passes through.

    Examples
    --------
    >>> pt.nn.threshold(np.asarray([0.5, 1.0, 1.5]), 1.0, -9.0)
    array([-9. , -9. ,  1.5])
    """
    return _above(x, scalars.bound(threshold, "threshold"), scalars.real(value, "value"))


@op("real")
def hardtanh(x: Array, min_val: float = -1.0, max_val: float = 1.0) -> Array:
    """Clip to ``[min_val, max_val]``. Unlike that of ``clip``, the gradient at either bound is 0.

    Examples
    --------
    >>> pt.nn.hardtanh(np.asarray([-2.0, 0.5, 2.0]))
    array([-1. ,  0.5,  1. ])
    """
    low, high = scalars.bound(min_val, "min_val"), scalars.bound(max_val, "max_val")
    if low > high:
        raise ValueError(f"min_val must not be above max_val, got {min_val} and {max_val}")
    return _between(x, low, high)


@op("real")
def hardsigmoid(x: Array) -> Array:
    """Compute ``relu6(x + 3) / 6``. The gradient at -3 and at 3 is 0.

    Examples
    --------
    >>> pt.nn.hardsigmoid(np.asarray([-4.0, 0.0, 3.0]))
    array([0. , 0.5, 1. ])
    """
    return _ramp(x)


@op("real")
def hardswish(x: Array) -> Array:
    """Compute ``x * hardsigmoid(x)``. ``-inf`` gives 0. The gradient is 0 at -3, and 1 at 3.

    Examples
    --------
    >>> pt.nn.hardswish(np.asarray([-np.inf, -1.5, 4.0]))
    array([ 0.   , -0.375,  4.   ])
    """
    return _above(x, -3.0, 0.0) * _ramp(x)


@op("real")
def hardshrink(x: Array, lambd: float = 0.5) -> Array:
    """Replace whatever is within ``lambd`` of 0, or just that far, with 0.

    Examples
    --------
    >>> pt.nn.hardshrink(np.asarray([-2.0, 0.5, 0.75]))
    array([-2.  ,  0.  ,  0.75])
    """
    xp = array_namespace(x)
    return xp.where(xp.abs(x) <= scalars.not_negative(lambd, "lambd"), 0.0, x)


@op("real")
def softshrink(x: Array, lambd: float = 0.5) -> Array:
    """Move each value ``lambd`` towards 0, and no further than 0. The gradient at both kinks is 0.

    Examples
    --------
    >>> pt.nn.softshrink(np.asarray([-2.0, 0.5, 0.75]))
    array([-1.5 ,  0.  ,  0.25])
    """
    xp, lambd = array_namespace(x), scalars.not_negative(lambd, "lambd")
    return xp.where(xp.abs(x) <= lambd, 0.0, xp.where(x < 0, x + lambd, x - lambd))
