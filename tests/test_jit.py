"""A function under jit gives what it gives as written, on the call that records it and on replays."""

import dataclasses
import itertools
import math
import subprocess
import sys
import warnings

import dask.array as da
import jax.numpy as jnp
import numpy
import pytest
import scipy.special
import torch
from numpy.testing import assert_allclose, assert_array_equal

import portensor as pt
import portensor.numpy as np
from portensor.base.trees import flattened
from portensor.replay import arena, trace
from portensor.transforms.jit import MAX_SIGNATURES, Jitted


def normal(*shape, seed=0):
    return numpy.random.default_rng([seed, *shape]).standard_normal(shape)


def counted(function):
    """Return the function under jit, and a list with an item for each time that it has been recorded."""
    runs = []

    def counting(*args, **kwargs):
        runs.append(None)
        return function(*args, **kwargs)

    return pt.jit(counting), runs


def executable(function, *args):
    return Jitted(function).prepare(args, {})[0].executable


def assert_same(actual, expected, rtol=1e-10):
    (actual, nesting), (expected, wanted) = flattened(actual), flattened(expected)
    assert nesting == wanted
    for y, z in zip(actual, expected, strict=True):
        assert type(y) is type(z)
        assert_allclose(y, z, rtol=rtol, atol=rtol / 100, strict=True)


def check(function, make, rtol=1e-10):
    """Compare the results and the arguments, for three sets of values and one recording."""
    jitted, runs = counted(function)
    for seed in range(3):
        ours, theirs = make(seed), make(seed)
        with numpy.errstate(all="ignore"):
            assert_same((jitted(*ours), ours), (function(*theirs), theirs), rtol)
    assert len(runs) == 1


EXPRESSIONS = """
a[::-1, 1::2] * b[:, :2]; a[1, 2] + b[-1, -1]; a[..., None, 1] - b[0]; a[2:2].sum(); a[:0] @ b.T
a[:, :0] @ b[:0]; a.T.reshape(-1); np.hstack([a, b[:, :1]]); np.roll(a, (1, -2), (0, 1))
np.tile(a, (2, 1, 2)); np.triu(a, 1); np.pad(a, ((1, 0), (2, 3))); np.diagonal(a, -1) * 2
np.lib.stride_tricks.sliding_window_view(a, 2, 1).sum(-1); a @ b.T; a.T @ b; a[0] @ b.T; a @ b[0]; a[0] @ b[1]
a[None, :, None] @ b.T; np.stack([a, b]) @ np.stack([b.T, a.T]); np.einsum("ij,kj->ik", a, b)
np.outer(a[0], b[:, 1]); (a * 9).astype(int) @ (b * 9).astype(int).T; (a > 0) @ (b > 0).T; a[i]; a[:, i]
a[i, i]; a[i[:, None], i]; a[i[0]]; a[i[0], 1:]; a[1, i]; a[None, i, ..., 2]; a[[0, -1]]; a.T[i, ::-1]
np.stack([a, b])[i % 2, :, i]; a[np.arange(5) % 2 == 0]; np.take(a, i, 1)
np.take_along_axis(a, np.argsort(b), 1); a[a > 0].sum(); a[b > 0].mean(); np.max(a[a < 9])
np.std(np.exp(a[a > -1])); a[b[:, 0] > -9].sum(axis=0); np.sort(a, 0); np.argmax(a, 1); np.argmin(a)
np.cumsum(a, 1); np.cumprod(a, 0); np.median(a); np.linalg.norm(a, axis=1); np.linalg.solve(a.T @ a, b[0])
np.linalg.inv(a.T @ a); np.linalg.cholesky(a.T @ a); tuple(np.linalg.slogdet(a[:4]))
np.linalg.eigvalsh(a.T @ a); np.fft.irfft(np.fft.rfft(a) * 2); scipy.special.gammaln(abs(a))
scipy.special.dawsn(a)
np.partition(a, 2, 0)[2]; (a + 1j * b) ** 2 / (b - 2j); abs(a * 1j + b); (a * 1j).conj().sum(0)
np.exp(1j * a).imag; (a + 1j) @ (b.T - 1j); np.where(a > b, a * 1j, b).T.copy(); a.astype(np.float16) * 2
a.astype(np.float32).view(np.int32); i**2 // 3 % 2; i**abs(i); a.std(0) + a.var(); a.max(1, keepdims=True) - b
(a > 0).any(0); np.prod(a[:0], 0); np.clip(a, -0.5, b * b); np.zeros_like(a); np.array([a[0, 0], 1, b[1, 1]])
np.array([i[0], 0.5]); np.full(3, a[0, 0]); np.eye(4) + a[:4]; np.linspace(a[0, 0], 1, 5); pt.nn.softmax(a)
pt.nn.layer_norm(a); pt.top_k(a, 2)[0]; pt.take(a, i); pt.segment_sum(a[:3], i % 2, 2); pt.logsumexp(a)
"""


