"""How much a Dask graph may keep in memory."""

import functools
from typing import Any

import dask
from dask.base import get_scheduler
from dask.system import CPU_COUNT
from dask.utils import format_bytes, parse_bytes

from ...base import system

_parsed = functools.lru_cache(parse_bytes)


def held_bytes() -> int:
    """Return the size up to which an array is held between passes, rather than read again."""
    return int(_parsed(dask.config.get("portensor.hold", "64 MiB")))


def chunk_bytes() -> int:
    """Return the size of a new chunk, unless the operands' chunks are larger."""
    return int(_parsed(dask.config.get("portensor.chunk-size", "32 MiB")))


def memory_bytes() -> int:
    """Return the memory of this machine, or of its container."""
    return int(_parsed(dask.config.get("portensor.memory", None) or system.memory_bytes()))


def local_threads() -> int:
    """Return how many tasks a local scheduler runs at once."""
    return int(dask.config.get("num_workers", None) or CPU_COUNT)


def waiting_bytes(chunk: float, threads: int) -> int:
    """Return how much a local scheduler may keep between tasks before it spills, given the largest chunk."""
    return int(2 * held_bytes() + 3 * threads * chunk)


def cluster() -> Any:
    """Return the ``dask.distributed`` client that computes by default, which can spill, or None."""
    client = getattr(get_scheduler(), "__self__", None)
    return client if hasattr(client, "scheduler_info") else None


def check_fits(name: str, peak: float) -> None:
    """Refuse work that must hold all its data, where a local scheduler would run out of memory."""
    if peak > held_bytes() and cluster() is None and peak > (memory := memory_bytes()):
        raise MemoryError(
            f"{name} along a chunked axis would peak at about {format_bytes(int(peak))}, but there is "
            f"{format_bytes(memory)} of memory; start a dask.distributed Client, which can spill to disk"
        )
