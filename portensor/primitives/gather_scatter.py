"""Primitives that gather and scatter along one axis.

Indices come in two forms. A vector picks whole slices. An array of the operand's rank picks single elements,
as in ``take_along_axis``. Only `CHECK_INDICES` looks at their range.
"""

import math
from collections.abc import Sequence
from typing import Any

from ..backends.base import Backend
from ..backends.registry import Proxy, backend_of
from ..base.indices import COMBINERS, identity, laid_along
from ..base.settings import LARGE
from ..base.shapes import broadcast, resized
from ..base.types import Shape
from ..ir.batching import BatchedCall, arranged, broadcasting, moved, stretched, with_shape
from ..ir.indexing_maps import broadcast_maps, whole_along
from ..ir.primitive import IndexingMap, Primitive
from ..ir.trace import Frontend, backend_among, bind, dtype_of
from .formulas import nonzero

#: Indices counted from the front, in the default dtype.
CHECK_INDICES = Primitive(
    "check_indices",
    "other",
    "indices; size negative",
    shape=lambda shapes, size, negative: shapes[0],
    dtype="index",
    indexing=broadcast_maps,
    vjp=(),
    batch=broadcasting,
)


def _of_indices(shape: Shape, axis: int, number: int) -> IndexingMap:
    return whole_along(shape, axis if len(shape) > 1 else 0, number)


def _as_elements(indices: Any, mapped: bool, axis: int, rank: int) -> Any:
    """Return indices of single elements for a batch of operands that each have some rank."""
    own = list(range(mapped, len(indices.shape)))
    order = own if len(own) == rank else [own[0] if each == axis else None for each in range(rank)]
    return arranged(indices, [0 if mapped else None, *order])


def _gathered_shape(shapes: Sequence[Shape], axis: int) -> Shape:
    x, indices = shapes
    return resized(x, axis, indices[0]) if len(indices) == 1 else broadcast(resized(x, axis, 1), indices)


def _gather_vjp(xp: Any, g: Any, shape: Shape, indices: Any, axis: int) -> Any:
    if 0 in g.shape:
        return None
    if indices.ndim > 1 and indices.shape != g.shape:
        indices = xp.broadcast_to(indices, g.shape)
    return xp.scatter_reduce(g, indices, shape[axis], axis, "add")


def _batched_gather(call: BatchedCall, axis: int) -> Any:
    (x, indices), (shape, picked) = call.args, call.shapes()
    if len(picked) == 1 and not call.mapped[1]:
        return call.again(call.args, axis + 1)
    if len(picked) == 1 and not call.mapped[0]:
        slices = call.again([x, with_shape(indices, (call.size * picked[0],))], axis)
        return moved(with_shape(slices, (*shape[:axis], call.size, *picked, *shape[axis + 1 :])), axis, 0)
    x = x if call.mapped[0] else arranged(x, (None, *range(len(shape))))
    return call.again([x, _as_elements(indices, call.mapped[1], axis, len(shape))], axis + 1)


GATHER = Primitive(
    "gather",
    "other",
    "x indices; axis",
    shape=_gathered_shape,
    indexing=lambda shapes, result, axis: [
        whole_along(shapes[0], axis, len(result)),
        _of_indices(shapes[1], axis, axis),
    ],
    vjp=[_gather_vjp],
    linear=(0,),
    batch=_batched_gather,
)


def flat_indices(xp: Any, indices: Any, size: int, axis: int) -> Any:
    """Restate indices of single elements as indices into the flattened array."""
    outer, inner = math.prod(indices.shape[:axis]), math.prod(indices.shape[axis + 1 :])
    rows = (
        xp.reshape(indices, (outer, indices.shape[axis], inner))
        + xp.iota(indices, outer)[:, None, None] * size
    )
    return xp.reshape(rows * inner + xp.iota(indices, inner), (-1,))


def _by_sorting(backend: Backend, values: Any, indices: Any, size: int, axis: int, reduce: str) -> Any:
    """Scatter slices in O(n log n). Sums are pairwise, and a NaN spoils one slice only."""
    xp = backend.sorting_namespace()
    count, device = indices.shape[0], getattr(values, "device", None)
    combine, nothing = getattr(xp, COMBINERS[reduce]), identity(xp, reduce, values.dtype)
    if not count or not size:
        return xp.full(resized(values.shape, axis, size), nothing, dtype=values.dtype, device=device)
    order = xp.argsort(indices, stable=True)
    ids, runs = xp.gather(indices, order, 0), xp.gather(xp.moveaxis(values, axis, -1), order, values.ndim - 1)
    places = xp.iota(ids, count)

    def doubled(step: Any, runs: Any) -> Any:
        back = xp.abs(places - step)
        same = (xp.gather(ids, back, 0) == ids) & (places >= step)
        return xp.where(same, combine(runs, xp.where(same, xp.gather(runs, back, runs.ndim - 1), runs)), runs)

    # A scan by doubling, which leaves each run's total in its last place. Every step has the same shapes, so
    # that JAX compiles them once.
    runs = backend.fori_loop(0, (count - 1).bit_length(), lambda turn, runs: doubled(1 << turn, runs), runs)
    wanted = xp.iota(ids, size) + xp.zeros_like(ids[:1])  # batched as ids is, or torch.vmap warns
    counts = xp.searchsorted(ids, wanted, side="right")
    ends = xp.where(counts > 0, counts - 1, counts)  # CuPy's clip would wait for the device.
    filler = xp.full((), nothing, dtype=values.dtype, device=device)
    totals = xp.where(xp.gather(ids, ends, 0) == wanted, xp.gather(runs, ends, values.ndim - 1), filler)
    return xp.moveaxis(totals, -1, axis)


