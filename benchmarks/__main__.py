"""Times ops beside NumPy by hand, torch, torch.compile, jax.jit and a copy, and prints ratios."""

import argparse
import os
import platform
import subprocess
import sys
from functools import partial
from importlib.metadata import version

from . import (
    against_numpy,
    against_peers,
    compressed,
    core,
    gradients,
    jit,
    linalg,
    models,
    nn_elementwise,
    nn_products,
    out_of_core,
    signal_and_sampling,
    special,
    startup,
)
from .breadth import report, run

_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", "THP_MEM_ALLOC_ENABLE": "1"}


def _with_huge_pages(ops: list[str]) -> None:
    """Run the large comparison in a process where torch and JAX get huge pages, as NumPy does."""
    print("\nWith huge pages for every library:", flush=True)
    options = [f"--op={name}" for name in ops]
    subprocess.run(
        [sys.executable, "-m", "benchmarks", "large", *options], env=os.environ | _HUGE_PAGES, check=True
    )


SECTIONS = {
    "large": against_peers.large,
    "huge-pages": _with_huge_pages,
    "medium": against_peers.medium,
    "products": against_peers.products,
    "out": against_peers.with_out,
    "small": against_numpy.small,
    "layouts": against_numpy.layouts,
    "fuse": against_numpy.fused,
    "dask": against_numpy.on_dask,
    "core": core.large,
    "core-small": core.small,
    "core-dask": core.on_dask,
    "nn": nn_elementwise.large,
    "nn-torch": nn_elementwise.through_torch,
    "nn-products": nn_products.compare,
    "nn-memory": nn_products.memory,
    "linalg": linalg.against_scipy,
    "likelihoods": linalg.likelihoods,
    "signal": signal_and_sampling.compare,
    "special": partial(special.large, "float32"),
    "special-64": partial(special.large, "float64"),
    "special-small": special.small,
    "sparse": compressed.sparse,
    "quantize": compressed.quantizing,
    "models": models.whole,
    "decoding": models.decoding,
    "optimizers": models.optimizers,
    "grad": gradients.large,
    "grad-tiny": gradients.tiny,
    "grad-batched": gradients.batched,
    "jit-steps": jit.steps,
    "jit-programs": jit.programs,
    "jit-calls": jit.calls,
    "recording": gradients.recording,
    "grad-memory": gradients.memory,
    "zarr": partial(out_of_core.peaks, 2, True),
    "graphs": out_of_core.graphs,
    "startup": startup.report,
}
#: These take long, so they run only when they are named.
LONG = {
    "breadth": report.everything,
    "analyses": partial(out_of_core.analyses, 2),
    "zarr-20": partial(out_of_core.peaks, 20, False),
    "zarr-40": partial(out_of_core.peaks, 40, False),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "sections", nargs="*", help=f"any of {', '.join(SECTIONS | LONG)}; by default, all but the last four"
    )
    parser.add_argument("--op", action="append", default=[], help="time only this op; may be repeated")
    arguments = parser.parse_args()
    ops = against_peers.make_cases((2, 2)).keys() | {"mul_and_shift", "normal"}
    ops |= {case.name.partition(",")[0] for case in core.cases(tiny=True)} | out_of_core.EVERY_JOB.keys()
    ops |= {case.name for case in nn_elementwise.cases(256)} | nn_products.CASES.keys() | models.MODELS.keys()
    ops |= signal_and_sampling.OPS | special.OPS.keys() | linalg.OPS
    ops |= run.FAMILIES.keys() | {op for jobs in run.FAMILIES.values() for op, _ in jobs(run.INPUTS["small"])}
    if unknown := (set(arguments.sections) - (SECTIONS | LONG).keys()) | (set(arguments.op) - ops):
        parser.error(f"unknown: {', '.join(sorted(unknown))}; the ops are {', '.join(sorted(ops))}")
    versions = ", ".join(f"{name} {version(name)}" for name in ("numpy", "torch", "jax", "dask", "llvmlite"))
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}, {versions}")
    for name in arguments.sections or SECTIONS:
        (SECTIONS | LONG)[name](arguments.op)


main()
