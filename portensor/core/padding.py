"""Padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from ..backends import Array, Operand, array_namespace
from ..base.shapes import integer, resized
from ..base.slicing import span
from ..dispatch import op

_MODES = ("constant", "reflect", "symmetric", "edge", "wrap")
#: An axis, and how much goes before and after it.
Margin = tuple[int, int, int]


def _margins(pad_width: Any, rank: int) -> list[Margin]:
    def plain(x: Any) -> Any:
        if hasattr(x, "tolist"):
            return x.tolist()
        return [plain(x[place, ...]) for place in range(x.shape[0])] if getattr(x, "shape", None) else x

    def items(x: Any) -> list[Any]:
        x = plain(x)
        return list(map(plain, x)) if isinstance(x, Sequence) and not isinstance(x, str) else [x]

    given = items(pad_width)
    pairs = [items(each) for each in given] if any(isinstance(each, Sequence) for each in given) else [given]
    if (pairs != [[]] or rank) and (len(pairs) not in (1, rank) or any(len(p) not in (1, 2) for p in pairs)):
        raise ValueError(
            f"pad_width must be a number, a pair, or a pair for each of {rank} axes, got {pad_width!r}"
        )
    widths = [[integer(width, "each of pad_width") for width in pair] for pair in pairs]
    if any(width < 0 for pair in widths for width in pair):
        raise ValueError(f"pad_width must not be negative, got {pad_width!r}")
    return [
        (axis, pair[0], pair[-1])
        for axis, pair in enumerate(widths * rank if len(widths) == 1 else widths)
        if any(pair)
    ]


def _border(x: Any, axis: int, start: int, stop: int, mode: str) -> Any:
    """Return the slices that belong at positions ``start`` to ``stop``, all on one side of the axis."""
    xp, size, width = array_namespace(x), x.shape[axis], stop - start
    if mode == "edge" or size == 1:
        end = x[span(axis, 0, 1) if start < 0 else span(axis, size - 1, size)]
        return xp.broadcast_to(end, resized(x.shape, axis, width))
    if mode == "wrap" and width <= size:
        return x[span(axis, start % size, start % size + width)]
    skipped = int(mode == "reflect")
    if mode != "wrap" and width <= size - skipped:
        first = skipped if start < 0 else size - skipped - width
        return xp.flip(x[span(axis, first, first + width)], axis=axis)
    period = size if mode == "wrap" else 2 * (size - skipped)
    phase = (xp.iota(x, width) + start % period) % period
    return xp.gather(x, xp.where(phase < size, phase, period - 1 + skipped - phase), axis)


def _padded(x: Any, margins: Sequence[Margin], mode: str, fill: Any) -> Any:
    """Join the result from slices of ``x`` itself, so that a kernel can write each straight to its place."""
    if not margins:
        return x
    xp, (axis, before, after), rest = array_namespace(x), margins[0], margins[1:]
    size, middle = x.shape[axis], _padded(x, margins[1:], mode, fill)
    pieces = [middle] if size else []
    for start, stop in ((-before, 0), (size, size + after)):
        if start == stop:
            continue
        if mode == "constant":
            border = xp.broadcast_to(fill, resized(middle.shape, axis, stop - start))
        elif len(rest) > 1:  # The number of pieces would triple with each further axis.
            border = _border(middle, axis, start, stop, mode)
        else:
            border = _padded(_border(x, axis, start, stop, mode), rest, mode, fill)
        pieces.insert(0 if start < 0 else len(pieces), border)
    return xp.concat(pieces, axis=axis)


@op("any", fuse_from=1 << 17)
def pad(
    x: Array,
    pad_width: int | Sequence[int] | Sequence[Sequence[int]],
    mode: Literal["constant", "reflect", "symmetric", "edge", "wrap"] = "constant",
    *,
    constant_values: Operand | None = None,
) -> Array:
    """Extend an array's axes, as ``numpy.pad`` does.

    Parameters
    ----------
    x : array
    pad_width : int, pair of ints, or one pair for each axis
        How much to add before and after. It may exceed the size of the axis.
    mode : {"constant", "reflect", "symmetric", "edge", "wrap"}
        ``"reflect"`` mirrors about the end element, which is not repeated, and ``"symmetric"`` repeats it.
    constant_values : scalar, optional
        What ``"constant"`` fills with; by default 0. It takes part in promotion.

    Examples
    --------
    >>> pt.pad(np.asarray([1, 2, 3]), (2, 1), "reflect")
    array([3, 2, 1, 2, 3, 2])
    """
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {', '.join(_MODES)}, got {mode!r}")
    xp, margins, fill = array_namespace(x), _margins(pad_width, x.ndim), constant_values
    if fill is not None and (mode != "constant" or fill.shape):
        raise ValueError(
            f"constant_values must be one scalar, with mode 'constant', but it is {tuple(fill.shape)} "
            f"and mode is {mode!r}"
        )
    if mode != "constant" and any(not x.shape[axis] for axis, _, _ in margins):
        raise ValueError(f"mode {mode!r} cannot extend an empty axis (x is {tuple(x.shape)})")
    if not margins:
        return xp.astype(x, x.dtype)
    if fill is None and mode == "constant":
        fill = xp.astype(xp.iota(x, 1), x.dtype)
    result: Array = _padded(x, margins, mode, fill)
    return result
