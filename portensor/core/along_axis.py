"""Arithmetic between an array and a vector laid along one of its axes, or another array that broadcasts."""

from __future__ import annotations

import math

from ..backends import Array, Operand, Weight, array_namespace
from ..base.shapes import check_expands, one_axis
from ..dispatch import op
from .accumulate import accumulate, weighted


def _laid_along(a: Array, b: Array, axis: int) -> Array:
    shape = a.shape
    index = one_axis(axis, shape)
    if (count := math.prod(b.shape)) != shape[index]:
        raise ValueError(
            f"b has {count} elements, but a.shape[{axis}] is {shape[index]} (a is {tuple(shape)})"
        )
    wanted = (count,) + (1,) * (len(shape) - index - 1)
    return b if b.shape == wanted else array_namespace(b).reshape(b, wanted)


@op("arithmetic")
def multiply_dim(
    a: Array, b: Operand, axis: int, *, c: Operand | None = None, alpha: Weight = 1, out: Array | None = None
) -> Array:
    """Multiply each slice along an axis by one element of ``b``.

    Computes ``a * B + alpha * c``, where ``B`` is ``b`` laid along ``axis`` of ``a``.

    Parameters
    ----------
    a : array
    b : array
        Any shape with exactly ``a.shape[axis]`` elements, read in row-major order.
    axis : int
    c : array, optional
        Added to the product. It broadcasts to the shape of ``a``.
    alpha : scalar
        The weight of ``c``. With 0, ``c`` is not read, so a NaN in it does not leak.
    out : array, optional
        Where the result goes. It may be ``a`` or ``c``.

    Examples
    --------
    >>> a = np.ones((2, 3))
    >>> pt.multiply_dim(a, [2, 3], 0, c=a, alpha=0.5)
    array([[2.5, 2.5, 2.5],
           [3.5, 3.5, 3.5]])
    """
    return accumulate(a * _laid_along(a, b, axis), c, alpha, "alpha")


@op("floating")
def div_dim(
    a: Array, b: Operand, axis: int, *, c: Operand | None = None, alpha: Weight = 1, out: Array | None = None
) -> Array:
    """Divide each slice along an axis by one element of ``b``.

    Computes ``a / B + alpha * c``, with the arguments of `multiply_dim`. Integers become the default
    floating dtype. Division by zero gives an infinity or NaN, with no warning.

    Examples
    --------
    >>> pt.div_dim(np.asarray([[2, 6], [4, 3]]), [2, 3], -1)
    array([[1., 2.],
           [2., 1.]])
    """
    return accumulate(a / _laid_along(a, b, axis), c, alpha, "alpha")


@op("arithmetic")
def add_dim(a: Array, b: Operand, axis: int, *, beta: Weight = 1, out: Array | None = None) -> Array:
    """Add one element of ``b`` to each slice along an axis.

    Computes ``a + beta * B``, where ``B`` is ``b`` laid along ``axis`` of ``a``.

    Parameters
    ----------
    a : array
    b : array
        Any shape with exactly ``a.shape[axis]`` elements, read in row-major order.
    axis : int
    beta : scalar
        The weight of ``b``. -1 subtracts, unsigned integers included.
    out : array, optional
        Where the result goes. It may be ``a``.

    Examples
    --------
    >>> pt.add_dim(np.zeros((2, 2), int), [1, 2], 0, beta=-1)
    array([[-1, -1],
           [-2, -2]])
    """
    return a + weighted(_laid_along(a, b, axis), beta)


@op("arithmetic")
def multiply_broadcast(
    a: Array, b: Operand, *, c: Operand | None = None, beta: Weight = 1, out: Array | None = None
) -> Array:
    """Multiply by an array that broadcasts to the shape of ``a``.

    Computes ``a * b + beta * c``. Only ``b`` and ``c`` expand: the result has the shape of ``a``.

    Parameters
    ----------
    a, b : array
    c : array, optional
        Added to the product.
    beta : scalar
        The weight of ``c``. With 0, ``c`` is not read.
    out : array, optional
        Where the result goes. It may be ``a`` or ``c``.

    Examples
    --------
    >>> pt.multiply_broadcast(np.ones((2, 2)), [[2], [3]])
    array([[2., 2.],
           [3., 3.]])
    """
    check_expands("b", b.shape, a.shape, "the shape of a")
    product: Array = a * b
    return accumulate(product, c, beta, "beta")
