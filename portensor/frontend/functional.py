"""The scope of ``grad``, ``jvp``, ``vmap`` and ``make_graph``, in which no array's memory is ever written."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, Self

import numpy as np

from ..backends import Backend, backend_of
from ..backends.layout import overlapping, shares_memory
from ..backends.registry import is_array
from ..base.dtypes import KIND
from ..base.slicing import is_basic, items_of
from ..compiler.lazy import SMALL, Symbol, start_deferring
from ..ir.errors import GradientError, into_plain_array, written_elsewhere
from ..ir.trace import LAZY, Tracer, bind, concrete, each_result, layers, same_sequence
from ..primitives.elementwise import ASTYPE
from . import writes
from .aliases import LAID_OUT
from .aliasing import Alias, alias_of, blank_of, catch_up, link, peek
from .array import TracedArray
from .calls import (
    LibraryCall,
    aliasing,
    arrays_of,
    as_given,
    at_home,
    decomposed,
    is_deferred,
    is_pure,
    is_scalar,
    is_transformed,
    replaced,
    run_usual,
    standard_forms,
    with_usual_operands,
)
from .decompositions import Decomposition
from .exports import Exports
from .guards import Borrowed, Watches, private_name
from .metadata import LIKE, METADATA, described
from .namespace import namespace_for
from .scope import SCOPE, SEQUENCES, Invocation, Scope
from .views import blank_like, in_order

# Conversions that give nothing that could have had a derivative.
_DISCRETE = frozenset(("bool", "contains", "format", "index", "int", "repr", "round", "str"))
_ROW_MAJOR = (".contiguous", "contiguous", ".copy")


class FunctionalScope(Scope):
    """One run of a function. As a context manager, it is the innermost scope."""

    owns_new_arrays = True
    #: Whether a large captured array has been read since the last result.
    _urgent = False

    def __init__(
        self, name: str, backend: Backend, differentiates: bool = False, outlives: bool = False
    ) -> None:
        super().__init__(backend)
        self.name, self.differentiates = name, differentiates
        self.recording = self.parent and self.parent.recording
        #: Whether what it records is used after it returns, so that arrays from outside must be copied.
        self.outlives = outlives or getattr(self.parent, "outlives", False)
        self.autograd = backend.autograd if backend.autograd and backend.autograd.taped else None
        #: Whether the library's autograd was off around this scope, which turns it on to see ``no_grad``.
        self.detaches = differentiates and self.autograd is not None and not self.autograd.enabled()
        #: By the id of a traced argument: it, what the caller gave, and the value that that had.
        self.arguments: dict[int, tuple[TracedArray, Any, Any]] = {}
        self._shared: set[int] | None = None
        #: Arrays from outside whose stand-ins have been written, so that their memory is out of date.
        self._stale: list[Any] = []
        self._watches = Watches()
        self._borrowed: dict[Any, Borrowed] = {}
        self._exports = Exports(name)
        #: An error that other code may have swallowed.
        self._swallowed: GradientError | None = None

    def __enter__(self) -> Self:
        self._token, self._switch = SCOPE.set(self), None
        if self.detaches and self.autograd is not None:
            self._switch = ExitStack()
            self._switch.enter_context(self.autograd.switched(True))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.open = False
        SCOPE.reset(self._token)
        if self._switch is not None:
            self._switch.close()
        refused, changed = error is not None and self._watches.refused(error), self._watches.release()
        arguments, borrowed, swallowed = self.arguments, self._borrowed, self._swallowed
        self.arguments, self._borrowed, self._stale, self._swallowed = {}, {}, [], None
        written_export = self._exports.close()
        if refused:
            raise written_elsewhere(self.name) from error
        if error is not None:
            if isinstance(error.__cause__, GradientError):  # NumPy hides it, as in ``plain[0] = x[0]``.
                raise error.__cause__.with_traceback(error.__traceback__) from None
            return
        if (found := swallowed or written_export) is not None:
            raise found
        for _, given, value in arguments.values():
            changed = changed or (value is not None and not _same(peek(given), value))
        if changed or (borrowed and any(each.changed() for each in borrowed.values())):
            raise written_elsewhere(self.name)

    # Into the scope

    def argument(self, x: Any, wrap: Callable[[Any], Any] | None = None) -> TracedArray:
        """Return the traced array for an argument. ``wrap`` puts its value in a trace."""
        if type(x) is TracedArray:
            before, value, scalar = peek(x), self.operand(x), x.scalar
        else:
            backend, scalar = backend_of(x), isinstance(x, np.generic)
            before, value = None, backend.adopt(np.asarray(x) if scalar else x)
            value = self.parent.capture(value) if self.parent is not None else private_name(value)
            if backend.writable and not scalar:
                self._watches.add(x)
        if self.outlives or self.detaches:
            array, xp = TracedArray(value), namespace_for(backend_of(x))
            array = xp.astype(array, array.dtype) if self.outlives else array
            value = (xp.stop_gradient(array) if self.detaches else array).value
        traced = TracedArray(value if wrap is None else wrap(value), self)
        traced.scalar = scalar
        self.arguments[id(traced)] = traced, x, before
        return traced

    def capture(self, x: Any) -> Any:
        """Return an array from outside in a form that later writes to it cannot silently change."""
        backend = backend_of(x)
        self.check_current(x)
        if self.recording is not None:
            return self.recording.capture(x)
        if backend.lazy:
            start_deferring([x])
        x = x.detach() if self.detaches and backend is self.backend else x
        if backend.size(x) <= SMALL or self.outlives or not backend.writable or not Borrowed.can_check(x):
            return backend.snapshot(x)
        key = (backend.memory(x), tuple(x.shape), x.dtype) if isinstance(x, np.ndarray) else id(x)
        if (known := self._borrowed.get(key)) is None or (array := known.alive()) is None:
            known = Borrowed(x)
            array, known.array = known.array, None
        scope = self
        while scope is not None:
            scope.borrow(key, known)
            scope = scope.parent
        return array if isinstance(x, np.ndarray) else x

    def borrow(self, key: Any, borrowed: Borrowed) -> None:
        self._borrowed[key], self._urgent = borrowed, True

    def check_current(self, x: Any) -> None:
        """Raise if an array from outside lacks a write that was made to its stand-in."""
        if any(shares_memory(x, old) for old in self._stale):
            raise written_elsewhere(self.name)

    def catch_up(self, x: TracedArray) -> None:
        if x.alias.seen != x.alias.family[0]:
            catch_up(x)

    def footprint(self, x: TracedArray) -> Any:
        return blank_of(x)

    def read(self, x: TracedArray) -> Any:
        """Return the value of an array of a functional scope, in a form that a tape can keep."""
        if (alias := x.alias) is not None:
            if alias.seen != alias.family[0]:
                catch_up(x)
            if alias.private:
                alias.private = False
            if alias.borrowed:
                return self.capture(x.value)
        return x.value

    def operand(self, x: Any) -> Any:
        """Return the value of any array, in a form that a tape can keep."""
        if not isinstance(x, TracedArray):
            return self.capture(x)
        if x.scope is None or isinstance(x.scope, FunctionalScope):
            return self.read(x)
        value, borrowed = x.scope.lend(x, self)
        if borrowed:
            return self.capture(value)
        # Writes to it are refused only while this scope is open.
        return bind(ASTYPE, (value,), x.dtype_name) if self.outlives and x.backend.writable else value

    def adopt(self, value: Any, scalar: bool = False) -> TracedArray:
        if self._urgent:  # Nothing may be left pending on an array that the function could write to next.
            self._urgent = False
            if (lazy := LAZY.get()) is not None:
                lazy.flush()
        x = TracedArray(value, self)
        x.scalar = scalar and x.backend.scalar_results
        return x

    def direct(self, x: TracedArray) -> Any:
        if SCOPE.get() is not self or (self.autograd is not None and not self.autograd.enabled()):
            return None
        return x.value if x.alias is None else None if x.alias.borrowed else self.read(x)

    def is_direct(self) -> bool:
        """Whether derivatives are being taken just now, which ``no_grad`` stops."""
        return self.autograd is None or self.autograd.enabled()

    def _stopped(self, x: Any) -> Any:
        """Return an operand as ``no_grad`` makes it."""
        value = self.operand(x)
        if self.autograd is not None and self.autograd.in_custom_forward() and is_transformed([value]):
            raise GradientError(
                f"{self.name} cannot follow a torch.autograd.Function, whose backward torch keeps to itself; "
                "give the function its derivative with pt.custom_vjp"
            )
        array = TracedArray(value)
        return namespace_for(array.backend).stop_gradient(array).value if is_transformed([value]) else value

    def reader(self) -> Callable[[Any], Any]:
        """Return what gives the values of operands just now."""
        return self.operand if self.is_direct() else self._stopped

    # Calls

    def apply(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        return each_result(self.adopt, function(*map(self.reader(), operands)))

    def apply_into(self, out: Any, function: Any, direct: Any, operands: Sequence[Any]) -> None:
        writes.apply_into(self, out, function, operands)

    def call(self, call: Invocation) -> Any:
        if self.recording is not None and type(call := self.recording.restated(call)) is not Invocation:
            return call
        first: Any = call.args[0] if call.args else None
        # Other work on constants is the library's own, but a slice is the same either way.
        own = type(first) is TracedArray and (first.scope is None or isinstance(first.scope, FunctionalScope))
        traced = own and (
            call.name == "getitem" or (isinstance(first.value, Tracer) and first.value.trace.level)
        )
        private = traced and first.alias and first.alias.private and self.recording is None
        if traced and not private and (usual := run_usual(self, call)):
            if usual[1] and not usual[0].scalar and call.backend.writable:
                link(usual[0], first, (call, 0), False)
            return usual[0]
        if call.native or call.kwargs:
            if call.name in METADATA and isinstance(call.args[0], TracedArray):
                return described(call, peek(call.args[0]))
            if (found := writes.as_write(self, call)) is not None:
                return found[0]
        return self._item(call) if call.name == "getitem" and type(first) is TracedArray else self._any(call)

    def _item(self, call: Invocation) -> Any:
        """Index an array."""
        x, key = call.args[0], with_integers(call.args[1])
        own = isinstance(x.scope, FunctionalScope) and not x.immutable
        private = own and x.alias is not None and x.alias.private and self.recording is None
        y = self._any(call._replace(args=(x, key)))
        if private:  # A copy of the slice leaves the next write free to go in place.
            if type(y) is TracedArray and is_basic(items_of(key)):
                y.value = bind(ASTYPE, (y.value,), y.dtype_name)
            x.alias.private = True
        indices = [item for item in items_of(key) if not is_basic((item,))]
        if own and indices and all(_is_integer(item) for item in indices) and not y.scalar:
            # Untraced, they would be Python integers, and this a view.
            y.alias = Alias(alias_of(x).family)
            y.alias.window = x, replaced(key, lambda index: TracedArray(self.operand(index)))
        return y

    def _any(self, call: Invocation) -> Any:
        arrays = arrays_of(call)
        call, values = at_home(call, arrays), list(map(peek, arrays))
        traced = any(isinstance(x, TracedArray) for x in arrays)
        transformed = is_transformed(values) or (
            self.recording is not None and self.recording.follows(arrays)
        )
        if transformed or (traced and is_deferred(values)):
            for form, rule in standard_forms(call):
                if (transformed or rule.fuses) and (
                    result := self._primitives(call, form, rule, arrays)
                ) is not None:
                    return result
        if transformed and call.name.lstrip(".") in LIKE and call.args and call.args[0] is arrays[0]:
            return self._any(call._replace(args=(blank_like(arrays[0]), *call.args[1:])))
        if transformed and (converted := with_usual_operands(call)) is not None:
            return self._any(converted)
        return self._library(call, arrays, transformed)

    def _primitives(self, call: Invocation, form: Invocation, rule: Decomposition, arrays: list[Any]) -> Any:
        """Carry out a call by its decomposition, or give None."""
        direct, first, views = self.is_direct(), arrays[0], rule.views
        if form.name == "getitem":
            views = is_basic(items_of(form.args[1]))
        elif not views and (aliased := aliasing(call, form, arrays)) is not None:
            if aliased == "same" and call.name.lstrip(".") not in LAID_OUT:
                return first
            views = True
        views = views and has_memory(first)
        if views and self.recording is None and not any(isinstance(peek(x), Tracer) for x in arrays):
            return None  # The library makes the views of memory that exists.
        result = decomposed(form, rule, self.operand if direct else self._stopped)
        if result is None:
            return None
        if call.name in _ROW_MAJOR:
            result = in_order(result, list(range(result.ndim)))
        several = not isinstance(result, TracedArray)
        results = [self.adopt(y.value, is_scalar(form, rule, y)) for y in (result if several else [result])]
        for place, y in enumerate(results if views else ()):
            source = arrays[place if rule.paired and len(arrays) == len(results) else 0]
            self._link(y, source, call, place, not direct or form.name == "stop_gradient")
        return same_sequence(result, results) if several else results[0]

    def _link(self, y: TracedArray, source: Any, call: Invocation, place: int, stopped: bool) -> None:
        """Note that a result may share memory with an operand."""
        if y.scalar:
            return
        if not isinstance(source, TracedArray) or not isinstance(source.scope, FunctionalScope):
            alias_of(y).borrowed = not isinstance(y.value, Tracer) and not isinstance(source, TracedArray)
            y.alias.unknown = isinstance(source, TracedArray) and source.scope is not None
            return
        link(y, source, (call, place), stopped)

    def _library(self, call: Invocation, arrays: list[Any], transformed: bool) -> Any:
        """Have the library run a call. One that may write gets copies, which show whether it did."""
        careful = not is_pure(call)
        copied = [careful and (transformed or isinstance(x, TracedArray)) for x in arrays]
        library, values = LibraryCall(call, arrays, copied), []
        library.finds_views = transformed
        for x in arrays:
            if transformed:
                values.append(self.reader()(x))
            elif isinstance(x, TracedArray):
                borrowed = getattr(x.alias, "borrowed", False)
                values.append(peek(x) if borrowed else self.operand(x))
            else:
                self.check_current(x)
                values.append(x)
        flat, written = library.bind(values)
        for x, new in zip(arrays, written, strict=True):
            if new is not None:
                if new.shape != x.shape:
                    raise GradientError(
                        f"{call.name} changes a shape in place, which {self.name} cannot follow"
                    )
                writes.overwrite(self, x, TracedArray(new))
        results = []
        for place, (value, scalar) in enumerate(zip(flat, library.scalars, strict=True)):
            home = backend_of(value) if not isinstance(value, Tracer) else value.backend
            position = None if transformed else library.source(value)
            source = None if position is None else arrays[position]
            if position is not None and value is library.given[position] and careful:
                results.append(source)
                continue
            ours = home is self.backend or {home.name, self.backend.name} == {"numpy", "dask"}
            if not ours and not isinstance(value, Tracer):
                if position is not None:
                    self._track(source, library.given[position], values[position], value)
                results.append(value)
                continue
            results.append(y := self.adopt(value, scalar))
            if source is not None:
                self._link(y, source, call, place, False)
                if isinstance(source, TracedArray) and y.alias is not None and not careful:
                    y.alias.borrowed = getattr(source.alias, "borrowed", False)
            elif transformed and has_memory(arrays[0]) and library.opaque.views:
                self._link(y, arrays[0], call, place, False)
            elif (
                not arrays
                and call.name in ("asarray", "from_dlpack")
                and not isinstance(call.args[0], SEQUENCES)
            ):
                alias_of(y).borrowed = home.writable and home.is_view(value)  # It may be over any buffer.
        if library.opaque.smooth and careful:  # Such an object may give access to the copies.
            for x, copy, value in zip(arrays, library.given, values, strict=True):
                if not isinstance(library.template, (float, complex, list)):
                    self._track(x, copy, value, library.template)
        return library.result(results)

    # Writes

    def set_item(self, target: Any, key: Any, value: Any) -> None:
        item = (key, value) if self.recording is None else self.recording.restated_item(target, key, value)
        if item is not None:
            writes.set_item(self.innermost(), target, with_integers(item[0]), item[1])

    def update(self, target: Any, binary: Any, in_place: Callable[..., Any], other: Any) -> Any:
        result = binary(target, other)
        return result if result is NotImplemented else writes.overwrite(self.innermost(), target, result)

    def innermost(self) -> "FunctionalScope":
        """Return the scope that is running, which may be inside this one."""
        scope = SCOPE.get()
        return scope if isinstance(scope, FunctionalScope) and scope.level > self.level else self

    def before_write(self, root: TracedArray, value: Any) -> None:
        """Raise unless a root of this scope can take a new value, with nothing else left out of date."""
        scope: Any = self
        while scope is not None and not scope.open:
            scope = scope.parent
        if scope is not None and any(x.trace.level > scope.level and x.trace.confined for x in layers(value)):
            raise into_plain_array()
        alias = alias_of(root)
        if alias.unknown:
            raise into_plain_array()
        self._exports.before_write(alias.family)
        if alias.borrowed:
            self._stale.append(root.value)
        elif not alias.written and id(root) in self.arguments and root.backend.writable:
            if self._shared is None:
                places = list(self.arguments)
                memory = [_memory(given) for _, given, _ in self.arguments.values()]
                self._shared = {places[each] for each in overlapping(memory)}
            if id(root) in self._shared:
                raise GradientError(
                    f"{self.name}: the function writes to an argument that shares memory with another; "
                    "pass a copy of one of them"
                )
            if not isinstance(given := self.arguments[id(root)][1], TracedArray):
                self._stale.append(given)

    # Out of the scope

    def convert(self, host: Callable[..., Any], x: Any, *args: Any) -> Any:
        name, value = host.__name__, peek(x)
        if name in ("repr", "str"):
            with suppress(TypeError):
                return host(as_given(x, concrete(value, name, False)))
            return f"<traced {x.dtype_name}{list(x.shape)}>"
        smooth = name not in _DISCRETE and self.is_direct()
        return host(
            as_given(x, concrete(value, f"{name}(), or a function such as math.sin that calls it,", smooth)),
            *args,
        )

    def export(self, x: Any, convert: Callable[[Any], Any], stored: bool = False) -> Any:
        reader = "Conversion to a plain array, as by np.asarray, compiled code or another library,"
        try:
            array = as_given(x, concrete(peek(x), reader))
        except GradientError as error:
            self._swallowed = error if stored and self.open else self._swallowed
            raise
        if not self.open or x.immutable or getattr(x.alias, "borrowed", False):
            return convert(array)
        if x.alias is not None:
            x.alias.private = False
        copy = x.backend.snapshot(array)  # The tape may hold the array.
        result = convert(copy[...] if isinstance(copy, np.ndarray) else copy)
        if not isinstance(result, str) and not (is_array(result) and shares_memory(result, copy) is False):
            self._track(x, copy, array, result)
        return result

    def _track(self, x: Any, copy: Any, original: Any, made: Any) -> None:
        if isinstance(x, TracedArray) and isinstance(x.scope, FunctionalScope):
            self._exports.add(copy, concrete(original), alias_of(x).family, made)


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(b) is Symbol and a is b.value)


def _memory(x: Any) -> Any:
    """Return an array of the library that overlaps others as an argument does."""
    if not isinstance(x, TracedArray):
        return np.asarray(x) if isinstance(x, np.generic) else x
    if not x.backend.writable:
        return np.empty(0)
    return blank_of(x) if x.scope is None else x.scope.footprint(x)


def has_memory(x: Any) -> bool:
    """Whether an operand has memory that a result could share."""
    return not x.immutable if isinstance(x, TracedArray) else backend_of(x).writable


def _is_integer(item: Any) -> bool:
    """Whether an index is a 0-d array that gives a view, as a Python integer does."""
    if not (type(item) is TracedArray or (hasattr(item, "shape") and is_array(item))) or item.shape:
        return False
    home = backend_of(item)
    return (home.element_views or getattr(item, "scalar", False)) and KIND[
        home.dtype_name(item.dtype)
    ] in "iu"


def with_integers(key: Any) -> Any:
    """Return a key with Python integers for such arrays, where their values are known."""
    if type(key) is tuple:
        return tuple(map(with_integers, key))
    if _is_integer(key) and (type(key) is TracedArray or backend_of(key).readable(key)):
        with suppress(TypeError):  # It differs from one example to the next.
            return int(key)
    return key
