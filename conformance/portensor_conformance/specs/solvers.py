"""Specs of triangular solves, least squares and the matrix exponential."""

import math
from collections.abc import Callable
from typing import Any

import mpmath
import numpy as np
from hypothesis import strategies as st

import portensor as pt

from .. import strategies as some
from ..spec import Call, Edge, Expected, Refusal, Spec, Typed
from .building import INF, NAN, f32, moderate, ones, sample


def _exact(x: Any) -> Any:
    return np.vectorize(mpmath.mpmathify, otypes=[object])(x.astype(object))


def _stacks(a: Any, b: Any) -> tuple[tuple[int, ...], Any, Any]:
    """Return the common leading axes, and both sides as matrices with those."""
    b = b[:, None] if b.ndim == 1 else b
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return stack, *(np.broadcast_to(x, (*stack, *x.shape[-2:])) for x in (a, b))  # type: ignore[return-value]


def _substituted(a: Any, b: Any, lower: bool, unit: bool, errors: Any = 0) -> Expected:
    """Substitute in mpmath, with a running bound on what rounding can do to each element."""
    stack, a, right = _stacks(a, b)
    value, bounds, order = np.zeros(right.shape, a.dtype), np.zeros(right.shape) + errors, a.shape[-1]
    for index in np.ndindex(*stack):
        matrix, x, bound = _exact(a[index]), _exact(right[index]), bounds[index]
        with mpmath.workprec(160):
            for i in range(order) if lower else reversed(range(order)):
                bound[i] += abs(right[index][i])
                for k in range(i) if lower else range(i + 1, order):
                    x[i] = x[i] - x[k] * matrix[i, k]
                    bound[i] += abs(a[index][i, k]) * bound[k]
                if not unit:
                    x[i], bound[i] = x[i] / matrix[i, i], bound[i] / abs(a[index][i, i])
        value[index] = x
    return Expected(value, bounds)


def _like(b: Any, found: Expected) -> Expected:
    return Expected(*(x[..., 0] for x in found)) if b.ndim == 1 else found


def _solve_triangular(
    a: Any, b: Any, trans: Any = 0, lower: bool = False, unit_diagonal: bool = False
) -> Expected:
    if trans not in (0, "N"):
        a, lower = a.mT if trans in (1, "T") else a.mT.conj(), not lower
    return _like(b, _substituted(a, b, lower, unit_diagonal))


def _cho_solve(c: Any, b: Any, lower: bool = True) -> Expected:
    low = c if lower else c.mT.conj()
    half = _substituted(low, b, True, False)
    return _like(b, _substituted(low.mT.conj(), half.value, False, False, half.magnitude))


def _least_squares(a: Any, b: Any, rcond: float) -> list[Any]:
    """Solve one problem in mpmath. Return each result and its magnitude, by the usual perturbation bounds."""
    with mpmath.workprec(160):
        u, values, vh = (np.array(x.tolist(), object) for x in mpmath.svd(mpmath.matrix(a.tolist())))
        values, right = values[:, 0], _exact(b)
        rank = sum(bool(s > rcond * values[0]) for s in values)
        u, vh = (np.vectorize(mpmath.conj, otypes=[object])(x.T) for x in (u[:, :rank], vh[:rank]))
        x = vh @ (u @ right / values[:rank, None]) + 0 * right[:1]
        residuals = (abs(right - _exact(a) @ x) ** 2).sum(0).astype(float)
    top, least, x = float(values[0]), float(values[rank - 1]) if rank else INF, x.astype(a.dtype)
    terms = top * np.linalg.norm(x, axis=0) + np.linalg.norm(b, axis=0)
    moves = (terms + top / least * np.sqrt(residuals)) / least
    return [x, moves, residuals, terms * terms, rank, values.astype(float), top]


def _lstsq(a: Any, b: Any, rcond: float = 1e-30) -> tuple[Expected, Typed, Typed, Typed]:
    stack, a, right = _stacks(a, b)
    (rows, columns), count = a.shape[-2:], right.shape[-1]
    x, rank = np.zeros((*stack, columns, count), a.dtype), np.zeros(stack, int)
    residuals, values = (abs(right) ** 2).sum(-2), np.zeros((*stack, min(rows, columns)))
    results = [x, np.zeros(x.shape), residuals, residuals.copy(), rank, values, values.copy()]
    for index in np.ndindex(*stack) if a.size else ():
        for result, found in zip(results, _least_squares(a[index], right[index], rcond), strict=True):
            result[index] = found
    return (
        _like(b, Expected(*results[:2])),
        Typed(residuals, "real", results[3]),
        Typed(rank, "integer"),
        Typed(values, "real", results[6]),
    )


