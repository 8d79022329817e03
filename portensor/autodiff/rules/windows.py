"""Derivatives of padding, windows and contractions. Each is one of the same primitives."""

from typing import Any

from ...backends import Shape
from ...backends.ordering import span
from ...backends.windowing import Margins
from .table import define


def _inside(g: Any, shape: Shape, margins: Margins) -> Any:
    return g[tuple([slice(before, before + size) for (before, _), size in zip(margins, shape, strict=True)])]


def _windows(xp: Any, g: Any, shape: Shape, axis: int, step: int, dilation: int = 1) -> Any:
    return xp.overlap_add(g, shape[axis], axis, step, dilation)


def _overlap_add(xp: Any, g: Any, shape: Shape, axis: int, step: int, dilation: int) -> Any:
    return xp.windows(g, shape[-1], axis, step, dilation)[span(axis, 0, shape[axis])]


define("padded", "x margins value", x=_inside)
define("windows", "x size axis step dilation", views=True, x=_windows)
define("overlap_add", "x length axis step dilation", x=_overlap_add)
define(
    "contract",
    "a b labels",
    a=lambda xp, g, b, labels: xp.contract(g, b, (labels[2], labels[1], labels[0])),
    b=lambda xp, g, a, labels: xp.contract(a, g, (labels[0], labels[2], labels[1])),
)
