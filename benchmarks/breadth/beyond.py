"""What a formula needs beyond the standard, as each library's users would write it.

A function raises `NotImplementedError` where the library has no short way.
"""

from importlib import import_module
from typing import Any

import array_api_compat as compat
import numpy as np


def library(x: Any) -> str:
    """Return the package of an array: "portensor" for one that is being differentiated."""
    return type(x).__module__.partition(".")[0]


def special(name: str, x: Any) -> Any:
    if library(x) == "portensor":
        return getattr(compat.array_namespace(x), name)(x)
    module = {"torch": "torch", "cupy": "cupyx.scipy.special"}.get(library(x), "scipy.special")
    return getattr(import_module(module), name)(x)


def own(name: str, x: Any, *args: Any, **options: Any) -> Any:
    """Call a function that NumPy and Dask have, and that torch has in the same form or not at all."""
    if library(x) == "portensor":
        raise NotImplementedError
    return getattr(import_module("dask.array" if library(x) == "dask" else library(x)), name)(
        x, *args, **options
    )


def padded(xp: Any, x: Any, rank: int, value: float = 0.0) -> Any:
    """Add one element at each end of the last axes."""
    if library(x) == "torch":
        return import_module("torch.nn.functional").pad(x, (1, 1) * rank, value=value)
    if library(x) != "portensor":
        return own("pad", x, [(0, 0)] * (x.ndim - rank) + [(1, 1)] * rank, constant_values=value)
    for axis in range(x.ndim - rank, x.ndim):
        edge = xp.full_like(x[(*[slice(None)] * axis, slice(1))], value)
        x = xp.concat([edge, x, edge], axis=axis)
    return x


def folded(name: str, into: Any, ids: Any, x: Any) -> Any:
    """Fold the rows of ``x`` into a copy of ``into``, with "add", "maximum" or "minimum"."""
    if library(x) == "torch":
        how = {"add": "sum", "maximum": "amax", "minimum": "amin"}[name]
        return (
            into.index_add(0, ids, x)
            if name == "add"
            else into.scatter_reduce(0, ids[:, None].expand_as(x), x, how)
        )
    if library(x) != "numpy":
        raise NotImplementedError
    into = into.copy()
    getattr(np, name).at(into, ids, x)
    return into


def put(x: Any, ids: Any, values: Any, axis: int) -> Any:
    if library(x) == "torch":
        return x.scatter(axis, ids, values)
    if library(x) != "numpy":
        raise NotImplementedError
    x = x.copy()
    np.put_along_axis(x, ids, values, axis)
    return x


def along(xp: Any, x: Any, ids: Any, axis: int) -> Any:
    if library(x) == "dask":
        raise NotImplementedError
    return xp.take_along_axis(x, ids, axis=axis)


def top(x: Any, k: int, axis: int) -> Any:
    if library(x) == "torch":
        return x.topk(k, axis).values
    if library(x) == "dask":
        return x.topk(k, axis)
    ids = np.take(own("argpartition", x, -k, axis), range(-k, 0), axis)
    return -np.sort(-np.take_along_axis(x, ids, axis), axis)


def running(name: str, x: Any, axis: int) -> Any:
    """Return the running "max" or "min"."""
    if library(x) == "torch":
        return getattr(x, f"cum{name}")(axis).values
    if library(x) != "numpy":
        raise NotImplementedError
    return getattr(np, f"{name}imum").accumulate(x, axis)


def median(x: Any, axis: int) -> Any:
    return x.quantile(0.5, axis) if library(x) == "torch" else own("median", x, axis)