@pytest.mark.parametrize(
    "text", [each.strip() for line in EXPRESSIONS.split("\n") for each in line.split(";") if each]
)
def test_expressions(text):
    function = eval(f"lambda a, b, i: {text}", {"np": np, "pt": pt, "scipy": scipy})
    check(
        function,
        lambda seed: (normal(5, 4, seed=seed), normal(5, 4, seed=seed + 3), numpy.array([2 - seed, -1, 3])),
    )


STATEMENTS = """
a[1:] = a[:-1]; a[:-1] += a[1:]; a[:4] = a[:4].T; a[:4] += a[:4].T * 2; a /= a[0, 0]; a -= a.mean(0)
a[::-1] = a; a[0], a[1] = b[1], a[0].copy(); a[:, 0] = a[0, 1] * a[:, 1]; a[i] = b[:3]; a[i, i] += 1
a[:, i] = a[:, :3]; a[[0, 0]] = b[:2]; a[i[0]] *= 2; a[i[0]][1] = 7; a[b > 0] = 0; a[b > 0] += 1
a[a > 0] = np.log(a[a > 0]) * b[a > 0]; a[b[:, 0] > 0] = b[0]; np.add.at(a, i, 1.0)
np.fill_diagonal(a, b[0, 0]); a.sort(); np.multiply(a, b, out=a); np.copyto(a, b, where=b > 0); i[0] = a[0, 0]
i += 1; a[0] = [1, 2, 3, b[0, 0]]; a[...] = 3; a.T.flags; a.reshape(2, 10)[1, ::3] = 0
pt.add_dim(a, b[0], 1, out=a)
"""


@pytest.mark.parametrize(
    "text", [each.strip() for line in STATEMENTS.split("\n") for each in line.split(";") if each]
)
@pytest.mark.parametrize("own", ["", "a = a * 1"])
def test_writes(text, own):
    scope = {"np": np, "pt": pt}
    exec(f"def function(a, b, i):\n {own}\n old, row = a * 2, a[1]\n {text}\n return old + a, row * 1", scope)
    check(
        scope["function"],
        lambda seed: (normal(5, 4, seed=seed), normal(5, 4, seed=seed + 3), numpy.array([2 - seed, -1, 1])),
    )


def heat(u, steps, rate):
    for _ in range(steps):
        flux = u[1:] - u[:-1]
        u[1:-1] += rate * (flux[1:] - flux[:-1])
        u[0] = u[-1] = 0


def lower_triangular(a, b):
    x = np.zeros(len(b))
    for row in range(len(b)):
        x[row] = (b[row] - a[row, :row] @ x[:row]) / (9 + a[row, row] ** 2)
    return x


def elimination(a, b):
    a = a + 9 * np.eye(len(a))
    for k in range(len(a) - 1):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
        b[k], b[k + 1] = b[k + 1], b[k] / a[k, k]
    return a @ b


@pytest.mark.parametrize("size", [7, 300])
def test_stencil(size):
    check(heat, lambda seed: (normal(size, size, seed=seed), 5, 0.1 * (1 + seed)))


@pytest.mark.parametrize("function", [lower_triangular, elimination])
def test_solvers_and_their_derivatives(function):
    def make(seed):
        return normal(12, 12, seed=seed), normal(12, seed=seed)

    def loss(a, b):
        return np.sum(np.sin(function(a, b.copy()) / 1e3))

    check(function, make)
    check(pt.value_and_grad(loss, (0, 1)), make)
    check(lambda a, b: pt.jvp(loss, (a, b), (a * 2, b)), make)
    check(pt.vmap(pt.grad(loss), (None, 0)), lambda seed: (make(seed)[0], normal(3, 12, seed=seed)))


