"""The OpenMP threads of a library, on which our kernels can run.

Those threads spin for some milliseconds after each of the library's own operations. Threads of ours would
have to fight them for the processors.
"""

import ctypes
import os
from collections.abc import Callable

from ..base import system
from ..base.cache import cached_property

_SOFT_PAUSE = 1
# OpenMP hangs in a child that was forked while it had threads.
_IMPORTED_BY = os.getpid()
# Native code holds their addresses, so none is freed, even if two threads made one at once.
_TABLES: list[object] = []


class OpenMp:
    """The runtime that a shared object is linked to."""

    def __init__(self, path: str, threads: Callable[[], int]) -> None:
        self.library, self.threads = ctypes.CDLL(path), threads

    @cached_property
    def _table(self) -> "ctypes.Array[ctypes.c_void_p] | None":
        names = ("GOMP_parallel", "omp_get_thread_num")
        if not all(hasattr(self.library, name) for name in (*names, "omp_pause_resource_all")):
            return None
        # Threads that only we started must not make the library hang in a child.
        system.at_fork(before=lambda: self.library.omp_pause_resource_all(_SOFT_PAUSE))
        table = (ctypes.c_void_p * 2)(*[ctypes.cast(self.library[name], ctypes.c_void_p) for name in names])
        _TABLES.append(table)
        return table

    def entry(self) -> int:
        """Return the address of two function pointers, or 0 if there are none to use.

        The first function runs a team, and the second gives a thread its number in the team.
        """
        table = self._table if os.getpid() == _IMPORTED_BY else None
        return 0 if table is None else ctypes.addressof(table)
