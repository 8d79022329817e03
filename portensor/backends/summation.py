"""A blocked sum, for libraries that add along an axis one element after another."""

from collections.abc import Callable
from typing import Any

import numpy as np

#: The longest run that is added serially. Its worst error is some dozens of ulp.
BLOCK = 128


def blocked_sum(xp: Any, add_up: Callable[..., Any], x: Any, axes: tuple[int, ...], dtype: Any) -> Any:
    """Sum over ``axes`` as a tree, keeping them. ``add_up`` is the library's own sum."""
    for axis in reversed(axes):
        before = (slice(None),) * axis
        while (length := x.shape[axis]) > BLOCK:
            whole = length - length % BLOCK
            shape = (*x.shape[:axis], whole // BLOCK, BLOCK, *x.shape[axis + 1 :])
            parts = add_up(xp.reshape(x[(*before, slice(whole), ...)], shape), axis=axis + 1, dtype=dtype)
            if whole < length:
                rest = add_up(x[(*before, slice(whole, None), ...)], axis=axis, dtype=dtype, keepdims=True)
                parts = xp.concat([parts, rest], axis=axis)
            x = parts
        x = add_up(x, axis=axis, dtype=dtype, keepdims=True)
    return x


def piles_up(indices: Any, size: int) -> bool:
    """Whether one slice may get so many values that adding them one by one in 32 bits would be inaccurate."""
    if not BLOCK < len(indices) <= BLOCK * size:
        return len(indices) > BLOCK
    if size <= len(indices):
        return bool(np.bincount(np.minimum(np.maximum(indices, 0), size)).max() > BLOCK)
    ordered = np.sort(indices)  # Counting would take memory for each of the slices, which may be far more.
    return bool((ordered[BLOCK:] == ordered[:-BLOCK]).any())
