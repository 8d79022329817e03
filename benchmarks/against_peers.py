"""Comparisons with torch, torch.compile, jax.jit and a copy."""

import statistics
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from portensor.targets.cpu.pool import thread_count

from .cases import Case, make_cases, product_case
from .timing import Run, check_agreement, medians, table

HEADLINE = ["multiply_dim", "div_dim", "outer", "softmax", "logsumexp", "layer_norm", "gelu"]
PEERS = ["torch", "torch.compile", "jax.jit"]
_POOL = ThreadPoolExecutor(thread_count())


def _copy(size: int) -> Run:
    """Return a threaded copy of ``size`` bytes, between arrays that already exist."""
    sources, targets = (np.array_split(np.ones(size, np.uint8), thread_count()) for _ in range(2))
    return lambda: list(_POOL.map(np.copyto, targets, sources))


def _compare(title: str, cases: dict[str, Case], rest: float = 0.03) -> None:
    rows: list[list[Any]] = []
    for name, case in cases.items():
        tensors, arrays = [torch.from_numpy(x) for x in case.arrays], [jnp.asarray(x) for x in case.arrays]
        torch.compiler.reset()
        jitted = partial(jax.jit(case.jax), *arrays)
        runs: dict[str, Run] = {
            "ours": partial(case.ours, *case.arrays),
            "ours, torch": partial(case.ours, *tensors),
            "NumPy": partial(case.numpy, *case.arrays),
            "torch": partial(case.torch, *tensors),
            "torch.compile": partial(torch.compile(case.torch, dynamic=False), *tensors),
            "jax.jit": lambda jitted=jitted: jitted().block_until_ready(),  # type: ignore[misc]
        }
        check_agreement(name, runs)
        runs["copy"] = _copy(runs["ours"]().nbytes // 2 + sum(x.nbytes for x in case.arrays) // 2)
        times = medians(runs, rest=rest)
        ratios = [min(times[peer] for peer in PEERS) / times["ours"], times["NumPy"] / times["ours"]]
        rows.append([name, *(1e3 * seconds for seconds in times.values()), *ratios])
    if len(headline := [row for row in rows if row[0] in HEADLINE]) > 1:
        means = [statistics.geometric_mean(row[column] for row in headline) for column in (-2, -1)]
        rows.insert(len(headline), ["geometric mean", *[""] * len(runs), *means])
    table(f"{title}, in ms", ["op", *runs, "x fastest peer", "x NumPy"], rows)


def _chosen(shape: tuple[int, ...], ops: list[str]) -> dict[str, Case]:
    cases = make_cases(shape)
    return {name: cases[name] for name in dict.fromkeys([*HEADLINE, *cases]) if name in (ops or cases)}


def large(ops: list[str]) -> None:
    _compare("16384 x 1024 float32 (64 MiB)", _chosen((16384, 1024), ops))


def medium(ops: list[str]) -> None:
    _compare("1024 x 1024 float32 (4 MiB)", _chosen((1024, 1024), ops))


def products(ops: list[str]) -> None:
    if not ops or "mul_and_shift" in ops:
        sizes = [
            (2048, 2048, 2048),
            (16384, 1024, 1024),
            (16384, 64, 1024),
            (512, 768, 3072),
            (256, 256, 256),
        ]
        cases = {" x ".join(map(str, each)): product_case(*each) for each in sizes}
        _compare("mul_and_shift, rows x inner x columns, float32", cases, rest=0.2)


def with_out(ops: list[str]) -> None:
    rows = []
    for shape, axis in [((16384, 1024), 1), ((16384, 1024), 0), ((256, 256, 256), 1), ((5592405, 3), 1)]:
        cases = make_cases(shape, axis)
        for name in ("multiply_dim", "div_dim", "add_dim", "multiply_broadcast"):
            if ops and name not in ops:
                continue
            case, out = cases[name], np.ones(shape, np.float32)
            run = partial(case.ours, *case.arrays, out=out)
            check_agreement(name, {"NumPy": partial(case.numpy, *case.arrays), "ours": run})
            tracemalloc.start()
            run()
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            # A copy of n bytes moves 2n.
            times = medians(
                {"ours": run, "copy": _copy((out.nbytes + sum(x.nbytes for x in case.arrays)) // 2)}
            )
            ours, copy = times.values()
            rows.append([name, shape, axis, 1e3 * ours, 1e3 * copy, ours / copy, peak / 1024])
    heads = ["op", "shape", "axis", "ours, ms", "copy, ms", "ours / copy", "allocated, KiB"]
    table("With out, 64 MiB, beside a threaded copy of the bytes moved", heads, rows)
