"""Whole programs under jit: small steps beside jax.jit, loops beside NumPy, and what a call costs."""

import itertools
import math
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy

import portensor as pt
import portensor.numpy as np
from portensor.replay import arena

from .timing import medians, table

Function = Callable[..., Any]


def _normal(*shape: int, dtype: str = "float32", scale: float = 1.0) -> Any:
    return (numpy.random.default_rng(shape).standard_normal(shape) * scale).astype(dtype)


class Library:
    """What a step is written against, so that both libraries run the same code."""

    def __init__(self, xp: Any, transforms: Any, scan: Function, tree_map: Function) -> None:
        self.xp, self.grad, self.vmap, self.scan = xp, transforms.grad, transforms.vmap, scan
        self.tree_map = tree_map


def _mlp_loss(lib: Library, params: Any, x: Any, targets: Any) -> Any:
    for w, b in params[:-1]:
        x = lib.xp.maximum(x @ w + b, 0)
    logits = x @ params[-1][0] + params[-1][1]
    logits = logits - logits.max(axis=-1, keepdims=True)
    return -(targets * (logits - lib.xp.log(lib.xp.exp(logits).sum(axis=-1, keepdims=True)))).mean()


def _mlp_data(batch: int, *sizes: int) -> tuple[Any, ...]:
    params = [(_normal(m, n, scale=m**-0.5), _normal(n)) for m, n in itertools.pairwise(sizes)]
    return params, _normal(batch, sizes[0]), numpy.eye(sizes[-1], dtype="f")[numpy.arange(batch) % sizes[-1]]


def _mlp_update(lib: Library, params: Any, x: Any, targets: Any) -> Any:
    slopes = lib.grad(partial(_mlp_loss, lib))(params, x, targets)
    return lib.tree_map(lambda p, g: p - 0.1 * g, params, slopes)


def _per_sample(lib: Library, params: Any, x: Any, targets: Any) -> Any:
    return lib.vmap(lib.grad(partial(_mlp_loss, lib)), (None, 0, 0))(params, x, targets)


def _log_density(lib: Library, q: Any, x: Any, y: Any, groups: Any) -> Any:
    def density(q: Any) -> Any:
        log_scale, effects, slopes = q[0], q[1:21], q[21:]
        logits = x @ slopes + lib.xp.exp(log_scale) * effects[groups]
        return (y * logits - lib.xp.logaddexp(0.0, logits)).sum() - 0.5 * (q**2).sum()

    return lib.grad(density)(q)


def _kalman(lib: Library, params: Any, ys: Any) -> Any:
    xp = lib.xp

    def likelihood(params: Any) -> Any:
        f, h, q, r = params

        def step(state: Any, y: Any) -> Any:
            mean, spread = f @ state[0], f @ state[1] @ f.T + q
            error, s = y - h @ mean, h @ spread @ h.T + r
            gain = xp.linalg.solve(s, h @ spread).T
            cost = error @ xp.linalg.solve(s, error) + xp.linalg.slogdet(s)[1]
            return (mean + gain @ error, spread - gain @ s @ gain.T), cost

        return lib.scan(step, (xp.zeros(4), xp.eye(4)), ys)[1].sum()

    return lib.grad(likelihood)(params)


def _lstm(lib: Library, params: Any, xs: Any) -> Any:
    xp = lib.xp

    def loss(params: Any) -> Any:
        w, u, b = params

        def step(state: Any, x: Any) -> Any:
            i, f, g, o = xp.split(x @ w + state[0] @ u + b, 4, axis=1)
            cell = state[1] / (1 + xp.exp(-f)) + xp.tanh(g) / (1 + xp.exp(-i))
            hidden = xp.tanh(cell) / (1 + xp.exp(-o))
            return (hidden, cell), hidden

        start = xp.zeros((xs.shape[1], len(u)), xp.float32)
        return (lib.scan(step, (start, start), xs)[1] ** 2).mean()

    return lib.grad(loss)(params)


def steps_and_data() -> dict[str, tuple[Function, tuple[Any, ...]]]:
    double = partial(_normal, dtype="float64")
    kalman = [0.9 * numpy.eye(4) + double(4, 4, scale=0.02), double(2, 4), numpy.eye(4), numpy.eye(2)]
    lstm = [_normal(32, 256, scale=0.2), _normal(64, 256, scale=0.1), _normal(256)]
    regression = double(31), double(500, 10), (double(500) > 0) * 1.0, numpy.arange(500) % 20
    return {
        "MLP update, 784-128-10, batch 32": (_mlp_update, _mlp_data(32, 784, 128, 10)),
        "MLP update, 32-64-64-10, batch 32": (_mlp_update, _mlp_data(32, 32, 64, 64, 10)),
        "Gradient of a log density, 500 points": (_log_density, regression),
        "Gradient of a Kalman filter, 300 steps": (_kalman, (kalman, double(300, 2))),
        "Gradient of an LSTM, 50 steps of 16 x 64": (_lstm, (lstm, _normal(50, 16, 32))),
        "Per-sample gradients, 64-128-10, batch 64": (_per_sample, _mlp_data(64, 64, 128, 10)),
    }


OURS = Library(np, pt, pt.scan, pt.tree_map)


