"""Stencils, gathers and shuffles on Dask: their values, their tasks and their files."""

import gc
import itertools
import os
import subprocess
import sys
import time

import dask
import dask.array as da
import numpy as np
import pytest
from live_bytes import stored
from numpy.testing import assert_allclose, assert_array_equal

import portensor as pt
from portensor.targets.dask import scratch
from portensor.targets.dask.graph_statistics import projection

VALUES = np.random.default_rng(0).random((64, 48))


@pytest.fixture(autouse=True)
def in_this_thread(tmp_path):
    with dask.config.set({"scheduler": "synchronous", "temporary-directory": str(tmp_path)}):
        yield


def inside(xp, u):
    return u[1:-1, 1:-1] + 0.1 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])


def written(xp, u):
    v = u * 1
    v[1:-1, 1:-1] = inside(xp, u)
    return v


#: One step of each stencil, and the most tasks that it may take for each chunk, forwards and in a gradient.
STENCILS = {
    "roll": (lambda xp, u: u + 0.1 * sum(xp.roll(u, n, axis=a) for n in (1, -1) for a in (0, 1)), 4, 8),
    "concat": (lambda xp, u: u + xp.concat([u[-1:], u[:-1]]) - xp.concat([u[1:], u[:1]]), 4, 12),
    "diff": (lambda xp, u: xp.diff(u, axis=0), 3, 9),
    "slices": (inside, 3, 14),
    "a periodic margin": (lambda xp, u: inside(xp, pt.pad(u, 1, "wrap")), 3, 19),
    "fixed ends": (lambda xp, u: xp.concat([u[:1], u[1:-1] + xp.diff(u, n=2, axis=0), u[-1:]]), 8, 19),
    "a write": (written, 15, 16),
}


@pytest.mark.parametrize("chunks", [(16, -1), (32, 24)])
@pytest.mark.parametrize("name", STENCILS)
def test_a_stencil_takes_a_few_tasks_for_each_chunk_and_step(name, chunks):
    step, *limits = STENCILS[name]

    def steps(u):
        return step(xp := pt.array_namespace(u), step(xp, u))

    for function, limit in zip(
        [pt.fuse(steps), pt.grad(lambda u: (steps(u) ** 2).sum())], limits, strict=True
    ):
        result = function(stored(VALUES, chunks))
        assert result.npartitions == 4
        assert projection([result]).tasks <= 2 * 4 * limit
        assert_allclose(result, function(VALUES), atol=1e-12)


def test_roll_and_diff_keep_the_chunks():
    x = stored(VALUES, ((1, 30, 33), 20))
    xp = pt.array_namespace(x)
    for shift, axis in [(1, 0), ((40, -3), (0, 1)), (64, 0), (7, None), ((1, 2), 1)]:
        rolled = xp.roll(x, shift, axis=axis)
        assert rolled.chunks == x.chunks
        assert_array_equal(rolled, np.roll(VALUES, shift, axis))
    assert xp.diff(x, n=2, axis=0).chunks == ((1, 30, 31), x.chunks[1])
    assert_array_equal(xp.diff(x, n=2, axis=0), np.diff(VALUES, 2, 0))


def random_chunks(rng, shape):
    return tuple(tuple(np.diff(sorted({0, n, *rng.integers(n, size=3).tolist()})).tolist()) for n in shape)


