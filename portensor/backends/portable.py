"""Primitives beyond the standard, in its terms, for libraries that have nothing quicker."""

import math
from numbers import Integral
from typing import Any

from .types import Shape

_BASIC = (int, slice, type(None), type(...), Integral)
#: The function that each way of scattering combines duplicates with.
COMBINERS = {"add": "add", "mul": "multiply", "min": "minimum", "max": "maximum"}


def identity(xp: Any, reduce: str, dtype: Any) -> Any:
    """Return the value that a way of combining leaves any other unchanged with."""
    if dtype == xp.bool:
        return reduce in ("mul", "min")
    if reduce in ("add", "mul"):
        return int(reduce == "mul")
    if xp.isdtype(dtype, "integral"):
        return int(xp.iinfo(dtype).max if reduce == "min" else xp.iinfo(dtype).min)
    return math.inf if reduce == "min" else -math.inf


def check_indices(xp: Any, indices: Any, size: int, /) -> Any:
    """Return indices into an axis of ``size``, counted from the front, or raise if one is out of range."""
    low = high = 0
    if 0 not in indices.shape:
        low, high = int(xp.min(indices)), int(xp.max(indices))
        if low < -size or high >= size:
            raise IndexError(
                f"index {low if low < -size else high} is out of range for an axis of size {size}"
            )
    indices = xp.astype(indices, xp.argmax(xp.zeros(1)).dtype, copy=False)
    return xp.where(indices < 0, indices + size, indices) if low < 0 else indices


def is_basic(items: tuple[Any, ...]) -> bool:
    """Whether a key is made of integers, slices, None and an ellipsis."""
    return all(isinstance(item, _BASIC) and type(item) is not bool for item in items)


def spans(items: tuple[Any, ...], shape: Shape) -> list[range]:
    """Return the indices that a basic key takes along each axis."""
    given = [item for item in items if item is not None]
    place = given.index(...) if ... in given else len(given)
    rest = given[place + 1 :]
    given = [*given[:place], *[slice(None)] * (len(shape) - place - len(rest)), *rest]
    if len(given) != len(shape):
        raise IndexError(f"{len(given)} indices are too many for shape {tuple(shape)}")
    taken = [range(size)[item] for item, size in zip(given, shape, strict=True)]
    return [range(each, each + 1) if isinstance(each, int) else each for each in taken]


def as_slice(span: range) -> slice:
    """Return the slice that takes these indices, with bounds that the standard allows."""
    if not span:
        return slice(0)
    stop = span[-1] + (1 if span.step > 0 else -1)
    return slice(span.start, None if stop < 0 else stop, span.step)


def backwards(items: tuple[Any, ...]) -> bool:
    """Whether a key has a negative step."""
    return any(type(item) is slice and item.step is not None and item.step < 0 for item in items)


def forwards(taken: list[range]) -> tuple[tuple[slice, ...], tuple[int, ...]]:
    """Return a key that takes the same indices with no negative step, and the axes that it reverses."""
    flipped = tuple([axis for axis, span in enumerate(taken) if span.step < 0])
    return tuple([as_slice(span[::-1] if span.step < 0 else span) for span in taken]), flipped


def scatter_reduce(xp: Any, values: Any, indices: Any, size: int, axis: int, reduce: str, /) -> Any:
    """Return ``size`` slices along ``axis``, each combining the slices of ``values`` that have its index.

    ``indices`` is 1-D and within ``range(size)``. A slice that gets nothing holds the `identity`. The cost is
    O(n log n), and a NaN spoils one slice only.
    """
    count, device = indices.shape[0], getattr(values, "device", None)
    combine, nothing = getattr(xp, COMBINERS[reduce]), identity(xp, reduce, values.dtype)
    if not count or not size:
        shape = (*values.shape[:axis], size, *values.shape[axis + 1 :])
        return xp.full(shape, nothing, dtype=values.dtype, device=device)
    order = xp.argsort(indices, stable=True)
    ids, runs = xp.take(indices, order), xp.take(xp.moveaxis(values, axis, -1), order, axis=-1)
    step = 1
    while step < count:  # A scan by doubling, which leaves each run's total in its last place.
        later = runs[..., step:]
        joined = xp.where(ids[step:] == ids[:-step], combine(later, runs[..., :-step]), later)
        runs = xp.concat([runs[..., :step], joined], axis=-1)
        step *= 2
    wanted = xp.arange(size, dtype=ids.dtype, device=device)
    ends = xp.clip(xp.searchsorted(ids, wanted, side="right") - 1, min=0)
    filler = xp.asarray(nothing, dtype=values.dtype, device=device)
    return xp.moveaxis(xp.where(xp.take(ids, ends) == wanted, xp.take(runs, ends, axis=-1), filler), -1, axis)
