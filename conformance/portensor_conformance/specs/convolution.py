"""Specs of the convolutions, and of ``unfold`` and ``fold``."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from hypothesis import strategies as st

import portensor as pt

from .. import strategies as some
from ..spec import Call, Edge, Expected, Refusal, Spec
from .building import INF, NAN, f32, ones, sample
from .spatial import (
    BATCHES,
    PACES,
    RANKS,
    each,
    for_torch,
    geometries,
    in_torch,
    last,
    line,
    margins,
    spelled,
)

#: Groups, and the channels that go into and come out of each. A group of one input is depthwise.
_CHANNELS = st.sampled_from([(1, 2, 3), (3, 1, 1), (2, 1, 2), (2, 2, 3), (1, 1, 1), (1, 3, 9), (2, 3, 1)])


@st.composite
def _convolutions(draw: st.DrawFn, dtypes: st.SearchStrategy[str], rank: int, transposed: bool) -> Call:
    sizes, kernel, stride, dilation, padding = draw(geometries(rank, named=not transposed))
    groups, inputs, outputs = draw(_CHANNELS)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    channels = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    if transposed:
        axes = list(zip(*[each(option, rank) for option in (kernel, stride, dilation)], strict=True))
        options["output_padding"] = draw(spelled([draw(st.integers(0, max(s, d) - 1)) for _, s, d in axes]))
        cropped = map(sum, margins(padding, sizes, 1, 1, 1))
        least = [-(-(crop - (k - 1) * d) // s) + 1 for crop, (k, s, d) in zip(cropped, axes, strict=True)]
        sizes = tuple([max(size // 2, 1, low) for size, low in zip(sizes, least, strict=True)])
    shapes = [
        (*draw(BATCHES), groups * inputs, *sizes),
        (*channels, *each(kernel, rank)),
        (groups * outputs,),
    ]
    return Call(*[draw(some.arrays(dtypes, shape)) for shape in shapes[: 3 - draw(st.booleans())]], **options)


def _with_magnitude(function: Callable[..., Any], *arrays: Any) -> Expected:
    """Run a sum of products. Integers wrap in 64 bits, as they would in any narrower dtype."""
    if arrays[0].dtype == object:
        return Expected(function(*[(x % 2**64).astype(np.uint64).view(np.int64) for x in arrays]), 0)
    return Expected(function(*arrays), function(*map(abs, arrays)))


def _convolved(
    *arrays: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Expected:
    kernel = arrays[1].shape[2:]
    pairs = margins(padding, arrays[0].shape[-len(kernel) :], kernel, stride, dilation)

    def convolve(x: Any, weight: Any, bias: Any = None) -> Any:
        x, shared = for_torch(x, pairs)
        return in_torch(f"conv{len(kernel)}d", x, weight, bias, stride, shared, dilation, groups)

    return _with_magnitude(convolve, *arrays)


def _spread(*arrays: Any, padding: Any = 0, **options: Any) -> Expected:
    rank = arrays[1].ndim - 2
    pairs = margins(padding, arrays[0].shape[-rank:], 1, 1, 1)
    shared = [min(pair) for pair in pairs]
    rest = [slice(a - both, both - b or None) for (a, b), both in zip(pairs, shared, strict=True)]
    return _with_magnitude(
        lambda *given: in_torch(f"conv_transpose{rank}d", *given, padding=shared, **options)[(..., *rest)],
        *arrays,
    )


def _groups_are_apart(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    (x, weight, *_), groups = call.args, call.kwargs["groups"]
    op, axis = getattr(pt.nn, f"conv{weight.ndim - 2}d"), 1 - weight.ndim
    parts = zip(np.split(x, groups, axis), np.split(weight, groups), strict=True)
    apart = [run(op, *part, **call.kwargs | {"groups": 1}) for part in parts]
    return run(op, x, weight, **call.kwargs), np.concatenate(apart, axis)


def _is_the_adjoint_of_convolution(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    (x, weight, *_), options = call.args, call.kwargs | {"output_padding": 0}
    y = run(getattr(pt.nn, f"conv_transpose{weight.ndim - 2}d"), x, weight, **options)
    del options["output_padding"]
    probe = _probe(y)
    back = run(getattr(pt.nn, f"conv{weight.ndim - 2}d"), probe, weight, **options)
    return np.sum(y * probe, dtype=float), np.sum(x * back, dtype=float)


def _probe(x: Any) -> Any:
    return f32(np.arange(x.size).reshape(x.shape) % 5 - 2)


def _bad_calls(rank: int, transposed: bool) -> list[Refusal]:
    x, weight = ones(1, 4, *[3] * rank), ones(4, 4, *[2] * rank)
    return [
        Refusal(Call(ones(*[4] * rank), weight), ValueError, r"\bx\b"),
        Refusal(Call(x, ones(4, 4)), ValueError, "weight"),
        Refusal(Call(x[:, :3], weight), ValueError, "channels"),
        Refusal(Call(x, weight, ones(3)), ValueError, "bias"),
        Refusal(Call(x, weight, groups=3), ValueError, "groups"),
        Refusal(Call(x, weight, groups=0), ValueError, "groups"),
        Refusal(Call(x, weight, stride=0), ValueError, "stride"),
        Refusal(Call(x, weight, stride=(1,) * 4), ValueError, "stride"),
        Refusal(Call(x, weight, stride=1.5), TypeError, "stride"),
        Refusal(Call(x, weight, dilation=0), ValueError, "dilation"),
        Refusal(Call(x, weight, padding=-1), ValueError, "padding"),
        Refusal(Call(x, weight, padding="full"), ValueError, "padding"),
        *(
            [
                Refusal(Call(x, weight, stride=2, output_padding=2), ValueError, "output_padding"),
                Refusal(Call(x, weight, padding=3), ValueError, "padding"),
            ]
            if transposed
            else [Refusal(Call(x, weight, dilation=3), ValueError, "window|kernel")]
        ),
    ]


def _convolution(rank: int) -> Spec:
    row, along = partial(line, rank), partial(last, rank)
    many = np.ones((1, 3000, *[1] * rank), np.float16)
    return Spec(
        getattr(pt.nn, f"conv{rank}d"),
        "any",
        partial(_convolutions, rank=rank, transposed=False),
        _convolved,
        ulps=6,
        example=Call(sample(4, 2, *along(5, 2)), sample(3, 2, *along(3, 2)), sample(3), stride=2, padding=1),
        laws=[_groups_are_apart],
        edges=[
            # On Dask, each window reaches over several chunks.
            Edge(Call(row([1, 2]), row([1] * 7), padding=along(3, 0)), row([3, 3])),
            Edge(Call(row([1, 2, 3, 4]), row([100, 10, 1]), stride=2, padding="same"), row([123, 340])),
            Edge(Call(row([1, NAN, 3, INF]), row([1, 1]), dilation=2), row([4, NAN])),
            Edge(Call(row([100, 3], "int8"), row([2], "int8")), row([-56, 6], "int8")),
            Edge(Call(many, many), row([3000], "float16")),
        ],
        refusals=_bad_calls(rank, False),
        pace=PACES[rank],
    )


def _transposed(rank: int) -> Spec:
    row, along = partial(line, rank), partial(last, rank)
    return Spec(
        getattr(pt.nn, f"conv_transpose{rank}d"),
        "any",
        partial(_convolutions, rank=rank, transposed=True),
        _spread,
        ulps=6,
        example=Call(sample(4, 2, *along(3, 2)), sample(2, 3, *along(3, 2)), sample(3), stride=2, padding=1),
        laws=[_is_the_adjoint_of_convolution],
        edges=[
            Edge(
                Call(row([1, 2]), row([1, 10, 100]), stride=2, padding=along((1, 0), 0)),
                row([10, 102, 20, 200]),
            ),
            # What lies between the strides gets the bias alone.
            Edge(
                Call(row([1, NAN]), row([INF]), f32([5]), stride=2, output_padding=along(1, 0)),
                row([INF, 5, NAN, 5]),
            ),
        ],
        refusals=_bad_calls(rank, True),
        pace=PACES[rank],
    )


@st.composite
def _patches(draw: st.DrawFn, dtypes: st.SearchStrategy[str], folded: bool) -> Call:
    rank = draw(st.sampled_from([2, 1, 2, 3]))
    sizes, kernel, stride, dilation, padding = draw(geometries(rank, named=False))
    kernel = kernel if rank == 2 else each(kernel, rank)
    options = {"dilation": dilation, "padding": padding, "stride": stride}
    batch, channels = draw(BATCHES), draw(st.sampled_from([2, 1, 3]))
    if not folded:
        return Call(draw(some.arrays(dtypes, (*batch, channels, *sizes))), kernel, **options)
    taps, count = _sources(sizes, kernel, **options).shape
    return Call(
        draw(some.arrays(dtypes, (*batch, channels * taps, count))), draw(spelled(sizes)), kernel, **options
    )


def _rank(kernel_size: Any) -> int:
    return len(each(kernel_size, 2))


def _sources(sizes: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Any:
    """Return the element, counted from 1, that each place of each window holds. Padding is 0."""
    rank, kernel = len(sizes), each(kernel_size, 2)
    numbers = np.arange(1.0, math.prod(sizes) + 1).reshape(1, 1, *sizes)
    numbers, shared = for_torch(numbers, margins(padding, sizes, kernel, stride, dilation))
    options, taps = {"dilation": dilation, "padding": shared, "stride": stride}, math.prod(kernel)
    if rank == 2:
        found = in_torch("unfold", numbers, kernel, **options)
    else:  # torch unfolds images only.
        found = in_torch(f"conv{rank}d", numbers, np.eye(taps).reshape(taps, 1, *kernel), **options)
    return found.reshape(taps, -1).astype(int)


def _unfolded(x: Any, kernel_size: Any, **options: Any) -> Expected:
    rank = _rank(kernel_size)
    (*batch, channels), sources = x.shape[:-rank], _sources(x.shape[-rank:], kernel_size, **options)
    flat = x.reshape(*batch, channels, math.prod(x.shape[-rank:]))
    taken = np.where(sources > 0, flat[..., sources - 1], 0)
    return Expected(taken.reshape(*batch, channels * len(sources), sources.shape[1]), 0)


def _folded(x: Any, output_size: Any, kernel_size: Any, **options: Any) -> Expected:
    sizes = each(output_size, _rank(kernel_size))
    sources = _sources(sizes, kernel_size, **options)
    leading = (*x.shape[:-2], x.shape[-2] // len(sources))

    def add_up(x: Any) -> Any:
        totals = np.zeros((*leading, math.prod(sizes) + 1), x.dtype)
        places: Any = (..., sources)
        np.add.at(totals, places, x.reshape(*leading, *sources.shape))
        return totals[..., 1:].reshape(*leading, *sizes)

    return _with_magnitude(add_up, x)


def _sums_of_patches_are_a_convolution(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    x, kernel = call.args[0], each(call.args[1], 2)
    sums = run(pt.nn.unfold, *call.args, **call.kwargs).sum(axis=-2)
    weight = ones(1, x.shape[-len(kernel) - 1], *kernel)
    return sums, run(getattr(pt.nn, f"conv{len(kernel)}d"), x, weight, **call.kwargs).reshape(sums.shape)


def _is_the_adjoint_of_unfold(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    y = run(pt.nn.fold, *call.args, **call.kwargs)
    back = run(pt.nn.unfold, _probe(y), call.args[2], **call.kwargs)
    return np.sum(y * _probe(y), dtype=float), np.sum(call.args[0] * back, dtype=float)


SPECS = [
    *map(_convolution, RANKS),
    *map(_transposed, RANKS),
    Spec(
        pt.nn.unfold,
        "any",
        partial(_patches, folded=False),
        _unfolded,
        ulps=0,
        pace=0.5,
        example=Call(sample(4, 2, 3, 4), (2, 3), padding=1, stride=2),
        laws=[_sums_of_patches_are_a_convolution],
        edges=[
            Edge(
                Call(f32([[1, NAN], [3, 4]]), (2,), padding=((1, 0),)),
                f32([[0, 1], [1, NAN], [0, 3], [3, 4]]),
            )
        ],
        refusals=[
            Refusal(Call(ones(3, 3), 2), ValueError, r"\bx\b"),
            Refusal(Call(ones(1, 3, 3), 4), ValueError, "window|kernel"),
            Refusal(Call(ones(1, 3, 3), 0), ValueError, "kernel_size"),
            Refusal(Call(ones(1, 3, 3), 2.0), TypeError, "kernel_size"),
            Refusal(Call(ones(1, 3, 3), 2, stride=(1, 1, 1)), ValueError, "stride"),
        ],
    ),
    Spec(
        pt.nn.fold,
        "any",
        partial(_patches, folded=True),
        _folded,
        ulps=4,
        pace=0.5,
        example=Call(sample(4, 8, 6), (3, 4), 2),
        laws=[_is_the_adjoint_of_unfold],
        edges=[
            Edge(Call(f32([[1, 2], [10, INF]]), 3, (2,)), f32([[1, 12, INF]])),
            Edge(Call(f32([[NAN, 2]]), 4, (1,), stride=2), f32([[NAN, 0, 2, 0]])),
        ],
        refusals=[
            Refusal(Call(ones(4), 3, 2), ValueError, r"\bx\b"),
            Refusal(Call(ones(1, 5, 4), 3, 2), ValueError, r"\(1, 5, 4\)"),
            Refusal(Call(ones(1, 4, 5), 3, 2), ValueError, r"\(1, 4, 5\)"),
            Refusal(Call(ones(1, 4, 4), (3, 3, 3), 2), ValueError, "output_size"),
        ],
    ),
]
