"""Interpolation."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from numbers import Real
from typing import Any, Literal

from ...backends import Array, array_namespace
from ...dispatch import op
from .adaptive import area_means
from .geometry import each_axis, per_axis
from .taps import cheapest_first, picked, places, tapped

_NEAREST = ("nearest", "nearest-exact")
#: How many elements each filter reaches to either side.
_REACH = {"linear": 1, "bilinear": 1, "trilinear": 1, "cubic": 2, "bicubic": 2, "lanczos": 3}
_MODES = (*_NEAREST, *_REACH, "area")
_RANKS = {"bilinear": 2, "bicubic": 2, "trilinear": 3}
# A scale factor is read as a ratio of integers up to this, so that coordinates are exact in 32 bits.
_FINEST = 1 << 26


def _spacing(factor: float) -> Fraction:
    """Return the distance between new elements, in old ones."""
    exact = Fraction(factor)
    return 1 / exact.limit_denominator(_FINEST) if exact < 1 else (1 / exact).limit_denominator(_FINEST)


def _sizes(old: Sequence[int], size: Any, scale_factor: Any) -> tuple[Sequence[int], list[float]]:
    """Return the new size of each spatial axis, and its scale factor if any were given."""
    if (size is None) == (scale_factor is None):
        raise ValueError("exactly one of size and scale_factor must be given")
    if size is not None:
        return per_axis("size", size, len(old)), []
    given = each_axis("scale_factor", scale_factor, len(old))
    if not all(isinstance(each, Real) for each in given):
        raise TypeError(f"scale_factor must be a real number, got {scale_factor!r}")
    factors = [float(each) for each in given]
    if not all(1 <= n * factor < math.inf for n, factor in zip(old, factors, strict=True)):
        raise ValueError(
            f"scale_factor must be finite and leave an element of {tuple(old)}, got {scale_factor!r}"
        )
    return [math.floor(n * factor) for n, factor in zip(old, factors, strict=True)], factors


def _nearest(x: Any, axis: int, count: int, spacing: Fraction, centred: bool) -> Any:
    step, unit = spacing.numerator, spacing.denominator
    return picked(x, axis, places(x, count, 2 * step, step * centred, 2 * unit)[0])


def _repeated(x: Any, factors: Sequence[int]) -> Any:
    """Repeat each element a whole number of times along each spatial axis, in one pass."""
    xp, pairs = array_namespace(x), list(zip(x.shape[2:], factors, strict=True))
    spaced = x[(slice(None), slice(None), *[slice(None), None] * len(pairs))]
    blocks = xp.broadcast_to(spaced, (*x.shape[:2], *itertools.chain(*pairs)))
    return xp.reshape(xp.astype(blocks, x.dtype), (*x.shape[:2], *map(math.prod, pairs)))


def _filter(gaps: Any, width: int, reach: int, sharpness: float, dtype: Any) -> Any:
    """Return the triangle, or Keys's cubic, at ``gaps / width``. Factors keep the zeros exact."""
    xp = array_namespace(gaps)

    def beyond(root: int) -> Any:
        return xp.astype(gaps - root * width, dtype) / width

    if reach == 1:
        return xp.where(gaps < width, beyond(1) * -1, 0)
    t = beyond(0)
    curve = xp.where(gaps < width, (t * (sharpness + 2) - 1) * t - 1, xp.square(beyond(2)) * sharpness)
    return xp.where(gaps < 2 * width, beyond(1) * curve, 0)


