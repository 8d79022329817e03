"""The CTC recurrences, through time over a chain of states.

Arrays are ``(time, ..., states)``. From one time to the next, a path stays in its state, steps to the next,
or skips one.
"""

import math
from collections.abc import Sequence
from typing import Any

from ..backends.registry import backend_of
from ..base.types import Shape
from ..ir.batching import BatchedCall, moved
from ..ir.indexing_maps import whole_along
from ..ir.primitive import IndexingMap, Primitive, Rule

#: How many states a path can advance by.
MOVES = range(3)


def advanced(xp: Any, x: Any, fill: float, later: bool = False) -> list[Any]:
    """Return ``x`` moved up the chain by each of the moves, and perhaps one time later."""
    margins = ((int(later), 0), *[(0, 0)] * (x.ndim - 1))
    wide, size = xp.padded(x, (*margins[:-1], (MOVES[-1], 0)), fill), x.shape[-1]
    wide = wide[: x.shape[0], ...] if later else wide
    return [wide[..., MOVES[-1] - move : MOVES[-1] - move + size] for move in MOVES]


def arrivals(xp: Any, sources: Sequence[Any], skips: Any) -> tuple[Any, list[Any]]:
    """Return the greatest of the logarithms that reach each state, and their exponentials relative to it."""
    stay, step, skip = sources[0], sources[1], xp.where(skips, sources[2], -math.inf)
    top = xp.stop_gradient(xp.maximum(xp.maximum(stay, step), skip))
    shift = xp.where(top == -math.inf, 0.0, top)
    return top, [xp.exp(each - shift) for each in (stay, step, skip)]


def total_of(xp: Any, terms: Sequence[Any]) -> Any:
    """Add up what `arrivals` gives, but give 1 where nothing arrives."""
    total = terms[0] + terms[1] + terms[2]
    return xp.where(total == 0, 1.0, total)


def _forward(xp: Any, scores: Any, skips: Any, /) -> Any:
    """Return the logarithm of the sum, over the paths to each time and state, of their scores' exponentials.

    Paths are in state 0 before the first time. ``skips`` has one time, and marks where a skip may land.
    """
    first, allowed = scores[0, ...], skips[0, ...]

    def step(before: Any, now: Sequence[Any]) -> tuple[Any, Any]:
        top, terms = arrivals(xp, advanced(xp, before, -math.inf), allowed)
        sums = top + xp.log(total_of(xp, terms)) + now[0]
        return sums, sums

    start = xp.where(xp.iota(first, first.shape[-1]) == 0, xp.zeros_like(first), -math.inf)
    return backend_of(scores).scan(step, start, [scores], False)


def _flow(xp: Any, x: Any, stay: Any, step: Any, skip: Any, backwards: bool, /) -> Any:
    """Return ``y[t, s] = x[t, s] + sum(share[t, s] * y[t - 1, s - move])``, or that map's transpose.

    Each of the moves has its array of shares.
    """

    def onwards(before: Any, now: Sequence[Any]) -> tuple[Any, Any]:
        y = sum(
            [share * each for share, each in zip(now[1:], advanced(xp, before, 0.0), strict=True)], now[0]
        )
        return y, y

    def back(after: Any, now: Sequence[Any]) -> tuple[Any, Any]:
        y, margins = now[0] + after, ((0, 0),) * (after.ndim - 1)
        sent = [xp.padded(now[1 + move] * y, (*margins, (0, move)), 0.0)[..., move:] for move in MOVES]
        return sent[0] + sent[1] + sent[2], y

    body = back if backwards else onwards
    return backend_of(x).scan(body, xp.zeros_like(x[0, ...]), [x, stay, step, skip], backwards)


def _forward_vjp(xp: Any, g: Any, y: Any, skips: Any) -> Any:
    # Shares that add up to 1 keep the rounding of large logarithms from piling up over time.
    _, terms = arrivals(xp, advanced(xp, y, -float("inf"), later=True), skips)
    scale = xp.reciprocal(total_of(xp, terms))
    return xp.ctc_flow(g, *[term * scale for term in terms], True)


def _flow_vjp(xp: Any, g: Any, stay: Any, step: Any, skip: Any, backwards: bool) -> Any:
    return xp.ctc_flow(g, stay, step, skip, not backwards)


def _share_vjp(move: int) -> Rule:
    def vjp(xp: Any, g: Any, y: Any, stay: Any, step: Any, skip: Any, backwards: bool) -> Any:
        returned = _flow_vjp(xp, g, stay, step, skip, backwards)
        early, late = (returned, y) if backwards else (y, returned)
        return late * advanced(xp, early, 0.0, later=True)[move]

    return vjp


def _maps(shapes: Sequence[Shape], result: Shape, *params: Any) -> list[IndexingMap]:
    rank = len(result)
    return [(*whole_along(shape, 0, rank)[:-1], None if shape[-1] == 1 else rank + 1) for shape in shapes]


def _batched(call: BatchedCall, *params: Any) -> Any:
    return moved(call.again([moved(x, 0, 1) for x in call.all_mapped()], *params), 1, 0)


def _recurrence(name: str, signature: str, portable: Rule, *vjp: Rule) -> Primitive:
    """Define a recurrence, which takes its first and last axes whole. Its VJP is a flow."""
    return Primitive(
        name,
        "other",
        signature,
        portable=portable,
        shape=lambda shapes, *params: shapes[0],
        indexing=_maps,
        vjp=vjp,
        batch=_batched,
    )


CTC_FORWARD = _recurrence("ctc_forward", "scores skips", _forward, _forward_vjp)
CTC_FLOW = _recurrence("ctc_flow", "x stay step skip; backwards", _flow, _flow_vjp, *map(_share_vjp, MOVES))
