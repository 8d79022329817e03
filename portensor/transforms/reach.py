"""What a function can reach by name: its globals, its closure, and so on through the user's own code.

A recording is good for as long as each of those names means the same thing.
"""

from __future__ import annotations

import dis
import functools
import operator
import pickle
import random
import sys
import sysconfig
import types
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..backends import Proxy, backend_of
from ..backends.layout import owner_of
from ..backends.registry import RunTimeNumber, is_array
from ..ir.errors import JitError

_LIBRARIES = tuple(
    {
        *[sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")],
        str(Path(__file__).parents[1]),
        "<frozen",
    }
)
#: Where a torch module keeps what its own code reads.
_IMPLIED = ("__call__", "forward", "training", "_parameters", "_buffers", "_modules")
_VALUES = (bool, int, float, complex, str, bytes, type(None), np.generic)
# The items of a longer container are not followed.
_MOST_ITEMS = 1 << 12
_MISSING = object()


class Name(NamedTuple):
    """A place that holds an object, with what it held."""

    label: str
    get: Callable[[], Any]
    put: Callable[[Any], None] | None
    held: Any
    #: Whether the function reads it for more than to count, as ``n += 1`` does.
    read: bool

    def holds(self) -> bool:
        """Whether it is unchanged."""
        return _same(self.get(), self.held)


def _same(a: Any, b: Any) -> bool:
    if type(a) is _Items and type(b) is _Items:
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(_same, a, b)))
    return a is b or (type(a) is type(b) and isinstance(a, _VALUES) and repr(a) == repr(b))


class _Items(list[Any]):
    """The contents of a container."""


def _items_of(container: Any) -> _Items:
    if len(container) > _MOST_ITEMS:
        return _Items([len(container)])
    return _Items([*container, *container.values()] if isinstance(container, dict) else container)


@functools.lru_cache(maxsize=1024)
def _uses(code: types.CodeType) -> tuple[Counter[str], frozenset[str]]:
    """Return by how much the reads of each name or string exceed its updates, and the names of globals."""
    reads: Counter[str] = Counter()
    globals_: set[str] = set()
    for each in dis.get_instructions(code):
        if isinstance(each.argval, types.CodeType):
            inner = _uses(each.argval)
            reads.update(inner[0])
            globals_ |= inner[1]
        elif isinstance(each.argval, str) and each.opname.startswith(("LOAD_", "STORE_")):
            if "FAST" not in each.opname and each.opname != "LOAD_CLOSURE":
                reads[each.argval] += 1 if each.opname.startswith("LOAD_") else -1
            if each.opname.endswith(("_GLOBAL", "_NAME")):
                globals_.add(each.argval)
    return reads, frozenset(globals_)


def _is_library(file: Any) -> bool:
    return not isinstance(file, str) or file.startswith(_LIBRARIES)


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _checksum(x: Any) -> Any:
    """Return something that any write to an array changes."""
    host = x if type(x) is np.ndarray else backend_of(x).to_host(x)
    if host.nbytes <= 1 << 16:
        return host.tobytes()
    return zlib.crc32(host.ravel("K").view(np.uint8).data)


def contents(label: str, x: Any) -> Name:
    """Return the values of an array as something that can change."""
    return Name(f"the content of {label}", functools.partial(_checksum, x), None, _checksum(x), True)


