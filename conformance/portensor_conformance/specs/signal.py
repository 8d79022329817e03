"""Specs of the windows and the short-time Fourier transform. The references sum its definition."""

import functools
from collections.abc import Callable
from typing import Any

import mpmath
import numpy as np
from hypothesis import strategies as st

import portensor as pt

from .. import strategies as some
from ..spec import Call, Edge, Expected, Refusal, Spec, Typed
from .building import NAN, f32, i32, moderate, ones, sample

Function = Callable[..., Any]
_BATCHES = st.sampled_from([(2,), (), (), (1,), (2, 3), (0,)])
_FRAMES = st.sampled_from([4, 5, 1, 2, 3, 6, 7, 8, 12, 17])
_PADS = {"reflect": "reflect", "constant": "constant", "replicate": "edge", "circular": "wrap"}


def _is_complex(x: Any) -> bool:
    if isinstance(x, np.ndarray):  # The references may hold objects.
        return bool(x.dtype.kind == "c")
    return hasattr(x, "dtype") and bool(pt.array_namespace(x).isdtype(x.dtype, "complex floating"))


# The checks weigh real results, and expect the operands' dtype. So these two present the transforms that way.
@functools.wraps(pt.signal.stft)
def _stft(x: Any, *args: Any, **options: Any) -> Any:
    spectra = pt.signal.stft(x, *args, **options)
    xp = pt.array_namespace(spectra)
    mixed = _is_complex(x) or _is_complex(options.get("window"))
    return spectra if mixed else (xp.real(spectra), xp.imag(spectra))


@functools.wraps(pt.signal.istft)
def _istft(x: Any, *args: Any, **options: Any) -> Any:
    xp = pt.array_namespace(x)
    if not _is_complex(x):
        return pt.signal.istft(xp.astype(x, xp.result_type(x.dtype, xp.complex64)), *args, **options)
    signal = pt.signal.istft(x, *args, **options)
    assert _is_complex(signal) == options.get("return_complex", False)
    return xp.astype(signal, xp.result_type(signal.dtype, xp.complex64))


def _roots(size: int) -> Any:
    """Return the matrix of the Fourier transform."""
    powers = np.asarray([complex(mpmath.expjpi(mpmath.mpf(-2 * k) / size)) for k in range(size)])
    return powers[np.outer(range(size), range(size)) % size]


