"""Specs of max and average pooling."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from hypothesis import strategies as st

import portensor as pt

from .. import strategies as some
from ..spec import Call, Edge, Expected, Refusal, Result, Spec, Typed
from ..strategies import Shape
from .building import INF, NAN, ones, sample
from .spatial import (
    BATCHES,
    PACES,
    RANKS,
    Pairs,
    by_parts,
    each,
    geometries,
    in_torch,
    last,
    line,
    margins,
    padded,
)


def _counts(
    sizes: Shape, pairs: Pairs, kernel: Any, stride: Any, dilation: Any, ceil_mode: bool
) -> Shape | None:
    """Return the number of windows along each axis, or None if one would hold only padding."""
    counts, options = [], [each(option, len(sizes)) for option in (kernel, stride, dilation)]
    for size, (before, after), k, s, d in zip(sizes, pairs, *options, strict=True):
        stop = size + after - (k - 1) * d
        starts = range(-before, max(stop, min(stop + s - 1, size)) if ceil_mode else stop, s)
        if not starts or not all(any(0 <= start + tap * d < size for tap in range(k)) for start in starts):
            return None
        counts.append(len(starts))
    return tuple(counts)


@st.composite
def _pools(draw: st.DrawFn, dtypes: st.SearchStrategy[str], rank: int, averaged: bool) -> Call:
    sizes, kernel, stride, dilation, padding = draw(geometries(rank, dilated=not averaged))
    stride, ceil_mode = draw(st.sampled_from([stride, stride, None])), not draw(st.booleans())
    pairs = margins(padding, sizes, kernel, stride or kernel, dilation)
    if not _counts(sizes, pairs, kernel, stride or kernel, dilation, ceil_mode):
        padding = "same" if each(dilation, rank) == (1,) * rank else 0
        spans = zip(sizes, each(kernel, rank), each(dilation, rank), strict=True)
        sizes = tuple([max(size, (k - 1) * d + 1) for size, k, d in spans])
    x = draw(some.arrays(dtypes, (*draw(BATCHES), draw(st.sampled_from([2, 1, 3])), *sizes)))
    options = {"stride": stride, "padding": padding, "ceil_mode": ceil_mode}
    if averaged:
        divisor = draw(st.sampled_from([None, None, None, 1, 7]))
        return Call(x, kernel, **options, count_include_pad=draw(st.booleans()), divisor_override=divisor)
    tied = np.round(x) if x.dtype.kind == "f" and draw(st.booleans()) else x
    return Call(tied, kernel, **options, dilation=dilation, return_indices=not draw(st.booleans()))


def _torch_pads(pairs: Pairs, kernel: Shape, sizes: Shape) -> bool:
    """Whether torch takes this padding itself."""
    return all(a == b <= k // 2 and k <= n for (a, b), k, n in zip(pairs, kernel, sizes, strict=True))


def _pooled(name: str, x: Any, kernel: Shape, stride: Any, padding: Any, **options: Any) -> Any:
    """Pool in torch's three dimensions, which have every option."""
    rank = len(kernel)

    def lifted(value: Any, fill: int) -> tuple[int, ...]:
        return (*[fill] * (3 - rank), *each(value, rank))

    if "dilation" in options:
        options["dilation"] = lifted(options["dilation"], 1)
    volumes = x.reshape(math.prod(x.shape[:-rank]), 1, *lifted(x.shape[-rank:], 1))
    y = in_torch(name, volumes, lifted(kernel, 1), lifted(stride, 1), lifted(padding, 0), **options)
    return y.reshape(*x.shape[:-rank], *y.shape[-rank:])


def _maxima(
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    rank: int,
) -> Result | tuple[Result, ...]:
    """Pool distinct keys, which order integers of any size, NaN and ties, and which tell their place."""
    kernel, sizes, stride = each(kernel_size, rank), x.shape[-rank:], stride or kernel_size
    pairs, area = margins(padding, sizes, kernel, stride, dilation), math.prod(sizes)
    levels = np.unique(x.ravel(), return_inverse=True)[1].reshape(x.shape)
    keys = levels * float(area) + np.arange(area)[::-1].reshape(sizes)
    pool = partial(_pooled, "max_pool3d", dilation=dilation, ceil_mode=ceil_mode)
    if _torch_pads(pairs, kernel, sizes):
        best = pool(keys, kernel, stride, [before for before, _ in pairs])
    else:
        counts = _counts(sizes, pairs, kernel, stride, dilation, ceil_mode) or ()
        best = pool(padded(keys, pairs, -1), kernel, stride, 0)[(..., *map(slice, counts))]
    indices, leading = area - 1 - best.astype(int) % area, x.shape[:-rank]
    flat = indices.reshape(*leading, math.prod(indices.shape[-rank:]))
    values = Expected(np.take_along_axis(x.reshape(*leading, area), flat, -1).reshape(indices.shape), 0)
    return (values, Typed(indices, "integer")) if return_indices else values


