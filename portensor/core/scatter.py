"""Putting and combining values by index. Duplicates are combined in a fixed order on every backend."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from ..backends import Array, Index, Operand, Shape, array_namespace
from ..base.indices import COMBINERS
from ..base.shapes import check_expands, one_axis, resized
from ..dispatch import op
from .gather import by_coordinates, checked, shape_along

Reduce: TypeAlias = Literal["set", "add", "mul", "min", "max"]
# NumPy's ufunc.at is so slow that a native loop wins almost at once.
NATIVE_SIZE = 1 << 12


def combining(function: Callable[..., Any], reduce: str, *arrays: Any) -> Any:
    """Call ``function(reduce, *arrays)`` in a dtype that can be combined in that way."""
    xp, dtype = array_namespace(*arrays), arrays[0].dtype
    if reduce == "set":
        return function(reduce, *arrays)
    if reduce not in COMBINERS:
        raise ValueError(f"reduce must be one of set, {', '.join(COMBINERS)}, got {reduce!r}")
    ordered, working = reduce in ("min", "max"), dtype
    if dtype == xp.bool:
        lowest = reduce in ("mul", "min")
        marks = [xp.astype(xp.logical_not(x) if lowest else x, xp.uint8) for x in arrays]
        return (xp.equal if lowest else xp.not_equal)(function("max", *marks), 0)
    if xp.isdtype(dtype, "real floating"):
        working = xp.float32 if xp.finfo(dtype).bits < 32 else dtype
    elif ordered and xp.isdtype(dtype, "complex floating"):
        raise TypeError(f"expected real input for {reduce}, got {dtype}")
    if working == dtype:
        return function(reduce, *arrays)
    return xp.astype(function(reduce, *[xp.astype(x, working) for x in arrays]), dtype)


def _expanded(name: str, x: Any, shape: Shape, target: str = "what the indices take") -> Any:
    check_expands(name, tuple(x.shape), shape, target)
    return x if x.shape == shape else array_namespace(x).broadcast_to(x, shape)


def _into(x: Any, indices: Index, updates: Any, axis: int, reduce: str) -> Any:
    xp = array_namespace(x, indices, updates)
    return combining(
        lambda how, x, updates: xp.scatter_into(x, indices, updates, axis, how), reduce, x, updates
    )


def _slices_into(x: Any, indices: Index, updates: Any, axis: int, reduce: str) -> Any:
    xp, shape, count = array_namespace(x, indices), tuple(x.shape), math.prod(indices.shape)
    updates = _expanded("updates", updates, (*shape[:axis], *indices.shape, *shape[axis + 1 :]))
    if indices.ndim != 1:
        indices, updates = xp.reshape(indices, (count,)), xp.reshape(updates, resized(shape, axis, count))
    return _into(x, indices, updates, axis, reduce)


@op("any", fuse_from=NATIVE_SIZE)
def scatter(x: Array, indices: Index, updates: Operand, axis: int = 0, reduce: Reduce = "set") -> Array:
    """Return a copy of ``x`` with slices put at some indices along an axis. This undoes `take`.

    Parameters
    ----------
    x : array
    indices : integer array
        Of any rank. Negative indices count from the end, and one out of range is an ``IndexError``.
    updates : array
        Broadcasts to the shape of ``take(x, indices, axis)``.
    axis : int
    reduce : {"set", "add", "mul", "min", "max"}
        With ``"set"``, the last of any duplicates wins. The others combine all the updates with what is in
        ``x``, and a NaN spoils only its own place.

    Examples
    --------
    >>> pt.scatter(np.zeros(3, int), [2, 0, 2, 2], [1, 10, 100, 1000], reduce="add")
    array([  10,    0, 1101])
    """
    axis = one_axis(axis, x.shape)
    result: Array = _slices_into(x, checked(indices, x.shape[axis]), updates, axis, reduce)
    return result


@op("any", fuse_from=NATIVE_SIZE)
def scatter_along_axis(
    x: Array, indices: Index, updates: Operand, axis: int = -1, reduce: Reduce = "set"
) -> Array:
    """Return a copy of ``x`` with single elements put along an axis. This undoes `take_along_axis`.

    ``indices`` has the rank of ``x``, and broadcasts to it outside ``axis``. The rest is as in `scatter`.

    Examples
    --------
    >>> pt.scatter_along_axis(np.zeros((2, 3)), [[2], [0]], 1.0)
    array([[0., 0., 1.],
           [1., 0., 0.]])
    """
    axis = one_axis(axis, x.shape)
    shape = resized(tuple(x.shape), axis, shape_along(x, indices, axis)[axis])
    indices = _expanded("indices", checked(indices, x.shape[axis]), shape, "x outside the axis")
    result: Array = _into(x, indices, _expanded("updates", updates, shape), axis, reduce)
    return result


@op("any", fuse_from=NATIVE_SIZE)
def scatter_nd(x: Array, indices: Index, updates: Operand, reduce: Reduce = "set") -> Array:
    """Return a copy of ``x`` with elements or slices put at coordinates. This undoes `gather_nd`.

    The coordinates lie along the last axis of ``indices``. The rest is as in `scatter`.

    Examples
    --------
    >>> pt.scatter_nd(np.zeros((2, 2)), [[0, 1], [1, 1], [0, 1]], 1.0, reduce="add")
    array([[0., 2.],
           [0., 1.]])
    """
    xp = array_namespace(x)
    return xp.chunk_like(
        xp.reshape(_slices_into(*by_coordinates(x, indices), updates, 0, reduce), x.shape), x
    )
