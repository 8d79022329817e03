"""Find the principal components of a Zarr store of any height, and write each row's scores to another."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import portensor as pt
from command_line import needs

with needs("dask"):
    import dask.array as da

#: The standard deviations along the sample's components. Noise of 0.1 is added in every direction.
SPREADS = (8.0, 4.0, 2.0)


@pt.fuse
def pca(x: Any, count: int) -> tuple[Any, Any, Any, Any]:
    """Return the mean, the first components, their variances and the total variance, on any backend.

    The triangle ``R`` has the singular values and right vectors of the data. Unlike a covariance matrix, it
    does not square the condition number, so small components keep their digits.
    """
    xp = pt.array_namespace(x)
    mean = xp.mean(x, axis=0)
    _, r = xp.linalg.qr(x - mean)  # Dask never computes the Q that nothing uses.
    _, values, components = xp.linalg.svd(r)
    variances = values * values / (x.shape[0] - 1)
    return mean, components[:count, :], variances[:count], xp.sum(variances)


@pt.fuse
def scores(x: Any, mean: Any, components: Any) -> Any:
    """Return the coordinates of each row along the components."""
    return (x - mean) @ components.T


def write_sample(directory: str, rows: int, columns: int = 64) -> Path:
    rng, path = pt.random.default_rng(0, like=da.empty(0)), Path(directory, "x.zarr")
    directions = np.linalg.qr(np.random.default_rng(0).standard_normal((columns, len(SPREADS))))[0] * SPREADS
    hidden, noise = (rng.normal(size=(rows, n), chunks=(1 << 15, -1)) for n in (len(SPREADS), columns))
    pt.mul_and_shift(hidden, directions.T, noise / 10 + 100).to_zarr(path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", nargs="?", help="a Zarr array of shape (n, d); by default, a sample")
    parser.add_argument("-k", type=int, default=3, help="the number of components")
    parser.add_argument("--rows", type=int, default=200_000, help="the height of the sample")
    parser.add_argument("--scores", type=Path, help="a new Zarr store for the scores, of shape (n, k)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        x = da.from_zarr(arguments.store or write_sample(directory, arguments.rows))
        if x.ndim != 2 or x.shape[0] < 2 or not 0 < arguments.k <= min(x.shape):
            parser.error(f"need a matrix of 2 or more rows with {arguments.k} components, got {x.shape}")
        mean, components, variances, total = pt.compute(pca(x, arguments.k))
        if arguments.scores:
            scores(x, mean, components).to_zarr(arguments.scores)
    for number, variance in enumerate(variances):
        print(f"component {number}: deviation {variance**0.5:.3f}, {variance / total:.1%} of the variance")


if __name__ == "__main__":
    main()
