"""Special functions."""

from __future__ import annotations

from ..backends import Array, array_namespace
from ..dispatch import op


@op("real", needs="erf")
def erf(x: Array) -> Array:
    """Compute the error function, ``2 / sqrt(pi)`` times the integral of ``exp(-t**2)`` from 0 to ``x``.

    Examples
    --------
    >>> pt.erf(np.asarray([-np.inf, 0.0, 1.0]))
    array([-1.        ,  0.        ,  0.84270079])
    """
    return array_namespace(x).erf(x)
