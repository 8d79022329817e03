"""Specs of the means and variances. The references use mpmath, which does not overflow."""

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


def _reduce(function: Callable[..., Pairs], axis: Any, keepdims: bool, x: Any, *beside: Any) -> Expected:
    found = by_slice(function, axis, x, *beside, reduces=True)
    return found if keepdims else Expected(*(np.squeeze(each, tuple(axes_in(x, axis))) for each in found))


def _weighted_mean(skipna: bool, values: list[float], weights: list[float]) -> Pairs:
    pairs = [(x, w) for x, w in zip(values, weights, strict=True) if not (skipna and math.isnan(x))]
    terms, total = [mpmath.mpf(x) * w for x, w in pairs], mpmath.fsum(w for _, w in pairs)
    if not total:
        return [(NAN, 0)]
    mean = mpmath.fsum(terms) / total
    # Both sums may cancel.
    return [
        (mean, (mpmath.fsum(map(abs, terms)) + mpmath.fsum(abs(mean * w) for _, w in pairs)) / abs(total))
    ]


def _spread(values: list[float], correction: float, skipna: bool) -> tuple[Any, Any, Any]:
    """Return the mean, the variance and the range of the values that take part."""
    values = [x for x in values if not (skipna and math.isnan(x))]
    if not values or not all(map(math.isfinite, values)):
        return NAN, NAN, NAN
    mean, freedom = mpmath.fsum(values) / len(values), len(values) - correction
    variance = mpmath.fsum((x - mean) ** 2 for x in values) / freedom if freedom > 0 else NAN
    return mean, variance, mpmath.mpf(max(values)) - min(values)


def _average(
    x: Any, axis: Any = None, weights: Any = None, keepdims: bool = False, skipna: bool = False
) -> Expected:
    if weights is not None and weights.ndim and weights.shape != x.shape:
        named = list(range(x.ndim)) if axis is None else [each % x.ndim for each in np.ravel(axis).tolist()]
        if weights.shape == tuple(x.shape[each] for each in named):
            weights = np.moveaxis(weights[(..., *[None] * (x.ndim - len(named)))], range(len(named)), named)
    return _reduce(partial(_weighted_mean, skipna), axis, keepdims, x, 1 if weights is None else weights)


def _moments(
    x: Any, axis: Any = None, correction: float = 0, keepdims: bool = False, skipna: bool = False
) -> tuple[Expected, Expected]:
    # The variance's error is relative to itself, however large the mean is.
    variance = _reduce(lambda values: [(_spread(values, correction, skipna)[1],) * 2], axis, keepdims, x)
    return _average(x, axis, None, keepdims, skipna), variance


def _standardize(x: Any, axis: Any = 0, correction: float = 0, skipna: bool = False) -> Expected:
    def one(values: list[float]) -> Pairs:
        mean, variance, reach = _spread(values, correction, skipna)
        if reach == 0:
            return [(x * 0, 0) for x in values]
        return [((x - mean) / mpmath.sqrt(variance), reach / mpmath.sqrt(variance)) for x in values]

    return by_slice(one, axis, x)


@st.composite
def _slices(draw: st.DrawFn, /, dtypes: st.SearchStrategy[str], **choices: list[Any]) -> Call:
    shape = draw(some.shapes())
    options = {name: draw(st.sampled_from(each)) for name, each in choices.items()}
    x = draw(some.arrays(dtypes, shape, extreme=True))
    return Call(x, axis=draw(some.axes_of(shape)), skipna=draw(st.booleans()), **options)


