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


class OpenMp:
    """The runtime that a shared object is linked to."""

    def __init__(self, path: str, threads: Callable[[], int]) -> None:
        self.library, self.threads = ctypes.CDLL(path), threads

    @cached_property
    def _address(self) -> int:
        if not all(hasattr(self.library, name) for name in ("GOMP_parallel", "omp_pause_resource_all")):
            return 0
        # Threads that only we started must not make the library hang in a child.
        system.at_fork(before=lambda: self.library.omp_pause_resource_all(_SOFT_PAUSE))
        return ctypes.cast(self.library.GOMP_parallel, ctypes.c_void_p).value or 0

    def entry(self) -> int:
        """Return the address of the function that runs a team, or 0 if there is none to use."""
        return self._address if os.getpid() == _IMPORTED_BY else 0
