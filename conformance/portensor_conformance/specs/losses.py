"""Specs of the losses.

The terms are torch's, and are reduced here so that their magnitudes are too. Where a factor of 0 meets an
infinity torch gives NaN and we give 0, so fixed edges cover infinities, and the drawn calls only NaN.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from hypothesis import strategies as st

import portensor as pt

from .. import strategies as some
from ..spec import Call, Edge, Expected, Law, Refusal, Spec
from .building import INF, NAN, by_torch, f32, i32, moderate, ones, put, sample

Function = Callable[..., Any]
_REDUCTIONS = ("mean", "none", "sum")
_LN2 = math.log(2)


def _reduced(terms: Any, sizes: Any, reduction: str, shares: Any = None) -> Expected:
    if reduction == "none":
        return Expected(terms, sizes)
    count = {"sum": 1, "batchmean": (*terms.shape, 1)[0]}.get(reduction, terms.size)
    if reduction == "mean" and shares is not None:
        if not (count := np.sum(shares)):
            return Expected(np.zeros(()), 0)
        sizes = sizes * np.sum(abs(shares)) / abs(count)
    return Expected(np.sum(terms) / count, np.sum(sizes) / abs(count))


def _by_class(
    name: str,
    x: Any,
    target: Any,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    axis: int | None = None,
    **smoothing: float,
) -> Expected:
    axis = min(1, x.ndim - 1) if axis is None else axis
    classes, shape, soft = x.shape[axis], put(x.shape, axis), target.ndim == x.ndim
    weight = np.ones(classes) if weight is None else weight
    rows = np.moveaxis(x, axis, -1).reshape(-1, classes)
    flat = np.moveaxis(target, axis, -1).reshape(-1, classes) if soft else target.ravel().astype(np.int64)
    rows = np.where(np.isneginf(rows) & (flat == 0), -1e300, rows) if soft else rows

    def terms(rows: Any, flat: Any, weight: Any) -> Any:
        found = by_torch(name, rows, flat, weight, ignore_index=ignore_index, reduction="none", **smoothing)
        return found.reshape(shape)

    if name == "nll_loss":
        sizes = abs(terms(rows, flat, weight))
    else:
        # torch takes log(1 + rest), so its own error is that of a loss of 1. Edges hold us to more.
        sizes = terms(rows, abs(flat) if soft else flat, abs(weight))
        sizes = sizes + np.max(abs(weight)) * (abs(flat).sum(1).reshape(shape) + 1 if soft else 1)
    shares = None if soft else weight[flat[flat != ignore_index]]
    return _reduced(terms(rows, flat, weight), sizes, reduction, shares)


def _binary(x: Any, target: Any, weight: Any = 1, reduction: str = "mean", pos_weight: Any = 1) -> Expected:
    """torch's function adds ``x`` to ``-logsigmoid(x)``, which cancels. Its logsigmoid is accurate."""
    positive = -weight * pos_weight * target * by_torch("logsigmoid", x)
    negative = -weight * (1 - target) * by_torch("logsigmoid", np.asarray(-x))
    return _reduced(np.asarray(positive + negative), abs(positive) + abs(negative), reduction)


def _of_chances(x: Any, target: Any, weight: Any = 1, reduction: str = "mean") -> Expected:
    """torch refuses a target outside 0 to 1, where finite differences may go. The loss is linear in it."""
    inside = np.where((x >= 0) & (x <= 1), x, 0.5)
    if_false, if_true = (
        np.where(
            x == inside,
            by_torch("binary_cross_entropy", inside, np.full(x.shape, t * 1.0), reduction="none"),
            NAN,
        )
        for t in (0, 1)
    )
    positive, negative = weight * target * if_true, weight * (1 - target) * if_false
    return _reduced(np.asarray(positive + negative), abs(positive) + abs(negative), reduction)


def _of_errors(
    name: str, x: Any, target: Any, reduction: str = "mean", weight: Any = None, **delta: float
) -> Expected:
    terms = by_torch(name, x, np.broadcast_to(target, x.shape), reduction="none", **delta)
    shares = None if weight is None or delta else np.broadcast_to(weight, x.shape)
    terms = np.asarray(terms if weight is None else terms * weight)
    return _reduced(terms, abs(terms), reduction, shares)


