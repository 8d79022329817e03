"""Arrays of any backend, to and from safetensors files. Importing this needs the safetensors extra."""

import io
import json
import os
import sys
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ..base.dtypes import HALVES, KIND, integer_range
from .numpy_dtypes import Dtypes, is_bfloat16, ml_dtype
from .registry import backend_of
from .stored_dtypes import CODES, FLOAT8, RAW, cast_into

#: The most elements that are read at once, where they are cast on the way.
_PIECE = 1 << 17
_CHECKSUM_KEY = "portensor.checksum"
#: The dtype, or None for one that we lack, and the shape of each stored array.
Types = dict[str, tuple[str | None, tuple[int, ...]]]
_FROM_TORCH = "portensor unpickles nothing; if you trust the file, read it with torch.load and save it again"
#: How the files that are most often taken for safetensors begin.
_OTHER_FORMATS = {
    b"PK\x03\x04": f"it is a zip archive: an .npz file, or a pickle from torch.save. {_FROM_TORCH}",
    **{bytes([0x80, v]): f"it is a pickle, perhaps from torch.save. {_FROM_TORCH}" for v in (2, 3, 4, 5)},
    b"\x93NUMPY": "it is an .npy file; read it with numpy.load",
    b"version https://git-lfs": "it is a Git LFS pointer; fetch the file itself with git lfs pull",
}


def _on_host(x: Any) -> Any:
    """Return a contiguous NumPy array, on the same memory if it can be. safetensors ignores strides."""
    backend = backend_of(x)
    x = np.asarray(
        backend.to_host(backend.adopt(np.asarray(x) if isinstance(x, np.generic) else x)), order="C"
    )
    return x.reshape(-1).view(np.float64).reshape(*x.shape, 2) if x.dtype == np.complex128 else x


def _checksum(description: str, types: Types) -> str:
    return f"{zlib.crc32(json.dumps([description, sorted(types.items())]).encode()):08x}"


def write(
    path: os.PathLike[str], arrays: Mapping[str, Any], metadata: dict[str, str], description: str, label: str
) -> None:
    """Write concrete arrays. complex128, which the format lacks, is stored as pairs of float64."""
    distinct = {id(x): x for x in arrays.values()}
    on_host = {key: _on_host(x) for key, x in distinct.items()}
    stored = {name: on_host[id(x)] for name, x in arrays.items()}
    checksum = _checksum(description, {name: (x.dtype.name, x.shape) for name, x in stored.items()})
    try:
        save_file(stored, path, metadata | {_CHECKSUM_KEY: checksum})
    except SafetensorError as error:
        raise OSError(f"could not write {label}: {error}") from None


def _diagnosis(start: bytes, error: Exception) -> str:
    if not start:
        return "is empty"
    if start[7:9] == b"\0{" or len(start) < 9:  # The header's length, and then JSON.
        return f"is truncated or damaged ({error})"
    known = [text for magic, text in _OTHER_FORMATS.items() if start.startswith(magic)]
    return f"is not a safetensors file: {known[0] if known else f'it begins with {start!r}'}"


