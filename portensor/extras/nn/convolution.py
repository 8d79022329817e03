"""Convolution, its transpose, and the windows that they are made of."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import astuple, replace
from typing import Any

from ...backends import Array, Operand, Shape, array_namespace
from ...base.shapes import integer
from ...base.windows import reach
from ...dispatch import op
from .geometry import (
    Padding,
    Sizes,
    check_fit,
    in_each_rank,
    margins_of,
    per_axis,
    spatial_shape,
    windows_over,
)


def _in_groups(x: Any, weight: Any, rank: int, groups: Any, transposed: bool) -> tuple[Any, Any]:
    """Return ``x`` as ``(batch, group, channel, ...)``, and ``weight`` with its first axis split alike."""
    xp, lengths, count = array_namespace(x), spatial_shape(x.shape, rank), integer(groups, "groups")
    if weight.ndim != rank + 2:
        raise ValueError(f"weight must have {rank + 2} axes, but it is {tuple(weight.shape)}")
    if count < 1 or weight.shape[0] % count:
        raise ValueError(
            f"groups must be positive and divide weight.shape[0], got {count} for {tuple(weight.shape)}"
        )
    channels = weight.shape[0] if transposed else weight.shape[1] * count
    if x.shape[-rank - 1] != channels:
        raise ValueError(
            f"x is {tuple(x.shape)}, with {x.shape[-rank - 1]} channels, but a weight of "
            f"{tuple(weight.shape)} in {count} group(s) takes {channels}"
        )
    x = xp.reshape(x, (math.prod(x.shape[: -rank - 1]), count, channels // count, *lengths))
    return x, xp.reshape(weight, (count, weight.shape[0] // count, *weight.shape[1:]))


def _labels(rank: int) -> tuple[str, str, str]:
    """Name the axes of the weight, the patches and the convolution: group, filter, channel, tap and place."""
    taps, places = "ijk"[:rank], "xyz"[:rank]
    return f"gfc{taps}", f"ngc{taps}{places}", f"ngf{places}"


def with_bias(y: Any, bias: Any, batch: Shape) -> Any:
    """Add the bias to ``(batch, group, channel, ...)``, and merge the groups."""
    xp, (_, groups, channels, *lengths) = array_namespace(y), y.shape
    if bias is not None:
        if tuple(bias.shape) != (groups * channels,):
            raise ValueError(f"bias is {tuple(bias.shape)}, but the result has {groups * channels} channels")
        y = y + xp.reshape(bias, (groups, channels, *[1] * len(lengths)))
    return xp.reshape(y, (*batch, groups * channels, *lengths))


def _conv(
    rank: int,
    x: Array,
    weight: Operand,
    bias: Operand | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Array:
    """Correlate an input with filters, over its last 1, 2 or 3 axes. The filters are not flipped.

    Parameters
    ----------
    x : array
        ``(batch, channels, *spatial)``, or the same without the batch.
    weight : array
        ``(filters, channels / groups, *kernel_size)``.
    bias : array, optional
        ``(filters,)``.
    stride, dilation : int or one for each spatial axis
        The steps from one window to the next, and within a window.
    padding : int, or an int or a (before, after) pair for each spatial axis, or {"valid", "same"}
        Zeros around the input. ``"same"`` gives ``ceil(length / stride)`` places, and puts an odd zero after.
    groups : int
        Each of this many equal shares of the filters sees its own share of the channels.

    Examples
    --------
    >>> pt.nn.conv1d(np.asarray([[1, 2, 3, 4]]), [[[1, 10]]], padding="same")
    array([[21, 32, 43,  4]])
    """
    xp, batch = array_namespace(x), x.shape[: -rank - 1]
    x, weight = _in_groups(x, weight, rank, groups, transposed=False)
    windows = windows_over(x.shape[3:], weight.shape[3:], stride, padding, dilation)
    check_fit(windows)
    result: Array = with_bias(xp.contract(weight, xp.im2col(x, windows), _labels(rank)), bias, batch)
    return result


def _conv_transpose(
    rank: int,
    x: Array,
    weight: Operand,
    bias: Operand | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Array:
    """Add up a filter for each element of the input, which is the transpose of a convolution.

    Each spatial axis gets ``(length - 1) * stride + (kernel_size - 1) * dilation + 1`` places, less the
    padding and plus the output padding.

    Parameters
    ----------
    x : array
        ``(batch, channels, *spatial)``, or the same without the batch.
    weight : array
        ``(channels, result channels / groups, *kernel_size)``.
    bias : array, optional
        One for each channel of the result.
    stride, padding, groups, dilation : as in the convolution that this transposes
        ``"same"`` is not taken.
    output_padding : int or one for each spatial axis
        More places at the end. Less than the stride or the dilation.

    Examples
    --------
    >>> pt.nn.conv_transpose1d(np.asarray([[1, 2]]), [[[1, 10, 100]]], stride=2)
    array([[  1,  10, 102,  20, 200]])
    """
    xp, batch = array_namespace(x), x.shape[: -rank - 1]
    x, weight = _in_groups(x, weight, rank, groups, transposed=True)
    if isinstance(padding, str) and padding != "valid":
        raise ValueError(f"padding must be 'valid' or numbers, got {padding!r}")
    windows = windows_over(x.shape[3:], weight.shape[3:], stride, margins_of(padding, rank), dilation)
    for axis, extra in enumerate(per_axis("output_padding", output_padding, rank, least=0)):
        places, size, step, spacing, before, after = astuple(windows[axis])
        if extra >= max(step, spacing):
            raise ValueError(f"output_padding must be less than stride or dilation, got {output_padding!r}")
        length = (places - 1) * step + reach(size, spacing) + extra - before - after
        if min(places, length) < 1:
            raise ValueError(f"an axis of {places} would have {length} places with padding {padding!r}")
        windows[axis] = replace(windows[axis], length=length)
    of_weight, of_patches, of_input = _labels(rank)
    parts = xp.contract(weight, x, (of_weight, of_input, of_patches))
    result: Array = with_bias(xp.col2im(parts, windows), bias, batch)
    return result


conv1d, conv2d, conv3d = in_each_rank("arithmetic", _conv)
conv_transpose1d, conv_transpose2d, conv_transpose3d = in_each_rank("arithmetic", _conv_transpose)


def _rank_of(kernel_size: Sizes) -> int:
    return max(len(kernel_size), 1) if isinstance(kernel_size, Sequence) else 2


@op("any")
def unfold(
    x: Array, kernel_size: Sizes, dilation: Sizes = 1, padding: Padding = 0, stride: Sizes = 1
) -> Array:
    """Copy each window of a convolution into a column.

    ``(batch, channels, *spatial)`` gives ``(batch, channels * prod(kernel_size), windows)``, and the batch is
    optional. There are as many spatial axes as ``kernel_size`` has numbers, or two if it is one int. The
    options are those of `conv2d`.

    Examples
    --------
    >>> pt.nn.unfold(np.asarray([[1, 2, 3]]), (2,))
    array([[1, 2],
           [2, 3]])
    """
    xp, rank = array_namespace(x), _rank_of(kernel_size)
    windows = windows_over(spatial_shape(x.shape, rank), kernel_size, stride, padding, dilation)
    check_fit(windows)
    rows = x.shape[-rank - 1] * math.prod([window.size for window in windows])
    columns = math.prod([window.places for window in windows])
    # A copy, as a view of windows may be read-only, or have elements that overlap.
    return xp.reshape(xp.astype(xp.im2col(x, windows), x.dtype), (*x.shape[: -rank - 1], rows, columns))


@op("arithmetic")
def fold(
    x: Array,
    output_size: Sizes,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    padding: Padding = 0,
    stride: Sizes = 1,
) -> Array:
    """Add the columns that `unfold` gives back into their places, along spatial axes of ``output_size``.

    Examples
    --------
    >>> pt.nn.fold(np.asarray([[1, 2], [2, 3]]), 3, (2,))
    array([[1, 4, 3]])
    """
    lengths = per_axis("output_size", output_size, _rank_of(kernel_size))
    windows = windows_over(lengths, kernel_size, stride, padding, dilation)
    check_fit(windows)
    sizes, places = [window.size for window in windows], [window.places for window in windows]
    if x.ndim not in (2, 3) or x.shape[-2] % math.prod(sizes) or x.shape[-1] != math.prod(places):
        raise ValueError(
            f"x must be (batch, channels * {math.prod(sizes)}, {math.prod(places)}), or the same without the "
            f"batch, but it is {tuple(x.shape)}"
        )
    shape = (*x.shape[:-2], x.shape[-2] // math.prod(sizes), *sizes, *places)
    xp = array_namespace(x)
    result: Array = xp.col2im(xp.reshape(x, shape), windows)
    return result
