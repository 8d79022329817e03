"""The gradient transforms as users meet them."""

import collections
import copy
import gc
import math
import pickle
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import array_api_compat as compat
import dask
import dask.array as da
import numpy as np
import pytest
import scipy.special
import torch
from numpy.testing import assert_allclose, assert_array_equal

import portensor as pt
from portensor.transforms import forced

X = np.asarray([0.5, -1.0, 2.0])
INF = math.inf


def squares(x):
    return pt.array_namespace(x).sum(x * x)


def numerically(f, x):
    steps = np.eye(x.size).reshape(-1, *x.shape) * 1e-6
    return np.reshape([(f(x + step) - f(x - step)) / 2e-6 for step in steps], x.shape)


# Arguments and results


def test_gradients_are_nested_as_the_arguments_are():
    Pair = collections.namedtuple("Pair", "w b")

    def loss(params, scale, unused):
        return scale * squares(params["layers"][0].w + params["layers"][0].b)

    params = {"layers": [Pair(X, 1.0)], "nothing": None}
    of_params, of_scale, of_unused = pt.grad(loss, argnums=(0, 1, -1))(params, 2.0, X)
    assert_allclose(of_params["layers"][0].w, 4 * (X + 1))
    assert_allclose(of_params["layers"][0].b, 4 * (X + 1).sum())
    assert of_params["nothing"] is None
    assert_allclose(of_scale, squares(X + 1))
    assert_array_equal(of_unused, np.zeros(3), strict=True)


def test_aux_comes_back_untraced():
    (value, aux), gradient = pt.value_and_grad(
        lambda x: (squares(x), {"y": x * 2, "n": "text"}), has_aux=True
    )(X)
    assert (value, aux["n"], type(aux["y"])) == (5.25, "text", np.ndarray)
    assert_array_equal(gradient, aux["y"])


def test_a_gradient_has_the_dtype_of_its_input(target):
    dtypes = [name for name in ("float16", "float32", "float64") if name in target.dtypes]
    arrays = [target.array(X.astype(name)) for name in dtypes]
    gradients = pt.grad(lambda xs: squares(sum(xs[1:], xs[0])))(arrays)
    for gradient, name in zip(gradients, dtypes, strict=True):
        assert target.is_native(gradient)
        assert_array_equal(target.numpy(gradient), (2 * len(dtypes) * X).astype(name), strict=True)


def test_a_python_float_does_not_widen_the_other_arguments():
    assert pt.value_and_grad(lambda a, x: squares(a * x))(2.0, X.astype("f"))[0].dtype == np.float32


@pytest.mark.parametrize("transform", [pt.grad, lambda f: pt.fuse(pt.grad(f))])
def test_gradients_share_memory_with_nothing(transform):
    with forced():
        a, b = transform(lambda xs: (xs[0] + xs[1]).sum())([X, X])
    a[0] = 5
    assert_array_equal(b, [1, 1, 1])


def test_awkward_numpy_arrays_work():
    for x in (X.astype(">f8"), np.broadcast_to(X[0], (3,)), X[::-1], np.float32(2), np.zeros((0, 2))):
        assert_allclose(pt.grad(squares)(x), 2 * x)


def test_array_api_compat_finds_one_namespace_for_all_arguments(target):
    def loss(w, data, *, labels):
        xp = compat.array_namespace(w, data["x"], labels)
        total = xp.zeros((), dtype=w.dtype, device=compat.device(w))
        assert compat.array_namespace(total, w) is xp
        assert (compat.size(w), w.size, compat.is_lazy_array(w)) == (3, 3, target.name == "dask")
        return total + xp.sum(xp.take(w * data["x"], labels))

    w, labels = target.array(X.astype("f")), target.array(np.asarray([2, 2], "int32"))
    assert_array_equal(target.numpy(pt.grad(loss)(w, {"x": w}, labels=labels)), [0, 0, 4])