def steps(ops: list[str]) -> None:
    theirs, rows = Library(jnp, jax, jax.lax.scan, jax.tree.map), []
    with jax.enable_x64():
        for name, (step, args) in steps_and_data().items():
            ours, rival, moved = (
                pt.jit(partial(step, OURS)),
                jax.jit(partial(step, theirs)),
                jax.device_put(args),
            )
            for y, z in zip(*map(jax.tree.leaves, (ours(*args), rival(*moved))), strict=True):
                numpy.testing.assert_allclose(y, z, rtol=2e-3, atol=1e-5 * abs(y).max(), err_msg=name)
            times = medians({"ours": partial(ours, *args), "jax": partial(_waiting, rival, *moved)})
            rows.append([name, times["ours"] * 1e6, times["jax"] * 1e6, times["jax"] / times["ours"]])
    table("Small steps", ["step", "jit, us", "jax.jit, us", "speed-up"], rows)


def _waiting(function: Function, *args: Any) -> Any:
    return jax.block_until_ready(function(*args))


def _wave(u: Any, before: Any) -> Any:
    for _ in range(100):
        bend = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        before[1:-1, 1:-1] = 2 * u[1:-1, 1:-1] - before[1:-1, 1:-1] + 0.2 * bend
        u, before = before, u
    return u


def _gram_schmidt(a: Any) -> Any:
    r = np.zeros((a.shape[1], a.shape[1]))
    for k in range(len(r)):
        r[k, k] = np.sqrt(a[:, k] @ a[:, k])
        a[:, k] /= r[k, k]
        for j in range(k + 1, len(r)):
            r[k, j] = a[:, k] @ a[:, j]
            a[:, j] -= r[k, j] * a[:, k]
    return r


def _tridiagonal(lower: Any, diagonal: Any, x: Any) -> Any:
    diagonal = 4 + diagonal**2
    for k in range(1, len(x)):
        share = lower[k] / diagonal[k - 1]
        diagonal[k] -= share * lower[k]
        x[k] -= share * x[k - 1]
    return x / diagonal


def _gravity(positions: Any, velocities: Any) -> Any:
    for _ in range(50):
        apart = positions[None] - positions[:, None]
        velocities += 0.01 * (apart * ((apart**2).sum(-1, keepdims=True) + 1) ** -1.5).sum(1)
        positions += 0.01 * velocities
    return positions


def _k_means(points: Any, centres: Any) -> Any:
    for _ in range(10):
        nearest = ((points[:, None] - centres) ** 2).sum(-1).argmin(1)
        for k in range(len(centres)):
            centres[k] = points[nearest == k].mean(axis=0)
    return centres


PROGRAMS: dict[str, tuple[Function, list[tuple[int, ...]]]] = {
    "Wave equation, 100 steps of 300 x 300": (_wave, [(300, 300), (300, 300)]),
    "Gram-Schmidt, 200 x 100": (_gram_schmidt, [(200, 100)]),
    "Tridiagonal elimination, 2,000": (_tridiagonal, [(2000,)] * 3),
    "Gravity, 50 steps of 100 bodies": (_gravity, [(100, 3)] * 2),
    "k-means, 10 steps of 20,000 x 4": (_k_means, [(20_000, 4), (8, 4)]),
}


def _on_copies(function: Function, args: list[Any]) -> Any:
    return function(*[x.copy() for x in args])


def _peak(run: Function) -> float:
    arena.IDLE.clear()
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def programs(ops: list[str]) -> None:
    rows = []
    for name, (program, shapes) in PROGRAMS.items():
        args = [_normal(*shape, dtype="float64") + k / 8 for k, shape in enumerate(shapes)]
        slope = pt.jit(pt.grad(lambda args, f=program: (f(*args) ** 2).sum()))
        forms = {"numpy": program, "fuse": pt.fuse(program), "jit": pt.jit(program)}
        runs = {form: partial(_on_copies, function, args) for form, function in forms.items()}
        start = time.perf_counter()
        found = runs["jit"]()
        first = time.perf_counter() - start
        numpy.testing.assert_allclose(found, runs["numpy"](), atol=1e-8)
        times = medians(runs | {"grad": partial(slope, args)})
        ratios = [times["numpy"] / times[form] for form in ("fuse", "jit", "grad")]
        rows.append([name, times["numpy"] * 1e3, *ratios, first, _peak(runs["numpy"]), _peak(runs["jit"])])
    heads = ["program", "NumPy, ms", "fuse", "jit", "jit(grad)", "first call, s", "NumPy, MiB", "jit, MiB"]
    table("Loops: speed-ups over NumPy's forward run, and peaks of memory", heads, rows)


def calls(ops: list[str]) -> None:
    def formula(a: Any, b: Any, c: Any) -> Any:
        return a * b + c

    def chain(x: Any) -> Any:
        for k in range(2500):
            x[k % 8] = x[k % 7] * 0.5 + math.sin(k) - x[k % 5]
        return x

    x, jitted = _normal(8), pt.jit(formula)
    times = medians({"numpy": partial(formula, x, x, x), "jit": partial(jitted, x, x, x)})
    start = time.perf_counter()
    pt.jit(chain)(x)
    rows = [
        ["A warm call of a * b + c, us", times["jit"] * 1e6],
        ["The same in NumPy, us", times["numpy"] * 1e6],
    ]
    table(
        "Calls",
        ["what", "time"],
        [*rows, ["The first call of 10,000 operations, s", time.perf_counter() - start]],
    )
