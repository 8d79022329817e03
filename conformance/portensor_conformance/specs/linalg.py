"""Specs of the linear algebra ops."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import mpmath
import numpy as np
from hypothesis import strategies as st

import portensor as pt

from .. import strategies as some
from ..spec import Call, Edge, Expected, Refusal, Spec
from .building import BAD_SLICES, INF, NAN, Pairs, at, by_slice, f32, ones, sample


def _norm(values: list[Any], order: float = 2) -> Any:
    sizes = [abs(mpmath.mpf(x)) for x in values]
    if any(map(mpmath.isnan, sizes)):
        return mpmath.nan
    if order == INF:
        return max(sizes, default=0)
    return mpmath.fsum(size**order for size in sizes) ** (1 / mpmath.mpf(order))


def _normalize(x: Any, axis: Any = -1, ord: float = 2) -> Expected:
    def one(values: list[float]) -> Pairs:
        norm = _norm(values, ord) or 1
        return [(x / norm, abs(x / norm)) for x in values]

    return by_slice(one, axis, x)


def _cosine_similarity(a: Any, b: Any, axis: int = -1) -> Expected:
    def one(u: list[float], v: list[float]) -> Pairs:
        terms, norms = [mpmath.mpf(x) * y for x, y in zip(u, v, strict=True)], _norm(u) * _norm(v) or 1
        return [(mpmath.fsum(terms) / norms, mpmath.fsum(map(abs, terms)) / norms)]

    found = by_slice(one, axis, *np.broadcast_arrays(a, b), reduces=True)
    return Expected(*(np.squeeze(each, axis) for each in found))


def _cdist(a: Any, b: Any) -> Expected:
    def one(u: list[float], v: list[float]) -> Pairs:
        return [(_norm([mpmath.mpf(x) - y for x, y in zip(u, v, strict=True)]),) * 2]

    found = by_slice(one, -1, *np.broadcast_arrays(a[..., None, :], b[..., None, :, :]), reduces=True)
    return Expected(*(each[..., 0] for each in found))


def _eliminated(matrix: Any) -> tuple[list[int], Any, Any, bool]:
    """Eliminate in mpmath, with a running bound on what rounding can do to each entry.

    Return the order of the rows, both factors in one matrix, the bounds, and whether float32 is sure to
    choose the same pivots.
    """
    (rows, columns), clear = matrix.shape, True
    x = np.vectorize(mpmath.mpmathify, otypes=[object])(matrix.astype(object))
    order, bounds = list(range(rows)), np.zeros(matrix.shape, object)
    for k in range(min(rows, columns)):
        best = k + int(np.argmax(abs(x[k:, k])))
        order[k], order[best] = order[best], order[k]
        x[[k, best]], bounds[[k, best]] = x[[best, k]], bounds[[best, k]]
        for i in range(k + 1, rows):
            doubt = bounds[k, k] + bounds[i, k] + abs(x[k, k]) * (matrix.dtype.kind == "c")
            clear &= abs(x[k, k]) - abs(x[i, k]) >= 1e-4 * doubt
            if x[k, k]:
                x[i, k] /= x[k, k]
                bounds[i, k] = (bounds[i, k] + abs(x[i, k]) * bounds[k, k]) / abs(x[k, k]) + abs(x[i, k])
            for j in range(k + 1, columns):
                term = x[i, k] * x[k, j]
                inherited = bounds[i, k] * abs(x[k, j]) + abs(x[i, k]) * bounds[k, j]
                bounds[i, j] += inherited + (abs(term) + abs(x[i, j]) if term else 0)
                x[i, j] -= term
    return order, x, bounds, clear


def _lu(x: Any) -> tuple[Expected, Expected, Expected]:
    *batch, rows, columns = x.shape
    rank, permutation = min(rows, columns), np.zeros((*batch, rows, rows), x.dtype)
    packed, bounds = np.zeros_like(x), np.zeros(x.shape)
    for index in np.ndindex(*batch):
        with mpmath.workprec(160):
            order, packed[index], bounds[index], _ = _eliminated(x[index])
        permutation[index][order, range(rows)] = 1
    return (
        Expected(permutation, 0),
        Expected(np.tril(packed[..., :rank], -1) + np.eye(rows, rank), np.tril(bounds[..., :rank], -1)),
        Expected(np.triu(packed[..., :rank, :]), np.triu(bounds[..., :rank, :])),
    )


def _einsum(subscripts: str, *arrays: Any) -> Expected:
    """Add up one product for each value of all the labels. An ellipsis gets digits for labels."""
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    terms = [
        term.replace("...", "0123456789"[: x.ndim + 3 - len(term)][::-1])
        for term, x in zip(left.split(","), arrays, strict=True)
    ]
    shapes = [dict(zip(term, x.shape, strict=True)) for term, x in zip(terms, arrays, strict=True)]
    sizes = {c: np.broadcast_shapes(*[each.get(c, 1) for each in shapes])[0] for c in "".join(terms)}
    right = right.replace("...", "".join(sorted(filter(str.isdigit, sizes), reverse=True)))
    value = np.zeros([sizes[c] for c in right], arrays[0].dtype)
    magnitude = np.zeros(value.shape)
    for index in itertools.product(*map(range, sizes.values())):
        place = dict(zip(sizes, index, strict=True))
        product = math.prod(
            at(x, tuple(map(place.__getitem__, t))) for t, x in zip(terms, arrays, strict=True)
        )
        value[tuple(place[c] for c in right)] += product
        magnitude[tuple(place[c] for c in right)] += abs(product)
    return Expected(value, magnitude)


def _finite(x: Any) -> Any:
    return np.asarray(np.nan_to_num(x, posinf=1, neginf=-1))


@st.composite
def _vectors(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    shape, order = draw(some.shapes()), draw(st.sampled_from([2, 2, 1, INF, 3, 2.5, 40]))
    return Call(draw(some.arrays(dtypes, shape, extreme=True)), axis=draw(some.axes_of(shape)), ord=order)


@st.composite
def _pairs_of_vectors(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    shape = draw(some.shapes(least=1))
    axis = draw(some.axis_of(shape))
    index = axis % len(shape)
    a, b = (
        tuple(size if each == index else draw(st.sampled_from([size, 1])) for each, size in enumerate(shape))
        for _ in range(2)
    )
    shapes = draw(st.permutations([a, b[draw(st.integers(0, index)) :]]))
    return Call(*[draw(some.arrays(dtypes, each, extreme=True)) for each in shapes], axis=axis)


@st.composite
def _rows(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    batch, columns = draw(some.shapes(most=1, long=False)), draw(st.sampled_from([5, 3, 9, 37, 1, 0]))
    shapes = [(*draw(some.broadcastable_to(batch)), draw(some.SIZES), columns) for _ in range(2)]
    a, b = (draw(some.arrays(dtypes, shape, extreme=True)) for shape in shapes)
    if a.size and b.size and a.dtype == b.dtype and draw(st.booleans()):  # rows that differ in one place
        b[..., 0, 1:] = a.reshape(-1, columns)[-1, 1:]
    return Call(a, b)


@st.composite
def _matrices(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    batch, shape = draw(some.shapes(most=2, long=False)), [min(draw(some.SIZES), 4) for _ in range(2)]
    x = _finite(draw(some.arrays(dtypes, (*[min(size, 2) for size in batch], *shape))))
    for index in np.ndindex(*x.shape[:-2]):
        if not _eliminated(x[index].astype(np.result_type(x, np.float32)))[3]:
            x[index] = np.triu(x[index])[::-1] if x[index].any() else 0  # Its pivots need no arithmetic.
    return Call(x)


@st.composite
def _expressions(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    sizes = {label: draw(st.sampled_from([2, 3, 2, 3, 1, 4, 0])) for label in "ijkB"}
    batch = tuple(min(size, 2) for size in draw(some.shapes(most=2, long=False)))
    terms, arrays = [], []
    for _ in range(draw(st.sampled_from([2, 2, 1, 3, 4]))):
        own = {label: draw(st.sampled_from([size, size, size, 1])) for label, size in sizes.items()}
        labels = draw(st.lists(st.sampled_from("ijkB"), max_size=3))
        shape = [own[label] for label in labels]
        if draw(st.booleans()):
            labels.insert(place := draw(st.integers(0, len(labels))), "...")
            shape[place:place] = draw(some.broadcastable_to(batch))
        terms.append("".join(labels))
        # Whether an infinity ends as NaN depends on the order of the contractions.
        arrays.append(_finite(draw(some.arrays(dtypes, tuple(shape)))))
    subscripts = draw(st.sampled_from([",", " , "])).join(terms)
    if draw(st.booleans()):
        kept = [label for label in sizes if label in subscripts and draw(st.booleans())]
        subscripts += "->" + "".join(draw(st.permutations(kept + ["..."] * ("..." in subscripts))))
    return Call(subscripts, *arrays)


def _is_idempotent(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    once = run(pt.normalize, *call.args, **call.kwargs)
    return run(pt.normalize, once, **call.kwargs), once


def _is_symmetric_and_odd(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    a, b = call.args
    return run(pt.cosine_similarity, b * -3, a, **call.kwargs), -run(
        pt.cosine_similarity, a, b, **call.kwargs
    )


def _swap_transposes_and_shift_does_nothing(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    a, b = call.args
    return run(pt.cdist, b + 1024, a + 1024), run(pt.cdist, a, b).mT


def _factors_multiply_back(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    permutation, lower, upper = run(pt.lu, *call.args)
    return permutation @ lower @ upper, call.args[0]


def _agrees_with_numpys_notation(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    return run(pt.einsum, *call.args), np.einsum(*call.args)


_COMPLEX_PAIR = Refusal(Call(ones(1, 1), np.ones((1, 1), "complex64")), TypeError, "expected real input")
_EXTREME = f32([[3e37, 4e37], [3e-30, -4e-30], [0, 0], [NAN, 1]])
_SQUARE = f32([[1, 2], [3, 4]])
_FAR = f32([[1e7] * 8, [1e7] * 7 + [1e7 + 1], [-1e7] * 8])
_CLOSE = f32([[5, 1, 1, 1, 3], [1, 1, 1, 1, 0]])

SPECS = [
    Spec(
        pt.normalize,
        "real",
        _vectors,
        _normalize,
        ulps=6,
        example=Call(sample(4, 5)),
        laws=[_is_idempotent],
        edges=[
            *(
                Edge(Call(_EXTREME, ord=order), f32([[3, 4], [3, -4], [0, 0], [NAN, NAN]]) / norm)
                for order, norm in [(2, 5), (1, 7), (INF, 4), (3, 91 ** (1 / 3)), (1000, 4)]
            ),
            Edge(Call(np.array([[1.2e308, 1.6e308], [3e-300, 4e-300]])), [[0.6, 0.8]] * 2),
            Edge(Call(np.array([3e4, 4e4], "float16")), np.array([0.6, 0.8], "float16")),
            Edge(Call(f32([INF, 1])), f32([NAN, 0])),
            Edge(Call(ones(2, 0)), ones(2, 0)),
        ],
        refusals=[
            *BAD_SLICES,
            Refusal(Call(ones(2), ord=0), ValueError, "ord must be 1 or more, got 0"),
            Refusal(Call(ones(2), ord="fro"), TypeError, "ord must be a real number"),
        ],
        kinks=[
            *(Edge(Call(f32([0, 0]), ord=order), [0, 0]) for order in (1, 1.5, 2, INF)),
            *(Edge(Call(f32([0, 2]), ord=order), [0.5, 0]) for order in (1.5, 2, INF)),
        ],
    ),
    Spec(
        pt.cosine_similarity,
        "real",
        _pairs_of_vectors,
        _cosine_similarity,
        ulps=6,
        example=Call(sample(4, 5), sample(5)),
        laws=[_is_symmetric_and_odd],
        edges=[
            Edge(Call(_EXTREME, f32([0, 3e38])), f32([0.8, -0.8, 0, NAN])),
            Edge(Call(np.array([3e-300, 4e-300]), np.array([1e-300, 0])), 0.6),
            Edge(Call(np.array([100, 100], "int8"), np.array([-128, -128], "int8")), -1.0),
            Edge(Call(ones(2, 0), ones(0)), f32([0, 0])),
        ],
        refusals=[
            _COMPLEX_PAIR,
            Refusal(Call(ones(2, 3), ones(2, 1)), ValueError, r"\(2, 3\) and b is \(2, 1\), which differ"),
            Refusal(Call(ones(2, 3), ones(4, 3)), ValueError, r"\(2, 3\) and \(4, 3\) do not broadcast"),
            Refusal(Call(ones(3), ones(3), 1), ValueError, "axis 1 is out of range"),
        ],
        kinks=[Edge(Call(f32([[0, 0], [2, 0], [0, 2]]), f32([1, 0])), [[0, 0], [0, 0], [1.5, 0]])],
    ),
    Spec(
        pt.cdist,
        "real",
        _rows,
        _cdist,
        ulps=16,  # A product is trusted until it cancels three bits, and the root halves that error.
        example=Call(sample(4, 6), sample(3, 6)),
        laws=[_swap_transposes_and_shift_does_nothing],
        edges=[
            Edge(Call(_EXTREME, f32([[0, 0]])), f32([[5e37], [5e-30], [0], [NAN]])),
            Edge(Call(_FAR[:2], _FAR), f32([[0, 1, 8**0.5 * 2e7], [1, 0, 8**0.5 * 2e7]])),
            Edge(Call(np.full((1, 9), 1e300), np.array([[-1e300], [INF]]) * np.ones(9)), [[6e300, INF]]),
            Edge(Call(np.zeros((1, 9), "uint8"), np.full((1, 9), 255, "uint8")), [[765.0]]),
            Edge(Call(ones(2, 0), ones(1, 0)), f32([[0], [0]])),
        ],
        refusals=[
            _COMPLEX_PAIR,
            Refusal(Call(ones(3), ones(2, 3)), ValueError, r"rank of 2 or more.*\(3,\) and \(2, 3\)"),
            Refusal(Call(ones(2, 3), ones(2, 1)), ValueError, "rows of one length"),
            Refusal(Call(ones(2, 1, 3), ones(3, 1, 3)), ValueError, "leading axes do not broadcast"),
        ],
        kinks=[
            Edge(Call(f32([[0, 0]]), f32([[0, 0], [3, 4]])), [[-1.2, -1.6]]),
            Edge(Call(_CLOSE[1:], _CLOSE), [[-0.8, 0, 0, 0, -0.6]]),
        ],
    ),
    Spec(
        pt.lu,
        "floating",
        _matrices,
        _lu,
        ulps=2,
        example=Call(sample(2, 4, 4)),
        laws=[_factors_multiply_back],
        edges=[
            Edge(Call(f32([[1e-20, 1], [1, 1]])), ([[0, 1], [1, 0]], [[1, 0], [1e-20, 1]], [[1, 1], [0, 1]])),
            Edge(
                Call(np.array([[1, 2], [-1, -2]], "int8")),
                ([[1, 0], [0, 1]], [[1, 0], [-1, 1]], [[1, 2], [0, 0]]),
            ),
            Edge(Call(f32([[0, 1], [0, 2]])), ([[1, 0], [0, 1]], [[1, 0], [0, 1]], [[0, 1], [0, 2]])),
            Edge(
                Call(f32([[1], [2], [4]])), ([[0, 0, 1], [0, 1, 0], [1, 0, 0]], [[1], [0.5], [0.25]], [[4]])
            ),
            Edge(Call(f32([[1e38], [2e38]])), ([[0, 1], [1, 0]], [[1], [0.5]], f32([[2e38]]))),
            Edge(Call(ones(2, 0)), ([[1, 0], [0, 1]], ones(2, 0), ones(0, 0))),
        ],
        refusals=[Refusal(Call(ones(3)), ValueError, r"rank of 2 or more, but is \(3,\)")],
        kinks=[Edge(Call(f32([[1, 0], [0, 0]])), [[1, 2], [3, 4]])],
    ),
    Spec(
        pt.einsum,
        "any",
        _expressions,
        _einsum,
        ulps=6,
        example=Call("bij,jk,k->bi", sample(4, 3, 2), sample(2, 5), sample(5)),
        laws=[_agrees_with_numpys_notation],
        edges=[
            Edge(Call("ii", _SQUARE), f32(5)),
            Edge(Call("ba", _SQUARE), _SQUARE.T),
            Edge(Call("aB", _SQUARE), _SQUARE.T),
            Edge(Call("ij,jk", ones(2, 0), ones(0, 1)), f32([[0], [0]])),
            Edge(Call("i,i", f32([2]), f32([1, 2, 3])), f32(12)),
            Edge(Call("i->", np.array([100, 100], "int8")), np.array(-56, "int8")),
            Edge(Call("i,i", *[np.ones(4096, "float16")] * 2), np.array(4096, "float16")),
            # Each has 2**32 true terms.
            Edge(Call("i,j->", *[np.ones(1 << 16, bool)] * 2), np.array(True)),
            Edge(Call("ab,bc,cd->", *[np.ones((256, 256), bool)] * 3), np.array(True)),
        ],
        refusals=[
            Refusal(Call("i,i", ones(2)), ValueError, r"2 term\(s\) for 1 operand"),
            Refusal(Call("i", ones(2, 2)), ValueError, "operand 0 the labels 'i', but it has 2 axes"),
            Refusal(Call("i,i", ones(2), ones(3)), ValueError, r"'i' .* several sizes.*\(2,\), \(3,\)"),
            Refusal(Call("ii", ones(1, 2)), ValueError, "'i' .* several sizes"),
            Refusal(Call("...,...", ones(2), ones(3)), ValueError, "an axis of ... .* several sizes"),
            Refusal(Call("i1", ones(2, 2)), ValueError, "'1' in operand 0"),
            Refusal(Call("...i...", ones(2)), ValueError, "only letters and one ..."),
            Refusal(Call("i->j", ones(2)), ValueError, "'j' must be in an operand"),
            Refusal(Call("i->ii", ones(2)), ValueError, "once in the result"),
            Refusal(Call("...i->i", ones(2, 2)), ValueError, "needs ... in the result"),
            Refusal(Call(0, ones(2)), TypeError, "subscripts must be a string"),
        ],
        kinks=[Edge(Call("ii->i", _SQUARE), [[1, 0], [0, 2]])],
    ),
]
