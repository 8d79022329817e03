"""Everything that differs between operating systems and processors."""

import ctypes
import functools
import math
import mmap
import os
import platform
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

ARM = platform.machine().lower() in ("aarch64", "arm64")
#: Where Linux shows a process's control groups, and their limits.
PROC_CGROUP, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _cgroup_files(controller: str, name: str) -> list[list[str]]:
    """Return the words of one file in this process's control group and in each above it, for v1 and v2."""
    found = []
    with suppress(OSError):
        for line in PROC_CGROUP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                # A container may see its own group as the root, while the path is still the host's.
                group = Path(path.lstrip("/"))
                for folder in (group, *group.parents):
                    with suppress(OSError):
                        found.append((CGROUP_ROOT / controllers / folder / name).read_text().split())
    return found


@functools.cache
def cpu_quota() -> int | None:
    """Return how many processors a container may keep busy, if it has a limit."""
    v1 = zip(*[_cgroup_files("cpu", f"cpu.cfs_{each}_us") for each in ("quota", "period")], strict=False)
    limits = [*_cgroup_files("cpu", "cpu.max"), *[quota + period for quota, period in v1]]
    counts = [math.ceil(int(quota) / int(period)) for quota, period in limits if quota.isdecimal()]
    return min(counts, default=None)


def processors() -> int:
    """Return how many processors this thread may use."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(count, cpu_quota() or count)


def memory_bytes() -> int:
    """Return the memory of this machine, or of its container."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX, which starts with its own size
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[1])
    files = _cgroup_files("memory", "memory.max") + _cgroup_files("memory", "memory.limit_in_bytes")
    limits = [int(limit) for (limit,) in files if limit.isdecimal()]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])


def at_fork(**hooks: Callable[[], object]) -> None:
    """Call ``os.register_at_fork``, on the systems that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def native_symbols() -> dict[str, int]:
    """Return the addresses of the system's functions that generated code calls, by the names that it uses."""
    if sys.platform == "win32":
        library = ctypes.CDLL("ucrtbase")
        # LLVM calls __chkstk to touch each page of a large stack frame.
        special = {"portensor_yield": ctypes.windll.kernel32.SwitchToThread}
        special["__chkstk"] = ctypes.windll.ntdll["__chkstk"]
    else:
        library = ctypes.CDLL(None)
        special = {"portensor_yield": library.sched_yield}
    functions = special | {f"portensor_{name}": library[name] for name in ("malloc", "free")}
    return {name: ctypes.cast(each, ctypes.c_void_p).value or 0 for name, each in functions.items()}


def ask_for_huge_pages(address: int, size: int) -> None:
    """Advise the kernel to back some memory with huge pages, where it takes such advice."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        skip = -address % mmap.PAGESIZE
        ctypes.pythonapi.madvise(
            ctypes.c_void_p(address + skip), ctypes.c_size_t(size - skip), mmap.MADV_HUGEPAGE
        )


def make_staging_folder(path: Path) -> None:
    """Make a folder for files that will be moved out of it."""
    # On Windows the files of a private folder would stay private after the move.
    path.mkdir(0o777 if sys.platform == "win32" else 0o700)


def claim(path: Path) -> BinaryIO:
    """Create a file that `remove_unclaimed` leaves alone until it is closed, or this process dies."""
    file = open(path, "xb")  # noqa: SIM115
    if sys.platform != "win32":  # Windows removes no file that is open.
        import fcntl

        with suppress(OSError):  # On a file system without locks, nothing is removed either.
            fcntl.flock(file, fcntl.LOCK_EX)
    return file


def remove_unclaimed(path: Path) -> None:
    """Remove a file that `claim` made, or raise ``OSError`` if it is still claimed."""
    if sys.platform == "win32":
        path.unlink()
    else:
        import fcntl

        with open(path, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()


def copy_permissions(source: Path, file: BinaryIO) -> None:
    """Give an open file the mode and the owner of another, as far as this user may."""
    if sys.platform != "win32":  # There a file takes its permissions from its folder.
        wanted = source.stat()
        with suppress(OSError):
            os.fchmod(file.fileno(), stat.S_IMODE(wanted.st_mode))
            os.fchown(file.fileno(), -1, wanted.st_gid)
            os.fchown(file.fileno(), wanted.st_uid, -1)
