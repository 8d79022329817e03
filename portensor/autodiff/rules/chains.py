"""Derivatives of the recurrences over a chain of states. Each is a flow, so they have derivatives in turn."""

from typing import Any

from ...backends.chains import advanced, arrivals, total_of
from .table import Function, define


def _path_sums(xp: Any, g: Any, y: Any, skips: Any) -> Any:
    # Shares that add up to 1 keep the rounding of large logarithms from piling up over time.
    _, terms = arrivals(xp, advanced(xp, y, -float("inf"), later=True), skips)
    scale = xp.reciprocal(total_of(xp, terms))
    return xp.flow(g, *[term * scale for term in terms], True)


def _flowed(xp: Any, g: Any, stay: Any, step: Any, skip: Any, backwards: bool) -> Any:
    return xp.flow(g, stay, step, skip, not backwards)


def _share(move: int) -> Function:
    def pull(xp: Any, g: Any, y: Any, stay: Any, step: Any, skip: Any, backwards: bool) -> Any:
        returned = _flowed(xp, g, stay, step, skip, backwards)
        early, late = (returned, y) if backwards else (y, returned)
        return late * advanced(xp, early, 0.0, later=True)[move]

    return pull


define("path_sums", "scores skips", scores=_path_sums, skips=None)
define("flow", "x stay step skip backwards", x=_flowed, stay=_share(0), step=_share(1), skip=_share(2))
