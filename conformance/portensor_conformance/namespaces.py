"""Backends by name, among them any array API namespace by its import path."""

import functools
import importlib
from typing import Any

from .imported import Imported
from .targets import TARGETS, Target, Unavailable

#: The backends that have a target of their own, as the command spells them.
BUILT_IN = tuple(name.replace("-", ":") for name in TARGETS)
_ALIASES = {
    "torch-cuda": "torch:cuda",
    "torch:cpu": "torch",
    "array_api_strict": "strict",
    "dask.array": "dask",
    "jax.numpy": "jax",
    "mlx": "mlx.core",
    "cubed.array_api": "cubed",
    "array_api_compat.numpy": "numpy",
    "array_api_compat.torch": "torch",
    "array_api_compat.cupy": "cupy",
    "array_api_compat.dask.array": "dask",
}


def canonical(name: str) -> str:
    """Return the one spelling of a backend's name that reports and gaps use."""
    return _ALIASES.get(name, name)


def _resolved(path: str) -> Any:
    """Import a module, or if there is none, take the attribute of that name from its parent."""
    try:
        return importlib.import_module(path)
    except ModuleNotFoundError as error:
        parent, _, name = path.rpartition(".")
        if not parent or not f"{path}.".startswith(f"{error.name}."):  # One of its own imports failed.
            raise
    return getattr(_resolved(parent), name)


@functools.cache
def find_target(name: str) -> Target:
    """Return the target for one of `BUILT_IN` or a dotted path, or raise ``Unavailable`` with the reason."""
    if name != canonical(name):
        return find_target(canonical(name))
    if name in BUILT_IN:
        return TARGETS[name.replace(":", "-")]()
    try:
        xp = _resolved(name)
    except (AttributeError, ImportError, TypeError, ValueError) as error:
        raise Unavailable(
            f"{name!r} is none of {', '.join(BUILT_IN)}, and cannot be imported: {error}"
        ) from None
    return Imported(name, xp)
