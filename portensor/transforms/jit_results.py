"""Where each result of a recorded function comes from, and how a replay puts them together."""

from __future__ import annotations

import copy
from collections import ChainMap, Counter
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from ..backends import backend_of
from ..backends.layout import owner_of
from ..backends.registry import is_array
from ..base.trees import whole_tree
from ..frontend.array import TracedArray, is_traceable
from ..frontend.recording.numbers import Number
from ..frontend.recording.scope import RecordingScope
from ..frontend.recording.selections import Selection
from ..ir.errors import JitError
from ..replay.nodes import Node, View
from ..replay.trace import JitTrace


class _Result(NamedTuple):
    """An array that a call returns, as a view of one of its arrays, or as all of one."""

    source: int
    view: tuple[Any, ...] | None
    scalar: bool


class Results:
    """The results of one recording."""

    def __init__(
        self,
        scope: RecordingScope,
        result: Any,
        arguments: list[TracedArray],
        states: dict[int, Number],
        outside: dict[int, Any],
    ) -> None:
        """``states`` has the argument that each stand-in for an object stands for, by the stand-in's id.

        ``outside`` has the objects that were there before the call, by id.
        """
        results, self.structure = whole_tree(result)
        results = [states.get(id(x), x) for x in results]
        self.constants, self.outputs = list(results), dict[int, _Result]()
        #: By a result's place, that of its number in the arithmetic, or that of the same array among the
        #: results.
        self.returned: dict[int, int] = {}
        self.repeated: dict[int, int] = {}
        #: The places of objects that the function made, of which each call returns copies.
        self.made: list[int] = []
        arrays: dict[int, tuple[int, Any]] = {}
        for place, x in enumerate(results):
            if type(x) is Selection:
                x.refuse()
            elif type(x) is Number:
                self.returned[place] = x.place
            elif not isinstance(x, TracedArray) and not _needs_copy(scope, x):
                _check_plain(x)
                self.made += [place] if id(x) not in outside and _is_mutable(x) else []
                continue
            elif (first := arrays.setdefault(id(x), (place, x))[0]) != place:
                self.repeated[place] = first
            self.constants[place] = None
        self.outside = outside if self.made else {}
        # Results that share memory with each other, or with an argument, go on doing so.
        users = Counter([x.alias for _, x in arrays.values() if getattr(x, "scope", None) is scope])
        sources = {key: place for place, x in enumerate(arguments) for key in (id(x), id(x.alias))}
        wholes, taken = [scope.operand(x) for x in arguments], set[Node]()
        for place, x in arrays.values():
            cell = x.alias if getattr(x, "scope", None) is scope else None
            if id(x) in sources:
                self.outputs[place] = _Result(sources[id(x)], None, False)
            elif cell is None or not (cell.owned or (users[cell] > 1 and cell.refusal is None)):
                self.outputs[place] = _Result(len(wholes), None, getattr(x, "scalar", False))
                wholes.append(_taken(scope.trace, scope.operand(x), taken))
            else:
                scope.make_traced(x)
                value = scope.operand(x)
                if sources.setdefault(id(cell), len(wholes)) == len(wholes):
                    wholes.append(
                        _taken(
                            scope.trace, scope.trace.whole(value.node.buffer, x.backend).on(value.node), taken
                        )
                    )
                whole = wholes[sources[id(cell)]]
                view = (value.offset - whole.offset, value.shape, value.strides, value.dtype_name)
                self.outputs[place] = _Result(sources[id(cell)], view, False)
        #: The buffers that a call allocates. They follow its arguments among its arrays.
        self.fresh = wholes[len(arguments) :]
        self.are_new = not self.repeated and all(
            y.source >= len(arguments) and y.view is None for y in self.outputs.values()
        )

    def assembled(self, arrays: Sequence[Any], numbers: Sequence[Any]) -> Any:
        """Return a call's result, from its arrays and its arithmetic."""
        results = self.constants.copy()
        for place, (source, view, scalar) in self.outputs.items():
            y = arrays[source]
            if view is not None:
                y = backend_of(y).at(backend_of(y).address(y) + view[0], *view[1:], y)  # type: ignore[attr-defined]
            results[place] = y[()] if scalar else y
        if self.made:
            memo: Any = ChainMap({}, self.outside)
            for place in self.made:
                results[place] = copy.deepcopy(results[place], memo)
        for place, number in self.returned.items():
            results[place] = numbers[number]
        for place, other in self.repeated.items():
            results[place] = results[other]
        return self.structure.unflatten(results)


def _taken(trace: JitTrace, x: View, taken: set[Node]) -> View:
    """Return a value as the last state of a buffer that no other result has."""
    x = trace.own(x)
    if x.node.after is not None or x.node.buffer in taken:
        x = x.on(trace.duplicate(x.node))
    taken.add(x.node.buffer)
    return x


def _needs_copy(scope: RecordingScope, x: Any) -> bool:
    """Whether a result is an array that the function made, which each call must make anew."""
    if isinstance(x, np.generic):
        scope.captures.derives = True
        return False
    return (
        is_traceable(x)
        and backend_of(x).executor([x]) == "cpu"
        and id(owner_of(x)) not in scope.captures.named
    )


def _is_mutable(x: Any) -> bool:
    plain = hasattr(x, "__dict__") and not isinstance(x, ModuleType) and not is_array(x)
    return plain or isinstance(x, (set, bytearray))


def _check_plain(x: Any) -> None:
    """Refuse a result that hides traced arrays in its attributes."""
    attributes = getattr(x, "__dict__", None) if type(x) is not Number and not isinstance(x, type) else None
    if type(attributes) is dict and any(isinstance(each, TracedArray) for each in whole_tree(attributes)[0]):
        raise JitError(
            f"jit: the function returned a {type(x).__name__} that holds traced arrays; return them in a "
            "tuple, a list, a dict or a dataclass"
        )
