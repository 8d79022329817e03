"""Primitives that move elements: views, joins and shifts. All are linear."""

import itertools
from collections.abc import Sequence
from typing import Any

from ..backends.base import Backend
from ..base.shapes import broadcast
from ..base.slicing import as_slice, span
from ..base.types import Shape
from ..ir.batching import BatchedCall, arranged, shifting, stacking
from ..ir.cotangents import Patch
from ..ir.indexing_maps import broadcast_maps
from ..ir.primitive import IndexingMap, Primitive
from ..ir.trace import bind

#: A size of None is that of the operand's axis in the same place.
Sizes = tuple[int | None, ...]
#: A range of None takes the whole axis.
Ranges = tuple[range | None, ...]


def _arranged_shape(shapes: Sequence[Shape], order: IndexingMap) -> Shape:
    return tuple([1 if axis is None else shapes[0][axis] for axis in order])


def _arrange(backend: Backend, args: Sequence[Any], dtype: str, order: IndexingMap) -> Any:
    (x,) = args
    kept = [axis for axis in order if axis is not None]
    if len(kept) < x.ndim:
        x = backend.xp.squeeze(x, axis=tuple(axis for axis in range(x.ndim) if axis not in kept))
    if kept != (ascending := sorted(kept)):
        x = backend.xp.permute_dims(x, tuple([ascending.index(axis) for axis in kept]))
    return x[tuple([None if axis is None else slice(None) for axis in order])] if None in order else x


def _arrange_maps(shapes: Sequence[Shape], result: Shape, order: IndexingMap) -> list[IndexingMap]:
    return [tuple([None if size == 1 else order.index(axis) for axis, size in enumerate(shapes[0])])]


def _arranged_back(xp: Any, g: Any, shape: Shape, order: IndexingMap) -> Any:
    sources = [-1 if axis is None else axis for axis in order]
    if (kept := [axis for axis in sources if axis >= 0]) != sorted(kept):
        g = xp.permute_dims(g, tuple(sorted(range(len(order)), key=sources.__getitem__)))
    return g if g.shape == shape else xp.reshape(g, tuple(shape))


#: Permutes axes, and adds and drops axes of size 1. ``order`` gives the source of each axis of the result.
ARRANGE = Primitive(
    "arrange",
    "view",
    "x; order",
    _arrange,
    shape=_arranged_shape,
    indexing=_arrange_maps,
    vjp=[_arranged_back],
    linear=(0,),
    batch=lambda call, order: call.again(call.args, (0, *[a if a is None else a + 1 for a in order])),
)


def _expanded_shape(shapes: Sequence[Shape], sizes: Sizes) -> Shape:
    shape = tuple([shapes[0][axis] if size is None else size for axis, size in enumerate(sizes, -len(sizes))])
    if broadcast(tuple(shapes[0]), shape) != shape:
        raise ValueError(f"shape {shapes[0]} does not broadcast to {shape}")
    return shape


def _batched_broadcast(call: BatchedCall, sizes: Sizes) -> Any:
    (x,), (shape,) = call.args, call.shapes()
    x = arranged(x, (0, *[None] * (len(sizes) - len(shape)), *range(1, len(shape) + 1)))
    return call.again([x], (call.size, *sizes))


BROADCAST_TO = Primitive(
    "broadcast_to",
    "view",
    "x; sizes",
    lambda backend, args, dtype, sizes: backend.xp.broadcast_to(
        args[0], _expanded_shape([args[0].shape], sizes)
    ),
    shape=_expanded_shape,
    indexing=broadcast_maps,
    vjp=[lambda xp, g: g],
    linear=(0,),
    batch=_batched_broadcast,
)


def _reshaped(shapes: Sequence[Shape], sizes: Sizes) -> Shape:
    return tuple([shapes[0][axis] if size is None else size for axis, size in enumerate(sizes)])


RESHAPE = Primitive(
    "reshape",
    "view",
    "x; sizes",
    lambda backend, args, dtype, sizes: backend.xp.reshape(args[0], _reshaped([args[0].shape], sizes)),
    shape=_reshaped,
    vjp=[lambda xp, g, shape: xp.reshape(g, tuple(shape))],
    linear=(0,),
    batch=lambda call, sizes: call.again(call.args, (call.size, *sizes)),
)


def _sliced_shape(shapes: Sequence[Shape], ranges: Ranges) -> Shape:
    return tuple(
        [size if taken is None else len(taken) for size, taken in zip(shapes[0], ranges, strict=True)]
    )


def _key(ranges: Ranges) -> tuple[slice, ...]:
    return tuple([slice(None) if each is None else as_slice(each) for each in ranges])


