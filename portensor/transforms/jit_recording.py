"""One recording of a function: how it is made, when it holds, and its replay."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from ..backends import MemoryBackend, backend_of
from ..backends.layout import owner_of
from ..backends.numpy import BACKEND as NUMPY
from ..backends.numpy_internals import entropy_taken
from ..backends.registry import NUMBERS, RunTimeState, plain_like
from ..base.trees import whole_tree
from ..frontend.array import TracedArray
from ..frontend.recording.cells import Cell, read_only
from ..frontend.recording.scope import RecordingScope
from ..ir.errors import GradientError, JitError
from ..replay.executable import Executable
from ..replay.geometry import ITEM, extent
from ..replay.nodes import EXTERNAL, Node, View
from ..replay.trace import JitTrace, fixed_address
from .jit_results import Results
from .names import Name, contents, same, watched
from .reach import Reach, repeated_draw

#: For each array, the number of the block of memory that it is in, and its offset there. None if all are
#: apart.
Sharing = tuple[tuple[int, int], ...] | None


def _sharing(addresses: Sequence[int], extents: Sequence[tuple[int, int]]) -> Sharing:
    """Find the arrays whose spans of memory overlap. A block has the number of its first array."""
    found: list[Any] = [None] * len(addresses)
    block = start = stop = shared = 0
    for low, high, place in sorted(
        [(a + low, a + high, n) for n, (a, (low, high)) in enumerate(zip(addresses, extents, strict=True))]
    ):
        if low >= stop or low == high:
            found[place] = place, addresses[place] - low
            if low < high:
                block, start, stop = place, low, high
        else:
            found[place], stop, shared = (block, addresses[place] - start), max(stop, high), True
    return tuple(found) if shared else None


def _whereabouts(x: Any) -> str:
    """Describe what a tensor can change about itself, and a NumPy array cannot."""
    backend = backend_of(x)
    return repr((backend.executor([x]), backend.memory(x), x.shape))


def _is_writable(x: Any) -> bool:
    return not isinstance(x, np.ndarray) or x.flags.writeable


class RunFused(BaseException):
    """The function can reach a lazy array, which only ``fuse`` keeps lazy."""


class Recording:
    """A function's table for arguments of some types."""

    @classmethod
    def of(
        cls, function: Callable[..., Any], leaves: Sequence[Any], structure: Any, places: Sequence[int]
    ) -> Recording:
        """Record a function. ``places`` are those of the arrays among the leaves of ``(args, kwargs)``."""
        try:
            return cls(function, leaves, structure, places, False)
        except (TypeError, RuntimeError, ValueError, IndexError) as error:
            # Compiled code may refuse the stand-in for a number, as torch.tensor does.
            if isinstance(error, GradientError) or NUMBERS.isdisjoint(map(type, leaves)):
                raise
        return cls(function, leaves, structure, places, True)

    def __init__(
        self,
        function: Callable[..., Any],
        leaves: Sequence[Any],
        structure: Any,
        places: Sequence[int],
        fixed: bool,
    ) -> None:
        arrays = [leaves[place] for place in places]
        self.backend = cast(MemoryBackend, backend_of(arrays[0])) if arrays else NUMPY
        self.address, self.arrays = self.backend.address, places
        self.given_numbers = [
            place for place, x in enumerate(leaves) if type(x) in NUMBERS or isinstance(x, RunTimeState)
        ]
        self.layouts = [
            (tuple(x.shape), self.backend.names[x.dtype], self.backend.strides(x)) for x in arrays
        ]
        self.extents = [extent(shape, strides, ITEM[dtype]) for shape, dtype, strides in self.layouts]
        #: The last addresses that shared memory as these do. A model's weights stay where they are.
        self.suited = list(map(self.backend.address, arrays))
        self.sharing = _sharing(self.suited, self.extents)
        traced = {*places, *self.given_numbers}
        others = [x for place, x in enumerate(leaves) if place not in traced]
        reach = Reach(function, others)
        if reach.has_lazy:
            raise RunFused
        trace = JitTrace(self.backend, plain_like(arrays[0] if arrays else None))
        scope = RecordingScope(trace, {id(owner_of(x)) for x, _ in reach.arrays})
        given = list(leaves)
        for place, x in zip(places, self._arguments(scope, arrays), strict=True):
            given[place] = x
        states = {}
        blocks = {
            place: x.alias.node
            for place, x in enumerate([given[each] for each in places])
            if not self.sharing or self.sharing[place][0] == place
        }
        try:
            with scope, entropy_taken() as seeded:
                for place in self.given_numbers:
                    number = scope.arithmetic.argument(x := leaves[place])
                    if isinstance(x, RunTimeState):
                        given[place] = x.stand_in(functools.partial(scope.each_call, number))
                        states[id(given[place])] = number
                    else:
                        given[place] = number.fixed() if fixed else number
                tree = structure.unflatten(given)
                result = function(*tree[0], **tree[1])
                _check_unchanged(tree, given, structure)
                self.results = Results(scope, result, [given[place] for place in places], states, reach.seen)
        finally:
            trace.open = False
            reach.undo_leaks()
        reach.check_effects()
        if seeded:
            raise repeated_draw("jit: the function")
        fresh, self.results.fresh = self.results.fresh, []
        #: For each block of memory, the place of an array in it, and how far that is from the block's start.
        self.blocks = [
            (place, self.sharing[place][1] if self.sharing else -self.extents[place][0]) for place in blocks
        ]
        self.written = [n for n, place in enumerate(places) if given[place].alias.node.kind is not EXTERNAL]
        kept = [*[given[places[n]].alias.node for n in self.written], *[x.node for x in fresh]]
        self.fresh = [(x.backend.empty, x.backend.address, x.shape, x.dtype_name, x.strides) for x in fresh]
        self.passed = list(scope.numbers)
        self.check_numbers, self.finish_numbers = scope.arithmetic.program(
            [*self.passed, *self.results.returned.values()]
        )
        self.has_effects = bool(scope.arithmetic.effects)
        self.numbers = bool(self.given_numbers or self.has_effects)
        #: Whether a call does nothing but return new arrays.
        self.is_pure = self.results.are_new and not (self.written or self.has_effects or scope.asks_autograd)
        self.minds_sharing = bool(self.sharing or (self.written and len(places) > 1))
        self._guard(reach, scope)
        buffers = [*blocks.values(), *[x.node.buffer for x in fresh]]
        self.executable = Executable(trace, buffers, list(scope.numbers.values()), kept)
        trace.free()

    def _arguments(self, scope: RecordingScope, arrays: Sequence[Any]) -> list[TracedArray]:
        sharing = self.sharing or [(place, -low) for place, (low, _) in enumerate(self.extents)]
        cells: dict[int, Cell] = {}
        traced: dict[int, TracedArray] = {}
        for x, (block, offset), (_, high), (shape, dtype, strides) in zip(
            arrays, sharing, self.extents, self.layouts, strict=True
        ):
            cell = cells.get(block) or cells.setdefault(block, Cell(Node(EXTERNAL, "uint8", (0,), (1,))))
            cell.owned, cell.node.shape = True, (max(cell.node.shape[0], offset + high),)
            view = View(scope.trace, self.backend, cell.node, offset, shape, strides, dtype)
            traced.setdefault(id(x), scope.named(view, cell))
        return [traced[id(x)] for x in arrays]

    def _guard(self, reach: Reach, scope: RecordingScope) -> None:
        """Note what must not change: names, and the arrays whose values went into the recording."""
        captured = scope.captures.close()
        self.guards = reach.guards(
            set() if scope.captures.derives else {id(owner_of(node.array)) for node in captured}
        )
        self.guards += [
            contents("a captured array", node.array) for node in captured if node in scope.trace.read
        ]
        self.tensors = [node.array for node in captured if type(node.array) is not np.ndarray]
        self.guards += [
            watched("a captured tensor", functools.partial(_whereabouts, x)) for x in self.tensors
        ]
        spans = sorted([(start := fixed_address(node), start + node.size) for node in captured if node.size])
        self.captured = (
            [start for start, _ in spans],
            list(itertools.accumulate([stop for _, stop in spans], max)),
        )

    def numbers_for(self, leaves: Sequence[Any]) -> list[Any] | None:
        """Return the values of a call's arithmetic, or None if it needs another recording."""
        values: list[Any] | None = self.check_numbers([leaves[place] for place in self.given_numbers])
        return values

    def stale(self) -> Name | None:
        """Return a name that has changed, if any has."""
        for guard in self.guards:
            if (now := guard.get()) is not guard.held and not same(now, guard.held):
                return guard
        return None

    def suits(self, addresses: Sequence[int]) -> bool:
        """Whether arrays at some addresses share memory as the recording assumes."""
        if addresses != self.suited and _sharing(addresses, self.extents) != self.sharing:
            return False
        self.suited = list(addresses)
        return True

    def writes_captured(self, addresses: Sequence[int]) -> bool:
        """Whether an argument that is written may also be a captured array."""
        starts, stops = self.captured
        for place in self.written if starts else ():
            low, high = self.extents[place]
            before = bisect.bisect_left(starts, addresses[place] + high)
            if before and stops[before - 1] > addresses[place] + low:
                return True
        return False

    def replay(self, arrays: list[Any], addresses: list[int], numbers: list[Any]) -> Any:
        """Run the table, and return the function's result."""
        if self.has_effects:
            self.finish_numbers(numbers)
        for place in self.written:
            if not _is_writable(arrays[place]):
                raise read_only()
            self.backend.written(arrays[place])
        bases = [addresses[place] - offset for place, offset in self.blocks]
        for empty, address, shape, dtype, strides in self.fresh:
            arrays.append(y := empty(shape, dtype, strides))
            bases.append(address(y))
        self.executable.run(bases, [numbers[place] for place in self.passed] if self.passed else ())
        return self.results.assembled(arrays, numbers)


def _check_unchanged(tree: Any, leaves: Sequence[Any], structure: Any) -> None:
    now, structure_now = whole_tree(tree)
    if structure_now != structure or any(a is not b for a, b in zip(leaves, now, strict=True)):
        raise JitError(
            "jit: the function changed a list, a dict or a dataclass that it was given, which is a copy "
            "under jit. Return the new value, or write into the array with x[...] = value"
        )
