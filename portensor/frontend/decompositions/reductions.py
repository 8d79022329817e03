"""Reductions, statistics, cumulative functions, sorts and norms."""

import math
from functools import partial
from typing import Any

from ...backends import Axes
from ...base.dtypes import HALVES, KIND
from ...base.shapes import integer, one_axis, some_axes
from ...base.slicing import span
from ...ir.primitive import Primitive
from ...ir.trace import NotRecordable, bind, layers
from ...primitives import order
from ...primitives import reductions as p
from ...primitives.elementwise import ASTYPE, DIVIDE
from ..array import TracedArray, apply, lift
from ..namespace import namespace_for
from ..promotion import as_array, cast, dtype_name, result_dtype
from .table import Function, decomposes, index_dtype

#: Every library reduces these in their own dtype.
_WIDE = ("float32", "float64")


def _reduce(
    name: str, host: Function, x: Any, /, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False
) -> Any:
    adds = name in ("sum", "prod")
    if dtype is not None and not adds:
        raise NotRecordable("dtype")
    if dtype is not None:
        dtype = dtype_name(x.backend, dtype)
    else:
        dtype = (
            x.dtype_name if x.dtype_name in _WIDE and name not in ("all", "any") else result_dtype(host, (x,))
        )
    axes = some_axes(axis, x.shape)
    if (name in ("max", "min") and any(x.shape[each] == 0 for each in axes)) or (adds and dtype == "bool"):
        raise NotRecordable("no identity")
    if not axes:
        return apply(ASTYPE, (x,), dtype)
    return apply(p.REDUCTIONS[name], (cast(x, dtype),), dtype, axes, bool(keepdims))


for _name in p.REDUCTIONS:
    decomposes(_name)(partial(_reduce, _name))


def _average(x: TracedArray, axis: Axes, keepdims: bool, correction: float = 0) -> Any:
    axes = some_axes(axis, x.shape)
    count = max(math.prod([x.shape[each] for each in axes]) - correction, 0)
    total = bind(p.SUM, (x.value,), x.dtype_name, axes, bool(keepdims)) if axes else x.value
    return TracedArray(bind(DIVIDE, (total, float(count)), x.dtype_name))


def _accumulable(x: TracedArray, dtype: str) -> Any:
    return cast(x, "float32" if dtype in HALVES else dtype)


