"""Turns a scheduled recording into the table of rows that the walker runs."""

from __future__ import annotations

import array
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..backends.numpy import BACKEND as NUMPY
from ..base.types import Shape
from ..primitives.elementwise import ASTYPE
from ..targets.cpu import walker
from ..targets.cpu.jit import Compiled
from ..targets.cpu.walker import SLOT_SHIFT, Descriptor
from .arena import Allocator
from .geometry import ITEM, packed
from .groups import Group
from .nodes import EMPTY, MAP, STEP, WRITE, Node, View
from .schedule import overwritten
from .trace import LARGE, PARTS, fixed_address

#: The slots of the fixed addresses and of the arena. Those of arguments and results follow.
ABSOLUTE, ARENA, FIRST_ARRAY = range(3)


class Operand(NamedTuple):
    """An array that a step in Python is given."""

    at: Callable[..., Any]
    slot: int
    offset: int
    shape: Shape
    strides: Shape
    dtype: str


class Action(NamedTuple):
    """What Python does when the walker stops at a row."""

    function: Callable[..., Any]
    operands: list[Operand]


class Row(NamedTuple):
    descriptor: Descriptor
    #: For a jump, the number of the row that it goes to.
    lanes: int
    #: Each is a buffer and an offset.
    operands: Sequence[tuple[Node, int]]


def _blank(x: View) -> View:
    """Return new memory for a copy of a view. Axes that are broadcast stay so."""
    shape = tuple([size if stride else 1 for size, stride in zip(x.shape, x.strides, strict=True)])
    node = Node(EMPTY, x.dtype_name, shape, packed(shape, x.strides, x.item))
    return View(x.trace, x.backend, node, 0, shape, node.strides, x.dtype_name)


