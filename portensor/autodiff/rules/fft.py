"""Derivatives of the Fourier transforms. They are linear, so each pull is a transpose."""

from collections.abc import Sequence
from typing import Any

from ...backends import Shape
from .table import Function, define, resized

_OPPOSITE = {None: "forward", "backward": "forward", "ortho": "ortho", "forward": "backward"}


def _scaled_inside(xp: Any, half: Any, axis: int, length: int, factor: float) -> Any:
    """Scale the frequencies that also stand for their mirror images."""
    k = xp.positions(half, half.shape[axis])
    mirrored = xp.reshape((k > 0) & (2 * k != length), (-1, *[1] * (half.ndim - 1 - axis % half.ndim)))
    return half * xp.astype(xp.astype(mirrored, xp.float32) * (factor - 1) + 1, half.dtype)


def _transposed(xp: Any, name: str, g: Any, sizes: list[int], axes: list[int], norm: str | None) -> Any:
    def transformed(name: str, x: Any, sizes: list[int], norm: str | None) -> Any:
        if len(axes) == 1:  # which can be recorded, and so run in tiles
            return getattr(xp.fft, name)(x, n=sizes[0], axis=axes[0], norm=norm or "backward")
        return getattr(xp.fft, f"{name}n")(x, s=sizes, axes=axes, norm=norm)

    if name in ("irfft", "hfft"):
        lengths = [g.shape[axis] for axis in axes]
        half = transformed("rfft", g, lengths, _OPPOSITE[norm] if name == "irfft" else norm)
        return _scaled_inside(xp, xp.conj(half) if name == "irfft" else half, axes[-1], lengths[-1], 2.0)
    if name == "rfft":  # Only the real part is wanted, which takes half the work.
        halved = _scaled_inside(xp, xp.conj(g), axes[-1], sizes[-1], 0.5)
        return transformed("irfft", halved, sizes, _OPPOSITE[norm])
    return transformed("fft" if name == "fft" else "ifft", g, sizes, norm)


def _many_axes(name: str) -> Function:
    def pull(
        xp: Any,
        g: Any,
        shape: Shape,
        s: Sequence[int | None] | None = None,
        axes: Sequence[int] | None = None,
        norm: str | None = "backward",
    ) -> Any:
        axes = list(range(-len(s or shape), 0) if axes is None else axes)
        given = zip(s or [None] * len(axes), axes, strict=True)
        part = _transposed(xp, name, g, [shape[a] if n in (None, -1) else n for n, a in given], axes, norm)
        for axis in axes:
            part = resized(xp, part, axis, shape[axis])
        return part

    return pull


def _one_axis(name: str) -> Function:
    pull = _many_axes(name)
    return lambda xp, g, shape, n=None, axis=-1, norm="backward": pull(xp, g, shape, [n], [axis], norm)


for _name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    define(f"fft.{_name}", "x n axis norm", x=_one_axis(_name))
for _name in ("fft", "ifft", "rfft", "irfft"):
    define(f"fft.{_name}n", "x s axes norm", x=_many_axes(_name))
define("fft.fftshift", "x axes", x=lambda xp, g, axes=None: xp.fft.ifftshift(g, axes=axes))
define("fft.ifftshift", "x axes", x=lambda xp, g, axes=None: xp.fft.fftshift(g, axes=axes))
