"""Replaces a file in one step, so that a reader finds the old one or the new one, whole."""

import errno
import fcntl
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = ".portensor-saving-"


def _check_writable(target: Path) -> None:
    """Refuse what ``open`` would, and devices, since a rename would simply replace them."""
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such directory", str(target.parent))
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(target))
    if target.exists() and not target.is_file():
        raise OSError(errno.EINVAL, "Not a regular file", str(target))
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(target))


def _sweep(folder: Path) -> None:
    """Remove what killed processes left. A live one takes its lock before it writes anything else."""
    for staging in folder.glob(f"{_PREFIX}*"):
        with suppress(OSError), open(staging / "lock", "r+b") as lock:
            if len(os.listdir(staging)) > 1:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(staging)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give a path to write. If the block ends well, that file replaces ``path``, or a link's target."""
    if not os.path.basename(path):  # The real path would lose the last slash, and name a file.
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
    target = Path(os.path.realpath(path))
    _check_writable(target)
    _sweep(target.parent)
    with (
        tempfile.TemporaryDirectory(prefix=_PREFIX, dir=target.parent) as staging,
        open(Path(staging, "lock"), "wb") as lock,
    ):
        with suppress(OSError):  # Where there are no locks, nothing is swept either.
            fcntl.flock(lock, fcntl.LOCK_EX)
        new = Path(staging, "new")
        yield new
        # safetensors makes its files private. The lock has the permissions of any new file.
        wanted = os.stat(target if target.exists() else lock.name)
        with open(new, "r+b") as file:
            with suppress(OSError):  # Not every user may, and not every file system can.
                os.fchmod(file.fileno(), stat.S_IMODE(wanted.st_mode))
                os.fchown(file.fileno(), -1, wanted.st_gid)
                os.fchown(file.fileno(), wanted.st_uid, -1)
            os.fsync(file.fileno())
        os.replace(new, target)
