"""``vector_norm`` and ``matrix_norm`` with no overflow or underflow on the way.

The libraries add up powers of the elements as they are, so the norm of ``[3e30, 4e30]`` is infinite in
float32, and that of ``[300, 400]`` in float16. These divide by the dominant element first.
"""

import math
from collections.abc import Callable
from typing import Any

from ..base.dtypes import HALVES, KIND
from ..base.shapes import some_axes
from ..base.types import Axes

Norm = Callable[..., Any]


def _in_float32(backend: Any, norm: Norm, x: Any, **options: Any) -> Any:
    return backend.xp.astype(norm(backend.astype(x, "float32"), **options), x.dtype)


def _is_safe(backend: Any, result: Any, ord: float) -> bool:
    """Whether the sums of powers behind some norms were far from both ends of the dtype's range."""
    xp = backend.xp
    limit = math.log(float(xp.finfo(result.dtype).max)) * 0.6 / max(abs(ord), 1)
    least, most = (xp.min(result), xp.max(result)) if result.ndim else (result, result)
    return math.exp(-limit) < float(least) and float(most) < math.exp(limit)


def vector_norm(
    backend: Any, own: Norm, x: Any, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2
) -> Any:
    """Return the library's ``own`` norm of scaled vectors, scaled back."""
    xp, dtype = backend.xp, backend.names.get(getattr(x, "dtype", None), "bool")
    options = {"axis": axis, "keepdims": keepdims, "ord": ord}
    if dtype in HALVES:
        return _in_float32(backend, xp.linalg.vector_norm, x, **options)
    if KIND[dtype] not in "fc" or ord in (0, 1, math.inf, -math.inf) or 0 in x.shape:
        return own(x, **options)
    if abs(ord) < 1:
        # Such powers stay in range, where the root of a scaled sum might not. The root magnifies rounding.
        sizes = xp.abs(x) if KIND[dtype] == "c" else x
        return backend.without_warnings(
            lambda: xp.astype(own(xp.widened(sizes), **options), sizes.dtype, copy=False)
        )
    # In the CPU's memory, looking at the result costs less than the passes that scaling takes.
    if backend.executor([x]) == "cpu" and _is_safe(
        backend, result := backend.without_warnings(lambda: own(x, **options)), ord
    ):
        return result
    sizes = xp.abs(x) if KIND[dtype] == "c" else x
    axes = some_axes(axis, x.shape)
    scale = (xp.max if ord > 0 else xp.min)(xp.abs(xp.stop_gradient(sizes)), axis=axes, keepdims=True)
    # Some compilers divide by multiplying with the reciprocal, which must then be a normal number.
    limit = 1 / float(xp.finfo(scale.dtype).smallest_normal)
    scale = xp.where((scale > 0) & (scale < math.inf), scale, 1.0)
    shrink = xp.where(scale > limit, 0.25, xp.ones_like(scale))
    return backend.without_warnings(
        lambda: (
            own(sizes * shrink / (scale * shrink), **options)
            * (scale if keepdims else xp.squeeze(scale, axis=axes))
        )
    )


def matrix_norm(backend: Any, own: Norm, x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    """Take the Frobenius norm as a vector's. The others add no powers."""
    linalg = backend.xp.linalg
    if ord == "fro" and x.ndim > 1 and hasattr(linalg, "vector_norm"):
        return linalg.vector_norm(x, axis=(-2, -1), keepdims=keepdims)
    if backend.names.get(x.dtype) in HALVES:
        return _in_float32(backend, own, x, keepdims=keepdims, ord=ord)
    return own(x, keepdims=keepdims, ord=ord)


REPAIRS = {"matrix_norm": matrix_norm, "vector_norm": vector_norm}
