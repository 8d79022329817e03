"""Arrays of any backend, to and from safetensors files. Importing this needs the safetensors extra."""

import json
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import ml_dtypes  # noqa: F401  (It gives NumPy a bfloat16, which safetensors asks for by name.)
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ..base.dtypes import HALVES, integer_range
from .base import Backend
from .registry import backend_of

#: The format's codes for the dtypes that we have.
_READABLE = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
}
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


@contextmanager
def opened(path: str) -> Iterator[Any]:
    """Open a file, or raise a ``ValueError`` that says what it is instead."""
    with open(path, "rb") as file:  # whose errors name a missing file or a folder properly
        start = file.read(32)
    try:
        # Mapped pages would count twice towards memory, and crash the process if the file shrank.
        with safe_open(path, "np", backend="pread") as stored:
            yield stored
    except SafetensorError as error:
        raise ValueError(f"{path} {_diagnosis(start, error)}") from None


def _held_as(x: Any, target: Backend, like: Any) -> str:
    """Return the dtype in which a backend gets these values. It never changes one."""
    dtype: str = x.dtype.name
    if dtype in HALVES and dtype not in target.dtypes:
        return "float32"
    if dtype in ("int64", "uint64") and target.default_dtype("i", like) == "int32":
        low, high = integer_range(narrow := dtype.replace("64", "32"))
        return narrow if low <= int(x.min(initial=0)) and int(x.max(initial=0)) <= high else dtype
    return dtype


def types_of(file: Any) -> Types:
    """Return what the header of an open file says of its arrays."""
    slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
    return {name: (_READABLE.get(x.get_dtype()), tuple(x.get_shape())) for name, x in slices.items()}


def check_header(path: str, metadata: Mapping[str, str], description: str, types: Types) -> None:
    """Raise if a file has a checksum, and it is not the one that `write` would give it."""
    if _CHECKSUM_KEY in metadata and metadata[_CHECKSUM_KEY] != _checksum(description, types):
        raise ValueError(
            f"{path} is damaged: its description, or the dtype or shape of an array, does not match its "
            f"checksum. If they were changed on purpose, remove {_CHECKSUM_KEY} from its metadata"
        )


def read(file: Any, path: str, name: str, pairs: bool = False) -> Any:
    """Return one array of an open file, as NumPy's."""
    if (code := file.get_slice(name).get_dtype()) not in _READABLE:
        raise TypeError(f"{name!r} has dtype {code}, which portensor lacks; it reads {', '.join(_READABLE)}")
    try:
        x = file.get_tensor(name)
    except (ValueError, OverflowError, TypeError) as error:  # The format allows shapes that NumPy does not.
        raise ValueError(
            f"{path} is damaged: {name!r} has a shape that no array can have ({error})"
        ) from None
    return x.view(np.complex128).reshape(x.shape[:-1]) if pairs else x


def placed(x: Any, name: str, like: Any) -> Any:
    """Return an array from `read` beside ``like``."""
    target = backend_of(like)
    x = x.astype(_held_as(x, target, like), copy=False)
    try:
        target.arithmetic_dtype(x.dtype.name)  # which raises if the backend would narrow it
    except TypeError as error:
        raise TypeError(f"{name!r} is {x.dtype.name}: {error}") from None
    return target.receive(x, backend_of(x), like)
