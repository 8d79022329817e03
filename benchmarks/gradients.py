"""Gradients beside HIPS autograd, torch's autograd and jax.jit."""

import gc
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import autograd
import autograd.numpy as anp
import autograd.scipy.special as asp
import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F

import portensor as pt

from .timing import Run, check_agreement, medians, table

Function = Callable[..., Any]


def _layer_norm(xp: Any, x: Any, w: Any, b: Any) -> Any:
    d = x - xp.mean(x, -1, keepdims=True)
    return d / xp.sqrt(xp.mean(d * d, -1, keepdims=True) + 1e-5) * w + b


def _cross_entropy(p: Any, labels: Any) -> Any:
    xp = pt.array_namespace(labels)
    return -xp.mean(xp.take_along_axis(pt.nn.log_softmax(p[0]), labels[:, None], axis=1))


def _losses(shape: tuple[int, int]) -> dict[str, tuple[list[Any], Any, list[Function]]]:
    """Give each loss its parameters, its data, and its form in portensor, autograd, torch and JAX."""
    rng = np.random.default_rng(0)
    x, t = rng.standard_normal((2, *shape), np.float32)
    w, b = rng.standard_normal((2, shape[1]), np.float32)
    return {
        "cross-entropy": (
            [x],
            rng.integers(0, shape[1], shape[0]),
            [
                _cross_entropy,
                lambda p, y: anp.mean(asp.logsumexp(p[0], axis=1) - p[0][np.arange(len(y)), y]),
                lambda p, y: F.cross_entropy(p[0], y),
                lambda p, y: -jnp.take_along_axis(jax.nn.log_softmax(p[0]), y[:, None], 1).mean(),
            ],
        ),
        "layer norm": (
            [x, w, b],
            t,
            [
                lambda p, t: (pt.nn.layer_norm(*p) * t).sum(),
                lambda p, t: anp.sum(_layer_norm(anp, *p) * t),
                lambda p, t: (F.layer_norm(p[0], shape[1:], *p[1:]) * t).sum(),
                lambda p, t: (_layer_norm(jnp, *p) * t).sum(),
            ],
        ),
        "GELU": (
            [x],
            t,
            [
                lambda p, t: (pt.nn.gelu(p[0]) * t).sum(),
                lambda p, t: anp.sum(0.5 * p[0] * (1 + asp.erf(p[0] * 0.5**0.5)) * t),
                lambda p, t: (F.gelu(p[0]) * t).sum(),
                lambda p, t: (jax.nn.gelu(p[0], approximate=False) * t).sum(),
            ],
        ),
    }


def _by_torch(loss: Function, params: list[Any], data: Any) -> Any:
    leaves = [x.detach().requires_grad_() for x in params]
    value = loss(leaves, data)
    return value, torch.autograd.grad(value, leaves)


def _compare(shape: tuple[int, int]) -> None:
    rows = []
    for name, (params, data, (ours, hips, eager, pure)) in _losses(shape).items():
        tensors = [torch.from_numpy(x) for x in params], torch.from_numpy(data)
        jitted = partial(
            jax.jit(jax.value_and_grad(pure)), [jnp.asarray(x) for x in params], jnp.asarray(data)
        )
        runs: dict[str, Run] = {
            "grad": partial(pt.value_and_grad(ours), params, data),
            "fuse(grad)": partial(pt.fuse(pt.value_and_grad(ours)), params, data),
            "grad, torch": partial(pt.value_and_grad(ours), *tensors),
            "our op, torch's autograd": partial(_by_torch, ours, *tensors),
            "HIPS": partial(autograd.value_and_grad(hips), params, data),
            "torch": partial(_by_torch, eager, *tensors),
            "jax.jit": lambda jitted=jitted: jax.block_until_ready(jitted()),  # type: ignore[misc]
        }
        for place in range(len(params)):
            check_agreement(name, {key: partial(lambda f, i: f()[1][i], f, place) for key, f in runs.items()})
        times = medians(runs)
        ratios = [times["HIPS"] / times["grad"], times["torch"] / times["grad"]]
        rows.append(
            [name, *(1e3 * each for each in times.values()), *ratios, times["jax.jit"] / times["fuse(grad)"]]
        )
    heads = ["loss", *runs, "grad x HIPS", "grad x torch", "fuse x jax.jit"]
    table(f"Value and gradient, {shape[0]} x {shape[1]} float32, in ms", heads, rows)


def large(ops: list[str]) -> None:
    _compare((16384, 1024))
    _compare((700, 1500))


_STEPS: dict[str, Function] = {
    "x * 1.0001": lambda xp, x, w: x * 1.0001,
    "x + x": lambda xp, x, w: x + x,
    "sin(x)": lambda xp, x, w: xp.sin(x),
    "x @ w": lambda xp, x, w: x @ w,
    "x[::-1]": lambda xp, x, w: x[::-1],
    "reshape": lambda xp, x, w: xp.reshape(x, (4,)),
    "x - mean(x)": lambda xp, x, w: x - xp.mean(x),
}


def _chain(step: Function, length: int, xp: Any, x: Any, w: Any) -> Any:
    xp = xp or pt.array_namespace(x)
    for _ in range(length):
        x = step(xp, x, w)
    return xp.sum(x)


