"""Records elementwise primitives and reductions. Complex numbers become pairs of real values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from ..backends import Backend
from ..base.dtypes import HALVES, KIND, SCALAR_KINDS
from ..base.types import Shape
from ..compiler.llvm.expressions import identity
from ..ir.graph import Node as GraphNode
from ..ir.primitive import PRIMITIVES, Primitive
from ..primitives import elementwise as p
from ..primitives.reductions import REDUCTIONS, SUM, VECTOR_NORM
from ..targets.cpu.target import cpu_for
from .geometry import ITEM, packed
from .nodes import View
from .trace import PARTS, RULES, JitTrace, _layout, records

Pair = tuple[View, View]


@cache
def _emits(backend: Backend, primitive: Primitive, dtype: str, given: str) -> bool:
    if primitive.name == "pow" and KIND[dtype] != "f":  # NumPy refuses a negative power.
        return False
    return cpu_for(backend).emits(GraphNode(primitive, (), dtype), [given])


def apply(name: str, *args: Any) -> View:
    """Record an elementwise primitive, whose result has the dtype of its last array or is boolean."""
    primitive, x = PRIMITIVES[name], next(x for x in reversed(args) if type(x) is View)
    params = (False,) if primitive is p.WHERE else ()
    y: View = x.trace.process_primitive(primitive, args, primitive.dtype or x.dtype_name, params)
    return y


def cast(x: View, dtype: str) -> View:
    """Return a value in a dtype."""
    y: View = x if x.dtype_name == dtype else x.trace.process_primitive(p.ASTYPE, [x], dtype, ())
    return y


def _elementwise(primitive: Primitive, trace: JitTrace, args: Sequence[Any], dtype: str, *params: Any) -> Any:
    if primitive.expand is not None and (result := primitive.expand(args, dtype, *params)) is not None:
        return result
    like = args[0] if type(args[0]) is View else next(x for x in args if type(x) is View)
    working = like.dtype_name if primitive.dtype else dtype
    views = [x if type(x) is View else trace.scalar(x, working, like.backend) for x in args]
    given = views[-1].dtype_name
    if _emits(like.backend, primitive, dtype, given):
        return trace.compute(primitive, views, dtype, params)
    if primitive is p.POW and dtype in PARTS and type(args[1]) in SCALAR_KINDS and args[1] == 2:
        return apply("square", views[0])
    if (dtype in PARTS or given in PARTS) and given not in HALVES:
        return _on_parts(trace, primitive, views, dtype, params)
    return None


for _primitive in PRIMITIVES.values():
    if _primitive.kind == "elementwise":
        RULES[_primitive] = partial(_elementwise, _primitive)


@records(p.ASTYPE)
def _astype(trace: JitTrace, args: Sequence[View], dtype: str) -> Any:
    return trace.own(args[0]) if args[0].dtype_name == dtype else _elementwise(p.ASTYPE, trace, args, dtype)


@records(p.FULL_LIKE)
def _full_like(trace: JitTrace, args: Sequence[Any], dtype: str) -> View:
    x, value = args
    value = value if type(value) is View else trace.scalar(value, dtype, x.backend)
    return trace.copy(value.stretched(x.shape), packed(x.shape, x.strides, ITEM[dtype]))


records(p.STOP_GRADIENT)(lambda trace, args, dtype: args[0])
records(p.STRAIGHT_THROUGH)(lambda trace, args, dtype: args[1])


# Complex numbers


def _part(x: View, place: int) -> View:
    real = PARTS[x.dtype_name]
    return x.moved(place * ITEM[real], x.shape, x.strides, real)


records(p.REAL)(lambda trace, args, dtype: _part(args[0], 0))
records(p.IMAG)(lambda trace, args, dtype: _part(args[0], 1))


def parts(x: View) -> Pair:
    """Return the real and the imaginary part of a complex value."""
    if (known := x.node.parts) is not None and x.coincides(known[0]):
        return known[1:]
    return _part(x, 0), _part(x, 1)


def joined(trace: JitTrace, pair: Sequence[View], shape: Shape, dtype: str, strides: Any = None) -> View:
    """Return a complex value. It is stored only if something other than a kernel reads it."""
    y, pair = trace.empty(shape, dtype, pair[0].backend, strides), [x.stretched(shape) for x in pair]
    if 0 not in shape:
        for place, part in enumerate(pair):
            y = y.on(trace.write(_part(y, place), part).node)
        y.node.parts = y, pair[0], pair[1]
    return y


def _multiply(a: Pair, b: Pair) -> Pair:
    return (
        apply("subtract", apply("multiply", a[0], b[0]), apply("multiply", a[1], b[1])),
        apply("add", apply("multiply", a[0], b[1]), apply("multiply", a[1], b[0])),
    )


def _divide(a: Pair, b: Pair) -> Pair:
    """Smith's method, which scales by the larger part of the divisor."""
    wide = apply("greater_equal", apply("abs", b[0]), apply("abs", b[1]))
    large, small, first, second = (apply("where", wide, x, y) for x, y in (b, b[::-1], a, a[::-1]))
    zero = apply("equal", large, 0.0)
    ratio = apply("where", zero, 0.0, apply("divide", small, large))
    scale = apply("where", zero, 0.0, apply("add", large, apply("multiply", small, ratio)))
    real = apply("add", first, apply("multiply", second, ratio))
    imaginary = apply("subtract", second, apply("multiply", first, ratio))
    imaginary = apply("where", wide, imaginary, apply("negative", imaginary))
    return apply("divide", real, scale), apply("divide", imaginary, scale)


