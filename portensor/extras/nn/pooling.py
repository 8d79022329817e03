"""Pooling over sliding windows."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from ...backends import Array, Shape, array_namespace, backend_of
from ...base.dtypes import HALVES, KIND
from ...base.indices import identity, laid_along
from ...base.shapes import integer
from ...base.windows import Window
from .geometry import Padding, Sizes, check_fit, in_each_rank, spatial_shape, windows_over


def _with_last_window(window: Window) -> Window:
    """Pad further if that lets one more window start before the end of the input."""
    last = -((window.reach - window.padded) // window.step)
    last -= last * window.step >= window.before + window.length
    return replace(
        window, after=max(window.after, last * window.step + window.reach - window.before - window.length)
    )


def _misses_input(window: Window, place: int) -> bool:
    start = place * window.step - window.before
    first = start if start >= 0 else start % window.dilation
    return first >= min(window.length, start + window.reach)


def _pooled(given: list[Window], ceil_mode: bool) -> list[Window]:
    """Return the windows to take, each of which holds some of the input."""
    windows = list(map(_with_last_window, given)) if ceil_mode else given
    check_fit(windows)
    for window in windows:
        early = range(min(window.places, -(-window.before // window.step)))
        if any(_misses_input(window, place) for place in (*early, window.places - 1)):
            raise ValueError(
                f"padding of {(window.before, window.after)} around {window.length} element(s) leaves a "
                "window that holds only padding"
            )
    return windows


def _flat_indices(like: Any, lengths: Shape) -> Any:
    """Return each element's index among the spatial axes, in 32 bits if that is enough, which is quicker."""
    xp, flat = array_namespace(like), 0
    for axis, length in enumerate(lengths):
        flat = flat * length + laid_along(xp, xp.iota(like, length), axis, len(lengths))
    return xp.astype(flat, xp.int32) if math.prod(lengths) < 2**31 - 1 else flat


def _max_pool(
    rank: int,
    x: Array,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Take the maximum of each window over the last 1, 2 or 3 axes.

    NaN counts as the greatest value. Of equal values the first is taken, and gets the whole gradient.

    Parameters
    ----------
    x : array
        ``(batch, channels, *spatial)``, or the same without the batch.
    kernel_size : int or one for each spatial axis
    stride : int or one for each spatial axis, optional
        By default, ``kernel_size``.
    padding, dilation : as in `conv2d`
        The padding is never the maximum, and no window may hold only padding.
    ceil_mode : bool
        Whether a last window may reach past the end, if it starts before the end of the input.
    return_indices : bool
        Whether to return ``(values, indices)``. The indices count through the spatial axes as one.

    Examples
    --------
    >>> pt.nn.max_pool1d(np.asarray([[1, 5, 2, 2, 3]]), 2, ceil_mode=True, return_indices=True)
    (array([[5, 2, 3]]), array([[1, 2, 4]]))
    """
    xp, lengths, dtype = array_namespace(x), spatial_shape(x.shape, rank), x.dtype
    step = kernel_size if stride is None else stride
    windows = _pooled(windows_over(lengths, kernel_size, step, padding, dilation), ceil_mode)
    name, taps = backend_of(x).dtype_name(dtype), tuple(range(x.ndim - rank, x.ndim))
    # The standard takes no maximum of booleans.
    x = xp.astype(x, xp.float32 if name in HALVES else xp.uint8) if name in (*HALVES, "bool") else x
    values = xp.im2col(x, windows, identity(xp, "max", x.dtype))
    fixed = xp.stop_gradient(values)
    best = xp.max(fixed, axis=taps, keepdims=True)
    beyond = math.prod(lengths)
    order = xp.im2col(_flat_indices(x, lengths), windows, beyond)
    first = xp.min(xp.where((fixed == best) | (fixed != fixed), order, beyond), axis=taps, keepdims=True)
    result = xp.squeeze(best, axis=taps)
    if KIND[name] == "f":  # A sum of the one value, so that any autograd sends the gradient there alone.
        result = xp.shortcut(xp.sum(xp.where(order == first, values, -0.0), axis=taps), result)
    result = xp.astype(result, dtype, copy=False)
    if not return_indices:
        return result
    return result, xp.astype(xp.squeeze(first, axis=taps), xp.iota(x, 0).dtype)


def _covered(like: Any, window: Window, low: int, high: int) -> Any:
    """Return how many of the indices from ``low`` to ``high`` each window holds."""
    xp = array_namespace(like)
    starts = xp.iota(like, window.places) * window.step - window.before
    return xp.astype(xp.minimum(starts + window.size, high) - xp.maximum(starts, low), like.dtype)


def _avg_pool(
    rank: int,
    x: Array,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    """Take the mean of each window over the last 1, 2 or 3 axes.

    Parameters
    ----------
    x, kernel_size, stride, padding, ceil_mode : as in `max_pool2d`
    count_include_pad : bool
        Whether the padding counts as zeros. What a window reaches beyond the padding never counts.
    divisor_override : int, optional
        What to divide each sum by, in place of the count.

    Examples
    --------
    >>> pt.nn.avg_pool1d(np.asarray([[2, 4, 6]]), 3, stride=1, padding=1, count_include_pad=False)
    array([[3., 4., 5.]])
    """
    xp, step = array_namespace(x), kernel_size if stride is None else stride
    given = windows_over(spatial_shape(x.shape, rank), kernel_size, step, padding, 1)
    windows = _pooled(given, ceil_mode)
    total = xp.sum(xp.im2col(x, windows), axis=tuple(range(x.ndim - rank, x.ndim)))
    if divisor_override is not None:
        if not integer(divisor_override, "divisor_override"):
            raise ValueError("divisor_override must not be 0")
        return total / float(divisor_override)
    count: Any = 1.0
    for axis, (window, own) in enumerate(zip(windows, given, strict=True)):
        low, high = (-own.before, own.length + own.after) if count_include_pad else (0, own.length)
        whole = (low, high) == (-window.before, window.length + window.after)
        count = count * (window.size if whole else laid_along(xp, _covered(x, window, low, high), axis, rank))
    result: Array = total / count
    return result


max_pool1d, max_pool2d, max_pool3d = in_each_rank("ordered", _max_pool)
avg_pool1d, avg_pool2d, avg_pool3d = in_each_rank("floating", _avg_pool)
