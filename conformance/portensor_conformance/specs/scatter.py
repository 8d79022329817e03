"""Specs of the ops that put and combine by index. The references take one update at a time."""

import math
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from hypothesis import strategies as st

import portensor as pt

from .. import strategies as some
from ..spec import Call, Edge, Expected, Refusal, Spec
from . import gather
from .building import INF, NAN, Index, at, f32, i32, ones, put, sample

#: How each way of scattering combines two numbers.
_COMBINE: dict[str, Callable[[Any, Any], Any]] = {
    "set": lambda old, new: new,
    "add": lambda old, new: old + new,
    "mul": lambda old, new: old * new,
    "min": lambda old, new: new if new < old or new != new else old,
    "max": lambda old, new: new if new > old or new != new else old,
}


@st.composite
def _scatters(draw: st.DrawFn, dtypes: st.SearchStrategy[str], takes: Any, sources: Any) -> Call:
    take = draw(takes(dtypes))
    x, indices = take.args
    shape, _ = sources(x, indices, **take.kwargs)
    updates = draw(some.arrays(dtypes, draw(some.broadcastable_to(shape))))
    kinds = {x.dtype.kind, updates.dtype.kind}
    reduce = draw(st.sampled_from(list(_COMBINE)[: 3 if "c" in kinds else 5]))
    if reduce in ("add", "mul") and kinds & set("fc"):
        # The cast of a large integer rounds, and a long product may overflow in one order only.
        x, updates = (np.asarray(y % 3) if y.dtype.kind in "iu" else y for y in (x, updates))
        if reduce == "mul" and indices.size > 12:
            reduce = "add"
    return Call(x, indices, updates, **take.kwargs, reduce=reduce)


@st.composite
def _segments(draw: st.DrawFn, /, dtypes: st.SearchStrategy[str], **choices: list[Any]) -> Call:
    shape = draw(some.shapes(1))
    axis = draw(some.axis_of(shape))
    count = max(draw(st.one_of(some.SIZES, st.integers(6, 70))), min(shape[axis], 1))
    ids = draw(some.indices((shape[axis],), count, negative=False))
    options = {name: draw(st.sampled_from(each)) for name, each in choices.items()}
    return Call(draw(some.arrays(dtypes, shape)), ids, count, axis, skipna=draw(st.booleans()), **options)


def _scattered(
    sources: Callable[..., gather.Sources],
    x: Any,
    indices: Any,
    updates: Any,
    reduce: str = "set",
    **axis: int,
) -> Expected:
    shape, source = sources(x, indices, **axis)
    value, sizes, counts = x.copy(), abs(x), np.zeros(x.shape)
    for index in np.ndindex(*shape):
        place, update = source(index), at(updates, index)
        value[place] = _COMBINE[reduce](value[place], update)
        sizes[place] += abs(update)
        counts[place] += 1
    if x.dtype == object or reduce not in ("add", "mul"):
        return Expected(value, 0)
    return Expected(value, sizes * np.sqrt(counts) if reduce == "add" else abs(value) * counts)


def _by_segment(
    reduce: str, data: Any, ids: Any, count: int, axis: int = 0, skipna: bool = False
) -> Expected:
    neutral = {"add": 0, "min": INF, "max": -INF}[reduce]
    start, missing = np.full(put(data.shape, axis, count), neutral, data.dtype), (data != data) & skipna
    found = _scattered(gather.slice_sources, start, ids, np.where(missing, neutral, data), reduce, axis=axis)
    if reduce == "add" or not missing.any():
        return found
    return Expected(np.where(_sizes(data, ids, count, axis, True) != 0, found.value, NAN), 0)


def _sizes(data: Any, ids: Any, count: int, axis: int, skipna: bool) -> Any:
    """Return how many values each segment has, but 1 for a segment with no slices."""
    sizes = np.ones(put(data.shape, axis, count))
    for each in set(ids.tolist()):
        own = np.compress(ids == each, data, axis)
        np.moveaxis(sizes, axis, 0)[each] = ((own == own) | (not skipna)).sum(axis)
    return sizes


def _means(data: Any, ids: Any, count: int, axis: int = 0, skipna: bool = False) -> Expected:
    total, sizes = _by_segment("add", data, ids, count, axis, skipna), _sizes(data, ids, count, axis, skipna)
    return Expected(total.value / sizes, total.magnitude / sizes)


def _variances(
    data: Any, ids: Any, count: int, axis: int = 0, correction: float = 0, skipna: bool = False
) -> Expected:
    value = np.zeros(put(data.shape, axis, count))
    for index in np.ndindex(*value.shape):
        line = data[put(index, axis, slice(None))][ids == index[axis]].tolist()
        line = [x for x in line if x == x or not skipna]
        defined = len(line) > correction and all(map(math.isfinite, line))
        value[index] = statistics.pvariance(line) * (len(line) / (len(line) - correction)) if defined else NAN
    return Expected(value, value * (1 + math.sqrt(data.shape[axis])))


