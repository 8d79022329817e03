"""The worker threads that help a caller run a launch. Each sleeps on its own wake queue."""

import ctypes
import os
import threading
from queue import SimpleQueue

from ...backends.openmp import OpenMp
from ...base import system
from .runtime import MAX_THREADS, Pool, runtime

# Read once, as OpenMP reads it. It may be a list, whose first entry is for the outermost level.
_ASKED = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
_LIMIT = min(MAX_THREADS, (int(_ASKED) if _ASKED.isdecimal() else 0) or MAX_THREADS)
_AWAKE = int(Pool.AWAKE)


def thread_count(openmp: OpenMp | None = None) -> int:
    """Return how many threads to use: the processors this thread may run on, within OpenMP's limit."""
    return min(_LIMIT, system.processors(), openmp.threads() if openmp else _LIMIT)


class _Workers:
    def __init__(self) -> None:
        self.shared = (ctypes.c_int64 * len(Pool))()
        self.address = ctypes.addressof(self.shared)
        self.wake_queues: list[SimpleQueue[None]] = []
        self.native_ids: list[int] = []
        self.lock = threading.Lock()

    def serve(self, wake_queue: SimpleQueue[None], thread: int) -> None:
        serve = runtime().serve
        while True:
            wake_queue.get()
            serve(self.address, thread)

    def grow(self, count: int) -> None:
        with self.lock:
            while len(self.wake_queues) < count:
                wake_queue: SimpleQueue[None] = SimpleQueue()
                number = len(self.wake_queues) + 1
                thread = threading.Thread(
                    None, self.serve, f"portensor-{number}", (wake_queue, number), daemon=True
                )
                try:
                    thread.start()
                except RuntimeError:  # No more threads may start. The caller does their share.
                    return
                self.native_ids += filter(None, [thread.native_id])
                self.wake_queues.append(wake_queue)


_workers = _Workers()


def _forget_workers() -> None:
    global _workers
    _workers = _Workers()


system.at_fork(after_in_child=_forget_workers)


def wake(helpers: int) -> int:
    """Wake this many workers to poll the pool, and return its address."""
    workers = _workers
    if len(workers.wake_queues) < helpers:
        workers.grow(helpers)
    if workers.shared[_AWAKE] < helpers:
        system.keep_away(workers.native_ids[:helpers])
    # Wake a worker that is still polling too, as it may be about to sleep.
    for wake_queue in workers.wake_queues[:helpers]:
        if wake_queue.empty():
            wake_queue.put(None)
    return workers.address
