"""The lock around every use of LLVM. A fork holds it, so that no child inherits LLVM in mid-call."""

import threading

from ...base import system

_lock = threading.RLock()


def llvm_lock() -> "threading.RLock":
    """Return this process's lock."""
    return _lock


def _renew() -> None:
    global _lock
    _lock = threading.RLock()


system.at_fork(before=lambda: _lock.acquire(), after_in_parent=lambda: _lock.release(), after_in_child=_renew)
