"""On Dask, a sum that waits for another reduction is taken from a summary, in the same read."""

import dask
import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from test_out_of_core import CHUNK_BYTES, CHUNKS, ROWS, VALUES, Source, flat, held_chunks

import portensor as pt

HOLES = np.random.default_rng(3).random(VALUES.shape) < 0.1


@pytest.fixture(autouse=True)
def small_limits():
    limits = {"portensor.hold": 2 * CHUNK_BYTES, "portensor.chunk-size": CHUNK_BYTES}
    with dask.config.set(limits | {"scheduler": "synchronous"}):
        yield


def by_hand(x):
    xp = pt.array_namespace(x)
    terms = xp.exp(x - x.max(axis=0))
    return terms / terms.sum(axis=0)


def without_nan(x):
    xp = pt.array_namespace(x)
    missing = xp.isnan(x)
    mean = xp.where(missing, 0, x).sum(axis=0) / xp.astype(~missing, x.dtype).sum(axis=0)
    return (xp.where(missing, 1.5, (mean - x) / 3) ** 2 + 1).sum(axis=0)


#: Each job, and how many times it reads the data.
JOBS = {
    "moments": (lambda x: pt.moments(x, 0), 1),
    "moments of all": (lambda x: pt.moments(x, correction=1, skipna=True), 1),
    "moments, skipna": (lambda x: pt.moments(x, 0, skipna=True), 1),
    "var": (pt.fuse(lambda x: x.var(axis=0)), 1),
    "std": (pt.fuse(lambda x: x.std(axis=0)), 1),
    "a mask by hand": (pt.fuse(without_nan), 1),
    "standardize": (pt.standardize, 2),
    "standardize, skipna": (lambda x: pt.standardize(x, skipna=True), 2),
    "layer_norm": (lambda x: pt.nn.layer_norm(x, axis=0), 2),
    "rms_norm": (lambda x: pt.nn.rms_norm(x, axis=0), 2),
    "softmax": (lambda x: pt.nn.softmax(x, 0), 2),
    "softmax, masked": (lambda x: pt.nn.softmax(x, 0, where=x > 0), 2),
    "softmax by hand": (pt.fuse(by_hand), 2),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", JOBS)
def test_reads(name, dtype):
    (job, reads), values = JOBS[name], VALUES.astype(dtype)
    values[:, :8][HOLES[:, :8]] = np.nan
    source = Source(values)
    result, tolerance = flat(job(source.lazy())), 100 * np.finfo(dtype).eps
    for actual, expected in zip(pt.compute(result), flat(job(values)), strict=True):
        assert actual.dtype == dtype
        assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * np.nanmax(abs(expected)) / 10)
    assert source.passes == reads
    assert held_chunks(result) < CHUNKS / 3


def hard_columns(dtype):
    """Columns with a large mean, extreme sizes, sizes that differ between chunks, and odd values."""
    info, noise = np.finfo(dtype), VALUES[: 6 * ROWS, :16].astype(dtype)
    x = noise.copy()
    x[:, 0] += 0.01 / info.eps
    x[:, 1] *= info.max / 8
    x[:, 2] *= info.tiny * 2.0**30
    x[:, 3] = 0.1
    x[:, 4] = info.max / 2
    x[:, 5] *= np.repeat([1, 1e-20, 1e15, 0, 1e-8, 1e7], ROWS).astype(dtype)
    x[:, 6] = np.repeat([1e7, 1e7, 1e7 + 1, 1e7, 1e7, 1e7], ROWS)
    x[: 2 * ROWS, 7], x[:, 8], x[1:, 9] = np.nan, np.nan, np.nan
    x[5, 10], x[[5, 200], 11], x[: 2 * ROWS, 12], x[:, 13] = np.inf, [np.inf, -np.inf], -np.inf, -np.inf
    x[:, 14] = np.where(np.arange(len(x)) < ROWS, np.nan, -info.max / 2)
    x[:, 15] = noise[:, 15] * 1000
    return x


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", [name for name in JOBS if "moments" in name or "by hand" not in name])
def test_hard_values_lose_no_accuracy(name, dtype):
    job, values = JOBS[name][0], hard_columns(dtype)
    if name in ("var", "std"):  # which round their mean and their total as written
        values = values[:, 7:14]
    with np.errstate(all="ignore"):
        wanted = flat(job(values))
    for actual, expected in zip(pt.compute(flat(job(Source(values).lazy()))), wanted, strict=True):
        finite, tolerance = np.isfinite(expected), 50 * np.finfo(dtype).eps
        assert_array_equal(actual[~finite], expected[~finite])
        sizes = np.where(finite, abs(expected), 0)
        sizes = np.maximum(sizes.max(axis=0) if sizes.ndim == 2 else sizes, np.finfo(dtype).tiny)
        assert (
            abs(actual[finite] - expected[finite]) <= tolerance * np.broadcast_to(sizes, finite.shape)[finite]
        ).all()


def test_a_mask_that_waits_for_a_reduction_takes_its_own_pass():
    def upper(x):
        mean = x.mean(axis=0)
        return (pt.array_namespace(x).where(x > mean, x - mean, 0) ** 2).sum(axis=0)

    source = Source()
    assert_allclose(pt.fuse(upper)(source.lazy()), upper(VALUES.astype(float)), rtol=1e-5)
    assert source.passes == 2


def test_a_summary_beside_a_causal_mask():
    values = np.random.default_rng(0).standard_normal((12, 4))
    x, attend = da.from_array(values, (5, -1)), pt.nn.scaled_dot_product_attention
    np.testing.assert_allclose(
        attend(x, x, x, is_causal=True), attend(values, values, values, is_causal=True)
    )
