"""Sparse products beside SciPy's CSR, and quantizing beside torch. Ours take NumPy arrays."""

import tracemalloc
import warnings
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
import torch

import portensor as pt

from .timing import Run, check_agreement, medians, table


def _peak(run: Run) -> float:
    """Return the MiB that a call allocates at its peak, with its result."""
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def _random(rng: Any, size: int, count: int) -> Any:
    coordinates = rng.integers(size, size=(2, count), dtype=np.int32)
    return scipy.sparse.csr_array((rng.standard_normal(count, np.float32), coordinates), (size, size))


def _products(csr: Any, x: Any) -> dict[str, dict[str, Run]]:
    a, wide = pt.sparse.from_scipy(csr), np.ascontiguousarray(x.T)
    order = np.random.default_rng(0).permutation(csr.nnz)
    shuffled = pt.sparse.SparseMatrix(a.values[order], a.rows[order], a.columns[order], a.shape)
    return {
        "a @ x": {"ours": lambda: a @ x, "SciPy": lambda: csr @ x},
        "a.T @ x": {"ours": lambda: a.T @ x, "SciPy": lambda: csr.T @ x},
        "x @ a": {"ours": lambda: wide @ a, "SciPy": lambda: wide @ csr},
        "shuffled a @ x": {"ours": lambda: shuffled @ x, "SciPy": lambda: csr @ x},
    }


def sparse(only: list[str]) -> None:
    if only:
        return
    rng, rows = np.random.default_rng(0), []
    for size, count in ((1000, 10_000), (10_000, 1_000_000), (100_000, 1_000_000)):
        csr = _random(rng, size, count)
        for width in (1, 8, 64):
            x = rng.standard_normal((size, width) if width > 1 else size, np.float32)
            for name, runs in _products(csr, x).items():
                check_agreement(name, runs)
                ours, theirs = medians(runs, rounds=3, seconds=0.02, rest=0.005).values()
                times = [f"{1e3 * each:.3f}" for each in (ours, theirs)]
                rows.append([name, size, count, width, *times, ours / theirs, _peak(runs["ours"])])
    heads = [
        "product",
        "rows",
        "entries",
        "columns of x",
        "ours",
        "SciPy CSR",
        "ours / SciPy",
        "our peak MiB",
    ]
    table("A square float32 matrix with uniformly random entries, times a dense one, in ms", heads, rows)


def _per_tensor(x: Any) -> Any:
    low, high = torch.aminmax(x)
    return torch.quantize_per_tensor(x, float(max(-low, high)) / 127, 0, torch.qint8)


def _per_row(x: Any, length: int) -> Any:
    rows = x.view(-1, length)
    steps = torch.maximum(-rows.amin(1), rows.amax(1)) / 127
    return torch.quantize_per_channel(rows, steps, torch.zeros(len(rows), dtype=torch.int64), 0, torch.qint8)


def _packed(x: Any, length: int, bits: int) -> Any:
    """torch's own packed rows. They have an offset too, so their codes are not ours."""
    return getattr(torch.ops.quantized, f"embedding_bag_{bits}bit_prepack")(x.view(-1, length))


def _by_formula(x: Any, length: int, bits: int) -> Any:
    rows, count = x.view(-1, length), 8 // bits
    scales = (2 ** (bits - 1) - 1) / torch.maximum(-rows.amin(1, True), rows.amax(1, True))
    codes = (rows * scales).round_().to(torch.int8).view(len(x), -1)
    if bits == 8:
        return codes
    fields = codes.view(torch.uint8).bitwise_and_(2**bits - 1)
    packed = fields[:, ::count].clone()
    for place in range(1, count):
        packed |= fields[:, place::count] << place * bits
    return packed


def quantizing(only: list[str]) -> None:
    if only:
        return
    warnings.filterwarnings("ignore", "torch.quantize_per_tensor")  # which is deprecated
    rng, rows = np.random.default_rng(0), []
    for size in (1024, 4096):
        x = rng.standard_normal((size, size), np.float32)
        t = torch.from_numpy(x)
        for bits, name, options, length, native in [
            (8, "tensor", {}, x.size, _per_tensor),
            (8, "row", {"axis": 0}, size, partial(_per_row, length=size)),
            (8, "block of 32", {"block": 32}, 32, partial(_per_row, length=32)),
            (4, "row", {"axis": 0}, size, partial(_packed, length=size, bits=4)),
            (4, "block of 32", {"block": 32}, 32, partial(_packed, length=32, bits=4)),
            (2, "block of 32", {"block": 32}, 32, partial(_packed, length=32, bits=2)),
        ]:
            runs = {
                "ours": partial(pt.quantize.quantize, x, bits, **options),
                "native": partial(native, t),
                "formula": partial(_by_formula, t, length, bits),
            }
            assert np.mean(runs["ours"]().codes != runs["formula"]().numpy()) < 1e-4  # near ties differ
            ours, *theirs = medians(runs, rounds=3, seconds=0.02).values()
            rows.append([size, bits, name, *[1e3 * each for each in (ours, *theirs)], ours / min(theirs)])
    heads = ["side", "bits", "a limit for each", "ours", "torch's op", "torch by formula", "ours / best"]
    table("Calibrating and quantizing a square float32 matrix, in ms", heads, rows)

    rows = []
    for bits, options in ((8, {"axis": 0}), (4, {"block": 32})):
        w = pt.quantize.quantize(x, bits, **options)
        dense = pt.quantize.dequantize(w)
        for count in (1, 256):
            runs = {
                "ours": partial(pt.nn.linear, x[:count], w),
                "expanded": lambda w=w, count=count: x[:count] @ pt.quantize.dequantize(w).T,
                "dense": partial(np.matmul, x[:count], dense.T),
            }
            check_agreement("linear", runs)
            times = medians(runs, rounds=3, seconds=0.02, rest=0.1).values()
            rows.append([bits, count, *[1e3 * each for each in times], _peak(runs["ours"])])
    heads = ["bits", "rows of x", "ours", "dequantize, then @", "float32 weights", "our peak MiB"]
    table("nn.linear with 4096 x 4096 weights, which are 64 MiB in float32, in ms", heads, rows)
