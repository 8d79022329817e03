"""Sorting and selecting on Dask."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np

from ..gathering import identity, laid_along, resized
from ..registry import array_namespace
from ..shapes import one_axis
from .chunks import check_known, filled, lazy, meta, on_chunks, whole_axes

# How many chunks' candidates one task of the tree takes.
_FAN_IN = 16


def _sorting(name: str, x: Any, /, *, axis: int = -1, **options: Any) -> Any:
    # array-api-compat gives the result other chunks than the caller's, and fails on unknown sizes.
    x, axis = lazy(x), one_axis(axis, x.shape)
    check_known(x)
    kind = meta(x, x.ndim, x.dtype if name == "sort" else np.intp)
    step = functools.partial(on_chunks, name, 1, axis=axis, **options)
    return da.map_blocks(step, whole_axes(name, x, [axis]), meta=kind, token=name).rechunk(x.chunks)


def _best(values: Any, ids: Any, k: int, axis: int, largest: bool, local: Callable[..., Any]) -> Any:
    best, places = local("top_k", 1, values, min(k, values.shape[axis]), axis, largest)
    return best, array_namespace(best).take_along_axis(ids, places, axis=axis)


def top_k(x: Any, k: int, axis: int, largest: bool, /, local: Callable[..., Any] = on_chunks) -> Any:
    """Take each chunk's best, then the best of those, in a tree. Equal candidates stay in order."""
    values, axes = lazy(x), tuple(range(x.ndim))
    if 0 in (shape := resized(x.shape, axis, k)):
        return filled(values, shape, x.dtype, 0), filled(values, shape, np.intp, 0)
    xp = array_namespace(values)
    ids = laid_along(xp, xp.grid(values, x.shape, np.intp, values.chunks)[axis], axis, x.ndim)
    step = functools.partial(_best, k=k, axis=axis, largest=largest, local=local)
    while True:
        sizes = tuple([min(k, size) for size in values.chunks[axis]])
        chunks = dict(enumerate(values.chunks)) | {axis: sizes}
        options = {"align_arrays": False, "adjust_chunks": chunks, "token": "top_k"}
        pairs = da.blockwise(step, axes, values, axes, ids, axes, meta=values._meta, **options)
        values, ids = (
            da.map_blocks(operator.itemgetter(place), pairs, meta=meta(values, x.ndim, dtype))
            for place, dtype in enumerate((x.dtype, np.intp))
        )
        if len(sizes) == 1:
            return values, ids
        groups = tuple([sum(sizes[start : start + _FAN_IN]) for start in range(0, len(sizes), _FAN_IN)])
        values, ids = values.rechunk({axis: groups}), ids.rechunk({axis: groups})


def _middles(x: Any, axis: int, /) -> Any:
    x = whole_axes("median", lazy(x), [axis])
    chunks = (*x.chunks[:axis], (2,), *x.chunks[axis + 1 :])
    return da.map_blocks(functools.partial(on_chunks, "middles", 1), x, axis, chunks=chunks, meta=x._meta)


def _running(x: Any, name: str, axis: int, /) -> Any:
    def running(chunk: Any, axis: int) -> Any:
        return on_chunks("running", 1, chunk, name, axis)

    x = lazy(x)
    nothing, combine = identity(array_namespace(x), name[:3], x.dtype), functools.partial(on_chunks, name, 2)
    return x if 0 in x.shape else da.reductions.cumreduction(running, combine, nothing, x, axis, x.dtype)


REPAIRS: dict[str, Any] = {
    "argsort": functools.partial(_sorting, "argsort"),
    "middles": _middles,
    "running": _running,
    "sort": functools.partial(_sorting, "sort"),
    "top_k": top_k,
}