@pytest.mark.parametrize("seed", range(12))
def test_random_moves_on_ragged_chunks(seed):
    def moves(x, y):
        rng, xp = np.random.default_rng(seed), pt.array_namespace(x)
        for _ in range(5):
            axis, kind = int(rng.integers(2)), rng.integers(6)
            if kind == 0:
                x = x[(*[slice(None)] * axis, slice(None, None, int(rng.choice([-3, -1, 2]))))]
            elif kind == 1:
                x = xp.roll(x, int(rng.integers(-9, 9)), axis=axis) - x
            elif kind == 2:
                x = pt.pad(x, rng.integers(9, size=(2, 2)).tolist(), constant_values=0.5)
            elif kind == 3:
                x = xp.concat([x[:20, :20], y[: min(x.shape[0], 20), : min(x.shape[1], 20)]], axis=axis)
            elif kind == 4 and min(x.shape) > 2:
                x = x[1:, :-1] * x[:-1, 1:]
            elif min(x.shape) > 2:
                x = x * 1
                x[1:, :2] = x[:-1, -2:] if axis else 3.0
        return x

    rng, arrays = np.random.default_rng([seed, 1]), (VALUES, VALUES[::-1] + 1)
    lazy = [stored(x, random_chunks(rng, x.shape)) for x in arrays]
    assert_allclose(pt.fuse(moves)(*lazy), moves(*arrays), atol=1e-12)
    gradient = pt.grad(lambda x, y: (moves(x, y) ** 2).sum())
    result = gradient(*lazy)
    assert result.chunks == lazy[0].chunks
    assert_allclose(result, gradient(*arrays), atol=1e-9)


@pytest.mark.parametrize(("size", "step"), [(20, 20), (30, 1), (25, 7), (64, 1)])
def test_windows_that_are_longer_than_the_chunks_are_cut_too(size, step):
    def windows(x):
        return pt.sliding_window(x, size, 0, step)

    x, gradient = stored(VALUES, ((3, 5, *[4] * 14), 24)), pt.grad(lambda x: (windows(x) ** 3).sum())
    with dask.config.set({"portensor.chunk-size": 100}):
        assert windows(x).chunksize[-1] <= 5
        assert_array_equal(windows(x), windows(VALUES))
        assert_allclose(gradient(x), gradient(VALUES))


@pytest.mark.parametrize("hold", [0, "1 GiB"])
@pytest.mark.parametrize("axis", [0, 1])
def test_gathers_in_memory_and_through_files(axis, hold):
    rng = np.random.default_rng(axis)
    x = stored(VALUES, random_chunks(rng, VALUES.shape))
    with dask.config.set({"portensor.hold": hold, "portensor.chunk-size": 1000}):
        for shape in ((64, 48), (1, 48), (64, 1), (100, 48) if axis == 0 else (64, 100)):
            indices = rng.integers(-48, 48, shape).astype(np.int8)
            for given in (indices, stored(indices, random_chunks(rng, shape))):
                assert_array_equal(
                    pt.take_along_axis(x, given, axis), np.take_along_axis(VALUES, indices, axis)
                )
        for indices in (rng.integers(-48, 48, 90), np.full(90, 47)):
            assert_array_equal(pt.take(x, stored(indices, 25), axis), np.take(VALUES, indices, axis))


@pytest.mark.parametrize(
    "key",
    [
        np.s_[np.arange(3, 64, 5), :],
        np.s_[..., [0, 0, 1, 47]],
        np.s_[[40, 41, 41, -1]],
        np.s_[np.arange(200) % 7, ...],
        np.ix_([5, 3, 3], [1], [-1, 0]),
        np.ix_(range(64), [2, 0], [1, 5]),
        np.s_[[1, 60], ::2, [3, 0]],
        np.s_[2:9, [[1], [2]], [3, 0]],
        np.s_[:, [1, 2], ..., [3, 0]],
        np.s_[3, :, [3, 0]],
    ],
)
def test_keys_with_arrays_of_integers(key):
    values = VALUES if isinstance(key, list) or key[0] is ... else VALUES.reshape(64, 6, 8)
    x, gradient = stored(values, 9), pt.grad(lambda x: (x[key] ** 3).sum())
    assert_array_equal(pt.fuse(lambda x: x[key])(x).compute(), values[key], strict=True)
    assert_allclose(gradient(x), gradient(values))


def test_assignment_with_steps():
    def function(x):
        y = x * 1
        y[1::20, ::2], y[::3, 5] = x[:4, 1::2], 0.5
        return y

    x, gradient = stored(VALUES, (9, 20)), pt.grad(lambda x: (function(x) ** 2).sum())
    assert_array_equal(pt.fuse(function)(x), function(VALUES))
    assert_allclose(gradient(x), gradient(VALUES))


