"""On Dask, memory depends on the size of the chunks, not on that of the data."""

import gc
import io
import os
import re
import subprocess
import sys
import tracemalloc
from collections import Counter

import dask
import dask.array as da
import numpy as np
import pytest
import xarray
import zarr
from dask.callbacks import Callback
from dask.utils import parse_bytes
from numpy.testing import assert_allclose, assert_array_equal

import portensor as pt
from portensor.backends.dask import computing
from portensor.targets.dask.graph_statistics import projection

ROWS, CHUNKS = 64, 48
VALUES = np.random.default_rng(0).standard_normal((ROWS * CHUNKS, 32)).astype(np.float32)
CHUNK_BYTES = VALUES.nbytes // CHUNKS
W = np.random.default_rng(1).standard_normal((32, 4)).astype(np.float32)
ORDER = np.random.default_rng(2).permutation(len(VALUES))
LABELS = ORDER % 4


@pytest.fixture(autouse=True)
def small_limits(tmp_path):
    """Scale the limits down with the chunks."""
    limits = {"portensor.hold": 2 * CHUNK_BYTES, "portensor.chunk-size": CHUNK_BYTES}
    with dask.config.set(limits | {"temporary-directory": str(tmp_path / "new"), "scheduler": "synchronous"}):
        yield


class Source:
    """Stands for an array on disk, and counts the reads of each chunk."""

    def __init__(self, values=VALUES):
        self.values, self.reads = values, Counter()
        self.shape, self.dtype, self.ndim = values.shape, values.dtype, values.ndim

    def __getitem__(self, key):
        part = self.values[key].copy()
        self.reads[key[0].start] += bool(part.size)
        return part

    def lazy(self, chunks=(ROWS, -1)):
        return da.from_array(self, chunks, name=False, meta=self.values)

    @property
    def passes(self):
        return round(self.reads.total() / CHUNKS)


def size_of(x):
    parts = getattr(x, "arrays", x)
    return sum(map(size_of, parts)) if isinstance(parts, (list, tuple)) else getattr(x, "nbytes", 0)


def held_chunks(result):
    """Make every chunk of a result, and return the most that the scheduler held, in chunks of the source."""
    peak = [0]

    def watch(key, value, graph, state, worker):
        peak[0] = max(peak[0], size_of(list(state["cache"].values())))

    with Callback(posttask=watch):
        dask.compute(
            [
                x.map_blocks(lambda c: np.zeros((0,) * c.ndim), dtype=float).to_delayed().tolist()
                for x in result
            ]
        )
    return peak[0] / CHUNK_BYTES


def rmse(w, x):
    return ((x @ w) ** 2).mean() ** 0.5


def mlp(params, x):
    xp = pt.array_namespace(x)
    logits = xp.tanh(pt.mul_and_shift(x, params[0], params[1])) @ params[2]
    labels = xp.astype(x[:, :1] > 0, xp.int64)
    return -xp.mean(pt.take_along_axis(pt.nn.log_softmax(logits), labels))


def labelled(w, x, labels):
    return -pt.take_along_axis(pt.nn.log_softmax(x @ w), labels[:, None]).mean()


def beside(x, values):
    return Source(values).lazy(x.chunks[:1]) if isinstance(x, da.Array) else values


def flat(result):
    return [y for x in result for y in flat(x)] if isinstance(result, (tuple, list)) else [result]


