"""Repairs to Dask's reductions, products and reshapes."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import array_api_compat.dask.array as compat
import dask.array as da
import numpy as np

from ..dtypes import integer_range
from ..registry import array_namespace
from ..shapes import broadcast, some_axes
from ..types import Axes, Shape
from .chunks import check_known, filled, known, lazy, meta, on_chunks, without_empty_chunks


def _sum(x: Any, /, *, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Any:
    # Dask sums each chunk with NumPy's sum, which is inaccurate along all axes but one.
    x = lazy(x)
    if x.dtype.kind not in "fc" or dtype is not None or not x.ndim:
        return compat.sum(x, axis=axis, dtype=dtype, keepdims=keepdims)
    wide = x.astype(np.float32) if x.dtype == np.float16 else x
    step = partial(on_chunks, "sum", 1)
    total = da.reduction(wide, step, step, axis=axis, keepdims=keepdims, dtype=wide.dtype, name="sum")
    return total.astype(x.dtype)


def _extreme(function: Any, x: Any, /, *, axis: Axes = None, keepdims: bool = False) -> Any:
    if 0 in x.shape and all(x.shape[each] for each in some_axes(axis, x.shape)):
        return da.sum(x, axis=axis, dtype=x.dtype, keepdims=keepdims)  # nothing to compare, and Dask fails
    return function(lazy(x), axis=axis, keepdims=keepdims)


def _chunk_product(a: Any, b: Any) -> Any:
    return array_namespace(a, b).matmul(a, b)[..., None, :]


def _matmul(a: Any, b: Any, /) -> Any:
    # Dask's own widens integers to 64 bits, and fails on some batch axes that broadcast.
    a, b = lazy(a), lazy(b)
    dtype = np.result_type(a.dtype, b.dtype)
    if not a.ndim or not b.ndim or not known(a) or not known(b) or a.shape[-1] != b.shape[max(-2, -b.ndim)]:
        return da.matmul(a, b).astype(dtype)
    if a.ndim == 1 or b.ndim == 1:
        return _matmul(a, b[:, None])[..., 0] if b.ndim == 1 else _matmul(a[None, :], b)[..., 0, :]
    if 0 in (*a.shape, *b.shape):
        return filled(a, (*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), dtype, 0)
    batch = tuple(map(str, range(max(a.ndim, b.ndim) - 2)))
    parts = da.blockwise(
        _chunk_product,
        (*batch, "i", "k", "j"),
        *(a, (*batch[len(batch) + 2 - a.ndim :], "i", "k")),
        *(b, (*batch[len(batch) + 2 - b.ndim :], "k", "j")),
        adjust_chunks={"k": 1},
        meta=meta(a, len(batch) + 3, dtype),
        token="matmul",
    )
    return _sum(parts, axis=-2).astype(dtype)


def _reshape(x: Any, /, shape: Shape, *, copy: bool | None = None) -> Any:
    if not isinstance(x, da.Array):
        return array_namespace(x).reshape(x, shape, copy=copy)
    if not known(x):
        return compat.reshape(x, shape, copy=copy)
    x = without_empty_chunks(x)
    if 0 in x.shape and -1 not in shape and 0 in shape:
        return filled(x, shape, x.dtype, 0)
    try:
        return x.reshape(shape)
    except NotImplementedError:  # Dask only merges axes or splits them, so (4, 6) cannot become (3, 8).
        return x.reshape(-1).reshape(shape)


def _mean(x: Any, /, *, axis: Axes = None, keepdims: bool = False) -> Any:
    # Dask's inherits the faults of its sum, and in float16 the count overflows.
    x = lazy(x)
    if x.dtype.kind not in "fc":
        return da.mean(x, axis=axis, keepdims=keepdims)
    wide = x.astype(np.promote_types(x.dtype, np.float32))
    count: Any = math.prod([x.shape[each] for each in some_axes(axis, x.shape)])
    if math.isnan(count):
        count = da.sum(da.ones_like(x, dtype=int), axis=axis, keepdims=keepdims)
    return (_sum(wide, axis=axis, keepdims=keepdims) / count).astype(x.dtype)


def _spread(function: Any, x: Any, /, **options: Any) -> Any:
    x = lazy(x)
    if x.dtype != np.float16:
        return function(x, **options)
    return function(x.astype(np.float32), **options).astype(x.dtype)


def _position(function: Any, x: Any, /, *, axis: int | None = None, keepdims: bool = False) -> Any:
    # Over all axes, Dask settles a tie by the order of the chunks, not by that of the elements.
    x = lazy(x)
    if axis is not None:
        return function(x, axis=axis, keepdims=keepdims)
    check_known(x)
    position = function(_reshape(x, (-1,)), axis=0)
    return position[(None,) * x.ndim] if keepdims and x.ndim else position


def _clip(x: Any, /, min: Any = None, max: Any = None) -> Any:
    # array-api-compat makes int64 arrays of the bounds, which takes uint64 through float64.
    result = x = lazy(x)
    for function, bound in ((da.maximum, min), (da.minimum, max)):
        if type(bound) is int and x.dtype.kind in "iu":
            bound = sorted([bound, *integer_range(x.dtype.name)])[1]
        result = result if bound is None else function(result, bound).astype(x.dtype)
    return result.copy()


def _tensordot(a: Any, b: Any, /, *, axes: int | tuple[Sequence[int], Sequence[int]] = 2) -> Any:
    # Dask's gives the wrong shape for negative axes, and widens integers.
    a, b = lazy(a), lazy(b)
    given: Any = (range(-axes, 0), range(axes)) if isinstance(axes, int) else map(np.atleast_1d, axes)
    ours, theirs = ([int(i) % x.ndim for i in each] for x, each in zip((a, b), given, strict=True))
    if known(a) and known(b) and [a.shape[i] for i in ours] != [b.shape[i] for i in theirs]:
        raise ValueError(f"tensordot: axes {axes} of shapes {a.shape} and {b.shape} differ in size")
    dtype = np.result_type(a.dtype, b.dtype)
    if 0 in (*a.shape, *b.shape):
        free = [n for x, used in ((a, ours), (b, theirs)) for i, n in enumerate(x.shape) if i not in used]
        return filled(a, tuple(free), dtype, 0)
    return da.tensordot(a, b, axes=(tuple(ours), tuple(theirs))).astype(dtype)


def _vecdot(a: Any, b: Any, /, *, axis: int = -1) -> Any:
    a, b = da.moveaxis(lazy(a), axis, -1), da.moveaxis(lazy(b), axis, -1)
    if a.shape[-1] != b.shape[-1] and known(a) and known(b):
        raise ValueError(f"vecdot: the vectors have {a.shape[-1]} and {b.shape[-1]} elements")
    products = (da.conj(a) if a.dtype.kind == "c" else a) * b
    return _sum(products, axis=-1).astype(products.dtype)


def _diff(x: Any, /, *, axis: int = -1, n: int = 1, prepend: Any = None, append: Any = None) -> Any:
    # Dask's computes the ends at once.
    x = lazy(x)
    edge = tuple([1 if each == axis % x.ndim else size for each, size in enumerate(x.shape)])
    ends = [
        each if each is None or np.ndim(each) else da.broadcast_to(each, edge) for each in (prepend, append)
    ]
    joined = da.concatenate([lazy(each) for each in (ends[0], x, ends[1]) if each is not None], axis=axis)
    return da.diff(joined, n=n, axis=axis)


def _asarray(x: Any, /, **options: Any) -> Any:
    # array-api-compat computes the lazy arrays in a list.
    def holds_lazy(item: Any) -> bool:
        return any(map(holds_lazy, item)) if isinstance(item, (list, tuple)) else isinstance(item, da.Array)

    if isinstance(x, (list, tuple)) and holds_lazy(x):
        return da.stack([_asarray(item, dtype=options.get("dtype")) for item in x])
    return compat.asarray(x, **options)


def _running(function: Any, x: Any, /, **options: Any) -> Any:
    return function(lazy(x), **options)  # Dask's running totals fail after an empty chunk.


REPAIRS: dict[str, Any] = {
    "argmax": partial(_position, da.argmax),
    "argmin": partial(_position, da.argmin),
    "asarray": _asarray,
    "broadcast_shapes": np.broadcast_shapes,
    "clip": _clip,
    "cumulative_prod": partial(_running, compat.cumulative_prod),
    "cumulative_sum": partial(_running, compat.cumulative_sum),
    "diff": _diff,
    "float16": np.float16,
    "matmul": _matmul,
    "max": partial(_extreme, da.max),
    "mean": _mean,
    "min": partial(_extreme, da.min),
    "reshape": _reshape,
    "std": partial(_spread, compat.std),
    "sum": _sum,
    "tensordot": _tensordot,
    "var": partial(_spread, compat.var),
    "vecdot": _vecdot,
}
