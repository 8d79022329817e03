"""Specs of the sums and means over a moving window."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mpmath
import numpy as np
from hypothesis import strategies as st

import portensor as pt

from .. import strategies as some
from ..spec import Call, Edge, Expected, Refusal, Spec
from .building import COMPLEX, INF, NAN, Pairs, by_slice, f32, ones, sample


@st.composite
def _calls(draw: st.DrawFn, dtypes: st.SearchStrategy[str], extreme: bool) -> Call:
    shape, window = draw(some.shapes(1)), draw(st.sampled_from([3, 1, 2, 4, 7, 30, 200]))
    options = {"center": draw(st.booleans()), "skipna": draw(st.booleans())}
    least = draw(st.sampled_from([1, 1, None, min(2, window)]))
    x = draw(some.arrays(dtypes, shape, extreme=extreme))
    return Call(x, window, draw(some.axis_of(shape)), min_count=least, **options)


def _rolled(
    mean: bool,
    x: Any,
    window: int,
    axis: int = 0,
    center: bool = False,
    min_count: int | None = None,
    skipna: bool = False,
) -> Expected:
    def one(values: list[float]) -> Pairs:
        found: Pairs = []
        for place in range(len(values)):
            start = place - window // 2 if center else place - window + 1
            terms = [term for term in values[max(start, 0) : start + window] if term == term or not skipna]
            if len(terms) < (min_count or window):
                found.append((NAN, 0))
            else:
                share = len(terms) if mean else 1
                found.append((mpmath.fsum(terms) / share, mpmath.fsum(map(abs, terms)) / share))
        return found

    return by_slice(one, axis, x)


def _spec(op: Callable[..., Any], mean: bool, edges: list[Edge], kink: list[float]) -> Spec:
    def is_odd(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
        return run(op, -call.args[0], *call.args[1:], **call.kwargs), -run(op, *call.args, **call.kwargs)

    half = 0.5 if mean else 1
    return Spec(
        op,
        "real",
        partial(_calls, extreme=mean),
        partial(_rolled, mean),
        ulps=6,
        example=Call(sample(4, 7), 3, 1, min_count=1),
        laws=[is_odd],
        edges=[
            Edge(Call(f32([1, NAN, 1, 3, INF, 1, 1]), 2), f32([NAN, NAN, NAN, 4, INF, INF, 2]) * half),
            Edge(Call(f32([1e30, 1, 2, INF, -INF]), 2), f32([NAN, 1e30, 3, INF, NAN]) * half),
            Edge(Call(f32([1, 2, 3]), 2**70), f32([NAN, NAN, NAN])),
            Edge(Call(ones(0, 2), 3), ones(0, 2)),
            *edges,
        ],
        refusals=[
            Refusal(Call(*COMPLEX.call.args, 1), TypeError, "expected real input"),
            Refusal(Call(ones(3), 0), ValueError, "window must be at least 1, got 0"),
            Refusal(Call(ones(3), 2.0), TypeError, "window must be an integer"),
            Refusal(Call(ones(3), 2, 1), ValueError, "axis 1 is out of range"),
            Refusal(
                Call(ones(3), 2, min_count=3), ValueError, "min_count must be from 1 to window, .* got 3"
            ),
            Refusal(Call(ones(3), 2, min_count=0), ValueError, "got 0"),
        ],
        kinks=[Edge(Call(f32([1, 2, NAN, NAN, 3]), 2, min_count=1, skipna=True), kink)],
    )


_GAP = Call(f32([1, 2, NAN, 8, 16]), 4, center=True, min_count=3, skipna=True)

SPECS = [
    _spec(pt.rolling_sum, False, [Edge(_GAP, f32([NAN, NAN, 11, 26, NAN]))], [3, 5, 0, 0, 5]),
    _spec(
        pt.rolling_mean,
        True,
        [
            Edge(_GAP, f32([NAN, NAN, 11 / 3, 26 / 3, NAN])),
            Edge(Call(np.full(40, 1e307), 30, min_count=1), np.full(40, 1e307)),
            Edge(Call(f32([3e38, 3e38]), 2), f32([NAN, 3e38])),
        ],
        [2, 4, 0, 0, 5],
    ),
]
