"""NumPy's ufuncs and other elementwise functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ....base.dtypes import HALVES, INEXACT, KIND
from ...aliases import numpy_call
from ...array import TracedArray
from ...promotion import cast, result_dtype
from ..table import Function
from .operands import (
    Array,
    Arrays,
    Operand,
    Raw,
    as_dtype,
    copied,
    in_dtype,
    inexact,
    operand,
    promoted,
    require,
)
from .table import OPS, Family

entry = Family("Elementwise functions")
#: For each of NumPy's ufuncs, ``function(xp, *operands)``.
UFUNCS: dict[str, Function] = {}


def _enter(name: str, function: Function, *examples: str) -> None:
    """Enter a ufunc, with the keywords that all of them take."""
    UFUNCS[name] = function

    @entry(name, *examples, fuses=True, fixed="order where")
    def ufunc(
        xp: Any,
        *operands: Operand,
        where: Raw = True,
        casting: str = "same_kind",
        order: str = "K",
        dtype: Any = None,
        subok: bool = True,
    ) -> Any:
        require(len(operands) == getattr(np, name).nin, "out")
        if dtype is None:
            return function(xp, *operands)
        result = function(xp, *[in_dtype(x, dtype) if isinstance(x, TracedArray) else x for x in operands])
        require(result.dtype == dtype != np.bool_, "a dtype that is not that of the operands")
        return result


def _as_standard(name: str) -> Function:
    def function(xp: Any, *operands: Any) -> Any:
        standard: Any = numpy_call(name, operands, {})
        return getattr(xp, standard[0])(*operands)

    return function


for _names, _examples in {
    "absolute arcsinh arctan ceil conjugate cos cosh exp expm1 floor isfinite isinf isnan logical_not "
    "negative positive sign signbit sin sinh square tan tanh trunc": ["x"],
    "arccos arcsin arctanh": ["x / 9"],
    "arccosh log log10 log1p log2 reciprocal sqrt": ["p + 1"],
    "add": ["x, v", "x, 2, dtype=np.float32", "[1, 2, 3, 4], v"],
    "arctan2 copysign divide equal floor_divide greater greater_equal hypot less less_equal logaddexp "
    "logical_and logical_or logical_xor maximum minimum multiply nextafter not_equal power remainder "
    "subtract": ["p, v"],
    "bitwise_and bitwise_or bitwise_xor left_shift right_shift": ["k, i"],
    "invert": ["k"],
}.items():
    for _name in _names.split():
        _enter(_name, _as_standard(_name), *_examples)
entry.aliases("real imag .real .imag .conj .conjugate", "z")


def _formula(name: str, *examples: str) -> Callable[[Function], Function]:
    """Enter a ufunc of real numbers, whose body gets arrays in the dtype of its result."""

    def enter(body: Function) -> Function:
        def function(xp: Any, *operands: Any) -> Any:
            dtype = result_dtype(getattr(np, name), operands)
            require(KIND[dtype] in "iuf", "complex or boolean operands")
            wide = "float32" if dtype in HALVES else dtype
            result = body(xp, *[cast(as_dtype(x, dtype), wide) for x in operands])
            return tuple([cast(y, dtype) for y in result]) if type(result) is tuple else cast(result, dtype)

        _enter(name, function, *examples)
        return body

    return enter


_formula("fabs", "x")(lambda xp, x: xp.abs(x))
_formula("rint", "x")(lambda xp, x: xp.round(x))
_formula("exp2", "x")(lambda xp, x: xp.pow(2.0, x))
_formula("float_power", "p, v", "p, 2")(lambda xp, a, b: xp.pow(a, b))
_formula("fmod", "x, v", "x * 3, 2")(lambda xp, a, b: OPS["fmod"](a, b))
_formula("fmax", "n, v", "1, n")(lambda xp, a, b: xp.where((a >= b) | xp.isnan(b), a, b))
_formula("fmin", "n, v", "1, n")(lambda xp, a, b: xp.where((a <= b) | xp.isnan(b), a, b))
for _name in ("deg2rad", "radians"):
    _formula(_name, "x")(lambda xp, x: x * (math.pi / 180))
for _name in ("rad2deg", "degrees"):
    _formula(_name, "x")(lambda xp, x: x * (180 / math.pi))


@_formula("cbrt", "x", "np.floor(x) * 1e30")
def _cbrt(xp: Any, x: Any) -> Any:
    usual = xp.isfinite(x) & (x != 0)
    safe = xp.where(usual, x, 1)
    root = xp.copysign(xp.abs(safe) ** (1 / 3), safe)
    # A third is not exact, which a step of Newton's method makes up for. At 0 the slope is infinite.
    return xp.where(usual, root - (root - safe / (root * root)) / 3, xp.copysign(xp.sqrt(xp.abs(x)), x))


@_formula("logaddexp2", "x, v")
def _logaddexp2(xp: Any, a: Any, b: Any) -> Any:
    first = a >= b
    top, gap = xp.where(first, a, b), xp.where(first, b - a, a - b)
    gap = xp.where(xp.isinf(a) & (a == b), 0, gap)
    return top + xp.log1p(xp.pow(2.0, gap)) / math.log(2)


@_formula("heaviside", "np.floor(x), v", "n, 0.5")
def _heaviside(xp: Any, x: Any, middle: Any) -> Any:
    return xp.where(x == 0, middle, (xp.sign(x) + 1) / 2)


def _modf(xp: Any, x: Any) -> Any:
    require(KIND[x.dtype_name] == "f", "integers")
    whole = xp.trunc(x)
    rest = xp.where(xp.isinf(x), 0, x - whole)
    return xp.where((rest == 0) & xp.signbit(x), -rest, rest), whole


_enter("modf", _modf, "x * 1.5")
_enter("divmod", lambda xp, a, b: (a // b, a % b), "x, v")


@entry("ldexp", "x, i", "x * 2.0**-1000, 1001 + k", "v, -3", fuses=True)
def _ldexp(xp: Any, x: Array, exponent: Array, /) -> Any:
    require(x.dtype_name in ("float32", "float64") and KIND[exponent.dtype_name] == "i", "these dtypes")
    # Each factor is a normal number. The last takes the most, so that only it can round a subnormal result.
    most, left = np.finfo(x.dtype).maxexp - 2, cast(exponent, x.dtype_name)
    last = xp.clip(left, -most, most)
    middle = xp.clip(left - last, -most, most)
    return (
        x * xp.pow(2.0, xp.clip(left - last - middle, -most, most)) * xp.pow(2.0, middle) * xp.pow(2.0, last)
    )


@entry("fix", "x", fuses=True)
def _fix(xp: Any, x: Array, out: None = None) -> Any:
    require(KIND[x.dtype_name] == "f", "integers")
    return xp.trunc(x)


@entry("round around .round", "x", "x * 1.013, 1", "x * 101.3, decimals=-1")
def _round(xp: Any, a: Array, decimals: int = 0, out: None = None) -> Any:
    require(a.dtype_name in ("float32", "float64") and abs(decimals) < 23, "a scale that is not exact")
    scale = 10.0 ** abs(decimals)
    return xp.round(a * scale) / scale if decimals >= 0 else xp.round(a / scale) * scale


@entry("sinc", "x", "x - x[0, 0]", fuses=True)
def _sinc(xp: Any, x: Array) -> Any:
    angle = math.pi * x
    near = xp.abs(angle) < 0.03  # There the derivatives of the quotient would cancel.
    square, safe = xp.square(xp.where(near, angle, 0)), xp.where(near, 1, angle)
    return xp.where(near, 1 - square / 6 * (1 - square / 20 * (1 - square / 42)), xp.sin(safe) / safe)


@entry("angle", "z", "x, deg=True", fuses=True)
def _angle(xp: Any, z: Array, deg: bool = False) -> Any:
    angle = xp.atan2(xp.imag(z) if KIND[z.dtype_name] == "c" else xp.zeros_like(z), xp.real(z))
    require(z.dtype_name != "bool", "booleans")
    return angle * (180 / math.pi) if deg else angle


@entry("clip .clip", "x, -1, 1", "k, 1, 2", "k, 0.5, None", "x, v - 1, v + 1", "x, max=0.5", fuses=True)
def _clip(
    xp: Any,
    a: Array,
    a_min: Operand = None,
    a_max: Operand = None,
    out: None = None,
    *,
    min: Operand = None,
    max: Operand = None,
) -> Any:
    require((a_min is None and a_max is None) or (min is None and max is None), "bounds given twice")
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    return xp.clip(promoted(a, *[each for each in (low, high) if each is not None])[0], min=low, max=high)


@entry(
    "nan_to_num", "n", "np.where(x > 1, np.inf, n), nan=2.0, posinf=9.0", "n * 1j", fixed="copy", fuses=True
)
def _nan_to_num(
    xp: Any, x: Array, copy: bool = True, nan: float = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    if x.dtype_name not in INEXACT:
        return copied(xp, x)
    if KIND[x.dtype_name] == "c":
        real, imag = (_nan_to_num(xp, part, copy, nan, posinf, neginf) for part in (xp.real(x), xp.imag(x)))
        return real + 1j * imag
    top = float(np.finfo(x.dtype).max)
    y = xp.where(x == math.inf, float(top if posinf is None else posinf), x)
    y = xp.where(x == -math.inf, float(-top if neginf is None else neginf), y)
    return xp.where(xp.isnan(x), float(nan), y)


@entry("isposinf", "np.where(x > 1, np.inf, x)", fuses=True)
def _isposinf(xp: Any, x: Array, out: None = None) -> Any:
    return xp.isinf(x) & ~xp.signbit(x)


@entry("isneginf", "np.where(x > 1, -np.inf, x)", fuses=True)
def _isneginf(xp: Any, x: Array, out: None = None) -> Any:
    return xp.isinf(x) & xp.signbit(x)


@entry("iscomplex", "np.where(x > 0, z, x)", "x", fuses=True)
def _iscomplex(xp: Any, x: Array) -> Any:
    return xp.imag(x) != 0 if KIND[x.dtype_name] == "c" else xp.zeros_like(x, dtype=xp.bool)


@entry("isreal", "np.where(x > 0, z, x)", fuses=True)
def _isreal(xp: Any, x: Array) -> Any:
    return ~_iscomplex(xp, x)


@entry("isclose", "x, v, atol=1", "n, n, equal_nan=True", fuses=True)
def _isclose(
    xp: Any, a: Operand, b: Operand, rtol: Operand = 1e-5, atol: Operand = 1e-8, equal_nan: bool = False
) -> Any:
    a, b = promoted(a, inexact(b) if isinstance(b, TracedArray) else b * 1.0)
    finite = xp.isfinite(b)
    near = xp.where(finite, b, 0)
    close = ((xp.abs(a - near) <= atol + rtol * xp.abs(near)) & finite) | (a == b)
    return close | (xp.isnan(a) & xp.isnan(b)) if equal_nan else close


@entry("where", "x > 0, x, 0", "x > 0, 1, 2.5", "i, v, [1, 2, 3, 4]", array=True, fuses=True)
def _where(xp: Any, condition: Array, x: Operand, y: Operand, /) -> Any:
    return xp.where(cast(condition, "bool"), *promoted(x, y))


@entry("select", "[x > 1, x < 0], [x, v], 0.5", "[x > 1], [2]", array=True, fuses=True)
def _select(xp: Any, condlist: Arrays, choicelist: Raw, default: Operand = 0) -> Any:
    require(condlist and all(each.dtype_name == "bool" for each in condlist), "conditions")
    result, *choices = promoted(default, *map(operand, choicelist))
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = xp.where(condition, choice, result)
    return result
