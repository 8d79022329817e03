"""Specs of quantiles, histograms and covariances."""

import itertools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
from hypothesis import strategies as st

import portensor as pt

from .. import strategies as some
from ..spec import Call, Edge, Expected, Refusal, Result, Spec, Typed
from .building import (
    BAD_SLICES,
    INF,
    NAN,
    Pairs,
    axes_in,
    by_slice,
    f32,
    moderate,
    ones,
    sample,
    shifted,
)


@st.composite
def _quantile_calls(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    shape, method = (
        draw(some.shapes()),
        draw(st.sampled_from(["linear"] * 3 + ["lower", "higher", "midpoint", "nearest"])),
    )
    # A method that jumps gets fractions whose positions are exact in any precision.
    fraction = st.sampled_from([0.25, 0.5, 0, 1, 0.875, *[0.3, 0.99] * (method == "linear")])
    pair = st.tuples(fraction, fraction)
    q = draw(st.one_of(fraction, st.lists(fraction, max_size=5), st.tuples(pair, pair)))
    options = {"keepdims": draw(st.booleans()), "skipna": draw(st.booleans()), "method": method}
    return Call(draw(some.arrays(dtypes, shape, extreme=True)), q, draw(some.axes_of(shape)), **options)


def _quantile_of(values: list[float], q: float, skipna: bool, method: str) -> Pairs:
    present = sorted(value for value in values if value == value)
    if not present or (len(present) < len(values) and not skipna):
        return [(NAN, 0)]
    position = Fraction(q * (len(present) - 1))
    roundings: dict[str, Any] = {"lower": math.floor, "higher": math.ceil, "nearest": round}
    if rounding := roundings.get(method):
        return [(present[rounding(position)], 0)]
    low, high = present[math.floor(position)], present[math.ceil(position)]
    if INF in (abs(low), abs(high)):
        return [(low + high, 0)]
    share = position % 1 if method == "linear" else Fraction(1, 2)
    gap = Fraction(high) - Fraction(low)
    # A device without float64 rounds the position.
    return [
        (
            Fraction(low) + gap * share,
            max(abs(low), abs(high)) + float(min(gap * position, Fraction(10**308))),
        )
    ]


def _quantiles(
    x: Any, q: Any, axis: Any = None, keepdims: bool = False, skipna: bool = False, method: str = "linear"
) -> Expected:
    axes = axes_in(x, axis)
    shape = [1 if each in axes else n for each, n in enumerate(x.shape) if keepdims or each not in axes]
    found = [
        by_slice(lambda values, q=each: _quantile_of(values, q, skipna, method), axis, x, reduces=True)
        for each in np.ravel(q).tolist()
    ]
    return Expected(*(np.reshape([each[part] for each in found], (*np.shape(q), *shape)) for part in (0, 1)))


def _shift_moves_quantiles(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    x, *rest = call.args
    return run(pt.quantile, shifted(x), *rest, **call.kwargs), run(pt.quantile, x, *rest, **call.kwargs) + 3


def _median_is_the_middle(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    x, _, axis = call.args
    return run(pt.quantile, x, 0.5, axis), run(pt.median, x, axis)


@st.composite
def _histogram_calls(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    """Even edges are multiples of a power of two, so that they are the same in every precision."""
    shape = draw(some.shapes())
    x, options = draw(moderate(dtypes, shape)), {}
    x = np.asarray(np.round(x)) if x.dtype.kind == "f" and draw(st.booleans()) else x
    if x.dtype.kind == "f" and draw(st.booleans()):
        options["weights"] = draw(moderate(st.just(x.dtype.name), shape, finite=True))
    if draw(st.booleans()):
        return Call(x, sorted(draw(st.lists(st.integers(-9, 9), min_size=2, max_size=9))), **options)
    bins, bounds = draw(st.sampled_from([(4, (-2, 2)), (1, (0, 0)), (64, (-8.0, 8)), (3, (0.5, 2))]))
    return Call(x, bins, bounds, **options)


def _histogram(x: Any, bins: Any, range: Any = None, weights: Any = None) -> tuple[Result, Result]:
    if isinstance(bins, int):
        low, high = range or ((x.min(), x.max()) if x.size else (0, 1))
        bins = np.linspace(low - (low == high) / 2, high + (low == high) / 2, bins + 1)
    edges = Typed(np.asarray(bins), "integer") if isinstance(bins, list) else Expected(bins, max(abs(bins)))
    terms = np.ones(x.shape, int) if weights is None else weights
    chosen = [
        terms[np.asarray((x >= low) & ((x <= high) if place == len(bins) - 2 else (x < high)), bool)].tolist()
        for place, (low, high) in enumerate(itertools.pairwise(bins))
    ]
    if weights is None:
        return Typed(np.asarray(list(map(len, chosen))), "integer"), edges
    sizes = [math.fsum(map(abs, each)) * math.sqrt(len(each)) for each in chosen]
    return Expected(np.asarray(list(map(math.fsum, chosen))), np.asarray(sizes)), edges


def _its_own_range_holds_every_value(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    return run(pt.histogram, call.args[0], 7)[0].sum(), call.args[0].size


@st.composite
def _cov_calls(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    count, rowvar = draw(st.one_of(st.integers(2, 70), some.SIZES)), draw(st.booleans())

    def variables() -> Any:
        shape = draw(st.sampled_from([(3, count), (count,), (1, count), (5, count)]))
        x = draw(moderate(dtypes, shape if rowvar else shape[::-1], finite=True))
        return x + x.dtype.type(1000) if x.dtype.kind == "f" and draw(st.booleans()) else x

    options: dict[str, Any] = {
        "rowvar": rowvar,
        "bias": draw(st.booleans()),
        "ddof": draw(st.sampled_from([None, None, 2])),
    }
    weights: dict[str, Any] = {"fweights": [3, 4, 7], "aweights": [0.5, 1, 0.75]}
    for name, choices in weights.items():
        if count > 5 and draw(st.booleans()):
            options[name] = [choices[place * place % 3] for place in range(count)]
    return Call(*[variables() for _ in range(draw(st.integers(1, 2)))], **options)


def _cov(
    x: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: Any = None, **weights: Any
) -> Expected:
    rows = np.concatenate(
        [each[None] if each.ndim == 1 else each if rowvar else each.T for each in (x, y) if each is not None]
    )
    lost, shape = int(not bias) if ddof is None else ddof, (len(rows),) * 2 if len(rows) > 1 else ()
    if rows.shape[1] <= lost:
        return Expected(np.full(shape, NAN), 0)
    value = np.cov(rows - rows[:, :1], ddof=lost, **weights).reshape(len(rows), -1)
    deviations = np.sqrt(abs(np.diagonal(value)))
    sizes = np.outer(deviations, deviations) * (1 + math.sqrt(rows.shape[1]) / 2)
    return Expected(value.reshape(shape), sizes.reshape(shape))


def _shift_keeps_covariances(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    return run(pt.cov, *map(shifted, call.args), **call.kwargs), run(pt.cov, *call.args, **call.kwargs)


SPECS = [
    Spec(
        pt.quantile,
        "real",
        _quantile_calls,
        _quantiles,
        ulps=3,
        example=Call(sample(4, 6), 0.3, 1),
        laws=[_shift_moves_quantiles, _median_is_the_middle],
        edges=[
            Edge(Call(f32([4, 1, 2]), [0, 0.25, 1]), f32([1, 1.5, 4])),
            Edge(
                Call(f32([[1, INF], [-INF, 1], [INF, INF], [-INF, INF]]), 0.75, 1), f32([INF, -INF, INF, NAN])
            ),
            Edge(Call(f32([1, 2, INF]), 0.5), f32(2)),
            Edge(Call(f32([-3e38, 3e38]), 0.75), f32(1.5e38)),
            Edge(Call(f32([[1, -NAN, 3], [NAN] * 3]), 0.25, 1, skipna=True), f32([1.5, NAN])),
            Edge(Call(f32([1, NAN, 3]), 0), f32(NAN)),
            Edge(Call(np.array([255, 0], "uint8"), 0.5), 127.5),
            Edge(Call(ones(2, 0), [0.5], 1), f32([[NAN, NAN]])),
        ],
        refusals=[
            *[Refusal(Call(*call.args, 0.5, **call.kwargs), error, text) for call, error, text in BAD_SLICES],
            Refusal(Call(ones(3), [0.5, 50]), ValueError, "q must be from 0 to 1, got 50"),
            Refusal(Call(ones(3), NAN), ValueError, "q must be from 0 to 1, got nan"),
            Refusal(Call(ones(3), "half"), TypeError, "q must be a real number"),
            Refusal(Call(ones(3), 0.5, method="cubic"), ValueError, "method must be one of .*'cubic'"),
        ],
        kinks=[
            Edge(Call(f32([5, 1, 5, 9, 0]), 0.5), [0.5, 0, 0.5, 0, 0]),
            Edge(Call(f32([[1, NAN, 3], [NAN] * 3]), 0.25, 1, skipna=True), [[0.75, 0, 0.25], [0, 0, 0]]),
            Edge(Call(f32([1, 2, INF]), 0.5), [0, 1, 0]),
        ],
    ),
    Spec(
        pt.histogram,
        "real",
        _histogram_calls,
        _histogram,
        ulps=2,
        example=Call(sample(4, 7), 5),
        laws=[_its_own_range_holds_every_value],
        edges=[
            Edge(Call(f32([0, 1, 2, 2, NAN, INF, -1]), 2, (0, 2)), ([1, 3], f32([0, 1, 2]))),
            Edge(Call(f32([3, 3]), 2), ([0, 2], f32([2.5, 3, 3.5]))),
            Edge(Call(f32([-3e38, 1, 3e38]), 2), ([1, 2], f32([-3e38, 0, 3e38]))),
            Edge(Call(ones(0), 2), ([0, 0], f32([0, 0.5, 1]))),
            Edge(Call(f32([-INF, 0, 1, INF]), f32([-INF, 1, 1, INF])), ([2, 0, 2], f32([-INF, 1, 1, INF]))),
            Edge(Call(f32([0, 5]), f32([0, 1]), weights=f32([2, NAN])), (f32([2]), f32([0, 1]))),
        ],
        refusals=[
            Refusal(Call(np.ones(3, "complex64")), TypeError, "expected real input"),
            Refusal(Call(ones(3), 0), ValueError, "bins must be at least 1, got 0"),
            Refusal(Call(ones(3), "auto"), TypeError, "bins must be an integer, got 'auto'"),
            Refusal(Call(ones(3), [0, 2, 1]), ValueError, "edges in bins must be in order"),
            Refusal(Call(ones(3), [1]), ValueError, r"two edges or more, but is \(1,\)"),
            Refusal(Call(ones(3), 2, (1, 0)), ValueError, "range must be finite and in order"),
            Refusal(Call(ones(3), 2, 1), TypeError, "range must be a pair"),
            Refusal(Call(ones(3), weights=ones(2)), ValueError, r"weights is \(2,\).*\(3,\)"),
        ],
    ),
    Spec(
        pt.cov,
        "floating",
        _cov_calls,
        _cov,
        ulps=4,
        example=Call(sample(4, 9)),
        laws=[_shift_keeps_covariances],
        edges=[
            Edge(Call(f32([2**24 - 1, 2**24])), f32(0.5)),
            Edge(Call(f32([3e38] * 7)), f32(0)),
            Edge(Call(f32([1e19, -1e19] * 8), bias=True), f32(1e38)),
            Edge(Call(f32([[1, 2], [NAN, 1]])), f32([[0.5, NAN], [NAN, NAN]])),
            Edge(Call(f32([5])), f32(NAN)),
            Edge(Call(f32([1, 3, 1e30]), fweights=[1, 1, 0]), f32(2)),
        ],
        refusals=[
            Refusal(Call(ones(2, 2, 2)), ValueError, r"x must be a vector or a matrix, but is \(2, 2, 2\)"),
            Refusal(Call(ones(2, 3), ones(4)), ValueError, "x has 3 observations, but y has 4"),
            Refusal(Call(ones(3), ddof=-1), ValueError, "ddof must be finite and not negative"),
            Refusal(Call(ones(3), fweights=[1, 1]), ValueError, r"fweights is \(2,\), but there are 3"),
            Refusal(
                Call(ones(2), fweights=[1, 0.5]), ValueError, "fweights must not be negative, or fractions"
            ),
            Refusal(Call(ones(2), aweights=[1, -1]), ValueError, "aweights must not be negative"),
        ],
    ),
]