def _putting_back_changes_nothing(scatter: Callable[..., Any], take: Callable[..., Any]) -> Any:
    def law(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
        (x, indices, _), axis = call.args, {name: n for name, n in call.kwargs.items() if name == "axis"}
        return run(scatter, x, indices, run(take, x, indices, **axis), **axis), x

    return law


def _adding_is_the_transpose(scatter: Callable[..., Any], take: Callable[..., Any]) -> Any:
    def law(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
        (x, indices, updates), axis = call.args, {k: n for k, n in call.kwargs.items() if k == "axis"}
        added = run(scatter, np.zeros_like(x), indices, updates, reduce="add", **axis)
        return np.sum(added * x), np.sum(run(take, x, indices, **axis) * updates)

    return law


def _order_does_not_matter(op: Callable[..., Any]) -> Any:
    def law(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
        data, ids, count, axis = call.args
        return run(op, np.flip(data, axis), ids[::-1], count, axis), run(op, *call.args)

    return law


def _total_is_kept(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    return run(pt.segment_sum, *call.args).sum(call.args[3]), call.args[0].sum(call.args[3])


def _min_mirrors_max(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    return run(pt.segment_min, *call.args), -run(pt.segment_max, -call.args[0], *call.args[1:])


def _scatter(
    op: Any, take: Any, takes: Any, sources: Any, example: Call, refusals: list[Refusal], depth: Index = ()
) -> Spec:
    """Return a scatter's spec. Into a vector all three do the same, if indices have this ``depth``."""

    def call(x: Any, indices: list[int], updates: Any, reduce: str = "set") -> Call:
        return Call(x, i32(indices).reshape(-1, *depth), updates, reduce=reduce)

    zeros, tens, flags = f32([0, 0, 0]), f32([1, 10, 100, 1000]), np.array([False, True, True])
    return Spec(
        op,
        "any",
        partial(_scatters, takes=takes, sources=sources),
        partial(_scattered, sources),
        ulps=2,
        example=example,
        laws=[_putting_back_changes_nothing(op, take), _adding_is_the_transpose(op, take)],
        edges=[
            Edge(call(zeros, [2, 0, 2, 2], tens, "add"), f32([10, 0, 1101])),
            Edge(call(zeros, [2, 0, 2, -1], tens), f32([10, 0, 1000])),
            Edge(call(f32([NAN, INF, 3]), [0, 1], 2), f32([2, 2, 3])),
            *[
                Edge(call(ones(3), [0, 0, 2], f32([NAN, 2, 2]), reduce), f32([NAN, 1, last]))
                for reduce, last in {"add": 3, "mul": 2, "min": 1, "max": 2}.items()
            ],
            Edge(call(flags, [0, 1, 1], flags, "mul"), flags),
            Edge(call(np.array([2048], "float16"), [0] * 4, 1, "add"), np.array([2052], "float16")),
        ],
        refusals=[
            *refusals,
            Refusal(call(zeros, [3], 1), IndexError, "index 3 is out of range for an axis of size 3"),
            Refusal(call(zeros, [-4], 1, "add"), IndexError, "index -4 is out of range"),
            Refusal(call(ones(0), [0], 1), IndexError, "out of range for an axis of size 0"),
            Refusal(call(zeros, [0, 1], ones(3)), ValueError, r"updates is \(3,\).*\(2,\)"),
            Refusal(call(zeros, [0], 1, "sum"), ValueError, "reduce must be one of .*'sum'"),
            Refusal(call(np.ones(3, "complex64"), [0], 1, "max"), TypeError, "expected real input"),
            Refusal(Call(zeros, ones(1, *depth), 1), TypeError, "indices must hold integers"),
        ],
        kinks=[
            Edge(call(f32([NAN, 5, 5]), [0, 2, 0], f32([7, 8, 9])), [0, 2, 0]),
            Edge(call(f32([0, 5, 0]), [0, 0, 2], f32([2, 3, 0]), "mul"), [6, 2, 0]),
            Edge(call(f32([1, 5, 5]), [0, 1, 2], f32([2, 5, 4]), "max"), [0, 1, 3]),
        ],
        indices=1,
    )


def _segment(
    op: Any, domain: Any, reference: Any, laws: list[Any], edges: list[Edge], kink: Any, **choices: Any
) -> Spec:
    return Spec(
        op,
        domain,
        partial(_segments, **choices),
        reference,
        ulps=2,
        example=Call(sample(4, 5), i32([2, 0, 2, 1, 0]), 3, 1),
        laws=[_order_does_not_matter(op), *laws],
        edges=edges,
        refusals=[
            Refusal(Call(ones(2), i32([0, 2]), 2), IndexError, r"index 2 is out of range for range\(2\)"),
            Refusal(Call(ones(2), i32([0, 0]), 0), IndexError, r"out of range for range\(0\)"),
            Refusal(Call(ones(2), i32([0, -1]), 2), IndexError, "index -1 is out of range"),
            Refusal(Call(ones(2, 3), i32([0, 1]), 2, 1), ValueError, r"segment_ids is \(2,\).* 3 slices"),
            Refusal(Call(ones(2), ones(2), 2), TypeError, "segment_ids must hold integers"),
            Refusal(Call(ones(2), i32([0, 1]), -1), ValueError, "num_segments must not be negative"),
            Refusal(Call(ones(2), i32([0, 1]), 2.0), TypeError, "num_segments must be an integer"),
        ],
        kinks=[Edge(Call(f32([5, 7, 5, 3, 4]), i32([0, 3, 0, 2, 2]), 4), kink)],
        indices=1,
    )


# A NaN and an infinity spoil their own segments only, and one segment is empty.
_SPOILED = Call(f32([NAN, INF, 1, 2, 3, 5]), i32([0, 1, 0, 3, 1, 3]), 4)
_GAPS = Call(f32([NAN, NAN, 1, 2, NAN, 5]), i32([0, 1, 0, 3, 1, 3]), 4, skipna=True)
_BYTES = Call(np.array([100, 100], "int8"), i32([1, 1]), 2)
_HALVES = Call(np.array([6e4, 6e4, -6e4], "float16"), i32([0, 0, 0]), 1)

SPECS = [
    _scatter(
        pt.scatter,
        pt.take,
        gather.slices,
        gather.slice_sources,
        Call(sample(4, 3), i32([2, 0, -1]), sample(1, 3), axis=1),
        [Refusal(Call(ones(3), i32([0]), 1, 1), ValueError, "axis 1 is out of range")],
    ),
    _scatter(
        pt.scatter_along_axis,
        pt.take_along_axis,
        partial(gather.elements, expands=False),
        gather.element_sources,
        Call(sample(4, 3), i32([[2, 0], [-1, 2], [1, 1], [0, 1]]), sample(4, 2), reduce="add"),
        [
            Refusal(Call(ones(2, 3), i32([0]), 1), ValueError, "they need one rank"),
            Refusal(Call(ones(1, 3), i32([[0], [1]]), 1), ValueError, r"indices is \(2, 1\), which does not"),
        ],
    ),
    _scatter(
        pt.scatter_nd,
        pt.gather_nd,
        gather.coordinates,
        gather.coordinate_sources,
        Call(sample(4, 3, 2), i32([[0, 2], [3, 0], [-1, 0]]), sample(3, 2), reduce="mul"),
        [
            Refusal(Call(ones(2, 3), i32([[0, 3]]), 1), IndexError, "index 3 is out of range .* size 3"),
            Refusal(Call(ones(3), i32([[0, 0]]), 1), ValueError, "1 to 1 coordinates"),
        ],
        depth=(1,),
    ),
    _segment(
        pt.segment_sum,
        "any",
        partial(_by_segment, "add"),
        [_total_is_kept],
        [
            Edge(_SPOILED, f32([NAN, INF, 0, 7])),
            Edge(_GAPS, f32([1, 0, 0, 7])),
            Edge(_BYTES, np.array([0, -56], "int8")),
            Edge(_HALVES, np.array([6e4], "float16")),
        ],
        kink=[1, 4, 1, 3, 3],
    ),
    _segment(
        pt.segment_mean,
        "floating",
        _means,
        [],
        [
            Edge(_SPOILED, f32([NAN, INF, 0, 3.5])),
            Edge(_GAPS, f32([1, NAN, 0, 3.5])),
            Edge(_BYTES, [0, 100]),
            Edge(Call(f32([3e38, 3e38]), np.zeros(2, "int32"), 1), f32([3e38])),
            Edge(_HALVES, np.array([2e4], "float16")),
        ],
        kink=[0.5, 4, 0.5, 1.5, 1.5],
    ),
    _segment(
        pt.segment_var,
        "real",
        _variances,
        [],
        [
            Edge(_SPOILED, f32([NAN, NAN, NAN, 2.25])),
            Edge(_GAPS, f32([0, NAN, NAN, 2.25])),
            Edge(Call(f32([2**24 - 1, 2**24, 3e38, 3e38]), i32([0, 0, 1, 1]), 2), f32([0.25, 0])),
            Edge(Call(np.array([2.0**509, -(2.0**509)] * 64), i32([0] * 128), 1), np.array([2.0**1018])),
            Edge(Call(np.full(7, 1.1e300), i32([0] * 7), 1), np.zeros(1)),
            Edge(Call(f32([1, 3, 5]), i32([0, 0, 1]), 2, correction=1), f32([2, NAN])),
        ],
        kink=[0, 0, 0, -1.5, 1.5],
        correction=[0, 1],
    ),
    _segment(
        pt.segment_min,
        "ordered",
        partial(_by_segment, "min"),
        [_min_mirrors_max],
        [
            Edge(_GAPS, f32([1, NAN, INF, 2])),
            Edge(_SPOILED, f32([NAN, 3, INF, 2])),
            Edge(_BYTES, np.array([127, 100], "int8")),
        ],
        kink=[0.5, 4, 0.5, 3, 0],
    ),
    _segment(
        pt.segment_max,
        "ordered",
        partial(_by_segment, "max"),
        [_min_mirrors_max],
        [
            Edge(_GAPS, f32([1, NAN, -INF, 5])),
            Edge(_SPOILED, f32([NAN, INF, -INF, 5])),
            Edge(_BYTES, np.array([-128, 100], "int8")),
        ],
        kink=[0.5, 4, 0.5, 0, 3],
    ),
]
