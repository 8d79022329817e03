"""Repairs for libraries that use the generic backend, by the name of their package."""

from typing import Any

import numpy as np

from ..base.shapes import one_axis
from ..base.slicing import span
from .base import Backend


def _cubed_take(backend: Backend, x: Any, indices: Any, /, *, axis: int | None = None) -> Any:
    # cubed reads a negative axis as 0, and returns x itself whenever the result has the shape of x.
    x, axis = (backend.source.reshape(x, (-1,)), 0) if axis is None else (x, one_axis(axis, x.shape))
    if indices.shape != (x.shape[axis],) or x.shape[axis] < 2:
        return backend.source.take(x, indices, axis=axis)
    one_more = np.append(np.asarray(indices, np.intp), 0)  # cubed would compute them too.
    return backend.source.take(x, one_more, axis=axis)[span(axis, None, -1)]


def _cubed_getitem(backend: Backend, x: Any, key: Any, /) -> Any:
    # Indexing has the second fault of take.
    result = x[key]
    if result.size != x.size:
        return result
    items = [item for item in (key if isinstance(key, tuple) else (key,)) if item is not None]
    for place, item in enumerate(items):
        is_vector = isinstance(item, list) or getattr(item, "ndim", 0) == 1
        if is_vector and (indices := np.asarray(item)).dtype.kind in "iu":
            axis = place - len(items) if any(each is ... for each in items[:place]) else place
            if indices.size == x.shape[axis]:
                return backend.source.reshape(_cubed_take(backend, x, indices, axis=axis), result.shape)
    return result


def _marray_argsort(
    backend: Backend, x: Any, /, *, axis: int = -1, descending: bool = False, stable: bool = True
) -> Any:
    # marray passes descending on to NumPy, which lacks it. Reversed twice, equal values keep their order.
    xp = backend.source
    if not descending:
        return xp.argsort(x, axis=axis, stable=stable)
    order = xp.argsort(xp.flip(x, axis=axis), axis=axis, stable=stable)
    return x.shape[axis] - 1 - xp.flip(order, axis=axis)


def _marray_take(backend: Backend, x: Any, indices: Any, /, *, axis: int | None = None) -> Any:
    # marray writes to the indices, which may be read-only.
    return backend.source.take(x, backend.source.asarray(indices, copy=True), axis=axis)


#: By package and name, functions that take the backend first.
WORKAROUNDS: dict[str, dict[str, Any]] = {
    "cubed": {"getitem": _cubed_getitem, "take": _cubed_take},
    "marray": {"argsort": _marray_argsort, "take": _marray_take},
}