def _expm(a: Any) -> Expected:
    """A change in ``a`` of one rounding moves the result by at least its norm times the norm of ``a``."""
    value, magnitude = np.zeros_like(a), np.zeros(a.shape)
    for index in np.ndindex(*a.shape[:-2]) if a.size else ():
        with mpmath.workprec(100):
            value[index] = mpmath.expm(mpmath.matrix(a[index].tolist())).tolist()
        magnitude[index] = np.linalg.norm(value[index], 1) * (1 + np.linalg.norm(a[index], 1))
    return Expected(value, magnitude)


_ORDERS, _COLUMNS = st.sampled_from([3, 2, 1, 5, 0]), st.sampled_from([2, 1, 5, 0])


@st.composite
def _stack(draw: st.DrawFn) -> tuple[int, ...]:
    return tuple(min(size, 3) for size in draw(some.shapes(most=2, long=False)))


@st.composite
def _right_side(draw: st.DrawFn, dtypes: st.SearchStrategy[str], stack: tuple[int, ...], rows: int) -> Any:
    shape = (*draw(some.broadcastable_to(stack)), rows, draw(_COLUMNS))
    return draw(moderate(dtypes, draw(st.sampled_from([shape, shape, (rows,)])), finite=True))


@st.composite
def _systems(draw: st.DrawFn, /, dtypes: st.SearchStrategy[str], **choices: list[Any]) -> Call:
    stack, order = draw(_stack()), draw(_ORDERS)
    a = draw(moderate(dtypes, (*draw(some.broadcastable_to(stack)), order, order), finite=True))
    a[np.eye(order, dtype=bool) & (abs(a) < 0.5)] = 1
    options = {name: draw(st.sampled_from(each)) for name, each in choices.items()}
    return Call(a, draw(_right_side(dtypes, stack, order)), **options)


