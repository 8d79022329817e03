"""Scopes, which give traced arrays their meaning as mutable memory, and the choice of one for a call."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, ClassVar, NamedTuple

from ..backends import Backend, Proxy
from ..ir.trace import Call, bind, concrete, next_level
from ..primitives.calls import CALL

SEQUENCES = (list, tuple)


class Invocation(NamedTuple):
    """One call of an operator, of a function of the namespace, or of the library's own function or method."""

    #: Such as ``"add"``, ``"linalg.solve"`` or, for a method, ``".sum"``.
    name: str
    #: What untraced code would call.
    host: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    #: The backend whose function it is.
    backend: Backend
    #: Whether it is in the library's own spelling, and not the standard's.
    native: bool = False


def bind_call(call: Call, *values: Any) -> Any:
    """Bind a call to some values."""
    return bind(CALL, values, "", call)


class Scope:
    """One run of a user's function under a transform."""

    #: The scope of the library's own code, which never writes. Its arrays have None for their ``scope``.
    pure: ClassVar["Scope"]
    #: The scope of calls that are made after every transform has returned.
    outside: ClassVar["Scope"]
    #: `array.directly`, for the namespaces, which that module imports.
    directly: ClassVar[Callable[..., Any]]
    #: Whether it is functional, so that even arrays made by a plain namespace should be its own.
    owns_new_arrays = False
    #: Whether a function has looked at the class of one of its arrays. None if nobody cares.
    inspected: bool | None = None
    #: The scope of the ``jit`` that it is inside, if any.
    recording: Any = None

    def __init__(self, backend: Backend) -> None:
        self.backend, self.parent, self.level, self.open = backend, SCOPE.get(), next_level(), True

    def call(self, call: Invocation) -> Any:
        """Carry out a call."""
        raise NotImplementedError

    def apply(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """Run a pure function of the library's own, from values to a value or a tuple of them."""
        raise NotImplementedError

    def apply_op(self, call: Call, operands: Sequence[Any]) -> Any:
        """Run an op."""
        return self.apply(partial(bind_call, call), operands)

    def apply_into(
        self, out: Any, function: Any, direct: Callable[..., Any], operands: Sequence[Any]
    ) -> None:
        """The same for an op with an ``out``. ``direct`` is that op, for plain arrays."""
        raise TypeError("out cannot be used inside an op; use the returned array instead")

    def adopt(self, value: Any, scalar: bool = False) -> Any:
        """Return a value, which nothing else can write to, as one of this scope's arrays."""
        raise NotImplementedError

    def direct(self, x: Any) -> Any:
        """Return the value of one of its arrays if a primitive can just be bound to it now, or else None."""
        return None

    def catch_up(self, x: Any) -> None:
        """Have one of its arrays, which shares memory, take in any writes to that."""

    def footprint(self, x: Any) -> Any:
        """Return an array of the library that overlaps others as one of this scope's does."""
        return concrete(x.value)

    def store(self, target: Any, value: Any) -> None:
        """Give all of one of its arrays a new value, if it records writes."""
        raise NotImplementedError

    def set_item(self, target: Any, key: Any, value: Any) -> None:
        """Carry out ``target[key] = value``."""
        raise TypeError("an op must not write to its operands; use xp.with_item or xp.where")

    def update(self, target: Any, binary: Any, in_place: Callable[..., Any], other: Any) -> Any:
        """Carry out an augmented assignment, such as ``target += other``."""
        return binary(target, other)

    def export(self, x: Any, convert: Callable[[Any], Any], stored: bool = False) -> Any:
        """Return ``convert(array)``, untraced. Whoever receives it may write to it, or if ``stored``, may
        swallow an error."""
        raise NotImplementedError

    def convert(self, host: Callable[..., Any], x: Any, *args: Any) -> Any:
        """Return a Python object made from an array, as ``float`` does."""
        raise NotImplementedError


#: The innermost scope that is running.
SCOPE: ContextVar[Any] = ContextVar("portensor_scope", default=None)


def is_numbers(x: Any) -> bool:
    """Whether ``x`` is a nested list of numbers, which may be too long to search for arrays."""
    inner = x
    while type(inner) is list and inner:
        inner = inner[0]
    return inner is not x and isinstance(inner, (int, float, complex)) and len(x) > 256


def traced_in(values: Iterable[Any]) -> list[Any]:
    """Return the traced arrays among some values, which may be nested in lists and tuples."""
    found = []
    for x in values:
        if isinstance(x, Proxy):
            found.append(x)
        elif isinstance(x, SEQUENCES) and not is_numbers(x):
            found += traced_in(x)
    return found


def enclosing(arrays: Sequence[Any], ambient: bool = False) -> Scope:
    """Return the innermost open scope, unless the traced arrays all belong to the library's own code."""
    found: Any = None
    for x in arrays:
        if (scope := x.scope) is not None:
            ambient = True
            while scope is not None and not scope.open:
                scope = scope.parent
            if scope is not None and (found is None or scope.level > found.level):
                found = scope
    if ambient and (scope := SCOPE.get()) is not None and scope.open:
        found = scope if found is None or scope.level > found.level else found
    return found or (Scope.outside if ambient else Scope.pure)


def dispatch(call: Invocation, ambient: bool = False) -> Any:
    """Hand a call to the scope that takes it."""
    scope, first = SCOPE.get(), call.args[0] if call.args else None
    if scope is not None and isinstance(first, Proxy) and first.scope is scope:  # type: ignore[attr-defined]
        return scope.call(call)
    arrays = traced_in((*call.args, *call.kwargs.values()) if call.kwargs else call.args)
    return enclosing(arrays, ambient).call(call)
