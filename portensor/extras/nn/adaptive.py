"""Average pooling to a given size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ...backends import Array, Shape, array_namespace
from ...backends.shapes import integer
from ...dispatch import op
from .taps import places, tapped


def _uneven_means(x: Any, axis: int, count: int) -> Any:
    xp, size = array_namespace(x), x.shape[axis]
    first, rest = places(x, count, size, 0, count)
    lengths = (rest + (size + count - 1)) // count
    longest = -(-(size + count - math.gcd(size, count)) // count)
    taps = xp.positions(x, longest)[:, None]
    return tapped(x, axis, first + taps, xp.astype(taps < lengths, x.dtype) / xp.astype(lengths, x.dtype))


def area_means(x: Any, sizes: Shape) -> Any:
    """Average the last axes down, or up, to these sizes."""
    xp, shape = array_namespace(x), (*x.shape[: x.ndim - len(sizes)], *sizes)
    if 0 in shape:
        return xp.broadcast_to(xp.sum(x, axis=tuple(range(-len(sizes), 0)), keepdims=True), shape) * 1
    changed = [axis for axis in range(x.ndim) if shape[axis] != x.shape[axis]]
    even = [axis for axis in changed if x.shape[axis] % shape[axis] == 0]
    whole, share = tuple([axis for axis in even if shape[axis] == 1]), 1
    for axis in even:
        length = x.shape[axis] // shape[axis]
        share *= length
        x = x if axis in whole else xp.windows(x, length, axis, length)
    if even or not changed:
        x = xp.reshape(
            xp.sum(x, axis=(*whole, *range(len(shape), x.ndim))) / share if even else x * 1,
            tuple([1 if axis in whole else x.shape[axis] for axis in range(len(shape))]),
        )
    for axis in changed:
        x = x if axis in even else _uneven_means(x, axis, shape[axis])
    return x


def _adaptive_avg_pool(x: Any, output_size: Any, rank: int) -> Any:
    if x.ndim not in (rank + 1, rank + 2) or 0 in x.shape[-rank:]:
        raise ValueError(
            f"x must have {rank + 1} or {rank + 2} axes, of which the last {rank} are not empty, "
            f"but it is {tuple(x.shape)}"
        )
    given = output_size if isinstance(output_size, Sequence) else [output_size] * rank
    if len(given) != rank:
        raise ValueError(f"output_size must be one size, or one for each of {rank} axes, got {output_size!r}")
    sizes = [
        old if new is None else integer(new, "output_size")
        for old, new in zip(x.shape[-rank:], given, strict=True)
    ]
    if min(sizes) < 0:
        raise ValueError(f"output_size must not be negative, got {output_size!r}")
    return area_means(x, tuple(sizes))


@op("floating")
def adaptive_avg_pool1d(x: Array, output_size: int | Sequence[int | None] | None) -> Array:
    """Average over windows along the last axis. See `adaptive_avg_pool2d`.

    Examples
    --------
    >>> pt.nn.adaptive_avg_pool1d(np.asarray([[1.0, 2.0, 6.0]]), 2)
    array([[1.5, 4. ]])
    """
    result: Array = _adaptive_avg_pool(x, output_size, 1)
    return result


@op("floating")
def adaptive_avg_pool2d(x: Array, output_size: int | Sequence[int | None] | None) -> Array:
    """Average over windows that are chosen to give a result of some size.

    From ``n`` elements to ``m``, window ``i`` runs from ``floor(i * n / m)`` up to ``ceil((i + 1) * n / m)``.

    Parameters
    ----------
    x : array
        ``(batch, channels, height, width)``, or without the batch.
    output_size : int, or one for each spatial axis
        None keeps an axis as it is, and 1 averages all of it.

    Examples
    --------
    >>> pt.nn.adaptive_avg_pool2d(np.arange(8.0).reshape(1, 2, 4), (None, 2))
    array([[[0.5, 2.5],
            [4.5, 6.5]]])
    """
    result: Array = _adaptive_avg_pool(x, output_size, 2)
    return result


@op("floating")
def adaptive_avg_pool3d(x: Array, output_size: int | Sequence[int | None] | None) -> Array:
    """Average over windows along the last three axes. See `adaptive_avg_pool2d`.

    Examples
    --------
    >>> pt.nn.adaptive_avg_pool3d(np.arange(8.0).reshape(1, 2, 2, 2), 1)
    array([[[[3.5]]]])
    """
    result: Array = _adaptive_avg_pool(x, output_size, 3)
    return result
