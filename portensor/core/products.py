"""Outer products and matrix products."""

from __future__ import annotations

from ..backends import Array, Operand, Weight, array_namespace
from ..base.shapes import broadcast, check_expands, one_axis
from ..dispatch import op
from .accumulate import accumulate, weighted


def _outer(a: Array, b: Array, axis: int) -> Array:
    first, second = a.shape, b.shape
    if len(first) != len(second) or not first:
        raise ValueError(
            f"a and b need the same rank, of 1 or more, but a is {tuple(first)} and b is {tuple(second)}"
        )
    axis = one_axis(axis, first)
    if len(first) > 1:
        try:
            broadcast(first[:axis] + first[axis + 1 :], second[:axis] + second[axis + 1 :])
        except ValueError:
            raise ValueError(
                f"a is {tuple(first)} and b is {tuple(second)}, which do not broadcast outside axis {axis}"
            ) from None
    before = (slice(None),) * axis
    return a[(*before, slice(None), None, ...)] * b[(*before, None, ...)]


@op("arithmetic", expands=True)
def outer(a: Array, b: Operand, *, out: Array | None = None) -> Array:
    """Take the outer product along the last axis.

    Computes ``r[..., i, j] = a[..., i] * b[..., j]``. The ranks must match, and the other axes broadcast.
    Nothing is flattened or conjugated, and integers stay integers.

    Examples
    --------
    >>> pt.outer(np.asarray([1, 2]), np.asarray([3, 4, 5]))
    array([[ 3,  4,  5],
           [ 6,  8, 10]])
    """
    return _outer(a, b, -1)


@op("arithmetic", expands=True)
def outer_dim(a: Array, b: Operand, axis: int, *, out: Array | None = None) -> Array:
    """Take the outer product along one axis.

    Computes ``r[..., i, j, ...] = a[..., i, ...] * b[..., j, ...]``. The ranks must match, and the other
    axes broadcast. A negative ``axis`` counts against the rank of the inputs.

    Examples
    --------
    >>> pt.outer_dim(np.ones((2, 5)), np.ones((3, 5)), 0).shape
    (2, 3, 5)
    """
    return _outer(a, b, axis)


def _product(a: Array, b: Array, transpose_a: bool, transpose_b: bool, names: str) -> Array:
    """Multiply each matrix of ``a`` by each matrix of ``b``."""
    first, second = a.shape, b.shape
    if len(first) < 2 or len(second) < 2:
        raise ValueError(f"{names} need a rank of 2 or more, but are {tuple(first)} and {tuple(second)}")
    columns, rows = first[-2 if transpose_a else -1], second[-1 if transpose_b else -2]
    if columns != rows:
        raise ValueError(
            f"{names} are {tuple(first)} and {tuple(second)}: after any transposes, "
            f"{columns} columns do not match {rows} rows"
        )
    xp = array_namespace(a, b)
    a = xp.matrix_transpose(a) if transpose_a else a
    b = xp.matrix_transpose(b) if transpose_b else b
    if len(first) > 2 and len(second) > 2:
        a = a[(..., *[None] * (len(second) - 2), slice(None), slice(None))]
    return xp.matmul(a, b)


@op("arithmetic", fuse_from=1 << 16, expands=True)
def matrix_mul(
    a: Array,
    b: Operand,
    *,
    alpha: Weight = 1,
    c: Operand | None = None,
    beta: Weight = 1,
    transpose_a: bool = False,
    transpose_b: bool = False,
    out: Array | None = None,
) -> Array:
    """Multiply every matrix of ``a`` by every matrix of ``b``.

    Computes ``alpha * (a @ b) + beta * c`` over the outer product of the batch axes: ``(*A, n, k)`` with
    ``(*B, k, m)`` gives ``(*A, *B, n, m)``. For paired batches use the standard's ``matmul``.

    Parameters
    ----------
    a, b : array
        Of rank 2 or more.
    alpha : scalar
        The weight of the product.
    c : array, optional
        Added to the product. It broadcasts to the result.
    beta : scalar
        The weight of ``c``. With 0, ``c`` is not read.
    transpose_a, transpose_b : bool
        Whether to swap the last two axes of an operand first.
    out : array, optional
        Where the result goes. It may be any operand.

    Examples
    --------
    >>> pt.matrix_mul(np.ones((5, 2, 3)), np.ones((7, 4, 3)), transpose_b=True).shape
    (5, 7, 2, 4)
    """
    return accumulate(weighted(_product(a, b, transpose_a, transpose_b, "a and b"), alpha), c, beta, "beta")


@op("arithmetic", fuse_from=1 << 16, expands=True)
def mul_and_shift(
    x: Array,
    w: Operand,
    b: Operand,
    *,
    alpha: Weight = 1,
    transpose_x: bool = False,
    transpose_w: bool = False,
    out: Array | None = None,
) -> Array:
    """Multiply matrices and add a bias.

    Computes ``alpha * matrix_mul(x, w) + b``. ``alpha`` does not scale the bias.

    Parameters
    ----------
    x, w : array
        Of rank 2 or more. Batch axes combine as in `matrix_mul`.
    b : array
        Broadcasts to the result by the standard's rule, so a bias for each row has shape ``(n, 1)``.
    alpha : scalar
        The weight of the product.
    transpose_x, transpose_w : bool
        Whether to swap the last two axes of an operand first.
    out : array, optional
        Where the result goes. It may be any operand.

    Examples
    --------
    >>> pt.mul_and_shift(np.asarray([[1, 2], [3, 4]]), [[0, 1], [1, 0]], [10, 20])
    array([[12, 21],
           [14, 23]])
    """
    product = _product(x, w, transpose_x, transpose_w, "x and w")
    check_expands("b", b.shape, product.shape)
    result: Array = weighted(product, alpha) + b
    return result