def test_transforms_around_it():
    def f(x):
        return np.sum(np.tanh(x) ** 2)

    x = normal(3, 4)
    for outer in (pt.grad, pt.vmap, pt.hessian, pt.jit, pt.fuse, lambda f: pt.grad(lambda x: 2 * f(x))):
        assert_same(outer(pt.jit(f))(x), outer(f)(x))
    jitted, runs = counted(f)
    for scale in range(3):
        assert_same(pt.vmap(pt.grad(jitted))(x * scale), pt.vmap(pt.grad(f))(x * scale))
    assert len(runs) == 1


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "shape",
    [
        (1, 5, 70),
        (2, 2, 2),
        (9, 17, 33),
        (50, 64, 64),
        (200, 150, 130),
        (33, 7, 1),
        (3, 3000, 5),
        (301, 700, 333),
        (2, 20_000, 3),
    ],
)
@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
def test_products(dtype, shape, orders):
    a, b = (numpy.asarray(normal(*shape[k : k + 2]), dtype, order) for k, order in enumerate(orders))
    found = pt.jit(lambda a, b: a @ b)(a, b)
    assert (found.dtype, found.flags.c_contiguous) == (a.dtype, True)
    assert_allclose(found, a.astype(float) @ b, atol=numpy.finfo(dtype).eps * 8 * shape[1])


def test_a_loop_is_a_table_of_a_few_kernels():
    table = executable(heat, normal(40), 100, 0.1)
    assert table.rows < 600
    assert len(table.owners[0]) < 8
    assert not table.actions


def test_a_stencil_of_computed_values_is_one_pass():
    def bend(u, out):
        slope = u[1:] - u[:-1]
        out[...] = slope[1:] - slope[:-1]

    assert executable(bend, normal(100_000), normal(99_998)).arena_size < 4096


@pytest.mark.parametrize("shape", [(2000,), (40, 50), (3, 33, 35), (70, 17)])
@pytest.mark.parametrize("order", "CF")
def test_periodic_stencil(shape, order):
    def f(u):
        once = np.roll(u, 1, -1)
        twice, across = np.roll(once, 1, -1), np.roll(once, (-1, 2), (0, -1))
        once[0] = 7
        return (
            once,
            np.roll(once, -1, -1) + twice * across - np.roll(u, -2, 0),
            np.roll(u, 0),
            np.roll(u, 9, 0),
        )

    def make(seed):
        return (normal(*shape, seed=seed).copy(order),)

    check(f, make)
    check(pt.grad(lambda u: (f(u)[1] ** 2).sum()), make)
    assert executable(lambda u: sum(np.roll(u, k, 0) for k in (-1, 1, -1)), normal(2000)).arena_size < 20_000


def test_a_small_write_costs_what_it_touches_backwards():
    def loss(x):
        x = x * 1
        for k in range(1, 50):
            x[k] = np.sin(x[k - 1] * x[k])
        return x[49]

    x = normal(100_000)
    assert_same(pt.jit(pt.grad(loss))(x), pt.grad(loss)(x))
    assert executable(pt.grad(loss), x).arena_size < 3 * x.nbytes


def test_temporaries_share_memory():
    def chain(x):
        for _ in range(20):
            x = np.tanh(x @ x.T / 100)
        return x

    x = normal(100, 100)
    assert executable(chain, x).arena_size < 4 * x.nbytes


def test_arguments_that_share_memory():
    def shift(a, b):
        a += 1
        return a * b

    jitted = pt.jit(shift)
    for first, second in [(0, 5), (0, 0), (0, 2), (3, 1), (5, 0), (0, 2)]:
        x, y = normal(10), normal(10)
        assert_same((jitted(x[first:][:5], x[second:][:5]), x), (shift(y[first:][:5], y[second:][:5]), y))


def test_results_are_new_and_views_stay_views():
    x = normal(4)
    jitted = pt.jit(lambda x: (x, x[1:], x + 1, x + 1, np.ones(2), numpy.ones(2)))
    first, second = jitted(x), jitted(x)
    assert first[0] is x
    assert numpy.shares_memory(first[1], x)
    arrays = [*first[2:], *second[2:]]
    assert not any(numpy.shares_memory(a, b) for a in arrays for b in arrays if a is not b)


