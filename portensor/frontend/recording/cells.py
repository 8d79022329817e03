"""The memory that a recording's arrays share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...replay.nodes import Node, View
from ..array import TracedArray


class Cell:
    """What the arrays that share some memory have in common. An array that shares none has no cell."""

    #: What the scopes inside a recording ask about an array.
    private = borrowed = False
    #: The memory's present state. While it is known there is none, but the array that owns it.
    node: Any = None
    known: Any = None
    #: Whether it is an argument's memory, and why it may not be written.
    owned = False
    refusal: Callable[[], Exception] | None = None
    #: For a slice at an index whose value is not known: the array, its state then, the key, and the slice.
    window: list[Any] | None = None

    def __init__(self, node: Node | None) -> None:
        self.node = node
        #: The constants that have been made of known memory since it was last written.
        self.constants: dict[Any, View] = {}


def cell_of(x: TracedArray) -> Cell:
    """Return an array's cell, which is made on first use."""
    if x.alias is None:
        x.alias = Cell(x.value.node)
    cell: Cell = x.alias
    return cell


def read_only() -> Exception:
    """Return NumPy's error."""
    return ValueError("assignment destination is read-only")
