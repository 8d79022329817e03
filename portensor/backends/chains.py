"""Recurrences through time over a chain of states, in the standard's terms.

Arrays are ``(time, ..., states)``. From one time to the next, a path stays in its state, steps to the next,
or skips one.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

#: From what is carried and one time of each array, to what is carried on and that time of the result.
Turn = Callable[[Any, Sequence[Any]], tuple[Any, Any]]
#: How many states a path can advance by.
MOVES = range(3)


def scan(xp: Any, turn: Turn, carried: Any, arrays: Sequence[Any], backwards: bool) -> Any:
    """Take a turn for each time, and stack the results."""
    order, results = -1 if backwards else 1, []
    for now in list(zip(*map(xp.unstack, arrays), strict=True))[::order]:
        carried, result = turn(carried, now)
        results.append(result)
    return xp.stack(results[::order])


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


def path_sums(xp: Any, scan: Callable[..., Any], scores: Any, skips: Any, /) -> Any:
    """Return the logarithm of the sum, over the paths to each time and state, of their scores' exponentials.

    Paths are in state 0 before the first time. ``skips`` has one time, and marks where a skip may land.
    """
    first, allowed = scores[0, ...], skips[0, ...]

    def turn(before: Any, now: Sequence[Any]) -> tuple[Any, Any]:
        top, terms = arrivals(xp, advanced(xp, before, -math.inf), allowed)
        sums = top + xp.log(total_of(xp, terms)) + now[0]
        return sums, sums

    start = xp.where(xp.positions(first, first.shape[-1]) == 0, xp.zeros_like(first), -math.inf)
    return scan(turn, start, [scores], False)


def flow(
    xp: Any, scan: Callable[..., Any], x: Any, stay: Any, step: Any, skip: Any, backwards: bool, /
) -> Any:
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

    return scan(back if backwards else onwards, xp.zeros_like(x[0, ...]), [x, stay, step, skip], backwards)