def _lanczos(gaps: Any, width: int, dtype: Any) -> Any:
    """Return ``sinc(t) * sinc(t / 3)`` at ``t = gaps / width``, or 0 from 3 on."""
    xp = array_namespace(gaps)

    def sinc(period: int) -> Any:
        # The angle is reduced in integers, which keeps the zeros exact.
        turns = (gaps + period // 2) // period
        rest = (gaps - turns * period) * (1 - turns % 2 * 2)
        angle, reduced = (xp.astype(each, dtype) * (math.pi / period) for each in (gaps, rest))
        return xp.where(gaps == 0, 1, xp.sin(reduced) / xp.where(gaps == 0, 1, angle))

    return xp.where(gaps < 3 * width, sinc(width) * sinc(3 * width), 0)


def _filtered(
    x: Any, axis: int, count: int, spacing: Fraction, reach: int, corners: bool, smooth: bool
) -> Any:
    xp, size = array_namespace(x), x.shape[axis]
    if corners:
        spacing = Fraction(size - 1, count - 1) if count > 1 else Fraction(0)
    # Lengths are integers, with ``unit`` of them from one old element to the next.
    step, unit = 2 * spacing.numerator, 2 * spacing.denominator
    start = 0 if corners and not smooth else (step - unit) // 2
    width = max(step, unit) if smooth else unit
    taps = -(-2 * reach * width // unit)
    before, rest = places(x, count, step, start - reach * width, unit)
    offsets = xp.iota(x, taps) + 1
    gaps = xp.abs(offsets * unit - (rest[:, None] + reach * width))
    lanczos = reach == _REACH["lanczos"]
    if lanczos:
        weights = _lanczos(gaps, width, x.dtype)
    else:
        weights = _filter(gaps, width, reach, -0.5 if smooth else -0.75, x.dtype)
    if smooth or lanczos:  # What lies beyond the ends is left out, where otherwise the ends are repeated.
        indices = before[:, None] + offsets
        weights = xp.where((indices >= 0) & (indices < size), weights, 0)
        weights = weights / xp.sum(weights, axis=1, keepdims=True)
    return tapped(x, axis, before + 1, weights)


def _check_mode(mode: str, rank: int, align_corners: bool | None, antialias: bool) -> None:
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {', '.join(_MODES)}, got {mode!r}")
    if _RANKS.get(mode, rank) != rank:
        raise ValueError(f"mode {mode!r} is for {_RANKS[mode]} spatial axes, but x has {rank}")
    for name, given in (("align_corners", align_corners is not None), ("antialias", antialias)):
        if given and mode not in _REACH:
            raise ValueError(f"{name} is for the linear, cubic and Lanczos modes, not for {mode!r}")
    if mode == "lanczos" and align_corners and antialias:
        raise ValueError("mode 'lanczos' takes align_corners or antialias, not both")


def _interpolate(
    x: Array,
    size: Any,
    scale_factor: Any,
    mode: str,
    corners: bool | None,
    recompute: bool | None,
    smooth: bool,
) -> Array:
    old = tuple(x.shape)
    if len(old) < 3 or 0 in old[2:]:
        raise ValueError(
            f"x must have a batch, channels and spatial axes that are not empty, but it is {old}"
        )
    _check_mode(mode, len(old) - 2, corners, smooth)
    sizes, factors = _sizes(old[2:], size, scale_factor)
    if recompute and not factors:
        raise ValueError("recompute_scale_factor is for scale_factor, not for size")
    new, result = (*old[:2], *sizes), x
    if mode == "area":
        means: Array = area_means(x, new[2:])
        return means
    ratios = map(Fraction, old[2:], sizes)
    spacings = list(map(_spacing, factors) if factors and not recompute else ratios)
    if mode in _NEAREST and all(
        n * each == m and each.numerator == 1 for n, each, m in zip(sizes, spacings, old[2:], strict=True)
    ):
        repeated: Array = _repeated(x, [each.denominator for each in spacings])
        return repeated
    for axis in cheapest_first(range(2, len(old)), old, new):
        count, spacing = new[axis], spacings[axis - 2]
        if count == old[axis] and (spacing == 1 or corners or smooth or _REACH.get(mode) == 1):
            continue
        if mode in _NEAREST:
            result = _nearest(result, axis, count, spacing, mode == "nearest-exact")
        else:
            result = _filtered(result, axis, count, spacing, _REACH[mode], bool(corners), smooth)
    return array_namespace(x).astype(x, x.dtype) if result is x else result


_moving, _mixing = op("any")(_interpolate), op("floating")(_interpolate)


def interpolate(
    x: Array,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: Literal[
        "nearest", "nearest-exact", "linear", "bilinear", "trilinear", "cubic", "bicubic", "lanczos", "area"
    ] = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Array:
    """Resample the spatial axes to a size, or by a factor.

    Coordinates are exact on axes of any length. A NaN or an infinity reaches only the results that give it a
    weight other than 0.

    Parameters
    ----------
    x : array
        ``(batch, channels, *spatial)``. The nearest modes keep any dtype; the others make floats of integers.
    size : int, or one for each spatial axis
    scale_factor : float, or one for each spatial axis
        In place of ``size``, which is then ``floor(old size * scale_factor)``.
    mode : str
        ``"nearest"`` takes the element under each new one's start, and ``"nearest-exact"`` that under its
        centre. ``"linear"``, ``"cubic"`` and ``"lanczos"`` (three lobes) serve any number of axes;
        ``"bilinear"``, ``"trilinear"`` and ``"bicubic"`` also check that number. ``"area"`` is adaptive
        average pooling.
    align_corners : bool, optional
        For the linear, cubic and Lanczos modes: match the centres of the end elements, not their outer edges.
    recompute_scale_factor : bool, optional
        Space the new elements by the ratio of the sizes, not by ``scale_factor`` itself.
    antialias : bool
        For the same modes: widen the filter when shrinking, so that every element counts. ``"lanczos"``
        does not take it together with ``align_corners``.

    Examples
    --------
    >>> pt.nn.interpolate(np.asarray([[[0.0, 4.0]]]), scale_factor=2, mode="linear")
    array([[[0., 1., 3., 4.]]])
    """
    amounts = [tuple(each) if isinstance(each, (tuple, list)) else each for each in (size, scale_factor)]
    resample = _moving if mode in _NEAREST else _mixing
    return resample(x, amounts[0], amounts[1], mode, align_corners, recompute_scale_factor, antialias)
