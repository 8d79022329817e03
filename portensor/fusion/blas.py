"""Keeps BLAS on one thread while tasks or tiles run side by side, since its threads would only fight them."""

import functools
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from threadpoolctl import ThreadpoolController


@functools.cache
def _libraries() -> list[Any]:
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _set_threads(counts: Sequence[int]) -> None:
    for library, count in zip(_libraries(), counts, strict=True):
        # Since threadpoolctl 3.8, the public setter of OpenBLAS obeys only the first thread that calls it.
        getattr(library, "_real_set_num_threads", library.set_num_threads)(count)


class _Users:
    """The limit is process-wide, so the first task sets it, and the last one lifts it."""

    lock = threading.Lock()
    count = 0
    before: Sequence[int] = ()


def _after_fork() -> None:
    if _Users.count:
        _set_threads(_Users.before)
    _Users.lock, _Users.count = threading.Lock(), 0


os.register_at_fork(after_in_child=_after_fork)


@contextmanager
def one_blas_thread(wanted: bool) -> Iterator[None]:
    """Limit BLAS inside the block, if that is ``wanted``."""
    if not wanted:
        yield
        return
    with _Users.lock:
        if not _Users.count:
            _Users.before = [library.num_threads for library in _libraries()]
            _set_threads([1] * len(_Users.before))
        _Users.count += 1
    try:
        yield
    finally:
        with _Users.lock:
            _Users.count -= 1
            if not _Users.count:
                _set_threads(_Users.before)
