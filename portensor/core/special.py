"""Special functions."""

from __future__ import annotations

from ..backends import Array, Operand, array_namespace
from ..base.shapes import broadcast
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


@op("real", needs="erfc")
def erfc(x: Array) -> Array:
    """Compute ``1 - erf(x)``, which keeps its relative accuracy for large ``x``.

    Examples
    --------
    >>> pt.erfc(np.asarray([0.0, 10.0]))
    array([1.00000000e+00, 2.08848758e-45])
    """
    return array_namespace(x).erfc(x)


@op("ordered", expands=True)
def fmod(a: Array, b: Operand) -> Array:
    """Compute the exact remainder of ``a / b`` that has the sign of ``a``, as C does.

    The operands broadcast. A divisor of 0 gives NaN, or for integers 0.

    Examples
    --------
    >>> pt.fmod(np.asarray([-7, 7]), 3)
    array([-1,  1])
    """
    xp = array_namespace(a, b)
    shape = broadcast(tuple(a.shape), tuple(b.shape))
    if a.dtype == xp.bool:
        return xp.logical_and(xp.broadcast_to(a, shape), xp.zeros_like(b))  # type: ignore[no-any-return]
    if xp.isdtype(a.dtype, "real floating"):
        negative = xp.signbit(a)
        rest = xp.remainder(xp.where(negative, xp.negative(a), a), xp.abs(b))
        return xp.where(negative, -rest, rest)
    # Libraries differ on these divisors, and some trap. Both leave nothing, as 1 does.
    signed = xp.isdtype(a.dtype, "signed integer")
    b = xp.where((b == 0) | (b == -1) if signed else b == 0, xp.ones_like(b), b)
    rest = xp.remainder(a, b)
    return xp.where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest) if signed else rest
