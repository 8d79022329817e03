"""Derivatives of elementwise functions."""

import cmath
import math
from typing import Any

from .table import Function, conj, define, is_complex


def _unary(name: str, pull: Function) -> None:
    define(name, "x", fuses=True, x=pull)


def _binary(name: str, a: Function | None, b: Function | None) -> None:
    define(name, "a b", fuses=True, a=a, b=b)


def nonzero(xp: Any, x: Any) -> Any:
    """Return a divisor with 1 in place of 0, for a quotient whose numerator is 0 there too."""
    return xp.where(x == 0, 1, x)


def _sign(xp: Any, g: Any, x: Any, y: Any) -> Any:
    if not is_complex(xp, x):
        return None
    return 1j * xp.conj(y) * (xp.imag(g * y) / nonzero(xp, xp.abs(x)))


def _acosh(xp: Any, g: Any, x: Any) -> Any:
    return g / (xp.sqrt(x - 1) * xp.sqrt(x + 1))  # two roots, for the branch cut and against overflow


def _asinh(xp: Any, g: Any, x: Any) -> Any:
    return g / (xp.sqrt(x * x + 1) if is_complex(xp, x) else xp.hypot(x, xp.ones_like(x)))


define("positive", "x", x=lambda g: g)
define("real", "x", views=True, x=lambda g: g)
define("conj", "x", x=lambda xp, g: xp.conj(g))
define("imag", "x", views=True, x=lambda xp, g, x: xp.astype(g, x.dtype) * -1j if is_complex(xp, x) else None)
_unary("negative", lambda g: -g)
_unary("abs", lambda xp, g, x: g * conj(xp, xp.sign(x)))
_unary("sign", _sign)
_unary("square", lambda g, x: g * (x * 2))
_unary("sqrt", lambda g, y: g / (y * 2))
_unary("reciprocal", lambda g, y: -g * y * y)
_unary("exp", lambda g, y: g * y)
_unary("expm1", lambda xp, g, x: g * xp.exp(x))
_unary("log", lambda g, x: g / x)
_unary("log1p", lambda g, x: g / (x + 1))
_unary("log2", lambda g, x: g / (x * math.log(2)))
_unary("log10", lambda g, x: g / (x * math.log(10)))
_unary("sin", lambda xp, g, x: g * xp.cos(x))
_unary("cos", lambda xp, g, x: -g * xp.sin(x))
_unary("tan", lambda g, y: g * (y * y + 1))
_unary("asin", lambda xp, g, x: g / xp.sqrt((1 - x) * (1 + x)))
_unary("acos", lambda xp, g, x: -g / xp.sqrt((1 - x) * (1 + x)))
_unary("atan", lambda g, x: g / (x * x + 1))
_unary("sinh", lambda xp, g, x: g * xp.cosh(x))
_unary("cosh", lambda xp, g, x: g * xp.sinh(x))
_unary("tanh", lambda g, y: g * (1 - y * y))
_unary("asinh", _asinh)
_unary("acosh", _acosh)
_unary("atanh", lambda g, x: g / ((1 - x) * (1 + x)))
_unary("erf", lambda xp, g, x: g * (xp.exp(-x * x) * (2 / math.sqrt(math.pi))))
_unary("erfc", lambda xp, g, x: g * (xp.exp(-x * x) * (-2 / math.sqrt(math.pi))))


def _cast(xp: Any, x: Any, like: Any) -> Any:
    """Return an operand in the dtype that the host promoted it to."""
    return xp.astype(x, like.dtype, copy=False) if hasattr(x, "dtype") else x


def _of_base(xp: Any, g: Any, a: Any, b: Any) -> Any:
    a, b = _cast(xp, a, g), _cast(xp, b, g)
    if not hasattr(b, "dtype"):
        return None if b == 0 else g if b == 1 else g * (b * (a if b == 2 else a ** (b - 1)))
    # At 0 ** 0 the derivative is 0, not 0 times infinity.
    return g * (b * xp.where((b == 0) & (a == 0), 1, a) ** (b - 1))


def _of_exponent(xp: Any, g: Any, a: Any, y: Any) -> Any:
    if hasattr(a, "dtype"):
        return g * y * xp.log(nonzero(xp, _cast(xp, a, g)))
    real = not is_complex(xp, g)
    return g * y * (0 if a == 0 else cmath.log(a) if not real else math.log(a) if a > 0 else math.nan)


def _share(xp: Any, g: Any, loses: Any, ties: Any) -> Any:
    return xp.where(loses, 0, xp.where(ties, g * 0.5, g))


def _over_squares(xp: Any, g: Any, top: Any, a: Any, b: Any) -> Any:
    length = nonzero(xp, xp.hypot(a, b))
    return g * (top / length) / length


def _weight(xp: Any, g: Any, mine: Any, other: Any) -> Any:
    """The logistic function of the difference, which ``exp(mine - y)`` would round away for large values."""
    difference = mine - other
    difference = xp.where(xp.isnan(difference) & (mine == other), 0, difference)  # equal infinities
    below = difference < 0
    small = xp.exp(xp.where(below, difference, -difference))
    return g * xp.where(below, small, 1) / (small + 1)


def _clipped(xp: Any, g: Any, x: Any, min: Any = None, max: Any = None) -> Any:
    g = g if min is None else xp.where(x < min, 0, g)
    return g if max is None else xp.where(x > max, 0, g)


def _lower_bound(xp: Any, g: Any, x: Any, min: Any, max: Any = None) -> Any:
    return xp.where(x < min, g if max is None else xp.where(min > max, 0, g), 0)


def _upper_bound(xp: Any, g: Any, x: Any, max: Any, min: Any = None) -> Any:
    return xp.where(x > max if min is None else (x > max) | (min > max), g, 0)


define("add", "a b", a=lambda g: g, b=lambda g: g)
_binary("subtract", lambda g: g, lambda g: -g)
_binary("multiply", lambda g, b: g * b, lambda g, a: g * a)
_binary("divide", lambda g, b: g / b, lambda g, b, y: -g * y / b)
_binary("pow", _of_base, _of_exponent)
_binary("remainder", lambda g: g, lambda g, a, b: -g * (a // b))
_binary("nextafter", lambda g: g, None)
_binary("copysign", lambda xp, g, a, y: g * xp.sign(a) * xp.sign(y), None)
_binary(
    "maximum",
    lambda xp, g, a, b: _share(xp, g, a < b, a == b),
    lambda xp, g, a, b: _share(xp, g, b < a, a == b),
)
_binary(
    "minimum",
    lambda xp, g, a, b: _share(xp, g, a > b, a == b),
    lambda xp, g, a, b: _share(xp, g, b > a, a == b),
)
_binary("hypot", lambda xp, g, a, y: g * (a / nonzero(xp, y)), lambda xp, g, b, y: g * (b / nonzero(xp, y)))
_binary(
    "atan2",
    lambda xp, g, a, b: _over_squares(xp, g, b, a, b),
    lambda xp, g, a, b: _over_squares(xp, g, -a, a, b),
)
_binary("logaddexp", lambda xp, g, a, b: _weight(xp, g, a, b), lambda xp, g, a, b: _weight(xp, g, b, a))
define(
    "where",
    "condition a b",
    fuses=True,
    condition=None,
    a=lambda xp, g, condition: xp.where(condition, g, 0),
    b=lambda xp, g, condition: xp.where(condition, 0, g),
)
define("clip", "x min max", fuses=True, x=_clipped, min=_lower_bound, max=_upper_bound)
