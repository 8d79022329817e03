"""Checks what an open file says of its tree, and builds that tree beside a template."""

import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

from ...backends import backend_of
from ...backends.numpy_dtypes import is_bfloat16
from ...backends.registry import is_array_or_tracer, plain_like
from ...base.dtypes import DTYPES
from ...base.trees import flattened
from .nesting import VERSION, Damage, Mismatch, built, containers_in, is_branch, nested_as

VERSION_KEY, TREE_KEY = "portensor.version", "portensor.tree"
#: From an array's name, whether it is stored as pairs, and an array to stand beside, to the array.
Read: TypeAlias = Callable[[str, bool, Any], Any]


def _check_metadata(path: str, metadata: dict[str, str]) -> None:
    version = metadata.get(VERSION_KEY)
    if version is None or not re.fullmatch("[1-9][0-9]{0,8}", version):
        raise ValueError(f"{path} has damaged metadata: {VERSION_KEY} must be a number, got {version!r:.40}")
    if int(version) > VERSION:
        raise ValueError(
            f"{path} has version {version} of portensor's format, and this release reads up to version "
            f"{VERSION}; upgrade portensor"
        )
    if TREE_KEY not in metadata:
        raise ValueError(f"{path} has damaged metadata: {TREE_KEY} is missing")


def _checked_description(text: str, types: dict[str, Any]) -> tuple[Any, set[str]]:
    """Return the root of a description that fits the stored arrays, and the names that hold pairs."""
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
        if dtype not in DTYPES:
            raise Damage(f"{name!r} has a dtype that portensor never stores")
        if pairs and (dtype, shape[-1:]) != ("float64", (2,)):
            raise Damage(f"{name!r} should be pairs of float64, but is {shape} of {dtype}")
        seen[name] = first, pairs
        if seen.get(first) != (first, pairs) or types[first] != types[name]:
            raise Damage(f"{name!r} cannot be the same array as {first!r}")
    return root, {name for name, _, pairs in uses if pairs}


def _builder(read: Read, like: Any) -> Callable[[Any], Any]:
    """Return a function from a node to its tree, beside one array. An array in two places stays one."""
    array = functools.cache(lambda first, pairs: read(first, pairs, like))

    def build(node: Any) -> Any:
        if backend_of(like).lazy:  # A lazy container would check its values only when it is computed.
            for each in containers_in(node):
                _builder(read, plain_like(None))(each)
        return built(node, lambda name, first, pairs: array(first, pairs))

    return build


def _first_array(tree: Any, default: Any) -> Any:
    return next(filter(is_array_or_tracer, flattened(tree)[0]), default)


def _tree(root: Any, read: Read, like: Any) -> Any:
    if not is_branch(like):
        return _builder(read, like)(root)
    default = _first_array(like, plain_like(None))
    homes: list[Any] = []  # The standard gives devices == but no hash.
    builders = []

    def build(node: Any, leaf: Any) -> Any:
        x = _first_array(leaf, default)
        if (home := (backend_of(x), backend_of(x).device(x), is_bfloat16(x.dtype))) not in homes:
            homes.append(home)
            builders.append(_builder(read, plain_like(x)))
        return builders[homes.index(home)](node)

    return nested_as(like, root, build)


class Contents:
    """An open file, with the description of its tree if `save` wrote it."""

    def __init__(self, file: Any) -> None:
        self.file = file
        self.described = VERSION_KEY in file.metadata or TREE_KEY in file.metadata
        self.pairs: set[str] = set()
        if self.described:
            _check_metadata(file.path, file.metadata)
            with self._naming_damage():
                self.root, self.pairs = _checked_description(file.metadata[TREE_KEY], file.types)

    @contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except (Damage, RecursionError) as error:
            raise ValueError(f"{self.file.path} has a damaged description of its tree: {error}") from None

    def verify(self) -> None:
        """Raise if the header does not match its checksum."""
        if self.described:
            self.file.check_header(self.file.metadata[TREE_KEY])

    def tree(self, like: Any, dtype: str | None) -> Any:
        """Return all that the file holds."""
        if not self.described:
            return flat_tree(dict.fromkeys(self.file.types, self), like, dtype)
        # The checksum comes last, since the other checks can say what is wrong.
        try:
            with self._naming_damage():
                tree = _tree(self.root, functools.partial(self.file.array, dtype=dtype), like)
        except (TypeError, Mismatch):  # The dtype or the key at fault may not be the one that was saved.
            self.verify()
            raise
        self.verify()
        return tree


def flat_tree(homes: Mapping[str, Contents], like: Any, dtype: str | None) -> Any:
    """Return a dict of arrays, given the file that holds each name."""
    for contents in dict.fromkeys(homes.values()):
        contents.verify()
    items = [[name, {"array": name, "pairs": name in home.pairs}] for name, home in homes.items()]
    return _tree({"dict": items}, lambda name, *args: homes[name].file.array(name, *args, dtype), like)
