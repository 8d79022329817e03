"""Specs of the activation functions. The reference is torch's, but for the faults noted here."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import mpmath
import numpy as np
from hypothesis import strategies as st

import portensor as pt

from .. import strategies as some
from ..spec import Call, Edge, Expected, Law, Refusal, Spec
from .building import COMPLEX, INF, LIMITS, NAN, by_torch, elements, f32, moderate, ones, put, sample

Function = Callable[..., Any]
_BIG, _FAR, _LN2 = 3e38, 1e37, math.log(2)
_SELU_SCALE, _SELU_DEPTH = 1.0507009873554805, 1.7580993408473766


def _relative(name: str, x: Any, **options: Any) -> Expected:
    value = by_torch(name, x, **options)
    return Expected(value, abs(value))


def _gated(name: str, x: Any) -> Expected:
    """torch makes ``-inf`` NaN, though the limit is 0, and its hardswish overflows on the way."""
    value = np.where(x > 1e300, x, by_torch(name, np.asarray(np.maximum(x, -1e300))))
    return Expected(value, abs(value))


def _softsign(x: Any) -> Expected:
    return _relative("softsign", np.asarray(np.clip(x, -1e300, 1e300)))  # torch divides two infinities.


def _leaky_relu(x: Any, negative_slope: float = 0.01) -> Expected:
    # torch multiplies -inf by a slope of 0.
    return (
        _relative("leaky_relu", x, negative_slope=negative_slope) if negative_slope else _relative("relu", x)
    )


def _softplus(x: Any, beta: float = 1, threshold: float = 20) -> Expected:
    # Past 700 the curve is straight, and torch's exponential would overflow.
    value = by_torch("softplus", x, beta, min(threshold, 700))
    # Rounding beta * x changes the tail in proportion to that product.
    return Expected(value, abs(value) * (1 + np.clip(-beta * x, 0, 800) * (math.frexp(abs(beta))[0] != 0.5)))


def _tanhshrink(x: Any) -> Expected:
    """torch subtracts, and so loses every digit near 0."""

    def one(x: float) -> float:
        with mpmath.workprec(1200):
            return float(x - mpmath.tanh(x)) if math.isfinite(x) else x

    value = np.vectorize(one, otypes=[float])(x)
    return Expected(value, abs(value))


def _prelu(x: Any, weight: Any) -> Expected:
    slopes = weight.reshape((-1, *[1] * (x.ndim - 2)) if weight.size != 1 else ())
    finite = np.where(np.isneginf(x) & (slopes == 0), 0, x)  # torch multiplies these.
    return _relative("prelu", finite, weight=weight)


def _glu(x: Any, axis: int = -1) -> Expected:
    return _relative("glu", x, dim=axis)


@st.composite
def _sloped(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    shape = draw(some.shapes())
    slopes = draw(st.sampled_from([shape[1:2], (1,), ()]))
    return Call(draw(moderate(dtypes, shape)), draw(moderate(dtypes, slopes, finite=True)))


@st.composite
def _halves(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    shape = draw(some.shapes(1))
    axis = draw(some.axis_of(shape))
    return Call(draw(moderate(dtypes, put(shape, axis, 2 * shape[axis]))), axis)


def _reflection(op: Function, sign: int, expected: Function) -> Law:
    """Return the law that ``op(x) + sign * op(-x)`` is ``expected(x)``, with the default options."""

    def reflection(run: Function, call: Call) -> tuple[Any, Any]:
        x = call.args[0]
        return run(op, x) + sign * run(op, np.asarray(-x)), expected(x)

    return reflection


def _odd(op: Function) -> Law:
    return _reflection(op, 1, np.zeros_like)


def _relu_and_a_bend(op: Function) -> Law:
    return _reflection(op, -1, np.positive)


def _keeps_positives(op: Function, scale: float = 1) -> Law:
    def keeps_positives(run: Function, call: Call) -> tuple[Any, Any]:
        x = np.asarray(abs(call.args[0]))
        return run(op, x, *call.args[1:], **call.kwargs), x * scale

    return keeps_positives


def _idempotent(op: Function) -> Law:
    def idempotent(run: Function, call: Call) -> tuple[Any, Any]:
        once = run(op, *call.args, **call.kwargs)
        return run(op, once, **call.kwargs), once

    return idempotent


def _gated_by_softplus(run: Function, call: Call) -> tuple[Any, Any]:
    return run(pt.nn.mish, *call.args), call.args[0] * np.tanh(run(pt.nn.softplus, *call.args))


def _gated_by_sigmoid(run: Function, call: Call) -> tuple[Any, Any]:
    a, b = np.split(call.args[0], 2, call.args[1])
    return run(pt.nn.glu, *call.args), a * run(pt.nn.sigmoid, b)


def _spec(
    op: Function,
    law: Callable[[Function], Law],
    limits: Sequence[float],
    slopes: dict[float, float],
    *,
    ulps: float = 4,
    reference: Function | None = None,
    choices: dict[str, list[float]] | None = None,
    required: dict[str, float] | None = None,
    edges: Sequence[Edge] = (),
    refused: Sequence[tuple[dict[str, Any], str]] = (),
) -> Spec:
    """Build the spec of a function of each element, given its values at `LIMITS` and some slopes."""
    choices, required = choices or {}, required or {}
    return Spec(
        op,
        "real",
        lambda dtypes: elements(dtypes, **choices),
        reference or partial(_relative, op.__name__),
        ulps,
        example=Call(sample(4, 5), **required),
        laws=[law(op)],
        edges=[Edge(Call(LIMITS, **required), f32([*limits, NAN])), *edges],
        refusals=[
            COMPLEX._replace(call=Call(*COMPLEX.call.args, **required)),
            *(Refusal(Call(ones(1), **required | bad), ValueError, pattern) for bad, pattern in refused),
            *(
                Refusal(Call(ones(1), **required | {name: "1"}), TypeError, f"{name} must be a real number")
                for name in choices
            ),
        ],
        kinks=[
            Edge(Call(f32(list(slopes)), **required), np.arange(1, len(slopes) + 1) * list(slopes.values()))
        ],
    )


def _sums_to_one(op: Function) -> Law:
    return _reflection(op, 1, np.ones_like)


_RECTIFIED, _UNCHANGED = [0, 0, 0, _BIG, INF], [-INF, -_BIG, 0, _BIG, INF]
_FLAT_THEN_STRAIGHT = {_FAR: 1, -_FAR: 0, -INF: 0, 100: 1, INF: 0}  # An infinite result is given no weight.
_TINY = Edge(Call(f32(-1e-20)), f32(-1e-20))
_LAMBDAS: dict[str, Any] = {
    "choices": {"lambd": [0.5, 0, 0.25, 4]},
    "refused": [({"lambd": -1}, "lambd must be finite and not negative")],
}

SPECS = [
    _spec(pt.nn.relu, _relu_and_a_bend, _RECTIFIED, {0: 0, **_FLAT_THEN_STRAIGHT}, ulps=0),
    _spec(pt.nn.relu6, _idempotent, [0, 0, 0, 6, 6], {0: 0, 6: 0, 1: 1, INF: 0}, ulps=0),
    _spec(
        pt.nn.leaky_relu, _keeps_positives, [-INF, -3e36, 0, _BIG, INF], {0: 0.01, 1: 1}, ulps=1,
        reference=_leaky_relu,
        choices={"negative_slope": [0.01, 0, -0.5, 1]},
        edges=[Edge(Call(f32(-INF), 0), f32(0))],
        refused=[({"negative_slope": INF}, "negative_slope must be finite")],
    ),
    _spec(
        pt.nn.threshold, _idempotent, [7, 7, 7, _BIG, INF], {1: 0, 2: 1, -INF: 0}, ulps=0,
        choices={"threshold": [0, 0.25, -3, -INF], "value": [0, 7, -INF, NAN]},
        required={"threshold": 1, "value": 7},
        refused=[({"threshold": NAN}, "threshold must be a number")],
    ),
    _spec(
        pt.nn.hardtanh, _odd, [-1, -1, 0, 1, 1], {-1: 0, 1: 0, 0: 1, INF: 0}, ulps=0,
        choices={"min_val": [-1, -INF, 0.25, -8], "max_val": [1, 0.25, INF]},
        refused=[({"min_val": 2}, "min_val must not be above max_val")],
    ),
    _spec(pt.nn.hardsigmoid, _sums_to_one, [0, 0, 0.5, 1, 1], {-3: 0, 3: 0, 2.9999998: 1 / 6, INF: 0}),
    _spec(
        pt.nn.hardswish, _relu_and_a_bend, _RECTIFIED, {-3: 0, 3: 1, 0: 0.5, **_FLAT_THEN_STRAIGHT},
        reference=partial(_gated, "hardswish"),
    ),
    _spec(pt.nn.hardshrink, _odd, _UNCHANGED, {-0.5: 0, 0.5: 0, 0: 0, 1: 1}, ulps=0, **_LAMBDAS),
    _spec(pt.nn.softshrink, _odd, _UNCHANGED, {-0.5: 0, 0.5: 0, 0: 0, -1: 1}, ulps=1, **_LAMBDAS),
    _spec(
        pt.nn.elu, _keeps_positives, [-1, -1, 0, _BIG, INF], {0: 1, **_FLAT_THEN_STRAIGHT},
        choices={"alpha": [1, 0.3, 0, -2]},
        edges=[_TINY],
        refused=[({"alpha": NAN}, "alpha must be finite")],
    ),
    _spec(
        pt.nn.celu, _keeps_positives, [-1, -1, 0, _BIG, INF], {0: 1, **_FLAT_THEN_STRAIGHT},
        choices={"alpha": [1, 0.3, 2, -1]},
        edges=[_TINY],
        refused=[({"alpha": 0}, "alpha must not be 0")],
    ),
    _spec(
        pt.nn.selu, partial(_keeps_positives, scale=_SELU_SCALE),
        [-_SELU_DEPTH, -_SELU_DEPTH, 0, _BIG * _SELU_SCALE, INF],
        {0: _SELU_DEPTH, _FAR: _SELU_SCALE, -INF: 0},
    ),
    _spec(
        pt.nn.sigmoid, _sums_to_one, [0, 0, 0.5, 1, 1], {0: 0.25, -100: 0, 100: 0, INF: 0, -INF: 0},
        edges=[Edge(Call(f32(-80)), f32(math.exp(-80)))],
    ),
    _spec(
        pt.nn.logsigmoid, _relu_and_a_bend, [-INF, -_BIG, -_LN2, 0, 0], {0: 0.5, -_FAR: 1, 100: 0, INF: 0},
        edges=[Edge(Call(f32(80)), f32(-math.exp(-80)))],
    ),
    _spec(
        pt.nn.softplus, _relu_and_a_bend, [0, 0, _LN2, _BIG, INF], {0: 0.5, **_FLAT_THEN_STRAIGHT},
        reference=_softplus,
        choices={"beta": [1, 2, 0.3, -1], "threshold": [20, 0.25, INF, -8]},
        edges=[Edge(Call(f32([-40, _BIG]), 2, INF), f32([math.exp(-80) / 2, _BIG]))],
        refused=[({"beta": 0}, "beta must not be 0"), ({"threshold": NAN}, "threshold must be a number")],
    ),
    _spec(
        pt.nn.silu, _relu_and_a_bend, _RECTIFIED, {0: 0.5, 40: 1, **_FLAT_THEN_STRAIGHT},
        reference=partial(_gated, "silu"),
        edges=[Edge(Call(f32([-80, -90])), f32([-80 * math.exp(-80), -90 * math.exp(-90)]))],
    ),
    _spec(
        pt.nn.mish, lambda _: _gated_by_softplus, _RECTIFIED, {0: 0.6, 20: 1, 30: 1, **_FLAT_THEN_STRAIGHT},
        reference=partial(_gated, "mish"),
        edges=[Edge(Call(f32([-80, -90])), f32([-80 * math.exp(-80), -90 * math.exp(-90)]))],
    ),
    _spec(
        pt.nn.softsign, _odd, [-1, -1, 0, 1, 1], {0: 1, 1: 0.25, _FAR: 0, -INF: 0}, ulps=2,
        reference=_softsign,
    ),
    _spec(
        pt.nn.tanhshrink, _odd, _UNCHANGED, {0: 0, 1: math.tanh(1) ** 2, _FAR: 1}, ulps=6,
        reference=_tanhshrink,
        edges=[Edge(Call(f32(3e-10)), f32(9e-30))],
    ),
    Spec(
        pt.nn.prelu,
        "real",
        _sloped,
        _prelu,
        ulps=1,
        example=Call(sample(4, 5), sample(5)),
        laws=[_keeps_positives(pt.nn.prelu)],
        edges=[Edge(Call(f32([[-INF, -INF], [INF, NAN]]), f32([0, -2])), f32([[0, INF], [INF, NAN]]))],
        refusals=[
            Refusal(Call(ones(2, 3), ones(2)), ValueError, r"weight is \(2,\), but the channels.*\(3,\)"),
            Refusal(Call(ones(3), ones(3)), ValueError, r"weight is \(3,\)"),
        ],
        kinks=[Edge(Call(f32([0, 1, -1]), f32([0.25])), [0.25, 2, 0.75])],
    ),
    Spec(
        pt.nn.glu,
        "real",
        _halves,
        _glu,
        ulps=4,
        example=Call(sample(4, 6)),
        laws=[_gated_by_sigmoid],
        edges=[Edge(Call(f32([5, 5, INF, 5, -INF, INF, 0, NAN])), f32([0, 5, INF, NAN]))],
        refusals=[
            COMPLEX,
            Refusal(Call(ones(2, 3)), ValueError, r"x needs an even size along axis 1, but is \(2, 3\)"),
            Refusal(Call(ones()), ValueError, "axis -1 is out of range"),
        ],
        kinks=[Edge(Call(f32([4, 4, 0, -INF])), [0.5, 0, 1, 0])],
    ),
]  # fmt: skip
