"""Records indexing and assignment. With index arrays, kernels find the offsets and a routine moves data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..backends import backend_of
from ..base import indices as checks
from ..base.dtypes import HALVES
from ..base.slicing import sliced_shape
from ..base.types import Shape
from ..ir.errors import needs_value
from ..primitives.elementwise import CHECKED
from ..primitives.gather_scatter import CHECK_INDICES, GATHER, SCATTER
from ..primitives.items import ARRAY, GETITEM, WITH_ITEM, Key
from ..primitives.reductions import REDUCTIONS
from ..targets.cpu.moves import Move, compile_move
from .arithmetic import apply, cast, reduced
from .geometry import dense_bytes, extent, indexed, same_strides
from .library import on_library
from .nodes import View
from .shapes import forwards, iota
from .trace import LARGE, JitTrace, records

_ALL = slice(None)
# More float32 terms than this go to the custom kernel, which keeps long sums accurate.
_SERIAL_TERMS = 256


def _required(trace: JitTrace, x: View, valid: View, fail: Any, *evidence: View) -> View:
    """Return a value that cannot be read until ``fail(*evidence)`` has raised, or ``valid`` is all true."""
    if valid.shape:
        valid = reduced(REDUCTIONS["all"], trace, [valid], "bool", tuple(range(len(valid.shape))), False)

    def lower(table: Any, args: Sequence[View], results: Sequence[View]) -> None:
        table.require(args[0], fail, args[1:])

    (x,) = trace.step(lower, [valid, *evidence], [trace.own(x)])
    x.node.region = None
    return x


@records(CHECKED)
def _checked(trace: JitTrace, args: Sequence[View], dtype: str, message: str) -> View:
    def fail() -> None:
        raise ValueError(message)

    return _required(trace, args[0], args[1], fail)


@records(CHECK_INDICES)
def _check_indices(trace: JitTrace, args: Sequence[View], dtype: str, size: int, negative: bool) -> View:
    def fail(given: Any) -> None:
        host = backend_of(given).to_host(given)
        checks.check_range(int(host.min()), int(host.max()), size, negative)

    key = (CHECK_INDICES, args[0].key, size, negative)
    if (known := trace.seen.get(key)) is not None:
        return known
    x = cast(args[0], "int64")
    low = -size if negative and args[0].dtype_name != "uint64" else 0
    valid = apply("logical_and", apply("greater_equal", x, low), apply("less", x, size))
    x = apply("where", apply("less", x, 0), apply("add", x, size), x)
    x = trace.seen[key] = _required(trace, x, valid, fail, args[0])
    return x


class Places(NamedTuple):
    """Where the runs of elements are that some indices pick."""

    #: The bytes that the array spans, and where among them its first element is.
    span: View
    origin: int
    #: In row-major order. Times ``scale``, each is the offset of a run.
    offsets: View
    scale: int
    #: The shape of all the runs together.
    shape: Shape
    #: Where the axes of the indices are in that shape, and how many they are.
    start: int
    rank: int


def places(x: View, indices: dict[int, View], start: int) -> Places:
    """Locate what valid indices pick along some axes. Their common shape comes after ``start`` other axes."""
    trace: JitTrace = x.trace
    others = [axis for axis in range(len(x.shape)) if axis not in indices]
    sizes, run = [x.shape[axis] for axis in others], x.item
    while len(others) > start and (x.strides[others[-1]] == run or x.shape[others[-1]] == 1):
        run *= x.shape[others.pop()]
    alone = len(indices) == 1 and not others
    terms = [each if alone else apply("multiply", each, x.strides[axis]) for axis, each in indices.items()]
    offsets = terms[0]
    for term in terms[1:]:
        offsets = apply("add", offsets, term)
    block = offsets.shape
    offsets = offsets.arranged([*range(len(block)), *[None] * (len(others) - start)])
    for place, axis in enumerate(others):
        after = len(others) - 1 - place + len(block) * (place < start)
        steps = apply("multiply", iota(trace, x.shape[axis], x), x.strides[axis])
        offsets = apply("add", offsets, steps.arranged([0, *[None] * after]))
    low, high = extent(x.shape, x.strides, x.item)
    scale = x.strides[next(iter(indices))] if alone else 1
    shape = (*sizes[:start], *block, *sizes[start:])
    return Places(
        x.moved(low, (high - low,), (1,), "uint8"),
        -low,
        trace.row_major(offsets),
        scale,
        shape,
        start,
        len(block),
    )


def _mover(move: Move, found: Places, dtype: str) -> Any:
    count = math.prod(found.offsets.shape)
    run = math.prod(found.shape) // count

    def lower(table: Any, args: Sequence[View], results: Sequence[View]) -> None:
        scattered, dense = (args[1], results[0]) if move is Move.GATHER else (results[0], args[1])
        params = (found.origin, found.scale, run)
        table.routine(compile_move(move, dtype), params, count, [scattered, args[0], dense], count * run)

    return lower


def gathered(x: View, found: Places) -> View:
    """Return the elements at some places."""
    trace: JitTrace = x.trace
    y = trace.empty(found.shape, x.dtype_name, x.backend)
    if 0 not in found.shape:
        (y,) = trace.step(_mover(Move.GATHER, found, x.dtype_name), [found.offsets, found.span], [y])
    return y


def scattered(x: View, found: Places, values: View, move: Move = Move.SET) -> View:
    """Return an array after values have been put at some places in it, in order."""
    trace: JitTrace = x.trace
    values = trace.row_major(values.stretched(found.shape))
    if 0 in found.shape:
        return x
    return x.on(trace.step(_mover(move, found, x.dtype_name), [found.offsets, values], [found.span])[0].node)


def _located(trace: JitTrace, x: View, key: Key, arrays: Sequence[View]) -> Places | None:
    """Locate what a key with arrays picks, or give None if it holds a mask that is not known."""
    remaining, items = iter(arrays), list[Any]()
    for item in [next(remaining) if each is ARRAY else each for each in key]:
        if type(item) is View and item.dtype_name == "bool":
            if (mask := trace.known(item)) is None or not item.shape:
                return None
            items += [
                (trace.view_of(each), size)
                for each, size in zip(np.nonzero(item.backend.to_host(mask)), item.shape, strict=True)
            ]
        else:
            items.append((item, None) if type(item) is View else item)
    basic = tuple([_ALL if type(item) is tuple else item for item in items])
    if (taken := indexed(x.shape, x.strides, basic)) is None:
        return None
    x, indices, axis, start = x.moved(*taken), {}, 0, None
    advanced = [place for place, item in enumerate(items) if type(item) in (tuple, int)]
    for item in items:
        start = axis if start is None and type(item) in (tuple, int) else start
        if type(item) is tuple:
            if item[1] not in (None, x.shape[axis]):
                raise IndexError(
                    f"a boolean index of size {item[1]} does not match an axis of size {x.shape[axis]}"
                )
            indices[axis] = _check_indices(trace, item[:1], "int64", x.shape[axis], True)
        kept = sum(type(each) is not int and each is not ... for each in basic)
        axis += len(x.shape) - kept if item is ... else type(item) is not int
    try:
        return places(x, indices, (start or 0) if advanced[-1] - advanced[0] < len(advanced) else 0)
    except ValueError:
        shapes = " ".join(str(each.shape) for each in indices.values())
        raise IndexError(f"index arrays of shapes {shapes} could not be broadcast together") from None


@records(GETITEM)
def _getitem(trace: JitTrace, args: Sequence[View], dtype: str, key: Key) -> Any:
    x, *arrays = args
    if not arrays:
        if (taken := indexed(x.shape, x.strides, key)) is None:
            sliced_shape(key, x.shape)  # which raises NumPy's error for a key that is not valid
        return taken and forwards(x.moved(*taken))
    if (found := _located(trace, x, key, arrays)) is not None:
        y = gathered(x, found)
        if (
            found.start and x.backend.name == "numpy"
        ):  # which puts the axes of the indices outermost in memory
            block = range(found.start, found.start + found.rank)
            order = (*block, *[axis for axis in range(len(y.shape)) if axis not in block])
            strides = dense_bytes(y.shape, y.item, order)
            return y if same_strides(y.shape, y.strides, strides) else trace.copy(y, strides)
        return y
    if any(each.dtype_name == "bool" and each.node.array is None for each in arrays):
        raise needs_value("The size of what a boolean index picks")
    return None


def assigned(trace: JitTrace, x: View, key: Key, value: Any, arrays: Sequence[View] = ()) -> View:
    """Carry out an assignment in the array's own buffer, and return the array as it is then."""
    given = value if type(value) is View else trace.scalar(value, x.dtype_name, x.backend)
    if not arrays and (taken := indexed(x.shape, x.strides, key)) is not None:
        return x.on(trace.write(x.moved(*taken), given).node)
    if arrays and (found := _located(trace, x, key, arrays)) is not None:
        return scattered(x, found, given)
    if key == (ARRAY,) and arrays[0].shape == x.shape[: len(arrays[0].shape)]:
        mask = arrays[0].arranged(
            [*range(len(arrays[0].shape)), *[None] * (len(x.shape) - len(arrays[0].shape))]
        )
        if len(given.shape) <= len(x.shape) - len(arrays[0].shape):
            return trace.write(x, apply("where", mask, given, x).stretched(x.shape))
    result = trace.empty(x.shape, x.dtype_name, x.backend)

    def function(*operands: Any) -> Any:
        return WITH_ITEM.impl(x.backend, operands, x.dtype_name, key, False)

    return trace.write(
        x, on_library(trace, "An assignment", function, [x, given, *arrays], [result], False)[0]
    )


