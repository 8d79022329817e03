"""NumPy's functions that pick, sort and assign elements."""

from __future__ import annotations

from typing import Any

import numpy as np

from ....base.dtypes import KIND
from ....base.shapes import one_axis, resized
from ...promotion import cast
from ..table import Function
from .operands import Array, Operand, Raw, along, as_dtype, flat, in_dtype, operand, promoted, require
from .table import Family

entry = Family("Picking and sorting")
writes = Family("Writing in place")

entry.aliases("tril triu", "x", "x, 1")
entry.aliases("diagonal .diagonal", "x", "t, 1, 2, 0")


def _within(xp: Any, indices: Any, size: int, mode: str) -> Any:
    require(KIND[indices.dtype_name] in "biu" and mode in ("raise", "wrap", "clip") and size, "indices")
    indices = cast(indices, "int64")
    return indices if mode == "raise" else indices % size if mode == "wrap" else xp.clip(indices, 0, size - 1)


@entry("take .take", "x, k", "x, 1, 0", "v, 2", "x, [[0, 5]], 1, mode='wrap'", "v, k * 2 - 1, mode='clip'")
def _take(xp: Any, a: Array, indices: Array, axis: Any = None, out: None = None, mode: str = "raise") -> Any:
    a, axis = along(xp, a, axis)
    taken = xp.take(a, flat(xp, _within(xp, indices, a.shape[axis], mode)), axis=axis)
    return xp.reshape(taken, (*a.shape[:axis], *indices.shape, *a.shape[axis + 1 :]))


@entry("take_along_axis", "x, k[None], 1", "x, k, None")
def _take_along_axis(xp: Any, arr: Array, indices: Array, axis: Any = -1) -> Any:
    arr, axis = along(xp, arr, axis)
    return xp.take_along_axis(arr, indices, axis=axis)


@entry("compress", "i > 1, v", "[0, 1], x, axis=0")
def _compress(xp: Any, condition: Any, a: Array, axis: Any = None) -> Any:
    """The values of the condition must be known."""
    require(np.ndim(condition) == 1, "the condition")
    return _take(xp, a, operand(np.flatnonzero(condition)), axis)


@entry(".compress", "x, [0, 1], 0")
def _compress_method(xp: Any, a: Array, condition: Any, axis: Any = None) -> Any:
    """The values of the condition must be known."""
    return _compress(xp, condition, a, axis)


@entry("extract", "np.eye(3, 4), x")
def _extract(xp: Any, condition: Any, arr: Array) -> Any:
    """The values of the condition must be known."""
    return _compress(xp, np.ravel(condition), arr)


@entry("choose .choose", "k % 2, [v, x]", "k, [v, 1, 2], mode='clip'")
def _choose(xp: Any, a: Array, choices: Raw, out: None = None, mode: str = "raise") -> Any:
    options = promoted(*map(operand, choices))
    a, *options = xp.broadcast_arrays(
        xp.check_indices(_within(xp, a, len(options), mode), len(options), False), *options
    )
    return xp.gather(xp.reshape(xp.stack(options), (len(options), -1)), xp.reshape(a, (1, -1)), 0).reshape(
        a.shape
    )


@entry("diagflat", "x", "u, -1")
def _diagflat(xp: Any, v: Array, k: int = 0) -> Any:
    v = xp.padded(flat(xp, v), ((max(k, 0), max(-k, 0)),), 0) if k else flat(xp, v)
    places = xp.iota(v, v.size)
    return xp.where(places[:, None] + k == places, v, as_dtype(False, v.dtype_name))


@entry("diag", "v", "u, 1", "x, -1", views=lambda v, *rest: np.ndim(v) == 2)
def _diag(xp: Any, v: Array, k: int = 0) -> Any:
    require(v.ndim in (1, 2), "the rank")
    return _diagflat(xp, v, k) if v.ndim == 1 else xp.linalg.diagonal(v, offset=k)


@entry("trace .trace", "m", "x, 1", "t, 0, 1, 2")
def _trace(
    xp: Any, a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: None = None
) -> Any:
    return xp.linalg.trace(xp.moveaxis(a, (axis1, axis2), (-2, -1)), offset=offset, dtype=dtype)


