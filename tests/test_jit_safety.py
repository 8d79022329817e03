"""Replayed code stays inside its arrays, and survives threads, forks and interrupts.

What could crash runs in a process of its own.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose
from test_safety import GUARDED, linux_only, run

import portensor as pt
from portensor.base.settings import changed

# Each works on a, b (of one shape), m (square, to fit a's rows) and i (which picks the first and last rows).
_PROGRAMS = """
    def slices(a, b, m, i):
        b[1:, ::2] = a[:-1, ::2] * 2
        b[-1] += a[0, ::-1]
        b[:, -1] -= a[::-1, -1]
        return a[-1, -1] + a[0, 0], np.roll(a, 1, 1), a[:, -1].sum()

    def stencil(a, b, m, i):
        b[1:-1, 1:-1] = a[2:, 1:-1] + a[:-2, 1:-1] + a[1:-1, 2:] + a[1:-1, :-2]
        a[1:] -= a[:-1]

    def products(a, b, m, i):
        return m @ a, a.T @ b, a @ b.T, m[-1] @ a, a @ b[-1], m.T @ m

    def moves(a, b, m, i):
        b[i] = a[i[::-1]]
        b[i, -1] = a[-1, i]
        ends = i % len(a)
        return a[:, i], pt.scatter(a, ends, b[:2], 0, "max"), pt.segment_sum(a[-2:], ends, len(a))

    def solves(a, b, m, i):
        linalg = np.linalg
        return linalg.solve(m, a), linalg.inv(m), linalg.cholesky(m), linalg.slogdet(m)[1], linalg.det(m)

    def scans(a, b, m, i):
        ranked = np.argsort(a, stable=True), np.argmax(a, 0), np.searchsorted(np.sort(b[-1]), a)
        return np.cumsum(a, 0), np.cumprod(a[:2], 0), pt.cumulative_max(a, 1), *ranked

    def loop(a, b, m, i):
        return pt.scan(lambda total, row: (total + row, total * row), b[-1], a)
"""
_BETWEEN_PAGES = """
    def arguments(shape, dtype, layout, at_end):
        sizes = [shape, shape, shape[:1] * 2]
        a, b, m = (guarded(each, dtype, layout, at_end) for each in sizes)
        m[...] = (m + m.T) / 64 + 4 * np.eye(len(m))
        i = guarded((2,), "int64", 1, at_end)
        i[...] = 0, -1
        return a, b, m, i

    calls = 0
    cases = [((3, 3), "float64"), ((5, 17), "float32"), ((9, 7), "float64"), ((13, 33), "float32")]
    for program in (slices, stencil, products, moves, solves, scans, loop):
        jitted = pt.jit(program)
        for (shape, dtype), layout, at_end in itertools.product(cases, [1, "F", -1, 3], [0, 1]):
            ours, theirs = (arguments(shape, dtype, layout, at_end) for _ in range(2))
            found, expected = ([*(f(*args) or ()), *args] for f, args in ((jitted, ours), (program, theirs)))
            for y, z in zip(found, expected, strict=True):
                assert np.allclose(y, z, rtol=1e-5, atol=1e-5), (program, shape, layout)
            calls += 1
    print(calls)
"""


@linux_only
def test_arguments_between_protected_pages():
    assert run(GUARDED, _PROGRAMS, _BETWEEN_PAGES) == "224"


def mixture(u, w, steps):
    """Has threaded kernels and products, a routine, a step in Python and a write."""
    for _ in range(steps):
        u[1:-1] = (u[2:] + u[:-2]) / 2
    y = np.tanh(u @ w)
    return np.linalg.solve(w[:4, :4], y[:4]), np.sort(y[:, 0]), y.sum(0), (y * y).sum()


def operands(seed, rows=1500):
    rng = np.random.default_rng(seed)
    return rng.standard_normal((rows, 120)), rng.standard_normal((120, 120)) / 11 + np.eye(120)


@pytest.mark.filterwarnings("ignore:jit.*recorded again")  # Each thread may record each size.
def test_many_threads_call_one_function():
    jitted, together = pt.jit(mixture), threading.Barrier(8)

    def work(seed):
        together.wait(60)  # so that they also record at once
        for rows in (20, 1500, 20, 1500):
            ours, theirs = operands(seed, rows), operands(seed, rows)
            for y, z in zip([*jitted(*ours, 2), *ours], [*mixture(*theirs, 2), *theirs], strict=True):
                assert_allclose(y, z, rtol=1e-9, atol=1e-9)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_bits_do_not_depend_on_threads():
    def bits(jitted):
        return [y.tobytes() for y in jitted(*operands(0), 2)]

    with changed(threaded=False):
        alone = bits(first := pt.jit(mixture))
    assert all(bits(jitted) == alone for jitted in (first, first, pt.jit(mixture)))


@linux_only
def test_a_fork_while_another_thread_replays():
    assert (
        run("""
        import os, signal, threading, warnings
        warnings.simplefilter("ignore")
        x = np.random.default_rng(0).standard_normal((700, 700))
        f = pt.jit(lambda x: np.sort(np.tanh(x[1:] - x[:-1]).sum(0)))
        expected, started, stop = f(x), threading.Event(), threading.Event()

        def churn():
            while not stop.is_set():
                f(x)
                started.set()

        thread = threading.Thread(target=churn)
        thread.start()
        started.wait()
        codes = []
        for _ in range(4):
            if not (child := os.fork()):
                signal.alarm(120)
                same = np.array_equal(f(x), expected) and pt.jit(np.cumsum)(np.ones(3))[-1] == 3
                os._exit(int(not same))
            codes.append(os.waitpid(child, 0)[1])
        stop.set()
        thread.join()
        print(set(codes), np.array_equal(f(x), expected))
    """)
        == "{0} True"
    )


@linux_only
def test_ctrl_c_stops_an_endless_loop_and_leaves_the_function_working():
    assert (
        run("""
        import os, signal, threading, time
        signal.signal(signal.SIGINT, signal.default_int_handler)

        @pt.jit
        def count(started, x, step):
            started[0] = 1
            return pt.while_loop(lambda x: x.sum() < 3 * x.size, lambda x: x + step, x * started[0])

        def interrupt(started):
            while not started[0]:
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGINT)

        for size in (1, 1 << 20):
            x, started = np.zeros(size), np.zeros(1)
            count(np.zeros(1), x, 1.0)
            try:
                threading.Thread(target=interrupt, args=(started,)).start()
                count(started, x, 0.0)
            except KeyboardInterrupt:
                print("stopped", count(started, x, 2.0).max())
    """).splitlines()
        == ["stopped 4.0"] * 2
    )
