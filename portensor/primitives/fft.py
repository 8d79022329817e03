"""The Fourier transforms along one axis. They are linear, so each VJP is a transpose."""

from collections.abc import Sequence
from typing import Any

from ..backends.base import Backend
from ..base.shapes import resized
from ..base.types import Shape
from ..ir.batching import shifting
from ..ir.indexing_maps import whole_along
from ..ir.primitive import Primitive, Rule
from .formulas import fitted

#: The scaling that the inverse of a transform has.
OPPOSITE = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


def _scaled_inside(xp: Any, half: Any, axis: int, length: int, factor: float) -> Any:
    """Scale the frequencies that also stand for their mirror images."""
    k = xp.iota(half, half.shape[axis])
    mirrored = xp.reshape((k > 0) & (2 * k != length), (-1, *[1] * (half.ndim - 1 - axis)))
    return half * xp.astype(xp.astype(mirrored, xp.float32) * (factor - 1) + 1, half.dtype)


def _of_real(xp: Any, g: Any, n: int, axis: int, norm: str) -> Any:
    # Only the real part is wanted, which takes half the work.
    return xp.fft.irfft(_scaled_inside(xp, xp.conj(g), axis, n, 0.5), n=n, axis=axis, norm=OPPOSITE[norm])


def _of_half(xp: Any, g: Any, n: int, axis: int, norm: str) -> Any:
    return _scaled_inside(xp, xp.conj(xp.fft.rfft(g, n=n, axis=axis, norm=OPPOSITE[norm])), axis, n, 2.0)


def _transform(name: str, transposed: Rule | None = None) -> Primitive:
    def shape(shapes: Sequence[Shape], n: int, axis: int, norm: str) -> Shape:
        return resized(shapes[0], axis, n // 2 + 1 if name == "rfft" else n)

    def impl(backend: Backend, args: Sequence[Any], dtype: str, n: int, axis: int, norm: str) -> Any:
        return getattr(backend.xp.fft, name)(args[0], n=n, axis=axis, norm=norm)

    def vjp(xp: Any, g: Any, shape: Shape, n: int, axis: int, norm: str) -> Any:
        if transposed is None:  # Its matrix is symmetric.
            return fitted(xp, getattr(xp.fft, name)(g, n=n, axis=axis, norm=norm), axis, shape[axis])
        return fitted(xp, transposed(xp, g, n, axis, norm), axis, shape[axis])

    return Primitive(
        f"fft.{name}",
        "other",
        "x; n axis norm",
        impl,
        shape=shape,
        indexing=lambda shapes, result, n, axis, norm: [whole_along(shapes[0], axis, len(result))],
        vjp=[vjp],
        linear=(0,),
        batch=shifting(1),
    )


FFT, IFFT = _transform("fft"), _transform("ifft")
RFFT, IRFFT = _transform("rfft", _of_real), _transform("irfft", _of_half)
TRANSFORMS = FFT, IFFT, RFFT, IRFFT
