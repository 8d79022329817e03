"""The array API namespaces that traced arrays can be used with."""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

import numpy as np

from ..backends import Array, Backend, Namespace, Proxy, registry
from ..primitives.elementwise import SMOOTH
from .scope import SCOPE, Invocation, Scope, dispatch, traced_in

#: The functions that, on floats of one dtype, are just their primitives.
DIRECT = {each.name: each for each in SMOOTH}
# These read nothing but an array's dtype.
_DTYPE_QUERIES = frozenset(("can_cast", "finfo", "iinfo", "isdtype", "result_type"))
_CREATORS = frozenset(
    "arange asarray empty empty_like eye full full_like linspace ones ones_like zeros zeros_like".split()
)


def _dtype_query(host: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return host(*[x.dtype if isinstance(x, Proxy) else x for x in args], **kwargs)  # type: ignore[attr-defined]

    return call


def scipy_ufunc(name: str) -> Any:
    """Return a ufunc of ``scipy.special``, or None if it has no such ufunc or has not been imported."""
    found = inspect.unwrap(getattr(sys.modules.get("scipy.special"), name, None))  # type: ignore[arg-type]
    return found if isinstance(found, np.ufunc) else None


class _ScipySpecial:
    """With ``SCIPY_ARRAY_API`` set, SciPy asks a namespace for each function. It gets its own ufunc."""

    def __getattr__(self, name: str) -> Any:
        if (ufunc := scipy_ufunc(name)) is None:
            raise AttributeError(name)
        return ufunc


class _Wrapping:
    """A backend's namespace, or its ``linalg`` or ``fft``, with each function wrapped on first use."""

    def __init__(self, backend: Backend, source: Any, prefix: str = "") -> None:
        self._backend, self._source, self._prefix = backend, source, prefix

    def _wrapped(self, name: str, host: Callable[..., Any]) -> Callable[..., Any]:
        raise NotImplementedError

    def _with_signature(self, name: str, host: Any) -> Any:
        """Return the function whose signature to show: the library's, if a repair passes its options on."""
        source = self._source
        while isinstance(source, Namespace):
            source = source._source
        if (library := getattr(source, name, host)) is not host:
            with suppress(TypeError, ValueError):  # A built-in function may have no signature.
                if any(each.kind is each.VAR_KEYWORD for each in inspect.signature(host).parameters.values()):
                    return library
        return host

    def __getattr__(self, name: str) -> Any:
        if name == "_source":
            raise AttributeError(name)
        value = host = getattr(self._source, name)
        if name in ("linalg", "fft") and not self._prefix:
            value = type(self)(self._backend, value, f"{name}.")
        elif callable(value) and not isinstance(value, (type, ModuleType)) and not name.startswith("__"):
            value = _dtype_query(host) if name in _DTYPE_QUERIES else self._wrapped(self._prefix + name, host)
            if value is not host:
                value.__name__ = value.__qualname__ = name
                vars(value)["__wrapped__"], value.__doc__ = self._with_signature(name, host), host.__doc__
                for method in ("accumulate", "at", "outer", "reduce") if isinstance(host, np.ufunc) else ():
                    vars(value)[method] = getattr(host, method)
        vars(self)[name] = value
        return value

    def __dir__(self) -> list[str]:
        return dir(self._source)


class TracedNamespace(_Wrapping):
    """The namespace of a user's traced arrays. The arrays that it creates belong to the innermost scope."""

    _ambient = True
    __name__ = "portensor.traced"

    def __init__(self, backend: Backend, source: Any, prefix: str = "") -> None:
        super().__init__(backend, source, prefix)
        if backend.name in ("numpy", "dask") and not prefix:
            self.special = _ScipySpecial()

    def _wrapped(self, name: str, host: Callable[..., Any]) -> Callable[..., Any]:
        backend, ambient = self._backend, self._ambient
        primitive = DIRECT.get(name)

        def call(*args: Any, **kwargs: Any) -> Any:
            usual = primitive and len(args) == primitive.arity and isinstance(args[0], Proxy) and not kwargs
            if usual and args[-1] is not None and (result := Scope.directly(primitive, *args)) is not None:
                return result
            return dispatch(Invocation(name, host, args, kwargs, backend), ambient)

        return call

    def __repr__(self) -> str:
        return f"<portensor tracer namespace over {self._backend.name}>"


class _PureNamespace(TracedNamespace):
    """The namespace that ops and derivative rules are traced with."""

    _ambient = False


class _PublicNamespace(_Wrapping):
    """The namespace of a user's plain arrays, which may meet traced ones inside a transform."""

    def _wrapped(self, name: str, host: Callable[..., Any]) -> Callable[..., Any]:
        backend, creates = self._backend, name in _CREATORS
        if isinstance(host, np.ufunc):  # It finds traced operands by itself, and has methods.
            return host

        def call(*args: Any, **kwargs: Any) -> Any:
            if traced_in((*args, *kwargs.values()) if kwargs else args):
                return dispatch(Invocation(name, host, args, kwargs, backend))
            if creates and not backend.compiling() and getattr(SCOPE.get(), "owns_new_arrays", False):
                return dispatch(Invocation(name, host, args, kwargs, backend), True)
            return host(*args, **kwargs)

        return call

    def __repr__(self) -> str:
        return repr(self._source)


@functools.cache
def namespace_for(backend: Backend, pure: bool = True) -> Any:
    """Return the namespace that the traced arrays over ``backend`` share."""
    return (_PureNamespace if pure else TracedNamespace)(backend, backend.xp)


_public: dict[int, Any] = {}


def array_namespace(first: Array, /, *others: object) -> Namespace[Array]:
    """Return the array API namespace of some arrays.

    It is array-api-compat's namespace, with repairs where a library departs from the standard, and with
    ``erf`` and ``erfc``. Scalars, lists and ``None`` are passed over. NumPy arrays may stand beside Dask
    arrays, and plain arrays beside the traced arrays of a transform. Any other mixture is a ``TypeError``.

    Examples
    --------
    >>> x = np.asarray([1.0, 4.0])
    >>> pt.array_namespace(x, 2.0).sqrt(x)
    array([1., 2.])
    """
    xp = registry.array_namespace(first, *others)
    if type(xp) is not Namespace:
        return xp
    backend = xp._backend
    if backend.compiling():
        return xp
    found: Namespace[Array] = _public.get(id(xp)) or _public.setdefault(id(xp), _PublicNamespace(backend, xp))
    return found
