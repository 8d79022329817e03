"""Specs of the ops that work on whole slices. The references use mpmath, which does not overflow."""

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
from .building import (
    BAD_SLICES,
    INF,
    NAN,
    Pairs,
    axes_in,
    by_slice,
    f32,
    ones,
    sample,
    shift_changes_nothing,
    shifted,
)


def _log_total(values: list[float]) -> tuple[float, Any, Any]:
    """Return the maximum, the log of the sum of exponentials less it, and the magnitude of that."""
    top = NAN if any(map(math.isnan, values)) else max(values, default=-INF)
    if not math.isfinite(top):
        return top, 0, 0
    gaps = [mpmath.mpf(x) - top for x in sorted(values)[:-1] if x - top > -2000]
    rest = mpmath.fsum(map(mpmath.exp, gaps))
    # Rounding a gap changes its exponential in proportion to the gap.
    return (
        top,
        mpmath.log1p(rest),
        mpmath.log1p(rest) + mpmath.fsum(-gap * mpmath.exp(gap) for gap in gaps) / (1 + rest),
    )


def _logsumexp(x: Any, axis: Any = None, keepdims: bool = False) -> Expected:
    def one(values: list[float]) -> Pairs:
        top, rest, magnitude = _log_total(values)
        return [(top + rest, abs(top) + magnitude)]

    found = by_slice(one, axis, x, reduces=True)
    return found if keepdims else Expected(*(np.squeeze(each, tuple(axes_in(x, axis))) for each in found))


def _log_probabilities(values: list[float], mask: list[float]) -> Pairs:
    top, rest, magnitude = _log_total([x for x, kept in zip(values, mask, strict=True) if kept])
    gaps = [mpmath.mpf(x) - top if math.isfinite(top) else mpmath.nan for x in values]
    return [
        (gap - rest, abs(gap) + magnitude) if kept else (-INF, 0)
        for gap, kept in zip(gaps, mask, strict=True)
    ]


def _probabilities(values: list[float], mask: list[float]) -> Pairs:
    logs = _log_probabilities(values, mask)
    return [
        (0, 0) if log < -2000 else (mpmath.exp(log), mpmath.exp(log) * (1 + magnitude))
        for log, magnitude in logs
    ]


def _distribution(function: Callable[..., Pairs], x: Any, axis: Any = -1, where: Any = True) -> Expected:
    return by_slice(function, axis, x, where)


def _softmin(x: Any, *args: Any, **options: Any) -> Expected:
    return _distribution(_probabilities, np.asarray(-x), *args, **options)


def _beside_a_zero(values: list[float], mask: list[float]) -> Pairs:
    """torch has no quiet softmax. It is the softmax of one more score, 0, whose share is left out."""
    return _probabilities([*values, 0.0], [*mask, True])[:-1]


def _layer_norm(x: Any, weight: Any = None, bias: Any = None, axis: Any = -1, eps: float = 1e-5) -> Expected:
    def one(values: list[float], weights: list[float], biases: list[float]) -> Pairs:
        if not values or not all(map(math.isfinite, values)):
            return [(NAN, 0)] * len(values)
        mean = mpmath.fsum(values) / len(values)
        deviation = mpmath.sqrt(mpmath.fsum((x - mean) ** 2 for x in values) / len(values) + eps)
        if not deviation:
            return [(NAN, 0)] * len(values)
        # Errors scale with the range of the slice, not with its mean.
        reach = (mpmath.mpf(max(values)) - min(values)) / deviation
        return [
            ((x - mean) / deviation * w + b, reach * abs(w) + abs(b))
            for x, w, b in zip(values, weights, biases, strict=True)
        ]

    laid = [size if each in axes_in(x, axis) else 1 for each, size in enumerate(x.shape)]
    return by_slice(
        one, axis, x, 1 if weight is None else weight.reshape(laid), 0 if bias is None else bias.reshape(laid)
    )


