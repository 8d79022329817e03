"""Comparisons with the formula by hand, on the same backend."""

from collections.abc import Callable
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import torch

import portensor as pt

from .cases import make_cases, product_case
from .timing import check_agreement, medians, table


def small(ops: list[str]) -> None:
    rows = []
    for name, case in (make_cases((10, 10)) | {"mul_and_shift": product_case(10, 10, 10)}).items():
        if not ops or name in ops:
            tensors = [torch.from_numpy(x) for x in case.arrays]
            runs = {
                "ours": partial(case.ours, *case.arrays),
                "by hand": partial(case.numpy, *case.arrays),
                "ours, torch": partial(case.ours, *tensors),
                "torch": partial(case.torch, *tensors),
            }
            check_agreement(name, runs)
            ours, hand, on_torch, native = (1e6 * t for t in medians(runs, 9, 0.01, rest=0).values())
            rows.append([name, ours, hand, ours - hand, on_torch, native])
    table("100 elements, in µs", ["op", "ours", "NumPy by hand", "extra", "ours, torch", "torch's own"], rows)


def _every_other(x: Any) -> Any:
    return np.repeat(x, 2, axis=-1)[..., ::2]


_LAYOUTS: dict[str, Callable[[Any], Any]] = {
    "C": np.asarray,
    "transposed": np.asfortranarray,
    "every other": _every_other,
    "reversed": lambda x: x[::-1, ..., ::-1],
}
_SHAPES = [
    (30, 33),
    (100, 90),
    (130, 131),
    (500, 300),
    (2000, 2100),
    (700_001, 3),
    (5, 400_000),
    (50_000, 40),
]
_SWEEP = [
    *((shape, axis, "float32", "C") for shape in _SHAPES for axis in (0, -1)),
    *(((2000, 2100), axis, "float32", layout) for layout in list(_LAYOUTS)[1:] for axis in (0, -1)),
    *(((64, 48, 29, 31), axis, "float32", "C") for axis in (1, 2)),
    ((200_000, 3, 3), 1, "float32", "C"),
    *(
        (shape, -1, dtype, "C")
        for shape in [(150, 200), (2000, 2100)]
        for dtype in ("float64", "int32", "int8")
    ),
]


def layouts(ops: list[str]) -> None:
    """Time every op over sizes, axes, dtypes and layouts. 5 µs is allowed for the fixed cost of a call."""
    rows = []
    for shape, axis, dtype, layout in _SWEEP:
        ratios = {}
        for name, case in make_cases(shape, axis, dtype, _LAYOUTS[layout]).items():
            integral = name in ("multiply_dim", "add_dim", "multiply_broadcast", "outer", "concatenate")
            if (not ops or name in ops) and (integral or dtype.startswith("float")):
                runs = {
                    "ours": partial(case.ours, *case.arrays),
                    "by hand": partial(case.numpy, *case.arrays),
                }
                # NumPy's own float32 sums are too inaccurate along long axes to compare with.
                wide = [x.astype(float) if x.dtype.kind == "f" else x for x in case.arrays]
                check_agreement(name, {"float64": partial(case.numpy, *wide), "ours": runs["ours"]})
                times = medians(runs, 3, 0.005, rest=0)
                ratios[name] = (times["by hand"] + 5e-6) / times["ours"]
        if ratios:
            worst = min(ratios, key=ratios.__getitem__)
            rows.append(
                [shape, axis, dtype, layout, float(np.median(list(ratios.values()))), ratios[worst], worst]
            )
    table(
        "Times as fast as NumPy by hand",
        ["shape", "axis", "dtype", "layout", "median", "worst", "worst op"],
        rows,
    )


def _pairwise(x: Any) -> Any:
    xp = pt.array_namespace(x)
    points = x[: 1 << x.shape[0].bit_length() // 2 + 3, :3]
    return xp.sqrt(xp.sum((points[:, None, :] - points[None, :, :]) ** 2, axis=-1))


def _standardize(x: Any) -> Any:
    xp = pt.array_namespace(x)
    return (x - xp.mean(x, axis=0)) / xp.std(x, axis=0)


def _swish_norm(x: Any) -> Any:
    xp = pt.array_namespace(x)
    y = x / (1 + xp.exp(-x))
    return y / xp.sqrt(xp.mean(y * y, axis=-1, keepdims=True) + 1e-6)


def _stencil(x: Any) -> Any:
    return 0.25 * (x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:])


def _symmetrize(x: Any) -> Any:
    square = x[: x.shape[1]]
    return (square + square.T) / 2


def fused(ops: list[str]) -> None:
    rows = []
    for function in (_swish_norm, _standardize, _stencil, _pairwise, _symmetrize):
        row: list[Any] = [function.__name__.lstrip("_")]
        for shape in [(10, 10), (64, 64), (256, 256), (1000, 1000), (8000, 2000)]:
            x = np.random.default_rng(0).standard_normal(shape, np.float32)
            for array in [x, torch.from_numpy(x)] if shape[0] == 8000 else [x]:
                runs = {"plain": partial(function, array), "fused": partial(pt.fuse(function), array)}
                check_agreement(row[0], runs)
                times = medians(runs, 3, 0.02)
                row.append(times["plain"] / times["fused"])
        rows.append(row)
    heads = ["function", "10²", "64²", "256²", "1000²", "8000 x 2000", "the same on torch"]
    table("fuse(f) on NumPy: times as fast as f", heads, rows)


def on_dask(ops: list[str]) -> None:
    rows = []
    for name, case in make_cases((32768, 1024)).items():
        if (
            name in (ops or ("multiply_dim", "softmax", "logsumexp", "layer_norm", "gelu"))
            and case.arrays[0].ndim == 2
        ):
            lazy = [da.from_array(x, chunks=(4096, -1)).persist() if x.ndim == 2 else x for x in case.arrays]
            runs = {
                "ours": lambda case=case, lazy=lazy: case.ours(*lazy).persist(),
                "by hand": lambda case=case, lazy=lazy: case.numpy(*lazy).persist(),
            }
            check_agreement(name, runs)  # type: ignore[arg-type]
            ours, hand = medians(runs, 3).values()  # type: ignore[arg-type]
            rows.append([name, 1e3 * ours, 1e3 * hand, hand / ours])
    table(
        "Dask, 128 MiB persisted in 16 MiB chunks, in ms", ["op", "ours", "Dask by hand", "x by hand"], rows
    )
