"""Bounds the norm of a whole tree of gradients."""

from __future__ import annotations

import math
from typing import Any, TypeVar

from ...backends import Array, Operand, array_namespace, backend_of
from ...base.dtypes import HALVES
from ...base.scaling import SCALE_LIMIT, rescaled, root
from ...dispatch import ALWAYS, named, op
from .leaves import dtype_of, floating_leaves
from .settings import in_range

Tree = TypeVar("Tree")


def _at_least_float32(x: Any) -> Any:
    xp = array_namespace(x)
    return xp.astype(x, xp.float32) if dtype_of(x) in HALVES else x


# These two are "ordered" so that the decorator leaves their results' dtypes alone.
@op("ordered", fuse_from=ALWAYS)
def _squares(x: Array) -> tuple[Array, ...]:
    """Return the sum of the squares of ``x * scale``, and the scale unless it is sure to be 1."""
    xp = array_namespace(x)
    scaled, scale = rescaled(xp, _at_least_float32(x), tuple(range(x.ndim)))
    total = xp.sum(scaled * scaled)
    return (total,) if scale is None else (total, xp.reshape(scale, ()))


@op("ordered", fuse_from=ALWAYS)
def _shrunk(x: Array, factor: Operand, dtype: str) -> Array:
    return array_namespace(x).astype(x * factor * factor, backend_of(x).dtypes[dtype], copy=False)


@op("real")
def _norm_and_root(squares: Array, scales: Operand | None = None, *, max_norm: float) -> tuple[Array, Array]:
    """Return the norm, and the square root of the factor, since the factor itself can underflow."""
    xp = array_namespace(squares)
    least: Any = 1.0
    if scales is not None:
        scales = xp.where(xp.equal(squares, 0.0), SCALE_LIMIT[xp.finfo(squares.dtype).bits], scales)
        least = xp.min(scales)
        squares = squares * (least / scales) ** 2
    scaled = root(xp, xp.sum(squares))
    norm = scaled / least
    within = xp.less_equal(norm, max_norm)
    bound = min(max_norm, float(xp.finfo(squares.dtype).max))  # An infinity would meet a cotangent of 0.
    factor = math.sqrt(bound) * least**0.5 / xp.sqrt(xp.where(within, 1.0, scaled))
    # With a bound of 0 the result is 0 everywhere, so it has no slope at 0 either.
    return norm, xp.where(within, 1.0 if max_norm else 0.0, factor)


@named
def clip_by_global_norm(gradients: Tree, max_norm: float) -> tuple[Tree, Any]:
    """Scale a tree of arrays so that its norm is at most ``max_norm``, and return it with the norm before.

    The norm is the square root of the sum of all the squares, and nothing overflows on the way to it. A tree
    within the bound keeps its values exactly. If it holds NaN or an infinity, so do the norm and the result.

    Parameters
    ----------
    gradients : arrays nested in lists, tuples, dicts and dataclasses
        Real floating. Each keeps its dtype. The norm is float64 where the device has that.
    max_norm : float
        Not negative. With ``inf``, the norm is only measured.

    Examples
    --------
    >>> pt.optim.clip_by_global_norm({"w": np.asarray([3e300]), "b": np.asarray([4e300])}, 1.0)
    ({'w': array([0.6]), 'b': array([0.8])}, array(5.e+300))
    """
    max_norm = max_norm if max_norm == math.inf else in_range("max_norm", max_norm)
    leaves, structure = floating_leaves("gradients", gradients)
    if not leaves:
        raise ValueError("gradients holds no arrays")
    parts = [_squares(x) for x in leaves.values()]
    xp, scales = array_namespace(*[part[0] for part in parts]), None
    if any(len(part) > 1 for part in parts):
        scales = xp.stack([part[1] if len(part) > 1 else xp.ones_like(part[0]) for part in parts])
    norm, factor = _norm_and_root(xp.stack([part[0] for part in parts]), scales, max_norm=max_norm)
    dtypes = [dtype_of(x) for x in leaves.values()]
    roots = {
        dtype: xp.astype(factor, xp.float64 if dtype == "float64" else xp.float32) for dtype in set(dtypes)
    }
    clipped = [_shrunk(x, roots[dtype], dtype) for x, dtype in zip(leaves.values(), dtypes, strict=True)]
    return structure.unflatten(clipped), norm
