"""Covariance."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

from ..backends import Array, Operand, Unpromoted, array_namespace
from ..dispatch import named, op
from .statistics import checked_correction


def _variables(xp: Any, name: str, x: Any, rowvar: bool) -> Any:
    """Return a matrix with a row for each variable."""
    if x.ndim not in (1, 2):
        raise ValueError(f"{name} must be a vector or a matrix, but is {tuple(x.shape)}")
    return x[None, :] if x.ndim == 1 else x if rowvar else xp.matrix_transpose(x)


@op("floating", fuse_from=1 << 12)
def _cov(
    x: Array,
    rowvar: bool,
    correction: float,
    y: Operand | None = None,
    fweights: Unpromoted | None = None,
    aweights: Unpromoted | None = None,
) -> Array:
    xp: Any = array_namespace(x)
    rows, complex_input = _variables(xp, "x", x, rowvar), xp.isdtype(x.dtype, "complex floating")
    count = rows.shape[1]
    if y is not None:
        if (more := _variables(xp, "y", y, rowvar)).shape[1] != count:
            raise ValueError(f"x has {count} observations, but y has {more.shape[1]}")
        rows = xp.concat([rows, more])
    real, weights = (xp.real(x) if complex_input else x).dtype, None
    for name, each in (("fweights", fweights), ("aweights", aweights)):
        if each is not None:
            if tuple(each.shape) != (count,):
                raise ValueError(f"{name} is {tuple(each.shape)}, but there are {count} observations")
            weights = xp.astype(each, real) if weights is None else weights * xp.astype(each, real)
    if weights is None:
        # A power of two is exact, and keeps the sums from overflowing where their means would not.
        shares, total = 2.0 ** -count.bit_length(), count * 2.0 ** -count.bit_length()
        shrink = 2.0 ** -(count.bit_length() // 2 + 1)
        freedom = (count - correction) * shrink**2 if count > correction else math.nan
    else:
        shares, total, shrink = weights / xp.sum(weights), 1.0, 1.0
        lost = (
            1 / xp.sum(weights)
            if aweights is None
            else xp.sum(shares * xp.astype(aweights, real)) / xp.sum(weights)
        )
        freedom = xp.where(correction * lost < 1, 1 - correction * lost, math.nan)
    # The second round takes off what the rounding of a large mean left.
    centred = rows - xp.stop_gradient(xp.sum(rows * shares, axis=1, keepdims=True) / (total or 1.0))
    centred = (centred - xp.sum(centred * shares, axis=1, keepdims=True) / (total or 1.0)) * shrink
    other = centred if weights is None else centred * shares
    result: Array = (
        xp.matmul(centred, xp.matrix_transpose(xp.conj(other) if complex_input else other)) / freedom
    )
    return xp.reshape(result, ()) if rows.shape[0] == 1 else result


def _checked_weights(name: str, weights: Any, whole: bool) -> Any:
    message = f"{name} must not be negative{', or fractions' if whole else ''}"
    if isinstance(weights, (list, tuple)):
        if any(isinstance(each, Real) and (each < 0 or (whole and each % 1)) for each in weights):
            raise ValueError(message)
    elif hasattr(weights, "shape"):
        xp = array_namespace(weights)
        if xp.isdtype(weights.dtype, "complex floating"):
            raise TypeError(f"{name} must be real, got {weights.dtype}")
        if xp.isdtype(weights.dtype, ("signed integer", "real floating")):
            return xp.checked(
                weights, (weights >= 0) & (weights == xp.round(weights)) if whole else weights >= 0, message
            )
    return weights


@named
def cov(
    x: Array,
    y: Operand | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: float | None = None,
    fweights: Unpromoted | None = None,
    aweights: Unpromoted | None = None,
) -> Array:
    """Return the covariance of each pair of variables, as ``numpy.cov`` does. A large mean costs no accuracy.

    One variable gives an array with no axes. Floats keep their dtype. With no degrees of freedom, the result
    is NaN.

    Parameters
    ----------
    x : array
        A vector of observations, or a matrix with one for each variable.
    y : array, optional
        More variables, laid out in the same way.
    rowvar : bool
        Whether each variable is a row. For a tall matrix of samples by features, pass False.
    bias : bool
        Whether to divide by the number of observations, rather than by one less.
    ddof : float, optional
        What to take off the number of observations. It overrides ``bias``.
    fweights, aweights : array, optional
        How often each observation was made, and how much it counts for. They do not affect the dtype.

    Examples
    --------
    >>> pt.cov(np.asarray([[1e9, 3.0], [1e9 + 1, 1.0], [1e9 + 2, -1.0]]), rowvar=False)
    array([[ 1., -2.],
           [-2.,  4.]])
    """
    correction = float(not bias) if ddof is None else checked_correction(ddof, "ddof")
    fweights, aweights = (
        _checked_weights("fweights", fweights, True),
        _checked_weights("aweights", aweights, False),
    )
    return _cov(x, bool(rowvar), correction, y, fweights, aweights)
