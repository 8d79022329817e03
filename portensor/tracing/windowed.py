"""The primitives that convolution and pooling are made of, with the rules that record them."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..backends import Backend, Shape
from ..backends.contraction import Labels, sizes_of
from ..backends.gathering import resized
from ..backends.windowing import Margins, Window, patches, unpadded, window_count
from .indexed import as_called, on_host
from .namespace import namespace_for
from .primitives import MATMUL, Following, define
from .rules import RULES


def follows_where(shape: Shape, alone: Sequence[bool], rank: int) -> Following:
    """Follow the axes that a primitive leaves ``alone``, and consume the others."""
    consumed = itertools.count(rank)
    return tuple(
        [
            None if size == 1 else axis if any(alone[axis : axis + 1]) else next(consumed)
            for axis, size in enumerate(shape)
        ]
    )


def _padded_shape(shapes: Sequence[Shape], margins: Margins, value: float) -> Shape:
    return tuple([size + sum(widths) for size, widths in zip(shapes[0], margins, strict=True)])


def _windows_shape(shapes: Sequence[Shape], size: int, axis: int, step: int, dilation: int = 1) -> Shape:
    return (*resized(shapes[0], axis, window_count(shapes[0][axis], size, step, dilation)), size)


def _overlay(backend: Backend, args: Sequence[Any], dtype: str, lengths: Shape, *spacing: Shape) -> Any:
    sizes = args[0].shape[-2 * len(lengths) :]
    return backend.xp.overlaid(
        args[0], [Window(*each, 0, 0) for each in zip(lengths, sizes, *spacing, strict=False)]
    )


def _follows_overlay(shapes: Sequence[Shape], result: Shape, lengths: Shape, *rest: Shape) -> list[Following]:
    return [follows_where(shapes[0], [True] * (len(result) - len(lengths)), len(result))]


def _contracted_shape(shapes: Sequence[Shape], labels: Labels) -> Shape:
    return tuple(map(sizes_of(shapes[0], shapes[1], labels).__getitem__, labels[2]))


def _follows_contraction(shapes: Sequence[Shape], result: Shape, labels: Labels) -> list[Following]:
    letters = list(dict.fromkeys(labels[2] + labels[0]))
    return [
        tuple([None if size == 1 else letters.index(letter) for letter, size in zip(*pair, strict=True)])
        for pair in zip(labels, shapes, strict=False)
    ]


PAD = define(
    "padded",
    "other",
    _padded_shape,
    on_host("padded"),
    lambda shapes, result, margins, value: [
        follows_where(shapes[0], [not any(widths) for widths in margins], len(result))
    ],
)
WINDOWS = define("windows", "view", _windows_shape, on_host("windows"))
#: Its parameters are the lengths of the result, the steps and the dilations.
OVERLAY = define(
    "overlaid",
    "other",
    lambda shapes, lengths, *rest: (*shapes[0][: -2 * len(lengths)], *lengths),
    _overlay,
    _follows_overlay,
)
CONTRACT = define("contract", "other", _contracted_shape, on_host("contract"), _follows_contraction)
#: The primitives that multiply matrices.
PRODUCTS = (MATMUL, CONTRACT)


def _as_correlation(trace: Any, term: Any, windows: Sequence[Window]) -> Any:
    """Restate the overlay of a contraction as a contraction of patches, which needs no large temporary.

    That holds with steps of 1, if one operand has the windows' axes, and the other ends in the places'.
    """
    xp, rank, (*labels, result) = namespace_for(trace.backend), len(windows), term.params[0]
    taps, places = result[-2 * rank : -rank], result[-rank:]
    (weight, of_weight), (x, of_x) = sorted(
        zip(term.args, labels, strict=True), key=lambda pair: places in pair[1]
    )
    behind = [w.reach - 1 - w.before for w in windows]
    ahead = [w.length + w.before - count for w, count in zip(windows, x.shape[-rank:], strict=False)]
    apart = of_x.endswith(places) and not set(taps) & set(of_x) and not set(places) & set(of_weight)
    if not apart or min(behind + ahead) < 0 or any(window.step > 1 for window in windows):
        return None
    turned = [
        replace(window, length=count, before=before, after=after)
        for window, count, before, after in zip(windows, x.shape[-rank:], behind, ahead, strict=True)
    ]
    flipped = xp.flip(trace.tracer_of(weight), axis=tuple(map(of_weight.index, taps)))
    labels = of_weight, of_x[:-rank] + taps + places, result[: -2 * rank] + places
    return xp.contract(flipped, xp.patches(trace.tracer_of(x), turned), labels)


def _overlaid(trace: Any, host: Any, x: Any, windows: Sequence[Window], /) -> Any:
    x = trace.lift(x)
    if x.term.primitive is CONTRACT and (found := _as_correlation(trace, x.term, windows)) is not None:
        return found
    geometry = zip(*[(window.padded, window.step, window.dilation) for window in windows], strict=True)
    return unpadded(
        namespace_for(trace.backend), trace.apply(OVERLAY, (x,), x.dtype_name, *geometry), windows
    )


RULES.update(
    padded=as_called(PAD, 1),
    windows=as_called(WINDOWS, 1),
    contract=as_called(CONTRACT, 2),
    patches=lambda trace, host, x, *args: patches(namespace_for(trace.backend), trace.lift(x), *args),
    overlaid=_overlaid,
)
