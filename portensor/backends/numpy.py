"""NumPy."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import array_api_compat.numpy as compat
import numpy as np

from ..base import indices as indexing
from ..base.shapes import resized, some_axes
from ..base.types import Axes, Namespace, Shape
from ..base.windows import window_count
from .base import LOWERINGS, Executor, MemoryBackend, check_distinct_elements
from .buffer_pool import MIN_BYTES, POOL
from .clipping import clip
from .numpy_dtypes import Dtypes, Names, finfo, is_bfloat16, is_half, isdtype, kind_of, ml_dtype
from .numpy_internals import address_of, array_at, raises_errors
from .summation import BLOCK, blocked_sum, piles_up

_add_up: Any = np.add.reduce


def _sum(x: Any, /, *, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Any:
    # NumPy adds pairwise along the contiguous axis only: two million float32 0.1s along axis 0 give
    # 197,025, and float16 stalls at 2048.
    if type(x) is not np.ndarray:
        return compat.sum(x, axis=axis, dtype=dtype, keepdims=keepdims)
    if x.dtype.kind == "V" and dtype is None and is_bfloat16(x.dtype):  # Its total would stall at 256.
        return _sum(x, axis=axis, dtype=np.float32, keepdims=keepdims).astype(x.dtype)
    if x.size > BLOCK and kind_of(x.dtype) in "fc":
        axes = some_axes(axis, x.shape)
        pairwise = len(axes) == 1 and x.strides[axes[0]] == x.itemsize
        if not pairwise and math.prod([x.shape[each] for each in axes]) > BLOCK:
            half = x.dtype == np.float16 and dtype is None
            total = blocked_sum(compat, _add_up, x, axes, np.float32 if half else dtype)
            total = total.astype(x.dtype) if half else total
            return total if keepdims else total.squeeze(axes)[()]
    return _add_up(x, axis, dtype, None, keepdims)


def _mean(x: Any, /, *, axis: Axes = None, keepdims: bool = False) -> Any:
    # It inherits the fault of NumPy's sum.
    if type(x) is not np.ndarray or x.size <= BLOCK or x.dtype not in (np.float32, np.float64):
        return compat.mean(x, axis=axis, keepdims=keepdims)
    total = _sum(x, axis=axis, keepdims=keepdims)
    return total / (x.size // total.size)


def _accumulating(general: Any) -> Any:
    # In float16 a total stalls at 2048, and a count overflows.
    @functools.wraps(general)
    def function(x: Any, /, **options: Any) -> Any:
        if not is_half(getattr(x, "dtype", None)) or options.keys() & {"dtype", "out"}:
            return general(x, **options)
        return general(x.astype(np.float32), **options).astype(x.dtype)

    return function


def _extreme(ufunc: Any, general: Any) -> Any:
    def extreme(x: Any, /, *, axis: Axes = None, keepdims: bool = False) -> Any:
        if type(x) is np.ndarray:  # np.max spends longer in Python than a small reduction takes
            return ufunc.reduce(x, axis, None, None, keepdims)
        return general(x, axis=axis, keepdims=keepdims)

    return extreme


def _reshape(x: Any, /, shape: Shape, *, copy: bool | None = None) -> Any:
    return x.reshape(shape) if copy is None and type(x) is np.ndarray else np.reshape(x, shape, copy=copy)


def _matmul(a: Any, b: Any, /) -> Any:
    # NumPy calls BLAS once for each matrix of a stack. One tall product is faster.
    stacked = type(a) is np.ndarray and a.ndim > 2 and type(b) is np.ndarray and b.ndim == 2
    if stacked and a.size > 1024 and a.flags.c_contiguous:
        return (a.reshape(-1, a.shape[-1]) @ b).reshape(*a.shape[:-1], b.shape[1])
    return np.matmul(a, b)


def _clip(x: Any, /, min: Any = None, max: Any = None, **options: Any) -> Any:
    if is_bfloat16(getattr(x, "dtype", None)) and not options:  # NumPy has no loop for it.
        return np.array(clip(BACKEND.xp, x, min, max))
    return compat.clip(x, min, max, **options)


def _where(condition: Any, a: Any, b: Any, /) -> Any:
    result = np.where(condition, a, b)
    # ml_dtypes lets a Python float widen bfloat16, in some releases only if the float comes first.
    if type(a) is float or type(b) is float:
        dtype = getattr(b if type(a) is float else a, "dtype", result.dtype)
        if dtype is not result.dtype and is_bfloat16(dtype):
            return result.astype(dtype)
    return result


def _check_indices(indices: Any, size: int, negative: bool = True, /) -> Any:
    # Read as unsigned, a negative index is huge, so one reduction settles the usual case.
    if indices.dtype == np.int64 and indices.size and np.maximum.reduce(indices.view(np.uint64), None) < size:
        return indices
    return BACKEND.check_indices(indices, size, negative)


def _gather(x: Any, indices: Any, axis: int, /) -> Any:
    if indices.ndim > 1:
        return np.take_along_axis(x, indices, axis)
    # NumPy's take first copies the whole of an array that is not contiguous.
    return x.take(indices, axis) if x.flags.c_contiguous else x[(*[slice(None)] * axis, indices)]


def window_layout(x: Any, size: int, axis: int, step: int, dilation: int = 1) -> tuple[Shape, Shape]:
    """Return the shape and the strides of the windows along an axis."""
    shape = resized(x.shape, axis, window_count(x.shape[axis], size, step, dilation))
    strides = resized(x.strides, axis, x.strides[axis] * step)
    return (*shape, size), (*strides, x.strides[axis] * dilation)


def _windows(x: Any, *geometry: int) -> Any:
    return np.lib.stride_tricks.as_strided(x, *window_layout(x, *geometry), writeable=False)


def _order_statistics(x: Any, ranks: Any, axis: int, /) -> Any:
    lines, ranks = x.swapaxes(axis, -1).copy(), ranks.swapaxes(axis, -1)
    size = lines.shape[-1]
    low, high = (int(ranks.min()), int(ranks.max())) if size > 256 and ranks.size else (0, size)
    if 2 * (high - low) >= size:
        lines.sort()
    else:  # NumPy has a vectorised partition for one position only.
        lines.partition(low)
        if high == low + 1:
            lines[..., high] = np.fmin.reduce(lines[..., high:], -1)
        elif high > low:
            lines[..., low + 1 :].partition(high - low - 1)
            lines[..., low + 1 : high].sort()
    shared = ranks.size == ranks.shape[-1]
    return (lines.take(ranks.ravel(), -1) if shared else np.take_along_axis(lines, ranks, -1)).swapaxes(
        axis, -1
    )


def _top_k(x: Any, k: int, axis: int, largest: bool, /) -> tuple[Any, Any]:
    backwards, first = ((*[slice(None)] * axis, each) for each in (slice(None, None, -1), slice(k)))
    if largest:  # Reversed twice, equal values keep their order.
        best = x.shape[axis] - 1 - x[backwards].argsort(axis, "stable")[backwards][first]
    else:
        best = x.argsort(axis, "stable")[first].copy()
    return _gather(x, best, axis), best


def _transform(name: str, x: Any, /, *args: Any, **options: Any) -> Any:
    # A transform that is not scaled takes NumPy's loop for doubles, through copies, and compat copies its
    # result again. Scaling single precision and undoing that is several times quicker.
    if args or "out" in options or type(x) is not np.ndarray or x.dtype not in (np.float32, np.complex64):
        return getattr(compat.fft, name)(x, *args, **options)
    if name.startswith("i") or options.get("norm") not in (None, "backward"):
        return getattr(np.fft, name)(x, **options)
    result = getattr(np.fft, name)(x, **options | {"norm": "forward"})
    parts = result[..., None].view(np.float32)
    parts *= options.get("n") or x.shape[options.get("axis", -1)]
    return result


def check_plain_array(x: Any) -> None:
    """Refuse the ndarray subclasses whose meaning a plain array would silently lose."""
    if isinstance(x, np.matrix):
        raise TypeError("np.matrix is not supported, as its * is a matrix product; pass np.asarray(m)")
    if type(x) not in (np.ndarray, np.memmap):
        if isinstance(x, np.ma.MaskedArray):
            raise TypeError(
                "masked arrays are not supported, as the mask would be lost; pass x.filled(value), or on "
                "Dask, dask.array.ma.filled(x, value)"
            )
        raise TypeError(
            f"{type(x).__name__} is a subclass of ndarray, whose meaning would be lost; pass np.asarray(x)"
        )


class NumPy(MemoryBackend):
    """NumPy arrays, memory-mapped ones included."""

    scalar_results = assigns_any_view = sorts_nan = True
    wrap_scalars = ("where",)
    size = staticmethod(operator.attrgetter("size"))  # type: ignore[assignment]
    strides = staticmethod(operator.attrgetter("strides"))  # type: ignore[assignment]
    address = staticmethod(address_of)  # type: ignore[assignment]

    def find_dtypes(self) -> dict[str, Any]:
        return Dtypes()

    def index_dtypes(self) -> Mapping[Any, str]:
        return Names()

    def repairs(self) -> dict[str, Any]:
        return {
            "sum": _sum,
            "mean": _accumulating(_mean),
            **{name: _accumulating(getattr(compat, name)) for name in ("cumulative_sum", "std", "var")},
            "max": _extreme(np.maximum, compat.max),
            "min": _extreme(np.minimum, compat.min),
            "reshape": _reshape,
            "matmul": _matmul,
            "isdtype": isdtype,
            "finfo": finfo,
            "clip": _clip,
            "where": _where,
            "top_k": _top_k,
            "iota": lambda like, size: np.arange(size),
            "check_indices": _check_indices,
            "gather": _gather,
            "windows": _windows,
            "sliding_dot": lambda a, v: np.convolve(a, v[::-1], "valid"),
            "order_statistics": _order_statistics,
            "fft": Namespace(
                compat.fft,
                {name: functools.partial(_transform, name) for name in ("fft", "ifft", "rfft", "irfft")},
            ),
            "cumulative_extreme": lambda x, name, axis: getattr(np, name).accumulate(x, axis),
            **self.or_portable(LOWERINGS["numpy"]()),
        }

    def scatter(self, start: Any, values: Any, indices: Any, size: int, axis: int, reduce: str) -> Any:
        dtype = values.dtype
        if reduce == "add" and (dtype.char in "fF" or is_half(dtype)) and piles_up(indices, size):
            values = values.astype(np.promote_types(dtype, np.float64))
        if start is not None:
            total = start.astype(values.dtype)
        else:
            total = np.zeros(resized(values.shape, axis, size), values.dtype)
            if reduce != "add":
                total[...] = indexing.identity(self.xp, reduce, dtype)
        key = (*[slice(None)] * axis, indices)
        if reduce == "set":
            total[key] = values
        else:
            self.without_warnings(getattr(np, indexing.COMBINERS[reduce]).at, total, key, values)
        return total.astype(dtype, copy=False)

    def has_float64(self, x: Any) -> bool:
        return True

    def dtype_name(self, dtype: Any) -> str:
        return super().dtype_name(dtype if dtype.isnative else dtype.newbyteorder())

    def default_dtype(self, kind: str, like: Any) -> str:
        return np.dtype(int).name if kind == "i" else "float64"

    def device(self, x: Any) -> Any:
        return "cpu"

    def adopt(self, x: Any) -> Any:
        if type(x) is not np.ndarray:
            check_plain_array(x)
            x = np.asarray(x)
        return x if x.dtype.isnative else x.astype(x.dtype.newbyteorder())

    def check(self, arrays: Sequence[Any]) -> None:
        pass

    def to_host(self, x: Any) -> Any:
        return x

    def receive_bits(self, bits: Any, dtype: str, like: Any) -> Any:
        return bits.view(ml_dtype(dtype))

    def astype(self, x: Any, dtype: str) -> Any:
        return x.astype(self.dtypes[dtype], copy=False)

    finish = staticmethod(np.asarray)  # type: ignore[assignment]

    def check_out(self, out: Any) -> None:
        check_plain_array(out)
        if not out.flags.writeable:
            raise ValueError("out is read-only")
        check_distinct_elements(out.shape, out.strides)

    def executor(self, arrays: Sequence[Any]) -> Executor:
        for x in arrays:
            if type(x) not in (np.ndarray, np.memmap) or x.dtype not in self.names:
                return None
        return "cpu"

    def snapshot(self, x: Any) -> Any:
        return x.copy("K")

    def exact_errors(self) -> bool:
        return raises_errors()

    def is_view(self, x: Any) -> bool:
        return x.base is not None

    def at(self, address: int, shape: Shape, strides: Shape, dtype: str, owner: Any = None) -> Any:
        return array_at(address, shape, strides, self.dtypes[dtype], owner)

    def empty(self, shape: Shape, dtype: str, strides: Shape) -> Any:
        kind = self.dtypes[dtype]
        if math.prod(shape) * kind.itemsize < MIN_BYTES:
            return np.ndarray(shape, kind, None, 0, strides)
        return POOL.numpy_array(np.ndarray, shape, kind, None, 0, strides)


BACKEND = NumPy("numpy", compat)
