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
from .building import COMPLEX, INF, LIMITS, NAN, elements, f32, ones, sample


def _erf(x: Any) -> Expected:
    value = np.vectorize(math.erf, otypes=[float])(x)
    return Expected(value, abs(value))


def _erfc(x: Any) -> Expected:
    value = np.vectorize(math.erfc, otypes=[float])(x)
    # The condition number grows as 2 * x**2, in the tail that has not underflowed.
    return Expected(value, value * (1 + np.clip(x, 0, 30) ** 2 / 2))


@st.composite
def _quotients(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    # Few elements, so that finite differences seldom step across a jump.
    shape = draw(some.shapes(most=2, long=False))
    shapes = [draw(some.broadcastable_to(shape)) for _ in range(2)]
    pair = [draw(some.arrays(dtypes, each, extreme=True)) for each in shapes]
    if any(x.dtype == np.float16 for x in pair):  # Integers are cast to it, and the reference does not round.
        pair = [
            np.asarray(x // 2 ** (x.itemsize * 8 - 10)) if x.dtype.kind in "iu" and x.itemsize > 1 else x
            for x in pair
        ]
    return Call(*pair)


def _fmod(a: Any, b: Any) -> Expected:
    def one(a: Any, b: Any) -> Any:
        if isinstance(a, int):
            return abs(a) % abs(b) * (-1 if a < 0 else 1) if b else 0
        return math.fmod(a, b) if b and math.isfinite(a) else NAN

    return Expected(np.vectorize(one, otypes=[a.dtype])(a, b), 0)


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


def _complements_erf(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    return run(pt.erfc, *call.args), 1 - run(pt.erf, *call.args)


def _takes_the_sign_of_a(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    a, b = call.args
    return np.copysign(1, run(pt.fmod, a, b)), np.sign(a) * np.ones_like(b)


def _reflection_differs_by_x(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    (x,) = call.args
    return run(pt.nn.gelu, x, **call.kwargs) - run(pt.nn.gelu, np.asarray(-x), **call.kwargs), x


SPECS = [
    Spec(
        pt.erf,
        "real",
        elements,
        _erf,
        ulps=4,
        example=Call(sample(4, 5)),
        laws=[_is_odd],
        edges=[Edge(Call(LIMITS), f32([-1, -1, 0, 1, 1, NAN]))],
        refusals=[COMPLEX],
    ),
    Spec(
        pt.erfc,
        "real",
        elements,
        _erfc,
        ulps=4,
        example=Call(sample(4, 5)),
        laws=[_complements_erf],
        edges=[
            Edge(Call(LIMITS), f32([2, 2, 1, 0, 0, NAN])),
            Edge(Call(f32(9)), f32(4.13703174651381e-37)),
            Edge(Call(np.array(26.0)), 5.663192408856143e-296),
        ],
        refusals=[COMPLEX],
        kinks=[Edge(Call(f32([-INF, -3e38, 0, 3e38])), [0, 0, -6 / math.sqrt(math.pi), 0])],
    ),
    Spec(
        pt.fmod,
        "ordered",
        _quotients,
        _fmod,
        ulps=0,
        example=Call(sample(4, 5), sample(5)),
        laws=[_takes_the_sign_of_a],
        edges=[
            Edge(
                Call(f32([-7, 7, 1, INF, -1, -1e-30]), f32([3, -3, 0, 1, INF, 1])),
                f32([-1, 1, NAN, NAN, -1, -1e-30]),
            ),
            # The quotients overflow.
            Edge(Call(f32([2.0**127] * 40), f32(3 * 2.0**-100)), f32([2.0**-99] * 40)),
            Edge(Call(np.full(40, 2.0**1023), np.array(3 * 2.0**-1000)), np.full(40, 2.0**-999)),
            *(
                Edge(
                    Call(np.array([low, low, low, 7, -7], dtype), np.array([-1, low, 3, low, 0], dtype)),
                    [0, 0, -2, 7, 0],
                )
                for dtype, low in [("int8", -(2**7)), ("int32", -(2**31)), ("int64", -(2**63))]
            ),
            Edge(Call(np.array(2**64 - 1, "uint64"), np.array([10, 2**63], "uint64")), [5, 2**63 - 1]),
            Edge(Call(np.array(65535, "uint16"), np.array([10, 0], "uint16")), [5, 0]),
        ],
        refusals=[
            Refusal(Call(ones(1), np.ones(1, "complex64")), TypeError, "expected real input"),
            Refusal(Call(ones(2), ones(3)), ValueError, r"\(2,\) and \(3,\) do not broadcast"),
        ],
        kinks=[Edge(Call(f32([0, -0.0, -6, 6, 1]), f32([3, 3, 3, -3, INF])), [1, 2, 3, 4, 5])],
    ),
    Spec(
        pt.nn.gelu,
        "real",
        partial(elements, approximate=["none", "tanh"]),
        _gelu,
        ulps=6,
        example=Call(sample(4, 5)),
        laws=[_reflection_differs_by_x],
        edges=[
            *(Edge(Call(LIMITS, form), f32([0, 0, 0, 3e38, INF, NAN])) for form in ("none", "tanh")),
            Edge(Call(f32(-8)), f32(-4.976768459417456e-15)),
            Edge(Call(f32(-10.072524), "tanh"), f32(-2.26151903e-38)),  # whose gate is subnormal
        ],
        refusals=[
            COMPLEX,
            Refusal(Call(ones(1), "fast"), ValueError, "approximate must be 'none' or 'tanh'"),
        ],
        kinks=[Edge(Call(f32([-INF, -3e38, 0, 1e30]), form), [0, 0, 1.5, 4]) for form in ("none", "tanh")],
    ),
]
