"""Locks that survive a fork. Only the forking thread lives on in a child, so another's lock stays held."""

import logging  # noqa: F401  Imports take its lock, so its fork hook must be older, and run later, than ours.
import threading
from typing import Any

from . import system

#: A fork waits for this lock. Hold it over what a child could neither finish nor repeat: a call into LLVM, a
#: lazy import, or a registration. A finalizer must not wait for it, as its thread may be inside an import.
NO_FORK = threading.RLock()


def _reset(lock: Any) -> None:
    lock._at_fork_reinit()  # as the standard library does with its own locks


system.at_fork(
    before=NO_FORK.acquire, after_in_parent=NO_FORK.release, after_in_child=lambda: _reset(NO_FORK)
)


def process_lock() -> "threading.RLock":
    """Return a lock for a module to keep, which is free in a forked child."""
    lock = threading.RLock()
    system.at_fork(after_in_child=lambda: _reset(lock))
    return lock
