"""The copies that untraced code is given in a functional scope, which it must treat as read-only."""

import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..backends import backend_of
from ..ir.errors import GradientError
from .calls import differs


class _Export(NamedTuple):
    copy: Any
    original: Any
    #: The count of writes to the memory that it was copied from.
    family: list[int]
    #: Gives what was made of the copy, for as long as that is in use.
    made: Callable[[], Any]


class Exports:
    """Raises where a copy would mean something else than the array itself."""

    def __init__(self, transform: str) -> None:
        self._transform = transform
        self._entries: list[_Export] = []

    def add(self, copy: Any, original: Any, family: list[int], made: Any) -> None:
        """Remember that untraced code can reach a copy of an array, through something ``made`` of it."""
        if copy is original:
            return
        entries, self._entries = self._entries, []
        for entry in entries:
            if isinstance(entry.copy, np.ndarray) and sys.getrefcount(entry.copy) <= 2:  # It is out of reach.
                if differs(entry.copy, entry.original):
                    raise self._written()
            else:
                self._entries.append(entry)
        reference = weakref.ref(made) if type(made).__weakrefoffset__ else type(None)
        self._entries.append(_Export(copy, backend_of(original).finish(original), family, reference))

    def _written(self) -> GradientError:
        return GradientError(
            f"the result of np.asarray(x) or x.numpy() was written to, but under {self._transform} it is "
            "a copy; write to x itself"
        )

    def close(self) -> GradientError | None:
        """Forget the copies. Return an error if any has been written."""
        entries, self._entries = self._entries, []
        return self._written() if entries and any(differs(x.copy, x.original) for x in entries) else None

    def before_write(self, family: list[int]) -> None:
        """Raise if a copy that is in use would miss a write."""
        if any(entry.family is family and entry.made() is not None for entry in self._entries):
            raise GradientError(
                f"an array is written while np.asarray of it, which under {self._transform} is a copy, is "
                "still in use; ask for that again after the write"
            )
