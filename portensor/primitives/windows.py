"""Padding, sliding windows, and im2col and col2im, which convolution and pooling are made of."""

from collections.abc import Sequence
from typing import Any

from ..backends.base import Backend, add_portable
from ..base.shapes import resized
from ..base.types import Shape
from ..base.windows import Margins, Window, window_count
from ..ir.batching import shifting, stacking
from ..ir.indexing_maps import map_leaving
from ..ir.primitive import IndexingMap, Primitive
from ..ir.trace import Frontend, backend_among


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
    return xp.reshape(xp.iota(like, count)[:, None] * step + xp.iota(like, size) * dilation, (-1,))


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


def im2col(xp: Any, x: Any, windows: Sequence[Window], fill: Any = 0, /) -> Any:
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


def _col2im(xp: Any, x: Any, windows: Sequence[Window], /) -> Any:
    """Add what `im2col` gives into its places. There may be fewer windows than would fit."""
    first, x = x.ndim - 2 * len(windows), _swap_last(xp, x, len(windows))
    for axis, window in reversed(list(enumerate(windows, first))):
        x = xp.overlap_add(x, window.padded, axis, window.step, window.dilation)
    return unpadded(xp, x, windows)


def spread_along(xp: Any, x: Any, length: int, axis: int, step: int, dilation: int, /) -> Any:
    """Do what `overlap_add` does by way of ``col2im``, which tracers have."""
    total = xp.col2im(xp.moveaxis(x, axis, -1), [Window(length, x.shape[-1], step, dilation, 0, 0)])
    return xp.moveaxis(total, -1, axis)


def _padded_shape(shapes: Sequence[Shape], margins: Margins, value: float) -> Shape:
    return tuple([size + sum(widths) for size, widths in zip(shapes[0], margins, strict=True)])


def _inside(xp: Any, g: Any, shape: Shape, margins: Margins) -> Any:
    if 0 in shape:
        return None
    return g[tuple([slice(before, before + size) for (before, _), size in zip(margins, shape, strict=True)])]


PAD = Primitive(
    "padded",
    "other",
    "x; margins value",
    portable=padded,
    shape=_padded_shape,
    indexing=lambda shapes, result, margins, value: [
        map_leaving(shapes[0], [not any(widths) for widths in margins], len(result))
    ],
    vjp=[_inside],
    jvp=lambda xp, tangents, x, margins, value: xp.padded(tangents[0], margins, 0),
    batch=lambda call, margins, value: call.again(call.args, ((0, 0), *margins), value),
)


def _windows_shape(shapes: Sequence[Shape], size: int, axis: int, step: int, dilation: int) -> Shape:
    return (*resized(shapes[0], axis, window_count(shapes[0][axis], size, step, dilation)), size)


def _windows_vjp(xp: Any, g: Any, shape: Shape, axis: int, step: int, dilation: int) -> Any:
    if dilation == 1 and g.shape[-1] == step and g.shape[axis] * step == shape[axis]:  # They lie end to end.
        return xp.reshape(xp.moveaxis(g, -1, axis + 1), tuple(shape))
    return spread_along(xp, g, shape[axis], axis, step, dilation)


WINDOWS = Primitive(
    "windows",
    "view",
    "x; size axis step dilation",
    portable=windows,
    shape=_windows_shape,
    vjp=[_windows_vjp],
    linear=(0,),
    batch=shifting(1),
)


def _geometry(shape: Shape, lengths: Shape, steps: Shape, dilations: Shape) -> list[Window]:
    sizes = shape[-2 * len(lengths) :]
    return [Window(*each, 0, 0) for each in zip(lengths, sizes, steps, dilations, strict=False)]


def _col2im_impl(backend: Backend, args: Sequence[Any], dtype: str, *params: Shape) -> Any:
    return backend.xp.col2im(args[0], _geometry(args[0].shape, *params))


def _col2im_maps(shapes: Sequence[Shape], result: Shape, lengths: Shape, *rest: Shape) -> list[IndexingMap]:
    return [map_leaving(shapes[0], [True] * (len(result) - len(lengths)), len(result))]


def _col2im_vjp(xp: Any, g: Any, shape: Shape, lengths: Shape, steps: Shape, dilations: Shape) -> Any:
    taken = xp.im2col(g, _geometry(shape, lengths, steps, dilations))
    return taken if taken.shape == shape else taken[(..., *map(slice, shape[-len(lengths) :]))]


add_portable("overlap_add", overlap_add)
add_portable("im2col", im2col)
add_portable("col2im", _col2im)
#: The namespace's ``col2im``, with no padding.
COL2IM = Primitive(
    "col2im",
    "other",
    "x; lengths steps dilations",
    _col2im_impl,
    shape=lambda shapes, lengths, *rest: (*shapes[0][: -2 * len(lengths)], *lengths),
    indexing=_col2im_maps,
    vjp=[_col2im_vjp],
    linear=(0,),
    batch=stacking,
)
#: ``im2col`` as a whole, for the sake of its VJP: one ``col2im`` over all the axes can become a convolution.
IM2COL = Primitive(
    "im2col",
    "library",
    "x; windows fill",
    vjp=[lambda xp, g, windows: xp.col2im(g, windows)],
    jvp=lambda xp, tangents, x, windows, fill: xp.im2col(tangents[0], windows),
    batch=stacking,
    expand=lambda args, dtype, *params: Frontend.with_namespace(backend_among(args), im2col, *args, *params),
)


def sliding_dot(xp: Any, a: Any, v: Any, /) -> Any:
    """Return the products of a vector ``v`` with each window of a longer one. Neither is conjugated."""
    return xp.matmul(xp.windows(a, v.shape[0], 0, 1), v)


def _of_signal(xp: Any, g: Any, v: Any) -> Any:
    """Convolve in full, sliding the shorter of the two."""
    long, short = (g, v) if g.shape[0] >= v.shape[0] else (v, g)
    return xp.sliding_dot(xp.padded(long, ((short.shape[0] - 1,) * 2,), 0), xp.flip(short))


#: Its VJPs are correlations too. Those of a product with `windows` would hold every window's cotangent.
SLIDING_DOT = Primitive(
    "sliding_dot",
    "library",
    "a v",
    portable=sliding_dot,
    vjp=[_of_signal, lambda xp, g, a: xp.sliding_dot(a, g)],
    linear=(0, 1),
    expand=lambda args, dtype: Frontend.with_namespace(backend_among(args), sliding_dot, *args),
)
