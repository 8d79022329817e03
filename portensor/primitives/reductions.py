"""Reductions, cumulative sums and products, and norms. A reduction's axes are sorted and not negative."""

import math
from collections.abc import Sequence
from typing import Any

from ..backends.base import Backend
from ..backends.registry import backend_of
from ..base.dtypes import HALVES
from ..base.slicing import span
from ..base.types import Shape
from ..ir.batching import shifting
from ..ir.indexing_maps import whole_along
from ..ir.primitive import IndexingMap, Primitive, Rule
from ..ir.trace import Frontend, NotRecordable, backend_among
from .formulas import conj, fitted, nonzero


def _reduced_shape(shapes: Sequence[Shape], axes: Shape, keepdims: bool) -> Shape:
    if keepdims:
        return tuple([1 if axis in axes else size for axis, size in enumerate(shapes[0])])
    return tuple([size for axis, size in enumerate(shapes[0]) if axis not in axes])


def _reduction_maps(shapes: Sequence[Shape], result: Shape, axes: Shape, keepdims: bool) -> list[IndexingMap]:
    places: list[int | None] = []
    for axis, size in enumerate(shapes[0]):
        consumed = sum(each < axis for each in axes)
        place = len(result) + consumed if axis in axes else axis if keepdims else axis - consumed
        places.append(None if size == 1 else place)
    return [tuple(places)]


def _reduction(name: str, *vjp: Rule, **fields: Any) -> Primitive:
    def impl(backend: Backend, args: Sequence[Any], dtype: str, axes: Shape, keepdims: bool) -> Any:
        result = getattr(backend.xp, name)(args[0], axis=axes, keepdims=keepdims)
        # Sums of narrow integers are widened, and wrap back exactly.
        return result if result.dtype == args[0].dtype else backend.astype(result, dtype)

    common: dict[str, Any] = {"shape": _reduced_shape, "indexing": _reduction_maps, "batch": shifting(0)}
    return Primitive(name, "reduction", "x; axes keepdims", impl, vjp=vjp, **(common | fields))


def unreduced(reduced: Any, rank: int, axes: Shape) -> Any:
    """Give a reduced array back the axes that it lost, with size 1."""
    if reduced.ndim in (0, rank):
        return reduced
    return reduced[tuple([None if each in axes else slice(None) for each in range(rank)])]


def _roomy(xp: Any, g: Any) -> Any:
    """Return a cotangent in a dtype that can hold a count, which float16 cannot."""
    return xp.astype(g, xp.float32) if backend_of(g).names.get(g.dtype) in HALVES else g


def _extreme(xp: Any, g: Any, x: Any, y: Any, axes: Shape) -> Any:
    """Ties share the cotangent evenly. A NaN is the extreme of its slice."""
    chosen = (x == unreduced(y, x.ndim, axes)) | xp.isnan(x)
    g = _roomy(xp, g)
    count = xp.sum(xp.astype(chosen, g.dtype), axis=axes, keepdims=True)
    return xp.where(chosen, unreduced(g, x.ndim, axes) / count, 0)


def _before_each(xp: Any, x: Any, axis: int) -> Any:
    """Return the product of the elements before each one."""
    return fitted(xp, xp.cumulative_prod(x, axis=axis, include_initial=True), axis, x.shape[axis])


def _product(xp: Any, g: Any, x: Any, axes: Shape) -> Any:
    """Multiply by all the other elements. Dividing the product by this one would fail at 0."""
    if 0 in x.shape:
        return None
    ends = tuple(range(-len(axes), 0))
    moved = xp.moveaxis(x, axes, ends)
    rows = xp.reshape(moved, (*moved.shape[: -len(axes)], -1))
    others = _before_each(xp, rows, -1) * xp.flip(_before_each(xp, xp.flip(rows, axis=-1), -1), axis=-1)
    return unreduced(g, x.ndim, axes) * xp.moveaxis(xp.reshape(others, moved.shape), ends, axes)


SUM = _reduction("sum", lambda xp, g, shape, axes: unreduced(g, len(shape), axes), linear=(0,))
REDUCTIONS = {
    "sum": SUM,
    "prod": _reduction("prod", _product),
    **{name: _reduction(name, _extreme, fuses=True) for name in ("max", "min")},
    **{name: _reduction(name) for name in ("all", "any")},
}


def _std_vjp(xp: Any, g: Any, x: Any, y: Any, axes: Shape, correction: float) -> Any:
    """At 0, where it has a kink, the derivative is 0."""
    count = math.prod([x.shape[axis] for axis in axes]) - correction
    deviation = conj(xp, x - xp.mean(x, axis=axes, keepdims=True)) / unreduced(nonzero(xp, y), x.ndim, axes)
    g = unreduced(_roomy(xp, xp.where(y == 0, 0, g)), x.ndim, axes)
    return g * (1 / count if count > 0 else math.nan) * deviation


def _root_of_variance(args: Sequence[Any], dtype: str, axes: Shape, keepdims: bool, correction: float) -> Any:
    def root(xp: Any, x: Any) -> Any:
        return xp.sqrt(xp.var(x, axis=axes, keepdims=keepdims, correction=correction))

    if dtype in HALVES:  # whose variance may overflow
        raise NotRecordable("std")
    return Frontend.with_namespace(backend_among(args), root, *args)


