"""What gathers and scatters have in common on every library."""

import math
from typing import Any

from .shapes import resized

#: The function that each way of scattering combines duplicates with.
COMBINERS = {"add": "add", "mul": "multiply", "min": "minimum", "max": "maximum"}


def laid_along(xp: Any, vector: Any, axis: int, rank: int) -> Any:
    """Reshape a vector so that it broadcasts along one axis of an array of some rank."""
    return xp.reshape(vector, resized((1,) * rank, axis, vector.shape[0]))


def identity(xp: Any, reduce: str, dtype: Any) -> Any:
    """Return the value that a way of combining leaves any other unchanged with."""
    if dtype == xp.bool:
        return reduce in ("mul", "min")
    if reduce in ("add", "mul"):
        return int(reduce == "mul")
    if xp.isdtype(dtype, "integral"):
        return int(xp.iinfo(dtype).max if reduce == "min" else xp.iinfo(dtype).min)
    return math.inf if reduce == "min" else -math.inf


def check_range(low: int, high: int, size: int, negative: bool) -> None:
    """Raise unless the least and the greatest of some indices are within an axis."""
    if low < -size * negative or high >= size:
        wanted = f"an axis of size {size}" if negative else f"range({size})"
        raise IndexError(f"index {high if high >= size else low} is out of range for {wanted}")


def gather(xp: Any, x: Any, indices: Any, axis: int, /) -> Any:
    """Return the slices of ``x`` at a vector of indices, or its elements at indices of its own rank."""
    return (xp.take if indices.ndim == 1 else xp.take_along_axis)(x, indices, axis=axis)
