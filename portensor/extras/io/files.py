"""``save`` and ``load``."""

import functools
import json
import os
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ...backends import backend_of
from ...backends.conversion import compute
from ...backends.registry import is_array_or_tracer, plain_like
from ...base.trees import flattened
from ...dispatch import named
from .nesting import Damage, Description, Mismatch, built, is_branch, nested_as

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
    metadata = {"format": "pt", _VERSION_KEY: str(VERSION), _TREE_KEY: text}
    with replacing(path) as new:
        storage.write(new, compute(description.arrays), metadata, text, os.fspath(path))


def _check_metadata(path: str, metadata: dict[str, str]) -> None:
    version = metadata.get(_VERSION_KEY)
    if version is None or not re.fullmatch("[1-9][0-9]{0,8}", version):
        raise ValueError(f"{path} has damaged metadata: {_VERSION_KEY} must be a number, got {version!r:.40}")
    if int(version) > VERSION:
        raise ValueError(
            f"{path} has version {version} of portensor's format, and this release reads up to version "
            f"{VERSION}; upgrade portensor"
        )
    if _TREE_KEY not in metadata:
        raise ValueError(f"{path} has damaged metadata: {_TREE_KEY} is missing")


def _checked_description(text: str, types: dict[str, Any]) -> Any:
    """Return the root of a description, if it is well formed and fits the stored arrays."""
    uses: list[tuple[str, str, bool]] = []
    try:
        root = json.loads(text)
        built(root, lambda *use: uses.append(use), checked=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise Damage(str(error)) from None
    if strays := sorted({name for use in uses for name in use[:2]} ^ types.keys()):
        raise Damage(f"it and the arrays disagree about {strays[0]!r}")
    seen: dict[str, tuple[str, bool]] = {}
    for name, first, pairs in uses:
        dtype, shape = types[name]
        if name in seen:
            raise Damage(f"it names {name!r} twice")
        if dtype is None:
            raise Damage(f"{name!r} has a dtype that portensor never stores")
        if pairs and (dtype, shape[-1:]) != ("float64", (2,)):
            raise Damage(f"{name!r} should be pairs of float64, but is {shape} of {dtype}")
        seen[name] = first, pairs
        if seen.get(first) != (first, pairs) or types[first] != types[name]:
            raise Damage(f"{name!r} cannot be the same array as {first!r}")
    return root


def _builder(read: Callable[[str, bool], Any], like: Any) -> Callable[[Any], Any]:
    """Return a function from a node to its tree, beside one array. It reads each array once."""
    check = None
    if backend_of(like).lazy:  # A lazy container would check its values only when it is computed.
        read = functools.cache(read)
        check = _builder(read, plain_like(None))
    array = functools.cache(lambda first, pairs: _storage().placed(read(first, pairs), first, like))

    def build(node: Any) -> Any:
        if check is not None:
            check(node)
        return built(node, lambda name, first, pairs: array(first, pairs))

    return build


def _first_array(tree: Any, default: Any) -> Any:
    return next(filter(is_array_or_tracer, flattened(tree)[0]), default)


def _tree(root: Any, read: Callable[[str, bool], Any], like: Any) -> Any:
    if not is_branch(like):
        return _builder(read, like)(root)
    default = _first_array(like, plain_like(None))
    homes: list[Any] = []  # The standard gives devices == but no hash.
    builders = []

    def build(node: Any, leaf: Any) -> Any:
        x = _first_array(leaf, default)
        if (home := (backend_of(x), backend_of(x).device(x))) not in homes:
            homes.append(home)
            builders.append(_builder(read, plain_like(x)))
        return builders[homes.index(home)](node)

    return nested_as(like, root, build)


@named
def load(path: str | os.PathLike[str], *, like: Any = None) -> Any:
    """Read a safetensors file, as arrays of the library and the device of ``like``; by default, NumPy's.

    A file from `save` gives its tree back, and any other a flat dict by name. Dtypes are kept. Where the
    backend lacks float16 or bfloat16 they become float32, which is exact, and where it lacks 64-bit integers
    those that fit become 32-bit. A damaged or foreign file is a ``ValueError``. Nothing is unpickled.

    Parameters
    ----------
    path : str or path
    like : array, or arrays nested in dicts, lists, tuples and dataclasses, optional
        A tree must be nested as the file is, and gives the result its classes and static fields. What was
        saved in the place of each leaf goes to that leaf's library and device, or if the leaf is no array, to
        those of the tree's first array. Values, shapes and dtypes are always the file's.

    Examples
    --------
    >>> import pathlib, tempfile, torch
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "half.safetensors")
    ...     pt.io.save(path, [torch.tensor([1.5], dtype=torch.bfloat16)])
    ...     pt.io.load(path), pt.io.load(path, like=torch.empty(0))
    ([array([1.5], dtype=float32)], [tensor([1.5000], dtype=torch.bfloat16)])
    """
    storage, path = _storage(), os.fspath(path)
    like = like if is_branch(like) else plain_like(like)
    try:
        with storage.opened(path) as file:
            return _contents(file, path, like)
    except Mismatch as error:
        raise ValueError(f"{path} is not nested as like is: {error}") from None


def _contents(file: Any, path: str, like: Any) -> Any:
    storage = _storage()
    metadata, read = file.metadata() or {}, functools.partial(storage.read, file, path)
    if _VERSION_KEY not in metadata and _TREE_KEY not in metadata:
        return _tree({"dict": [[name, {"array": name}] for name in file.keys()]}, read, like)  # noqa: SIM118
    _check_metadata(path, metadata)
    text, types = metadata[_TREE_KEY], storage.types_of(file)
    # The checksum comes last, since the other checks can say what is wrong.
    try:
        tree = _tree(_checked_description(text, types), read, like)
    except (Damage, RecursionError) as error:
        raise ValueError(f"{path} has a damaged description of its tree: {error}") from None
    except (TypeError, Mismatch):  # The dtype or the key at fault may not be the one that was saved.
        storage.check_header(path, metadata, text, types)
        raise
    storage.check_header(path, metadata, text, types)
    return tree
