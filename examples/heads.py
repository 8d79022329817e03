"""The layout of multi-head attention."""

from typing import Any

import portensor as pt


def split_heads(x: Any, heads: int) -> Any:
    """(batch, length, width) to (batch, heads, length, width / heads)."""
    xp = pt.array_namespace(x)
    return xp.permute_dims(xp.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def join_heads(x: Any) -> Any:
    xp, (batch, heads, length, size) = pt.array_namespace(x), x.shape
    return xp.reshape(xp.permute_dims(x, (0, 2, 1, 3)), (batch, length, heads * size))
