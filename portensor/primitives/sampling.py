"""Reading an array between its elements, and the transpose of that, in the standard's terms.

Both take derivatives of their weights, so that every derivative of either is made of the same two.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from ..base.shapes import resized
from ..base.types import Shape
from ..ir.batching import stacking
from ..ir.indexing_maps import whole_along
from ..ir.primitive import IndexingMap, Primitive, Rule
from ..ir.trace import Frontend, backend_among

#: The slope of the cubic kernel at a distance of 1.
_CUBIC = -0.75


def clamped(xp: Any, x: Any, low: float, high: float) -> Any:
    """Clip, with no slope at the bounds. NaN goes to the lower."""
    return xp.where(x > low, xp.where(x < high, x, high), low)


def _cubic_derivative(xp: Any, near: Any, inner: Any, order: int) -> Any:
    """Return a derivative of the cubic kernel's inner or outer piece, by the distance to the near pixel."""
    if order == 1:
        inside = near * (3 * (_CUBIC + 2) * near - 2 * (_CUBIC + 3))
        return xp.where(inner, inside, _CUBIC * (1 - near) * (1 - 3 * near))
    if order == 2:
        return xp.where(inner, 6 * (_CUBIC + 2) * near - 2 * (_CUBIC + 3), _CUBIC * (6 * near - 4))
    return xp.where(inner, near * 0 + 6 * (_CUBIC + 2), 6 * _CUBIC)


def tap(xp: Any, place: Any, number: Any, count: int, size: Any, order: int = 0) -> tuple[Any, Any]:
    """Return the pixel that a numbered tap, of 1, 2 or 4, reads along an axis, and its weight.

    With an ``order``, which is below ``count``, the weight is that derivative by the place. The CPU's custom
    kernels run this on their registers, so it needs only ``where``, ``floor`` and ``round``.
    """
    # Further out no tap is inside, so this changes no result, and any place fits an integer.
    place = clamped(xp, place, -3.0, size + 1.0)
    if count == 1:
        return xp.round(place), number + 1
    below = xp.floor(place)
    part = place - below
    if count == 2:
        return below + number, number * 2 - 1 if order else xp.where(number < 1, 1 - part, part)
    # The kernel in factors. Mirror taps have the same weight, with the two distances exchanged.
    near, far = xp.where(number < 2, part, 1 - part), xp.where(number < 2, 1 - part, part)
    inner = (number > 0) & (number < 3)
    if order:
        weight = _cubic_derivative(xp, near, inner, order)
        return below + (number - 1), xp.where(number < 2, weight, weight * (-1) ** order)
    inside = far * (1 + near * (1 - (_CUBIC + 2) * near))
    return below + (number - 1), xp.where(inner, inside, _CUBIC * near * far * far)


