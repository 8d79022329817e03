"""pydata sparse, which has no dense arrays of its own for indices."""

from typing import Any

import numpy as np
import sparse

from .generic import Generic
from .types import Namespace

_STANDARD = {
    "arange": lambda *args, device=None, **options: sparse.asarray(np.arange(*args, **options)),
    "take": lambda x, indices, /, *, axis=None: sparse.take(x, indices.todense(), axis=axis),
}


class Sparse(Generic):
    """The arrays of the ``sparse`` package, in any of its formats."""

    def to_host(self, x: Any) -> Any:
        return np.asarray(x.todense())


BACKEND = Sparse("sparse", Namespace(sparse, _STANDARD))
