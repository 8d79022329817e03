"""NumPy's reductions and cumulative functions, with their keywords and the forms that skip NaN."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ....base.dtypes import HALVES, INEXACT, KIND
from ....base.shapes import some_axes
from ...promotion import cast
from ..table import Function
from .operands import Array, Operand, along, as_dtype, in_dtype, inexact, require
from .table import Family

entry = Family("Reductions")
#: The elementwise function that each reduction repeats, and its identity.
_STEPS = {
    "sum": ("add", 0),
    "prod": ("multiply", 1),
    "max": ("maximum", None),
    "min": ("minimum", None),
    "all": ("logical_and", True),
    "any": ("logical_or", False),
}


def _mask(xp: Any, where: Any, a: Any) -> Any:
    require(getattr(where, "dtype_name", "") == "bool", "where")
    return xp.broadcast_to(where, a.shape)


def reduced(
    xp: Any, name: str, a: Any, axis: Any, dtype: Any, keepdims: bool, initial: Any, where: Any
) -> Any:
    """Carry out one of the standard's reductions with NumPy's keywords."""
    step, identity = _STEPS[name]
    a = in_dtype(a, dtype, "unsafe")
    require(not getattr(initial, "shape", ()), "initial")
    if identity is None and initial is not None:
        identity = as_dtype(initial, a.dtype_name)
    if where is not True:
        require(identity is not None, "where without initial")
        a = xp.where(_mask(xp, where, a), a, as_dtype(identity, a.dtype_name))
    if name in ("max", "min") and initial is not None and 0 in a.shape:
        return cast(xp.sum(a, axis=axis, keepdims=keepdims), a.dtype_name) + identity
    options = {"dtype": a.dtype} if dtype is not None and name in ("sum", "prod") else {}
    result = getattr(xp, name)(a, axis=axis, keepdims=keepdims, **options)
    return result if initial is None else getattr(xp, step)(result, as_dtype(initial, result.dtype_name))


def _without_nan(xp: Any, a: Any, fill: Any) -> Any:
    return xp.where(xp.isnan(a), fill, a) if a.dtype_name in INEXACT else a


def _total(name: str, skips: bool) -> Function:
    def function(
        xp: Any,
        a: Array,
        axis: Any = None,
        dtype: Any = None,
        out: None = None,
        keepdims: bool = False,
        initial: Operand = None,
        where: Operand = True,
    ) -> Any:
        a = _without_nan(xp, a, _STEPS[name][1]) if skips else a
        return reduced(xp, name, a, axis, dtype, keepdims, initial, where)

    return function


def _extreme(name: str, skips: bool) -> Function:
    def function(
        xp: Any,
        a: Array,
        axis: Any = None,
        out: None = None,
        keepdims: bool = False,
        initial: Operand = None,
        where: Operand = True,
    ) -> Any:
        if not skips or KIND[a.dtype_name] != "f":
            require(not skips or KIND[a.dtype_name] != "c", "complex")
            return reduced(xp, name, a, axis, None, keepdims, initial, where)
        filled = _without_nan(xp, a, -math.inf if name == "max" else math.inf)
        result = reduced(xp, name, filled, axis, None, keepdims, initial, where)
        if initial is not None:
            return result
        return xp.where(xp.all(xp.isnan(a), axis=axis, keepdims=keepdims), math.nan, result)

    return function


def _truth(name: str) -> Function:
    def function(
        xp: Any,
        a: Array,
        axis: Any = None,
        out: None = None,
        keepdims: bool = False,
        *,
        where: Operand = True,
    ) -> Any:
        return reduced(xp, name, a, axis, None, keepdims, None, where)

    return function


def _position(name: str, skips: bool) -> Function:
    def function(xp: Any, a: Array, axis: Any = None, out: None = None, *, keepdims: bool = False) -> Any:
        if skips and a.dtype_name in INEXACT:
            valid = ~xp.any(xp.all(xp.isnan(a), axis=axis))
            filled = _without_nan(xp, a, -math.inf if name == "argmax" else math.inf)
            a = xp.checked(filled, valid, "All-NaN slice encountered")
        return getattr(xp, name)(a, axis=axis, keepdims=keepdims)

    return function


def _cumulative(name: str, identity: int | None) -> Function:
    def function(xp: Any, a: Array, axis: Any = None, dtype: Any = None, out: None = None) -> Any:
        a, axis = along(xp, a if identity is None else _without_nan(xp, a, identity), axis)
        return getattr(xp, name)(a, axis=axis, dtype=dtype)

    return function


for _name in ("sum", "prod"):
    _examples = "x", "x, 0, initial=2", "t, (0, 2), keepdims=True, where=t > 0", "x, dtype=np.float32"
    entry(f"{_name} .{_name}", *_examples, fuses=True)(_total(_name, False))
    entry(f"nan{_name}", "n", "n, 1, keepdims=True", fuses=True)(_total(_name, True))
    entry(f"cum{_name} .cum{_name}", "x", "x, 1")(_cumulative(f"cumulative_{_name}", None))
    entry(f"nancum{_name}", "n", "n, 0")(_cumulative(f"cumulative_{_name}", int(_name == "prod")))
    entry.aliases(f"cumulative_{_name}", "v", "x, axis=1, include_initial=True")
for _name in ("max", "min"):
    _examples = "x", "x, 0, initial=1", "x, 1, where=x > 0, initial=s", "x[:0], 0, initial=1"
    entry(f"{_name} a{_name} .{_name}", *_examples, fuses=True)(_extreme(_name, False))
    entry(f"nan{_name}", "n", "n, 1, keepdims=True", "n, 0, initial=0", fuses=True)(_extreme(_name, True))
    entry(f"arg{_name} .arg{_name}", "x", "x, 1, keepdims=True")(_position(f"arg{_name}", False))
    entry(f"nanarg{_name}", "n", "n, 1")(_position(f"arg{_name}", True))
for _name in ("all", "any"):
    entry(f"{_name} .{_name}", "x > 0", "x > 0, 0, where=x < 1", fuses=True)(_truth(_name))


@entry("count_nonzero", "x > 0, 0", "k, axis=0, keepdims=True")
def _count_nonzero(xp: Any, a: Array, axis: Any = None, *, keepdims: bool = False) -> Any:
    return xp.count_nonzero(a, axis=axis, keepdims=keepdims)


@entry("ptp", "x", "x, 0, keepdims=True", fuses=True)
def _ptp(xp: Any, a: Array, axis: Any = None, out: None = None, keepdims: bool = False) -> Any:
    return xp.max(a, axis=axis, keepdims=keepdims) - xp.min(a, axis=axis, keepdims=keepdims)


def _counted(xp: Any, a: Any, dtype: Any, where: Any, skips: bool) -> tuple[Any, Any, str]:
    """Return values in a dtype that can add them up, which of them count, and the dtype of their mean."""
    a = inexact(a) if dtype is None else in_dtype(a, dtype)
    require(a.dtype_name in INEXACT, "an integer mean")
    valid = None if where is True else _mask(xp, where, a)
    if skips:
        valid = ~xp.isnan(a) if valid is None else valid & ~xp.isnan(a)
    return cast(a, "float32") if a.dtype_name in HALVES else a, valid, a.dtype_name


def _mean_of(xp: Any, a: Any, valid: Any, axis: Any, keepdims: bool, correction: float = 0) -> Any:
    if valid is None:
        count = math.prod([a.shape[each] for each in some_axes(axis, a.shape)])
        return xp.sum(a, axis=axis, keepdims=keepdims) / max(count - correction, 0)
    counts = cast(xp.sum(valid, axis=axis, keepdims=keepdims), np.finfo(a.dtype).dtype.name)
    total = xp.sum(xp.where(valid, a, 0), axis=axis, keepdims=keepdims)
    return total / xp.maximum(counts - correction, 0.0)


def _mean(skips: bool) -> Function:
    def function(
        xp: Any,
        a: Array,
        axis: Any = None,
        dtype: Any = None,
        out: None = None,
        keepdims: bool = False,
        *,
        where: Operand = True,
    ) -> Any:
        a, valid, result = _counted(xp, a, dtype, where, skips)
        return cast(_mean_of(xp, a, valid, axis, keepdims), result)

    return function


def _spread(root: bool, skips: bool) -> Function:
    def function(
        xp: Any,
        a: Array,
        axis: Any = None,
        dtype: Any = None,
        out: None = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        where: Operand = True,
        mean: Array = None,
        correction: float = 0,
    ) -> Any:
        require(not (ddof and correction), "both ddof and correction")
        require(dtype is None or KIND[a.dtype_name] != "c", "complex")
        a, valid, result = _counted(xp, a, dtype, where, skips)
        a, lost = a if valid is None else xp.where(valid, a, 0), float(ddof or correction)
        deviation = a - (_mean_of(xp, a, valid, axis, True) if mean is None else mean)
        squares = xp.real(deviation * xp.conj(deviation))
        spread = _mean_of(xp, squares, valid, axis, keepdims, lost)
        if skips:
            spread = xp.where(xp.sum(valid, axis=axis, keepdims=keepdims) > lost, spread, math.nan)
        if root:  # At 0 there is a kink, where the derivative is taken to be 0.
            spread = xp.where(spread == 0, 0, xp.sqrt(xp.where(spread == 0, 1, spread)))
        return cast(spread, np.finfo(result).dtype.name)

    return function


entry("mean .mean", "x", "x, 1, where=x > -1", "x, 0, np.float32, keepdims=True", fuses=True)(_mean(False))
entry("nanmean", "n", "n, 0, keepdims=True", fuses=True)(_mean(True))
for _name in ("var", "std"):
    _examples = "x", "x, 0, ddof=1", "z, 1, where=x > -1", "x, 0, float, keepdims=True"
    entry(f"{_name} .{_name}", *_examples, fuses=True)(_spread(_name == "std", False))
    entry(f"nan{_name}", "n", "n, 1, ddof=1", fuses=True)(_spread(_name == "std", True))
