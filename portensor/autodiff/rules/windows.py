"""Derivatives of padding, windows and contractions. Each is one of the same primitives."""

from collections.abc import Sequence
from typing import Any

from ...backends import Shape
from ...backends.windowing import Margins, Window, spread_along
from .table import define


def _inside(g: Any, shape: Shape, margins: Margins) -> Any:
    return g[tuple([slice(before, before + size) for (before, _), size in zip(margins, shape, strict=True)])]


def _windows(xp: Any, g: Any, shape: Shape, axis: int, step: int, dilation: int = 1) -> Any:
    if dilation == 1 and g.shape[-1] == step and g.shape[axis] * step == shape[axis]:  # They lie end to end.
        return xp.reshape(xp.moveaxis(g, -1, axis + 1), shape)
    return spread_along(xp, g, shape[axis], axis, step, dilation)


def _overlaid(xp: Any, g: Any, shape: Shape, windows: Sequence[Window]) -> Any:
    taken, places = xp.patches(g, windows), tuple(shape[-len(windows) :])
    return taken if tuple(taken.shape) == tuple(shape) else taken[(..., *map(slice, places))]


define("padded", "x margins value", x=_inside)
define("windows", "x size axis step dilation", views=True, x=_windows)
define("patches", "x windows fill", views=True, x=lambda xp, g, windows: xp.overlaid(g, windows))
define("overlaid", "x windows", x=_overlaid)
define(
    "contract",
    "a b labels",
    a=lambda xp, g, b, labels: xp.contract(g, b, (labels[2], labels[1], labels[0])),
    b=lambda xp, g, a, labels: xp.contract(a, g, (labels[0], labels[2], labels[1])),
)
