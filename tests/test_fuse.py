"""``fuse(f)(x)`` is ``f(x)``, whatever ``f`` does."""

import collections
import math
import threading
import tracemalloc

import array_api_compat
import dask.array as da
import numpy as np
import pytest
import torch

import portensor as pt
from portensor.transforms import forced

BEHAVIOURS = []


def behaviour(function):
    BEHAVIOURS.append(function)
    return function


@behaviour
def branches_on_values(xp, x):
    y = x * 2
    return y + 1 if xp.max(y) > 0 else y - 1, float(xp.sum(y > 0)), int(xp.argmax(y))


@behaviour
def boolean_mask_and_index_arrays(xp, x):
    y = x + 1
    return y[y > 1.5] * 2, y[xp.asarray([2, 0])] - 1, y[1, 2], y[-1], y[..., None, 1:3]


@behaviour
def unfusable_functions(xp, x):
    y = xp.sort(xp.sin(x * 2), axis=0) + xp.cumulative_sum(x, axis=1)
    return y @ xp.matrix_transpose(y), xp.linalg.vector_norm(y), xp.abs(xp.fft.rfft(y)) ** 1.5


@behaviour
def accumulates_in_place(xp, x):
    total = xp.zeros(x.shape, dtype=x.dtype)
    alias = total
    for step in range(3):
        total += x * step
    return total, alias


@behaviour
def writes_to_its_argument(xp, x):
    before = x * 2
    x += 1
    x[0, :] = 7
    return before, x * 2


@behaviour
def writes_through_views(xp, x):
    y = x * 2
    row, flipped, before = y[1], y.T, y + 1
    row *= 0
    flipped[0, :] = 5
    y -= 1
    return y, row, flipped, before


@behaviour
def equal_values_do_not_alias(xp, x):
    a, b, c = x * 2, x * 2, xp.astype(x, x.dtype)
    a[0, 0] = c[0, 0] = 9
    return a, b, c


@behaviour
def augmented_scalars(xp, x):
    total = xp.sum(x * x)
    kept = total
    total += 1
    return total, kept


@behaviour
def reuses_a_captured_buffer(xp, x):
    raw = (torch if x.dtype == torch.float64 else np).zeros
    total = x * 0
    for buffer in (raw(x.shape[1], dtype=x.dtype), raw(x.shape, dtype=x.dtype)):
        for step in range(3):
            buffer[...] = step
            total = total + x * buffer + pt.multiply_broadcast(x, buffer)
    return total


@behaviour
def adds_into_a_plain_array(xp, x):
    plain = (torch if x.dtype == torch.float64 else np).ones(x.shape, dtype=x.dtype)
    plain += x * 2
    return plain


@behaviour
def hands_memory_to_numpy(xp, x):
    y = x + 1
    before, memory = y * 2, np.asarray(y)
    memory[0] = 3
    between = y * 2
    memory[1] = 4
    return before, between, y * 2


@behaviour
def uses_methods(xp, x):
    y = (x * 2).reshape(-1, 2)
    return (
        y.sum(0),
        y.mean(),
        y.T.reshape(-1),
        abs(-y).clip(0.5, 1),
        y.argmax(),
        len(y),
        y.ndim,
        y.tolist()[0],
    )


@behaviour
def promotes_as_the_host_does(xp, x):
    ints = xp.astype(x * 10, xp.int8)
    zero_d = xp.asarray(100, dtype=xp.int32)
    return (
        ints + zero_d,
        xp.add(ints, zero_d),
        ints / 2,
        ints * 0.5,
        ints**2,
        (x > 0) + 1,
        xp.sum(ints),
        ints < 2.5,
    )


@behaviour
def powers(xp, x):
    y = xp.where(x > 2, -math.inf, xp.where(x < -2, -0.0, x))
    return y**2, y**3, y**4.0, y**0.5, y**-1, xp.pow(y, 0.5), 2**y, y**0


