"""The scope of ``jit``. Its arrays are strided views of buffers, as NumPy's are, and a write records a store.

An array that is made from constants alone is *known*: it has real memory, and can be read, until a traced
value is written into it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from ...backends import Backend, backend_of
from ...backends.layout import phantom, shares_memory
from ...backends.staging import OUR_STAGE, Stage
from ...base.cache import BoundedCache
from ...base.dtypes import KIND, RANK, SCALAR_KINDS, integer_range
from ...base.slicing import is_basic, items_of
from ...ir.errors import JitError, into_plain_array, outlived_jit
from ...ir.trace import LAZY, NotRecordable, Tracer, concrete, each_result, same_sequence
from ...replay.arithmetic import cast as cast_view
from ...replay.geometry import indexed, packed, same_strides
from ...replay.indexing import assigned
from ...replay.nodes import EXTERNAL, Node, View
from ...replay.trace import JitTrace
from .. import writes
from ..aliases import LAID_OUT
from ..array import TracedArray
from ..calls import (
    LibraryCall,
    aliasing,
    arrays_of,
    as_given,
    decomposed,
    is_pure,
    is_scalar,
    replaced,
    run_usual,
    standard_forms,
    untraced,
    with_usual_operands,
)
from ..decompositions.indexing import assignment
from ..metadata import LIKE, METADATA, described
from ..scope import SCOPE, Invocation, Scope
from ..views import blank_like
from .captures import Captures
from .numbers import Arithmetic, Number
from .selections import Selection
from .stand_ins import restated_call, restated_item

_ALWAYS_VIEWS = frozenset(
    "broadcast_to expand_dims flip getitem matrix_transpose moveaxis permute_dims squeeze".split()
)
#: Whether a call gives a view of an array of some layout.
_views: BoundedCache[Any, bool] = BoundedCache(1024)


class Cell:
    """What the arrays that share some memory have in common. An array that shares none has no cell."""

    #: What the scopes inside this one ask about an array.
    private = borrowed = False
    #: The memory's present state. While it is known there is none, but the array that owns it.
    node: Any = None
    known: Any = None
    #: Whether it is an argument's memory, and why it may not be written.
    owned = False
    refusal: Callable[[], Exception] | None = None
    #: For a slice at an index whose value is not known: the array, its state then, the key, and the slice.
    window: list[Any] | None = None

    def __init__(self, node: Node | None) -> None:
        self.node = node
        #: The constants that have been made of known memory since it was last written.
        self.constants: dict[Any, View] = {}


def read_only() -> Exception:
    """Return NumPy's error."""
    return ValueError("assignment destination is read-only")


