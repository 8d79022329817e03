"""Repairs to torch."""

from collections import namedtuple
from collections.abc import Callable
from typing import Any

import array_api_compat.torch as compat
import numpy as np
import torch

from .. import slicing
from ..dtypes import BITS, DTYPES, KIND, RANK, promote
from ..registry import array_namespace

_NAMES = {getattr(torch, name): name for name in DTYPES}
WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
_SIGN_BIT = -(1 << 63)
UniqueAll = namedtuple("UniqueAll", "values indices inverse_indices counts")


def _with_scalars(general: Callable[..., Any], clamp: Callable[..., Any]) -> Callable[..., Any]:
    # array-api-compat makes a tensor of the scalar, which is slow and which torch.compile cannot follow.
    def extreme(a: Any, b: Any, /) -> Any:
        a, b = (b, a) if isinstance(a, float) else (a, b)
        return clamp(a, b) if isinstance(b, float) and a.is_floating_point() else general(a, b)

    return extreme


def _can_cast(source: Any, to: Any, /) -> bool:
    # torch's own allows float64 to float32.
    names = _NAMES[getattr(source, "dtype", source)], _NAMES[to]
    ranks = [RANK[KIND[name]] for name in names]
    try:
        return (ranks[0] == ranks[1] or ranks == [2, 3]) and promote(names) == names[1]
    except TypeError:
        return False


def _unsigned(name: str, general: Callable[..., Any]) -> Callable[..., Any]:
    """torch has no arithmetic on uint16, uint32 and uint64. int64 has the same low bits."""
    ordered = name.startswith(("less", "greater", "maximum", "minimum"))

    def function(a: Any, b: Any, /, **options: Any) -> Any:
        if getattr(a, "dtype", None) not in WIDE_UNSIGNED and getattr(b, "dtype", None) not in WIDE_UNSIGNED:
            return general(a, b, **options)
        tensors = [x for x in (a, b) if isinstance(x, torch.Tensor)]
        name_of_result = promote([_NAMES[x.dtype] for x in tensors])
        dtype = getattr(torch, name_of_result)
        if dtype not in WIDE_UNSIGNED or not all(isinstance(x, (int, torch.Tensor)) for x in (a, b)):
            return general(*[x.to(dtype) if isinstance(x, torch.Tensor) else x for x in (a, b)], **options)
        a, b = (torch.as_tensor(x, dtype=dtype, device=tensors[0].device).long() for x in (a, b))
        if ordered:
            result = general(a ^ _SIGN_BIT, b ^ _SIGN_BIT)
            return result if result.dtype == torch.bool else (result ^ _SIGN_BIT).to(dtype)
        if BITS[name_of_result] == 64 and name == "bitwise_right_shift":  # which must not copy the sign
            return torch.where(b == 0, a, ((a >> 1) & ~_SIGN_BIT) >> (b - 1)).to(dtype)
        return general(a, b, **options).to(dtype)

    return function


def _fold(general: Callable[..., Any]) -> Callable[..., Any]:
    """The sum or product of unsigned integers is unsigned."""

    def function(x: Any, /, *, dtype: Any = None, **options: Any) -> Any:
        if dtype is None and x.dtype in (torch.uint8, *WIDE_UNSIGNED):
            return general(x.long(), **options).to(torch.uint64)
        return general(x, dtype=dtype, **options)

    return function


def _check_indices(indices: Any, size: int) -> Any:
    return array_namespace(indices).check_indices(indices, size)


def signed_view(x: Any) -> Any:
    """Return the same bits in a dtype that torch's indexing has."""
    return x.view(getattr(torch, _NAMES[x.dtype][1:])) if x.dtype in WIDE_UNSIGNED else x


def gather(x: Any, indices: Any, axis: int, /) -> Any:
    """Take slices or elements at indices that have been checked."""
    if x.dtype in WIDE_UNSIGNED:
        return gather(signed_view(x), indices, axis).view(x.dtype)
    return (
        torch.index_select(x, axis, indices) if indices.ndim == 1 else torch.take_along_dim(x, indices, axis)
    )


def _take(x: Any, indices: Any, /, *, axis: int | None = None) -> Any:
    if axis is None and x.ndim != 1:
        raise ValueError("take: axis is needed unless x is 1-D")
    return gather(x, _check_indices(indices, x.shape[axis or 0]), axis or 0)


def _take_along_axis(x: Any, indices: Any, /, *, axis: int = -1) -> Any:
    # torch wraps indices that are out of range, and takes int64 only.
    if x.ndim != indices.ndim:
        raise ValueError(f"take_along_axis: x has rank {x.ndim}, but indices has rank {indices.ndim}")
    return gather(x, _check_indices(indices, x.shape[axis]), axis)


def _get_item(x: Any, key: Any, /) -> Any:
    # torch has no negative steps, and reads uint8 as a mask.
    items = [
        item.long()
        if isinstance(item, torch.Tensor) and item.dtype != torch.bool and not item.is_floating_point()
        else item
        for item in (key if isinstance(key, tuple) else (key,))
    ]
    key = tuple(items)
    if not slicing.backwards(key) or not slicing.is_basic(key):
        return x[key]
    forwards, flipped = slicing.forwards(slicing.spans(key, x.shape))
    return torch.flip(x[forwards], flipped).reshape(np.broadcast_to(False, x.shape)[key].shape)


def _unique_all(x: Any, /) -> Any:
    values, inverse, counts = torch.unique(x, return_inverse=True, return_counts=True)
    order = torch.argsort(inverse.reshape(-1), stable=True)
    return UniqueAll(values, order[counts.cumsum(0) - counts], inverse, counts)


_EXTREMES = {
    "maximum": _with_scalars(compat.maximum, torch.clamp_min),
    "minimum": _with_scalars(compat.minimum, torch.clamp_max),
}
REPAIRS: dict[str, Any] = {
    **{
        name: _unsigned(name, _EXTREMES.get(name) or getattr(compat, name))
        for name in "add subtract bitwise_left_shift bitwise_right_shift less less_equal greater "
        "greater_equal maximum minimum".split()
    },
    **{name: _fold(getattr(compat, name)) for name in ("sum", "prod", "cumulative_sum", "cumulative_prod")},
    "can_cast": _can_cast,
    "getitem": _get_item,
    "stop_gradient": torch.Tensor.detach,
    "take": _take,
    "take_along_axis": _take_along_axis,
    "unique_all": _unique_all,
}
