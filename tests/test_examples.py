"""The examples run, and reach the results that they claim."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr

EXAMPLES = Path(__file__).parent.parent / "examples"


def run(name, *args, **variables):
    command = [sys.executable, EXAMPLES / name, *map(str, args)]
    return subprocess.check_output(command, text=True, env=os.environ | variables)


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


def test_both_likelihoods_reach_one_fit_on_every_backend():
    pytest.importorskip("jax")
    pytest.importorskip("torch")
    fits = {}
    # On a busy machine, BLAS's threads would spend far longer waiting for each other than working.
    found = run(
        "likelihoods.py", "--points", 200, "--rows", 6000, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1"
    )
    for line in found.splitlines():
        source, model, *values = line.split()
        fits.setdefault(model, {})[source] = np.asarray(values, float)
    assert list(fits["process"]) == ["true", "numpy", "torch", "jax"]
    assert list(fits["regression"]) == ["true", "numpy", "torch", "jax", "dask"]
    for true, first, *others in (each.values() for each in fits.values()):
        np.testing.assert_allclose(first, true, rtol=0.2)
        np.testing.assert_allclose(others, [first] * len(others), atol=2e-3)


def test_principal_components_of_a_store(tmp_path):
    x = np.random.default_rng(0).standard_normal((3000, 4)) @ np.triu(np.full((4, 4), 2.0)) + 50
    zarr.create_array(tmp_path / "x.zarr", data=x, chunks=(700, 4))
    # With so little to hold, it takes the path of a store that is larger than memory.
    options = tmp_path / "x.zarr", "-k", 2, "--scores", tmp_path / "scores.zarr"
    found = run("pca.py", *options, DASK_PORTENSOR__HOLD="1 KiB")
    variances, vectors = (each[..., ::-1] for each in np.linalg.eigh(np.cov(x.T)))
    assert found.splitlines() == [
        f"component {k}: deviation {each**0.5:.3f}, {each / variances.sum():.1%} of the variance"
        for k, each in enumerate(variances[:2])
    ]
    scores = zarr.open_array(tmp_path / "scores.zarr")[:]
    np.testing.assert_allclose(abs(scores), abs((x - x.mean(0)) @ vectors[:, :2]), atol=1e-10)
