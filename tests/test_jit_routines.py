"""Under jit, small solves, scans, searches and scatters are native, and give what the library gives."""

import re
import warnings

import numpy as np
import pytest
import scipy.linalg
import torch
from numpy.testing import assert_allclose, assert_array_equal

import portensor as pt
from portensor.base.trees import flattened
from portensor.replay.executable import Executable

libraries = pytest.mark.parametrize("put", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
LINALG = [
    "solve(a, b)",
    "solve(a, b[0, :, 0])",
    "solve(a[0].mT, b)",
    "inv(a)",
    "inv(a[::2].mT)",
    "det(a)",
    "slogdet(a[1])",
    "slogdet(a)",
    "cholesky(a @ a.mT + xp.triu(a, k=1))",
    "cholesky(a @ a.mT + xp.tril(a, k=-1), upper=True)",
]


def function_of(text, names):
    source = f"lambda {names}: (lambda xp: {text})(pt.array_namespace({names}))"
    return eval(source, {"np": np, "pt": pt})


@pytest.fixture
def native(monkeypatch):
    """Fail if a replay returns to Python."""
    monkeypatch.setattr(Executable, "_resume", lambda *_: pytest.fail("a step ran in Python"))


def assert_same(actual, expected, tolerance=0.0, layout=True):
    (actual, nesting), (expected, wanted) = flattened(actual), flattened(expected)
    assert nesting == wanted
    for y, z in zip(map(np.asarray, actual), map(np.asarray, expected), strict=True):
        size = np.max(abs(z), initial=0, where=np.isfinite(z)) if tolerance else 0
        assert_allclose(y, z, rtol=tolerance, atol=tolerance * size, strict=True)
        assert not layout or y.flags.c_contiguous == z.flags.c_contiguous


def matrices(order, seed, dtype="float64"):
    """Return matrices that are well conditioned and need pivoting, and right sides."""
    rng = np.random.default_rng([order, seed])
    a = rng.standard_normal((3, order, order)) + 4 * order**0.5 * np.eye(order)[rng.permutation(order)]
    return a.astype(dtype), rng.standard_normal((3, order, 5)).astype(dtype)


@libraries
@pytest.mark.parametrize("text", LINALG)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-13)])
def test_linear_algebra(text, put, dtype, tolerance, native):
    function = function_of(f"xp.linalg.{text}", "a, b")
    jitted = pt.jit(function)
    for order in (1, 4, 7, 17):
        for seed in range(2):
            args = [put(x) for x in matrices(order, seed, dtype)]
            assert_same(jitted(*args), function(*args), tolerance, layout="b[" not in text)


@pytest.mark.parametrize("text", LINALG)
def test_gradients_of_linear_algebra(text, native):
    function = function_of(f"xp.linalg.{text}", "a, b")
    gradient = pt.grad(lambda pair: sum((y * y).sum() for y in flattened(function(*pair))[0]))
    assert_same(pt.jit(gradient)(matrices(5, 0)), gradient(matrices(5, 0)), 1e-12, layout=False)


def test_a_solve_has_as_small_a_residual_as_lapacks():
    a, b = scipy.linalg.hilbert(9), np.random.default_rng(0).standard_normal((9, 200))
    ours, theirs = (
        np.mean(abs(a.astype(np.longdouble) @ solve(a, b) - b))
        for solve in (pt.jit(np.linalg.solve), np.linalg.solve)
    )
    assert ours < 1.5 * theirs


def test_a_matrix_of_integers(native):
    a = np.asarray([[0, 2, 1], [1, 0, 0], [3, 1, 4]])
    assert_same(pt.jit(np.linalg.inv)(a), np.linalg.inv(a), 1e-15)


AWKWARD = [
    *([[x, 1, 0], [1, 2, 0], [0, 0, 1]] for x in (np.nan, np.inf, 0.5, -1)),
    *([[1, 0, x], [0, 1, 0], [0, 0, 1]] for x in (np.nan, np.inf)),
    *([[1, 0, 0], [0, 1, 0], [x, 0, 1]] for x in (np.nan, np.inf)),
    *(np.diag(x) for x in ([1e-310, 1, 1], [1e200, 1e200, 1e-200], [1e-200, 1e-200, 1e200], [0, 0, 0])),
    np.arange(1, 10).reshape(3, 3),
    np.outer([0.1, 0.3, 0.7], [0.1, 0.3, 0.7]),
]