def _sorting(name: str) -> Function:
    def function(xp: Any, a: Array, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
        require(kind in (None, "quicksort", "stable", "mergesort") and None in (kind, stable), "kind")
        a, axis = along(xp, a, axis)
        return getattr(xp, name)(a, axis=axis, stable=bool(stable) or kind in ("stable", "mergesort"))

    return function


entry("sort", "x", "x, None", "x, 0, kind='stable'")(_sorting("sort"))
entry("argsort .argsort", "x, stable=True", "np.floor(x), 0, 'stable'")(_sorting("argsort"))


@writes(".sort", "x * 1", "x * 1, axis=0", writes=True)
def _sort_in_place(xp: Any, a: Array, axis: int = -1, kind: Any = None, *, stable: Any = None) -> Any:
    return _sorting("sort")(xp, a, one_axis(axis, a.shape), kind, stable=stable)


@entry("searchsorted .searchsorted", "np.sort(v), x", "np.sort(v), 0.5, 'right'")
def _searchsorted(xp: Any, a: Array, v: Array, side: str = "left") -> Any:
    require(a.ndim == 1, "the rank")
    return xp.searchsorted(*promoted(a, v), side=side)


@entry("digitize", "x, [-1, 0, 1]", "np.floor(x), [1, 0, -1], right=True")
def _digitize(xp: Any, x: Array, bins: Array, right: bool = False) -> Any:
    require(bins.ndim == 1 and bins.size and "c" not in (KIND[x.dtype_name], KIND[bins.dtype_name]), "bins")
    rising = bins[0] <= bins[-1]
    bins = xp.where(rising, bins, xp.flip(bins))
    bins = xp.checked(bins, xp.all(bins[:-1] <= bins[1:]), "bins must be monotonic")
    found = _searchsorted(xp, bins, x, "left" if right else "right")
    return xp.where(rising, found, bins.size - found)


def _cycled(xp: Any, values: Any, count: int, like: Any) -> Any:
    """Return ``count`` values in the dtype of ``like``, repeating them as needed."""
    values = flat(xp, cast(values, like.dtype_name))
    require(values.size, "no values")
    return values if values.size == count else xp.take(values, xp.iota(like, count) % values.size)


@writes("put .put", "x * 1, [0, 5, -1], u", "x * 1, i * 9, s, 'wrap'", writes=True)
def _put(xp: Any, a: Array, ind: Array, v: Array, mode: str = "raise") -> Any:
    places = xp.check_indices(flat(xp, _within(xp, ind, a.size, mode)), a.size)
    return xp.reshape(xp.scatter_into(flat(xp, a), places, _cycled(xp, v, places.size, a), 0, "set"), a.shape)


@writes("fill_diagonal", "x * 1, 0", "m * 1, v", "(x * 1).T, s", writes=True, fixed="wrap")
def _fill_diagonal(xp: Any, a: Array, val: Array, wrap: bool = False) -> Any:
    require(a.ndim == 2 or (a.ndim > 2 and len(set(a.shape)) == 1), "the shape")
    if a.ndim == 2 and not val.ndim:
        return xp.where(xp.iota(a, a.shape[0])[:, None] == xp.iota(a, a.shape[1]), cast(val, a.dtype_name), a)
    stride = sum([a.shape[-1] ** power for power in range(a.ndim)])
    return _put(xp, a, xp.iota(a, min(a.shape)) * stride, val)


@writes("putmask", "x * 1, x > 0, p", "x * 1, x > 0, u", writes=True)
def _putmask(xp: Any, a: Array, /, mask: Array, values: Array) -> Any:
    values = xp.reshape(_cycled(xp, in_dtype(values, a.dtype, "safe"), a.size, a), a.shape)
    return xp.where(xp.reshape(cast(mask, "bool"), a.shape), values, a)


@writes("copyto", "x * 1, v", "x * 1, 2, where=x > 0", writes=True)
def _copyto(xp: Any, dst: Array, src: Operand, *, where: Array = None) -> Any:
    src = src if hasattr(src, "dtype") else promoted(src, dst)[0]
    src = xp.broadcast_to(in_dtype(src, dst.dtype), dst.shape)
    require(where is None or where.dtype_name == "bool", "where")
    return xp.where(xp.ones_like(dst, dtype=xp.bool) if where is None else where, src, dst)


@writes("put_along_axis", "x * 1, k[:3, None], s, 1", "x * 1, i[None], v, 0", writes=True)
def _put_along_axis(xp: Any, arr: Array, indices: Array, values: Array, axis: int) -> Any:
    require(indices.ndim == arr.ndim and KIND[indices.dtype_name] in "iu", "indices")
    axis = one_axis(axis, arr.shape)
    shape = resized(arr.shape, axis, indices.shape[axis])
    indices = xp.broadcast_to(xp.check_indices(indices, arr.shape[axis]), shape)
    return xp.scatter_into(arr, indices, xp.broadcast_to(cast(values, arr.dtype_name), shape), axis, "set")


writes.aliases(".fill", "x * 1, s", writes=True)
