"""Containers, many cores, other builds of BLAS, and systems on which nothing can be compiled."""

import itertools
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from test_safety import linux_only, run
from threadpoolctl import threadpool_info, threadpool_limits

import portensor as pt
from portensor.base import system
from portensor.extras.io.replacing import replacing
from portensor.targets import blas
from portensor.transforms import forced

V1 = "4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n"


@linux_only
@pytest.mark.parametrize(
    ("groups", "files", "processors", "memory"),
    [
        ("0::/\n", {"cpu.max": "150000 100000", "memory.max": "4096"}, 2, 4096),
        ("0::/\n", {"cpu.max": "max 100000", "memory.max": "max"}, 64, None),
        (
            "0::/a/b\n",
            {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 1", "a/memory.max": "8192"},
            3,
            8192,
        ),
        (
            V1,
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "50000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "4096",
            },
            1,
            4096,
        ),
        (
            V1,
            {
                "cpu,cpuacct/docker/a/cpu.cfs_quota_us": "-1",
                "cpu,cpuacct/docker/a/cpu.cfs_period_us": "100000",
                "memory/docker/a/memory.limit_in_bytes": "9223372036854771712",
            },
            64,
            None,
        ),
    ],
)
def test_the_limits_of_a_container(monkeypatch, tmp_path, groups, files, processors, memory):
    for name, text in (files | {"groups": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(system, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(system, "PROC_CGROUP", tmp_path / "groups")
    monkeypatch.setattr(system, "cpu_quota", system.cpu_quota.__wrapped__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert (system.processors(), system.memory_bytes()) == (processors, memory or physical)


def test_this_machine_has_a_plausible_size():
    assert 1 <= system.processors() <= os.cpu_count()
    assert 1 << 28 < system.memory_bytes() < 1 << 46


@linux_only
def test_torchs_threads_are_not_restarted_on_many_cores():
    pytest.importorskip("torch")
    script = """
        import os, torch
        from portensor.base import system
        system.processors = lambda: 8
        torch.set_num_threads(8)
        torch.ones(1 << 20).exp()
        before, seen = set(os.listdir("/proc/self/task")), set()
        for rows in [24, 48, 2048] * 3:
            x = torch.rand(rows, 1024)
            torch.testing.assert_close(pt.nn.softmax(x), x.softmax(-1))
            seen |= set(os.listdir("/proc/self/task"))
        print(len(seen - before))
    """
    assert run(script, OMP_NUM_THREADS="", OMP_WAIT_POLICY="passive", PORTENSOR_POOL_MIB="0") == "0"


def test_many_threads_of_our_own_give_the_same_bits(monkeypatch):
    x = np.random.default_rng(0).standard_normal((2048, 64), np.float32)
    ops = [lambda: pt.logsumexp(x @ x[:300].T, axis=0), lambda: pt.nn.scaled_dot_product_attention(x, x, x)]
    monkeypatch.setattr(system, "processors", lambda: 1)
    with threadpool_limits(1, "blas"):
        alone = [op().tobytes() for op in ops]
        monkeypatch.setattr(system, "processors", lambda: 8)
        assert [op().tobytes() for op in ops] == alone


class Blas:
    """A controller of threadpoolctl's, with one limit for the process or one for each thread."""

    def __init__(self, api):
        self.internal_api, self.limits = api, {}

    def _owner(self):
        return None if self.internal_api == "pthreads" else threading.current_thread()

    @property
    def num_threads(self):
        return self.limits.get(self._owner()) or 8

    def set_num_threads(self, count):
        before, self.limits[self._owner()] = self.limits.get(self._owner(), 0), count
        return before


@pytest.fixture(params=["pthreads", "openmp", "mkl"])
def library(request, monkeypatch):
    controller = Blas(request.param)
    libraries = [blas._Library(controller)]
    monkeypatch.setattr(blas, "_libraries", lambda: libraries)
    return controller


@pytest.mark.parametrize("leaves_first", [0, 1])
def test_each_thread_gets_the_blas_limit_and_gets_its_own_back(library, leaves_first):
    inside, may_leave = ([threading.Event() for _ in range(2)] for _ in range(2))

    def work(number):
        def wait():
            inside[number].set()
            may_leave[number].wait()
            return library.num_threads

        return blas.with_one_blas_thread(wait)

    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        calls = [
            (pool.submit(work, number), inside[number].wait())[0]
            for number, pool in enumerate([first, second])
        ]
        during = [(may_leave[n].set(), calls[n].result())[1] for n in (leaves_first, 1 - leaves_first)]
        after = [pool.submit(lambda: library.num_threads).result() for pool in (first, second)]
    assert (during, after, library.num_threads) == ([1, 1], [8, 8], 8)


def test_ctrl_c_at_any_line_leaves_blas_as_it_was(library):
    def interrupt_at(moment):
        lines = itertools.count()

        def trace(frame, event, argument):
            if frame.f_code.co_filename == blas.__file__ and event == "line" and next(lines) == moment:
                raise KeyboardInterrupt
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            return blas.with_one_blas_thread(lambda: library.num_threads)
        except KeyboardInterrupt:
            return None
        finally:
            sys.settrace(before)
            blas._lock = threading.RLock()  # A trace function, unlike a signal, can skip a lock's release.

    for moment in itertools.count():
        finished = interrupt_at(moment)
        assert (library.num_threads, blas._users) == (8, {})
        if finished:
            break
    assert (finished, moment > 10) == (1, True)


def test_the_real_blas_is_limited_from_any_thread():
    def threads():
        return {each["num_threads"] for each in threadpool_info() if "numpy" in each["filepath"]}

    if not threads():
        pytest.skip("NumPy has no BLAS of its own")
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as pool:
        assert (
            pool.submit(blas.with_one_blas_thread, threads).result()
            == blas.with_one_blas_thread(threads)
            == {1}
        )
        assert threads() == {2}


@pytest.mark.parametrize(
    "fault",
    [
        "sys.modules['llvmlite'] = None",
        "import llvmlite.binding as llvm; llvm.check_jit_execution = lambda: os.stat('no executable memory')",
    ],
)
def test_without_a_jit_ops_run_as_written_after_one_warning(fault):
    script = f"""
        import os, sys, warnings, dask.array as da
        {fault}
        x = np.ones((600, 600))
        with warnings.catch_warnings(record=True, action="always") as caught:
            found = [pt.nn.softmax(x), pt.fuse(lambda x: x / x.sum(0))(x), pt.grad(pt.logsumexp)(x) * 600]
            found += [pt.nn.softmax(da.from_array(x, chunks=300)).compute(), pt.take(x / 600, [0], axis=0)]
        print([np.allclose(y, 1 / 600) for y in found], ["run as written" in str(w.message) for w in caught])
    """
    assert run(script) == f"{[True] * 5} [True]"


def test_the_package_imports_without_numpys_context_variable():
    script = """
        import importlib
        from portensor.backends import numpy_internals
        np.seterr = lambda **settings: None
        print(importlib.reload(numpy_internals).without_warnings(np.log, np.zeros(1)))
    """
    assert run(script, PYTHONWARNINGS="error") == "[-inf]"


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_floats_out_of_range_become_the_integers_that_numpy_gives(dtype):
    x = np.asarray([np.nan, np.inf, -np.inf, 1e30, -1e30, 3e9, -1.5, 7.9], np.float32)
    with np.errstate(invalid="ignore"), forced():
        assert pt.fuse(lambda x: x.astype(dtype))(x).tolist() == x.astype(dtype).tolist()


@pytest.mark.parametrize("left", [[], ["lock"], ["new"], ["lock", "new", ".tmp"]])
def test_a_save_removes_what_a_killed_one_left_but_not_what_a_live_one_holds(tmp_path, left):
    (dead := tmp_path / ".portensor-saving-dead").mkdir()
    for name in left:
        (dead / name).touch()
    with replacing(tmp_path / "live") as new:
        new.write_bytes(b"whole")
        pt.io.save(tmp_path / "other", 1)
    assert (sorted(os.listdir(tmp_path)), (tmp_path / "live").read_bytes()) == (["live", "other"], b"whole")


def test_saves_to_one_folder_from_many_threads(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: pt.io.save(tmp_path / str(number), number), range(100)))
    assert sorted(pt.io.load(path) for path in tmp_path.iterdir()) == list(range(100))


def test_the_changelog_has_the_version():
    assert f"\n## {pt.__version__}\n" in (Path(__file__).parent.parent / "CHANGELOG.md").read_text()
