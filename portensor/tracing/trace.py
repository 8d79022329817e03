"""What a tracer's operations are handed to."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from ..backends import Backend, Proxy, Shape
from .primitives import Primitive


class NotRecordable(Exception):
    """A call has no exact equivalent in primitives, so the backend must run it."""


class Scalar(NamedTuple):
    """A Python scalar as the operand of a primitive, with the dtype it takes there."""

    value: Any
    dtype: str


class Traced(Proxy):
    """A value in a trace. ``Tracer`` gives it the face of an array."""

    __slots__ = ("dtype_name", "shape", "trace")
    trace: "Trace"
    shape: Shape
    dtype_name: str

    @property
    def backend(self) -> Backend:
        return self.trace.backend


#: The innermost trace that is running. It owns the arrays that a traced function creates.
ACTIVE: ContextVar["Trace | None"] = ContextVar("portensor_trace", default=None)


class Trace:
    """One run of a function on tracers."""

    def __init__(self, backend: Backend, like: Any) -> None:
        self.backend = backend
        self.array_type = type(like)
        self.device = backend.device(like)
        self.default_float = backend.default_dtype("f", like)

    def records(self, args: Sequence[Any]) -> bool:
        """Whether a call with these arguments should be reduced to primitives."""
        return True

    def lift(self, x: Any) -> Traced:
        """Return an array or tracer as a tracer of this trace, or raise ``NotRecordable``."""
        raise NotImplementedError

    def apply(
        self, primitive: Primitive, args: Sequence[Traced | Scalar], dtype: str, *params: Any
    ) -> Traced:
        """Apply a primitive."""
        raise NotImplementedError

    def on_backend(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], *, pure: bool = True
    ) -> Any:
        """Call a function of the backend on the values behind any tracers, and trace its result.

        A function that is not ``pure`` may write to its arguments, or hand out their memory.
        """
        raise NotImplementedError

    def export(self, x: Traced, convert: Callable[[Any], Any]) -> Any:
        """Return ``convert(value)``, untraced. Whoever receives it may write to its memory."""
        raise NotImplementedError

    def update(
        self, target: Any, binary: Callable[..., Any], in_place: Callable[..., Any], other: Any
    ) -> Any:
        """Carry out an augmented assignment, such as ``target += other``."""
        return binary(target, other)

    def call_op(
        self, direct: Callable[..., Any], formula: Callable[..., Any], operands: Sequence[Any], expands: bool
    ) -> Any:
        """Run a whole op: ``formula`` on tracers, or else ``direct`` on their values."""
        return formula(*operands)


def innermost(values: Sequence[Any]) -> Trace | None:
    """Return the trace that takes a call on these values, looking one level into sequences."""
    for value in values:
        if isinstance(value, Traced):
            return value.trace
        if isinstance(value, (list, tuple)):
            for item in value:
                if isinstance(item, Traced):
                    return item.trace
    return None
