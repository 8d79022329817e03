"""Finding the arrays in a function's nested arguments, and putting traced ones in their places."""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from types import CodeType
from typing import Any

import numpy as np

from ..backends import Proxy
from ..backends.registry import is_array
from ..base.labelled import description, is_labelled, labelled_kinds
from ..base.trees import assembled, children_of, flattened, is_nested_dataclass

SIMPLE = (str, int, float, type(None))


def arrays_in(value: Any) -> list[Any]:
    """Return the arrays, traced or not, in a nested structure. NumPy scalars do not count."""
    if isinstance(value, Proxy) or is_array(value):
        return [] if isinstance(value, np.generic) else [value]
    if isinstance(value, SIMPLE):
        return []
    leaves, _ = flattened(value)
    return [] if len(leaves) == 1 and leaves[0] is value else [x for leaf in leaves for x in arrays_in(leaf)]


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply a function to each leaf of a nested structure."""
    if isinstance(tree, Proxy) or is_array(tree):
        return function(tree)
    leaves, structure = flattened(tree)
    return structure.unflatten(map(function, leaves))


def _is_object(x: Any) -> bool:
    return is_nested_dataclass(type(x))


def _attributes(x: Any) -> dict[str, Any]:
    names = [*[field.name for field in dataclasses.fields(x)], *getattr(x, "__dict__", ())]
    return {name: getattr(x, name) for name in names if hasattr(x, name)}


def named_by(function: Any) -> list[Any]:
    """Return the objects that a function's own code can reach by name: its closure, globals and ``self``."""
    code, cells = getattr(function, "__code__", None), getattr(function, "__closure__", None) or ()
    if not isinstance(code, CodeType):
        return []
    found = [getattr(function, "__self__", None), *map(function.__globals__.get, code.co_names)]
    for cell in cells:
        with suppress(ValueError):  # It is empty.
            found.append(cell.cell_contents)
    return found


class Copies:
    """The containers that a function gets in place of its caller's.

    A change to a list or a dict would be lost, and is an error. One to a dataclass is passed back.
    """

    def __init__(self, transform: str, function: Any) -> None:
        self.transform, self.function = transform, function
        self.made: list[tuple[Any, list[Any], Any]] = []
        #: Each of xarray's objects among them, and what its labels were.
        self.labelled: list[tuple[Any, list[Any]]] = []
        #: By the id of a dataclass: it, its copy, and the copy's attributes at first.
        self.objects: dict[int, tuple[Any, Any, dict[str, Any]]] = {}

    def with_tracers(self, value: Any, trace: Callable[[Any], Any]) -> Any:
        """Return an argument that holds arrays, with ``trace`` applied to each leaf."""
        if isinstance(value, Proxy) or is_array(value):
            return trace(value)
        if _is_object(value):
            return self._object(value, trace)
        leaves, structure = flattened(value, _is_object)
        leaves = [self._object(x, trace) if _is_object(x) else trace(x) for x in leaves]
        self.made.append((copy := structure.unflatten(leaves), leaves, structure))
        if labelled_kinds():
            nodes = flattened(copy, lambda x: is_labelled(x) or _is_object(x))[0]
            self.labelled += [(x, description(x)) for x in nodes if is_labelled(x)]
        return copy

    def _object(self, x: Any, trace: Callable[[Any], Any]) -> Any:
        if id(x) not in self.objects:
            # Under its other name, the function would see the original. So its arrays count as captured.
            if not arrays_in(x) or any(x is each for each in named_by(self.function)):
                return x
            attributes, nested = _attributes(x), children_of(x)[0]
            for name, value in nested.items():
                attributes[str(name)] = self.with_tracers(value, trace) if arrays_in(value) else value
            self.objects[id(x)] = x, assembled(type(x), **attributes), attributes
        return self.objects[id(x)][1]

    def restored(self, tree: Any, convert: Callable[[Any], Any]) -> Any:
        """Return a tree with ``convert`` applied to its traced arrays, and with originals for copies."""
        originals = {id(copy): original for original, copy, _ in self.objects.values()}
        leaves, structure = flattened(tree, (lambda x: id(x) in originals) if originals else None)
        if not any(isinstance(x, Proxy) or id(x) in originals for x in leaves):
            return tree
        return structure.unflatten(
            [convert(x) if isinstance(x, Proxy) else originals.get(id(x), x) for x in leaves]
        )

    def pass_back(self, convert: Callable[[Any], Any]) -> None:
        """Give the caller's dataclasses the attributes that the function set."""
        for original, copy, before in self.objects.values():
            now = _attributes(copy)
            for name in before.keys() - now.keys():
                object.__delattr__(original, name)
            for name, value in now.items():
                if name not in before or value is not before[name]:
                    object.__setattr__(original, name, self.restored(value, convert))

    def check_unchanged(self) -> None:
        """Raise if the function has changed a list, a dict, or one of xarray's objects."""
        changed = [x for x, before in self.labelled if not _are_same(before, description(x))]
        for container, leaves, structure in self.made:
            now, structure_now = flattened(container, _is_object)
            if structure_now != structure or not _are_same(leaves, now):
                changed.append(container)
        if changed:
            raise TypeError(
                f"{self.transform}: the function changed a {type(changed[0]).__name__} of arrays that it "
                f"was given, which is a copy under {self.transform}; return the new value instead"
            )


def _are_same(before: list[Any], now: list[Any]) -> bool:
    return len(before) == len(now) and all(a is b for a, b in zip(before, now, strict=True))
