"""Specs of the ops that join, fold and split axes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from hypothesis import strategies as st

import portensor as pt

from .. import strategies as some
from ..spec import Call, Edge, Expected, Refusal, Spec
from .building import by_element, f32, ones, put, sample


@st.composite
def _joins(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    shape = draw(some.shapes(1))
    axis = draw(some.axis_of(shape))
    sizes = [shape[axis], *draw(st.lists(some.SIZES, max_size=2))]
    place = axis % len(shape)
    return Call([draw(some.arrays(dtypes, (*shape[:place], n, *shape[place + 1 :]))) for n in sizes], axis)


@st.composite
def _merges(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    shape = draw(some.shapes(2, 4))
    pair = draw(
        st.lists(some.axis_of(shape), min_size=2, max_size=2, unique_by=lambda axis: axis % len(shape))
    )
    leading, axis = sorted(pair, key=lambda axis: axis % len(shape))
    return Call(draw(some.arrays(dtypes, shape)), axis, leading_axis=leading)


@st.composite
def _splits(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    shape = draw(some.shapes(1))
    axis = draw(some.axis_of(shape))
    size = shape[axis]
    counts = st.sampled_from([count for count in range(1, 6) if size % count == 0])
    cuts = st.lists(st.integers(-size - 1, size + 1), max_size=3).map(tuple)
    return Call(draw(some.arrays(dtypes, shape)), draw(st.one_of(counts, cuts)), axis)


@st.composite
def _chunks(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    shape = draw(some.shapes(1))
    return Call(draw(some.arrays(dtypes, shape)), draw(st.integers(1, 5)), draw(some.axis_of(shape)))


@st.composite
def _two_axes(draw: st.DrawFn, dtypes: st.SearchStrategy[str], in_order: bool) -> Call:
    shape = draw(some.shapes(1, 4))
    pair = [draw(some.axis_of(shape)) for _ in range(2)]
    axes = sorted(pair, key=lambda axis: axis % len(shape)) if in_order else pair
    return Call(draw(some.arrays(dtypes, shape)), *axes)


def _flattened(x: Any, start_axis: int = 0, end_axis: int = -1) -> Expected:
    first, stop = start_axis % x.ndim, end_axis % x.ndim + 1
    inside = list(np.ndindex(x.shape[first:stop]))
    shape = (*x.shape[:first], len(inside), *x.shape[stop:])
    return by_element(shape, x, lambda index: x[put(index, first, *inside[index[first]])])


def _merged(x: Any, axis: int, leading_axis: int = 0) -> Expected:
    slices = list(np.moveaxis(x, leading_axis, 0))
    place = axis % x.ndim - 1
    nothing = np.delete(x.shape, leading_axis)
    nothing[place] = 0
    return Expected(np.concatenate([np.empty(nothing, x.dtype), *slices], place), 0)


def _splitting_undoes_joining(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    arrays, axis = call.args
    return run(pt.split, run(pt.concatenate, arrays, axis), [arrays[0].shape[axis]], axis)[0], arrays[0]


def _joining_undoes_splitting(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    x, how, axis = call.args
    how = how if isinstance(how, int) else sorted(map(abs, how))
    return run(pt.concatenate, list(run(pt.split, x, how, axis)), axis), x


def _values_are_kept(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    return np.sort(run(pt.merge, *call.args, **call.kwargs), None), np.sort(call.args[0], None)


def _joining_undoes_chunking(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    return run(pt.concatenate, list(run(pt.chunk, *call.args)), call.args[2]), call.args[0]


def _order_is_kept(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    return run(pt.flatten, run(pt.flatten, *call.args)), call.args[0].ravel()


def _swapping_twice_changes_nothing(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    x, first, second = call.args
    return run(pt.swapaxes, run(pt.swapaxes, x, first, second), second, first), x


SPECS = [
    Spec(
        pt.concatenate,
        "any",
        _joins,
        lambda arrays, axis=0: Expected(np.concatenate(arrays, axis), 0),
        ulps=0,
        example=Call([sample(4, 3), sample(4, 2)], 1),
        laws=[_splitting_undoes_joining],
        edges=[Edge(Call([np.array([-1], "int8"), np.array([255], "uint8")]), np.array([-1, 255], "int16"))],
        refusals=[
            Refusal(Call([]), ValueError, "arrays is empty"),
            Refusal(Call(ones(2, 2)), TypeError, "list or tuple"),
            Refusal(Call([ones(2), None]), TypeError, r"arrays\[1\] must be an array"),
            Refusal(
                Call([ones(2, 3), ones(2)]), ValueError, r"arrays\[1\] is \(2,\) and arrays\[0\] is \(2, 3\)"
            ),
            Refusal(Call([ones(2, 3), ones(2, 4)]), ValueError, r"\(2, 4\).*\(2, 3\)"),
            Refusal(Call([ones(2, 3)], -3), ValueError, r"axis -3 is out of range for shape \(2, 3\)"),
        ],
    ),
    Spec(
        pt.merge,
        "any",
        _merges,
        _merged,
        ulps=0,
        example=Call(sample(4, 2, 3, 2), 3, leading_axis=1),
        laws=[_values_are_kept],
        edges=[Edge(Call(f32([[[1, 2], [3, 4]], [[5, 6], [7, 8]]]), 2), f32([[1, 2, 5, 6], [3, 4, 7, 8]]))],
        refusals=[
            Refusal(
                Call(ones(2, 3), 0), ValueError, r"leading_axis 0 must come before axis 0 \(x is \(2, 3\)\)"
            ),
            Refusal(Call(ones(2, 3), 1, leading_axis=2), ValueError, "leading_axis 2 is out of range"),
        ],
    ),
    Spec(
        pt.split,
        "any",
        _splits,
        lambda x, how, axis=0: tuple(Expected(piece, 0) for piece in np.split(x, how, axis)),
        ulps=0,
        example=Call(sample(4, 6), 3, 1),
        laws=[_joining_undoes_splitting],
        edges=[Edge(Call(f32([1, 2]), ()), f32([1, 2]))],
        refusals=[
            Refusal(Call(ones(2, 5), 2, 1), ValueError, r"\(2, 5\), does not divide into 2"),
            Refusal(Call(ones(4), 0), ValueError, "into 0"),
            Refusal(Call(ones(4), (1.5,)), TypeError, "must be an integer"),
        ],
    ),
    Spec(
        pt.chunk,
        "any",
        _chunks,
        lambda x, chunks, axis=0: tuple(Expected(piece, 0) for piece in np.array_split(x, chunks, axis)),
        ulps=0,
        example=Call(sample(4, 5), 3, 1),
        laws=[_joining_undoes_chunking],
        edges=[
            Edge(Call(f32([1, 2]), 3), (f32([1]), f32([2]), f32([]))),
            Edge(Call(f32([1, 2, 3, 4]), 3), (f32([1, 2]), f32([3]), f32([4]))),
        ],
        refusals=[
            Refusal(Call(ones(4), 0), ValueError, "chunks must be at least 1, got 0"),
            Refusal(Call(ones(4), 2.0), TypeError, "chunks must be an integer"),
            Refusal(Call(ones(), 1), ValueError, r"axis 0 is out of range for shape \(\)"),
        ],
    ),
    Spec(
        pt.flatten,
        "any",
        partial(_two_axes, in_order=True),
        _flattened,
        ulps=0,
        example=Call(sample(4, 2, 3), 1),
        laws=[_order_is_kept],
        edges=[Edge(Call(f32(7)), f32([7])), Edge(Call(ones(0, 2, 3), 1), ones(0, 6))],
        refusals=[
            Refusal(Call(ones(2, 3), 1, 0), ValueError, r"start_axis 1 comes after end_axis 0 .*\(2, 3\)"),
            Refusal(Call(ones(2, 3), 0, 2), ValueError, "end_axis 2 is out of range"),
        ],
    ),
    Spec(
        pt.swapaxes,
        "any",
        partial(_two_axes, in_order=False),
        lambda x, axis1, axis2: Expected(np.swapaxes(x, axis1, axis2), 0),
        ulps=0,
        example=Call(sample(4, 2, 3), 1, -1),
        laws=[_swapping_twice_changes_nothing],
        edges=[Edge(Call(f32([[1, 2]]), 0, 1), f32([[1], [2]]))],
        refusals=[Refusal(Call(ones(2, 3), 0, -3), ValueError, r"axis2 -3 is out of range .*\(2, 3\)")],
    ),
]
