"""Products and windows in tiles: the same results as whole, in bounded memory, on the CPU and on Dask."""

import itertools
import threading
import tracemalloc

import dask.array as da
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_info

import portensor as pt
from portensor.base.settings import Log, changed
from portensor.compiler import program, tiling
from portensor.dispatch import formula
from portensor.targets.cpu.target import CpuTarget
from portensor.targets.dask.graph_statistics import projection
from portensor.transforms import forced

attention = pt.nn.scaled_dot_product_attention


def normal(*shapes, dtype=np.float64):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


@pytest.fixture
def tiny_tiles(monkeypatch):
    def forget():
        program.tiled_program_for.cache_clear()
        formula.PLANS.clear()

    monkeypatch.setattr(CpuTarget, "tile_bytes", 1024)
    monkeypatch.setattr(tiling, "REUSE", 1)
    forget()
    with forced():
        yield
    forget()


def mlp(x, first, second):
    xp = pt.array_namespace(x)
    return xp.tanh(x @ first) @ second


def both_ways(x, y):
    """Rows and columns are both reduced, so a tile gives part of one result and a slice of another."""
    xp = pt.array_namespace(x)
    kernel = xp.exp(-((x @ y.T) ** 2))
    return xp.sum(kernel, axis=1)[:, None] * xp.max(kernel, axis=0)[:3]


def used_again(x, y):
    """The product is needed after a sum over all of it."""
    xp = pt.array_namespace(x)
    scores = x @ y.T
    return (scores - xp.mean(scores)) @ y + xp.sin(x @ y.T) @ y


MASK = np.random.default_rng(1).random((37, 41)) < 0.7
TILED = {
    "attention": (attention, [(2, 3, 37, 4), (2, 3, 41, 4), (2, 3, 41, 5)]),
    "one head": (attention, [(37, 4), (41, 4), (41, 5)]),
    "causal": (lambda *x: attention(*x, is_causal=True, softcap=2.0), [(2, 37, 4), (2, 41, 4), (2, 41, 5)]),
    "grouped": (lambda *x: attention(*x, MASK.tolist()), [(2, 4, 37, 4), (2, 2, 41, 4), (1, 2, 41, 5)]),
    "biased": (attention, [(3, 37, 4), (3, 41, 4), (3, 41, 5), (3, 1, 41)]),
    "transposed": (lambda *x: pt.nn.conv_transpose2d(*x, stride=2), [(5, 3, 6, 7), (3, 2, 4, 4), (2,)]),
    "mlp": (mlp, [(53, 3), (3, 40), (40, 2)]),
    "both ways": (both_ways, [(53, 3), (47, 3)]),
    "used again": (used_again, [(53, 3), (47, 3)]),
}


def with_gradients(function):
    def loss(*arrays):
        result = function(*arrays)
        return pt.array_namespace(result).sum(result**2), result

    def run(*arrays):
        gradients, result = pt.grad(loss, tuple(range(len(arrays))), has_aux=True)(*arrays)
        return result, *gradients

    return run


@pytest.mark.parametrize("name", TILED)
@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_tiles_give_the_plain_result(name, convert, tiny_tiles):
    function, shapes = TILED[name]
    arrays, run = normal(*shapes), with_gradients(function)
    with pt.plain():
        expected = run(*arrays)
    arrays = list(map(convert, arrays))
    assert "in tiles" in pt.explain(function, *arrays)
    for results in (run(*arrays), pt.fuse(run)(*arrays), [pt.fuse(function)(*arrays)]):
        for actual, wanted in zip(results, expected, strict=False):
            assert_allclose(actual, wanted, rtol=1e-10, atol=1e-11)


def test_tiles_give_the_same_bits_on_any_number_of_threads(tiny_tiles):
    run, arrays = with_gradients(attention), normal((200, 4), (41, 4), (41, 5), dtype=np.float32)
    with changed(threaded=False):
        alone = run(*arrays)
    for actual, expected in zip(run(*arrays), alone, strict=True):
        assert_array_equal(actual, expected)


