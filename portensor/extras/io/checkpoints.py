"""Finds the files of a checkpoint as models are published: a folder, with one file or an index of shards."""

import difflib
import errno
import json
import os
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path, PureWindowsPath
from typing import TypeAlias

from .contents import Contents

Names: TypeAlias = Iterable[str] | Callable[[str], bool] | None

_FILE, _INDEX = ".safetensors", ".safetensors.index.json"
#: In transformers' order of preference.
_USUAL = (f"model{_FILE}", f"model{_INDEX}")
_SHARD = re.compile(r"-\d+-of-(?!0*1\b)\d+\b")


def located(path: str) -> str:
    """Return the file or the index that a path stands for. In a folder, it never guesses among several."""
    if not os.path.isdir(path):
        return path
    listed = sorted(name for name in os.listdir(path) if not name.startswith("."))
    files = [name for name in listed if name.endswith(_FILE)]
    indexes = [name for name in listed if name.endswith(_INDEX)]
    found = [name for name in _USUAL if name in listed][:1] or indexes
    if not found and any(map(_SHARD.search, files)):
        raise ValueError(f"{path} holds shards but not their index, *{_INDEX}; give the path of one file")
    found = found or files
    if len(found) > 1:
        raise ValueError(f"{path} holds several checkpoints; give the path of one of {found}")
    if not found:
        raise FileNotFoundError(errno.ENOENT, f"No *{_FILE} or *{_INDEX} in the folder", path)
    return os.path.join(path, found[0])


def is_index(path: str) -> bool:
    """Whether a file is an index. `save` takes any name, but what it writes has a zero in its first bytes."""
    if not path.endswith(".json"):
        return False
    with open(path, "rb") as file:
        return b"\0" not in file.read(8)


def chosen(names: Names, present: Collection[str], path: str) -> list[str]:
    """Return the names that were asked for, all of which must be present."""
    if names is None or callable(names):
        return sorted(filter(names, present) if names is not None else present)
    if isinstance(names, (str, bytes)) or not isinstance(names, Iterable):
        raise TypeError(f"names must be a list of strings or a function, got {names!r:.60}")
    wanted = list(names)
    for name in wanted:
        if not isinstance(name, str):
            raise TypeError(f"names must hold strings, got {name!r:.60}")
        if name not in present:
            close = difflib.get_close_matches(name, present, 1)
            near = f"; the nearest is {close[0]!r}" if close else ""
            raise ValueError(f"{path} has no array named {name!r}{near}")
    return wanted


def _weight_map(index: str) -> dict[str, str]:
    """Return the name of the shard that holds each array."""
    try:
        content = json.loads(Path(index).read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{index} is not valid JSON ({error})") from None
    shards = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(shards, dict) or not all(isinstance(each, str) for each in shards.values()):
        raise ValueError(f'{index} is not an index of shards: it needs a "weight_map" from names to files')
    return shards


def _shard_path(index: str, shard: str) -> str:
    """Return the path of a shard, unless it lies outside the folder of its index."""
    folder = os.path.dirname(index)
    spelled = PureWindowsPath(shard)  # which takes either slash, so that all systems refuse the same names
    if spelled.anchor or ".." in spelled.parts or "\0" in shard:
        raise ValueError(f"{index} points outside its folder, to {shard!r}")
    path, inside = os.path.join(folder, shard), os.path.realpath(folder)
    # In a cache such as Hugging Face's, every file is a link into a store, and so is the index itself.
    cached = not Path(os.path.realpath(index)).is_relative_to(inside)
    if not cached and not Path(os.path.realpath(path)).is_relative_to(inside):
        raise ValueError(
            f"{index} points outside its folder: {shard!r} is a link to {os.path.realpath(path)}"
        )
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError(f"{index} names {shard!r}, which is not a regular file")
    return path


def sharded(index: str, names: Names, opened: Callable[[str], Contents]) -> dict[str, Contents]:
    """Return the open shard of each chosen name. The other shards are not opened, and may be absent."""
    shards = _weight_map(index)
    paths = {shard: _shard_path(index, shard) for shard in dict.fromkeys(shards.values())}
    wanted = {name: shards[name] for name in chosen(names, shards, index)}
    contents = {shard: opened(paths[shard]) for shard in dict.fromkeys(wanted.values())}
    for name, shard in wanted.items():
        if name not in contents[shard].file.types:
            raise ValueError(f"{index} says that {name!r} is in {shard}, which has no such array")
    return {name: contents[shard] for name, shard in wanted.items()}
