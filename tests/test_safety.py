"""Generated code stays inside its arrays, and survives threads, forks and interrupts.

What could crash runs in a process of its own.
"""

import gc
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import scipy.special

import portensor as pt
from portensor.base.settings import changed
from portensor.compiler import program
from portensor.dispatch import formula
from portensor.targets.cpu import kernel
from portensor.targets.cpu.packing import compile_copy

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's system calls")


def run(*scripts, **environment):
    source = "import numpy as np, portensor as pt\n" + "".join(map(textwrap.dedent, scripts))
    root = Path(pt.__file__).parent.parent
    done = subprocess.run(
        [sys.executable, "-c", source],
        cwd=root,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


#: Source that makes an array with its first or last byte beside a page that cannot be touched.
GUARDED = """
import ctypes, itertools, mmap

def guarded(shape, dtype, layout, at_end):
    step = layout if isinstance(layout, int) else 1
    count = (int(np.prod(shape)) - 1) * abs(step) + 1
    size = count * np.dtype(dtype).itemsize
    inner = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), np.uint8)
    for offset in (0, inner + mmap.PAGESIZE):
        page = ctypes.c_void_p(memory.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(page, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = mmap.PAGESIZE + (inner - size) * at_end
    x = memory[start : start + size].view(dtype)[::step]
    x = x.reshape(shape, order="F" if layout == "F" else "C")
    x[...] = np.arange(x.size).reshape(shape) % 5
    return x
"""


@linux_only
def test_arrays_between_protected_pages():
    assert (
        run(
            GUARDED,
            """
        from portensor.transforms import forced

        calls = 0
        shapes = [(1, n) for n in (1, 7, 8, 9, 31, 32, 33, 65)]
        shapes += [(37, 3), (3, 37), (67, 66), (1031, 17), (2, 131_075)]
        dtypes = ["float32", "float64", "float16", "int8", "int16", "bool"]
        layouts = [1, "F", -1, 2, 3, 4, 5]
        for shape, dtype, layout, at_end in itertools.product(shapes, dtypes, layouts, [0, 1]):
            for axis in (0, 1):
                x = guarded(shape, dtype, layout, at_end)
                out = guarded(shape, dtype, layout if axis else 1, at_end)
                b = guarded((shape[axis],), dtype, 1, at_end)
                with pt.plain():
                    product, spread = pt.multiply_dim(x, b, axis, c=x), pt.nn.softmax(x, axis)
                with forced():
                    assert np.array_equal(pt.multiply_dim(x, b, axis, c=x, out=out), product)
                    assert np.allclose(pt.nn.softmax(x, axis), spread, rtol=2e-3)
                calls += 1
        print(calls)
    """,
        )
        == "2184"
    )


def test_offsets_past_two_to_the_31():
    a = np.zeros(2**31 + 1000, np.int8)  # untouched pages cost no memory
    a[-1] = 5
    assert pt.fuse(lambda a: pt.array_namespace(a).sum(a))(a) == 5
    pt.multiply_broadcast(a, 2, c=1, out=a)
    assert (a[0], a[2**31], a[-1]) == (1, 1, 11)
    rows = a.reshape(2, -1)
    assert pt.fuse(lambda a: pt.array_namespace(a).max(a, axis=1))(rows).tolist() == [1, 11]


def test_many_threads_at_once():
    def work(seed):
        rng = np.random.default_rng(seed)
        x = rng.standard_normal((rng.integers(200, 900), rng.integers(200, 900))).astype(
            rng.choice(["f4", "f8"])
        )
        axis = [0, 1, None][seed % 3]
        np.testing.assert_allclose(
            pt.nn.softmax(x, axis), scipy.special.softmax(x.astype(float), axis), rtol=1e-5
        )
        np.testing.assert_array_equal(pt.fuse(lambda x: x * seed + 1)(x), x * seed + 1)

    kernel.compile_kernel.cache_clear()
    with ThreadPoolExecutor(12) as pool:
        list(pool.map(work, range(150)))


@pytest.mark.parametrize("shape", [(700, 900), (3000, 200), (2, 300_000), (200_000, 3)])
@pytest.mark.parametrize("axis", [0, 1, None])
def test_bits_do_not_depend_on_threads(shape, axis):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    for op in (pt.logsumexp, pt.nn.layer_norm):
        with changed(threaded=False):
            alone = op(x, axis=axis)
        assert all(op(x, axis=axis).tobytes() == alone.tobytes() for _ in range(3))


@linux_only
def test_calls_after_a_fork_while_other_threads_compile():
    assert (
        run("""
        import os, signal, threading, warnings
        from portensor.targets.cpu.kernel import compile_kernel
        warnings.simplefilter("ignore")
        x = np.random.default_rng(0).standard_normal((700, 700))
        expected, stop = pt.nn.softmax(x), threading.Event()

        def churn():
            while not stop.is_set():
                compile_kernel.cache_clear()
                pt.logsumexp(x[: np.random.randint(400, 700)], 1)

        thread = threading.Thread(target=churn)
        thread.start()
        codes = []
        for _ in range(8):
            if not (child := os.fork()):
                signal.alarm(60)
                same = np.array_equal(pt.nn.softmax(x), expected) and pt.erf(x).shape == x.shape
                os._exit(int(not same))
            codes.append(os.waitpid(child, 0)[1])
        stop.set()
        thread.join()
        print(set(codes), np.array_equal(pt.nn.softmax(x), expected))
    """)
        == "{0} True"
    )


_FORK_WHILE_PAUSED = """
    import os, signal, sys, threading, warnings
    from portensor.extras.random import generator
    from portensor.frontend import guards
    from portensor.targets import blas
    warnings.simplefilter("ignore")
    x = np.ones((700, 700))
    paused, forking, forked = threading.Event(), threading.Event(), threading.Event()
    os.register_at_fork(before=forking.set, after_in_parent=forked.set)

    def pause(frame, event, _):
        if event == "call" and (frame.f_globals.get("__name__"), frame.f_code.co_name) == {place}:
            sys.setprofile(None)
            with guards._locking, generator._counting, blas._lock:
                paused.set()
                {until}.wait()

    def work():
        pt.grad(lambda x: pt.erf(x).sum())(x), pt.nn.softmax(x), pt.random.default_rng(0).normal(3)
        blas.with_one_blas_thread(int)

    thread = threading.Thread(target=lambda: (sys.setprofile(pause), work()))
    thread.start()
    assert paused.wait(60)
    if not (child := os.fork()):
        signal.alarm(60)
        work()
        os._exit(0)
    print(os.waitpid(child, 0)[1])
"""


@linux_only
@pytest.mark.parametrize(
    ("place", "until"),
    [
        (("portensor.compiler.program", "tiled_program_for"), "forked"),
        # A fork waits for these to end.
        (("portensor.targets.cpu.jit", "<module>"), "forking"),
        (("portensor.targets.cpu.jit", "_tidy"), "forking"),
    ],
    ids=["planning", "importing", "compiling"],
)
def test_a_child_waits_for_no_lock_that_another_thread_held(place, until):
    assert run(_FORK_WHILE_PAUSED.format(place=place, until=until)) == "0"


@linux_only
def test_ctrl_c_stops_a_long_call_and_leaves_the_library_working():
    assert (
        run("""
        import os, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        x = np.linspace(0, 1, 1000, dtype=np.float32)
        total = pt.fuse(lambda a, b: pt.array_namespace(a).sum(np.tanh(a[:, None] * b), axis=1))
        big = np.ones(3_000_000, np.float32)  # 4e12 terms: half an hour of work
        total(x, x)
        for _ in range(3):
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                total(big, big[:130_000].repeat(10))
            except KeyboardInterrupt:
                print("stopped", np.allclose(total(x, x), np.tanh(x[:, None] * x).sum(1), rtol=1e-5))
    """).splitlines()
        == ["stopped True"] * 3
    )


_THREADS = """
    import os, threading
    {}
    pt.erf(np.ones(1 << 22))
    print(1 + sum(thread.name.startswith("portensor") for thread in threading.enumerate()))
"""


@linux_only
def test_threads_follow_affinity_and_omp_num_threads():
    processors = min(64, len(os.sched_getaffinity(0)))
    assert run(_THREADS.format(""), OMP_NUM_THREADS="") == str(processors)
    assert run(_THREADS.format(""), OMP_NUM_THREADS="1") == "1"
    assert (
        run(_THREADS.format("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"), OMP_NUM_THREADS="8")
        == "1"
    )


def test_import_loads_no_extra_and_no_llvm():
    heavy = "{'llvmlite', 'torch', 'dask', 'jax', 'cupy', 'scipy', 'optree', 'hypothesis'}"
    assert run(f"import sys; print({heavy} & set(sys.modules))") == "set()"


def test_new_sizes_and_scalars_do_not_compile():
    def calls(rows, columns, scalar):
        x = np.ones((rows, columns), np.float32)
        pt.multiply_dim(x, x[0], 1, c=x, alpha=scalar)
        pt.nn.layer_norm(x, eps=scalar)
        pt.fuse(lambda x: (x - x.mean(1, keepdims=True)) * scalar)(x)

    calls(600, 700, 0.5)
    before = kernel.compile_kernel.cache_info().misses
    for arguments in [(601, 513, 0.25), (77, 5000, 3.5), (4000, 129, 1e-3)]:
        calls(*arguments)
    assert kernel.compile_kernel.cache_info().misses == before


def test_caches_are_bounded_and_evicted_kernels_are_freed():
    import gc

    from portensor.targets.cpu.jit import Compiled

    def alive():
        gc.collect()
        return sum(type(each) is Compiled for each in gc.get_objects())

    for size in range(1, 1500):
        pt.erf(np.ones(size))
    assert len(formula.PLANS) <= 1024
    assert program.program_for.cache_info().currsize <= 512
    assert kernel.compile_kernel.cache_info().maxsize == 256
    before = alive()
    for clear in (
        formula.PLANS.clear,
        program.program_for.cache_clear,
        program.tiled_program_for.cache_clear,
        kernel.compile_kernel.cache_clear,
    ):
        clear()
    assert alive() < before
    assert pt.erf(np.zeros(3)).tolist() == [0, 0, 0]


def test_a_plan_keeps_its_code_when_a_cache_drops_it():
    x = np.arange(300_000.0).reshape(500, 600)
    expected = x.T * 2 + x.reshape(600, 500)
    for _ in range(2):
        np.testing.assert_array_equal(pt.multiply_broadcast(x.T, 2, c=x.reshape(600, 500)), expected)
        compile_copy.cache_clear()  # as when two threads compile the same copy at once
        gc.collect()


@linux_only
@pytest.mark.parametrize("parent", ["pt.nn.softmax(x)", "x.softmax(-1)"])
def test_tensors_after_fork_whoever_started_torchs_threads(parent):
    pytest.importorskip("torch")
    child = "pt.nn.softmax(x)" + ("; x.softmax(-1)" if parent.startswith("pt") else "")
    script = f"""
        import os, signal, warnings, torch
        warnings.simplefilter("ignore", DeprecationWarning)
        x = torch.from_numpy(np.zeros((2048, 1024), np.float32))
        {parent}
        if not os.fork():
            signal.alarm(60)
            {child}
            os._exit(int(pt.nn.softmax(x).numpy().max() != 1 / 1024))
        print(os.wait()[1], pt.nn.softmax(x).numpy().min() == 1 / 1024)
    """
    assert run(script) == "0 True"


def test_tensors_run_on_torchs_threads_within_its_limit():
    pytest.importorskip("torch")
    script = """
        import threading, torch
        x = torch.rand(2048, 1024)
        together = pt.nn.softmax(x)
        torch.set_num_threads(1)
        print(torch.equal(together, pt.nn.softmax(x)), threading.active_count())
    """
    assert run(script, PORTENSOR_POOL_MIB="0") == "True 1"  # The pool has a thread of its own.
