"""Find the backend of an array, and the namespace that several arrays share."""

import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import array_api_compat as compat
import numpy as np

from ..base.types import Array, Namespace
from .base import Backend


class Proxy:
    """A stand-in for an array of ``backend``, with a namespace of its own. Tracers are proxies."""

    __slots__ = ()

    backend: Backend

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        raise NotImplementedError

    def exported(self, convert: Callable[[Any], Any]) -> Any:
        """Return ``convert(value)``, untraced, or raise if that would lose something."""
        raise NotImplementedError


#: The types of the numbers that can be run-time inputs.
NUMBERS = frozenset([int, float, *[np.dtype(code).type for code in "bhilqBHILQfd"]])


class RunTimeNumber:
    """A stand-in for a Python number that may differ on each replay. It reports that number's class."""

    __slots__ = ()

    def fixed(self) -> Any:
        """Return its present value. The recording then holds only for that value."""
        raise NotImplementedError

    def apply(self, function: Callable[..., Any], args: Any) -> Any:
        """Return a stand-in for the result of a pure function of numbers, of which this is one."""
        raise NotImplementedError

    def as_array(self, backend: Backend, dtype: str) -> Any:
        """Return it as a traced 0-d array."""
        raise NotImplementedError


class RunTimeState:
    """An object that a replay takes anew on each call, such as a generator."""

    def signature(self) -> Any:
        """Return what a recording may assume of it."""
        raise NotImplementedError

    def constants(self) -> Any:
        """Return what a recording reads from it if it is captured, and not passed in."""
        raise NotImplementedError

    def twin(self) -> Any:
        """Return an object in the same state, which moves on without this one."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def stand_in(self, each_call: Callable[..., list[Any]]) -> Any:
        """Return what a function gets in its place. ``each_call`` is that of a `Stage`, bound to it."""
        raise NotImplementedError


def on_numbers(function: Callable[..., Any], *args: Any) -> Any:
    """Apply a pure function to Python numbers, without fixing the value of any that is a run-time input."""
    for x in args:
        if isinstance(x, RunTimeNumber):
            return x.apply(function, args)
    return function(*args)


#: What may stand beside an array without being one.
LITERALS = (bool, int, float, complex, np.generic, list, tuple, range, type(None))

#: The backend of each type of array that has an adapter of its own.
BY_TYPE: dict[type, Backend] = {}
#: What finds the backend of a type that is not there. `loading` provides it.
FINDERS: list[Callable[[Any], Backend]] = []


def is_array(x: Any) -> bool:
    """Whether ``x`` is an array of some library, or a NumPy scalar. Tracers are not."""
    if type(x) in BY_TYPE:
        return True
    if isinstance(x, (Proxy, RunTimeNumber, type)):
        return False
    return isinstance(x, np.ndarray) or bool(compat.is_array_api_obj(x))


def is_array_or_tracer(x: Any) -> bool:
    """Whether ``x`` is an array, a NumPy scalar, or a stand-in for one."""
    return type(x) in BY_TYPE or isinstance(x, Proxy) or is_array(x)


def backend_of(x: Any) -> Backend:
    """Return the backend of one array or tracer."""
    backend = BY_TYPE.get(type(x))
    if backend is None:
        return x.backend if isinstance(x, Proxy) else FINDERS[0](x)
    return backend


def finished(x: Any) -> Any:
    """Return a result as an array, if its library made it a scalar. A traced one stays as it is."""
    return x if isinstance(x, Proxy) else backend_of(x).finish(x)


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
    """Return the namespace of some arrays, or of the traced arrays among them. Literals are passed over."""
    kind = type(first)
    if kind in BY_TYPE:
        for x in others:
            if type(x) is not kind and x is not None:
                break
        else:
            return BY_TYPE[kind].xp
    if not others and isinstance(first, Proxy):
        return first.__array_namespace__()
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
