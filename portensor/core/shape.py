"""Joining, folding and splitting axes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from ..backends import Array, array_namespace
from ..base.shapes import integer, one_axis
from ..dispatch import NEVER, op

# Copying is so cheap that only threads make it quicker.
_COPY_SIZE = 1 << 20


@op("any", fuse_from=_COPY_SIZE)
def concatenate(arrays: Sequence[Array], axis: int = 0, *, out: Array | None = None) -> Array:
    """Join arrays along an axis that they already have.

    Parameters
    ----------
    arrays : list or tuple of arrays
        At least one. Their sizes may differ along ``axis`` only.
    axis : int
    out : array, optional
        Where the result goes.

    Examples
    --------
    >>> pt.concatenate([np.zeros((2, 1)), np.ones((2, 2))], axis=-1)
    array([[0., 1., 1.],
           [0., 1., 1.]])
    """
    return array_namespace(*arrays).concat(arrays, axis=joining_axis(arrays, axis))


def joining_axis(arrays: Sequence[Array], axis: int) -> int:
    """Return ``axis`` counted from the front, or raise if the arrays differ along another."""
    first = arrays[0].shape
    axis = one_axis(axis, first)
    for place, x in enumerate(arrays):
        shape = x.shape
        if shape != first and (
            len(shape) != len(first) or shape[:axis] != first[:axis] or shape[axis + 1 :] != first[axis + 1 :]
        ):
            raise ValueError(
                f"arrays[{place}] is {tuple(shape)} and arrays[0] is {tuple(first)}, "
                f"but they may differ along axis {axis} only"
            )
    return axis


@op("any", fuse_from=_COPY_SIZE, views=True)
def merge(x: Array, axis: int, *, leading_axis: int = 0) -> Array:
    """Fold one axis into a later one, as its slow index.

    This is the concatenation, along ``axis``, of the slices along ``leading_axis``. Like a reshape, it
    gives a view of ``x`` where the strides allow.

    Parameters
    ----------
    x : array
    axis : int
        The axis that grows, counted in ``x``.
    leading_axis : int
        The axis that goes. It must come before ``axis``.

    Examples
    --------
    >>> pt.merge(np.arange(8).reshape(2, 2, 2), 2)
    array([[0, 1, 4, 5],
           [2, 3, 6, 7]])
    """
    shape = x.shape
    lead, later = one_axis(leading_axis, shape, "leading_axis"), one_axis(axis, shape)
    if lead >= later:
        raise ValueError(f"leading_axis {leading_axis} must come before axis {axis} (x is {tuple(shape)})")
    xp = array_namespace(x)
    if later > lead + 1:
        x = xp.permute_dims(x, (*range(lead), *range(lead + 1, later), lead, *range(later, len(shape))))
    return xp.reshape(
        x, (*shape[:lead], *shape[lead + 1 : later], shape[lead] * shape[later], *shape[later + 1 :])
    )


@op("any", fuse_from=NEVER, views=True)
def split(x: Array, indices_or_sections: int | Sequence[int], axis: int = 0) -> tuple[Array, ...]:
    """Cut an array into pieces along an axis, as ``numpy.split`` does. The pieces are views of ``x``.

    Parameters
    ----------
    x : array
    indices_or_sections : int or sequence of int
        A number of equal pieces, which must divide the axis, or the positions of the cuts. Those are read
        as the bounds of slices are.
    axis : int

    Examples
    --------
    >>> pt.split(np.arange(6), 2)
    (array([0, 1, 2]), array([3, 4, 5]))
    >>> pt.split(np.arange(6), [1, -2])
    (array([0]), array([1, 2, 3]), array([4, 5]))
    """
    index = one_axis(axis, x.shape)
    size = x.shape[index]
    given: Any = indices_or_sections
    if getattr(given, "shape", None):  # The standard does not promise that an array can be iterated.
        given = [given[place, ...] for place in range(given.shape[0])]
    if isinstance(given, Sequence):
        cuts = [integer(cut, "each of indices_or_sections") for cut in given]
    else:
        count = integer(indices_or_sections, "indices_or_sections")
        if count < 1 or size % count:
            raise ValueError(
                f"axis {axis} of x, which is {tuple(x.shape)}, does not divide into {count} equal pieces"
            )
        cuts = [size // count * piece for piece in range(1, count)]
    return _pieces(x, index, cuts)


def _pieces(x: Array, axis: int, cuts: Sequence[int]) -> tuple[Array, ...]:
    before, size = (slice(None),) * axis, x.shape[axis]
    spans = [range(size)[start:stop] for start, stop in itertools.pairwise([0, *cuts, size])]
    return tuple([x[(*before, slice(span.start, span.stop) if span else slice(0), ...)] for span in spans])


@op("any", fuse_from=NEVER, views=True)
def chunk(x: Array, chunks: int, axis: int = 0) -> tuple[Array, ...]:
    """Cut an array into a number of nearly equal views, as ``numpy.array_split`` does.

    There are always ``chunks`` pieces. The longer ones come first, and some may be empty.

    Examples
    --------
    >>> pt.chunk(np.arange(5), 3)
    (array([0, 1]), array([2, 3]), array([4]))
    """
    index = one_axis(axis, x.shape)
    if (count := integer(chunks, "chunks")) < 1:
        raise ValueError(f"chunks must be at least 1, got {count}")
    size, longer = divmod(x.shape[index], count)
    return _pieces(x, index, [size * piece + min(piece, longer) for piece in range(1, count)])


@op("any", fuse_from=_COPY_SIZE, views=True)
def flatten(x: Array, start_axis: int = 0, end_axis: int = -1) -> Array:
    """Merge the axes from ``start_axis`` to ``end_axis``, both included. It gives a view where it can.

    Examples
    --------
    >>> pt.flatten(np.ones((2, 3, 4)), 1).shape
    (2, 12)
    """
    shape = tuple(x.shape) or (1,)
    first, last = one_axis(start_axis, shape, "start_axis"), one_axis(end_axis, shape, "end_axis")
    if first > last:
        raise ValueError(f"start_axis {start_axis} comes after end_axis {end_axis} (x is {tuple(x.shape)})")
    return array_namespace(x).reshape(
        x, (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :])
    )


@op("any", fuse_from=NEVER, views=True)
def swapaxes(x: Array, axis1: int, axis2: int) -> Array:
    """Return a view with two axes exchanged.

    Examples
    --------
    >>> pt.swapaxes(np.ones((2, 3, 4)), 0, -1).shape
    (4, 3, 2)
    """
    first, second = one_axis(axis1, x.shape, "axis1"), one_axis(axis2, x.shape, "axis2")
    order = list(range(x.ndim))
    order[first], order[second] = second, first
    return array_namespace(x).permute_dims(x, tuple(order))


@op("any", fuse_from=NEVER, views=True)
def sliding_window(x: Array, size: int, axis: int, step: int = 1) -> Array:
    """Take windows of ``size`` elements along an axis, one every ``step``.

    ``axis`` then counts the windows, and their contents lie along a new last axis. On NumPy and torch the
    result is a view whose elements overlap, and on NumPy it is read-only.

    Examples
    --------
    >>> pt.sliding_window(np.arange(6), 3, 0, step=2)
    array([[0, 1, 2],
           [2, 3, 4]])
    """
    index, size, step = one_axis(axis, x.shape), integer(size, "size"), integer(step, "step")
    if not 1 <= size <= x.shape[index]:
        raise ValueError(f"size must be from 1 to x.shape[{axis}], got {size} (x is {tuple(x.shape)})")
    if step < 1:
        raise ValueError(f"step must be at least 1, got {step}")
    return array_namespace(x).windows(x, size, index, min(step, x.shape[index]))
