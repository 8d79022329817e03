"""``jit``: a function that is recorded once and then replayed, and the choice of a recording for a call."""

from __future__ import annotations

import functools
import gc
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np

from ..backends import Proxy, backend_of
from ..backends.numpy_internals import raises_errors
from ..backends.registry import NUMBERS, RunTimeState, is_array
from ..backends.staging import current_stage, uncompiled
from ..base.cache import BoundedCache
from ..base.labelled import is_labelled
from ..base.locks import NO_FORK
from ..base.settings import SETTINGS
from ..base.trees import whole_tree
from ..compiler.compile import can_compile
from ..frontend.scope import SCOPE
from ..targets import start_jit
from .fuse import fuse
from .jit_libraries import ByLibrary, InAutograd
from .session import check_callable

P = ParamSpec("P")
R = TypeVar("R")

#: The most signatures that one function keeps, and the most recordings of each.
MAX_SIGNATURES, MAX_VARIANTS = 64, 16
# A function is warned about once it has recorded this many times in this many calls.
_RECORDINGS, _CALLS = 10, 12
_FLAT = NUMBERS | {np.ndarray, bool, str}


def _is_array(x: Any) -> bool:
    return is_array(x) and not isinstance(x, np.generic)


def _signature(x: Any) -> Any:
    """Return what a recording assumes of an argument that is not a NumPy array."""
    if (kind := type(x)) in NUMBERS:
        return kind
    if isinstance(x, RunTimeState):
        return kind, x.signature()
    if _is_array(x):
        return kind, backend_of(x).layout_key(x)
    if is_labelled(x):
        return kind
    return kind, repr(x) if isinstance(x, (complex, np.inexact)) else x


