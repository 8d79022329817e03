"""Padding, sliding windows and their sum back into place, in the standard's terms."""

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
