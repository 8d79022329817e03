"""Python integers that do not fit the dtype of the array beside them. torch and JAX wrap them in silence.

A comparison or a search is exact. Arithmetic, or a result that would hold it, is an ``OverflowError``.
"""

import operator
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ..base.dtypes import KIND, integer_range

_COMPARISONS = {
    **{"equal": operator.eq, "greater": operator.gt, "greater_equal": operator.ge},
    **{"not_equal": operator.ne, "less": operator.lt, "less_equal": operator.le},
}
_BITWISE = [f"bitwise_{each}" for each in ("and", "left_shift", "or", "right_shift", "xor")]
_ARITHMETIC = "add floor_divide maximum minimum multiply pow remainder subtract where".split()
#: The functions that take a scalar in the dtype of the other operand.
TAKE_SCALARS = (*_COMPARISONS, *_BITWISE, *_ARITHMETIC)


def _checking(backend: Any, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **options: Any) -> Any:
        if len(args) > 1 and (type(args[-1]) is int or type(args[-2]) is int):
            x, number = args[-2:] if type(args[-1]) is int else args[:-3:-1]
            dtype = backend.names.get(getattr(x, "dtype", None), "bool")
            if KIND[dtype] in "iu" and not integer_range(dtype)[0] <= number <= integer_range(dtype)[1]:
                if name not in _COMPARISONS:
                    raise OverflowError(f"{name}: the integer {number} is out of range for {dtype}")
                # Every value of the dtype is on the same side of the number as 0 is.
                answer = _COMPARISONS[name](*[0 if each is x else each for each in args])
                return backend.xp.full_like(x, answer, dtype=backend.dtypes["bool"])
        return function(*args, **options)

    return call


def _beyond(backend: Any, number: Any, like: Any) -> int:
    """Return 1 for a Python integer above the range of an integer dtype or array, -1 below it, and else 0."""
    if type(number) is not int or 0 <= number < 128:
        return 0
    with suppress(TypeError):  # The library judges whatever is not a dtype of ours.
        if KIND[dtype := _dtype_name(backend, like)] in "iu":
            low, high = integer_range(dtype)
            return (number > high) - (number < low)
    return 0


def _dtype_name(backend: Any, like: Any) -> Any:
    return backend.named(like if isinstance(like, type) else getattr(like, "dtype", like))


def _overflow(backend: Any, name: str, number: int, like: Any) -> OverflowError:
    return OverflowError(f"{name}: the integer {number} is out of range for {_dtype_name(backend, like)}")


def _clip(backend: Any, own: Any, x: Any, /, min: Any = None, max: Any = None, **options: Any) -> Any:
    low, high = _beyond(backend, min, x), _beyond(backend, max, x)
    if low > 0 or high < 0:
        raise _overflow(backend, "clip", min if low > 0 else max, x)
    return own(x, min=None if low else min, max=None if high else max, **options)


def _full(backend: Any, own: Any, shape: Any, fill_value: Any, **options: Any) -> Any:
    if (dtype := options.get("dtype")) is not None and _beyond(backend, fill_value, dtype):
        raise _overflow(backend, "full", fill_value, dtype)
    return own(shape, fill_value, **options)


def _full_like(backend: Any, own: Any, x: Any, /, fill_value: Any, **options: Any) -> Any:
    like = x if options.get("dtype") is None else options["dtype"]
    if _beyond(backend, fill_value, like):
        raise _overflow(backend, "full_like", fill_value, like)
    return own(x, fill_value, **options)


def _isin(backend: Any, own: Any, x1: Any, x2: Any, /, **options: Any) -> Any:
    absent, dtype = bool(options.get("invert")), backend.dtypes["bool"]
    if _beyond(backend, x2, x1):
        return backend.xp.full_like(x1, absent, dtype=dtype)
    if _beyond(backend, x1, x2):
        return backend.xp.full((), absent, dtype=dtype, device=backend.device(x2))
    return own(x1, x2, **options)


def _searchsorted(backend: Any, own: Any, x1: Any, x2: Any, /, **options: Any) -> Any:
    if side := _beyond(backend, x2, x1):
        dtype = _dtype_name(backend, x1)
        x2 = backend.asarray(integer_range(dtype)[side > 0], dtype, x1)
        options["side"] = "right" if side > 0 else "left"
    return own(x1, x2, **options)


#: The functions in which every library needs the check. They take the backend and its own function first.
_ON_EVERY_BACKEND: dict[str, Callable[..., Any]] = {
    "clip": _clip,
    "full": _full,
    "full_like": _full_like,
    "isin": _isin,
    "searchsorted": _searchsorted,
}


def repairs(backend: Any) -> dict[str, Callable[..., Any]]:
    """Return the functions of a backend's namespace that may wrap a scalar, with the check in front."""
    names = [name for name in backend.wrap_scalars if hasattr(backend.xp, name)]
    checked = {name: _checking(backend, name, getattr(backend.xp, name)) for name in names}
    for name, repair in _ON_EVERY_BACKEND.items():
        if hasattr(backend.xp, name):
            checked[name] = partial(repair, backend, getattr(backend.xp, name))
    return checked
