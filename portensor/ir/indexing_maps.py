"""The pieces that indexing maps are made of."""

import itertools
from collections.abc import Sequence
from typing import Any

from ..base.types import Shape
from .primitive import IndexingMap


def aligned(shape: Shape, rank: int) -> IndexingMap:
    """Return the axes of a result that those of a broadcast operand run along."""
    return tuple([None if size == 1 else axis for axis, size in enumerate(shape, rank - len(shape))])


def broadcast_maps(shapes: Sequence[Shape], result: Shape, *params: Any) -> list[IndexingMap]:
    """Return the maps of operands that broadcast to the result."""
    return [aligned(shape, len(result)) for shape in shapes]


def whole_along(shape: Shape, axis: int, number: int) -> IndexingMap:
    """Map every axis to itself but one, which is consumed as axis ``number``."""
    kept = aligned(shape, len(shape))
    return (*kept[:axis], None if shape[axis] == 1 else number, *kept[axis + 1 :])


def map_leaving(shape: Shape, alone: Sequence[bool], rank: int) -> IndexingMap:
    """Map the axes that a primitive leaves ``alone`` to themselves, and consume the others."""
    consumed = itertools.count(rank)
    return tuple(
        [
            None if size == 1 else axis if any(alone[axis : axis + 1]) else next(consumed)
            for axis, size in enumerate(shape)
        ]
    )
