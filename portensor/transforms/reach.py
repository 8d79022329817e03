"""What a function can reach by name: its globals, its closure, and so on through the user's own code.

A recording is good for as long as each of those names means the same thing.
"""

from __future__ import annotations

import functools
import operator
import pickle
import random
import re
import sys
import sysconfig
import threading
import types
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from ..backends import Proxy, backend_of
from ..backends.layout import owner_of
from ..backends.registry import RunTimeNumber, RunTimeState, is_array
from ..ir.errors import JitError
from .conversions import converted_names
from .names import MISSING, VALUES, Name, cell_contents, contents, items_of, same, uses_of, watched

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
#: Where else packages are installed: by the system, for one user, or in an outer environment.
_SITE = re.compile(r"[\\/](site|dist)-packages[\\/]")
#: The packages whose own functions read nothing that users change.
_LIBRARIES = frozenset(("jax", "numpy", "portensor", "scipy", "torch"))
_CLOSED = _LIBRARIES | sys.stdlib_module_names
#: The attributes that the code of Python, of its wrappers and of torch's modules reads.
_IMPLIED = (
    "__wrapped__ _buffers _forward_hooks _forward_pre_hooks _modules _parameters data forward maps registry"
).split()
_CONTAINERS = (list, tuple, dict, set, frozenset, deque, types.MappingProxyType)


