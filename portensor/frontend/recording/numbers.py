"""Python numbers as run-time inputs. Arithmetic on them is repeated on each call, by Python.

When a function needs a value, as ``range`` and ``if`` do, it gets the present one, and the recording is
good only for calls in which that value is the same.
"""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...backends import Backend, Proxy
from ...backends.registry import NUMBERS, RunTimeNumber, is_array
from ..array import TracedArray

_CONSTANTS = (bool, int, float, complex, np.number, np.bool_)
_RESULTS = NUMBERS | {complex, np.complex64, np.complex128}
_ARITHMETIC = ("add", "div", "mul", "pow", "sub", "truediv")
_SHIFTS = (operator.add, operator.sub)


def same_number(a: Any, b: Any) -> bool:
    """Whether two numbers cannot be told apart."""
    return type(a) is type(b) and (bool(a == b and a) or repr(a) == repr(b))


class Arithmetic:
    """The steps from a call's numbers to those that a recording takes, checks and returns."""

    def __init__(self, scope: Any) -> None:
        self.scope = scope
        #: Each value at this call. A step's is its function and the places of its operands.
        self.values: list[Any] = []
        self.steps: dict[int, tuple[Callable[..., Any], tuple[int, ...]]] = {}
        #: The places of the arguments, of the values that must not change, and of the steps with effects.
        self.inputs: list[int] = []
        self.guards: list[int] = []
        self.effects: list[int] = []
        self._seen: dict[Any, Number] = {}
        self._twins: dict[int, Any] = {}

    def _new(self, value: Any) -> Number:
        self.values.append(value)
        return Number(self, len(self.values) - 1, value)

    def argument(self, value: Any) -> Number:
        """Return the stand-in for an argument."""
        self.inputs.append(len(self.values))
        return self._new(value)

    def effect(self, function: Callable[[Any], Any], operand: Any) -> Number:
        """Return the result of a function that is called once in each call. Just now it acts on a twin."""
        place = (operand if type(operand) is Number else self._new(operand)).place
        self.effects.append(len(self.values))
        self.steps[len(self.values)] = function, (place,)
        state = self.values[place]
        return self._new(function(self._twins.setdefault(id(state), state.twin())))

    def apply(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Return the result of a pure function, which is a plain one if no operand can vary."""
        key: list[Any] = [function]
        varies = False
        for x in args:
            if type(x) is Number and x.varies:
                key.append(x.place)
                varies = True
            else:
                key.append((type(x := _present(x)), x or repr(x)))  # 0.0 equals -0.0.
        if not varies:
            return function(*map(_present, args))
        if (y := self._seen.get(tuple(key))) is None:
            try:
                value = function(*map(_present, args))
            except Exception:  # If the function goes on, that depends on these values.
                fixed(tuple(args))
                raise
            places = [
                x.place if type(x) is Number and x.varies else self._new(_present(x)).place for x in args
            ]
            y = self._seen[tuple(key)] = self._new(value)
            y.operands, self.steps[y.place] = args if function in _SHIFTS else (), (function, tuple(places))
        return y if y.varies and type(y.value) in _RESULTS else y.fixed()

    def program(self, wanted: Sequence[int]) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """Return the functions for a call. The first gives None if a guard fails, and the second has effects.

        Both give a list of values by place, in which the second has those that are ``wanted``.
        """
        needed, late = {*wanted, *self.guards, *self.effects}, set(self.effects)
        for place in reversed(self.steps):
            needed.update(self.steps[place][1] if place in needed else ())
        for place, (_, args) in self.steps.items():
            late.update([place] if not late.isdisjoint(args) else ())
        early, rest = (
            [
                (place, *step)
                for place, step in self.steps.items()
                if place in needed and (place in late) == which
            ]
            for which in (False, True)
        )
        start, inputs = self.values[: max(needed | set(self.inputs), default=0) + 1], self.inputs
        guards = [(place, start[place]) for place in self.guards]

        def run(values: list[Any], steps: Sequence[Any] = rest) -> list[Any]:
            for place, function, args in steps:
                values[place] = function(*[values[arg] for arg in args])
            return values

        def checked(numbers: Sequence[Any]) -> list[Any] | None:
            values = start.copy()
            for place, number in zip(inputs, numbers, strict=True):
                values[place] = number
            try:
                run(values, early)
            except (
                ArithmeticError,
                ValueError,
                TypeError,
            ):  # Recording again raises it, if the function would.
                return None
            for place, expected in guards:
                if values[place] is not expected and not same_number(values[place], expected):
                    return None
            return values

        return checked, run


def _present(x: Any) -> Any:
    return x.value if type(x) is Number else x


def fixed(x: Any) -> Any:
    """Return an argument with plain numbers in place of stand-ins, in any lists, tuples and slices."""
    if type(x) is Number:
        return x.fixed()
    if type(x) is slice:
        return slice(fixed(x.start), fixed(x.stop), fixed(x.step))
    return type(x)(map(fixed, x)) if type(x) in (list, tuple) and holds_numbers(x) else x


def holds_numbers(x: Any) -> bool:
    """Whether an argument is a stand-in for a number, or has one in it."""
    if type(x) is slice:
        return Number in (type(x.start), type(x.stop), type(x.step))
    return type(x) is Number or (type(x) in (list, tuple) and any(map(holds_numbers, x)))


class Number(RunTimeNumber):
    """A stand-in for a Python number or a NumPy scalar."""

    __slots__ = ("arithmetic", "is_fixed", "operands", "place", "value")
    __array_priority__ = 1000

    def __init__(self, arithmetic: Arithmetic, place: int, value: Any) -> None:
        self.arithmetic, self.place, self.value, self.is_fixed = arithmetic, place, value, False
        #: For a sum or a difference, its operands.
        self.operands: Sequence[Any] = ()

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self.value)

    @property
    def varies(self) -> bool:
        return not self.is_fixed and bool(self.arithmetic.scope.open)

    def fixed(self) -> Any:
        if self.varies:
            self.is_fixed = True
            self.arithmetic.guards.append(self.place)
            # If n - 1 is needed, n is known too, and is best used as a constant.
            varying = [x for x in self.operands if type(x) is Number and x.varies]
            if len(varying) == 1 and isinstance(self.value, (int, np.integer)):
                varying[0].fixed()
        return self.value

    def apply(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        return self.arithmetic.apply(function, args)

    def as_array(self, backend: Backend, dtype: str) -> Any:
        return self.arithmetic.scope.number(self, backend, dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self.value, name):
            raise AttributeError(f"{type(self.value).__name__!r} object has no attribute {name!r}")
        return getattr(self.value if name in ("dtype", "ndim", "shape", "size") else self.fixed(), name)

    def __bool__(self) -> bool:
        return bool(self.apply(bool, (self,)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.fixed(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(x, Proxy) for x in args):
            return NotImplemented
        if method == "__call__" and not kwargs and self.varies and ufunc.nout == 1:
            if all(isinstance(x, _CONSTANTS) for x in args):
                return self.apply(ufunc, args)
            return ufunc(*map(self._traced, args))
        return getattr(ufunc, method)(*fixed(args), **{name: fixed(x) for name, x in kwargs.items()})

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if TracedArray in types:
            return NotImplemented
        return function(*fixed(args), **{name: fixed(x) for name, x in kwargs.items()})

    def _traced(self, x: Any) -> Any:
        """Return a plain array as a traced one, which a number can then meet."""
        return x if isinstance(x, _CONSTANTS) or not is_array(x) else self.arithmetic.scope.captured(x)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if TracedArray in types:
            return NotImplemented
        binary = len(args) == 2 and is_array(args[0]) and type(args[1]) is Number and args[1].varies
        if (
            binary
            and function.__name__.strip("_") in _ARITHMETIC
            and not re.search("[a-z]_$", function.__name__)
        ):
            return function(args[1]._traced(args[0]), args[1], **kwargs)
        return function(*fixed(args), **{name: fixed(x) for name, x in kwargs.items()})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ([self.fixed()], 0)

    def __copy__(self, memo: Any = None) -> Number:
        return self

    __deepcopy__ = __copy__


def _add_operator(name: str, function: Callable[..., Any], reflected: bool = False) -> None:
    def method(self: Number, *others: Any) -> Any:
        args = (*others, self) if reflected else (self, *others)
        if others and type(others[0]) is TracedArray:
            return NotImplemented
        if not others or isinstance(others[0], _CONSTANTS):
            return self.arithmetic.apply(function, args)
        if is_array(others[0]) and self.varies:
            return function(*map(self._traced, args))
        return function(*fixed(args))

    setattr(Number, f"__{name}__", method)


def _add_conversion(name: str, function: Callable[..., Any]) -> None:
    setattr(Number, f"__{name}__", lambda self, *args: function(self.fixed(), *args))


for _name in "add and floordiv lshift mod mul or pow rshift sub truediv xor".split():
    _add_operator(_name, getattr(operator, f"__{_name}__"))
    _add_operator(f"r{_name}", getattr(operator, f"__{_name}__"), True)
for _name in "abs eq ge gt invert le lt ne neg pos".split():
    _add_operator(_name, getattr(operator, _name))
for _function in (divmod, round, math.ceil, math.floor, math.trunc):
    _add_operator(_function.__name__, _function)
_add_operator("rdivmod", divmod, True)
for _host in (complex, float, format, hash, int, operator.index, repr, str):
    _add_conversion(_host.__name__, _host)
