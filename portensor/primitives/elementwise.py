"""Elementwise primitives. Their operands broadcast, and any but one may be a Python scalar."""

import cmath
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

from ..backends.base import Backend
from ..base.dtypes import INEXACT, KIND, SCALAR_KINDS
from ..base.shapes import broadcast
from ..base.types import Shape
from ..ir.batching import BatchedCall, broadcasting
from ..ir.cotangents import Masked
from ..ir.indexing_maps import broadcast_maps
from ..ir.primitive import PRIMITIVES, Primitive, Rule
from ..ir.trace import Tracer, backend_among, bind
from .formulas import conj, is_complex, nonzero


def _broadcast_shape(shapes: Sequence[Shape], *params: Any) -> Shape:
    return functools.reduce(broadcast, shapes)


def elementwise(name: str, signature: str, *vjp: Rule | None, **fields: Any) -> Primitive:
    """Define an elementwise primitive. With no ``vjp``, its derivative is 0 wherever it exists."""
    common: dict[str, Any] = {
        "shape": _broadcast_shape,
        "indexing": broadcast_maps,
        "batch": broadcasting,
        "fuses": True,
    }
    return Primitive(name, "elementwise", signature, vjp=vjp, **(common | fields))


def _by_operator(name: str, function: Rule) -> Rule:
    """On small arrays an operator is several times quicker than the namespace's function."""
    return lambda backend, args, dtype: (
        function(*args) if dtype in INEXACT and not backend.lazy else getattr(backend.xp, name)(*args)
    )


def _sign(xp: Any, g: Any, x: Any, y: Any) -> Any:
    if not is_complex(xp, x):
        return None
    return 1j * xp.conj(y) * (xp.imag(g * y) / nonzero(xp, xp.abs(x)))


def _sign_jvp(xp: Any, tangents: Sequence[Any], x: Any) -> Any:
    if not is_complex(xp, x):
        return None
    return 1j * xp.sign(x) * (xp.imag(tangents[0] * xp.conj(xp.sign(x))) / nonzero(xp, xp.abs(x)))


def _acosh(xp: Any, g: Any, x: Any) -> Any:
    return g / (xp.sqrt(x - 1) * xp.sqrt(x + 1))  # two roots, for the branch cut and against overflow


def _asinh(xp: Any, g: Any, x: Any) -> Any:
    return g / (xp.sqrt(x * x + 1) if is_complex(xp, x) else xp.hypot(x, xp.ones_like(x)))


_UNARY: dict[str, Rule] = {
    "abs": lambda xp, g, x: g * conj(xp, xp.sign(x)),
    "acos": lambda xp, g, x: -g / xp.sqrt((1 - x) * (1 + x)),
    "acosh": _acosh,
    "asin": lambda xp, g, x: g / xp.sqrt((1 - x) * (1 + x)),
    "asinh": _asinh,
    "atan": lambda xp, g, x: g / (x * x + 1),
    "atanh": lambda xp, g, x: g / ((1 - x) * (1 + x)),
    "conj": lambda xp, g: xp.conj(g),
    "cos": lambda xp, g, x: -g * xp.sin(x),
    "cosh": lambda xp, g, x: g * xp.sinh(x),
    "exp": lambda xp, g, y: g * y,
    "expm1": lambda xp, g, x: g * xp.exp(x),
    "log": lambda xp, g, x: g / x,
    "log10": lambda xp, g, x: g / (x * math.log(10)),
    "log1p": lambda xp, g, x: g / (x + 1),
    "log2": lambda xp, g, x: g / (x * math.log(2)),
    "negative": lambda xp, g: -g,
    "reciprocal": lambda xp, g, y: -g * y * y,
    "sin": lambda xp, g, x: g * xp.cos(x),
    "sinh": lambda xp, g, x: g * xp.cosh(x),
    "sqrt": lambda xp, g, y: g / (y * 2),
    "square": lambda xp, g, x: g * (x * 2),
    "tan": lambda xp, g, y: g * (y * y + 1),
    "tanh": lambda xp, g, y: g * (1 - y * y),
}
for _name, _rule in _UNARY.items():
    elementwise(_name, "x", _rule)
elementwise("sign", "x", _sign, jvp=_sign_jvp)
for _name in "bitwise_invert ceil floor logical_not round trunc".split():
    elementwise(_name, "x")
for _name in "isfinite isinf isnan signbit".split():
    elementwise(_name, "x", dtype="bool")
for _name in "equal greater greater_equal less less_equal not_equal".split():
    elementwise(_name, "a b", dtype="bool")
for _name in (
    "bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor floor_divide logical_and "
    "logical_or logical_xor"
).split():
    elementwise(_name, "a b")