def _last_writers(xp: Any, indices: Any, size: int, axis: int, narrow: bool = False) -> tuple[Any, Any]:
    """Number the indices along the axis. Return that, and the last number to go to each place, or below 0."""
    axis = axis if indices.ndim > 1 else 0
    order = xp.iota(indices, indices.shape[axis])
    order = xp.astype(order, xp.int32) if narrow and order.shape[0] < 1 << 31 else order
    if indices.ndim > 1:
        order = laid_along(xp, order, axis, indices.ndim)
        if backend_of(indices).lazy:  # A sum has the chunks of the indices.
            order = order + xp.zeros_like(indices, dtype=order.dtype)
        order = xp.broadcast_to(order, indices.shape)
    return order, xp.scatter_reduce(order, indices, size, axis, "max")


def through_reductions(xp: Any, x: Any, indices: Any, values: Any, axis: int, reduce: str, /) -> Any:
    """Restate `SCATTER_INTO` in terms of `SCATTER`."""
    size = x.shape[axis]
    if 0 in values.shape:
        return xp.astype(x, x.dtype)
    _, last = _last_writers(xp, indices, size, axis)
    touched = last >= 0
    if reduce == "set":
        new = xp.gather(values, xp.where(touched, last, 0), axis)
    else:
        new = getattr(xp, COMBINERS[reduce])(x, xp.scatter_reduce(values, indices, size, axis, reduce))
    return xp.where(touched if indices.ndim > 1 else laid_along(xp, touched, axis, x.ndim), new, x)


def _scatter(xp: Any, start: Any, values: Any, indices: Any, size: int, axis: int, reduce: str) -> Any:
    if indices.ndim > 1:
        shape, flat = resized(values.shape, axis, size), flat_indices(xp, indices, size, axis)
        start, values = (x if x is None else xp.reshape(x, (-1,)) for x in (start, values))
        return xp.reshape(_scatter(xp, start, values, flat, math.prod(shape), 0, reduce), shape)
    backend = backend_of(values)
    if (result := backend.scatter(start, values, indices, size, axis, reduce)) is not None:
        return result
    if start is None:
        return _by_sorting(backend, values, indices, size, axis, reduce)
    return through_reductions(xp, start, indices, values, axis, reduce)


def _scatter_into(xp: Any, x: Any, indices: Any, values: Any, axis: int, reduce: str) -> Any:
    if not isinstance(x, Proxy):
        return _scatter(xp, x, values, indices, x.shape[axis], axis, reduce)
    if reduce in ("add", "set") and 0 not in values.shape:
        return xp.linear_scatter(x, indices, values, axis, reduce)
    return through_reductions(xp, x, indices, values, axis, reduce)


def _scatter_vjp(xp: Any, g: Any, indices: Any, axis: int, reduce: str, values: Any, y: Any) -> Any:
    def total(x: Any, how: str = "add") -> Any:
        return xp.scatter_reduce(x, indices, g.shape[axis], axis, how)

    def back(x: Any) -> Any:
        return xp.gather(x, indices, axis)

    if reduce == "add":
        return back(g)
    if reduce != "mul":  # Ties share the cotangent evenly.
        chosen = (values == back(y)) | xp.isnan(values)
        return xp.where(chosen, back(g / nonzero(xp, total(xp.astype(chosen, g.dtype)))), 0)
    # The product of the others, with zeros kept apart so that nothing divides by one. Two zeros still matter
    # to the second derivative.
    zero = values == 0
    safe, zeros = xp.where(zero, 1, values), xp.where(zero, values, 0)
    counted = xp.astype(zero, indices.dtype)
    others = back(total(counted)) - counted
    lone = xp.where(others == 0, xp.ones_like(values), xp.where(others == 1, back(total(zeros)) - zeros, 0))
    return back(g * total(safe, "mul")) / safe * lone


