"""Runs the bodies of the special functions on the vectors of a kernel."""

from collections.abc import Callable
from typing import Any

from ...base.dtypes import BITS
from ...primitives.special.formula import FORMULAS, Maths
from . import elementary, powers
from .builder import Value, Variable


def _intrinsic(name: str) -> Callable[..., Value]:
    return lambda *args: args[0].code.intrinsic(name, *args)


def _patched(usual: Any, condition: Value, function: Callable[[], Any]) -> Any:
    code, several = condition.code, type(usual) is tuple
    results = [Variable(x) for x in (usual if several else [usual])]
    with code.when(code.any(condition)):
        for result, rare in zip(results, function() if several else [function()], strict=True):
            result.set(code.where(condition, rare, result.get()))
    return tuple([result.get() for result in results]) if several else results[0].get()


_ON_VECTORS = Maths(
    abs=abs,
    copysign=_intrinsic("copysign"),
    equal=Value.equals,
    exp=elementary.exp,
    floor=_intrinsic("floor"),
    log=elementary.log,
    log1p=elementary.log1p,
    pow=powers.pow,
    round=_intrinsic("rint"),
    sqrt=_intrinsic("sqrt"),
    where=lambda condition, a, b: condition.code.where(condition, a, b),
    exp_of_negative=elementary.exp_of_negative,
    patched=_patched,
    guard=lambda condition, a, b: a if isinstance(a, Value) else b,
    bits=0,
)


def emit_special(name: str, *args: Any) -> Value:
    """Emit a special function of some values, which its integer parameters follow."""
    operands = args[0].code.align(*[x for x in args if isinstance(x, Value)])
    maths = _ON_VECTORS._replace(bits=BITS[args[0].dtype])
    result: Value = FORMULAS[name](maths, *operands, *args[len(operands) :])
    return result