def _laid(window: Any, width: int | None, size: int) -> Any:
    laid, width = np.zeros(size, float if window is None else window.dtype), width or size
    laid[(size - width) // 2 :][:width] = 1 if window is None else window
    return laid


def _spectra(
    x: Any,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Any = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
) -> Expected | tuple[Expected, Expected]:
    places = np.pad(np.arange(x.shape[-1]) + 1, center * (n_fft // 2), _PADS[pad_mode])  # type: ignore[call-overload]
    padded = np.where(places > 0, x[..., places - 1], 0)
    starts = range(0, len(places) - n_fft + 1, hop_length or max(n_fft // 4, 1))
    frames = np.stack([padded[..., at : at + n_fft] * _laid(window, win_length, n_fft) for at in starts], -1)
    frames = frames / n_fft ** (normalized / 2)
    rows = n_fft if _is_complex(x) or onesided is False else n_fft // 2 + 1
    value, magnitude = _roots(n_fft)[:rows] @ frames, abs(frames).sum(-2, keepdims=True)
    if _is_complex(x):
        return Expected(value, magnitude)
    return Expected(value.real, magnitude), Expected(value.imag, magnitude)


def _signal(
    x: Any,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Any = None,
    center: bool = True,
    normalized: bool = False,
    length: int | None = None,
    return_complex: bool = False,
) -> Expected:
    hop, window = hop_length or max(n_fft // 4, 1), _laid(window, win_length, n_fft)
    if not return_complex:  # The upper frequencies mirror the lower, whether or not they are given.
        x = np.stack(
            [x[..., k, :] if 2 * k <= n_fft else x[..., n_fft - k, :].conj() for k in range(n_fft)], -2
        )
    x = x / n_fft ** (1 - normalized / 2)
    frames, reached = _roots(n_fft).conj() @ x, (x.shape[-1] - 1) * hop + n_fft
    frames, start = frames if return_complex else frames.real, center * (n_fft // 2)
    stop = reached - start if length is None else start + length
    value = np.zeros((*x.shape[:-2], max(reached, stop)), frames.dtype)
    magnitude, cover = np.zeros(value.shape), np.zeros(value.shape[-1])
    for frame in range(x.shape[-1]):
        span = slice(frame * hop, frame * hop + n_fft)
        value[..., span] += frames[..., frame] * (window.conj() if return_complex else window.real)
        magnitude[..., span] += abs(x[..., frame]).sum(-1, keepdims=True) * abs(window)
        cover[span] += abs(window) ** 2
    cover[reached:] = 1
    return Expected((value / cover)[..., start:stop], (magnitude / cover)[..., start:stop])


def _not_half(dtypes: st.SearchStrategy[str]) -> st.SearchStrategy[str]:
    return dtypes.map(lambda name: "float32" if name == "float16" else name)


@st.composite
def _signals(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    size, center, dtypes = draw(_FRAMES), draw(st.booleans()), _not_half(dtypes)
    length = (1 if center else size) + draw(st.sampled_from([9, 0, 1, 4, 30]))
    x = draw(moderate(dtypes, (*draw(_BATCHES), length), finite=True))
    width = draw(st.none() | st.integers(1, size))
    window = draw(moderate(dtypes, (width or size,), finite=True) | st.none())
    return Call(
        x,
        size,
        draw(st.sampled_from([2, None, 1, 3, 9])),
        width,
        window=window,
        center=center,
        pad_mode=draw(st.sampled_from(list(_PADS))),
        normalized=draw(st.booleans()),
        onesided=draw(st.sampled_from([None, False, not (_is_complex(x) or _is_complex(window))])),
    )


@st.composite
def _spectrograms(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    size, center, count = draw(_FRAMES), draw(st.booleans()), draw(st.sampled_from([4, 1, 2, 9, 20]))
    dtype = draw(dtypes.map(lambda name: "complex128" if name in ("float64", "complex128") else "complex64"))
    rows = draw(st.sampled_from([size // 2 + 1, size]))
    x = draw(moderate(st.just(dtype), (*draw(_BATCHES), rows, count), finite=True))
    whole = rows == size and draw(st.booleans())
    # A short window leaves the ends of the signal uncovered, unless they are padding.
    width = draw(st.integers((size + 1) // 2 + (size > 1), size)) if center else size
    hop = draw(st.integers(1, width))
    kept = (count - 1) * hop + size - 2 * center * (size // 2)
    window = draw(some.arrays(st.just(dtype if whole else np.finfo(dtype).dtype.name), (width,)))
    window = np.where(np.isfinite(window) & (abs(window) > 0.1), window, 1)
    return Call(
        x,
        size,
        hop,
        width,
        window=draw(st.sampled_from([window, window, None])),
        center=center,
        normalized=draw(st.booleans()),
        length=draw(st.none() | st.integers(0, kept + (size + 2) * (width == size))),
        return_complex=whole,
    )


def _istft_undoes_stft(run: Function, call: Call) -> tuple[Any, Any]:
    x, size = call.args[:2]

    def both(x: Any, window: Any) -> Any:
        spectra = pt.signal.stft(x, size, window=window, pad_mode=call.kwargs["pad_mode"])
        return pt.signal.istft(spectra, size, window=window, length=x.shape[-1])

    return run(both, x, f32(2 + np.cos(np.arange(size)))), x


def _the_window_divides_out(run: Function, call: Call) -> tuple[Any, Any]:
    doubled = call.kwargs | {"window": 2 * ones(call.args[3])}
    return 2 * run(_istft, *call.args, **doubled), run(_istft, *call.args, **call.kwargs | {"window": None})


def _window(
    op: Function, terms: Callable[..., list[Any]], of_four: list[float], **choices: list[float]
) -> Spec:
    @st.composite
    def calls(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
        dtype = draw(dtypes.map(lambda name: name if name.startswith("float") else None))
        options = {name: draw(st.sampled_from(each)) for name, each in choices.items()}
        length = draw(st.sampled_from([8, 5, 0, 1, 2, 3, 70]))
        return Call(length, draw(st.booleans()), dtype=dtype, like=i32([0]), **options)

    def exact(length: int, periodic: bool = True, *, like: Any, dtype: Any = None, **options: float) -> Typed:
        with mpmath.workprec(160):
            turns = [mpmath.mpf(2 * k) / max(length - (not periodic), 1) for k in range(length)]
            sums = [sum(a * mpmath.cospi(n * t) for n, a in enumerate(terms(**options))) for t in turns]
        value = np.ones(1) if length == 1 else np.asarray(sums, float)
        return Typed(value, dtype or "floating", abs(value) + 1e-20)

    def periodic_is_symmetric_without_its_end(run: Function, call: Call) -> tuple[Any, Any]:
        length, like = call.args[0] + 2, call.kwargs["like"]
        return run(op, length, like=like), run(op, length + 1, False, like=like)[:-1]

    beside = {"like": i32([0])}
    return Spec(
        op,
        "real",
        calls,
        exact,
        ulps=8,
        pace=0.2,
        indices=0,
        decorated=False,
        example=Call(6, like=i32(range(6))),
        laws=[periodic_is_symmetric_without_its_end],
        edges=[Edge(Call(4, **beside), of_four), Edge(Call(1, **beside), [1])],
        refusals=[
            Refusal(Call(-1, **beside), ValueError, "window_length must not be negative"),
            Refusal(Call(4.0, **beside), TypeError, "window_length must be an integer"),
            Refusal(Call(4, dtype="int32", **beside), TypeError, "dtype must be real floating, got int32"),
            *[Refusal(Call(4, **{name: NAN}, **beside), ValueError, f"{name} must be") for name in choices],
        ],
    )


_RAMP = [1, 2, 4, 8]
_OF_RAMP = f32([[3, 6, 12], [-1, -2, -4]])
_SPECTRA = np.ones((3, 2), np.complex64)


def _bad_framings(x: Any) -> list[Refusal]:
    return [
        Refusal(Call(x, 0), ValueError, "n_fft must be at least 1"),
        Refusal(Call(x, 4.0), TypeError, "n_fft must be an integer"),
        Refusal(Call(x, 4, 0), ValueError, "hop_length must be at least 1"),
        Refusal(Call(x, 4, 1, 5), ValueError, "win_length must be from 1 to n_fft, which is 4, got 5"),
        Refusal(Call(x, 4, window=ones(3)), ValueError, r"window is \(3,\), but win_length.* is 4"),
    ]


SPECS = [
    _window(pt.signal.hann_window, lambda: [0.5, -0.5], [0, 0.5, 1, 0.5]),
    _window(
        pt.signal.hamming_window,
        lambda alpha=0.54, beta=0.46: [alpha, -beta],
        [0.08, 0.54, 1, 0.54],
        alpha=[0.54, 1.0],
        beta=[0.46, 0.25],
    ),
    _window(
        pt.signal.blackman_window, lambda: [mpmath.mpf(n) / 100 for n in (42, -50, 8)], [0, 0.34, 1, 0.34]
    ),
    Spec(
        _stft,
        "floating",
        _signals,
        _spectra,
        ulps=4,
        pace=0.2,
        example=Call(sample(4, 11), 5, 2, window=sample(5)),
        laws=[_istft_undoes_stft],
        edges=[
            Edge(Call(np.asarray(_RAMP, "float16"), 2, center=False), (_OF_RAMP, 0 * _OF_RAMP)),
            # A signal shorter than the padding is reflected again and again.
            Edge(Call(f32([1, 3]), 4, 4), (f32([[8], [0], [-4]]), f32([[0], [0], [0]]))),
        ],
        refusals=[
            *_bad_framings(ones(8)),
            Refusal(Call(ones(2, 3), 4, center=False), ValueError, r"\(2, 3\).*too few samples"),
            Refusal(Call(ones(0), 4), ValueError, "too few samples"),
            Refusal(Call(ones(), 1), ValueError, "too few samples"),
            Refusal(Call(ones(8), 4, pad_mode="edge"), ValueError, "pad_mode must be one of .*'edge'"),
            Refusal(Call(_SPECTRA, 2, onesided=True), ValueError, "onesided must not be true"),
        ],
    ),
    Spec(
        _istft,
        "floating",
        _spectrograms,
        _signal,
        ulps=4,
        pace=0.2,
        example=Call(sample(4, 3, 6), 5, 2, window=sample(5)),
        laws=[_the_window_divides_out],
        edges=[
            Edge(Call(_OF_RAMP, 2, center=False), f32(_RAMP)),
            Edge(Call(_OF_RAMP, 2, length=5), f32([2, 4, 8, 0, 0])),
        ],
        refusals=[
            *_bad_framings(_SPECTRA),
            Refusal(Call(_SPECTRA[0], 4), ValueError, r"frequencies, frames.*\(2,\)"),
            Refusal(Call(_SPECTRA[:, :0], 4), ValueError, "a frame or more"),
            Refusal(Call(_SPECTRA, 8), ValueError, r"\(3, 2\), but n_fft=8 .* 5 frequencies"),
            Refusal(Call(_SPECTRA, 4, return_complex=True), ValueError, "x is one-sided"),
            Refusal(Call(_SPECTRA, 4, 3, 2), ValueError, "cannot be inverted, as hop_length is 3"),
            Refusal(Call(_SPECTRA, 4, length=-1), ValueError, "length must not be negative"),
        ],
    ),
]
