"""What a mask picks, where the mask's values are not known: the whole array, and the mask beside it.

That is enough for ``x[mask] = f(x[mask], y[mask])``, and for reductions such as ``x[mask].mean()``.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...base.dtypes import KIND, integer_range
from ...ir.errors import needs_value
from ...ir.primitive import PRIMITIVES
from ...ir.trace import ground
from ..aliasing import peek
from ..array import TracedArray

_SIZE = "The size of what a boolean index picks"
_REDUCTIONS = {"all": True, "any": False, "max": -math.inf, "min": math.inf, "prod": 1, "sum": 0}
_CHECKED = ("div", "mod", "pow", "remainder")
_ELEMENTWISE = frozenset(("around", "clip", "imag", "nan_to_num", "real", "round", "where"))


def is_unknown_mask(x: Any, key: Any) -> bool:
    """Whether a key is one mask, along an array's first axes, whose values are not known."""
    if type(key) is not TracedArray or key.dtype_name != "bool" or not key.shape:
        return False
    node = getattr(ground(peek(key)), "node", None)
    return node is not None and node.array is None and key.shape == tuple(x.shape[: len(key.shape)])


class Selection:
    """A stand-in for ``values[mask]``."""

    __array_priority__ = 2000

    def __init__(self, values: Any, mask: Any) -> None:
        self.values, self.mask = values, mask
        self.dtype, self.ndim = values.dtype, values.ndim - mask.ndim + 1

    @staticmethod
    def of(x: Any, mask: Any) -> Selection:
        """Return ``x[mask]``, which later writes do not change."""
        xp = mask.__array_namespace__()
        return Selection(xp.astype(x, x.dtype), xp.astype(mask, mask.dtype))

    def _picks_as(self, mask: Any) -> bool:
        copy = mask.__array_namespace__().astype(mask, mask.dtype)
        return bool(ground(peek(copy)).key == ground(peek(self.mask)).key)

    def _spread_mask(self) -> Any:
        return self.mask[(..., *[None] * (self.ndim - 1))]

    def assign(self, target: Any, mask: Any) -> None:
        """Carry out ``target[mask] = self``."""
        if not is_unknown_mask(target, mask) or not self._picks_as(mask) or target.ndim != self.values.ndim:
            raise needs_value(_SIZE)
        xp = mask.__array_namespace__()
        target[...] = xp.where(self._spread_mask(), xp.astype(self.values, target.dtype, copy=False), target)

    def map(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Selection:
        """Apply an elementwise function to selections by this mask, and to operands that broadcast."""

        def whole(x: Any) -> Any:
            if type(x) is Selection and x.ndim == self.ndim and self._picks_as(x.mask):
                # An integer that is not picked must not make a power or a division raise.
                safe = KIND[x.values.dtype_name] not in "iu" or not any(
                    each in getattr(function, "__name__", "") for each in _CHECKED
                )
                return x.values if safe else self.__array_namespace__().where(x._spread_mask(), x.values, 1)
            if type(x) is Selection or type(x) in (list, tuple) or getattr(x, "ndim", 0) >= self.ndim:
                raise needs_value(_SIZE)
            return x

        return Selection(
            function(*map(whole, args), **{name: whole(x) for name, x in kwargs.items()}), self.mask
        )

    def reduce(self, name: str, axis: Any = None, *, native: bool = True, **options: Any) -> Any:
        """Reduce all the elements, or along the first axis. A ``native`` call has its library's defaults."""
        xp, values, torch = (
            self.mask.__array_namespace__(),
            self.values,
            native and self.mask.backend.name == "torch",
        )
        axis, correction = (
            options.pop("dim", axis),
            options.pop("ddof", options.pop("correction", int(torch))),
        )
        if options or axis not in (None, 0) or (torch and axis is not None and name in ("max", "min")):
            raise needs_value(_SIZE)
        axes = None if axis is None else tuple(range(self.mask.ndim))
        if name in ("mean", "var", "std"):
            values = values if KIND[values.dtype_name] in "fc" else values * 1.0
            count = xp.sum(xp.broadcast_to(self._spread_mask(), values.shape), axis=axes)
            count = xp.astype(count, values.real.dtype)
            mean = Selection(values, self.mask).reduce("sum", axis) / count
            if name == "mean":
                return mean
            squares = Selection(abs(values - mean) ** 2, self.mask).reduce("sum", axis)
            variance = squares / xp.maximum(count - correction, count * 0)
            # At 0 the root has a kink, where its derivative is taken to be 0.
            return (
                variance
                if name == "var"
                else xp.sqrt(xp.where(variance == 0, 1.0, variance)) * (variance != 0)
            )
        nothing, kind = _REDUCTIONS[name], KIND[values.dtype_name]
        if name in ("max", "min") and kind in "biu":
            nothing = integer_range(values.dtype_name)[name == "min"]
        values = xp.where(self._spread_mask(), values, bool(nothing) if kind == "b" else nothing)
        if name in ("max", "min"):
            values = xp.checked(values, xp.any(self.mask), f"{name} of an empty selection")
        return getattr(xp, name)(values, axis=axes)

    def call(
        self,
        name: str,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        native: bool = True,
    ) -> Any:
        """Carry out a library's or a namespace's function."""
        name = {"amax": "max", "amin": "min"}.get(name, name)
        if name in (*_REDUCTIONS, "mean", "std", "var") and args[0] is self and len(args) <= 2:
            return self.reduce(name, *args[1:], native=native, **kwargs)
        if (
            isinstance(function, np.ufunc) and not function.signature and "out" not in kwargs
        ) or is_elementwise(name):
            return self.map(function, args, kwargs)
        raise needs_value(_SIZE)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return self.call(
            ufunc.__name__ if method == "__call__" else method,
            getattr(ufunc, method) if method != "__call__" else ufunc,
            args,
            kwargs,
        )

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self.call(function.__name__, function, args, kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = [x for x in args if type(x) is Selection]
        if not found:
            raise needs_value(_SIZE)
        return found[0].call(function.__name__, function, args, kwargs or {})

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        return self.mask.__array_namespace__()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in (*_REDUCTIONS, "mean", "std", "var"):
            return lambda *args, **kwargs: self.reduce(name, *args, **kwargs)
        if name in ("real", "imag"):
            return Selection(getattr(self.values, name), self.mask)
        if name in ("astype", "conj", "copy") or is_elementwise(name):
            method = getattr(self.values, name)
            return lambda *args, **kwargs: self.map(method, args, kwargs)
        raise needs_value(_SIZE)

    def refuse(self, *args: Any, **kwargs: Any) -> Any:
        """Raise the error for anything else."""
        raise needs_value(_SIZE)

    __array__ = __bool__ = __getitem__ = __iter__ = __len__ = __matmul__ = __rmatmul__ = __setitem__ = refuse


def is_elementwise(name: str) -> bool:
    """Whether a function of the namespace, or a library's of that name, works on each element alone."""
    primitive = PRIMITIVES.get(name)
    return name in _ELEMENTWISE or (primitive is not None and primitive.kind == "elementwise")


def _add_operator(name: str, function: Callable[..., Any], reflected: bool = False) -> None:
    def method(self: Selection, *others: Any) -> Selection:
        return self.map(function, (*others, self) if reflected else (self, *others), {})

    setattr(Selection, f"__{name}__", method)


for _name in "add and floordiv lshift mod mul or pow rshift sub truediv xor".split():
    _add_operator(_name, getattr(operator, f"__{_name}__"))
    _add_operator(f"r{_name}", getattr(operator, f"__{_name}__"), True)
for _name in "abs eq ge gt invert le lt ne neg pos".split():
    _add_operator(_name, getattr(operator, _name))
