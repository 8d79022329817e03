"""What the specs of ``pt.signal`` leave out: peers, long frames, windows that lose samples, and memory."""

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.fft
import scipy.signal
import torch
from numpy.testing import assert_allclose, assert_array_equal
from test_out_of_core import CHUNK_BYTES, VALUES, Source, held_chunks

import portensor as pt
from portensor.transforms import forced

rng = np.random.default_rng(0)


@pytest.mark.parametrize("name", ["hann", "hamming", "blackman"])
def test_windows_are_those_of_scipy_and_torch(name):
    ours, theirs = (getattr(each, f"{name}_window") for each in (pt.signal, torch))
    for periodic in (True, False):
        assert_allclose(ours(401, periodic), scipy.signal.get_window(name, 401, periodic), atol=1e-15)
        torch.testing.assert_close(ours(64, periodic, like=torch.ones(1)), theirs(64, periodic))
    assert_array_equal(ours(401, False), ours(401, False)[::-1])
    for given, wanted in [("float16", "float16"), ("complex64", "float32"), ("int8", "float64")]:
        assert ours(4, like=np.ones(1, given)).dtype == wanted


@pytest.mark.parametrize(
    ("size", "hop", "width", "options"),
    [
        (400, 160, 400, {}),
        (509, 100, 301, {"normalized": True}),
        (64, 16, 63, {"center": False, "onesided": False}),
    ],
)
def test_both_transforms_are_torchs(size, hop, width, options):
    x, window = rng.standard_normal((3, 5000)), pt.signal.hamming_window(width)
    framing = size, hop, width
    spectra = pt.signal.stft(x, *framing, window, **options)
    expected = torch.stft(torch.tensor(x), *framing, torch.tensor(window), return_complex=True, **options)
    assert_allclose(spectra, expected.numpy(), atol=1e-11)
    if options.get("center", True):
        assert_allclose(pt.signal.istft(spectra, *framing, window, length=5000, **options), x, atol=1e-12)
        changed = spectra * rng.random(spectra.shape)  # which are the spectra of no signal
        expected = torch.istft(torch.tensor(changed), *framing, torch.tensor(window), **options)
        assert_allclose(pt.signal.istft(changed, *framing, window, **options), expected.numpy(), atol=1e-12)


@pytest.mark.parametrize(
    ("size", "dtype"),
    [*[(size, "float32") for size in (2, 6, 400, 2002, 8192, 32768)], (30, "float64"), (2048, "float64")],
)
def test_the_native_transform_is_accurate_and_keeps_frames_apart(size, dtype):
    frames = rng.standard_normal((19, size)).astype(dtype)
    frames[3], frames[4, 1] = frames[3] * 1e20, np.nan
    with forced():
        found = pt.signal.stft(frames.ravel(), size, size, center=False).T
        plan = pt.explain(lambda x: pt.signal.stft(x, size, size, center=False), frames.ravel())
    assert ("kernel: fft.rfft" in plan) == (size < 32768)
    assert np.isnan(found[4]).all()
    found, frames = np.delete(found, 4, 0), np.delete(frames, 4, 0).astype(np.longdouble)
    error = abs(found - scipy.fft.rfft(frames)) / np.linalg.norm(frames, axis=1, keepdims=True)
    assert error.max() < 8 * np.finfo(dtype).eps


def test_results_have_the_precision_of_the_signal():
    for given, spectral, real in [("float16", "complex64", "float32"), ("int16", "complex128", "float64")]:
        spectra = pt.signal.stft(np.ones(9, given), 4)
        assert (spectra.dtype, pt.signal.istft(spectra, 4).dtype) == (spectral, real)
    with pytest.raises(TypeError, match=r"^istft: x must be complex"):
        pt.signal.istft(abs(spectra), 4)
    with pytest.raises(ValueError, match=r"^istft: window must be real"):
        pt.signal.istft(spectra, 4, window=np.full(4, 1j))


def test_a_complex_window_round_trips_even_where_its_squares_cancel():
    x, window = rng.standard_normal(20) + 1j, np.asarray([1, 1, 1j, 1j])
    spectra = pt.signal.stft(x, 4, 2, window=window)
    assert_allclose(pt.signal.istft(spectra, 4, 2, window=window, return_complex=True), x)


@pytest.mark.parametrize("make", [np.asarray, torch.tensor, lambda x: da.from_array(x, chunks=5)])
@pytest.mark.parametrize(
    ("window", "hop", "center"),
    [([0, 1, 2, 1], 4, True), ([0, 1, 2, 1], 1, False), ([1, 1, 1, 0], 1, False), ([1, 0, 1, 0], 2, True)],
)
def test_a_window_that_loses_samples_is_refused(make, window, hop, center):
    spectra = make(np.ones((3, 30), complex))
    with pytest.raises(ValueError, match=f"^istft: window cannot be inverted.* hop_length {hop};"):
        pt.compute(pt.signal.istft(spectra, 4, hop, window=window, center=center))


def test_only_the_samples_that_are_returned_need_weight():
    x, window = rng.standard_normal(40), [1, 2, 1, 0]
    spectra = pt.signal.stft(x, 4, 1, window=window, center=False)
    assert_allclose(pt.signal.istft(spectra, 4, 1, window=window, center=False, length=39), x[:39])


@pytest.mark.parametrize("back", [False, True])
def test_a_signal_chunked_in_time_is_read_once_and_never_held(back):
    def job(x):
        window = pt.signal.hann_window(250, dtype="float32")
        spectra = pt.signal.stft(x, 250, 125, window=window)
        return pt.signal.istft(spectra, 250, 125, window=window, length=len(x)) if back else spectra

    source = Source(VALUES.ravel())
    limits = {"portensor.hold": 2 * CHUNK_BYTES, "portensor.chunk-size": CHUNK_BYTES}
    with dask.config.set(limits, scheduler="synchronous"):
        result = job(source.lazy(CHUNK_BYTES // 4))
        assert not source.reads.total()
        assert held_chunks([result]) < 12  # of 48, and of 96 for the spectra
        assert source.passes == 1
        assert_allclose(result.compute(), source.values if back else job(source.values), atol=2e-5)


def test_frames_may_span_many_chunks():
    x = rng.standard_normal(60)
    spectra = pt.signal.stft(da.from_array(x, chunks=4), 21, 5)
    assert_allclose(spectra.compute(), pt.signal.stft(x, 21, 5), atol=1e-13)
    assert_allclose(pt.signal.istft(spectra.rechunk((4, 2)), 21, 5, length=60).compute(), x)
