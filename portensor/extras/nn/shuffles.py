"""Moving elements between the channels and the spatial axes."""

from __future__ import annotations

from typing import Any

from ...backends import Array, Shape, array_namespace
from ...base.shapes import integer
from ...dispatch import op


def _factor(x: Array, value: int, name: str) -> int:
    if x.ndim < 3:
        raise ValueError(f"x must be (..., channels, height, width), but is {tuple(x.shape)}")
    if (factor := integer(value, name)) < 1:
        raise ValueError(f"{name} must be at least 1, got {factor}")
    return factor


def _rearranged(x: Any, split: Shape, order: Shape, merged: Shape) -> Any:
    """Split the last three axes, permute the parts, and merge them into three again, in a copy."""
    xp, leading = array_namespace(x), x.shape[:-3]
    parts = xp.reshape(x, (*leading, *split))
    parts = xp.permute_dims(parts, (*range(len(leading)), *[len(leading) + axis for axis in order]))
    return xp.reshape(xp.astype(parts, x.dtype), (*leading, *merged))


@op("any", fuse_from=1 << 12)
def pixel_shuffle(x: Array, upscale_factor: int) -> Array:
    """Turn each run of ``r * r`` channels into one channel with ``r`` times the height and the width.

    ``(..., c * r * r, h, w)`` gives ``(..., c, h * r, w * r)``, where ``r`` is ``upscale_factor``. The
    channels of a run fill each ``r`` by ``r`` block row by row.

    Examples
    --------
    >>> pt.nn.pixel_shuffle(np.arange(8).reshape(4, 1, 2), 2)
    array([[[0, 2, 1, 3],
            [4, 6, 5, 7]]])
    """
    r = _factor(x, upscale_factor, "upscale_factor")
    channels, height, width = x.shape[-3:]
    if channels % (r * r):
        raise ValueError(
            f"the square of upscale_factor, {r * r}, must divide the {channels} channels "
            f"(x is {tuple(x.shape)})"
        )
    channels //= r * r
    result: Array = _rearranged(
        x, (channels, r, r, height, width), (0, 3, 1, 4, 2), (channels, height * r, width * r)
    )
    return result


@op("any", fuse_from=1 << 12)
def pixel_unshuffle(x: Array, downscale_factor: int) -> Array:
    """Undo `pixel_shuffle`: ``(..., c, h * r, w * r)`` gives ``(..., c * r * r, h, w)``.

    Examples
    --------
    >>> pt.nn.pixel_unshuffle(np.asarray([[[0, 2, 1, 3], [4, 6, 5, 7]]]), 2).ravel()
    array([0, 1, 2, 3, 4, 5, 6, 7])
    """
    r = _factor(x, downscale_factor, "downscale_factor")
    channels, height, width = x.shape[-3:]
    if height % r or width % r:
        raise ValueError(
            f"downscale_factor, {r}, must divide the height and the width (x is {tuple(x.shape)})"
        )
    height, width = height // r, width // r
    result: Array = _rearranged(
        x, (channels, height, r, width, r), (0, 2, 4, 1, 3), (channels * r * r, height, width)
    )
    return result
