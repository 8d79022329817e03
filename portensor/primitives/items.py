"""Indexing and assignment, with any key. An element that is picked twice gets both cotangents.

A key is a tuple, in which `ARRAY` stands for the next of the primitive's index operands.
"""

import math
from collections.abc import Sequence
from enum import Enum
from typing import Any

from ..backends.base import Backend
from ..backends.registry import backend_of
from ..base import slicing
from ..base.types import Shape
from ..ir.batching import BatchedCall, arranged, moved, stretched
from ..ir.cotangents import Erased, Masked, Patch
from ..ir.primitive import Primitive
from ..ir.trace import bind, dtype_of
from .shapes import SLICE

Key = tuple[Any, ...]


class _Slot(Enum):
    ARRAY = 0

    def __repr__(self) -> str:
        return "array"


ARRAY = _Slot.ARRAY
_ALL = slice(None)


def filled(key: Key, arrays: Sequence[Any]) -> Key:
    """Put index arrays in their places."""
    remaining = iter(arrays)
    return tuple([next(remaining) if item is ARRAY else item for item in key]) if arrays else key


def emptied(items: Key) -> tuple[Key, list[Any]]:
    """Undo `filled`."""
    arrays = [item for item in items if hasattr(item, "shape")]
    return tuple([ARRAY if hasattr(item, "shape") else item for item in items]), arrays


def assigns_directly(backend: Backend, items: Key) -> bool:
    """Whether the library's own assignment reads a key as our namespace does. torch's may not."""
    return backend.assigns_any_view or (slicing.is_basic(items) and not slicing.backwards(items))


def flat_positions(xp: Any, like: Any, shape: Shape, key: Key, arrays: Sequence[Any]) -> Any:
    """Return where in a flattened array each element is that a key with arrays picks."""
    items: list[Any] = []
    for item in filled(key, arrays):
        items += xp.nonzero(item) if getattr(item, "dtype", None) == xp.bool else [item]
    advanced = [place for place, item in enumerate(items) if type(item) is int or hasattr(item, "shape")]
    adjacent = advanced[-1] - advanced[0] < len(advanced)
    missing = len(shape) - sum(item is not None and item is not ... for item in items)
    if not any(item is ... for item in items):
        items.append(...)
    axes = iter(enumerate(shape))
    block: Any = 0
    others: list[Any] = []
    start = -1
    for item in [each for given in items for each in ([_ALL] * missing if given is ... else [given])]:
        if item is None:
            others.append(xp.iota(like, 1))
            continue
        axis, size = next(axes)
        stride = math.prod(shape[axis + 1 :])
        if type(item) is slice:
            taken = range(size)[item]
            others.append((xp.iota(like, len(taken)) * taken.step + taken.start) * stride)
        else:
            start = len(others) * adjacent if start < 0 else start
            block = (
                block + (range(size)[item] if type(item) is int else xp.check_indices(item, size)) * stride
            )
    positions = xp.reshape(block, (*block.shape, *[1] * (len(others) - start)))
    for place, offsets in enumerate(others):
        after = len(others) - 1 - place + block.ndim * (place < start)
        positions = positions + xp.reshape(offsets, (offsets.shape[0], *[1] * after))
    return positions


def _integer_arrays(xp: Any, arrays: Sequence[Any]) -> list[Any]:
    """Return the index arrays that may pick an element twice."""
    return [each for each in arrays if each.ndim and each.dtype != xp.bool]


def _with_mask(xp: Any, part: Any, shape: Shape, key: Key, arrays: Sequence[Any], picked: bool) -> Any:
    """Mark what a boolean index dropped."""
    if not any(each.dtype == xp.bool for each in arrays):
        return part
    if key == (ARRAY,):
        keep = xp.reshape(arrays[0], (*arrays[0].shape, *[1] * (len(shape) - arrays[0].ndim)))
    else:
        nowhere = xp.zeros(tuple(shape), dtype=xp.bool, device=getattr(arrays[0], "device", None))
        keep = xp.with_item(nowhere, filled(key, arrays), True)
    return Masked(part, keep if picked else ~keep)


def _getitem_vjp(xp: Any, g: Any, shape: Shape, key: Key, arrays: Sequence[Any]) -> Any:
    if not arrays:
        return Patch(key, g)
    if 0 in g.shape:
        return None
    if not (repeating := _integer_arrays(xp, arrays)):
        return _with_mask(xp, Patch(filled(key, arrays), g), shape, key, arrays, True)
    if len(arrays) == 1 and all(item is ARRAY or item == _ALL for item in key):  # whole slices
        axis, indices = key.index(ARRAY), repeating[0]
        if backend_of(indices) is not backend_of(g):
            indices = xp.asarray(indices, device=getattr(g, "device", None))
        indices = xp.reshape(xp.check_indices(indices, shape[axis]), (-1,))
        slices = xp.reshape(g, (*shape[:axis], indices.shape[0], *shape[axis + 1 :]))
        return xp.scatter_reduce(slices, indices, shape[axis], axis, "add")
    positions = xp.reshape(flat_positions(xp, g, shape, key, arrays), (-1,))
    flat = xp.scatter_reduce(xp.reshape(g, (-1,)), positions, math.prod(shape), 0, "add")
    return _with_mask(xp, xp.reshape(flat, tuple(shape)), shape, key, arrays, True)


