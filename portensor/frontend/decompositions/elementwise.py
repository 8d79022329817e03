"""Elementwise functions, casts, and the functions that create an array from a traced value."""

import operator
from collections.abc import Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

from ...base.dtypes import HALVES, INEXACT, KIND, SCALAR_KINDS
from ...ir.primitive import PRIMITIVES, Primitive
from ...ir.trace import NotRecordable, is_differentiated
from ...primitives import elementwise as p
from ...primitives.shapes import TO_DEVICE
from ..array import TracedArray, apply, lift
from ..namespace import namespace_for
from ..promotion import backend_beside, cast, dtype_name, operands, result_dtype
from ..scope import SEQUENCES, traced_in
from .table import Function, decomposes

#: Whether the side that a ``where`` drops may hold NaN. In an op's body it does not, unless the op has a
#: mask.
MASKING = ContextVar("portensor_masking", default=True)
_PARTS = {"complex64": "float32", "complex128": "float64"}


def _arithmetic(primitive: Primitive, host: Function, *args: Any) -> Any:
    if len(args) != primitive.arity:
        raise NotRecordable("out")
    given = operands(args)
    dtype = result_dtype(host, given)
    if primitive.dtype == "bool" and len(given) > 1:
        return _comparison(primitive, host, given)
    if primitive.dtype == "bool" or (primitive.name == "abs" and given[0].dtype_name in _PARTS):
        return apply(primitive, given, dtype)
    if KIND[dtype] != "c" and any(getattr(x, "dtype_name", "") in _PARTS for x in given):
        raise NotRecordable("complex operands")
    return apply(primitive, [cast(x, dtype) for x in given], dtype)


def _comparison(primitive: Primitive, host: Function, given: Sequence[Any]) -> Any:
    own = getattr(host, "__module__", "") == "_operator"
    dtype = result_dtype(operator.mul if own else backend_beside(traced_in(given)).xp.multiply, given)
    if KIND[dtype] == "f" and any(str(getattr(x, "dtype", "")) == "uint64" for x in given):
        raise NotRecordable("uint64")  # NumPy compares it with int64 exactly, though it adds them as floats.
    return apply(primitive, [cast(x, dtype) for x in given], "bool")


def _of_booleans(primitive: Primitive, host: Function, *args: Any) -> Any:
    given = operands(args)
    if len(given) != primitive.arity:
        raise NotRecordable("out")
    if all(getattr(x, "dtype_name", "bool") == "bool" for x in given):
        return _arithmetic(primitive, host, *given)
    return apply(primitive, [cast(x, "bool") for x in given], result_dtype(host, given))


def _equality(primitive: Primitive, host: Function, a: Any, b: Any, /) -> Any:
    if all(getattr(x, "dtype_name", None) == "bool" for x in (a, b)):  # which not all libraries multiply
        return apply(primitive, (a, b), result_dtype(host, (a, b)))
    return _arithmetic(primitive, host, a, b)


for _name, _primitive in list(PRIMITIVES.items()):
    if _primitive.kind == "elementwise" and not (
        _primitive.param_count or _name.startswith(("clip", "threefry"))
    ):
        _rule = _of_booleans if _name.startswith("logical") else _arithmetic
        decomposes(_name)(partial(_equality if _name in ("equal", "not_equal") else _rule, _primitive))


@decomposes("stop_gradient", views=True)
def _stop_gradient(host: Function, x: Any, /) -> Any:
    return apply(p.STOP_GRADIENT, (x,), x.dtype_name)


@decomposes("positive")
def _positive(host: Function, x: Any, /) -> Any:
    return apply(p.ASTYPE, (x,), result_dtype(host, (x,)))


@decomposes("real", views=True)
def _real(host: Function, x: Any, /) -> Any:
    return apply(p.REAL, (x,), _PARTS[x.dtype_name]) if x.dtype_name in _PARTS else x


@decomposes("imag", views=True, fuses=False)
def _imag(host: Function, x: Any, /) -> Any:
    dtype = result_dtype(host, (x,))
    return apply(p.IMAG, (x,), dtype) if x.dtype_name in _PARTS else _full_like(None, x, 0)


@decomposes("round")
def _round(host: Function, x: Any, /, decimals: int = 0) -> Any:
    if decimals and is_differentiated(x.value):
        return namespace_for(x.backend).round(_stop_gradient(host, x), decimals=decimals)
    if decimals:
        raise NotRecordable("decimals")
    return _arithmetic(PRIMITIVES["round"], host, x)


@decomposes("pow")
def _pow(host: Function, x: Any, exponent: Any, /) -> Any:
    x, exponent = operands((x, exponent))
    if getattr(x, "dtype_name", None) == "bool":
        raise NotRecordable("bool")  # In NumPy the dtype of the result depends on the exponent's value.
    # The operator takes these short cuts in every library. They differ from pow at -0 and -inf.
    short = host is operator.pow and type(exponent) in (int, float) and exponent in (2, 0.5, -1)
    if short and KIND[x.dtype_name] == "f" and x.dtype_name not in HALVES:
        return apply(PRIMITIVES[{2: "square", 0.5: "sqrt", -1: "reciprocal"}[exponent]], (x,), x.dtype_name)
    return _arithmetic(p.POW, host, x, exponent)


