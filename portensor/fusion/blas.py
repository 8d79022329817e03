"""Keeps BLAS on one thread while tasks or tiles run side by side, since its threads would only fight them."""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from threadpoolctl import ThreadpoolController


class _Users:
    """The limit is process-wide, so the first task sets it, and the last one lifts it."""

    lock = threading.Lock()
    count = 0
    limit: Any = None


def _after_fork() -> None:
    if _Users.count:
        _Users.limit.restore_original_limits()
    _Users.lock, _Users.count = threading.Lock(), 0


os.register_at_fork(after_in_child=_after_fork)
_controller = functools.cache(ThreadpoolController)


@contextmanager
def one_blas_thread(wanted: bool) -> Iterator[None]:
    """Limit BLAS inside the block, if that is ``wanted``."""
    if not wanted:
        yield
        return
    with _Users.lock:
        if not _Users.count:
            _Users.limit = _controller().limit(limits=1, user_api="blas")
        _Users.count += 1
    try:
        yield
    finally:
        with _Users.lock:
            _Users.count -= 1
            if not _Users.count:
                _Users.limit.restore_original_limits()
