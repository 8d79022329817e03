"""The vector functions' error in ulp, and the accuracy of long sums."""

import operator

import mpmath
import numpy as np
import pytest
import scipy.special

import portensor as pt
from portensor.transforms import forced

NAMES = (
    "exp expm1 log log1p log2 log10 erf sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
).split()
FLOATS = [np.float32, np.float64]


def kernel(name, *arrays):
    function = pt.fuse(lambda *arrays: getattr(pt.array_namespace(*arrays), name)(*arrays))
    with forced():
        assert pt.explain(function, *[x[:9] for x in arrays]).startswith("1 kernel")
        return function(*arrays)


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
        [np.arange(0, 2**32, 1999, dtype=np.int64).astype(np.uint32).view(np.float32), limits(np.float32)]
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


def assert_within(ulps, actual, exact, *arrays):
    """Compare with a function of mpmath's numbers."""
    with mpmath.workprec(100):
        for got, *values in zip(actual, *arrays, strict=True):
            error = abs(exact(*[mpmath.mpf(float(x)) for x in values]) - float(got))
            assert error <= ulps * float(np.spacing(min(abs(got), np.finfo(got.dtype).max / 2))), values


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(*[np.signbit(x[~np.isnan(expected)]) for x in (actual, expected)])


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_angles_near_multiples_of_a_right_angle(name, dtype):
    turns = np.round(2 ** np.linspace(0, 62, 600))
    # The numbers of each dtype that are closest to a multiple.
    closest = 16367173 * 2.0**72 if dtype is np.float32 else 6381956970095103 * 2.0**797
    x = np.concatenate([turns * (np.pi / 2), [closest], 2.0 ** np.arange(np.finfo(dtype).maxexp)]).astype(
        dtype
    )
    assert_within(4, kernel(name, x), getattr(mpmath, name), x)


@pytest.mark.parametrize("name", ["pow", "atan2", "hypot"])
@pytest.mark.parametrize("dtype", FLOATS)
@np.errstate(all="ignore")
def test_functions_of_two_operands(name, dtype):
    rng, edges = np.random.default_rng(0), np.append(limits(dtype), [2, -2, 3, -3, 0.25, -0.25])
    any_bits = np.frombuffer(rng.bytes(8000), dtype).reshape(2, -1)
    # Powers up to the ends of the range, where an error in the logarithm is magnified most.
    bases = np.concatenate([rng.uniform(0.5, 2, 800), 1 + 10 ** rng.uniform(-16, 0, 200), abs(any_bits[0])])
    exponents = rng.uniform(-1.1, 1.1, bases.size) * np.log(np.finfo(dtype).max) / np.log(bases)
    pairs = [
        any_bits,
        rng.uniform(-9, 9, (2, 500)),
        [bases, exponents],
        np.reshape(np.meshgrid(edges, edges), (2, -1)),
    ]
    a, b = np.concatenate(pairs, axis=1).astype(dtype)
    actual, near = kernel(name, a, b), getattr(np, name)(a.astype(float), b.astype(float)).astype(dtype)
    special = ~(np.isfinite(a) & np.isfinite(b) & np.isfinite(near)) | (a == 0) | (b == 0) | (near == 0)
    np.testing.assert_allclose(actual[special], near[special], rtol=np.finfo(dtype).eps)
    np.testing.assert_array_equal(*[np.signbit(x[~np.isnan(near)]) for x in (actual, near)])
    exact = operator.pow if name == "pow" else getattr(mpmath, name)
    assert_within(1 if name == "pow" else 4, actual[~special], exact, a[~special], b[~special])