@decomposes("where", array=True)
def _where(host: Function, condition: Any, a: Any, b: Any, /) -> Any:
    given = operands((condition, a, b))
    dtype = result_dtype(host, given)
    chosen = [cast(lift(given[0]), "bool"), cast(given[1], dtype), cast(given[2], dtype)]
    return apply(p.WHERE, chosen, dtype, dtype in INEXACT and MASKING.get())


@decomposes("clip")
def _clip(host: Function, x: Any, /, min: Any = None, max: Any = None) -> Any:
    result = x = lift(x)
    for primitive, given in ((p.CLIP_MIN, min), (p.CLIP_MAX, max)):
        if given is not None:
            bound = operands((x, given))[1]
            if KIND[x.dtype_name] != "f" and result_dtype(operator.mul, (x, bound)) != x.dtype_name:
                raise NotRecordable("a wider bound")
            result = apply(primitive, (result, cast(bound, x.dtype_name)), x.dtype_name)
    if KIND[x.dtype_name] in "bc":
        raise NotRecordable(x.dtype_name)
    return apply(p.ASTYPE, (x,), x.dtype_name) if result is x else result


@decomposes("astype")
def _astype(host: Any, x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Any:
    name = dtype_name(x.backend, dtype)
    if device is not None and not x.backend.lazy and device != x.device:
        x, copy = apply(TO_DEVICE, (x,), x.dtype_name, x.device, device), False
    if KIND[x.dtype_name] == "c" and KIND[name] != "c":
        if KIND[name] != "f":
            raise NotRecordable("complex")
        x, copy = _real(host, x), True
    return apply(p.ASTYPE, (x,), name) if copy else cast(x, name)


@decomposes("asarray from_dlpack", array=True)
def _asarray(host: Any, x: Any, /, dtype: Any = None, *, device: Any = None, copy: bool | None = None) -> Any:
    if isinstance(x, SEQUENCES):
        return _from_nested(x, dtype, device)
    if copy is False and dtype is not None and dtype != x.dtype:
        raise NotRecordable("a cast without a copy")
    return _astype(host, x, x.dtype if dtype is None else dtype, copy=bool(copy) or x.scalar, device=device)


def _from_nested(items: Sequence[Any], dtype: Any, device: Any) -> Any:
    found = traced_in(items)
    xp = namespace_for(backend_beside(found))
    device = found[0].device if device is None else device
    dtype = xp.result_type(*{x.dtype_name: x.dtype for x in found}.values()) if dtype is None else dtype

    def build(item: Any) -> Any:
        if isinstance(item, SEQUENCES) and traced_in(item):
            return xp.stack([build(each) for each in item])
        return xp.asarray(item, dtype=dtype, device=device)

    return build(items)


@decomposes("full_like", array=True)
def _full_like(host: Any, x: Any, /, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Any:
    x = lift(x)
    name = x.dtype_name if dtype is None else dtype_name(x.backend, dtype)
    if device is not None and not x.backend.lazy and device != x.device:
        raise NotRecordable("a device")
    if type(fill_value) in SCALAR_KINDS:
        return apply(p.FULL_LIKE, (x, cast(fill_value, name)), name)
    return apply(p.FULL_LIKE, (x, cast(1, name)), name) * cast(lift(fill_value), name)


decomposes("zeros_like empty_like", array=True)(partial(_full_like, fill_value=0))
decomposes("ones_like", array=True)(partial(_full_like, fill_value=1))


@decomposes("full", fuses=False, array=True)
def _full(host: Any, shape: Any, fill_value: Any, dtype: Any = None, *, device: Any = None) -> Any:
    spread = namespace_for(fill_value.backend).broadcast_to(fill_value, shape)
    return _astype(host, spread, fill_value.dtype if dtype is None else dtype, device=device)


@decomposes("linspace", fuses=False)
def _linspace(
    host: Any,
    start: Any,
    stop: Any,
    /,
    num: int,
    *,
    dtype: Any = None,
    device: Any = None,
    endpoint: bool = True,
) -> Any:
    xp, width = namespace_for(backend_beside(traced_in((start, stop)))), (stop - start) * 1.0
    counted = xp.astype(xp.iota(width, num), xp.real(width).dtype)
    shares = xp.reshape(counted / max(num - endpoint, 1), (num, *[1] * width.ndim))
    return _asarray(
        host, xp.where(shares == 1, stop + 0 * width, start + shares * width), dtype, device=device
    )


@decomposes("widened")
def _widened(host: Any, x: TracedArray, /) -> Any:
    return cast(x, "float64") if x.dtype_name == "float32" and x.backend.has_float64(x) else x
