"""``save`` and ``load``."""

import json
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from ...backends.conversion import compute
from ...backends.registry import plain_like
from ...base.dtypes import KIND
from ...dispatch import named
from .checkpoints import chosen, is_index, located, sharded
from .contents import TREE_KEY, VERSION_KEY, Contents, flat_tree
from .nesting import Description, Mismatch, is_branch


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
    tree : arrays nested in dicts, lists, tuples and dataclasses
        Of any backends. It may also hold sparse matrices, quantized arrays, None, strings and Python numbers.
        A dataclass is stored as a dict of its fields, without the static ones. `load` can restore its class.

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
    storage = _storage()
    try:
        description = Description(tree)
        text = json.dumps(description.root)
    except RecursionError:
        raise ValueError("tree is nested too deeply to be stored") from None
    # transformers goes by "format" to tell how weights are laid out, and ours are laid out as torch's.
    metadata = {"format": "pt", VERSION_KEY: str(description.version), TREE_KEY: text}
    with replacing(path) as new:
        storage.write(new, compute(description.arrays), metadata, text, os.fspath(path))


@named
def load(
    path: str | os.PathLike[str],
    *,
    like: Any = None,
    names: Iterable[str] | Callable[[str], bool] | None = None,
    dtype: Any = None,
) -> Any:
    """Read safetensors files, as arrays of the library and the device of ``like``; by default, NumPy's.

    A file from `save` gives its tree back, and any other checkpoint a flat dict by name. By default no value
    changes: float8 becomes float32, as do float16 and bfloat16 where the backend lacks them, and where it
    lacks 64-bit integers those that fit become 32-bit. On NumPy and Dask, bfloat16 is kept only beside a
    ``like`` of that dtype. A damaged or foreign file is a ``ValueError``. Nothing is unpickled.

    Parameters
    ----------
    path : str or path
        A file, a JSON index of shards, or a folder that holds either. Shards must lie in the index's folder.
    like : array, or arrays nested in dicts, lists, tuples and dataclasses, optional
        A tree must be nested as the file is, and gives the result its classes and static fields. What was
        saved in the place of each leaf goes to that leaf's library and device, or if the leaf is no array, to
        those of the tree's first array. Values, shapes and dtypes are the file's.
    names : iterable of str, or function, optional
        Read only the arrays with these names in the file, or those for whose name the function is true. The
        result is then always a flat dict.
    dtype : "stored" or floating dtype, optional
        ``"stored"`` keeps bfloat16 and float8 as they are, which on NumPy needs ml_dtypes. With a dtype, all
        real floats are cast to it as they are read.

    Examples
    --------
    >>> import pathlib, tempfile, torch
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "half.safetensors")
    ...     pt.io.save(path, [torch.tensor([1.5], dtype=torch.bfloat16)])
    ...     pt.io.load(path), pt.io.load(path, like=torch.empty(0))
    ...     pt.io.load(folder, names=["0"], dtype="stored")["0"].dtype.name
    ([array([1.5], dtype=float32)], [tensor([1.5000], dtype=torch.bfloat16)])
    'bfloat16'
    """
    storage, path = _storage(), located(os.fsdecode(path))
    like, dtype = like if is_branch(like) else plain_like(like), _float_name(dtype)
    try:
        with ExitStack() as stack:

            def opened(path: str) -> Contents:
                return Contents(stack.enter_context(storage.opened(path)))

            if not is_index(path):
                contents = opened(path)
                if names is None:
                    return contents.tree(like, dtype)
                homes = dict.fromkeys(chosen(names, contents.file.types, path), contents)
            else:
                homes = sharded(path, names, opened)
            return flat_tree(homes, like, dtype)
    except Mismatch as error:
        raise ValueError(f"{path} is not nested as like is: {error}") from None


def _float_name(dtype: Any) -> str | None:
    """Check ``load``'s dtype, which may be a name or any library's, and return its name."""
    if dtype is None:
        return None
    name = str(getattr(dtype, "__name__", dtype)).rpartition(".")[2]
    name = "float64" if dtype is float else name
    if name != "stored" and KIND.get(name) != "f":
        raise TypeError(f'dtype must be "stored", bfloat16, float16, float32 or float64, got {dtype!r}')
    return name
