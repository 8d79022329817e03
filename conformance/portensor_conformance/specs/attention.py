"""The spec of attention."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from hypothesis import strategies as st

import portensor as pt

from .. import strategies as some
from ..spec import Call, Edge, Expected, Refusal, Spec
from ..strategies import Shape
from .building import INF, NAN, f32, ones, sample
from .spatial import in_torch

_attend = pt.nn.scaled_dot_product_attention
#: The axes before the last two, of the queries and of the keys and values.
_LEADING = st.sampled_from(
    [
        ((2, 4), (2, 2)),
        ((), ()),
        ((2,), (2,)),
        ((2, 3), (2, 3)),
        ((3,), (1,)),
        ((6,), (2,)),
        ((2, 2), ()),
        ((2, 4), (1, 2)),
        ((1, 2), (3, 2)),
        ((4,), (2, 2)),
        ((2, 1, 2), (2, 2)),
        ((0, 2), (0, 2)),
    ]
)


@st.composite
def _moderate(draw: st.DrawFn, dtypes: st.SearchStrategy[str], shape: Shape) -> Any:
    """Draw finite values whose scores leave the weights well conditioned."""
    x = draw(some.arrays(dtypes, shape))
    return np.asarray(x % 3 if x.dtype.kind in "iu" else np.where(np.isfinite(x), x, 1), x.dtype)


def _taking_part(mask: Any, is_causal: bool, shape: Shape) -> Any:
    allowed = np.ones(shape, bool)
    if mask is not None:
        allowed &= mask if mask.dtype == bool else mask != -INF
    return np.tril(allowed) if is_causal else allowed


@st.composite
def _calls(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    (heads, shared), widths = draw(_LEADING), st.sampled_from([3, 1, 4, 16])
    rows, keys = (draw(st.sampled_from([3, 5, 1, 2, 4, 19, 40, 0])) for _ in range(2))
    depth = draw(widths)
    shapes = (*heads, rows, depth), (*shared, keys, depth), (*shared, keys, draw(widths))
    q, k, v = (draw(_moderate(dtypes, shape)) for shape in shapes)
    rng, mask = np.random.default_rng(draw(st.integers(0, 2**16))), None
    if kind := draw(st.sampled_from(["boolean", "", "additive"])):
        shape = draw(some.broadcastable_to((*heads, rows, keys)))
        mask = np.asarray(rng.random(shape) < 0.6)
        if kind == "additive" and (bias := draw(_moderate(dtypes, shape))).dtype.kind == "f":
            mask = np.where(mask, bias, -INF).astype(bias.dtype)
    is_causal = draw(st.booleans())
    for x in (k, v):
        if x.dtype.kind == "f" and x.size and draw(st.booleans()):
            key = rng.integers(keys)
            read = _taking_part(mask, is_causal, (*heads, rows, keys))[..., key].any()
            x[..., key, 0] = NAN if read else draw(st.sampled_from([INF, NAN, -INF]))
    scale, softcap = (
        draw(st.sampled_from([None, 0.5, 2, -1, 0])),
        draw(st.sampled_from([None, None, 1.5, 30])),
    )
    return Call(q, k, v, mask, is_causal, scale, softcap=softcap)


def _attended(
    q: Any,
    k: Any,
    v: Any,
    attn_mask: Any = None,
    is_causal: bool = False,
    scale: Any = None,
    softcap: Any = None,
) -> Expected:
    """Give torch finite keys and values, and then spoil the results that read any other."""
    if min(q.ndim, k.ndim) > 2 and k.shape[-3] < q.shape[-3]:
        k, v = (np.repeat(x, q.shape[-3] // k.shape[-3], axis=-3) for x in (k, v))
    leading = np.broadcast_shapes(q.shape[:-2], k.shape[:-2])
    q, k, v = (np.broadcast_to(x, (*leading, *x.shape[-2:])) for x in (q, k, v))
    allowed = _taking_part(attn_mask, is_causal, (*q.shape[:-1], k.shape[-2]))
    spoilt = allowed @ (~np.isfinite(v) | ~np.isfinite(k).all(axis=-1, keepdims=True))
    if attn_mask is not None or is_causal:  # The whole row is then NaN, as the op documents.
        spoilt = spoilt.any(axis=-1, keepdims=True)
    k, v = (np.where(np.isfinite(x), x, 0) for x in (k, v))
    factor = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    bias = np.where(allowed, 0.0 if attn_mask is None or attn_mask.dtype == bool else attn_mask, 0.0)
    # An error in a score is a relative error in its weight.
    spread = np.max(abs(q) @ abs(k.mT) * abs(factor) + abs(bias), axis=-1, keepdims=True, initial=0)
    if softcap is not None:  # which torch lacks
        scores = q @ k.mT * factor
        bias = bias + softcap * np.tanh(scores / softcap) - scores
    value, size = (
        in_torch("scaled_dot_product_attention", q, k, x, np.where(allowed, bias, -INF), scale=scale)
        for x in (v, abs(v))
    )
    return Expected(np.where(spoilt, NAN, value), size * (1 + spread))


def _the_order_of_the_keys_is_nothing(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    (q, k, v, *_), options = call.args, {"scale": call.args[5], **call.kwargs}
    return run(_attend, q, k, v, **options), run(_attend, q, k[..., ::-1, :], v[..., ::-1, :], **options)


def _causal_is_a_lower_triangle(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    q, k, v, *_ = call.args
    return run(_attend, q, k, v, is_causal=True), run(
        _attend, q, k, v, np.tri(q.shape[-2], k.shape[-2], dtype=bool)
    )


_ZEROS, _VALUES = f32([[0], [0]]), f32([[3], [5]])
_ONE_ROW = np.asarray([[False, False], [True, True]])
_SPOILT = f32([[1], [-1], [NAN]]), f32([[3], [5], [INF]])

SPECS = [
    Spec(
        _attend,
        "real",
        _calls,
        _attended,
        ulps=5,
        example=Call(sample(4, 2, 3, 2), sample(4, 1, 5, 2), sample(4, 1, 5, 3), is_causal=True),
        laws=[_the_order_of_the_keys_is_nothing, _causal_is_a_lower_triangle],
        edges=[
            Edge(Call(_ZEROS, _ZEROS, _VALUES, _ONE_ROW), f32([[0], [4]])),
            Edge(Call(_ZEROS, _ZEROS, _VALUES, f32([[-INF, -INF], [7, 7]])), f32([[0], [4]])),
            Edge(Call(_ZEROS, _ZEROS, _VALUES, np.asarray([False, True]), True), f32([[0], [5]])),
            Edge(Call(_ZEROS, *_SPOILT, is_causal=True), f32([[3], [4]])),
            # One row reads the NaN, and the other does not.
            Edge(Call(_ZEROS, _ZEROS, f32([[3], [NAN]]), is_causal=True), f32([[3], [NAN]])),
            Edge(Call(f32([[1e15], [-1e15]]), f32([[1e15], [2e15]]), _VALUES), f32([[5], [3]])),
            Edge(Call(*[x.astype("float16") for x in (_ZEROS + 300, _ZEROS + 300, _VALUES)]), [[4], [4]]),
        ],
        refusals=[
            Refusal(Call(ones(2), ones(3, 2), ones(3, 2)), ValueError, r"\(2,\)"),
            Refusal(Call(ones(3, 2), ones(3, 4), ones(3, 2)), ValueError, r"\(3, 4\)"),
            Refusal(Call(ones(3, 2), ones(3, 2), ones(4, 2)), ValueError, r"\(4, 2\)"),
            Refusal(Call(ones(3, 1, 2), ones(2, 1, 2), ones(2, 1, 2)), ValueError, r"\(2, 1, 2\)"),
            Refusal(Call(_ZEROS, _ZEROS, _VALUES, np.ones((2, 3), bool)), ValueError, "attn_mask"),
            Refusal(
                Call(_ZEROS, _ZEROS, _VALUES, np.ones(2, "int32")), TypeError, "attn_mask must be boolean"
            ),
            Refusal(Call(_ZEROS, _ZEROS, _VALUES, softcap=0), ValueError, "softcap"),
            Refusal(Call(_ZEROS, _ZEROS, _VALUES, scale="1"), TypeError, "scale"),
        ],
        kinks=[
            Edge(Call(_ZEROS, f32([[1], [-1]]), _VALUES, _ONE_ROW), [[0], [-2]]),
            Edge(Call(_ZEROS, *_SPOILT, np.asarray([True, True, False])), [[-1], [-2]]),
            Edge(Call(_ZEROS, *_SPOILT, is_causal=True), [[0], [-2]]),
        ],
        indices=3,
    )
]
