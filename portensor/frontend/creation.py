"""NumPy's creation functions, made to give traced arrays inside a transform."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..backends.numpy import BACKEND as NUMPY
from ..backends.registry import RunTimeNumber
from .array import TracedArray
from .scope import SCOPE, SEQUENCES, Invocation, dispatch, is_numbers


def is_traced_here() -> bool:
    """Whether a transform of NumPy or Dask arrays is running."""
    scope = SCOPE.get()
    return scope is not None and scope.backend.name in ("numpy", "dask")


def creator(host: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function that makes a new array."""
    # The standard has these two, so traced values can go into them.
    native = host not in (np.full, np.linspace)

    @functools.wraps(host, updated=())
    def create(*args: Any, **kwargs: Any) -> Any:
        if not is_traced_here():
            return host(*args, **kwargs)
        return dispatch(Invocation(host.__name__, host, args, kwargs, NUMPY, native), True)

    return create


def _dtypes(x: Any, found: set[Any]) -> bool:
    """Collect the dtypes in nested lists, and return whether any value in them is traced."""
    if isinstance(x, SEQUENCES) and not is_numbers(x):
        return any([_dtypes(each, found) for each in x])  # noqa: C419  Every item is visited.
    traced = isinstance(x, (TracedArray, RunTimeNumber))
    found.add(x.dtype if isinstance(x, TracedArray) else np.asarray(x.__class__(0) if traced else x).dtype)
    return traced


def from_values(host: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap ``array`` or ``asarray``."""
    plain = creator(host)

    @functools.wraps(host)
    def create(x: Any, /, dtype: Any = None, *args: Any, **options: Any) -> Any:
        found: set[Any] = set()
        if not is_traced_here():
            return host(x, dtype, *args, **options)
        if not _dtypes(x, found) or args or options.keys() - {"copy"}:
            return plain(x, dtype, *args, **options)
        dtype = np.result_type(*found) if dtype is None else np.dtype(dtype)
        copy = options.get("copy", host is np.array or None)
        return dispatch(
            Invocation("asarray", NUMPY.xp.asarray, (x,), {"dtype": dtype, "copy": copy}, NUMPY), True
        )

    return create