def test_python_control_flow():
    def f(x):
        while x.max() < 10:
            x = x * 2
        return x[int(x[0] // 4)] if x[1] < 0 else x[0]

    assert_array_equal(pt.grad(f)(X), [0, 8, 0])


NUMPY_CODE = [
    lambda x: x.reshape(2, 3).T.dot(x[:2]).std(ddof=1),
    lambda x: np.linalg.norm(np.concatenate([x, np.sin(x)])) + np.outer(x, x).trace(),
    lambda x: np.where(x > 0, x, np.exp(x)).cumsum().mean() + np.sort(x)[0] + x.clip(0, 1).sum(),
    lambda x: (np.arange(6) * x + [1, 2, 3, 4, 5, 6]).ravel().copy().max(),
    lambda x: np.abs(np.fft.rfft(x)).sum() + np.stack([x, x**2], 1).sum(0)[1],
    lambda x: np.linalg.det(pt.array_namespace(x).asarray([[x[0], 1], [x[1] * x[2], x[3]]])),
    lambda x: scipy.special.erf(x)[[0, 0, 3]].sum() + sum(each * each for each in x) + copy.deepcopy(x)[1],
    lambda x: np.sum(
        pt.array_namespace(x).linspace(x[0], x[1], 4) ** 2 + pt.array_namespace(x).full(4, x[2])
    ),
]


@pytest.mark.parametrize("f", NUMPY_CODE)
def test_numpys_own_spellings(f):
    x = np.linspace(-1.1, 1.3, 6)
    assert_allclose(pt.grad(f)(x), numerically(f, x), atol=1e-7)


def test_torchs_own_spellings():
    def f(x):
        y = torch.cat([x, torch.tanh(x)]).view(2, -1).t().contiguous()
        y.mul_(x.unsqueeze(1).detach())
        return (
            (torch.ones(2, 3, dtype=x.dtype) @ y).std()
            + y.sum(dim=1).amax()
            + y.size(0) * x.clamp(min=0).mean()
        )

    x = torch.tensor(X, requires_grad=True)
    torch.testing.assert_close(pt.grad(f)(x.detach()), torch.autograd.grad(f(x), x)[0])


# Writes


def accumulating(x):
    acc = pt.array_namespace(x).zeros(3)
    alias = acc
    for power in (1, 2, 3):
        acc += x**power
    acc *= acc
    return alias.sum()


def filling(x):
    out = pt.array_namespace(x).ones((4, 3))
    for i in range(1, 4):
        out[i] = out[i - 1] * x
        out[i, 0] += out[i - 1, 2]
    return squares(out)


def through_views(x):
    y = x[:, None] * x
    row, column = y[1], y[:, 2]
    row *= x
    y[0][2] = 7
    return squares(column)


def through_a_reshape(x):
    y = x * 2
    y.reshape(3, 1)[0] = 1
    return y.sum()


def with_duplicates_and_masks(x):
    y = x * 1
    y[[0, 0, 2]] = x**2
    y[y > 3] = x[0]
    np.exp(y, out=y)
    return squares(y)


def scalars_stay_immutable(x):
    total = first = x.sum()
    total += x[0]
    return total * first


def reusing_a_buffer(x):
    buffer, indices, total = np.zeros(3), np.zeros(1, int), 0
    wrapped = pt.array_namespace(x).asarray(buffer)
    for i in range(3):
        buffer[:], indices[:] = i + 1, i
        total = total + (x * buffer + x * wrapped + pt.nn.gelu(pt.multiply_dim(x, buffer, 0)))[indices].sum()
    return total


WRITERS = [
    accumulating,
    filling,
    through_views,
    through_a_reshape,
    with_duplicates_and_masks,
    scalars_stay_immutable,
]


@pytest.mark.parametrize("wrap", [lambda f: f, pt.checkpoint, pt.fuse])
@pytest.mark.parametrize("f", [*WRITERS, reusing_a_buffer])
def test_writes_in_place_mean_what_they_mean_untraced(f, wrap):
    with forced():
        value, gradient = pt.value_and_grad(wrap(f))(X)
        curvature = pt.hvp(wrap(f), X, X)
    assert_allclose(value, f(X))
    assert_allclose(gradient, numerically(f, X), rtol=1e-6, atol=1e-6)
    assert_allclose(curvature, numerically(lambda x: pt.grad(f)(x) @ X, X), rtol=1e-6, atol=1e-6)


def test_arguments_are_never_changed():
    def f(x, other):
        x *= x
        other[0] = 9
        return (x * other).sum()

    x, other = X.copy(), np.ones(3)
    assert_array_equal(pt.grad(f)(x, other), [9, -2, 4])
    assert_array_equal([x, other], [X, np.ones(3)])


def test_a_pullback_is_safe_from_later_writes():
    x = X.copy()
    y, pull = pt.vjp(lambda x: np.exp(x * x), x)
    x[:], y[:] = 0, 0
    for _ in range(2):
        assert_allclose(pull(np.ones(3))[0], 2 * X * np.exp(X * X))


# A gradient is never silently lost


def into_plain(x):
    total = np.zeros(3)
    total += x
    return total.sum()


def into_plain_element(x):
    total = np.zeros(3)
    total[:] = x
    return total.sum()


@pytest.mark.parametrize(
    ("f", "pattern"),
    [
        (lambda x: np.asarray(x).sum(), "np.asarray.*custom_vjp"),
        (lambda x: np.array([x[0], x[1]]).sum(), "would lose"),
        (lambda x: math.sin(x[0]), r"math\.sin.*stop_gradient"),
        (lambda x: x[0].item(), "item"),
        (lambda x: sum(x.tolist()), "tolist"),
        (lambda x: scipy.special.dawsn(x).sum(), "dawsn"),
        (lambda x: np.histogram_bin_edges(x), "histogram_bin_edges"),
        (lambda x: np.piecewise(x, [x > 0], [1, 2]), "Use np.select"),
        (lambda x: np.partition(x, 1), "in this form"),
        (lambda x: torch.from_dlpack(x).sum(), "would lose"),
        (lambda x: pickle.loads(pickle.dumps(x)).sum(), "would lose"),
        (lambda x: (x * np.ma.masked_array(X, [0, 1, 0])).sum(), "MaskedArray"),
        (lambda x: x.partition(1), "writes in place"),
        (into_plain, r"a = a \+ x"),
        (into_plain_element, r"would lose.*portensor\.numpy"),
        (lambda x: x, r"real floating scalar.*shape \(3,\).*jacobian"),
        (lambda x: (x.sum(), 1), "has_aux"),
        (lambda x: x.sum() * 1j, "real part"),
        (lambda x: x.argmax(), "int64"),
        (lambda x: None, "NoneType"),
    ],
)
def test_a_lost_gradient_is_a_named_error(f, pattern):
    with pytest.raises(pt.GradientError, match=pattern):
        pt.grad(f)(X)
    assert_array_equal(pt.grad(squares)(X), 2 * X)


@pytest.mark.parametrize("argument", [3, np.arange(3), {"a": X, "b": True}, "text"])
def test_only_floating_arguments_have_gradients(argument):
    with pytest.raises(pt.GradientError, match=r"argument 0 holds .* cast it"):
        pt.grad(lambda x: 0.0)(argument)


def test_bad_arguments_name_their_cause():
    for call, error, pattern in [
        (lambda: pt.grad(squares, argnums=1)(X), TypeError, "argnums is 1, but there are 1"),
        (lambda: pt.grad(squares, argnums=(0, -1))(X), ValueError, "twice"),
        (lambda: pt.grad(squares, has_aux=True)(X), pt.GradientError, "must return a pair"),
        (lambda: pt.grad(X), TypeError, "expected a function"),
        (lambda: pt.grad(squares)(np.ma.masked_array(X)), TypeError, "masked"),
        (lambda: pt.grad(lambda xs: 0.0)([X, torch.ones(1)]), TypeError, "cannot mix"),
        (lambda: pt.grad(lambda x: pt.outer(x, x, out=np.ones((3, 3))))(X), TypeError, "outer: out .* grad"),
        (lambda: pt.grad(lambda x, s: s.update(a=x) or 0.0)(X, {"a": X}), TypeError, "changed a dict"),
        (lambda: pt.vjp(np.sin, X)[1](np.ones(2)), ValueError, r"shape \(2,\), but \(3,\)"),
        (lambda: pt.hvp(squares, X, {"a": X}), ValueError, "hvp: v"),
    ]:
        with pytest.raises(error, match=pattern):
            call()


def test_a_value_that_outlives_its_transform_is_an_error():
    kept = []

    def f(x):
        kept.extend([x * 2, pt.stop_gradient(x * 2)])
        return squares(x)

    pt.grad(f)(X)
    for use in (lambda y: y + 1, np.asarray, pt.nn.softmax, lambda y: pt.grad(lambda x: (x * y).sum())(X)):
        with pytest.raises(pt.GradientError, match=r"outlived.*has_aux"):
            use(kept[0])
    assert_array_equal(kept[1] + 1, 2 * X + 1, strict=True)


def test_constants_convert_freely():
    def f(x, n):
        return x[0] * float(pt.stop_gradient(x[2])) * np.asarray(n).sum() * np.median(n) * n[0].item()

    assert_array_equal(pt.grad(f)(X, np.ones(3)), [6, 0, 0])


# Nesting, threads and size


def test_nested_transforms_keep_their_variables_apart():
    assert pt.grad(lambda x: x * pt.grad(lambda y: x + y)(1.0))(1.0) == 1
    assert pt.grad(lambda x: x * pt.grad(lambda y: x * y)(2.0))(3.0) == 6
    assert_allclose(pt.grad(pt.grad(pt.grad(np.sin)))(1.0), -math.cos(1))


def test_threads_do_not_disturb_each_other():
    barrier = threading.Barrier(4)

    def f(x, n):
        total = pt.array_namespace(x).zeros(3)
        for _ in range(20):
            barrier.wait()
            total += pt.grad(lambda y: (x * y * y).sum() * n)(x)
        return total.sum()

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda n: pt.grad(f)(X, n), range(4)))
    assert_allclose(found, [80 * n * X for n in range(4)])


