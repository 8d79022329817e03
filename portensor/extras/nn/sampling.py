"""Reading an image between its pixels: at a grid of points, and at the moved taps of a convolution."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

from ...backends import Array, Operand, array_namespace
from ...base.indices import laid_along
from ...dispatch import op
from ...primitives.sampling import clamped
from .convolution import with_bias
from .geometry import Sizes, check_fit, per_axis, windows_over
from .taps import picked

#: How many pixels along each axis a point reads.
_TAPS = {"nearest": 1, "bilinear": 2, "bicubic": 4}
_PADDINGS = ("zeros", "border", "reflection")
#: How far past an edge the cubic kernel's taps lie, for a place that is at most one pixel past it.
_MARGIN = 3


def _counted(like: Any, count: int) -> Any:
    """Return 0 to ``count - 1`` in the dtype of ``like``."""
    xp = array_namespace(like)
    return xp.astype(xp.iota(like, count), like.dtype)


def _mirrored(x: Any, reach: float) -> Any:
    """Reflect into ``[-reach, reach]``, as often as it takes."""
    xp = array_namespace(x)
    x = x - 4 * reach * xp.round(x / (4 * reach))
    return xp.where(x > reach, 2 * reach - x, xp.where(x < -reach, -2 * reach - x, x))


def _extended(x: Any, axis: int, reflect: bool, corners: bool) -> Any:
    """Add margins that repeat the outer pixels, or mirror the image about their centres or edges."""
    xp, size = array_namespace(x), x.shape[axis]
    pixels = xp.iota(x, size + 2 * _MARGIN) - _MARGIN
    if reflect and size > 1:
        period = 2 * (size - corners)
        pixels = xp.minimum(pixels % period, period - (not corners) - pixels % period)
    return picked(x, axis, pixels)


def _sampled(x: Any, places: Sequence[Any], mode: str) -> Any:
    """Read ``(..., channels, *spatial)`` at places in pixels, ``(..., 1, points)`` for each axis."""
    xp, sizes = array_namespace(x, *places), tuple(x.shape[-len(places) :])
    flat = xp.reshape(x, (*x.shape[: -len(places)], math.prod(sizes)))
    return xp.sampled(flat, *places, sizes, _TAPS[mode], (0,) * len(sizes))


def _check_image(x: Any, ranks: Sequence[int]) -> None:
    if x.ndim - 2 not in ranks or 0 in x.shape[2:]:
        raise ValueError(
            f"x must have a batch, channels and {' or '.join(map(str, ranks))} spatial axes that are not "
            f"empty, but it is {tuple(x.shape)}"
        )


@op("real", fuse_from=1 << 8)
def grid_sample(
    x: Array,
    grid: Operand,
    mode: Literal["bilinear", "nearest", "bicubic"] = "bilinear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: bool | None = False,
) -> Array:
    """Interpolate an image or a volume at a grid of points.

    A coordinate that is NaN is read as -1, and with ``"reflection"``, so is an infinite one.

    Parameters
    ----------
    x : array
        ``(batch, channels, *spatial)``, with 2 or 3 spatial axes.
    grid : array
        ``(batch, *places, coordinates)``. The coordinates run from -1 to 1 across the input, and the first is
        along its *last* axis. The result is ``(batch, channels, *places)``.
    mode : {"bilinear", "nearest", "bicubic"}
        ``"nearest"`` rounds a half to the even pixel.
    padding_mode : {"zeros", "border", "reflection"}
        What lies outside the input.
    align_corners : bool
        Whether -1 and 1 are the centres of the outer pixels, rather than their outer edges.

    Examples
    --------
    >>> x = np.asarray([[[[1.0, 2.0], [3.0, 4.0]]]])
    >>> pt.nn.grid_sample(x, [[[[0, 0], [1, -1], [9, 0]]]], align_corners=True)
    array([[[[2.5, 2. , 0. ]]]])
    """
    for name, value, choices in (("mode", mode, _TAPS), ("padding_mode", padding_mode, _PADDINGS)):
        if value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")
    _check_image(x, (2, 3))
    xp, rank = array_namespace(x, grid), x.ndim - 2
    if grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (x.shape[0], rank):
        raise ValueError(
            f"grid is {tuple(grid.shape)}, but must have a batch of {x.shape[0]}, {rank} axes of places and "
            f"{rank} coordinates (x is {tuple(x.shape)})"
        )
    points, places = xp.reshape(grid, (x.shape[0], math.prod(grid.shape[1:-1]), rank)), []
    points = xp.matrix_transpose(points)  # whose slices have gradients that are whole rows
    for axis, size in enumerate(x.shape[2:]):
        given = points[:, rank - 1 - axis : rank - axis, :]
        if padding_mode == "reflection":
            given = _mirrored(xp.where(xp.isfinite(given), given, -1.0), 1.0)
        else:
            given = xp.where(xp.isnan(given), -1.0, given)
        place = given * ((size - 1 if align_corners else size) / 2) + (size - 1) / 2
        if align_corners and size == 1:  # Every point is on the one pixel, even at infinity.
            place = xp.zeros_like(given)
        if padding_mode != "zeros" and mode == "bicubic":  # Each tap is padded, not the point.
            x = _extended(x, 2 + axis, padding_mode == "reflection", bool(align_corners))
            place = clamped(xp, place, -1.0, float(size)) + _MARGIN
        elif padding_mode != "zeros":
            place = clamped(xp, place, 0.0, size - 1.0)
        places.append(place)
    values = _sampled(x, places, mode)
    return xp.reshape(values, (*x.shape[:2], *grid.shape[1:-1]))


@op("real", fuse_from=1)
def affine_grid(theta: Array, size: Sequence[int], align_corners: bool | None = False) -> Array:
    """Return the grid with which `grid_sample` applies affine maps, from the result's places to the input's.

    Parameters
    ----------
    theta : array
        ``(batch, 2, 3)`` or ``(batch, 3, 4)``: matrices, each with its shift as the last column.
    size : sequence of int
        ``(batch, channels, *spatial)``, the shape of the image to be made.
    align_corners : bool
        As in `grid_sample`. An axis of one place has it at 0.

    Examples
    --------
    >>> pt.nn.affine_grid(np.asarray([[[1.0, 0, 0], [0, 1, 0.25]]]), (1, 1, 1, 2))
    array([[[[-0.5 ,  0.25],
             [ 0.5 ,  0.25]]]])
    """
    if not isinstance(size, Sequence) or len(size) not in (4, 5):
        raise ValueError(f"size must be a sequence of a batch, channels and 2 or 3 lengths, got {size!r}")
    xp, rank = array_namespace(theta), len(size) - 2
    batch, _, *lengths = per_axis("size", size, len(size), least=0)
    if tuple(theta.shape) != (batch, rank, rank + 1):
        raise ValueError(
            f"theta is {tuple(theta.shape)}, but size {tuple(size)} needs {(batch, rank, rank + 1)}"
        )
    columns = theta[(slice(None), *[None] * rank, ...)]
    grid = columns[..., rank]
    for axis, length in enumerate(lengths):
        places = (2 * _counted(theta, length) - (length - 1)) / max(length - bool(align_corners), 1)
        grid = grid + laid_along(xp, places, 1 + axis, rank + 2) * columns[..., rank - 1 - axis]
    return grid


@op("real", fuse_from=1 << 8)
def deform_conv2d(
    x: Array,
    offset: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    mask: Operand | None = None,
) -> Array:
    """Correlate an image with filters whose every tap is moved, by its own offset at each place.

    Taps read the image bilinearly, with zeros outside it. One whose offset is not finite reads 0. The numbers
    of groups and of offset groups follow from the shapes, and each takes an equal run of the channels.

    Parameters
    ----------
    x : array
        ``(batch, channels, height, width)``.
    offset : array
        ``(batch, offset_groups * taps * 2, *places)``, in pixels. Each tap has its row, then its column.
    weight : array
        ``(filters, channels / groups, *kernel_size)``.
    bias, stride, padding, dilation : as in `conv2d`
    mask : array, optional
        ``(batch, offset_groups * taps, *places)``: a factor for what each tap reads.

    Examples
    --------
    >>> offset = np.zeros((1, 2, 1, 3)) + [[[0.0]], [[0.5]]]
    >>> pt.nn.deform_conv2d(np.asarray([[[[2.0, 4.0, 8.0]]]]), offset, [[[[10]]]])
    array([[[[30., 60., 40.]]]])
    """
    _check_image(x, (2,))
    xp, (batch, channels, *sizes) = array_namespace(x), x.shape
    groups = channels // weight.shape[1] if weight.ndim == 4 and weight.shape[1] else 0
    if not groups or channels % weight.shape[1] or weight.shape[0] % groups:
        raise ValueError(
            f"weight is {tuple(weight.shape)}, but must be (filters, channels / groups, height, width), with "
            f"groups that divide the filters and the {channels} channels of x"
        )
    windows = windows_over(tuple(sizes), tuple(weight.shape[2:]), stride, padding, dilation)
    check_fit(windows)
    taps, shape = math.prod(weight.shape[2:]), tuple([window.places for window in windows])
    sets = offset.shape[1] // (2 * taps) if offset.ndim == 4 else 0
    if not sets or channels % sets or tuple(offset.shape) != (batch, sets * taps * 2, *shape):
        raise ValueError(
            f"offset is {tuple(offset.shape)}, but must be ({batch}, offset_groups * {2 * taps}, {shape[0]}, "
            f"{shape[1]}), with offset groups that divide the {channels} channels of x"
        )
    if mask is not None and tuple(mask.shape) != (batch, sets * taps, *shape):
        raise ValueError(f"mask is {tuple(mask.shape)}, but must be {(batch, sets * taps, *shape)}")

    moves, places = xp.reshape(offset, (batch, sets, *weight.shape[2:], 2, *shape)), []
    flat = (batch, sets, 1, taps * math.prod(shape))
    for axis, window in enumerate(windows):
        within = laid_along(xp, _counted(x, window.size) * window.dilation - window.before, axis, 4)
        start = laid_along(xp, _counted(x, window.places) * window.step, axis, 2)
        places.append(xp.reshape(moves[..., axis, :, :] + (within + start), flat))
    read = _sampled(xp.reshape(x, (batch, sets, channels // sets, *sizes)), places, "bilinear")
    if mask is not None:
        read = read * xp.reshape(mask, flat)
    # Dask keeps its chunks if a reshape only splits axes, or only merges them.
    columns = xp.reshape(read, (batch, sets, channels // sets, taps, *shape))
    columns = xp.reshape(columns, (batch, channels * taps, *shape))
    columns = xp.reshape(columns, (batch, groups, weight.shape[1] * taps, *shape))
    filters = xp.reshape(weight, (groups, weight.shape[0] // groups, weight.shape[1] * taps))
    result: Array = with_bias(xp.contract(filters, columns, ("gfc", "ngcxy", "ngfxy")), bias, (batch,))
    return result
