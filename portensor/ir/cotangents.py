"""Cotangents with structure, which VJP rules may return in place of an array."""

from typing import Any, NamedTuple


class Patch(NamedTuple):
    """``values`` at a key without duplicates, and 0 elsewhere."""

    key: tuple[Any, ...]
    values: Any


class Erased(NamedTuple):
    """The result's whole cotangent, but 0 at a key."""

    key: tuple[Any, ...]


class Masked(NamedTuple):
    """A cotangent that is 0 outside ``keep`` because those elements were dropped, and not by chance.

    Elementwise rules keep that 0 where they would give ``0 * NaN``.
    """

    values: Any
    keep: Any