@st.composite
def _weighted(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    call = draw(_slices(dtypes, keepdims=[False, True]))
    (x,), axis = call.args, call.kwargs["axis"]
    if draw(st.booleans()):
        shapes = [(), x.shape, tuple(draw(st.sampled_from([1, size])) for size in x.shape)]
        if x.ndim and axis is not None:
            shapes.append(tuple(x.shape[each] for each in np.ravel(axis).tolist()))
        weights = draw(some.arrays(dtypes, draw(st.sampled_from(shapes[::-1])), extreme=True))
        call.kwargs["weights"] = np.asarray(np.nan_to_num(weights, posinf=0, neginf=0))
    return call


def _shift_moves_only_the_mean(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    mean, variance = run(pt.moments, *call.args, **call.kwargs)
    return run(pt.moments, shifted(*call.args), **call.kwargs), (mean + 3, variance)


def _only_the_ratios_of_weights_count(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    scaled = call.kwargs | {"weights": np.asarray(call.kwargs.get("weights", f32(1)) * np.float32(-4))}
    return run(pt.average, *call.args, **scaled), run(pt.average, *call.args, **call.kwargs)


_CORRECTIONS = [0, 1, 2.5]
_BAD_CORRECTIONS = [
    Refusal(Call(ones(3), correction=-1), ValueError, "correction must be finite and not negative"),
    Refusal(Call(ones(3), correction=None), TypeError, "correction must be a real number"),
]
_HALF = np.array([200, -200, 200, -200], "float16")
_GAPS = f32([[1, NAN, 3], [NAN, NAN, NAN]])

SPECS = [
    Spec(
        pt.moments,
        "real",
        partial(_slices, correction=_CORRECTIONS, keepdims=[False, True]),
        _moments,
        ulps=6,
        example=Call(sample(4, 5), 1),
        laws=[_shift_moves_only_the_mean],
        edges=[
            Edge(Call(_HALF), (np.array(0, "float16"), np.array(40000, "float16"))),
            Edge(Call(np.array([0, 255], "uint8")), (127.5, 127.5**2)),
            Edge(
                Call(f32([[3e38, 3e38], [1e19, -1e19], [3e38, -3e38], [2**24 - 2, 2**24], [INF, 1]]), 1),
                (f32([3e38, 0, 0, 2**24 - 1, INF]), f32([0, 1e38, INF, 1, NAN])),
            ),
            Edge(Call(np.array([2.0**509, -(2.0**509)] * 64)), (0.0, 2.0**1018)),
            Edge(Call(ones(2, 0), 1), (f32([NAN, NAN]), f32([NAN, NAN]))),
            Edge(Call(f32([5]), correction=1), (f32(5), f32(NAN))),
            Edge(Call(_GAPS, 1, 1, skipna=True), (f32([2, NAN]), f32([2, NAN]))),
        ],
        refusals=[*BAD_SLICES, *_BAD_CORRECTIONS],
        kinks=[
            Edge(Call(_GAPS, 1, skipna=True), [[-0.5, 0, 1.5], [0, 0, 0]]),
            Edge(Call(f32([3e38, 3e38])), [0.5, 0.5]),
            Edge(Call(f32([5]), correction=1), [1]),
        ],
    ),
    Spec(
        pt.average,
        "real",
        _weighted,
        _average,
        ulps=4,
        example=Call(sample(4, 5), 1, abs(sample(5))),
        laws=[_only_the_ratios_of_weights_count],
        edges=[
            Edge(Call(f32([[3e38, 3e38], [INF, 1], [INF, -INF]]), 1), f32([3e38, INF, NAN])),
            Edge(Call(np.full(40, 1e307), weights=np.full(40, 1e308)), 1e307),
            Edge(Call(f32([1e-30, 3e-30]), weights=f32([3e-30, 1e-30])), f32(1.5e-30)),
            Edge(Call(f32([1e-35, 3e-35]), weights=f32([3e-6, 1e-6])), f32(1.5e-35)),
            Edge(Call(np.full(4096, 60000, "float16")), np.array(60000, "float16")),
            Edge(Call(np.array([127, 126], "int8")), 126.5),
            Edge(Call(f32([1, 2]), weights=f32([1, -1])), f32(NAN)),
            Edge(Call(ones(2, 0), 1), f32([NAN, NAN])),
            Edge(Call(_GAPS, 1, f32([3, INF, 1]), skipna=True), f32([1.5, NAN])),
            Edge(Call(f32([[1, 2], [3, 4]]), 0, f32([1, 0])), f32([1, 2])),
        ],
        refusals=[
            *BAD_SLICES,
            Refusal(Call(ones(2, 3), 0, ones(3)), ValueError, r"weights is \(3,\).*x is \(2, 3\)"),
            Refusal(Call(ones(2, 1), 0, ones(2, 3)), ValueError, r"weights is \(2, 3\).*\(2, 1\)"),
        ],
        kinks=[
            Edge(Call(_GAPS, 1, f32([3, 5, 1]), skipna=True), [[0.75, 0, 0.25], [0, 0, 0]]),
            Edge(Call(f32([3e38, 3e38])), [0.5, 0.5]),
        ],
    ),
    Spec(
        pt.standardize,
        "real",
        partial(_slices, correction=_CORRECTIONS),
        _standardize,
        ulps=6,
        example=Call(sample(4, 5)),
        laws=[shift_changes_nothing(pt.standardize)],
        edges=[
            Edge(
                Call(f32([[3e38, -3e38], [1e-30, 2e-30], [2**24 - 1, 2**24], [INF, 1]]), 1),
                f32([[1, -1], [-1, 1], [-1, 1], [NAN, NAN]]),
            ),
            *(Edge(Call(np.full(7, 0.1, dtype)), np.zeros(7, dtype)) for dtype in ("float32", "float64")),
            Edge(Call(_HALF), _HALF / 200),
            Edge(Call(_GAPS, 1, skipna=True), f32([[-1, NAN, 1], [NAN, NAN, NAN]])),
            Edge(Call(ones(0, 2)), ones(0, 2)),
        ],
        refusals=[*BAD_SLICES, *_BAD_CORRECTIONS],
        kinks=[
            Edge(Call(f32([5, 5, 5])), [0, 0, 0]),
            Edge(Call(_GAPS, 1, skipna=True), [[0, 0, 0], [0, 0, 0]]),
        ],
    ),
]
