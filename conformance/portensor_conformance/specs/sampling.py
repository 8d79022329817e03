"""Specs of grid sampling and of deformable convolution."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from hypothesis import strategies as st

import portensor as pt

from ..spec import Call, Edge, Expected, Refusal, Spec
from .building import INF, NAN, Index, f32, moderate, ones, sample, sum_of_terms
from .spatial import each, geometries, in_torch, line, margins

Function = Callable[..., Any]
_BATCHES = st.sampled_from([2, 1, 1, 0])
_SIZES = st.sampled_from([3, 4, 1, 2, 5])


@st.composite
def _coordinates(draw: st.DrawFn, dtypes: st.SearchStrategy[str], shape: Index, reach: float) -> Any:
    """Draw multiples of 1/16. Their places are exact, and often on a pixel or halfway between two."""
    dtype, rng = np.dtype(draw(dtypes)), np.random.default_rng(draw(st.integers(0, 2**16)))
    values = np.round(rng.uniform(-reach, reach, shape) * 16) / 16
    return (abs(values) if dtype.kind == "u" else values).astype(dtype)


@st.composite
def _samplings(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    rank, batch = draw(st.sampled_from([2, 2, 3])), draw(_BATCHES)
    mode = draw(st.sampled_from(["bilinear", "bicubic", "nearest"]))
    shape = (batch, draw(st.sampled_from([2, 1, 3])), *[draw(_SIZES) for _ in range(rank)])
    places = [*[draw(_SIZES) for _ in range(rank - 1)], draw(st.sampled_from([3, 1, 11, 0]))]
    return Call(
        draw(moderate(dtypes, shape, finite=mode == "bicubic")),
        draw(_coordinates(dtypes, (batch, *places, rank), draw(st.sampled_from([1.3, 6])))),
        mode=mode,
        padding_mode=draw(st.sampled_from(["zeros", "border", "reflection"])),
        align_corners=draw(st.booleans()),
    )


def _weights(size: int, coordinates: Any, **options: Any) -> Any:
    """Return ``(batch, pixels, points)``: what torch reads of each unit vector along one axis."""
    units = np.broadcast_to(np.eye(size)[:, None], (len(coordinates), size, 1, size))
    grid = np.stack([coordinates, 0 * coordinates], -1).reshape(len(coordinates), 1, -1, 2)
    return in_torch("grid_sample", units, grid, **options)[:, :, 0]


def _sampled(x: Any, grid: Any, **options: Any) -> Expected:
    options, shape = {"align_corners": False} | options, (*x.shape[:2], *grid.shape[1:-1])
    if 0 in shape:
        return Expected(np.zeros(shape), 0)
    weights = [_weights(size, grid[..., -1 - axis], **options) for axis, size in enumerate(x.shape[2:])]
    subscripts = "nchw,nhp,nwp->ncp" if x.ndim == 4 else "ncdhw,ndp,nhp,nwp->ncp"
    # A pixel that padding repeats has several weights, which may cancel.
    sizes = [abs(each) + (each != 0) / 4 for each in weights]
    magnitude = np.einsum(subscripts, np.nan_to_num(abs(x), posinf=0), *sizes).reshape(shape)
    if x.ndim == 5 and options.get("mode") == "bicubic":  # which torch lacks
        return Expected(np.einsum(subscripts, x, *weights).reshape(shape), magnitude)
    return Expected(in_torch("grid_sample", x, grid, **options), magnitude)


def _the_identity_map_changes_nothing(run: Function, call: Call) -> tuple[Any, Any]:
    x, corners = call.args[0], call.kwargs["align_corners"]
    theta = np.tile(f32(np.eye(x.ndim - 2, x.ndim - 1)), (len(x), 1, 1))
    return run(pt.nn.grid_sample, x, run(pt.nn.affine_grid, theta, x.shape, corners), **call.kwargs), x


@st.composite
def _maps(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    rank, batch = draw(st.sampled_from([2, 3])), draw(_BATCHES)
    size = (batch, 1, *[draw(_SIZES) for _ in range(rank - 1)], draw(st.sampled_from([4, 1, 37, 0])))
    return Call(draw(moderate(dtypes, (batch, rank, rank + 1), finite=True)), size, draw(st.booleans()))


def _grid(theta: Any, size: Index, align_corners: bool = False) -> Expected:
    def place(i: int, length: int) -> float:
        return (2 * i / (length - 1) - 1 if length > 1 else 0) if align_corners else (2 * i + 1) / length - 1

    def terms(index: Index) -> list[Any]:
        point = [*map(place, index[-2:0:-1], size[:1:-1]), 1]
        return list(theta[index[0], index[-1]] * point)

    value = sum_of_terms((size[0], *size[2:], len(size) - 2), theta, terms).value
    return Expected(value, abs(theta).sum(-1)[(slice(None), *[None] * (len(size) - 2))])


def _maps_compose(run: Function, call: Call) -> tuple[Any, Any]:
    theta, *options = call.args
    outer = f32(sample(theta.shape[1], theta.shape[1]))
    return run(pt.nn.affine_grid, outer @ theta, *options), run(pt.nn.affine_grid, *call.args) @ outer.T


def _starts(sizes: Index, kernel: Index, stride: Any = 1, padding: Any = 0, dilation: Any = 1) -> list[range]:
    """Return where the windows along each axis start."""
    pairs = margins(padding, sizes, kernel, stride, dilation)
    axes = zip(sizes, kernel, each(stride, 2), each(dilation, 2), pairs, strict=True)
    return [range(-before, n + after - (k - 1) * d, step) for n, k, step, d, (before, after) in axes]


@st.composite
def _deformations(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    geometry = draw(geometries(2).filter(lambda each: each.sizes[-1] < 20))
    options = {name: getattr(geometry, name) for name in ("stride", "padding", "dilation")}
    kernel, batch = each(geometry.kernel, 2), draw(st.sampled_from([1, 2, 1, 0]))
    channels, groups, sets = draw(st.sampled_from([(2, 1, 2), (2, 2, 1), (1, 1, 1), (6, 3, 2)]))
    filters, taps = groups * draw(st.integers(1, 2)), sets * math.prod(kernel)
    places = list(map(len, _starts(geometry.sizes, kernel, **options)))
    for name, shape in (("bias", (filters,)), ("mask", (batch, taps, *places))):
        options[name] = draw(moderate(dtypes, shape, finite=True) | st.none())
    return Call(
        draw(moderate(dtypes, (batch, channels, *geometry.sizes), finite=True)),
        draw(_coordinates(dtypes, (batch, 2 * taps, *places), 2.5)),
        draw(moderate(dtypes, (filters, channels // groups, *kernel), finite=True)),
        **options,
    )


def _deformed(
    x: Any, offset: Any, weight: Any, bias: Any = None, mask: Any = None, **options: Any
) -> Expected:
    (batch, channels, *sizes), (filters, width, *kernel) = x.shape, weight.shape
    rows, columns = _starts(x.shape[2:], weight.shape[2:], **options)
    taps, dilation = math.prod(kernel), each(options.get("dilation", 1), 2)
    sets, groups = offset.shape[1] // (2 * taps), channels // width

    def terms(index: Index) -> list[Any]:
        n, f, i, j = index
        found = [] if bias is None else [bias[f]]
        for c, u, v in np.ndindex(width, *kernel):
            channel = f // (filters // groups) * width + c
            tap = channel // (channels // sets) * taps + u * kernel[1] + v
            row = rows[i] + u * dilation[0] + offset.item(n, 2 * tap, i, j)
            column = columns[j] + v * dilation[1] + offset.item(n, 2 * tap + 1, i, j)
            factor = weight.item(f, c, u, v) * (1 if mask is None else mask.item(n, tap, i, j))
            found += [
                factor * x.item(n, channel, a, b) * (1 - abs(row - a)) * (1 - abs(column - b))
                for a in range(max(math.floor(row), 0), min(math.floor(row) + 2, sizes[0]))
                for b in range(max(math.floor(column), 0), min(math.floor(column) + 2, sizes[1]))
            ]
        return found

    return sum_of_terms((batch, filters, len(rows), len(columns)), x, terms)


def _without_offsets_it_is_a_convolution(run: Function, call: Call) -> tuple[Any, Any]:
    x, offset, weight = call.args
    options = {name: value for name, value in call.kwargs.items() if name != "mask"}
    plain = run(pt.nn.conv2d, x, weight, groups=x.shape[1] // weight.shape[1], **options)
    return run(pt.nn.deform_conv2d, x, 0 * offset, weight, **options), plain


def _along(*coordinates: float) -> Any:
    """Return a grid of points on an image's only row."""
    return f32([[[[each, 0] for each in coordinates]]])


