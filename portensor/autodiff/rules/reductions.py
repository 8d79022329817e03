"""Derivatives of reductions, running sums and products, and norms."""

import math
from typing import Any

from ...backends import Axes, Shape, backend_of
from ...backends.dtypes import HALVES
from ...backends.shapes import some_axes
from .elementwise import nonzero
from .table import along, composite, conj, define, resized, zeros


def _kept(xp: Any, reduced: Any, shape: Shape, axis: Axes) -> Any:
    """Give a reduced array back the axes that it lost, with size 1."""
    if reduced.ndim in (0, len(shape)):
        return reduced
    axes = some_axes(axis, shape)
    return reduced[tuple([None if each in axes else slice(None) for each in range(len(shape))])]


def _count(shape: Shape, axis: Axes) -> int:
    return math.prod([shape[each] for each in some_axes(axis, shape)])


def _roomy(xp: Any, g: Any) -> Any:
    """Return a cotangent in a dtype that can hold a count, which float16 cannot."""
    return xp.astype(g, xp.float32) if backend_of(g).names.get(g.dtype) in HALVES else g


def _extreme(xp: Any, g: Any, x: Any, y: Any, axis: Axes = None) -> Any:
    """Ties share the cotangent evenly. A NaN is the extreme of its slice."""
    chosen = (x == _kept(xp, y, x.shape, axis)) | xp.isnan(x)
    g = _roomy(xp, g)
    count = xp.sum(xp.astype(chosen, g.dtype), axis=axis, keepdims=True)
    return xp.where(chosen, _kept(xp, g, x.shape, axis) / count, 0)


def _variance(xp: Any, g: Any, x: Any, axis: Axes = None, correction: float = 0) -> Any:
    count = _count(x.shape, axis) - correction
    deviation = conj(xp, x - xp.mean(x, axis=axis, keepdims=True))
    return _kept(xp, _roomy(xp, g), x.shape, axis) * (2 / count if count > 0 else math.nan) * deviation


def _deviation(xp: Any, g: Any, x: Any, y: Any, axis: Axes = None, correction: float = 0) -> Any:
    return _variance(xp, xp.where(y == 0, 0, g) / (nonzero(xp, y) * 2), x, axis, correction)


def _before_each(xp: Any, x: Any, axis: int) -> Any:
    """Return the product of the elements before each one."""
    return resized(xp, xp.cumulative_prod(x, axis=axis, include_initial=True), axis, x.shape[axis])


def _product(xp: Any, g: Any, x: Any, axis: Axes = None) -> Any:
    """Multiply by all the other elements. Dividing the product by this one would fail at 0."""
    axes = some_axes(axis, x.shape)
    if not axes or 0 in x.shape:
        return _kept(xp, g, x.shape, axis)
    ends = tuple(range(-len(axes), 0))
    moved = xp.moveaxis(x, axes, ends)
    rows = xp.reshape(moved, (*moved.shape[: -len(axes)], -1))
    others = _before_each(xp, rows, -1) * xp.flip(_before_each(xp, xp.flip(rows, axis=-1), -1), axis=-1)
    return _kept(xp, g, x.shape, axis) * xp.moveaxis(xp.reshape(others, moved.shape), ends, axes)


def _running_sum(
    xp: Any, g: Any, shape: Shape, axis: int | None = None, include_initial: bool = False
) -> Any:
    axis = (axis or 0) % g.ndim
    g = g[along(axis, slice(1, None))] if include_initial else g
    return xp.reshape(xp.flip(xp.cumulative_sum(xp.flip(g, axis=axis), axis=axis), axis=axis), shape)


def _running_product(xp: Any, g: Any, x: Any, axis: int | None = None, include_initial: bool = False) -> Any:
    """Solve ``s[i] = g[i] + x[i + 1] * s[i + 1]`` by doubling, which needs no division."""
    axis = (axis or 0) % g.ndim
    total = g[along(axis, slice(1, None))] if include_initial else g
    size = total.shape[axis]
    if not x.ndim or not size:
        return xp.reshape(total, x.shape)
    factors, step = x[along(axis, slice(1, None))], 1
    while step < size:
        total = total + resized(xp, factors * total[along(axis, slice(step, None))], axis, size)
        if 2 * step < size:
            factors = factors[along(axis, slice(size - 2 * step))] * factors[along(axis, slice(step, None))]
        step *= 2
    return total * _before_each(xp, x, axis)


