"""Graphs that would hold a large array, whoever built them, and sources that change from read to read."""

import itertools
import re

import dask
import dask.array as da
import numpy as np
import pytest
from dask.utils import parse_bytes
from live_bytes import counting, drain, peak_bytes, stored
from numpy.testing import assert_allclose

import portensor as pt

ROWS, W = 64, np.linspace(0.5, 1.5, 32)
CHUNK = ROWS * W.nbytes


@pytest.fixture(autouse=True)
def small_limits():
    limits = {"portensor.hold": 2 * CHUNK, "portensor.chunk-size": 4 * CHUNK, "scheduler": "synchronous"}
    with dask.config.set(limits):
        yield


def values(chunks):
    return np.random.default_rng(0).standard_normal((ROWS * chunks, len(W)))


def running(x):
    return pt.array_namespace(x).cumulative_sum(x, axis=0)


def centred(x):
    return x - x.mean(0)


def pulled_back(x):
    y, pull = pt.vjp(lambda x: (h := np.tanh(centred(x))) / np.sqrt((h * h).mean()), x)
    return pull(y * y)[0]


JOBS = {
    "a running sum of anomalies": pt.fuse(lambda x: running(centred(x))),
    "a running sum, from both ends": pt.fuse(lambda x: running(x)[::-1] + x),
    "the gradient of a running sum": pt.grad(lambda x: (running(x) ** 2).sum()),
    "the gradient of a running product": pt.grad(lambda x: np.cumprod(1 + x / 64, axis=0).sum()),
    "the gradient of a scatter of a few rows": pt.grad(
        lambda x: (pt.scatter(x, [700, 3, 700], x[:3] * 2) ** 2).sum()
    ),
    "a scatter into a few rows, after a pass": pt.fuse(
        lambda x: pt.scatter(x[:3], (x[:, 0] > 0).astype(int), centred(x))
    ),
    "the gradient of a median": pt.grad(lambda x: pt.median(x.astype("f4"), 0).sum()),
    "a running maximum": pt.fuse(lambda x: np.maximum.accumulate(centred(x))),
    "anomalies by month": pt.fuse(
        lambda x: x - pt.take(pt.segment_mean(x, m := np.arange(len(x)) // 30 % 12, 12), m)
    ),
    "a pullback": pulled_back,
    "captured by grad": lambda x: pt.grad(lambda w: ((x * w) ** 2).mean() ** 0.5)(W),
    "captured and reduced before grad sees it": lambda x: pt.grad(lambda w: ((centred(x) @ w) ** 2).sum())(W),
    "captured by fuse": lambda x: pt.fuse(lambda w: {"y": centred(x * w)})(W)["y"],
    "captured by jit": lambda x: pt.jit(lambda w: centred(x * w))(W),
    "bare code before an op": lambda x: pt.nn.gelu((y := centred(x)) / abs(y).max()),
    "bare code between ops": lambda x: pt.nn.gelu(pt.standardize(x) + x),
    "the namespace alone": lambda x: (xp := pt.array_namespace(x)).subtract(x, xp.max(x)),
    "a product of two large matrices": lambda x: pt.matrix_mul(x, centred(x), transpose_b=True),
    "the same in the namespace": lambda x: pt.array_namespace(x).matmul(x, x.T).max(0),
    "attention": lambda x: pt.nn.scaled_dot_product_attention(x, x, x),
}


@pytest.mark.filterwarnings("ignore:Increasing number of chunks")
@pytest.mark.parametrize("name", JOBS)
def test_a_job_holds_a_few_chunks(name):
    data = values(20)
    result = JOBS[name](stored(data, (ROWS, -1)))
    with counting() as live:
        (actual,) = drain([result])
    assert_allclose(actual, JOBS[name](data), atol=1e-9)
    assert live.peak < 12 * CHUNK  # of 20; most of that is attention's partial sums


@pytest.mark.parametrize(("rows", "passes"), [(1, 1), (4, 2)])
def test_a_large_mean_is_computed_once(rows, passes):
    data = np.random.default_rng(0).standard_normal((8 * rows, 4608))
    x = stored(data, (rows, 256))
    assert pt.explain(centred, x).startswith(f"{passes} pass")
    assert_allclose(pt.fuse(centred)(x)[:, :64].compute(), centred(data)[:, :64])


def test_compute_bounds_what_it_is_given():
    x = stored(values(20), (ROWS, -1))
    with counting() as live:
        assert_allclose(pt.compute(centred(x).max()), centred(values(20)).max())
    assert live.peak < 5 * CHUNK


@pytest.mark.parametrize("name", ["cumulative_sum", "cumulative_prod"])
def test_chunks_of_one_row_are_scanned_in_turn(name):
    def job(x):
        return getattr(pt.array_namespace(x), name)(centred(x), axis=0) / x

    peaks = []
    for rows in 32, 96:
        data = 1 + values(rows).reshape(rows, -1) / 10
        with counting() as live:
            (actual,) = drain([pt.fuse(job)(stored(data, (1, -1)))])
        assert_allclose(actual, job(data), atol=1e-12)
        peaks.append(live.peak)
    assert peaks[1] - peaks[0] < 5 * CHUNK  # The mean's tree is one level deeper.


@pytest.mark.parametrize("chunks", [((1, 3, 0, 5), 2), (-1, 1)], ids=["along the axis", "across it"])
@pytest.mark.parametrize("dtype", ["float16", "complex128"])
def test_derivatives_of_a_running_product_with_zeros(dtype, chunks):
    data = (1 + values(1)[:9, :3] / 8).astype(dtype)
    data[3, 0] = data[4, 1] = data[7, 1] = 0

    def loss(x):
        return pt.array_namespace(x).cumulative_prod(x, axis=0).real.sum()

    x, tolerance = stored(data, chunks), 32 * np.finfo(dtype).eps
    for job in pt.grad(loss), lambda x: pt.hvp(loss, x, x + 1):
        assert_allclose(job(x).compute(), job(data), rtol=tolerance, strict=True)


@pytest.mark.parametrize("hold", [0, 200, 1 << 20], ids=["in turn", "two passes", "held"])
@pytest.mark.parametrize("chunks", [(7, 1), (200, -1), (-1, 2)])
def test_a_running_product_overflows_only_where_numpys_does(chunks, hold):
    columns = [[0] + [2] * 399, [0.5] * 100 + [1] * 100 + [2] * 200, [2] * 100 + [1] * 100 + [0.5] * 200]
    data = np.float32([*columns, [2] * 130 + [0.5] * 270]).T
    with dask.config.set({"portensor.hold": hold}), np.errstate(over="ignore"):
        x = stored(data, chunks)
        actual = pt.array_namespace(x).cumulative_prod(x, axis=0).compute()
        assert_allclose(actual, np.cumprod(data, 0), rtol=0, strict=True)
    assert list(actual[-1]) == [0, 2.0**100, 2.0**-100, np.inf]


@pytest.mark.parametrize("chunks", [None, 100])
def test_a_zero_absorbs_the_overflow_of_a_running_products_later_factors(chunks):
    def gradient(data, terms):
        x = np.float32(data) if chunks is None else stored(np.float32(data), chunks)
        return pt.compute(pt.grad(lambda x: np.cumprod(x)[:terms].sum())(x))

    with np.errstate(over="ignore"):
        assert_allclose(gradient([1, 2, 0] + [1.1] * 2000, None), [3, 1, np.inf] + [0] * 2000)
        assert_allclose(gradient([1e-30] + [1.5] * 299, 2), [2.5, 1e-30] + [0] * 298, rtol=1e-6)


@pytest.mark.parametrize("reduce", ["set", "add", "mul", "min"])
def test_many_values_leave_other_places_as_they_are(reduce):
    start, updates = np.full((4, 2), -0.0), 1 + values(1)[:, :2] / 8
    start[:2], indices = 1, np.random.default_rng(0).integers(3, size=updates.shape)
    for op, places in (pt.scatter, indices[:, 0]), (pt.scatter_along_axis, indices):
        actual = op(stored(start, (4, 1)), stored(places, 9), stored(updates, 7), 0, reduce).compute()
        assert_allclose(actual, op(start, places, updates, 0, reduce))
        assert np.signbit(actual[3]).all()


def test_rows_from_every_chunk_share_no_task():
    rows = pt.fuse(lambda x: [x[row] * 2 for row in range(0, len(x), ROWS)])(stored(values(20), (ROWS, -1)))
    assert peak_bytes(rows) < 3 * CHUNK


def test_dasks_own_choice_is_the_same_in_each_pass_and_each_time():
    x = da.random.default_rng(0).choice(np.linspace(-9, 9, 99), size=(8 * ROWS, 32), chunks=(ROWS, -1))
    y = pt.nn.softmax(x, 0)
    assert_allclose(y.compute(), expected := pt.nn.softmax(x.compute(), 0))
    assert_allclose(y.compute(), expected)


def _one_element(chunk, count):
    chunk[3, 5] += next(count)
    return chunk


CHANGES = {
    "noise": lambda chunk, count: chunk + np.random.default_rng(next(count)).random(chunk.shape),
    "one element": _one_element,
    "order": lambda chunk, count: np.random.default_rng(next(count)).permutation(chunk),
}
READ_TWICE = {
    "an op": lambda x: pt.nn.softmax(x, 0),
    "the second of two ops": lambda x: pt.standardize(pt.nn.gelu(x)),
    "bare code": lambda x: pt.nn.gelu(x / (x * x).max()),
    "after a pass over other data": lambda x: pt.standardize(pt.nn.gelu(x * stored(values(8), ROWS).max())),
    "a product": lambda x: pt.matrix_mul(x, x, transpose_b=True),
    "a running sum": running,
}


@pytest.mark.parametrize(("change", "job"), list(itertools.product(CHANGES, READ_TWICE)))
def test_a_source_that_changes_is_refused_until_it_is_persisted(change, job):
    count, source = itertools.count(), stored(values(8), (ROWS, -1))
    x = source.map_blocks(
        lambda c: CHANGES[change](c, count), meta=source._meta, name=f"changing-{change}{job}"
    )
    with pytest.raises(RuntimeError, match=r"changed from one read.*persist it or store it"):
        READ_TWICE[job](x).compute()
    x = x.persist()
    assert_allclose(READ_TWICE[job](x).compute(), READ_TWICE[job](x.compute()), atol=1e-9)


def scan(chunk):
    return chunk + np.random.default_rng().random(chunk.shape)


def test_neither_a_small_source_nor_a_name_like_ours_is_trusted():
    x = stored(values(8), (ROWS, -1))
    for source in x.map_blocks(scan), pt.add_dim(x, stored(W).map_blocks(scan), 1):
        with pytest.raises(RuntimeError, match="changed from one read"):
            pt.standardize(source).compute()


@pytest.mark.parametrize(
    "kind", [lambda x: da.ma.masked_greater(x, 1), lambda x: x.astype(np.longdouble) * 3]
)
def test_masks_and_padding_are_no_change(kind):
    x = kind(stored(values(8), (ROWS, -1)))
    assert_allclose(pt.compute(centred(x)).astype(float), centred(x).compute().astype(float))


def test_a_source_may_change_between_computations():
    data = values(8)
    y = pt.standardize(stored(data, (ROWS, -1)))
    y.compute()
    data[:ROWS] += 1
    assert_allclose(y.compute(), pt.standardize(data))


@pytest.mark.filterwarnings("ignore:The `numpy.*is not implemented by Dask")
@pytest.mark.parametrize("pull", [np.asarray, np.trim_zeros, lambda x: x.compute()])
def test_a_transform_refuses_to_load_a_large_array(pull):
    x = stored(values(8).ravel(), CHUNK // 8)
    for function in pt.fuse(lambda x, w: pull(x)), pt.grad(lambda x, w: (pull(x) * w).sum(), 1):
        with pytest.raises(MemoryError, match="into memory whole, inside a transform"):
            function(x, 1.0)
    assert_allclose(pt.fuse(lambda x: pull(x[:5]))(x), values(8)[0, :5])


def test_explain_computes_nothing_and_names_what_it_cannot_project():
    x = stored(values(8), (ROWS, -1))
    with counting() as live:
        assert "float() needs the values" in pt.explain(lambda x: x / float(x.max()), x)
        unknown = da.from_delayed(dask.delayed(np.ones)(3), (np.nan,), float)
        assert "no projected peak, as the sizes of the step" in pt.explain(lambda x: x + unknown.sum(), x)
    assert not live.tasks


def test_explain_sees_what_is_held():
    def projected(job):
        return parse_bytes(re.search("peak of (.*) on", pt.explain(job, stored(values(200), (ROWS, -1))))[1])

    with dask.config.set(num_workers=1):
        assert projected(centred) < 8 * CHUNK
        with dask.config.set({"portensor.hold": "1 GiB"}):
            assert 200 * CHUNK <= projected(centred) < 210 * CHUNK


def test_explain_counts_overlapping_windows_once():
    def projected(size):
        x = da.ones((1, 1, 2**16), chunks=2**12)
        text = pt.explain(lambda x: pt.nn.conv1d(x, np.ones((1, 1, size))), x)
        return parse_bytes(re.search("peak of (.*) on", text)[1])

    assert projected(65) < 1.5 * projected(3)


def _delayed_reads(x):
    data = np.split(values(8), 8)
    reads = [dask.delayed(np.copy)(each, dask_key_name=("read", n)) for n, each in enumerate(data)]
    return da.concatenate([da.from_delayed(each, data[0].shape, float) for each in reads])


@pytest.mark.parametrize(
    "source",
    [
        lambda x: x.cumsum(0),
        lambda x: da.concatenate([centred(x), x]),
        lambda x: da.stack([centred(x), x]).reshape(-1, 32),
        lambda x: centred(x).rechunk((100, 7))[3::2],
        lambda x: centred(x).map_overlap(lambda chunk: chunk[::-1], depth=1, boundary="reflect"),
        _delayed_reads,
    ],
)
def test_any_graph_of_dasks_may_be_rewritten(source):
    x = source(stored(values(8), (ROWS, -1)))
    for job in pt.standardize, lambda x: pt.matrix_mul(x, x[:200], transpose_b=True):
        assert "pass(es)" in pt.explain(job, x)
        assert_allclose(job(x).compute(), job(x.compute()), atol=1e-8)