def _taps(xp: Any, places: Sequence[Any], sizes: Shape, count: int, orders: Shape) -> tuple[Any, Any, Any]:
    """Return each tap's pixel, as ``(..., taps * points, 1)``, whether it is inside, and its weight.

    The last two broadcast to ``(..., taps, points, 1)``.
    """
    (*batch, _, points), rank = places[0].shape, len(sizes)
    numbers = xp.iota(places[0], count**rank)[:, None]
    flat, inside, weights = 0, True, 1
    for axis, size in enumerate(sizes):
        number = xp.astype(numbers // count ** (rank - 1 - axis) % count, places[0].dtype)
        pixel, weight = tap(xp, places[axis], number, count, size, orders[axis])
        index = xp.astype(pixel, numbers.dtype)
        flat, inside, weights = flat * size + index, (index >= 0) & (index < size) & inside, weight * weights
    indices = xp.reshape(xp.where(inside, flat, 0), (*batch, count**rank * points, 1))
    return indices, xp.expand_dims(inside, axis=-1), xp.expand_dims(weights, axis=-1)


def sampled(xp: Any, x: Any, /, *args: Any) -> Any:
    """Read ``(..., channels, pixels)`` at some points, giving ``(..., channels, points)``.

    After ``x`` come the places along each axis, as ``(..., 1, points)``, the sizes of the image, which has
    zeros around it, the count of taps along each axis, and the order of the derivative to take along each.
    The leading axes do not broadcast.
    """
    indices, inside, weights = _taps(xp, args[:-3], *args[-3:])
    # With the channels last, one index picks a whole row.
    rows = xp.gather(xp.matrix_transpose(x), indices, x.ndim - 2)
    found = xp.where(inside, xp.reshape(rows, (*inside.shape[:-1], x.shape[-2])), 0.0)
    return xp.matrix_transpose(xp.sum(found * weights, axis=-3))


def splatted(xp: Any, values: Any, /, *args: Any) -> Any:
    """Add the value at each point into the pixels that `sampled` would read. This is its transpose."""
    indices, inside, weights = _taps(xp, args[:-3], *args[-3:])
    terms = xp.where(inside, xp.expand_dims(xp.matrix_transpose(values), axis=-3) * weights, 0.0)
    rows = xp.reshape(terms, (*indices.shape[:-1], values.shape[-2]))
    size, axis = math.prod(args[-3]), values.ndim - 2
    return xp.matrix_transpose(
        xp.scatter_reduce(rows, xp.broadcast_to(indices, rows.shape), size, axis, "add")
    )


def _raised(orders: Shape, axis: int) -> Shape:
    return resized(orders, axis, orders[axis] + 1)


def _by_place(
    axis: int, xp: Any, g: Any, x: Any, places: Any, sizes: Shape, count: int, orders: Shape
) -> Any:
    """Return the cotangent of the places along one axis. A weight's degree is one below the count of taps."""
    if orders[axis] + 1 >= count or 0 in g.shape:
        return None
    return xp.sum(g * xp.sampled(x, *places, sizes, count, _raised(orders, axis)), axis=-2, keepdims=True)


def _by_place_of_splat(
    axis: int, xp: Any, g: Any, x: Any, places: Any, sizes: Shape, count: int, orders: Shape
) -> Any:
    return _by_place(axis, xp, x, g, places, sizes, count, orders)


def _transposing(name: str) -> Rule:
    def rule(xp: Any, g: Any, places: Any, sizes: Shape, count: int, orders: Shape) -> Any:
        if 0 in (*g.shape, *places[0].shape):
            return None
        return getattr(xp, name)(g, *places, sizes, count, orders)

    return rule


def _jvp(name: str, xp: Any, tangents: Sequence[Any], x: Any, *args: Any) -> Any:
    function, (*places, sizes, count, orders) = getattr(xp, name), args
    terms = [] if tangents[0] is None else [function(tangents[0], *args)]
    for axis, tangent in enumerate(tangents[1:]):
        if tangent is not None and orders[axis] + 1 < count:
            rest = (*places, sizes, count, _raised(orders, axis))
            terms.append(function(x, *rest) * tangent if name == "sampled" else function(x * tangent, *rest))
    return sum(terms[1:], terms[0]) if terms else None


def _sampled_maps(shapes: Sequence[Shape], result: Shape, *params: Any) -> list[IndexingMap]:
    rank = len(result)
    return [
        whole_along(shapes[0], rank - 1, rank),
        *[whole_along(each, rank - 2, rank + 1) for each in shapes[1:]],
    ]


SAMPLED = Primitive(
    "sampled",
    "other",
    "x *places; sizes count orders",
    portable=sampled,
    shape=lambda shapes, *params: (*shapes[0][:-1], shapes[1][-1]),
    indexing=_sampled_maps,
    vjp=[_transposing("splatted"), *[partial(_by_place, axis) for axis in range(3)]],
    jvp=partial(_jvp, "sampled"),
    batch=stacking,
)


def _expanded_if_lazy(args: Sequence[Any], dtype: str, *params: Any) -> Any:
    """Dask scatters each chunk of the points by itself, where the primitive would join them all."""
    backend = backend_among(args)
    return Frontend.with_namespace(backend, splatted, *args, *params) if backend.lazy else None


SPLATTED = Primitive(
    "splatted",
    "other",
    "x *places; sizes count orders",
    portable=splatted,
    shape=lambda shapes, sizes, *params: (*shapes[0][:-1], math.prod(sizes)),
    indexing=lambda shapes, result, *params: [
        whole_along(each, len(result) - 1, len(result)) for each in shapes
    ],
    vjp=[_transposing("sampled"), *[partial(_by_place_of_splat, axis) for axis in range(3)]],
    jvp=partial(_jvp, "splatted"),
    batch=stacking,
    expand=_expanded_if_lazy,
)