_ROW, _IMAGE, _POINT = line(2, [1, 2, 4]), ones(1, 2, 3, 3), ones(1, 1, 1, 2)
_FAR = _along(NAN, -INF, INF, 3e38)
_MOVES, _FILTER = ones(1, 8, 2, 2), ones(2, 2, 2, 2)

SPECS = [
    Spec(
        pt.nn.grid_sample,
        "real",
        _samplings,
        _sampled,
        ulps=4,
        pace=0.2,
        example=Call(sample(4, 2, 3, 5), np.round(sample(4, 2, 3, 2) * 8) / 16 + 1 / 64),
        laws=[_the_identity_map_changes_nothing],
        edges=[
            Edge(Call(_ROW, _FAR, align_corners=True), line(2, [1, 0, 0, 0])),
            Edge(Call(_ROW, _FAR, "bicubic", "border"), line(2, [0.90625, 1, 4, 4])),
            Edge(Call(_ROW, _FAR[:, :, :3], padding_mode="reflection"), line(2, [1, 1, 1])),
            Edge(Call(_ROW, _along(-0.5, 0.5), "nearest", align_corners=True), line(2, [1, 4])),
            # A point in the padding reads no pixel.
            Edge(Call(line(2, [NAN, INF]), _along(-3, 3)), line(2, [0, 0])),
        ],
        refusals=[
            Refusal(Call(ones(1, 2, 3), _POINT), ValueError, r"2 or 3 spatial axes.*\(1, 2, 3\)"),
            Refusal(Call(ones(1, 2, 0, 3), _POINT), ValueError, "not empty"),
            Refusal(Call(_IMAGE, ones(2, 1, 1, 2)), ValueError, r"grid is \(2, 1, 1, 2\).* a batch of 1"),
            Refusal(Call(_IMAGE, ones(1, 1, 1, 3)), ValueError, "2 coordinates"),
            Refusal(Call(_IMAGE, _POINT, "linear"), ValueError, "mode must be one of .*'linear'"),
            Refusal(Call(_IMAGE, _POINT, padding_mode="wrap"), ValueError, "padding_mode must be .*'wrap'"),
        ],
        kinks=[Edge(Call(_ROW, _along(-1, 0.5, INF), align_corners=True), [[[[1, 1, 1]]]])],
    ),
    Spec(
        pt.nn.affine_grid,
        "real",
        _maps,
        _grid,
        ulps=3,
        pace=0.2,
        example=Call(sample(4, 2, 3), (4, 1, 3, 5)),
        laws=[_maps_compose],
        edges=[Edge(Call(f32([[[2, 5, 1], [0, 5, 3]]]), (1, 1, 1, 2), True), f32([[[[-1, 3], [3, 3]]]]))],
        refusals=[
            Refusal(Call(ones(1, 2, 3), (1, 2, 3)), ValueError, "2 or 3 lengths"),
            Refusal(Call(ones(1, 2, 3), (1, 1, 2, -3)), ValueError, "size must be at least 0"),
            Refusal(Call(ones(1, 2, 3), (2, 1, 2, 3)), ValueError, r"theta is \(1, 2, 3\).*\(2, 2, 3\)"),
        ],
    ),
    Spec(
        pt.nn.deform_conv2d,
        "real",
        _deformations,
        _deformed,
        ulps=4,
        pace=0.2,
        example=Call(
            sample(4, 2, 3, 4), np.round(sample(4, 8, 2, 3) * 8) / 8 + 1 / 16, sample(3, 2, 2, 2), sample(3)
        ),
        laws=[_without_offsets_it_is_a_convolution],
        edges=[
            Edge(
                Call(_ROW, f32([[[[0, 0, -0.5]], [[NAN, INF, -0.5]]]]), line(2, [2])),
                line(2, [0, 0, 3]),
            )
        ],
        refusals=[
            Refusal(Call(_IMAGE[0], _MOVES, _FILTER), ValueError, "2 spatial axes"),
            Refusal(Call(_IMAGE, _MOVES, ones(2, 3, 2, 2)), ValueError, r"weight is \(2, 3, 2, 2\)"),
            Refusal(Call(_IMAGE, _MOVES, ones(3, 1, 2, 2)), ValueError, "groups that divide the filters"),
            Refusal(Call(_IMAGE, ones(1, 8, 3, 3), _FILTER), ValueError, r"offset_groups \* 8, 2, 2\)"),
            Refusal(Call(_IMAGE, ones(1, 24, 2, 2), _FILTER), ValueError, "offset groups that divide"),
            Refusal(Call(_IMAGE, _MOVES, _FILTER, mask=_MOVES), ValueError, r"must be \(1, 4, 2, 2\)"),
            Refusal(Call(_IMAGE, _MOVES, _FILTER, ones(3)), ValueError, "bias"),
            Refusal(Call(_IMAGE, _MOVES, _FILTER, stride=0), ValueError, "stride must be at least 1"),
        ],
    ),
]