class Reach:
    """The names, arrays and random generators that a function and some of its arguments lead to."""

    def __init__(self, function: Any, arguments: Iterable[Any]) -> None:
        self.names: list[Name] = []
        self.containers: list[tuple[str, Any, _Items]] = []
        #: By id, each array with a name for it.
        self.arrays: dict[int, tuple[str, Any]] = {}
        self._generators: list[Callable[[], Any]] = []
        self._reads: Counter[str] = Counter(_IMPLIED)
        self._seen: dict[int, Any] = {}
        #: The objects whose attributes are followed, and the attributes that have been.
        self._objects: list[tuple[str, Any, set[str]]] = []
        self._pending = [
            (getattr(function, "__name__", "the function"), function),
            *[("an argument", x) for x in arguments],
        ]
        while self._pending:
            while self._pending:
                self._visit(*self._pending.pop())
            for label, x, done in self._objects:  # More code may have named more attributes.
                self._attributes(label, x, done)
        self.names = [
            each._replace(read=self._reads[each.label.rpartition(".")[2]] > 0) for each in self.names
        ]
        self._states = [state() for state in self._generators]
        self._contents = [(x, contents(label, x)) for label, x in self.arrays.values()]
        self._leaks: list[str] = []

    def _name(self, label: str, get: Callable[[], Any], put: Any) -> None:
        self.names.append(Name(label, get, put, held := get(), True))
        self._pending.append((label, held))

    def _entry(self, label: str, mapping: Any, key: str) -> None:
        put = functools.partial(operator.setitem, mapping, key) if type(mapping) is dict else None
        self._name(label, functools.partial(mapping.get, key, _MISSING), put)

    def _visit(self, label: str, x: Any) -> None:
        kind = type(x)
        if issubclass(kind, _VALUES) or x is _MISSING or id(x) in self._seen:
            return
        self._seen[id(x)] = x
        if kind is types.FunctionType:
            self._function(x)
        elif kind is types.MethodType:
            self._pending += [(label, x.__func__), ("self", x.__self__)]
            self._generator(x.__self__)
        elif kind is types.BuiltinFunctionType:
            self._generator(x.__self__)
        elif kind is functools.partial:
            self._pending += [(label, each) for each in (x.func, *x.args, *x.keywords.values())]
        elif kind in (staticmethod, classmethod, property):
            self._pending.append((label, getattr(x, "__func__", None) or getattr(x, "fget", None)))
        elif is_array(x):
            if (
                backend_of(x).writable
                and backend_of(x).memory(x) is not None
                and x.dtype in backend_of(x).names
            ):
                self.arrays[id(x)] = label, x
        elif issubclass(kind, (list, tuple, dict, set)):
            if not issubclass(kind, tuple):
                self.containers.append((label, x, _items_of(x)))
            self._pending += [(label, each) for each in _items_of(x)]
        elif not self._generator(x):
            self._objects.append((label, x, set()))

    def _function(self, function: Any) -> None:
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if _is_library(code.co_filename):  # Such as a transform, which holds a function of the user's.
            self._pending += [(name, x) for name, cell in cells.items() if callable(x := _contents(cell))]
            return
        reads, globals_ = _uses(code)
        self._reads.update(reads)
        for name in globals_ & function.__globals__.keys():
            self._entry(name, function.__globals__, name)
        for name, cell in cells.items():
            self._name(
                name, functools.partial(_contents, cell), functools.partial(setattr, cell, "cell_contents")
            )
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        self._pending += [("a default", x) for x in defaults]

    def _attributes(self, label: str, x: Any, done: set[str]) -> None:
        if isinstance(x, types.ModuleType):
            if x.__name__ in ("numpy", "portensor.numpy", "numpy.random", "random", "torch") and not done:
                done.add("")
                self._module_generator(x.__name__)
            if _is_library(getattr(x, "__file__", None)):
                return
        classes = x.__mro__ if isinstance(x, type) else type(x).__mro__
        own = [
            each
            for each in classes
            if not _is_library(
                getattr(
                    sys.modules.get(each.__module__),
                    "__file__",
                    "" if each.__module__ == "__main__" else None,
                )
            )
        ]
        if type(x).__module__.startswith("portensor.") or (isinstance(x, type) and not own):
            return
        for name in self._reads.keys() - done:
            done.add(name)
            if name in (attributes := getattr(x, "__dict__", {})):
                self._entry(f"{label}.{name}", attributes, name)
            elif (found := next((each for each in own if name in vars(each)), None)) is not None:
                if type(vars(found)[name]) is types.MemberDescriptorType:
                    self._name(
                        f"{label}.{name}",
                        functools.partial(getattr, x, name, _MISSING),
                        functools.partial(setattr, x, name),
                    )
                else:
                    self._entry(f"{label}.{name}", vars(found), name)
                    if type(attributes) is dict:  # An attribute of the object would hide the class's.
                        self._entry(f"{label}.{name}", attributes, name)

    def _generator(self, x: Any) -> bool:
        module = type(x).__module__ or ""
        if module.startswith("numpy.random") or isinstance(x, random.Random):
            self._generators.append(functools.partial(pickle.dumps, x))
        elif module.startswith("torch") and type(x).__name__ == "Generator":
            self._generators.append(lambda: x.get_state().numpy().tobytes())
        else:
            return False
        return True

    def _module_generator(self, name: str) -> None:
        if name == "torch":
            self._generator(sys.modules[name].default_generator)
        elif name == "random":
            self._generators.append(random.getstate)
        else:  # Code that never draws has not imported it.
            self._generators.append(
                lambda: _numpy_state() if "random" in self._reads or name == "numpy.random" else None
            )

    def check_effects(self) -> None:
        """Refuse what the function has just done, if a replay would not do it."""
        if self._leaks:
            raise JitError(
                f"jit: the function stored a traced array in {self._leaks[0]}, which later calls would not "
                "do. Return it instead"
            )
        if self._states != [state() for state in self._generators]:
            raise JitError(
                "jit: the function drew from a generator of NumPy, torch or Python, so every call would "
                "repeat that draw. Use pt.random.default_rng, or draw outside and pass the numbers in"
            )
        for _, each in self._contents:
            if not each.holds():
                raise JitError(
                    f"jit: the function changed {each.label}, which later calls would not do. Pass that "
                    "array as an argument"
                )

    def undo_leaks(self) -> None:
        """Put back what was in each place that now holds a traced array."""
        found = self._leaks
        for each in self.names:
            if not each.holds() and _is_traced([each.get()]):
                found.append(each.label)
                if each.put is not None and each.held is not _MISSING:
                    each.put(each.held)
        for label, container, items in self.containers:
            if _is_traced(_items_of(container)) and not _is_traced(items):
                found.append(label)
                if isinstance(container, dict):
                    container.clear()
                    container.update(zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True))
                elif isinstance(container, list):
                    container[:] = items

    def guards(self, followed: set[int]) -> list[Name]:
        """Return what must hold for a recording that has just been made.

        The contents of arrays must, unless the ids of their owners are among those that it has ``followed``.
        What the function itself changes never holds again, so it is recorded on each call, and is right.
        Counting its calls, in a name or a container that it has no other use for, does not matter.
        """
        guards = [each for each in self.names if each.read or each.holds()]
        for label, container, items in self.containers:
            now = _items_of(container)
            changed = (
                [
                    key
                    for key, old in zip(items, items[len(items) // 2 :], strict=False)
                    if not _same(container.get(key), old)
                ]
                if isinstance(container, dict) and len(items) > 1
                else []
            )
            if _same(now, items) or any(isinstance(key, str) and self._reads[key] > 1 for key in changed):
                guards.append(Name(label, functools.partial(_items_of, container), None, items, True))
        return guards + [each for x, each in self._contents if id(owner_of(x)) not in followed]


def _numpy_state() -> bytes:
    return pickle.dumps(np.random.get_state())


def _is_traced(items: Sequence[Any], depth: int = 3) -> bool:
    return any(
        isinstance(x, (Proxy, RunTimeNumber))
        or (depth > 0 and type(x) in (list, tuple, dict) and _is_traced(_items_of(x), depth - 1))
        for x in items
    )
