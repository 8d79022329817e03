"""Primitives that select by order, in the standard's terms, for libraries that have nothing quicker."""

from typing import Any


def span(axis: int, start: int | None, stop: int | None) -> tuple[Any, ...]:
    """Return the key that takes a range along one axis."""
    return (*[slice(None)] * axis, slice(start, stop), ...)


def top_k(xp: Any, x: Any, k: int, axis: int, largest: bool, sorts_nan: bool = False) -> tuple[Any, Any]:
    """Return the ``k`` best values in order, and their indices. Ties keep their order; NaN ranks highest.

    The standard does not say where NaN sorts. A library that ``sorts_nan`` puts it above everything.
    """
    keys = xp.astype(x, xp.int8) if x.dtype == xp.bool else x
    if sorts_nan or not xp.isdtype(x.dtype, "real floating"):
        order = xp.argsort(keys, axis=axis, descending=largest, stable=True)
    else:
        missing = xp.isnan(x)
        order = xp.argsort(xp.where(missing, 0, x), axis=axis, descending=largest, stable=True)
        flags = xp.gather(xp.astype(missing, xp.int8), order, axis)
        order = xp.gather(order, xp.argsort(flags, axis=axis, descending=largest, stable=True), axis)
    best = xp.astype(order[span(axis, None, k)], order.dtype)  # a copy, which frees the rest
    return xp.gather(x, best, axis), best


def middles(xp: Any, x: Any, axis: int, /) -> Any:
    """Return the lower and the upper middle value, along an axis of size 2. With NaN they are not defined."""
    size, ordered = x.shape[axis], xp.sort(x, axis=axis)
    return xp.concat([ordered[span(axis, n, n + 1)] for n in ((size - 1) // 2, size // 2)], axis=axis)


def running(xp: Any, x: Any, name: str, axis: int, /) -> Any:
    """Return the running ``"maximum"`` or ``"minimum"``, by doubling."""
    x, step = xp.astype(x, x.dtype), 1
    while step < x.shape[axis]:
        later, earlier = x[span(axis, step, None)], x[span(axis, None, -step)]
        x = xp.concat([x[span(axis, None, step)], getattr(xp, name)(later, earlier)], axis=axis)
        step *= 2
    return x