@pytest.mark.parametrize("dtype", FLOATS)
@np.errstate(all="ignore")
def test_logaddexp_is_within_4_ulp_of_its_larger_term(dtype):
    edges = np.reshape(np.meshgrid(limits(dtype), limits(dtype)), (2, -1))
    a, b = np.concatenate([np.random.default_rng(0).uniform(-30, 30, (2, 9999)), edges], axis=1).astype(dtype)
    actual, exact = kernel("logaddexp", a, b), np.logaddexp(a, b)
    finite = np.isfinite(exact)
    np.testing.assert_array_equal(actual[~finite], exact[~finite])
    scale = np.maximum(abs(exact), abs(np.maximum(a, b)))
    assert np.all((abs(actual - exact) <= 4 * np.finfo(dtype).eps * scale + np.finfo(dtype).tiny)[finite])


@pytest.mark.parametrize("dtype", FLOATS)
def test_results_that_programs_expect_to_be_exact(dtype):
    def exactly(name, expected, *operands):
        actual = kernel(name, *[np.asarray(x, dtype) for x in operands])
        np.testing.assert_array_equal(actual, np.asarray(expected, dtype), name)

    top = 2 ** (np.finfo(dtype).nmant + 1)
    bases, exponents, powers = zip(
        *[(b, n, b**n) for b in range(-300, 300) for n in range(54) if abs(b**n) <= top], strict=True
    )
    exactly("pow", powers, bases, exponents)
    x = np.random.default_rng(0).lognormal(0, 9, 9999)
    exactly("pow", x, x, np.ones(x.size))
    exactly("pow", range(999), np.arange(999) ** 2, np.full(999, 0.5))
    exactly("log10", range(-30, 31), [float(f"1e{n}") for n in range(-30, 31)])
    exactly("hypot", [5, 13], [3, 5], [4, 12])
    exactly("cos", [1, -1], [0, np.pi])
    exactly("sin", [1, -1], [np.pi / 2, -np.pi / 2])
    exactly("cosh", [1, 1], [0, 1e-9])
    exactly("acos", [0, np.pi / 2, np.pi], [1, 0, -1])
    exactly("atan2", [np.pi / 4, np.pi / 2, np.pi], [2, 1, 0], [2, 0, -1])


@pytest.mark.parametrize("name", [*NAMES, "pow", "atan2", "hypot", "logaddexp", "floor_divide", "nextafter"])
def test_scalars_get_the_same_results_as_vectors(name):
    """What follows a reduction along the rows is computed once for each row, in scalars."""
    x = np.append(limits(np.float32), np.random.default_rng(0).lognormal(0, 9, 99)).astype(np.float32)
    operands = [x] if name in NAMES else [x, x[::-1]]

    def after_reductions(*arrays):
        xp = pt.array_namespace(*arrays)
        return getattr(xp, name)(*[xp.max(each, axis=1) for each in arrays])

    with forced():
        actual = pt.fuse(after_reductions)(*[np.repeat(each[:, None], 70, axis=1) for each in operands])
    np.testing.assert_allclose(actual, kernel(name, *operands), rtol=3e-7)


@pytest.mark.parametrize("dtype", ["uint8", "uint32", "uint64", "int8", "int64", "bool"])
def test_functions_of_integers(dtype):
    a, b = np.frombuffer(np.random.default_rng(0).bytes(16_000), "int64").reshape(2, -1).astype(dtype)
    for name in ("isinf", "isfinite", "signbit"):
        np.testing.assert_array_equal(kernel(name, a), getattr(np, name)(a))
    if a.dtype.kind == "u":
        np.testing.assert_array_equal(kernel("pow", a, b), a**b)
    elif a.dtype.kind == "i":
        with forced(), pytest.raises(ValueError, match="negative integer powers"):
            pt.fuse(operator.pow)(a, b)
        with forced():
            assert pt.explain(operator.pow, a, 13).startswith("1 kernel")
            np.testing.assert_array_equal(pt.fuse(operator.pow)(a, 13), a**13, strict=True)


@pytest.mark.parametrize("dtype", FLOATS)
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


@pytest.mark.parametrize("name", ["remainder", "floor_divide", "nextafter"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@np.errstate(all="ignore")
def test_some_functions_are_exact(name, dtype):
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
    assert_same_bits(kernel(name, a, b), getattr(np, name)(a, b))