def test_a_function_may_use_threads_itself():
    with ThreadPoolExecutor(2) as pool:
        assert_allclose(pt.grad(lambda x: sum(pool.map(lambda n: squares(x * n), (1, 2))))(X), 10 * X)


def test_a_long_chain_needs_no_recursion():
    def chain(x):
        for _ in range(100_000):
            x = x * 1.00001
        return x

    assert_allclose(pt.grad(chain)(1.0), 1.00001**100_000)
    assert pt.vjp(chain, 1.0)[0] > 1  # and nor does freeing its tape


def test_the_tape_keeps_only_what_it_needs_and_leaves_no_cycles():
    x, seen = np.ones(1 << 17), []

    def f(x):
        for _ in range(20):
            x = x + 1
        y = pt.nn.softmax(np.exp(x))
        seen.append(weakref.ref(y.value.value))
        return squares(y)

    pt.grad(f)(x)
    gc.disable()
    try:
        assert peak(pt.grad(f), x) < 8 * x.nbytes
        assert seen[-1]() is None
    finally:
        gc.enable()


def peak(f, *args):
    tracemalloc.start()
    try:
        f(*args)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


# Kinks


@pytest.mark.parametrize(
    ("f", "x", "expected"),
    [
        (lambda xp, x: xp.prod(x), [2, 0, 5], [0, 10, 0]),
        (lambda xp, x: xp.prod(x), [0, 0, 5], [0, 0, 0]),
        (lambda xp, x: xp.cumulative_prod(x), [2, 0, 5], [1, 12, 0]),
        (lambda xp, x: xp.linalg.vector_norm(x), [0, 0], [0, 0]),
        (lambda xp, x: xp.linalg.vector_norm(x, ord=3), [0, 0], [0, 0]),
        (lambda xp, x: xp.std(x), [1, 1], [0, 0]),
        (lambda xp, x: xp.hypot(x[0], x[1]), [0, 0], [0, 0]),
        (lambda xp, x: xp.abs(x), [0, -2], [0, -1]),
        (lambda xp, x: xp.max(x), [3, 1, 3], [0.5, 0, 0.5]),
        (lambda xp, x: xp.maximum(x, 0.0), [-1, 0, 1], [0, 0.5, 1]),
        (lambda xp, x: xp.clip(x, 0, 1), [-1, 0, 1, 2], [0, 1, 1, 0]),
        (lambda xp, x: xp.logaddexp(x, xp.zeros_like(x)), [0, 100, -INF], [0.5, 1, 0]),
        (lambda xp, x: x ** xp.zeros_like(x) + x**0 + x**2, [0], [0]),
        (lambda xp, x: xp.zeros_like(x) ** x, [2], [0]),
        (lambda xp, x: xp.linalg.det(x), [[1, 2], [2, 4]], [[4, -2], [-2, 1]]),
        (lambda xp, x: xp.where(x > 0, x, 0.0), [math.nan, 1], [0, 1]),
    ],
)
def test_fixed_values_at_kinks(f, x, expected, target):
    def loss(x):
        xp = pt.array_namespace(x)
        return xp.sum(f(xp, x))

    for transform in (pt.grad(loss), pt.fuse(pt.grad(loss))):
        with forced(), np.errstate(all="ignore"):
            assert_allclose(target.numpy(transform(target.array(np.asarray(x, "f")))), expected, atol=1e-5)


