"""Imports the adapter for a type of array when the first one is met."""

import sys
from typing import Any

import array_api_compat as compat
import numpy as np

from ..base.labelled import refuse_labelled
from ..base.locks import NO_FORK
from ..base.types import name_of
from .base import Backend
from .generic import Generic
from .registry import BY_TYPE, FINDERS

#: The libraries that have no adapter, by the id of their namespace, and the types of their arrays. One such
#: type may have several namespaces.
_generic: dict[int, Backend] = {}
_generic_types: set[type] = set()


def _adapter(x: Any) -> Backend | None:
    """Return the backend for a type of array, if its library has a module here."""
    # Plain import statements, because torch.compile can follow them when it meets the first call.
    if isinstance(x, (np.ndarray, np.generic)):
        from . import numpy

        return numpy.BACKEND
    if compat.is_torch_array(x):
        from . import torch

        return torch.BACKEND
    if compat.is_dask_array(x):
        from .dask import backend

        return backend.BACKEND
    if compat.is_cupy_array(x):
        from . import cupy

        return cupy.BACKEND
    if not hasattr(x, "__array_namespace__"):
        refuse_labelled("an operand", x)
        raise TypeError(f"expected an array, got {type(x).__name__}; convert it with np.asarray or the like")
    if name_of(x.__array_namespace__()) == "jax.numpy":
        from . import jax

        return jax.BACKEND
    if name_of(x.__array_namespace__()) == "mlx.core":
        from . import mlx

        return mlx.BACKEND
    if compat.is_pydata_sparse_array(x):
        from . import pydata_sparse

        return pydata_sparse.BACKEND
    return None


def _load(x: Any) -> Backend | None:
    if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_compiling():
        return _adapter(x)  # torch.compile cannot follow a lock.
    with NO_FORK:
        return _adapter(x)


def _find(x: Any) -> Backend:
    if type(x) not in _generic_types and (backend := _load(x)) is not None:
        BY_TYPE[type(x)] = backend
        return backend
    _generic_types.add(type(x))
    source = x.__array_namespace__()
    return _generic.get(id(source)) or _generic.setdefault(id(source), Generic(name_of(source), source))


FINDERS.append(_find)
