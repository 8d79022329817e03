"""The GEMM kernel, with its prologues and epilogues, on operands of any size and layout."""

import random
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import portensor as pt
from portensor.base.settings import changed, forced

SIZES = [1, 2, 3, 7, 12, 16, 33, 64, 100, 257, 600]


def _array(choose, shape, dtype):
    rng = np.random.default_rng(choose.getrandbits(32))
    layout = choose.choice(["rows", "columns", "gaps", "backwards"])
    if layout == "columns":
        return rng.standard_normal(shape[::-1]).astype(dtype).T
    step = {"gaps": choose.choice([2, 3, 5]), "backwards": -1}.get(layout, 1)
    return rng.standard_normal((*shape[:-1], shape[-1] * abs(step))).astype(dtype)[..., ::step]


def _layer(x, w, bias, residual):
    before = x @ w * 0.5 + bias
    residual += np.tanh(before)
    return before, x @ w


def check_layer(seed):
    choose = random.Random(seed)
    rows, columns, terms = (choose.choice(SIZES) for _ in range(3))
    terms = terms if seed % 8 else 5000  # which is summed in shares
    dtype, stack = choose.choice(["float32", "float64"]), choose.choice([(), (), (3,)])
    x, residual = (_array(choose, (*stack, rows, each), dtype) for each in (terms, columns))
    w = _array(choose, (*choose.choice([(), stack]), terms, columns), choose.choice([dtype, "float16"]))
    bias, written = _array(choose, (columns,), dtype), residual.astype("float64")
    expected = (*_layer(x.astype("float64"), w.astype("float64"), bias, written), written)
    with forced():
        results = (*(pt.jit if seed % 2 else pt.fuse)(_layer)(x, w, bias, residual), residual)
    for result, each in zip(results, expected, strict=True):
        assert result.dtype == dtype
        np.testing.assert_allclose(result, each, atol=40 * np.finfo(dtype).eps * terms**0.5, rtol=1e-6)


@pytest.mark.parametrize("seed", range(48))
def test_any_sizes_and_layouts(seed):
    check_layer(seed)


def check_convolution(seed):
    choose = random.Random(seed)
    channels, filters = choose.choice([3, 20, 70]), choose.choice([5, 33, 64, 130])
    height, width = (choose.choice([5, 9, 23, 52]) for _ in range(2))
    step, dtype = choose.choice([1, 1, 2]), choose.choice(["float32", "float64"])
    x, w = (
        _array(choose, (3, channels, height, width), dtype),
        _array(choose, (filters, channels, 3, 3), dtype),
    )
    windows = np.lib.stride_tricks.sliding_window_view(x.astype("float64"), (3, 3), (2, 3))[
        :, :, ::step, ::step
    ]
    expected = np.einsum("ncxyij,fcij->nfxy", windows, w, optimize=True)
    bias, residual = _array(choose, (filters,), dtype), _array(choose, expected.shape, dtype)

    def layer(x, w, bias, residual):
        return pt.nn.relu(pt.nn.conv2d(x, w, bias, stride=step) + residual)

    with forced():
        result = (pt.jit if seed % 2 else pt.fuse)(layer)(x, w, bias, residual)
    expected = np.maximum(expected + bias[:, None, None] + residual, 0)
    np.testing.assert_allclose(result, expected, atol=120 * np.finfo(dtype).eps * channels**0.5, rtol=1e-6)


@pytest.mark.parametrize("seed", range(12))
def test_convolutions_of_any_sizes_and_layouts(seed):
    check_convolution(seed)


@pytest.mark.parametrize("width", [16, 32])
def test_narrower_vectors(width):
    code = f"""
import sys; sys.path[:] = {sys.path!r}
import portensor.targets.cpu.jit as jit
jit.VECTOR_BYTES = {width}
import test_gemm
for seed in range(100, 112):
    test_gemm.check_layer(seed)
for seed in range(4):
    test_gemm.check_convolution(seed)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_layer_is_one_pass(dtype):
    def layer(x, w, bias, residual):
        return pt.nn.gelu(pt.mul_and_shift(x, w, bias, alpha=2.0)) + residual

    x, w, bias = np.ones((4, 256, 512), "float32"), np.ones((512, 512), dtype), np.ones(512, "float32")
    lines = pt.explain(layer, x, w, bias, x).splitlines()
    if "GEMM" not in "".join(lines):
        pytest.skip("plain products stay with BLAS on this processor")
    (only,) = [line for line in lines if "pass over" in line]
    assert "GEMM" in only


def test_a_sum_may_be_added_in_place_and_an_operand_overwritten():
    rng = np.random.default_rng(0)
    a, b, c = rng.standard_normal((3, 301, 301))
    expected = a @ b + c
    with forced():
        np.testing.assert_allclose(pt.matrix_mul(a, b, c=c, out=c), expected, atol=1e-11)
        expected = a @ b + c
        np.testing.assert_allclose(pt.matrix_mul(a, b, c=c, out=a), expected, atol=1e-11)


def test_what_lies_past_an_edge_is_never_mixed_in():
    whole = np.full((2, 40, 70), np.nan, "float32")
    whole[:, :37, :67] = 1
    a, b = whole[:, :37, :67]
    for rows in a, a[:2]:
        np.testing.assert_array_equal(pt.jit(lambda a, b: a @ b.T + 1)(rows, b), 68)


def test_threads_do_not_change_the_bits():
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((70, 9000), "float32"), rng.standard_normal((9000, 200), "float32")
    with changed(threaded=False):
        alone = pt.mul_and_shift(x, w, w[0])
    np.testing.assert_array_equal(pt.mul_and_shift(x, w, w[0]), alone)


def test_a_compiled_gradient_of_a_convolution_stores_no_windows():
    x, w = np.random.default_rng(0).standard_normal((1, 1, 300, 300)), np.ones((1, 1, 15, 15))

    def gradient(x, w):
        return pt.grad(lambda x: (pt.nn.conv2d(x, w) ** 2).sum())(x)

    expected, jitted = gradient(x, w), pt.jit(gradient)
    tracemalloc.start()
    result = jitted(x, w)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(result, expected, atol=1e-9)
    assert peak < w.size * x.nbytes / 4


def test_a_gradient_does_not_become_a_convolution_of_mostly_padding():
    x, w = np.ones((32, 1, 50, 300), "float32"), np.ones((100, 1, 5, 300), "float32")
    assert "col2im" in pt.explain(pt.grad(lambda x, w: (pt.nn.conv2d(x, w) ** 2).sum()), x, w)
