"""Repairs to Dask's reductions, products and reshapes."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import array_api_compat.dask.array as compat
import dask.array as da
import numpy as np

from ...base.indices import identity
from ...base.labels import Labels, groups_of, label_sizes
from ...base.shapes import broadcast, some_axes
from ...base.types import Axes, Shape
from ..clipping import clip
from ..numpy_dtypes import is_half, kind_of
from ..registry import Proxy, array_namespace
from .chunks import (
    beside,
    check_known,
    chunk_namespace,
    filled,
    from_memory,
    known,
    lazy,
    meta,
    on_chunks,
    short_as_data,
    without_empty_chunks,
)


def _sum(x: Any, /, *, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Any:
    # Dask sums each chunk with NumPy's sum, which is inaccurate along all axes but one.
    x = lazy(x)
    if dtype is not None and kind_of(np.dtype(dtype)) in "fc":
        x, dtype = x.astype(dtype), None
    if kind_of(x.dtype) not in "fc" or dtype is not None or not x.ndim:
        return compat.sum(x, axis=axis, dtype=dtype, keepdims=keepdims)
    wide = x.astype(np.float32) if is_half(x.dtype) else x
    step = partial(on_chunks, "sum", 1)
    total = da.reduction(wide, step, step, axis=axis, keepdims=keepdims, dtype=wide.dtype, name="sum")
    return total.astype(x.dtype)


def _count(x: Any, axis: Axes, keepdims: bool) -> Any:
    """Return how many elements each result of a reduction has, lazily if that is not known."""
    count = math.prod([x.shape[each] for each in some_axes(axis, x.shape)])
    return da.sum(da.ones_like(x, dtype=int), axis=axis, keepdims=keepdims) if math.isnan(count) else count


def _chunk_extreme(name: str, x: Any, axis: Shape, keepdims: bool) -> Any:
    xp = chunk_namespace(x)
    if all(x.shape[each] for each in axis):
        return getattr(xp, name)(x, axis=axis, keepdims=keepdims)
    return xp.full_like(xp.sum(x, axis=axis, keepdims=keepdims), identity(xp, name, x.dtype), dtype=x.dtype)


def _extreme(name: str, x: Any, /, *, axis: Axes = None, keepdims: bool = False) -> Any:
    if 0 in x.shape and all(x.shape[each] for each in some_axes(axis, x.shape)):
        return da.sum(x, axis=axis, dtype=x.dtype, keepdims=keepdims)  # nothing to compare, and Dask fails
    if known(x):
        return getattr(da, name)(lazy(x), axis=axis, keepdims=keepdims)
    # A mask may have left some chunks empty, on which Dask fails, or all of them.
    step, count = partial(_chunk_extreme, name), _count(x, axis, keepdims)
    result = da.reduction(x, step, step, axis=axis, keepdims=keepdims, dtype=x.dtype, name=name)
    return array_namespace(x).checked(result, count > 0, f"{name}: there are no elements to compare")


def _chunk_product(a: Any, b: Any) -> Any:
    return chunk_namespace(a, b).matmul(a, b)[..., None, :]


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


def _chunk_contraction(a: Any, b: Any, labels: Labels, terms: int) -> Any:
    return chunk_namespace(a, b).contract(a, b, labels)[(..., *[None] * terms)]


def _contract(a: Any, b: Any, labels: Labels, /) -> Any:
    # Merging axes into matrices would merge their chunks.
    (a, b), terms = map(lazy, (a, b)), groups_of(labels)[-1]
    dtype, rank = np.result_type(a.dtype, b.dtype), len(labels[2])
    if 0 in (*a.shape, *b.shape):
        return filled(a, tuple(map(label_sizes(a.shape, b.shape, labels).__getitem__, labels[2])), dtype, 0)
    # A contraction has a part for each pair of chunks, which Dask would warn of as a poor choice of chunks.
    chunks, (a, b) = da.unify_chunks(a, labels[0], b, labels[1], warn=False)
    parts = da.blockwise(
        partial(_chunk_contraction, labels=labels, terms=len(terms)),
        labels[2] + terms,
        *(a, labels[0], b, labels[1]),
        adjust_chunks=chunks | dict.fromkeys(terms, 1),
        align_arrays=False,
        meta=meta(a, rank + len(terms), dtype),
        token="contract",
    )
    return _sum(parts, axis=tuple(range(rank, parts.ndim))).astype(dtype)


def _reshape(x: Any, /, shape: Shape, *, copy: bool | None = None) -> Any:
    if not isinstance(x, da.Array):
        return array_namespace(x).reshape(x, shape, copy=copy)
    if x.ndim == 1 and shape in (-1, (-1,), [-1]):
        return x.copy()
    check_known(x)  # Dask's error is "cannot convert float NaN to integer".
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
    if kind_of(x.dtype) not in "fc":
        return da.mean(x, axis=axis, keepdims=keepdims)
    wide = x.astype(np.promote_types(x.dtype, np.float32))
    return (_sum(wide, axis=axis, keepdims=keepdims) / _count(x, axis, keepdims)).astype(x.dtype)


def _accumulating(function: Any, x: Any, /, **options: Any) -> Any:
    # In float16 a total stalls at 2048 and a count overflows. Running totals also fail after an empty chunk.
    x = lazy(x)
    if not is_half(x.dtype) or options.get("dtype") is not None:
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
    return clip(array_namespace(x := lazy(x)), x, min, max).copy()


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


def _asarray(x: Any, /, **options: Any) -> Any:
    # array-api-compat computes the lazy arrays in a list.
    def holds_lazy(item: Any) -> bool:
        return any(map(holds_lazy, item)) if isinstance(item, (list, tuple)) else isinstance(item, da.Array)

    if isinstance(x, (list, tuple)) and holds_lazy(x):
        return da.stack([_asarray(item, dtype=options.get("dtype")) for item in x])
    return compat.asarray(from_memory(x, "auto") if type(x) is np.ndarray else x, **options)


def _from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Any:
    # Dask has none.
    return _asarray(x if isinstance(x, da.Array) else np.from_dlpack(x), device=device, copy=copy)


def refuse_lazy(what: str, *values: Any) -> None:
    """Raise if a value that decides a shape is lazy. Dask would compute it at once, and in silence."""
    if any(isinstance(x, da.Array) or (isinstance(x, Proxy) and x.backend.lazy) for x in values):
        raise TypeError(
            f"{what} must be known now, but one is a lazy array; "
            "compute it first with int() or float(), or select with xp.where"
        )


def _arange(start: Any, /, stop: Any = None, step: Any = 1, **options: Any) -> Any:
    refuse_lazy("the arguments of arange", start, stop, step)
    return short_as_data(compat.arange(start, stop, step, **options))


def _linspace(
    start: Any, stop: Any, /, num: int, *, dtype: Any = None, device: Any = None, endpoint: bool = True
) -> Any:
    if not isinstance(start, da.Array) and not isinstance(stop, da.Array):
        return compat.linspace(start, stop, num, dtype=dtype, device=device, endpoint=endpoint)
    # Dask's computes lazy ends at once.
    natural = np.result_type(*[getattr(end, "dtype", end) for end in (start, stop)], 1.0)
    start, stop = (lazy(end).astype(np.promote_types(natural, float)) for end in (start, stop))
    steps, last = da.arange(num)[(..., *[None] * max(start.ndim, stop.ndim))], max(num - endpoint, 1)
    points = da.where(steps == last, stop, start + steps * ((stop - start) / last))
    dtype = natural if dtype is None else np.dtype(dtype)
    return (da.floor(points) if dtype.kind in "iu" else points).astype(dtype)


def _searchsorted(x: Any, values: Any, /, *, side: str = "left", sorter: Any = None) -> Any:
    # Dask's takes no sorter and no scalar.
    x = lazy(x)
    x = x if sorter is None else array_namespace(x).take(x, sorter)
    values = values if hasattr(values, "dtype") else beside(x, values, np.result_type(x.dtype, values))
    found = da.searchsorted(x, da.atleast_1d(lazy(values)), side=side)
    return found if values.ndim else found[0]


def _round(x: Any, /, **options: Any) -> Any:
    # Dask declares that booleans stay booleans, but NumPy makes each chunk float16.
    x = lazy(x)
    return da.round(x.astype(np.float16) if x.dtype.kind == "b" else x, **options)


REPAIRS: dict[str, Any] = {
    "arange": _arange,
    "argmax": partial(_position, da.argmax),
    "argmin": partial(_position, da.argmin),
    "asarray": _asarray,
    "broadcast_shapes": np.broadcast_shapes,
    "clip": _clip,
    "contract": _contract,
    "cumulative_prod": partial(_accumulating, compat.cumulative_prod),
    "cumulative_sum": partial(_accumulating, compat.cumulative_sum),
    "float16": np.float16,
    "from_dlpack": _from_dlpack,
    "linspace": _linspace,
    "matmul": _matmul,
    "max": partial(_extreme, "max"),
    "mean": _mean,
    "min": partial(_extreme, "min"),
    "reshape": _reshape,
    "round": _round,
    "searchsorted": _searchsorted,
    "std": partial(_accumulating, compat.std),
    "sum": _sum,
    "tensordot": _tensordot,
    "var": partial(_accumulating, compat.var),
    "vecdot": _vecdot,
}
