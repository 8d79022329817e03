"""Relax a cluster of 13 atoms with ``scipy.optimize``, with forces from ``pt.grad``, on each backend."""

import argparse
import importlib.util
from collections.abc import Callable
from typing import Any

import array_api_compat
import numpy as np

import portensor as pt
from command_line import needs

with needs("scipy"):
    from scipy.optimize import minimize

#: The energy of the icosahedron, which is the global minimum for 13 atoms.
LOWEST = -44.326801


def energy(positions: Any) -> Any:
    """The potential, in plain array API code that knows nothing of portensor."""
    xp = array_api_compat.array_namespace(positions)
    gaps = positions[:, None, :] - positions[None, :, :]
    itself = xp.eye(positions.shape[0], dtype=xp.bool, device=array_api_compat.device(positions))
    inverse6 = xp.where(itself, 1.0, xp.sum(gaps * gaps, axis=-1)) ** -3
    return 2 * xp.sum(inverse6 * (inverse6 - 1))


def shaken_icosahedron() -> Any:
    """Return a central atom and twelve around it, each well off its place."""
    golden = (1 + 5**0.5) / 2
    corners = [np.roll([0, a, b * golden], turn) for a in (1, -1) for b in (1, -1) for turn in range(3)]
    return np.vstack([np.zeros(3), *corners]) * 0.6 + np.random.default_rng(0).normal(0, 0.1, (13, 3))


def loader(backend: str) -> Callable[[Any], Any]:
    """Return the function that moves a NumPy array to a backend."""
    if backend == "jax":
        importlib.import_module("jax").config.update("jax_enable_x64", True)
    module = importlib.import_module({"dask": "dask.array", "jax": "jax.numpy"}.get(backend, backend))
    return module.asarray if backend != "dask" else lambda x: module.from_array(x, chunks=(7, 3))


def relax(backend: str) -> Any:
    """Minimise the energy, and return SciPy's result."""
    load, step = loader(backend), pt.value_and_grad(energy)

    def objective(flat: Any) -> tuple[float, Any]:
        value, gradient = pt.to_numpy(step(load(flat.reshape(-1, 3))))
        return float(value), gradient.ravel()

    return minimize(objective, shaken_icosahedron().ravel(), jac=True, method="L-BFGS-B")


def main() -> None:
    known = ["numpy", "torch", "dask", "jax", "cupy", "array_api_strict"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--backend", action="append", choices=known, help="by default, all that are installed"
    )
    for backend in parser.parse_args().backend or filter(importlib.util.find_spec, known):
        result = relax(backend)
        print(f"{backend:17} energy {result.fun:.6f} after {result.nfev} steps (the minimum is {LOWEST})")


if __name__ == "__main__":
    main()