def _batched_indices(call: BatchedCall, values: Any, axis: int) -> Any:
    indices, mapped = call.args[1], call.mapped[1]
    if len(indices.shape) == 1 and not mapped:
        return indices
    return stretched(_as_elements(indices, mapped, axis, len(values.shape) - 1), values.shape)


def _batched_scatter(call: BatchedCall, size: int, axis: int, reduce: str) -> Any:
    values = call.all_mapped()[0]
    return call.again([values, _batched_indices(call, values, axis)], size, axis + 1, reduce)


def _batched_scatter_into(call: BatchedCall, axis: int, reduce: str) -> Any:
    x, _, values = call.all_mapped()
    return call.again([x, _batched_indices(call, values, axis), values], axis + 1, reduce)


#: ``size`` slices, each combining those of ``values`` that have its index, or else holding the identity.
SCATTER = Primitive(
    "scatter_reduce",
    "other",
    "values indices; size axis reduce",
    portable=lambda xp, *args: _scatter(xp, None, *args),
    shape=lambda shapes, size, axis, reduce: resized(shapes[0], axis, size),
    indexing=lambda shapes, result, size, axis, reduce: [_of_indices(s, axis, len(result)) for s in shapes],
    vjp=[_scatter_vjp],
    batch=_batched_scatter,
)
#: ``x`` with ``values`` combined into it. With ``"set"``, the last duplicate wins.
SCATTER_INTO = Primitive(
    "scatter_into",
    "other",
    "x indices values; axis reduce",
    portable=_scatter_into,
    shape=lambda shapes, axis, reduce: shapes[0],
    indexing=lambda shapes, result, axis, reduce: [
        _of_indices(each, axis, len(result) + bool(place)) for place, each in enumerate(shapes)
    ],
    batch=_batched_scatter_into,
)


def _kept_vjp(xp: Any, g: Any, indices: Any, axis: int, reduce: str) -> Any:
    if reduce == "add":
        return g
    if backend_of(indices).lazy or indices.ndim == 1:
        touched = _last_writers(xp, indices, g.shape[axis], axis, True)[1] >= 0
        return xp.where(touched if indices.ndim > 1 else laid_along(xp, touched, axis, g.ndim), 0, g)
    zero = xp.astype(xp.iota(indices, 1), g.dtype)
    return xp.scatter_into(g, indices, xp.broadcast_to(zero, indices.shape), axis, "set")


def _written_vjp(xp: Any, g: Any, indices: Any, axis: int, reduce: str) -> Any:
    if reduce == "add":
        return xp.gather(g, indices, axis)
    order, last = _last_writers(xp, indices, g.shape[axis], axis, True)
    wins = xp.gather(last, indices, axis if indices.ndim > 1 else 0) == order
    return xp.where(
        wins if indices.ndim > 1 else laid_along(xp, wins, axis, g.ndim), xp.gather(g, indices, axis), 0
    )


def _linear_scatter_jvp(
    xp: Any, tangents: Any, x: Any, indices: Any, values: Any, axis: int, reduce: str
) -> Any:
    start, updates = (
        xp.zeros_like(a) if t is None else t for a, t in ((x, tangents[0]), (values, tangents[2]))
    )
    return xp.scatter_into(start, indices, updates, axis, reduce)


#: `SCATTER_INTO` with ``"add"`` or ``"set"``, for the sake of derivatives that need none of the values.
LINEAR_SCATTER = Primitive(
    "linear_scatter",
    "library",
    "x indices values; axis reduce",
    portable=lambda xp, *args: xp.scatter_into(*args),
    vjp=[_kept_vjp, None, _written_vjp],
    jvp=_linear_scatter_jvp,
    expand=lambda args, dtype, *params: bind(SCATTER_INTO, args, dtype_of(args[0]), *params),
)


def _scaled_sums(xp: Any, values: Any, indices: Any, size: int, axis: int, scale: float, /) -> Any:
    return xp.scatter_reduce(values * scale, indices, size, axis, "add")


def _unless_large(args: Sequence[Any], dtype: str, *params: Any) -> Any:
    """Keep the primitive only for real arrays in memory whose scaled copy would be costly."""
    backend = backend_among(args)
    kept = not backend.lazy and dtype in ("float32", "float64") and math.prod(args[0].shape) >= LARGE
    return None if kept else Frontend.with_namespace(backend, _scaled_sums, *args, *params)


#: The sums of `SCATTER`, with each term scaled first, which can keep a sum from overflowing.
SCALED_SUMS = Primitive(
    "scaled_sums",
    "other",
    "values indices; size axis scale",
    portable=_scaled_sums,
    shape=SCATTER.shape,
    indexing=SCATTER.indexing,
    vjp=[lambda xp, g, indices, axis, scale: xp.gather(g * scale, indices, axis)],
    linear=(0,),
    expand=_unless_large,
)
