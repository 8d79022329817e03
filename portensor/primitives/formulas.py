"""Small pieces of array code that derivative rules share."""

from typing import Any

from ..base.shapes import resized
from ..base.slicing import span


def is_complex(xp: Any, x: Any) -> bool:
    """Whether an array or a scalar is complex."""
    return bool(xp.isdtype(x.dtype, "complex floating")) if hasattr(x, "dtype") else isinstance(x, complex)


def conj(xp: Any, x: Any) -> Any:
    """Return the conjugate, which for a real array is the array."""
    return xp.conj(x) if is_complex(xp, x) else x


def nonzero(xp: Any, x: Any) -> Any:
    """Return a divisor with 1 in place of 0, for a quotient whose numerator is 0 there too."""
    return xp.where(x == 0, 1, x)


def zeros(xp: Any, shape: Any, like: Any) -> Any:
    """Return zeros with the dtype and the device of ``like``."""
    return xp.zeros(tuple(shape), dtype=like.dtype, device=getattr(like, "device", None))


def fitted(xp: Any, x: Any, axis: int, size: int) -> Any:
    """Cut an axis to ``size``, or extend it with zeros."""
    axis %= x.ndim
    if size <= x.shape[axis]:
        return x if size == x.shape[axis] else x[span(axis, None, size)]
    return xp.concat([x, zeros(xp, resized(x.shape, axis, size - x.shape[axis]), x)], axis=axis)