@st.composite
def _fits(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    stack, (rows, columns) = draw(_stack())[:1], (draw(_ORDERS) for _ in range(2))
    a = draw(moderate(dtypes, (*draw(some.broadcastable_to(stack)), rows, columns), finite=True))
    options = draw(st.sampled_from([{}, {"rcond": 1e-5}]))
    for index in np.ndindex(*a.shape[:-2]) if a.size else ():
        values = np.linalg.svdvals(a[index].astype(complex))
        doubtful = (values <= 1e-3 * values[0]) & ((values >= 1e-9 * values[0]) | (not options))
        if doubtful.any() or values[0] < 1e-3:  # Rounding must not decide the rank.
            a[index] = np.eye(rows, columns)
    return Call(a, draw(_right_side(dtypes, stack, rows)), **options)


@st.composite
def _generators(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    order = min(draw(_ORDERS), 4)
    a = draw(moderate(dtypes, (*draw(_stack())[:1], order, order), finite=True))
    a[abs(a) > 2] = 1  # so that the result fits float16
    return Call(a)


def _multiplies_back(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    a, b = call.args
    a = (np.tril(a, -1) / 4 + np.eye(a.shape[-1]) * a).astype(a.dtype)
    b = _stacks(a, b)[2]
    return a @ run(pt.solve_triangular, a, np.array(b), lower=True), b


def _undoes_the_product(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    c, x = call.args
    c = (np.tril(c, -1) / 16 + np.eye(c.shape[-1]) * np.sign(c)).astype(c.dtype)
    x = _stacks(c, x)[2]
    return run(pt.cho_solve, c, c @ c.mT @ x), x


def _scales_with_the_right_side(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    a, b = call.args
    return run(pt.lstsq, a, b * -2, rcond=1e-4)[0], run(pt.lstsq, a, b, rcond=1e-4)[0] * -2


def _negation_inverts(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    a = call.args[0] / 8
    return run(pt.expm, a) @ run(pt.expm, -a), np.broadcast_to(np.eye(a.shape[-1]), a.shape)


def _bad_systems(name: str) -> list[Refusal]:
    return [
        Refusal(Call(ones(2, 2), ones(3)), ValueError, rf"2 rows, as {name} is \(2, 2\), but is \(3,\)"),
        Refusal(Call(ones(3, 2, 2), ones(3, 2)), ValueError, r"stack of vectors as b\[..., None\]"),
        Refusal(Call(ones(3, 2, 2), ones(2, 2, 1)), ValueError, "leading axes do not broadcast"),
    ]


_LOWER, _LINE = f32([[2, NAN], [1, 4]]), f32([[1, 0], [1, 1], [1, 2]])
_DOMINANT = sample(2, 3, 3) + 4 * np.eye(3)
_COS, _SIN = math.cos(3), math.sin(3)

SPECS = [
    Spec(
        pt.solve_triangular,
        "floating",
        lambda dtypes: _systems(
            dtypes, trans=[0, "N", 1, "T", 2, "C"], lower=[False, True], unit_diagonal=[False, False, True]
        ),
        _solve_triangular,
        ulps=8,
        example=Call(_DOMINANT, sample(3, 2), lower=True),
        laws=[_multiplies_back],
        edges=[
            Edge(Call(_LOWER, f32([2, 9]), lower=True), f32([1, 2])),
            Edge(Call(_LOWER, f32([4, 8]), "T", True), f32([1, 2])),
            Edge(Call(f32([[NAN, 3], [INF, 0]]), f32([7, 2]), unit_diagonal=True), f32([1, 2])),
            Edge(Call(f32([[1e-20, 0], [1, 1]]), f32([1e-20, 3]), lower=True), f32([1, 2])),
            Edge(Call(f32([[0, 1], [0, 2]]), f32([1, 2])), f32([NAN, 1])),
            Edge(Call(ones(0, 0), ones(0, 2)), ones(0, 2)),
        ],
        refusals=[
            *_bad_systems("a"),
            Refusal(Call(ones(2, 3), ones(2)), ValueError, r"a must be a square matrix .* \(2, 3\)"),
            Refusal(Call(ones(2, 2), ones(2), "H"), ValueError, "trans must be 0, 1, 2"),
            Refusal(Call(ones(2, 2), ones(2), lower="L"), TypeError, "lower must be True or False"),
        ],
        kinks=[Edge(Call(_LOWER, f32([2, 9]), lower=True), [[-0.25, 0], [-0.5, -1]])],
        pace=0.5,
    ),
    Spec(
        pt.cho_solve,
        "floating",
        lambda dtypes: _systems(dtypes, lower=[True, False]),
        _cho_solve,
        ulps=8,
        example=Call(_DOMINANT, sample(3, 2)),
        laws=[_undoes_the_product],
        edges=[
            Edge(Call(_LOWER, f32([8, 36])), f32([1, 2])),
            Edge(Call(_LOWER.T.copy(), f32([8, 36]), lower=False), f32([1, 2])),
            Edge(Call(ones(2, 2), ones(2, 0)), ones(2, 0)),
        ],
        refusals=[
            *_bad_systems("c"),
            Refusal(Call(ones(2), ones(2)), ValueError, "c must be a square matrix"),
        ],
        kinks=[Edge(Call(f32([[2]]), f32([4])), [[-1]])],
        pace=0.5,
    ),
    Spec(
        pt.lstsq,
        "floating",
        _fits,
        _lstsq,
        ulps=16,
        example=Call(sample(2, 4, 3) + 3 * np.eye(4, 3), sample(4, 2)),
        laws=[_scales_with_the_right_side],
        edges=[
            Edge(Call(f32([[3, 0], [0, 4], [0, 0]]), f32([3, 8, 2])), ([1, 2], [4], 2, [4, 3])),
            Edge(Call(f32([[3, 4]]), f32([25])), ([3, 4], [0], 1, [5])),
            Edge(Call(f32([[2, 0], [0, 0.125]]), f32([2, 1]), rcond=0.1), ([1, 0], [1], 1, [2, 0.125])),
            Edge(Call(f32([[0], [0]]), f32([3, 4])), ([0], [25], 0, [0])),
            Edge(Call(f32([[INF], [1]]), f32([1, 1])), ([NAN], [NAN], 0, [NAN])),
            Edge(Call(ones(2, 0), f32([3, 4])), ([], [25], 0, [])),
        ],
        refusals=[
            *_bad_systems("a"),
            Refusal(Call(ones(2), ones(2)), ValueError, r"rank of 2 or more, but is \(2,\)"),
            Refusal(Call(_LINE, ones(3), rcond=-1), ValueError, "rcond must be finite and not negative"),
            Refusal(Call(_LINE, ones(3), rcond="warn"), TypeError, "rcond must be a real number"),
        ],
        pace=0.5,
    ),
    Spec(
        pt.expm,
        "floating",
        _generators,
        _expm,
        ulps=8,
        example=Call(sample(2, 3, 3)),
        laws=[_negation_inverts],
        edges=[
            Edge(Call(np.zeros((2, 2), "float32")), f32([[1, 0], [0, 1]])),
            Edge(Call(f32([[0, 3], [-3, 0]])), f32([[_COS, _SIN], [-_SIN, _COS]])),
            Edge(Call(f32([[-1e6, 0], [0, 1]])), f32([[0, 0], [0, math.e]])),
            Edge(Call(f32([[1, 1e8], [0, -1]])), f32([[math.e, 1e8 * math.sinh(1)], [0, 1 / math.e]])),
            Edge(Call(f32([[[INF]], [[NAN]], [[0]]])), f32([[[NAN]], [[NAN]], [[1]]])),
            Edge(Call(ones(3, 0, 0)), ones(3, 0, 0)),
        ],
        refusals=[Refusal(Call(ones(2, 3)), ValueError, r"a must be a square matrix .* \(2, 3\)")],
        kinks=[Edge(Call(np.zeros((2, 2), "float32")), [[1, 2], [3, 4]])],
        pace=0.5,
    ),
]
