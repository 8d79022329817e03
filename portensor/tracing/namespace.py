"""The array API namespace of tracers: the host's namespace, with every function sent to the trace."""

from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

from ..backends import Backend
from .trace import Traced, dispatch

# These read nothing but an array's dtype.
_DTYPE_QUERIES = frozenset(("can_cast", "finfo", "iinfo", "isdtype", "result_type"))


def _traced(name: str, host: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and isinstance(args[0], Traced):
            return args[0].owner.call(name, host, args, kwargs)
        return dispatch(name, host, args, kwargs)

    call.__name__ = call.__qualname__ = name.rpartition(".")[2]
    call.__wrapped__ = host  # type: ignore[attr-defined]
    return call


def _dtype_query(backend: Backend, host: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return host(*(backend.dtypes[x.dtype_name] if isinstance(x, Traced) else x for x in args), **kwargs)

    call.__wrapped__ = host  # type: ignore[attr-defined]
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
        elif name in ("linalg", "fft") and not self._extension:
            value = TracedNamespace(self._backend, value, name)
        elif callable(value) and not isinstance(value, (type, ModuleType)) and not name.startswith("__"):
            value = _traced(f"{self._extension}.{name}".lstrip("."), value)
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
