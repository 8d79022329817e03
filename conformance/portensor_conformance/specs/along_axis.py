"""Specs of the ops that combine an array with a vector along an axis, or with a broadcast array."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from hypothesis import strategies as st

import portensor as pt

from .. import strategies as some
from ..spec import Call, Edge, Expected, Refusal, Spec
from .building import INF, NAN, addend, at, f32, ones, sample, sum_of_terms, times


@st.composite
def addends(
    draw: st.DrawFn, dtypes: st.SearchStrategy[str], shape: some.Shape, weight: str
) -> dict[str, Any]:
    """Draw ``c`` and its weight, or neither."""
    if draw(st.booleans()):
        return {}
    return {"c": draw(some.arrays(dtypes, draw(some.broadcastable_to(shape)))), weight: draw(some.WEIGHTS)}


@st.composite
def _along(draw: st.DrawFn, dtypes: st.SearchStrategy[str], with_c: bool = True) -> Call:
    shape = draw(some.shapes(1))
    axis = draw(some.axis_of(shape))
    size = shape[axis]
    forms = [(size,), (1, size), (size, 1), *[(2, size // 2)] * (size % 2 == 0), *[()] * (size == 1)]
    options = draw(addends(dtypes, shape, "alpha")) if with_c else {"beta": draw(some.WEIGHTS)}
    return Call(
        draw(some.arrays(dtypes, shape)),
        draw(some.arrays(dtypes, draw(st.sampled_from(forms)))),
        axis,
        **options,
    )


@st.composite
def _broadcast(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    shape = draw(some.shapes())
    a, b = (draw(some.arrays(dtypes, each)) for each in (shape, draw(some.broadcastable_to(shape))))
    return Call(a, b, **draw(addends(dtypes, shape, "beta")))


def _combined(
    combine: Callable[[Any, Any], Any], a: Any, b: Any, axis: int, c: Any = None, alpha: Any = 1
) -> Expected:
    return sum_of_terms(a.shape, a, lambda i: [combine(a[i], b.flat[i[axis]]), *addend(c, alpha, i)])


def _added(a: Any, b: Any, axis: int, beta: Any = 1) -> Expected:
    return sum_of_terms(a.shape, a, lambda i: [a[i], times(beta, b.flat[i[axis]])])


def _multiplied(a: Any, b: Any, c: Any = None, beta: Any = 1) -> Expected:
    return sum_of_terms(a.shape, a, lambda i: [a[i] * at(b, i), *addend(c, beta, i)])


def _division_undoes_multiplication(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    a, b, axis = call.args
    return run(pt.div_dim, run(pt.multiply_dim, a, b, axis), b, axis), a


def _opposite_weights_cancel(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    a, b, axis = call.args
    beta = call.kwargs["beta"]
    return run(pt.add_dim, run(pt.add_dim, a, b, axis, beta=beta), b, axis, beta=-beta), a


def _minus_itself_is_zero(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    return run(pt.multiply_broadcast, *call.args, c=run(pt.multiply_broadcast, *call.args), beta=-1), 0


_BAD_AXES = [
    Refusal(
        Call(ones(2, 3, 4), ones(4), 1),
        ValueError,
        r"b has 4 elements, but a.shape\[1\] is 3 \(a is \(2, 3, 4\)\)",
    ),
    Refusal(Call(ones(2, 3), ones(1), 1), ValueError, "b has 1 elements"),
    Refusal(Call(ones(2, 3), ones(3), 2), ValueError, r"axis 2 is out of range for shape \(2, 3\)"),
    Refusal(Call(ones(), ones(), 0), ValueError, "out of range"),
    Refusal(Call(ones(2, 3), ones(3), 1.0), TypeError, "axis must be an integer"),
]
_BAD_ADDENDS = [
    Refusal(Call(ones(2, 3), ones(3), 1, alpha=2), ValueError, "alpha weights c, but c was not given"),
    Refusal(Call(ones(2, 3), ones(3), 1, c=ones(2), alpha=0), ValueError, r"c is \(2,\).*\(2, 3\)"),
    Refusal(Call(ones(3), ones(3), 0, c=ones(2, 3)), ValueError, "does not broadcast"),
    Refusal(Call(ones(3), ones(3), 0, c=ones(3), alpha="2"), TypeError, "alpha must be a Python scalar"),
]
_EXAMPLE = Call(sample(4, 3), sample(3), -1, c=sample(1, 3), alpha=0.5)

SPECS = [
    Spec(
        pt.multiply_dim,
        "any",
        _along,
        partial(_combined, operator.mul),
        ulps=3,
        example=_EXAMPLE,
        laws=[_division_undoes_multiplication],
        edges=[
            Edge(Call(f32([2]), f32([3]), 0, c=f32([NAN]), alpha=0), f32([6])),
            Edge(Call(f32([2]), np.float64(3), 0, c=f32([1]), alpha=np.sqrt(4)), f32([8])),
            Edge(
                Call(
                    np.array([300], "float16"),
                    np.array([300], "float16"),
                    0,
                    c=np.array([6e4], "float16"),
                    alpha=-1,
                ),
                np.array([3e4], "float16"),
            ),
        ],
        refusals=[*_BAD_AXES, *_BAD_ADDENDS],
    ),
    Spec(
        pt.div_dim,
        "floating",
        _along,
        partial(_combined, operator.truediv),
        ulps=4,
        example=_EXAMPLE,
        laws=[_division_undoes_multiplication],
        edges=[
            Edge(
                Call(np.array([1, -1, 0, 3], "int8"), np.array([0, 0, 0, 2], "int8"), 0),
                [INF, -INF, NAN, 1.5],
            )
        ],
        refusals=[*_BAD_AXES, *_BAD_ADDENDS],
    ),
    Spec(
        pt.add_dim,
        "any",
        partial(_along, with_c=False),
        _added,
        ulps=2,
        example=Call(sample(4, 3), sample(3), 1, beta=-2),
        laws=[_opposite_weights_cancel],
        edges=[
            Edge(Call(np.array([100], "int8"), np.asarray(100, np.int32), 0), np.array([200], "int32")),
            Edge(Call(np.array([5], "uint8"), np.array([3], "uint8"), 0, beta=-1), np.array([2], "uint8")),
        ],
        refusals=[*_BAD_AXES, Refusal(Call(np.array([1], "int8"), 1000, 0), ValueError, "does not fit int8")],
    ),
    Spec(
        pt.multiply_broadcast,
        "any",
        _broadcast,
        _multiplied,
        ulps=3,
        example=Call(sample(4, 3), sample(4, 1), c=sample(3), beta=3),
        laws=[_minus_itself_is_zero],
        edges=[Edge(Call(f32(2), f32(3), c=f32(INF), beta=0.0), f32(6))],
        refusals=[
            Refusal(Call(ones(1, 3), ones(2, 3)), ValueError, r"b is \(2, 3\).*\(1, 3\)"),
            Refusal(Call(ones(3), ones(1, 3)), ValueError, "does not broadcast"),
            Refusal(Call(ones(3), ones(3), beta=0.5), ValueError, "beta weights c"),
        ],
    ),
]
