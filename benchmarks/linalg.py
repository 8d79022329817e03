"""Solves, the matrix exponential and LU beside SciPy, and two likelihoods beside JAX."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import jax.scipy.special
import numpy as np
import scipy.linalg

import portensor as pt

from .models import _example
from .timing import check_agreement, medians, table

OPS = {"cho_solve", "expm", "lstsq", "lu", "solve_triangular"}
_SIZES = (20, 50, 100, 200, 400, 1000, 2000), (1000, 20_000, 1_000_000)


def _cases() -> Iterator[tuple[str, str, tuple[Any, ...], dict[str, Any]]]:
    """Yield an op's name, a label, and arguments that suit both libraries."""
    draw = np.random.default_rng(0).standard_normal
    for stack, n in [((), 4), ((), 32), ((), 100), ((), 300), ((), 1000), ((1000,), 4), ((100,), 64)]:
        label, a = " x ".join(map(str, (*stack, n, n))), draw((*stack, n, n)) / n**0.5
        factor = np.linalg.cholesky(a @ a.mT + np.eye(n))
        for side, b in [("a vector", draw((*stack, n, 1)) if stack else draw(n)), ("a square", a)]:
            yield "solve_triangular", f"{label}, {side}", (factor, b), {"lower": True}
            yield "cho_solve", f"{label}, {side}", ((factor, True), b), {}
        yield "expm", label, (a,), {}
        yield "lu", label, (a,), {}
        tall = draw((*stack, 2 * n, n // 2))
        yield "lstsq", " x ".join(map(str, tall.shape)), (tall, draw((*stack, 2 * n, 1))), {}
    yield "lstsq", "100000 x 20", (draw((100_000, 20)), draw(100_000)), {}


def _first(function: Any) -> Any:
    return result[0] if isinstance(result := function(), (tuple, list)) else result


def against_scipy(ops: list[str]) -> None:
    rows = []
    for name, label, args, options in sorted(_cases(), key=lambda case: case[0]):
        if not ops or name in ops:
            runs = {
                library.__name__: partial(getattr(library, name), *args, **options)
                for library in (pt, scipy.linalg)
            }
            check_agreement(f"{name}, {label}", {key: partial(_first, run) for key, run in runs.items()})
            # Each has a BLAS of its own, whose threads spin for about 0.1 s after a call.
            ours, theirs = medians(runs, rounds=2, seconds=0.02, rest=0.12).values()
            rows.append([name, label, ours * 1e6, theirs * 1e6, ours / theirs])
    table(
        "Linear algebra in float64, in microseconds",
        ["op", "shape", "portensor", "SciPy", "ours / SciPy"],
        rows,
    )


def _process_in_jax(logs: Any, t: Any, y: Any) -> Any:
    scale, length, noise = jnp.exp(logs)
    kernel = scale**2 * jnp.exp(-0.5 * ((t[:, None] - t[None, :]) / length) ** 2) + noise**2 * jnp.eye(len(t))
    factor = jnp.linalg.cholesky(kernel)
    white = jax.scipy.linalg.solve_triangular(factor, y, lower=True)
    return jnp.mean(0.5 * white**2 + jnp.log(jnp.diagonal(factor))) + 0.5 * math.log(2 * math.pi)


def _regression_in_jax(params: Any, x: Any, counts: Any) -> Any:
    size, odds, gammaln = jnp.exp(params[-1]), x @ params[:-1] - params[-1], jax.scipy.special.gammaln
    ways = gammaln(counts + size) - gammaln(size) - gammaln(counts + 1)
    return jnp.mean((counts + size) * jnp.logaddexp(0.0, odds) - counts * odds - ways)


def likelihoods(ops: list[str]) -> None:
    """Time the value and the gradient of the example's two models, as its optimiser asks for them."""
    example, rows = _example("likelihoods"), []
    models = [
        ("Gaussian process", example.process_loss, _process_in_jax, example.process_sample, 3),
        ("negative binomial", example.regression_loss, _regression_in_jax, example.regression_sample, 5),
    ]
    with jax.enable_x64(True):
        for (name, ours, theirs, sample, count), sizes in zip(models, _SIZES, strict=True):
            for size in sizes:
                arrays = np.full(count, -0.5), *sample(size)
                step, given = jax.jit(jax.value_and_grad(theirs)), list(map(jnp.asarray, arrays))
                runs = {
                    "jit": partial(pt.jit(pt.value_and_grad(ours)), *arrays),
                    "jax.jit": lambda step=step, given=given: jax.block_until_ready(step(*given)),
                }
                check_agreement(name, {key: lambda run=run: run()[1] for key, run in runs.items()})
                first, second = medians(runs, rounds=3, rest=0.12).values()
                rows.append([name, size, first * 1e6, second * 1e6, second / first])
    heads = ["model", "points", "jit on NumPy", "jax.jit", "speed-up"]
    table("The value and the gradient of a likelihood in float64, in microseconds", heads, rows)