def _means(
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    rank: int,
) -> Expected:
    kernel, sizes, stride = each(kernel_size, rank), x.shape[-rank:], stride or kernel_size
    pairs = margins(padding, sizes, kernel, stride, 1)
    pool = partial(_pooled, "avg_pool3d", kernel=kernel, stride=stride, ceil_mode=ceil_mode)

    def average(x: Any) -> Any:
        if _torch_pads(pairs, kernel, sizes):
            shared = [before for before, _ in pairs]
            return pool(
                x, padding=shared, count_include_pad=count_include_pad, divisor_override=divisor_override
            )
        counts = _counts(sizes, pairs, kernel, stride, 1, ceil_mode) or ()
        totals, shares = (
            pool(padded(*given), padding=0, divisor_override=1)[(..., *map(slice, counts))]
            for given in ((x, pairs, 0), (np.ones(sizes), pairs, count_include_pad))
        )
        return totals / (divisor_override or shares)

    return Expected(by_parts(average, x), average(abs(x)))


def _bad_calls(rank: int) -> list[Refusal]:
    x = ones(1, 2, *[3] * rank)
    return [
        Refusal(Call(ones(*[3] * rank), 2), ValueError, r"\bx\b"),
        Refusal(Call(x, 4), ValueError, "window|kernel"),
        Refusal(Call(x, 0), ValueError, "kernel_size"),
        Refusal(Call(x, (2,) * 4), ValueError, "kernel_size"),
        Refusal(Call(x, 2.0), TypeError, "kernel_size"),
        Refusal(Call(x, 2, 0), ValueError, "stride"),
        Refusal(Call(x, 2, padding=-1), ValueError, "padding"),
        Refusal(Call(x, 2, 1, padding=2), ValueError, "padding"),
        Refusal(Call(x, 2, 1, padding=last(rank, (0, 2), 0)), ValueError, "padding"),
    ]


def _max_pool(rank: int) -> Spec:
    op, row, along = getattr(pt.nn, f"max_pool{rank}d"), partial(line, rank), partial(last, rank)

    def maxima_follow_a_shift(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
        x, kernel = call.args
        maxima, _ = run(op, x, kernel, **call.kwargs | {"return_indices": True})
        return run(op, x - 9, kernel, **call.kwargs | {"return_indices": False}), maxima - 9

    return Spec(
        op,
        "ordered",
        partial(_pools, rank=rank, averaged=False),
        partial(_maxima, rank=rank),
        ulps=0,
        pace=PACES[rank],
        example=Call(sample(4, 2, *along(5, 3)), 3, 2, 1),
        laws=[maxima_follow_a_shift],
        edges=[
            # Padding never wins, even against -inf, and the first of a tie does.
            Edge(
                Call(row([-INF, 7, 7, 9, NAN]), along(2), padding=along(1, 0), return_indices=True),
                (row([-INF, 7, NAN]), row([0, 1, 4], int).tolist()),
            ),
            Edge(Call(row([-128, -5, -7], "int8"), along(2), padding=along(1, 0)), row([-128, -5], "int8")),
            # The window that would start in the padding is dropped.
            Edge(Call(row([1, 2, 3]), along(2), padding=along(1, 0), ceil_mode=True), row([1, 3])),
            Edge(Call(row([1, 2]), along(3), ceil_mode=True), row([2])),
        ],
        refusals=[
            *_bad_calls(rank),
            Refusal(Call(row([1]), 1, dilation=0), ValueError, "dilation"),
            Refusal(Call(row([1]), along(2), padding=along(1, 0), dilation=2), ValueError, "padding"),
        ],
        kinks=[
            Edge(Call(row([7, 7, 7, 1]), along(2), 1), row([1, 2, 3, 0])),
            Edge(
                Call(np.full((1, *[2] * rank), 5, "float32"), 2), np.eye(1, 2**rank).reshape(1, *[2] * rank)
            ),
        ],
    )


def _avg_pool(rank: int) -> Spec:
    op, row, along = getattr(pt.nn, f"avg_pool{rank}d"), partial(line, rank), partial(last, rank)
    overhang = {"stride": 2, "padding": along(1, 0), "ceil_mode": True}

    def a_constant_is_its_own_mean(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
        options = call.kwargs | {"count_include_pad": False, "divisor_override": None}
        return run(op, np.full_like(call.args[0], 3), call.args[1], **options), 3

    return Spec(
        op,
        "floating",
        partial(_pools, rank=rank, averaged=True),
        partial(_means, rank=rank),
        ulps=4,
        pace=PACES[rank],
        example=Call(sample(4, 2, *along(5, 3)), 3, 2, 1, count_include_pad=False),
        laws=[a_constant_is_its_own_mean],
        edges=[
            # The padding counts, but not what a window covers beyond it.
            Edge(Call(row([3, 6, 9, 12]), along(3), **overhang), row([3, 9, 6])),
            Edge(Call(row([3, 6, 9, 12]), along(3), **overhang, count_include_pad=False), row([4.5, 9, 12])),
            Edge(Call(row([INF, 1, 2, 4]), along(2), 1), row([INF, 1.5, 3])),
            Edge(Call(row([6e4, 6e4], "float16"), along(2)), row([6e4], "float16")),
            Edge(Call(row([255, 254], "uint8"), along(2)), row([254.5]).tolist()),
        ],
        refusals=[
            *_bad_calls(rank),
            Refusal(Call(row([1]), 1, divisor_override=0), ValueError, "divisor_override"),
        ],
    )


SPECS = [*map(_max_pool, RANKS), *map(_avg_pool, RANKS)]
