"""Activation functions that are built on the exponential, or are otherwise curved."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal

from ...backends import Array, array_namespace
from ...base.indices import laid_along
from ...base.shapes import one_axis
from ...dispatch import ALWAYS, op
from ...primitives.special import polynomial
from . import scalars

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
# cosh(x) and (x * cosh(x) - sinh(x)) / x**3 as series in x**2, which are exact to rounding for |x| <= 1.
_COSH = [1 / math.factorial(2 * n) for n in range(10)]
_SHRUNK = [(2 * n + 2) / math.factorial(2 * n + 3) for n in range(10)]


def _decay(x: Array) -> Array:
    """Return ``exp(-abs(x))``. At 0 it has the derivative from the right, as other tests of ``x < 0`` do."""
    xp = array_namespace(x)
    return xp.exp(xp.where(x < 0, x, x * -1))


def softplus_excess(x: Array) -> Array:
    """Return what ``log(1 + exp(x))`` has above ``where(x < 0, 0, x)``."""
    result: Array = array_namespace(x).log1p(_decay(x))
    return result


def _sigmoid(x: Array) -> Array:
    small = _decay(x)
    return array_namespace(x).where(x < 0, small, 1.0) / (small + 1)


def _gated(x: Array, gate: Callable[[Array], Array], open_from: float) -> Array:
    """Return ``x * gate(x)`` for a gate that rises from 0 to 1. No infinity meets a 0, even backwards."""
    xp = array_namespace(x)
    is_open = xp.greater(x, open_from)
    near = xp.where(is_open, 0.0, xp.maximum(-800.0, x))  # exp(-800) is 0 in every dtype.
    # Far down a gate is exp(x), which would be subnormal, and on some backends 0, before the product is.
    deep = near < -80
    product = near * gate(xp.where(deep, near + 32, near))
    return xp.where(is_open, x, xp.where(deep, product * math.exp(-32), product))


def _exponential_below_zero(x: Array, height: float, width: float = 1) -> Array:
    xp = array_namespace(x)
    above = xp.greater(x, 0.0)
    below = xp.where(above, 0.0, x)
    return xp.where(above, x, xp.expm1(below if width == 1 else below / width) * height)


@op("real", fuse_from=ALWAYS)
def sigmoid(x: Array) -> Array:
    """Compute the logistic function, ``1 / (1 + exp(-x))``. It and its gradient are accurate in both tails.

    Examples
    --------
    >>> pt.nn.sigmoid(np.asarray([-np.inf, 0.0, 1000.0]))
    array([0. , 0.5, 1. ])
    """
    return _sigmoid(x)


@op("real", fuse_from=ALWAYS)
def logsigmoid(x: Array) -> Array:
    """Compute ``log(sigmoid(x))``, accurately in both tails.

    Examples
    --------
    >>> pt.nn.logsigmoid(np.asarray([-1000.0, 50.0]))
    array([-1.00000000e+03, -1.92874985e-22])
    """
    return array_namespace(x).where(x < 0, x, 0.0) - softplus_excess(x)


@op("real", fuse_from=ALWAYS)
def softplus(x: Array, beta: float = 1.0, threshold: float = 20.0) -> Array:
    """Compute ``log(1 + exp(beta * x)) / beta`` without overflow.

    Parameters
    ----------
    x : array
        Real input.
    beta : float
        The sharpness of the bend. Finite, and not 0.
    threshold : float
        Where ``beta * x`` is above this, the result is ``x``. It may be ``inf``: nothing overflows.

    Examples
    --------
    >>> pt.nn.softplus(np.asarray([-np.inf, 0.0, 100.0]))
    array([  0.        ,   0.69314718, 100.        ])
    """
    xp, beta = array_namespace(x), scalars.divisor(beta, "beta")
    sharp = x * beta
    curved = xp.where(sharp < 0, 0.0, x) + softplus_excess(sharp) * (1 / beta)
    return xp.where(xp.greater(sharp, scalars.bound(threshold, "threshold")), x, curved)


@op("real", fuse_from=ALWAYS)
def silu(x: Array) -> Array:
    """Compute the sigmoid linear unit, or swish: ``x * sigmoid(x)``. ``-inf`` gives 0.

    Examples
    --------
    >>> pt.nn.silu(np.asarray([-1.0, 0.0, np.inf]))
    array([-0.26894142,  0.        ,         inf])
    """
    return _gated(x, _sigmoid, 40.0)


def _tanh_of_softplus(x: Array) -> Array:
    grown = array_namespace(x).exp(x)
    square_less_one = grown * (grown + 2)  # of 1 + exp(x)
    return square_less_one / (square_less_one + 2)


@op("real", fuse_from=ALWAYS)
def mish(x: Array) -> Array:
    """Compute ``x * tanh(softplus(x))``. ``-inf`` gives 0.

    Examples
    --------
    >>> pt.nn.mish(np.asarray([-1.0, 0.0, 1000.0])).round(4).tolist()
    [-0.3034, 0.0, 1000.0]
    """
    return _gated(x, _tanh_of_softplus, 20.0)


@op("real", fuse_from=ALWAYS)
def gelu(x: Array, approximate: Literal["none", "tanh"] = "none") -> Array:
    """Compute the Gaussian error linear unit, ``x`` times the standard normal probability below ``x``.

    The negative tail keeps its relative accuracy, and ``-inf`` gives 0.

    Parameters
    ----------
    x : array
        Real input.
    approximate : {"none", "tanh"}
        With ``"tanh"``, compute ``x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))``.

    Examples
    --------
    >>> pt.nn.gelu(np.asarray([-10.0, 0.0, 1.0]))
    array([-7.61985302e-23,  0.00000000e+00,  8.41344746e-01])
    """
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', got {approximate!r}")
    xp = array_namespace(x)
    x = xp.maximum(-40.0, x)  # Both forms have underflowed by here, and -inf * 0 would be NaN.
    if approximate == "none":
        return x * 0.5 * xp.erfc(x * -math.sqrt(0.5))
    # (1 + tanh(u)) / 2 is the logistic function of 2u, which does not cancel.
    slope = math.sqrt(2 / math.pi)
    near = xp.minimum(40.0, x)  # An infinite cube would make the gradient NaN.
    u = near * (near * near * (0.044715 * slope) + slope)
    root = _decay(u)  # Its square would be subnormal, and on some backends 0, before the product is.
    return xp.where(u < 0, x * root * root, x) / (root * root + 1)


@op("real", fuse_from=ALWAYS)
def elu(x: Array, alpha: float = 1.0) -> Array:
    """Compute the exponential linear unit: ``x`` above 0, and ``alpha * (exp(x) - 1)`` elsewhere.

    The gradient at 0 is ``alpha``.

    Examples
    --------
    >>> pt.nn.elu(np.asarray([-np.inf, 0.0, 3.0]), alpha=2.0)
    array([-2.,  0.,  3.])
    """
    return _exponential_below_zero(x, scalars.finite(alpha, "alpha"))


@op("real", fuse_from=ALWAYS)
def celu(x: Array, alpha: float = 1.0) -> Array:
    """Compute ``x`` above 0, and ``alpha * (exp(x / alpha) - 1)`` elsewhere, whose slopes agree at 0.

    ``alpha`` must not be 0.

    Examples
    --------
    >>> pt.nn.celu(np.asarray([-2.0, 3.0]), alpha=2.0)
    array([-1.26424112,  3.        ])
    """
    alpha = scalars.divisor(alpha, "alpha")
    return _exponential_below_zero(x, alpha, alpha)


@op("real", fuse_from=ALWAYS)
def selu(x: Array) -> Array:
    """Compute ``1.0507... * elu(x, 1.6732...)``, which keeps a mean of 0 and a variance of 1.

    Examples
    --------
    >>> pt.nn.selu(np.asarray([-np.inf, 1.0]))
    array([-1.75809934,  1.05070099])
    """
    return _exponential_below_zero(x, _SELU_ALPHA) * _SELU_SCALE


@op("real")
def softsign(x: Array) -> Array:
    """Compute ``x / (1 + abs(x))``. The infinities give -1 and 1.

    Examples
    --------
    >>> pt.nn.softsign(np.asarray([-np.inf, 1.0, 3.0]))
    array([-1.  ,  0.5 ,  0.75])
    """
    xp = array_namespace(x)
    near = xp.clip(x, -(2.0**60), 2.0**60)  # The 1 is lost to rounding by here.
    result: Array = near / (xp.abs(near) + 1)
    return result


@op("real", fuse_from=ALWAYS)
def tanhshrink(x: Array) -> Array:
    """Compute ``x - tanh(x)``, accurately near 0 too, where the two cancel.

    Examples
    --------
    >>> pt.nn.tanhshrink(np.asarray([3e-10, 100.0]))
    array([9.0e-30, 9.9e+01])
    """
    xp = array_namespace(x)
    small, terms = xp.abs(x) < 1, 6 if xp.finfo(x.dtype).bits == 32 else 10
    near = xp.where(small, x, 0.0)
    square = near * near
    series = near * square * polynomial(square, _SHRUNK[:terms]) / polynomial(square, _COSH[:terms])
    return xp.where(small, series, x - xp.tanh(x))


@op("real", fuse_from=ALWAYS)
def glu(x: Array, axis: int = -1) -> Array:
    """Compute the gated linear unit, ``a * sigmoid(b)``, of the two halves of ``x`` along an axis.

    Examples
    --------
    >>> pt.nn.glu(np.asarray([4.0, 6.0, 0.0, np.inf]))
    array([2., 6.])
    """
    axis = one_axis(axis, x.shape)
    if x.shape[axis] % 2:
        raise ValueError(f"x needs an even size along axis {axis}, but is {tuple(x.shape)}")
    xp = array_namespace(x)
    pairs = xp.reshape(x, (*x.shape[:axis], 2, x.shape[axis] // 2, *x.shape[axis + 1 :]))
    # Picked by a mask, both halves get their gradients in one pass. Those of slices are padded, then added.
    side = laid_along(xp, xp.iota(x, 2), axis, pairs.ndim)
    values, gates = (xp.sum(xp.where(side == half, pairs, 0.0), axis=axis) for half in range(2))
    return values * _sigmoid(gates)
