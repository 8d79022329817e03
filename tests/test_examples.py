"""The examples run, and reach the results that they claim."""

import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parent.parent / "examples"


def run(name, *args):
    return subprocess.check_output([sys.executable, EXAMPLES / name, *map(str, args)], text=True)


def test_the_cluster_relaxes_on_every_backend():
    backends = ["numpy", "torch", "dask", "jax", "array_api_strict"]
    lines = run("lennard_jones.py", *[f"--backend={name}" for name in backends]).splitlines()
    assert [line.split()[:3] for line in lines] == [[name, "energy", "-44.326801"] for name in backends]
