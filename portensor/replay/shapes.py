"""Records the primitives that move elements. Views are free, and joins are writes into a new buffer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..backends.numpy import BACKEND as NUMPY
from ..base.shapes import resized
from ..base.types import Shape
from ..ir.primitive import PRIMITIVES
from ..primitives import shapes as p
from ..primitives.elementwise import ASTYPE
from ..primitives.windows import PAD
from .arithmetic import apply
from .geometry import axis_map, dense_bytes, packed, reshaped
from .nodes import View
from .trace import JitTrace, _layout, records

# A halo is made for this many elements, along the axes that are this many times as long as it is wide.
_HALO_FROM, _HALO_SHARE = 1 << 10, 16

records(p.ARRANGE)(lambda trace, args, dtype, order: args[0].arranged(order))
records(p.CHUNK_LIKE)(lambda trace, args, dtype: args[0])


@records(p.BROADCAST_TO)
def _broadcast_to(trace: JitTrace, args: Sequence[View], dtype: str, sizes: Any) -> View:
    return args[0].stretched(p.BROADCAST_TO.shape([args[0].shape], sizes))


def with_shape(x: View, shape: Shape) -> View:
    """Reshape a value. As in NumPy, that is a view if it can be."""
    if (strides := reshaped(x.shape, x.strides, x.item, shape)) is not None:
        return x.moved(0, shape, strides)
    trace: JitTrace = x.trace
    copy = trace.row_major(x)
    return copy.moved(0, shape, dense_bytes(shape, x.item))


records(p.RESHAPE)(
    lambda trace, args, dtype, sizes: with_shape(args[0], p.RESHAPE.shape([args[0].shape], sizes))
)


def along(x: View, axis: int, start: int, stop: int) -> View:
    """Return a range along one axis."""
    return x.moved(start * x.strides[axis], resized(x.shape, axis, stop - start), x.strides)


def forwards(x: View) -> View:
    """Copy a view that runs backwards, for a library that has no such views."""
    trace: JitTrace = x.trace
    return x if x.backend.assigns_any_view or min(x.strides, default=0) >= 0 else trace.copy(x)


@records(p.SLICE)
def _slice(trace: JitTrace, args: Sequence[View], dtype: str, ranges: p.Ranges) -> View:
    (x,) = args
    taken = [range(size) if each is None else each for size, each in zip(x.shape, ranges, strict=True)]
    offset = sum(each[0] * stride for each, stride in zip(taken, x.strides, strict=True) if each)
    strides = tuple([each.step * stride for each, stride in zip(taken, x.strides, strict=True)])
    return forwards(x.moved(offset, tuple(map(len, taken)), strides))


@records(PRIMITIVES["windows"])
def _windows(trace: JitTrace, args: Sequence[View], dtype: str, *params: int) -> View:
    (x,), (_, axis, step, dilation) = args, params
    strides = (*resized(x.strides, axis, x.strides[axis] * step), x.strides[axis] * dilation)
    return x.moved(0, PRIMITIVES["windows"].shape([x.shape], *params), strides)


@records(PRIMITIVES["linalg.diagonal"])
def _diagonal(trace: JitTrace, args: Sequence[View], dtype: str, offset: int) -> View:
    (x,), row, column = args, max(-offset, 0), max(offset, 0)
    size = max(min(x.shape[-2] - row, x.shape[-1] - column), 0)
    start = row * x.strides[-2] + column * x.strides[-1] if size else 0
    return x.moved(start, (*x.shape[:-2], size), (*x.strides[:-2], sum(x.strides[-2:])))


@records(p.CONCAT)
def _concat(trace: JitTrace, args: Sequence[View], dtype: str, axis: int, strides: Any = None) -> View:
    types = [(x.shape, x.strides, x.dtype_name) for x in args]
    shape, usual = _layout(args[0].backend, p.CONCAT, dtype, (axis,), *types)
    y, start = trace.empty(shape, dtype, args[0].backend, strides or usual), 0
    for x in args:
        y = y.on(trace.write(along(y, axis, start, start := start + x.shape[axis]), x).node)
    return y


def _with_halo(trace: JitTrace, x: View, widths: Shape) -> View:
    """Return a value as the inside of a copy that wraps round by some widths."""
    if (inside := trace.seen.get(key := (p.ROLL, x.key, widths))) is not None:
        return inside
    shape = tuple([size + 2 * width for size, width in zip(x.shape, widths, strict=True)])
    whole = trace.empty(shape, x.dtype_name, x.backend, packed(shape, x.strides, x.item))
    start = sum(width * stride for width, stride in zip(widths, whole.strides, strict=True))
    filled = inside = trace.write(whole.moved(start, x.shape, whole.strides), x)
    for axis, (size, width) in enumerate(zip(x.shape, widths, strict=True)):
        filled = along(filled, axis, -width, size + width)
        for first, source in ((0, size), (size + width, width)):
            edge = along(filled, axis, first, first + width)
            filled = filled.on(trace.write(edge, along(filled, axis, source, source + width)).node)
    inside = trace.seen[key] = inside.on(filled.node)
    inside.node.halo = inside, widths
    return inside


def _within_halo(x: View, moves: Sequence[int]) -> View | None:
    """Return a roll as a view, if the value is a copy of a view of a halo that reaches far enough."""
    if x.node.op is ASTYPE and x.covers() and (x.shape, x.strides) == (x.node.shape, x.node.strides):
        x = x.node.args[0] if x.node.args[0].dtype_name == x.dtype_name else x
    if x.node.halo is None or (x.shape, x.strides) != (x.node.halo[0].shape, x.node.halo[0].strides):
        return None
    (_, widths), whole = x.node.halo, x.node.buffer
    found = axis_map(whole.shape, whole.strides, x.offset, x.shape, x.strides)
    if found is None or any(
        not 0 <= at - by <= 2 * width for at, by, width in zip(found.starts, moves, widths, strict=True)
    ):
        return None
    return x.moved(-sum(by * stride for by, stride in zip(moves, x.strides, strict=True)), x.shape, x.strides)


@records(p.ROLL)
def _roll(trace: JitTrace, args: Sequence[View], dtype: str, shifts: Shape, axes: Shape) -> View:
    """The short rolls of a large value are views of one copy with a halo, so a periodic stencil fuses."""
    (x,), moves = args, [0] * len(args[0].shape)
    for shift, axis in zip(shifts, axes, strict=True):
        moves[axis] += shift
    strides = packed(x.shape, x.strides, x.item) if x.backend is NUMPY else dense_bytes(x.shape, x.item)
    reach = max(map(abs, moves))
    widths = tuple([reach if size >= _HALO_SHARE * reach else 0 for size in x.shape])
    y = _within_halo(x, moves)
    if (
        y is None
        and math.prod(x.shape) >= _HALO_FROM
        and all(w or not by for w, by in zip(widths, moves, strict=True))
    ):
        y = _within_halo(_with_halo(trace, x, widths), moves)
    if y is not None:
        return trace.copy(y, strides)
    for axis, by in enumerate(moves):
        if cut := -by % max(size := x.shape[axis], 1):
            x = _concat(trace, [along(x, axis, cut, size), along(x, axis, 0, cut)], dtype, axis, strides)
    return trace.copy(x, strides) if x is args[0] else x


@records(p.TILE)
def _tile(trace: JitTrace, args: Sequence[View], dtype: str, counts: Shape) -> View:
    (x,) = args
    shape = tuple([each for pair in zip(counts, x.shape, strict=True) for each in pair])
    spread = x.moved(0, shape, tuple([each for stride in x.strides for each in (0, stride)]))
    tiled = tuple([count * size for count, size in zip(counts, x.shape, strict=True)])
    return with_shape(trace.copy(spread, dense_bytes(shape, x.item)), tiled)


@records(PAD)
def _padded(trace: JitTrace, args: Sequence[View], dtype: str, margins: Any, value: Any) -> View:
    (x,) = args
    fill = trace.scalar(value, dtype, x.backend)
    inside = y = trace.empty(PAD.shape([x.shape], margins, value), dtype, x.backend)
    for axis, (before, after) in enumerate(margins):
        stop = before + x.shape[axis]
        for bounds in ((0, before), (stop, stop + after)):
            inside = inside.on(trace.write(along(inside, axis, *bounds), fill).node)
        inside = along(inside, axis, before, stop)
    return y.on(trace.write(inside, x).node)


def iota(trace: JitTrace, size: int, like: View) -> View:
    """Return the indices of an axis, which are a constant."""
    if (x := trace.seen.get(key := (p.IOTA, size, like.backend))) is None:
        x = trace.seen[key] = trace.view_of(np.arange(size, dtype=np.int64))
        x = trace.seen[key] = View(trace, like.backend, x.node, x.offset, x.shape, x.strides, "int64")
    return x


records(p.IOTA)(lambda trace, args, dtype, size: iota(trace, size, args[0]))


def _triangle(comparison: str) -> Any:
    def rule(trace: JitTrace, args: Sequence[View], dtype: str, k: int) -> View:
        (x,) = args
        rows, columns = iota(trace, x.shape[-2], x).arranged((0, None)), iota(trace, x.shape[-1], x)
        return apply("where", apply(comparison, columns, apply("add", rows, k)), x, 0)

    return rule


records(p.TRIL)(_triangle("less_equal"))
records(p.TRIU)(_triangle("greater_equal"))
