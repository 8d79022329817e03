"""The error function and its complement. ``tools/fit_polynomials.py`` fits the coefficients."""

import math
from typing import Any

from .formula import Maths, at_most, polynomial, special

# fmt: off
# erf(x) / x - 1 as a polynomial in x**2, for |x| < 1.
_NEAR_ZERO = {
    32: (0.12837916572711308, -0.3761262582846276, 0.11283585208088169, -0.026853814786269532,
         0.005188333647267982, -0.0008010249887845274, 7.85405778765581e-05),
    64: (0.1283791670955126, -0.3761263890318375, 0.11283791670954857, -0.026866170645072913,
         0.005223977624781049, -0.0008548326978753564, 0.00012055331037339923, -1.4925593517985696e-05,
         1.6460973001827513e-06, -1.6350027241369643e-07, 1.4657893749042305e-08, -1.1365720750942109e-09,
         5.945355838616134e-11),
}
# erfc(x) * exp(x**2) as a ratio of polynomials, from 0 to where erfc has underflowed.
_UNDERFLOW = {32: 10.5, 64: 27.5}
_NUMERATOR = {
    32: (1.0, 1.2420114352894203, 0.7353942885355466, 0.23103259607112162, 0.033179839266503405),
    64: (1.0, 2.341855784688766, 2.718736636247432, 2.0217875910104355, 1.056613060724394, 0.4036562099528879,
         0.1140090806815979, 0.02353704099924183, 0.0034122647207737574, 0.00031591455760186484,
         1.435991215605198e-05),
}
_DENOMINATOR = {
    32: (1.0, 2.3703912292515055, 2.4100843094477185, 1.332446390317797, 0.40951935749580964,
         0.05880909224303306),
    64: (1.0, 3.470234951784279, 5.634477460767497, 5.661632401489431, 3.921097536560304, 1.9708435390242787,
         0.7360411936050012, 0.20508714872151423, 0.04199829094839067, 0.006060807885372503,
         0.0005599439741794962, 2.545228159965343e-05),
}
# fmt: on


def _upper_tail(m: Maths, x: Any) -> Any:
    """Return ``erfc(abs(x))``."""
    size = at_most(m, m.abs(x), _UNDERFLOW[m.bits])
    ratio = polynomial(size, _NUMERATOR[m.bits]) / polynomial(size, _DENOMINATOR[m.bits])
    return ratio * m.exp_of_negative(-size * size)


@special("x", lambda xp, g, x: g * (xp.exp(-x * x) * (-2 / math.sqrt(math.pi))))
def erfc(m: Maths, x: Any) -> Any:
    """Return ``1 - erf(x)`` without cancellation."""
    tail = _upper_tail(m, x)
    return m.where(x < 0, 2 - tail, tail)


@special("x", lambda xp, g, x: g * (xp.exp(-x * x) * (2 / math.sqrt(math.pi))))
def erf(m: Maths, x: Any) -> Any:
    """Return the error function."""
    near = m.abs(x) < 1
    small = m.where(near, x, 0.0)
    series = small + small * polynomial(small * small, _NEAR_ZERO[m.bits])
    return m.where(near, series, m.copysign(1 - _upper_tail(m, x), x))
