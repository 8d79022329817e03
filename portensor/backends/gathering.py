"""Primitives that gather and scatter, in the standard's terms, for libraries that have nothing quicker.

Indices along an axis come in two forms. A vector picks whole slices. An array of the operand's rank picks
single elements, as in ``take_along_axis``. Only `check_indices` looks at their range.
"""

import math
from typing import Any

from .types import Shape

#: The function that each way of scattering combines duplicates with.
COMBINERS = {"add": "add", "mul": "multiply", "min": "minimum", "max": "maximum"}


def resized(shape: Shape, axis: int, size: int) -> Shape:
    """Return a shape with another size along one axis."""
    return (*shape[:axis], size, *shape[axis + 1 :])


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
    """Return the slices or the elements of ``x`` at ``indices``."""
    return (xp.take if indices.ndim == 1 else xp.take_along_axis)(x, indices, axis=axis)


def flat_indices(xp: Any, indices: Any, size: int, axis: int) -> Any:
    """Restate indices of single elements as indices into the flattened array."""
    outer, inner = math.prod(indices.shape[:axis]), math.prod(indices.shape[axis + 1 :])
    rows = (
        xp.reshape(indices, (outer, indices.shape[axis], inner))
        + xp.positions(indices, outer)[:, None, None] * size
    )
    return xp.reshape(rows * inner + xp.positions(indices, inner), (-1,))


def _repeat(start: int, stop: int, turn: Any, carried: Any) -> Any:
    for number in range(start, stop):
        carried = turn(number, carried)
    return carried


def scatter_reduce(
    xp: Any, values: Any, indices: Any, size: int, axis: int, reduce: str, /, repeat: Any = _repeat
) -> Any:
    """Return ``size`` slices along ``axis``, each combining the slices of ``values`` that have its index.

    A slice that gets nothing holds the `identity`. The cost is O(n log n), sums are pairwise, and a NaN
    spoils one slice only. ``repeat`` stands in for a ``for`` loop.
    """
    count, device = indices.shape[0], getattr(values, "device", None)
    combine, nothing = getattr(xp, COMBINERS[reduce]), identity(xp, reduce, values.dtype)
    if not count or not size:
        return xp.full(resized(values.shape, axis, size), nothing, dtype=values.dtype, device=device)
    order = xp.argsort(indices, stable=True)
    ids, runs = xp.gather(indices, order, 0), xp.gather(xp.moveaxis(values, axis, -1), order, values.ndim - 1)
    places = xp.positions(ids, count)

    def doubled(step: Any, runs: Any) -> Any:
        back = xp.abs(places - step)
        same = (xp.gather(ids, back, 0) == ids) & (places >= step)
        return xp.where(same, combine(runs, xp.where(same, xp.gather(runs, back, runs.ndim - 1), runs)), runs)

    # A scan by doubling, which leaves each run's total in its last place. Every step has the same shapes, so
    # that JAX compiles them once.
    runs = repeat(0, (count - 1).bit_length(), lambda turn, runs: doubled(1 << turn, runs), runs)
    wanted = xp.positions(ids, size) + xp.zeros_like(ids[:1])  # batched as ids is, or torch.vmap warns
    counts = xp.searchsorted(ids, wanted, side="right")
    ends = xp.where(counts > 0, counts - 1, counts)  # CuPy's clip would wait for the device.
    filler = xp.full((), nothing, dtype=values.dtype, device=device)
    totals = xp.where(xp.gather(ids, ends, 0) == wanted, xp.gather(runs, ends, values.ndim - 1), filler)
    return xp.moveaxis(totals, -1, axis)


def scatter_into(xp: Any, x: Any, indices: Any, values: Any, axis: int, reduce: str, /) -> Any:
    """Return ``x`` with ``values`` combined into it. With ``"set"``, the last duplicate wins."""
    size, count = x.shape[axis], values.shape[axis]
    if 0 in values.shape:
        return xp.astype(x, x.dtype)
    order = xp.positions(values, count)
    if indices.ndim > 1:
        order = laid_along(xp, order, axis, x.ndim) + xp.zeros_like(indices)
    last = xp.scatter_reduce(order, indices, size, axis if indices.ndim > 1 else 0, "max")
    touched = last >= 0
    if reduce == "set":
        new = xp.gather(values, xp.where(touched, last, 0), axis)
    else:
        new = getattr(xp, COMBINERS[reduce])(x, xp.scatter_reduce(values, indices, size, axis, reduce))
    return xp.where(touched if indices.ndim > 1 else laid_along(xp, touched, axis, x.ndim), new, x)