class RecordingScope(Scope):
    """One recording of a function. As a context manager, it is the innermost scope."""

    owns_new_arrays = True
    name = "jit"

    def __init__(self, trace: JitTrace, named: set[int]) -> None:
        super().__init__(trace.backend)
        self.trace, self.recording = trace, self
        self.captures, self.arithmetic = Captures(trace, named), Arithmetic(self)
        #: The buffer of each number that kernels read, by its place in the arithmetic.
        self.numbers: dict[int, Node] = {}
        self._converted: dict[Any, View] = {}
        self.stage = Stage("pt.jit", trace.level, self._each_call)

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
        cell.refusal = into_plain_array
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
        x = x.apply(int if KIND[dtype] in "iu" else float, (x,))
        passed_as = "int64" if KIND[dtype] in "iu" else "float64"
        node = self.numbers.setdefault(x.place, Node(EXTERNAL, passed_as, (), ()))
        return cast_view(self.trace.whole(node, backend), dtype)

    def _each_call(self, function: Callable[[], Sequence[int]], like: Any) -> list[Any]:
        words = self.arithmetic.effect(function)
        picked = [words.apply(tuple.__getitem__, (words, place)) for place in range(len(words.value))]
        return [self.number(word, backend_of(like), "int64")[None] for word in picked]

    def adopt(self, value: Any, scalar: bool = False) -> TracedArray:
        if type(value) is View:
            return self.named(value if scalar else self.trace.own(value), None, scalar)
        value = concrete(value) if isinstance(value, Tracer) else value
        backend = backend_of(value)
        return self._known(
            backend.snapshot(value) if backend.is_view(backend.finish(value)) else value, scalar
        )

    def _known(self, array: Any, scalar: bool, cell: Cell | None = None) -> TracedArray:
        if scalar:
            return self.named(np.array(array), None, True)
        if cell is None:
            cell = Cell(None)
            cell.known = array = backend_of(array).finish(array)
        return self.named(array, cell)

    # Values

    def catch_up(self, x: TracedArray) -> None:
        cell, value = x.alias, x.value
        if cell.window is not None and cell.window[0].alias.node is not cell.window[1]:
            whole, _, key, _ = cell.window
            cell.window[1] = whole.alias.node
            cell.node = self.trace.own(TracedArray(self.operand(whole))[key].value).node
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
                raise into_plain_array()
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
        if type(call := restated_call(self, call)) is not Invocation:
            return call
        if (usual := run_usual(self, call)) is not None:
            return self._result(
                usual[0].value,
                usual[0].scalar,
                self._viewed(call, call.name, call.args[:1]) if usual[1] else (),
            )
        arrays = arrays_of(call)
        follows = self.follows(arrays)
        if call.native or call.kwargs:
            if call.name in METADATA and isinstance(first, TracedArray):
                return described(call, first.value)
            if (found := writes.as_write(self, call)) is not None:
                return found[0]
        if not follows:
            return self._on_known(call, arrays)
        for form, rule in standard_forms(call) if call.name != "linspace" else ():  # whose rounding differs
            aliased = None if rule.views else aliasing(call, form, arrays)
            if aliased == "same" and call.name.lstrip(".") not in LAID_OUT:
                return arrays[0]
            if (result := decomposed(form, rule, self.operand)) is not None:
                return self._results(
                    call,
                    form,
                    rule,
                    result,
                    self._viewed(call, form.name, arrays) if rule.views or aliased else (),
                )
        if call.name.lstrip(".") in LIKE and first is arrays[0]:
            return self._on_known(
                call._replace(args=(blank_like(TracedArray(self.operand(first))), *call.args[1:])), [], True
            )
        if (converted := with_usual_operands(call)) is not None:
            return self.call(converted)
        return self._library(call, arrays)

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
            y.alias = x.alias or self._cell(x)
        return y

    def _cell(self, x: TracedArray) -> Cell:
        if x.alias is None:
            x.alias = Cell(x.value.node)
        cell: Cell = x.alias
        return cell

    def _result(self, value: Any, scalar: bool, sources: Sequence[Any]) -> TracedArray:
        """Name a result, which is a view if it is in the same memory as one of some operands."""
        for x in sources if type(value) is View and not scalar else ():
            if not isinstance(x, TracedArray):
                x = self.captured(x)
            if x.scope == self and not x.scalar and getattr(x.value, "node", None) is value.node:
                return self.named(value, self._cell(x))
        return self.adopt(value, scalar)

    def _viewed(self, call: Invocation, name: str, arrays: Sequence[Any]) -> Sequence[Any]:
        """Return the operands that a call's results may be views of. If in doubt, the library is asked."""
        x = arrays[0]
        if name in _ALWAYS_VIEWS or len(arrays) > 1 or not isinstance(x, TracedArray):
            return arrays[:1] if name == "getitem" else arrays
        value = self.operand(x)
        key = (
            call.name,
            call.backend,
            repr(replaced((call.args, call.kwargs), lambda _: None)),
            *value.key[2:],
        )
        if (shared := _views.get(key)) is None:
            blank = blank_like(TracedArray(value))
            args, kwargs = replaced((call.args, call.kwargs), lambda _: blank)
            made = arrays_of(call._replace(args=[untraced(call.host, *args, **kwargs)], kwargs={}))
            shared = _views.keep(key, any(shares_memory(y, blank) for y in made))
        return arrays if shared else ()

    def _results(
        self, call: Invocation, form: Invocation, rule: Any, result: Any, sources: Sequence[Any]
    ) -> Any:
        if not isinstance(result, TracedArray):
            return same_sequence(result, [self._results(call, form, rule, y, sources) for y in result])
        value, scalar = result.value, is_scalar(form, rule, result)
        if call.name in (".contiguous", "contiguous", ".copy") and type(value) is View:
            value = self.trace.row_major(value)
        indices = (
            [each for each in items_of(form.args[1]) if type(each) is TracedArray]
            if form.name == "getitem"
            else []
        )
        y = self._result(
            value, scalar, sources if form.name != "getitem" or is_basic(items_of(form.args[1])) else ()
        )
        whole = form.args[0]
        if (
            indices
            and not scalar
            and all(_is_integer(each) for each in indices)
            and getattr(whole, "scope", None) is self
        ):
            # Untraced, the indices would be Python integers, and this a view.
            self.make_traced(whole)
            key = replaced(form.args[1], lambda each: TracedArray(self.operand(each)))
            self._cell(y).window = [whole, whole.alias.node, key, y.value]
        return y

    def _on_known(self, call: Invocation, arrays: Sequence[Any], fresh: bool = False) -> Any:
        """Have the library run a call now."""
        if fresh:
            return each_result(self.adopt, call.host(*call.args, **call.kwargs))
        library = LibraryCall(call, arrays)
        flat, _ = library.bind([x.value if isinstance(x, TracedArray) else x for x in arrays])
        pure, results = is_pure(call), []
        for x in () if pure else arrays:
            if isinstance(x, TracedArray) and type(x.alias) is Cell:
                x.alias.constants.clear()
        for value, scalar in zip(flat, library.scalars, strict=True):
            position = library.source(value)
            source = None if position is None else arrays[position]
            if isinstance(source, TracedArray) and type(source.alias) is Cell:
                results.append(source if value is source.value else self._known(value, False, source.alias))
            elif backend_of(value).executor([backend_of(value).finish(value)]) != "cpu":
                results.append(value)
            else:
                results.append(
                    self.adopt(backend_of(value).snapshot(value) if source is not None else value, scalar)
                )
        return library.result(results)

    def _library(self, call: Invocation, arrays: Sequence[Any]) -> Any:
        """Record a call that has no primitives as a step."""
        library = LibraryCall(call, arrays, [not is_pure(call)] * len(arrays))
        flat, written = library.bind(list(map(self.operand, arrays)))
        for x, new in zip(arrays, written, strict=True):
            if new is not None:
                writes.overwrite(self, x, TracedArray(new))
        pairs = zip(flat, library.scalars, strict=True)
        return library.result([self._result(value, scalar, arrays) for value, scalar in pairs])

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
        cell = self._cell(x)
        if cell.node is None:
            cell.node = self.trace.own(self.trace.view_of(cell.known)).node
            cell.constants.clear()
        self.catch_up(x)
        return cell

    def _writable(self, x: TracedArray) -> View:
        """Return the value of an array that is about to be written."""
        if not self.open:
            raise outlived_jit()
        if OUR_STAGE.get() is not self.stage:
            raise into_plain_array()
        if x.scalar:  # Code that cannot tell it from an array, such as array-api-extra's, assigns to it.
            x.value, x.scalar = self.trace.own(self.operand(x)), False
        if (cell := x.alias) is None or cell.window or getattr(x.value, "node", 0) is not cell.node:
            cell = self.make_traced(x)
        if cell.refusal is not None:
            raise cell.refusal()
        value: View = x.value
        if 0 in value.strides and any(
            n > 1 and not s for n, s in zip(value.shape, value.strides, strict=True)
        ):
            raise read_only()
        return value

    def _written(self, x: TracedArray, node: Node) -> None:
        cell = x.alias
        cell.node = node
        if cell.window is not None:
            whole, _, key, part = cell.window
            self.set_item(whole, key, TracedArray(part.on(node)))
            cell.window[1] = whole.alias.node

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
            self._on_known(call, arrays)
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
        return self._on_known(call, arrays_of(call))

    # Out of the scope

    def _values(self, x: TracedArray, reader: str) -> Any:
        if x.alias is not None and self.open:
            self.catch_up(x)
        return as_given(
            x, concrete(x.value, reader) if type(x.value) is View else x.backend.snapshot(x.value)
        )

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
        if type(array) is np.ndarray:  # It is a copy, so a write to it would be lost.
            array.flags.writeable = False
        return convert(array)


_READERS = {"bool": "A branch", "index": "A size or a range"}


def _is_integer(x: TracedArray) -> bool:
    return not x.shape and RANK[KIND[x.dtype_name]] == RANK["i"] and (x.scalar or x.backend.element_views)
