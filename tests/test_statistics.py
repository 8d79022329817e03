"""Quantiles, histograms, covariances and rolling windows at sizes beyond the conformance suite's."""

import dask
import dask.array as da
import numpy as np
import pytest
import torch
import xarray
from live_bytes import counting, drain, stored
from numpy.testing import assert_allclose, assert_array_equal
from test_out_of_core import CHUNK_BYTES, CHUNKS, LABELS, VALUES, Source, flat, held_chunks

import portensor as pt

RNG = np.random.default_rng(0)
GAPS = np.where(RNG.random(VALUES.shape) < 0.05, np.nan, VALUES).astype(np.float32)


@pytest.fixture(autouse=True)
def small_limits():
    limits = {"portensor.hold": 2 * CHUNK_BYTES, "portensor.chunk-size": CHUNK_BYTES}
    with dask.config.set(limits | {"scheduler": "synchronous"}):
        yield


#: Each job, and how many times it may read the data.
JOBS = {
    "histogram": (lambda x: pt.histogram(x, 20, (-3, 3)), 1),
    "histogram, weighted": (lambda x: pt.histogram(x, [-2, 0, 0.5, 3], weights=x), 1),
    "cov": (lambda x: pt.cov(x, rowvar=False), 2),
    "segment_mean": (lambda x: pt.segment_mean(x, LABELS, 4, skipna=True), 1),
    "segment_max": (lambda x: pt.segment_max(x, LABELS, 4, skipna=True), 1),
    "segment_var": (lambda x: pt.segment_var(x, LABELS, 4, skipna=True), 2),
    "anomalies": (pt.fuse(lambda x: x - pt.take(pt.segment_mean(x, LABELS, 4, skipna=True), LABELS)), 2),
    "rolling_mean": (lambda x: pt.rolling_mean(x, 9, center=True, min_count=1, skipna=True), 1),
    "rolling_sum, longer than a chunk": (lambda x: pt.rolling_sum(x, 100, min_count=1, skipna=True), 1),
    "grad of rolling_mean": (
        pt.grad(lambda x: (pt.rolling_mean(x, 5, min_count=1, skipna=True) ** 2)[4:].sum()),
        1,
    ),
    "rolling_mean after a pass": (
        lambda x: pt.rolling_mean(pt.standardize(x, skipna=True), 9, center=True),
        2,
    ),
    "pad": (lambda x: pt.pad(x, ((3, 5), (0, 0)), "symmetric"), 1),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_job_holds_a_few_chunks(name):
    (job, reads), values = JOBS[name], VALUES if name == "cov" else GAPS
    source = Source(values)
    result = flat(job(source.lazy()))
    ragged = flat(job(Source(values).lazy(((1, 0, 700, 300, 71, 2000), (5, 27)))))
    for *found, expected in zip(pt.compute(result), pt.compute(ragged), flat(job(values)), strict=True):
        for actual in found:
            assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
    assert source.passes <= reads
    assert held_chunks(result) < CHUNKS / 3


def test_thin_halos_cost_no_read():
    source = Source()
    with dask.config.set({"portensor.hold": 8 * CHUNK_BYTES}):
        pt.rolling_mean(pt.standardize(source.lazy()), 3, center=True).compute()
    assert source.passes == 2


def test_rolling_holds_about_a_chunk_of_each_tile():
    values, tiles = VALUES[:768].copy(), 16
    result = pt.rolling_mean(stored(values, (128, 32 // tiles)), 3, center=True)
    with counting() as live:
        (actual,) = drain([result])
    assert_allclose(actual, pt.rolling_mean(values, 3, center=True), rtol=1e-4, atol=1e-5)
    assert live.peak < 1.5 * tiles * values.nbytes / result.npartitions


def test_selection_holds_a_few_chunks():
    source = Source(GAPS)
    assert held_chunks([pt.quantile(source.lazy(), 0.3, 0, skipna=True)]) < CHUNKS / 3
    assert source.passes == 8


@pytest.mark.parametrize(
    "q", [0.3, [0.49, 0.51], np.linspace(0, 1, 11).tolist()], ids=["one", "near", "many"]
)
@pytest.mark.parametrize("axis", [0, None])
def test_quantiles_are_numpys(q, axis):
    values = GAPS.astype(float)
    values[:, 1], values[::3, 2], values[:, 3] = values[:, 1].round(), -np.nan, -0.0
    expected = np.nanquantile(values, q, axis)
    for x in (values, np.asfortranarray(values), torch.asarray(values), Source(values).lazy((1000, 20))):
        assert_array_equal(pt.to_numpy(pt.quantile(x, q, axis, skipna=True)), expected)


def test_quantiles_of_many_tiles():
    x = RNG.standard_normal((3, 700, 300))
    for axis in range(3):
        assert_array_equal(pt.quantile(x, [0.2, 0.3], axis), np.quantile(x, [0.2, 0.3], axis))


@pytest.mark.parametrize("dtype", ["int64", "uint8", "float16"])
def test_selection_on_dask_takes_any_real_dtype(dtype):
    values = (VALUES * 30 + 100 * (dtype == "uint8")).clip(-255 * (dtype != "uint8"), 255).astype(dtype)
    x, ranks = da.from_array(values, (1000, -1)), np.asarray([[0], [1500], [3071]])
    assert_array_equal(pt.array_namespace(x).order_statistics(x, ranks, 0), np.sort(values, 0)[ranks[:, 0]])


def test_the_gradient_of_a_quantile_by_q_is_the_slope():
    x = np.asarray([4.0, 1.0, 2.0])
    assert_array_equal(pt.grad(lambda q: pt.quantile(x, q).sum())(np.asarray([0.25, 0.75])), [2, 4])


def test_values_in_arrays_are_checked():
    x = np.asarray([1.0, np.nan])
    for make in (np.asarray, da.asarray):
        with pytest.raises(ValueError, match="q must be from 0 to 1"):
            pt.compute(pt.quantile(make(x), make([1.5])))
        with pytest.raises(ValueError, match="if x holds NaN, give range"):
            pt.compute(pt.histogram(make(x)))
        with pytest.raises(ValueError, match="must be in order"):
            pt.compute(pt.histogram(make(x), make([1.0, 0.0])))
        with pytest.raises(ValueError, match="aweights must not be negative"):
            pt.compute(pt.cov(make(x), aweights=make([1.0, -1.0])))


@pytest.mark.parametrize("dtype", ["float32", "float64", "int16"])
@pytest.mark.parametrize(
    "options",
    [
        {"bins": 37},
        {"bins": 1000, "range": (-50, 50)},
        {"bins": np.asarray([-40, -0.1, 0.1, 0.1, 0.7, 3, 20])},
    ],
    ids=["count", "range", "edges"],
)
def test_histograms_are_numpys(dtype, options):
    x = (RNG.standard_normal((301, 500)) * 20).round(1).astype(dtype)[:, ::-1].T  # Many lie on edges.
    for more in ({}, {"weights": RNG.random(x.shape)}, {"weights": RNG.integers(9, size=x.shape)}):
        (counts, edges), expected = pt.histogram(x, **options, **more), np.histogram(x, **options, **more)
        assert (counts.dtype, edges.dtype) == (expected[0].dtype, expected[1].dtype)
        assert_array_equal(edges, expected[1])
        assert_allclose(counts, expected[0], rtol=1e-9)


def test_a_density_is_numpys():
    assert_allclose(
        pt.histogram(VALUES, 9, density=True)[0], np.histogram(VALUES, 9, density=True)[0], rtol=1e-6
    )


@pytest.mark.parametrize("window", [2, 8, 9, 50, 1500])
@pytest.mark.parametrize(
    ("shape", "axis"), [((70_001,), 0), ((40, 2001), 1), ((2000, 3), 0), ((2, 160, 1100), 1)]
)
def test_rolling_means_are_those_of_cumulative_sums_in_integers(window, shape, axis):
    whole, valid = RNG.integers(-99, 99, shape), RNG.random(shape) < 0.9
    ends = np.arange(shape[axis]) + (window - 1) // 2 + 1
    totals = (np.cumulative_sum(each, axis=axis, include_initial=True) for each in (whole * valid, valid))
    sums, counts = (
        x.take(ends, axis, mode="clip") - x.take(ends - window, axis, mode="clip") for x in totals
    )
    x, options = np.where(valid, whole, np.nan), {"center": True, "min_count": 2, "skipna": True}
    assert_array_equal(
        pt.rolling_mean(x, window, axis, **options), sums / np.where(counts < 2, np.nan, counts)
    )
    dense = pt.rolling_sum((whole * valid).astype("f4"), window, axis, center=True, min_count=1)
    assert_array_equal(dense, sums)


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("window", [4, 7, 40])
def test_rolling_is_xarrays(window, center):
    rolling = xarray.DataArray(GAPS[:300], dims=("time", "place")).rolling(
        time=window, center=center, min_periods=3
    )
    for x in (GAPS[:300], da.from_array(GAPS[:300], (30, 20))):
        for ours, theirs in ((pt.rolling_mean, rolling.mean), (pt.rolling_sum, rolling.sum)):
            assert_allclose(ours(x, window, center=center, min_count=3, skipna=True), theirs(), atol=1e-5)