class Table:
    """Collects rows. Steps add theirs through the public methods."""

    def __init__(self, tasks: Sequence[Node]) -> None:
        self.rows: list[Row] = []
        self._actions: dict[int, tuple[Callable[..., Any], Sequence[View]]] = {}
        #: The first row and the row after the last of each loop, and the loops that are open.
        self._loops: list[tuple[int, int]] = []
        self._open: list[tuple[int, list[int]]] = []
        #: The buffers that a loop fills turn by turn, with its first and last rows.
        self._filled: list[tuple[int, int, Node]] = []
        #: By row, a dead operand whose memory the result can take.
        self._in_place: dict[int, tuple[Node, Node]] = {}
        self.threaded = False
        #: By time, the values to save before the write that is made then.
        self._saves: dict[int, list[tuple[View, View]]] = {}
        self._saved: dict[Any, View] = {}
        groups = [None if node.kind is STEP else Group(node) for node in tasks]
        reads = [
            [
                x if x.node.after is None else self._intact(x, node.time)
                for x in (group.leaves if group else node.args)
            ]
            for node, group in zip(tasks, groups, strict=True)
        ]
        times = sorted(self._saves, reverse=True)
        for node, group, views in zip(tasks, groups, reads, strict=True):
            while times and times[-1] <= node.time:
                for source, copy in self._saves.pop(times.pop()):
                    self._copy(source, copy)
            if group is None:
                node.op(self, views, node.results)
            else:
                self._group(node, group, views)

    def _intact(self, x: View, time: int) -> View:
        """Return a view, or a copy of it that is made before a write would spoil it."""
        if not overwritten(x, time) or 0 in x.shape:
            return x
        if (copy := self._saved.get(x.key)) is None:
            copy = self._saved[x.key] = _blank(x)
            self._saves.setdefault(x.node.after.time, []).append((x, copy))  # type: ignore[union-attr]
        return copy.stretched(x.shape)

    def _copy(self, source: View, target: View) -> None:
        source = source.moved(0, target.shape, source.strides)
        if (real := PARTS.get(source.dtype_name)) is not None:
            source, target = (
                x.moved(0, (*x.shape, 2), (*x.strides, ITEM[real]), real) for x in (source, target)
            )
        node = Node(MAP, source.dtype_name, source.shape, target.strides, [source])
        node.op, node.members = ASTYPE, [node]
        self._launches(Group(node), [source, target])

    def _group(self, last: Node, group: Group, leaves: list[View]) -> None:
        if last.kind is not WRITE:
            results = [
                View(None, NUMPY, node, 0, node.shape, node.strides, node.dtype) for node in group.results
            ]
            self._launches(group, leaves + results)
            if len(results) == 1 and math.prod(last.shape) >= LARGE:
                self._offer(group, leaves, results[0])
            return
        region: Any = last.region
        spoilt = [
            place
            for place in group.plan.exposed
            if (x := leaves[place]).node.buffer is last.buffer
            and not (place in group.plan.in_step and x.coincides(region))
            and x.overlaps(region)
        ]
        # The kernel would read what it has already written. Copy whichever is less: that, or the result.
        if (
            spoilt
            and sum(_blank(leaves[place]).node.size for place in spoilt) > math.prod(last.shape) * region.item
        ):
            self._launches(group, [*leaves, result := _blank(region)])
            self._copy(result, region)
            return
        for place in spoilt:
            self._copy(leaves[place], copy := _blank(leaves[place]))
            leaves[place] = copy.stretched(leaves[place].shape)
        self._launches(group, [*leaves, region])

    def _offer(self, group: Group, leaves: Sequence[View], result: View) -> None:
        """Let a large result take the memory of an operand, should that one die here."""
        if len(group.plan.steps) == 1 and not group.plan.steps[0].reduced:
            for place in group.plan.in_step:
                x = leaves[place]
                alone = sum(each.node.buffer is x.node.buffer for each in leaves) == 1
                if alone and x.coincides(result) and x.node.buffer.size == result.node.size:
                    self._in_place.setdefault(len(self.rows) - 1, (x.node.buffer, result.node))

    def _launches(self, group: Group, views: Sequence[View]) -> None:
        launches, temporaries = group.lowered(tuple([x.strides for x in views]))
        arrays = [(x.node.buffer, x.offset) for x in views]
        arrays += [(Node(EMPTY, "uint8", (size,), (1,)), 0) for size in temporaries]
        for descriptor, lanes, operands in launches:
            places = [
                (arrays[n][0], arrays[n][1] + offset) if offset else arrays[n] for n, offset in operands
            ]
            self._add(descriptor, lanes, places)

    def _add(self, descriptor: Descriptor, lanes: int, operands: Sequence[tuple[Node, int]]) -> None:
        if descriptor.threads > 1:
            self.threaded = True
            self.rows.append(Row(walker.describe_wake(descriptor.threads), 0, ()))
        self.rows.append(Row(descriptor, lanes, operands))

    # What steps call

    def routine(
        self, code: Compiled, params: Shape, lanes: int, views: Sequence[View], work: int, fail: Any = None
    ) -> None:
        """Add a call of native code. If that stops the walker, ``fail`` is called on the views."""
        descriptor = walker.describe_routine(code, len(views), params, work)
        self._add(descriptor, lanes, [(x.node.buffer, x.offset) for x in views])
        if fail is not None:
            self._actions[len(self.rows) - 1] = fail, views

    def python(self, function: Callable[..., Any], views: Sequence[View]) -> None:
        """Add a call of a function on some arrays."""
        self._actions[len(self.rows)] = function, views
        self._add(walker.describe("stop", 0), 0, ())

    def require(self, valid: View, fail: Callable[..., Any], views: Sequence[View]) -> None:
        """Add a call of a function that raises, which is made unless a boolean is true."""
        self._actions[len(self.rows)] = fail, views
        self._add(walker.describe("require", 1), 0, [(valid.node.buffer, valid.offset)])

    def begin_loop(self) -> None:
        """Start the rows that repeat."""
        self._open.append((len(self.rows), []))

    def leave_unless(self, going: View) -> None:
        """Add a jump out of the loop, which is taken if a boolean is false."""
        self._open[-1][1].append(len(self.rows))
        self._add(walker.describe("unless", 1), 0, [(going.node.buffer, going.offset)])

    def end_loop(
        self, counter: View | None = None, step: int = 0, stop: int = 0, kept: Sequence[View] = ()
    ) -> None:
        """Add the jump back. With a counter, that moves by a step, and the loop ends when it is at a stop."""
        start, exits = self._open.pop()
        self._filled += [(start, len(self.rows), x.node.buffer) for x in kept]
        if counter is None:
            self._add(walker.describe("jump", 0), start, ())
        else:
            self._add(walker.describe("count", 1, step, stop), start, [(counter.node.buffer, counter.offset)])
        for number in exits:
            self.rows[number] = self.rows[number]._replace(lanes=len(self.rows))
        self._loops.append((start, len(self.rows)))

    # The finished table

    def _assign_buffers(self, reserved: int) -> int:
        """Give each temporary its place in the arena, and return the arena's size."""
        first: dict[Node, int] = {}
        for number, row in enumerate(self.rows):
            buffers = [buffer for buffer, _ in row.operands]
            if number in self._actions:
                buffers += [x.node.buffer for x in self._actions[number][1]]
            for buffer in buffers:
                if buffer.slot < 0:
                    first.setdefault(buffer, number)
                    buffer.last_row = number
                elif buffer.start < 0:
                    buffer.start = fixed_address(buffer) if buffer.slot == ABSOLUTE else 0
        for start, stop, buffer in self._filled:
            if buffer in first:
                first[buffer], buffer.last_row = min(first[buffer], start), max(buffer.last_row, stop)
        first = dict(sorted(first.items(), key=lambda item: item[1])) if self._filled else first
        for start, stop in self._loops:  # What a loop reads from outside must last for every turn.
            for buffer, born in first.items():
                if born < start <= buffer.last_row < stop:
                    buffer.last_row = stop - 1
        allocator, dying, freed = Allocator(reserved), sorted(first, key=lambda x: x.last_row), 0
        heirs = {
            new: old
            for number, (old, new) in self._in_place.items()
            if old.last_row == number and old in first
        }
        passed_on = set()
        for buffer, born in first.items():
            while dying[freed].last_row < born:
                if dying[freed] not in passed_on:
                    allocator.give_back(dying[freed].start, dying[freed].size)
                freed += 1
            if (old := heirs.get(buffer)) is not None:
                passed_on.add(old)
            buffer.slot, buffer.start = ARENA, allocator.take(buffer.size) if old is None else old.start
        return allocator.size

    def finish(self, reserved: int) -> tuple[array.array[int], dict[int, Action], int]:
        """Return the words, the actions by the offset after their rows, and the size of the arena."""
        self._add(walker.describe("end", 0), 0, ())
        size = self._assign_buffers(reserved)
        words: list[int] = []
        starts = []
        for descriptor, lanes, operands in self.rows:
            starts.append(len(words))
            words += (descriptor.address, lanes)
            words += [(buffer.slot << SLOT_SHIFT) + buffer.start + offset for buffer, offset in operands]
        for number, row in enumerate(self.rows if self._loops else ()):
            if row.descriptor.jumps:
                words[starts[number] + 1] = 8 * (starts[row.lanes] - starts[number + 1]) % (1 << 64)
        actions = {
            8 * starts[number + 1]: Action(function, list(map(_operand, views)))
            for number, (function, views) in self._actions.items()
        }
        return array.array("Q", words), actions, size


def _operand(x: View) -> Operand:
    buffer = x.node.buffer
    return Operand(x.backend.at, buffer.slot, buffer.start + x.offset, x.shape, x.strides, x.dtype_name)