def _of_base(xp: Any, g: Any, a: Any, b: Any) -> Any:
    if not hasattr(b, "dtype"):
        return None if b == 0 else g if b == 1 else g * (b * (a if b == 2 else a ** (b - 1)))
    # At 0 ** 0 the derivative is 0, not 0 times infinity.
    return g * (b * xp.where((b == 0) & (a == 0), 1, a) ** (b - 1))


def _of_exponent(xp: Any, g: Any, a: Any, y: Any) -> Any:
    if hasattr(a, "dtype"):
        return g * y * xp.log(nonzero(xp, a))
    real = not is_complex(xp, y)
    return g * y * (0 if a == 0 else cmath.log(a) if not real else math.log(a) if a > 0 else math.nan)


def _simple_power(args: Sequence[Any], dtype: str) -> Any:
    base, exponent = args
    if type(exponent) is float and exponent == 0.5 and KIND[dtype] == "f":
        return bind(PRIMITIVES["sqrt"], (base,), dtype)  # as NumPy and torch do, which shows at -0 and -inf
    # Each product of floats rounds. Those of integers are exact, and no kernel takes a signed power.
    whole = type(exponent) is int and KIND[dtype] in "iu" and 2 <= exponent < 128
    if not whole and (type(exponent) not in (int, float) or exponent not in (2, 3, 4) or KIND[dtype] != "f"):
        return None
    result = base
    for bit in f"{int(exponent):b}"[1:]:
        result = bind(PRIMITIVES["square"], (result,), dtype)
        if bit == "1":
            result = bind(MULTIPLY, (result, base), dtype)
    return result


def _share(xp: Any, g: Any, loses: Any, ties: Any) -> Any:
    return xp.where(loses, 0, xp.where(ties, g * 0.5, g))


def _over_squares(xp: Any, g: Any, top: Any, a: Any, b: Any) -> Any:
    length = nonzero(xp, xp.hypot(a, b))
    return g * (top / length) / length


def _weight(xp: Any, g: Any, mine: Any, other: Any) -> Any:
    """The logistic function of the difference, which ``exp(mine - y)`` would round away for large values."""
    difference = mine - other
    difference = xp.where(xp.isnan(difference) & (mine == other), 0, difference)  # equal infinities
    below = difference < 0
    small = xp.exp(xp.where(below, difference, -difference))
    return g * xp.where(below, small, 1) / (small + 1)


def _same(xp: Any, g: Any) -> Any:
    return g