def test_a_read_only_argument_is_not_written():
    x, jitted = normal(3), pt.jit(lambda x: x.fill(0))
    jitted(normal(3))
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        jitted(x)
    assert_array_equal(x, normal(3))


# Numbers


@pytest.mark.parametrize("dtype", ["float32", "int8", "bool", "complex64"])
def test_numbers_are_run_time_inputs(dtype):
    def f(x, a, n, b):
        y = np.where(x != 0, a, x) + n * x + np.sqrt(a) * (n - 1) / 2**a + x / b
        y[n] = a
        return y, x[n] * 1, n + 1, np.full(2, a), np.array([a, n]), np.ones(2) * a, numpy.ones(2) * a

    x = numpy.arange(4).astype(dtype)
    check(f, lambda seed: (x, 0.5 + seed, seed, numpy.float32(2 + seed)), 1e-6)


def test_a_number_whose_value_is_needed_records_again():
    def f(x, n, a):
        return sum(x * math.cos(a) for _ in range(n)) + (x if n > 5 else 0)

    jitted, runs = counted(f)
    for n, a in [(2, 0.5), (3, 0.5), (2, 0.5), (2, -0.25), (3, 0.5)]:
        assert_same(jitted(normal(3), n, a), f(normal(3), n, a))
    assert len(runs) == 3


def test_a_branch_on_a_number_records_once_for_each_side():
    jitted, runs = counted(lambda x, t: x * t if t % 2 else x - t)
    assert [jitted(numpy.ones(()), t) for t in range(6)] == [1, 1, -1, 3, -3, 5]
    assert len(runs) == 2


def test_an_integer_that_does_not_fit_is_numpys_error():
    jitted, x = pt.jit(lambda x, n: x + n), numpy.ones(2, numpy.int8)
    assert_array_equal(jitted(x, 1), [2, 2])
    with pytest.raises(OverflowError):
        jitted(x, 1000)


def test_training_step_records_once():
    optimizer = pt.optim.adamw(pt.optim.cosine_schedule(0.1, 10, 2))

    def loss(params, x, rng):
        return np.mean(pt.nn.dropout(np.tanh(x @ params["w"] + params["b"]), 0.25, rng=rng) ** 2)

    def step(params, state, x, rng):
        noisy = x + rng.normal(size=x.shape) + rng.categorical(x)[:, None] + rng.permutation(4)
        return optimizer.update(pt.grad(loss)(params, noisy, rng), state, params)

    (jitted, runs), outcomes = counted(step), []
    for function in (jitted, step):
        params, rng = {"w": normal(4, 3), "b": normal(3)}, pt.random.default_rng(0)
        state = optimizer.init(params)
        for _ in range(12):
            params, state = function(params, state, normal(8, 4), rng)
        outcomes.append((params, state, rng.state))
    assert_same(*outcomes)
    assert len(runs) == 1


def test_another_generator_needs_no_new_recording():
    def f(x, rng):
        return x + rng.normal(size=3) + rng.fold_in(2).random() + rng.spawn(2)[1].random(), rng

    jitted, runs = counted(f)
    for seed in range(3):
        ours, theirs = pt.random.default_rng(seed), pt.random.default_rng(seed)
        found, returned = jitted(normal(3), ours)
        assert_same(found, f(normal(3), theirs)[0])
        assert (returned, returned.state) == (ours, theirs.state)
    assert len(runs) == 1


def test_a_captured_generator_may_be_given_another_state():
    rng = pt.random.default_rng(0)
    jitted = pt.jit(lambda: rng.fold_in(1).random(2))
    jitted()
    rng.state = pt.random.default_rng(1).state
    assert_same(jitted(), rng.fold_in(1).random(2))


def test_fold_in_takes_a_run_time_number():
    rng = pt.random.default_rng(1)
    check(lambda x, step: x + rng.fold_in(step).normal(size=3), lambda seed: (normal(3), seed))


def test_recording_on_every_call_warns_once():
    jitted = pt.jit(lambda x, n: x[:n])
    with warnings.catch_warnings(record=True, action="always") as found:
        for n in range(30):
            jitted(normal(40), n)
    assert len(found) == 1
    assert "value of a Python number" in str(found[0].message)
    assert found[0].filename == __file__


# Staleness

SCALE = 2.0


class Model:
    def __init__(self):
        self.weights, self.layers = normal(3), [{"bias": normal(3)}]

    def __call__(self, x):
        return x * self.weights + self.layers[0]["bias"] + rescaled(x)