@libraries
@pytest.mark.parametrize("text", ["solve(a, a)", "inv(a)", "det(a)", "slogdet(a)", "cholesky(a)"])
def test_singular_and_infinite_matrices_get_the_librarys_answer(text, put):
    function = function_of(f"xp.linalg.{text}", "a")
    jitted = pt.jit(function)
    for matrix in AWKWARD:
        for a in (put(np.asarray(matrix, float)), put(np.stack([np.eye(3), matrix]))):
            try:
                with warnings.catch_warnings(action="ignore"):
                    expected = function(a)
            except (np.linalg.LinAlgError, torch.linalg.LinAlgError) as error:
                with pytest.raises(type(error), match=re.escape(str(error))):
                    jitted(a)
            else:
                assert_same(jitted(a), expected, 1e-12)


@libraries
@pytest.mark.parametrize(
    "text",
    [
        "pt.nn.conv2d(x, w, stride=(2, 1), padding=1, dilation=(1, 2))",
        "pt.nn.conv_transpose2d(x, w, stride=2)",
        "pt.nn.max_pool2d(x.mT, 3, 2) * w[0, 0, 0, 0]",
        "pt.nn.conv1d(x[:, :, 0], w[:, :, 0])",
    ],
)
def test_small_convolutions_and_their_gradients(text, put, native):
    function = function_of(f"(({text}) ** 2).sum()", "x, w")
    rng = np.random.default_rng(0)
    args = put(rng.standard_normal((2, 3, 8, 7))), put(rng.standard_normal((3, 3, 3, 2)))
    for each in (function, pt.grad(function, (0, 1))):
        assert_same(pt.jit(each)(*args), each(*args), 1e-13, layout=False)


def test_the_gradient_of_a_determinant_of_zero():
    gradient = pt.jit(pt.grad(np.linalg.det))
    assert_allclose(gradient(np.asarray([[1.0, 2], [2, 4]])), [[4, -2], [-2, 1]])
    assert_array_equal(gradient(np.asarray([[1.0, 2], [2, 5]])), [[5, -2], [-2, 1]])


ALONG_AN_AXIS = """
xp.cumulative_sum(x, axis=1); xp.cumulative_sum(x.mT, axis=0, include_initial=True); pt.cumulative_max(x, 1)
xp.cumulative_prod(x[:, ::2], axis=2); pt.cumulative_min(x.mT, 0); xp.argmax(x, axis=1); xp.argmin(x)
xp.argmin(x.mT, axis=0, keepdims=True); xp.argmax(x[:, :1], axis=1); xp.sort(x[0, 0], descending=True)
xp.argsort(x, axis=1); xp.argsort(x, descending=True); xp.sort(x.mT, axis=0)
pt.top_k(x, 2, axis=1); pt.top_k(x, 1, largest=False); xp.searchsorted(xp.sort(x[0, :, 0]), x.mT[1:] + 1)
xp.searchsorted(xp.sort(x[0, 0])[::2], x, side="right"); xp.searchsorted(xp.sort(x[0, 0]), x[1, 1, 1])
pt.segment_max(x[0], i, 6); pt.segment_min(x[0].mT[1], i, 6); pt.scatter(x, i, x * 2, 1)
pt.scatter(x.mT, i, x.mT[:, 4:], 1, 'mul'); pt.scatter(x, i, x, 1, 'add'); pt.scatter(x[0], i, x[1], 0, 'max')
pt.scatter_along_axis(x[0, :, :1], i[:, None], x[1, :, 2:3], 0, 'min')
"""


@libraries
@pytest.mark.filterwarnings("ignore:torch.searchsorted")
@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize("text", re.split(r"; |\n", ALONG_AN_AXIS.strip()))
def test_scans_sorts_searches_and_scatters(text, dtype, put, native):
    function = function_of(text, "x, i")
    jitted = pt.jit(function)
    for seed in range(4):
        rng = np.random.default_rng(seed)
        values = [-2, -1, 0, 1, 3] + [np.nan, np.inf] * (dtype == "float32" and seed > 1)
        args = put(rng.choice(values, (3, 5, 9)).astype(dtype)), put(rng.integers(0, 5, 5))
        with np.errstate(invalid="ignore"):
            assert_same(jitted(*args), function(*args), layout="descending" not in text)
