"""Dask arrays."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import array_api_compat.dask.array as compat
import dask.array as da
import numpy as np

from .base import Backend, Call, Executor
from .numpy import check_plain_array, numpy_dtypes
from .registry import array_namespace
from .shapes import some_axes
from .spelling import numpy_call
from .types import Axes, Shape


def _on_chunk(name: str, chunk: Any, /, **options: Any) -> Any:
    return getattr(array_namespace(chunk), name)(chunk, **options)


def _blockwise(name: str, x: Any, /) -> Any:
    return da.map_blocks(partial(_on_chunk, name), x, meta=x._meta, token=name)


def _known(x: Any) -> bool:
    return not any(map(math.isnan, x.shape))


def filled(like: Any, shape: Shape, dtype: Any, value: Any) -> Any:
    """Return a constant array whose chunks are of the same library as those of ``like``."""
    chunks = "auto" if all(shape) else tuple((size,) for size in shape)
    return da.full(
        shape,
        value,
        dtype=dtype,
        chunks=chunks,
        meta=np.empty_like(like._meta, dtype=dtype, shape=(0,) * len(shape)),
    )


def without_empty_chunks(x: Any) -> Any:
    """Drop empty chunks, on which Dask's ``max``, ``reshape`` and broadcasting fail."""
    if not _known(x) or not any(0 in sizes and len(sizes) > 1 for sizes in x.chunks):
        return x
    if 0 in x.shape:
        return filled(x, x.shape, x.dtype, 0)
    return x.rechunk(tuple(tuple(filter(None, sizes)) for sizes in x.chunks))


def _sum(x: Any, /, *, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Any:
    # Dask sums each chunk with NumPy's sum, which is inaccurate along all axes but one.
    if x.dtype.kind not in "fc" or dtype is not None or not x.ndim:
        return compat.sum(x, axis=axis, dtype=dtype, keepdims=keepdims)
    wide = x.astype(np.float32) if x.dtype == np.float16 else x
    step = partial(_on_chunk, "sum")
    total = da.reduction(wide, step, step, axis=axis, keepdims=keepdims, dtype=wide.dtype, name="sum")
    return total.astype(x.dtype)


def _extreme(function: Any, x: Any, /, *, axis: Axes = None, keepdims: bool = False) -> Any:
    if 0 in x.shape and all(x.shape[each] for each in some_axes(axis, x.shape)):
        return da.sum(x, axis=axis, dtype=x.dtype, keepdims=keepdims)  # nothing to compare, and Dask fails
    return function(without_empty_chunks(x), axis=axis, keepdims=keepdims)


def _chunk_product(a: Any, b: Any) -> Any:
    return array_namespace(a, b).matmul(a, b)[..., None, :]


def _matmul(a: Any, b: Any, /) -> Any:
    # Dask's own widens integers to 64 bits, and fails on some batch axes that broadcast.
    a, b = without_empty_chunks(da.asarray(a)), without_empty_chunks(da.asarray(b))
    dtype = np.result_type(a.dtype, b.dtype)
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-2]:
        return da.matmul(a, b).astype(dtype)
    batch = tuple(map(str, range(max(a.ndim, b.ndim) - 2)))
    parts = da.blockwise(
        _chunk_product,
        (*batch, "i", "k", "j"),
        *(a, (*batch[len(batch) + 2 - a.ndim :], "i", "k")),
        *(b, (*batch[len(batch) + 2 - b.ndim :], "k", "j")),
        adjust_chunks={"k": 1},
        meta=np.empty_like(a._meta, shape=(0,) * (len(batch) + 3), dtype=dtype),
        token="matmul",
    )
    return _sum(parts, axis=-2).astype(dtype)


def _reshape(x: Any, /, shape: Shape, *, copy: bool | None = None) -> Any:
    if not isinstance(x, da.Array) or not _known(x):
        return compat.reshape(x, shape, copy=copy)
    x = without_empty_chunks(x)
    if 0 in x.shape and -1 not in shape and 0 in shape:
        return filled(x, shape, x.dtype, 0)
    try:
        return x.reshape(shape)
    except NotImplementedError:  # Dask only merges axes or splits them, so (4, 6) cannot become (3, 8).
        return x.reshape(-1).reshape(shape)


class Dask(Backend):
    """Dask arrays. NumPy arrays may stand beside them."""

    writable = False
    lazy = True

    def find_dtypes(self) -> dict[str, Any]:
        return numpy_dtypes()

    def repairs(self) -> dict[str, Any]:
        return {
            "erf": partial(_blockwise, "erf"),
            "erfc": partial(_blockwise, "erfc"),
            "float16": np.float16,
            "sum": _sum,
            "max": partial(_extreme, da.max),
            "min": partial(_extreme, da.min),
            "matmul": _matmul,
            "reshape": _reshape,
        }

    def dtype_name(self, dtype: Any) -> str:
        return super().dtype_name(dtype if dtype.isnative else dtype.newbyteorder())

    def default_dtype(self, kind: str, like: Any) -> str:
        return np.dtype(int).name if kind == "i" else "float64"

    def device(self, x: Any) -> Any:
        return None

    def adopt(self, x: Any) -> Any:
        if isinstance(x, np.ndarray):
            check_plain_array(x)
            x = da.from_array(np.asarray(x), chunks=-1)
        elif isinstance(x._meta, np.ndarray):
            check_plain_array(x._meta)
        if not _known(x):
            raise ValueError(f"a Dask array of shape {x.shape} has unknown sizes; call compute_chunk_sizes()")
        return without_empty_chunks(x if x.dtype.isnative else x.astype(x.dtype.newbyteorder()))

    def check(self, arrays: Sequence[Any]) -> None:
        if da.array_expr_enabled():
            raise TypeError("Dask's array-expression mode lacks functions that ops need; turn it off")

    def asarray(self, value: Any, dtype: str, like: Any) -> Any:
        return da.from_array(np.asarray(value, dtype=dtype, like=like._meta), chunks=-1, asarray=False)

    def executor(self, arrays: Sequence[Any]) -> Executor:
        for x in arrays:
            lazy = isinstance(x, da.Array)
            if x.dtype not in self.names or not _known(x) or np.ma.isMaskedArray(x._meta if lazy else x):
                return None
        return "chunks"

    def snapshot(self, x: Any) -> Any:
        return x.copy() if isinstance(x, da.Array) else self.adopt(x)

    def standard_call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Call | None:
        return numpy_call(name, args, kwargs)


BACKEND = Dask("dask", compat)
