"""Triangular systems, least squares and the matrix exponential, for stacks of matrices."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

from ..backends import Array, Operand, array_namespace
from ..backends.registry import is_array_or_tracer
from ..base.shapes import broadcast
from ..dispatch import NEVER, op
from ..primitives import triangular
from ..primitives.formulas import conj

_TRANSPOSES = {0: "N", 1: "T", 2: "C", "N": "N", "T": "T", "C": "C"}


def _check_square(name: str, shape: Any) -> None:
    if len(shape) < 2 or shape[-1] != shape[-2]:
        raise ValueError(f"{name} must be a square matrix or a stack of them, but is {tuple(shape)}")


def _check_flags(**flags: Any) -> None:
    for name, flag in flags.items():
        if flag not in (False, True):
            raise TypeError(f"{name} must be True or False, got {flag!r}")


def _as_columns(name: str, a: Any, b: Any) -> Any:
    """Check a right side against its matrix, and make a vector a column."""
    first, second = a.shape, b.shape
    if not second or second[-2 if len(second) > 1 else 0] != first[-2]:
        raise ValueError(
            f"b must be a vector of {first[-2]} elements or have {first[-2]} rows, as {name} is "
            f"{tuple(first)}, but is {tuple(second)}; give a stack of vectors as b[..., None]"
        )
    if len(first) > 2 and len(second) > 2:
        try:
            broadcast(tuple(first[:-2]), tuple(second[:-2]))
        except ValueError:
            raise ValueError(
                f"{name} is {tuple(first)} and b is {tuple(second)}, whose leading axes do not broadcast"
            ) from None
    return b[:, None] if len(second) == 1 else b


@op("floating", fuse_from=NEVER)
def solve_triangular(
    a: Array, b: Operand, trans: int | str = 0, lower: bool = False, unit_diagonal: bool = False
) -> Array:
    """Solve ``a @ x = b`` for a triangular ``a``, as ``scipy.linalg.solve_triangular`` does.

    The other triangle is not read, and has a gradient of 0. A zero on the diagonal gives infinities or NaN.

    Parameters
    ----------
    a : array
        Of shape ``(..., n, n)``.
    b : array
        Of shape ``(n,)`` or ``(..., n, k)``. The leading axes broadcast.
    trans : {0, 1, 2, "N", "T", "C"}
        Whether to solve with ``a``, its transpose or its conjugate transpose.
    lower : bool
        Whether to read the lower triangle of ``a``, and not the upper.
    unit_diagonal : bool
        Whether to take the diagonal to be all ones.

    Examples
    --------
    >>> pt.solve_triangular(np.asarray([[2.0, 0.0], [1.0, 4.0]]), [2, 9], lower=True)
    array([1., 2.])
    """
    if not isinstance(trans, (int, str)) or (form := _TRANSPOSES.get(trans)) is None:
        raise ValueError(f"trans must be 0, 1, 2, 'N', 'T' or 'C', got {trans!r}")
    if type(lower) is not bool or type(unit_diagonal) is not bool:
        _check_flags(lower=lower, unit_diagonal=unit_diagonal)
    _check_square("a", a.shape)
    xp, columns = array_namespace(a, b), _as_columns("a", a, b)
    if form != "N":
        a, lower = xp.matrix_transpose(conj(xp, a) if form == "C" else a), not lower
    x: Array = xp.solve_triangular(a, columns, bool(lower), bool(unit_diagonal))
    return x[..., 0] if b.ndim == 1 else x


@op("floating", fuse_from=NEVER)
def _cho_solve(c: Array, b: Operand, lower: bool) -> Array:
    if type(lower) is not bool:
        _check_flags(lower=lower)
    _check_square("c", c.shape)
    xp, columns = array_namespace(c, b), _as_columns("c", c, b)
    x: Array = triangular.cho_solve(xp, c, columns, bool(lower))
    return x[..., 0] if b.ndim == 1 else x


def cho_solve(c: Array | tuple[Array, bool], b: Operand, *, lower: bool | None = None) -> Array:
    """Solve ``a @ x = b``, given the Cholesky factor of ``a``. Only the factor's own triangle is read.

    Parameters
    ----------
    c : array, or a pair of an array and a bool
        The factor, of shape ``(..., n, n)``, or ``(factor, lower)`` as ``scipy.linalg.cho_solve`` takes it.
    b : array
        Of shape ``(n,)`` or ``(..., n, k)``. The leading axes broadcast.
    lower : bool, optional
        Whether the factor is lower triangular. By default it is, as ``xp.linalg.cholesky`` gives it.

    Examples
    --------
    >>> factor = np.linalg.cholesky(np.asarray([[4.0, 2.0], [2.0, 5.0]]))
    >>> pt.cho_solve(factor, [8, 12]), pt.cho_solve((factor.T, False), [8, 12])
    (array([1., 2.]), array([1., 2.]))
    """
    if type(c) is tuple and len(c) == 2 and is_array_or_tracer(c[0]) and not getattr(c[1], "ndim", 0):
        if lower is not None:
            raise TypeError("cho_solve: lower is given twice, in the pair and as a keyword")
        c, lower = c
    x: Array = _cho_solve(c, b, True if lower is None else lower)  # type: ignore[type-var, assignment]
    return x


@op("floating", fuse_from=NEVER)
def lstsq(a: Array, b: Operand, rcond: float | None = None) -> tuple[Array, Array, Array, Array]:
    """Find the ``x`` that minimises the norm of ``a @ x - b``, and of several such, the shortest.

    It is ``np.linalg.lstsq`` for stacks, except that the residuals are given whatever the rank. A matrix that
    is not finite gives NaN. Derivatives hold the rank fixed, and take the singular values that are dropped
    to be 0. On Dask, a tall ``a`` is read once, and need not fit in memory.

    Parameters
    ----------
    a : array
        Of shape ``(..., m, n)``.
    b : array
        Of shape ``(m,)`` or ``(..., m, k)``. The leading axes broadcast.
    rcond : float, optional
        Singular values up to this share of the largest are dropped. The default is ``max(m, n)`` times the
        epsilon of float64. In lower precision it is at least ``min(m, n)`` times the epsilon of float32.

    Returns
    -------
    x : array
        Of shape ``(..., n, k)``, or ``(..., n)`` for a vector.
    residuals : array
        The sum of the squared errors for each column of ``b``, of shape ``(..., k)``. A vector is one column.
    rank : array
        How many singular values were kept, of shape ``(...)``.
    s : array
        The singular values, in descending order.

    Examples
    --------
    >>> x, residuals, rank, s = pt.lstsq(np.asarray([[1.0, 0.0], [1.0, 1.0], [1.0, 2.0]]), [0, 3, 3])
    >>> x, residuals, rank
    (array([0.5, 1.5]), array([1.5]), array(2))
    """
    if a.ndim < 2:
        raise ValueError(f"a needs a rank of 2 or more, but is {tuple(a.shape)}")
    xp, columns, sizes = array_namespace(a, b), _as_columns("a", a, b), a.shape[-2:]
    if rcond is None:
        # max(m, n) times float32's epsilon would drop every singular value from 2**23 rows on.
        rcond = max(max(sizes) * 2.0**-52, min(sizes) * float(xp.finfo(a.dtype).eps))
    elif isinstance(rcond, bool) or not isinstance(rcond, Real):
        raise TypeError(f"rcond must be a real number or None, got {rcond!r}")
    elif not 0 <= rcond < math.inf:
        raise ValueError(f"rcond must be finite and not negative, got {rcond}")
    x, residuals, rank, values = xp.lstsq(a, columns, float(rcond))
    return x[..., 0] if b.ndim == 1 else x, residuals, rank, values


@op("floating", fuse_from=NEVER)
def expm(a: Array) -> Array:
    """Compute the exponential of each square matrix: ``I + a + a @ a / 2 + ...``.

    A matrix that is not finite gives NaN. Inside ``jax.jit``, ``torch.compile`` and ``torch.vmap``, where the
    number of squarings cannot follow the values, so does one whose norm is above about ``1e12``.

    Examples
    --------
    >>> pt.expm(np.asarray([[0.0, 2.0], [0.0, 0.0]]))
    array([[1., 2.],
           [0., 1.]])
    """
    _check_square("a", a.shape)
    result: Array = array_namespace(a).expm(a)
    return result
