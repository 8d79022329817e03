"""Repairs to torch."""

from collections import namedtuple
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import array_api_compat.torch as compat
import torch

from ...base import slicing
from ...base.dtypes import DTYPES, KIND, RANK, integer_range, promote, wrap_integer
from ...base.types import Namespace
from ..clipping import clip
from ..registry import array_namespace
from . import integer_products

Function = Callable[..., Any]
_NAMES = {getattr(torch, name): name for name in DTYPES}
WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
_SIGN_BIT = -(1 << 63)
UniqueAll = namedtuple("UniqueAll", "values indices inverse_indices counts")


def _with_scalars(general: Function, clamp: Function) -> Function:
    # array-api-compat makes a tensor of the scalar, which is slow and which torch.compile cannot follow.
    def extreme(a: Any, b: Any, /) -> Any:
        a, b = (b, a) if isinstance(a, (int, float)) else (a, b)
        alike = (isinstance(b, float) and a.is_floating_point()) or (
            type(b) is int and a.dtype == torch.int64
        )
        return clamp(a, b) if alike else general(a, b)

    return extreme


def _sign(x: Any, /) -> Any:
    # array-api-compat assigns through a mask, which is slow, waits for a GPU, and fails under torch.vmap.
    return torch.where(torch.isnan(x), x, torch.sign(x)) if x.is_floating_point() else torch.sgn(x)


def _can_cast(source: Any, to: Any, /) -> bool:
    # torch's own allows float64 to float32.
    names = _NAMES[getattr(source, "dtype", source)], _NAMES[to]
    ranks = [RANK[KIND[name]] for name in names]
    try:
        return (ranks[0] == ranks[1] or ranks == [2, 3]) and promote(names) == names[1]
    except TypeError:
        return False


def _promote(dtypes: Sequence[Any]) -> Any:
    return getattr(torch, promote([_NAMES[dtype] for dtype in dtypes]))


def _result_type(*given: Any) -> Any:
    # torch refuses to promote uint16, uint32 and uint64 with any other integer.
    dtypes = [getattr(x, "dtype", x) for x in given if isinstance(x, (torch.Tensor, torch.dtype))]
    if not any(dtype in WIDE_UNSIGNED for dtype in dtypes):
        return compat.result_type(*given)
    scalars = [x for x in given if not isinstance(x, (torch.Tensor, torch.dtype))]
    return reduce(compat.result_type, scalars, _promote(dtypes))


def _alike(arrays: Sequence[Any]) -> Sequence[Any]:
    """Promote the tensors among some operands, if one has a dtype that torch does not promote."""
    for x in arrays:
        if getattr(x, "dtype", None) in WIDE_UNSIGNED:
            dtype = _promote([x.dtype for x in arrays if isinstance(x, torch.Tensor)])
            return [x.to(dtype) if isinstance(x, torch.Tensor) else x for x in arrays]
    return arrays


