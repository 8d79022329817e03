"""Inputs on which some library, or a cache of ours, could give a wrong answer in silence."""

import contextlib
import itertools
import math
import operator

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import portensor as pt
from portensor.dispatch import formula
from portensor.transforms import forced
from portensor_conformance import SPECS, TARGETS, Unavailable


@pytest.fixture(params=["numpy", "strict", "torch", "dask", "jax"])
def target(request):
    try:
        return TARGETS[request.param]()
    except Unavailable as reason:
        pytest.skip(str(reason))


# Norms


@pytest.mark.parametrize(
    ("dtype", "unit"),
    [
        *[("float16", 100), ("float16", 1e-4), ("float32", 1e30), ("float32", 1e-30)],
        *[("complex64", 1e30j), ("float64", 1e300), ("float64", 1e-300)],
    ],
)
@pytest.mark.parametrize("ord", [2, 3, 1, 0.5, 40, -2])
def test_vector_norms_neither_overflow_nor_underflow(target, dtype, unit, ord):
    if dtype not in target.dtypes:
        pytest.skip(f"{target.name} has no {dtype}")
    x = target.array(np.asarray([[3 * unit, 4 * unit], [3, 4]], dtype))
    xp, norm = pt.array_namespace(x), (3**ord + 4**ord) ** (1 / ord)
    found = target.numpy(xp.linalg.vector_norm(x, axis=-1, ord=ord))
    assert found.dtype == np.zeros((), dtype).real.dtype
    assert_allclose(found, [abs(unit) * norm, norm], rtol=2e-3 if dtype == "float16" else 1e-5)


def test_norms_of_matrices_special_values_and_their_gradients(target):
    x = target.array(np.asarray([[3e30, 0], [0, 4e30]], np.float32))
    linalg = pt.array_namespace(x).linalg
    assert_allclose(target.numpy(linalg.matrix_norm(x, keepdims=True)), [[5e30]], rtol=1e-6)
    gradient = pt.grad(lambda x: pt.array_namespace(x).linalg.matrix_norm(x))(x)
    assert_allclose(target.numpy(gradient), [[0.6, 0], [0, 0.8]], rtol=1e-6)
    special = target.array(np.asarray([[0, 0], [np.inf, 1], [np.nan, 1], [3e38, 0]], np.float32))
    assert_allclose(target.numpy(linalg.vector_norm(special, axis=1)), [0, np.inf, np.nan, 3e38], rtol=1e-6)


# Scalars that do not fit


@pytest.mark.parametrize(
    ("dtype", "number"), [("uint8", 256), ("uint8", -1), ("int8", 200), ("int32", -(2**40))]
)
def test_an_integer_that_does_not_fit_is_compared_exactly_or_refused(target, dtype, number):
    values = [0, np.iinfo(dtype).max, np.iinfo(dtype).min]
    x = target.array(np.asarray(values, dtype))
    xp = pt.array_namespace(x)
    for name, compare in {"less": operator.lt, "greater_equal": operator.ge, "equal": operator.eq}.items():
        assert target.numpy(getattr(xp, name)(x, number)).tolist() == [compare(v, number) for v in values]
        assert target.numpy(getattr(xp, name)(number, x)).tolist() == [compare(number, v) for v in values]
    for name in ("add", "maximum", "minimum", "remainder", "bitwise_and"):
        with pytest.raises(OverflowError):
            target.numpy(getattr(xp, name)(x, number))
    with pytest.raises(OverflowError):
        target.numpy(xp.where(x > 0, x, number))
    bounds = {"max" if number > 0 else "min": number}
    assert target.numpy(xp.clip(x, **bounds)).tolist() == values


