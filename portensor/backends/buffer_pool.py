"""The pool of large buffers. Reusing one spares the operating system from mapping and zeroing fresh pages.

NumPy's buffers come back through a native allocator. torch has no such hook, so the pool holds on to the
storages of recent results, and reuses one that nothing else refers to. The pool keeps memory only while its
trimmer thread lives, and that ends soon after the last large allocation.
"""

import atexit
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar
from typing import Any, NamedTuple, Protocol

from ..base import system
from ..base.locks import NO_FORK, process_lock
from .numpy_allocation import uses_default_allocator

#: The least size that is pooled, and the most buffers that are kept for each library.
MIN_BYTES, MAX_BUFFERS = 1 << 20, 128
#: The trimmer's period, and for how many whole periods a buffer may lie idle.
TICK_SECONDS, IDLE_TICKS = 0.5, 2

_BYPASSED = ContextVar("portensor_pool_bypassed", default=False)


class Allocator(Protocol):
    """Keeps the memory of the NumPy arrays that are made in its context."""

    context: Context

    @property
    def idle_bytes(self) -> int: ...

    def trim(self, limit: int, now: int, oldest: int) -> None:
        """Set the byte limit and the present tick. Release what is over it, or was freed before a tick."""


class Storage(Protocol):
    """Memory that the pool holds while it is in use too."""

    def is_free(self) -> bool: ...


class _Held(NamedTuple):
    storage: Storage
    size: int
    tick: int


def byte_limit() -> int:
    """Return the most that the pool may keep."""
    asked = os.environ.get("PORTENSOR_POOL_MIB", "").strip()
    return int(asked[:12]) << 20 if asked.isdecimal() else min(1 << 29, system.memory_bytes() // 16)


class BufferPool:
    def __init__(self) -> None:
        #: Compiles the allocator. The CPU target sets it.
        self.compile_allocator: Callable[[], Allocator] | None = None
        self.allocator: Allocator | None = None
        #: The stated limit, and that in force, which is 0 while memory is short or there is no trimmer.
        self.capacity: int | None = None
        self.limit = 0
        #: The present tick, and that of the latest allocation.
        self.now = self.used = 0
        #: Storages by identity, oldest first. To pop one is to own it, so threads need no lock.
        self.held: dict[int, _Held] = {}
        self.trimmer: threading.Thread | None = None
        self.exiting = threading.Event()
        self.lock = process_lock()

    def is_open(self) -> bool:
        """Note a large allocation, and return whether it should go through the pool."""
        if _BYPASSED.get():
            return False
        self.used = self.now
        if self.trimmer is None and self.capacity != 0:
            self._open()
        return self.limit > 0

    def _open(self) -> None:
        with self.lock:
            self.capacity = byte_limit() if self.capacity is None else self.capacity
            if self.trimmer is None and self.capacity and not self.exiting.is_set():
                trimmer = threading.Thread(None, self._serve, "buffer-pool-trimmer", daemon=True)
                try:
                    trimmer.start()
                except RuntimeError:  # No more threads may start, so nothing could give memory back.
                    return
                self.trimmer = trimmer
                self._adjust()

    def _serve(self) -> None:
        try:
            while not self.exiting.wait(TICK_SECONDS) and self.tick():
                pass
        finally:
            self._close()

    def tick(self) -> bool:
        """Release what has been idle for too long. Return whether the pool is still in use."""
        self.now += 1
        self._adjust()
        return self.now - self.used <= IDLE_TICKS

    def _adjust(self) -> None:
        capacity = self.capacity or 0
        self.limit = capacity if system.available_bytes() >= 2 * capacity else 0
        self._trim(self.limit)

    def _close(self) -> None:
        with self.lock:
            self.limit, self.trimmer = 0, None
            self._trim(0)

    def _trim(self, limit: int) -> None:
        oldest, count = self.now - IDLE_TICKS, 0
        for key, held in reversed(self.held.copy().items()):
            if held.size <= limit and held.tick >= oldest and count < MAX_BUFFERS:
                limit, count = limit - held.size, count + 1
            else:
                self.held.pop(key, None)
        if self.allocator is not None:
            self.allocator.trim(limit, self.now, oldest)

    def kept_bytes(self) -> int:
        """Return the bytes that count towards the limit."""
        held = sum(each.size for each in self.held.copy().values())
        return held + (self.allocator.idle_bytes if self.allocator else 0)

    def release(self) -> None:
        """Let go of every buffer."""
        self._trim(0)
        self._trim(self.limit)

    def after_fork(self) -> None:
        """Empty a child's pool, as it has no trimmer, and would have to copy each page that it wrote."""
        self.exiting = threading.Event()
        self._close()

    def at_exit(self) -> None:
        """End the trimmer, which must not be inside torch when the interpreter stops its threads."""
        self.exiting.set()
        if (trimmer := self.trimmer) is not None:
            trimmer.join()

    def numpy_array(self, make: Callable[..., Any], *args: Any) -> Any:
        """Call a function that allocates one large NumPy array."""
        if not (self.is_open() and uses_default_allocator()):
            return make(*args)
        if self.allocator is None and self.compile_allocator is not None:
            self._load_allocator()
        return make(*args) if self.allocator is None else self.allocator.context.copy().run(make, *args)

    def _load_allocator(self) -> None:
        with NO_FORK:
            if self.allocator is None and self.compile_allocator is not None:
                try:
                    self.allocator = self.compile_allocator()
                except LookupError:
                    self.compile_allocator = None
        self._trim(self.limit)

    def reuse(self, size: int) -> Any:
        """Take the latest free storage of a size out of the pool, if there is one."""
        for key, held in reversed(self.held.copy().items()):
            # It is asked again once no other thread can take it.
            if held.size == size and held.storage.is_free() and self.held.pop(key, None) is held:
                return held.storage if held.storage.is_free() else None
        return None

    def hold(self, storage: Storage, size: int) -> None:
        """Keep a storage, which a tensor is using, for `reuse`."""
        self.held[id(storage)] = _Held(storage, size, self.now)
        self._trim(self.limit)


POOL = BufferPool()
system.at_fork(after_in_child=POOL.after_fork)
atexit.register(POOL.at_exit)


@contextmanager
def without_pool() -> Iterator[None]:
    """Empty the pool, and allocate plainly inside the block. This is for work that plans its own memory."""
    if POOL.limit:
        POOL.release()
    token = _BYPASSED.set(True)
    try:
        yield
    finally:
        _BYPASSED.reset(token)


def release_memory() -> None:
    """Free the buffers that portensor keeps for reuse.

    The memory of a large result goes to a pool when the result dies. The pool empties itself within two
    seconds of its last use, and this does so at once. Arrays that are alive are not affected.

    Examples
    --------
    >>> total = pt.erf(np.zeros(1 << 20)).sum()
    >>> pt.release_memory()
    """
    POOL.release()
