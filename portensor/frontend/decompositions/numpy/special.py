"""The ufuncs of ``scipy.special`` that are our ops, or short formulas. SciPy is never imported here."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ....base.dtypes import HALVES, KIND
from ....primitives.formulas import nonzero
from ...namespace import scipy_ufunc
from ...promotion import result_dtype
from ..table import Function
from .elementwise import UFUNCS, entry
from .operands import Array, Operand, as_dtype, inexact, require
from .table import OPS, Family

family = Family("SciPy's special functions")


def _ufunc(name: str, *examples: str) -> Callable[[Function], Function]:
    """Enter a ufunc, whose body gets arrays in the dtype that SciPy would give."""

    def enter(body: Function) -> Function:
        @family(f"special.{name}", *examples, fuses=True)
        def ufunc(xp: Any, *operands: Operand) -> Any:
            """Real operands."""
            dtype = result_dtype(scipy_ufunc(name), operands)
            require(dtype in ("float32", "float64"), "complex operands")
            arrays = [as_dtype(x, dtype) for x in operands]
            return arrays[0].backend.without_warnings(body, xp, *arrays)  # SciPy gives none.

        return body

    return enter


def _op(name: str) -> Function:
    return lambda xp, *arrays: OPS[name](*arrays)


for _names, _examples in {
    "gamma gammaln psi": ["x", "k + 1"],
    "erf erfc i0 log_ndtr ndtr": ["x * 3"],
    "expit log_expit": ["x", "x * 800"],
    "erfinv logit ndtri": ["p / 19"],
    "entr": ["p"],
    "betaln": ["p, abs(v) * 9 + 1", "2, p"],
    "xlogy xlog1py": ["x, p", "np.floor(p), np.floor(p) * p"],
}.items():
    for _name in _names.split():
        _ufunc(_name, *_examples)(_op(_name))
family.aliases("special.digamma", "x")  # the same ufunc as psi

_ufunc("expm1", "x")(lambda xp, x: xp.expm1(x))
_ufunc("log1p", "p")(lambda xp, x: xp.log1p(x))
_ufunc("exp2", "x")(lambda xp, x: xp.pow(2.0, x))
_ufunc("exp10", "x")(lambda xp, x: xp.pow(10.0, x))
_ufunc("cbrt", "x")(UFUNCS["cbrt"])
_ufunc("i1", "x * 9")(lambda xp, x: xp.i0_derivative(x, 1, 0))
_ufunc("i0e", "x * 30")(lambda xp, x: xp.i0_derivative(x, 0, 1))
_ufunc("i1e", "x * 30")(lambda xp, x: xp.i0_derivative(x, 1, 1))
_ufunc("erfcinv", "p / 19")(lambda xp, x: OPS["ndtri"](x * 0.5) * -math.sqrt(0.5) + 0.0)
_ufunc("loggamma", "p")(lambda xp, x: xp.where(x < 0, math.nan, OPS["gammaln"](x)))


@_ufunc("erfcx", "x", "p * 1e3")
def _erfcx(xp: Any, x: Any) -> Any:
    negative = x < 0
    above = math.sqrt(2 / math.pi) / xp.log_ndtr_slope(xp.where(negative, x, -x) * math.sqrt(2))
    return xp.where(negative, 2 * xp.exp(xp.square(xp.where(negative, x, 0))) - above, above)


@_ufunc("gammasgn", "x * 3")
def _gammasgn(xp: Any, x: Any) -> Any:
    whole, one = xp.floor(x), xp.ones_like(x)
    below = xp.where(whole == x, math.nan, xp.where(xp.floor(whole * 0.5) * 2 == whole, one, -one))
    return xp.where(x >= 0, xp.where(xp.signbit(x), -one, one), xp.where(x < 0, below, math.nan))


@_ufunc("exprel", "x", "x - x[0, 0]")
def _exprel(xp: Any, x: Any) -> Any:
    near = xp.abs(x) < 0.1  # There the derivatives of the quotient would cancel.
    small, series = xp.where(near, x, 0), 1.0
    for k in range(11, 1, -1):
        series = 1 + small / k * series
    safe = xp.where(near | (x == math.inf), 1, x)
    return xp.where(near, series, xp.where(x == math.inf, x, xp.expm1(safe) / safe))


def _box_cox(xp: Any, logarithm: Any, power: Any) -> Any:
    # exprel keeps the derivative in the power at 0. The quotient has the right limits at infinities.
    finite = xp.isfinite(logarithm)
    safe = xp.where(finite, logarithm, 0)
    limit = xp.stop_gradient(
        xp.where(power == 0, logarithm, xp.expm1(power * logarithm) / nonzero(xp, power))
    )
    return xp.where(finite, safe * _exprel(xp, power * safe), limit)


_ufunc("boxcox", "p, v", "p, v - v[0]")(lambda xp, x, power: _box_cox(xp, xp.log(x), power))
_ufunc("boxcox1p", "p, v")(lambda xp, x, power: _box_cox(xp, xp.log1p(x), power))


def _log_of_inverse_box_cox(xp: Any, y: Any, power: Any) -> Any:
    """Return ``log1p(power * y) / power``, with its limit and its derivatives at a power of 0."""
    product = xp.where((power == 0) & xp.isinf(y), 0, y) * power
    near = xp.abs(product) < 0.01  # There the derivatives of the quotient would cancel.
    small, series = xp.where(near, product, 0), 0.0
    for k in range(10, 0, -1):
        series = 1 / k - small * series
    return xp.where(near, y * series, xp.log1p(product) / xp.where(near, 1, power))


_ufunc("inv_boxcox", "p, abs(v)", "p, (v - v[0]) * 1e-3")(
    lambda xp, y, power: xp.exp(_log_of_inverse_box_cox(xp, y, power))
)
_ufunc("inv_boxcox1p", "p, abs(v)", "x, 0")(
    lambda xp, y, power: xp.expm1(_log_of_inverse_box_cox(xp, y, power))
)
_ufunc("cosm1", "x", "x * 1e-9")(lambda xp, x: -2 * xp.square(xp.sin(x / 2)))


@_ufunc("pseudo_huber", "p, v", "2, x * 1e-9")
def _pseudo_huber(xp: Any, delta: Any, r: Any) -> Any:
    # This is delta * (hypot(delta, r) - delta), without its cancellation.
    safe, size = xp.where(delta <= 0, 1, delta), xp.where(xp.isinf(r), 0, r)
    loss = xp.where(xp.isinf(r), math.inf, safe * (size * (size / (xp.hypot(safe, size) + safe))))
    return xp.where(delta < 0, math.inf, xp.where(delta == 0, 0, loss))


@_ufunc("rel_entr", "p, abs(v) + 1", "np.floor(p), np.floor(p) * p")
def _rel_entr(xp: Any, x: Any, y: Any) -> Any:
    outside = (x <= 0) | (y <= 0)
    a, b = xp.where(outside, 1, x), xp.where(outside, 1, y)
    ratio = xp.stop_gradient(a / b)
    near, extreme = (ratio > 0.5) & (ratio < 2), (ratio < 1e-30) | (ratio > 1e30)
    logarithm = xp.where(near, xp.log1p((a - b) / b), xp.where(extreme, xp.log(a) - xp.log(b), xp.log(a / b)))
    result = xp.where(outside & ((x != 0) | (y < 0)), math.inf, a * logarithm)
    return xp.where(xp.isnan(x) | xp.isnan(y), math.nan, result)


@_ufunc("kl_div", "p, abs(v) + 1", "np.floor(p), p")
def _kl_div(xp: Any, x: Any, y: Any) -> Any:
    entropy = _rel_entr(xp, x, y)
    return xp.where((x < 0) | (y <= 0), entropy, entropy - x + y)


@_ufunc("huber", "p, v")
def _huber(xp: Any, delta: Any, r: Any) -> Any:
    return xp.where(
        delta < 0, math.inf, xp.where(xp.abs(r) <= delta, r * r / 2, delta * (xp.abs(r) - delta / 2))
    )


@entry("i0", "x * 3", "s", fuses=True, array=True)
def _i0(xp: Any, x: Array) -> Any:
    require(KIND[x.dtype_name] != "c" and x.dtype_name not in HALVES, "complex numbers or half floats")
    return OPS["i0"](inexact(x))
