"""The target for a library that is known only through the standard, and the preflight that it must pass."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

import portensor as pt

from .causes import message_of
from .targets import STANDARD, Target, Unavailable

_NARROWER = {"float64": "float32", "complex128": "complex64", "int64": "int32", "uint64": "uint32"}
_PROBE = [[1.5, 0.0, -2.0], [0.25, 4.0, 8.0]]


class Imported(Target):
    """Any array API namespace, on its default device.

    Making one runs the preflight. It raises ``Unavailable``, with one sentence, for a fault that would fail
    every check.
    """

    fuses = False

    def __init__(self, name: str, xp: Any) -> None:
        self.name, self.xp = name, xp
        if not hasattr(xp, "asarray"):
            raise Unavailable(f"{name} is not an array API namespace: it has no asarray")
        with _preflight("make an array from a list"):
            probe, integers = xp.asarray(_PROBE), xp.asarray([0])
        with _preflight("find an array's namespace"):
            owner = probe.__array_namespace__()
        if owner is not xp:
            raise Unavailable(
                f"{name} makes arrays of {getattr(owner, '__name__', owner)}, so ops would not call it; "
                "use that backend"
            )
        with _preflight("find an array's dtype"):
            self.named = _dtypes(xp)
            self.dtypes = tuple(self.named)
            self.default_float, self.default_integer = self._dtype_name(probe), self._dtype_name(integers)
        with _preflight("read an array back"):
            if (values := self.numpy(probe).tolist()) != _PROBE:
                raise ValueError(f"{_PROBE} came back as {values}")
        self.kind, self.device = type(probe), getattr(probe, "device", None)
        self.takes_numpy, self.writable = self._takes_numpy(), self._writes()

    def _dtype_name(self, x: Any) -> str:
        for name, dtype in self.named.items():
            if x.dtype == dtype:
                return name
        raise TypeError(f"{x.dtype!r} equals none of the namespace's dtypes ({', '.join(self.named)})")

    def _takes_numpy(self) -> bool:
        """Whether ``asarray`` takes NumPy arrays, which is quicker than lists."""
        try:
            x = self.xp.asarray(np.asarray(_PROBE, self.default_float), dtype=self.named[self.default_float])
            return self.is_native(x) and self.numpy(x).tolist() == _PROBE
        except Exception:
            return False

    def _writes(self) -> bool:
        try:
            x = self.xp.asarray([0.0])
            x[...] = self.xp.asarray([1.0])
            return bool(self.numpy(x)[0] == 1)
        except Exception:
            return False

    def _stored_as(self, x: Any) -> str:
        """Fixed cases are written in 64 bits, which a library may lack."""
        name: str = x.dtype.name
        return name if name in self.dtypes else _NARROWER.get(name, name)

    def namespace(self) -> Any:
        return self.xp

    def holds(self, x: Any) -> bool:
        return self._stored_as(x) in self.dtypes

    def array(self, x: Any) -> Any:
        name = self._stored_as(x)
        values, dtype = x.astype(name, order="C"), self.named[name]
        if self.takes_numpy:
            return self.xp.asarray(values, dtype=dtype)
        if not values.size:  # Nested lists lose the axes after an empty one.
            return self.xp.zeros(values.shape, dtype=dtype)
        return self.xp.asarray(values.tolist(), dtype=dtype)

    def awkward(self, x: Any, choose: random.Random, first: bool) -> Any:
        return self.permuted(x, choose)

    def numpy(self, x: Any) -> Any:
        # ndonnx's own way out is much quicker than reading each element.
        return np.array(x.unwrap_numpy() if hasattr(x, "unwrap_numpy") else pt.to_numpy(x))

    def is_native(self, x: Any) -> bool:
        # A library may have several classes of array.
        ours = isinstance(x, self.kind) or (
            hasattr(x, "__array_namespace__") and x.__array_namespace__() is self.xp
        )
        return ours and bool(getattr(x, "device", None) == self.device)


@contextlib.contextmanager
def _preflight(step: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        first_line = message_of(error).partition("\n")[0]
        raise Unavailable(f"the preflight could not {step} ({first_line})") from error


def _dtypes(xp: Any) -> dict[str, Any]:
    """Return the namespace's dtypes by name, less any that its inspection API says the device lacks."""
    named = {name: getattr(xp, name) for name in STANDARD if hasattr(xp, name)}
    try:
        supported = list(xp.__array_namespace_info__().dtypes().values())
    except Exception:  # It may have no inspection API, or part of one.
        return named
    return {name: dtype for name, dtype in named.items() if any(dtype == each for each in supported)} or named
