"""Memory-bound ops on a GPU, beside a copy, CuPy by hand, torch's own op and torch.compile."""

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import array_api_compat as compat
import numpy as np
import torch
import torch.nn.functional as F

import portensor as pt

from .breadth import core, nn
from .breadth.job import Data, Function, Job
from .timing import Run, check_agreement, table

#: 256 MiB of float32.
SHAPE = (16384, 4096)
_NATIVE: dict[str, Function] = {
    "add_dim": torch.add,
    "multiply_dim": lambda x, v, c: (x * v).add_(c, alpha=0.5),
    "div_dim": lambda x, v, c: (x / v).add_(c, alpha=0.5),
    "multiply_broadcast": lambda x, v, c: torch.addcmul(c, x, v),
    "outer": torch.outer,
    "softmax": partial(torch.softmax, dim=-1),
    "layer_norm": lambda x, w, b: F.layer_norm(x, w.shape, w, b),
    "gelu": F.gelu,
}


class Device(NamedTuple):
    """How arrays get to the GPU, and how work there is timed."""

    tensor: Callable[[Any], Any]
    #: None without CuPy.
    cupy_array: Callable[[Any], Any] | None
    seconds: Callable[[Run], float]
    compiled: Callable[[Function], Function]


def _between_events(run: Run, calls: int = 10) -> float:
    """Both libraries use the default stream, so torch's events time either."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    run()
    start.record()
    for _ in range(calls):
        run()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / calls


def cuda(cupy: Any) -> Device:
    """Return the current CUDA device. ``cupy`` is the module, or None."""
    compiled = partial(torch.compile, dynamic=False)
    return Device(lambda x: torch.from_numpy(x).cuda(), cupy and cupy.asarray, _between_events, compiled)


def _jobs(shape: tuple[int, int]) -> Iterator[tuple[str, Job]]:
    data = Data(shape, 1, (1, 3, 1, 1, 1), "float32")
    for family in (core.arithmetic, nn.activations, nn.norms):
        yield from ((op, job) for op, job in family(data) if op in _NATIVE)


def _host_seconds(run: Run, calls: int) -> float:
    """Return the time to issue a call. The calls are too few to fill the device's queue."""
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls


def _measured(op: str, job: Job, device: Device, rounds: int) -> dict[str, float]:
    tensors = list(map(device.tensor, job.arrays))
    runs: dict[str, Run] = {"ours, torch": partial(job.ours, *tensors)}
    first = _host_seconds(runs["ours, torch"], 1)
    runs["torch"] = partial(_NATIVE[op], *tensors)
    runs["torch.compile"] = partial(device.compiled(_NATIVE[op]), *tensors)
    if device.cupy_array:
        arrays = list(map(device.cupy_array, job.arrays))
        runs["ours, CuPy"] = partial(job.ours, *arrays)
        runs["CuPy by hand"] = partial(job.by_hand, compat.array_namespace(*arrays), *arrays)
    check_agreement(op, {way: lambda run=run: pt.to_numpy(run()[::61]) for way, run in runs.items()})
    result = runs["torch"]()
    runs["copy"] = partial(torch.empty_like(result).copy_, result)
    samples = [[device.seconds(run) for run in runs.values()] for _ in range(rounds)]
    times = dict(zip(runs, np.median(samples, 0).tolist(), strict=True))
    ours = [way for way in runs if way.startswith("ours")]
    moved = (result.nbytes + sum(x.nbytes for x in job.arrays)) / (2 * result.nbytes)
    figures = {f"{way}, ms": 1e3 * each for way, each in times.items()}
    figures["% of a copy's bandwidth"] = 100 * moved * times["copy"] / max(times[way] for way in ours)
    figures |= {f"x {peer}": times[peer] / times["ours, torch"] for peer in ("torch", "torch.compile")}
    if device.cupy_array:
        figures["x CuPy by hand"] = times["CuPy by hand"] / times["ours, CuPy"]
    figures["host µs"] = 1e6 * max(_host_seconds(runs[way], 10 * rounds) for way in ours)
    return figures | {"first call, ms": 1e3 * first}


def measure(device: Device, shape: tuple[int, int] = SHAPE, rounds: int = 7) -> dict[str, dict[str, float]]:
    """Print and return each op's figures."""
    pt.erfc(
        device.tensor(np.zeros(shape, np.float32))
    )  # loads LLVM and the driver, which is no op's compile time
    figures = {op: _measured(op, job, device, rounds) for op, job in _jobs(shape)}
    heads = list(figures["softmax"])
    ratios = [head for head in heads if head.startswith("x ")]
    means = {head: statistics.geometric_mean(each[head] for each in figures.values()) for head in ratios}
    figures["geometric mean"] = means
    rows = [[op, *[each.get(head, "") for head in heads]] for op, each in figures.items()]
    table(f"{shape[0]} x {shape[1]} float32", ["op", *heads], rows)
    return figures


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(
        json.dumps(measure(cuda(find_spec("cupy") and import_module("cupy"))), indent=2)
    )
