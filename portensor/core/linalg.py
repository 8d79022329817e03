"""Norms, distances and a factorisation."""

from __future__ import annotations

import math
from numbers import Real

from ..backends import Array, Axes, Operand, array_namespace
from ..base.scaling import inverse_root, rescaled
from ..base.shapes import broadcast, one_axis, some_axes
from ..dispatch import ALWAYS, NEVER, op
from ..primitives.lu import lu as portable_lu


@op("real", fuse_from=ALWAYS)
def normalize(x: Array, axis: Axes = -1, ord: float = 2) -> Array:
    """Divide each vector by its norm, which neither overflows nor underflows. A zero vector stays zero.

    Parameters
    ----------
    x : array
        Real input.
    axis : int or tuple of int or None
        The axes that each vector lies along.
    ord : float
        The order of the norm: 1 or more, or ``inf``.

    Examples
    --------
    >>> pt.normalize(np.asarray([[3e300, 4e300], [0.0, 0.0]]))
    array([[0.6, 0.8],
           [0. , 0. ]])
    """
    if isinstance(ord, bool) or not isinstance(ord, Real):
        raise TypeError(f"ord must be a real number, got {ord!r}")
    if not ord >= 1:
        raise ValueError(f"ord must be 1 or more, got {ord}")
    xp, axes = array_namespace(x), some_axes(axis, x.shape)
    if 0 in x.shape:
        return x * 1.0
    scaled, _ = rescaled(xp, x, axes)
    if ord == 2:
        inverse = inverse_root(xp, xp.sum(scaled * scaled, axis=axes, keepdims=True))
        return xp.astype(scaled * inverse, x.dtype, copy=False)
    sizes = xp.abs(scaled)
    norm = (xp.sum if ord == 1 else xp.max)(sizes, axis=axes, keepdims=True)
    zero = xp.equal(norm, 0.0)
    norm = xp.where(zero, 1.0, norm)
    if 1 < ord < math.inf:  # Relative to the largest, no power overflows.
        top = xp.stop_gradient(norm)
        powers = xp.sum((sizes / top) ** float(ord), axis=axes, keepdims=True)
        norm = xp.where(xp.isinf(top), top, top * xp.where(zero, 1.0, powers) ** (1 / float(ord)))
    return xp.astype(xp.where(zero, 0.0, scaled / norm), x.dtype, copy=False)


@op("real", fuse_from=ALWAYS)
def cosine_similarity(a: Array, b: Operand, axis: int = -1) -> Array:
    """Compute the cosine of the angle between vectors along an axis. It is 0 beside a zero vector.

    The other axes broadcast, and ``axis`` counts in the broadcast shape. No size of vector overflows or
    underflows.

    Examples
    --------
    >>> pt.cosine_similarity(np.asarray([[1.0, 0.0], [3e-200, 4e-200]]), [2, 0])
    array([1. , 0.6])
    """
    xp, dtype, shape = array_namespace(a, b), a.dtype, broadcast(tuple(a.shape), tuple(b.shape))
    index = one_axis(axis, shape)
    given = [xp.reshape(x, (1,) * (len(shape) - x.ndim) + tuple(x.shape)) for x in (a, b)]
    if given[0].shape[index] != given[1].shape[index]:
        raise ValueError(f"a is {tuple(a.shape)} and b is {tuple(b.shape)}, which differ along axis {axis}")
    u, v = (rescaled(xp, x, (index,))[0] for x in given)
    cosine = xp.sum(u * v, axis=index)
    for x in (u, v):
        cosine = cosine * inverse_root(xp, xp.sum(x * x, axis=index))
    # Rounding must not take it past 1, where acos is NaN. The derivatives are left as they are.
    fixed = xp.stop_gradient(cosine)
    return xp.astype(cosine - (fixed - xp.minimum(xp.maximum(fixed, -1.0), 1.0)), dtype, copy=False)


@op("real", fuse_from=ALWAYS)
def cdist(a: Array, b: Operand) -> Array:
    """Compute the Euclidean distance from each row of ``a`` to each row of ``b``.

    ``(..., n, d)`` with ``(..., m, d)`` gives ``(..., n, m)``. It runs as a matrix product, but rows that are
    close, or far from the origin, get their distances to full accuracy, and equal rows get exactly 0.

    Examples
    --------
    >>> pt.cdist(np.asarray([[0.0, 0.0], [3.0, 4.0]]), [[3, 4]])
    array([[5.],
           [0.]])
    """
    first, second = tuple(a.shape), tuple(b.shape)
    if min(len(first), len(second)) < 2 or first[-1] != second[-1]:
        raise ValueError(
            f"a and b need a rank of 2 or more and rows of one length, but are {first} and {second}"
        )
    try:
        broadcast(first[:-2], second[:-2])
    except ValueError:
        raise ValueError(f"a is {first} and b is {second}, whose leading axes do not broadcast") from None
    return array_namespace(a, b).distances(a, b)


@op("floating", fuse_from=NEVER)
def lu(x: Array) -> tuple[Array, Array, Array]:
    """Factorise each matrix as ``P @ L @ U``, with partial pivoting.

    For an ``(m, n)`` matrix and ``k = min(m, n)``, ``P`` is an ``(m, m)`` permutation, ``L`` is ``(m, k)``
    and unit lower triangular, and ``U`` is ``(k, n)`` and upper triangular. A singular matrix is no error.

    Examples
    --------
    >>> P, L, U = pt.lu(np.asarray([[1.0, 2.0], [2.0, 2.0]]))
    >>> U
    array([[2., 2.],
           [0., 1.]])
    """
    if x.ndim < 2:
        raise ValueError(f"x needs a rank of 2 or more, but is {tuple(x.shape)}")
    xp = array_namespace(x)
    permutation, lower, upper = portable_lu(xp, x) if 0 in x.shape else xp.lu(x)
    return permutation, lower, upper
