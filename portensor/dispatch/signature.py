"""Sorts an op's arguments by role, and puts them back together for its body."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

_OPERAND_ANNOTATIONS = ("Array", "Operand", "Mask", "Index", "Unpromoted", "Sequence[Array]")


def _as_tuple(items: Iterable[str]) -> str:
    return "(" + "".join(f"{item}, " for item in items) + ")"


class Signature:
    """The roles of a body's parameters, read from their annotations.

    The two functions made here are generated, as dataclasses generates ``__init__``. Python then binds the
    arguments itself, which gives the usual errors and saves microseconds on every call.
    """

    def __init__(self, body: Callable[..., Any]) -> None:
        self.body = body
        self.parameters = inspect.signature(body).parameters
        roles = {name: str(p.annotation).removesuffix(" | None") for name, p in self.parameters.items()}
        self.has_out = roles.pop("out", None) is not None
        self.operands = [name for name, role in roles.items() if role in _OPERAND_ANNOTATIONS]
        #: The operands that take no part in promotion, with their roles.
        self.apart = {name: role for name, role in roles.items() if role in ("Mask", "Index", "Unpromoted")}
        self.optional = {name for name in self.operands if self.parameters[name].default is None}
        self.weights = [name for name, role in roles.items() if role == "Weight"]
        self.options = [name for name in roles if name not in (*self.operands, *self.weights)]
        #: Whether the only operand is a sequence of arrays.
        self.variadic = roles[self.operands[0]].startswith("Sequence")
        operands = self.operands[0] if self.variadic else _as_tuple(self.operands)
        self._sorted = f"{operands}, {_as_tuple(self.weights)}, {_as_tuple(self.options)}"

    def _define(self, source: str, **names: Any) -> Any:
        scope = dict(names)
        exec(compile(source, f"<op {self.body.__name__}>", "exec"), scope)
        return scope["function"]

    def entry(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """Return the public function, which is ``call(types, operands, weights, options, out)``.

        ``types`` holds the type of every argument and the dtype of every operand that is not in a sequence.
        """
        bare = [p.replace(annotation=p.empty, default=p.empty) for p in self.parameters.values()]
        arrays = [] if self.variadic else self.operands
        types = [f"type({name})" for name in (*arrays, *self.weights, *self.options)]
        types += [f"getattr({name}, 'dtype', None)" for name in arrays]
        arguments = f"{_as_tuple(types)}, {self._sorted}, {'out' if self.has_out else None}"
        function = self._define(
            f"def function{inspect.Signature(bare)}: return _call({arguments})", _call=call
        )
        function.__defaults__, function.__kwdefaults__ = self.body.__defaults__, self.body.__kwdefaults__
        return functools.wraps(self.body)(function)

    def by_name(self, operands: Any, weights: Any, options: Any, out: Any) -> dict[str, Any]:
        """Return sorted arguments as keywords."""
        names = (*self.operands, *self.weights, *self.options)
        given = (*([operands] if self.variadic else operands), *weights, *options)
        return dict(zip(names, given, strict=True)) | ({"out": out} if self.has_out else {})

    def unsorted(self) -> Callable[..., Any]:
        """Return the body as a function of ``(operands, weights, options)``."""
        given = {name: p for name, p in self.parameters.items() if name != "out"}
        passed = [f"{name}={name}" if p.kind is p.KEYWORD_ONLY else name for name, p in given.items()]
        function: Callable[..., Any] = self._define(
            "def function(_operands, _weights, _options):\n"
            f"    {self._sorted} = _operands, _weights, _options\n"
            f"    return _body({', '.join(passed)})",
            _body=self.body,
        )
        return function