def rescaled(x):
    return x * SCALE


def test_captured_arrays_are_read_at_each_call():
    w, x = normal(3, 3), normal(3)

    def f(x):
        return np.sum(np.tanh(x @ w.T + w[0]))

    for function in (f, pt.grad(f)):
        jitted, runs = counted(function)
        for _ in range(3):
            w += 0.25
            assert_same(jitted(x), function(x))
        assert len(runs) == 1


@pytest.mark.parametrize(
    "text", ["x + w * 2", "x * w.sum()", "x @ w + w[0]", "x * float(w[0])", "x[w > 0]", "w * 2"]
)
def test_what_is_computed_from_a_captured_array_is_not_stale(text):
    w, x = normal(3), normal(3)
    function = eval(f"lambda x: {text}", {"w": w})
    jitted = pt.jit(function)
    for _ in range(3):
        w[...] = -1.5 * w[::-1]
        assert_same(jitted(x), function(x))


def test_rebinding_records_again(monkeypatch):
    model, x, shift = Model(), normal(3), 1.0
    jitted, runs = counted(lambda x: model(x) + shift)
    changes = [
        lambda: None,
        lambda: monkeypatch.setitem(globals(), "SCALE", 3.0),
        lambda: setattr(model, "weights", normal(3, seed=1)),
        lambda: model.layers[0].update(bias=normal(3, seed=2)),
    ]
    for change in changes:
        change()
        for _ in range(2):
            assert_same(jitted(x), model(x) + shift)
    shift = 2.0
    assert_same(jitted(x), model(x) + shift)
    assert len(runs) == 5


def test_state_that_the_function_changes_is_not_stale():
    calls = steps = 0

    def counting(x):
        nonlocal calls
        calls += 1
        return x

    def stepping(x):
        nonlocal steps
        steps += 1
        return x * steps

    first, second = pt.jit(counting), pt.jit(stepping)
    assert [second(first(numpy.ones(()))) for _ in range(3)] == [1, 2, 3]
    assert calls == 1


def test_a_plain_scratch_array_may_be_refilled():
    def f(x):
        scratch, total = numpy.zeros(3), 0
        for k in range(3):
            scratch[k] = k + 1
            total = total + x * scratch
        return total

    check(f, lambda seed: (normal(3, seed=seed),))


def test_writing_an_argument_that_is_also_captured():
    w = normal(3)

    def f(x):
        x += 1
        return x * w

    jitted = pt.jit(f)
    jitted(normal(3))
    assert_same(jitted(w), (normal(3) + 1) ** 2)


def test_effects_that_would_be_lost_are_refused():
    rng, model, kept, table = numpy.random.default_rng(0), Model(), [], numpy.zeros(3)
    cases = {
        "drew from a generator": [lambda x: x + rng.normal(), lambda x: x + numpy.random.rand(3)],
        "stored a traced array": [
            lambda x: setattr(model, "weights", model.weights + x),
            lambda x: kept.append(x),
        ],
        "changed the content of table": [lambda x: table.fill(1)],
        "portensor.numpy": [
            lambda x: numpy.zeros(3).__setitem__(0, x[0]),
            lambda x: numpy.array([x[0], x[1]]),
        ],
    }
    for message, functions in cases.items():
        for function in functions:
            with pytest.raises(pt.JitError, match=message):
                pt.jit(function)(normal(3))
    assert_array_equal(model.weights, normal(3))
    assert kept == []
    with pytest.raises(pt.JitError, match="changed a list"):
        pt.jit(lambda params: params.update(w=params["w"] + 1))({"w": normal(3)})


# Errors


@pytest.mark.parametrize(
    "text",
    [
        "x if x[0] > 0 else -x",
        "x[: (x > 0).sum()]",
        "x[x > 0]",
        "len(x[x > 0])",
        "float(x[0])",
        "x.tolist()",
        "np.unique(x)",
        "np.nonzero(x)",
        "np.allclose(x, 1)",
        "x[x > 0] + x[x < 0]",
    ],
)
def test_dependence_on_values_is_refused_before_any_write(text, tmp_path):
    (path := tmp_path / "program.py").write_text(source := f"def f(x):\n    x += 1\n    return {text}\n")
    exec(compile(source, path, "exec"), scope := {"np": np})
    x = normal(5)
    with pytest.raises(pt.JitError, match=r"where.*pt\.while_loop.*pt\.fuse") as error:
        pt.jit(scope["f"])(x)
    assert_array_equal(x, normal(5))
    assert text == "x[x > 0]" or f"line 3: return {text}" in str(error.value)