@pytest.mark.parametrize("transform", [lambda f: f, pt.fuse], ids=["plain", "fused"])
@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("xp.clip(x, max=-1)", OverflowError),
        ("xp.clip(x, 256, None)", OverflowError),
        ("xp.clip(x, -1, 256)", [0, 100, 255]),
        ("xp.isin(x, 256)", [False] * 3),
        ("xp.isin(x, -1, invert=True)", [True] * 3),
        ("xp.isin(256, x)", False),
        ("xp.searchsorted(x, 256)", 3),
        ("xp.searchsorted(x, -1, side='right')", 0),
        ("xp.full_like(x, -1)", OverflowError),
        ("xp.full_like(x, 200, dtype=xp.int8)", OverflowError),
        ("xp.full_like(x, -1, dtype=xp.int8)", [-1] * 3),
        ("xp.full((2,), 256, dtype=xp.uint8)", OverflowError),
        ("xp.full((2,), fill_value=-1, dtype=x.dtype)", OverflowError),
    ],
)
def test_an_integer_that_does_not_fit_in_bounds_searches_and_fills(target, transform, call, expected):
    function = transform(lambda x: eval(call, {"xp": pt.array_namespace(x), "x": x}))
    x = target.array(np.asarray([0, 100, 255], np.uint8))
    with pytest.raises(expected) if expected is OverflowError else contextlib.nullcontext(), forced():
        assert target.numpy(function(x)).tolist() == expected


# Extreme values


@pytest.mark.parametrize(
    ("values", "order", "expected"),
    [
        ([2e38, 3e38], 200, 3e38),
        ([2e38, 3e38], -200, 2e38),
        ([1e-30] * 100, 0.05, 1e10),
        ([1e30] * 100, -0.05, 1e-10),
        ([1e30, 1e-30], 0.05, 1e30 * 1.001**20),
    ],
)
def test_norms_of_extreme_orders(target, values, order, expected):
    x = target.array(np.asarray(values, np.float32))
    assert_allclose(target.numpy(pt.array_namespace(x).linalg.vector_norm(x, ord=order)), expected, rtol=2e-5)


def test_std_of_halves_whose_variance_overflows(target):
    if target.name == "strict":
        pytest.skip("the standard has no float16")
    x = target.array(np.asarray([300, -300], np.float16))
    found = target.numpy(pt.array_namespace(x).std(x))
    assert (found, found.dtype) == (300, np.float16)


@pytest.mark.parametrize("context", [pt.plain, forced])
@pytest.mark.parametrize(("dtype", "unit"), [("float32", 1e38), ("float64", 5e307)])
def test_batch_norm_of_a_difference_that_overflows(target, context, dtype, unit):
    if (target.name, dtype) == ("jax", "float64"):
        pytest.skip("JAX has float64 only on request")
    x, mean, var = (target.array(np.asarray(each, dtype)) for each in ([[3 * unit]], [-3 * unit], [unit]))
    with context():
        assert_allclose(target.numpy(pt.nn.batch_norm(x, mean, var)), [[6 * unit**0.5]], rtol=1e-6)


@pytest.mark.parametrize("padding", [0, 1])
def test_max_pool_of_booleans(target, padding):
    x = target.array(np.asarray([[[False, False, True, False]]]))
    found = target.numpy(pt.nn.max_pool1d(x, 2, padding=padding))
    assert (found.dtype, found.tolist()) == (bool, [[[False, True, False][: 2 + padding]]])


# Negative axes

