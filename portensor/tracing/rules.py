"""The standard's functions in terms of primitives.

A rule takes the trace, the host's own function and the call's arguments. If it raises, the host's function
runs instead, so a rule covers only what it can reproduce exactly, and errors are the host's own.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..backends import Axes, Shape
from ..backends.dtypes import HALVES, KIND
from ..backends.shapes import integer, one_axis, some_axes
from . import primitives as p
from .promotion import cast, operand, result_dtype
from .trace import NotRecordable, Scalar, Traced
from .trace import PrimitiveTrace as Trace

Function = Callable[..., Any]
RULES: dict[str, Function] = {}


def _rule(function: Function) -> Function:
    RULES[function.__name__.removeprefix("_")] = function
    return function


def _computable(dtype: str) -> str:
    if dtype in HALVES:  # Hosts differ in where they round.
        raise NotRecordable
    return dtype


# Elementwise


def _arithmetic(primitive: p.Primitive, trace: Trace, host: Function, *args: Any) -> Traced:
    operands = [operand(trace, x) for x in args]
    dtype = _computable(result_dtype(trace, host, operands))
    if KIND[dtype] != "c" and any(isinstance(x, Traced) and KIND[x.dtype_name] == "c" for x in operands):
        raise NotRecordable
    return trace.apply(primitive, [cast(trace, x, dtype) for x in operands], dtype)


def _unary(primitive: p.Primitive, trace: Trace, host: Function, x: Any, /) -> Traced:
    return _arithmetic(primitive, trace, host, trace.lift(x))


def _binary(primitive: p.Primitive, trace: Trace, host: Function, a: Any, b: Any, /) -> Traced:
    return _arithmetic(primitive, trace, host, a, b)


def _predicate(primitive: p.Primitive, trace: Trace, host: Function, x: Any, /) -> Traced:
    x = trace.lift(x)
    return trace.apply(primitive, (x,), result_dtype(trace, host, (x,)))


def _comparison(primitive: p.Primitive, trace: Trace, host: Function, a: Any, b: Any, /) -> Traced:
    operands = operand(trace, a), operand(trace, b)
    result_dtype(trace, host, operands)
    common = operator.mul if getattr(host, "__module__", "") == "_operator" else trace.backend.xp.multiply
    dtype = _computable(result_dtype(trace, common, operands))
    if KIND[dtype] == "f" and any(str(getattr(x, "dtype", "")) == "uint64" for x in operands):
        raise NotRecordable  # NumPy compares uint64 with int64 exactly, though it adds them as floats
    return trace.apply(primitive, [cast(trace, x, dtype) for x in operands], "bool")


RULES.update({name: partial(_unary, p.primitive(name)) for name in p.UNARY})
RULES.update({name: partial(_binary, p.primitive(name)) for name in p.BINARY})
RULES.update({name: partial(_predicate, p.primitive(name)) for name in p.PREDICATES})
RULES.update({name: partial(_comparison, p.primitive(name)) for name in p.COMPARISONS})


@_rule
def _stop_gradient(trace: Trace, host: Function, x: Any, /) -> Traced:
    return trace.lift(x)


@_rule
def _positive(trace: Trace, host: Function, x: Any, /) -> Traced:
    return _unary(p.ASTYPE, trace, host, x)


@_rule
def _pow(trace: Trace, host: Function, x: Any, exponent: Any, /) -> Traced:
    x, exponent = operand(trace, x), operand(trace, exponent)
    if getattr(x, "dtype_name", None) == "bool":
        raise NotRecordable  # In NumPy the dtype of the result depends on the exponent's value.
    dtype = _computable(result_dtype(trace, host, (x, exponent)))
    if isinstance(x, Traced) and type(exponent) in (int, float) and KIND[dtype] in "iuf":
        base = cast(trace, x, dtype)
        if exponent in (2, 3, 4):
            square = trace.apply(p.primitive("square"), (base,), dtype)
            factor = base if exponent == 3 else square
            return square if exponent == 2 else trace.apply(p.primitive("multiply"), (square, factor), dtype)
        # The operator takes these short cuts on every host. They differ from pow at -0 and -inf.
        if exponent in (0.5, -1) and KIND[dtype] == "f" and dtype == x.dtype_name and host is operator.pow:
            return trace.apply(p.primitive("sqrt" if exponent == 0.5 else "reciprocal"), (base,), dtype)
    return _arithmetic(p.primitive("pow"), trace, host, x, exponent)


@_rule
def _where(trace: Trace, host: Function, condition: Any, a: Any, b: Any, /) -> Traced:
    operands = trace.lift(condition), operand(trace, a), operand(trace, b)
    dtype = result_dtype(trace, host, operands)
    dtypes = "bool", dtype, dtype
    return trace.apply(p.WHERE, [cast(trace, *pair) for pair in zip(operands, dtypes, strict=True)], dtype)


@_rule
def _clip(trace: Trace, host: Function, x: Any, /, min: Any = None, max: Any = None) -> Traced:
    result = x = trace.lift(x)
    for name, bound in (("maximum", min), ("minimum", max)):
        if bound is not None:
            bound = operand(trace, bound)
            dtype = _computable(result_dtype(trace, operator.mul, (x, bound)))
            if dtype != x.dtype_name or KIND[dtype] in "bc":
                raise NotRecordable
            result = trace.apply(p.primitive(name), (result, cast(trace, bound, dtype)), dtype)
    if result is x:
        raise NotRecordable
    return result


@_rule
def _astype(
    trace: Trace, host: Function, x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None
) -> Any:
    x, name = trace.lift(x), _dtype_name(trace, dtype)
    if device not in (None, trace.device) or (KIND[x.dtype_name] == "c" and KIND[name] != "c"):
        raise NotRecordable
    return trace.apply(p.ASTYPE, (x,), name) if copy else cast(trace, x, name)


def _dtype_name(trace: Trace, dtype: Any) -> str:
    for name, candidate in trace.backend.dtypes.items():
        if candidate == dtype:  # not a lookup: np.float32 equals its dtype, but hashes differently
            return name
    raise NotRecordable


@_rule
def _asarray(
    trace: Trace,
    host: Function,
    x: Any,
    /,
    *,
    dtype: Any = None,
    device: Any = None,
    copy: bool | None = None,
) -> Any:
    if not isinstance(x, Traced) or (copy is False and dtype is not None):
        raise NotRecordable
    if x.immutable and trace.backend.scalar_results:  # a NumPy scalar, which becomes an array
        raise NotRecordable
    dtype = trace.backend.dtypes[x.dtype_name] if dtype is None else dtype
    return _astype(trace, host, x, dtype, copy=bool(copy), device=device)


@_rule
def _full_like(
    trace: Trace, host: Function, x: Any, /, fill_value: Any, *, dtype: Any = None, device: Any = None
) -> Traced:
    x = trace.lift(x)
    name = x.dtype_name if dtype is None else _dtype_name(trace, dtype)
    if device not in (None, trace.device) or type(fill_value) not in (bool, int, float):
        raise NotRecordable
    return trace.apply(p.FULL_LIKE, (x, cast(trace, fill_value, name)), name)


RULES["zeros_like"] = partial(_full_like, fill_value=0)
RULES["ones_like"] = partial(_full_like, fill_value=1)


# Reductions


def _reduce(
    name: str,
    trace: Trace,
    host: Function,
    x: Any,
    /,
    *,
    axis: Axes = None,
    keepdims: bool = False,
    **options: Any,
) -> Traced:
    x = trace.lift(x)
    dtype = options.pop("dtype", None) if name in ("sum", "prod") else None
    dtype = result_dtype(trace, host, (x,)) if dtype is None else _dtype_name(trace, dtype)
    axes = some_axes(axis, x.shape)
    empty = name in ("max", "min") and any(x.shape[each] == 0 for each in axes)
    if options or empty or (name in ("sum", "prod") and dtype == "bool"):
        raise NotRecordable
    if not axes:
        return trace.apply(p.ASTYPE, (x,), dtype)
    x = cast(trace, x, _computable(dtype))
    return trace.apply(p.REDUCTIONS[name], (x,), dtype, axes, bool(keepdims))


RULES.update({name: partial(_reduce, name) for name in p.REDUCTIONS})


def _average(trace: Trace, x: Traced, axis: Axes, keepdims: bool, correction: float = 0) -> Traced:
    axes = some_axes(axis, x.shape)
    count = math.prod([x.shape[each] for each in axes]) - correction
    if count <= 0 or not axes:
        raise NotRecordable
    total = trace.apply(p.REDUCTIONS["sum"], (x,), x.dtype_name, axes, bool(keepdims))
    return trace.apply(p.primitive("divide"), (total, Scalar(float(count), x.dtype_name)), x.dtype_name)


def _real_floating(trace: Trace, host: Function, x: Any) -> Any:
    x = trace.lift(x)
    if KIND[x.dtype_name] == "c":
        raise NotRecordable
    return cast(trace, x, _computable(result_dtype(trace, host, (x,))))


@_rule
def _mean(trace: Trace, host: Function, x: Any, /, *, axis: Axes = None, keepdims: bool = False) -> Traced:
    return _average(trace, _real_floating(trace, host, x), axis, keepdims)


@_rule
def _var(
    trace: Trace,
    host: Function,
    x: Any,
    /,
    *,
    axis: Axes = None,
    correction: float = 0,
    keepdims: bool = False,
) -> Traced:
    x = _real_floating(trace, host, x)
    deviation = x - _average(trace, x, axis, True)
    return _average(trace, deviation * deviation, axis, keepdims, correction)


@_rule
def _std(trace: Trace, host: Function, x: Any, /, **options: Any) -> Traced:
    variance = _var(trace, host, x, **options)
    return trace.apply(p.primitive("sqrt"), (variance,), variance.dtype_name)


# Shapes


def _arrange(trace: Trace, x: Traced, order: Sequence[int | None]) -> Traced:
    return trace.apply(p.ARRANGE, (x,), x.dtype_name, tuple(order))


@_rule
def _permute_dims(trace: Trace, host: Function, x: Any, /, axes: Shape) -> Traced:
    x = trace.lift(x)
    if len(some_axes(axes, x.shape)) != len(x.shape):
        raise NotRecordable
    return _arrange(trace, x, [one_axis(axis, x.shape) for axis in axes])


@_rule
def _matrix_transpose(trace: Trace, host: Function, x: Any, /) -> Any:
    return _permute_dims(trace, host, x, (*range(x.ndim - 2), -1, -2))


@_rule
def _moveaxis(trace: Trace, host: Function, x: Any, source: int, destination: int, /) -> Traced:
    x = trace.lift(x)
    order = list(range(len(x.shape)))
    order.insert(one_axis(destination, x.shape), order.pop(one_axis(source, x.shape)))
    return _arrange(trace, x, order)


@_rule
def _expand_dims(trace: Trace, host: Function, x: Any, /, axis: int | Shape = 0) -> Traced:
    x = trace.lift(x)
    axes = axis if isinstance(axis, tuple) else (axis,)
    order: list[int | None] = list(range(len(x.shape)))
    for place in some_axes(axes, (1,) * (len(order) + len(axes))):
        order.insert(place, None)
    return _arrange(trace, x, order)


@_rule
def _squeeze(trace: Trace, host: Function, x: Any, /, axis: int | Shape) -> Traced:
    x = trace.lift(x)
    axes = some_axes(axis, x.shape)
    if axis is None or any(x.shape[each] != 1 for each in axes):
        raise NotRecordable
    return _arrange(trace, x, [each for each in range(len(x.shape)) if each not in axes])


@_rule
def _reshape(trace: Trace, host: Function, x: Any, /, shape: Shape, *, copy: bool | None = None) -> Traced:
    x = trace.lift(x)
    size, sizes = math.prod(x.shape), [integer(each, "shape") for each in shape]
    if sizes.count(-1) == 1 and 0 not in sizes:
        sizes[sizes.index(-1)] = size // -math.prod(sizes)
    if copy is not None or math.prod(sizes) != size or min(sizes, default=0) < 0:
        raise NotRecordable
    if [n for n in sizes if n != 1] != [n for n in x.shape if n != 1]:
        return trace.apply(p.RESHAPE, (x,), x.dtype_name, tuple(sizes))
    sources = (axis for axis, n in enumerate(x.shape) if n != 1)
    return _arrange(trace, x, [None if n == 1 else next(sources) for n in sizes])


@_rule
def _broadcast_to(trace: Trace, host: Function, x: Any, /, shape: Shape) -> Traced:
    x, sizes = trace.lift(x), tuple([integer(each, "shape") for each in shape])
    if min(sizes, default=0) < 0:
        raise NotRecordable
    return trace.apply(p.BROADCAST_TO, (x,), x.dtype_name, sizes)


@_rule
def _getitem(trace: Trace, host: Function, x: Traced, key: Any, /) -> Traced:
    """Record basic indexing: integers, slices, None and an ellipsis."""
    items = list(key) if isinstance(key, tuple) else [key]
    if not all(type(item) in (int, slice) or item is None or item is ... for item in items):
        raise NotRecordable
    missing = len(x.shape) - sum(type(item) in (int, slice) for item in items)
    place = items.index(...) if ... in items else len(items)
    items[place : place + 1] = [slice(None)] * missing
    if missing < 0 or ... in items or all(type(item) is int for item in items):
        raise NotRecordable  # a single element is a copy on some hosts and a view on others
    ranges: list[range] = []
    order: list[int | None] = []
    for item in items:
        if item is None:
            order.append(None)
            continue
        if type(item) is slice and any(hasattr(n, "chunks") for n in (item.start, item.stop, item.step)):
            raise NotRecordable  # a lazy bound, which range would compute
        indices = range(x.shape[len(ranges)])[item]
        if isinstance(item, slice):
            order.append(len(ranges))
        ranges.append(range(indices, indices + 1) if isinstance(indices, int) else indices or range(0))
    if ranges != [range(size) for size in x.shape]:
        x = trace.apply(p.SLICE, (x,), x.dtype_name, tuple(ranges))
        if order == list(range(len(ranges))):
            return x
    return _arrange(trace, x, order)


@_rule
def _flip(trace: Trace, host: Function, x: Any, /, *, axis: Axes = None) -> Traced:
    x = trace.lift(x)
    if not x.shape:
        raise NotRecordable
    axes = some_axes(axis, x.shape)
    ranges = [range(size)[:: -1 if each in axes else 1] for each, size in enumerate(x.shape)]
    return trace.apply(p.SLICE, (x,), x.dtype_name, tuple(ranges))


def _one_dtype(trace: Trace, arrays: Sequence[Any]) -> list[Traced]:
    lifted = [trace.lift(x) for x in arrays]
    if len({x.dtype_name for x in lifted}) != 1:
        raise NotRecordable
    return lifted


@_rule
def _concat(trace: Trace, host: Function, arrays: Sequence[Any], /, *, axis: int = 0) -> Traced:
    pieces = _one_dtype(trace, arrays)
    return trace.apply(p.CONCAT, pieces, pieces[0].dtype_name, one_axis(axis, pieces[0].shape))


@_rule
def _stack(trace: Trace, host: Function, arrays: Sequence[Any], /, *, axis: int = 0) -> Any:
    if len({x.shape for x in arrays}) != 1:
        raise NotRecordable
    return _concat(trace, host, [_expand_dims(trace, host, x, axis) for x in arrays], axis=axis)


@_rule
def _matmul(trace: Trace, host: Function, a: Any, b: Any, /) -> Traced:
    a, b = trace.lift(a), trace.lift(b)
    dtype, ranks = result_dtype(trace, host, (a, b)), (len(a.shape), len(b.shape))
    if not min(ranks) or (
        max(ranks) == 1 and not trace.backend.lazy
    ):  # NumPy gives a scalar for two vectors.
        raise NotRecordable
    a = _arrange(trace, a, (None, 0)) if ranks[0] == 1 else a
    b = _arrange(trace, b, (0, None)) if ranks[1] == 1 else b
    product = trace.apply(p.MATMUL, (cast(trace, a, dtype), cast(trace, b, dtype)), dtype)
    added = tuple([axis for axis, rank in zip((-2, -1), ranks, strict=True) if rank == 1])
    result: Traced = _squeeze(trace, host, product, added) if added else product
    return result
