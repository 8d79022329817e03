"""The scope of ``fuse``. Its arrays get real memory when it is needed, and the library makes the writes."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from ..backends import backend_of
from ..backends.layout import axis_order, shares_memory
from ..base.settings import SETTINGS
from ..base.slicing import is_basic, items_of
from ..compiler.compile import run_call
from ..compiler.lazy import SMALL, LazyTrace, Symbol
from ..compiler.payoff import CALL, OPERATION
from ..ir.errors import into_plain_array, written_elsewhere
from ..ir.trace import LAZY, Call, Tracer, bind, concrete, each_result, same_sequence
from ..primitives.elementwise import ASTYPE
from .aliases import LAID_OUT
from .aliasing import peek
from .array import TracedArray
from .calls import (
    LibraryCall,
    aliasing,
    arrays_of,
    as_given,
    at_home,
    decomposed,
    is_pure,
    is_scalar,
    is_transformed,
    run_usual,
    standard_forms,
)
from .functional import with_integers
from .guards import private_name
from .metadata import METADATA, described
from .pending import Pending, is_computed
from .scope import SCOPE, Invocation, Scope, bind_call, traced_in
from .staying_lazy import staying_lazy
from .stepping_aside import Policy
from .views import strides_in_memory

_SIZED_BY_VALUES = ("nonzero", "unique", "repeat", "select", "compress")


class _Memory:
    """What the arrays that may share some memory have in common. An array that shares none has no record."""

    __slots__ = ("argument", "borrowed", "lent", "whole")

    def __init__(self, argument: Any = None, borrowed: bool = False) -> None:
        #: The caller's array, if it is an argument's memory.
        self.argument = argument
        #: The value that stands for all of that argument.
        self.whole: Any = None
        #: Whether untraced code can reach it, and so may write to it at any time.
        self.borrowed = borrowed
        #: The last transform inside this scope that has read it.
        self.lent: Scope | None = None


def _memory_of(x: TracedArray) -> _Memory:
    if x.alias is None:
        x.alias = _Memory()
    memory: _Memory = x.alias
    return memory


def _is_like(x: Any, other: TracedArray) -> bool:
    return isinstance(x, TracedArray) and (x.shape, x.dtype) == (other.shape, other.dtype)


class MemoryScope(Scope):
    """One run of a fused function. As a context manager, it is the innermost scope.

    If recording does not pay, it steps aside: it closes early, and its arrays forward to plain ones.
    """

    def __init__(self, lazy: LazyTrace) -> None:
        super().__init__(lazy.backend)
        self.lazy, self.inspected = lazy, False
        self.policy, self._pending = Policy(lazy), Pending(lazy)
        #: Whether it is in the middle of one of the function's operations.
        self._busy = False

    def __enter__(self) -> Self:
        self._token = SCOPE.set(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        SCOPE.reset(self._token)
        refused = self._pending.refused(error)
        try:
            self._pending.settle()  # This also evaluates arrays that were stored away, which go on working.
        finally:
            self.open, self._pending.arguments = False, []
        if refused:
            raise written_elsewhere("fuse") from error

    def _records(self) -> bool:
        """Count one of the function's operations. Return False if recording has stopped."""
        policy = self.policy
        if self.open and policy.may_step_aside and not self._busy and SCOPE.get() is self:
            policy.ledger.charge(OPERATION)
            if policy.ledger.exhausted:
                self._pending.settle()
                SETTINGS.get().note("the rest is run as written, as recording does not pay")
                self.open, self.lazy.open, policy.stepped_aside = False, False, True
                SCOPE.set(None)
                LAZY.set(None)
        return not policy.stepped_aside

    # Into the scope

    def argument(self, x: Any) -> TracedArray:
        """Return the traced array for an argument."""
        traced = TracedArray(private_name(x), self)
        traced.alias = _Memory(x)
        traced.alias.whole = traced.value
        self._pending.arguments.append(x)
        self.lazy.hold(traced.value)
        self.policy.argument(x)
        return traced

    def capture(self, x: Any) -> Any:
        """Return an array from outside in a form that pending work can read."""
        if self.backend.lazy or backend_of(x).size(x) <= SMALL:
            return backend_of(x).snapshot(x)
        self._pending.urgent = True
        return x

    def borrow(self, key: Any, borrowed: Any) -> None:
        self._pending.urgent = True

    def _watched(self, x: TracedArray) -> tuple[Any, bool]:
        value, memory = peek(x), x.alias
        if memory is None or isinstance(value, Tracer):
            return value, False
        if self.backend.lazy:  # Assignment changes a Dask array itself.
            return x.backend.snapshot(value), False
        if memory.argument is not None and not memory.borrowed and self.open:
            self._pending.watches.add(memory.argument)
        return value, memory.borrowed or not self.open

    def lend(self, x: TracedArray, reader: Scope) -> tuple[Any, bool]:
        """Give a transform inside this scope an array's value, and say whether untraced code may write it."""
        memory = _memory_of(x)
        if memory.lent is None or not memory.lent.open:
            memory.lent = reader
        return self._watched(x)

    def _operand(self, x: Any) -> Any:
        if not isinstance(x, TracedArray):
            return self.capture(x)
        value, borrowed = self._watched(x) if x.scope is self else (concrete(peek(x)), True)
        return self.capture(value) if borrowed else value

    def adopt(self, value: Any, scalar: bool = False, memory: _Memory | None = None) -> Any:
        if self._pending.urgent:
            SETTINGS.get().note("evaluated at once, as it reads a large array that is not an argument:")
            self._pending.settle()
        if not isinstance(value, Tracer):
            if not self._accepts(value):
                if memory is not None:
                    memory.borrowed = True
                return value
            self.policy.result(value, memory is not None)
        return self._named(
            value if scalar or not isinstance(value, np.generic) else np.asarray(value), memory, scalar
        )

    def _named(self, value: Any, memory: _Memory | None, scalar: bool = False) -> TracedArray:
        x = TracedArray(value, self)
        x.scalar = x.backend.scalar_results and (
            scalar or (memory is not None and isinstance(value, np.generic))
        )
        if not x.scalar:
            x.alias = memory
        elif type(value) is np.ndarray:  # A scalar is a copy, which no later write changes.
            x.value = value[()]
        elif type(value) is Symbol and value.term.primitive.kind == "view":
            x.value = bind(ASTYPE, (value,), x.dtype_name)
        return x

    def _accepts(self, x: Any) -> bool:
        backend = self.backend
        if backend_of(x) is not backend or (backend.autograd and backend.autograd.in_custom_forward()):
            return False
        return backend.lazy or backend.executor([backend.finish(x)]) == self.lazy.executor

    # Calls

    def _defers(self, values: Sequence[Any], size: int = 0) -> bool:
        autograd = self.backend.autograd
        if not values or is_transformed(values) or (autograd and autograd.in_custom_forward()):
            return False
        return self.lazy.defers(values, size) and not self.lazy.must_raise()

    def direct(self, x: TracedArray) -> Any:
        value, autograd, ledger = x.value, self.backend.autograd, self.lazy.ledger
        if SCOPE.get() is not self or (autograd is not None and autograd.in_custom_forward()):
            return None
        if not self._busy:
            ledger.charge(OPERATION // 2)
            if ledger.exhausted and self.policy.may_step_aside:
                return None
        if type(value) is Symbol and value.term.args:
            return value
        # A function that has nothing to fuse gets the library's own calls, as it will when it is not traced.
        if not self.lazy.used and math.prod(value.shape) < ledger.fuse_from:
            return None
        value, borrowed = self._watched(x)
        return None if borrowed or (autograd is not None and value.requires_grad) else value

    def call(self, call: Invocation) -> Any:
        if not self._records():
            return Scope.outside.call(call)
        busy, self._busy = self._busy, True
        try:
            return self._call(call)
        finally:
            self._busy = busy

    def _call(self, call: Invocation) -> Any:
        if call.name == "getitem" and not self.backend.lazy:
            x, key = call.args[0], with_integers(call.args[1])
            known = (
                type(x) is TracedArray and x.scope is self and type(x.value) is np.ndarray and not x.scalar
            )
            if known and is_basic(items_of(key)):
                return self._named(x.value[key], _memory_of(x))
            call = call._replace(args=(x, key))
        self.lazy.ledger.charge(CALL)
        if call.native and call.name in METADATA and isinstance(call.args[0], TracedArray):
            return described(call, peek(call.args[0]))
        arrays = arrays_of(call)
        call, values = at_home(call, arrays), list(map(peek, arrays))
        traced = any(isinstance(x, TracedArray) for x in arrays)
        size = math.prod([math.prod(x.shape) for x in values]) if call.name.endswith("outer") else 0
        if traced and call.name.lstrip(".") not in LAID_OUT and self._defers(values, size):
            if not self.policy.leaves_to_library(call) and (usual := run_usual(self, call)) is not None:
                y, views = usual
                return self._named(y.value, _memory_of(call.args[0]), y.scalar) if views else y
            for form, rule in standard_forms(call):
                aliased = aliasing(call, form, arrays)
                views = rule.views and (form.name != "getitem" or is_basic(items_of(form.args[1])))
                if aliased == "same":
                    return arrays[0]
                # The library makes the views of memory that exists, and those that are not primitives.
                pending = type(values[0]) is Symbol and form.kwargs.get("copy") is not False
                if aliased or (views and not pending and not self.backend.lazy):
                    return self._library(call, arrays, True, noted=False)
                if not rule.fuses or self.policy.leaves_to_library(form):
                    break
                if (result := decomposed(form, rule, self._operand)) is not None:
                    memory = _memory_of(arrays[0]) if views and isinstance(arrays[0], TracedArray) else None
                    if isinstance(result, TracedArray):
                        return self.adopt(result.value, is_scalar(form, rule, result), memory)
                    return same_sequence(result, [self.adopt(y.value, False, memory) for y in result])
        by_library = partial(self._library, call, arrays, is_pure(call))
        if call.native and call.backend.lazy and traced and self.open:
            return staying_lazy(self, call, self._operand, by_library)
        return by_library()

    def _library(self, call: Invocation, arrays: Sequence[Any], pure: bool, noted: bool = True) -> Any:
        traced = [x for x in arrays if isinstance(x, TracedArray)]
        if not pure:
            self._pending.settle()
        self.lazy.ledger.charge(CALL)
        library, values = LibraryCall(call, arrays), list(map(peek, arrays))
        if is_transformed(values):
            concrete(next(x for x in values if is_transformed([x])), library.opaque.name)
        if traced and self.open and noted and SETTINGS.get().log is not None:
            reason = "on its values" if self.lazy.defers(values) else "as it is small"
            SETTINGS.get().note(f"on {self.backend.name}: {library.opaque.name.lstrip('.')}, {reason}")
        values = self.lazy.values(values)
        flat = library.opaque.function(*(self.backend.in_one_pass(values) if pure else values))
        if self.backend.autograd is not None and self.backend.autograd.watching(values):
            for x in traced:  # It may have saved them, and must see any write.
                _memory_of(x)
        masked = call.name == "getitem" and any(x.dtype_name == "bool" for x in traced[1:])
        if traced and (library.opaque.other or masked or any(each in call.name for each in _SIZED_BY_VALUES)):
            self.policy.reads_values(SCOPE.get() is self)
        if library.opaque.smooth and not pure and not isinstance(library.template, (float, complex, list)):
            for x in traced:  # Such an object may give access to their memory.
                self._expose(x)
        results = []
        for value, scalar in zip(flat, library.scalars, strict=False):
            position = library.source(value)
            source = None if position is None else arrays[position]
            memory = None
            if isinstance(source, TracedArray) and source.scope is self:
                memory = _memory_of(source)
            elif source is not None or (not arrays and call.name in ("asarray", "from_dlpack")):
                memory = _Memory(borrowed=True)
            same = position is not None and value is library.given[position]
            if same and (self._keeps(source) if isinstance(source, TracedArray) else not pure):
                results.append(source)
            else:
                results.append(self.adopt(value, scalar, memory) if self.open else value)
        return library.result(results)

    def _keeps(self, x: TracedArray) -> bool:
        """Whether a call that returns its operand should return the traced one."""
        return not (self.backend.autograd and self.backend.autograd.in_custom_forward())

    def apply(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        if not self._records():
            return Scope.outside.apply(function, operands)
        values = list(map(self._operand, operands))

        def adopted(value: Any) -> Any:
            for x, given in zip(operands, values, strict=True):
                known = not isinstance(value, Tracer) and not isinstance(given, Tracer)
                shared = shares_memory(value, given) if known else value is given
                if isinstance(x, TracedArray) and (
                    shared or (type(value) is Symbol and value.term.primitive.kind == "view")
                ):
                    return self.adopt(
                        value, False, _memory_of(x) if x.scope is self else _Memory(borrowed=True)
                    )
            return self.adopt(value)

        return each_result(adopted, function(*values))

    def apply_op(self, call: Call, operands: Sequence[Any]) -> Any:
        def function(*values: Any) -> Any:
            direct = self.open and self.policy.runs_directly(call, values)
            return run_call(call, values) if direct else bind_call(call, *values)

        return self.apply(function, operands)

    def apply_into(
        self, out: Any, function: Any, direct: Callable[..., Any], operands: Sequence[Any]
    ) -> None:
        self._write(out, Invocation(direct.__name__, direct, operands, {"out": out}, self.backend, True))

    # Writes

    def _write(self, target: Any, call: Invocation, key: Any = None, value: Any = None) -> Any:
        """Make a call that writes to ``target``. With a ``key``, it does only ``target[key] = value``."""
        arrays = arrays_of(call)
        if is_transformed(list(map(peek, arrays))):
            raise into_plain_array()
        if isinstance(target, TracedArray) and getattr(getattr(target.alias, "lent", None), "open", False):
            raise written_elsewhere(target.alias.lent.name)
        region = None if key is None else self._region(target, key)
        if region is None:
            return self._library(call, arrays, False)
        value = peek(value) if isinstance(value, TracedArray) and value.scope is self else None
        argument, operands = getattr(target.alias, "argument", None), list(map(peek, arrays))
        self._pending.write(region, argument, value, operands, lambda: self._library(call, arrays, True))
        return target

    def _region(self, target: Any, key: Any) -> Any:
        """Return a new view of what a key selects, if kernels can write it and only we can reach it."""
        items, backend = items_of(key), self.backend
        ours = self.open and SCOPE.get() is self and self.lazy.executor == "cpu" and not self._pending.urgent
        if not (ours and self.lazy.used and target.scope is self and is_basic(items)):
            return None
        value = concrete(target.value)
        if getattr(target.alias, "borrowed", False) or getattr(value, "requires_grad", False):
            return None
        try:
            region = value[items if any(item is ... for item in items) else (*items, ...)]
            backend.check_out(region)
        except (IndexError, TypeError, ValueError, RuntimeError):  # The library raises its own error.
            return None
        return region if 0 not in region.shape and self._accepts(region) else None

    def set_item(self, target: Any, key: Any, value: Any) -> None:
        if target.scalar:  # Code that cannot tell it from an array, such as array-api-extra's, assigns to it.
            target.value, target.scalar, target.plain = np.array(concrete(target.value)), False, None
        if not self._records() and not is_transformed([x.value for x in traced_in((key, value))]):
            self.result(target)[key] = self.result(value)
            return
        assign = self.backend.xp.set_item if target.backend.lazy else operator.setitem
        call = Invocation("setitem", assign, (target, key, value), {}, self.backend, True)
        if (chosen := self._chosen(target, key, value)) is None:
            self._write(target, call, items_of(key), value)
        elif not self._rebind(target, chosen):
            self._write(target, call, (), chosen)

    def _chosen(self, target: TracedArray, mask: Any, value: Any) -> TracedArray | None:
        """Restate the assignment of a number under a pending mask as a ``where``, which fuses with it."""
        masks = type(mask) is TracedArray and mask.dtype_name == "bool" and mask.shape == target.shape
        number = type(value) is float or (type(value) is int and abs(value) < 1 << 24)
        fits = number and target.dtype_name in ("float32", "float64")
        if not (masks and fits and is_computed(peek(mask)) and self.lazy.executor == "cpu"):
            return None
        if not self._defers([peek(target), peek(mask)]) or mask.scope is not self or SCOPE.get() is not self:
            return None
        where = self.backend.function("where")
        chosen = self._call(Invocation("where", where, (mask, float(value), target), {}, self.backend))
        return chosen if _is_like(chosen, target) else None

    def update(self, target: Any, binary: Any, in_place: Callable[..., Any], other: Any) -> Any:
        if not self._records() and not is_transformed([peek(other)]):
            in_place(self.result(target), self.result(other))
            return target
        busy, self._busy = self._busy, True
        try:
            return self._update(target, binary, in_place, other)
        finally:
            self._busy = busy

    def _update(self, target: Any, binary: Any, in_place: Callable[..., Any], other: Any) -> Any:
        call = Invocation(in_place.__name__, in_place, (target, other), {}, self.backend, True)
        unseen = self._is_unseen(target) and self._defers(list(map(peek, arrays_of(call))))
        if unseen or (is_computed(peek(other)) and self._region(target, ()) is not None):
            result = binary(target, other)
            if _is_like(result, target):
                return target if self._rebind(target, result) else self._write(target, call, (), result)
            del result
        return self._write(target, call, ())

    def _is_unseen(self, x: TracedArray) -> bool:
        """Whether nothing else can see an array's memory, so that a write may just give it a new value."""
        value = peek(x)
        guarded = (
            not value.flags.writeable if type(value) is np.ndarray else getattr(value, "requires_grad", False)
        )
        return x.alias is None and not guarded and SCOPE.get() is self

    def _rebind(self, target: TracedArray, result: TracedArray) -> bool:
        if not self._is_unseen(target):
            return False
        first, second = (axis_order(x.shape, strides_in_memory(x.value)) for x in (target, result))
        if first == second:
            target.value = result.value
        return first == second

    # Out of the scope

    def _expose(self, x: TracedArray) -> None:
        if x.scope is self and not self.backend.lazy:
            _memory_of(x).borrowed = True

    def convert(self, host: Callable[..., Any], x: Any, *args: Any) -> Any:
        self.policy.reads_values(SCOPE.get() is self)
        return host(as_given(x, concrete(x.value)), *args)

    def export(self, x: Any, convert: Callable[[Any], Any], stored: bool = False) -> Any:
        self.policy.reads_values(SCOPE.get() is self)
        if self.open and not x.scalar:
            self._pending.settle()
            self._expose(x)
        return convert(self.result(x))

    def result(self, x: Any) -> Any:
        """Return what a traced array stands for, and anything else as it is."""
        if not isinstance(x, TracedArray):
            return x
        if x.scope is not self:
            return x.exported(lambda array: array)
        if x.plain is not None:
            return x.plain
        value, memory = concrete(x.value), x.alias
        given = memory is not None and isinstance(memory.argument, np.ndarray) and value is memory.whole
        array = memory.argument if given else as_given(x, value)
        if self.policy.stepped_aside:
            x.plain = array
        return array
