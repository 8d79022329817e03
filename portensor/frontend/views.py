"""Which elements of an array a view covers, read from the addresses of the library's own view of a blank."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..backends import Shape, backend_of
from ..backends.layout import axis_order, blank, dense, element_strides, item_size
from ..base.dtypes import BITS
from ..base.slicing import as_slice
from ..compiler.layouts import strides_of
from ..ir.errors import GradientError
from ..ir.trace import Tracer, ground, sample
from .array import TracedArray
from .decompositions.indexing import with_item
from .namespace import namespace_for


def strides_in_memory(value: Any) -> Shape:
    """Return the strides, in elements, that the library's own array would have in place of a value."""
    bottom: Any = ground(value)
    if not isinstance(bottom, Tracer):
        strides = element_strides(bottom)
    elif hasattr(bottom, "strides"):  # in a recording
        strides = tuple([stride * 8 // BITS[bottom.dtype_name] for stride in bottom.strides])
    elif bottom.trace.level or bottom.trace.executor != "cpu":  # type: ignore[attr-defined]
        return dense(value.shape)
    else:
        strides = strides_of(bottom.backend, bottom.term)  # type: ignore[attr-defined]
    if (batch_axes := len(bottom.shape) - len(value.shape)) == 0:
        return strides
    return dense(value.shape, axis_order(value.shape, strides[batch_axes:]))


def blank_like(x: TracedArray, strides: Shape | None = None) -> Any:
    """Return an array of the library that has the type and the layout of a traced one, but no values."""
    strides = strides_in_memory(x.value) if strides is None else strides
    return blank(x.backend, sample(x.value), tuple(x.shape), x.dtype_name, strides)


def in_order(x: Any, order: list[int]) -> Any:
    """Return a traced array whose axes lie in memory in the given order."""
    if x.ndim < 2 or not x.backend.writable or axis_order(x.shape, strides_in_memory(x.value)) == order:
        return x
    xp = namespace_for(x.backend)
    turned = xp.permute_dims(x, tuple(order))
    copy = xp.reshape(xp.reshape(turned, (-1,)), turned.shape)
    return xp.permute_dims(copy, tuple(map(order.index, range(x.ndim))))


def unknown_sharing() -> GradientError:
    """Return the error for memory that is shared in a way that cannot be followed."""
    return GradientError(
        "an array was written in place, and another may share its memory in a way that cannot be followed, "
        "such as through another dtype. Write to a copy, or write a = a + x"
    )


class Region(NamedTuple):
    """The elements of a root array that a view covers."""

    shape: Shape
    #: Slices, or else an array of coordinates for each axis. None takes all, in row-major order.
    key: tuple[Any, ...] | None
    #: With slices, the permutation that puts the root's axes in the view's order.
    axes: tuple[int, ...] | None = None

    def _key(self, root: Any) -> Any:
        if self.axes is not None or self.key is None:
            return self.key
        return tuple([namespace_for(root.backend).asarray(each, device=root.device) for each in self.key])

    def read(self, root: Any) -> Any:
        """Return the view of a traced root."""
        xp = namespace_for(root.backend)
        taken = root if self.key is None else root[self._key(root)]
        return xp.reshape(taken if self.axes is None else xp.permute_dims(taken, self.axes), self.shape)

    def write(self, root: Any, value: Any, donate: bool) -> Any:
        """Return a traced root after a value has been assigned to the view."""
        xp = namespace_for(root.backend)
        if isinstance(value, TracedArray) and value.ndim:
            value = xp.reshape(value, value.shape[max(value.ndim - len(self.shape), 0) :])
            value = xp.broadcast_to(value, self.shape)
            if self.key is None:
                value = xp.reshape(value, root.shape)
            elif self.axes is not None:
                sizes = [size for size in self.shape if size != 1]
                value = xp.reshape(value, (*sizes, *[1] * (root.ndim - len(sizes))))
                value = xp.permute_dims(value, tuple(map(self.axes.index, range(root.ndim))))
        return with_item(None, root, ... if self.key is None else self._key(root), value, donate)


def region_of(root: Any, view: Any) -> Region:
    """Return where a view of a blank lies in it."""
    backend = backend_of(root)
    whole, part, shape = backend.memory(root), backend.memory(view), tuple(view.shape)
    signs = [getattr(view, name, bool)() for name in ("is_conj", "is_neg")]
    if whole is None or part is None or view.dtype != root.dtype or any(signs):
        raise unknown_sharing()
    size, sizes = item_size(root), tuple(root.shape)
    strides, steps = ([each // size for each in layout[1]] for layout in (whole, part))
    start = (part[0] - whole[0]) // size
    lowest = sum((n - 1) * stride for n, stride in zip(sizes, strides, strict=True) if stride < 0)
    order = [axis for axis in axis_order(sizes, tuple(strides)) if sizes[axis] > 1]

    def coordinates(offset: Any) -> list[Any]:
        rest, found = offset - lowest, [offset * 0] * len(sizes)
        for axis in order:
            index, rest = divmod(rest, abs(strides[axis]))
            found[axis] = index if strides[axis] > 0 else sizes[axis] - 1 - index
        return found

    first = coordinates(start)
    ranges = [range(index, index + 1) for index in first]
    axes: list[int] = []
    for count, step in [(n, step) for n, step in zip(shape, steps, strict=True) if n > 1]:
        moves = [
            (axis, b - a)
            for axis, (a, b) in enumerate(zip(first, coordinates(start + step), strict=True))
            if a != b
        ]
        axis, by = moves[0] if moves else (0, 0)
        if len(moves) != 1 or axis in axes or not 0 <= first[axis] + (count - 1) * by < sizes[axis]:
            break
        ranges[axis] = range(first[axis], first[axis] + count * by, by)
        axes.append(axis)
    else:
        rest = [axis for axis in range(len(sizes)) if axis not in axes]
        return Region(shape, (*map(as_slice, ranges), ...), (*axes, *rest))
    row_major = all(
        n == 1 or step == usual
        for pair in ((shape, steps), (sizes, strides))
        for n, step, usual in zip(*pair, dense(pair[0]), strict=True)
    )
    if row_major and math.prod(shape) == math.prod(sizes):
        return Region(shape, None)
    grids = np.indices(shape, sparse=True)
    return Region(shape, tuple(coordinates(start + sum(map(np.multiply, grids, steps)))))
