"""The places that a function reads from, such as a global or a list's items, and whether one has changed."""

from __future__ import annotations

import dis
import functools
import operator
import types
import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..backends import backend_of

#: Immutable values, of which an equal one is as good as the same one.
VALUES = (bool, int, float, complex, str, bytes, type(None), range, np.generic)
MISSING = object()


class Items(list[Any]):
    """The contents of a container. Those of a mapping are its keys and then its values."""


def items_of(container: Any) -> Items:
    """Return what a container holds now."""
    items = Items(container)
    if type(container) is dict or (type(container) is not list and isinstance(container, Mapping)):
        items += container.values()
    return items


def same(a: Any, b: Any) -> bool:
    """Whether code would get the same from two objects."""
    if type(a) is Items and type(b) is Items:
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same, a, b)))
    if a is b or type(a) is not type(b):
        return a is b
    return isinstance(a, VALUES) and (a == b if type(a) in (bytes, int, str) else repr(a) == repr(b))


class Name(NamedTuple):
    """A place that holds an object, with what it held."""

    label: str
    get: Callable[[], Any]
    held: Any
    put: Callable[[Any], None] | None = None

    def holds(self) -> bool:
        """Whether it is unchanged."""
        return same(self.get(), self.held)


def watched(label: str, get: Callable[[], Any], put: Callable[[Any], None] | None = None) -> Name:
    """Return a place, with what it holds now."""
    return Name(label, get, get(), put)


def _checksum(x: Any) -> Any:
    host = x if type(x) is np.ndarray else backend_of(x).to_host(x)
    if type(host).__name__ == "MaskedConstant":  # It never changes, and in NumPy 2.1 its tobytes raises.
        return b""
    return host.tobytes() if host.nbytes <= 1 << 16 else zlib.crc32(host.ravel("K").view(np.uint8).data)


def contents(label: str, x: Any) -> Name:
    """Return the values of an array as a place."""
    return watched(f"the content of {label}", functools.partial(_checksum, x))


def cell_contents(cell: Any) -> Any:
    """Return what a closure's variable holds."""
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


class Uses(NamedTuple):
    """The names in some code."""

    #: By how much the reads of each name or string exceed its updates. So ``n += 1`` alone gives 0.
    reads: Counter[str]
    globals: set[str]
    imports: set[str]


@functools.lru_cache(maxsize=1024)
def uses_of(code: types.CodeType) -> Uses:
    """Read a function's instructions, and those of the functions that it defines."""
    uses = Uses(Counter(), set(), set())
    for each in dis.get_instructions(code):
        name, action = each.argval, each.opname
        if isinstance(name, types.CodeType):
            inner = uses_of(name)
            uses.reads.update(inner.reads)
            uses.globals.update(inner.globals)
            uses.imports.update(inner.imports)
        elif action == "IMPORT_NAME":
            uses.imports.add(name)
        elif isinstance(name, str) and "FAST" not in action and action != "LOAD_CLOSURE":
            if action.startswith(("IMPORT_", "LOAD_", "STORE_")):
                uses.reads[name] += -1 if action.startswith("STORE_") else 1
            if action.endswith(("_GLOBAL", "_NAME")):
                uses.globals.add(name)
    return uses
