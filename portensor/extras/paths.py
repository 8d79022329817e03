"""The place of a leaf in nested lists, tuples and dicts."""

from typing import Any, TypeAlias

#: The keys and indices that lead to a leaf.
Place: TypeAlias = tuple[Any, ...]


def spelled(root: str, place: Place) -> str:
    """Return the expression that reaches a leaf, such as ``params['layers'][0]``."""
    return root + "".join(f"[{key!r}]" for key in place)
