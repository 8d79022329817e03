"""Task counts, chunks and laziness on Dask."""

import ctypes
import sys

import dask.array as da
import numpy as np
import pytest
import scipy.special
from distributed import Client, LocalCluster

import portensor as pt

VALUES = np.random.default_rng(0).standard_normal((400, 300), np.float32)
IDS = np.arange(1 << 16) % 3


def network(x):
    y = pt.mul_and_shift(pt.nn.layer_norm(x, VALUES[0]), VALUES[:300, :20], VALUES[1, :20])
    return pt.nn.softmax(np.sin(pt.nn.gelu(y)) * 2)


@pytest.mark.parametrize(
    "function",
    [
        pt.nn.softmax,
        pt.nn.layer_norm,
        pt.nn.gelu,
        lambda x: pt.logsumexp(x, 1),
        lambda x: pt.multiply_broadcast(x, x, c=x, beta=2),
        lambda x: pt.outer(x, x),
        pt.fuse(lambda x: pt.nn.softmax((x * 2).T, 0).T[:, None, :] + 1),
    ],
)
def test_chunk_local_work_is_one_task_for_each_chunk(function):
    x = da.from_array(VALUES[:, :30], chunks=((100, 50, 250), -1))
    result = function(x)
    assert len(result.dask) == len(x.dask) + 3
    assert result.chunks[0] == x.chunks[0]
    np.testing.assert_allclose(result.compute(), function(VALUES[:, :30]), rtol=1e-5, atol=1e-6)


def test_a_whole_network_is_one_layer_of_tasks():
    x = da.from_array(VALUES, chunks=(100, -1))
    assert pt.explain(network, x).count("tasks: ") == 1
    np.testing.assert_allclose(pt.fuse(network)(x).compute(), network(VALUES), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("function", "shape", "once"),
    [
        (lambda x, w: x * (w / w.sum())[:, None], (1 << 16,), "sum"),
        (lambda x, w: x @ np.tanh(w @ w.T), (2, 1 << 16), "tanh"),
        (lambda x, w: pt.take(np.exp(w), (x[:, 0] > 0).astype(int)), (1 << 16,), "exp"),
        (
            lambda x, w: x - pt.take(pt.segment_mean(x, IDS, 3, skipna=True), IDS),
            (),
            "full_like, scatter_reduce",
        ),
    ],
)
@pytest.mark.parametrize("wrap", [da.asarray, lambda w: da.asarray(w) + 0], ids=["in memory", "lazy"])
def test_work_that_every_chunk_needs_is_done_once(function, shape, once, wrap):
    data, w = np.resize(VALUES, (1 << 16, 2)), np.resize(np.abs(VALUES), shape) / 256
    lazy = da.from_array(data, (1 << 12, -1)), wrap(w)
    lines = pt.explain(function, *lazy).splitlines()
    fused = [line for line in lines if line.startswith("tasks: 16,")]
    assert fused
    assert not any(once in line for line in fused)
    np.testing.assert_allclose(pt.fuse(function)(*lazy), function(data, w), rtol=1e-4, atol=1e-6)


def test_such_work_on_values_in_memory_gives_no_warning():
    x, w = da.ones((4, 1 << 16), chunks=(1, -1)), da.from_array(np.zeros(1 << 16))
    assert pt.fuse(lambda x, w: (x * np.log(w)).sum())(x, w).compute() == -np.inf


def test_an_operand_that_is_broadcast_is_read_once():
    reads = []
    w = da.ones(1 << 16, chunks=-1).map_blocks(lambda w: (reads.append(w.size), w)[1], meta=np.empty(0))
    total = pt.fuse(lambda x, w: (x * w).sum())(da.ones((8, 1 << 16), chunks=(1, -1)), w)
    assert (total.compute(scheduler="sync"), reads) == (8 << 16, [1 << 16])


def test_equal_calls_share_their_tasks_and_unequal_ones_do_not():
    x = da.from_array(VALUES, chunks=100)
    assert len({pt.add_dim(x, x[0], 1, beta=beta).name for beta in (2, 2, 3)}) == 2


