"""What a tracer's operations are handed to."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from ..backends import Backend, Proxy, Shape
from .primitives import Primitive

_SEQUENCES = (list, tuple)


class NotRecordable(Exception):
    """A call has no exact equivalent in primitives, so the backend must run it."""


class Scalar(NamedTuple):
    """A Python scalar as the operand of a primitive, with the dtype it takes there."""

    value: Any
    dtype: str


class Traced(Proxy):
    """A value in a trace. ``Tracer`` gives it the face of an array."""

    __slots__ = ("dtype_name", "owner", "shape")
    #: Its trace. Arrays have a method called ``trace``.
    owner: "Trace"
    shape: Shape
    dtype_name: str

    @property
    def backend(self) -> Backend:
        return self.owner.backend

    @property
    def array_type(self) -> Any:
        """The type of the array that this stands for."""
        raise NotImplementedError

    @property
    def immutable(self) -> bool:
        """Whether ``+=`` on the array that this stands for would make a new one."""
        raise NotImplementedError


class WholeOp(NamedTuple):
    """One call of an op, as a function of its arrays alone."""

    name: str
    #: The body, for tracers.
    formula: Callable[..., Any]
    #: The op as users call it, which chooses who runs it.
    direct: Callable[..., Any]
    #: Equal for calls that compute the same function, or None if that is not known.
    key: Any
    #: Whether it is large enough for kernels.
    large: bool
    #: Whether the result can be as large as the product of the first two operands' sizes.
    expands: bool = False


#: The innermost trace that is running. It owns the arrays that a traced function creates.
ACTIVE: ContextVar["Trace | None"] = ContextVar("portensor_trace", default=None)


class Trace:
    """One run of a function on tracers. ``host`` is always the function that untraced code would call."""

    backend: Backend
    #: The values behind a trace's tracers are arrays, or tracers of a lower level.
    level = 0
    #: Whether an executor takes the arrays at the bottom.
    fusable = True

    def call(self, name: str, host: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Take a call of an operator, or of a function of the namespace such as ``"linalg.solve"``."""
        raise NotImplementedError

    def native(self, name: str, host: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Take a call of one of the library's own functions, or of a method such as ``".sum"``."""
        raise NotImplementedError

    def convert(self, host: Callable[..., Any], x: Any, *args: Any) -> Any:
        """Return a Python object made from a value, as ``float`` does."""
        raise NotImplementedError

    def export(self, x: Any, convert: Callable[[Any], Any]) -> Any:
        """Return ``convert(value)``, untraced. Whoever receives it may write to its memory."""
        raise NotImplementedError

    def capture(self, x: Any, convert: Callable[[Any], Any]) -> Any:
        """The same for code that stores a value to use later, and may swallow an error."""
        return self.export(x, convert)

    def set_item(self, target: Any, key: Any, value: Any) -> None:
        """Carry out ``target[key] = value``."""
        raise NotImplementedError

    def update(
        self, target: Any, binary: Callable[..., Any], in_place: Callable[..., Any], other: Any
    ) -> Any:
        """Carry out an augmented assignment, such as ``target += other``."""
        return binary(target, other)

    def call_op(self, op: WholeOp, operands: Sequence[Any], out: Any = None) -> Any:
        """Run a whole op: its formula on tracers, or else the op itself on their values."""
        return op.formula(*operands)


class PrimitiveTrace(Trace):
    """A trace that reduces calls to primitives."""

    def __init__(self, backend: Backend, like: Any) -> None:
        self.backend = backend
        self.array_type = type(like)
        self.device = backend.device(like)
        self.default_float = backend.default_dtype("f", like)

    def lift(self, x: Any) -> Traced:
        """Return an array or tracer as a tracer of this trace, or raise ``NotRecordable``."""
        raise NotImplementedError

    def apply(
        self, primitive: Primitive, args: Sequence[Traced | Scalar], dtype: str, *params: Any
    ) -> Traced:
        """Apply a primitive."""
        raise NotImplementedError


def innermost(values: Iterable[Any]) -> Trace | None:
    """Return the trace that takes a call on these values, which may be nested in sequences."""
    found = None
    for value in values:
        if isinstance(value, Traced):
            trace: Trace | None = value.owner
        elif isinstance(value, _SEQUENCES):
            trace = innermost(value)
        else:
            continue
        if trace is not None and (found is None or trace.level > found.level):
            found = trace
    return found


def dispatch(name: str, host: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Hand a call to the trace that takes it, or to the host if there is none."""
    trace = innermost((*args, *kwargs.values()) if kwargs else args) or ACTIVE.get()
    return host(*args, **kwargs) if trace is None else trace.call(name, host, args, kwargs)