@pytest.mark.parametrize("index", [5, -6, 1 << 40])
def test_an_index_out_of_range(index):
    for function in (lambda x, i: x[i] * 2, lambda x, i: x.__setitem__(i, 1)):
        for form in (int, lambda n: numpy.array([0, n])):
            jitted = pt.jit(function)
            jitted(normal(5), form(1))
            with pytest.raises(IndexError, match=str(index)):
                jitted(normal(5), form(index))


@pytest.mark.parametrize("text", ["inv(x)", "solve(x, x)", "cholesky(x)"])
def test_a_singular_matrix_is_numpys_error(text):
    jitted = pt.jit(eval(f"lambda x: np.linalg.{text}"))
    jitted(numpy.eye(3))
    with pytest.raises(numpy.linalg.LinAlgError):
        jitted(numpy.zeros((3, 3)))


def test_a_long_recording_is_refused(monkeypatch):
    monkeypatch.setattr(trace, "MAX_OPERATIONS", 100)
    with pytest.raises(pt.JitError, match=r"pt\.scan"):
        pt.jit(heat)(normal(9), 100, 0.1)


def test_an_option_must_be_hashable():
    with pytest.raises(TypeError, match="holds a set"):
        pt.jit(lambda x, names: x)(normal(2), {"a"})


def test_caches_are_bounded(monkeypatch):
    jitted = Jitted(lambda x: x)
    with pytest.warns(RuntimeWarning, match="shapes"):
        list(
            map(
                jitted.call,
                [(numpy.zeros(size),) for size in range(2 * MAX_SIGNATURES)],
                itertools.repeat({}),
            )
        )
    assert len(jitted.cache) <= MAX_SIGNATURES
    pt.jit(lambda x: np.sort(x * 2)[0])(normal(1 << 18))
    assert all(each.size < 1 << 20 for each in arena.IDLE)


# Loops


def recurrence(w, xs):
    def step(h, x):
        h = np.tanh(w @ h + x)
        return h, h.sum() * w[0]

    last, ys = pt.scan(step, np.zeros(3), xs, reverse=len(xs) % 2)
    return last.sum() + (ys**2).sum()


@pytest.mark.parametrize("length", [1, 6, 7])
@pytest.mark.parametrize("transform", [lambda f: f, lambda f: pt.grad(f, (0, 1)), pt.hessian])
def test_scan(transform, length):
    check(transform(recurrence), lambda seed: (normal(3, 3, seed=seed), normal(length, 3, seed=seed)))


def test_the_table_of_a_scan_does_not_grow():
    tables = [executable(pt.grad(recurrence), normal(3, 3), normal(length, 3)) for length in (10, 10_000)]
    assert tables[1].rows < tables[0].rows + 5


def test_carries_that_swap_and_are_written():
    def step(carry, x):
        a, b, k = carry
        a[k % 3] += x
        inner = pt.scan(lambda total, y: (total + y * x, total), 0.0, b)[1]
        return (b + inner, a, k + 1), a

    check(
        lambda a, xs: pt.scan(step, (a, a * 2, 0), xs),
        lambda seed: (normal(3, seed=seed), normal(8, seed=seed)),
    )


def test_while_loop():
    def newton(a, limit):
        return pt.while_loop(
            lambda c: abs(c[0] ** 2 - a).max() > limit, lambda c: ((c[0] + a / c[0]) / 2, c[1] + 1), (a, 0)
        )

    check(newton, lambda seed: (normal(4, seed=seed) ** 2, [1e-3, 1e9, 1e-12][seed]))
    check(pt.vmap(lambda a: newton(a, 1e-6)), lambda seed: (normal(3, 4, seed=seed) ** 2,))


def test_a_loop_that_never_runs_checks_no_index():
    def walk(x, start):
        return pt.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] + x[c[0]]), (start, 0.0))

    check(walk, lambda seed: (normal(3), numpy.array(2 * seed)))


# Other libraries


@dataclasses.dataclass
class Layer:
    weight: object
    name: str = "layer"


