"""The vector functions' error in ulp, and the accuracy of long sums."""

import operator

import mpmath
import numpy as np
import pytest
import scipy.special

import portensor as pt
from portensor.transforms import forced

NAMES = ["exp", "expm1", "log", "log1p", "log2", "tanh", "erf"]


def kernel(name, x):
    function = pt.fuse(lambda x: getattr(pt.array_namespace(x), name)(x))
    with forced():
        assert pt.explain(function, x[:9]).startswith("1 kernel")
        return function(x)


def reference(name, x):
    with np.errstate(all="ignore"):
        return getattr(scipy.special if name.startswith("erf") else np, name)(x.astype(float))


def assert_special_values_match(actual, exact):
    with np.errstate(over="ignore"):
        rounded = exact.astype(actual.dtype)
    special = ~np.isfinite(rounded) | (exact == 0)
    np.testing.assert_array_equal(actual[special], rounded[special])
    np.testing.assert_array_equal(np.signbit(actual[exact == 0]), np.signbit(exact[exact == 0]))
    return ~special, rounded


def limits(dtype):
    info = np.finfo(dtype)
    edges = [
        0,
        np.inf,
        np.nan,
        1,
        info.max,
        info.tiny,
        info.smallest_subnormal,
        np.log(info.max),
        np.log(info.tiny),
    ]
    edges = np.asarray([*edges, np.log(info.smallest_subnormal), np.sqrt(0.5), np.log(2) / 2], dtype)
    with np.errstate(over="ignore"):
        edges = np.concatenate([edges, np.nextafter(edges, dtype(np.inf)), np.nextafter(edges, dtype(0))])
    return np.concatenate([edges, -edges])


@pytest.mark.parametrize("name", NAMES)
def test_float32_is_within_4_ulp(name):
    x = np.concatenate(
        [np.arange(0, 2**32, 499, dtype=np.int64).astype(np.uint32).view(np.float32), limits(np.float32)]
    )
    actual, exact = kernel(name, x), reference(name, x)
    ordinary, rounded = assert_special_values_match(actual, exact)
    ulp = np.spacing(np.minimum(abs(rounded[ordinary]), np.float32(3e38)))
    assert np.max(abs(actual[ordinary] - exact[ordinary]) / ulp) <= 4


@pytest.mark.parametrize("name", NAMES)
def test_float64_is_within_4_ulp(name):
    rng = np.random.default_rng(0)
    anywhere = rng.integers(0, 2**64, 1500, np.uint64).view(float)
    x = np.concatenate(
        [anywhere, *(rng.uniform(-end, end, 1500) for end in (1.5, 7, 750)), limits(np.float64)]
    )
    actual = kernel(name, x)
    ordinary, rounded = assert_special_values_match(actual, reference(name, x))
    exact = (lambda x: mpmath.log(x, 2)) if name == "log2" else getattr(mpmath, name)
    with mpmath.workprec(100):
        for value, got, near in zip(x[ordinary], actual[ordinary], rounded[ordinary], strict=True):
            if np.isfinite(value):
                assert abs(exact(mpmath.mpf(value)) - got) <= 4 * np.spacing(min(abs(near), 1e308)), value
            else:
                assert got == near


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_erfc_keeps_its_relative_accuracy_in_the_tail(dtype):
    x = np.linspace(-6, 28, 20_001, dtype=dtype)
    exact, info = reference("erfc", x), np.finfo(dtype)
    allowed = (8 + x * x) * info.eps * exact + info.tiny
    for actual in (kernel("erfc", x), pt.array_namespace(x).erfc(x)):
        assert np.all(abs(actual - exact) <= allowed)


@pytest.mark.parametrize("shape", [(2_000_000, 2), (100_000, 40), (1024, 64), (3, 2_000_000), (3, 131_000)])
@pytest.mark.parametrize("context", [forced, pt.plain])
def test_long_sums_are_accurate_along_any_axis(shape, context):
    x, axis = np.full(shape, 0.1, np.float32), int(np.argmax(shape))
    with context():
        total = pt.fuse(lambda x: pt.array_namespace(x).sum(x, axis=axis))(x)
    np.testing.assert_allclose(total, max(shape) * float(x[0, 0]), rtol=4e-6)


def test_long_sums_are_accurate_on_every_backend(target):
    x = target.array(np.full((300_000, 2), 0.1, np.float32))
    np.testing.assert_allclose(target.numpy(pt.array_namespace(x).sum(x, axis=0)), 30_000, rtol=4e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@np.errstate(all="ignore")
def test_remainder_is_exact(dtype):
    rng, edges = np.random.default_rng(0), limits(np.dtype(dtype).type)
    any_bits = np.frombuffer(rng.bytes(1 << 20), dtype).reshape(2, -1)
    subnormal = (
        any_bits * [[1], [0]] + rng.integers(-999, 999, any_bits.shape) * np.finfo(dtype).smallest_subnormal
    )
    pairs = [
        any_bits,
        subnormal,
        rng.integers(-50, 50, (2, 9999)) / 10,
        np.reshape(np.meshgrid(edges, edges), (2, -1)),
    ]
    a, b = np.concatenate(pairs, axis=1).astype(dtype)
    with forced():
        assert pt.explain(operator.mod, a, b).startswith("1 kernel")
        actual = pt.fuse(operator.mod)(a, b)
    exact = a % b
    np.testing.assert_array_equal(actual, exact)
    np.testing.assert_array_equal(*[np.signbit(x[~np.isnan(exact)]) for x in (actual, exact)])
