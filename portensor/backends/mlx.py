"""MLX, whose namespace has most of the standard's names but not all of their keywords."""

import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np

from ..base.types import Namespace
from .generic import Generic

_CREATORS = "arange asarray empty empty_like eye from_dlpack linspace ones ones_like zeros zeros_like".split()
_UNSIGNED = {2: mx.uint16, 4: mx.uint32, 8: mx.uint64}


def _without_device(function: Callable[..., Any]) -> Callable[..., Any]:
    # MLX's memory is unified, so its arrays have no device.
    return lambda *args, device=None, **kwargs: function(*args, **kwargs)


def _full(shape: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Any:
    if dtype is not None and dtype == mx.uint64:  # MLX reads a Python integer as an int64.
        fill_value = np.asarray(fill_value, np.uint64)
    return mx.full(shape, mx.asarray(fill_value, dtype=dtype))


def _full_like(x: Any, /, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Any:
    return _full(x.shape, fill_value, dtype=x.dtype if dtype is None else dtype)


def _astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Any:
    return x if x.dtype == dtype and not copy else x.astype(dtype)


def _clip(x: Any, /, min: Any = None, max: Any = None) -> Any:
    return mx.array(x) if min is None and max is None else mx.clip(x, min, max)


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(x: Any, /, *, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Any:
        if dtype is None:
            return function(x, axis=axis, keepdims=keepdims)
        return function(x.astype(dtype), axis=axis, keepdims=keepdims).astype(dtype)

    return reduce


def _scan(function: Callable[..., Any], initial: int) -> Callable[..., Any]:
    def scan(x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Any:
        result = function(x, axis=axis, dtype=dtype)
        widths = [(int(each == (axis or 0) % result.ndim), 0) for each in range(result.ndim)]
        return mx.pad(result, widths, constant_values=initial) if include_initial else result

    return scan


def _argsort(x: Any, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Any:
    if not descending:
        return mx.argsort(x, axis=axis).astype(mx.int32)
    return x.shape[axis] - 1 - mx.flip(_argsort(mx.flip(x, axis=axis), axis=axis), axis=axis)


def _sort(x: Any, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Any:
    return mx.flip(mx.sort(x, axis=axis), axis=axis) if descending else mx.sort(x, axis=axis)


def _signbit(x: Any, /) -> Any:
    return (x.view(_UNSIGNED[x.itemsize]) >> (8 * x.itemsize - 1)).astype(mx.bool_)


def _copysign(x: Any, y: Any, /) -> Any:
    x = x if isinstance(x, mx.array) else mx.array(x, y.dtype)
    negative = _signbit(y) if isinstance(y, mx.array) else math.copysign(1, y) < 0
    return mx.where(negative, -mx.abs(x), mx.abs(x))


def _signed(function: Callable[..., Any]) -> Callable[..., Any]:
    """MLX's indices are unsigned, and would wrap below zero."""
    return lambda *args, **kwargs: function(*args, **kwargs).astype(mx.int32)


_STANDARD = {
    **{name: _without_device(getattr(mx, name)) for name in _CREATORS},
    **{name: _signed(getattr(mx, name)) for name in ("argmax", "argmin", "searchsorted")},
    "argsort": _argsort,
    "astype": _astype,
    "bool": mx.bool_,
    "clip": _clip,
    "copysign": _copysign,
    "cumulative_prod": _scan(mx.cumprod, 1),
    "cumulative_sum": _scan(mx.cumsum, 0),
    "full": _full,
    "full_like": _full_like,
    "prod": _reduction(mx.prod),
    "reshape": lambda x, /, shape, *, copy=None: mx.reshape(x, shape),
    "signbit": _signbit,
    "sort": _sort,
    "sum": _reduction(mx.sum),
}


class Mlx(Generic):
    """MLX arrays."""

    sorts_nan = True

    def device(self, x: Any) -> Any:
        return None

    def to_host(self, x: Any) -> Any:
        return np.asarray(x)


BACKEND = Mlx("mlx", Namespace(mx, _STANDARD))