def tiny(ops: list[str]) -> None:
    x, w, rows = np.linspace(0.1, 1, 4), np.eye(4), []
    for name, step, length in [*((name, step, 200) for name, step in _STEPS.items()), ("one call", None, 0)]:
        runs: dict[str, Run] = {
            "ours": partial(pt.grad(partial(_chain, step, length, None)), x, w),
            "HIPS": partial(autograd.grad(partial(_chain, step, length, anp)), x, w),
        }
        check_agreement(name, runs)
        ours, hips = (1e6 * each / max(length, 1) for each in medians(runs).values())
        rows.append([name, ours, hips, hips / ours])
    table("Forwards and backwards on 4 elements, in µs a step", ["step", "ours", "HIPS", "x HIPS"], rows)
    rows = []
    for length in (1000, 10_000, 100_000):
        gc.collect()
        start = time.perf_counter()
        pt.grad(partial(_chain, _STEPS["sin(x)"], length, None))(x, w)
        rows.append([length, 1e6 * (time.perf_counter() - start) / length])
    table("A chain of sines", ["length", "µs a step"], rows)


def _logistic(w: Any, x: Any, y: Any) -> Any:
    xp = pt.array_namespace(w, x)
    z = x @ w
    return xp.mean(xp.logaddexp(xp.zeros_like(z), z) - y * z)


def _rosenbrock(x: Any) -> Any:
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def batched(ops: list[str]) -> None:
    rng = np.random.default_rng(0)
    x, y, w = (
        rng.standard_normal((2000, 300)),
        rng.integers(0, 2, 2000).astype(float),
        rng.standard_normal(300) / 17,
    )
    narrow = w[:200], np.ascontiguousarray(x[:, :200]), y

    def one_by_one(f: Function, w: Any, *data: Any) -> Any:
        pull = pt.vjp(lambda w: pt.grad(f)(w, *data), w)[1]
        return np.stack([pull(row)[0] for row in np.eye(len(w))])

    def each_sample(w: Any, x: Any, y: Any) -> Any:
        return np.stack([pt.grad(_logistic)(w, *sample) for sample in zip(x, y, strict=True)])

    def per_sample(library: Any) -> Any:
        return library.vmap(library.grad(_logistic), (None, 0, 0))

    cases = {
        "per-sample gradients, 2,000 x 200": (narrow, each_sample, per_sample),
        "Hessian of Rosenbrock's function, 300": (
            (w,),
            partial(one_by_one, _rosenbrock),
            lambda m: m.hessian(_rosenbrock),
        ),
        "Hessian of a logistic loss, 2,000 x 300": (
            (w, x, y),
            partial(one_by_one, _logistic),
            lambda m: m.hessian(_logistic),
        ),
    }
    rows = []
    for name, (args, loop, make) in cases.items():
        single = [each.astype(np.float32) for each in args]
        jitted = partial(jax.jit(make(jax)), *map(jnp.asarray, single))
        runs: dict[str, Run] = {
            "ours": partial(make(pt), *single),
            "our loop": partial(loop, *single),
            "torch.func": partial(make(torch.func), *map(torch.from_numpy, single)),
            "jax.jit": lambda jitted=jitted: jitted().block_until_ready(),  # type: ignore[misc]
        }
        check_agreement(name, runs)
        rows.append([name, *(1e3 * each for each in medians(runs).values())])
    table("Batched derivatives, float32, in ms", ["work", *runs], rows)


def recording(ops: list[str]) -> None:
    """Time the tracing of operations whose results are dropped, so that no kernel runs."""
    x, w, rows = np.ones((512, 512)), np.eye(512), []
    steps = _STEPS | {
        "reshape": lambda xp, x, w: xp.reshape(x, (-1, 256)),
        "softmax": lambda xp, x, w: pt.nn.softmax(x),
    }

    def dropped(step: Function, x: Any, w: Any) -> None:
        xp, x = pt.array_namespace(x), x + 1
        for _ in range(25):
            step(xp, x, w)

    for name, step in steps.items():
        runs: dict[str, Run] = {
            "all": partial(pt.fuse(partial(dropped, step)), x, w),
            "none": partial(pt.fuse(partial(dropped, lambda xp, x, w: None)), x, w),
        }
        times = medians(runs)
        rows.append([name, 1e6 * (times["all"] - times["none"]) / 25])
    table("Recording inside fuse, in µs a step", ["step", "µs"], rows)


_MLP = """
import re, sys
import numpy as np, torch
import portensor as pt

def high_water():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024

def step(how, params, x):
    if how == "torch":
        leaves, h = [torch.from_numpy(p).requires_grad_() for p in params], torch.from_numpy(x)
        for w, b in zip(leaves[::2], leaves[1::2]):
            h = torch.nn.functional.gelu(torch.addmm(b, h, w))
        h = (h * h).mean()
        return torch.autograd.grad(h, leaves)

    def layer(h, w, b):
        return pt.nn.gelu(pt.mul_and_shift(h, w, b))

    def loss(params, h):
        for w, b in zip(params[::2], params[1::2]):
            h = (pt.checkpoint(layer) if "checkpoint" in how else layer)(h, w, b)
        return (h * h).mean()

    return (pt.fuse(pt.grad(loss)) if "fuse" in how else pt.grad(loss))(params, x)

rng = np.random.default_rng(0)
params = [rng.standard_normal(shape, np.float32) / 32 for _ in range(4) for shape in ((1024, 1024), (1024,))]
x = rng.standard_normal((16384, 1024), np.float32)
step(sys.argv[1], params, x[:512])
open("/proc/self/clear_refs", "w").write("5")
before = high_water()
step(sys.argv[1], params, x)
print(high_water() - before)
"""


def memory(ops: list[str]) -> None:
    ways = ["torch", "grad", "grad, checkpoint", "fuse(grad)", "fuse(grad), checkpoint"]
    peaks = [round(float(subprocess.check_output([sys.executable, "-c", _MLP, way]))) for way in ways]
    table("Peak memory of a 4-layer MLP's gradient, with activations of 64 MiB, in MiB", ways, [peaks])
