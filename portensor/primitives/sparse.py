"""Two products over a list of entries, in the standard's terms. Each is a derivative of the other.

Both index their dense operands along the first axis, and raise if an index is out of range.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

from ..backends.registry import backend_of
from ..base.indices import laid_along
from ..ir.primitive import Primitive

# About how many elements are gathered at once.
_GATHERED = 1 << 22


def _runs(x: Any, least: int, *vectors: Any) -> Iterator[list[Any]]:
    """Cut vectors into runs, each of which gathers little of ``x``. A lazy gather sees to that itself."""
    count = vectors[0].shape[0]
    step = max(least, _GATHERED // max(1, math.prod(x.shape[1:])), 1)
    if any(backend_of(each).lazy for each in (x, *vectors)) or count <= step:
        yield list(vectors)
        return
    for start in range(0, count, step):
        yield [vector[start : min(start + step, count)] for vector in vectors]


def _slices(xp: Any, x: Any, indices: Any) -> Any:
    return xp.gather(x, xp.check_indices(indices, x.shape[0], False), 0)


def sparse_product(xp: Any, values: Any, x: Any, sources: Any, targets: Any, size: int, /) -> Any:
    """Return ``size`` slices. Each entry adds ``values[i] * x[sources[i]]`` to the slice ``targets[i]``."""

    def part(values: Any, sources: Any, targets: Any) -> Any:
        terms = _slices(xp, x, sources) * laid_along(xp, values, 0, x.ndim)
        return xp.scatter_reduce(terms, xp.check_indices(targets, size, False), size, 0, "add")

    return functools.reduce(xp.add, (part(*run) for run in _runs(x, size, values, sources, targets)))


def sampled_product(xp: Any, a: Any, b: Any, in_a: Any, in_b: Any, /) -> Any:
    """Return ``sum(a[in_a[i]] * b[in_b[i]])`` for each entry."""
    parts = [
        xp.sum(_slices(xp, a, first) * _slices(xp, b, second), axis=tuple(range(1, a.ndim)), dtype=a.dtype)
        for first, second in _runs(a, 1, in_a, in_b)
    ]
    return xp.concat(parts) if len(parts) > 1 else parts[0]


SPARSE_PRODUCT = Primitive(
    "sparse_product",
    "other",
    "values x sources targets; size",
    portable=sparse_product,
    shape=lambda shapes, size: (size, *shapes[1][1:]),
    vjp=[
        lambda xp, g, x, sources, targets: xp.sampled_product(g, x, targets, sources),
        lambda xp, g, values, sources, targets, shape: xp.sparse_product(
            values, g, targets, sources, shape[0]
        ),
    ],
    linear=(0, 1),
)
SAMPLED_PRODUCT = Primitive(
    "sampled_product",
    "other",
    "a b in_a in_b",
    portable=sampled_product,
    shape=lambda shapes: shapes[2],
    vjp=[
        lambda xp, g, b, in_a, in_b, shape: xp.sparse_product(g, b, in_b, in_a, shape[0]),
        lambda xp, g, a, in_a, in_b, shape: xp.sparse_product(g, a, in_a, in_b, shape[0]),
    ],
    linear=(0, 1),
)