def layer_loss(layer, x, power):
    xp = pt.array_namespace(x)
    return {"loss": xp.sum(xp.tanh(x @ layer.weight)[1:] ** 2) * power, "rows": len(range(power))}


@pytest.mark.parametrize("put", [torch.asarray, jnp.asarray, da.from_array])
def test_other_libraries(put):
    jitted = pt.jit(layer_loss)
    for seed in range(2):
        w, x = (normal(4, 4, seed=seed + k).astype(numpy.float32) for k in range(2))
        found, expected = jitted(Layer(put(w)), put(x), 2 + seed), layer_loss(Layer(w), x, 2 + seed)
        assert type(found["loss"]) is type(put(x))
        assert found["rows"] == expected["rows"]
        assert_allclose(pt.to_numpy(found["loss"]), expected["loss"], rtol=1e-5)


def test_one_node_of_torchs_autograd():
    jitted, runs = counted(layer_loss)
    for seed in range(3):
        w, x = torch.asarray(normal(4, 4, seed=seed)).requires_grad_(), torch.asarray(normal(3, 4))
        losses = [function(Layer(w), x, 2)["loss"] for function in (jitted, layer_loss)]
        assert [type(node).__name__ for node, _ in losses[0].grad_fn.next_functions if node] == [
            "AccumulateGrad"
        ]
        slopes = [torch.autograd.grad(loss, w, create_graph=seed == 2)[0] for loss in losses]
        assert_allclose(*[each.detach() for each in slopes])
        assert len(runs) == 2 or seed == 2
    assert_allclose(*[torch.autograd.grad(each.sum(), w)[0] for each in slopes])


def test_a_captured_torch_parameter_gets_its_gradient():
    layer, x = torch.nn.Linear(3, 2), torch.ones(4, 3)
    jitted = pt.jit(layer)
    with torch.no_grad():
        assert_allclose(jitted(x), layer(x), rtol=1e-6)
    assert_allclose(*[torch.autograd.grad(each(x).sum(), layer.weight)[0] for each in (jitted, layer)])


def test_torch_sees_the_write():
    x = torch.ones(3)
    loss = (torch.ones(3, requires_grad=True) * x).sum()
    pt.jit(lambda x: x.mul_(2))(x)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


# portensor.numpy


def test_a_plain_view_of_a_made_array_is_never_stale():
    def f(x, value):
        plain = numpy.asarray(made := np.zeros(3))
        made[0] = x[0] if value is None else 5
        return x * plain[1:].sum() + plain[0]

    check(f, lambda seed: (normal(3, seed=seed), True))
    with pytest.raises(pt.JitError, match="a plain one shares its memory"):
        pt.jit(f)(normal(3), None)


def test_slices_of_slices_at_run_time_indices_are_views():
    def f(x, i, j):
        row = x[i][j]
        x += 1
        row *= 2
        return row + 0

    check(f, lambda seed: (normal(3, 3, 2), seed, 2 - seed))


def test_portensor_numpy_is_numpy():
    assert np.sin is numpy.sin
    assert np.linalg is numpy.linalg
    assert type(np.zeros(2)) is type(np.ndarray(2)) is numpy.ndarray
    assert np.ndarray is numpy.ndarray
    assert pt.jit(lambda x: (isinstance(x, np.ndarray), isinstance(x[0], np.ndarray)))(normal(2)) == (
        True,
        False,
    )


@pytest.mark.parametrize("transform", [pt.jit, pt.fuse, pt.grad, lambda f: lambda x: pt.vmap(f)(x[None])[0]])
def test_portensor_numpy_makes_arrays_that_take_traced_values(transform):
    def f(x):
        y, order = np.empty(3), np.arange(3)[::-1]
        for k in order:
            y[k] = x[k] * int(order[k])
        return (y * np.array([x[0], 1, 2])).sum()

    x = normal(3)
    expected = [4 * x[0], 1, 0] if transform is pt.grad else f(x)
    assert_allclose(transform(f)(x), expected)


def test_python_exits_quietly_after_a_call():
    code = (
        "import sys, numpy as np, optree, portensor as pt\n"
        "sys.kept = optree.registry, pt.base.trees  # so that they are cleared in this order\n"
        "print(*pt.jit(lambda tree: tree)({'b': np.ones(1), 'a': np.ones(1)}))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("b a\n", "")
