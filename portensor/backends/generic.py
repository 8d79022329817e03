"""Any library that follows the standard. Nothing here assumes more than the standard's text.

So dtypes and devices have only ``==``, arrays may be immutable or lazy, shapes may not depend on values,
DLPack may be refused, and the ``linalg`` and ``fft`` extensions may be missing.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

import array_api_compat as compat
import numpy as np

from ..base.dtypes import KIND
from ..base.indices import laid_along
from ..base.shapes import resized
from ..base.types import Namespace
from . import assignment, extensions, norms
from .base import Backend
from .workarounds import WORKAROUNDS

#: Methods that give a NumPy array. NumPy defines the first, and ndonnx has the second.
_EXPORTERS = ("__array__", "unwrap_numpy")
_PYTHON_TYPES = {"b": bool, "i": int, "u": int, "f": float, "c": complex}
#: The standard does not fix how a library refuses a call.
_REFUSALS = (AttributeError, BufferError, RuntimeError, TypeError, ValueError)


class _NamesByEquality(Mapping[Any, str]):
    """The name of each dtype, found without a hash."""

    def __init__(self, dtypes: dict[str, Any]) -> None:
        self.dtypes = dtypes

    def __getitem__(self, dtype: Any) -> str:
        if dtype is not None:  # NumPy's float64 equals None.
            for name, candidate in self.dtypes.items():
                if dtype == candidate:
                    return name
        raise KeyError(dtype)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.dtypes.values())

    def __len__(self) -> int:
        return len(self.dtypes)


class Generic(Backend):
    """A library that is known only through the standard."""

    def __init__(self, name: str, source: Any) -> None:
        super().__init__(name, source)
        self.writable = self._can_write()
        with suppress(AttributeError, KeyError):
            capabilities = source.__array_namespace_info__().capabilities()
            self.data_dependent_shapes = bool(capabilities["data-dependent shapes"])
        self.data_dependent_shapes &= hasattr(source, "nonzero")

    def index_dtypes(self) -> Mapping[Any, str]:
        return _NamesByEquality(self.dtypes)

    def _can_write(self) -> bool:
        """Try an assignment. A library with immutable arrays may refuse it, or have no such method."""
        with suppress(*_REFUSALS):
            x = self.source.zeros((2,))
            x[:1] = 1
            return bool(x[0] == 1)
        return False

    def extension(self, name: str) -> Namespace[Any] | None:
        own = super().extension(name) or ModuleType(f"{self.name}.{name}")
        portable = extensions.PORTABLE[name].items()
        added = {key: partial(f, self.xp) for key, f in portable if not hasattr(own, key)}
        scaled = {key: partial(norms.REPAIRS[key], self, added[key]) for key in norms.REPAIRS if key in added}
        return Namespace(own, added | scaled)

    def repairs(self) -> dict[str, Any]:
        workarounds = WORKAROUNDS.get(self.name.partition(".")[0], {}).items()
        return (
            super().repairs() | {"gather": self._gather} | {key: partial(f, self) for key, f in workarounds}
        )

    def default_dtype(self, kind: str, like: Any) -> str:
        with suppress(AttributeError, KeyError):  # Young libraries often lack the inspection API.
            return super().default_dtype(kind, like)
        return self.names[self.source.asarray(0 if kind == "i" else 0.0, device=self.device(like)).dtype]

    def _with_item(self, x: Any, key: Any, value: Any, /) -> Any:
        if self.writable:
            return super()._with_item(x, key, value)
        return assignment.with_item(self.xp, x, key, value)

    def sorting_namespace(self) -> Any:
        if hasattr(self.xp, "argsort") and hasattr(self.xp, "searchsorted"):
            return self.xp

        # cubed and pydata sparse cannot sort. Only indices need to be in order, so NumPy sees to those.
        def through_numpy(function: Any, first: Any, *rest: Any, **options: Any) -> Any:
            found = function(*map(self.to_host, (first, *rest)), **options)
            return self.xp.asarray(found, dtype=first.dtype, device=self.device(first))

        borrowed = {each.__name__: partial(through_numpy, each) for each in (np.argsort, np.searchsorted)}
        return Namespace(self.xp, borrowed)

    def memory(self, x: Any) -> tuple[int, tuple[int, ...]] | None:
        with suppress(*_REFUSALS):
            exported = np.from_dlpack(x, copy=False)
            return exported.ctypes.data, exported.strides
        return None

    def _gather(self, x: Any, indices: Any, axis: int, /) -> Any:
        """Gather with ``take`` alone. Some libraries lack ``take_along_axis``, or its broadcasting."""
        xp = self.xp
        if indices.ndim == 1:
            return xp.take(x, indices, axis=axis)
        shape = tuple([m if n == 1 else n for n, m in zip(x.shape, indices.shape, strict=True)])
        indices = xp.broadcast_to(indices, resized(shape, axis, indices.shape[axis]))
        flat = laid_along(xp, xp.iota(x, 1), 0, x.ndim)
        for each, size in enumerate(x.shape):
            along = indices if each == axis else laid_along(xp, xp.iota(x, size), each, x.ndim)
            flat = flat * size + along
        elements, flat = (xp.reshape(each, (math.prod(each.shape),)) for each in (x, flat))
        return xp.reshape(xp.take(elements, flat, axis=0), indices.shape)

    def arithmetic_dtype(self, name: str) -> str:
        if name not in self.dtypes:
            raise TypeError(f"the result needs {name}, which {self.name} lacks; cast the operands first")
        return super().arithmetic_dtype(name)

    def readable(self, x: Any) -> bool:
        with suppress(*_REFUSALS):
            bool(self.xp.any(x[tuple([slice(min(size, 1)) for size in x.shape])] if x.ndim else x))
            return True
        return False

    def adopt(self, x: Any) -> Any:
        if None in x.shape:
            raise ValueError(f"a {self.name} array of shape {tuple(x.shape)} has sizes that are not known")
        # marray's. Ops divide by counts that they take from shapes, and DLPack drops the mask.
        if compat.is_array_api_obj(mask := getattr(x, "mask", None)) and compat.array_namespace(mask).any(
            mask
        ):
            raise TypeError("masked elements are not supported, as the mask would be lost; fill them first")
        return x

    def snapshot(self, x: Any) -> Any:
        return super().snapshot(x) if self.writable else x

    def to_host(self, x: Any) -> Any:
        with suppress(*_REFUSALS):
            return super().to_host(x)
        for method in _EXPORTERS:
            with suppress(*_REFUSALS):
                if (values := getattr(x, method)()) is not None:
                    return np.asarray(values)
        # The only way that the standard promises is one element at a time.
        name, count = self.dtype_name(x.dtype), math.prod(x.shape)
        flat, read = self.xp.reshape(x, (count,)), _PYTHON_TYPES[KIND[name]]
        return np.asarray([read(flat[index]) for index in range(count)], name).reshape(x.shape)

    def receive(self, x: Any, source: Backend, like: Any) -> Any:
        if source is self:
            return x if self.device(x) == self.device(like) else x.to_device(self.device(like))
        values = source.to_host(x)
        if self.writable and not values.flags.c_contiguous:
            with suppress(*_REFUSALS):
                return self.xp.from_dlpack(values, device=self.device(like))
        # asarray takes any object with the buffer protocol, but need not follow its strides.
        values = np.asarray(values, order="C")
        return self.xp.asarray(values, dtype=self.dtypes[values.dtype.name], device=self.device(like))