def _kl_div(x: Any, target: Any, reduction: str = "mean", log_target: bool = False) -> Expected:
    terms = by_torch("kl_div", x, np.broadcast_to(target, x.shape), reduction="none", log_target=log_target)
    chances, logs = (np.exp(target), target) if log_target else (target, np.log(target + (target == 0)))
    return _reduced(terms, chances * (abs(logs) + abs(x)), reduction)


@st.composite
def _scores(draw: st.DrawFn, dtypes: st.SearchStrategy[str], shape: tuple[int, ...]) -> Any:
    x = draw(moderate(dtypes, shape))
    return np.asarray(np.nan_to_num(x, nan=NAN, posinf=1, neginf=-1))


@st.composite
def _weights(draw: st.DrawFn, dtypes: st.SearchStrategy[str], shape: tuple[int, ...]) -> Any:
    x = draw(moderate(dtypes, shape, finite=True))
    return np.asarray(abs(x), x.dtype)


@st.composite
def _chances(draw: st.DrawFn, dtypes: st.SearchStrategy[str], shape: tuple[int, ...]) -> Any:
    x = draw(_weights(dtypes, shape))
    return np.asarray(np.minimum(x, 1), x.dtype)


@st.composite
def _classified(draw: st.DrawFn, dtypes: st.SearchStrategy[str], logits: bool) -> Call:
    shape = draw(some.shapes(1))
    axis = draw(st.none() | some.axis_of(shape))
    along = min(1, len(shape) - 1) if axis is None else axis
    shape = put(shape, along, classes := max(shape[along], 1))
    x = draw(_scores(dtypes, shape))
    options: dict[str, Any] = {"reduction": draw(st.sampled_from(_REDUCTIONS)), "axis": axis}
    if draw(st.booleans()):
        options["weight"] = draw(_weights(dtypes, (classes,)))
    if logits:
        options["label_smoothing"] = draw(st.sampled_from([0, 0, 0.1, 1]))
    # Probabilities stand in the place of the indices, which is left out of promotion, so they get x's dtype.
    if logits and x.dtype.kind == "f" and draw(st.booleans()):
        return Call(x, draw(_chances(st.just(x.dtype.name), shape)), **options)
    target = draw(some.indices(put(shape, along), classes, negative=False))
    ignored = draw(st.sampled_from([-100, 0, 100]))
    if ignored >= 0 or target.dtype.kind == "i":
        target.flat[draw(st.integers(0, 2)) :: 3] = ignored
    return Call(x, target, ignore_index=ignored, **options)


@st.composite
def _pairs(
    draw: st.DrawFn,
    /,
    dtypes: st.SearchStrategy[str],
    targets: Function = _scores,
    weights: Sequence[str] = ("weight",),
    reductions: Sequence[str] = _REDUCTIONS,
    **choices: list[Any],
) -> Call:
    shape = draw(some.shapes())
    options = {
        name: draw(st.sampled_from(each)) for name, each in {"reduction": reductions, **choices}.items()
    }
    for name in weights:
        if draw(st.booleans()):
            options[name] = draw(_weights(dtypes, draw(some.broadcastable_to(shape))))
    return Call(
        draw(_scores(dtypes, shape)), draw(targets(dtypes, draw(some.broadcastable_to(shape)))), **options
    )


