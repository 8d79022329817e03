"""The scope of ``jit``. Its arrays are strided views of buffers, as NumPy's are, and a write records a store.

An array that is made from constants alone is *known*: it has real memory, and can be read, until a traced
value is written into it.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from ...backends import Backend, backend_of
from ...backends.layout import phantom
from ...backends.numpy import BACKEND as NUMPY
from ...backends.staging import OUR_STAGE, Stage
from ...base.dtypes import KIND, SCALAR_KINDS, integer_range
from ...ir.errors import JitError, into_captured, outlived_jit
from ...ir.trace import LAZY, NotRecordable, Tracer, concrete, each_result
from ...replay.arithmetic import cast as cast_view
from ...replay.arithmetic import joined
from ...replay.geometry import indexed, packed, same_strides
from ...replay.indexing import assigned
from ...replay.nodes import EXTERNAL, Node, View
from ...replay.trace import PARTS, JitTrace
from .. import writes
from ..array import TracedArray
from ..calls import (
    arrays_of,
    as_given,
    replaced,
)
from ..decompositions.indexing import assignment
from ..scope import SCOPE, Invocation, Scope
from .calls import on_known, record_call
from .captures import Captures, RunAsWritten
from .cells import Cell, cell_of, read_only
from .numbers import Arithmetic, Number
from .selections import Selection
from .stand_ins import restated_call, restated_item


class RecordingScope(Scope):
    """One recording of a function. As a context manager, it is the innermost scope."""

    owns_new_arrays = True
    name = "jit"
    #: Whether the function has asked if the library's autograd follows an array.
    asks_autograd = False

    def __init__(self, trace: JitTrace, named: set[int]) -> None:
        super().__init__(trace.backend)
        self.trace, self.recording = trace, self
        self.captures, self.arithmetic = Captures(trace, named), Arithmetic(self)
        #: The buffer of each number that kernels read, by its place in the arithmetic.
        self.numbers: dict[int, Node] = {}
        self._converted: dict[Any, View] = {}
        self.stage = Stage("pt.jit", trace.level, self.each_call)

    def __enter__(self) -> Self:
        self._tokens = SCOPE.set(self), OUR_STAGE.set(self.stage), LAZY.set(None)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for variable, token in zip((SCOPE, OUR_STAGE, LAZY), self._tokens, strict=True):
            variable.reset(token)
        self.open = False
        if error is not None and isinstance(error.__cause__, JitError):  # NumPy hides it in plain[0] = x[0].
            raise error.__cause__.with_traceback(error.__traceback__) from None

    # Into the scope

    def named(self, value: Any, cell: Cell | None = None, scalar: bool = False) -> TracedArray:
        """Return an array of this scope."""
        x = TracedArray(value, self)
        x.alias, x.scalar = cell, scalar and x.backend.scalar_results
        return x

    def capture(self, x: Any) -> View:
        """Return the value of an array from outside."""
        if isinstance(x, np.generic):
            self.captures.derives = True
            return self.trace.view_of(x)
        return self.captures.view(x)

    def captured(self, x: Any) -> TracedArray:
        """Return a stand-in for an array from outside."""
        cell = Cell((value := self.capture(x)).node)
        cell.refusal = into_captured
        return self.named(value, cell)

    def number(self, x: Number, backend: Backend, dtype: str) -> TracedArray:
        """Return a number as a 0-d array."""
        if x.arithmetic is not self.arithmetic or not self.open:
            raise outlived_jit()
        if (known := self._converted.get(key := (x.place, backend, dtype))) is None:
            known = self._converted[key] = self._number(x, backend, dtype)
        return self.named(known, None, True)

    def _number(self, x: Number, backend: Backend, dtype: str) -> View:
        if KIND[dtype] in "iu" and x.varies:
            low, high = integer_range(dtype)
            if not (isinstance(x.value, (int, np.integer)) and low <= x <= min(high, (1 << 63) - 1)):  # type: ignore[operator]
                x.fixed()
        if not x.varies:
            return self.trace.scalar(x.value, dtype, backend)
        if isinstance(x.value, (complex, np.complexfloating)):
            parts = [self._number(x.apply(part, (x,)), backend, PARTS[dtype]) for part in (np.real, np.imag)]
            return joined(self.trace, parts, (), dtype)
        x = x.apply(int if KIND[dtype] in "iu" else float, (x,))
        passed_as = "int64" if KIND[dtype] in "iu" else "float64"
        node = self.numbers.setdefault(x.place, Node(EXTERNAL, passed_as, (), ()))
        return cast_view(self.trace.whole(node, backend), dtype)

    def each_call(self, x: Any, function: Callable[[Any], Sequence[int]], like: Any) -> list[Any]:
        """Return the integers that a function makes of an object on each call, as arrays of one element."""
        words = self.arithmetic.effect(function, x)
        picked = [words.apply(tuple.__getitem__, (words, place)) for place in range(len(words.value))]
        return [self.number(word, backend_of(like), "int64")[None] for word in picked]

    def adopt(self, value: Any, scalar: bool = False) -> TracedArray:
        if type(value) is View:
            return self.named(value if scalar else self.trace.own(value), None, scalar)
        value = concrete(value) if isinstance(value, Tracer) else value
        backend = backend_of(value)
        array = backend.finish(value)
        array = backend.snapshot(array) if backend.is_view(array) else array
        return self.named(array, None if scalar else Cell(None, array), scalar)

    # Values

    def catch_up(self, x: TracedArray) -> None:
        cell, value = x.alias, x.value
        if (window := cell.window) is not None and (
            whole := self.operand(window.whole)
        ).node is not window.seen:
            window.seen, cell.node = whole.node, self.trace.own(TracedArray(whole)[window.key].value).node
        if cell.node is None or (type(value) is View and value.node is cell.node):
            return
        if type(value) is View:
            x.value = value.on(cell.node)
        else:
            backend: Any = x.backend
            offset = backend.address(value) - backend.address(cell.known)
            x.value = View(
                self.trace,
                backend,
                cell.node,
                offset,
                tuple(value.shape),
                backend.strides(value),
                x.dtype_name,
            )

    def direct(self, x: TracedArray) -> Any:
        if (cell := x.alias) is not None and (cell.window or getattr(x.value, "node", None) is not cell.node):
            self.catch_up(x)
        return x.value if type(x.value) is View and SCOPE.get() is self else None

    def operand(self, x: Any) -> Any:
        """Return the value of any array, as a view."""
        if not isinstance(x, TracedArray):
            return self.capture(x)
        if x.scope is not self:  # It has outlived a transform inside this one.
            return self._lowered(x.value if x.scope is None else x.scope.operand(x))
        if (cell := x.alias) is not None:
            self.catch_up(x)
        if type(value := x.value) is View:
            return value
        if cell is None or not value.shape:
            return self.trace.view_of(value)
        key = (x.backend.memory(value), tuple(value.shape), x.dtype_name)
        return cell.constants.get(key) or cell.constants.setdefault(key, self.trace.view_of(value))

    def _lowered(self, value: Any) -> View:
        while isinstance(value, Tracer) and type(value) is not View:
            if value.trace.confined and value.trace.open:
                raise into_captured()
            value = value.trace.lower(value, "A value", True)
        return self.trace.view_of(value)

    def lend(self, x: TracedArray, reader: Scope) -> tuple[Any, bool]:
        """Give a transform inside this scope an array's value."""
        if x.alias is not None:
            self.catch_up(x)
        return (x.value if type(x.value) is View else x.backend.snapshot(x.value)), False

    def footprint(self, x: TracedArray) -> Any:
        if type(value := self.lend(x, self)[0]) is not View or x.alias is None:
            return x.value if type(value) is not View else np.empty(0)
        return phantom((id(x.alias) << 24) % (1 << 62) + value.offset, value.shape, value.strides, value.item)

    def reader(self) -> Callable[[Any], Any]:
        """Return what gives the values of operands."""
        return self.operand

    def follows(self, arrays: Sequence[Any]) -> bool:
        """Whether a call must be recorded. If not, its operands are known, or may no longer change."""
        plain = []
        for x in arrays:
            if not isinstance(x, TracedArray):
                plain.append(x)
                continue
            if x.alias is not None:
                x.scope.catch_up(x)
            if isinstance(x.value, Tracer):
                return True
        # Indices that meet known arrays alone are mostly fixed tables, and Python may need the results.
        if plain and (
            len(plain) == len(arrays) or any(KIND[backend_of(x).names[x.dtype]] in "fc" for x in plain)
        ):
            return True
        self.trace.read.update([self.capture(x).node for x in plain])
        return False

    # Calls

    def restated(self, call: Invocation) -> Any:
        """Return a call with no stand-ins for numbers or selections, or else its result."""
        return restated_call(self, call)

    def restated_item(self, target: Any, key: Any, value: Any) -> tuple[Any, Any] | None:
        """The same for the key and the value of an assignment, which gives None if it has been made."""
        return restated_item(self, target, key, value)

    def call(self, call: Invocation) -> Any:
        if not self.open:
            raise outlived_jit()
        first: Any = call.args[0] if call.args else None
        if call.name == "getitem" and type(first) is TracedArray and first.scope is self:
            y = self._slice(first, call.args[1])
            if y is not None:
                return y
        if call.backend.autocasting():
            raise RunAsWritten
        if type(call := restated_call(self, call)) is not Invocation:
            return call
        return record_call(self, call)

    def _slice(self, x: TracedArray, key: Any) -> TracedArray | None:
        """Index by integers and slices, which is most of what a loop does."""
        items = key if type(key) is tuple else (key,)
        if (value := self.direct(x)) is None or (taken := indexed(value.shape, value.strides, items)) is None:
            return None
        if x.scalar or not (x.backend.assigns_any_view or min(taken[2], default=0) >= 0):
            return None
        y = TracedArray(
            View(self.trace, x.backend, value.node, value.offset + taken[0], *taken[1:], x.dtype_name), self
        )
        if not taken[1] and x.backend.scalar_results and ... not in items:
            y.scalar = True
        else:
            y.alias = x.alias or cell_of(x)
        return y

    def apply(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        if self.follows(operands):
            return each_result(self.adopt, function(*map(self.operand, operands)))
        return each_result(
            self.adopt, function(*[x.value if isinstance(x, TracedArray) else x for x in operands])
        )

    def apply_into(self, out: Any, function: Any, direct: Any, operands: Sequence[Any]) -> None:
        writes.apply_into(self, out, function, operands)

    # Writes

    def make_traced(self, x: TracedArray) -> Cell:
        """Give known memory a buffer, so that traced values can be written into it."""
        if x.alias is None and type(x.value) is not View:
            x.value = self.trace.own(self.trace.view_of(x.value))
        cell = cell_of(x)
        if cell.node is None:
            if any(each() is not None for each in cell.exports):
                raise JitError(
                    "jit: a traced value cannot be written into an array while a plain one shares its memory"
                )
            cell.node = self.trace.own(self.trace.view_of(cell.known)).node
            cell.constants.clear()
        self.catch_up(x)
        return cell

    def _writable(self, x: TracedArray) -> View:
        """Return the value of an array that is about to be written."""
        if not self.open:
            raise outlived_jit()
        if OUR_STAGE.get() is not self.stage:
            raise into_captured()
        if x.scalar:  # Code that cannot tell it from an array, such as array-api-extra's, assigns to it.
            x.value, x.scalar = self.trace.own(self.operand(x)), False
        if (cell := x.alias) is None or cell.window or getattr(x.value, "node", 0) is not cell.node:
            cell = self.make_traced(x)
        if cell.refusal is not None:
            raise cell.refusal()
        value: View = x.value
        if (
            0 in value.strides
            and 0 not in value.shape
            and any(n > 1 and not s for n, s in zip(value.shape, value.strides, strict=True))
        ):
            raise read_only()
        return value

    def _written(self, x: TracedArray, node: Node) -> None:
        cell = x.alias
        cell.node = node
        if (window := cell.window) is not None:
            self.set_item(window.whole, window.key, TracedArray(window.part.on(node)))
            window.seen = window.whole.alias.node

    def store(self, target: TracedArray, value: Any) -> None:
        """Give all of an array new values, which have its dtype."""
        old, new = self._writable(target), value if type(value) is View else self._lowered(value)
        if target.alias.owned or not old.covers() or old.shape != new.shape:
            self._written(target, self.trace.write(old, new).node)
        else:  # No write is needed, and the new values can fuse with their readers.
            fits = (
                new.node.buffer.kind is not EXTERNAL
                and new.covers()
                and same_strides(old.shape, old.strides, new.strides)
            )
            self._written(
                target, (new if fits else self.trace.copy(new, packed(old.shape, old.strides, old.item))).node
            )

    def set_item(self, target: Any, key: Any, value: Any) -> None:
        items = key if type(key) is tuple else (key,)
        usual = type(value) is TracedArray and value.scope is self and value.dtype_name == target.dtype_name
        if usual and type(target.value) is View and type(given := self.direct(value)) is View:
            old = self._writable(target)
            if (taken := indexed(old.shape, old.strides, items)) is not None:
                if taken[1] == old.shape and taken[2] == old.strides:
                    self.store(target, given)
                else:
                    self._written(target, self.trace.write(old.moved(*taken), given).node)
                return
        if (found := restated_item(self, target, key, value)) is None:
            return
        call = Invocation("setitem", operator.setitem, (target, *found), {}, target.backend, True)
        arrays = arrays_of(call)
        inner = SCOPE.get() if getattr(SCOPE.get(), "recording", None) is self else self
        if inner is self and not target.scalar and not self.follows(arrays):
            on_known(self, call, arrays)
            return
        old = self._writable(target)
        key, value = replaced(found, lambda x: TracedArray(self._lowered(inner.operand(x))))
        try:
            template, given, indices = assignment(TracedArray(old), key, value)
        except NotRecordable as error:
            raise TypeError(f"jit cannot record an assignment with {error}") from None
        views = [x if type(x) in SCALAR_KINDS else self.trace.view_of(x.value) for x in (given, *indices)]
        self._written(target, assigned(self.trace, old, template, views[0], views[1:]).node)

    def update(self, target: Any, binary: Any, in_place: Callable[..., Any], other: Any) -> Any:
        if type(other) is Selection:
            other.refuse()
        result = binary(target, other)
        if result is NotImplemented:
            return result
        if type(result.value) is View and (result.shape, result.dtype_name) == (
            target.shape,
            target.dtype_name,
        ):
            self.store(target, result.value)
            return target
        return (
            writes.overwrite(self, target, result)
            if isinstance(result.value, Tracer) or SCOPE.get() is not self
            else self._update_known(target, in_place, other)
        )

    def _update_known(self, target: TracedArray, in_place: Callable[..., Any], other: Any) -> Any:
        call = restated_call(
            self, Invocation(in_place.__name__, in_place, (target, other), {}, target.backend, True)
        )
        return on_known(self, call, arrays_of(call))

    # Out of the scope

    def _values(self, x: TracedArray, reader: str) -> Any:
        if x.alias is not None and self.open:
            self.catch_up(x)
        return as_given(x, concrete(x.value, reader))

    def convert(self, host: Callable[..., Any], x: Any, *args: Any) -> Any:
        name = host.__name__
        try:
            return host(self._values(x, _READERS.get(name, f"{name}()")), *args)
        except JitError:
            if name not in ("repr", "str"):
                raise
            return f"<traced {x.dtype_name}{list(x.shape)}>"

    def export(self, x: Any, convert: Callable[[Any], Any], stored: bool = False) -> Any:
        array = self._values(x, "Conversion to a plain array")
        if type(array) is not np.ndarray:
            return convert(array if x.scalar else x.backend.snapshot(array))
        array = NUMPY.at(NUMPY.address(array), array.shape, array.strides, x.dtype_name, array)
        array.flags.writeable = False  # A write through it would not be seen.
        if x.alias is not None and x.alias.node is None:
            x.alias.exports.append(weakref.ref(array))
        return convert(array)


_READERS = {"bool": "A branch", "index": "A size or a range"}
