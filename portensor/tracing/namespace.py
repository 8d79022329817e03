"""The array API namespace of tracers: the host's namespace, with every function sent to the trace."""

from collections.abc import Callable, Sequence
from functools import cache
from types import ModuleType
from typing import Any

from ..backends import Backend
from .rules import RULES
from .trace import ACTIVE, NotRecordable, Trace, Traced, innermost

# These read nothing but an array's dtype.
_DTYPE_QUERIES = frozenset(("can_cast", "finfo", "iinfo", "isdtype", "result_type"))
# The standard's functions that have no rule. Unlike a library's own, they write to no argument.
_PURE = frozenset(
    "arange argmax argmin argsort asarray broadcast_arrays broadcast_shapes conj count_nonzero "
    "cumulative_prod cumulative_sum diff empty empty_like eye flip from_dlpack full imag isin linspace "
    "meshgrid nonzero ones real repeat roll searchsorted sort take take_along_axis tensordot tile tril triu "
    "unique_all unique_counts unique_inverse unique_values unstack vecdot zeros".split()
)


def perform(
    trace: Trace,
    rule: Callable[..., Any],
    host: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    """Record a call by its rule, or else let the backend run it."""
    if trace.records(args):
        try:
            return rule(trace, host, *args, **kwargs)
        except (NotRecordable, TypeError, ValueError, IndexError, OverflowError):
            pass
    pure = "out" not in kwargs and len(args) <= getattr(host, "nin", len(args))
    return trace.on_backend(host, args, kwargs, pure=pure)


def _traced(name: str, host: Callable[..., Any], standard: bool) -> Callable[..., Any]:
    rule = None if standard else RULES.get(name)

    def call(*args: Any, **kwargs: Any) -> Any:
        trace = innermost(args) or innermost(list(kwargs.values()))
        if trace is not None and rule is not None:
            return perform(trace, rule, host, args, kwargs)
        trace = trace or ACTIVE.get()
        if trace is None:
            return host(*args, **kwargs)
        pure = (standard or name in _PURE or name in RULES) and "out" not in kwargs
        return trace.on_backend(host, args, kwargs, pure=pure)

    call.__name__ = call.__qualname__ = name
    call.__wrapped__ = host  # type: ignore[attr-defined]
    return call


def _dtype_query(backend: Backend, host: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return host(*(backend.dtypes[x.dtype_name] if isinstance(x, Traced) else x for x in args), **kwargs)

    return call


class TracedNamespace:
    """A host namespace, or its ``linalg`` or ``fft``, for tracers. Dtypes and constants are the host's."""

    def __init__(self, backend: Backend, source: Any, extension: str = "") -> None:
        self._backend, self._source, self._extension = backend, source, extension
        self.__name__ = "portensor.traced" + (extension and f".{extension}")

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._source, name)
        if name in _DTYPE_QUERIES:
            value = _dtype_query(self._backend, value)
        elif name in ("linalg", "fft"):
            value = TracedNamespace(self._backend, value, name)
        elif callable(value) and not isinstance(value, (type, ModuleType)) and not name.startswith("__"):
            value = _traced(name, value, standard=bool(self._extension))
        vars(self)[name] = value
        return value

    def __dir__(self) -> list[str]:
        return dir(self._source)

    def __repr__(self) -> str:
        return f"<portensor tracer namespace over {self._backend.name}>"


@cache
def namespace_for(backend: Backend) -> TracedNamespace:
    """Return the one namespace that all tracers over ``backend`` share."""
    return TracedNamespace(backend, backend.xp)
