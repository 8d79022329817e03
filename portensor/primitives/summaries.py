"""Reductions whose partial results are tuples with a merge rule.

A summary is a stack of float64 fields, each with the reduced axes kept. The summaries of two parts of the
same slices merge into that of both, so data in chunks needs one pass.
"""

import math
from collections.abc import Sequence
from typing import Any

from ..backends.base import add_portable
from ..base.scaling import frame
from ..base.types import Shape
from ..ir.indexing_maps import aligned
from ..ir.primitive import IndexingMap, Primitive, Rule
from ..ir.trace import Frontend, backend_among


def _only(xp: Any, valid: Any, values: Any, otherwise: float) -> Any:
    return values if valid is None else xp.where(valid, values, otherwise)


def _count(xp: Any, x: Any, valid: Any, axes: Shape, like: Any) -> Any:
    if valid is None:
        return xp.full_like(like, float(math.prod([x.shape[axis] for axis in axes])))
    ones = xp.astype(xp.where(valid, xp.ones_like(x), 0.0), xp.float64)
    return xp.sum(ones, axis=axes, keepdims=True)


def _extreme(xp: Any, name: str, x: Any, valid: Any, axes: Shape) -> Any:
    values = _only(xp, valid, x, math.inf if name == "min" else -math.inf)
    return getattr(xp, name)(values, axis=axes, keepdims=True)


def _spread(xp: Any, x: Any, valid: Any, axes: Shape) -> list[Any]:
    low, high = (xp.astype(_extreme(xp, name, x, valid, axes), xp.float64) for name in ("min", "max"))
    count, (shift, scale) = _count(xp, x, valid, axes, low), frame(xp, low, high)
    moved = _only(xp, valid, (xp.astype(x, xp.float64, copy=False) - shift) * scale, 0.0)
    total = xp.sum(moved, axis=axes, keepdims=True)
    mean = total / xp.maximum(count, 1.0)
    if x.dtype != xp.float64:  # The spare digits absorb the cancellation, which saves a sweep.
        squares = xp.sum(moved * moved, axis=axes, keepdims=True) - total * mean
        return [count, low, high, total, xp.maximum(squares, 0.0)]
    deviations = _only(xp, valid, moved - mean, 0.0)
    return [count, low, high, total, xp.sum(deviations * deviations, axis=axes, keepdims=True)]


def _merged_spreads(xp: Any, a: Any, b: Any, /) -> Any:
    """Restate both parts in the frame of their joint range, and add the squares between their means."""
    count, low, high = (
        a[0, ...] + b[0, ...],
        xp.minimum(a[1, ...], b[1, ...]),
        xp.maximum(a[2, ...], b[2, ...]),
    )
    shift, scale = frame(xp, low, high)

    def restated(part: Any) -> tuple[Any, Any, Any]:
        size, own_low, own_high, total, squares = (part[field, ...] for field in range(5))
        own_shift, own_scale = frame(xp, own_low, own_high)
        ratio = scale / own_scale
        total = total * ratio + size * (xp.where(size > 0, own_shift - shift, 0.0) * scale)
        return total, total / xp.maximum(size, 1.0), squares * ratio * ratio

    (total_a, mean_a, squares_a), (total_b, mean_b, squares_b) = restated(a), restated(b)
    between = xp.square(mean_a - mean_b) * (a[0, ...] * b[0, ...] / xp.maximum(count, 1.0))
    return xp.stack([count, low, high, total_a + total_b, squares_a + squares_b + between])


def _exponentials(xp: Any, x: Any, valid: Any, axes: Shape) -> list[Any]:
    high = _extreme(xp, "max", x, valid, axes)
    terms = _only(xp, valid, xp.exp(x - xp.where(xp.isfinite(high), high, 0.0)), 0.0)
    high, total = (xp.astype(each, xp.float64) for each in (high, xp.sum(terms, axis=axes, keepdims=True)))
    return [_count(xp, x, valid, axes, high), high, total]


def _merged_exponentials(xp: Any, a: Any, b: Any, /) -> Any:
    high = xp.maximum(a[1, ...], b[1, ...])
    top = xp.where(xp.isfinite(high), high, 0.0)
    total = a[2, ...] * xp.exp(a[1, ...] - top) + b[2, ...] * xp.exp(b[1, ...] - top)
    return xp.stack([a[0, ...] + b[0, ...], high, total])


#: The name of the function that merges two results, by the name of the primitive.
MERGES: dict[str, str] = {}


def _summary(name: str, size: int, fields: Rule, merge: Rule) -> Primitive:
    """Define a summary of ``x``, or of the part of it where a second operand is true."""

    def stacked(xp: Any, x: Any, *rest: Any) -> Any:
        return xp.stack(fields(xp, x, rest[0] if len(rest) > 1 else None, rest[-1]))

    def shape(shapes: Sequence[Shape], axes: Shape) -> Shape:
        return (size, *[1 if axis in axes else extent for axis, extent in enumerate(shapes[0])])

    def indexing(shapes: Sequence[Shape], result: Shape, axes: Shape) -> list[IndexingMap]:
        rank = len(shapes[0])
        places = {axis: len(result) + axes.index(axis) if axis in axes else axis + 1 for axis in range(rank)}
        return [tuple([None if axis is None else places[axis] for axis in aligned(s, rank)]) for s in shapes]

    def expand(args: Sequence[Any], dtype: str, axes: Shape) -> Any:
        return Frontend.with_namespace(backend_among(args), lambda xp, *x: stacked(xp, *x, axes), *args)

    MERGES[name] = f"merged_{name}"
    add_portable(MERGES[name], merge)
    return Primitive(
        name,
        "other",
        "x *valid; axes",
        lambda backend, args, dtype, axes: stacked(backend.xp, *args, axes),
        shape=shape,
        dtype="float64",
        indexing=indexing,
        expand=expand,
    )


#: The count, the minimum, the maximum and, in the `frame` of that range, the sum and the sum of the squared
#: deviations from the mean.
SPREAD = _summary("spread", 5, _spread, _merged_spreads)
#: The count, the maximum and, if that is finite, the sum of ``exp(x - maximum)``.
EXPONENTIALS = _summary("exponentials", 3, _exponentials, _merged_exponentials)