@behaviour
def statistics(xp, x):
    return (
        xp.var(x, axis=0, correction=1),
        xp.std(x),
        xp.mean(x, axis=(0, 1), keepdims=True),
        xp.prod(x[:3], axis=0),
    )


@behaviour
def builds_shapes(xp, x):
    y = xp.stack([x, x * 2, xp.ones_like(x)], axis=-1)
    return (
        y,
        xp.moveaxis(y, -1, 0) + 1,
        xp.squeeze(xp.expand_dims(x, axis=1), axis=1),
        x[:0] * 2,
        xp.sum(x[:0], axis=0),
    )


@behaviour
def calls_ops(xp, x):
    y = pt.nn.gelu(pt.mul_and_shift(x, x[:4], 1.0, transpose_w=True))
    into = xp.empty_like(x)
    pt.add_dim(x * 2, x[0], 1, out=into)
    return pt.nn.softmax(y, 0), pt.logsumexp(y), *pt.split(y, 2, 1), into + 1, pt.merge(x * 2, 1)


@behaviour
def nests_and_turns_fusion_off(xp, x):
    y = x * 2
    with pt.plain():
        z = y + 1
    return pt.fuse(lambda a: a * y)(z), pt.fuse(lambda: y + 1)()


@behaviour
def uses_compat(xp, x):
    compat = array_api_compat.array_namespace(x, x + 1)
    return compat.exp(x) + compat.ones(x.shape[1], dtype=x.dtype, device=array_api_compat.device(x))


@behaviour
def iterates_to_convergence(xp, x):
    target, y = xp.abs(x) + 1, xp.ones_like(x)
    while xp.max(xp.abs(y * y - target)) > 1e-12:
        y = (y + target / y) / 2
    return y


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("function", BEHAVIOURS)
@pytest.mark.parametrize("convert", [np.array, torch.tensor], ids=["numpy", "torch"])
@pytest.mark.parametrize(
    ("shape", "context"), [((6, 4), forced), ((6, 4), threading.Lock), ((600, 500), threading.Lock)]
)
def test_fused_function_behaves_as_the_function(function, convert, shape, context):
    def whole(x):
        results = function(pt.array_namespace(x), x)
        return results if isinstance(results, tuple) else (results,)

    values = np.random.default_rng(0).standard_normal(shape)
    x, y, fused = convert(values), convert(values), pt.fuse(whole)
    for _ in range(2):
        expected = whole(x)
        with context():
            actual = fused(y)
        for got, wanted in zip((*actual, y), (*expected, x), strict=True):
            assert type(got) is type(wanted)
            np.testing.assert_allclose(np.asarray(got), np.asarray(wanted), rtol=1e-9, atol=1e-9, strict=True)


@pytest.fixture
def large():
    return np.random.default_rng(0).standard_normal((600, 500), np.float32)


def test_closures_are_never_stale(large):
    state = {"scale": 2.0, "offset": np.zeros(500, np.float32)}
    fused = pt.fuse(lambda x: x * state["scale"] + state["offset"])
    fused(large)
    state["scale"], state["offset"][:] = 3.0, 1
    np.testing.assert_array_equal(fused(large), large * 3 + 1)


def test_nested_arguments_and_results(large):
    Pair = collections.namedtuple("Pair", "a b")
    log = []

    def function(tree, log, *, scale):
        log.append("called")
        return {"z": Pair(tree["w"][0] * scale, None), "a": [tree["name"], tree["w"][1] + 1]}

    result = pt.fuse(function)({"w": (large, large), "name": "text"}, log, scale=2)
    assert (list(result), result["a"][0], result["z"].b, log) == (["z", "a"], "text", None, ["called"])
    np.testing.assert_array_equal(result["z"].a, large * 2, strict=True)


def test_changing_a_container_of_arrays_is_an_error(large):
    with pytest.raises(TypeError, match="changed a dict of arrays"):
        pt.fuse(lambda tree: tree.update(w=tree["w"] * 2))({"w": large})