class Jitted:
    """A function with its recordings."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        #: By signature, a list of recordings, or a function that runs the call in some other way.
        self.cache: BoundedCache[Any, Any] = BoundedCache(MAX_SIGNATURES)
        self.calls, self.recorded, self.warned = 0, deque[int](maxlen=_RECORDINGS), False

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Carry out a call."""
        if SCOPE.get() is not None or raises_errors() or SETTINGS.get().fuse == "never":
            return self.function(*args, **kwargs)
        found = self.prepare(args, kwargs)
        return found[0].replay(*found[1:]) if type(found) is tuple else found(*args, **kwargs)

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return a recording with the arguments of its ``replay``, or else a function to call instead.

        Every line here is on the path of the smallest calls.
        """
        leaves: Sequence[Any] = args
        structure = None
        if kwargs or not _FLAT.issuperset(map(type, args)):
            leaves, structure = whole_tree((args, kwargs))
        key = (
            structure,
            *[(x.shape, x.strides, x.dtype) if type(x) is np.ndarray else _signature(x) for x in leaves],
        )
        try:
            recordings = self.cache.get(key)
        except TypeError:
            raise _unhashable(leaves) from None
        if recordings is None:
            recordings = self.cache.keep(key, self._route(leaves))
        if type(recordings) is not list:
            return recordings
        self.calls += 1
        reason = "the shapes, dtypes, layouts or options of its arguments change"
        for recording in recordings:
            arrays = [leaves[place] for place in recording.arrays]
            addresses = list(map(recording.address, arrays))
            if (numbers := recording.numbers_for(leaves) if recording.numbers else []) is None:
                reason = (
                    "it needs the value of a Python number that changes, as for range(), float() or a slice"
                )
            elif recording.guards and (name := recording.stale()) is not None:
                reason = f"{name.label} changes"
                if not isinstance(name.held, (bool, int, float)):  # It would keep the old object alive.
                    self.cache[key] = [each for each in recordings if each is not recording]
            elif recording.minds_sharing and not recording.suits(addresses):
                reason = "its arguments share memory in different ways"
            elif recording.written and recording.writes_captured(addresses):
                return self.function
            else:
                return recording, arrays, addresses, numbers
        return self._record(key, leaves, structure or whole_tree((args, kwargs))[1], reason)

    def _route(self, leaves: Sequence[Any]) -> Any:
        """Return an empty list of recordings, or the function that takes such arguments instead."""
        if any(map(is_labelled, leaves)):
            return fuse(self.function)
        arrays = [x for x in leaves if isinstance(x, Proxy) or _is_array(x)]
        backends = {backend_of(x) for x in arrays}
        for backend in backends:
            if backend.lazy:
                return fuse(self.function)
            if backend.jit is not None:
                return ByLibrary(backend, self.function)
        if len(backends) > 1 or any(isinstance(x, Proxy) for x in arrays) or not can_compile(start_jit):
            return self.function
        for backend in backends:
            if backend.executor(arrays) != "cpu":
                return InAutograd(self, backend) if InAutograd.takes(backend, arrays) else self.function
        return []

    def _record(self, key: Any, leaves: Sequence[Any], structure: Any, reason: str) -> Any:
        with NO_FORK:
            from ..frontend.recording.captures import RunAsWritten
            from .jit_recording import Recording, RunFused

        if current_stage() is not None:  # such as torch.export, which must see each operation
            return self.function
        self._note(reason)
        places = [place for place, x in enumerate(leaves) if _is_array(x)]
        collecting = gc.isenabled()
        try:
            gc.disable()  # It would search the growing graph again and again, which doubles the time.
            recording = Recording.of(self.function, leaves, structure, places)
        except RunAsWritten:
            return self.cache.keep(key, self.function)
        except RunFused:
            return self.cache.keep(key, fuse(self.function))
        finally:
            if collecting:
                gc.enable()
        known = self.cache.get(key)
        self.cache.keep(key, [recording, *(known if type(known) is list else ())][:MAX_VARIANTS])
        arrays = [leaves[place] for place in places]
        addresses = list(map(recording.address, arrays))
        return (
            self.function
            if recording.writes_captured(addresses)
            else (recording, arrays, addresses, recording.numbers_for(leaves))
        )

    def _note(self, reason: str) -> None:
        self.recorded.append(self.calls)
        if len(self.recorded) == _RECORDINGS and self.calls - self.recorded[0] < _CALLS and not self.warned:
            self.warned, name = True, getattr(self.function, "__name__", "a function")
            message = f"jit: {name} is recorded again on nearly every call, which is slow, because {reason}"
            warnings.warn(message, RuntimeWarning, stacklevel=7)


def _unhashable(leaves: Sequence[Any]) -> TypeError:
    kinds = [type(x).__name__ for x in leaves if not is_array(x) and type(x).__hash__ is None]
    return TypeError(
        f"jit: an argument holds a {(kinds or ['value'])[0]}, which cannot be hashed. Arguments may hold "
        "arrays, numbers and hashable options, in lists, tuples, dicts and dataclasses"
    )


def jit(function: Callable[P, R], /) -> Callable[P, R]:
    """Return the same function, recorded once and then replayed in one native call.

    It is recorded for each structure, shape, dtype, layout and aliasing of its arguments. Python loops are
    unrolled, and writes to arguments happen in place. Python numbers are run-time inputs, unless the function
    needs their values. Control flow and sizes may not depend on the values of arrays; that raises `JitError`.
    Other side effects happen only while it is recorded. The [guide](jit.md) has the details.

    On Dask and xarray this is `fuse`, and on JAX ``jax.jit``. On other libraries the function runs as
    written.

    Examples
    --------
    >>> @pt.jit
    ... def smooth(u, rate, steps):
    ...     for _ in range(steps):
    ...         u[1:-1] += rate * (u[2:] - 2 * u[1:-1] + u[:-2])
    >>> u = np.asarray([0.0, 0.0, 8.0, 0.0, 0.0])
    >>> smooth(u, 0.25, 2)
    >>> u
    array([0., 2., 3., 2., 0.])
    """
    check_callable("jit", function)
    call = Jitted(function).call

    @functools.wraps(function, updated=())
    def jitted(*args: P.args, **kwargs: P.kwargs) -> R:
        result: R = call(args, kwargs)
        return result

    public = uncompiled(jitted)
    vars(public)["_jit"] = weakref.ref(public), jit, BoundedCache(16)  # for `session.recorded_like`
    return public
