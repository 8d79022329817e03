"""Specs of the special functions, against mpmath. Errors are relative unless a reference says otherwise."""

import math
from collections.abc import Callable
from typing import Any

import mpmath as mp
import numpy as np
from hypothesis import strategies as st

from portensor import special

from .. import strategies as some
from ..spec import Call, Edge, Expected, Law, Refusal, Spec
from .building import COMPLEX, INF, LIMITS, NAN, elements, f32, ones, sample

Function = Callable[..., Any]
_EULER, _LN2 = 0.5772156649015329, math.log(2)
_POLES = f32([-2, -1, -0.0, 0])
_UNIT = np.tanh(sample(4, 5))
_NO_BROADCAST = Refusal(Call(ones(2), ones(3)), ValueError, r"\(2,\) and \(3,\) do not broadcast")


def _exactly(one: Function) -> Function:
    """Make a reference of a function of numbers, which gives a value, or a value and its magnitude."""

    def pair(*numbers: float) -> tuple[float, float]:
        if any(map(math.isnan, numbers)):
            return NAN, 0
        with mp.workprec(120):
            found = one(*numbers)
            value, magnitude = found if isinstance(found, tuple) else (found, found)
            return float(value), float(min(abs(magnitude), np.finfo(float).max))

    return lambda *arrays: Expected(*np.vectorize(pair, otypes=[float, float])(*arrays))


def _is_pole(x: Any) -> bool:
    return bool(x <= 0 and (x == -INF or mp.isint(x)))


def _log_gamma(x: Any) -> Any:
    return mp.loggamma(x).real


@_exactly
def _gammaln(x: float) -> Any:
    if _is_pole(x) or x == INF:
        return INF
    # The reflection's two terms cancel at the zeros on the negative axis.
    return _log_gamma(x), abs(_log_gamma(x)) + (x < -2) * (1 + abs(_log_gamma(1 - mp.mpf(min(x, 0)))))


@_exactly
def _gamma(x: float) -> Any:
    if _is_pole(x):
        return NAN if x else math.copysign(INF, x)
    return INF if x > 200 else mp.gamma(x)


@_exactly
def _digamma(x: float) -> Any:
    if _is_pole(x) or x == INF:
        return x if x > 0 else NAN if x else math.copysign(INF, -x)
    if x > 0:
        return mp.digamma(x)
    reflected = mp.digamma(1 - mp.mpf(x))
    value = reflected - mp.pi * mp.cospi(x) / mp.sinpi(x)
    return value, abs(value) + abs(reflected) + 1


def _polygamma(n: int, x: Any) -> Expected:
    def size(x: Any) -> Any:
        return mp.factorial(n - 1) / mp.mpf(x) ** n if x > 1e30 else abs(mp.psi(n, x))

    def one(x: float) -> Any:
        sign = (-1) ** (n + 1)
        if _is_pole(x) or x == INF:
            return 0 if x == INF else NAN if x == -INF else sign * INF
        if x > 0:
            terms = [size(x)]
        else:  # The sum over all the integers, less that from 1 - x on. Its halves cancel if n is even.
            fraction = mp.fsub(x, math.floor(x), exact=True)
            further = size(mp.fsub(1, fraction, exact=True))
            terms = [size(fraction), sign * further, -sign * size(1 - mp.mpf(x))]
        # A power multiplies the rounding of its base.
        return sign * mp.fsum(terms), mp.fsum(terms, absolute=True) * (n + 1) / 2

    result: Expected = _exactly(one)(x) if n else _digamma(x)
    return result


