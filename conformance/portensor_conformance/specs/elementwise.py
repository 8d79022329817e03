"""Specs of the ops that work on each element alone."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import mpmath
import numpy as np
from hypothesis import strategies as st

import portensor as pt

from .. import strategies as some
from ..spec import Call, Edge, Expected, Refusal, Spec
from .building import INF, NAN, f32, ones, sample


@st.composite
def _elements(draw: st.DrawFn, /, dtypes: st.SearchStrategy[str], **choices: list[Any]) -> Call:
    options = {name: draw(st.sampled_from(each)) for name, each in choices.items()}
    return Call(draw(some.arrays(dtypes, draw(some.shapes()), extreme=True)), **options)


def _erf(x: Any) -> Expected:
    value = np.vectorize(math.erf, otypes=[float])(x)
    return Expected(value, abs(value))


def _gelu(x: Any, approximate: str = "none") -> Expected:
    def one(x: float) -> tuple[float, float]:
        if not abs(x) < 50:
            return max(x, 0), abs(max(x, 0))
        with mpmath.workprec(100):
            logit = mpmath.sqrt(8 / mpmath.pi) * (x + mpmath.mpf("0.044715") * mpmath.mpf(x) ** 3)
            share = mpmath.ncdf(x) if approximate == "none" else 1 / (1 + mpmath.exp(-logit))
            # In the negative tail, the condition number grows as the logarithm of the result does.
            return float(x * share), float(abs(x * share) * (1 - mpmath.log(share)))

    return Expected(*np.vectorize(one, otypes=[float, float])(x))


def _is_odd(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    return run(pt.erf, np.asarray(-call.args[0])), -run(pt.erf, *call.args)


def _reflection_differs_by_x(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    (x,) = call.args
    return run(pt.nn.gelu, x, **call.kwargs) - run(pt.nn.gelu, np.asarray(-x), **call.kwargs), x


_COMPLEX = Refusal(Call(np.array([1], "complex64")), TypeError, "expected real input")
_LIMITS = f32([-INF, -3e38, 0, 3e38, INF, NAN])

SPECS = [
    Spec(
        pt.erf,
        "real",
        _elements,
        _erf,
        ulps=4,
        example=Call(sample(4, 5)),
        laws=[_is_odd],
        edges=[Edge(Call(_LIMITS), f32([-1, -1, 0, 1, 1, NAN]))],
        refusals=[_COMPLEX],
    ),
    Spec(
        pt.nn.gelu,
        "real",
        partial(_elements, approximate=["none", "tanh"]),
        _gelu,
        ulps=6,
        example=Call(sample(4, 5)),
        laws=[_reflection_differs_by_x],
        edges=[
            *(Edge(Call(_LIMITS, form), f32([0, 0, 0, 3e38, INF, NAN])) for form in ("none", "tanh")),
            Edge(Call(f32(-8)), f32(-4.976768459417456e-15)),
        ],
        refusals=[
            _COMPLEX,
            Refusal(Call(ones(1), "fast"), ValueError, "approximate must be 'none' or 'tanh'"),
        ],
        kinks=[Edge(Call(f32([-INF, -3e38, 0, 1e30]), form), [0, 0, 1.5, 4]) for form in ("none", "tanh")],
    ),
]
