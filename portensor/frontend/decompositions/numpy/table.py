"""The table of NumPy's functions and methods. The tests and the manual's list are made from it.

A decomposition takes a namespace and then NumPy's own parameters. Its annotations say what each one is:
`Array`, `Arrays`, `Operand`, or else an option, whose value must be known. It never reads the values of an
array. If it raises, NumPy runs the call, so errors are NumPy's own. Its docstring states any limit.
"""

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...namespace import namespace_for, scipy_ufunc
from ...promotion import backend_beside
from ...scope import Invocation, traced_in
from ..table import Decomposition, Function
from .operands import CONVERTERS, option

#: These are understood only at their defaults. Some would make NumPy write to an operand.
_FIXED = ("out", "overwrite_input", "casting", "subok", "device")


class Parameters:
    """Which calls fit a decomposition's signature, and how their arguments are converted."""

    def __init__(self, function: Function, fixed: Sequence[str]) -> None:
        listed = list(inspect.signature(function).parameters.values())[1:]
        self.by_name = {
            each.name: CONVERTERS.get(str(each.annotation).removesuffix(" | None"), option) for each in listed
        }
        placed = [each.name for each in listed if each.kind <= each.POSITIONAL_OR_KEYWORD]
        self.by_place = [self.by_name[name] for name in placed]
        self.rest = next((self.by_name[e.name] for e in listed if e.kind is e.VAR_POSITIONAL), None)
        self.fixed = [
            (each.name, placed.index(each.name) if each.name in placed else sys.maxsize, each.default)
            for each in listed
            if each.name in fixed
        ]

    def fit(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Whether the signature takes a call."""
        if (len(args) > len(self.by_place) and self.rest is None) or not kwargs.keys() <= self.by_name.keys():
            return False
        for name, place, default in self.fixed:
            given = args[place] if place < len(args) else kwargs.get(name, default)
            if type(given) is not type(default) or given != default:
                return False
        return True

    def converted(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Return the arguments as the annotations ask for them."""
        converters: list[Any] = self.by_place + [self.rest] * (len(args) - len(self.by_place))
        return (
            [x if x is None else convert(x) for convert, x in zip(converters, args, strict=False)],
            {name: x if x is None else self.by_name[name](x) for name, x in kwargs.items()},
        )


class Entry(NamedTuple):
    """One of NumPy's names."""

    #: Such as ``"linalg.norm"``, ``"add.outer"``, ``".sum"`` for a method, or ``"special.expit"`` for SciPy.
    name: str
    family: str
    #: Lists of arguments, which the tests run. A method's first argument is its array.
    examples: tuple[str, ...]
    #: None if an alias covers every form of the call.
    function: Function | None = None
    parameters: Parameters | None = None
    rule: Decomposition | None = None
    #: Whether the result may be a view, if that depends on the arguments.
    views: Callable[..., bool] | None = None
    #: Whether NumPy writes the decomposition's result into the first argument, and returns None.
    writes: bool = False


#: By the name that an `Invocation` has.
TABLE: dict[str, Entry] = {}
#: The ops that decompositions use. They are defined in a layer above this one.
OPS: dict[str, Function] = {}


def _key(name: str) -> str:
    owner, dot, rest = name.partition(".")
    if owner == "special":
        return f"ufunc {rest}"
    return f"ufunc {name}" if dot and isinstance(vars(np).get(owner), np.ufunc) else name


class Family(NamedTuple):
    """A heading of the table."""

    title: str

    def aliases(self, names: str, *examples: str, writes: bool = False) -> None:
        """List functions that `aliases` restates as the standard's."""
        TABLE.update({_key(name): Entry(name, self.title, examples, writes=writes) for name in names.split()})

    def __call__(
        self,
        names: str,
        *examples: str,
        fixed: str = "",
        views: bool | Callable[..., bool] = False,
        fuses: bool = False,
        array: bool = False,
        paired: bool = False,
        writes: bool = False,
    ) -> Callable[[Function], Function]:
        """Enter a decomposition. ``fixed`` names more parameters that must keep their defaults."""

        def enter(function: Function) -> Function:
            parameters = Parameters(function, (*_FIXED, *fixed.split()))

            def run(host: Any, *args: Any, **kwargs: Any) -> Any:
                xp = namespace_for(backend_beside(traced_in((*args, *kwargs.values()))))
                given, named = parameters.converted(args, kwargs)
                return function(xp, *given, **named)

            rule, test = (
                Decomposition(run, views is True, fuses, array, paired),
                views if callable(views) else None,
            )
            for name in names.split():
                TABLE[_key(name)] = Entry(
                    name, self.title, examples, function, parameters, rule, test, writes
                )
            return function

        return enter


def numpy_rule(call: Invocation, writes: bool = False) -> Decomposition | None:
    """Return the decomposition of a call in NumPy's spelling, if there is one that takes its arguments."""
    entry: Any = TABLE.get(call.name)
    if entry is None or entry.rule is None or entry.writes != writes or not call.native or not call.args:
        return None
    if call.backend.name not in ("numpy", "dask") or not entry.parameters.fit(call.args, call.kwargs):
        return None
    if entry.name.startswith("special.") and getattr(call.host, "__self__", None) is not scipy_ufunc(
        entry.name[8:]
    ):
        return None  # Anybody's ufunc may be called "gamma".
    if writes and getattr(call.args[0], "scalar", False):
        return None
    rule: Decomposition = entry.rule
    if call.backend.lazy:  # Dask lacks many of these functions, and would compute their operands.
        rule = rule._replace(fuses=True)
    return rule._replace(views=True) if entry.views and entry.views(*call.args) else rule
