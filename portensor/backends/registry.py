"""Find the backend of an array, and the namespace that several arrays share."""

import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import array_api_compat as compat
import numpy as np

from .base import Backend
from .generic import Generic
from .types import Array, Namespace, name_of


class Proxy:
    """A stand-in for an array of ``backend``, with a namespace of its own. Tracers are proxies."""

    __slots__ = ()

    @property
    def backend(self) -> Backend:
        raise NotImplementedError

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        raise NotImplementedError

    def exported(self, convert: Callable[[Any], Any]) -> Any:
        """Return ``convert(value)``, untraced, or raise if that would lose something."""
        raise NotImplementedError


#: What may stand beside an array without being one.
LITERALS = (bool, int, float, complex, np.generic, list, tuple, range, type(None))

_by_type: dict[type, Backend] = {}
#: The libraries that have no module here, by the id of their namespace, and the types of their arrays. One
#: such type may have several namespaces.
_generic: dict[int, Backend] = {}
_generic_types: set[type] = set()
_namespaces: dict[type, Namespace[Any]] = {}


def _find(x: Any) -> Backend | None:
    """Return the backend for a type of array, if its library has a module here."""
    # Plain import statements, because torch.compile can follow them when it meets the first call.
    if isinstance(x, (np.ndarray, np.generic)):
        from . import numpy

        return numpy.BACKEND
    if compat.is_torch_array(x):
        from . import torch

        return torch.BACKEND
    if compat.is_dask_array(x):
        from . import dask

        return dask.BACKEND
    if compat.is_cupy_array(x):
        from . import cupy

        return cupy.BACKEND
    if not hasattr(x, "__array_namespace__"):
        raise TypeError(f"expected an array, got {type(x).__name__}; convert it with np.asarray or the like")
    if name_of(x.__array_namespace__()) == "jax.numpy":
        from . import jax

        return jax.BACKEND
    if name_of(x.__array_namespace__()) == "mlx.core":
        from . import mlx

        return mlx.BACKEND
    if compat.is_pydata_sparse_array(x):
        from . import pydata_sparse

        return pydata_sparse.BACKEND
    return None


def _generic_backend(x: Any) -> Backend:
    source = x.__array_namespace__()
    return _generic.get(id(source)) or _generic.setdefault(id(source), Generic(name_of(source), source))


def is_array(x: Any) -> bool:
    """Whether ``x`` is an array of some library, or a NumPy scalar. Tracers are not."""
    if type(x) in _by_type or isinstance(x, np.ndarray):
        return True
    return not isinstance(x, (Proxy, type)) and bool(compat.is_array_api_obj(x))


def is_array_or_tracer(x: Any) -> bool:
    """Whether ``x`` is an array, a NumPy scalar, or a stand-in for one."""
    return isinstance(x, Proxy) or is_array(x)


def backend_of(x: Any) -> Backend:
    """Return the backend of one array or tracer."""
    backend = _by_type.get(type(x))
    if backend is None:
        if isinstance(x, Proxy):
            return x.backend
        if type(x) in _generic_types or (backend := _find(x)) is None:
            _generic_types.add(type(x))
            return _generic_backend(x)
        _by_type[type(x)], _namespaces[type(x)] = backend, backend.xp
    return backend


def common_backend(arrays: list[Any]) -> Backend:
    """Return the backend that runs a call on these arrays."""
    chosen = backend_of(arrays[0])
    for x in arrays[1:]:
        other = backend_of(x)
        if other is chosen:
            continue
        if {chosen.name, other.name} != {"numpy", "dask"}:
            raise TypeError(
                f"cannot mix {chosen.name} and {other.name} arrays; "
                "move one first, with pt.convert(x, like=other)"
            )
        chosen = chosen if chosen.lazy else other
    return chosen


def selecting(values: Iterable[Any]) -> AbstractContextManager[Any] | None:
    """Return the context in which to work on some arguments, if they are not on the current device."""
    if "cupy" in sys.modules:  # No other library has one.
        for x in values:
            if is_array(x):
                return backend_of(x).selecting(x)
    return None


def array_namespace(first: Array, /, *others: object) -> Namespace[Array]:
    """Return the array API namespace of some arrays.

    It is array-api-compat's namespace, with repairs where a library departs from the standard, and with
    ``erf`` and ``erfc``. Scalars, lists and ``None`` are passed over. NumPy arrays may stand beside Dask
    arrays, and plain arrays beside the tracers of ``fuse``. Any other mixture is a ``TypeError``.

    Examples
    --------
    >>> x = np.asarray([1.0, 4.0])
    >>> pt.array_namespace(x, 2.0).sqrt(x)
    array([1., 2.])
    """
    kind = type(first)
    if kind in _namespaces:
        for x in others:
            if type(x) is not kind and x is not None:
                break
        else:
            return _namespaces[kind]
    given = (first, *others)
    arrays = [x for x in given if not isinstance(x, LITERALS)]
    arrays = arrays or [x for x in given if isinstance(x, np.generic)]
    if not arrays:
        raise TypeError("array_namespace needs at least one array; convert with np.asarray or the like")
    namespace = common_backend(arrays).xp
    for x in arrays:
        if isinstance(x, Proxy):
            namespace = x.__array_namespace__()
    return namespace


def plain_like(like: Any) -> Any:
    """Return an untraced array with the library, device and dtype of ``like``, but none of its memory."""
    if like is None:
        return np.empty(0)
    if not is_array(like) and not isinstance(like, Proxy):
        raise TypeError(f"like must be an array, got {type(like).__name__}")
    backend = backend_of(like)
    if backend.lazy and not isinstance(like, Proxy):
        return backend.xp.empty_like(like)
    return backend.xp.empty((0,), dtype=like.dtype, device=backend.device(like))