WITH_AXES = {
    "permute_dims": lambda xp, x, a: xp.permute_dims(x, (a(2), 0, a(1))),
    "moveaxis": lambda xp, x, a: xp.moveaxis(x, (a(0), a(1)), (a(2), a(0))),
    "flip": lambda xp, x, a: xp.flip(x, axis=(a(0), a(2))),
    "roll": lambda xp, x, a: xp.roll(x, (1, 2), axis=(a(1), a(2))),
    "squeeze": lambda xp, x, a: xp.squeeze(x[:, :1, :], axis=a(1)),
    "expand_dims": lambda xp, x, a: xp.expand_dims(x[0, ...], axis=a(1)),
    "stack": lambda xp, x, a: xp.stack([x[0, ...], x[1, ...]], axis=a(1)),
    "unstack": lambda xp, x, a: xp.unstack(x, axis=a(1))[2],
    "concat": lambda xp, x, a: xp.concat([x, x * x], axis=a(1)),
    "repeat": lambda xp, x, a: xp.repeat(x, 2, axis=a(1)),
    "take": lambda xp, x, a: xp.take(x, xp.argsort(x[0, :, 0]), axis=a(1)),
    "take_along_axis": lambda xp, x, a: xp.take_along_axis(x, xp.argsort(x, axis=a(1)), axis=a(1)),
    "tensordot": lambda xp, x, a: xp.tensordot(x, x, axes=((a(1), a(0)), (a(1), a(0)))),
    "fftn": lambda xp, x, a: xp.real(xp.fft.rfftn(x, axes=(a(2), a(0)))),
    "fftshift": lambda xp, x, a: xp.fft.fftshift(x, axes=(a(1),)),
    "vector_norm": lambda xp, x, a: xp.linalg.vector_norm(x, axis=(a(0), a(2))),
    **{
        name: lambda xp, x, a, name=name: getattr(xp, name)(x, axis=a(1))
        for name in ("sort", "diff", "cumulative_sum", "cumulative_prod")
    },
    **{
        name: lambda xp, x, a, name=name: getattr(xp, name)(x, axis=(a(2), a(0)))
        for name in ("sum", "prod", "max", "mean", "std")
    },
}


@pytest.mark.parametrize("name", WITH_AXES)
def test_negative_axes(target, name):
    def loss(x, counted):
        xp = pt.array_namespace(x)
        y = xp.reshape(WITH_AXES[name](xp, x, counted), (-1,))
        return xp.sum(xp.sin(xp.cumulative_sum(y)))

    x = np.random.default_rng(0).uniform(0.5, 1.5, (2, 3, 4)).astype(np.float32)
    expected = pt.value_and_grad(loss)(x, lambda axis: axis)
    with forced():
        found = pt.fuse(pt.value_and_grad(loss))(target.array(x), lambda axis: axis - 3)
    for actual, wanted in zip(found, expected, strict=True):
        assert_allclose(target.numpy(actual), wanted, rtol=1e-3, atol=2e-3)


# Booleans


@pytest.mark.parametrize("make", [np.asarray, da.from_array])
@pytest.mark.parametrize(
    "function",
    [lambda m, n=n: m**n for n in (2, 3, 1, 0.5, True)]
    + [
        lambda m, name=name: getattr(pt.array_namespace(m), name)(m)
        for name in ("round", "square", "floor", "sum")
    ],
)
def test_booleans_get_the_same_dtype_when_fused(make, function):
    mask = np.asarray([[True, False]])
    with forced():
        actual = pt.fuse(function)(make(mask))
    assert actual.dtype == function(mask).dtype
    assert_array_equal(np.asarray(actual), function(mask), strict=True)


# Dask's operands

W = np.arange(4.0).reshape(2, 2)


@pytest.mark.parametrize("transform", [lambda f: f, pt.fuse, pt.plain()])
@pytest.mark.parametrize(
    "function",
    [
        lambda xp, x, w: xp.multiply(x, w),
        lambda xp, x, w: xp.matmul(x, w),
        lambda xp, x, w: xp.where(x > 0, w, x),
        lambda xp, x, w: xp.concat([x, w]),
        lambda xp, x, w: xp.stack([x, w]),
        lambda xp, x, w: xp.asarray(w),
        lambda xp, x, w: xp.clip(x, max=w),
        lambda xp, x, w: xp.take_along_axis(x + xp.asarray([0, 9]), (w == 1).astype(int), axis=1),
        lambda xp, x, w: xp.linalg.solve(w, x),
        lambda xp, x, w: pt.multiply_broadcast(x, w),
        lambda xp, x, w: pt.nn.linear(x, w),
        lambda xp, x, w: pt.einsum("ij,jk->ik", x, w),
    ],
)
def test_a_matrix_and_its_transpose_are_different_operands(function, transform):
    def difference(x):
        xp = pt.array_namespace(x)
        return function(xp, x, W) - function(xp, x, W.T)

    x = np.asarray([[5.0, 7], [1, 9]])
    assert_allclose(pt.to_numpy(transform(difference)(da.from_array(x))), difference(x))


