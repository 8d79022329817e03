"""Windows that are sums of cosines."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ...backends import array_namespace, backend_of
from ...backends.registry import plain_like
from ...base.dtypes import KIND
from ...base.shapes import integer
from ...dispatch.composites import named
from ..nn import scalars

_PRECISIONS = {"complex64": "float32", "complex128": "float64"}


def _sum_of_cosines(factors: Sequence[float], length: int, periodic: bool, dtype: Any, like: Any) -> Any:
    """Return the polynomial with these factors, highest first, of ``sin(pi * k / period) ** 2``.

    In that form the ends are exact, and nothing cancels near them.
    """
    length, beside = integer(length, "window_length"), plain_like(like)
    if length < 0:
        raise ValueError(f"window_length must not be negative, got {length}")
    xp, backend = array_namespace(beside), backend_of(beside)
    if dtype is not None:
        name = backend.named(dtype)
    elif like is not None and KIND[own := backend.dtype_name(like.dtype)] in "fc":
        name = _PRECISIONS.get(own, own)
    else:
        name = backend.default_dtype("f", beside)
    if KIND[name] != "f":
        raise TypeError(f"dtype must be real floating, got {name}")
    period = max(length if periodic else length - 1, 1)
    places = xp.iota(beside, length)
    places = xp.astype(xp.minimum(places, period - places), backend.dtypes[backend.arithmetic_dtype(name)])
    rise = xp.square(xp.sin(xp.widened(places) * (math.pi / period)))
    window = xp.full_like(rise, factors[0] if length > 1 else 1.0)
    for factor in factors[1:] if length > 1 else ():
        window = window * rise + factor
    return xp.astype(window, backend.dtypes[name])


@named
def hann_window(window_length: int, periodic: bool = True, *, dtype: Any = None, like: Any = None) -> Any:
    """Return ``0.5 - 0.5 * cos(2 * pi * k / period)``. A window of one element is 1.

    Parameters
    ----------
    window_length : int
    periodic : bool
        Whether the period is ``window_length``, as suits `stft`, or one less, which makes it symmetric.
    dtype : dtype, optional
        By default real, of the precision of ``like``, or if that is not floating, the backend's default.
    like : array, optional
        Gives the library and the device; by default, NumPy's.

    Examples
    --------
    >>> pt.signal.hann_window(4)
    array([0. , 0.5, 1. , 0.5])
    """
    return _sum_of_cosines((1.0, 0.0), window_length, periodic, dtype, like)


@named
def hamming_window(
    window_length: int,
    periodic: bool = True,
    alpha: float = 0.54,
    beta: float = 0.46,
    *,
    dtype: Any = None,
    like: Any = None,
) -> Any:
    """Return ``alpha - beta * cos(2 * pi * k / period)``. The other options are those of `hann_window`.

    Examples
    --------
    >>> pt.signal.hamming_window(5, periodic=False)
    array([0.08, 0.54, 1.  , 0.54, 0.08])
    """
    alpha, beta = scalars.finite(alpha, "alpha"), scalars.finite(beta, "beta")
    return _sum_of_cosines((2 * beta, alpha - beta), window_length, periodic, dtype, like)


@named
def blackman_window(window_length: int, periodic: bool = True, *, dtype: Any = None, like: Any = None) -> Any:
    """Return ``0.42 - 0.5 * cos(t) + 0.08 * cos(2 * t)``, with ``t = 2 * pi * k / period``.

    The options are those of `hann_window`.

    Examples
    --------
    >>> pt.signal.blackman_window(4)
    array([0.  , 0.34, 1.  , 0.34])
    """
    return _sum_of_cosines((0.64, 0.36, 0.0), window_length, periodic, dtype, like)
