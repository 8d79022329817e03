"""Specs of the ops that pad an array and take windows of it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from hypothesis import strategies as st

import portensor as pt

from .. import strategies as some
from ..spec import Call, Edge, Expected, Refusal, Spec
from .building import INF, by_element, f32, ones, put, sample


@st.composite
def _windows(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    shape = draw(some.shapes(1))
    axis = draw(some.axis_of(shape))
    shape = put(shape, axis, shape[axis] or 1)
    size, step = draw(st.integers(1, shape[axis])), draw(st.sampled_from([1, 1, 2, 3, 100]))
    return Call(draw(some.arrays(dtypes, shape)), size, axis, step)


@st.composite
def _paddings(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    shape, width = draw(some.shapes()), st.sampled_from([1, 0, 0, 2, 3, 7])
    pair = st.tuples(width, width)
    widths = draw(st.one_of(st.tuples(*[pair] * len(shape)), pair, width))
    mode = (
        "constant"
        if 0 in shape
        else draw(st.sampled_from(["constant", "reflect", "symmetric", "edge", "wrap"]))
    )
    filled = mode == "constant" and draw(st.booleans())
    fill = {"constant_values": draw(some.arrays(dtypes, ()))} if filled else {}
    return Call(draw(some.arrays(dtypes, shape)), widths, mode, **fill)


def _windowed(x: Any, size: int, axis: int, step: int = 1) -> Expected:
    starts = range(0, x.shape[axis] - size + 1, step)
    shape = (*put(x.shape, axis, len(starts)), size)
    return by_element(shape, x, lambda i: x[put(i[:-1], axis, starts[i[:-1][axis]] + i[-1])])


def _padded(x: Any, pad_width: Any, mode: Any = "constant", constant_values: Any = 0) -> Expected:
    fill = {"constant_values": constant_values} if mode == "constant" else {}
    return Expected(np.pad(x, pad_width, mode, **fill) if x.ndim else x, 0)


def _windows_of_one_are_the_elements(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    x, _, axis, _ = call.args
    return run(pt.sliding_window, x, 1, axis), x[..., None]


def _cropping_undoes_padding(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    x, widths, _ = call.args
    before: Any = np.broadcast_to(widths, (x.ndim, 2))[:, 0] if x.ndim else []
    inside = tuple(slice(start, start + size) for start, size in zip(before, x.shape, strict=True))
    return run(pt.pad, *call.args, **call.kwargs)[inside], x


SPECS = [
    Spec(
        pt.sliding_window,
        "any",
        _windows,
        _windowed,
        ulps=0,
        example=Call(sample(4, 7), 3, 1, 2),
        laws=[_windows_of_one_are_the_elements],
        edges=[
            Edge(Call(f32([1, 2, 3]), 3, 0), f32([[1, 2, 3]])),
            Edge(Call(f32([1, 2, 3]), 2, -1, 2**62), f32([[1, 2]])),
        ],
        refusals=[
            Refusal(Call(ones(2, 3), 4, 1), ValueError, r"size must be from 1 to x.shape\[1\], got 4"),
            Refusal(Call(ones(3), 0, 0), ValueError, "got 0"),
            Refusal(Call(ones(3), 2, 0, 0), ValueError, "step must be at least 1, got 0"),
            Refusal(Call(ones(3), 2.0, 0), TypeError, "size must be an integer"),
        ],
    ),
    Spec(
        pt.pad,
        "any",
        _paddings,
        _padded,
        ulps=0,
        example=Call(sample(4, 3), ((0, 0), (2, 5)), "reflect"),
        laws=[_cropping_undoes_padding],
        edges=[
            Edge(Call(f32([1, 2]), (3, 4), "reflect"), f32([2, 1, 2, 1, 2, 1, 2, 1, 2])),
            Edge(Call(f32([1, 2]), (3, 2), "symmetric"), f32([2, 2, 1, 1, 2, 2, 1])),
            Edge(Call(f32([1, 2]), (3, 0), "wrap"), f32([2, 1, 2, 1, 2])),
            Edge(Call(f32([1]), 2, "reflect"), ones(5)),
            Edge(Call(f32([1, 2]), 3), f32([0, 0, 0, 1, 2, 0, 0, 0])),
            Edge(Call(f32([]), (1, 1), constant_values=-INF), f32([-INF, -INF])),
            Edge(Call(np.array([1], "int8"), (0, 1), constant_values=-7), np.array([1, -7], "int8")),
        ],
        refusals=[
            Refusal(Call(ones(3), (1, -1)), ValueError, "pad_width must not be negative"),
            Refusal(Call(ones(3), ((1, 1), (1, 1))), ValueError, "a pair for each of 1 axes"),
            Refusal(Call(ones(3), 1.5), TypeError, "pad_width must be an integer"),
            Refusal(Call(ones(3), 1, "mirror"), ValueError, "mode must be one of .*'mirror'"),
            Refusal(Call(ones(0), 1, "edge"), ValueError, "cannot extend an empty axis"),
            Refusal(Call(ones(3), 1, "edge", constant_values=1), ValueError, "with mode 'constant'"),
            Refusal(Call(ones(3), 1, constant_values=ones(2)), ValueError, "must be one scalar"),
            Refusal(Call(np.ones(3, "uint8"), 1, constant_values=-1), ValueError, "does not fit uint8"),
        ],
    ),
]