def _unsigned(name: str, general: Function) -> Function:
    """torch has next to no arithmetic on uint16, uint32 and uint64. int64 has the same low bits."""
    # With the top bit flipped, signed integers are in the order of the unsigned ones.
    flip = _SIGN_BIT if name in _ORDERED else 0

    def signed(x: Any, dtype: Any, device: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return x.long() ^ flip if flip else x.long()
        if not 0 <= x <= integer_range(_NAMES[dtype])[1]:
            raise OverflowError(f"{name}: the integer {x} is out of range for {_NAMES[dtype]}")
        return torch.tensor(wrap_integer(int(x), "int64") ^ flip, device=device)

    def function(*args: Any, **options: Any) -> Any:
        operands = _alike(args)
        if operands is args:
            return general(*args, **options)
        first = next(x for x in operands if isinstance(x, torch.Tensor))
        dtype = first.dtype
        if dtype not in WIDE_UNSIGNED or not all(isinstance(x, (int, torch.Tensor)) for x in operands):
            return general(*operands, **options)
        special = _ON_UINT64.get(name) if dtype == torch.uint64 else None
        result = (special or general)(*[signed(x, dtype, first.device) for x in operands], **options)
        if name in _NOT_VALUES or result.dtype == torch.bool:
            return result
        return (result ^ flip if flip else result).to(dtype)

    return function


def _halved(a: Any) -> Any:
    return (a >> 1) & ~_SIGN_BIT


def _quotient(a: Any, b: Any) -> Any:
    """Divide uint64 values that are held as int64: divide half of ``a``, double that, and correct it."""
    guess = torch.where(b < 0, 0, (_halved(a) // b) << 1)
    return guess + (((a - guess * b) ^ _SIGN_BIT) >= (b ^ _SIGN_BIT))


#: The functions that would read the top bit of a uint64 as a sign.
_ON_UINT64: dict[str, Function] = {
    "abs": torch.clone,
    "bitwise_right_shift": lambda a, b: torch.where(b == 0, a, _halved(a) >> (b - 1)),
    "floor_divide": _quotient,
    # Modulo 2**64, high powers repeat with a period of 2**62.
    "pow": lambda a, b: compat.pow(a, torch.where(b < 0, b & ~_SIGN_BIT | 1 << 62, b)),
    "remainder": lambda a, b: a - _quotient(a, b) * b,
    "sign": lambda a: (a != 0).long(),
}
_ORDERED = (
    "argmax argmin argsort greater greater_equal less less_equal max maximum min minimum searchsorted sort"
).split()
#: The functions that give positions or counts.
_NOT_VALUES = "argmax argmin argsort count_nonzero nonzero searchsorted".split()
_WRAPPING = (
    "add bitwise_and bitwise_invert bitwise_left_shift bitwise_or bitwise_xor equal flip isin multiply "
    "negative not_equal square subtract tril triu"
).split()


def _product(name: str, source: Any) -> Function:
    # torch multiplies matrices of one dtype only. array-api-compat leaves out the half and unsigned ones.
    own = getattr(source, name)

    def of_one_dtype(a: Any, b: Any, /, **options: Any) -> Any:
        if name in _PRODUCTS and integer_products.needed(a):
            return integer_products.product(name, a, b, **options)
        return own(a, b, **options)

    general = _unsigned(name, of_one_dtype)

    def product(a: Any, b: Any, /, **options: Any) -> Any:
        if a.dtype != b.dtype and a.dtype in _NAMES and b.dtype in _NAMES:
            dtype = _promote([a.dtype, b.dtype])
            a, b = a.to(dtype), b.to(dtype)
        return general(a, b, **options)

    return product


def _fold(general: Function) -> Function:
    """The sum or product of unsigned integers is unsigned. torch's is int64, and it has no other."""

    def function(x: Any, /, *, dtype: Any = None, **options: Any) -> Any:
        if dtype is None and x.dtype in (torch.uint8, *WIDE_UNSIGNED):
            dtype = torch.uint64
        if dtype in WIDE_UNSIGNED:
            return general(x.to(dtype).long(), **options).to(dtype)
        return general(x, dtype=dtype, **options)

    return function


def _cumulative_sum(x: Any, /, *, axis: int | None = None, dtype: Any = None, **options: Any) -> Any:
    """compat's looks its namespace up in a cache, which torch.compile warns of."""
    if axis is None or options:
        return compat.cumulative_sum(x, axis=axis, dtype=dtype, **options)
    return torch.cumsum(x, axis, dtype=dtype)


def _clip(x: Any, /, min: Any = None, max: Any = None) -> Any:
    if x.dtype not in WIDE_UNSIGNED:  # which torch cannot clamp
        return compat.clip(x, min, max)
    return clip(array_namespace(x), x, min, max)


def _diff(x: Any, /, *, axis: int = -1, n: int = 1, prepend: Any = None, append: Any = None) -> Any:
    x, prepend, append = parts = _alike((x, prepend, append))
    if x.dtype not in WIDE_UNSIGNED:  # which torch cannot subtract
        return compat.diff(x, axis=axis, n=n, prepend=prepend, append=append)
    signed, prepend, append = (each if each is None else each.long() for each in parts)
    return compat.diff(signed, axis=axis, n=n, prepend=prepend, append=append).to(x.dtype)


def _repeat(x: Any, repeats: Any, /, *, axis: int | None = None) -> Any:
    # torch takes no unsigned counts.
    return compat.repeat(x, _as_index(repeats), axis=axis)


def _std(x: Any, /, *, correction: float = 0, **options: Any) -> Any:
    if correction % 1:  # which array-api-compat refuses
        return torch.sqrt(compat.var(x, correction=correction, **options))
    return compat.std(x, correction=correction, **options)


def _check_indices(indices: Any, size: int) -> Any:
    return array_namespace(indices).check_indices(indices, size)


def signed_view(x: Any) -> Any:
    """Return the same bits in a dtype that torch's indexing has."""
    return x.view(getattr(torch, _NAMES[x.dtype][1:])) if x.dtype in WIDE_UNSIGNED else x


def _where(condition: Any, a: Any, b: Any, /) -> Any:
    pair = (a, b)
    if (alike := _alike(pair)) is pair or not any(getattr(x, "dtype", None) in WIDE_UNSIGNED for x in alike):
        return compat.where(condition, *alike)
    # torch 2.11 selects no wide unsigned integers.
    dtype = _result_type(*alike)
    a, b = (signed_view(torch.as_tensor(x, dtype=dtype, device=condition.device)) for x in alike)
    return torch.where(condition, a, b).view(dtype)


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


def _as_index(item: Any) -> Any:
    # torch reads uint8 as a mask, and refuses most other integer dtypes.
    integers = isinstance(item, torch.Tensor) and item.dtype != torch.bool and not item.is_floating_point()
    return item.long() if integers else item


def _get_item(x: Any, key: Any, /) -> Any:
    key = tuple([_as_index(item) for item in (key if isinstance(key, tuple) else (key,))])
    if not slicing.backwards(key) or not slicing.is_basic(key):  # torch has no negative steps.
        return x[key]
    forwards, flipped = slicing.forwards(slicing.spans(key, x.shape))
    return REPAIRS["flip"](x[forwards], axis=flipped).reshape(slicing.sliced_shape(key, x.shape))


def _with_item(x: Any, key: Any, value: Any, /) -> Any:
    # Assignment has the gaps that indexing has, and takes no arrays of indices into wide unsigned tensors.
    if x.dtype in WIDE_UNSIGNED:
        value = signed_view(torch.as_tensor(value, dtype=x.dtype, device=x.device))
        return _with_item(signed_view(x), key, value).view(x.dtype)
    key = tuple([_as_index(item) for item in (key if isinstance(key, tuple) else (key,))])
    if slicing.backwards(key) and slicing.is_basic(key):
        selected = slicing.sliced_shape(key, x.shape)
        key, flipped = slicing.forwards(slicing.spans(key, x.shape))
        value = torch.as_tensor(value, dtype=x.dtype, device=x.device)
        value = value.broadcast_to(selected).reshape(x[key].shape).flip(flipped)
    result = x.clone()
    result[key] = value.to(x.dtype) if isinstance(value, torch.Tensor) else value
    return result


def _unique_all(x: Any, /) -> Any:
    values, inverse, counts = torch.unique(x, return_inverse=True, return_counts=True)
    order = torch.argsort(inverse.reshape(-1), stable=True)
    return UniqueAll(values, order[counts.cumsum(0) - counts], inverse, counts)


def _remainder(a: Any, b: Any, /) -> Any:
    # torch's vector code gives NaN if a / b overflows. Taking off multiples of b first is exact.
    dtype = getattr(a, "dtype", None)
    if dtype in (torch.float32, torch.float64) and getattr(b, "dtype", None) == dtype:
        step = 2.0 ** (100 if dtype == torch.float32 else 900)
        multiple = b.detach() * step  # It may be infinite, and would then make a second derivative NaN.
        a = torch.fmod(torch.fmod(a, multiple * step), multiple)
    return compat.remainder(a, b)


_ON_SIGNED: dict[str, Function] = {
    "remainder": _remainder,
    # torch warns of the copy that it would make itself.
    "searchsorted": lambda x1, x2, /, **options: compat.searchsorted(
        x1.contiguous(), x2.contiguous() if isinstance(x2, torch.Tensor) else x2, **options
    ),
    "sign": _sign,
    "maximum": _with_scalars(compat.maximum, torch.clamp_min),
    "minimum": _with_scalars(compat.minimum, torch.clamp_max),
}
_PRODUCTS = ("matmul", "tensordot", "vecdot")
_FOLDS = {name: _fold(getattr(compat, name)) for name in ("sum", "prod", "cumulative_prod")}
_FOLDS["cumulative_sum"] = _fold(_cumulative_sum)
REPAIRS: dict[str, Any] = {
    **{
        name: _unsigned(name, _ON_SIGNED.get(name) or getattr(compat, name))
        for name in (*_WRAPPING, *_ORDERED, *_NOT_VALUES, *_ON_UINT64)
    },
    **{name: _product(name, compat) for name in _PRODUCTS},
    **_FOLDS,
    # torch's batched autograd has no rule for broadcast_to.
    "broadcast_to": lambda x, /, shape: (
        x.expand(shape) if min(shape, default=0) >= 0 else compat.broadcast_to(x, shape)
    ),
    "can_cast": _can_cast,
    "clip": _clip,
    "concat": lambda arrays, /, **options: compat.concat(_alike(arrays), **options),
    "diff": _diff,
    "getitem": _get_item,
    "linalg": Namespace(
        compat.linalg,
        {
            **{name: _product(name, compat.linalg) for name in (*_PRODUCTS, "cross", "outer")},
            "trace": lambda x, /, *, offset=0, dtype=None: _FOLDS["sum"](
                torch.diagonal(x, offset, -2, -1), axis=-1, dtype=dtype
            ),
        },
    ),
    "repeat": _repeat,
    "result_type": _result_type,
    "stack": lambda arrays, /, **options: compat.stack(_alike(arrays), **options),
    "std": _std,
    "stop_gradient": lambda x: x.detach(),  # torch 2.11 cannot compile a call of the bare method
    "take": _take,
    "take_along_axis": _take_along_axis,
    "unique_all": _unique_all,
    "where": _where,
    "with_item": _with_item,
}