#: Each job, and how many times it may read the data.
JOBS = {
    "softmax of rows": (pt.nn.softmax, 1),
    "softmax": (lambda x: pt.nn.softmax(x, 0), 2),
    "layer_norm": (lambda x: pt.nn.layer_norm(x, axis=0), 2),
    "standardize": (pt.standardize, 2),
    "moments": (lambda x: pt.moments(x, 0), 1),
    "logsumexp": (lambda x: pt.logsumexp(x, 0), 2),
    "top_k": (lambda x: pt.top_k(x, 3, 0), 1),
    "segment_sum": (lambda x: pt.segment_sum(x, x[:, 0].astype(int) % 5, 5), 1),
    "take, a few": (lambda x: pt.take(x, ORDER[:100]), 1),
    "take, in order": (lambda x: pt.take(x, np.sort(ORDER[:2000])), 1),
    "take, a permutation": (lambda x: pt.take(x, ORDER), 1),
    "take, the best rows": (lambda x: pt.take(x, pt.top_k(x[:, 0], 5)[1]), 2),
    "scatter": (lambda x: pt.scatter(x * 0, ORDER, x), 2),
    "standardize, then train": (
        lambda x: pt.value_and_grad(labelled)(W, pt.standardize(x), beside(x, LABELS)),
        2,
    ),
    "standardize, then segments": (lambda x: pt.segment_sum(pt.standardize(x), beside(x, LABELS), 4), 2),
    "standardize, then shuffle": (lambda x: pt.take(pt.standardize(x), ORDER), 2),
    "two results, joined": (lambda x: pt.concatenate([pt.standardize(x), pt.nn.softmax(x, 0)], 1), 4),
    "rows in the order of a key": (lambda x: pt.take(x, pt.array_namespace(x).argsort(x[:, 0])), 2),
    "many segments": (lambda x: pt.segment_sum(x, np.arange(len(x)) // 4, len(x) // 4), 1),
    "one crowded segment of many": (lambda x: pt.segment_max(x, LABELS, 1000), 1),
    "grad of a few rows": (pt.grad(lambda x: (pt.take(x, ORDER[:50]) ** 2).sum()), 1),
    "grad of a shuffle": (pt.grad(lambda x: (pt.take(x, ORDER) ** 2).sum()), 1),
    "an optimised graph": (lambda x: pt.standardize(dask.optimize(x)[0]), 2),
    "mul_and_shift": (lambda x: pt.mul_and_shift(x, x[:, :4], 1, transpose_x=True), 1),
    "einsum": (lambda x: pt.einsum("ij,ik,i->jk", x, x[:, :4], x[:, 0]), 1),
    "a reduction of the caller's": (lambda x: pt.add_dim(x, x.mean(0), 1, beta=-1), 2),
    "fuse": (pt.fuse(lambda x: (y := x - x.mean(axis=0)) / abs(y).max()), 3),
    "fuse, with calls that are not recorded": (pt.fuse(lambda x: x / np.linalg.norm(x, axis=0)), 2),
    "grad, which waits for its value": (lambda x: pt.grad(rmse)(W, x), 2),
    "grad of the data": (lambda x: pt.grad(rmse, 1)(W, x), 2),
    "a training step": (lambda x: pt.value_and_grad(mlp)([W, W[0], W[:4]], x), 1),
    "hvp": (lambda x: pt.hvp(rmse, W, W, x), 4),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_job_holds_a_few_chunks(name):
    (job, passes), source = JOBS[name], Source()
    result = flat(job(source.lazy()))
    assert not source.reads.total()
    for actual, expected in zip(pt.compute(result), flat(job(VALUES)), strict=True):
        assert_allclose(actual, expected, rtol=1e-4, atol=1e-5 * abs(np.nan_to_num(expected, neginf=0)).max())
    assert source.passes <= passes
    if name != "an optimised graph":  # in which reading cannot be told from the rest
        pt.compute(pt.fuse(job)((fused := Source()).lazy()))
        assert pt.explain(job, fused.lazy()).startswith(f"{fused.passes} pass(es)")
    assert held_chunks(result) < CHUNKS / 3


def test_by_hand_the_whole_array_is_held():
    x = Source().lazy()
    assert held_chunks([x - x.mean(0)]) >= CHUNKS - 1


@pytest.mark.parametrize("name", JOBS)
def test_ragged_chunks_on_both_axes(name):
    job, x = JOBS[name][0], Source().lazy(((1, 0, 700, 300, 71, 2000), (5, 27)))
    for actual, expected in zip(pt.compute(flat(job(x))), flat(job(VALUES)), strict=True):
        assert_allclose(actual, expected, rtol=1e-4, atol=1e-5 * abs(np.nan_to_num(expected, neginf=0)).max())


def tasks(*arrays):
    return projection(arrays).tasks


@pytest.mark.parametrize("columns", [-1, 8])
def test_a_network_takes_one_read_though_its_inner_axes_are_chunked(columns):
    def loss(weights, x):
        for w in weights:
            x = np.tanh(x @ w)
        return (x * x).mean()

    source, weights = Source(), [VALUES[32 * i : 32 * i + 32] / 6 for i in range(3)]
    lazy = [da.from_array(w, 16) for w in weights], source.lazy((ROWS, columns))
    found = pt.compute(pt.grad(loss)(*lazy))
    assert_allclose(found, pt.grad(loss)(weights, VALUES), atol=1e-7, rtol=1e-4)
    assert source.reads.total() == lazy[1].npartitions


def test_work_on_rows_is_one_task_for_each_chunk():
    x = Source().lazy()
    for result in (
        pt.nn.layer_norm(x),
        pt.standardize(x, 1),
        pt.pad(x, ((0, 0), (1, 1)), "wrap"),
        pt.median(x, 1),
    ):
        assert tasks(result) == CHUNKS


@pytest.mark.parametrize(
    "layer",
    [
        pt.standardize,
        lambda x: pt.add_dim(
            pt.fuse(lambda a, b: a * 2 + b)(x, pt.standardize(pt.standardize(x))), W[:, 0], 1
        ),
    ],
)
def test_tasks_grow_with_the_square_of_the_depth(layer):
    x, expected, sizes = Source().lazy((2 * ROWS, -1)), VALUES, []
    for _ in range(8):
        x, expected = layer(x), layer(expected)
        sizes.append(sum(map(len, x.dask.layers.values())))
    assert sizes[7] <= 4.2 * sizes[3]
    assert_allclose(x, expected, rtol=1e-3, atol=1e-3)
    assert held_chunks([x]) < CHUNKS / 3


def test_layers_of_every_kind_are_read_again():
    def upstream(xp, x):
        return xp.concatenate([x[::-1][:1000], x[1000:] * 2]).reshape(-1, 2, 16).reshape(-1, 16)

    source = Source()
    result = pt.standardize(upstream(da, source.lazy()).rechunk((100, 16)))
    assert_allclose(result, pt.standardize(upstream(np, VALUES)), atol=1e-5)
    noise = da.random.default_rng(0).normal(3, 1, VALUES.shape, chunks=(ROWS, -1))
    assert_allclose(pt.standardize(noise).mean(0), 0, atol=1e-12)


def test_small_and_persisted_arrays_are_read_once():
    for persisted, hold in ((True, 0), (False, "1 GiB")):
        source = Source()
        with dask.config.set({"portensor.hold": hold}):
            pt.compute(pt.nn.softmax(source.lazy().persist() if persisted else source.lazy(), 0))
        assert source.passes == 1


def test_a_large_result_comes_in_chunks_of_the_usual_size():
    a, b = (da.from_array(VALUES[:n, 0], chunks=1000) for n in (3000, 500))
    for result, expected in [
        (pt.outer(a, b), np.outer(a, b)),
        (pt.cdist(a[:, None], b[:, None]), abs(np.subtract.outer(a.compute(), b.compute()))),
        (pt.take(VALUES[:9], da.arange(3000, chunks=-1) % 9), VALUES[np.arange(3000) % 9]),
    ]:
        assert CHUNK_BYTES / 8 <= np.prod(result.chunksize) * 4 <= 2 * CHUNK_BYTES
        assert_allclose(result.blocks[-1], expected[-result.chunks[0][-1] :], atol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("axis", "rows"), [(0, 3072), (0, 3001), (None, 3072)])
def test_median_selects_in_a_few_passes(dtype, axis, rows):
    values = VALUES[:rows].astype(dtype)
    values[:, 1], values[:, 2], values[::2, 3], values[::3, 4] = -0.0, values[:, 2].round(), np.inf, -np.inf
    values[5, 5] = np.nan if axis == 0 else 0
    source = Source(values)
    with dask.config.set({"portensor.chunk-size": "32 MiB"}):  # The default, with room for wide histograms.
        assert_array_equal(pt.median(source.lazy(), axis), np.median(values, axis))
    assert source.passes <= values.itemsize * 5 // 8 + 1


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("shape", [(40_000,), (2, 9001), (600, 50)])
def test_sorting_along_a_chunked_axis(shape, descending):
    values = VALUES.ravel()[: np.prod(shape)].reshape(shape).round(1)
    values.flat[::97], values.flat[3000:9000] = np.nan, 1
    axis, x = int(np.argmax(shape)), da.from_array(values, chunks=tuple(-(-n // 13) for n in shape))
    for name in ("sort", "argsort"):
        actual, expected = (
            getattr(pt.array_namespace(a), name)(a, axis=axis, descending=descending) for a in (x, values)
        )
        assert actual.chunks == x.chunks
        assert_array_equal(actual, expected)


def test_a_sort_that_cannot_fit_is_refused_at_once():
    x = da.zeros(1 << 42, chunks=1 << 32)
    with pytest.raises(MemoryError, match=r"argsort .* would peak at about 128.00 TiB.*distributed"):
        pt.array_namespace(x).argsort(x)


def test_a_shuffle_leaves_no_files(tmp_path):
    result = pt.take(Source().lazy(), ORDER)
    result.compute()
    assert list(tmp_path.glob("new/*"))
    del result
    gc.collect()
    assert not list(tmp_path.glob("new/*"))


def test_a_training_loop_does_not_grow_its_graph():
    w, x, sizes, losses = W, Source().lazy(), set(), []
    for _ in range(3):
        step = pt.value_and_grad(rmse)(w, x)
        sizes.add(tasks(*step))
        loss, gradient = pt.compute(step)
        w, losses = w - gradient, [*losses, loss]
    assert len(sizes) == 1
    assert losses[2] < losses[1] < losses[0]


def test_explain_runs_nothing():
    source = Source()
    text = pt.explain(pt.nn.softmax, source.lazy(), 0)
    assert text.startswith(
        f"2 pass(es) over the data, {tasks(pt.nn.softmax(source.lazy(), 0))} task(s), and a projected"
    )
    assert not source.reads.total()


def test_explain_counts_what_is_read_and_held():
    x = Source().lazy()
    assert pt.explain(lambda x: pt.standardize(pt.standardize(pt.standardize(x))), x).startswith("4 pass(es)")
    peak = re.search("peak of (.*) on", pt.explain(lambda x: pt.array_namespace(x).sort(x, axis=0), x))[1]
    assert parse_bytes(peak) > VALUES.nbytes
    assert pt.explain(lambda x: x[x > 0], x).startswith("1 pass(es)")


def test_a_bar_shows_on_a_terminal_when_the_work_is_long(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    for stream, patience, shown in (
        (Terminal(), 0, True),
        (Terminal(), 60, False),
        (io.StringIO(), 0, False),
    ):
        monkeypatch.setattr(sys, "stderr", stream)
        monkeypatch.setattr(computing, "_PATIENCE", patience)
        pt.compute(pt.moments(Source().lazy()))
        assert ("100%" in stream.getvalue()) == shown


def test_inside_xarray():
    data = xarray.DataArray(Source().lazy(), dims=("time", "place"))
    dims = {"input_core_dims": [["time"]], "output_core_dims": [["time"]]}
    result = xarray.apply_ufunc(pt.standardize, data, kwargs={"axis": -1}, dask="allowed", **dims)
    assert held_chunks([result.data]) < CHUNKS / 3
    assert_allclose(result.T, pt.standardize(VALUES), atol=1e-6)


@pytest.fixture
def store(tmp_path):
    zarr.create_array(tmp_path / "x.zarr", data=VALUES, chunks=(8 * ROWS, 32))
    return tmp_path / "x.zarr"


def test_from_zarr_to_zarr_in_processes(store, tmp_path):
    with dask.config.set(scheduler="processes", num_workers=2):
        pt.standardize(pt.take(da.from_zarr(store), ORDER)).to_zarr(tmp_path / "y.zarr")
    assert_allclose(zarr.open_array(tmp_path / "y.zarr")[...], pt.standardize(VALUES[ORDER]), atol=1e-6)


def test_a_chunk_that_cannot_be_read_gives_its_own_error(store):
    (store / "c" / "3" / "0").write_bytes(b"damaged")
    with pytest.raises(Exception) as direct:  # noqa: PT011
        zarr.open_array(store)[...]
    for job in (pt.standardize, pt.median, lambda x: pt.grad(rmse)(W, x)):
        with pytest.raises(direct.type, match=str(direct.value)[:20]):
            pt.compute(job(da.from_zarr(store)))


CLUSTER = """
import os, sys, dask, dask.array as da, distributed, numpy as np, portensor as pt

def fatal_once(chunk, marker, block_id=None):
    if block_id[0] == 3 and not os.path.exists(marker):
        open(marker, "w").close()
        os._exit(1)
    return chunk

def jobs(x):
    xp, w, order = pt.array_namespace(x), np.ones((32, 2), "f4"), np.arange(len(x)) * 7 % len(x)
    step = pt.grad(lambda w, x: ((x @ w) ** 2).mean() ** 0.5)(w, x)
    sorts = xp.sort(x, axis=0), xp.argsort(xp.reshape(x, (-1,)))
    return [pt.standardize(sorts[0]), sorts[1], pt.nn.softmax(x, 0), pt.median(x, 0), pt.take(x, order), step]

if __name__ == "__main__":
    dask.config.set({"portensor.hold": 1000, "portensor.chunk-size": 1000, "portensor.memory": 10**6})
    x = da.from_zarr(sys.argv[1])
    expected = jobs(x.compute())
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": sys.argv[2]}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as local, local.get_client():
        results = pt.compute(jobs(x.map_blocks(fatal_once, sys.argv[2] + "/killed", meta=x._meta)))
        moved = (x - x.mean(0)).rechunk((-1, 3), method="p2p")
        np.testing.assert_allclose(pt.standardize(moved), pt.standardize(x.compute()), atol=1e-4)
        assert "projected peak" in pt.explain(pt.standardize, x.persist())
        futures = distributed.get_client().scatter(np.split(x.compute(), 6))
        scattered = da.concatenate([da.from_delayed(each, x.chunksize, x.dtype) for each in futures])
        np.testing.assert_allclose(pt.nn.softmax(scattered, 0), expected[2], rtol=1e-4)
    for actual, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-6)
"""


def test_a_cluster_survives_a_killed_worker(store, tmp_path):
    (tmp_path / "job.py").write_text(CLUSTER)
    command = [sys.executable, tmp_path / "job.py", store, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr[-3000:]
    assert (tmp_path / "killed").exists()


CAPPED = """
import re, resource, sys, dask.array as da, numpy as np, portensor as pt

def total(chunks):
    x = da.arange(chunks * 2048, chunks=2048, dtype="f4")[:, None] * np.ones(1024, "f4")
    y = pt.standardize(x) if sys.argv[1] == "ours" else (x - x.mean(0)) / x.std(0)
    return (y * y).mean().compute(num_workers=2)

total(4)
used = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (used + (400 << 20),) * 2)
print(round(float(total(128)), 3))
"""


def test_a_gibibyte_under_a_cap_that_the_version_by_hand_exceeds():
    ours, by_hand = (
        subprocess.run([sys.executable, "-c", CAPPED, way], capture_output=True, text=True, env=os.environ)
        for way in ("ours", "by hand")
    )
    assert ours.stdout == "1.0\n", ours.stderr
    assert "MemoryError" in by_hand.stderr


def test_a_shuffle_has_no_edge_for_each_pair_of_chunks():
    (shuffled,) = dask.optimize(pt.take(Source().lazy(), ORDER))
    assert sum(map(len, shuffled.dask.get_all_dependencies().values())) < 20 * CHUNKS


def _running_sum(x, axis):
    return pt.array_namespace(x).cumulative_sum(x, axis=axis)


@pytest.mark.parametrize("hold", [256, 10_000])
@pytest.mark.parametrize("op", [pt.standardize, pt.median, _running_sum])
def test_ordering_the_tasks_takes_memory_in_proportion_to_the_chunks(op, hold):
    def measure(graph, keys, **options):
        tracemalloc.start()
        try:
            dask.order.order(dict(graph.__dask_graph__()))
            return [tracemalloc.get_traced_memory()[1]]
        finally:
            tracemalloc.stop()

    def peak(chunks):
        with dask.config.set({"portensor.hold": hold}):
            y = op(da.ones((8 * chunks, 4), chunks=(8, 4), dtype="float32"), axis=0)
        return y.compute(scheduler=measure)

    assert peak(600) < 9 * peak(100)
