"""Other people's array API code runs under grad and fuse unchanged, and their arrays under our ops."""

import json
import subprocess
import sys

import array_api_extra as xpx
import numpy as np
import pytest
from numpy.testing import assert_allclose
from test_grad import numerically

import portensor as pt
from portensor.transforms import forced
from portensor_conformance import SPECS, command

X = np.random.default_rng(0).uniform(0.5, 2, (3, 4))

EXTRA = {
    "apply_where": lambda x: xpx.apply_where(x > 1, (x,), lambda y: y**3, fill_value=0.0),
    "at": lambda x: xpx.at(xpx.at(x * 1, (0, slice(1, 3))).multiply(x[1, :2]), x > 1.5).set(0.0),
    "atleast_nd": lambda x: xpx.atleast_nd(x, ndim=4),
    "cov": xpx.cov,
    "create_diagonal": lambda x: xpx.create_diagonal(x, offset=1),
    "isclose": lambda x: x * xpx.isclose(x, x[0, 0], rtol=0.3),
    "kron": lambda x: xpx.kron(x, x[0]),
    "nan_to_num": xpx.nan_to_num,
    "pad": lambda x: xpx.pad(x, 2, constant_values=1.0),
    "partition": lambda x: xpx.partition(x, 2)[:, 2],
    "sinc": xpx.sinc,
}


def check(function):
    def loss(x):
        y = function(x)
        return (y * np.cos(np.arange(y.size)).reshape(y.shape)).sum()

    expected = numerically(loss, X)
    assert_allclose(pt.grad(loss)(X), expected, atol=1e-6 * (1 + abs(expected).max()))
    with forced():
        assert_allclose(pt.fuse(function)(X), function(X), atol=1e-12)
        assert_allclose(pt.fuse(pt.grad(loss))(X), pt.grad(loss)(X), atol=1e-10)


@pytest.mark.parametrize("name", EXTRA)
def test_array_api_extra(name):
    check(EXTRA[name])


SCIPY = """
from scipy import cluster, integrate, optimize, special, stats
from test_other_libraries import check

for name, function in {
    "logsumexp": lambda x: special.logsumexp(x, axis=1),
    "softmax": special.softmax,
    "log_softmax": lambda x: special.log_softmax(x, axis=0),
    "rosen": optimize.rosen,
    "trapezoid": integrate.trapezoid,
    "cumulative_trapezoid": integrate.cumulative_trapezoid,
    "whiten": cluster.vq.whiten,
    "skew": stats.skew,
    "kurtosis": stats.kurtosis,
    "zscore": stats.zscore,
    "gmean": stats.gmean,
    "sem": stats.sem,
    "variation": stats.variation,
    "moment": lambda x: stats.moment(x, order=3),
    "circmean": stats.circmean,
}.items():
    print(name, flush=True)
    check(function)
"""


def test_scipy(monkeypatch, request):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")  # which SciPy reads when it is imported
    done = subprocess.run(
        [sys.executable, "-c", SCIPY], cwd=request.path.parent, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def conform(tmp_path, backend, ops):
    """Run the conformance command, and return how many checks ended in each way."""
    report = tmp_path / "report.json"
    options = [f"--backend={backend}", "--examples=3", "--jobs=0", f"--report={report}"]
    assert command.run([*options, *[f"--op={op}" for op in ops]]) == 0
    return json.loads(report.read_text("utf-8"))["counts"]


def test_marray_conforms_but_for_its_gaps(tmp_path, effort):
    pytest.importorskip("marray")
    counts = conform(tmp_path, "marray.numpy", SPECS if effort.full else list(SPECS)[effort.seed % 3 :: 3])
    assert counts["passed"] > 10 * counts["known gap"]


def test_the_harness_needs_no_more_than_the_standard(tmp_path):
    counts = conform(tmp_path, "minimal.xp", ["add_dim", "softmax", "stft", "take"])
    assert counts["passed"] > 20
    assert counts["not run"] == counts["known gap"] == 0
