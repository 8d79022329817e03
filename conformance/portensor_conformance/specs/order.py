"""Specs of the ops that depend on the order of values."""

import itertools
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np
from hypothesis import strategies as st

import portensor as pt

from .. import strategies as some
from ..spec import Call, Edge, Expected, Refusal, Spec, Typed
from .building import INF, NAN, f32, i32, ones, put, sample


@st.composite
def _with_ties(draw: st.DrawFn, dtypes: st.SearchStrategy[str], shape: some.Shape) -> Any:
    x = draw(some.arrays(dtypes, shape, extreme=True))
    return np.asarray(np.trunc(x)) if x.dtype.kind == "f" and draw(st.booleans()) else x


@st.composite
def _along(draw: st.DrawFn, dtypes: st.SearchStrategy[str], selects: bool = False) -> Call:
    shape = draw(some.shapes(1))
    x, axis = draw(_with_ties(dtypes, shape)), draw(some.axis_of(shape))
    if not selects:
        return Call(x, axis)
    return Call(x, draw(st.sampled_from([*range(1, shape[axis] + 1), 0])), axis, draw(st.booleans()))


@st.composite
def _medians(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    shape = draw(some.shapes())
    return Call(
        draw(_with_ties(dtypes, shape)),
        draw(some.axes_of(shape)),
        draw(st.booleans()),
        skipna=draw(st.booleans()),
    )


def _rows(x: Any, axis: int) -> list[tuple[Any, ...]]:
    """Return the key of each slice along an axis."""
    return [put(index, axis, slice(None)) for index in np.ndindex(*put(x.shape, axis, 1))]


def _top_k(x: Any, k: int, axis: int = -1, largest: bool = True) -> tuple[Expected, Typed]:
    values, indices = (np.zeros(put(x.shape, axis, k), dtype) for dtype in (x.dtype, int))
    for key in _rows(x, axis):
        ranks = [(1, 0) if value != value else (0, value) for value in x[key].tolist()]
        indices[key] = sorted(range(len(ranks)), key=ranks.__getitem__, reverse=largest)[:k]  # It is stable.
        values[key] = x[key][indices[key]]
    return Expected(values, 0), Typed(indices, "integer")


def _middle(values: list[float]) -> tuple[float, float]:
    if not values or any(value != value for value in values):
        return NAN, 0
    low, high = (sorted(values)[place] for place in ((len(values) - 1) // 2, len(values) // 2))
    if INF in (abs(low), abs(high)):
        return low + high, 0
    return float((Fraction(low) + Fraction(high)) / 2), max(abs(low), abs(high))


def _median(x: Any, axis: Any = None, keepdims: bool = False, skipna: bool = False) -> Expected:
    named = range(x.ndim) if axis is None else np.ravel(axis).tolist()
    axes = tuple(each % x.ndim for each in named if x.ndim)
    found = np.zeros([*(1 if each in axes else size for each, size in enumerate(x.shape)), 2])
    for index in np.ndindex(found.shape[:-1]):
        key = (*[slice(None) if each in axes else i for each, i in enumerate(index)], ...)
        found[index] = _middle([value for value in x[key].ravel().tolist() if value == value or not skipna])
    found = found if keepdims else found.squeeze(axes)
    return Expected(found[..., 0], found[..., 1])


def _running(choose: Callable[..., Any], x: Any, axis: int = 0) -> Expected:
    value = x.copy()
    for key in _rows(x, axis):
        value[key] = list(itertools.accumulate(x[key], lambda a, b: choose(a, b) if b == b else b))
    return Expected(value, 0)


def _indices_lead_to_the_values(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    values, indices = run(pt.top_k, *call.args)
    return run(pt.take_along_axis, call.args[0], indices, call.args[2]), values


def _smallest_mirrors_largest(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    x, k, axis, _ = call.args
    return run(pt.top_k, x, k, axis, False)[1], run(pt.top_k, -x, k, axis)[1]


def _median_is_odd(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    return run(pt.median, np.asarray(-call.args[0]), *call.args[1:]), -run(pt.median, *call.args)


def _min_mirrors_max(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    x, axis = call.args
    return run(pt.cumulative_min, x, axis), -run(pt.cumulative_max, -x, axis)


def _cumulative(op: Callable[..., Any], choose: Callable[..., Any], sign: int) -> Spec:
    def is_idempotent(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
        once = run(op, *call.args)
        return run(op, once, call.args[1]), once

    return Spec(
        op,
        "ordered",
        _along,
        partial(_running, choose),
        ulps=0,
        example=Call(sample(4, 5), 1),
        laws=[_min_mirrors_max, is_idempotent],
        edges=[
            Edge(Call(sign * f32([-INF, 2, 1, NAN, INF])), sign * f32([-INF, 2, 2, NAN, NAN])),
            Edge(Call(ones(2, 0), 1), ones(2, 0)),
        ],
        refusals=[
            *_BAD,
            Refusal(Call(ones(2, 3)), ValueError, r"axis is needed .*\(2, 3\)"),
            Refusal(Call(ones(3), 0.0), TypeError, "axis must be an integer"),
        ],
        kinks=[Edge(Call(sign * f32([5, 1, 5, 2, NAN, 7])), [3, 0, 7, 0, 0, 0])],
    )


_BAD = [
    Refusal(Call(ones(2, 3), axis=2), ValueError, r"axis 2 is out of range for shape \(2, 3\)"),
    Refusal(Call(np.ones(3, "complex64"), axis=0), TypeError, "expected real input, got complex64"),
]
_SPECIAL = f32([-NAN, -INF, 0.0, INF, -0.0, NAN])

SPECS = [
    Spec(
        pt.top_k,
        "ordered",
        partial(_along, selects=True),
        _top_k,
        ulps=0,
        example=Call(sample(4, 5), 3),
        laws=[_indices_lead_to_the_values, _smallest_mirrors_largest],
        edges=[
            Edge(Call(i32([2, 7, 7, 7]), 2), (i32([7, 7]), [1, 2])),
            Edge(Call(_SPECIAL, 5), (f32([NAN, NAN, INF, 0, 0]), [0, 5, 3, 2, 4])),
            Edge(Call(_SPECIAL, 5, largest=False), (f32([-INF, 0, 0, INF, NAN]), [1, 2, 4, 3, 0])),
            Edge(Call(np.array([-128, 127, -128], "int8"), 3), ([127, -128, -128], [1, 0, 2])),
            Edge(Call(np.array([0, 255, 0], "uint8"), 2), ([255, 0], [1, 0])),
            Edge(Call(np.array([2**63, 1, 2**64 - 1], "uint64"), 2), ([2**64 - 1, 2**63], [2, 0])),
            Edge(Call(ones(2, 0), 0), (ones(2, 0), [[], []])),
        ],
        refusals=[
            *[Refusal(Call(*call.args, 1, **call.kwargs), *rest) for call, *rest in _BAD],  # type: ignore[arg-type]
            Refusal(Call(ones(2, 3), 4), ValueError, r"k must be from 0 to x.shape\[-1\], got 4 .*\(2, 3\)"),
            Refusal(Call(ones(3), -1), ValueError, "got -1"),
            Refusal(Call(ones(3), 1.0), TypeError, "k must be an integer"),
        ],
        kinks=[Edge(Call(f32([2, 7, 7, 7]), 2), [0, 1, 2, 0])],
    ),
    Spec(
        pt.median,
        "real",
        _medians,
        _median,
        ulps=1,
        example=Call(sample(4, 6), 1),
        laws=[_median_is_odd],
        edges=[
            Edge(Call(f32([[3e38, 3e38], [INF, INF], [-INF, INF], [1, NAN]]), 1), f32([3e38, INF, NAN, NAN])),
            Edge(Call(f32([NAN, 1, 2, 3, 4])), f32(NAN)),
            Edge(Call(f32([[-NAN, 1, INF, 2], [NAN] * 4]), 1, skipna=True), f32([2, NAN])),
            Edge(Call(np.array([255, 254], "uint8")), 254.5),
            Edge(Call(ones(2, 0), 1), f32([NAN, NAN])),
        ],
        refusals=[*_BAD, Refusal(Call(ones(2, 3), (1, -1)), ValueError, "twice")],
        kinks=[
            Edge(Call(f32([[5, 1, 5, 9], [4, 3, -INF, INF]]), 1), [[0.5, 0, 0.5, 0], [1, 1, 0, 0]]),
            Edge(Call(f32([3e38, 2e38])), [0.5, 0.5]),
            Edge(Call(f32([[NAN, 1, 2], [NAN] * 3]), 1, skipna=True), [[0, 0.5, 0.5], [0, 0, 0]]),
        ],
    ),
    _cumulative(pt.cumulative_max, max, 1),
    _cumulative(pt.cumulative_min, min, -1),
]