@st.composite
def _predicted(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    """Floats stay away from 0 and 1, where the loss is too steep for finite differences."""
    call = draw(_pairs(dtypes, _chances))
    x, target = call.args
    chances = 0.5 + 0.4 * np.sin(x.real.astype(float)) if x.dtype.kind not in "biu" else x != 0
    return Call(np.asarray(chances, x.dtype), target, **call.kwargs)


def _divergences(dtypes: st.SearchStrategy[str]) -> st.SearchStrategy[Call]:
    calls = partial(_pairs, dtypes, weights=(), reductions=("batchmean", *_REDUCTIONS))
    return calls(_scores, log_target=[True]) | calls(_chances, log_target=[False])


def _sum_adds_the_terms(op: Function) -> Law:
    def sum_adds_the_terms(run: Function, call: Call) -> tuple[Any, Any]:
        total, terms = (run(op, *call.args, **call.kwargs | {"reduction": how}) for how in ("sum", "none"))
        scale = 1 + np.nansum(abs(terms))
        return total / scale, terms.sum(dtype=float) / scale

    return sum_adds_the_terms


def _nll_of_log_softmax(run: Function, call: Call) -> tuple[Any, Any]:
    (x, target), options = call.args, call.kwargs | {"reduction": "none"}
    logs = run(pt.nn.log_softmax, x, min(1, x.ndim - 1) if options["axis"] is None else options["axis"])
    return run(pt.nn.nll_loss, logs, target, **options), run(pt.nn.cross_entropy, x, target, **options)


def _each(*args: Any, **kwargs: Any) -> Call:
    return Call(*args, **kwargs, reduction="none")


_BAD_LABELS = [
    Refusal(Call(ones(2, 3), i32([0, 3])), IndexError, r"index 3 is out of range for range\(3\)"),
    Refusal(Call(ones(2, 3), i32([0, -1])), IndexError, "index -1 is out of range"),
    Refusal(Call(ones(1, 3), np.array([156], "uint8")), IndexError, "index 156 is out of range"),
    Refusal(Call(ones(2, 3), ones(2)), TypeError, "target must hold integers, got float32"),
    Refusal(Call(ones(2, 3), i32([0, 1, 2])), ValueError, r"target is \(3,\), but class ids must be \(2,\)"),
    Refusal(Call(ones(2, 3), i32([0, 1]), ones(2)), ValueError, r"weight is \(2,\), but there are 3 classes"),
    Refusal(Call(ones(2, 3), i32([0, 1]), axis=2), ValueError, "axis 2 is out of range"),
    Refusal(Call(ones(2, 3), i32([0, 1]), ignore_index=None), TypeError, "ignore_index must be an integer"),
    Refusal(Call(ones(2, 3), i32([0, 1]), reduction="all"), ValueError, "reduction must be 'none', 'mean'"),
    Refusal(Call(ones(), i32(0)), ValueError, "needs an axis of classes"),
]
_BAD_PAIRS = [
    Refusal(
        Call(ones(3, 1), ones(3)), ValueError, r"target is \(3,\), which does not broadcast to.*\(3, 1\)"
    ),
    Refusal(Call(ones(3), ones(3), reduction="all"), ValueError, "reduction must be .*'sum', got 'all'"),
    Refusal(Call(ones(1), np.ones(1, "complex64")), TypeError, "expected real input"),
]
_BAD_WEIGHTED = [
    *_BAD_PAIRS,
    Refusal(Call(ones(3), ones(3), weight=ones(2)), ValueError, r"weight is \(2,\)"),
]
_SPOILT = f32([[NAN, INF], [0, 0], [-INF, -INF]]), i32([-100, 1, -100])
_ALL_IGNORED = Call(_SPOILT[0], i32([-100] * 3))
_NO_LABELS = [Edge(_ALL_IGNORED, f32(0)), Edge(Call(ones(0, 3), i32([])), f32(0))]
_LABELLED = _each(sample(4, 5), i32([1, 4, -100, 0]), abs(sample(5)))
_PAIR = _each(sample(4, 5), sample(5, 4).T)

SPECS = [
    Spec(
        pt.nn.cross_entropy,
        "real",
        partial(_classified, logits=True),
        partial(_by_class, "cross_entropy"),
        ulps=6,
        example=_LABELLED,
        laws=[_sum_adds_the_terms(pt.nn.cross_entropy)],
        edges=[
            *_NO_LABELS,
            *(Edge(Call(*_SPOILT, label_smoothing=share), f32(_LN2)) for share in (0, 0.1)),
            Edge(
                _each(f32([[20, 0], [3e38, 3e38], [0, -INF], [-INF, 0], [INF, 0]]), i32([0] * 5)),
                f32([math.exp(-20), _LN2, 0, INF, NAN]),
            ),
            Edge(Call(f32([[3e38, 0]] * 2), i32([1, 1])), f32(3e38)),
            Edge(Call(f32([0, 0, -INF]), f32([0.5, 0.5, 0])), f32(_LN2)),
            Edge(Call(f32([[0, -INF]]), i32([1]), f32([1, 0])), f32(0)),
        ],
        refusals=[
            *_BAD_LABELS,
            Refusal(Call(ones(2, 3), ones(2, 1)), ValueError, "probabilities need the shape of logits"),
            Refusal(Call(ones(3), ones(3), ignore_index=0), ValueError, "target holds probabilities"),
            Refusal(
                Call(ones(3), i32(0), label_smoothing=2), ValueError, "label_smoothing must be from 0 to 1"
            ),
        ],
        kinks=[
            Edge(_ALL_IGNORED, np.zeros((3, 2))),
            Edge(Call(*_SPOILT), [[0, 0], [0.5, -0.5], [0, 0]]),
            Edge(Call(*_SPOILT, label_smoothing=0.5), [[0, 0], [0.25, -0.25], [0, 0]]),
            Edge(Call(f32([3e38, 3e38, -INF]), i32(0)), [-0.5, 0.5, 0]),
            Edge(Call(f32([0, 0, -INF]), f32([1, 0, 0])), [-0.5, 0.5, 0]),
        ],
        indices=1,
    ),
    Spec(
        pt.nn.nll_loss,
        "real",
        partial(_classified, logits=False),
        partial(_by_class, "nll_loss"),
        ulps=4,
        example=_LABELLED,
        laws=[_nll_of_log_softmax],
        edges=[
            *_NO_LABELS,
            Edge(_each(*_SPOILT), f32([0, 0, 0])),
            Edge(_each(f32([[NAN, -2], [-INF, 0]]), i32([1, 0])), f32([2, INF])),
        ],
        refusals=_BAD_LABELS,
        kinks=[Edge(_ALL_IGNORED, np.zeros((3, 2))), Edge(Call(*_SPOILT), [[0, 0], [0, -1], [0, 0]])],
        indices=1,
    ),
    Spec(
        pt.nn.binary_cross_entropy_with_logits,
        "real",
        partial(_pairs, targets=_chances, weights=("weight", "pos_weight")),
        _binary,
        ulps=6,
        example=_each(sample(4, 5), abs(sample(5, 4).T) / 2, pos_weight=abs(sample(5))),
        laws=[_sum_adds_the_terms(pt.nn.binary_cross_entropy_with_logits)],
        edges=[
            Edge(
                _each(f32([INF, -INF, INF, -INF, -3e38, -50, 50, NAN]), f32([1, 0, 0, 1, 1, 0, 1, 0])),
                f32([0, 0, INF, INF, 3e38, math.exp(-50), math.exp(-50), NAN]),
            )
        ],
        refusals=[
            *_BAD_WEIGHTED,
            Refusal(Call(ones(3), ones(3), pos_weight=ones(2)), ValueError, r"pos_weight is \(2,\)"),
        ],
        kinks=[Edge(_each(f32([0, 0, INF, -INF, 1e37]), f32([0, 1, 1, 0, 0])), [0.5, -1, 0, 0, 5])],
    ),
    Spec(
        pt.nn.mse_loss,
        "real",
        _pairs,
        partial(_of_errors, "mse_loss"),
        ulps=4,
        example=_PAIR,
        laws=[_sum_adds_the_terms(pt.nn.mse_loss)],
        edges=[
            Edge(Call(f32([2.0**63] * 8), f32(0)), f32(2.0**126)),
            Edge(Call(np.array([300, 0], "float16"), np.zeros(2, "float16")), np.array(45000, "float16")),
            Edge(Call(np.array([1], "uint8"), np.array([3], "uint8")), 4),
            Edge(_each(f32([-INF, INF, INF]), f32([0, INF, 0]), weight=f32([1, 1, 0])), f32([INF, NAN, 0])),
            Edge(Call(ones(0), ones(0)), f32(NAN)),
        ],
        refusals=_BAD_WEIGHTED,
    ),
    Spec(
        pt.nn.l1_loss,
        "real",
        _pairs,
        partial(_of_errors, "l1_loss"),
        ulps=4,
        example=_PAIR,
        laws=[_sum_adds_the_terms(pt.nn.l1_loss)],
        edges=[
            Edge(Call(f32([3e38, -3e38]), f32(0)), f32(3e38)),
            Edge(Call(np.full(32, -1e307), np.zeros(32)), np.array(1e307)),
            Edge(Call(f32([1, 5]), f32(0), weight=f32([3, 1])), f32(2)),
        ],
        refusals=_BAD_WEIGHTED,
        kinks=[Edge(_each(f32([1, 2, 0]), f32(1)), [0, 2, -3])],
    ),
    Spec(
        pt.nn.huber_loss,
        "real",
        partial(_pairs, delta=[1, 0.3, 10]),
        lambda *args, delta=1, **options: _of_errors("huber_loss", *args, delta=delta, **options),
        ulps=4,
        example=_PAIR,
        laws=[_sum_adds_the_terms(pt.nn.huber_loss)],
        edges=[Edge(_each(f32([-INF, 3e38, 1, NAN]), f32(0)), f32([INF, 3e38, 0.5, NAN]))],
        refusals=[
            *_BAD_WEIGHTED,
            Refusal(Call(ones(1), ones(1), delta=0), ValueError, "delta must be positive"),
        ],
        kinks=[Edge(_each(f32([0, 1, -1, 1e37]), f32(0)), [0, 2, -3, 4])],
    ),
    Spec(
        pt.nn.smooth_l1_loss,
        "real",
        partial(_pairs, weights=(), beta=[1, 0.3, 10, 0]),
        lambda *args, beta=1, **options: _of_errors("smooth_l1_loss", *args, beta=beta, **options),
        ulps=4,
        example=_PAIR,
        laws=[_sum_adds_the_terms(pt.nn.smooth_l1_loss)],
        edges=[
            Edge(_each(f32([-INF, 3e38, 1, NAN]), f32(0), beta=4), f32([INF, 3e38, 0.125, NAN])),
            Edge(_each(f32([-2, 0]), f32(0), beta=1e-300), f32([2, 0])),
        ],
        refusals=[
            *_BAD_PAIRS,
            Refusal(Call(ones(1), ones(1), beta=-1), ValueError, "beta must be finite and"),
        ],
        kinks=[
            Edge(_each(f32([0, 2, -2, 1e37]), f32(0), beta=2), [0, 2, -3, 4]),
            Edge(_each(f32([0, -1]), f32(0), beta=0), [0, -2]),
        ],
        pace=0.5,
    ),
    Spec(
        pt.nn.binary_cross_entropy,
        "real",
        _predicted,
        _of_chances,
        ulps=6,
        example=_each(abs(sample(4, 5)) / 2.5, abs(sample(5, 4).T) / 2, abs(sample(5))),
        laws=[_sum_adds_the_terms(pt.nn.binary_cross_entropy)],
        edges=[
            Edge(
                _each(f32([0, 0, 1, 1, 1e-20, NAN, -1, 2]), f32([0, 1, 0, 1, 0, 0, 0, 1])),
                f32([0, 100, 100, 0, 1e-20, NAN, NAN, NAN]),
            ),
            Edge(_each(np.array([1e-60]), np.ones(1)), np.array([100.0])),
        ],
        refusals=_BAD_WEIGHTED,
        kinks=[Edge(_each(f32([0, 0, 1, 1]), f32([0, 1, 0, 1])), [1, 0, 0, -4])],
        pace=0.5,
    ),
    Spec(
        pt.nn.kl_div,
        "real",
        _divergences,
        _kl_div,
        ulps=6,
        example=_each(sample(4, 5), abs(sample(5, 4).T) / 2),
        laws=[_sum_adds_the_terms(pt.nn.kl_div)],
        edges=[
            Edge(_each(f32([-INF, -INF, NAN, 0]), f32([0, 0.5, 0, -1])), f32([0, INF, NAN, NAN])),
            Edge(_each(f32([-INF, -1, -1]), f32([-INF, -INF, 0]), log_target=True), f32([0, 0, 1])),
            Edge(Call(-ones(2, 3), ones(2, 3), "batchmean"), f32(3)),
        ],
        refusals=_BAD_PAIRS,
        kinks=[Edge(_each(f32([-INF, -1]), f32([0, 0.5])), [0, -1])],
    ),
]