def test_an_error_in_a_tile_reaches_the_caller_and_blas_gets_its_threads_back(tiny_tiles, monkeypatch):
    before, arrays = threadpool_info(), normal((53, 3), (3, 40), (40, 2))
    workers = [threading.Thread(target=pt.fuse(mlp), args=arrays) for _ in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    monkeypatch.setattr(np, "matmul", lambda a, b: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        pt.fuse(mlp)(*arrays)
    assert threadpool_info() == before


def test_a_view_of_a_tiled_result_is_still_a_view(tiny_tiles):
    def with_view(*arrays):
        result = mlp(*arrays)
        return result, result.T

    assert np.shares_memory(*pt.fuse(with_view)(*normal((53, 3), (3, 40), (40, 2))))


@pytest.mark.parametrize(
    ("name", "size", "taps"), [("conv1d", [40000], [300]), ("conv2d", [200, 200], [17, 17])]
)
def test_the_gradient_of_a_single_image_never_holds_its_windows(name, size, taps):
    x, weight = normal((1, 1, *size), (1, 1, *taps))
    gradient = pt.grad(lambda x: (getattr(pt.nn, name)(x, weight) ** 2).sum())
    pt.release_memory()
    tracemalloc.start()
    found = gradient(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * x.nbytes
    theirs = torch.func.grad(lambda x: (getattr(F, name)(x, torch.from_numpy(weight)) ** 2).sum())
    assert_allclose(found, theirs(torch.from_numpy(x)), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_never_holds_its_scores(is_causal):
    length = 4096
    arrays = normal(*[(length, 8)] * 3, dtype=np.float32)
    run = with_gradients(lambda *x: attention(*x, is_causal=is_causal))
    tracemalloc.start()
    with changed(threaded=False):
        results = run(*arrays)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * length**2 / 3
    tensors = [torch.from_numpy(x)[None, None].requires_grad_() for x in arrays]
    expected = F.scaled_dot_product_attention(*tensors, is_causal=is_causal)
    for actual, wanted in zip(
        results, [expected, *torch.autograd.grad((expected**2).sum(), tensors)], strict=True
    ):
        assert_allclose(actual, wanted.detach()[0, 0], rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize(("queries", "keys"), [(300, 300), (700, 130), (260, 900)])
def test_bands_of_causal_attention(queries, keys):
    q, k, v, bias = normal((2, queries, 4), (2, keys, 4), (2, keys, 3), (queries, keys))
    expected = attention(q, k, v, np.where(np.tri(queries, keys, dtype=bool), bias, -np.inf))
    assert_allclose(attention(q, k, v, bias, is_causal=True), expected, rtol=1e-12, atol=1e-13)


def scrambled(rng, shape, dtype):
    """Return small integers in a random layout, so that every sum is exact."""
    order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 1, 2, -1, 3], len(shape))
    whole = rng.integers(-3, 4, [shape[axis] * abs(steps[axis]) for axis in order]).astype(dtype)
    return whole.transpose(np.argsort(order))[(..., *[slice(None, None, step) for step in steps])]


@pytest.mark.parametrize("seed", range(60))
def test_contraction_in_any_layout(seed):
    rng, letters = np.random.default_rng(seed), iter("abcdefgh")
    stack, rows, columns, terms = (
        [next(letters) for _ in range(rng.integers(least, 3))] for least in (0, 0, 1, 0)
    )
    sizes = {letter: int(rng.choice([1, 3, 7, 8, 17])) for letter in "abcdefgh"} | dict.fromkeys(stack, 2)
    sizes[rng.choice(rows + columns + terms)] = int(rng.choice([29, 200, 1700]))
    labels = tuple(
        "".join(rng.permutation(stack + a + b)) for a, b in ((rows, terms), (terms, columns), (rows, columns))
    )
    dtype = rng.choice(["float32", "float32", "float64", "int32", "complex64"])
    a, b = (scrambled(rng, [sizes[letter] for letter in each], dtype) for each in labels[:2])
    expected = np.einsum("{},{}->{}".format(*labels), a, b, optimize=True)
    assert_array_equal(pt.array_namespace(a).contract(a, b, labels), expected, strict=True)
    with forced():
        fused = pt.fuse(lambda a, b: pt.array_namespace(a).contract(a, b, labels))(a, b)
    assert_array_equal(fused, expected, strict=True)


@pytest.mark.parametrize(
    ("shape", "weight", "options"),
    [
        ((3, 20, 19, 23), (26, 20, 3, 3), {"padding": 1}),
        ((3, 20, 7, 7), (200, 20, 3, 3), {"padding": 3}),
        ((2, 5, 40, 37), (9, 5, 5, 3), {"stride": 2, "padding": (2, 0)}),
        ((2, 12, 30, 30), (18, 4, 3, 2), {"stride": (1, 3), "dilation": (4, 2), "groups": 3}),
        ((4, 6, 40, 40), (12, 1, 3, 3), {"padding": 1, "groups": 6}),
        ((2, 3, 30, 30), (3, 1, 9, 9), {"stride": 2, "groups": 3}),
    ],
)
def test_convolutions_that_fill_the_registers(shape, weight, options):
    arrays = [np.rint(x) for x in normal(shape, weight, weight[:1], dtype=np.float32)]
    tensors = [torch.from_numpy(x).double().requires_grad_() for x in arrays]
    expected = F.conv2d(*tensors, **options)
    result, pull = pt.vjp(lambda *x: pt.nn.conv2d(*x, **options), *arrays)
    (g,) = np.rint(normal(result.shape, dtype=np.float32))
    wanted = [expected.detach(), *torch.autograd.grad(expected, tensors, torch.from_numpy(g).double())]
    for actual, each in zip([result, *pull(g)], wanted, strict=True):
        assert_array_equal(actual, each)


def test_a_users_own_windows_are_one_pass():
    def blur(x):
        windows = pt.sliding_window(pt.sliding_window(x, 3, 0), 3, 1)
        return pt.array_namespace(x).mean(windows, axis=(2, 3))

    (x,) = normal((600, 600))
    assert pt.explain(blur, x).startswith("1 kernel(s), 1 pass(es)")
    assert_allclose(pt.fuse(blur)(x), blur(x), atol=1e-14)


@pytest.mark.parametrize("key", [np.s_[1:-2, 3], np.s_[::-3, None, 2::2], np.s_[4:4], np.s_[..., 5:0:-2]])
def test_the_gradient_of_a_slice_stays_in_the_graph(key):
    (x,) = normal((9, 8))
    gradient, log = pt.grad(lambda x: pt.array_namespace(x).sum((x * 2)[key] ** 2)), Log()
    with changed(fuse="always", log=log):
        assert_allclose(pt.fuse(gradient)(x), gradient(x))
    assert not any("with_item" in line for line in log)


def network(x, first, second):
    x = pt.nn.max_pool2d(pt.nn.gelu(pt.nn.conv2d(x, first, padding="same")), 3, 2, 1)
    return pt.nn.avg_pool2d(x + pt.nn.conv2d(x, second, padding=2, dilation=2, groups=4), 2, ceil_mode=True)


@pytest.mark.parametrize("chunks", [(1, -1, -1, -1), (-1, -1, 5, 7), (2, 1, (1, 1, 13, 3), -1)])
def test_a_network_on_dask(chunks):
    x, *weights = normal((4, 2, 18, 15), (4, 2, 3, 3), (4, 1, 3, 3))
    run = with_gradients(network)
    lazy = run(da.from_array(x, chunks), *weights)
    for actual, expected in zip(pt.compute(lazy), run(x, *weights), strict=True):
        assert_allclose(actual, expected, rtol=1e-10, atol=1e-11)


def test_a_network_in_batches_takes_a_task_for_each_layer_and_chunk():
    weights, counts = normal((4, 2, 3, 3), (4, 1, 3, 3)), []
    for function, batches in itertools.product((network, pt.fuse(network)), (10, 20)):
        counts.append(
            projection([function(da.ones((batches, 2, 18, 15), chunks=(1, -1, -1, -1)), *weights)]).tasks
        )
    assert counts[1] - counts[0] <= 6 * 10
    assert counts[3] - counts[2] <= 2 * 10


def test_same_padding_keeps_the_chunks():
    x = da.ones((1, 2, 40, 30), chunks=(1, 2, (9, 11, 20), 10))
    assert pt.nn.conv2d(x, np.ones((2, 2, 5, 4)), padding="same").chunks == x.chunks


def test_attention_over_chunked_keys():
    arrays = normal(*[(2, 300, 4)] * 3)
    run = with_gradients(lambda *x: attention(*x, is_causal=True))
    lazy = run(*[da.from_array(x, (1, 170, -1)) for x in arrays])
    for actual, expected in zip(pt.compute(lazy), run(*arrays), strict=True):
        assert_allclose(actual, expected, rtol=1e-10, atol=1e-11)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_a_product_of_halves_is_rounded_once(tiny_tiles, convert):
    """Either half of the sum is beyond float16."""
    signs = np.repeat(np.asarray([[30_000, -30_000]], "float16"), 64, axis=1)
    arrays = map(convert, (signs, np.ones((128, 1), "float16"), np.ones((1, 16), "float16")))
    assert_array_equal(pt.fuse(lambda a, b, c: a @ (b @ c))(*arrays), np.zeros((1, 16)))


def test_negative_integer_powers_stay_torchs(tiny_tiles):
    def powers(a):
        return (2 ** (a @ a.T)).sum(1)

    a = torch.arange(53)[:, None] % 5 - 2
    assert_array_equal(pt.fuse(powers)(a), powers(a))
