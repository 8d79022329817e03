"""Specs of the dense and embedding layers, and of the pixel shuffles."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from hypothesis import strategies as st

import portensor as pt

from .. import strategies as some
from ..spec import Call, Edge, Expected, Law, Refusal, Spec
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


def _embedding_bag(table: Any, ids: Any, offsets: Any = None, mode: str = "mean", **options: Any) -> Expected:
    weights, padding = options.get("per_sample_weights"), options.get("padding_idx")
    ends = [*offsets, ids.size] if offsets is not None else [i * ids.shape[1] for i in range(len(ids) + 1)]
    ends = ends[: -1 if options.get("include_last_offset") else None]
    value, magnitude = np.zeros((2, len(ends) - 1, table.shape[1]))
    for bag in range(len(value)):
        rows = [
            table[ids.flat[place]] * (1 if weights is None else weights.flat[place])
            for place in range(ends[bag], ends[bag + 1])
            if padding is None or ids.flat[place] != padding % len(table)
        ]
        if rows:
            value[bag], magnitude[bag] = (getattr(np, mode)(x, axis=0) for x in (rows, np.abs(rows)))
    return Expected(value, magnitude)


@st.composite
def _bags(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    rows, width, bags, length = draw(st.integers(1, 5)), *draw(some.shapes(3, 3))
    options: dict[str, Any] = {
        "mode": draw(st.sampled_from(["sum", "mean", "max"])),
        "padding_idx": draw(st.sampled_from([None, None, 0, -1])),
    }
    ids = draw(some.indices(draw(st.sampled_from([(bags, length), (bags + length,)])), rows, negative=False))
    if ids.ndim == 1:
        starts = draw(st.lists(st.integers(0, ids.size), max_size=3))
        options |= {"offsets": [0, *sorted(starts)], "include_last_offset": draw(st.booleans())}
    if options["mode"] == "sum" and draw(st.booleans()):
        options["per_sample_weights"] = draw(moderate(dtypes, ids.shape, finite=True))
    return _lookup(draw(moderate(dtypes, (rows, width))), ids, **options)


def _sums_the_embeddings(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    table, ids = np.nan_to_num(call.kwargs["table"], posinf=1, neginf=-1), call.kwargs["ids"].reshape(1, -1)
    rows = run(pt.nn.embedding, table=table, ids=ids)
    return run(pt.nn.embedding_bag, table=table, ids=ids, mode="sum"), rows.sum(1)


def _shuffled(name: str, x: Any, factor: int) -> Expected:
    if not x.size:  # torch returns an empty input as it is.
        c, h, w = x.shape[-3:]
        up = (c // factor**2, h * factor, w * factor)
        down = (c * factor**2, h // factor, w // factor)
        return Expected(x.reshape(*x.shape[:-3], *(up if name == "pixel_shuffle" else down)), 0)
    return Expected(x.ravel()[by_torch(name, np.arange(x.size).reshape(x.shape), factor)], 0)


@st.composite
def _images(draw: st.DrawFn, dtypes: st.SearchStrategy[str], powers: tuple[int, ...]) -> Call:
    """Draw a factor, and an array whose last three sizes are multiples of these powers of it."""
    shape, factor = draw(some.shapes(3, 4)), draw(st.integers(1, 3))
    sizes = [min(size, 3) * factor**power for size, power in zip(shape[-3:], powers, strict=True)]
    return Call(draw(some.arrays(dtypes, (*shape[:-3], *sizes))), factor)


def _undone_by(op: Callable[..., Any], inverse: Callable[..., Any]) -> Law:
    def undone(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
        return run(inverse, run(op, *call.args), call.args[1]), call.args[0]

    return undone


def _is_affine(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    x, *rest = call.args
    return run(pt.nn.linear, x, *rest) + run(pt.nn.linear, -x, *rest), 2 * run(pt.nn.linear, x * 0, *rest)


def _is_take(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    return run(pt.nn.embedding, **call.kwargs), run(pt.take, *call.arrays())


_PADDED = _lookup(f32([[1], [2], [3]]), i32([[2, 0], [0, 2]]), padding_idx=-1)
_SPOILT = f32([[NAN], [-2], [-4]]), i32([0, 1, 0, 2])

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
    Spec(
        pt.nn.embedding_bag,
        "real",
        _bags,
        _embedding_bag,
        ulps=6,
        example=_lookup(sample(6, 5), i32([[1, 4], [0, 1], [5, 2]]), mode="mean"),
        laws=[_sums_the_embeddings],
        edges=[
            *(
                Edge(_lookup(*_SPOILT, offsets=[0, 1, 1], mode=mode, padding_idx=0), f32([[0], [0], [last]]))
                for mode, last in {"sum": -6, "mean": -3, "max": -2}.items()
            ),
            Edge(_lookup(f32([[3e38]]), i32([[0, 0]])), f32([[3e38]])),
            Edge(_lookup(ones(2, 3), i32([1]), offsets=[]), ones(0, 3)),
        ],
        refusals=[
            Refusal(_lookup(ones(3, 2), i32([[3]])), IndexError, r"index 3 is out of range for range\(3\)"),
            Refusal(_lookup(ones(3, 2), i32([0])), ValueError, "or a vector with offsets"),
            Refusal(_lookup(ones(3, 2), i32([[0]]), offsets=[0]), ValueError, "must be vectors"),
            Refusal(_lookup(ones(3, 2), i32([[0]]), mode="min"), ValueError, "mode must be"),
            Refusal(_lookup(ones(3, 2), i32([[0]]), per_sample_weights=ones(1, 1)), ValueError, "mode 'sum'"),
        ],
        kinks=[Edge(_lookup(*_SPOILT, offsets=[0], padding_idx=0), [[0], [0.5], [0.5]])],
        indices=1,
        pace=0.5,
    ),
    Spec(
        pt.nn.pixel_shuffle,
        "any",
        partial(_images, powers=(2, 0, 0)),
        partial(_shuffled, "pixel_shuffle"),
        ulps=0,
        example=Call(sample(4, 8, 3, 2), 2),
        laws=[_undone_by(pt.nn.pixel_shuffle, pt.nn.pixel_unshuffle)],
        edges=[Edge(Call(f32([[[1]], [[NAN]], [[INF]], [[4]]]), 2), f32([[[1, NAN], [INF, 4]]]))],
        refusals=[
            Refusal(Call(ones(4, 4), 2), ValueError, r"x must be \(..., channels, height, width\)"),
            Refusal(Call(ones(6, 1, 1), 2), ValueError, "4, must divide the 6 channels"),
            Refusal(Call(ones(4, 1, 1), 0), ValueError, "upscale_factor must be at least 1"),
            Refusal(Call(ones(4, 1, 1), 2.0), TypeError, "upscale_factor must be an integer"),
        ],
        pace=0.3,
    ),
    Spec(
        pt.nn.pixel_unshuffle,
        "any",
        partial(_images, powers=(0, 1, 1)),
        partial(_shuffled, "pixel_unshuffle"),
        ulps=0,
        example=Call(sample(4, 3, 4, 6), 2),
        laws=[_undone_by(pt.nn.pixel_unshuffle, pt.nn.pixel_shuffle)],
        edges=[Edge(Call(f32([[[1, NAN], [INF, 4]]]), 2), f32([[[1]], [[NAN]], [[INF]], [[4]]]))],
        refusals=[
            Refusal(Call(ones(1, 2, 3), 2), ValueError, "must divide the height and the width"),
            Refusal(Call(ones(1, 2, 2), -1), ValueError, "downscale_factor must be at least 1"),
        ],
        pace=0.3,
    ),
]
