"""``save`` and ``load``."""

import json
import os
from types import ModuleType
from typing import Any

from ...backends.moving import compute
from ...backends.registry import plain_like
from ...dispatch import named
from .nesting import Description, built

#: The newest version of the format. Every earlier one must go on loading.
VERSION = 1
_VERSION_KEY, _TREE_KEY = "portensor.version", "portensor.tree"


def _storage() -> ModuleType:
    try:
        from ...backends import storage
    except ImportError as error:
        raise ImportError(
            f"pt.io needs the safetensors extra: pip install 'portensor[safetensors]' ({error})"
        ) from error
    return storage


@named
def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Write nested arrays to a safetensors file, which torch and transformers can read too.

    The file is replaced in one step, so an interrupted save leaves the old one whole. An array's name in the
    file is its keys and indices, joined by dots. Dask arrays are computed, in one pass, and must fit in
    memory. The [guide](training.md#saving-and-loading) has the format.

    Parameters
    ----------
    path : str or path
        A symbolic link is followed. An existing file keeps its permissions.
    tree : arrays nested in dicts, lists and tuples
        Of any backends. It may also hold sparse matrices, quantized arrays, None, strings and Python numbers.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "run.safetensors")
    ...     pt.io.save(path, {"layers": [{"w": np.ones(2)}], "step": 7})
    ...     pt.io.load(path)
    {'layers': [{'w': array([1., 1.])}], 'step': 7}
    """
    from .replacing import replacing

    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path comes first, and must be a string or a path, got {type(path).__name__}")
    storage, description = _storage(), Description(tree)
    # transformers goes by "format" to tell how weights are laid out, and ours are laid out as torch's.
    metadata = {"format": "pt", _VERSION_KEY: str(VERSION), _TREE_KEY: json.dumps(description.root)}
    with replacing(path) as new:
        storage.write(new, compute(description.arrays), metadata, os.fspath(path))


def _check_version(path: str, version: str) -> None:
    if not version.isdecimal() or int(version) > VERSION:
        raise ValueError(
            f"{path} has version {version} of portensor's format, and this release reads up to version "
            f"{VERSION}; upgrade portensor"
        )


def _checked_description(path: str, text: str, stored: list[str]) -> Any:
    names: dict[str, str] = {}
    try:
        root = json.loads(text)
        built(root, lambda name, first, pairs: names.setdefault(name, first), checked=False)
        if strays := sorted({*names, *names.values()} ^ set(stored)):
            raise ValueError(f"it and the arrays disagree about {strays[0]!r}")
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{path} has a damaged description of its tree: {error}") from None
    return root


@named
def load(path: str | os.PathLike[str], *, like: Any = None) -> Any:
    """Read a safetensors file, as arrays of the library and the device of ``like``; by default, NumPy's.

    A file from `save` gives its tree back, and any other a flat dict by name. Dtypes are kept. Where the
    backend lacks float16 or bfloat16 they become float32, which is exact, and where it lacks 64-bit integers
    those that fit become 32-bit. A truncated or foreign file is a ``ValueError``. Nothing is unpickled.

    Examples
    --------
    >>> import pathlib, tempfile, torch
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "half.safetensors")
    ...     pt.io.save(path, [torch.tensor([1.5], dtype=torch.bfloat16)])
    ...     pt.io.load(path), pt.io.load(path, like=torch.empty(0))
    ([array([1.5], dtype=float32)], [tensor([1.5000], dtype=torch.bfloat16)])
    """
    storage, path, like = _storage(), os.fspath(path), plain_like(like)
    with storage.opened(path) as file:
        metadata, names = file.metadata() or {}, file.keys()
        if _VERSION_KEY not in metadata:
            return {name: storage.read(file, name, like) for name in names}
        _check_version(path, metadata[_VERSION_KEY])
        arrays: dict[str, Any] = {}

        def array(name: str, first: str, pairs: bool) -> Any:
            if first not in arrays:
                arrays[first] = storage.read(file, first, like, pairs)
            return arrays[first]

        return built(_checked_description(path, metadata.get(_TREE_KEY, ""), names), array)
