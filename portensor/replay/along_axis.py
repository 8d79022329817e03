"""Records scans, sorts and searches that are too small to be worth a return to Python."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from ..backends.layout import axis_order
from ..backends.numpy import BACKEND as NUMPY
from ..base.dtypes import HALVES, KIND
from ..base.shapes import resized
from ..primitives.gather_scatter import GATHER
from ..primitives.order import ARGMAX, ARGMIN, ARGSORT, CUMULATIVE_EXTREME, SEARCHSORTED, SORT, TOP_K
from ..primitives.reductions import CUMULATIVE_PROD, CUMULATIVE_SUM, REDUCTIONS
from ..targets.cpu.along_axis import compile_ranking, compile_scan, compile_search
from ..targets.cpu.jit import Compiled
from .arithmetic import apply, cast, reduced
from .geometry import packed
from .nodes import View
from .shapes import iota, with_shape
from .trace import LARGE, RULES, JitTrace, _layout, records

# Up to this many comparisons, an insertion sort is quicker than a call of the library's.
_COMPARISONS = 1 << 12
# Along a longer axis, the library's one pass finds an extreme sooner than two reductions do.
_SEARCHED = 1 << 12


def _is_plain(x: View) -> bool:
    return KIND[x.dtype_name] != "c" and x.dtype_name not in HALVES and 0 not in x.shape


def _along(code: Compiled, x: View, blank: View, axis: int, work: int) -> View:
    """Record a routine that fills each line of a dense result from that line of ``x``."""
    trace: JitTrace = x.trace
    order = axis_order(blank.shape, blank.strides)
    outer = math.prod([x.shape[each] for each in order[: order.index(axis)]])
    inner = math.prod(x.shape) // (outer * x.shape[axis])
    x, y = (with_shape(each.arranged(order), (outer, each.shape[axis], inner)) for each in (x, blank))

    def lower(table: Any, args: Sequence[View], results: Sequence[View]) -> None:
        params = (*x.shape, y.shape[1], *args[0].strides, *results[0].strides)
        table.routine(code, params, 0, [*args, *results], work)

    return blank.on(trace.step(lower, [x], [y])[0].node)


def _scan(trace: JitTrace, x: View, combiner: str, axis: int, strides: Any) -> View | None:
    size, dtype = math.prod(x.shape), x.dtype_name
    if not _is_plain(x) or size > LARGE // 2:
        return None
    widens = dtype == "float32" and x.backend is not NUMPY  # as torch does
    code = compile_scan(combiner, dtype, "float64" if widens else dtype)
    return _along(code, x, trace.empty(x.shape, dtype, x.backend, strides), axis, 4 * size)


@records(CUMULATIVE_EXTREME)
def _extremes(trace: JitTrace, args: Sequence[View], dtype: str, name: str, axis: int) -> View | None:
    (x,) = args
    return _scan(trace, x, name, axis, packed(x.shape, x.strides, x.item) if x.backend is NUMPY else None)


def _totals(combiner: str, trace: JitTrace, args: Sequence[View], dtype: str, axis: int) -> View | None:
    (x,) = args
    _, strides = _layout(x.backend, CUMULATIVE_SUM, dtype, (axis,), (x.shape, x.strides, dtype))
    return _scan(trace, x, combiner, axis, strides)


RULES[CUMULATIVE_SUM], RULES[CUMULATIVE_PROD] = partial(_totals, "add"), partial(_totals, "multiply")


@records(TOP_K)
def _top_k(trace: JitTrace, args: Sequence[View], dtype: str, k: int, axis: int, largest: bool) -> Any:
    (x,) = args
    work = math.prod(x.shape) * (k // 4 + 1)
    if not _is_plain(x) or not k or work > _COMPARISONS:
        return None
    blank = trace.empty(resized(x.shape, axis, k), "int64", x.backend)
    return _along(compile_ranking(x.dtype_name, bool(largest)), x, blank, axis, work)


@records(ARGSORT)
def _argsort(trace: JitTrace, args: Sequence[View], dtype: str, axis: int, descending: bool, _: bool) -> Any:
    return _top_k(trace, args, dtype, args[0].shape[axis], axis, descending)


@records(SORT)
def _sort(trace: JitTrace, args: Sequence[View], dtype: str, axis: int, descending: bool, _: bool) -> Any:
    (x,), order = args, _argsort(trace, args, "int64", axis, descending, True)
    if order is None:
        return None
    y, strides = RULES[GATHER](trace, [x, order], dtype, axis), packed(x.shape, x.strides, x.item)
    return y if y.strides == strides else trace.copy(y, strides)


def _position(name: str, trace: JitTrace, args: Sequence[View], dtype: str, axis: int, keepdims: bool) -> Any:
    """The first place that holds the extreme. If there is a NaN, the extreme is NaN and equals nothing."""
    (x,) = args
    if not _is_plain(x) or (size := x.shape[axis]) > _SEARCHED:
        return None
    x = cast(x, "uint8") if x.dtype_name == "bool" else x
    found = apply("equal", x, reduced(REDUCTIONS[name], trace, [x], x.dtype_name, (axis,), True))
    found = apply("logical_or", found, apply("isnan", x)) if KIND[x.dtype_name] == "f" else found
    places = iota(trace, size, x).arranged([0, *[None] * (len(x.shape) - 1 - axis)])
    chosen = apply("where", found, places, size)
    return trace.row_major(reduced(REDUCTIONS["min"], trace, [chosen], "int64", (axis,), keepdims))


RULES[ARGMAX], RULES[ARGMIN] = partial(_position, "max"), partial(_position, "min")


@records(SEARCHSORTED)
def _searchsorted(trace: JitTrace, args: Sequence[View], dtype: str, side: str) -> View | None:
    (ordered, values), count = args, math.prod(args[1].shape)
    if not all(map(_is_plain, args)) or len(ordered.shape) != 1 or side not in ("left", "right"):
        return None
    if count > LARGE // 8 or ordered.dtype_name != values.dtype_name or values.dtype_name == "bool":
        return None

    def lower(table: Any, args: Sequence[View], results: Sequence[View]) -> None:
        code = compile_search(values.dtype_name, side == "right", values.backend is NUMPY)
        table.routine(code, (*ordered.shape, *args[0].strides), count, [*args, *results], 64 * count)

    blank = trace.empty(values.shape, "int64", values.backend)
    return trace.step(lower, [ordered, trace.row_major(values)], [blank])[0]
