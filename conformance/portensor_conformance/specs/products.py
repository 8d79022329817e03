"""Specs of the outer products and the matrix products."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from hypothesis import strategies as st

import portensor as pt

from .. import strategies as some
from ..spec import Call, Edge, Expected, Refusal, Spec
from .along_axis import addends
from .building import NAN, Index, addend, at, f32, ones, sample, sum_of_terms, times


@st.composite
def _outers(draw: st.DrawFn, dtypes: st.SearchStrategy[str], any_axis: bool = True) -> Call:
    shape = draw(some.shapes(1))
    axis = draw(some.axis_of(shape)) if any_axis else -1
    a, b = ([1 if draw(st.integers(0, 3)) == 3 else size for size in shape] for _ in range(2))
    b[axis] = draw(some.SIZES)
    arrays = [draw(some.arrays(dtypes, tuple(each))) for each in draw(st.permutations([a, b]))]
    return Call(*arrays, *[axis] * any_axis)


def _outer(a: Any, b: Any, axis: int = -1) -> Expected:
    axis %= a.ndim
    shape = [n if m == 1 else m for m, n in zip(a.shape, b.shape, strict=True)]
    shape[axis : axis + 1] = a.shape[axis], b.shape[axis]
    return sum_of_terms(
        shape, a, lambda i: [at(a, i[: axis + 1] + i[axis + 2 :]) * at(b, i[:axis] + i[axis + 1 :])]
    )


@st.composite
def _products(draw: st.DrawFn, dtypes: st.SearchStrategy[str], shifted: bool = False) -> Call:
    rows, inner, columns = (draw(some.SIZES) for _ in range(3))
    batches = [draw(some.shapes(0, most, long=False)) for most in draw(st.permutations([1, 2]))]
    flips = draw(st.booleans()), draw(st.booleans())
    a, b = (
        draw(some.arrays(dtypes, (*batch, *(matrix[::-1] if flip else matrix))))
        for batch, matrix, flip in zip(batches, [(rows, inner), (inner, columns)], flips, strict=True)
    )
    shape, alpha = (*batches[0], *batches[1], rows, columns), draw(some.WEIGHTS)
    if shifted:
        bias = draw(some.arrays(dtypes, draw(some.broadcastable_to(shape))))
        return Call(a, b, bias, alpha=alpha, transpose_x=flips[0], transpose_w=flips[1])
    return Call(
        a, b, alpha=alpha, transpose_a=flips[0], transpose_b=flips[1], **draw(addends(dtypes, shape, "beta"))
    )


def _product(
    a: Any,
    b: Any,
    alpha: Any = 1,
    c: Any = None,
    beta: Any = 1,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Expected:
    a, b = np.swapaxes(a, -1, -2) if transpose_a else a, np.swapaxes(b, -1, -2) if transpose_b else b

    def terms(i: Index) -> list[Any]:
        left, right = a[i[: a.ndim - 2]], b[i[a.ndim - 2 : -2]]
        products = [times(alpha, left[i[-2], k] * right[k, i[-1]]) for k in range(a.shape[-1])]
        return products + addend(c, beta, i)

    return sum_of_terms((*a.shape[:-2], *b.shape[:-2], a.shape[-2], b.shape[-1]), a, terms)


def _shifted(
    x: Any, w: Any, b: Any, alpha: Any = 1, transpose_x: bool = False, transpose_w: bool = False
) -> Expected:
    return _product(x, w, alpha, b, 1, transpose_x, transpose_w)


def _swapping_operands_transposes(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    a, b, *given = call.args
    axis = (given or [-1])[0] % a.ndim
    return run(pt.outer_dim if given else pt.outer, *call.args), np.swapaxes(
        run(pt.outer_dim, b, a, axis), axis, axis + 1
    )


def _identity_is_neutral(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    a = call.args[0]
    return run(pt.matrix_mul, a, np.eye(a.shape[-1], dtype=a.dtype)), a


def _zero_weight_leaves_the_bias(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    result = run(pt.mul_and_shift, *call.args, **call.kwargs | {"alpha": 0})
    return result, np.broadcast_to(call.args[2], result.shape)


def _bad_outers(*axis: int) -> list[Refusal]:
    return [
        Refusal(Call(ones(2, 3), ones(3), *axis), ValueError, r"same rank.*\(2, 3\).*\(3,\)"),
        Refusal(Call(ones(), ones(), *axis), ValueError, "rank, of 1 or more"),
        Refusal(Call(ones(2, 3), ones(3, 4), *axis), ValueError, r"\(2, 3\).*\(3, 4\).*do not broadcast"),
    ]


def _bad_products(*bias: Any) -> list[Refusal]:
    return [
        Refusal(Call(ones(3), ones(3, 2), *bias), ValueError, r"rank of 2 or more.*\(3,\)"),
        Refusal(Call(ones(2, 3), ones(2, 3), *bias), ValueError, r"\(2, 3\).*3 columns do not match 2 rows"),
    ]


SPECS = [
    Spec(
        pt.outer,
        "any",
        partial(_outers, any_axis=False),
        _outer,
        ulps=2,
        example=Call(sample(4, 3), sample(4, 2)),
        laws=[_swapping_operands_transposes],
        edges=[
            Edge(Call(np.array([7, -8], "int8"), np.array([3], "int8")), np.array([[21], [-24]], "int8")),
            Edge(Call(np.asarray([True, False]), np.asarray([True])), np.asarray([[True], [False]])),
        ],
        refusals=_bad_outers(),
    ),
    Spec(
        pt.outer_dim,
        "any",
        _outers,
        _outer,
        ulps=2,
        example=Call(sample(4, 3, 2), sample(1, 5, 2), -2),
        laws=[_swapping_operands_transposes],
        edges=[Edge(Call(f32([[1], [2]]), f32([[NAN, 5]]), -2), f32([[[NAN, 5]], [[NAN, 10]]]))],
        refusals=[*_bad_outers(1), Refusal(Call(ones(2), ones(2), 1), ValueError, "axis 1 is out of range")],
    ),
    Spec(
        pt.matrix_mul,
        "any",
        _products,
        _product,
        ulps=5,
        example=Call(sample(4, 2, 3), sample(2, 5, 3), alpha=0.5, c=sample(5), beta=2, transpose_b=True),
        laws=[_identity_is_neutral],
        edges=[
            Edge(Call(f32([[1, 2]]), f32([[3], [4]]), c=f32(NAN), beta=0), f32([[11]])),
            Edge(Call(ones(1, 0), ones(0, 2)), f32([[0, 0]])),
            Edge(
                Call(np.ones((1, 3000), np.float16), np.ones((3000, 1), np.float16)),
                np.array([[3000]], "float16"),
            ),
        ],
        refusals=[
            *_bad_products(),
            Refusal(Call(ones(2, 2), ones(2, 2), beta=2), ValueError, "beta weights c"),
        ],
    ),
    Spec(
        pt.mul_and_shift,
        "any",
        partial(_products, shifted=True),
        _shifted,
        ulps=5,
        example=Call(sample(4, 3), sample(3, 5), sample(5), alpha=-1.5),
        laws=[_zero_weight_leaves_the_bias],
        edges=[Edge(Call(ones(2, 1), ones(1, 2), f32([[10], [20]]), alpha=2), f32([[12, 12], [22, 22]]))],
        refusals=[
            *_bad_products(0),
            Refusal(Call(ones(2, 3), ones(3, 4), ones(2)), ValueError, r"b is \(2,\).*\(2, 4\)"),
        ],
    ),
]