def _as_views(args: Sequence[Any], dtype: str, key: Key) -> Any:
    """Restate a basic key as a slice and an arrangement."""
    x = args[0]
    if len(args) > 1 or not slicing.is_basic(key):
        return None
    ranges = tuple([each or range(0) for each in slicing.spans(key, x.shape)])
    missing = len(ranges) - sum(item is not None and item is not ... for item in key)
    order: list[int | None] = []
    axis = 0
    for item in key if ... in key else (*key, ...):
        count = missing if item is ... else 0 if item is None else 1
        order += [None] if item is None else [] if type(item) is int else range(axis, axis + count)
        axis += count
    return arranged(x if ranges == tuple(map(range, x.shape)) else bind(SLICE, (x,), dtype, ranges), order)


def _batch_last(key: Key) -> Key:
    return (*key, _ALL) if any(item is ... for item in key) else (*key, ..., _ALL)


def _by_gathering(xp: Any, x: Any, *rest: Any) -> Any:
    positions = flat_positions(xp, x, x.shape, rest[-1], rest[:-1])
    picked = xp.gather(xp.reshape(x, (-1,)), xp.reshape(positions, (-1,)), 0)
    return xp.reshape(picked, positions.shape)


def _batched_getitem(call: BatchedCall, key: Key) -> Any:
    x, *arrays = call.args
    if not arrays and slicing.is_basic(key):
        return call.again([x], (_ALL, *key))
    if any(call.mapped[1:]):
        return _by_gathering
    return moved(call.again([moved(x, 0, -1), *arrays], _batch_last(key)), -1, 0)


GETITEM = Primitive(
    "getitem",
    "library",
    "x *arrays; key",
    lambda backend, args, dtype, key: backend.xp.getitem(
        args[0], _given(filled(key, args[1:])) if len(args) > 1 else key
    ),
    vjp=[_getitem_vjp],
    linear=(0,),
    batch=_batched_getitem,
    expand=_as_views,
)


def _given(items: Key) -> Any:
    """Some libraries take a mask only as the whole key."""
    return items[0] if len(items) == 1 else items


def _with_item(backend: Backend, args: Sequence[Any], dtype: str, key: Key, donate: bool) -> Any:
    x, value, *arrays = args
    items = filled(key, arrays)
    if donate and backend.writable and backend_of(x) is backend and assigns_directly(backend, items):
        x[_given(items)] = value
        return x
    return backend.xp.with_item(x, _given(items), value)


def _assigned_vjp(xp: Any, g: Any, key: Key, arrays: Sequence[Any]) -> Any:
    """Where a key repeats, only the value that was written last counts."""
    items = _given(filled(key, arrays))
    picked = xp.getitem(g, items)
    if not _integer_arrays(xp, arrays):
        return xp.astype(picked, picked.dtype)  # a copy, as the tape may go on to erase it from g
    ids = xp.reshape(xp.iota(g, math.prod(picked.shape)), picked.shape)
    winners = xp.with_item(xp.zeros_like(g, dtype=ids.dtype), items, ids)
    return xp.where(xp.getitem(winners, items) == ids, picked, 0)


def _overwritten_vjp(xp: Any, g: Any, shape: Shape, key: Key, arrays: Sequence[Any]) -> Any:
    erased = Erased(filled(key, arrays))
    return _with_mask(xp, erased, shape, key, arrays, False) if arrays else erased


def _by_scattering(xp: Any, x: Any, value: Any, *rest: Any) -> Any:
    *arrays, key, _ = rest
    value = xp.asarray(value, dtype=x.dtype, device=x.device)
    if key == (ARRAY,) and arrays[0].dtype == xp.bool and value.ndim <= x.ndim - arrays[0].ndim:
        return xp.where(xp.reshape(arrays[0], (*arrays[0].shape, *[1] * (x.ndim - arrays[0].ndim))), value, x)
    positions = flat_positions(xp, x, x.shape, key, arrays)
    positions, value = (
        xp.reshape(each, (-1,)) for each in (positions, xp.broadcast_to(value, positions.shape))
    )
    return xp.reshape(xp.scatter_into(xp.reshape(x, (-1,)), positions, value, 0, "set"), x.shape)


def _batched_with_item(call: BatchedCall, key: Key, donate: bool) -> Any:
    (x, value, *arrays), (shape, given, *_) = call.args, call.shapes()
    masked = key == (ARRAY,) and dtype_of(arrays[0]) == "bool" and not given
    if masked or any(call.mapped[2:]):
        return _by_scattering
    if not call.mapped[0]:
        x, donate = stretched(x, (call.size, *shape)), False
    if hasattr(value, "shape"):
        value = moved(value, 0, -1) if call.mapped[1] else arranged(value, (*range(len(given)), None))
    return moved(call.again([moved(x, 0, -1), value, *arrays], _batch_last(key), donate), -1, 0)


def _with_item_jvp(xp: Any, tangents: Sequence[Any], x: Any, value: Any, *rest: Any) -> Any:
    """The tangent may be reused whenever the value may, which the namespace's function cannot be told."""
    (of_x, of_value, *_), (*arrays, key, donate) = tangents, rest
    operands = [
        xp.zeros_like(x) if of_x is None else of_x,
        *([] if of_value is None else [of_value]),
        *arrays,
    ]
    values = [each.value for each in operands]
    return bind(
        WITH_ITEM, [values[0], 0, *values[1:]] if of_value is None else values, x.dtype_name, key, donate
    )


#: A copy of ``x`` with an assignment made. With ``donate``, nothing else can see ``x``, so it may be reused.
WITH_ITEM = Primitive(
    "with_item",
    "library",
    "x value *arrays; key donate",
    _with_item,
    vjp=[_overwritten_vjp, _assigned_vjp],
    jvp=_with_item_jvp,
    batch=_batched_with_item,
)
