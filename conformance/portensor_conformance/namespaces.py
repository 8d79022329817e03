"""Backends by name, among them any array API namespace by its import path."""

import functools
import importlib
import random
from typing import Any

import array_api_compat
import numpy as np

import portensor as pt

from .targets import STANDARD, TARGETS, Target, Unavailable

#: The backends that have a target of their own, as the command spells them.
BUILT_IN = tuple(name.replace("-", ":") for name in TARGETS)
_ALIASES = {
    "torch-cuda": "torch:cuda",
    "torch:cpu": "torch",
    "array_api_strict": "strict",
    "dask.array": "dask",
    "jax.numpy": "jax",
    "mlx": "mlx.core",
    "array_api_compat.numpy": "numpy",
    "array_api_compat.torch": "torch",
    "array_api_compat.cupy": "cupy",
    "array_api_compat.dask.array": "dask",
}
_NARROWER = {"float64": "float32", "complex128": "complex64", "int64": "int32", "uint64": "uint32"}


class Imported(Target):
    """A library that is known only through the standard, on its default device."""

    fuses = False

    def __init__(self, xp: Any) -> None:
        self.xp, self.name = xp, xp.__name__
        probe = xp.asarray([0.0])
        owner = array_api_compat.array_namespace(probe)
        if owner is not xp:
            raise Unavailable(
                f"{self.name} makes arrays of {owner.__name__}, so ops would not call it; use that backend"
            )
        self.kind, self.device = type(probe), getattr(probe, "device", None)
        info = xp.__array_namespace_info__()
        self.named = info.dtypes(kind=None)
        self.dtypes = tuple(name for name in STANDARD if name in self.named)
        defaults = info.default_dtypes()
        self.default_float, self.default_integer = (
            next(name for name in self.dtypes if self.named[name] == defaults[kind])
            for kind in ("real floating", "integral")
        )
        self.writable = array_api_compat.is_writeable_array(probe) and hasattr(probe, "__setitem__")

    def _stored_as(self, x: Any) -> str:
        """Fixed cases are written in 64 bits, which a library may lack."""
        name: str = x.dtype.name
        return name if name in self.dtypes else _NARROWER.get(name, name)

    def holds(self, x: Any) -> bool:
        return self._stored_as(x) in self.dtypes

    def array(self, x: Any) -> Any:
        name = self._stored_as(x)
        return self.xp.asarray(x.astype(name, order="C"), dtype=self.named[name])

    def awkward(self, x: Any, choose: random.Random, first: bool) -> Any:
        return self.permuted(x, choose)

    def numpy(self, x: Any) -> Any:
        # ndonnx, as the standard allows, exports nothing through DLPack.
        return np.array(x.unwrap_numpy() if hasattr(x, "unwrap_numpy") else pt.to_numpy(x))

    def is_native(self, x: Any) -> bool:
        return isinstance(x, self.kind) and bool(getattr(x, "device", None) == self.device)


def canonical(name: str) -> str:
    """Return the one spelling of a backend's name that reports and gaps use."""
    return _ALIASES.get(name, name)


@functools.cache
def find_target(name: str) -> Target:
    """Return the target for one of `BUILT_IN` or an import path, or raise ``Unavailable`` with the reason."""
    name = canonical(name)
    if name in BUILT_IN:
        return TARGETS[name.replace(":", "-")]()
    try:
        xp = importlib.import_module(name)
    except (ImportError, TypeError, ValueError) as error:
        raise Unavailable(
            f"{name!r} is none of {', '.join(BUILT_IN)}, and cannot be imported: {error}"
        ) from None
    for needed in ("asarray", "__array_namespace_info__"):
        if not hasattr(xp, needed):
            raise Unavailable(f"{name} is not an array API namespace of 2023.12 or later: it has no {needed}")
    return Imported(xp)
