"""Special functions, with the names and the conventions of ``scipy.special``, for real arguments."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from ..backends import Array, Operand, array_namespace
from ..base.shapes import broadcast
from ..core.special import erf, erfc
from ..core.statistics import logsumexp
from ..dispatch import ALWAYS, op
from .nn import logsigmoid as log_expit
from .nn import sigmoid as expit

__all__ = [
    "betaln",
    "digamma",
    "entr",
    "erf",
    "erfc",
    "erfinv",
    "expit",
    "gamma",
    "gammaln",
    "i0",
    "log_expit",
    "log_ndtr",
    "logit",
    "logsumexp",
    "ndtr",
    "ndtri",
    "polygamma",
    "psi",
    "xlog1py",
    "xlogy",
]

_HIGHEST_ORDER = 1000


@op("real", fuse_from=ALWAYS)
def gammaln(x: Array) -> Array:
    """Compute ``log(abs(gamma(x)))``. It is ``inf`` at 0, at the negative integers and at both infinities.

    Examples
    --------
    >>> pt.special.gammaln(np.asarray([0.5, 1.0, 1e6, -2.0]))
    array([5.72364943e-01, 0.00000000e+00, 1.28155046e+07,            inf])
    """
    return array_namespace(x).gammaln(x)


@op("real", fuse_from=ALWAYS)
def gamma(x: Array) -> Array:
    """Compute the gamma function, which at a positive integer is the factorial of ``x - 1``.

    Every factorial that the dtype holds is exact. At 0 it is an infinity with the sign of the zero, and at
    the negative integers it is NaN.

    Examples
    --------
    >>> pt.special.gamma(np.asarray([5.0, 0.5, -0.5, -1.0]))
    array([24.        ,  1.77245385, -3.5449077 ,         nan])
    """
    return array_namespace(x).gamma(x)


@op("real", fuse_from=ALWAYS)
def digamma(x: Array) -> Array:
    """Compute the derivative of `gammaln`. It is ``-inf`` at 0, and NaN at the negative integers.

    Examples
    --------
    >>> pt.special.digamma(np.asarray([1.0, -0.5, 0.0]))
    array([-0.57721566,  0.03648997,        -inf])
    """
    return array_namespace(x).digamma(x)


psi = digamma


@op("real", fuse_from=ALWAYS)
def polygamma(n: int, x: Array) -> Array:
    """Compute the ``n``-th derivative of `digamma`.

    Parameters
    ----------
    n : int
        The order, from 0 to 1000.
    x : array
        Real input. At 0 and at the negative integers, a positive order gives the limit from the right.

    Examples
    --------
    >>> pt.special.polygamma(1, np.asarray([1.0, -0.5, 0.0]))
    array([1.64493407, 8.9348022 ,        inf])
    """
    try:
        order = operator.index(n)
    except TypeError:
        raise TypeError(f"n must be one integer, got {type(n).__name__}") from None
    if not 0 <= order <= _HIGHEST_ORDER:
        raise ValueError(f"n must be from 0 to {_HIGHEST_ORDER}, got {order}")
    xp = array_namespace(x)
    return xp.digamma_derivative(x, order) if order else xp.digamma(x)


@op("real", fuse_from=ALWAYS, expands=True)
def betaln(a: Array, b: Operand) -> Array:
    """Compute ``log(abs(gamma(a) * gamma(b) / gamma(a + b)))``. The operands broadcast.

    Unlike a sum of three `gammaln`, it and its gradient stay accurate when one operand is huge.

    Examples
    --------
    >>> pt.special.betaln(np.asarray([1.0, 2.0, 1e20]), 1)
    array([  0.        ,  -0.69314718, -46.05170186])
    """
    broadcast(tuple(a.shape), tuple(b.shape))
    return array_namespace(a, b).betaln(a, b)


@op("real", fuse_from=ALWAYS)
def ndtr(x: Array) -> Array:
    """Compute the probability that a standard normal variable is below ``x``, accurately in the lower tail.

    Examples
    --------
    >>> pt.special.ndtr(np.asarray([-30.0, 0.0, 1.96]))
    array([4.90671393e-198, 5.00000000e-001, 9.75002105e-001])
    """
    return array_namespace(x).ndtr(x)


@op("real", fuse_from=ALWAYS)
def log_ndtr(x: Array) -> Array:
    """Compute ``log(ndtr(x))``. It and its derivatives are accurate in both tails.

    Examples
    --------
    >>> pt.special.log_ndtr(np.asarray([-100.0, 0.0, 10.0]))
    array([-5.00552421e+03, -6.93147181e-01, -7.61985302e-24])
    """
    return array_namespace(x).log_ndtr(x)


@op("real", fuse_from=ALWAYS)
def ndtri(x: Array) -> Array:
    """Compute the standard normal quantile, the inverse of `ndtr`. Outside 0 to 1 it is NaN.

    Examples
    --------
    >>> pt.special.ndtri(np.asarray([0.0, 1e-300, 0.5, 0.975]))
    array([        -inf, -37.0470963 ,   0.        ,   1.95996398])
    """
    return array_namespace(x).ndtri(x)


@op("real", fuse_from=ALWAYS)
def erfinv(x: Array) -> Array:
    """Compute the inverse of `erf`. Outside -1 to 1 it is NaN.

    Examples
    --------
    >>> pt.special.erfinv(np.asarray([-1.0, 0.0, 0.5]))
    array([      -inf, 0.        , 0.47693628])
    """
    return array_namespace(x).erfinv(x)


@op("real", fuse_from=ALWAYS)
def logit(x: Array) -> Array:
    """Compute ``log(x / (1 - x))``, the inverse of `expit`, accurately near 1/2. Outside 0 to 1 it is NaN.

    Examples
    --------
    >>> pt.special.logit(np.asarray([0.0, 0.5, 0.75]))
    array([      -inf, 0.        , 1.09861229])
    """
    return array_namespace(x).logit(x)


def _times(x: Array, y: Array, function: Callable[[Array], Array], edge: float) -> Array:
    """Return ``x * function(y)``, which is 0 where ``x`` is. The function is finite above ``edge``."""
    xp = array_namespace(x, y)
    broadcast(tuple(x.shape), tuple(y.shape))
    unused = xp.equal(x, 0.0) & (xp.less_equal(y, edge) | xp.equal(y, math.inf))
    return x * function(xp.where(unused, edge + 1, y)) + 0.0  # The sum turns -0 into 0.


@op("real", fuse_from=ALWAYS, expands=True)
def xlogy(x: Array, y: Operand) -> Array:
    """Compute ``x * log(y)``, which is 0 where ``x`` is 0 and ``y`` is not NaN. The operands broadcast.

    Where that rule replaces a product that is not finite, the gradients are 0.

    Examples
    --------
    >>> pt.special.xlogy(np.asarray([0.0, 2.0]), np.asarray([0.0, 0.5]))
    array([ 0.        , -1.38629436])
    """
    return _times(x, y, array_namespace(x, y).log, 0.0)


@op("real", fuse_from=ALWAYS, expands=True)
def xlog1py(x: Array, y: Operand) -> Array:
    """Compute ``x * log1p(y)``, with the same rule for 0 as `xlogy`.

    Examples
    --------
    >>> pt.special.xlog1py(np.asarray([0.0, 2.0]), np.asarray([-1.0, 1e-20]))
    array([0.e+00, 2.e-20])
    """
    return _times(x, y, array_namespace(x, y).log1p, -1.0)


@op("real", fuse_from=ALWAYS)
def entr(x: Array) -> Array:
    """Compute ``-x * log(x)``, a term of an entropy. It is 0 at 0 and ``-inf`` below, with a gradient of 0.

    Examples
    --------
    >>> pt.special.entr(np.asarray([-1.0, 0.0, 0.5]))
    array([      -inf, 0.        , 0.34657359])
    """
    xp = array_namespace(x)
    inside = xp.where(xp.less_equal(x, 0.0), 1.0, x)
    return xp.where(x < 0, -math.inf, inside * -1 * xp.log(inside) + 0.0)


@op("real", fuse_from=ALWAYS)
def i0(x: Array) -> Array:
    """Compute the modified Bessel function of the first kind and of order 0. At ``-inf`` it is ``inf``.

    Examples
    --------
    >>> pt.special.i0(np.asarray([0.0, -1.0, 713.0]))
    array([1.00000000e+000, 1.26606588e+000, 6.70512826e+307])
    """
    return array_namespace(x).i0_derivative(x, 0, 0)
