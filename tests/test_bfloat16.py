"""bfloat16 on NumPy and Dask, which comes from ml_dtypes."""

import subprocess
import sys
import warnings

import dask.array as da
import ml_dtypes
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import portensor as pt
from portensor.transforms import forced
from portensor_conformance import SPECS

BF16 = np.dtype(ml_dtypes.bfloat16)
X = np.random.default_rng(0).uniform(0.5, 2, (3, 4)).astype(BF16)
REAL = [name for name, spec in SPECS.items() if any(x.dtype.kind == "f" for x in spec.example.arrays())]


def as_list(result):
    return list(result) if isinstance(result, (tuple, list)) else [result]


def fused(function):
    def call(*args):
        with forced():
            return pt.fuse(function)(*args)

    return call


def on_dask(function):
    return lambda *arrays: pt.compute(function(*[da.from_array(x, chunks=3) for x in arrays]))


def under_grad(function):
    def loss(arrays):
        results = as_list(function(*arrays))
        return results[0].astype("float32").sum(), results

    return lambda *arrays: pt.grad(loss, has_aux=True)(list(arrays))[1]


@pytest.mark.parametrize("name", REAL)
def test_every_op_rounds_its_float32_result_once(name):
    spec = SPECS[name]
    halves = [x.astype(BF16) if x.dtype.kind == "f" else x for x in spec.example.arrays()]

    def results(*arrays):
        return as_list(spec.example.on(spec.op, list(arrays)))

    singles = results(*[x.astype("float32") if x.dtype == BF16 else x for x in halves])
    other = (fused, pt.jit, on_dask)[REAL.index(name) % 3]
    for found in results(*halves), other(results)(*halves):
        for ours, single in zip(found, singles, strict=True):
            narrows = single.dtype == np.float32 and "stft" not in name  # No complex dtype has such parts.
            assert ours.dtype == (BF16 if narrows else single.dtype)
            assert_allclose(ours.astype(single.dtype), single, rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize("way", [lambda f: f, fused, pt.jit, on_dask])
def test_gradients(way):
    def loss(x, w):
        y = pt.nn.softmax(pt.nn.linear(pt.nn.gelu(x), w))
        return pt.take(y, [2, 0], 1).sum() + pt.segment_max(x, [0, 1, 0], 2).sum()

    gradient, w = pt.grad(loss, (0, 1)), X[::-1] - X
    found, singles = way(gradient)(X, w), gradient(X.astype("float32"), w.astype("float32"))
    for ours, single in zip(found, singles, strict=True):
        assert ours.dtype == BF16
        assert_allclose(ours.astype("float32"), single, atol=2**-6 * abs(single).max())


@pytest.mark.parametrize("way", [under_grad, fused, pt.jit])
@pytest.mark.parametrize(
    "code",
    [
        *"x * 2; x * 0.5 + 1; x @ x.T; np.dot(x, x.T); np.dot(x, X.T); np.tensordot(x, x)".split("; "),
        *"np.clip(x, 0, 1); np.where(x > 1, 0.0, x); np.linalg.norm(x); np.gradient(x[0])".split("; "),
        *"scipy.special.expit(x); np.modf(x); np.sinc(x); x.astype('float32').astype(BF16)".split("; "),
    ],
)
def test_traced_code_has_numpys_dtypes(code, way):
    function = eval(f"lambda x: {code}", {"np": np, "scipy": scipy, "X": X, "BF16": BF16})
    with warnings.catch_warnings(action="error"):
        found = as_list(way(function)(X))
    for ours, theirs in zip(found, as_list(function(X)), strict=True):
        assert ours.dtype == theirs.dtype
        assert_allclose(ours.astype(float), theirs.astype(float), rtol=2**-5, atol=2**-6)


@pytest.mark.parametrize("library", [np.asarray, da.from_array])
def test_the_namespace(library):
    x = library(np.ones((2048, 2), BF16))
    xp = pt.array_namespace(x)
    totals = xp.sum(x, axis=0), xp.cumulative_sum(x, axis=0)[-1], xp.mean(x, axis=0), xp.clip(x, 2.0)[0]
    for found, value in zip(pt.to_numpy(totals), (2048, 2048, 1, 2), strict=True):
        assert_array_equal(found, np.full(2, value, BF16), strict=True)
    assert (xp.finfo(x.dtype).bits, float(xp.finfo(x).eps)) == (16, 2**-7)
    assert xp.isdtype(BF16, ("integral", "real floating"))
    assert not xp.isdtype(BF16, ("integral", np.float32))


def test_scalars_out_and_promotion():
    assert pt.fmod(X, X[0, 0]).dtype == BF16
    assert pt.fmod(X, X.astype("float16")).dtype == np.float32
    out = np.empty_like(X)
    assert pt.multiply_dim(X, X[0], 1, out=out) is out
    assert_array_equal(out, X * X[0], strict=True)
    with pytest.raises(TypeError, match="float8_e5m2 is not supported"):
        pt.nn.relu(np.ones(2, ml_dtypes.float8_e5m2))


def test_large_arrays_and_tiles():
    q = np.random.default_rng(0).standard_normal((1, 1, 1100, 16)).astype(BF16)
    single = q.astype("float32")
    found = pt.nn.scaled_dot_product_attention(q, q, q)
    assert found.dtype == BF16
    assert_allclose(
        found.astype("float32"),
        pt.nn.scaled_dot_product_attention(single, single, single),
        rtol=2**-8,
        atol=1e-5,
    )


def test_draws_and_steps():
    assert pt.random.default_rng(0, like=X).normal(size=(2,), dtype=BF16).dtype == BF16
    optimizer = pt.optim.sgd(2.0**-10)
    params = np.ones(2, BF16)
    state = optimizer.init(params)
    for _ in range(64):
        params, state = optimizer.update(np.ones(2, BF16), state, params)
    assert_array_equal(params, np.full(2, 1 - 2**-4, BF16), strict=True)


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_ml_dtypes_is_optional_and_may_come_late():
    done = python("""
import sys, numpy as np, portensor as pt
x = np.ones(3, "float32")
pt.jit(pt.grad(lambda x: pt.nn.softmax(x.astype("float16")).sum()))(x)
print("ml_dtypes" in sys.modules)
sys.modules["ml_dtypes"] = None
print(pt.fuse(pt.nn.relu)(x), "bfloat16" in pt.backends.backend_of(x).dtypes)
del sys.modules["ml_dtypes"]
from ml_dtypes import bfloat16
print(pt.grad(lambda x: x.astype(bfloat16).sum())(x), pt.nn.relu(x.astype(bfloat16)).dtype)
""")
    assert (done.stdout, done.stderr) == ("False\n[1. 1. 1.] False\n[1. 1. 1.] bfloat16\n", "")
