"""CuPy, alone and as Dask's chunks, through a stand-in that needs no GPU."""

import contextlib
import importlib.util
import sys

import dask
import dask.array as da
import fake_cupy
import numpy as np
import pytest
from examples_on import assert_as_on_numpy, results_and_gradients
from fake_cupy import Device, cupy, state
from numpy.testing import assert_allclose, assert_array_equal

import portensor as pt
from portensor_conformance import SPECS


@pytest.fixture(scope="module", autouse=True)
def _installed():
    if importlib.util.find_spec("cupy"):
        pytest.skip("the real CuPy is installed, and the conformance suite checks that")
    with pytest.MonkeyPatch.context() as patch, dask.config.set(scheduler="synchronous"):
        for name, module in fake_cupy.MODULES.items():
            patch.setitem(sys.modules, name, module)
        yield


def chunked(x):
    x = cupy.asarray(x)
    return da.from_array(x, chunks=[max(1, (size + 1) // 2) for size in x.shape], asarray=False, name=False)


def computed(tree):
    """Compute, and check that both the declared and the real chunks are CuPy's."""
    assert all(type(x._meta) is cupy.ndarray for x in tree)
    values = pt.compute(tree)
    assert all(type(x) is cupy.ndarray for x in values)
    return values


@pytest.mark.parametrize("name", SPECS)
def test_op_and_gradient(name):
    found = results_and_gradients(SPECS[name], list(map(cupy.asarray, SPECS[name].example.arrays())))
    assert all(type(x) is cupy.ndarray for x in found)
    assert_as_on_numpy(SPECS[name], found)


@pytest.mark.parametrize("name", [name for name in SPECS if "matmul" not in name and "stft" not in name])
def test_op_on_another_device(name):
    """The specs that are left out make arrays of their own, on the current device."""
    call = SPECS[name].example
    with Device(1):
        arrays = list(map(cupy.asarray, call.arrays()))
    result = call.on(SPECS[name].op, arrays)
    assert {y.device for y in (result if isinstance(result, tuple) else [result])} == {Device(1)}


@pytest.mark.parametrize("name", SPECS)
def test_op_and_gradient_on_chunks(name):
    found = results_and_gradients(SPECS[name], list(map(chunked, SPECS[name].example.arrays())))
    assert_as_on_numpy(SPECS[name], computed(found))


@pytest.mark.parametrize("context", [contextlib.nullcontext, pt.plain])
@pytest.mark.parametrize("name", SPECS)
def test_numpy_operands_beside_chunks(name, context):
    call = SPECS[name].example
    first, *others = call.arrays()
    with context():
        result = call.on(SPECS[name].op, [chunked(first), *others])
    expected = call.on(SPECS[name].op, call.arrays())
    pairs = [each if isinstance(each, tuple) else (each,) for each in (result, expected)]
    for actual, wanted in zip(computed(pairs[0]), pairs[1], strict=True):
        assert_allclose(actual.get(), wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, x: xp.tril(x),
        lambda xp, x: xp.triu(x, k=1) * 2.5,
        lambda xp, x: xp.where(x > 3, 0.0, x),
        lambda xp, x: xp.matmul(np.eye(4), xp.add(x, np.ones(4))),
        lambda xp, x: xp.take(x, np.asarray([3, 0, 3]), axis=1),
        lambda xp, x: xp.sort(x, axis=0),
        lambda xp, x: xp.diff(x, prepend=0.0),
        lambda xp, x: xp.linalg.solve(x + 9 * xp.tril(xp.ones_like(x)), x),
        lambda xp, x: xp.linalg.vector_norm(x, axis=0),
        lambda xp, x: pt.add_dim(x, [1, 2, 3, 4], 0) + pt.multiply_broadcast(x, 2),
        lambda xp, x: pt.nn.dropout(x, 0.5, rng=pt.random.default_rng(0, like=x)),
    ],
)
def test_the_namespace_on_chunks(function):
    def call(x):
        return function(pt.array_namespace(x), x)

    def all_ways(x):
        return [call(x), pt.fuse(call)(x), pt.grad(lambda x: (call(x) ** 2).sum())(x)]

    x = np.arange(16.0).reshape(4, 4)
    for actual, expected in zip(computed(all_ways(chunked(x))), all_ways(x), strict=True):
        assert_allclose(actual.get(), expected, atol=1e-9)


def test_a_gradient_for_numpy_parameters_beside_chunks():
    def loss(w, b, x):
        return pt.average(pt.nn.gelu(x @ w + b))

    w, x = np.ones((4, 2)), np.arange(16.0).reshape(4, 4) / 16
    found = pt.to_numpy(pt.grad(loss, (0, 1))(w, 0.5, chunked(x)))
    for actual, expected in zip(found, pt.grad(loss, (0, 1))(w, 0.5, x), strict=True):
        assert_allclose(actual, expected)


def test_remainders_are_exact():
    a = np.asarray([1e17, -1e17, 6.0, -6.0, -1.0, np.inf, 1.0])[:, None]
    b = np.asarray([3.0, -3.0, np.inf, 0.0])
    xp = pt.array_namespace(cupy.asarray(a))
    with np.errstate(invalid="ignore"):
        for ours, theirs in [(xp.remainder, np.remainder), (pt.fmod, np.fmod)]:
            actual, expected = ours(cupy.asarray(a), cupy.asarray(b)).get(), theirs(a, b)
            assert_array_equal(actual, expected)
            assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))
    assert xp.remainder(cupy.asarray([-7]), 3).get().tolist() == [2]


def test_sums_are_accurate():
    x = cupy.full(2_000_000, 0.1, np.float32)
    assert_allclose(pt.array_namespace(x).sum(x).get(), 200_000, rtol=1e-5)


def test_clip_and_sign_do_not_wait_for_the_device():
    x, n = cupy.asarray([-2.0, 0.0, np.nan, 3.0], np.float32), cupy.asarray([0, 200], np.uint8)
    xp, before = pt.array_namespace(x), state.waits
    found = [
        xp.clip(x, -1, cupy.asarray(1.0)),
        xp.sign(x),
        xp.clip(n, -5, 100),
        xp.clip(n, max=999),
        xp.clip(x),
    ]
    assert state.waits == before
    assert [y.dtype for y in found] == [x.dtype, x.dtype, n.dtype, n.dtype, x.dtype]
    for y, expected in zip(found, [[-1, 0, np.nan, 1]] * 2 + [[0, 100], [0, 200], x.get()], strict=True):
        assert_array_equal(y.get(), expected)


def test_new_arrays_go_to_the_device_that_is_asked_for():
    with Device(1):
        x = cupy.ones(2)
    xp, there = pt.array_namespace(x), {"device": Device(1)}
    made = [
        xp.zeros(2, **there),
        xp.arange(2, **there),
        xp.full(2, 1, **there),
        xp.ones_like(x),
        xp.eye(2, **there),
    ]
    assert {y.device for y in made} == {Device(1)}
    assert xp.zeros(2).device == Device(0)


def test_erf_keeps_float16():
    x = cupy.asarray([0.5], np.float16)
    assert pt.array_namespace(x).erf(x).dtype == pt.array_namespace(x).erfc(x).dtype == np.float16
