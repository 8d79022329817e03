"""The recorded form of a program.

A `Node` is one state of a buffer: its first contents, or what a write left. A `View` reads a node at some
offset and strides, so slices cost nothing, and a value never changes. Every write is made in place. Whoever
still needs what it overwrites gets a copy of just that part, when the program is scheduled.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum
from typing import Any

from ..backends.base import MemoryBackend
from ..base.types import Shape
from ..ir.trace import Tracer
from .geometry import ITEM, extent, interleaved, packed, same_strides

#: Later than every node.
NEVER = 1 << 60


class Kind(Enum):
    """Where a node's contents come from."""

    #: Memory from outside the program: an argument, a number, a captured array or a constant.
    EXTERNAL = 0
    #: Nothing has been written yet.
    EMPTY = 1
    #: An elementwise primitive, or a reduction.
    MAP = 2
    REDUCE = 3
    #: The state ``before``, with its operand stored in ``region``.
    WRITE = 4
    #: A routine or a call of the library. It is no state itself, but has some as its ``results``.
    STEP = 5
    #: What a step made, or left in the ``region`` of the state ``before``.
    RESULT = 6


EXTERNAL, EMPTY, MAP, REDUCE, WRITE, STEP, RESULT = Kind


class Node:
    """One state of a buffer. The first also describes the buffer, as a dense array."""

    # Most nodes leave most fields as they are here.
    op: Any = None
    params: tuple[Any, ...] = ()
    #: The states on either side in the same buffer, and the part that changed. None is no part.
    before: Node | None = None
    after: Node | None = None
    region: View | None = None
    results: Sequence[View] = ()
    #: For a write, whether the next one replaces all of it, and nothing is known to read it in between.
    shadowed = False
    #: How many loops it is inside.
    depth = 0
    #: The instructions that computing it again from memory would take.
    cost = 1
    #: Its values, if they are known while recording.
    array: Any = None
    #: For a complex node: a view of it, and that view's real and imaginary parts, which kernels can fuse.
    parts: tuple[View, View, View] | None = None
    #: For a copy of an array that wraps round at its edges: the view of the inside, and the widths.
    halo: tuple[View, Shape] | None = None

    # What scheduling finds
    live = False
    time = 0
    #: The first fused group that reads it, by that group's last node, and when anyone else first does.
    group: Node | None = None
    needed = NEVER
    members: list[Node]
    #: The bytes between which this state's write and all later ones lie.
    spoils: tuple[int, int] | None = None

    # Where a buffer is: which of a call's addresses it is counted from, and how far. -1 is the arena.
    slot = -1
    start = -1
    last_row = -1

    def __init__(
        self, kind: Kind, dtype: str, shape: Shape, strides: Shape, args: Sequence[View] = ()
    ) -> None:
        self.kind, self.dtype, self.shape, self.strides, self.args = kind, dtype, shape, strides, args
        #: The first state of its buffer.
        self.buffer = self

    @property
    def size(self) -> int:
        """The bytes that it takes."""
        return math.prod(self.shape) * ITEM[self.dtype]

    def latest(self) -> Node:
        """Return the last state of its buffer."""
        node = self
        while node.after is not None:
            node = node.after
        return node


class View(Tracer):
    """A value in a recording."""

    __slots__ = ("node", "offset", "strides")
    trace: Any
    backend: MemoryBackend

    def __init__(
        self, trace: Any, backend: Any, node: Node, offset: int, shape: Shape, strides: Shape, dtype: str
    ) -> None:
        self.trace, self.backend, self.value, self.dtype_name = trace, backend, None, dtype
        self.node, self.offset, self.shape, self.strides = node, offset, shape, strides

    @property
    def item(self) -> int:
        return ITEM[self.dtype_name]

    @property
    def key(self) -> tuple[Any, ...]:
        """Equal for views that read the same values."""
        return self.node, self.offset, self.shape, self.strides, self.dtype_name

    def moved(self, offset: int, shape: Shape, strides: Shape, dtype: str = "") -> View:
        """Return another view of the same node, whose offset is counted from this one's."""
        dtype = dtype or self.dtype_name
        return View(self.trace, self.backend, self.node, self.offset + offset, shape, strides, dtype)

    def on(self, node: Node) -> View:
        """Return the same part of another state, or of a copy, of its buffer."""
        return View(self.trace, self.backend, node, self.offset, self.shape, self.strides, self.dtype_name)

    def arranged(self, order: Sequence[int | None]) -> View:
        """Permute the axes. None adds one of size 1, and one that is left out is read at 0."""
        shape = tuple([1 if axis is None else self.shape[axis] for axis in order])
        return self.moved(0, shape, tuple([0 if axis is None else self.strides[axis] for axis in order]))

    def stretched(self, shape: Shape) -> View:
        """Broadcast it. Leading axes of size 1 may be dropped, as in an assignment."""
        if self.shape == shape:
            return self
        extra = len(shape) - len(self.shape)
        strides = [0] * len(shape)
        for axis, (size, stride) in enumerate(zip(self.shape, self.strides, strict=True), extra):
            if size != 1:
                if axis < 0 or size != shape[axis]:
                    raise ValueError(
                        f"could not broadcast an array from shape {self.shape} into shape {shape}"
                    )
                strides[axis] = stride
        return self.moved(0, shape, tuple(strides))

    def covers(self) -> bool:
        """Whether it is a dense array that takes up all of its buffer."""
        buffer, shape = self.node.buffer, self.shape
        if self.offset or self.dtype_name != buffer.dtype:
            return False
        if shape == buffer.shape and self.strides == buffer.strides:
            return True
        return math.prod(shape) == math.prod(buffer.shape) and same_strides(
            shape, self.strides, packed(shape, self.strides, self.item)
        )

    def coincides(self, other: View) -> bool:
        """Whether each element is where that of another view of its buffer is."""
        return (self.offset, self.shape, self.item) == (
            other.offset,
            other.shape,
            other.item,
        ) and same_strides(self.shape, self.strides, other.strides)

    def overlaps(self, other: View) -> bool:
        """Whether it has a byte in common with another view of its buffer."""
        mine = self.shape, self.strides, ITEM[self.dtype_name]
        theirs = other.shape, other.strides, ITEM[other.dtype_name]
        (low, high), (other_low, other_high) = extent(*mine), extent(*theirs)
        distance = other.offset - self.offset
        if high <= other_low + distance or other_high + distance <= low:
            return False
        return interleaved(distance, mine, theirs)
