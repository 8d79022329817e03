"""Train a two-layer classifier on a Zarr store of any size, with one read of the data for each step."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import portensor as pt
from command_line import needs

with needs("dask"):
    import dask.array as da


def logits(params: dict[str, Any], x: Any) -> Any:
    hidden = pt.nn.gelu(pt.mul_and_shift(x, params["w1"], params["b1"]))
    return pt.mul_and_shift(hidden, params["w2"], params["b2"])


def loss(params: dict[str, Any], x: Any, labels: Any, mean: Any, deviation: Any) -> tuple[Any, Any]:
    """Return the cross-entropy, and the share of the rows that are classified rightly."""
    xp, scores = pt.array_namespace(x), pt.nn.log_softmax(logits(params, (x - mean) / deviation))
    of_labels = pt.take_along_axis(scores, labels[:, None])[:, 0]
    return -xp.mean(of_labels), xp.mean(xp.astype(of_labels == xp.max(scores, axis=1), xp.float32))


def train(x: Any, labels: Any, hidden: int, steps: int, rate: float) -> dict[str, Any]:
    """Descend with momentum on the whole data set."""
    (mean, variance), top = pt.compute((pt.moments(x, axis=0), labels.max()))
    deviation, classes, rng = (
        np.sqrt(np.where(variance > 0, variance, 1)),
        int(top) + 1,
        pt.random.default_rng(0),
    )
    params = {
        "w1": pt.random.kaiming_normal(rng, (hidden, x.shape[1]), dtype="float32").T,
        "b1": np.zeros(hidden, "float32"),
        "w2": pt.random.xavier_normal(rng, (classes, hidden), dtype="float32").T,
        "b2": np.zeros(classes, "float32"),
    }
    step, velocity = pt.value_and_grad(loss, has_aux=True), dict.fromkeys(params, 0.0)
    print(pt.explain(step, params, x, labels, mean, deviation).splitlines()[0])
    for number in range(1, steps + 1):
        (value, accuracy), gradients = pt.compute(step(params, x, labels, mean, deviation))
        velocity = {name: 0.8 * velocity[name] + gradients[name] for name in params}
        params = {name: params[name] - rate * velocity[name] for name in params}
        print(f"step {number}: loss {value:.4f}, accuracy {accuracy:.3f}")
    return params | {"mean": mean, "deviation": deviation}


def write_sample(directory: str) -> tuple[Path, Path]:
    """Write noisy points around five centres, with their labels."""
    rng = pt.random.default_rng(1, like=da.empty(0, dtype="float32"))
    labels = rng.integers(5, size=40_000, chunks=10_000)
    x = pt.take(rng.normal(size=(5, 32)), labels) + rng.normal(size=(40_000, 32), chunks=(10_000, -1))
    paths = Path(directory, "x.zarr"), Path(directory, "labels.zarr")
    for array, path in zip((x, labels), paths, strict=True):
        array.to_zarr(path)
    return paths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "stores", nargs="*", help="features (n, d) and integer labels (n,); by default, a sample"
    )
    parser.add_argument("--hidden", type=int, default=64)
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--rate", type=float, default=0.1)
    parser.add_argument("--save", type=Path, help="an .npz file for the weights")
    arguments = parser.parse_args()
    if len(arguments.stores) not in (0, 2):
        parser.error("give two stores, the features and the labels")
    with tempfile.TemporaryDirectory() as directory:
        x, labels = map(da.from_zarr, arguments.stores or write_sample(directory))
        if x.ndim != 2 or labels.shape != x.shape[:1] or labels.dtype.kind not in "iu":
            parser.error(
                f"need (n, d) features and (n,) integers, got {x.shape} and {labels.dtype}{labels.shape}"
            )
        params = train(x.astype("float32"), labels, arguments.hidden, arguments.steps, arguments.rate)
    if arguments.save:
        np.savez(arguments.save, **params)


if __name__ == "__main__":
    main()
