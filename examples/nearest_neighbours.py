"""Find the rows of a Zarr store of any size that are nearest to some queries by cosine, in one read."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import portensor as pt
from command_line import needs

with needs("dask"):
    import dask.array as da


@pt.fuse
def nearest(queries: Any, x: Any, k: int) -> tuple[Any, Any]:
    """Return the ``k`` best similarities for each query, and their rows. It runs on any backend."""
    xp, similarities = pt.array_namespace(x), pt.einsum("qd,nd->qn", pt.normalize(queries), pt.normalize(x))
    return pt.top_k(xp.where(xp.isnan(similarities), -xp.inf, similarities), k)  # NaN would rank first


def write_sample(directory: str) -> Path:
    rng, path = pt.random.default_rng(0, like=da.empty(0, dtype="float32")), Path(directory, "x.zarr")
    rng.normal(size=(100_000, 64), chunks=(20_000, -1)).to_zarr(path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", nargs="?", help="a Zarr array of shape (n, d); by default, a sample")
    parser.add_argument(
        "--queries", type=Path, help="an .npy file of shape (q, d); by default, the first 3 rows"
    )
    parser.add_argument("-k", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        x = da.from_zarr(arguments.store or write_sample(directory))
        queries = np.atleast_2d(np.load(arguments.queries) if arguments.queries else x[:3].compute())
        if x.ndim != 2 or queries.shape[1:] != x.shape[1:]:
            parser.error(f"need (n, d) rows and (q, d) queries, got {x.shape} and {queries.shape}")
        print(pt.explain(nearest, queries, x, arguments.k).splitlines()[0])
        similarities, rows = pt.compute(nearest(queries, x, arguments.k))
    for number, found in enumerate(zip(rows, similarities, strict=True)):
        print(
            f"query {number}:",
            ", ".join(f"row {row} ({value:.3f})" for row, value in zip(*found, strict=True)),
        )


if __name__ == "__main__":
    main()