def test_a_stored_tracer_keeps_the_value_it_had(large):
    kept, expected = [], large * 2
    pt.fuse(lambda x: kept.append(x * 2))(large)
    large[:] = 0
    np.testing.assert_array_equal(kept[0] + 0, expected, strict=True)


def test_errors_are_the_hosts_own(large):
    with pytest.raises(ValueError, match="could not be broadcast"):
        pt.fuse(lambda x: (x * 2) + x.T)(large)
    with pytest.raises(OverflowError):
        pt.fuse(lambda x: x.astype(np.uint8) + 300)(abs(large))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        pt.fuse(lambda x: x // (x * 0))(torch.ones(600, 500, dtype=torch.int32))
    np.testing.assert_array_equal(pt.fuse(lambda x: x + 1)(large), large + 1)


def test_backends_without_an_executor_run_the_function(target):
    x = target.array(np.arange(6, dtype=np.float32))
    with forced():
        assert target.numpy(pt.fuse(lambda x: pt.array_namespace(x).sum(x * x))(x)) == 55


def test_masked_arrays_keep_their_mask(large):
    masked = np.ma.masked_less(large, 0)
    for result in (pt.fuse(lambda x: x + 1)(masked), pt.fuse(lambda x: x * 2 + masked)(large)):
        np.testing.assert_array_equal(result.mask, masked.mask)


def test_a_long_chain_needs_no_recursion(large):
    def chain(x):
        for _ in range(5000):
            x = x + 1
        return x

    np.testing.assert_array_equal(pt.fuse(chain)(np.zeros_like(large)), 5000)


@pytest.mark.parametrize("term", [lambda x, w: x @ w, lambda x, w: np.sort(x), lambda x, w: np.sin(x)])
def test_a_loop_holds_few_temporaries(term):
    x, w = np.ones((1 << 18, 8)), np.eye(8)

    def loop(x, w):
        total = x
        for _ in range(40):
            total = total + term(x, w)
        return total

    tracemalloc.start()
    result = pt.fuse(loop)(x, w)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(result[0], 1 + 40 * term(x[:1], w)[0])
    assert peak < 12 * x.nbytes


@pytest.mark.parametrize(
    ("function", "kernels", "passes"),
    [
        (lambda x: pt.nn.gelu(pt.nn.layer_norm(x * 2)) + x, 1, 1),
        (lambda x: pt.nn.softmax(x.T, 1), 1, 1),
        (lambda x: (x - x.mean(0), x.mean(0)), 1, 1),
        (lambda x: (x.min(1), x.max(1)), 1, 1),
        (lambda x: ((x[:, None, :3] - x[None, :, :3]) ** 2).sum(-1), 1, 1),
        (lambda x: x - x.mean(0) - x.mean(1, keepdims=True), 2, 2),
        (lambda x: pt.nn.gelu(pt.mul_and_shift(x, x.T, x[:, 0])), 1, 1),
        (lambda x: x / x.sum(), 1, 3),
    ],
)
def test_kernel_counts(function, kernels, passes, large):
    assert pt.explain(function, large).startswith(f"{kernels} kernel(s), {passes} pass(es)")


def test_explain_says_what_is_not_fused(large):
    text = pt.explain(lambda x: np.sort((x * 2).astype(int) ** (x > 0)) * large, large)
    for reason in (
        "pow, as no kernel covers it",
        "sort, on its values",
        "large array that is not an argument",
    ):
        assert reason in text
    assert "small" in pt.explain(lambda x: x + 1, large[0])
    assert "no executor" in pt.explain(lambda x: x + 1, torch.ones(3, requires_grad=True))
    assert "one for each chunk" in pt.explain(lambda x: x + 1, da.ones(10, chunks=5))
    with pt.plain():
        assert "turned off" in pt.explain(pt.nn.softmax, large)


def test_plain_is_local_to_its_thread(large):
    seen = []
    with pt.plain():
        thread = threading.Thread(target=lambda: seen.append(pt.explain(pt.erf, large)))
        thread.start()
        thread.join()
    assert seen[0].startswith("1 kernel")
