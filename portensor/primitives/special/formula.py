"""How a special function becomes a primitive, and what its body is written with.

A body is ``body(m, *operands, *params)``, for operands of float32 or float64. They are arrays, or the vectors
of a kernel. It uses the arithmetic and ordering operators, and the functions of `Maths`.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...backends.registry import array_namespace, backend_of
from ...base.dtypes import BITS, HALVES, KIND
from ...ir.primitive import PRIMITIVES, Rule
from ..elementwise import elementwise

Function = Callable[..., Any]
#: The body of each special function, by the name of its primitive.
FORMULAS: dict[str, Function] = {}


class Maths(NamedTuple):
    """The functions that a body may call. The first few are the array API's."""

    abs: Function
    copysign: Function
    equal: Function
    exp: Function
    floor: Function
    log: Function
    log1p: Function
    pow: Function
    round: Function
    sqrt: Function
    where: Function
    #: ``exp`` for arguments from 0 down to just past where it underflows.
    exp_of_negative: Function
    #: ``patched(usual, condition, function)`` is ``where(condition, function(), usual)``, also for tuples. A
    #: kernel skips the function where the condition holds in no lane.
    patched: Function
    #: ``guard(condition, a, b)`` is ``where(condition, a, b)``, with a harmless number for one of ``a`` and
    #: ``b``. It keeps unused values finite for a library's autograd. A kernel just takes the other.
    guard: Function
    #: The width of the operands.
    bits: int


def _on_arrays(xp: Any, bits: int) -> Maths:
    def patched(usual: Any, condition: Any, function: Function) -> Any:
        if type(usual) is not tuple:
            return xp.where(condition, function(), usual)
        return tuple([xp.where(condition, a, b) for a, b in zip(function(), usual, strict=True)])

    standard = (xp.abs, xp.copysign, operator.eq, xp.exp, xp.floor, xp.log, xp.log1p, xp.pow, xp.round)
    return Maths(*standard, xp.sqrt, xp.where, xp.exp, patched, xp.where, bits)


@dataclass(frozen=True)
class OnArrays:
    """A special function with its parameters, as a function of arrays that are not lazy."""

    name: str
    params: tuple[int, ...]

    def __call__(self, *operands: Any) -> Any:
        backend, xp, dtype = backend_of(operands[0]), array_namespace(*operands), operands[0].dtype
        name = backend.dtype_name(dtype)
        if name in HALVES:
            return xp.astype(self(*[xp.astype(x, backend.dtypes["float32"]) for x in operands]), dtype)
        return backend.without_warnings(
            FORMULAS[self.name], _on_arrays(xp, BITS[name]), *operands, *self.params
        )

    def tangent(self, xp: Any, y: Any, operands: Sequence[Any], tangents: Sequence[Any]) -> Any:
        """Return the result's tangent by the primitive's own rules."""
        known = (y, None, None, *operands, *self.params)
        rules: Any = PRIMITIVES[self.name].rules
        return sum([rule(xp, t, *pick(known)) for (rule, pick), t in zip(rules, tangents, strict=True)])


def special(signature: str, *vjp: Rule) -> Callable[[Function], Function]:
    """Make an elementwise primitive of a body. Its parameters, if it has any, are integers."""

    def define(body: Function) -> Function:
        name, arity = body.__name__, len(vjp)

        def portable(xp: Any, *args: Any) -> Any:
            like = next(x for x in args if hasattr(x, "dtype"))
            backend = backend_of(like)
            dtype = backend.dtype_name(like.dtype)
            if KIND[dtype] != "f":
                raise TypeError(f"{name} needs a real floating dtype, got {dtype}")
            operands = [x if hasattr(x, "dtype") else backend.asarray(x, dtype, like) for x in args[:arity]]
            return xp.as_one_step(OnArrays(name, args[arity:]), *operands)

        FORMULAS[name] = body
        elementwise(name, signature, *vjp, portable=portable)
        return body

    return define


def polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """Evaluate a polynomial, given lowest power first, by Horner's rule."""
    total: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def rational(x: Any, coefficients: Sequence[Sequence[float]]) -> Any:
    """Evaluate the ratio of two polynomials."""
    return polynomial(x, coefficients[0]) / polynomial(x, coefficients[1])


def at_most(m: Maths, x: Any, bound: float) -> Any:
    """Clamp from above. NaN is kept."""
    return m.where(x > bound, bound, x)