@st.composite
def _slices(draw: st.DrawFn, dtypes: st.SearchStrategy[str], option: str) -> Call:
    shape = draw(some.shapes())
    x, axis = draw(some.arrays(dtypes, shape, extreme=True)), draw(some.axes_of(shape))
    options: dict[str, Any] = {}
    if option == "keepdims":
        options[option] = draw(st.booleans())
    elif option == "where" and draw(st.booleans()):
        options[option] = draw(some.arrays(st.just("bool"), draw(some.broadcastable_to(shape))))
    elif option == "eps":
        options[option] = draw(st.sampled_from([1e-5, 0.1, 0]))
        for name in draw(st.sampled_from([(), ("weight", "bias"), ("weight",), ("bias",)])):
            values = draw(some.arrays(dtypes, tuple(shape[each] for each in axes_in(x, axis))))
            options[name] = np.asarray(np.nan_to_num(values, posinf=1, neginf=-1))
    return Call(x, axis=axis, **options)


def _shift_passes_through(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    return run(pt.logsumexp, shifted(*call.args), **call.kwargs), run(
        pt.logsumexp, *call.args, **call.kwargs
    ) + 3


def _log_of_softmax(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    return np.exp(run(pt.nn.log_softmax, *call.args, **call.kwargs)), run(
        pt.nn.softmax, *call.args, **call.kwargs
    )


def _proportional_to_softmax(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    quiet = run(pt.nn.quiet_softmax, *call.args, **call.kwargs)
    total = quiet.sum(tuple(axes_in(quiet, call.kwargs["axis"])), keepdims=True)
    return quiet, run(pt.nn.softmax, *call.args, **call.kwargs) * total


_BAD_MASKS = [
    Refusal(Call(ones(3), where=ones(3)), TypeError, "where must be boolean, got float32"),
    Refusal(Call(ones(3), where=np.ones((2, 3), bool)), ValueError, r"where is \(2, 3\).*\(3,\)"),
]
_MASKED = Call(f32([[NAN, 1, 1], [5, 6, INF]]), where=np.asarray([[0, 1, 1], [0, 0, 0]], bool))
_LN2 = math.log(2)

SPECS = [
    Spec(
        pt.logsumexp,
        "real",
        partial(_slices, option="keepdims"),
        _logsumexp,
        ulps=6,
        example=Call(sample(4, 5), 1),
        laws=[_shift_passes_through],
        edges=[
            Edge(Call(ones(2, 0), 1), f32([-INF, -INF])),
            Edge(
                Call(f32([[-INF, -INF], [INF, 0], [INF, NAN], [3e38, 3e38]]), 1), f32([-INF, INF, NAN, 3e38])
            ),
            Edge(Call(f32([0, -20])), f32(math.exp(-20))),
        ],
        refusals=BAD_SLICES,
        kinks=[Edge(Call(f32([[-INF, -INF], [1e30, 1e30], [0, -INF]]), 1), [[0, 0], [1, 1], [3, 0]])],
    ),
    Spec(
        pt.nn.softmax,
        "real",
        partial(_slices, option="where"),
        partial(_distribution, _probabilities),
        ulps=6,
        example=Call(sample(4, 5)),
        laws=[shift_changes_nothing(pt.nn.softmax)],
        edges=[
            Edge(Call(np.array([0, 1], "uint8")), [1 / (1 + math.e), 1 / (1 + 1 / math.e)]),
            Edge(Call(ones(2, 0), 1), ones(2, 0)),
            Edge(Call(f32([[-INF, -INF], [3e38, -3e38], [0, -INF]])), f32([[NAN, NAN], [1, 0], [1, 0]])),
            Edge(_MASKED, f32([[0, 0.5, 0.5], [0, 0, 0]])),
            Edge(Call(np.zeros((4096, 1), np.float16), 0), np.full((4096, 1), 2**-12, np.float16)),
        ],
        refusals=[*BAD_SLICES, *_BAD_MASKS],
        kinks=[Edge(_MASKED, [[0, -0.25, 0.25], [0, 0, 0]]), Edge(Call(f32([0, -INF])), [0, 0])],
    ),
    Spec(
        pt.nn.log_softmax,
        "real",
        partial(_slices, option="where"),
        partial(_distribution, _log_probabilities),
        ulps=6,
        example=Call(sample(4, 5)),
        laws=[shift_changes_nothing(pt.nn.log_softmax), _log_of_softmax],
        edges=[
            Edge(Call(f32([0, -20])), f32([-math.exp(-20), -20])),
            Edge(Call(f32([3e38, 3e38])), f32([-_LN2, -_LN2])),
            Edge(_MASKED, f32([[-INF, -_LN2, -_LN2], [-INF, -INF, -INF]])),
        ],
        refusals=[*BAD_SLICES, *_BAD_MASKS],
        kinks=[Edge(_MASKED, [[0, -0.5, 0.5], [0, 0, 0]]), Edge(Call(f32([3e38, 3e38])), [-0.5, 0.5])],
    ),
    Spec(
        pt.nn.softmin,
        "real",
        partial(_slices, option="where"),
        _softmin,
        ulps=6,
        example=Call(sample(4, 5)),
        laws=[shift_changes_nothing(pt.nn.softmin)],
        edges=[
            Edge(Call(np.array([1, 0], "uint8")), [1 / (1 + math.e), 1 / (1 + 1 / math.e)]),
            Edge(Call(f32([[INF, INF], [-3e38, 3e38], [0, INF]])), f32([[NAN, NAN], [1, 0], [1, 0]])),
            Edge(_MASKED, f32([[0, 0.5, 0.5], [0, 0, 0]])),
        ],
        refusals=[*BAD_SLICES, *_BAD_MASKS],
        kinks=[Edge(_MASKED, [[0, 0.25, -0.25], [0, 0, 0]])],
    ),
    Spec(
        pt.nn.quiet_softmax,
        "real",
        partial(_slices, option="where"),
        partial(_distribution, _beside_a_zero),
        ulps=6,
        example=Call(sample(4, 5)),
        laws=[_proportional_to_softmax],
        edges=[
            Edge(
                Call(f32([[-INF, -INF], [3e38, 3e38], [0, -INF], [-3e38, -3e38], [INF, 0]])),
                f32([[0, 0], [0.5, 0.5], [0.5, 0], [0, 0], [NAN, NAN]]),
            ),
            Edge(Call(ones(2, 0), 1), ones(2, 0)),
            Edge(_MASKED, f32([[0, 1, 1], [0, 0, 0]]) / np.float32(2 + 1 / math.e)),
        ],
        refusals=[*BAD_SLICES, *_BAD_MASKS],
        kinks=[Edge(Call(f32([[0, -INF], [-INF, -INF]])), [[0.25, 0], [0, 0]])],
    ),
    Spec(
        pt.nn.layer_norm,
        "real",
        partial(_slices, option="eps"),
        _layer_norm,
        ulps=6,
        example=Call(sample(4, 5), sample(5), sample(1, 5)[0]),
        laws=[shift_changes_nothing(pt.nn.layer_norm)],
        edges=[
            Edge(
                Call(f32([[3e38, -3e38], [3e38, 3e38], [1e8, 1e8 + 1024]])), f32([[1, -1], [0, 0], [-1, 1]])
            ),
            Edge(Call(f32([1e-30, -1e-30]), eps=0), f32([1, -1])),
            Edge(Call(np.array([200, -200, 200, -200], "float16")), np.array([1, -1, 1, -1], "float16")),
        ],
        refusals=[
            *BAD_SLICES,
            Refusal(
                Call(ones(3, 2), ones(3)),
                ValueError,
                r"weight is \(3,\), but the normalised axes of x are \(2,\)",
            ),
            Refusal(Call(ones(3), eps=-1), ValueError, "eps must be finite and not negative"),
            Refusal(Call(ones(3), eps=None), TypeError, "eps must be a real number"),
        ],
        kinks=[Edge(Call(f32([[5, 5], [3e38, -3e38]]), eps=0.25), [[-1, 1], [0, 0]])],
    ),
]
