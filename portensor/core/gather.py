"""Taking slices and elements by index."""

from __future__ import annotations

import math
from typing import Any

from ..backends import Array, Index, Shape, array_namespace, backend_of
from ..base.dtypes import KIND, RANK, SCALAR_KINDS, integer_range
from ..base.indices import laid_along
from ..base.shapes import broadcast, integer, one_axis, resized
from ..dispatch import op

#: The size of a result from which threads move it more quickly.
THREADED_SIZE = 1 << 15


def checked(indices: Index, size: int, negative: bool = True) -> Index:
    """Return indices counted from the front, and raise if one is out of range."""
    # No value need be read to see this, and a lazy result with no elements would never read one.
    if not size and 0 not in indices.shape:
        raise IndexError(f"every index is out of range for {'an axis of size 0' if negative else 'range(0)'}")
    return array_namespace(indices).check_indices(indices, size, negative)


def slices_at(x: Any, indices: Index, axis: int) -> Any:
    """Take the slices at checked indices of any rank."""
    xp = array_namespace(x, indices)
    if indices.ndim == 1:
        return xp.gather(x, indices, axis)
    picked = xp.gather(x, xp.reshape(indices, (math.prod(indices.shape),)), axis)
    return xp.reshape(picked, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def by_coordinates(x: Any, indices: Index) -> tuple[Any, Index]:
    """Merge the axes of ``x`` that coordinates index, and make each coordinate one checked index."""
    if not indices.ndim or not 1 <= indices.shape[-1] <= x.ndim:
        raise ValueError(
            f"the last axis of indices must hold 1 to {x.ndim} coordinates, but indices is "
            f"{tuple(indices.shape)} (x is {tuple(x.shape)})"
        )
    xp, depth = array_namespace(x, indices), indices.shape[-1]
    flat = checked(indices[..., 0], x.shape[0])
    for axis in range(1, depth):
        flat = flat * x.shape[axis] + checked(indices[..., axis], x.shape[axis])
    return xp.reshape(x, (math.prod(x.shape[:depth]), *x.shape[depth:])), flat


def shape_along(x: Any, indices: Index, axis: int) -> Shape:
    """Return the shape of what indices of single elements take."""
    try:
        if x.ndim == indices.ndim:
            return broadcast(resized(tuple(x.shape), axis, 1), tuple(indices.shape))
    except ValueError:
        pass
    raise ValueError(
        f"x is {tuple(x.shape)} and indices is {tuple(indices.shape)}, but they need one rank, "
        f"and must broadcast outside axis {axis}"
    )


@op("any", fuse_from=THREADED_SIZE * 32, expands=True)
def take(x: Array, indices: Index, axis: int = 0) -> Array:
    """Take the slices at some indices along an axis, which the axes of ``indices`` replace.

    Negative indices count from the end. One that is out of range is an ``IndexError``. Of a
    `quantize.QuantizedArray`, only those slices are expanded.

    Examples
    --------
    >>> pt.take(np.asarray([10, 20, 30]), [[2, 0], [-1, 1]])
    array([[30, 10],
           [30, 20]])
    """
    axis = one_axis(axis, x.shape)
    result: Array = slices_at(x, checked(indices, x.shape[axis]), axis)
    return result


@op("any", fuse_from=THREADED_SIZE // 4, expands=True)
def take_along_axis(x: Array, indices: Index, axis: int = -1) -> Array:
    """Take single elements along an axis: ``r[..., j, ...] = x[..., indices[..., j, ...], ...]``.

    The ranks must match, and the other axes broadcast. Indices are read as in `take`.

    Examples
    --------
    >>> pt.take_along_axis(np.asarray([[5, 6, 7], [8, 9, 10]]), [[-1], [0]])
    array([[7],
           [8]])
    """
    xp, axis = array_namespace(x), one_axis(axis, x.shape)
    shape_along(x, indices, axis)
    return xp.gather(x, checked(indices, x.shape[axis]), axis)


@op("any", fuse_from=THREADED_SIZE, expands=True)
def gather_nd(x: Array, indices: Index) -> Array:
    """Take the elements or slices at coordinates, which lie along the last axis of ``indices``.

    With ``k`` coordinates, the result's shape is ``indices.shape[:-1] + x.shape[k:]``.

    Examples
    --------
    >>> pt.gather_nd(np.asarray([[1, 2], [3, 4]]), [[0, 1], [1, -2]])
    array([2, 3])
    """
    result: Array = slices_at(*by_coordinates(x, indices), 0)
    return result


@op("any", fuse_from=1 << 8)
def _one_hot(indices: Index, num_classes: int, axis: int, on_value: Any, off_value: Any, dtype: Any) -> Any:
    xp, rank = array_namespace(indices), indices.ndim + 1
    axis, num_classes = one_axis(axis, (*indices.shape, num_classes)), integer(num_classes, "num_classes")
    if num_classes < 0:
        raise ValueError(f"num_classes must not be negative, got {num_classes}")
    chosen = xp.expand_dims(checked(indices, num_classes, False), axis=axis)
    hot = chosen == laid_along(xp, xp.iota(indices, num_classes), axis, rank)
    if (on_value, off_value) == (1, 0):
        return xp.astype(hot, dtype)
    return xp.where(hot, *[xp.full_like(chosen, value, dtype=dtype) for value in (on_value, off_value)])


def one_hot(
    indices: Array,
    num_classes: int,
    axis: int = -1,
    on_value: complex = 1,
    off_value: complex = 0,
    dtype: Any = None,
) -> Array:
    """Mark each index along a new axis of ``num_classes``.

    An index outside ``range(num_classes)`` is an ``IndexError``. So a label of -1 is never taken for the last
    class.

    Parameters
    ----------
    indices : integer array
    num_classes : int
    axis : int
        Where the new axis goes, counted in the result.
    on_value, off_value : scalar
    dtype : dtype, optional
        By default, the backend's default dtype of the values' kind: an integer dtype for 1 and 0.

    Examples
    --------
    >>> pt.one_hot(np.asarray([2, 0]), 3, on_value=0.8, off_value=0.1)
    array([[0.1, 0.1, 0.8],
           [0.8, 0.1, 0.1]])
    """
    try:
        name, (on, off) = _marks(indices, on_value, off_value, dtype)
    except (TypeError, ValueError) as error:
        raise type(error)(f"one_hot: {error}") from None
    result: Array = _one_hot(indices, num_classes, axis, on, off, backend_of(indices).dtypes[name])
    return result


def _marks(indices: Any, on_value: Any, off_value: Any, dtype: Any) -> tuple[str, list[Any]]:
    """Return the dtype of a one-hot array, and its two values as Python scalars."""
    if not hasattr(indices, "dtype"):
        raise TypeError(f"indices must be an array, got {type(indices).__name__}; convert it with asarray")
    backend = backend_of(indices)
    values = [
        x.item() if hasattr(x, "item") and not hasattr(x, "__len__") else x for x in (on_value, off_value)
    ]
    if any(type(x) not in SCALAR_KINDS for x in values):
        raise TypeError(f"on_value and off_value must be scalars, got {on_value!r} and {off_value!r}")
    kind = max([SCALAR_KINDS[type(x)] for x in values], key=RANK.__getitem__)
    if dtype is not None:
        name = backend.named(dtype)
    elif kind == "c":
        name = "complex128" if backend.default_dtype("f", indices) == "float64" else "complex64"
    else:
        name = "bool" if kind == "b" else backend.default_dtype(kind, indices)
    backend.arithmetic_dtype(name)
    if KIND[name] in "biu":
        low, high = integer_range(name)
        if kind == "c" or not all(low <= x <= high and x == int(x) for x in values):
            raise ValueError(f"on_value and off_value must fit {name}, got {on_value} and {off_value}")
    elif kind == "c" and KIND[name] != "c":
        raise ValueError(f"on_value and off_value must fit {name}, got {on_value} and {off_value}")
    return name, [{"b": bool, "f": float, "c": complex}.get(KIND[name], int)(x) for x in values]
