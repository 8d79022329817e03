"""Every op, and its gradient, on a library that gives the least that the standard allows."""

import minimal
import numpy as np
import pytest
from examples_on import assert_as_on_numpy, results_and_gradients
from minimal import xp
from numpy.testing import assert_allclose, assert_array_equal

import portensor as pt
from portensor_conformance import SPECS

LIKE = xp.zeros((1,))
X = np.arange(24.0).reshape(2, 3, 4)


def moved(tree):
    return pt.convert(tree, like=LIKE)


def test_the_library_is_as_spare_as_it_claims():
    x = xp.ones((2,))
    for forbidden in (lambda: hash(x.dtype), lambda: hash(x.device), lambda: len(x), lambda: np.asarray(x)):
        with pytest.raises(TypeError):
            forbidden()
    assert not any(hasattr(xp, name) for name in ("linalg", "fft", "nonzero", "__name__"))
    assert not hasattr(x, "__setitem__")


@pytest.mark.parametrize("name", SPECS)
def test_op_and_gradient(name):
    found = results_and_gradients(SPECS[name], moved(SPECS[name].example.arrays()))
    assert all(type(y) is minimal.Array for y in found)
    assert_as_on_numpy(SPECS[name], found)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float32", "complex128"])
@pytest.mark.parametrize("x", [X.T, X[:, ::-1], X[:0], X[0, 0, 1, ...]])
def test_convert_goes_there_and_back(x, dtype):
    back = pt.to_numpy(moved(x.astype(dtype)))
    assert_array_equal(back, x.astype(dtype), strict=True)


@pytest.mark.parametrize(
    ("key", "shape"),
    [
        ((1, ...), (4,)),
        ((..., slice(None, None, -2)), (3, 2)),
        ((None, 0, slice(1, 3), -1), ()),
        ((slice(0), ...), ()),
        (X[..., 0] % 8 == 0, (3, 4)),
        (X > 5, ()),
        ((np.asarray([1, 0, 1]), np.asarray([2, 2, 2]), np.asarray([0, 1, 0])), (3,)),
    ],
)
def test_assignment_under_grad(key, shape):
    def loss(x, value, key):
        space = pt.array_namespace(x)
        y = x * 1
        y[key] = value
        return space.sum(space.sin(y))

    value = np.random.default_rng(0).standard_normal(shape)
    masked = isinstance(
        key, np.ndarray
    )  # The gradient of the value would have a size that depends on the mask.
    function = pt.value_and_grad(loss, 0 if masked else (0, 1))
    np.testing.assert_equal(pt.to_numpy(function(*moved((X, value, key)))), function(X, value, key))


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft"])
@pytest.mark.parametrize(
    ("n", "norm"), [(None, "backward"), (7, "ortho"), (74, "forward"), (400, "backward")]
)
def test_fourier_transforms_without_the_extension(name, n, norm):
    x = np.random.default_rng(0).standard_normal((120, 2, 2)) @ [1, 0 if name == "rfft" else 1j]
    actual = getattr(pt.array_namespace(LIKE).fft, name)(moved(x), n=n, axis=0, norm=norm)
    assert_allclose(pt.to_numpy(actual), getattr(np.fft, name)(x, n, 0, norm), atol=1e-12)


def test_transforms_random_numbers_optimisers_and_files(tmp_path):
    def train(w, x):
        rng, optimizer = pt.random.default_rng(0, like=x), pt.optim.adam(0.1)
        noise = rng.normal(size=x.shape, dtype=x.dtype)
        loss = pt.checkpoint(lambda w: pt.average(pt.nn.gelu(w * x + noise)))
        w = optimizer.update(pt.grad(loss)(w), optimizer.init(w), w)[0]
        pt.io.save(tmp_path / "w", {"w": w})
        w = pt.io.load(tmp_path / "w", like=x)["w"]
        return [w, pt.hvp(loss, w, w), pt.jacobian(pt.nn.softmax)(w), pt.fuse(loss)(w)]

    for actual, expected in zip(
        pt.to_numpy(train(*moved((X[0, 0], X / 9)))), train(X[0, 0], X / 9), strict=True
    ):
        assert_allclose(actual, expected, atol=1e-12)


def test_out_is_refused():
    x = moved(X)
    with pytest.raises(TypeError, match="add_dim: out cannot be used with minimal arrays"):
        pt.add_dim(x, [1, 2], 0, out=x)


def test_masked_elements_of_marray_are_refused():
    masked = pytest.importorskip("marray").numpy
    assert pt.to_numpy(pt.average(masked.asarray([1.0, 3.0]))) == 2
    for function in (pt.average, pt.to_numpy, pt.grad(pt.logsumexp)):
        with pytest.raises(TypeError, match="masked elements"):
            function(masked.asarray([1.0, 999.0], mask=[False, True]))