@records(WITH_ITEM)
def _with_item(trace: JitTrace, args: Sequence[Any], dtype: str, key: Key, donate: bool) -> View:
    return assigned(trace, trace.own(args[0]), key, args[1], args[2:])


def _along_axis(trace: JitTrace, x: View, indices: View, axis: int) -> Places:
    """Locate the slices that a vector picks, or the elements that an array of the operand's rank does."""
    indices = cast(indices, "int64")
    if len(indices.shape) == 1:
        return places(x, {axis: indices}, axis)
    rank = len(x.shape)
    grids = {a: iota(trace, n, x).arranged([0, *[None] * (rank - 1 - a)]) for a, n in enumerate(x.shape)}
    return places(x, grids | {axis: indices}, 0)


@records(GATHER)
def _gather(trace: JitTrace, args: Sequence[View], dtype: str, axis: int) -> Any:
    x, indices = args
    small = math.prod(GATHER.shape([x.shape, indices.shape], axis)) < 8 * LARGE
    return gathered(x, _along_axis(trace, x, indices, axis)) if small else None


@records(SCATTER)
def _scatter(trace: JitTrace, args: Sequence[View], dtype: str, size: int, axis: int, reduce: str) -> Any:
    values, indices = args
    accurate = dtype in ("float64", "int32", "int64") or (
        dtype == "float32" and values.shape[axis] <= _SERIAL_TERMS
    )
    if reduce != "add" or not accurate or dtype in HALVES or math.prod(values.shape) >= 8 * LARGE:
        return None
    shape = SCATTER.shape([values.shape], size, axis, reduce)
    zeros = trace.copy(
        trace.scalar(0, dtype, values.backend).stretched(shape), dense_bytes(shape, values.item)
    )
    return scattered(zeros, _along_axis(trace, zeros, indices, axis), values, Move.ADD)
