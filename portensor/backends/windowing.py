"""Padding, sliding windows and their sum back into place, in the standard's terms."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .gathering import resized

#: For each axis, how much goes before it and after it.
Margins = tuple[tuple[int, int], ...]


def reach(size: int, dilation: int) -> int:
    """Return how far a window extends, from its first element to its last."""
    return (size - 1) * dilation + 1


def window_count(length: int, size: int, step: int, dilation: int) -> int:
    """Return how many windows fit along an axis."""
    return (length - reach(size, dilation)) // step + 1


@dataclass(frozen=True)
class Window:
    """The windows along one axis, which has ``length`` elements and padding before and after them."""

    length: int
    size: int
    step: int
    dilation: int
    before: int
    after: int

    @property
    def reach(self) -> int:
        return reach(self.size, self.dilation)

    @property
    def padded(self) -> int:
        return self.before + self.length + self.after

    @property
    def places(self) -> int:
        return window_count(self.padded, self.size, self.step, self.dilation)


def padded(xp: Any, x: Any, margins: Margins, value: Any, /) -> Any:
    """Return ``x`` inside margins that hold a Python scalar."""
    for axis, widths in enumerate(margins):
        if any(widths):
            before, after = (
                xp.full(
                    resized(x.shape, axis, width), value, dtype=x.dtype, device=getattr(x, "device", None)
                )
                for width in widths
            )
            x = xp.concat([before, x, after], axis=axis)
    return x


def _indices(xp: Any, like: Any, count: int, size: int, step: int, dilation: int) -> Any:
    """Return the indices of ``count`` windows, one window after another."""
    return xp.reshape(xp.positions(like, count)[:, None] * step + xp.positions(like, size) * dilation, (-1,))


def windows(xp: Any, x: Any, size: int, axis: int, step: int, dilation: int = 1, /) -> Any:
    """Return the windows along an axis. Their contents lie along a new last axis."""
    count = window_count(x.shape[axis], size, step, dilation)
    picked = xp.gather(x, _indices(xp, x, count, size, step, dilation), axis)
    return xp.moveaxis(xp.reshape(picked, (*x.shape[:axis], count, size, *x.shape[axis + 1 :])), axis + 1, -1)


def overlap_add(xp: Any, x: Any, length: int, axis: int, step: int, dilation: int, /) -> Any:
    """Add each of some `windows` into its place along an axis of ``length`` zeros."""
    count, size = x.shape[axis], x.shape[-1]
    slices = xp.reshape(xp.moveaxis(x, -1, axis + 1), resized(x.shape[:-1], axis, count * size))
    return xp.scatter_reduce(slices, _indices(xp, x, count, size, step, dilation), length, axis, "add")


def _swap_last(xp: Any, x: Any, rank: int) -> Any:
    """Exchange the last ``rank`` axes with those before them."""
    axes = list(range(x.ndim))
    return xp.permute_dims(x, (*axes[: -2 * rank], *axes[-rank:], *axes[-2 * rank : -rank]))


def patches(xp: Any, x: Any, windows: Sequence[Window], fill: Any = 0, /) -> Any:
    """Return the windows over the last few axes, as ``(..., *sizes, *places)``."""
    first = x.ndim - len(windows)
    if any(window.before or window.after for window in windows):
        x = xp.padded(x, ((0, 0),) * first + tuple([(w.before, w.after) for w in windows]), fill)
    for axis, window in enumerate(windows, first):
        x = xp.windows(x, window.size, axis, window.step, window.dilation)
    return _swap_last(xp, x, len(windows))


def unpadded(xp: Any, x: Any, windows: Sequence[Window]) -> Any:
    """Drop the padding of the last few axes, in a copy, which is dense."""
    if not any(window.before or window.after for window in windows):
        return x
    return xp.astype(x[(..., *[slice(w.before, w.before + w.length) for w in windows])], x.dtype)


def overlaid(xp: Any, x: Any, windows: Sequence[Window], /) -> Any:
    """Add `patches` into their places. There may be fewer than would fit."""
    first, x = x.ndim - 2 * len(windows), _swap_last(xp, x, len(windows))
    for axis, window in reversed(list(enumerate(windows, first))):
        x = xp.overlap_add(x, window.padded, axis, window.step, window.dilation)
    return unpadded(xp, x, windows)


def spread_along(xp: Any, x: Any, length: int, axis: int, step: int, dilation: int, /) -> Any:
    """Do what `overlap_add` does by way of `overlaid`, which tracers have."""
    total = xp.overlaid(xp.moveaxis(x, axis, -1), [Window(length, x.shape[-1], step, dilation, 0, 0)])
    return xp.moveaxis(total, -1, axis)
