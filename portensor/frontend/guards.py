"""Notices a write to an array that a transform still needs, made through a name that it does not follow."""

import weakref
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..backends import backend_of
from ..backends.generic import Generic
from ..base.locks import process_lock

# Up to this many elements, a fingerprint is all of an array's bytes. Beyond it, it is this many samples.
_WHOLE, _SAMPLES = 1 << 12, 16
#: By id, each array that we have made read-only, and how many watches want it so.
_locks: dict[int, list[Any]] = {}
_waiting: dict[int, Any] = {}
_locking = process_lock()


def fingerprint(x: Any) -> Any:
    """Return something that a write to an array changes. For a large NumPy array it is a sample."""
    if type(x) is not np.ndarray and type(x) is not np.memmap:
        backend = backend_of(x)
        if backend.autograd is not None:
            return backend.autograd.version(x)
        if not isinstance(backend, Generic) or not backend.writable or backend.memory(x) is None:
            return None
        x = np.from_dlpack(x)
    return (x if x.size <= _WHOLE else x.flat[:: x.size // _SAMPLES | 1]).tobytes()


def _lock(x: Any) -> bool:
    with _locking:
        if id(x) not in _locks:
            if not x.flags.writeable:
                return False
            try:
                x.flags.writeable = True  # which raises if it could not be undone
            except ValueError:
                return False
            x.flags.writeable = False
        _locks.setdefault(id(x), [x, 0])[1] += 1
        return True


def _unlock(x: Any) -> None:
    with _locking:
        _locks[id(x)][1] -= 1
        # A view cannot be unlocked before its base, so it waits.
        if not _locks[id(x)][1]:
            _waiting[id(x)] = x
        for array in reversed(list(_waiting.values())):
            try:
                if not _locks[id(array)][1]:
                    array.flags.writeable = True
                    del _locks[id(array)]
            except ValueError:
                continue
            del _waiting[id(array)]


def private_name(x: Any) -> Any:
    """Return an array on the same memory, which stays writable while ``x`` is watched."""
    if not isinstance(x, np.ndarray) or x.size <= _WHOLE:
        return x
    with _locking:
        view = x.view()
        if id(x) in _locks:
            with suppress(ValueError):
                x.flags.writeable = True
                view = x.view()
                x.flags.writeable = False
    return view


class Watches:
    """Arguments that nobody should write for now. Large NumPy arrays are read-only until `release`."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[Any, Any]] = {}
        self._locked: list[Any] = []

    def add(self, x: Any) -> None:
        """Start to watch an array."""
        if id(x) not in self._seen:
            self._seen[id(x)] = x, fingerprint(x)
            if isinstance(x, np.ndarray) and x.size > _WHOLE and _lock(x):
                self._locked.append(x)

    def refused(self, error: BaseException | None) -> bool:
        """Whether an error may be NumPy's refusal to write to an array that is locked here."""
        return bool(self._locked) and isinstance(error, ValueError) and "read-only" in str(error)

    def release(self) -> bool:
        """Stop watching. Return whether any array has been written."""
        seen, locked, self._seen, self._locked = self._seen, self._locked, {}, []
        for x in locked:
            _unlock(x)
        return [fingerprint(x) for x, _ in seen.values()] != [before for _, before in seen.values()]


def _checksum(x: Any) -> Any:
    if not isinstance(x, np.ndarray):
        return fingerprint(x)
    words = [part.view(f"u{part.itemsize}") for part in ((x.real, x.imag) if x.dtype.kind == "c" else (x,))]
    return fingerprint(x), [np.add.reduce(each, None, each.dtype) for each in words]


class Borrowed:
    """A large captured array that is used without a copy, and checked for as long as anything needs it."""

    def __init__(self, x: Any) -> None:
        if isinstance(x, np.ndarray):  # Views of this one keep it alive, which those of a plain view do not.
            x = np.asarray(SimpleNamespace(__array_interface__=x.__array_interface__, owner=x))
        #: The array to use. The caller takes it, and sets this to None.
        self.array = x
        self._ref = weakref.ref(x if getattr(x, "_base", None) is None else x._base)
        self._before = _checksum(self._ref())

    @staticmethod
    def can_check(x: Any) -> bool:
        """Whether a write to an array would be noticed."""
        return isinstance(x, np.ndarray) or backend_of(x).autograd is not None

    def alive(self) -> Any:
        """Return the array if anything still needs it."""
        return self._ref()

    def changed(self) -> bool:
        """Whether it is still needed, and has been written."""
        return (x := self._ref()) is not None and _checksum(x) != self._before
