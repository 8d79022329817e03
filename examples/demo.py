"""Show what portensor gives: one code path, gradients, compiled speed and bounded memory."""

import importlib
import importlib.util
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np

import portensor as pt
from command_line import needs

with needs("dask"):
    import dask.array as da

MIB = 1 << 20


def loss(weights: Any, x: Any, y: Any) -> Any:
    """The loss of a logistic regression on standardised features."""
    xp = pt.array_namespace(x)
    logits = pt.standardize(x, axis=0) @ weights
    return xp.mean(pt.nn.softplus(logits) - y * logits)


def softmax(x: Any) -> Any:
    """Plain NumPy: a few steps on a large array."""
    e = np.exp(x - x.max(axis=1, keepdims=True))
    return e / e.sum(axis=1, keepdims=True)


def diffuse(start: Any) -> Any:
    """Plain NumPy: a Python loop that writes in place."""
    u = start.copy()
    for _ in range(200):
        u[1:-1] += 0.25 * (u[2:] - 2 * u[1:-1] + u[:-2])
    return u


def show_backends(inputs: list[np.ndarray]) -> None:
    print("1. One code path: the same loss() on each library that is installed\n")
    arrays = {"NumPy": inputs, "Dask": [da.from_array(each, chunks=250) for each in inputs]}
    for name, module in [("torch", "torch"), ("JAX", "jax.numpy")]:
        if importlib.util.find_spec(name.lower()):
            arrays[name] = [importlib.import_module(module).asarray(each) for each in inputs]
    for name, arguments in arrays.items():
        value, gradient = pt.to_numpy(pt.value_and_grad(loss)(*arguments))
        np.testing.assert_allclose(value, loss(*inputs), rtol=1e-5)
        print(f"   {name:8}loss {value:.5f}   gradient {gradient.round(5)}")


def show_gradient(inputs: list[np.ndarray]) -> None:
    print("\n2. Gradients: pt.grad(loss) beside finite differences, in float64\n")
    weights, *data = (each.astype(np.float64) for each in inputs)
    gradient, size = pt.grad(loss)(weights, *data), 1e-6
    steps = size * np.eye(len(weights))
    estimate = np.asarray([loss(weights + h, *data) - loss(weights - h, *data) for h in steps]) / (2 * size)
    np.testing.assert_allclose(gradient, estimate, atol=1e-8)
    print(f"   pt.grad             {gradient}\n   finite differences  {estimate}")


def milliseconds(function: Callable[[Any], Any], x: np.ndarray, calls: int) -> float:
    """Return the time of the quickest of some calls."""
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        function(x)
        times.append(time.perf_counter() - start)
    return 1e3 * min(times)


def show_speed(rng: np.random.Generator) -> None:
    print("\n3. Compiled speed: unchanged NumPy code. The first call compiles it\n")
    print(f"   {'':36}{'NumPy':>11}{'first call':>13}{'warm call':>13}{'speed-up':>10}")
    for name, transform, function, x in [
        ("pt.fuse(softmax), 64 MiB", pt.fuse, softmax, rng.standard_normal((16384, 1024), np.float32)),
        ("pt.jit(diffuse), 200 steps of 1,000", pt.jit, diffuse, rng.random(1000)),
    ]:
        compiled = transform(function)
        first, warm, plain = (milliseconds(f, x, n) for f, n in [(compiled, 1), (compiled, 7), (function, 7)])
        np.testing.assert_allclose(compiled(x), function(x), rtol=1e-4)
        print(f"   {name:36}{plain:8.2f} ms{first:10.0f} ms{warm:10.2f} ms{plain / warm:9.1f}x")


def peak_memory(lazy: Any) -> int:
    """Compute a Dask array, and return the most bytes that NumPy and Python held for it at once."""
    tracemalloc.start()
    try:
        lazy.compute(num_workers=2)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def show_memory() -> None:
    print("\n4. Bounded memory: the gradient of the same loss() on Dask, on two threads\n")
    rng, columns = da.random.default_rng(0), 256
    for rows in (1 << 18, 1 << 20):
        x = rng.random((rows, columns), dtype=np.float32, chunks=(8192, -1))
        y = rng.random(rows, dtype=np.float32, chunks=8192).round()
        peak = peak_memory(pt.grad(loss)(np.zeros(columns, np.float32), x, y))
        print(f"   {x.nbytes // MIB:5,} MiB of data, in chunks of 8 MiB: at most {peak // MIB} MiB allocated")


def main() -> None:
    rng = np.random.default_rng(0)
    weights, x = rng.standard_normal(3, np.float32), rng.standard_normal((1000, 3), np.float32)
    inputs = [weights, x, (x[:, 0] > 0).astype(np.float32)]
    show_backends(inputs)
    show_gradient(inputs)
    show_speed(rng)
    show_memory()


if __name__ == "__main__":
    main()
