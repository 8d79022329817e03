"""The memory that a recording's arrays share."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...replay.nodes import Node, View
from ..array import TracedArray


@dataclass(slots=True)
class Window:
    """A slice at an index whose value is not known. It is a copy, which is kept in step with its array."""

    whole: TracedArray
    key: Any
    #: All of the slice, and the state of the array that it agrees with.
    part: View
    seen: Node


class Cell:
    """What the arrays that share some memory have in common. An array that shares none has no cell."""

    #: What the scopes inside a recording ask about an array.
    private = borrowed = False
    #: Whether it is an argument's memory, and why it may not be written.
    owned = False
    refusal: Callable[[], Exception] | None = None
    window: Window | None = None

    def __init__(self, node: Node | None, known: Any = None) -> None:
        #: The memory's present state. While it is known there is none, but the array that owns it.
        self.node: Any = node
        self.known = known
        #: The plain arrays that have been made over known memory.
        self.exports: list[weakref.ref[Any]] = []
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
