"""Primitives that sort and select by order, each along one axis."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..backends.base import Backend, add_portable
from ..backends.registry import backend_of
from ..base.dtypes import HALVES, KIND
from ..base.indices import laid_along
from ..base.shapes import resized
from ..base.slicing import span
from ..ir.batching import BatchedCall, shifting
from ..ir.indexing_maps import whole_along
from ..ir.primitive import Primitive, Rule
from ..ir.trace import Frontend, Tracer
from .formulas import nonzero


def _along(name: str, signature: str, size: Callable[..., int], **fields: Any) -> Primitive:
    """Define a primitive that takes the axis in its ``signature`` whole, and gives it a new size."""
    place = signature.partition(";")[2].split().index("axis")
    return Primitive(
        name,
        "other",
        signature,
        shape=lambda shapes, *p: resized(shapes[0], p[place], size(shapes[0][p[place]], *p)),
        indexing=lambda shapes, result, *params: [whole_along(shapes[0], params[place], len(result))],
        batch=shifting(place),
        **fields,
    )


def _top_k(xp: Any, x: Any, k: int, axis: int, largest: bool, /) -> tuple[Any, Any]:
    """Return the ``k`` best values in order, and their indices. Ties keep their order; NaN ranks highest."""
    keys = xp.astype(x, xp.int8) if x.dtype == xp.bool else x
    # The standard does not say where NaN sorts.
    if backend_of(x).sorts_nan or not xp.isdtype(x.dtype, "real floating"):
        order = xp.argsort(keys, axis=axis, descending=largest, stable=True)
    else:
        missing = xp.isnan(x)
        order = xp.argsort(xp.where(missing, 0, x), axis=axis, descending=largest, stable=True)
        flags = xp.gather(xp.astype(missing, xp.int8), order, axis)
        order = xp.gather(order, xp.argsort(flags, axis=axis, descending=largest, stable=True), axis)
    best = xp.astype(order[span(axis, None, k)], order.dtype)  # a copy, which frees the rest
    return xp.gather(x, best, axis), best


add_portable("top_k", _top_k)
#: The indices that the namespace's ``top_k`` gives.
TOP_K = _along(
    "top_k",
    "x; k axis largest",
    lambda _, k, *rest: k,
    impl=lambda backend, args, dtype, *params: backend.xp.top_k(*args, *params)[1],
    dtype="index",
    vjp=(),
)


def _order_statistics(xp: Any, x: Any, ranks: Any, axis: int, /) -> Any:
    # The standard does not say where NaN sorts.
    if not backend_of(x).sorts_nan and xp.isdtype(x.dtype, "real floating"):
        x = xp.where(xp.isnan(x), math.inf, x)
    return xp.gather(xp.sort(x, axis=axis), ranks, axis)


# How many ranks the VJP compares with the values at once.
_COMPARED = 8


def _order_statistics_vjp(xp: Any, g: Any, x: Any, y: Any, axis: int) -> Any:
    """Ties share the cotangent evenly."""
    total, count = None, y.shape[axis]
    for start in range(0, count, _COMPARED):
        key = span(axis, start, min(start + _COMPARED, count))
        values, cotangents = (
            xp.expand_dims(xp.moveaxis(each[key], axis, 0), axis=axis + 1) for each in (y, g)
        )
        chosen = x == values
        ties = xp.sum(xp.astype(chosen, g.dtype), axis=axis + 1, keepdims=True)
        part = xp.sum(xp.where(chosen, cotangents / nonzero(xp, ties), 0), axis=0)
        total = part if total is None else total + part
    return total


#: The values that a sort would put at some places. ``ranks`` has the rank of ``x``, and broadcasts to it
#: outside the axis. NaNs come last, and their ranks may give any value.
ORDER_STATISTICS = Primitive(
    "order_statistics",
    "other",
    "x ranks; axis",
    portable=_order_statistics,
    shape=lambda shapes, axis: resized(shapes[0], axis, shapes[1][axis]),
    indexing=lambda shapes, result, axis: [
        whole_along(shapes[0], axis, len(result)),
        whole_along(shapes[1], axis, axis),
    ],
    vjp=[_order_statistics_vjp],
    batch=shifting(0),
)


def _by_doubling(xp: Any, x: Any, name: str, axis: int, /) -> Any:
    x, step = xp.astype(x, x.dtype), 1
    while step < x.shape[axis]:
        later, earlier = x[span(axis, step, None)], x[span(axis, None, -step)]
        x = xp.concat([x[span(axis, None, step)], getattr(xp, name)(later, earlier)], axis=axis)
        step *= 2
    return x


def _cumulative_extreme_vjp(xp: Any, g: Any, x: Any, y: Any, axis: int) -> Any:
    """Each result comes from the latest element that equals it."""
    places = laid_along(xp, xp.iota(x, x.shape[axis]), axis, x.ndim)
    sources = xp.cumulative_extreme(xp.where((x == y) | xp.isnan(x), places, 0), "maximum", axis)
    return xp.scatter_reduce(g, sources, x.shape[axis], axis, "add")


#: The cumulative ``"maximum"`` or ``"minimum"``.
CUMULATIVE_EXTREME = _along(
    "cumulative_extreme",
    "x; name axis",
    lambda size, *_: size,
    portable=_by_doubling,
    vjp=[_cumulative_extreme_vjp],
)


def _with_keywords(name: str, keywords: str, *vjp: Rule) -> Primitive:
    def impl(backend: Backend, args: Sequence[Any], dtype: str, *params: Any) -> Any:
        return getattr(backend.xp, name)(args[0], **dict(zip(keywords.split(), params, strict=True)))

    return Primitive(name, "library", f"x; {keywords}", impl, vjp=vjp, batch=shifting(0))


def _sort_vjp(xp: Any, g: Any, x: Any, axis: int, descending: bool) -> Any:
    """Equal elements keep their order."""
    order = xp.argsort(x, axis=axis, descending=descending, stable=True)
    return xp.scatter_reduce(g, order, x.shape[axis], axis, "add")


SORT = _with_keywords("sort", "axis descending stable", _sort_vjp)
ARGSORT = _with_keywords("argsort", "axis descending stable")
ARGMAX, ARGMIN = _with_keywords("argmax", "axis keepdims"), _with_keywords("argmin", "axis keepdims")
# One block of a kernel holds an axis of up to this length, so that the values are computed once.
_SEARCHED = 1 << 10


def _as_reductions(name: str, args: Sequence[Any], dtype: str, axis: int, keepdims: bool) -> Any:
    """Find the first extreme, or NaN, of a deferred value in the kernel that computes it."""
    (x,) = args
    deferred = isinstance(x, Tracer) and not x.trace.level and x.value is None and not x.backend.lazy
    if not deferred or KIND[x.dtype_name] not in "iuf" or x.dtype_name in HALVES:
        return None
    if 0 in x.shape or not 1 < x.shape[axis] <= _SEARCHED:
        return None

    def search(xp: Any, x: Any) -> Any:
        found = (x == getattr(xp, name)(x, axis=axis, keepdims=True)) | (x != x)
        places = laid_along(xp, xp.iota(x, x.shape[axis]), axis, x.ndim)
        return xp.min(xp.where(found, places, x.shape[axis]), axis=axis, keepdims=keepdims)

    return Frontend.with_namespace(x.backend, search, x)


ARGMAX.expand, ARGMIN.expand = partial(_as_reductions, "max"), partial(_as_reductions, "min")


def _batched_search(call: BatchedCall, side: str) -> Any:
    return None if call.mapped[0] else call.again(call.args, side)


SEARCHSORTED = Primitive(
    "searchsorted",
    "library",
    "ordered values; side",
    lambda backend, args, dtype, side: backend.xp.searchsorted(*args, side=side),
    vjp=(),
    batch=_batched_search,
)