@decomposes("mean")
def _mean(host: Function, x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> Any:
    if x.dtype_name in _WIDE:
        return _average(x, axis, keepdims)
    dtype = result_dtype(host, (x,))
    return cast(_average(_accumulable(x, dtype), axis, keepdims), dtype)


@decomposes("var")
def _var(
    host: Function, x: Any, /, axis: Axes = None, *, correction: float = 0, keepdims: bool = False
) -> Any:
    dtype, xp = result_dtype(host, (x,)), namespace_for(x.backend)
    complex_input = KIND[x.dtype_name] == "c"
    x = x if complex_input else _accumulable(x, dtype)
    deviation = x - _average(x, axis, True)
    squares = xp.real(deviation * xp.conj(deviation)) if complex_input else deviation * deviation
    return cast(_average(squares, axis, keepdims, correction), dtype)


def _inexact(x: TracedArray, dtype: str) -> Any:
    return x if KIND[x.dtype_name] == "c" else cast(x, dtype)


@decomposes("std")
def _std(
    host: Function, x: Any, /, axis: Axes = None, *, correction: float = 0, keepdims: bool = False
) -> Any:
    dtype = result_dtype(host, (x,))
    return apply(p.STD, (_inexact(x, dtype),), dtype, some_axes(axis, x.shape), bool(keepdims), correction)


@decomposes("count_nonzero", fuses=False)
def _count_nonzero(host: Function, x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> Any:
    counted = cast(cast(x, "bool"), index_dtype(x))
    return namespace_for(x.backend).sum(counted, axis=axis, keepdims=keepdims)


@decomposes("linalg.vector_norm", fuses=False)
def _vector_norm(
    host: Function, x: Any, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2
) -> Any:
    dtype = result_dtype(host, (x,))
    if not (axes := some_axes(axis, x.shape)):
        return _vector_norm(host, x[..., None], axis=-1, ord=ord)
    return apply(p.VECTOR_NORM, (_inexact(x, dtype),), dtype, axes, bool(keepdims), ord)


@decomposes("linalg.matrix_norm", fuses=False)
def _matrix_norm(host: Function, x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    xp = namespace_for(x.backend)
    if ord == "fro":
        return xp.linalg.vector_norm(x, axis=(-2, -1), keepdims=keepdims)
    if ord in ("nuc", 2, -2):
        sizes = xp.linalg.svdvals(x)
    elif ord in (1, -1, math.inf, -math.inf):
        sizes = xp.sum(xp.abs(x), axis=-2 if abs(ord) == 1 else -1)
    else:
        raise NotRecordable("ord")
    reduce = xp.sum if ord == "nuc" or (ord > 0 and not sizes.shape[-1]) else xp.max if ord > 0 else xp.min
    norm = reduce(sizes, axis=-1)
    return norm[..., None, None] if keepdims else norm


def _cumulative(
    primitive: Primitive,
    host: Function,
    x: Any,
    /,
    *,
    axis: int | None = None,
    dtype: Any = None,
    include_initial: bool = False,
) -> Any:
    xp = namespace_for(x.backend)
    if axis is None and x.ndim > 1:
        raise NotRecordable("axis")
    x = x if x.ndim else x[None]
    dtype = result_dtype(x.backend.xp.sum, (x,)) if dtype is None else dtype_name(x.backend, dtype)
    axis = one_axis(axis or 0, x.shape)
    result = apply(primitive, (cast(x, dtype),), dtype, axis)
    margins = tuple([(int(each == axis), 0) for each in range(x.ndim)])
    return xp.padded(result, margins, int(primitive is p.CUMULATIVE_PROD)) if include_initial else result


for _primitive in (p.CUMULATIVE_SUM, p.CUMULATIVE_PROD):
    decomposes(_primitive.name)(partial(_cumulative, _primitive))


@decomposes("diff", views=True)
def _diff(
    host: Function, x: Any, /, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None
) -> Any:
    x = lift(x)
    xp, axis = namespace_for(x.backend), one_axis(axis, x.shape)
    if (n := integer(n, "n")) < 0:
        raise NotRecordable("n")
    edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    pieces = [as_array(each, x) for each in (prepend, x, append) if each is not None]
    if len(pieces) > 1 and (n or x.backend.name not in ("numpy", "dask", "jax", "array_api_strict")):
        x = xp.concat([each if each.ndim else xp.broadcast_to(each, edge) for each in pieces], axis=axis)
    for _ in range(min(n, x.shape[axis])):
        later, earlier = x[span(axis, 1, None)], x[span(axis, None, x.shape[axis] - 1)]
        x = later != earlier if x.dtype_name == "bool" else later - earlier
    return x


def _sorting(
    primitive: Primitive,
    host: Any,
    x: Any,
    /,
    axis: int = -1,
    *,
    descending: bool = False,
    stable: bool = True,
) -> Any:
    dtype = x.dtype_name if primitive is order.SORT else index_dtype(x)
    return apply(primitive, (x,), dtype, one_axis(axis, x.shape), descending, stable)


def _position(primitive: Primitive, host: Any, x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Any:
    if axis is not None:
        return apply(primitive, (x,), index_dtype(x), one_axis(axis, x.shape), keepdims)
    if x.backend.lazy and not any(each.trace.level for each in layers(x.value)):
        raise NotRecordable("axis")  # Dask's own needs no reshape.
    xp = namespace_for(x.backend)
    found = apply(primitive, (xp.reshape(x, (-1,)),), index_dtype(x), 0, False)
    return xp.reshape(found, (1,) * x.ndim) if keepdims else found


for _primitive in (order.SORT, order.ARGSORT):
    decomposes(_primitive.name, fuses=False)(partial(_sorting, _primitive))
for _primitive in (order.ARGMAX, order.ARGMIN):
    decomposes(_primitive.name)(partial(_position, _primitive))


@decomposes("searchsorted", fuses=False)
def _searchsorted(host: Any, ordered: Any, values: Any, /, side: str = "left") -> Any:
    return apply(order.SEARCHSORTED, (lift(ordered), lift(values)), index_dtype(values), side)