def assigned(x, indices):
    y = x * 1
    y[indices] = 0.0
    return y


OUT_OF_RANGE = {
    "take": lambda x, i: pt.take(x, i),
    "take_along_axis": lambda x, i: pt.take_along_axis(x, i[:, None], 0),
    "the standard's take": lambda x, i: pt.array_namespace(x).take(x, i, axis=0),
    "x[i]": lambda x, i: x[i],
    "x[:, i]": lambda x, i: x.T[:, i],
    "x[i, 1:]": lambda x, i: x[i, 1:],
    "x[i, j]": lambda x, i: x[i, i * 0],
    "a 0-d index": lambda x, i: x[i[1]],
    "np.take": lambda x, i: np.take(x, i, axis=0),
    "np.take_along_axis": lambda x, i: np.take_along_axis(x, i[:, None], 0),
    "an assignment": assigned,
    "scatter": lambda x, i: pt.scatter(x, i, x[:3]),
}


@pytest.mark.parametrize(("name", "index"), list(zip(OUT_OF_RANGE, itertools.cycle([64, -65]))))
def test_a_lazy_index_that_is_out_of_range_is_an_error(name, index):
    pick, x, indices = OUT_OF_RANGE[name], stored(VALUES, (16, -1)), stored(np.asarray([0, index, 2]), 2)
    for function in (
        pt.fuse(pick),
        pt.fuse(lambda x, _: pick(x, indices)),
        pt.grad(lambda x, i: pick(x, i).sum()),
        pt.grad(lambda x, _: pick(x, indices).sum()),
        lambda x, i: pt.grad(lambda w, x, i: w * pick(x, i).sum())(1.0, x, i),
        lambda x, i: pt.jvp(lambda x: pick(x, i), (x,), (x,)),
        lambda x, i: pt.vmap(pick, (0, None))(da.stack([x, x]), i),
        lambda _, i: pt.grad(lambda x, i: pick(x, i).sum())(VALUES, i),
    ):
        with pytest.raises(IndexError):
            pt.compute(function(x, indices))


OWNER = """
import sys, dask
from portensor.targets.dask.scratch import Scratch
dask.config.set({"temporary-directory": sys.argv[1]})
(kept := Scratch()).path.mkdir()
(kept.path / "data").write_text("shuffled")
print(flush=True)
sys.stdin.read()
"""


def shuffle_once():
    with dask.config.set({"portensor.hold": 0}):
        assert_array_equal(pt.take(stored(VALUES, (16, -1)), da.arange(64, chunks=16)[::-1]), VALUES[::-1])
    gc.collect()


def test_files_are_swept_only_after_their_process_is_killed(tmp_path):
    command = [sys.executable, "-c", OWNER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        shuffle_once()
        assert [path.read_text() for path in tmp_path.glob("*/*/data")] == ["shuffled"]
        owner.kill()
    for _ in range(50):  # Windows takes a moment to release the lock.
        shuffle_once()
        if not os.listdir(tmp_path):
            break
        time.sleep(0.1)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("host", "kernel", "before_boot", "swept"),
    [
        pytest.param(False, True, False, True, id="another container"),
        pytest.param(True, False, True, True, id="this host before it restarted"),
        pytest.param(False, False, True, False, id="another host"),
        pytest.param(True, False, False, False, id="another host of this name"),
    ],
)
def test_a_free_lock_counts_only_where_a_held_one_would_show(host, kernel, before_boot, swept, tmp_path):
    names = [own if same else "0" * 12 for own, same in zip(scratch._machine(), (host, kernel), strict=True)]
    (folder := tmp_path / "-".join(["portensor", *names, "1" * 32])).mkdir()
    (lock := folder.with_suffix(".lock")).touch()
    if before_boot:
        os.utime(lock, (10**6, 10**6))
    (tmp_path / "portensor-notes").mkdir()
    (tmp_path / "portensor-notes.lock").touch()
    scratch.sweep(tmp_path)
    assert folder.exists() == lock.exists() == (not swept)
    assert (tmp_path / "portensor-notes").exists()
