"""Describes a tree in JSON's terms, with a name for each array, and builds it again.

Files that users keep hold this description. docs/training.md specifies it, and a change needs a new version.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ...backends import backend_of
from ...backends.containers import KINDS, Container
from ...backends.registry import is_array
from ..paths import Place, spelled

_RESERVED = "__metadata__"


class Description:
    """A tree as ``root``, a value that JSON can hold, and ``arrays``, by their names in the file."""

    def __init__(self, tree: Any) -> None:
        self.arrays: dict[str, Any] = {}
        self._first_names: dict[int, str] = {}
        self.root = self._node(tree, ())

    def _node(self, x: Any, place: Place) -> Any:
        if is_array(x):
            return self._array(x, place)
        if isinstance(x, Container):
            fields = {name: self._node(field, (*place, name)) for name, field in x.fields().items()}
            return {"container": x.kind, "fields": fields}
        if isinstance(x, Mapping):
            return {"dict": [[_scalar(key, place), self._node(x[key], (*place, key))] for key in x]}
        if isinstance(x, (list, tuple)):
            kind = "list" if isinstance(x, list) else "tuple"
            return {kind: [self._node(item, (*place, index)) for index, item in enumerate(x)]}
        return _scalar(x, place, "")

    def _array(self, x: Any, place: Place) -> dict[str, Any]:
        try:
            dtype = backend_of(x).dtype_name(x.dtype)
        except TypeError as error:
            raise TypeError(f"at {spelled('tree', place)}, {error}") from None
        name = natural = ".".join(map(str, place)) if place else "array"
        count = 1
        while name in self.arrays or name == _RESERVED:
            count += 1
            name = f"{natural}#{count}"
        self.arrays[name] = x
        node: dict[str, Any] = {"array": name}
        if (first := self._first_names.setdefault(id(x), name)) != name:
            node["same"] = first
        return node | {"pairs": True} if dtype == "complex128" else node


def _scalar(x: Any, place: Place, role: str = "a key of ") -> Any:
    if isinstance(x, float) and not math.isfinite(x):
        return {"float": repr(float(x))}
    if x is None or isinstance(x, (int, float, str)):
        return x
    if isinstance(x, complex):
        return {"complex": repr(complex(x))}
    if isinstance(x, tuple):
        return {"tuple": [_scalar(item, place) for item in x]}
    raise TypeError(
        f"{role}{spelled('tree', place)} is of type {type(x).__name__}, which cannot be stored; "
        "use arrays, Python numbers, strings and None, in dicts, lists and tuples"
    )


def built(node: Any, array: Callable[[str, str, bool], Any], checked: bool = True) -> Any:
    """Return the tree for a description.

    ``array`` gets a name, its first name, and whether it is pairs. Unless it gives arrays, containers cannot
    be ``checked``.
    """
    inner = partial(built, array=array, checked=checked)
    match node:
        case None | int() | float() | str():
            return node
        case {"array": str(name)}:
            return array(name, node.get("same", name), node.get("pairs", False))
        case {"container": str(kind), "fields": dict(fields)} if kind in KINDS:
            make = KINDS[kind] if checked else KINDS[kind].unchecked
            return make(**{name: inner(field) for name, field in fields.items()})
        case {"dict": list(items)}:
            return {inner(key): inner(value) for key, value in items}
        case {"list": list(items)}:
            return list(map(inner, items))
        case {"tuple": list(items)}:
            return tuple(map(inner, items))
        case {"float": str(text)}:
            return float(text)
        case {"complex": str(text)}:
            return complex(text)
    raise ValueError(f"{node!r:.60} is no part of the format")
