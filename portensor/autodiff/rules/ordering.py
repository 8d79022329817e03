"""Derivatives of the functions that choose elements by their order."""

from typing import Any

from ...backends.gathering import laid_along
from .elementwise import nonzero
from .table import along, composite, define


def _sort(xp: Any, g: Any, x: Any, axis: int = -1, descending: bool = False) -> Any:
    """Equal elements keep their order."""
    order = xp.argsort(x, axis=axis, descending=descending, stable=True)
    return xp.scatter_reduce(g, order, x.shape[axis], axis % x.ndim, "add")


@composite("top_k")
def _top_k(xp: Any, x: Any, k: int, axis: int, largest: bool, /) -> Any:
    _, indices = xp.top_k(xp.stop_gradient(x), k, axis, largest)
    return xp.gather(x, indices, axis), indices


def _middles(xp: Any, g: Any, x: Any, y: Any, axis: int) -> Any:
    """Ties share the cotangent evenly."""
    total: Any = 0
    for key in (along(axis, slice(0, 1)), along(axis, slice(1, 2))):
        chosen = x == y[key]
        count = xp.sum(xp.astype(chosen, g.dtype), axis=axis, keepdims=True)
        total = total + xp.where(chosen, g[key] / nonzero(xp, count), 0)
    return total


def _running(xp: Any, g: Any, x: Any, y: Any, axis: int) -> Any:
    """Each result comes from the latest element that equals it."""
    places = laid_along(xp, xp.positions(x, x.shape[axis]), axis, x.ndim)
    sources = xp.running(xp.where((x == y) | xp.isnan(x), places, 0), "maximum", axis)
    return xp.scatter_reduce(g, sources, x.shape[axis], axis, "add")


define("sort", "x axis descending stable", x=_sort)
define("middles", "x axis", x=_middles)
define("running", "x name axis", x=_running)
