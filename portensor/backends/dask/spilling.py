"""A cache for Dask's local schedulers that moves to disk what would not fit in memory."""

import os
import pickle
import tempfile
from collections.abc import Iterator, MutableMapping
from pathlib import Path
from typing import IO, Any

import dask
import numpy as np


class SpillingCache(MutableMapping[Any, Any]):
    """Holds the newest NumPy chunks up to a limit. The others go to a file that goes with the process."""

    def __init__(self, limit: int) -> None:
        self.limit, self.size = limit, 0
        self.values_by_key: dict[Any, Any] = {}
        #: The sizes of the chunks in memory, oldest first, and where each of the others is in the file.
        self.held: dict[Any, int] = {}
        self.spilled: dict[Any, int] = {}
        self.file: IO[bytes] | None = None

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pop(key, None)
        self.values_by_key[key] = value
        if type(value) is np.ndarray and not value.dtype.hasobject and 0 not in value.strides:
            self.held[key] = value.nbytes
            self.size += value.nbytes
        while self.size > self.limit and len(self.held) > 1:
            self._spill(next(iter(self.held)))

    def _spill(self, key: Any) -> None:
        if self.file is None:
            if folder := dask.config.get("temporary-directory", None):
                Path(folder).mkdir(parents=True, exist_ok=True)
            self.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.spilled[key] = self.file.seek(0, os.SEEK_END)
        pickle.dump(self.values_by_key[key], self.file, protocol=5)
        self.values_by_key[key] = None
        self.size -= self.held.pop(key)

    def __getitem__(self, key: Any) -> Any:
        if self.file is None or key not in self.spilled:
            return self.values_by_key[key]
        self.file.seek(self.spilled[key])
        return pickle.load(self.file)

    def __delitem__(self, key: Any) -> None:
        del self.values_by_key[key]
        self.spilled.pop(key, None)
        self.size -= self.held.pop(key, 0)

    def __contains__(self, key: Any) -> bool:
        return key in self.values_by_key

    def __iter__(self) -> Iterator[Any]:
        return iter(self.values_by_key)

    def __len__(self) -> int:
        return len(self.values_by_key)

    def close(self) -> None:
        """Give the disk space back."""
        if self.file is not None:
            self.file.close()