@_exactly
def _betaln(a: float, b: float) -> Any:
    low, high = sorted((a, b))
    total = mp.fadd(a, b, exact=True) if math.isfinite(low) and math.isfinite(high) else low + high
    if math.isinf(low):
        return NAN
    if high == INF:
        return -INF if low > 0 else INF
    if _is_pole(low) and high > 0 and _is_pole(total):  # The poles cancel.
        low, total = mp.fsub(1, total, exact=True), mp.fsub(1, low, exact=True)
    elif _is_pole(low) or _is_pole(high) or _is_pole(total):
        return INF if _is_pole(low) or _is_pole(high) else -INF
    with mp.workprec(120 + max(0, math.frexp(a)[1], math.frexp(b)[1])):
        terms = [_log_gamma(low), _log_gamma(high), -_log_gamma(total)]
        value = mp.fsum(terms)
    # Small arguments give three terms, which cancel along a curve of zeros. Reflection adds more.
    if min(a, b) < 0:
        return value, abs(value) + 20 + mp.log(1 + max(abs(a), abs(b))) * (
            2 + min(abs(a), abs(b), abs(total))
        )
    return value, 1 + (
        mp.fsum(terms, absolute=True) if high <= 8 else abs(value) + abs(terms[0]) * (low <= 8)
    )


@_exactly
def _ndtr(x: float) -> Any:
    return mp.ncdf(max(-50, min(x, 50)))


@_exactly
def _log_ndtr(x: float) -> Any:
    if x < -1e10:
        return -(mp.mpf(x) ** 2) / 2
    return mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-min(x, 50)))


def _erfcinv(q: Any) -> Any:
    if not 0 < q < 1e-3:
        return mp.erfinv(1 - mp.mpf(q))
    return mp.findroot(lambda x: mp.log(mp.erfc(x) / q), mp.sqrt(-mp.log(q)), solver="newton")


@_exactly
def _ndtri(x: float) -> Any:
    return math.copysign(1, x - 0.5) * mp.sqrt(2) * _erfcinv(2 * min(x, 1 - x)) if 0 <= x <= 1 else NAN


@_exactly
def _erfinv(x: float) -> Any:
    return mp.erfinv(x) if abs(x) <= 1 else NAN


def _log(x: Any) -> Any:
    return mp.log(x) if x >= 0 else NAN


@_exactly
def _logit(x: float) -> Any:
    return _log(x) - _log(1 - mp.mpf(x))


@_exactly
def _xlogy(x: float, y: float) -> Any:
    return x * _log(y) if x else 0


@_exactly
def _xlog1py(x: float, y: float) -> Any:
    return x * (mp.log1p(y) if -1 < y < INF else _log(y + 1)) if x else 0


@_exactly
def _entr(x: float) -> Any:
    return -INF if x < 0 else -x * mp.log(x) if x else 0


@_exactly
def _i0(x: float) -> Any:
    value = mp.besseli(0, min(abs(x), 800))
    return value, value * (1 + min(abs(x), 20) / 8)  # The series is one in x**2, which is rounded.


