"""Reading an array between its elements, in the standard's terms."""

from collections.abc import Sequence
from typing import Any

from ..base.types import Shape
from ..ir.batching import stacking
from ..ir.indexing_maps import whole_along
from ..ir.primitive import IndexingMap, Primitive

#: The slope of the cubic kernel at a distance of 1.
_CUBIC = -0.75


def clamped(xp: Any, x: Any, low: float, high: float) -> Any:
    """Clip, with no slope at the bounds. NaN goes to the lower."""
    return xp.where(x > low, xp.where(x < high, x, high), low)


def tap(xp: Any, place: Any, number: Any, count: int, size: Any) -> tuple[Any, Any]:
    """Return the pixel that a numbered tap, of 1, 2 or 4, reads along an axis, and its weight.

    The CPU's custom kernel runs this on its registers, so it needs only ``where``, ``floor`` and ``round``.
    """
    # Further out no tap is inside, so this changes no result, and any place fits an integer.
    place = clamped(xp, place, -3.0, size + 1.0)
    if count == 1:
        return xp.round(place), number + 1
    below = xp.floor(place)
    part = place - below
    if count == 2:
        return below + number, xp.where(number < 1, 1 - part, part)
    # The kernel in factors. Mirror taps have the same weight, with the two distances exchanged.
    near, far = xp.where(number < 2, part, 1 - part), xp.where(number < 2, 1 - part, part)
    inner = far * (1 + near * (1 - (_CUBIC + 2) * near))
    return below + (number - 1), xp.where((number > 0) & (number < 3), inner, _CUBIC * near * far * far)


def sampled(xp: Any, x: Any, /, *args: Any) -> Any:
    """Read ``(..., channels, pixels)`` at some points, giving ``(..., channels, points)``.

    After ``x`` come the places along each axis, as ``(..., 1, points)``, the sizes of the image, which has
    zeros around it, and the count of taps along each axis. The leading axes do not broadcast.
    """
    *places, sizes, count = args
    (*batch, _, points), rank = places[0].shape, len(sizes)
    taps = count**rank
    numbers = xp.iota(x, taps)[:, None]
    flat, inside, weights = 0, True, 1
    for axis, size in enumerate(sizes):
        number = xp.astype(numbers // count ** (rank - 1 - axis) % count, x.dtype)
        pixel, weight = tap(xp, places[axis], number, count, size)
        index = xp.astype(pixel, numbers.dtype)
        flat, inside, weights = flat * size + index, (index >= 0) & (index < size) & inside, weight * weights
    # With the channels last, one index picks a whole row.
    indices = xp.reshape(xp.where(inside, flat, 0), (*batch, taps * points, 1))
    rows = xp.reshape(
        xp.gather(xp.matrix_transpose(x), indices, x.ndim - 2), (*batch, taps, points, x.shape[-2])
    )
    found = xp.where(xp.expand_dims(inside, axis=-1), rows, 0.0)
    return xp.matrix_transpose(xp.sum(found * xp.expand_dims(weights, axis=-1), axis=-3))


def _sampled_maps(shapes: Sequence[Shape], result: Shape, *params: Any) -> list[IndexingMap]:
    rank = len(result)
    return [
        whole_along(shapes[0], rank - 1, rank),
        *[whole_along(each, rank - 2, rank + 1) for each in shapes[1:]],
    ]


SAMPLED = Primitive(
    "sampled",
    "other",
    "x *places; sizes count",
    portable=sampled,
    shape=lambda shapes, *params: (*shapes[0][:-1], shapes[1][-1]),
    indexing=_sampled_maps,
    batch=stacking,
)
