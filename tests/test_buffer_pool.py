"""Large buffers are reused within a limit, and no array can tell. Stores that bypass the cache change no bit.

Each script has a process, and so a pool, of its own. Its trimmer never wakes, and the script ticks for it.
"""

import math
import mmap

import numpy as np
import pytest
from test_safety import linux_only, run

import portensor as pt
import portensor.numpy as pnp
from portensor.base import system

_START = """
    import gc, os, threading
    from numpy._core.multiarray import get_handler_name
    from portensor.backends import buffer_pool
    from portensor.backends.buffer_pool import POOL
    from portensor.backends.numpy import BACKEND
    from portensor.base import system
    from portensor.targets.cpu import target
    buffer_pool.TICK_SECONDS, system.available_bytes, MIB = 3600, lambda: 1 << 40, 1 << 20
    x = np.arange(MIB // 4, dtype="float64").reshape(-1, 256)
    def scaled(x, by=2):
        return pt.multiply_dim(x, pt.array_namespace(x).full(256, by, dtype=x.dtype), 1)
    def buffer(mib):
        return BACKEND.empty((int(mib * MIB),), "uint8", (1,))
"""


def check(*scripts, limit="16"):
    assert run(_START, *scripts, 'print("done")\n', PORTENSOR_POOL_MIB=limit) == "done"


def test_results_are_ordinary_arrays():
    check("""
        import pickle
        y = scaled(x, 3)
        assert (y.base, y.flags.owndata, get_handler_name(y)) == (None, True, "portensor")
        assert {get_handler_name(each) for each in (y + 1, y.copy(), scaled(x[:64]))} == {"default_allocator"}
        address, view = y.ctypes.data, y[1:]
        del y
        assert scaled(x).ctypes.data != address and (view == 3 * x[1:]).all()
        del view
        y = scaled(x)
        assert y.ctypes.data == address and (pickle.loads(pickle.dumps(y, 5)) == 2 * x).all()

        for writeable in (True, False):  # It grows into a buffer that held something else.
            buffer(4).fill(7)
            y = scaled(x)
            y.flags.writeable = writeable
            y.resize((2 * len(x), 256), refcheck=False)
            assert (y[: len(x)] == 2 * x).all() and not y[len(x) :].any()
        y.resize(3, refcheck=False)
        assert y.tolist() == [0, 2, 4]
        y.resize(0, refcheck=False)
        buffer(4).fill(7)
        assert not POOL.allocator.context.copy().run(np.zeros, 4 * MIB, "uint8").any()

        # An allocator that the user has chosen stays in charge.
        from portensor.backends.numpy_allocation import context_with, default_callbacks
        assert get_handler_name(context_with("theirs", default_callbacks()).run(scaled, x)) == "theirs"
    """)


def test_memory_is_bounded_and_given_back():
    check("""
        alive = [buffer(3) for _ in range(9)] + [buffer(17)]
        del alive
        assert POOL.kept_bytes() == 15 * MIB
        near, far = buffer(2.75), buffer(2)
        assert POOL.kept_bytes() == 12 * MIB
        pt.release_memory()
        assert POOL.kept_bytes() == 0

        del near
        assert [(POOL.tick(), buffer(1).size, POOL.kept_bytes() // MIB)[2] for _ in range(3)] == [4, 4, 1]
        assert [(POOL.tick(), POOL.kept_bytes()) for _ in range(3)] == [(True, MIB), (True, MIB), (False, 0)]

        buffer(1)
        system.available_bytes = lambda: 31 * MIB
        POOL.tick()
        del far
        assert (POOL.kept_bytes(), get_handler_name(buffer(1))) == (0, "default_allocator")
        system.available_bytes = lambda: 32 * MIB
        POOL.tick()
        buffer(1)
        assert POOL.kept_bytes() == MIB
        try:
            buffer(1 << 40)
        except MemoryError:
            buffer_pool.IDLE_TICKS = POOL.kept_bytes()
        assert buffer_pool.IDLE_TICKS == 0
    """)


def test_many_buffers_and_the_end_of_the_trimmer():
    check(
        """
        alive = [buffer(1) for _ in range(200)]
        del alive[1:]
        assert POOL.kept_bytes() == buffer_pool.MAX_BUFFERS * MIB
        buffer_pool.TICK_SECONDS, POOL.exiting, first = 0, threading.Event(), POOL.trimmer
        POOL._serve()  # as the trimmer would, with no waiting
        del alive
        assert (POOL.kept_bytes(), POOL.trimmer) == (0, None)
        buffer_pool.TICK_SECONDS = 3600
        buffer(1)
        assert POOL.kept_bytes() == MIB and POOL.trimmer not in (None, first)
        """,
        limit="256",
    )