def test_second_derivatives_of_a_product_at_zeros():
    assert_array_equal(
        pt.jacobian(pt.grad(np.prod))(np.asarray([0.0, 0, 5])), [[0, 5, 0], [5, 0, 0], [0, 0, 0]]
    )


def test_complex_gradients_follow_jax():
    assert pt.grad(lambda z: abs(z) ** 2)(3 + 4j) == pytest.approx(6 - 8j)


# Jacobians


@pytest.mark.parametrize("count", [2, 30])
def test_jacobian_by_rows_and_by_columns(count, target):
    t = np.linspace(0, 1, count, dtype="f")[:, None]

    def model(p, t):
        return {"y": p["a"] * pt.array_namespace(t).exp(t * p["k"]), "fixed": t[0, 0]}

    params = {"a": target.array(np.asarray(2, "f")), "k": target.array(np.asarray([1, -1], "f"))}
    blocks = pt.jacobian(model)(params, target.array(t))
    growth = np.exp(t * np.asarray([1, -1], "f"))
    assert_allclose(target.numpy(blocks["y"]["a"]), growth, rtol=1e-5, strict=True)
    assert_allclose(target.numpy(blocks["y"]["k"]), (2 * t * growth)[..., None] * np.eye(2), rtol=1e-5)
    assert_array_equal(target.numpy(blocks["fixed"]["k"]), [0, 0])


