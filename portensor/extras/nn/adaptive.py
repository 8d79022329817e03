"""Average pooling to a given size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ...backends import Array, Shape, array_namespace
from ...backends.shapes import integer
from ...dispatch import op
from .taps import cheapest_first, places, tapped


def _uneven_means(x: Any, axis: int, count: int) -> Any:
    xp, size = array_namespace(x), x.shape[axis]
    first, rest = places(x, count, size, 0, count)
    lengths = (rest[:, None] + (size + count - 1)) // count
    longest = -(-(size + count - math.gcd(size, count)) // count)
    inside = xp.positions(x, longest) < lengths
    return tapped(x, axis, first, xp.astype(inside, x.dtype) / xp.astype(lengths, x.dtype))


def _even_means(x: Any, shape: Shape) -> Any:
    """Average blocks that fit the axes exactly, in one reduction."""
    xp, blocks = array_namespace(x), x
    changed = [axis for axis in range(x.ndim) if shape[axis] != x.shape[axis]]
    lengths = {axis: x.shape[axis] // shape[axis] for axis in changed}
    whole = [axis for axis in changed if shape[axis] == 1]
    for axis in changed:
        blocks = blocks if axis in whole else xp.windows(blocks, lengths[axis], axis, lengths[axis])
    totals = xp.sum(blocks, axis=(*whole, *range(x.ndim, blocks.ndim)))
    return xp.reshape(totals / math.prod(lengths.values()), shape)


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
