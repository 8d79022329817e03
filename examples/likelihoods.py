"""Fit a Gaussian process and a negative binomial regression by maximum likelihood, on each backend."""

import argparse
import importlib.util
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import portensor as pt
from command_line import needs, positive, run

#: What the samples are drawn from: a scale, a length and a noise, and then coefficients and a dispersion.
PROCESS, REGRESSION = (1.0, 0.7, 0.2), (1.0, 0.5, -0.3, 0.2, 4.0)


def process_loss(logs: Any, t: Any, y: Any) -> Any:
    """The negative log marginal likelihood, for each point, with a squared exponential kernel."""
    xp, count = pt.array_namespace(logs, t), t.shape[0]
    scale, length, noise = xp.exp(logs[0]), xp.exp(logs[1]), xp.exp(logs[2])
    gaps = (t[:, None] - t[None, :]) / length
    kernel = scale**2 * xp.exp(-0.5 * gaps**2) + noise**2 * xp.eye(count, dtype=t.dtype)
    factor = xp.linalg.cholesky(kernel)
    white = pt.solve_triangular(factor, y, lower=True)
    return xp.mean(0.5 * white**2 + xp.log(xp.linalg.diagonal(factor))) + 0.5 * math.log(2 * math.pi)


def regression_loss(params: Any, x: Any, counts: Any) -> Any:
    """The mean negative log likelihood of counts whose log mean is linear. The dispersion's log is last."""
    xp, gammaln = pt.array_namespace(params, x), pt.special.gammaln
    size, odds = xp.exp(params[-1]), x @ params[:-1] - params[-1]
    ways = gammaln(counts + size) - gammaln(size) - gammaln(counts + 1)
    return xp.mean((counts + size) * xp.logaddexp(0.0, odds) - counts * odds - ways)


def process_sample(count: int) -> tuple[Any, Any]:
    rng, (scale, length, noise) = np.random.default_rng(0), PROCESS
    t = rng.uniform(0, count / 8, count)
    kernel = scale**2 * np.exp(-0.5 * (np.subtract.outer(t, t) / length) ** 2) + noise**2 * np.eye(count)
    return t, np.linalg.cholesky(kernel) @ rng.standard_normal(count)


def regression_sample(count: int) -> tuple[Any, Any]:
    rng, (*coefficients, size) = np.random.default_rng(0), REGRESSION
    x = np.column_stack([np.ones(count), rng.standard_normal((count, len(coefficients) - 1))])
    return x, rng.negative_binomial(size, size / (size + np.exp(x @ coefficients))).astype(float)


def loader(backend: str) -> Callable[[Any], Any]:
    """Return the function that moves a NumPy array to a backend."""
    if backend == "jax":
        importlib.import_module("jax").config.update("jax_enable_x64", True)
    module = importlib.import_module({"dask": "dask.array", "jax": "jax.numpy"}.get(backend, backend))
    return module.asarray if backend != "dask" else lambda x: module.from_array(x, chunks=5000)


def fit(loss: Callable[..., Any], start: Any, data: tuple[Any, ...], backend: str) -> Any:
    """Minimise a loss with SciPy, and return the parameters."""
    with needs("scipy"):
        from scipy.optimize import minimize

    load, step = loader(backend), pt.jit(pt.value_and_grad(loss))
    arrays = [load(x) for x in data]

    def objective(params: Any) -> tuple[float, Any]:
        value, gradient = pt.to_numpy(step(load(params), *arrays))
        return float(value), gradient

    return minimize(objective, start, jac=True, method="L-BFGS-B", bounds=[(-5, 5)] * len(start), tol=1e-10).x


def main() -> None:
    known = ["numpy", "torch", "jax", "dask"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--backend", action="append", choices=known, help="by default, all that are installed"
    )
    parser.add_argument("--points", type=positive, default=400, help="the size of the process's sample")
    parser.add_argument("--rows", type=positive, default=20_000, help="the size of the regression's sample")
    arguments = parser.parse_args()
    points, rows = process_sample(arguments.points), regression_sample(arguments.rows)

    def show(source: str, model: str, values: Any) -> None:
        print(f"{source:6} {model:10}", *[f"{value:6.3f}" for value in values])

    show("true", "process", PROCESS)
    show("true", "regression", REGRESSION)
    for backend in arguments.backend or filter(importlib.util.find_spec, known):
        if backend != "dask":  # A Cholesky factor needs its whole matrix, so Dask would gain nothing.
            show(backend, "process", np.exp(fit(process_loss, np.zeros(3), points, backend)))
        *coefficients, log_size = fit(regression_loss, np.zeros(len(REGRESSION)), rows, backend)
        show(backend, "regression", [*coefficients, math.exp(log_size)])


if __name__ == "__main__":
    run(main)
