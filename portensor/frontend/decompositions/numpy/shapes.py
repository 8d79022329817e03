"""NumPy's functions that rearrange, join, split and pad arrays."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from ....base.dtypes import SCALAR_KINDS
from ....base.shapes import integer, one_axis, resized
from ....base.slicing import span
from ...aliases.common import spread
from ...array import TracedArray
from ...promotion import cast
from ...views import in_order
from ..table import Function
from .operands import Array, Arrays, Raw, along, array, as_dtype, copied, flat, in_dtype, promoted, require
from .table import OPS, Family

entry = Family("Shapes and axes")
joins = Family("Joining, splitting and padding")

entry.aliases("transpose .transpose", "x", "t, (1, 0, 2)")
entry.aliases("swapaxes", "t, axis1=0, axis2=-1")
entry.aliases(".swapaxes", "t, 0, -1")
entry.aliases("moveaxis", "t, 0, -1", "t, source=(0, 1), destination=(2, 0)")
entry.aliases("matrix_transpose flip", "x")
entry.aliases("squeeze .squeeze", "x[:1]", "x[:1, :1], 1")
entry.aliases("expand_dims", "x, 1", "v, (0, 2)")
entry.aliases("broadcast_to", "v, (2, 4)")
entry.aliases("broadcast_arrays", "x, p[:1]")
entry.aliases("tile", "v, (2, 2)", "x, reps=2")
entry.aliases("repeat .repeat", "x, 2, axis=1", "v, i", "s, 3")
joins.aliases("unstack", "x, axis=1")


def _by_columns(order: Any) -> bool:
    require(order in ("C", "F", None), "an order that depends on the layout")
    return bool(order == "F")


@entry("reshape", "x, (2, 6)", "x, (-1, 2), order='F'", "x.T, 12, 'F'", views=True)
def _reshape(xp: Any, a: Array, /, shape: Any, order: Any = "C", *, copy: Any = None) -> Any:
    """The order is "C" or "F"."""
    if not _by_columns(order):
        return xp.reshape(a, shape, copy=copy)
    return xp.reshape(a.T, spread([shape])[::-1], copy=copy).T


@entry(".reshape", "x, 2, 6", "x, -1, 2, order='F'", views=True)
def _reshape_method(xp: Any, a: Array, /, *shape: Any, order: Any = "C", copy: Any = None) -> Any:
    """The order is "C" or "F"."""
    require(shape, "no shape")
    return _reshape(xp, a, spread(shape), order, copy=copy)


@entry("ravel .ravel", "x", "x, 'F'", "x.T, order='F'", views=True)
def _ravel(xp: Any, a: Array, order: Any = "C") -> Any:
    """The order is "C" or "F"."""
    return _reshape(xp, a, -1, order)


@entry(".flatten", "x", "x.T, 'F'")
def _flatten(xp: Any, a: Array, order: Any = "C") -> Any:
    """The order is "C" or "F"."""
    return _reshape(xp, a, -1, order, copy=True)


def _ordered(x: Any, order: Any) -> Any:
    return x if order == "K" else in_order(x, list(range(x.ndim))[:: -1 if _by_columns(order) else 1])


@entry("copy", "x", "s * 1", "x, 'F'", array=True)
def _copy(xp: Any, a: Array, order: Any = "K", subok: bool = False) -> Any:
    return _ordered(copied(xp, a), order)


@entry(".copy", "x.T", "x.T, order='C'", fixed="order")
def _copy_method(xp: Any, a: Array, order: Any = "C") -> Any:
    require(a.ndim, "a scalar, which stays one")
    return _copy(xp, a, order)


entry.aliases("astype", "x, np.float32", "x * 3, int", "x, complex, copy=False")


@entry(".astype", "x, np.float32", "x * 3, int, copy=False", "x, complex, 'F'", fixed="copy")
def _astype(xp: Any, a: Array, dtype: Any, order: Any = "K", *, copy: bool = True) -> Any:
    require(a.ndim, "a scalar, which stays one")
    return _ordered(copied(xp, in_dtype(a, dtype, "unsafe")), order)


@entry(".view", "x", views=True)
def _view(xp: Any, a: Array) -> Any:
    """With no arguments."""
    return a[...]


@entry("roll", "x, 1", "x, (1, -1), (0, 1)", "x, np.array([1, 2]), (0, 1)", array=True)
def _roll(xp: Any, a: Array, shift: Any, axis: Any = None) -> Any:
    return xp.roll(a, shift, axis=axis)


def _like(xp: Any, a: Any, fill: Any, dtype: Any, order: Any, shape: Any) -> Any:
    name = a.dtype_name if dtype is None else np.dtype(dtype).name
    require(name in a.backend.dtypes, "a dtype")
    if shape is not None:
        a = xp.broadcast_to(xp.iota(a, 1)[0], spread([shape]))
    if type(fill) in SCALAR_KINDS:
        return _ordered(xp.full_like(a, fill, dtype=a.backend.dtypes[name]), order)
    fill = xp.broadcast_to(cast(array(fill), name), a.shape)
    return _ordered(xp.where(xp.ones_like(a, dtype=xp.bool), fill, fill), order)


@entry("full_like", "x, 2", "x, s", "x, v, np.float32", "x, s, shape=(2, 2)", array=True)
def _full_like(
    xp: Any, a: Array, fill_value: Raw, dtype: Any = None, order: Any = "K", *, shape: Any = None
) -> Any:
    return _like(xp, a, fill_value, dtype, order, shape)


def _filled(fill: int) -> Function:
    def function(xp: Any, a: Array, dtype: Any = None, order: Any = "K", *, shape: Any = None) -> Any:
        return _like(xp, a, fill, dtype, order, shape)

    return function


entry("zeros_like", "x", "x, int, shape=5", array=True)(_filled(0))
entry("ones_like", "x", "x, order='F'", array=True)(_filled(1))
entry("empty_like", "x[:0]", array=True)(_filled(0))


@entry("flipud", "x", views=True)
def _flipud(xp: Any, m: Array) -> Any:
    return m[::-1]


@entry("fliplr", "t", views=True)
def _fliplr(xp: Any, m: Array) -> Any:
    return m[:, ::-1]


@entry("rot90", "x", "x, 2", "t, -1, (2, 0)", "x, 4", views=True)
def _rot90(xp: Any, m: Array, k: int = 1, axes: Any = (0, 1)) -> Any:
    first, second = (one_axis(axis, m.shape) for axis in axes)
    require(first != second, "axes")
    flipped = ((), (second,), (first, second), (first,))[k % 4]
    m = xp.flip(m, axis=flipped) if flipped else m
    return xp.moveaxis(m, (first, second), (second, first)) if k % 2 else m


@entry("rollaxis", "t, 2", "t, 0, 3", "t, 0, -1", views=True)
def _rollaxis(xp: Any, a: Array, axis: int, start: int = 0) -> Any:
    require(-a.ndim <= start <= a.ndim, "start")
    axis, start = one_axis(axis, a.shape), start + a.ndim if start < 0 else start
    return xp.moveaxis(a, axis, start - (axis < start))


def _at_least(rank: int, x: Any) -> Any:
    if x.ndim >= rank:
        return x
    x = x[(*[None] * (min(rank, 2) - x.ndim), ...)]
    return x[..., None] if rank == 3 else x


def _enter_at_least(rank: int) -> None:
    @entry(f"atleast_{rank}d", "s", "v", "x, v", views=True, paired=True)
    def function(xp: Any, *arrays: Raw) -> Any:
        require(all(isinstance(x, TracedArray) for x in arrays), "a list")
        return _at_least(rank, arrays[0]) if len(arrays) == 1 else tuple([_at_least(rank, x) for x in arrays])


for _rank in (1, 2, 3):
    _enter_at_least(_rank)


@entry("meshgrid", "u, v", "u, x, s, indexing='ij'", "u, v, sparse=True", fixed="copy")
def _meshgrid(xp: Any, *xi: Array, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    require(indexing in ("xy", "ij"), "indexing")
    axes = list(range(len(xi)))
    axes[:2] = axes[1::-1] if indexing == "xy" else axes[:2]
    grids = [xp.reshape(x, resized((1,) * len(xi), axis, -1)) for x, axis in zip(xi, axes, strict=True)]
    return tuple([copied(xp, x) for x in (grids if sparse else xp.broadcast_arrays(*grids))])


@entry("lib.stride_tricks.sliding_window_view", "x, 3, 1", "x, (2, 2)", "v, (2, 2), (0, 0)", views=True)
def _sliding_window_view(xp: Any, x: Array, window_shape: Any, axis: Any = None) -> Any:
    axes = range(x.ndim) if axis is None else [one_axis(each, x.shape) for each in spread([axis])]
    for size, each in zip(spread([window_shape]), axes, strict=True):
        require(0 < size <= x.shape[each], "a window")
        x = xp.windows(x, size, each, 1)
    return x


@entry("resize", "x, (5, 3)", "v, 3", array=True)
def _resize(xp: Any, a: Array, new_shape: Any) -> Any:
    shape, a = spread([new_shape]), flat(xp, a)
    require(a.size and min(shape, default=0) >= 0, "sizes")
    return xp.reshape(xp.take(a, xp.iota(a, int(np.prod(shape))) % a.size), shape)


def _joined(xp: Any, arrays: Any, axis: Any, dtype: Any) -> Any:
    return xp.concat(promoted(*[in_dtype(x, dtype) for x in arrays]), axis=axis)


@joins("concatenate", "[x, p], 1", "[[0.0], v]", "(x, v), None", "x", "[v, i], dtype=np.float32")
def _concatenate(xp: Any, arrays: Arrays, /, axis: Any = 0, out: None = None, *, dtype: Any = None) -> Any:
    require(axis is not None or all(x.ndim for x in arrays), "scalars, which may be weak")
    return _joined(xp, arrays, axis, dtype)


@joins("stack", "[x, p], -1", "[s, 1.0]", "x, axis=1", "[v, i], dtype=np.float32")
def _stack(xp: Any, arrays: Arrays, axis: int = 0, out: None = None, *, dtype: Any = None) -> Any:
    return xp.stack([in_dtype(x, dtype) for x in arrays], axis=axis)


@joins("vstack", "[x, v]", "[v, [1, 2, 3, 4]], dtype=np.float32")
def _vstack(xp: Any, tup: Arrays, *, dtype: Any = None) -> Any:
    return _joined(xp, [_at_least(2, x) for x in tup], 0, dtype)


@joins("hstack", "(x, p)", "[v, s, 1.0]", "t", "[u, v], dtype=np.float32")
def _hstack(xp: Any, tup: Arrays, *, dtype: Any = None) -> Any:
    return _joined(xp, [_at_least(1, x) for x in tup], int(tup[0].ndim > 1), dtype)


@joins("dstack", "[x, p]", "[v, i]")
def _dstack(xp: Any, tup: Arrays) -> Any:
    return _joined(xp, [_at_least(3, x) for x in tup], 2, None)


@joins("column_stack", "[x, u]", "[v, i]")
def _column_stack(xp: Any, tup: Arrays) -> Any:
    return _joined(xp, [x if x.ndim > 1 else _at_least(2, x).T for x in tup], 1, None)


@joins("append", "x, v", "v, s", "x, [v], 0", "v, [1, 2]")
def _append(xp: Any, arr: Array, values: Array, axis: Any = None) -> Any:
    return _joined(xp, [arr, values], axis, None)


@joins("block", "[[x, u[:, None]], [v, 1]]", "[v, s]")
def _block(xp: Any, arrays: Raw) -> Any:
    depth, level = 0, [arrays]
    while all(type(each) is list for each in level):
        require(all(level), "an empty list")
        depth, level = depth + 1, [item for each in level for item in each]
    require(depth and not any(isinstance(each, (list, tuple)) for each in level), "uneven nesting")
    rank = max(depth, *[array(each).ndim for each in level])

    def joined(items: Any, axis: int) -> Any:
        if not axis:
            x = array(items)
            return xp.reshape(x, (*[1] * (rank - x.ndim), *x.shape))
        return _joined(xp, [joined(each, axis + 1) for each in items], axis, None)

    return joined(arrays, -depth)


@joins("array_split", "x, 3, 1", "v, [1, 9]", views=True)
def _array_split(xp: Any, ary: Array, indices_or_sections: Any, axis: int = 0) -> Any:
    axis, cuts = one_axis(axis, ary.shape), indices_or_sections
    if not isinstance(cuts, (list, tuple, range)):
        require(integer(cuts, "sections") > 0, "sections")
        each, extra = divmod(ary.shape[axis], cuts)
        cuts = [place * each + min(place, extra) for place in range(1, cuts)]
    return [ary[span(axis, start, stop)] for start, stop in itertools.pairwise([0, *cuts, None])]


@joins("split", "x, 2, axis=1", "v, np.array([1])", views=True)
def _split(xp: Any, ary: Array, indices_or_sections: Any, axis: int = 0) -> Any:
    pieces = _array_split(xp, ary, indices_or_sections, axis)
    require(
        isinstance(indices_or_sections, (list, tuple, range)) or not ary.shape[axis] % len(pieces), "sizes"
    )
    return pieces


def _split_along(axis: int, rank: int) -> Function:
    def function(xp: Any, ary: Array, indices_or_sections: Any) -> Any:
        require(ary.ndim >= rank, "too few axes")
        return _split(xp, ary, indices_or_sections, min(axis, ary.ndim - 1))

    return function


joins("vsplit", "x, [1]", views=True)(_split_along(0, 2))
joins("hsplit", "x, 2", "v, [3]", views=True)(_split_along(1, 1))
joins("dsplit", "t, 2", views=True)(_split_along(2, 3))


@joins("delete", "x, 1, 0", "x, [0, -1]", "v, slice(None, None, 2)", "v, i > 1")
def _delete(xp: Any, arr: Array, obj: Any, axis: Any = None) -> Any:
    arr, axis = along(xp, arr, axis)
    return xp.take(arr, array(np.delete(np.arange(arr.shape[axis]), obj)), axis=axis)


@joins("insert", "v, 0, s", "x, 1, u, axis=1", "x, [1, 1, 3], 0.5, 0", "v, [2], u", "x, [3, 1], x[:, :2], 1")
def _insert(xp: Any, arr: Array, obj: Any, values: Array, axis: Any = None) -> Any:
    (arr, axis), places = along(xp, arr, axis), np.asarray(obj)
    require(places.dtype.kind == "i" and places.ndim < 2 and values.ndim <= arr.ndim, "places")
    values = xp.reshape(cast(values, arr.dtype_name), (*[1] * (arr.ndim - values.ndim), *values.shape))
    values = values if places.ndim else xp.moveaxis(values, 0, axis)
    size, count = arr.shape[axis], values.shape[axis] if places.size == 1 else places.size
    both = xp.concat([arr, xp.broadcast_to(values, resized(arr.shape, axis, count))], axis=axis)
    return xp.take(both, array(np.insert(np.arange(size), obj, size + np.arange(count))), axis=axis)


@joins(
    "pad",
    "x, 1",
    "x, ((1, 0), (0, 2)), constant_values=s",
    "x, 1, constant_values=((1, 2), (3, 4))",
    "x, (1, 2), 'edge'",
    "x, 5, 'reflect'",
    "v, (1, 6), mode='wrap'",
    "x, (2, 5), 'symmetric'",
    "x, 0",
)
def _pad(
    xp: Any, array: Array, pad_width: Any, mode: Any = "constant", *, constant_values: Raw = None
) -> Any:
    """The mode is "constant", "edge", "reflect", "symmetric" or "wrap"."""
    x, widths = array, np.broadcast_to(pad_width, (array.ndim, 2))
    require(widths.dtype.kind == "i" and widths.min() >= 0, "widths")
    require(mode == "constant" or (constant_values is None and x.size), "constant_values")
    margins, fill = tuple(map(tuple, widths.tolist())), 0 if constant_values is None else constant_values
    if not widths.any():
        return copied(xp, x)
    if mode == "constant" and type(fill) in SCALAR_KINDS:
        return xp.padded(x, margins, cast(fill, x.dtype_name))
    if mode != "constant":
        return OPS["pad"](x, margins, mode)
    fills = xp.broadcast_to(_as_fill(fill, x), (x.ndim, 2))
    for axis, (before, after) in enumerate(margins):
        sides = enumerate((before, after))
        first, last = (xp.broadcast_to(fills[axis, side], resized(x.shape, axis, n)) for side, n in sides)
        x = xp.concat([first, x, last], axis=axis)
    return x


def _as_fill(fill: Any, like: Any) -> Any:
    return as_dtype(array(fill), like.dtype_name)
