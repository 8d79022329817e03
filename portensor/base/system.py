"""Everything that differs between operating systems and processors."""

import ctypes
import functools
import math
import mmap
import os
import platform
import stat
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

ARM = platform.machine().lower() in ("aarch64", "arm64")
#: Whether kernels can use streaming stores, which takes x86, and `is_resident` to tell when they pay.
STREAMS = sys.platform == "linux" and platform.machine().lower() in ("x86_64", "amd64")
#: Where Linux shows a process's control groups, and their limits.
PROC_CGROUP, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
MEMINFO = Path("/proc/meminfo")


def _cgroup_folders(controller: str) -> list[Path]:
    """Return the folders of this process's control group and of each above it, for v1 and v2."""
    found = []
    with suppress(OSError):
        for line in PROC_CGROUP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                # A container may see its own group as the root, while the path is still the host's.
                group = Path(path.lstrip("/"))
                found += [CGROUP_ROOT / controllers / folder for folder in (group, *group.parents)]
    return found


def _words(path: Path) -> list[str]:
    """Return the words of one of the kernel's short files, or none if it cannot be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(4096).decode().split()
    except OSError:
        return []


def _cgroup_files(controller: str, name: str) -> list[list[str]]:
    """Return the words of one file in each of those folders that has it."""
    return [words for folder in _cgroup_folders(controller) if (words := _words(folder / name))]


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


@functools.cache
def _current_processor() -> Callable[[], int] | None:
    return getattr(ctypes.PyDLL(None), "sched_getcpu", None) if sys.platform == "linux" else None


def keep_away(threads: Iterable[int]) -> None:
    """Let some threads, by their native ids, run on any of this thread's processors but the one it is on.

    In a virtual machine Linux often wakes a thread beside its waker, and leaves it there for tens of
    milliseconds while another processor is idle.
    """
    if (current := _current_processor()) and (others := os.sched_getaffinity(0) - {current()}):
        with suppress(OSError):  # A sandbox may refuse.
            for thread in threads:
                os.sched_setaffinity(thread, others)


def memory_bytes() -> int:
    """Return the memory of this machine, or of its container."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX, which starts with its own size
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[1])
    files = _cgroup_files("memory", "memory.max") + _cgroup_files("memory", "memory.limit_in_bytes")
    limits = [int(limit) for (limit,) in files if limit.isdecimal()]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])


def _entry(path: Path, name: str) -> int | None:
    """Return the number that follows a name in a file."""
    words = _words(path)
    return int(words[words.index(name) + 1]) if name in words[:-1] else None


@functools.cache
def _memory_groups() -> list[tuple[int, Path, Path, str]]:
    """For each control group that limits memory: the limit, and where its usage and its idle cache are."""
    return [
        (int(words[0]), folder / usage, folder / "memory.stat", cache)
        for folder in _cgroup_folders("memory")
        for limit, usage, cache in [
            ("memory.max", "memory.current", "inactive_file"),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ]
        if (words := _words(folder / limit)) and words[0].isdecimal() and int(words[0]) < 1 << 60
    ]


def available_bytes() -> float:
    """Return how much more memory the machine and the container can give, or infinity if neither says."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[2])
    found = [math.inf if (kib := _entry(MEMINFO, "MemAvailable:")) is None else kib << 10]
    for limit, usage, statistics, cache in _memory_groups():
        found += [limit - int(used) + (_entry(statistics, cache) or 0) for used in _words(usage)]
    return min(found)


@functools.cache
def cache_bytes() -> int:
    """Return the size of the last-level cache, or a usual size where the system does not say."""
    files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    sizes = [word.removesuffix("K") for file in files for word in _words(file)]
    return max([int(size) << 10 for size in sizes if size.isdecimal()], default=1 << 25)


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


def is_resident(address: int) -> bool:
    """Whether the page at an address is known to be in memory, so that writing to it will not fault."""
    if sys.platform != "linux":
        return False
    page, found = ctypes.c_void_p(address & -mmap.PAGESIZE), ctypes.c_uint8()
    return not ctypes.pythonapi.mincore(page, ctypes.c_size_t(1), ctypes.byref(found)) and bool(
        found.value & 1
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
