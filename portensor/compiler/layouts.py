"""The layout that the array library would give a deferred value. It decides whether a reshape is a view."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from ..backends import Backend, MemoryBackend, Shape
from ..backends.layout import axis_order, blank, dense, element_strides, phantom
from ..backends.registry import backend_of
from ..base.settings import LARGE_TRACED, SETTINGS
from ..ir.primitive import SCALAR, Primitive
from ..ir.terms import Term, ancestors
from ..ir.trace import Call, bind, dtype_of
from ..primitives.elementwise import ASTYPE
from ..primitives.reductions import CUMULATIVE_PROD, CUMULATIVE_SUM
from ..primitives.shapes import ARRANGE, CONCAT, RESHAPE, ROLL
from .compile import is_large, plan_for
from .loop_nest import dense_strides

#: An operand's shape, dtype and strides. A Python scalar has no strides.
_Operand = tuple[Shape, str, Shape | None]
# Beside elementwise primitives and reductions, those whose layout follows their operands'.
_FOLLOWERS = CONCAT, CUMULATIVE_PROD, CUMULATIVE_SUM, ROLL
_COPY = Call("a copy", lambda x: bind(ASTYPE, (x,), dtype_of(x)), ASTYPE, LARGE_TRACED)


def _is_row_major(shape: Shape, strides: Shape) -> bool:
    return len(shape) < 2 or axis_order(shape, strides) == list(range(len(shape)))


def _of_view(primitive: Primitive, operand: _Operand, shape: Shape, params: tuple[Any, ...]) -> Shape:
    x = phantom(1, operand[0], operand[2] or ())
    if primitive is not RESHAPE:
        return tuple(primitive.impl(backend_of(x), [x], "", *params).strides)
    try:
        return tuple(x.reshape(shape, copy=False).strides)
    except ValueError:
        return dense(shape)


def _miniature(backend: Backend, shape: Shape, dtype: str, strides: Shape | None) -> Any:
    if strides is None:
        return 1
    sizes = tuple([min(size, 2) for size in shape])
    stored = tuple([size if stride else min(size, 1) for size, stride in zip(sizes, strides, strict=True)])
    x = blank(backend, backend.xp.empty(0, device="cpu"), stored, dtype, strides)
    x[...] = 1
    return backend.xp.broadcast_to(x, sizes)


@lru_cache(maxsize=4096)
def _inferred(
    backend: Backend,
    primitive: Primitive,
    operands: tuple[_Operand, ...],
    shape: Shape,
    dtype: str,
    params: tuple[Any, ...],
) -> Shape:
    if primitive.kind == "view":
        strides = _of_view(primitive, operands[0], shape, params)
        copies = min(strides, default=0) < 0 and not backend.assigns_any_view  # torch cannot go backwards.
        return dense(shape, axis_order(shape, strides)) if copies else strides
    usual = all(_is_row_major(each, strides or ()) for each, _, strides in operands)
    if usual or 0 in shape or not (primitive.kind in ("elementwise", "reduction") or primitive in _FOLLOWERS):
        return dense(shape)
    # Each library has rules of its own for operands that disagree, so it is asked, on tiny arrays.
    tiny = [_miniature(backend, *each) for each in operands]
    result = backend.without_warnings(primitive.impl, backend, tiny, dtype, *params)
    return dense(shape, axis_order(result.shape, element_strides(result)))


def strides_of(backend: Backend, term: Term) -> Shape:
    """Return a term's strides, in elements."""
    if term.strides is None:
        for each in ancestors([term], lambda other: other.strides is not None):
            if each.args:
                operands = [
                    (x.shape, x.dtype, None if x.primitive is SCALAR else x.strides) for x in each.args
                ]
                arguments = each.primitive, tuple(operands), each.shape, each.dtype, each.params
                each.strides = _inferred(backend, *arguments)
            else:
                each.strides = () if each.primitive is SCALAR else element_strides(each.value)
    return term.strides or ()


def is_copy(backend: Backend, term: Term) -> bool:
    """Whether a term is a reshape that the library would make by copying."""
    if term.primitive is not RESHAPE or len(term.args[0].shape) < 2:
        return False
    try:
        phantom(1, term.args[0].shape, strides_of(backend, term.args[0])).reshape(term.shape, copy=False)
    except ValueError:
        return True
    return False


def may_be_permuted(backend: Any, terms: Sequence[Term]) -> bool:
    """Whether any of some terms starts a layout that is not row-major."""
    for term in terms:
        if term.strides is not None and term.args and not _is_row_major(term.shape, term.strides):
            return True
        if term.primitive is ARRANGE:
            order = [axis for axis in term.params[0] if axis is not None]
        elif not term.args and len(term.shape) > 1:
            pairs = zip(backend.strides(term.value), term.shape, strict=True)
            order = [-abs(stride) for stride, size in pairs if stride and size > 1]
        else:
            continue
        if order != sorted(order):
            return True
    return False


def laid_out(backend: Backend, x: Any, strides: Shape) -> Any:
    """Return an array, or a copy of it, whose axes lie in memory as they do with these strides."""
    order = axis_order(x.shape, strides)
    if axis_order(x.shape, element_strides(x)) == order:
        return x
    shape, dtype = tuple(x.shape), backend.names[x.dtype]
    runner = plan_for(_COPY, backend, "cpu", [x]).runner if is_large(_COPY, [x]) else None
    if runner is None or not isinstance(backend, MemoryBackend):
        backend.write(copy := blank(backend, x, shape, dtype, dense(shape, order)), x)
    else:
        runner.assign(
            [x], SETTINGS.get(), copy := backend.empty(shape, dtype, dense_strides(shape, order, dtype))
        )
    return copy
