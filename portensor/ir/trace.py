"""`bind`, which hands a primitive to the innermost trace among its operands, or else runs it.

A *value* is an array, a Python scalar or a `Tracer`. Values never change; the front end turns writes into new
values before they get here.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar

from ..backends.base import Backend
from ..backends.registry import BY_TYPE, backend_of
from ..base.dtypes import SCALAR_KINDS
from ..base.settings import LARGE
from ..base.types import Shape
from .primitive import Primitive

next_level = itertools.count(1).__next__


class NotRecordable(Exception):
    """A call has no exact equivalent in the primitives at hand, so the array library must run it."""


class Trace:
    """One transform's reading of primitives. Its tracers wrap values of lower levels."""

    #: Whether its tracers carry derivatives.
    differentiates = False
    #: Whether its tracers stand for each example of a batch.
    batches = False
    #: Whether its tracers lose their meaning when it ends.
    confined = False
    #: Whether an assignment costs it only what is assigned, though it computes nothing at once.
    writes_in_place = False

    def __init__(self) -> None:
        self.level, self.open = next_level(), True

    def process_primitive(
        self, primitive: Primitive, args: Sequence[Any], dtype: str, params: tuple[Any, ...]
    ) -> Any:
        """Apply a primitive to values, at least one of which is this trace's."""
        raise NotImplementedError

    def lower(self, x: Any, reader: str, smooth: bool) -> Any:
        """Return the value under a tracer, or raise. ``smooth`` says that ``reader`` needs a derivative."""
        raise NotImplementedError

    def pending(self, x: Any, primitive: Primitive) -> tuple[Sequence[Any], tuple[Any, ...]] | None:
        """Return the operands and parameters of a tracer that a primitive makes, if it need never be made."""
        return None


class Tracer:
    """A value in a trace."""

    __slots__ = ("backend", "dtype_name", "shape", "trace", "value")
    trace: Trace
    backend: Backend
    shape: Shape
    dtype_name: str
    #: The value one level down, or None if there is none yet.
    value: Any

    def wrap(self, trace: Trace, value: Any) -> None:
        """Stand for a value of a lower level, with its type."""
        self.trace, self.value, self.shape = trace, value, value.shape
        if isinstance(value, Tracer):
            self.backend, self.dtype_name = value.backend, value.dtype_name
        else:
            self.backend = backend = BY_TYPE.get(type(value)) or backend_of(value)
            self.dtype_name = backend.names[value.dtype]


#: The trace that defers work on plain arrays, while ``fuse`` is on.
LAZY: ContextVar[Any] = ContextVar("portensor_lazy", default=None)


def bind(primitive: Primitive, args: Sequence[Any], dtype: str, *params: Any) -> Any:
    """Apply a primitive to values. ``dtype`` is the result's, or empty if there are several."""
    top = None
    for x in args:
        if isinstance(x, Tracer) and (top is None or x.trace.level > top.level):
            top = x.trace
    if top is None and (top := LAZY.get()) is None:
        return primitive.impl(backend_among(args), args, dtype, *params)
    return top.process_primitive(primitive, args, dtype, params)


def backend_among(values: Iterable[Any]) -> Backend:
    """Return the backend that runs a call on some values: Dask's, if NumPy arrays stand beside its own."""
    found: Any = None
    for x in values:
        if (backend := BY_TYPE.get(type(x))) is None:
            if type(x) in SCALAR_KINDS:
                continue
            backend = x.backend if isinstance(x, Tracer) else backend_of(x)
        if found is None or backend.lazy:
            found = backend
    return found  # type: ignore[no-any-return]


def dtype_of(x: Any) -> str:
    """Return the name of the dtype of an array or a tracer."""
    return x.dtype_name if isinstance(x, Tracer) else (BY_TYPE.get(type(x)) or backend_of(x)).names[x.dtype]


def layers(x: Any) -> list[Tracer]:
    """Return a value's tracers, from the top down."""
    found = []
    while isinstance(x, Tracer):
        found.append(x)
        x = x.value
    return found


def ground(x: Any) -> Any:
    """Return the array under all of a value's tracers, or the last of them if there is none yet."""
    while isinstance(x, Tracer) and x.value is not None:
        x = x.value
    return x


def sample(x: Any) -> Any:
    """Return an array with the library and the device of a value."""
    x = ground(x)
    return x.trace.like if isinstance(x, Tracer) else x  # type: ignore[attr-defined]


def is_differentiated(x: Any) -> bool:
    """Whether a value carries a derivative, at any level."""
    return any(each.trace.differentiates for each in layers(x))


def concrete(x: Any, reader: str = "", smooth: bool = True) -> Any:
    """Return the array that a value stands for, or raise if that would lose a derivative or a batch."""
    while isinstance(x, Tracer):
        x = x.trace.lower(x, reader, smooth)
    return x


def same_sequence(sequence: Any, items: Iterable[Any]) -> Any:
    """Return items in the type of a list or a tuple, which may be a named one."""
    return getattr(type(sequence), "_make", type(sequence))(list(items))


def each_result(function: Callable[[Any], Any], result: Any) -> Any:
    """Apply a function to one result, or to each of several that is not None."""
    if isinstance(result, (tuple, list)):
        return same_sequence(result, [None if x is None else function(x) for x in result])
    return None if result is None else function(result)


class Frontend:
    """The way from values to array code, which rules are written in. The front end provides it."""

    #: ``with_namespace(backend, function, *args)`` is ``function(xp, *args)``, with a traced array in place
    #: of each value, going in and coming out.
    with_namespace: ClassVar[Callable[..., Any]]


@dataclass(eq=False, slots=True)
class Call:
    """A pure function from values to a value, or to a tuple of values and Nones, as one operation."""

    name: str
    function: Callable[..., Any]
    #: Equal for calls that compute the same function, or None if that is not known.
    key: Any
    #: The number of elements from which it is worth compiling.
    fuse_from: float = LARGE
    #: Whether the result can be as large as the product of the first two operands' sizes.
    expands: bool = False
    #: A quicker way to run it on arrays, which chooses for itself whether to compile.
    direct: Callable[..., Any] | None = None

    def derived(self, transform: str, function: Callable[..., Any], *details: Any) -> "Call":
        """Return the call that a transform makes of this one."""
        key = self.key and (transform, self.key, *details)
        return Call(f"{transform} of {self.name}", function, key, self.fuse_from, self.expands)

    def __repr__(self) -> str:
        return self.name