def _shares(signed: bool) -> Function:
    """Return a strategy for arrays that lie mostly within 0 to 1, or -1 to 1, and far into the tails."""

    @st.composite
    def draw_call(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
        (x,) = draw(elements(dtypes)).args
        if x.dtype.kind != "f" or not draw(st.integers(0, 4)):
            return Call(x)
        with np.errstate(all="ignore"):
            y = (np.tanh(x) if signed else 1 / (1 + np.exp(-x.astype(float)))).astype(x.dtype)
        return Call(
            np.asarray(np.where(abs(y) < np.finfo(np.promote_types(x.dtype, "f")).tiny, 0, y), x.dtype)
        )

    return draw_call


@st.composite
def _pairs(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    shape = draw(some.shapes(most=2))
    pair = [draw(some.arrays(dtypes, draw(some.broadcastable_to(shape)), extreme=True)) for _ in range(2)]
    return Call(*[np.asarray(abs(x)) for x in pair] if draw(st.booleans()) else pair)


@st.composite
def _orders(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    return Call(draw(st.sampled_from([1, 2, 0, 5])), *draw(elements(dtypes)).args)


def _positive(x: Any) -> Any:
    return np.asarray(abs(x))


def _between_poles(x: Any) -> Any:
    return np.where(x < 0, x / 4 - 1.2, x)


def _within_one(x: Any) -> Any:
    return np.asarray(x / 2.5)


def _inside_unit(x: Any) -> Any:
    return np.asarray(abs(x) - 0.4) / 2


def _recurrence(op: Function, step: Function) -> Law:
    """Return the law that ``op(x + 1)`` is ``step(op(x), x)``."""

    def recurrence(run: Function, call: Call) -> tuple[Any, Any]:
        x = np.asarray(call.args[-1] + np.float32(0.25))
        return run(op, np.asarray(x + np.float32(1))), step(run(op, x), x)

    return recurrence


def _inverse(op: Function, of: Function) -> Law:
    def inverse(run: Function, call: Call) -> tuple[Any, Any]:
        x = np.asarray(call.args[0] / np.float32(4))
        return run(op, run(of, x)), x

    return inverse


def _is_symmetric(run: Function, call: Call) -> tuple[Any, Any]:
    return run(special.betaln, *call.args), run(special.betaln, *call.args[::-1])


def _spec(op: Function, calls: Function, reference: Function, ulps: float, **fields: Any) -> Spec:
    usual: dict[str, Any] = {"example": Call(sample(4, 5)), "refusals": [COMPLEX], "pace": 0.5}
    return Spec(op, "real", calls, reference, ulps, **(usual | fields))


SPECS = [
    _spec(
        special.gammaln,
        elements,
        _gammaln,
        6,
        interior=_between_poles,
        laws=[_recurrence(special.gammaln, lambda y, x: y + np.log(abs(x)))],
        edges=[
            Edge(Call(LIMITS), f32([INF, INF, INF, INF, INF, NAN])),
            Edge(Call(_POLES), f32([INF] * 4)),
            Edge(Call(f32([1, 2, 1 + 2**-23, 2 - 2**-23])), f32([0, 0, -6.8809459e-08, -5.0399816e-08])),
        ],
        kinks=[Edge(Call(f32([1, 2])), [-_EULER, 2 * (1 - _EULER)])],
    ),
    _spec(
        special.gamma,
        elements,
        _gamma,
        8,
        interior=_between_poles,
        laws=[_recurrence(special.gamma, lambda y, x: y * x)],
        edges=[
            Edge(Call(LIMITS), f32([NAN, NAN, INF, INF, INF, NAN])),
            Edge(Call(_POLES), f32([NAN, NAN, -INF, INF])),
            Edge(Call(f32([34, 36])), f32([math.factorial(33), INF])),
            Edge(Call(np.array([170.0, 172])), [float(math.factorial(169)), INF]),
        ],
        kinks=[Edge(Call(f32([1, 3])), [-_EULER, 4 * (1.5 - _EULER)])],
    ),
    _spec(
        special.digamma,
        elements,
        _digamma,
        6,
        interior=_between_poles,
        laws=[_recurrence(special.digamma, lambda y, x: y + 1 / x)],
        edges=[
            Edge(Call(LIMITS), f32([NAN, NAN, -INF, math.log(3e38), INF, NAN])),
            Edge(Call(_POLES), f32([NAN, NAN, INF, -INF])),
            Edge(Call(np.array(1.4616321449683622)), -9.241265521729427e-17),
        ],
    ),
    _spec(
        special.polygamma,
        _orders,
        _polygamma,
        6,
        interior=_between_poles,
        example=Call(1, sample(4, 5)),
        edges=[
            Edge(Call(1, LIMITS), f32([NAN, INF, INF, 0, 0, NAN])),
            Edge(Call(2, _POLES), f32([-INF] * 4)),
        ],
        refusals=[
            Refusal(Call(1, *COMPLEX.call.args), TypeError, "expected real input"),
            Refusal(Call(-1, ones(1)), ValueError, "n must be from 0 to 1000, got -1"),
            Refusal(Call(1.5, ones(1)), TypeError, "n must be one integer, got float"),
        ],
    ),
    _spec(
        special.betaln,
        _pairs,
        _betaln,
        6,
        interior=_positive,
        example=Call(_positive(sample(4, 5)), _positive(sample(5)) * 5),
        laws=[_is_symmetric],
        edges=[
            Edge(Call(f32([1, 1e30, 3e38, INF]), f32(1)), f32([0, -math.log(1e30), -math.log(3e38), -INF])),
            Edge(
                Call(f32([0, -1, -3, -0.5, -2, -0.5, NAN]), f32([0, 2, 2, 0.5, -1, INF, -1])),
                f32([INF, INF, -math.log(6), -INF, INF, INF, NAN]),
            ),
        ],
        refusals=[_NO_BROADCAST],
        kinks=[Edge(Call(f32([1, 8, 2]), f32([1, 1, 2])), [-1, -2 / 8, -3 * (1 / 2 + 1 / 3)])],
    ),
    _spec(
        special.ndtr,
        elements,
        _ndtr,
        6,
        edges=[Edge(Call(LIMITS), f32([0, 0, 0.5, 1, 1, NAN]))],
        kinks=[Edge(Call(f32([-INF, -3e38, 0, 3e38])), [0, 0, 3 / math.sqrt(math.tau), 0])],
    ),
    _spec(
        special.log_ndtr,
        elements,
        _log_ndtr,
        6,
        edges=[Edge(Call(LIMITS), f32([-INF, -INF, -_LN2, 0, 0, NAN]))],
        kinks=[Edge(Call(f32([-1e15, 0, 3e38, INF])), [1e15, 4 / math.sqrt(math.tau), 0, 0])],
    ),
    _spec(
        special.ndtri,
        _shares(False),
        _ndtri,
        6,
        interior=_inside_unit,
        example=Call(abs(_UNIT)),
        laws=[_inverse(special.ndtri, special.ndtr)],
        edges=[Edge(Call(f32([-1, 0, 0.5, 1, 2, INF, NAN])), f32([NAN, -INF, 0, INF, NAN, NAN, NAN]))],
    ),
    _spec(
        special.erfinv,
        _shares(True),
        _erfinv,
        6,
        interior=_within_one,
        example=Call(_UNIT),
        laws=[_inverse(special.erfinv, special.erf)],
        edges=[Edge(Call(f32([-2, -1, 0, 1, INF, NAN])), f32([NAN, -INF, 0, INF, NAN, NAN]))],
    ),
    _spec(
        special.logit,
        _shares(False),
        _logit,
        4,
        interior=_inside_unit,
        example=Call(abs(_UNIT)),
        laws=[_inverse(special.logit, special.expit)],
        edges=[
            Edge(Call(f32([-1, 0, 0.5, 1, 2, INF, NAN])), f32([NAN, -INF, 0, INF, NAN, NAN, NAN])),
            Edge(Call(f32(0.5 - 2**-25)), f32(-(2.0**-23))),
        ],
        kinks=[Edge(Call(f32([0.5])), [4])],
    ),
    *(
        _spec(
            op,
            _pairs,
            reference,
            4,
            interior=_positive,
            example=Call(sample(4, 5), _positive(sample(5))),
            edges=[
                Edge(Call(f32(0), f32([-2, edge, 3, INF, NAN])), f32([0, 0, 0, 0, NAN])),
                Edge(Call(f32(2), f32([-2, edge, edge + 1, INF])), f32([NAN, -INF, 0, INF])),
            ],
            refusals=[_NO_BROADCAST],
            kinks=[Edge(Call(f32([0, 0, 0]), f32([edge + 2, edge, INF])), [_LN2, 0, 0])],
        )
        for op, reference, edge in [(special.xlogy, _xlogy, 0), (special.xlog1py, _xlog1py, -1)]
    ),
    _spec(
        special.entr,
        _shares(False),
        _entr,
        4,
        interior=_positive,
        example=Call(_positive(sample(4, 5))),
        edges=[Edge(Call(LIMITS), f32([-INF, -INF, 0, -INF, -INF, NAN]))],
        kinks=[Edge(Call(f32([0, 1, -1])), [0, -2, 0])],
    ),
    _spec(
        special.i0,
        elements,
        _i0,
        6,
        edges=[
            Edge(Call(LIMITS), f32([INF, INF, 1, INF, INF, NAN])),
            Edge(Call(np.array([710.0, -714])), [3.345334558619656e306, INF]),
        ],
        kinks=[Edge(Call(f32([0])), [0])],
    ),
]
