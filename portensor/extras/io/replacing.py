"""Replaces a file in one step, so that a reader finds the old one or the new one, whole."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...base import system

_PREFIX, _CLAIM = ".portensor-saving-", "lock"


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
    """Remove the staging folders that killed processes left. A live one claims its own before it writes."""
    for staging in folder.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            names = [] if staging.is_symlink() else os.listdir(staging)
            if _CLAIM in names:
                system.remove_unclaimed(staging / _CLAIM)
            for name in names:
                if name != _CLAIM:
                    (staging / name).unlink()
            staging.rmdir()


@contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    """Give a new folder that no sweep removes. One can until it is claimed, and then another is made."""
    while True:
        staging = folder / f"{_PREFIX}{uuid.uuid4().hex}"
        system.make_staging_folder(staging)
        try:
            try:
                claim = system.claim(staging / _CLAIM)
            except FileNotFoundError:
                continue
            with claim:
                if (staging / _CLAIM).exists():
                    yield staging
                    return
        finally:
            shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give a path to write. If the block ends well, that file replaces ``path``, or a link's target."""
    if not os.path.basename(path):  # The real path would lose the last slash, and name a file.
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
    target = Path(os.path.realpath(path))
    _check_writable(target)
    _sweep(target.parent)
    with _staging(target.parent) as staging:
        new = staging / "new"
        yield new
        with open(new, "r+b") as file:
            # safetensors makes its files private. The claim has the permissions of any new file.
            system.copy_permissions(target if target.exists() else staging / _CLAIM, file)
            os.fsync(file.fileno())
        os.replace(new, target)
