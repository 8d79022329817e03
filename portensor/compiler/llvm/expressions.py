"""The lowering of each elementwise primitive to LLVM IR. No input reaches undefined behaviour."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

from ...base import system
from ...base.dtypes import BITS, HALVES, KIND, integer_range
from ...primitives.special import FORMULAS
from ...primitives.threefry import threefry
from . import elementary, exact, powers, trigonometry
from .builder import Value, Variable, suffix_of
from .special import emit_special

Emitter = Callable[..., Value]


def _is_nan(x: Value) -> Value:
    return x.binary(x, "fcmp uno", "icmp ne", dtype="bool")


def _extreme(better: Emitter, a: Value, b: Value) -> Value:
    chosen = a.code.where(better(a, b), a, b)
    if KIND[a.dtype] != "f":
        return chosen
    # The choice keeps a NaN in b. One in a sets every bit, which is a NaN too, and quicker than a select.
    raw = f"int{BITS[a.dtype]}"
    return (chosen.view(raw) | _is_nan(a).convert("sext", raw)).view(a.dtype)


def _sign(x: Value) -> Value:
    code = x.code
    return code.where(x > 0, 1, code.where(x < 0, -1, code.where(x.equals(0), 0, x)))


def _floor_divmod(a: Value, b: Value) -> tuple[Value, Value]:
    """Divide as NumPy does: by zero gives 0, and the least integer by -1 wraps."""
    code = a.code
    a, b = code.align(a, b)
    trapping = b.equals(0) | b.equals(-1) if KIND[a.dtype] == "i" else b.equals(0)
    divisor = code.where(trapping, 1, b)

    def by_floats() -> (
        Value
    ):  # Processors divide vectors of floats but not of integers. Below 2**52 it is exact.
        ratio = astype(a, "float64") / astype(divisor, "float64")
        return ratio.convert("fptosi" if KIND[a.dtype] == "i" else "fptoui", a.dtype)

    if BITS[a.dtype] < 64:
        quotient = by_floats()
    elif a.lanes:
        found = Variable(a)
        large = code.any(
            (code.where(a < 0, -a, a) | code.where(divisor < 0, -divisor, divisor)).view("uint64") >= 1 << 52
        )
        with code.when(large):
            found.set(a / divisor)
        with code.when(~large):
            found.set(by_floats())
        quotient = found.get()
    else:
        quotient = a / divisor
    rest = a - quotient * divisor
    below = rest.differs(0) & ((rest ^ b) < 0)
    floored = code.where(trapping, a * b, code.where(below, quotient - 1, quotient))
    return floored, code.where(below, rest + b, rest)


def _shift(left: bool, a: Value, b: Value) -> Value:
    code, bits = a.code, BITS[a.dtype]
    within = b.view(f"uint{bits}") < bits
    count = code.where(within, b, bits - 1)
    if not left and KIND[a.dtype] == "i":
        return a >> count
    return code.where(within, a << count if left else a >> count, 0)


def _from_half(x: Value) -> Value:
    if x.dtype == "float16":
        return x.convert("fpext", "float32")
    return (x.convert("zext", "uint32") << 16).view("float32")


def _to_half(x: Value, dtype: str) -> Value:
    if dtype == "float16":
        return x.convert("fptrunc", dtype)
    raw = x.view("uint32")
    nearest_even = (raw + 0x7FFF + (raw >> 16 & 1)) >> 16
    return x.code.where(_is_nan(x), 0x7FC0, nearest_even).convert("trunc", dtype)


def _to_integer(x: Value, dtype: str) -> Value:
    # The standard leaves values out of range open. Like NumPy, this takes the processor's answer: Arm
    # saturates, and x86 gives the least integer.
    wide = "int64" if BITS[dtype] == 64 else "int32"
    if system.ARM:
        cast = f"llvm.fptosi.sat.{suffix_of(wide, x.lanes)}.{suffix_of(x.dtype, x.lanes)}"
        return astype(x.code.call(cast, [x], wide, x.lanes), dtype)
    low = integer_range(wide)[0]
    fitting = x.code.where(abs(x) < -float(low), x, float(low))
    return astype(fitting.convert("fptosi", wide), dtype)


def astype(x: Value, dtype: str) -> Value:
    """Cast a value."""
    if x.dtype == dtype:
        return x
    if x.dtype in HALVES:
        return astype(_from_half(x), dtype)
    if dtype in HALVES:
        return _to_half(astype(x, "float32"), dtype)
    if dtype == "bool":
        return x.differs(0)
    if x.dtype == "bool":
        return x.code.where(x, x.code.constant(1, dtype), 0)
    signed, wider = KIND[x.dtype] == "i", BITS[dtype] > BITS[x.dtype]
    if KIND[x.dtype] == "f":
        return (
            x.convert("fpext" if wider else "fptrunc", dtype) if KIND[dtype] == "f" else _to_integer(x, dtype)
        )
    if KIND[dtype] == "f":
        return x.convert("sitofp" if signed else "uitofp", dtype)
    if BITS[dtype] == BITS[x.dtype]:
        return x.view(dtype)
    return x.convert(("sext" if signed else "zext") if wider else "trunc", dtype)


def in_memory(dtype: str) -> str:
    """Return the dtype that a value is loaded and stored as."""
    return "uint8" if dtype == "bool" else "uint16" if dtype in HALVES else dtype


def from_memory(raw: Value, dtype: str) -> Value:
    """Return what was loaded as a value of ``dtype``."""
    return raw.view(dtype) if dtype in HALVES else astype(raw, dtype)


def to_memory(x: Value) -> Value:
    """Return a value as it is stored."""
    return x.view(in_memory(x.dtype)) if x.dtype in HALVES else astype(x, in_memory(x.dtype))


def _contracted(function: Emitter, *args: Any) -> Value:
    args[0].code.contracting = True
    result = function(*args)
    args[0].code.contracting = False
    return result


def _approximations(module: ModuleType, names: str) -> dict[str, Emitter]:
    return {name: partial(_contracted, getattr(module, name)) for name in names.split()}


def _intrinsic(name: str, *args: Value) -> Value:
    return args[0].code.intrinsic(name, *args)


def _rounding(name: str, x: Value) -> Value:
    return _intrinsic(name, x) if KIND[x.dtype] == "f" else x


_ROUNDINGS = {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "rint"}

#: Emitters by name, under the kinds of dtype that their operands may have.
_BY_KINDS: dict[str, dict[str, Emitter]] = {
    "biuf": {
        "equal": Value.equals,
        "not_equal": Value.differs,
        "less": operator.lt,
        "less_equal": operator.le,
        "greater": operator.gt,
        "greater_equal": operator.ge,
        "maximum": partial(_extreme, operator.gt),
        "minimum": partial(_extreme, operator.lt),
        "isnan": _is_nan,
        "where": lambda condition, a, b: condition.code.where(condition, a, b),
    },
    "iuf": {
        "add": operator.add,
        "subtract": operator.sub,
        "multiply": operator.mul,
        "negative": operator.neg,
        "square": lambda x: x * x,
        "abs": abs,
        "sign": _sign,
        "conj": lambda x: x,
        **{name: partial(_rounding, intrinsic) for name, intrinsic in _ROUNDINGS.items()},
    },
    "biu": {
        "bitwise_and": operator.and_,
        "bitwise_or": operator.or_,
        "bitwise_xor": operator.xor,
        "bitwise_invert": operator.invert,
        "isinf": lambda x: x.code.constant(False, "bool", x.lanes),
        "isfinite": lambda x: x.code.constant(True, "bool", x.lanes),
        "signbit": lambda x: x < 0,
    },
    "iu": {
        "floor_divide": lambda a, b: _floor_divmod(a, b)[0],
        "remainder": lambda a, b: _floor_divmod(a, b)[1],
        "bitwise_left_shift": partial(_shift, True),
        "bitwise_right_shift": partial(_shift, False),
    },
    # Libraries raise on a negative power of a signed integer, which a kernel cannot.
    "u": {"pow": powers.unsigned_pow},
    "i": {"threefry0": lambda *args: threefry(*args)[0], "threefry1": lambda *args: threefry(*args)[1]},
    "b": {
        **dict.fromkeys(("logical_and", "multiply"), operator.and_),
        **dict.fromkeys(("logical_or", "add"), operator.or_),
        "logical_xor": operator.xor,
        "logical_not": operator.invert,
    },
    "f": {
        "divide": operator.truediv,
        "remainder": exact.remainder,
        "floor_divide": exact.floor_divide,
        "nextafter": exact.nextafter,
        "reciprocal": lambda x: x.like(1) / x,
        "sqrt": partial(_intrinsic, "sqrt"),
        "copysign": partial(_intrinsic, "copysign"),
        "signbit": lambda x: x.view(f"int{BITS[x.dtype]}") < 0,
        "isinf": lambda x: abs(x).equals(math.inf),
        "isfinite": lambda x: abs(x) < math.inf,
        **_approximations(elementary, "exp expm1 log log1p log2 log10 logaddexp"),
        **_approximations(elementary, "sinh cosh tanh asinh acosh atanh"),
        **_approximations(trigonometry, "sin cos tan asin acos atan atan2"),
        **_approximations(powers, "pow hypot"),
        **{name: partial(_contracted, partial(emit_special, name)) for name in FORMULAS},
    },
}
_EMITTERS = {
    (name, kind): emit for kinds, group in _BY_KINDS.items() for kind in kinds for name, emit in group.items()
}


def can_emit(name: str, dtype: str, operand_dtypes: Sequence[str]) -> bool:
    """Whether ``emit`` covers an elementwise primitive. Half floats are only moved and cast."""
    source = operand_dtypes[-1]
    if any(KIND[each] == "c" for each in (dtype, *operand_dtypes)):
        return False
    if name == "astype":
        # Libraries differ on large floats cast to unsigned, and a cast through float32 rounds twice.
        unsigned = KIND[source] == "f" and dtype in ("uint32", "uint64")
        return not unsigned and not (source == "float64" and dtype in HALVES)
    return name == "full_like" or (source not in HALVES and (name, KIND[source]) in _EMITTERS)


def op_name(name: str, params: Sequence[Any]) -> str:
    """Return a kernel's name for an elementwise primitive, with the parameters of a special function."""
    return " ".join([name, *map(str, params)]) if name in FORMULAS else name


def emit(op: str, dtype: str, args: Sequence[Value]) -> Value:
    """Emit an elementwise primitive, named as by `op_name`, with a result of ``dtype``."""
    if op == "astype":
        return astype(args[0], dtype)
    name, *params = op.split()
    return _EMITTERS[name, KIND[args[-1].dtype]](*args, *map(int, params))


def identity(reduction: str, dtype: str) -> float:
    """Return a reduction's identity element."""
    if reduction in ("sum", "prod"):
        return int(reduction == "prod")
    low, high = (-math.inf, math.inf) if KIND[dtype] == "f" else integer_range(dtype)
    return low if reduction == "max" else high
