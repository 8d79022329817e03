"""The threads that help a caller with its tiles."""

import ctypes
import os
import threading
from queue import SimpleQueue

from ...backends import system
from ...backends.openmp import OpenMp
from .runtime import MAX_THREADS, Pool, runtime

# Read once, as OpenMP reads it. It may be a list, whose first entry is for the outermost level.
_ASKED = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
_LIMIT = min(MAX_THREADS, (int(_ASKED) if _ASKED.isdecimal() else 0) or MAX_THREADS)


def thread_count(openmp: OpenMp | None = None) -> int:
    """Return how many threads to use: the processors this thread may run on, within OpenMP's limit."""
    return min(_LIMIT, system.processors(), openmp.threads() if openmp else _LIMIT)


class _Workers:
    def __init__(self) -> None:
        self.shared = (ctypes.c_int64 * len(Pool))()
        self.address = ctypes.addressof(self.shared)
        self.bells: list[SimpleQueue[None]] = []
        self.lock = threading.Lock()

    def serve(self, bell: SimpleQueue[None], thread: int) -> None:
        serve = runtime().serve
        while True:
            bell.get()
            serve(self.address, thread)

    def grow(self, count: int) -> None:
        with self.lock:
            while len(self.bells) < count:
                bell: SimpleQueue[None] = SimpleQueue()
                number = len(self.bells) + 1
                try:
                    threading.Thread(
                        None, self.serve, f"portensor-{number}", (bell, number), daemon=True
                    ).start()
                except RuntimeError:  # No more threads may start. The caller does their share.
                    return
                self.bells.append(bell)


_workers = _Workers()


def _forget_workers() -> None:
    global _workers
    _workers = _Workers()


system.at_fork(after_in_child=_forget_workers)


def wake(helpers: int) -> int:
    """Have this many workers watch the pool, and return its address."""
    workers = _workers
    if len(workers.bells) < helpers:
        workers.grow(helpers)
    # A worker that is still watching is rung too, as it may be just about to stop.
    for bell in workers.bells[:helpers]:
        if bell.empty():
            bell.put(None)
    return workers.address
