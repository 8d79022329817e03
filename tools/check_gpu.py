"""Run the conformance suite, the GPU's own tests and its benchmarks, with the generated kernels on.

It needs no installed portensor, stops within 8 minutes, and exits with 0 only if all three passed.
"""

import argparse
import json
import os
import platform
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = os.environ | {
    "PORTENSOR_GPU_KERNELS": "1",
    "PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "conformance", *sys.path[1:]])),
    "PYTHONUNBUFFERED": "1",
}
LIMIT, GRACE = 460, 10


def stage(arguments: list[str], seconds: float) -> dict[str, Any]:
    """Run Python with some arguments. What runs out of time is stopped, with its workers."""
    start = time.monotonic()
    with subprocess.Popen(
        [sys.executable, *arguments], cwd=ROOT, env=ENVIRONMENT, start_new_session=True
    ) as child:
        try:
            outcome = "failed" if child.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "out of time"
            child.terminate()  # The conformance command then reports what it has done.
            with suppress(subprocess.TimeoutExpired):
                child.wait(GRACE)
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)
    return {"outcome": outcome, "seconds": round(time.monotonic() - start)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", default="gpu-report", type=Path, help="where the report goes")
    folder, end = parser.parse_args().folder.resolve(), time.monotonic() + LIMIT
    import torch

    if not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no CUDA device")
    versions = {name: version(name) for name in ("numpy", "torch", "llvmlite")}
    backends = ["--backend=torch:cuda"]
    if find_spec("cupy"):
        import cupy

        versions["cupy"] = cupy.__version__
        backends.append("--backend=cupy")
    report = {
        "card": torch.cuda.get_device_name(),
        "versions": {"python": platform.python_version(), "cuda": torch.version.cuda, **versions},
        "backends": [each.partition("=")[2] for each in backends],
    }
    folder.mkdir(parents=True, exist_ok=True)
    stages = {
        "tests": (["-m", "pytest", "-q", "tests/test_gpu.py", f"--junitxml={folder / 'tests.xml'}"], 80),
        "benchmarks": (["-m", "benchmarks.gpu", str(folder / "benchmarks.json")], 130),
        "conformance": (
            ["-m", "portensor_conformance", *backends, f"--report={folder / 'conformance.json'}"],
            LIMIT,
        ),
    }
    for name, (arguments, seconds) in stages.items():
        report[name] = stage(arguments, min(seconds, end - time.monotonic()))
        (folder / "report.json").write_text(json.dumps(report, indent=2))
    print(json.dumps(report, indent=2))
    sys.exit(any(report[name]["outcome"] != "passed" for name in stages))


if __name__ == "__main__":
    main()
