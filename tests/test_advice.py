"""Errors for common mistakes name the nearest thing that works."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import portensor as pt

X, W = np.ones((2, 3, 5)), np.ones(5)
EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.parametrize(
    ("call", "fixed"),
    [
        (lambda: pt.nn.layer_norm(X, (5,)), r"layer_norm\(x, weight, bias, axis=-1\)"),
        (lambda: pt.nn.layer_norm(X, (5,), W, W, 1e-5), r"layer_norm\(x, weight, bias, axis=-1\)"),
        (lambda: pt.nn.layer_norm(X, X.shape[1:], None, None), r"axis=\(-2, -1\)"),
        (lambda: pt.nn.layer_norm(W, [5], W), "axis=-1"),
        (lambda: pt.nn.rms_norm(X, [5], W), r"rms_norm\(x, weight, axis=-1\)"),
        (lambda: pt.grad(lambda x: pt.nn.rms_norm(x, [5], x[0, 0]).sum())(X), "axis=-1"),
    ],
)
def test_torchs_order_of_arguments(call, fixed):
    with pytest.raises(ValueError, match=f"torch's normalized_shape, leave it out: .*{fixed}"):
        call()


def test_an_integer_leaf_is_named_by_its_path():
    layer = dataclasses.make_dataclass("Layer", ["w", "heads"])
    with pytest.raises(pt.GradientError, match=r"type int at \['layers'\]\[1\]\.heads, .*static field"):
        pt.grad(lambda p: p["w"].sum())({"w": W, "layers": [layer(W, 1.0), layer(W, 4)]})
    with pytest.raises(pt.GradientError, match=r"shape \(2,\), but .*leave it out of argnums"):
        pt.grad(np.sum)(np.arange(2))


def test_to_scipy_without_scipy(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy.sparse", None)
    with pytest.raises(ImportError, match=r"pip install 'portensor\[scipy\]'.*to_dense"):
        pt.sparse.to_scipy(pt.sparse.from_dense(np.eye(2)))


def test_an_example_without_its_extra():
    code = "import runpy, sys; sys.modules['huggingface_hub'] = None; runpy.run_module('gpt2')"
    path = os.pathsep.join([str(EXAMPLES), *sys.path])
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert done.stderr == "error: this example needs huggingface_hub; run pip install 'portensor[examples]'\n"
