"""The place of a leaf in nested lists, tuples, dicts and dataclasses."""

from typing import Any, TypeAlias

from .trees import FieldName

#: The keys, indices and fields that lead to a leaf.
Place: TypeAlias = tuple[Any, ...]


def spelled(root: str, place: Place) -> str:
    """Return the expression that reaches a leaf, such as ``params['layers'][0].w``."""
    return root + "".join(f".{key}" if isinstance(key, FieldName) else f"[{key!r}]" for key in place)
