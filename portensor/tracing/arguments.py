"""Finding the arrays in a function's nested arguments, and putting tracers in their places."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..backends import Proxy
from ..backends.registry import is_array
from ..backends.trees import flattened, tree_map

SIMPLE = (str, int, float, type(None))


def arrays_in(value: Any) -> list[Any]:
    """Return the arrays and tracers in nested lists, tuples and dicts. NumPy scalars do not count."""
    if is_array(value) or isinstance(value, Proxy):
        return [] if isinstance(value, np.generic) else [value]
    if isinstance(value, SIMPLE):
        return []
    leaves, _ = flattened(value)
    return [] if len(leaves) == 1 and leaves[0] is value else [x for leaf in leaves for x in arrays_in(leaf)]


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply a function to each leaf of nested lists, tuples and dicts."""
    if isinstance(tree, Proxy) or is_array(tree):
        return function(tree)
    return tree_map(function, tree)


class Copies:
    """The containers that a function gets in place of its caller's, so that changes to them would be lost."""

    def __init__(self, transform: str) -> None:
        self.transform = transform
        self.made: list[tuple[Any, list[Any], Any]] = []

    def with_tracers(self, value: Any, trace: Callable[[Any], Any]) -> Any:
        """Return an argument that holds arrays, with ``trace`` applied to each leaf."""
        copy = mapped(trace, value)
        if not isinstance(copy, Proxy) and not is_array(copy):
            self.made.append((copy, *flattened(copy)))
        return copy

    def check_unchanged(self) -> None:
        """Raise if the function has changed one."""
        for container, leaves, structure in self.made:
            now, structure_now = flattened(container)
            if structure_now != structure or any(a is not b for a, b in zip(leaves, now, strict=True)):
                raise TypeError(
                    f"{self.transform}: the function changed a {type(container).__name__} of arrays that it "
                    f"was given, which is a copy under {self.transform}; return the new value instead"
                )