ADD = elementwise("add", "a b", _same, _same, impl=_by_operator("add", operator.add), fuses=False)
SUBTRACT = elementwise(
    "subtract", "a b", _same, lambda xp, g: -g, impl=_by_operator("subtract", operator.sub)
)
MULTIPLY = elementwise(
    "multiply",
    "a b",
    lambda xp, g, b: g * b,
    lambda xp, g, a: g * a,
    impl=_by_operator("multiply", operator.mul),
)
DIVIDE = elementwise(
    "divide",
    "a b",
    lambda xp, g, b: g / b,
    lambda xp, g, b, y: -g * y / b,
    impl=_by_operator("divide", operator.truediv),
)
#: Those that keep a real floating dtype, and always give a new array, in every library.
SMOOTH = (*[PRIMITIVES[name] for name in _UNARY if name != "conj"], ADD, SUBTRACT, MULTIPLY, DIVIDE)
POW = elementwise("pow", "a b", _of_base, _of_exponent, expand=_simple_power)
elementwise("remainder", "a b", _same, lambda xp, g, a, b: -g * (a // b))
elementwise("nextafter", "a b", _same)
elementwise("copysign", "a b", lambda xp, g, a, y: g * xp.sign(a) * xp.sign(y))
MAXIMUM = elementwise(
    "maximum",
    "a b",
    lambda xp, g, a, b: _share(xp, g, a < b, a == b),
    lambda xp, g, a, b: _share(xp, g, b < a, a == b),
)
MINIMUM = elementwise(
    "minimum",
    "a b",
    lambda xp, g, a, b: _share(xp, g, a > b, a == b),
    lambda xp, g, a, b: _share(xp, g, b > a, a == b),
)
elementwise(
    "hypot",
    "a b",
    lambda xp, g, a, y: g * (a / nonzero(xp, y)),
    lambda xp, g, b, y: g * (b / nonzero(xp, y)),
)
elementwise(
    "atan2",
    "a b",
    lambda xp, g, a, b: _over_squares(xp, g, b, a, b),
    lambda xp, g, a, b: _over_squares(xp, g, -a, a, b),
)
elementwise(
    "logaddexp", "a b", lambda xp, g, a, b: _weight(xp, g, a, b), lambda xp, g, a, b: _weight(xp, g, b, a)
)


def _bound(name: str, extreme: Primitive, beyond: Rule) -> Primitive:
    """Define one side of a clip, which is an extreme whose ties all go to ``x``."""
    return elementwise(
        name,
        "x bound",
        lambda xp, g, x, bound: xp.where(beyond(x, bound), 0, g),
        lambda xp, g, x, bound: xp.where(beyond(x, bound), g, 0),
        impl=extreme.impl,
        expand=lambda args, dtype: bind(extreme, args, dtype),
    )


CLIP_MIN, CLIP_MAX = _bound("clip_min", MAXIMUM, operator.lt), _bound("clip_max", MINIMUM, operator.gt)


def _where(backend: Backend, args: Sequence[Any], dtype: str, masks: bool) -> Any:
    condition, a, b = args
    if type(a) in SCALAR_KINDS and type(b) in SCALAR_KINDS:
        a = backend.asarray(a, dtype, condition)
    return backend.xp.where(condition, a, b)


def _if_true(xp: Any, g: Any, condition: Any, masks: bool) -> Any:
    chosen = xp.where(condition, g, 0)
    return Masked(chosen, condition) if masks else chosen


def _if_false(xp: Any, g: Any, condition: Any, masks: bool) -> Any:
    chosen = xp.where(condition, 0, g)
    return Masked(chosen, ~condition) if masks else chosen


#: With ``masks``, the side that is not chosen may hold NaN.
WHERE = elementwise("where", "condition a b; masks", None, _if_true, _if_false, impl=_where)
#: A cast, which to the same dtype is a copy.
ASTYPE = elementwise(
    "astype",
    "x",
    _same,
    impl=lambda backend, args, dtype: backend.xp.astype(backend.finish(args[0]), backend.dtypes[dtype]),
    linear=(0,),  # so that the tangent of a copy is a copy too
    fuses=False,
)
#: A scalar, in the shape (and the chunks) of ``x``.
FULL_LIKE = elementwise(
    "full_like",
    "x value",
    impl=lambda backend, args, dtype: backend.xp.full_like(*args, dtype=backend.dtypes[dtype]),
)
REAL = Primitive("real", "view", shape=_broadcast_shape, vjp=[_same], linear=(0,), batch=broadcasting)
IMAG = Primitive(
    "imag",
    "library",
    vjp=[lambda xp, g, x: xp.astype(g, x.dtype) * -1j],
    linear=(0,),
    batch=broadcasting,
)
STOP_GRADIENT = Primitive(
    "stop_gradient",
    "library",
    vjp=(),
    batch=broadcasting,
    expand=lambda args, dtype: args[0] if isinstance(args[0], Tracer) else None,
)
#: Two equal values. Derivatives go through the first, and the compiler computes only the second.
SHORTCUT = Primitive(
    "shortcut",
    "library",
    "general quick",
    portable=lambda xp, general, quick: general,
    vjp=[_same],
    jvp=lambda xp, tangents, general, quick: tangents[0],
    batch=lambda call: call.again(call.all_mapped()),
    expand=lambda args, dtype: args[1] if isinstance(args[1], Tracer) else None,
)
#: The values of ``new`` with the derivative of ``old``, which is what a write under ``no_grad`` leaves.
STRAIGHT_THROUGH = Primitive(
    "straight_through",
    "library",
    "old new",
    lambda backend, args, dtype: backend.autograd.straight_through(*args) if backend.autograd else args[1],
    vjp=[_same],
    jvp=lambda xp, tangents, old, new: tangents[0],
    batch=lambda call: call.again(call.all_mapped()),
)


def _batched_check(call: BatchedCall, message: str) -> Any:
    """Line ``valid`` up with ``x``, in its axes and in its chunks, which the result must keep."""
    x, valid = call.all_mapped()[0], call.aligned()[1]
    if call.mapped[1] and backend_among([x]).lazy and 0 not in x.shape:
        like = bind(PRIMITIVES["slice"], (x,), call.dtype, tuple(map(range, valid.shape)))
        valid = bind(PRIMITIVES["chunk_like"], (valid, like), "bool")
    elif call.mapped[1]:
        valid = bind(PRIMITIVES["all"], (valid,), "bool", tuple(range(len(valid.shape))), False)
    return call.again([x, valid], message)


#: ``x``, once ``valid``, which broadcasts to it, is seen to be all true.
CHECKED = Primitive(
    "checked",
    "library",
    "x valid; message",
    vjp=[_same],
    jvp=lambda xp, tangents, *rest: tangents[0],
    batch=_batched_check,
)