# Dask


def test_numpy_parameters_beside_dask_data():
    rng = np.random.default_rng(0)
    data, labels = rng.normal(size=(20, 3)), rng.integers(0, 2, (20, 1))
    params = {"w": rng.normal(size=(3, 2)), "b": np.zeros(2)}

    def loss(p, x, labels):
        xp = pt.array_namespace(p["w"], x)
        scores = pt.nn.log_softmax(xp.tanh(x @ p["w"]) + pt.mul_and_shift(x, p["w"], p["b"]))
        return xp.sqrt(-xp.mean(xp.take_along_axis(scores, labels, axis=1))) + squares(p["w"])

    expected = pt.grad(loss)(params, data, labels)
    lazy = da.from_array(data, chunks=(6, 2)), da.from_array(labels, chunks=7)
    ways = [pt.grad(loss), pt.fuse(pt.grad(loss)), lambda p, *_: pt.grad(lambda p: loss(p, *lazy))(p)]
    for way in ways:
        with dask.config.set(scheduler=pytest.fail):
            found = way(params, *lazy)
        for name, gradient in found.items():
            assert isinstance(gradient, da.Array)
            assert_allclose(gradient.compute(), expected[name])


def test_dask_gradients_keep_ragged_chunks_and_never_merge_them():
    x = da.from_array(np.arange(8.0), chunks=((3, 0, 5),))
    gradient = pt.grad(lambda x: x.mean() + x[::2].sum())(x)
    assert gradient.chunks == x.chunks
    assert_array_equal(gradient.compute(), [1.125, 0.125] * 4)
    with pytest.raises(TypeError, match="lazy"):
        pt.grad(lambda x: x.sum() if x[0] > 0 else x[0])(x)
