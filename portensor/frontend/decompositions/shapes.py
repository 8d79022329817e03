"""Functions that reshape, join and repeat arrays."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from ...backends import Axes, Shape
from ...backends.base import add_portable
from ...base.shapes import broadcast, integer, one_axis, some_axes
from ...base.slicing import span
from ...ir.batching import arranged, with_shape
from ...ir.primitive import Primitive
from ...ir.trace import NotRecordable
from ...primitives import shapes as p
from ..array import TracedArray, apply, lift
from ..namespace import namespace_for
from ..promotion import as_array, backend_beside, cast, dtype_name
from ..scope import SEQUENCES, traced_in
from .table import Function, decomposes


def _arrange(x: TracedArray, order: Sequence[int | None]) -> TracedArray:
    return TracedArray(arranged(x.value, order))


def _as_tuple(value: Any, name: str) -> Shape:
    return tuple(
        [integer(each, name) for each in (value if isinstance(value, (*SEQUENCES, range)) else [value])]
    )


@decomposes("permute_dims", views=True)
def _permute_dims(host: Function, x: Any, /, axes: Shape) -> Any:
    if len(some_axes(axes, x.shape)) != len(x.shape):
        raise NotRecordable("axes")
    return _arrange(x, [one_axis(axis, x.shape) for axis in axes])


@decomposes("matrix_transpose linalg.matrix_transpose", views=True)
def _matrix_transpose(host: Function, x: Any, /) -> Any:
    return _permute_dims(host, x, (*range(x.ndim - 2), -1, -2))


@decomposes("moveaxis", views=True)
def _moveaxis(host: Function, x: Any, source: Any, destination: Any, /) -> Any:
    if not x.ndim and x.backend.element_views and {source, destination} <= {0, -1}:
        return x
    sources, places = (
        [one_axis(a, x.shape) for a in _as_tuple(list(each) if getattr(each, "ndim", 0) else each, "axis")]
        for each in (source, destination)
    )
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources, strict=True)):
        order.insert(place, axis)
    some_axes(places, x.shape)
    return _permute_dims(host, x, tuple(order))


@decomposes("expand_dims", views=True)
def _expand_dims(host: Function, x: Any, /, axis: int | Shape = 0) -> Any:
    axes = _as_tuple(axis, "axis")
    order: list[int | None] = list(range(x.ndim))
    for place in some_axes(axes, (1,) * (len(order) + len(axes))):
        order.insert(place, None)
    return _arrange(x, order)


@decomposes("squeeze", views=True)
def _squeeze(host: Function, x: Any, /, axis: int | Shape) -> Any:
    axes = some_axes(axis, x.shape)
    if axis is None or any(x.shape[each] != 1 for each in axes):
        raise NotRecordable("axis")
    return _arrange(x, [each for each in range(x.ndim) if each not in axes])


@decomposes("reshape", views=True)
def _reshape(host: Function, x: Any, /, shape: Shape, *, copy: bool | None = None) -> Any:
    size, sizes = math.prod(x.shape), list(_as_tuple(shape, "shape"))
    if sizes.count(-1) == 1 and 0 not in sizes:
        sizes[sizes.index(-1)] = size // -math.prod(sizes)
    if math.prod(sizes) != size or min(sizes, default=0) < 0:
        raise NotRecordable("shape")
    result = TracedArray(with_shape(x.value, tuple(sizes)))
    return namespace_for(x.backend).astype(result, x.dtype) if copy else result


@decomposes("broadcast_to", views=True, array=True)
def _broadcast_to(host: Function, x: Any, /, shape: Shape) -> Any:
    sizes = _as_tuple(shape, "shape")
    if min(sizes, default=0) < 0 or broadcast(tuple(x.shape), sizes) != sizes:
        raise NotRecordable("shape")
    return apply(p.BROADCAST_TO, (x,), x.dtype_name, sizes)


def _as_library_would(host: Function, arrays: Sequence[Any], results: list[Any]) -> Any:
    """Libraries return a list or a tuple, depending on their version."""
    backend = backend_beside(arrays)
    return type(host(backend.xp.zeros((1,))))(results)


@decomposes("broadcast_arrays", views=True, fuses=False, array=True, paired=True)
def _broadcast_arrays(host: Function, *given: Any) -> Any:
    arrays, shape = [as_array(x, traced_in(given)[0]) for x in given], ()
    for x in arrays:
        shape = broadcast(shape, tuple(x.shape))  # type: ignore[assignment]
    xp = backend_beside(arrays).xp
    return _as_library_would(xp.broadcast_arrays, arrays, [_broadcast_to(host, x, shape) for x in arrays])


@decomposes("meshgrid", views=True, fuses=False, paired=True)
def _meshgrid(host: Function, *arrays: Any, indexing: str = "xy") -> Any:
    if indexing not in ("xy", "ij"):
        raise NotRecordable("indexing")
    axes = list(range(len(arrays)))
    axes[:2] = axes[1::-1] if indexing == "xy" else axes[:2]
    laid = [_reshape(host, x, (-1, *[1] * (len(axes) - 1 - a))) for x, a in zip(arrays, axes, strict=True)]
    grids = [namespace_for(x.backend).astype(x, x.dtype) for x in _broadcast_arrays(host, *laid)]
    return _as_library_would(backend_beside(arrays).xp.meshgrid, arrays, grids)


@decomposes("flip", views=True)
def _flip(host: Function, x: Any, /, axis: Axes = None) -> Any:
    axes = some_axes(axis, x.shape)
    ranges = [range(size)[:: -1 if each in axes else 1] for each, size in enumerate(x.shape)]
    return (
        apply(p.SLICE, (x,), x.dtype_name, tuple(ranges))
        if axes
        else namespace_for(x.backend).astype(x, x.dtype)
    )


def _of_one_dtype(given: Any) -> list[TracedArray]:
    like = traced_in([given])[0]
    arrays = [as_array(x, like) for x in given]
    backend, dtypes = backend_beside(arrays), {x.dtype_name: x.dtype for x in arrays}
    if len(dtypes) == 1:
        return arrays
    joined = backend.xp.concat([backend.xp.zeros((1,), dtype=dtype) for dtype in dtypes.values()])
    return [cast(x, dtype_name(backend, joined.dtype)) for x in arrays]


@decomposes("concat")
def _concat(host: Function, arrays: Sequence[Any], /, axis: int | None = 0) -> Any:
    pieces = _of_one_dtype(arrays)
    pieces = [_reshape(host, x, (-1,)) for x in pieces] if axis is None else pieces
    axis = one_axis(axis or 0, pieces[0].shape)
    p.CONCAT.shape([tuple(x.shape) for x in pieces], axis)
    return apply(p.CONCAT, pieces, pieces[0].dtype_name, axis)


@decomposes("stack")
def _stack(host: Function, arrays: Sequence[Any], /, axis: int = 0) -> Any:
    pieces = _of_one_dtype(arrays)
    if len({x.shape for x in pieces}) != 1:
        raise NotRecordable("shapes")
    axis = one_axis(axis, (1, *pieces[0].shape))
    order = (*range(axis), None, *range(axis, pieces[0].ndim))
    return apply(p.CONCAT, [_arrange(x, order) for x in pieces], pieces[0].dtype_name, axis)


@decomposes("unstack", views=True, fuses=False)
def _unstack(host: Function, x: Any, /, *, axis: int = 0) -> Any:
    axis = one_axis(axis, x.shape)
    return tuple([x[(*span(axis, 0, 0)[:axis], index, ...)] for index in range(x.shape[axis])])


def _pieces(xp: Any, x: Any, bounds: Sequence[int], axis: int, /) -> Any:
    return tuple([x[span(axis, start, stop)] for start, stop in itertools.pairwise(bounds)])


add_portable("pieces", _pieces)
decomposes("pieces", views=True, fuses=False)(_pieces)


@decomposes("roll", array=True)
def _roll(host: Function, x: Any, /, shift: Any, axis: Any = None) -> Any:
    shifts = _as_tuple(shift, "shift")
    if axis is None:
        return _reshape(host, _roll(host, _reshape(host, x, (-1,)), sum(shifts), 0), x.shape)
    axes = tuple([one_axis(each, x.shape) for each in _as_tuple(axis, "axis")])
    shifts = shifts * len(axes) if len(shifts) == 1 else shifts
    if not axes:
        return namespace_for(x.backend).astype(x, x.dtype)
    return apply(p.ROLL, (x,), x.dtype_name, shifts, axes * len(shifts) if len(axes) == 1 else axes)


@decomposes("tile", fuses=False, array=True)
def _tile(host: Function, x: Any, repetitions: Any, /) -> Any:
    counts = _as_tuple(repetitions, "repetitions")
    x = _reshape(host, x, (*[1] * (len(counts) - x.ndim), *x.shape))
    return apply(p.TILE, (x,), x.dtype_name, (*[1] * (x.ndim - len(counts)), *counts))


def _triangle(primitive: Primitive) -> Function:
    def function(host: Function, x: Any, /, k: int = 0) -> Any:
        if not x.ndim:
            raise NotRecordable("a 0-d array")
        square = _broadcast_to(host, x, (*x.shape, *x.shape)) if lift(x).ndim == 1 else x
        return apply(primitive, (square,), x.dtype_name, integer(k, "k"))

    return function


for _primitive in (p.TRIL, p.TRIU):
    decomposes(_primitive.name, fuses=False)(_triangle(_primitive))