@pytest.mark.parametrize(
    ("fault", "limit"),
    [
        ("", "0"),
        ("buffer_pool.threading.Thread.start = lambda self: threading.Lock().release()", "16"),
        ("from portensor.backends import numpy_allocation; numpy_allocation._CAPSULE_NAME = b'other'", "16"),
    ],
)
def test_plain_allocation_takes_over(fault, limit):
    script = """
        y = scaled(x)
        assert (y == 2 * x).all() and get_handler_name(y) == "default_allocator"
        assert pt.jit(lambda x: np.sort(x * 2)[0, 1])(x) == 2 and POOL.kept_bytes() == 0
    """
    check(fault, script, limit=limit)


@linux_only
def test_threads_forks_and_exit():
    check("""
        import atexit, ctypes, random, warnings
        from concurrent.futures import ThreadPoolExecutor
        kept = scaled(x)
        state, malloc, _, _, free = POOL.allocator.callbacks
        word = ctypes.c_size_t
        malloc = ctypes.CFUNCTYPE(word, word, word)(malloc)
        free = ctypes.CFUNCTYPE(None, word, word, word)(free)

        def churn(number):  # These calls release the GIL.
            rng = random.Random(number)
            for _ in range(500):
                blocks = [malloc(state, rng.choice([1, 2, 3]) * MIB) for _ in range(3)]
                for mark, block in enumerate(blocks, 3 * number):
                    word.from_address(block).value = mark
                for mark, block in enumerate(blocks, 3 * number):
                    assert word.from_address(block).value == mark
                    free(state, block, 0)
            return all((scaled(x, number) == number * x).all() for _ in range(10))

        with ThreadPoolExecutor(4) as threads:
            assert all(threads.map(churn, range(4)))
        assert 0 < POOL.kept_bytes() <= 16 * MIB
        warnings.simplefilter("ignore", DeprecationWarning)
        if not (child := os.fork()):
            fine = POOL.kept_bytes() == 0 and (scaled(kept) == 4 * x).all() and POOL.trimmer.is_alive()
            del kept
            os._exit(0 if fine and POOL.kept_bytes() == 4 * MIB else 1)
        assert os.waitpid(child, 0)[1] == 0 and (kept == 2 * x).all()
        pt.release_memory()
        assert POOL.kept_bytes() == 0

        # These die while the interpreter shuts down.
        np.last, os.last, cycle = scaled(x), scaled(x), [scaled(x)]
        cycle.append(cycle)
        atexit.register(scaled, x)
    """)


def test_jit_shares_the_pool_and_dask_stays_out():
    pytest.importorskip("dask")
    check("""
        import dask.array as da
        assert pt.jit(lambda x: np.sort(x * 2)[0, 1])(x) == 2 and POOL.kept_bytes() >= 2 * MIB
        y = pt.jit(lambda x: x + 1)(x)
        assert y.base is None and get_handler_name(y) == "portensor"
        lazy = scaled(da.from_array(x, chunks=(512, 256)))
        names = lazy.map_blocks(lambda y: np.array([[get_handler_name(y) == "portensor"]]), meta=x[:0] > 0)
        assert not names.compute().any() and POOL.kept_bytes() == 0
    """)


