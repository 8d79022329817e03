"""One function, written once, on NumPy, on torch and on a Dask array read from a Zarr store."""

import importlib.util
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np

import portensor as pt


@pt.fuse
def classify(x: Any, gain: Any, offset: Any, weights: Any, bias: Any) -> Any:
    """Calibrate each feature, normalise each sample, and return class probabilities."""
    calibrated = pt.add_dim(pt.multiply_dim(x, gain, 1), offset, 1)
    hidden = pt.nn.gelu(pt.nn.layer_norm(calibrated))
    return pt.nn.softmax(pt.mul_and_shift(hidden, weights, bias))


def timed(run: Callable[[], Any]) -> tuple[Any, float]:
    """Return the result as a NumPy array, and the best of three times in milliseconds."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        result = np.asarray(run())
        times.append(1e3 * (time.perf_counter() - start))
    return result, min(times)


def main() -> None:
    rng = np.random.default_rng(0)
    x, *parameters = (rng.standard_normal(s, np.float32) for s in [(32768, 512), 512, 512, (512, 10), 10])
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder) / "x.zarr"
        da.from_array(x, chunks=(4096, -1)).to_zarr(store)
        runs = {"NumPy": lambda: classify(x, *parameters)}
        if importlib.util.find_spec("torch"):
            import torch

            runs["torch"] = lambda: classify(*map(torch.from_numpy, [x, *parameters]))
        runs["Dask, from Zarr"] = lambda: classify(da.from_zarr(store), *parameters).compute()

        expected = classify(*(each.astype(np.float64) for each in [x, *parameters]))
        print(f"classify() on {x.shape[0]} x {x.shape[1]} float32\n")
        print(f"{'backend':16}{'as written':>12}{'fused':>12}   largest difference from float64")
        for name, run in runs.items():
            with pt.plain():
                _, plain = timed(run)
            result, fused = timed(run)
            np.testing.assert_allclose(result, expected, atol=1e-4)
            print(f"{name:16}{plain:9.0f} ms{fused:9.0f} ms   {abs(result - expected).max():.1e}")
    print(f"\nThe plan on NumPy: {pt.explain(classify, x, *parameters)}")


if __name__ == "__main__":
    main()
