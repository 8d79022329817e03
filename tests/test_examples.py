"""The examples run, and reach the results that they claim."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr

EXAMPLES = Path(__file__).parent.parent / "examples"


def run(name, *args):
    return subprocess.check_output([sys.executable, EXAMPLES / name, *map(str, args)], text=True)


def test_the_cluster_relaxes_on_every_backend():
    pytest.importorskip("jax")
    pytest.importorskip("torch")
    backends = ["numpy", "torch", "dask", "jax", "array_api_strict"]
    lines = run("lennard_jones.py", *[f"--backend={name}" for name in backends]).splitlines()
    assert [line.split()[:3] for line in lines] == [[name, "energy", "-44.326801"] for name in backends]


def test_the_classifier_learns_its_sample():
    lines = run("train_classifier.py", "--steps", 8).splitlines()
    assert lines[0].startswith("1 pass(es)")
    assert float(lines[-1].split()[-1]) > 0.95


def test_nearest_neighbours_in_a_store_of_ones_own(tmp_path):
    x = np.asarray([[1, 0], [np.nan, 1], [0, 0], [3, 4], [-1, 0]], "float32")
    zarr.create_array(tmp_path / "x.zarr", data=x, chunks=(2, 2))
    np.save(tmp_path / "query.npy", [2.0, 0.0])
    found = run("nearest_neighbours.py", tmp_path / "x.zarr", "--queries", tmp_path / "query.npy", "-k", 3)
    assert found.splitlines()[-1] == "query 0: row 0 (1.000), row 3 (0.600), row 2 (0.000)"