def _each(name: str) -> Callable[..., Any]:
    return lambda *pairs: tuple([apply(name, *each) for each in zip(*pairs, strict=True)])


_ON_PAIRS: dict[str, Callable[..., Any]] = {
    **{name: _each(name) for name in ("add", "negative", "subtract")},
    "abs": lambda a: apply("hypot", *a),
    "conj": lambda a: (a[0], apply("negative", a[1])),
    "divide": _divide,
    "equal": lambda a, b: apply("logical_and", *_each("equal")(a, b)),
    "multiply": _multiply,
    "not_equal": lambda a, b: apply("logical_or", *_each("not_equal")(a, b)),
    "square": lambda a: _multiply(a, a),
    "where": lambda condition, a, b: _each("where")((condition, condition), a, b),
}


def _on_parts(trace: JitTrace, primitive: Primitive, args: Sequence[View], dtype: str, params: Any) -> Any:
    given = [parts(x) if x.dtype_name in PARTS else x for x in args]
    if primitive is p.ASTYPE and dtype in PARTS:
        pair: Any = (
            given[0]
            if type(given[0]) is tuple
            else (args[0], trace.scalar(0.0, PARTS[dtype], args[0].backend))
        )
        result: Any = [cast(x, PARTS[dtype]) for x in pair]
    elif primitive.name in _ON_PAIRS:
        result = _ON_PAIRS[primitive.name](*given)
    else:
        return None
    if type(result) is View:
        return result
    types = [(x.shape, x.strides, x.dtype_name) for x in args]
    shape, strides = _layout(args[0].backend, primitive, dtype, params, *types)
    return joined(trace, result, shape, dtype, strides)


# Reductions


def reduced(primitive: Primitive, trace: JitTrace, args: Sequence[View], dtype: str, *params: Any) -> Any:
    """The rule of a reduction."""
    (x,) = args
    if dtype in PARTS and primitive is SUM:
        pair = [reduced(SUM, trace, [part], PARTS[dtype], *params) for part in parts(x)]
        return joined(trace, pair, pair[0].shape, dtype)
    if dtype in HALVES or x.dtype_name in PARTS:
        return None
    if 0 in x.shape:
        name = primitive.name
        value = trace.scalar(name == "all" if dtype == "bool" else identity(name, dtype), dtype, x.backend)
        return trace.copy(value.stretched(primitive.shape([x.shape], *params)))
    return trace.compute(primitive, args, dtype, params)


for _primitive in REDUCTIONS.values():
    RULES[_primitive] = partial(reduced, _primitive)


@records(VECTOR_NORM)
def _norm(
    trace: JitTrace, args: Sequence[View], dtype: str, axes: Shape, keepdims: bool, order: float
) -> Any:
    """The usual orders. The 2-norm is scaled by the largest element, so that its squares do not overflow."""
    (x,) = args
    if x.dtype_name not in ("float32", "float64") or order not in (1, 2) or 0 in x.shape:
        return None
    sizes = apply("abs", x)
    if order == 1:
        return reduced(SUM, trace, [sizes], dtype, axes, keepdims)
    top = reduced(REDUCTIONS["max"], trace, [sizes], dtype, axes, True)
    top = apply("where", apply("logical_and", apply("isfinite", top), apply("greater", top, 0.0)), top, 1.0)
    total = reduced(SUM, trace, [apply("square", apply("divide", x, top))], dtype, axes, True)
    norm = apply("multiply", apply("sqrt", total), top)
    return norm if keepdims else norm.arranged([axis for axis in range(len(x.shape)) if axis not in axes])