def _differences(xp: Any, g: Any, shapes: dict[str, Shape], axis: int, n: int, wanted: str) -> Any:
    axis %= g.ndim
    sizes = {name: shape[axis] if shape else 1 for name, shape in shapes.items()}
    start = {"prepend": 0, "x": sizes.get("prepend", 0), "append": sizes.get("prepend", 0) + sizes["x"]}[
        wanted
    ]
    if not g.shape[axis] or (not n and wanted != "x" and g.shape[axis] == sizes["x"]):
        return None
    if not n and g.shape[axis] == sizes["x"]:  # NumPy ignores the ends then.
        return g
    edge = zeros(xp, (*g.shape[:axis], 1, *g.shape[axis + 1 :]), g)
    for _ in range(n):
        g = xp.concat([edge, g], axis=axis) - xp.concat([g, edge], axis=axis)
    return g[along(axis, slice(start, start + sizes[wanted]))]


def _vector_norm(xp: Any, g: Any, x: Any, y: Any, axis: Axes = None, ord: float = 2) -> Any:
    """At 0, where a norm has a kink, the derivative is 0."""
    if ord == 0:
        return None
    if ord == 2:
        return conj(xp, x) / _kept(xp, nonzero(xp, y), x.shape, axis) * _kept(xp, g, x.shape, axis)
    direction, sizes = conj(xp, xp.sign(x)), xp.abs(x)
    if math.isinf(ord):
        top = (xp.max if ord > 0 else xp.min)(sizes, axis=axis, keepdims=True)
        return direction * _extreme(xp, g, sizes, top, axis)
    shares = nonzero(xp, sizes / _kept(xp, nonzero(xp, y), x.shape, axis)) ** (ord - 1)
    return direction * shares * _kept(xp, g, x.shape, axis)


@composite("linalg.matrix_norm")
def _matrix_norm(xp: Any, x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    if ord == "fro":
        return xp.linalg.vector_norm(x, axis=(-2, -1), keepdims=keepdims)
    if ord in ("nuc", 2, -2):
        sizes = xp.linalg.svdvals(x)
    elif ord in (1, -1, math.inf, -math.inf):
        sizes = xp.sum(xp.abs(x), axis=-2 if abs(ord) == 1 else -1)
    else:
        raise ValueError(f"matrix_norm: ord must be 'fro', 'nuc', or 1, 2 or inf of either sign, got {ord!r}")
    fold = xp.sum if ord == "nuc" or (ord > 0 and not sizes.shape[-1]) else xp.max if ord > 0 else xp.min
    norm = fold(sizes, axis=-1)
    return norm[..., None, None] if keepdims else norm


define("sum", "x axis dtype keepdims", x=lambda xp, g, shape, axis=None: _kept(xp, g, shape, axis))
define(
    "mean",
    "x axis dtype keepdims",
    x=lambda xp, g, shape, axis=None: _kept(xp, _roomy(xp, g), shape, axis) / max(_count(shape, axis), 1),
)
define("max min", "x axis keepdims", fuses=True, x=_extreme)
define("var", "x axis correction keepdims", fuses=True, x=_variance)
define("std", "x axis correction keepdims", fuses=True, x=_deviation)
define("prod", "x axis dtype keepdims", x=_product)
define("cumulative_sum", "x axis dtype include_initial", x=_running_sum)
define("cumulative_prod", "x axis dtype include_initial", x=_running_product)
define("linalg.vector_norm", "x axis keepdims ord", fuses=True, x=_vector_norm)
define(
    "diff",
    "x n axis prepend append",
    x=lambda xp, g, shapes, axis=-1, n=1: _differences(xp, g, shapes, axis, n, "x"),
    prepend=lambda xp, g, shapes, axis=-1, n=1: _differences(xp, g, shapes, axis, n, "prepend"),
    append=lambda xp, g, shapes, axis=-1, n=1: _differences(xp, g, shapes, axis, n, "append"),
)
