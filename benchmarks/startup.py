"""The cost of importing and of compiling."""

import compileall
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import portensor
from portensor.compiler import program
from portensor.targets.cpu import kernel
from portensor.targets.cpu.runtime import runtime

from .cases import make_cases
from .timing import table

_SCRIPT = """
import time, numpy as np
start = time.perf_counter()
import portensor as pt
imported = time.perf_counter()
pt.nn.softmax(np.ones((512, 512), np.float32))
print(imported - start, time.perf_counter() - imported)
"""


def report(ops: list[str]) -> None:
    compileall.compile_dir(Path(portensor.__file__).parent, quiet=1)  # as pip does when it installs
    runs = [subprocess.check_output([sys.executable, "-c", _SCRIPT], text=True).split() for _ in range(7)]
    imported, first = (1e3 * statistics.median(float(run[column]) for run in runs) for column in (0, 1))
    table(
        "In a new process, in ms", ["import portensor, after NumPy", "first fused call"], [[imported, first]]
    )

    runtime()
    rows = []
    for name in ops or make_cases((2, 2)):
        row: list[object] = [name]
        for dtype, axis in [(np.float32, -1), (np.float32, 0), (np.float64, -1), (np.float64, 0)]:
            case = make_cases((601, 509), axis, dtype).get(name)
            if case is not None:
                kernel.compile_kernel.cache_clear()
                program.program_for.cache_clear()
                program.tiled_program_for.cache_clear()
                start = time.perf_counter()
                case.ours(*case.arrays)
                row.append(1e3 * (time.perf_counter() - start))
        rows += [row] * (len(row) > 1)
    table(
        "First call of a kernel, in ms",
        ["op", "float32", "float32, axis 0", "float64", "float64, axis 0"],
        rows,
    )