def test_a_storage_is_reused_only_when_nothing_can_reach_it():
    pytest.importorskip("torch")
    check("""
        import torch
        t = torch.from_numpy(x := np.tile(x, (2, 1)))
        first = scaled(t).data_ptr()
        y = scaled(t)
        assert y.data_ptr() == first and y._base is None and y.untyped_storage().nbytes() == y.nbytes
        assert y.resize_(2 * len(x), 256)[: len(x)].equal(2 * t)
        del y
        assert scaled(t).untyped_storage().nbytes() == t.nbytes

        def saved(y):
            w = torch.ones_like(y, requires_grad=True)
            return w, (w * y).sum()

        over = lambda storage: torch.empty(0, dtype=t.dtype).set_(storage).view(t.shape)
        same = lambda y: y
        for keep, read in [
            (same, same),
            (lambda y: y[:], same),
            (torch.Tensor.detach, same),
            (torch.Tensor.numpy, torch.from_numpy),
            (torch.Tensor.untyped_storage, over),
            (torch.utils.dlpack.to_dlpack, torch.from_dlpack),
            (getattr(torch, "_lazy_clone", same), same),
            (saved, lambda pair: torch.autograd.grad(pair[1], pair[0])[0]),
        ]:
            pt.release_memory()
            kept = keep(scaled(t, 3))
            others = [scaled(t) for _ in range(2)]
            assert read(kept).equal(3 * t), keep
        scaled(t).numpy(), scaled(t).share_memory_()
        others = [scaled(t) for _ in range(4)]
        assert all(y.untyped_storage().resizable() and not y.is_shared() for y in others)
        with torch.inference_mode():
            scaled(t)
        assert not scaled(t).is_inference()

        others = [scaled(t) for _ in range(6)] + [buffer(3) for _ in range(6)]
        del others
        assert 12 * MIB <= POOL.kept_bytes() <= 16 * MIB
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(4) as threads:
            assert all(threads.map(lambda n: scaled(t, n).equal(n * t), range(40)))
        assert [POOL.tick() for _ in range(3)] == [True, True, False] and POOL.kept_bytes() == 0
        last = scaled(t)
    """)


@pytest.mark.parametrize(
    "blank", [lambda x: pnp.empty(99), lambda x: pnp.ndarray(99), lambda x: pt.array_namespace(x).empty(99)]
)
def test_what_jit_leaves_unwritten_is_zero(blank):
    def partly(x):
        np.full(99, 7.0)  # for NumPy's own allocator to reuse
        y = blank(x)
        y[:2] = x
        return y

    assert pt.jit(partly)(np.ones(2)).tolist() == [1, 1] + [0] * 97


@linux_only
def test_available_memory_in_a_container(tmp_path):
    files = {"memory.max": "9000", "memory.current": "8000", "memory.stat": "anon 5\ninactive_file 300\n"}
    for name, text in (files | {"groups": "0::/\n", "info": "MemFree: 1 kB\nMemAvailable: 2 kB\n"}).items():
        (tmp_path / name).write_text(text)
    script = f"""
        from portensor.base import system
        root = system.CGROUP_ROOT = system.Path({str(tmp_path)!r})
        system.PROC_CGROUP, system.MEMINFO = root / "groups", root / "info"
        print(system.available_bytes())
        (root / "memory.current").unlink()
        print(system.available_bytes())
        (root / "info").unlink()
        print(system.available_bytes())
    """
    assert run(script).split() == ["1300", "2048", str(math.inf)]


@pytest.mark.skipif(not system.STREAMS, reason="only x86 Linux streams")
def test_streaming_changes_no_bit():
    script = """
        import hashlib
        from portensor.targets.cpu import jit, streaming
        streaming.least_bytes, streamed, tidy = lambda: {}, [], jit._tidy
        streaming.system.is_resident = lambda address: True
        jit._tidy = lambda code, machine: (tidy(code, machine), streamed.append("nontemporal" in str(code)))
        rng, digest = np.random.default_rng(0), hashlib.sha256()
        halves = pt.fuse(lambda x: (x > 0, (x * 9).astype("int16"), x.astype("float64") + 1))
        jitted = pt.jit(lambda x: pt.nn.softmax(x) + np.tanh(x))
        for shape in ((300, 1024), (30, 9001)):
            x = rng.standard_normal(shape, "float32")
            results = [pt.nn.softmax(x), pt.nn.softmax(x, 0), pt.outer(x[:, 0], x[0]), *halves(x), jitted(x)]
            for skip in range(0, 68, 2):  # every alignment, with guards on each side
                memory = np.zeros(x.nbytes + 256, "uint8")
                start = 64 + -memory.ctypes.data % 64 + skip
                out = memory[start : start + x.nbytes].view("float32").reshape(x.shape)
                pt.add_dim(pt.add_dim(x, x[0], 1, out=out), x[1], 1, out=out)
                assert (out == x + x[0] + x[1]).all()
                assert not memory[:start].any() and not memory[start + x.nbytes :].any()
            for y in results:
                digest.update(y.tobytes())
        print(digest.hexdigest(), any(streamed))
    """
    (plain, none), (found, some) = (run(script.format(least)).split() for least in (1 << 60, 0))
    assert (found, none, some) == (plain, "False", "True")


@linux_only
def test_a_page_is_resident_once_it_is_written():
    x = np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE), "uint8")
    x[5] = 1
    assert system.is_resident(x.ctypes.data + 9)
    assert not system.is_resident(9)
