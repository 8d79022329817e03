"""Temporary directories, which go with their graph, or after a kill are swept by the next process.

A process keeps its directories in one folder, and holds a lock on a file beside that. The system releases the
lock however the process ends. So a folder whose lock can be taken has no owner, as long as both processes use
the same kernel: a file system that several hosts share need not share its locks.
"""

import hashlib
import os
import re
import shutil
import socket
import stat
import tempfile
import time
import uuid
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import dask
import locket

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_LOCK = re.compile(r"portensor-(?P<host>[0-9a-f]{12})-(?P<kernel>[0-9a-f]{12})-[0-9a-f]{32}\.lock")


def _machine() -> tuple[str, str]:
    """Return names for this host and for its running kernel, which all its containers share."""
    host = kernel = socket.gethostname()
    with suppress(OSError):
        kernel = _BOOT_ID.read_text()
    first, second = (hashlib.sha256(os.fsencode(each)).hexdigest()[:12] for each in (host, kernel))
    return first, second


def _is_ours(lock: Path) -> bool:
    """Whether a file is the lock of one of this user's folders, and would show here if it were held."""
    if (name := _LOCK.fullmatch(lock.name)) is None:
        return False
    status, (host, kernel) = lock.lstat(), _machine()
    if not stat.S_ISREG(status.st_mode) or (hasattr(os, "geteuid") and status.st_uid != os.geteuid()):
        return False
    before_boot = status.st_mtime < time.time() - time.monotonic()
    return name["kernel"] == kernel or (name["host"] == host and before_boot)


def _remove(lock: Path, held: Any, owner: int) -> None:
    if os.getpid() == owner:  # A forked child would release its parent's lock.
        shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
        with suppress(OSError):
            held.release()  # Windows removes no file that is open.
            if not lock.with_suffix("").exists():
                lock.unlink()


def sweep(root: Path) -> None:
    """Remove the folders that killed processes left in ``root``."""
    for lock in list(root.glob("portensor-*.lock")):
        with suppress(OSError, locket.LockError):
            # A folder is made once its lock is held, so a lock with none may be about to be taken.
            if _is_ours(lock) and lock.with_suffix("").is_dir():
                (held := locket.lock_file(str(lock), timeout=0, retry_period=0)).acquire()
                _remove(lock, held, os.getpid())


class _Folder:
    """This process's folder in one root."""

    def __init__(self, root: Path) -> None:
        self.path = root / "-".join(["portensor", *_machine(), uuid.uuid4().hex])
        lock = self.path.with_suffix(".lock")
        root.mkdir(parents=True, exist_ok=True)
        try:
            (held := locket.lock_file(str(lock))).acquire()
        except OSError:  # This file system has no locks, so the folder is never swept.
            lock.unlink(missing_ok=True)
        else:
            weakref.finalize(self, _remove, lock, held, os.getpid())
        self.path.mkdir(mode=0o700)
        weakref.finalize(self, _remove_directory, self.path, os.getpid())
        sweep(root)


def _remove_directory(path: Path, owner: int, *kept_alive: Any) -> None:
    if os.getpid() == owner:
        shutil.rmtree(path, ignore_errors=True)


_folders: weakref.WeakValueDictionary[tuple[Path, int], _Folder] = weakref.WeakValueDictionary()


class Scratch:
    """A directory, which is made when it is first used. Only the original removes it, not its copies."""

    def __init__(self) -> None:
        root = Path(dask.config.get("temporary-directory", None) or tempfile.gettempdir()).absolute()
        folder = _folders.get(key := (root, os.getpid())) or _folders.setdefault(key, _Folder(root))
        self.path = folder.path / uuid.uuid4().hex
        weakref.finalize(self, _remove_directory, self.path, os.getpid(), folder)

    def __dask_tokenize__(self) -> str:
        return str(self.path)