@pytest.mark.parametrize("dtype", ["float64", "float16"])
def test_a_matrix_and_its_transpose_beside_traced_operators(dtype):
    w = W.astype(dtype)
    found = pt.fuse(lambda x: x * w - x * w.T)(da.ones((2, 2), dtype=dtype))
    assert found.compute().tolist() == [[0, -1], [1, 0]]


def masked(x, declared):
    lazy = da.from_array(x, chunks=[(size + 1) // 2 for size in x.shape])
    meta = np.empty((0,) * x.ndim, x.dtype)
    return lazy.map_blocks(np.ma.masked_array, True, meta=np.ma.masked_array(meta) if declared else meta)


@pytest.mark.parametrize("name", [name for name in SPECS if "window" not in name or "sliding" in name])
def test_ops_refuse_masked_chunks_that_are_not_declared(name):
    call = SPECS[name].example
    first, *others = call.arrays()
    for context in (contextlib.nullcontext, pt.plain):
        with pytest.raises(TypeError, match="masked arrays"), context():
            pt.to_numpy(call.on(SPECS[name].op, [masked(first, False), *map(da.from_array, others)]))


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize("name", ["mean", "sum", "sort", "linalg.vector_norm", "linalg.det", "erf"])
def test_the_namespace_refuses_masked_chunks(name, declared):
    x = masked(W, declared)
    with pytest.raises(TypeError, match="masked arrays"):
        operator.attrgetter(name)(pt.array_namespace(x))(x).compute()


# Cached plans


def test_a_plan_does_not_trust_an_option_that_can_change():
    class Width:
        value = 1

        def __index__(self):
            return self.value

    x, width = np.ones((600, 600)), Width()
    for width.value in (1, 2):
        assert pt.pad(x, (width, width)).shape == (600 + 2 * width.value,) * 2
        assert pt.grad(lambda x: pt.pad(x, (width, 0))[2:].sum())(x).sum() == (598 + width.value) * 600


def test_a_plan_tells_negative_zero_from_zero():
    x = np.full(5000, -1.0)
    assert [math.copysign(1, pt.nn.threshold(x, 0.0, zero)[0]) for zero in (0.0, -0.0, 0.0)] == [1, -1, 1]


@pytest.fixture
def recordings(monkeypatch):
    calls, record = [], formula.Plan
    monkeypatch.setattr(formula, "Plan", lambda *args: calls.append(args) or record(*args))
    formula.PLANS.clear()
    return calls


@pytest.mark.parametrize(
    ("dtype", "weights"),
    [("float32", [0.5, 0.25, -3.0]), ("uint8", [2, -1, 300]), ("complex64", [1j, 2 + 1j])],
)
@pytest.mark.parametrize("make", [np.asarray, da.from_array])
def test_a_new_weight_is_not_recorded_again(recordings, make, dtype, weights):
    x = np.ones((300, 300), dtype)
    for alpha, beta in itertools.permutations(weights, 2):
        found = pt.matrix_mul(make(x), x, alpha=alpha, c=x, beta=beta)
        assert_allclose(found[0, 0], np.asarray(300 * alpha + beta).astype(dtype))
    assert len(recordings) == 1


@pytest.mark.parametrize(
    ("x", "weight"), [((600,), (600, 600)), ((600, 600), (600,)), ((70_000,), (70_000,))]
)
def test_linear_of_a_vector_is_recorded_once(recordings, x, weight):
    for _ in range(3):
        assert_array_equal(pt.nn.linear(np.ones(x), np.ones(weight), 1.0), x[-1] + 1)
    assert len(recordings) == 1