class Reach:
    """The names, arrays and random generators that a function and some of its arguments lead to."""

    def __init__(self, function: Any, arguments: Iterable[Any] = ()) -> None:
        self.names: list[Name] = []
        #: Each container with its items, and each array with its contents.
        self.containers: list[tuple[Any, Name]] = []
        self.arrays: list[tuple[Any, Name]] = []
        #: Whether any of the arrays is lazy.
        self.has_lazy = False
        self._codes: list[types.CodeType] = []
        self._generators: list[Callable[[], Any]] = []
        self._reads: Counter[str] = Counter(_IMPLIED)
        #: Every object on the way, by id.
        self.seen: dict[int, Any] = {}
        #: The package of the function itself, which counts as the user's code even if it is installed.
        self._home: str | None = None
        #: The objects whose attributes are followed, and the attributes that have been.
        self._objects: list[tuple[str, Any, set[str]]] = []
        self._pending = [("an argument", x) for x in arguments]
        self._pending.append((getattr(function, "__name__", "the function"), function))
        while self._pending:
            while self._pending:
                self._visit(*self._pending.pop())
            for label, x, done in self._objects:  # More code may have named more attributes.
                self._attributes(label, x, done)
        self._global_generators()
        self._states = [state() for state in self._generators]
        self._leaks: list[str] = []

    # The walk

    def _is_users(self, module: Any) -> bool:
        file, package = getattr(sys.modules.get(module), "__file__", None), str(module).partition(".")[0]
        if package == "__main__" or module not in sys.modules:
            return True
        if package in _LIBRARIES or not file:
            return False
        return package == self._home or not (file.startswith(_INSTALLED) or _SITE.search(file))

    def _name(self, label: str, get: Callable[[], Any], put: Any = None) -> None:
        self.names.append(name := watched(label, get, put))
        self._pending.append((label, name.held))

    def _entry(self, label: str, mapping: Any, key: str) -> None:
        put = functools.partial(operator.setitem, mapping, key) if type(mapping) is dict else None
        self._name(label, functools.partial(mapping.get, key, MISSING), put)

    def _container(self, label: str, x: Any) -> Sequence[Any]:
        self.containers.append((x, name := watched(label, functools.partial(items_of, x))))
        items: Sequence[Any] = name.held
        return items

    def _visit(self, label: str, x: Any) -> None:
        kind = type(x)
        if issubclass(kind, VALUES) or x is MISSING or id(x) in self.seen:
            return
        self.seen[id(x)] = x
        if kind in (types.MethodType, types.BuiltinFunctionType):
            self._pending += [("self", x.__self__), (label, getattr(x, "__func__", None))]
        elif kind is functools.partial:
            self._pending += [(label, each) for each in (*x.args, *x.keywords.values(), x.func)]
        elif kind in (staticmethod, classmethod, property):
            self._pending.append((label, x.fget if kind is property else x.__func__))
        elif issubclass(kind, RunTimeState):
            self._name(label, lambda: repr(x.constants()))
        elif hasattr(kind, "shape") and is_array(x):
            self.has_lazy |= (home := backend_of(x)).lazy
            if home.writable and home.memory(x) is not None and x.dtype in home.names:
                self.arrays.append((x, contents(label, x)))
        elif not self._generator(x):
            if kind is types.FunctionType:
                self._function(x)
            elif issubclass(kind, _CONTAINERS):
                items = x if issubclass(kind, (tuple, frozenset)) else self._container(label, x)
                self._pending += [(label, each) for each in items if not isinstance(each, VALUES)]
            if kind not in _CONTAINERS:
                self._objects.append((label, x, set()))

    def _function(self, function: Any) -> None:
        code, module = function.__code__, function.__globals__.get("__name__")
        if self._home is None and (package := str(module).partition(".")[0]) not in _CLOSED:
            self._home = package
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if not self._is_users(module):  # Such as a transform, which holds a function of the user's.
            self._pending += [(name, x) for name, cell in cells.items() if callable(x := cell_contents(cell))]
            return
        uses = uses_of(code)
        self._codes.append(code)
        self._reads.update(uses.reads)
        for name in uses.globals & function.__globals__.keys():
            self._entry(name, function.__globals__, name)
        for name in uses.imports:
            self._entry(name, sys.modules, name)
        for name, cell in cells.items():
            put = functools.partial(setattr, cell, "cell_contents")
            self._name(name, functools.partial(cell_contents, cell), put)
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        self._pending += [("a default", x) for x in defaults]

    def _attributes(self, label: str, x: Any, done: set[str]) -> None:
        kind = type(x)
        classes = x.__mro__ if issubclass(kind, type) else kind.__mro__
        own = [each for each in classes if self._is_users(each.__module__)]
        if issubclass(kind, types.ModuleType) and not self._is_users(x.__name__):
            return
        if str(kind.__module__).startswith("portensor.") or (issubclass(kind, type) and not own):
            return
        attributes = vars(x) if kind.__dictoffset__ else {}
        if not done:
            done.add("")
            special = [(name, y) for each in own for name, y in vars(each).items() if name[:2] == "__"]
            self._pending += [(f"{label}.{name}", y) for name, y in special if type(y) is types.FunctionType]
            if len(own) < len(classes) - 1 and callable(x) and attributes and kind is not types.FunctionType:
                self._container(
                    f"an attribute of {label}", attributes
                )  # Code that we do not read may use any.
            elif own and type(attributes) is dict:  # A new one could hide a default, or one of the class.
                self._name(f"the set of attributes of {label}", attributes.__len__)
        present = {
            name for each in (attributes, *map(vars, own)) for name in each.keys() & self._reads.keys()
        }
        for name in present - done:
            done.add(name)
            home = attributes if name in attributes else next((vars(c) for c in own if name in vars(c)), None)
            if home is not None and type(home[name]) is types.MemberDescriptorType:
                get, put = functools.partial(getattr, x, name, MISSING), functools.partial(setattr, x, name)
                self._name(f"{label}.{name}", get, put)
            elif home is not None:
                self._entry(f"{label}.{name}", home, name)

    def _generator(self, x: Any) -> bool:
        module = str(type(x).__module__)
        if module.startswith("numpy.random") or type(x) is random.Random:
            self._generators.append(functools.partial(pickle.dumps, x))
        elif module.startswith("torch") and type(x).__name__ == "Generator":
            self._generators.append(lambda: x.get_state().numpy().tobytes())
        else:
            return False
        return True

    def _global_generators(self) -> None:
        """Watch the libraries' own generators. Beside other threads, only if the code may draw from them."""
        alone = all(
            each.name.startswith("portensor-")
            for each in {*threading.enumerate()} - {threading.current_thread()}
        )
        if alone or any(
            word in name
            for name in self._reads
            for word in ("rand", "rvs", "dropout", "forward", "normal")
            if name not in _IMPLIED
        ):
            self._generators += [random.getstate, lambda: pickle.dumps(np.random.get_state())]
            self._generator(getattr(sys.modules.get("torch"), "default_generator", None))

    # After the function has run

    def undo_leaks(self) -> None:
        """Put back what was in each place that now holds a traced array."""
        for each in self.names:
            if not each.holds() and _is_traced([each.get()]):
                self._leaks.append(each.label)
                if each.put is not None and each.held is not MISSING:
                    each.put(each.held)
        for container, each in self.containers:
            if not each.holds() and _is_traced(each.get()) and not _is_traced(items := each.held):
                self._leaks.append(each.label)
                if isinstance(container, MutableMapping):
                    container.clear()
                    container.update(zip(items, items[len(items) // 2 :], strict=False))
                elif isinstance(container, (list, deque)):
                    container.clear()
                    container.extend(items)

    def check_effects(self, traced_once: str = "jit: the function") -> None:
        """Refuse what the function has just done, if a replay would not do it."""
        if self._leaks:
            raise JitError(
                f"{traced_once} stored a traced array in {self._leaks[0]}, which later runs would not do. "
                "Return it instead"
            )
        if self._states != [state() for state in self._generators]:
            raise repeated_draw(traced_once)
        for _, each in self.arrays:
            if not each.holds():
                raise JitError(
                    f"{traced_once} changed {each.label}, which later runs would not do. Pass that array in"
                )

    def guards(self, followed: set[int]) -> list[Name]:
        """Return what must hold for a recording that has just been made.

        The contents of an array must, unless the id of its owner is among those that it has ``followed``,
        and no code may have taken a Python number from it.
        State that the function both reads and changes never holds again, so it is recorded on each call, and
        is right. A count or a log of its calls, which it has no other use for, does not matter.
        """
        guards = [x for x in self.names if x.holds() or self._reads[x.label.rpartition(".")[2]] > 0]
        for container, each in self.containers:
            if each.holds() or self._reads_changed(container, each.held):
                guards.append(each)
            elif isinstance(container, Mapping) and len(container) * 2 != len(
                each.held
            ):  # a cache or a default
                guards.append(watched(each.label, each.get))
        converted = converted_names(self._codes) if followed else set()
        return guards + [
            each
            for x, each in self.arrays
            if id(owner_of(x)) not in followed or re.split("[ .]", each.label)[-1] in converted
        ]

    def _reads_changed(self, container: Any, items: Sequence[Any]) -> bool:
        pairs = zip(items, items[len(items) // 2 :], strict=False) if isinstance(container, Mapping) else ()
        return any(
            type(key) is str and self._reads[key] > 1 and not same(container.get(key), old)
            for key, old in pairs
        )


def repeated_draw(traced_once: str) -> JitError:
    """Return the error for random numbers that would be the same on each run."""
    return JitError(
        f"{traced_once} drew from a generator of NumPy, torch or Python, so every run would repeat that "
        "draw. Use pt.random.default_rng, or draw outside and pass the numbers in"
    )


def _is_traced(items: Sequence[Any], depth: int = 3) -> bool:
    return any(
        isinstance(x, (Proxy, RunTimeNumber))
        or (depth > 0 and type(x) in (list, tuple, dict) and _is_traced(items_of(x), depth - 1))
        for x in items
    )
