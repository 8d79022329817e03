"""Python integers that do not fit the dtype of the array beside them. torch and JAX wrap them in silence.

As in NumPy, a comparison is exact, and arithmetic is an ``OverflowError``.
"""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .dtypes import KIND, integer_range

if TYPE_CHECKING:
    from .base import Backend

_COMPARISONS = {
    **{"equal": operator.eq, "greater": operator.gt, "greater_equal": operator.ge},
    **{"not_equal": operator.ne, "less": operator.lt, "less_equal": operator.le},
}
_BITWISE = [f"bitwise_{each}" for each in ("and", "left_shift", "or", "right_shift", "xor")]
_ARITHMETIC = "add floor_divide maximum minimum multiply pow remainder subtract where".split()
#: The functions that take a scalar in the dtype of the other operand.
TAKE_SCALARS = (*_COMPARISONS, *_BITWISE, *_ARITHMETIC)


def _checking(backend: "Backend", name: str, function: Callable[..., Any]) -> Callable[..., Any]:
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


def repairs(backend: "Backend") -> dict[str, Callable[..., Any]]:
    """Return the functions of a backend's namespace that may wrap a scalar, with the check in front."""
    names = [name for name in backend.wrap_scalars if hasattr(backend.xp, name)]
    return {name: _checking(backend, name, getattr(backend.xp, name)) for name in names}
