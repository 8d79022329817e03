"""Specs of the dense and embedding layers."""

from collections.abc import Callable
from typing import Any

import numpy as np
from hypothesis import strategies as st

import portensor as pt

from .. import strategies as some
from ..spec import Call, Edge, Expected, Refusal, Spec
from .building import INF, NAN, by_torch, f32, i32, moderate, ones, sample


def _linear(x: Any, weight: Any, bias: Any = 0) -> Expected:
    if x.dtype.kind != "f":  # Integers are exact and wrap, and complex numbers do not fit float64.
        value = np.asarray(np.dot(x, weight.T) + bias, x.dtype)
    else:
        value = np.asarray(by_torch("linear", x, weight) + bias)
    return Expected(value, np.dot(abs(x), abs(weight).T) + abs(bias))


def _embedding(table: Any, ids: Any, padding_idx: int | None = None) -> Expected:
    # torch looks up the places of the elements, so that every dtype stays exact.
    places = by_torch("embedding", ids, np.arange(table.size).reshape(table.shape), padding_idx)
    return Expected(table.ravel()[places], 0)


@st.composite
def _layers(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    shape, features = draw(some.shapes(1, 4)), draw(st.tuples(some.SIZES) | some.shapes(0, 1))
    shapes = [shape, (*features, shape[-1])]
    shapes += draw(st.sampled_from([[features], [], [draw(some.broadcastable_to((*shape[:-1], *features)))]]))
    return Call(*[draw(moderate(dtypes, each, finite=True)) for each in shapes])


def _lookup(table: Any, ids: Any, **options: Any) -> Call:
    """The table comes first, as the checks take the first array for the one that decides the dtype."""
    return Call(table=table, ids=ids, **options)


@st.composite
def _lookups(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    shape = draw(some.shapes(2, 2))
    ids = draw(some.indices(draw(some.index_shapes(shape[0])), shape[0], negative=False))
    # Finite differences would give the padding row a gradient, so only the kinks look it up.
    unused = [row for row in range(-shape[0], shape[0]) if row % shape[0] not in ids]
    return _lookup(
        draw(some.arrays(dtypes, shape)), ids, padding_idx=draw(st.sampled_from([None, *unused[::2]]))
    )


def _is_affine(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    x, *rest = call.args
    return run(pt.nn.linear, x, *rest) + run(pt.nn.linear, -x, *rest), 2 * run(pt.nn.linear, x * 0, *rest)


def _is_take(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    return run(pt.nn.embedding, **call.kwargs), run(pt.take, *call.arrays())


_PADDED = _lookup(f32([[1], [2], [3]]), i32([[2, 0], [0, 2]]), padding_idx=-1)

SPECS = [
    Spec(
        pt.nn.linear,
        "any",
        _layers,
        _linear,
        ulps=6,
        example=Call(sample(4, 3, 5), sample(2, 5), sample(2)),
        laws=[_is_affine],
        edges=[
            Edge(Call(ones(2, 1, 0), ones(3, 0), f32([1, 2, 3])), f32([[[1, 2, 3]]] * 2)),
            Edge(Call(f32([[INF, 1], [1, 2]]), f32([[1, 1], [0, 1]])), f32([[INF, NAN], [3, 2]])),
            Edge(Call(np.ones(4096, "float16"), np.ones(4096, "float16")), np.array(4096, "float16")),
        ],
        refusals=[
            Refusal(Call(ones(2, 3), ones(3, 2)), ValueError, r"x is \(2, 3\) and weight is \(3, 2\)"),
            Refusal(Call(ones(), ones(1, 1)), ValueError, r"x is \(\)"),
            Refusal(Call(ones(3), ones(1, 2, 3)), ValueError, r"weight is \(1, 2, 3\)"),
            Refusal(Call(ones(3), ones(2, 3), ones(3)), ValueError, r"bias is \(3,\)"),
        ],
    ),
    Spec(
        pt.nn.embedding,
        "any",
        _lookups,
        _embedding,
        ulps=0,
        example=_lookup(sample(6, 5), i32([[1, 4], [0, 1], [5, 2]])),
        laws=[_is_take],
        edges=[Edge(_PADDED, f32([[[3], [1]], [[1], [3]]]))],
        refusals=[
            Refusal(_lookup(ones(3, 2), i32([3])), IndexError, r"index 3 is out of range for range\(3\)"),
            Refusal(_lookup(ones(3, 2), i32([-1])), IndexError, "index -1 is out of range"),
            Refusal(_lookup(ones(3, 2), ones(1)), TypeError, "ids must hold integers"),
            Refusal(_lookup(ones(3), i32([0])), ValueError, r"table must be .*, but is \(3,\)"),
            Refusal(
                _lookup(ones(3, 2), i32([0]), padding_idx=3), ValueError, "padding_idx 3 is out of range"
            ),
        ],
        kinks=[Edge(_PADDED, [[5], [0], [0]])],
        indices=1,
    ),
]