SLICE = Primitive(
    "slice",
    "view",
    "x; ranges",
    lambda backend, args, dtype, ranges: backend.xp.getitem(args[0], _key(ranges)),
    shape=_sliced_shape,
    vjp=[lambda xp, g, ranges: Patch(_key(ranges), g)],
    linear=(0,),
    batch=lambda call, ranges: call.again(call.args, (range(call.size), *ranges)),
)


def _joined_shape(shapes: Sequence[Shape], axis: int) -> Shape:
    before, after = shapes[0][:axis], shapes[0][axis + 1 :]
    if any(len(s) != len(shapes[0]) or s[:axis] != before or s[axis + 1 :] != after for s in shapes):
        raise ValueError(f"shapes {list(shapes)} cannot be joined along axis {axis}")
    return (*before, sum(shape[axis] for shape in shapes), *after)


def _pieces(xp: Any, g: Any, shapes: Sequence[Shape], axis: int) -> list[Any]:
    bounds = itertools.pairwise(itertools.accumulate([shape[axis] for shape in shapes], initial=0))
    return [g[span(axis, start, stop)] if stop > start else None for start, stop in bounds]


def _joined_tangents(xp: Any, tangents: Sequence[Any], *rest: Any) -> Any:
    pairs = zip(tangents, rest, strict=False)
    return xp.concat([xp.zeros_like(x) if t is None else t for t, x in pairs], axis=rest[-1])


CONCAT = Primitive(
    "concat",
    "other",
    "*pieces; axis",
    lambda backend, args, dtype, axis: backend.xp.concat(args, axis=axis),
    shape=_joined_shape,
    vjp=[_pieces],
    jvp=_joined_tangents,
    batch=shifting(0),
)


def _as_concat(args: Sequence[Any], dtype: str, shifts: Shape, axes: Shape) -> Any:
    """Restate a roll as its two pieces, joined."""
    (x,) = args
    totals = dict.fromkeys(sorted(axes, reverse=True), 0)
    for shift, axis in zip(shifts, axes, strict=False):
        totals[axis] += shift
    moves = 0 not in x.shape and any(shift % x.shape[axis] for axis, shift in totals.items())
    if len(shifts) != len(axes) or not moves:
        return None
    for axis, shift in totals.items():
        size, whole = x.shape[axis], tuple(map(range, x.shape))
        if start := -shift % size:
            spans = [(*whole[:axis], each, *whole[axis + 1 :]) for each in (range(start, size), range(start))]
            x = bind(CONCAT, [bind(SLICE, (x,), dtype, each) for each in spans], dtype, axis)
    return x


ROLL = Primitive(
    "roll",
    "library",
    "x; shifts axes",
    lambda backend, args, dtype, shifts, axes: backend.xp.roll(args[0], shifts, axis=axes),
    vjp=[lambda xp, g, shifts, axes: xp.roll(g, tuple([-each for each in shifts]), axis=axes)],
    linear=(0,),
    batch=shifting(1),
    expand=_as_concat,
)


def _untiled(xp: Any, g: Any, shape: Shape, counts: Shape) -> Any:
    split = [each for pair in zip(counts, shape, strict=True) for each in pair]
    return xp.sum(xp.reshape(g, tuple(split)), axis=tuple(range(0, len(split), 2)))


#: It has a count for each axis.
TILE = Primitive(
    "tile",
    "library",
    "x; counts",
    vjp=[_untiled],
    linear=(0,),
    batch=lambda call, counts: call.again(call.args, (1, *counts)),
)


def _triangle(name: str) -> Primitive:
    return Primitive(
        name,
        "library",
        "x; k",
        lambda backend, args, dtype, k: getattr(backend.xp, name)(args[0], k=k),
        vjp=[lambda xp, g, k: getattr(xp, name)(g, k=k)],
        linear=(0,),
        batch=stacking,
    )


TRIL, TRIU = _triangle("tril"), _triangle("triu")
#: A copy on another device.
TO_DEVICE = Primitive(
    "to_device",
    "library",
    "x; source target",
    lambda backend, args, dtype, source, target: backend.xp.astype(args[0], args[0].dtype, device=target),
    vjp=[lambda xp, g, source: xp.astype(g, g.dtype, copy=False, device=source)],
    linear=(0,),
    batch=stacking,
)
#: Its first operand, in the chunks of the second.
CHUNK_LIKE = Primitive(
    "chunk_like",
    "other",
    "x like",
    shape=lambda shapes: shapes[0],
    vjp=[lambda xp, g: g],
    linear=(0,),
    batch=stacking,
)
#: The indices of an axis. Its operand is a scalar, which is not read.
IOTA = Primitive("iota", "other", "unused; size", shape=lambda shapes, size: (size,), dtype="index", vjp=())
