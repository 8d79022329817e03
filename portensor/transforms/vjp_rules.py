"""Runs the VJP rules of one node of the tape: traced, fused if it is large, and under a cotangent's mask."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..backends.registry import is_array
from ..base.settings import LARGE_TRACED, SETTINGS
from ..base.slicing import backwards, is_basic
from ..frontend.array import OPTIONS, with_namespace
from ..ir.cotangents import Masked, Patch
from ..ir.primitive import Primitive, Rule
from ..ir.trace import LAZY, Call, Tracer, backend_among, bind, ground
from ..primitives.calls import CALL
from ..primitives.elementwise import ADD, ASTYPE, SUBTRACT, WHERE
from ..primitives.items import GETITEM
from ..primitives.reductions import SUM, unreduced
from ..primitives.shapes import CONCAT
from .tape import MOVERS, Buffer, Node, conform

#: Their rules cannot make a NaN of a 0.
_SAFE = (ADD, ASTYPE, SUBTRACT, SUM, WHERE)


def _moved_mask(xp: Any, rule: Rule, keep: Any, g: Any, saved: Sequence[Any], shape: Any) -> Any:
    moved = rule(xp, xp.broadcast_to(keep, g.shape), *saved)
    if type(moved) is not Patch:
        return moved
    whole = is_basic(moved.key) and not backwards(moved.key) and math.prod(g.shape) == math.prod(shape)
    return xp.reshape(moved.values, tuple(shape)) if whole else None


def _masked_rule(primitive: Primitive, params: tuple[Any, ...], rule: Rule, shape: Any) -> Rule:
    """Return ``rule`` as a function of ``(xp, g, keep, *saved)``."""

    def masked(xp: Any, g: Any, keep: Any, *saved: Any) -> Any:
        part = rule(xp, g, *saved)
        if keep is None or part is None:
            return part
        if primitive in MOVERS:
            if primitive is GETITEM and not is_basic(params[0]):
                return part
            keep = _moved_mask(xp, rule, keep, g, saved, shape)
            if primitive is CONCAT:
                return [x if x is None else Masked(x, mask) for x, mask in zip(part, keep, strict=True)]
            return part if keep is None else Masked(part, keep)
        if primitive.kind == "reduction":
            keep = unreduced(xp.broadcast_to(keep, g.shape), len(shape), params[0])
        if type(part) is Masked:
            return Masked(part.values, part.keep & keep)
        return Masked(part if primitive in _SAFE else xp.where(keep, part, 0), keep)

    return masked


def _is_value(x: Any) -> bool:
    return isinstance(x, Tracer) or (type(x) not in OPTIONS and type(x) is not tuple and is_array(x))


def can_fuse(values: Sequence[Any]) -> bool:
    """Whether an executor takes the arrays under some values."""
    arrays = list(map(ground, values))
    if deferred := [x for x in arrays if isinstance(x, Tracer)]:
        return not deferred[0].trace.level
    backend = backend_among(arrays)
    return backend.executor([np.asarray(x) if isinstance(x, np.generic) else x for x in arrays]) is not None


def _fused(rule: Rule, key: Any, parent: Node, args: Sequence[Any]) -> Any:
    """Run a rule as one kernel, with the sum that undoes its broadcasting."""
    places = [place for place, x in enumerate(args) if _is_value(x)]
    options = [None if place in places else x for place, x in enumerate(args)]
    shape, dtype, masks = parent.shape, parent.dtype, parent.takes_mask

    def function(*values: Any) -> tuple[Any, Any]:
        given = dict(zip(places, values, strict=True))
        part = with_namespace(backend_among(values), rule, *[given.get(i, x) for i, x in enumerate(options)])
        part, keep = part if type(part) is Masked else (part, None)
        return None if part is None else conform(part, shape, dtype), keep if masks else None

    values = [args[place] for place in places]
    call = Call("a derivative", function, (key, tuple(places), repr(options), shape, dtype, masks), 0)
    part, keep = bind(CALL, values, "", call)
    if type(part) is np.ndarray and part.base is None and not any(part is x for x in values):
        part = Buffer(part)
    return part if keep is None or part is None else Masked(part, keep)


def rules_vjp(node: Node, g: Any, keep: Any) -> list[Any]:
    """Return the cotangent of each of a node's parents."""
    primitive, parts = node.primitive, []
    for parent, rule, saved in node.edges:
        masked = _masked_rule(primitive, node.params, rule, parent.shape)
        values = [x for x in (g, *saved) if _is_value(x)]
        backend = backend_among(values)
        size = max(math.prod(ground(g).shape), math.prod(parent.shape))
        large = primitive.fuses and SETTINGS.get().wants(size, LARGE_TRACED)
        if large and LAZY.get() is None and not backend.lazy and can_fuse(values):
            parts.append(_fused(masked, (rule, primitive, node.params), parent, (g, keep, *saved)))
        elif node.xp is not None and not any(isinstance(x, Tracer) for x in (g, keep)) and not backend.lazy:
            parts.append(masked(node.xp, g, keep, *saved))
        else:
            parts.append(with_namespace(backend, masked, g, keep, *saved))
    return parts


def joint_vjp(
    primitive: Primitive, rule: Rule, saved: Sequence[Any], places: Sequence[int]
) -> Callable[..., Any]:
    """Return the VJP of a primitive whose one rule gives the cotangents of all its operands."""

    def vjp(node: Node, g: Any, keep: Any) -> list[Any]:
        parts = with_namespace(backend_among([g]), _masked_rule(primitive, (), rule, None), g, keep, *saved)
        return [parts[place] for place in places]

    return vjp


def several_results_vjp(count: int, values: Sequence[Any]) -> Callable[..., Any]:
    """Return the VJP of a primitive with several results, of which the first is ``values[0]``."""
    backend = backend_among(values[:1])

    def vjp(node: Node, g: dict[int, Any], keep: Any) -> list[Any]:
        given = [g.get(place) for place in range(count)]
        return [with_namespace(backend, rule, given, *saved) for _, rule, saved in node.edges]

    return vjp
