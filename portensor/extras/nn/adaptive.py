"""Average pooling to a given size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ...backends import Array, Shape, array_namespace
from .geometry import each_axis, in_each_rank, per_axis, spatial_shape
from .taps import cheapest_first, places, tapped


def _uneven_means(x: Any, axis: int, count: int) -> Any:
    xp, size = array_namespace(x), x.shape[axis]
    first, rest = places(x, count, size, 0, count)
    lengths = (rest[:, None] + (size + count - 1)) // count
    longest = -(-(size + count - math.gcd(size, count)) // count)
    inside = xp.iota(x, longest) < lengths
    return tapped(x, axis, first, xp.astype(inside, x.dtype) / xp.astype(lengths, x.dtype))


def _even_means(x: Any, shape: Shape) -> Any:
    """Average blocks that fit the axes exactly. The last axis goes last, when there is least to read."""
    xp, count = array_namespace(x), math.prod(x.shape) // math.prod(shape)
    whole = tuple([axis for axis in range(x.ndim) if shape[axis] == 1 < x.shape[axis]])
    x = xp.sum(x, axis=whole, keepdims=True) if whole else x
    for axis, size in enumerate(shape):
        if (length := x.shape[axis] // size) > 1:
            x = xp.sum(xp.windows(x, length, axis, length), axis=-1)
    return x / count


def area_means(x: Any, sizes: Shape) -> Any:
    """Average the last axes down, or up, to these sizes."""
    xp, old, new = array_namespace(x), tuple(x.shape), (*x.shape[: x.ndim - len(sizes)], *sizes)
    if old == new:
        return xp.astype(x, x.dtype)
    if 0 in new:
        return xp.astype(xp.broadcast_to(x[(..., *[slice(0, 1)] * len(sizes))], new), x.dtype)
    uneven = [axis for axis in range(x.ndim) if old[axis] % new[axis]]
    even = tuple([old[axis] if axis in uneven else new[axis] for axis in range(x.ndim)])
    x = x if even == old else _even_means(x, even)
    for axis in cheapest_first(uneven, old, new):
        x = _uneven_means(x, axis, new[axis])
    return x


def _adaptive_avg_pool(rank: int, x: Array, output_size: int | Sequence[int | None] | None) -> Array:
    """Average the last 1, 2 or 3 axes over windows that are chosen to give a result of some size.

    From ``n`` elements to ``m``, window ``i`` runs from ``floor(i * n / m)`` up to ``ceil((i + 1) * n / m)``.

    Parameters
    ----------
    x : array
        ``(batch, channels, *spatial)``, or the same without the batch.
    output_size : int or one for each spatial axis
        None keeps an axis as it is, and 1 averages all of it.

    Examples
    --------
    >>> pt.nn.adaptive_avg_pool2d(np.arange(8.0).reshape(1, 2, 4), (None, 2))
    array([[[0.5, 2.5],
            [4.5, 6.5]]])
    """
    lengths = spatial_shape(x.shape, rank)
    if 0 in lengths:
        raise ValueError(f"x must have spatial axes that are not empty, but it is {tuple(x.shape)}")
    pairs = zip(lengths, each_axis("output_size", output_size, rank), strict=True)
    sizes = per_axis("output_size", [old if new is None else new for old, new in pairs], rank, least=0)
    result: Array = area_means(x, sizes)
    return result


adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = in_each_rank("floating", _adaptive_avg_pool)
