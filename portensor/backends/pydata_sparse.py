"""pydata sparse, which has no dense arrays of its own for indices."""

from functools import partial
from typing import Any

import numpy as np
import sparse

from ..base.shapes import some_axes
from ..base.types import Namespace
from .generic import Generic


def _position(name: str, x: Any, /, *, axis: int | None = None, keepdims: bool = False) -> Any:
    # sparse drops every axis of length 1, not only the one that it reduces.
    axes = some_axes(axis, x.shape)
    shape = [1 if each in axes else size for each, size in enumerate(x.shape) if keepdims or each not in axes]
    return getattr(sparse, name)(x, axis=axis, keepdims=True).reshape(tuple(shape))


def _product(name: str, a: Any, b: Any, /, **options: Any) -> Any:
    # sparse skips zeros, and so loses the NaN of 0 * inf and of 0 * NaN.
    stored = [x.asformat("coo").data if isinstance(x, sparse.SparseArray) else x for x in (a, b)]
    if all(np.isfinite(each).all() for each in stored):
        return getattr(sparse, name)(a, b, **options)
    a, b = (x.todense() if isinstance(x, sparse.SparseArray) else x for x in (a, b))
    return sparse.asarray(np.asarray(getattr(np, name)(a, b, **options)))


_STANDARD = {
    **{name: partial(_position, name) for name in ("argmax", "argmin")},
    **{name: partial(_product, name) for name in ("matmul", "tensordot")},
    "arange": lambda *args, device=None, **options: sparse.asarray(np.arange(*args, **options)),
    "take": lambda x, indices, /, *, axis=None: sparse.take(x, indices.todense(), axis=axis),
}


class Sparse(Generic):
    """The arrays of the ``sparse`` package, in any of its formats."""

    def to_host(self, x: Any) -> Any:
        return np.asarray(x.todense())


BACKEND = Sparse("sparse", Namespace(sparse, _STANDARD))
