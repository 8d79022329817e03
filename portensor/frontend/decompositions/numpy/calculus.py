"""NumPy's differences, integrals, convolutions, interpolation, polynomials and ranges."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ....base.dtypes import INEXACT, KIND
from ....base.shapes import one_axis, resized
from ....base.slicing import span
from ...aliases.common import spread
from ...promotion import cast
from .operands import (
    Array,
    Operand,
    as_dtype,
    common_dtype,
    flat,
    in_dtype,
    inexact,
    operand,
    promoted,
    require,
)
from .table import Family

entry = Family("Calculus, interpolation and polynomials")
#: Up to this length, a convolution is a sum of shifted slices, which one kernel computes.
_STENCIL = 8

entry.aliases("diff", "x", "x, 2, 0", "v, prepend=0, append=s")


@entry("ediff1d", "x", "v, s, u")
def _ediff1d(xp: Any, ary: Array, to_end: Array = None, to_begin: Array = None) -> Any:
    ary = flat(xp, ary)
    pieces = to_begin, ary[1:] - ary[:-1], to_end
    return xp.concat([flat(xp, in_dtype(each, ary.dtype)) for each in pieces if each is not None])


def _slopes(xp: Any, f: Any, spacing: Any, axis: int, order: int) -> Any:
    """Differentiate along one axis, given a step or the coordinates."""
    size = f.shape[axis]
    require(size > order and getattr(spacing, "shape", ()) in ((), (size,)), "sizes")

    def part(x: Any, start: int | None, stop: int | None) -> Any:
        return x[span(axis, start, stop)]

    if not getattr(spacing, "shape", ()):
        chords, inner = (
            xp.diff(f, axis=axis) / spacing,
            (part(f, 2, None) - part(f, None, -2)) / (2 * spacing),
        )
        first = last = 0.5
    else:
        steps = xp.reshape(xp.diff(inexact(spacing)), resized((1,) * f.ndim, axis, size - 1))
        chords = xp.diff(f, axis=axis) / steps
        shares = part(steps, None, -1) / (part(steps, None, -1) + part(steps, 1, None))
        inner = part(chords, None, -1) * (1 - shares) + part(chords, 1, None) * shares
        first, last = part(shares, None, 1), 1 - part(shares, -1, None)
    start, end = part(chords, None, 1), part(chords, -1, None)
    if order == 2:  # the slopes of the parabolas through the three points at each end
        start = start + (start - part(chords, 1, 2)) * first
        end = end + (end - part(chords, -2, -1)) * last
    return xp.concat([cast(each, f.dtype_name) for each in (start, inner, end)], axis=axis)


@entry("gradient", "v", "x, 0.5", "x, s, np.cumsum(p[0]), edge_order=2", "x, [0, 1, 3], axis=0", "x[:2]")
def _gradient(xp: Any, f: Array, *varargs: Operand, axis: Any = None, edge_order: int = 1) -> Any:
    axes = range(f.ndim) if axis is None else [one_axis(each, f.shape) for each in spread([axis])]
    require(edge_order in (1, 2) and f.dtype_name != "bool" and len(set(axes)) == len(axes) > 0, "options")
    spacings = varargs or (1.0,)
    if len(spacings) == 1 and not getattr(spacings[0], "shape", ()):
        spacings *= len(axes)
    found = [_slopes(xp, inexact(f), h, each, edge_order) for h, each in zip(spacings, axes, strict=True)]
    return found[0] if len(found) == 1 else tuple(found)


@entry("trapezoid", "x", "x, u, axis=0", "x, p", "v, dx=s")
def _trapezoid(xp: Any, y: Array, x: Array = None, dx: Operand = 1.0, axis: int = -1) -> Any:
    place = one_axis(axis, y.shape)
    if x is not None:
        dx = (
            xp.diff(x, axis=axis) if x.ndim > 1 else xp.reshape(xp.diff(x), resized((1,) * y.ndim, place, -1))
        )
    return xp.sum(dx * (y[span(place, 1, None)] + y[span(place, None, -1)]) / 2.0, axis=axis)


@entry("unwrap", "x * 5", "x, axis=0, period=1.0")
def _unwrap(xp: Any, p: Array, discont: Any = None, axis: int = -1, *, period: float = 2 * math.pi) -> Any:
    require(p.dtype_name in INEXACT, "integers")
    p, axis, half = inexact(p), one_axis(axis, p.shape), period / 2
    steps = xp.diff(p, axis=axis)
    wrapped = (steps + half) % period - half
    wrapped = xp.where((wrapped == -half) & (steps > 0), half, wrapped)
    jumps = xp.where(xp.abs(steps) < (half if discont is None else discont), 0, wrapped - steps)
    return p + xp.cumulative_sum(xp.stop_gradient(jumps), axis=axis, include_initial=True)


def _correlated(xp: Any, a: Any, v: Any, mode: str) -> Any:
    """Slide the shorter vector ``v`` along ``a``."""
    width = v.size
    require(a.ndim == v.ndim == 1 and width and mode in ("full", "same", "valid"), "shapes or mode")
    margins = {"full": (width - 1, width - 1), "same": (width // 2, (width - 1) // 2), "valid": (0, 0)}[mode]
    a, v = promoted(a, v)
    count = a.size + sum(margins) - width + 1
    if width <= _STENCIL:
        terms = [a * v[tap] for tap in range(width)]
        terms = [xp.padded(each, (margins,), 0) for each in terms] if any(margins) else terms
        first, *rest = (each[tap : tap + count] for tap, each in enumerate(terms))
        return sum(rest, first)
    if any(margins):  # Their zeros would turn an infinity into NaN.
        a, v = xp.padded(a, (margins,), 0), xp.checked(v, xp.isfinite(v), "the shorter vector is not finite")
    lazy = a.backend.lazy or v.backend.lazy  # Dask's windows keep to their chunks, in both directions.
    return xp.matmul(xp.windows(a, width, 0, 1), v) if lazy else xp.sliding_dot(a, v)


@entry("convolve", "v, u", "u, x.ravel(), 'valid'", "v, [1, 2], 'same'", "t.ravel(), x.ravel(), 'same'")
def _convolve(xp: Any, a: Array, v: Array, mode: str = "full") -> Any:
    """If both have over 8 elements, the shorter must be finite, or the mode "valid"."""
    a, v = (x if x.ndim else x[None] for x in ((a, v) if a.size >= v.size else (v, a)))
    return _correlated(xp, a, xp.flip(v), mode)


@entry("correlate", "v, u", "v, z.ravel(), 'same'", "u, v, 'full'")
def _correlate(xp: Any, a: Array, v: Array, mode: str = "valid") -> Any:
    """As for `np.convolve`."""
    v = xp.conj(v) if KIND[v.dtype_name] == "c" else v
    return _correlated(xp, a, v, mode) if a.size >= v.size else xp.flip(_correlated(xp, v, a, mode))


@entry(
    "interp",
    "x, [-1, 0, 0.5, 1], v",
    "n, np.sort(v), p[0], s, 2",
    "0.3, [0, 1, 2], u",
    "x, [0.1, 0.9, 0.4], u, period=1.5",
    "np.floor(x), [-1, 0, 0, 1], z[0]",
)
def _interp(
    ns: Any, x: Array, xp: Array, fp: Array, left: Operand = None, right: Operand = None, period: Any = None
) -> Any:
    require(xp.ndim == 1 and xp.size and xp.shape == fp.shape, "shapes")
    dtype = "complex128" if KIND[fp.dtype_name] == "c" else "float64"
    x, knots, values = in_dtype(x, float), in_dtype(xp, float), cast(fp, dtype)
    if period is not None:
        require(period := abs(period), "a period of 0")
        x, order, left, right = x % period, ns.argsort(knots % period), None, None
        knots, values = ns.take(knots % period, order), ns.take(values, order)
        knots = ns.concat([knots[-1:] - period, knots, knots[:1] + period])
        values = ns.concat([values[-1:], values, values[:1]])
    points, last = flat(ns, x), knots.size - 1
    low = ns.clip(ns.searchsorted(knots, points, side="right") - 1, 0, last)
    high = ns.minimum(low + 1, last)
    start, base, top = ns.take(knots, low), ns.take(values, low), ns.take(values, high)
    width = ns.take(knots, high) - start
    slope = (top - base) / ns.where(width == 0, 1, width)
    offset = ns.clip(points, knots[0], knots[-1]) - start
    y = slope * offset + base
    # An infinite end of an interval gives NaN, where the other end may not.
    other = ns.where((offset == 0) | (base == top), base, slope * (offset - width) + top)
    y = ns.where(ns.isnan(y) & ~ns.isnan(points), other, y)
    y = ns.where(points < knots[0], values[0] if left is None else as_dtype(left, dtype), y)
    y = ns.where(points > knots[-1], values[-1] if right is None else as_dtype(right, dtype), y)
    return ns.reshape(y, x.shape)


@entry("polyval", "u, x", "[1, 2, 3], s", "u, 2.0")
def _polyval(xp: Any, p: Array, x: Array) -> Any:
    total = xp.zeros_like(x)
    for coefficient in p:
        total = total * x + coefficient
    return total


@entry("polyder", "v", "v, 2")
def _polyder(xp: Any, p: Array, m: int = 1) -> Any:
    require(p.ndim == 1 and 0 < m <= p.size, "the order")
    for _ in range(m):
        p = p[:-1] * (p.size - 1 - xp.iota(p, p.size - 1))
    return p


@entry("polyint", "v", "v, 2, [1, 2]", "u, k=s")
def _polyint(xp: Any, p: Array, m: int = 1, k: Array = None) -> Any:
    constants = operand([0.0]) if k is None else flat(xp, k)
    require(p.ndim == 1 and m > 0 and (constants.size == 1 or constants.size >= m), "the order")
    for order in range(m):
        start = order if constants.size > 1 else 0
        p = xp.concat(promoted(p / (p.size - xp.iota(p, p.size)), constants[start : start + 1]))
    return p


def _aligned(xp: Any, *polynomials: Any) -> list[Any]:
    require(all(p.ndim < 2 for p in polynomials), "vectors")
    size = max(p.size for p in polynomials)
    return [xp.padded(flat(xp, p), ((size - p.size, 0),), cast(0, p.dtype_name)) for p in polynomials]


@entry("polyadd", "u, v", "v, s")
def _polyadd(xp: Any, a1: Array, a2: Array) -> Any:
    return xp.add(*_aligned(xp, a1, a2))


@entry("polysub", "u, v", "v, [1, 2]")
def _polysub(xp: Any, a1: Array, a2: Array) -> Any:
    return xp.subtract(*_aligned(xp, a1, a2))


@entry("vander", "v", "v, 3, increasing=True", "v, 1")
def _vander(xp: Any, x: Array, N: Any = None, increasing: bool = False) -> Any:
    count, x = x.size if N is None else N, cast(x, common_dtype(x, np.empty(0, int)))
    require(x.ndim == 1 and count > 0, "sizes")
    powers = [xp.ones_like(x)]
    while len(powers) < count:
        powers.append(powers[-1] * x)
    return xp.stack(powers if increasing else powers[::-1], axis=1)


@entry("polyfit", "np.arange(4), v, 2", "v, x.T, 1, w=p[0]")
def _polyfit(xp: Any, x: Array, y: Array, deg: int, *, w: Array = None) -> Any:
    """Real points. It gives only the coefficients."""
    require(
        x.ndim == 1 and y.ndim in (1, 2) and x.size == len(y) and (w is None or w.shape == x.shape), "shapes"
    )
    rcond = x.size * float(np.finfo(inexact(x).dtype).eps)
    powers, columns = _vander(xp, in_dtype(x, float), deg + 1), xp.reshape(inexact(y), (x.size, -1))
    if w is not None:
        powers, columns = powers * w[:, None], columns * w[:, None]
    scales = xp.linalg.vector_norm(powers, axis=0)
    found = xp.matmul(xp.linalg.pinv(powers / scales, rtol=rcond), columns) / scales[:, None]
    return xp.reshape(found, (deg + 1, *y.shape[1:]))


@entry("linspace", "s, 2, 5", "0, v, 3, False, True, axis=-1", "s, 1, 1")
def _linspace(
    xp: Any,
    start: Operand,
    stop: Operand,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    start, stop = map(inexact, promoted(start, stop))
    intervals = num - bool(endpoint)
    require(num > 0 and (intervals or not retstep), "no step")
    step = (stop - start) / max(intervals, 1)
    places = cast(xp.iota(step, num), np.finfo(step.dtype).dtype.name)[(..., *[None] * step.ndim)]
    y = places * step + start
    y = xp.moveaxis(xp.where(places == intervals, stop, y) if endpoint and intervals else y, 0, axis)
    y = in_dtype(xp.floor(y) if dtype is not None and np.dtype(dtype).kind in "iu" else y, dtype, "unsafe")
    return (y, step) if retstep else y


@entry("logspace", "s, 2, 5", "0, v, 3, base=2.0")
def _logspace(
    xp: Any, start: Operand, stop: Operand, num: int = 50, endpoint: bool = True, base: float = 10.0
) -> Any:
    require(type(base) in (int, float), "an array of bases")
    return xp.pow(base, _linspace(xp, start, stop, num, endpoint))


@entry("geomspace", "p[0], 9, 4", "-1, -p[0, 0], 3, False")
def _geomspace(xp: Any, start: Array, stop: Array, num: int = 50, endpoint: bool = True) -> Any:
    """Real ends."""
    start, stop = in_dtype(start, float), in_dtype(stop, float)
    ratio = xp.checked(stop, (start != 0) & (stop != 0), "Geometric sequence cannot include zero") / start
    y = start * xp.exp(_linspace(xp, 0.0, xp.log(ratio), num, endpoint))
    places = xp.iota(y, num)[(..., *[None] * ratio.ndim)]
    return xp.where(places == 0, start, xp.where(places == num - 1, stop, y) if endpoint else y)
