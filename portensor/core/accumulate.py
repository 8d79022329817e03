"""The weighted term that many ops add to their result."""

from __future__ import annotations

from ..backends import Array, Operand, Weight
from ..base.shapes import check_expands


def weighted(x: Array, weight: Weight) -> Array:
    """Return ``weight * x``."""
    return x if weight == 1 else x * weight


def accumulate(result: Array, c: Operand | None, weight: Weight, weight_name: str) -> Array:
    """Return ``result + weight * c``. A weight of 0 does not read ``c``."""
    if c is None:
        if weight not in (0, 1):
            raise ValueError(f"{weight_name} weights c, but c was not given")
        return result
    check_expands("c", c.shape, result.shape)
    return result if weight == 0 else result + weighted(c, weight)