class File:
    """An open file whose header is sound. Its arrays are read, not mapped.

    Mapped pages would count twice towards memory, and crash the process if the file shrank.
    """

    def __init__(self, path: str, stream: io.BufferedReader) -> None:
        self.path, self._stream = path, stream
        stream.seek(0)
        size = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(size))
        self.metadata: dict[str, str] = header.pop("__metadata__", None) or {}
        self._codes = {name: entry["dtype"] for name, entry in header.items()}
        self._starts = {name: 8 + size + entry["data_offsets"][0] for name, entry in header.items()}
        self.types: Types = {
            name: (CODES.get(self._codes[name]), tuple(header[name]["shape"])) for name in sorted(header)
        }

    def check_header(self, description: str) -> None:
        """Raise if the file has a checksum, and it is not the one that `write` would give it."""
        if self.metadata.get(_CHECKSUM_KEY) not in (None, _checksum(description, self.types)):
            raise ValueError(
                f"{self.path} is damaged: its description, or the dtype or shape of an array, does not match "
                f"its checksum. If they were changed on purpose, remove {_CHECKSUM_KEY} from its metadata"
            )

    def _fill(self, x: Any, name: str) -> Any:
        if self._stream.readinto(x.view(np.uint8)) != x.nbytes:
            raise ValueError(f"{self.path} was truncated while {name!r} was being read")
        return x if sys.byteorder == "little" else x.byteswap(inplace=True)

    def _read(self, name: str, stored: str, dtype: str) -> Any:
        """Return an array as NumPy's, or as its bits if NumPy lacks the dtype."""
        try:
            x = np.empty(self.types[name][1], RAW.get(dtype, dtype))
        except (ValueError, OverflowError) as error:  # The format allows shapes that NumPy does not.
            raise ValueError(
                f"{self.path} is damaged: {name!r} has a shape that no array can have ({error})"
            ) from None
        self._stream.seek(self._starts[name])
        flat = x.reshape(-1)
        if dtype == stored:
            self._fill(flat, name)
            return x
        flat = flat.view(ml_dtype(dtype)) if dtype in RAW else flat
        buffer = np.empty(min(flat.size, _PIECE), RAW.get(stored, stored))
        for start in range(0, flat.size, _PIECE):
            piece = flat[start : start + _PIECE]
            cast_into(piece, self._fill(buffer[: piece.size], name), stored)
        return x

    def array(self, name: str, pairs: bool, like: Any, dtype: str | None) -> Any:
        """Return an array beside ``like``. ``dtype`` is for floats: a name, ``"stored"``, or the default."""
        if (stored := self.types[name][0]) is None:
            raise TypeError(
                f"{name!r} has dtype {self._codes[name]}, which portensor lacks; it reads {', '.join(CODES)}"
            )
        target = backend_of(like)
        held = stored if pairs else _float_held_as(stored, dtype, like)
        try:
            x = self._read(name, stored, held)
            x = x.view(np.complex128).reshape(x.shape[:-1]) if pairs else x
            if held in ("int64", "uint64") and target.default_dtype("i", like) == "int32":
                x = _narrowed(x)
            held = held if held in RAW else x.dtype.name
            if held not in FLOAT8 and held not in target.dtypes and not isinstance(target.dtypes, Dtypes):
                raise TypeError(f"{target.name} has no {held}")
            if held in RAW:
                return target.receive_bits(x, held, like)
            target.arithmetic_dtype(held)  # which raises if the backend would narrow it
        except TypeError as error:
            raise TypeError(f"{name!r} is {'complex128' if pairs else stored}: {error}") from None
        return target.receive(x, backend_of(x), like)


@contextmanager
def opened(path: str) -> Iterator[File]:
    """Open a file, or raise a ``ValueError`` that says what it is instead."""
    while True:
        with open(path, "rb") as stream:  # whose errors name a missing file or a folder properly
            start = stream.read(32)
            try:
                with safe_open(path, "np", backend="pread"):  # which checks the header against the file
                    if not os.path.samestat(os.fstat(stream.fileno()), os.stat(path)):
                        continue  # A save has just replaced it, so the file that was checked may be another.
                file = File(path, stream)
            except (SafetensorError, TypeError, ValueError) as error:
                raise ValueError(f"{path} {_diagnosis(start, error)}") from None
            yield file
            return


def _float_held_as(stored: str, dtype: str | None, like: Any) -> str:
    """Return the dtype in which a backend gets a stored float. The default changes no value."""
    if dtype == "stored" or (stored not in FLOAT8 and KIND[stored] != "f"):
        return stored
    if dtype is not None:
        return dtype
    dtypes = backend_of(like).dtypes
    if stored == "bfloat16" and isinstance(dtypes, Dtypes):  # NumPy's own functions do badly with it.
        return stored if is_bfloat16(like.dtype) else "float32"
    return "float32" if stored in FLOAT8 or (stored in HALVES and stored not in dtypes) else stored


def _narrowed(x: Any) -> Any:
    """Return 64-bit integers as 32-bit ones, if they fit."""
    low, high = integer_range(narrow := x.dtype.name.replace("64", "32"))
    return x.astype(narrow) if low <= int(x.min(initial=0)) and int(x.max(initial=0)) <= high else x