def test_unknown_sizes_are_refused_with_the_remedy():
    x = da.from_array(np.asarray([4.0, -1, 9, 2]), chunks=2)
    with pytest.raises(ValueError, match=r"softmax: .*compute_chunk_sizes\(\)"):
        pt.nn.softmax(x[x > 0])
    assert pt.fuse(lambda x: x[x > 0].mean())(x).compute() == 5


def test_a_numpy_operand_may_change_after_the_call():
    b = np.ones(300, np.float32)
    results = pt.add_dim(da.zeros((4, 300)), b, 1), pt.fuse(lambda x: x + b)(da.zeros((4, 300)))
    b[:] = 9
    assert [result.max().compute() for result in results] == [1, 1]


def test_chunks_whose_dtype_was_misdeclared_are_not_misread():
    x = da.from_array(VALUES, chunks=(200, -1)).map_blocks(lambda chunk: chunk, dtype=np.float64)
    np.testing.assert_allclose(pt.erf(x).compute(), scipy.special.erf(VALUES.astype(float)), rtol=1e-12)


def test_masked_chunks_are_refused():
    with pytest.raises(TypeError, match="masked"):
        pt.erf(da.ma.masked_less(da.ones(4), 0))


def test_truth_of_a_traced_dask_array_is_an_error():
    with pytest.raises(TypeError, match="lazy"):
        pt.fuse(lambda x: x if x.sum() > 0 else -x)(da.ones(4))


def test_captured_dask_arrays_meet_tracers():
    x = da.from_array(VALUES[:4, :4], chunks=2)
    result = pt.fuse(lambda t: x @ (t + 1) + x * t)(x)
    np.testing.assert_allclose(result.compute(), (x @ (x + 1) + x * x).compute(), rtol=1e-5)


@pytest.mark.parametrize("axis", [0, -1])
def test_many_arrays_are_joined_chunk_for_chunk(axis):
    pieces = [da.arange(15, chunks=5).reshape(3, 5).rechunk(2) * number for number in range(20)]
    joined, expected = pt.concatenate(pieces, axis), da.concatenate(pieces, axis)
    assert joined.chunks == expected.chunks
    np.testing.assert_array_equal(joined, expected)


def test_repairs():
    xp = pt.array_namespace(da.ones(1))
    x = da.from_array(np.arange(24, dtype=np.int8).reshape(4, 6), chunks=((1, 0, 3), 4))
    np.testing.assert_array_equal(xp.reshape(x, (3, 8)), np.arange(24).reshape(3, 8))
    assert xp.max(x, axis=0).compute().tolist() == [18, 19, 20, 21, 22, 23]
    np.testing.assert_array_equal(xp.matmul(x, x.T).compute(), x.compute() @ x.compute().T, strict=True)
    assert xp.sum(da.ones((5000, 2), dtype=xp.float16), axis=0).compute().tolist() == [5000, 5000]


@pytest.mark.skipif(
    sys.platform == "win32" and sys.version_info < (3, 13) and hasattr(ctypes.cdll.ntdll, "wine_get_version"),
    reason="distributed waits for five equal readings of the clock, and Wine's is too fine to give them",
)
def test_tasks_run_on_a_cluster_from_zarr(tmp_path):
    da.from_array(VALUES, chunks=(100, 300)).to_zarr(tmp_path / "x.zarr")
    result = pt.nn.softmax(da.from_zarr(tmp_path / "x.zarr"), 0)
    with (
        LocalCluster(n_workers=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster,
        Client(cluster),
    ):
        np.testing.assert_allclose(result.compute(), scipy.special.softmax(VALUES, 0), rtol=1e-5)


def test_a_new_axis_may_be_broadcast_by_later_dask_code():
    column = pt.fuse(lambda x: (x * 2)[:, None])(da.arange(4, chunks=2))
    result = (column + da.arange(6, chunks=2)).sum(1)
    assert result.compute().tolist() == [15, 27, 39, 51]
