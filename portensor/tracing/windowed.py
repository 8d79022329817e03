"""The primitives that convolution and pooling are made of, with the rules that record them."""

import itertools
from collections.abc import Sequence

from ..backends import Shape
from ..backends.contraction import Labels, sizes_of
from ..backends.gathering import resized
from ..backends.windowing import Margins, window_count
from .indexed import as_called, on_host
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


def _follows_overlap(
    shapes: Sequence[Shape], result: Shape, length: int, axis: int, *rest: int
) -> list[Following]:
    return [follows_where(shapes[0], [each != axis for each in range(len(result))], len(result))]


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
OVERLAP_ADD = define(
    "overlap_add",
    "other",
    lambda shapes, length, axis, *rest: resized(shapes[0][:-1], axis, length),
    on_host("overlap_add"),
    _follows_overlap,
)
CONTRACT = define("contract", "other", _contracted_shape, on_host("contract"), _follows_contraction)
#: The primitives that BLAS runs.
PRODUCTS = (MATMUL, CONTRACT)

RULES.update({each.name: as_called(each, 1) for each in (PAD, WINDOWS, OVERLAP_ADD)})
RULES["contract"] = as_called(CONTRACT, 2)
