"""Specs of interpolation and of adaptive pooling."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from hypothesis import strategies as st

import portensor as pt

from .. import strategies as some
from ..spec import Call, Edge, Expected, Refusal, Result, Spec, Typed
from .building import INF, NAN, f32, i32, ones, sample
from .spatial import BATCHES, PACES, RANKS, by_parts, each, in_torch, last, line, spelled

_SIZES = st.sampled_from([5, 2, 1, 3, 4, 6, 8])
_FACTORS = st.sampled_from([2, 0.5, 1.5, 1, 0.7, 1.1, 2.3, 1 / 3, 3, math.sqrt(2)])
_MODES = ("linear", "cubic", "lanczos", "nearest", "nearest-exact", "area", "linear", "cubic")
_NAMES = {("linear", 2): "bilinear", ("linear", 3): "trilinear", ("cubic", 2): "bicubic"}


@st.composite
def _extents(draw: st.DrawFn, rank: int) -> list[int]:
    sizes = [draw(_SIZES) for _ in range(rank)]
    sizes[draw(st.integers(0, rank - 1))] += draw(st.sampled_from([0, 0, 9, 32]))
    return sizes


@st.composite
def _interpolations(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    rank = draw(st.sampled_from([2, 1, 2, 3]))
    mode = draw(st.sampled_from(_MODES))
    sizes = draw(_extents(rank))
    options: dict[str, Any] = {"mode": draw(st.sampled_from([_NAMES.get((mode, rank), mode), mode]))}
    if draw(st.booleans()):
        options["size"] = draw(spelled(draw(_extents(rank))[::-1]))
    else:
        factors = [factor if size * (factor := draw(_FACTORS)) >= 1 else 2 for size in sizes]
        options["scale_factor"] = draw(spelled(factors))
        options["recompute_scale_factor"] = draw(st.sampled_from([None, True, False]))
    if mode in ("linear", "cubic", "lanczos"):
        corners, smooth = draw(st.sampled_from([None, True, False])), draw(st.booleans())
        options |= {"align_corners": corners, "antialias": smooth and not (corners and mode == "lanczos")}
    x = draw(some.arrays(dtypes, (draw(st.sampled_from([2, 1, 1, 0])), draw(st.integers(1, 3)), *sizes)))
    if mode == "cubic" and x.dtype.kind == "f":  # An end that is repeated has weights of both signs.
        x = np.where(np.isinf(x), NAN, x).astype(x.dtype)
    return Call(x, **options)


def _lanczos_weights(
    old: int,
    size: Any,
    factor: Any,
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    """Return the weights of the filter. Only recent versions of torch have it, and only widened."""
    new = size or math.floor(old * factor)
    spacing = old / new if size or recompute_scale_factor else 1 / factor
    centres = np.linspace(0, old - 1, new) if align_corners else (np.arange(new) + 0.5) * spacing - 0.5
    gaps = (np.arange(old)[:, None] - centres) / (max(spacing, 1) if antialias else 1)
    weights = np.where(abs(gaps) < 3, np.sinc(gaps) * np.sinc(gaps / 3), 0)
    return weights / weights.sum(axis=0)


def _weights(old: int, size: Any, factor: Any, mode: str, **options: Any) -> Any:
    """Return what torch makes of each unit vector along one axis.

    Its kernels for several axes do not all agree with this, or with each other, and lack some modes.
    """
    if mode == "lanczos":
        return _lanczos_weights(old, size, factor, **options)
    units = np.eye(old)[None]
    if not mode.endswith("cubic") and not options.get("antialias"):
        return in_torch(
            "interpolate", units, size, factor, "linear" if "linear" in mode else mode, **options
        )[0]
    amounts = [size and (1, size), factor and (1, factor)]
    mode = "bicubic" if "cubic" in mode else "bilinear" if "linear" in mode else mode
    return in_torch("interpolate", units[:, :, None], *amounts, mode, **options)[0, :, 0]


def _interpolated(
    x: Any, size: Any = None, scale_factor: Any = None, mode: str = "nearest", **options: Any
) -> Result:
    rank, moves, integers = x.ndim - 2, mode.startswith("nearest"), x.dtype == object
    x = x.astype(float) if integers and not moves else x
    magnitude = abs(x)
    for old, *amounts in zip(x.shape[2:], each(size, rank), each(scale_factor, rank), strict=True):
        weights = _weights(old, amounts[0], amounts[1], mode, **options)
        x, magnitude = (np.moveaxis(array, 2, -1) for array in (x, magnitude))
        if moves:
            x = x[..., weights.argmax(axis=0)]
            continue
        # A weight this small is 0 but for the rounding of torch's coordinates, which grows along the axis.
        x = np.where(abs(weights) > 1e-13, x[..., None] * weights, 0).sum(axis=-2)
        magnitude = np.nan_to_num(magnitude, posinf=0) @ (abs(weights) + (weights != 0) * old / 8)
    return (
        Expected(x, 0) if moves else Typed(x, "floating", magnitude) if integers else Expected(x, magnitude)
    )


def _a_constant_stays(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    return run(pt.nn.interpolate, np.full_like(call.args[0], 3), **call.kwargs), 3


@st.composite
def _adaptive_pools(draw: st.DrawFn, dtypes: st.SearchStrategy[str], rank: int) -> Call:
    shape = (*draw(BATCHES), draw(st.sampled_from([2, 1, 3])), *draw(_extents(rank)))
    wanted = st.sampled_from([2, 1, None, 3, 1, 4, 7, 2, 0])
    sizes = [draw(wanted)] * rank if draw(st.booleans()) else [draw(wanted) for _ in range(rank)]
    return Call(draw(some.arrays(dtypes, shape)), draw(spelled(sizes)))


def _adapted(x: Any, output_size: Any, rank: int) -> Expected:
    sizes = [
        old if new is None else new for old, new in zip(x.shape[-rank:], each(output_size, rank), strict=True)
    ]

    def average(x: Any) -> Any:
        return in_torch(f"adaptive_avg_pool{rank}d", x, sizes)

    return Expected(by_parts(average, x), average(abs(x)))


def _adaptive(rank: int) -> Spec:
    op, row, along = getattr(pt.nn, f"adaptive_avg_pool{rank}d"), partial(line, rank), partial(last, rank)

    def one_window_is_the_mean(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
        return run(op, call.args[0], 1), call.args[0].mean(tuple(range(-rank, 0)), keepdims=True)

    return Spec(
        op,
        "floating",
        partial(_adaptive_pools, rank=rank),
        partial(_adapted, rank=rank),
        ulps=4,
        pace=PACES[rank],
        example=Call(sample(4, 2, *along(5, 4)), along(3, 2)),
        laws=[one_window_is_the_mean],
        edges=[
            # The windows have unequal lengths, and a short one does not read its neighbour.
            Edge(Call(row([1, 3, INF, 5, 7]), along(3)), row([2, INF, 6])),
            Edge(Call(row([6e4] * 3000, "float16"), 1), row([6e4], "float16")),
        ],
        refusals=[
            Refusal(Call(ones(*[3] * rank), 1), ValueError, f"a channel axis and {rank} spatial axes"),
            Refusal(Call(row([]), 1), ValueError, "not empty"),
            Refusal(Call(row([1]), (1,) * 4), ValueError, f"one for each of {rank} spatial axes"),
            Refusal(Call(row([1]), -1), ValueError, "output_size must be at least 0"),
            Refusal(Call(row([1]), 1.0), TypeError, "output_size must be an integer"),
        ],
    )


# Products of these sizes overflow 32 bits, and float32 coordinates would be off by hundredths.
_LONG, _LONGER = 70_001, 100_003
_ZIGZAG = abs(np.linspace(-1, _LONG - 2, _LONGER) % 2 - 1)
_IMAGE = ones(1, 1, 2, 2)

SPECS = [
    Spec(
        pt.nn.interpolate,
        "any",
        _interpolations,
        _interpolated,
        ulps=6,
        example=Call(sample(4, 2, 3, 5), (6, 3), mode="bilinear"),
        laws=[_a_constant_stays],
        edges=[
            Edge(Call(line(2, [0, 255], "uint8"), (1, 3)), line(2, [0, 0, 255], "uint8")),
            Edge(Call(line(2, [0, 255], "uint8"), (1, 3), mode="bilinear"), [[[[0, 127.5, 255]]]]),
            Edge(
                Call(line(1, [1, 3, INF]), 5, mode="linear", align_corners=True), line(1, [1, 2, 3, INF, INF])
            ),
            Edge(Call(line(1, [1, NAN, 3]), 2, mode="cubic", align_corners=True), line(1, [1, 3])),
            Edge(
                Call(line(1, [1, NAN, 3, INF, 5]), 3, mode="lanczos", align_corners=True), line(1, [1, 3, 5])
            ),
            # Halfway between elements, the weights are as 225, -50 and 9.
            Edge(Call(line(1, [368, 0, 0, 0, 0, 0]), 1, mode="lanczos"), line(1, [9])),
            Edge(Call(line(1, [7, 0, 0, NAN]), 2, mode="linear", antialias=True), line(1, [3, NAN])),
            Edge(
                Call(i32([[np.arange(_LONG)]]), _LONGER, mode="nearest-exact"),
                i32([[(2 * np.arange(_LONGER) + 1) * _LONG // (2 * _LONGER)]]),
            ),
            Edge(
                Call(f32([[np.arange(_LONG) % 2 + 1]]), _LONGER, mode="linear", align_corners=True),
                f32([[_ZIGZAG + 1]]),
            ),
        ],
        refusals=[
            Refusal(Call(ones(2, 2), 3), ValueError, r"a batch, channels and spatial axes.*\(2, 2\)"),
            Refusal(Call(ones(1, 1, 0), 3), ValueError, "not empty"),
            Refusal(Call(_IMAGE), ValueError, "exactly one of size and scale_factor"),
            Refusal(Call(_IMAGE, 3, 2), ValueError, "exactly one of size and scale_factor"),
            Refusal(Call(_IMAGE, (3, 3, 3)), ValueError, "size must be .* each of 2 spatial axes"),
            Refusal(Call(_IMAGE, 0), ValueError, "size must be at least 1"),
            Refusal(Call(_IMAGE, 2.5), TypeError, "size must be an integer"),
            Refusal(Call(_IMAGE, scale_factor=0.4), ValueError, "leave an element"),
            Refusal(Call(_IMAGE, scale_factor=NAN), ValueError, "scale_factor must be finite"),
            Refusal(Call(_IMAGE, scale_factor="2"), TypeError, "scale_factor must be a real number"),
            Refusal(Call(_IMAGE, 3, mode="sinc"), ValueError, "mode must be one of .*'sinc'"),
            Refusal(Call(_IMAGE, 3, None, "lanczos", True, antialias=True), ValueError, "not both"),
            Refusal(Call(_IMAGE, 3, mode="trilinear"), ValueError, "for 3 spatial axes, but x has 2"),
            Refusal(Call(_IMAGE, 3, align_corners=False), ValueError, "align_corners is for the linear"),
            Refusal(Call(_IMAGE, 3, mode="area", antialias=True), ValueError, "antialias is for the linear"),
            Refusal(Call(_IMAGE, 3, recompute_scale_factor=True), ValueError, "is for scale_factor"),
        ],
    ),
    *map(_adaptive, RANKS),
]
