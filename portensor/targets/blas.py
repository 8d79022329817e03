"""Keeps BLAS on one thread while tasks or tiles run side by side, since its threads would only fight them.

Some libraries have one limit for the process, which the first caller sets and the last one lifts. MKL, and an
OpenBLAS built on OpenMP, have a limit for each thread.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

from ..base import system
from ..base.locks import NO_FORK, process_lock

R = TypeVar("R")


class _Library:
    def __init__(self, controller: Any) -> None:
        self.controller = controller
        # Since threadpoolctl 3.8, the public setter of OpenBLAS obeys only the first thread that calls it.
        self.set_limit = getattr(controller, "_real_set_num_threads", controller.set_num_threads)
        #: The limits to go back to, by thread, or under None for the process.
        self.saved: dict[int | None, int] = {}
        self.shared = False
        # Python interrupts only the main thread, so the experiment always ends with the limit as it was.
        _on_another_thread(self._find_scope)

    def _find_scope(self) -> None:
        """See whether a limit that one thread sets shows in another. That varies with threadpoolctl too."""
        before = self.controller.num_threads
        _on_another_thread(lambda: self.set_limit(1 if before > 1 else 2))
        self.shared = self.controller.num_threads != before
        self.set_limit(before)

    def limit(self) -> None:
        owner = None if self.shared else threading.get_ident()
        if owner not in self.saved and (count := self.controller.num_threads) > 1:
            self.saved[owner] = count
            own_limit = self.set_limit(1)
            if self.controller.internal_api == "mkl" and not self.shared:
                self.saved[owner] = own_limit  # 0 if this thread followed the process's

    def restore(self, users: list[int]) -> None:
        owner = None if self.shared else threading.get_ident()
        if owner in self.saved and not (users if self.shared else owner in users):
            self.set_limit(self.saved[owner])
            del self.saved[owner]


def _on_another_thread(function: Callable[[], object]) -> None:
    thread = threading.Thread(target=function)
    try:
        thread.start()
    except RuntimeError:  # No more threads may start. A limit for each thread is the safe guess.
        return
    try:
        thread.join()
    finally:
        thread.join()


@functools.cache
def _libraries() -> list[_Library]:
    with NO_FORK:  # The search holds a lock of the dynamic loader.
        controllers = ThreadpoolController().select(user_api="blas").lib_controllers
    return [_Library(each) for each in controllers if each.num_threads is not None]


_lock = process_lock()
#: The thread of each call that is running under the limit.
_users: dict[object, int] = {}


def _leave(call: object) -> None:
    with _lock:
        _users.pop(call, None)
        for library in _libraries():
            library.restore(list(_users.values()))


def _after_fork() -> None:
    if _users:
        _users.clear()
        _leave(None)
        for library in _libraries():
            library.saved.clear()  # A new thread may get the number of one that did not survive.


system.at_fork(after_in_child=_after_fork)


def with_one_blas_thread(function: Callable[..., R], *args: Any) -> R:
    """Call a function with BLAS limited to one thread."""
    call = object()
    try:
        try:
            with _lock:
                _users[call] = threading.get_ident()
                for library in _libraries():
                    library.limit()
            return function(*args)
        finally:
            _leave(call)
    finally:
        _leave(call)  # in case Ctrl-C cut the first one short
