"""The short-time Fourier transform and its inverse."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from ...backends import Array, Operand, Proxy, array_namespace, backend_of
from ...backends.registry import is_array
from ...base.dtypes import HALVES
from ...base.shapes import integer
from ...base.windows import Window
from ...core.padding import pad
from ...dispatch import NEVER, op

#: torch's names for the ways to pad, and those of `pad`.
_PAD_MODES: dict[str, Any] = {
    "reflect": "reflect",
    "constant": "constant",
    "replicate": "edge",
    "circular": "wrap",
}
#: The least sum of squared windows that a sample may be divided by.
_LEAST_COVER = 1e-11


class _Framing(NamedTuple):
    """The length of a frame, the step from one to the next, and the length of the window in its middle."""

    size: int
    hop: int
    width: int


def _framing(n_fft: int, hop_length: int | None, win_length: int | None, window: Any) -> _Framing:
    size = integer(n_fft, "n_fft")
    hop = max(size // 4, 1) if hop_length is None else integer(hop_length, "hop_length")
    width = size if win_length is None else integer(win_length, "win_length")
    for name, value in (("n_fft", size), ("hop_length", hop)):
        if value < 1:
            raise ValueError(f"{name} must be at least 1, got {value}")
    if not 1 <= width <= size:
        raise ValueError(f"win_length must be from 1 to n_fft, which is {size}, got {width}")
    if window is not None and tuple(window.shape) != (width,):
        raise ValueError(f"window is {tuple(window.shape)}, but win_length, by default n_fft, is {width}")
    return _Framing(size, hop, width)


def _centred(window: Any, like: Any, framing: _Framing) -> Any:
    """Return the window, by default of ones, between the zeros that make it as long as a frame."""
    xp, spare = array_namespace(like, window), framing.size - framing.width
    if window is None:
        window = xp.ones_like(xp.iota(like, framing.width), dtype=like.dtype)
    return xp.padded(window, ((spare // 2, spare - spare // 2),), 0) if spare else window


def _is_complex(x: Any) -> bool:
    return bool(array_namespace(x).isdtype(x.dtype, "complex floating"))


def _transformed(name: str, frames: Any, size: int, normalized: bool) -> Any:
    """Apply one of the Fourier transforms along the last axis."""
    xp = array_namespace(frames)
    transform = getattr(xp.fft, name)
    if 0 not in frames.shape:
        return transform(frames, n=size, norm="ortho" if normalized else "backward")
    # Some libraries refuse an empty batch. One frame of zeros gives the length and the dtype.
    one = transform(xp.sum(frames, axis=tuple(range(frames.ndim - 1))), n=size)
    return xp.broadcast_to(one, (*frames.shape[:-1], one.shape[0]))


def _at_least_single(x: Any) -> Any:
    """Widen half floats, which have no complex dtype."""
    if not (is_array(x) or isinstance(x, Proxy)) or backend_of(x).names.get(x.dtype) not in HALVES:
        return x
    return array_namespace(x).astype(x, backend_of(x).dtypes["float32"])


@op("floating", fuse_from=1 << 12)
def _stft(
    x: Array,
    window: Operand | None = None,
    *,
    n_fft: int,
    hop_length: int | None,
    win_length: int | None,
    center: bool,
    pad_mode: str,
    normalized: bool,
    onesided: bool | None,
) -> Array:
    xp, framing = array_namespace(x), _framing(n_fft, hop_length, win_length, window)
    if pad_mode not in _PAD_MODES:
        raise ValueError(f"pad_mode must be one of {', '.join(_PAD_MODES)}, got {pad_mode!r}")
    if onesided and _is_complex(x):
        raise ValueError("onesided must not be true if x or window is complex")
    margin = framing.size // 2 if center else 0
    if not x.ndim or x.shape[-1] < max(framing.size - 2 * margin, 1):
        raise ValueError(f"x is {tuple(x.shape)}, which has too few samples for a frame of {framing.size}")
    if margin:
        x = pad(x, [(0, 0)] * (x.ndim - 1) + [(margin, margin)], _PAD_MODES[pad_mode])
    frames = xp.windows(x, framing.size, x.ndim - 1, framing.hop) * _centred(window, x, framing)
    halved = not _is_complex(x) if onesided is None else onesided
    if not halved and not _is_complex(x):
        frames = xp.astype(frames, xp.result_type(x.dtype, xp.complex64))
    result: Array = xp.matrix_transpose(
        _transformed("rfft" if halved else "fft", frames, framing.size, normalized)
    )
    return result


def stft(
    x: Array,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Operand | None = None,
    center: bool = True,
    pad_mode: Literal["reflect", "constant", "replicate", "circular"] = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
) -> Array:
    """Take the Fourier transform of each frame of a signal.

    ``r[..., f, t] = sum(window[k] * x[..., t * hop_length + k] * exp(-2j * pi * f * k / n_fft))`` over ``k``.
    The result is complex, and of single precision for half floats.

    Parameters
    ----------
    x : array
        ``(..., samples)``, real or complex.
    n_fft : int
        The length of a frame.
    hop_length : int, optional
        The step from one frame to the next. By default ``n_fft // 4``, and at least 1.
    win_length : int, optional
        The length of the window, which lies in the middle of a frame. By default ``n_fft``.
    window : array, optional
        ``(win_length,)``. By default ones.
    center : bool
        Whether to pad ``n_fft // 2`` samples at both ends, so that frame ``t`` is about ``t * hop_length``.
    pad_mode : {"reflect", "constant", "replicate", "circular"}
    normalized : bool
        Whether to divide by ``sqrt(n_fft)``.
    onesided : bool, optional
        Whether to keep only the first ``n_fft // 2 + 1`` frequencies. By default, if the input is real.

    Examples
    --------
    >>> pt.signal.stft(np.asarray([1.0, 2.0, 4.0, 8.0]), 2, center=False).real
    array([[ 3.,  6., 12.],
           [-1., -2., -4.]])
    """
    result: Array = _stft(
        _at_least_single(x),
        _at_least_single(window),
        n_fft=n_fft,
        hop_length=hop_length,
        win_length=win_length,
        center=center,
        pad_mode=pad_mode,
        normalized=normalized,
        onesided=onesided,
    )
    return result


def _overlapped(frames: Any, hop: int) -> Any:
    """Add up ``(..., frames, size)``, each a hop after the last."""
    xp, (count, size) = array_namespace(frames), frames.shape[-2:]
    return xp.col2im(xp.matrix_transpose(frames), [Window((count - 1) * hop + size, size, hop, 1, 0, 0)])


@op("floating", fuse_from=1 << 12)
def _istft(x: Array, window: Operand, hop: int, normalized: bool, real: bool) -> Array:
    """Invert each frame, and add them up under the window."""
    xp, size = array_namespace(x), window.shape[0]
    spectra = xp.matrix_transpose(x)
    if real:
        frames = _transformed("irfft", spectra[..., : size // 2 + 1], size, normalized) * xp.real(window)
    else:
        frames = _transformed("ifft", spectra, size, normalized) * xp.conj(window)
    result: Array = _overlapped(frames, hop)
    return result


def _cover(window: Any, hop: int, count: int, like: Any, start: int) -> Any:
    """Return the sum of the squared windows of ``count`` frames, at ``like``'s samples from ``start``.

    Between its ends it repeats with each hop. So a few frames give every value, and the check waits for no
    more than the window.
    """
    xp, size, stop = array_namespace(window, like), window.shape[0], start + like.shape[-1]
    few = min(count, -(-size // hop) + 1)
    sums = _overlapped(xp.broadcast_to(xp.real(window * xp.conj(window)), (few, size)), hop)
    needed = sums[start : min(stop, sums.shape[0], max(size + hop, stop - (count - few) * hop))]
    sums = xp.checked(
        sums,
        xp.all(needed >= _LEAST_COVER),
        f"istft: window cannot be inverted, as it gives some sample no weight in any frame at hop_length "
        f"{hop}; take a shorter hop, center=True, or a window that is not 0 at its ends",
    )
    places = xp.iota(like, like.shape[-1]) + start
    return xp.gather(sums, places - xp.clip((places - size) // hop, 0, count - few) * hop, 0)


@op("floating", fuse_from=NEVER)
def istft(
    x: Array,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Operand | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Array:
    """Return the signal whose `stft` is nearest to ``x`` in least squares.

    The frames are inverted, windowed and added up, and each sample is divided by the sum of the squared
    windows over it. Where that is below 1e-11 the sample is lost, which is a ``ValueError`` wherever values
    can be read (on Dask, at compute time).

    Parameters
    ----------
    x : array
        Complex, ``(..., frequencies, frames)``.
    n_fft, hop_length, win_length, window, center, normalized : as they were given to `stft`
    onesided : bool, optional
        Whether ``x`` has ``n_fft // 2 + 1`` frequencies. By default, unless it has ``n_fft``.
    length : int, optional
        How many samples to return. Those that no frame reaches are 0.
    return_complex : bool
        Whether the signal is complex. Only then may the window be, and ``x`` needs every frequency.

    Examples
    --------
    >>> window = pt.signal.hann_window(4)
    >>> spectra = pt.signal.stft(np.asarray([3.0, 1.0, 4.0, 1.0, 5.0]), 4, window=window)
    >>> pt.signal.istft(spectra, 4, window=window, length=5)
    array([3., 1., 4., 1., 5.])
    """
    xp, framing = array_namespace(x), _framing(n_fft, hop_length, win_length, window)
    size, hop, width = framing
    if not _is_complex(x):
        raise TypeError(f"x must be complex, as stft gives it, got {x.dtype}")
    if x.ndim < 2 or not x.shape[-1]:
        raise ValueError(
            f"x must be (..., frequencies, frames), with a frame or more, but is {tuple(x.shape)}"
        )
    halved = x.shape[-2] != size if onesided is None else onesided
    if x.shape[-2] != (wanted := size // 2 + 1 if halved else size):
        raise ValueError(
            f"x is {tuple(x.shape)}, but n_fft={size} and onesided={halved} give {wanted} frequencies"
        )
    if halved and return_complex:
        raise ValueError("return_complex needs every frequency, but x is one-sided")
    if hop > width:
        raise ValueError(f"window cannot be inverted, as hop_length is {hop}, over its length of {width}")
    start, reached = size // 2 if center else 0, (x.shape[-1] - 1) * hop + size
    length = reached - 2 * start if length is None else integer(length, "length")
    if length < 0:
        raise ValueError(f"length must not be negative, got {length}")

    window = _centred(window, x, framing)
    if not return_complex:
        message = "istft: window must be real, unless return_complex is true"
        window = xp.checked(xp.real(window), xp.all(xp.imag(window) == 0), message)
    total = _istft(x, window, hop, normalized, not return_complex)[..., start : min(start + length, reached)]
    signal = total / _cover(window, hop, x.shape[-1], total, start)
    missing = length - signal.shape[-1]
    result: Array = (
        xp.padded(signal, ((0, 0),) * (signal.ndim - 1) + ((0, missing),), 0) if missing else signal
    )
    return result
