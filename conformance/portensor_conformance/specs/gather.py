"""Specs of the ops that take by index."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from hypothesis import strategies as st

import portensor as pt

from .. import strategies as some
from ..spec import Call, Edge, Expected, Refusal, Spec, Typed
from .building import INF, NAN, Index, at, by_element, f32, i32, ones, put, sample


@st.composite
def slices(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    """Draw a call of ``take``."""
    shape = draw(some.shapes(1))
    axis = draw(some.axis_of(shape))
    indices = draw(some.indices(draw(some.index_shapes(shape[axis])), shape[axis]))
    return Call(draw(some.arrays(dtypes, shape)), indices, axis=axis)


@st.composite
def elements(draw: st.DrawFn, dtypes: st.SearchStrategy[str], expands: bool = True) -> Call:
    """Draw a call of ``take_along_axis``. If it ``expands``, ``x`` may broadcast too."""
    shape = draw(some.shapes(1))
    axis = draw(some.axis_of(shape))
    count = draw(st.one_of(some.SIZES, st.integers(6, 40))) if shape[axis] else 0
    x, indices = ([draw(st.sampled_from([size, size, size, 1])) for size in shape] for _ in range(2))
    return Call(
        draw(some.arrays(dtypes, put(x, axis, shape[axis]) if expands else shape)),
        draw(some.indices(put(indices, axis, count), shape[axis])),
        axis=axis,
    )


@st.composite
def coordinates(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    """Draw a call of ``gather_nd``."""
    shape = draw(some.shapes(1))
    sizes = shape[: draw(st.integers(1, len(shape)))]
    indices = draw(some.indices((*draw(some.index_shapes(min(sizes))), len(sizes)), max(sizes)))
    indices = np.fmod(indices, np.maximum(sizes, 1).astype(indices.dtype))
    return Call(draw(some.arrays(dtypes, shape)), indices)


@st.composite
def _labels(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    count = draw(st.one_of(some.SIZES, st.integers(6, 70)))
    shape = draw(some.index_shapes(count))
    dtype = draw(st.one_of(st.none(), dtypes))
    pairs = [(1, 0), (0, 1), (True, False), *([] if dtype == "bool" else [(7, 100)])]
    pairs += [(0.75, -INF)] * (dtype is None or np.dtype(dtype).kind in "fc")  # type: ignore[list-item]
    indices, axis = draw(some.indices(shape, count, negative=False)), draw(some.axis_of((*shape, count)))
    return Call(indices, count, axis, *draw(st.sampled_from(pairs)), dtype=dtype)


#: The shape of what some indices take from an array, and for each element of that, where it comes from.
Sources = tuple[tuple[int, ...], Callable[[Index], Index]]


def slice_sources(x: Any, indices: Any, axis: int = 0) -> Sources:
    first = axis % x.ndim
    stop = first + indices.ndim
    return put(x.shape, axis, *indices.shape), lambda i: (*i[:first], int(indices[i[first:stop]]), *i[stop:])


def element_sources(x: Any, indices: Any, axis: int = -1) -> Sources:
    def source(index: Index) -> Index:
        inside = [0 if size == 1 else i for i, size in zip(index, x.shape, strict=True)]
        return put(inside, axis, int(at(indices, index)))

    return np.broadcast_shapes(put(x.shape, axis, 1), indices.shape), source


def coordinate_sources(x: Any, indices: Any) -> Sources:
    *batch, depth = indices.shape
    return (*batch, *x.shape[depth:]), lambda i: (*indices[i[: len(batch)]].tolist(), *i[len(batch) :])


def _taken(sources: Callable[..., Sources], x: Any, *args: Any, **kwargs: Any) -> Expected:
    shape, source = sources(x, *args, **kwargs)
    return by_element(shape, x, lambda index: x[source(index)])


def _one_hot(indices: Any, count: int, axis: int = -1, on: Any = 1, off: Any = 0, dtype: Any = None) -> Typed:
    value = np.full((*indices.shape, count), off)
    for index in np.ndindex(indices.shape):
        value[(*index, indices[index])] = on
    kinds = {bool: "bool", int: "integer", float: "floating"}
    return Typed(np.moveaxis(value, -1, axis), dtype or kinds[type(on)])


def _commutes_with_negation(op: Callable[..., Any]) -> Any:
    def law(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
        x, indices = call.args
        return run(op, -x, indices, **call.kwargs), -run(op, x, indices, **call.kwargs)

    return law


def _one_coordinate_is_take(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    x, indices = call.args
    return run(pt.gather_nd, x, indices[..., :1]), run(pt.take, x, indices[..., 0])


def _rows_of_the_identity(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    indices, count = call.args[:2]
    return run(pt.one_hot, indices, count), run(pt.take, np.eye(count, dtype=np.float32), indices)


_X = f32([5, 6, 7])
_EDGES = [
    Edge(Call(_X, i32([-1])), f32([7])),
    Edge(Call(_X, np.array([2, 0], "uint8")), f32([7, 5])),
    Edge(Call(f32(range(300)), np.array([-1, -128], "int8")), f32([299, 172])),
    Edge(Call(f32([NAN, -INF, 1]), i32([2, 1])), f32([1, -INF])),
]
_BAD = [
    Refusal(Call(_X, i32([4])), IndexError, "index 4 is out of range for an axis of size 3"),
    Refusal(Call(_X, i32([0, 3])), IndexError, "index 3 is out of range"),
    Refusal(Call(_X, i32([-4])), IndexError, "index -4 is out of range"),
    Refusal(Call(_X, np.array([2**32 - 1], "uint32")), IndexError, "index 4294967295 is out of range"),
    Refusal(Call(ones(0), i32([0])), IndexError, "out of range for an axis of size 0"),
    Refusal(Call(_X, ones(1)), TypeError, "indices must hold integers, got float32"),
    Refusal(Call(_X, np.ones(3, bool)), TypeError, "indices must hold integers, got bool"),
    Refusal(Call(_X, i32([0]), 1), ValueError, r"axis 1 is out of range for shape \(3,\)"),
]
_KINKS = [Edge(Call(f32([NAN, 6, INF, 8]), i32([1, 3, -3])), [0, 4, 0, 2])]

SPECS = [
    Spec(
        pt.take,
        "any",
        slices,
        partial(_taken, slice_sources),
        ulps=0,
        example=Call(sample(4, 3), i32([[2, 0], [-1, 2]]), 1),
        laws=[_commutes_with_negation(pt.take)],
        edges=[*_EDGES, Edge(Call(_X, i32(1)), f32(6)), Edge(Call(ones(0, 2), i32([])), ones(0, 2))],
        refusals=_BAD,
        kinks=_KINKS,
        indices=1,
    ),
    Spec(
        pt.take_along_axis,
        "any",
        elements,
        partial(_taken, element_sources),
        ulps=0,
        example=Call(sample(4, 3), i32([[2, 0], [-1, 2], [1, 1], [0, -3]])),
        laws=[_commutes_with_negation(pt.take_along_axis)],
        edges=[*_EDGES, Edge(Call(f32([[5, 6]]), i32([[1], [0]])), f32([[6], [5]]))],
        refusals=[
            *_BAD,
            Refusal(Call(ones(2, 3), i32([[0], [3]])), IndexError, "index 3 is out of range"),
            Refusal(Call(ones(2, 3), i32([0])), ValueError, r"x is \(2, 3\) and indices is \(1,\)"),
            Refusal(Call(ones(2, 3), i32([[0]] * 3)), ValueError, "must broadcast outside axis 1"),
        ],
        kinks=_KINKS,
        indices=1,
    ),
    Spec(
        pt.gather_nd,
        "any",
        coordinates,
        partial(_taken, coordinate_sources),
        ulps=0,
        example=Call(sample(4, 3, 2), i32([[0, 2], [3, 0], [-1, -3]])),
        laws=[_commutes_with_negation(pt.gather_nd), _one_coordinate_is_take],
        edges=[
            Edge(Call(f32([[1, 2], [3, 4]]), i32([-1, 0])), f32(3)),
            Edge(Call(f32(np.arange(400).reshape(20, 20)), np.array([[19, -1]], "int8")), f32([399])),
        ],
        refusals=[
            # Flattened, this would be a place in the array.
            Refusal(Call(ones(2, 3), i32([[0, 3]])), IndexError, "index 3 is out of range .* size 3"),
            Refusal(Call(ones(2, 3), i32([[0, 0, 0]])), ValueError, r"1 to 2 coordinates.*\(1, 3\)"),
            Refusal(Call(ones(2, 3), i32(0)), ValueError, "1 to 2 coordinates"),
            Refusal(Call(ones(2, 3), ones(1, 2)), TypeError, "indices must hold integers"),
        ],
        kinks=[Edge(Call(f32([[1, NAN], [3, 4]]), i32([[1, 0], [0, 0], [1, 0]])), [[2, 0], [4, 0]])],
        indices=1,
    ),
    Spec(
        pt.one_hot,
        "any",
        _labels,
        _one_hot,
        ulps=0,
        example=Call(i32([2, 0, 1, 2]), 3),
        laws=[_rows_of_the_identity],
        edges=[
            Edge(Call(i32(1), 2), [0, 1]),
            Edge(Call(np.array([255], "uint8"), 257, dtype="bool"), np.arange(257)[None] == 255),
            Edge(Call(i32([1, 0]), 2, 0, 0.0, -INF, "float32"), f32([[-INF, 0], [0, -INF]])),
        ],
        refusals=[
            Refusal(Call(i32([3]), 3), IndexError, r"index 3 is out of range for range\(3\)"),
            Refusal(Call(i32([-1]), 3), IndexError, "index -1 is out of range"),
            Refusal(Call(i32([0]), 0), IndexError, r"out of range for range\(0\)"),
            Refusal(Call(ones(2), 3), TypeError, "indices must hold integers"),
            Refusal(Call(i32([0]), -1), ValueError, "num_classes must not be negative"),
            Refusal(Call(i32([0]), 2.0), TypeError, "num_classes must be an integer"),
            Refusal(Call(i32([0]), 2, 2), ValueError, "axis 2 is out of range"),
            Refusal(Call(i32([0]), 2, on_value=0.5, dtype="int8"), ValueError, "must fit int8"),
            Refusal(Call(i32([0]), 2, on_value=ones(2)), TypeError, "must be scalars"),
        ],
        indices=0,
    ),
]
