"""Assignment without a write, in the standard's terms, for libraries whose arrays are immutable."""

import math
from typing import Any

from ..base import slicing
from ..base.indices import laid_along


def _through_slices(xp: Any, x: Any, items: tuple[Any, ...], value: Any) -> Any:
    """Spread the value over the shape of ``x`` one axis at a time, and select it where the key reaches."""
    taken = slicing.spans(items, x.shape)
    if not all(taken):
        return xp.astype(x, x.dtype)
    value = xp.reshape(xp.broadcast_to(value, slicing.sliced_shape(items, x.shape)), tuple(map(len, taken)))
    inside = xp.full((), True, dtype=xp.bool, device=x.device)
    for axis, (indices, size) in enumerate(zip(taken, x.shape, strict=True)):
        if indices != range(size):
            offsets = xp.iota(x, size) - indices.start
            places = offsets // indices.step
            reached = (offsets % indices.step == 0) & (places >= 0) & (places < len(indices))
            value = xp.gather(value, xp.where(reached, places, 0), axis)
            inside = inside & laid_along(xp, reached, axis, x.ndim)
    return xp.where(inside, value, x)


def _through_mask(xp: Any, x: Any, mask: Any, value: Any) -> Any:
    """No shape here depends on the mask's values."""
    if tuple(mask.shape) != tuple(x.shape[: mask.ndim]):
        raise IndexError(
            f"a mask of shape {tuple(mask.shape)} does not fit an array of shape {tuple(x.shape)}"
        )
    rest, count = x.shape[mask.ndim :], math.prod(mask.shape)
    flat, rows = xp.reshape(mask, (count,)), xp.reshape(x, (count, *rest))
    if value.ndim > len(rest) and value.shape[0] != 1:
        ranks = xp.cumulative_sum(xp.astype(flat, xp.iota(x, 0).dtype), include_initial=True)
        message = f"{value.shape[0]} values were assigned through a mask that selects another number"
        ranks = xp.checked(ranks, ranks[-1] == value.shape[0], message)
        value = xp.gather(value, xp.where(flat, ranks[:-1], 0), 0) if value.shape[0] else rows
    return xp.reshape(xp.where(laid_along(xp, flat, 0, rows.ndim), value, rows), x.shape)


def with_item(xp: Any, x: Any, key: Any, value: Any, /) -> Any:
    """Return what ``x`` would be after ``x[key] = value``."""
    items = key if isinstance(key, tuple) else (key,)
    value = xp.asarray(value, dtype=x.dtype, device=x.device)
    if slicing.is_basic(items):
        return _through_slices(xp, x, items, value)
    if len(items) == 1 and hasattr(items[0], "dtype") and items[0].dtype == xp.bool:
        return _through_mask(xp, x, items[0], value)
    size = math.prod(x.shape)
    places = xp.reshape(xp.iota(x, size), x.shape)[key]
    places, value = (
        xp.reshape(each, (math.prod(places.shape),))
        for each in (places, xp.broadcast_to(value, places.shape))
    )
    return xp.reshape(xp.scatter_into(xp.reshape(x, (size,)), places, value, 0, "set"), x.shape)