STD = Primitive(
    "std",
    "library",
    "x; axes keepdims correction",
    lambda backend, args, dtype, axes, keepdims, correction: backend.xp.std(
        args[0], axis=axes, keepdims=keepdims, correction=correction
    ),
    vjp=[_std_vjp],
    batch=shifting(0),
    expand=_root_of_variance,
    fuses=True,
)


def _norm_vjp(xp: Any, g: Any, x: Any, y: Any, axes: Shape, ord: float) -> Any:
    """At 0, where a norm has a kink, the derivative is 0."""
    if ord == 0:
        return None
    if ord == 2:
        return conj(xp, x) / unreduced(nonzero(xp, y), x.ndim, axes) * unreduced(g, x.ndim, axes)
    direction, sizes = conj(xp, xp.sign(x)), xp.abs(x)
    if math.isinf(ord):
        top = (xp.max if ord > 0 else xp.min)(sizes, axis=axes, keepdims=True)
        return direction * _extreme(xp, g, sizes, top, axes)
    shares = nonzero(xp, sizes / unreduced(nonzero(xp, y), x.ndim, axes)) ** (ord - 1)
    return direction * shares * unreduced(g, x.ndim, axes)


VECTOR_NORM = Primitive(
    "linalg.vector_norm",
    "library",
    "x; axes keepdims ord",
    lambda backend, args, dtype, axes, keepdims, ord: backend.xp.linalg.vector_norm(
        args[0], axis=axes if len(axes) != 1 else axes[0], keepdims=keepdims, ord=ord
    ),
    vjp=[_norm_vjp],
    batch=shifting(0),
    fuses=True,
)


def _cumulative_sum_vjp(xp: Any, g: Any, axis: int) -> Any:
    return xp.flip(xp.cumulative_sum(xp.flip(g, axis=axis), axis=axis), axis=axis)


def absorbing_product(xp: Any, a: Any, b: Any) -> Any:
    """Multiply, with 0 for zero times infinity: a run of factors may overflow before it meets a zero."""
    absorbed = ((a == 0) & xp.isinf(b)) | (xp.isinf(a) & (b == 0))
    return xp.where(absorbed, 0, a) * xp.where(absorbed, 0, b)


def _by_doubling(xp: Any, terms: Any, x: Any, axis: int, /) -> Any:
    size, factors, step = terms.shape[axis], x[span(axis, 1, None)], 1
    while step < size:
        terms = terms + fitted(xp, absorbing_product(xp, factors, terms[span(axis, step, None)]), axis, size)
        if 2 * step < size:
            factors = absorbing_product(
                xp, factors[span(axis, None, size - 2 * step)], factors[span(axis, step, None)]
            )
        step *= 2
    return terms


def _unless_lazy(args: Sequence[Any], dtype: str, axis: int) -> Any:
    """Doubling joins elements that are far apart, so chunks take the recurrence whole."""
    backend = backend_among(args)
    return None if backend.lazy else Frontend.with_namespace(backend, _by_doubling, *args, axis)


def _of_terms(xp: Any, g: Any, x: Any, axis: int) -> Any:
    """Solve ``t[i] = g[i] + x[i] * t[i - 1]``."""
    factors = xp.roll(xp.flip(x, axis=axis), 1, axis=axis)
    return xp.flip(xp.linear_recurrence(xp.flip(g, axis=axis), factors, axis), axis=axis)


def _of_factors(xp: Any, g: Any, x: Any, y: Any, axis: int) -> Any:
    parts = _of_terms(xp, g, x, axis)[span(axis, None, -1)] * y[span(axis, 1, None)]
    return xp.padded(parts, tuple([(int(each == axis), 0) for each in range(x.ndim)]), 0)


#: Solves ``y[i] = terms[i] + x[i + 1] * y[i + 1]`` along an axis of 2 or more. The operands have one shape.
LINEAR_RECURRENCE = Primitive(
    "linear_recurrence",
    "other",
    "terms x; axis",
    portable=_by_doubling,
    shape=lambda shapes, axis: shapes[0],
    indexing=lambda shapes, result, axis: [whole_along(each, axis, len(result)) for each in shapes],
    vjp=[_of_terms, _of_factors],
    batch=shifting(0),
    expand=_unless_lazy,
)


def _cumulative_prod_vjp(xp: Any, g: Any, x: Any, axis: int) -> Any:
    """A recurrence needs no division, which would fail at 0."""
    if 0 in x.shape or x.shape[axis] == 1:
        return None if 0 in x.shape else g
    return absorbing_product(xp, xp.linear_recurrence(g, x, axis), _before_each(xp, x, axis))


def _cumulative(name: str, vjp: Rule, linear: tuple[int, ...] = ()) -> Primitive:
    def impl(backend: Backend, args: Sequence[Any], dtype: str, axis: int) -> Any:
        return backend.astype(getattr(backend.xp, name)(args[0], axis=axis), dtype)

    return Primitive(
        name,
        "other",
        "x; axis",
        impl,
        shape=lambda shapes, axis: shapes[0],
        vjp=[vjp],
        linear=linear,
        batch=shifting(0),
    )


CUMULATIVE_SUM = _cumulative("cumulative_sum", _cumulative_sum_vjp, (0,))
CUMULATIVE_PROD = _cumulative("cumulative_prod", _cumulative_prod_vjp)
