"""Top-k, cummax and cummin along a chunked axis."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np

from ...backends.dask.chunks import filled, lazy, meta, on_chunks, spans
from ...backends.registry import array_namespace
from ...base.shapes import resized

# How many chunks' candidates one task of the tree takes.
_FAN_IN = 16


def _best(
    values: Any, ids: Any, first: bool, k: int, axis: int, largest: bool, local: Callable[..., Any]
) -> Any:
    best, places = local("top_k", 1, values, min(k, values.shape[axis]), axis, largest)
    if first:
        return best, places + int(ids[0])
    return best, array_namespace(best).take_along_axis(ids, places, axis=axis)


def top_k(x: Any, k: int, axis: int, largest: bool, /, local: Callable[..., Any] = on_chunks) -> Any:
    """Take each chunk's best, then the best of those, in a tree. Equal candidates stay in order."""
    values, axes = lazy(x), tuple(range(x.ndim))
    if 0 in (shape := resized(x.shape, axis, k)):
        return filled(values, shape, x.dtype, 0), filled(values, shape, np.intp, 0)
    ids, first = spans(values.chunks[axis]), True
    step = functools.partial(_best, k=k, axis=axis, largest=largest, local=local)
    while True:
        sizes = tuple([min(k, size) for size in values.chunks[axis]])
        chunks = dict(enumerate(values.chunks)) | {axis: sizes}
        options = {"align_arrays": False, "adjust_chunks": chunks, "token": "top_k"}
        id_axes = (axis,) if first else axes
        pairs = da.blockwise(
            step, axes, values, axes, ids, id_axes, first, None, meta=values._meta, **options
        )
        values, ids = (
            da.map_blocks(operator.itemgetter(place), pairs, meta=meta(values, x.ndim, dtype))
            for place, dtype in enumerate((x.dtype, np.intp))
        )
        if len(sizes) == 1:
            return values, ids
        groups = tuple([sum(sizes[start : start + _FAN_IN]) for start in range(0, len(sizes), _FAN_IN)])
        values, ids, first = values.rechunk({axis: groups}), ids.rechunk({axis: groups}), False


REPAIRS: dict[str, Any] = {"top_k": top_k}
