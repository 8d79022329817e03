"""pt.random: the published generator, one stream on every backend, and the distributions."""

import contextlib
import copy
import hashlib
import math
import pickle
from collections import Counter

import dask.array as da
import numpy as np
import pytest
from optional import optional
from scipy import special, stats

import portensor as pt
from portensor.primitives.threefry import threefry
from portensor_conformance import TARGETS

jax, torch = optional("jax"), optional("torch")

default_rng = pt.random.default_rng
WORD = 2**32 - 1
# The threefry2x32 lines for 20 rounds in Random123's kat_vectors: two words each of key, counter and result.
KNOWN = [
    [0, 0, 0, 0, 0x6B200159, 0x99BA4EFE],
    [WORD, WORD, WORD, WORD, 0x1CB996FC, 0xBB002BE7],
    [0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3, 0xC4923A9C, 0x483DF7A0],
]
LOGITS = np.asarray([[0.5, -np.inf, 2, 0, -1], [-np.inf, 1, 1, 3, -np.inf]], np.float32)


def block(key, low, high):
    return [word & WORD for word in threefry(*key, low, high)]


def words(seed, position, call=0):
    """The four words of one element, as docs/random.md defines them, in Python's integers."""
    key = np.frombuffer(hashlib.sha256(str(seed).encode()).digest()[:8], "<u4").tolist()
    return [w for j in range(2) for w in block(block(key, call, j), position & WORD, position >> 32)]


def exact_uniform(seed, position):
    first, second, *_ = words(seed, position)
    return (first >> 5 << 26 | second >> 6) / 2**53


def exact_integer(seed, position, low, high):
    bits = 64 + 16 * min(4, math.ceil((high - low).bit_length() / 16))
    number = sum(word << 32 * place for place, word in enumerate(words(seed, position))) % 2**bits
    return low + ((high - low) * number >> bits)


def on(target, seed=0):
    return default_rng(seed, like=target.array(np.zeros(1, np.float32)))


def test_known_answers(target):
    table = np.tile(np.asarray(KNOWN, np.uint32).view(np.int32).T, 25)
    given = [target.array(row) for row in table[:4]]

    def function(*arrays):
        return pt.array_namespace(*arrays).threefry(*arrays)

    np.testing.assert_array_equal([target.numpy(x) for x in function(*given)], table[4:], strict=True)


def test_known_answers_in_python_integers_and_in_a_kernel():
    assert [block(row[:2], *row[2:4]) for row in KNOWN] == [row[4:] for row in KNOWN]
    table = np.tile(np.asarray(KNOWN, np.uint32).view(np.int32).T, 100_001)

    def function(*arrays):
        return pt.array_namespace(*arrays).threefry(*arrays)

    assert pt.explain(function, *table[:4]).startswith("1 kernel")
    np.testing.assert_array_equal(pt.fuse(function)(*table[:4]), table[4:])


def test_the_stream_never_changes():
    rng = default_rng(2024)
    assert rng.state == {"key0": 2591250277, "key1": 2369398887, "calls": 0}
    assert rng.random(2).tolist() == [0.624085307383358, 0.13273150933528077]
    assert rng.random(2, "float32").tolist() == [0.8231199979782104, 0.6469443440437317]
    assert rng.integers(-50, 50, 6).tolist() == [-19, -9, 44, -29, -15, -19]
    assert rng.integers(2**64, size=2, dtype="uint64").tolist() == [3099229779093793664, 8812212894842999344]
    assert rng.bernoulli(0.5, 8, "int8").tolist() == [1, 1, 1, 0, 1, 1, 0, 0]
    assert rng.categorical([0.0, 1.0, 2.0], size=8).tolist() == [2, 1, 2, 1, 2, 2, 1, 2]
    assert rng.permutation(8).tolist() == [0, 4, 6, 5, 7, 2, 1, 3]
    assert rng.spawn(2)[1].integers(1000, size=3).tolist() == [631, 354, 433]
    np.testing.assert_allclose(rng.normal(size=2), [-0.7468343529132262, -1.614709546036686], rtol=2e-15)
    assert default_rng([1, 2]).integers(1000, size=3).tolist() == [680, 614, 288]


def draws(rng, size, wide, **options):
    """Return arrays that must have the same bits everywhere, and arrays that must be equal to rounding."""
    exact = [
        rng.random(size, "float32", **options),
        rng.uniform(-0.3, 7.1, size, "float32", **options),
        rng.integers(-5, 100_000, size, "int32", **options),
        rng.bernoulli(0.3, size, **options),
    ]
    close = [rng.normal(0, 1, size, "float32", **options)]
    if wide:
        exact += [rng.random(size, "float64", **options), rng.integers(0, 10**15, size, "int64", **options)]
        close += [rng.normal(0, 1, size, "float64", **options)]
    return exact, close


def assert_same_draws(got, wanted, numpy):
    for x, y in zip(got[0], wanted[0], strict=True):
        np.testing.assert_array_equal(numpy(x), y, strict=True)
    for x, y in zip(got[1], wanted[1], strict=True):
        np.testing.assert_allclose(numpy(x), y, rtol=8 * np.finfo(y.dtype).eps, strict=True)


@pytest.mark.parametrize("mode", [pt.plain, contextlib.nullcontext], ids=["plain", "fused"])
def test_one_stream_on_every_backend(target, mode):
    # Unfused, a draw on Dask is hundreds of layers.
    wide, size = "float64" in target.dtypes and not (target.lazy and mode is pt.plain), (3, 5501)
    with mode(), target.calling():
        got = draws(on(target), size, wide)
    assert all(target.is_native(x) for x in got[0] + got[1])
    with pt.plain():
        assert_same_draws(got, draws(default_rng(0), size, wide), target.numpy)


@pytest.mark.parametrize("size", [None, (0, 3)], ids=str)
def test_no_axes_and_no_elements(target, size):
    got = on(target).random(size)
    assert target.is_native(got)
    np.testing.assert_array_equal(target.numpy(got), default_rng(0).random(size, "float32"), strict=True)


@pytest.mark.parametrize("chunks", [(4, 5, 3), ((1, 0, 5), -1, (2, 2))], ids=str)
def test_one_stream_for_any_chunks(chunks):
    got = draws(default_rng(0, like=da.ones(1)), (6, 5, 4), True, chunks=chunks)
    wanted = draws(default_rng(0), (6, 5, 4), True)
    assert_same_draws(got, wanted, np.asarray)
    with pt.plain():
        got = default_rng(0, like=da.ones(1)).random((6, 5, 4), "float32", chunks=chunks)
    np.testing.assert_array_equal(got, wanted[0][0])


def test_array_parameters_promote():
    rng, narrow = default_rng(0), np.ones(2, ">f4")
    assert [rng.normal(narrow, scale).dtype for scale in (1.0, [1, 2], np.ones(2))] == ["f4", "f4", "f8"]


def test_one_order_and_one_choice_on_every_backend(target):
    x, rng, host = np.arange(12, dtype=np.int32).reshape(3, 4), on(target), default_rng(0)
    with target.calling():
        got = (
            rng.permutation(50),
            rng.permutation(target.array(x), -1),
            rng.categorical(target.array(LOGITS), size=(9, 2)),
        )
    wanted = host.permutation(50), host.permutation(x, -1), host.categorical(LOGITS, size=(9, 2))
    assert all(map(target.is_native, got))
    assert [target.numpy(each).tolist() for each in got] == [each.tolist() for each in wanted]


def test_a_value_depends_on_its_position_alone_and_narrow_dtypes_get_its_leading_digits():
    wide = default_rng(3).random((5, 4001)).ravel()
    for position in (0, 1, 4096, 20_004):
        assert wide[position] == exact_uniform(3, position)
    np.testing.assert_array_equal(default_rng(3).random(7), wide[:7])
    for dtype, digits in ((torch.float32, 24), (torch.float16, 11), (torch.bfloat16, 8)):
        narrow = default_rng(3, like=torch.empty(0, dtype=dtype)).random(wide.size)
        assert narrow.dtype == dtype
        np.testing.assert_array_equal(narrow.double(), np.floor(wide * 2**digits) / 2**digits)


def test_normals_are_box_and_mullers():
    def exact(position):
        a, b, c, d = words(4, position)
        area, angle = (a >> 1) + ((c >> 10) + 0.5) / 2**22, b - (b >> 31 << 32) + ((d >> 10) + 0.5) / 2**22
        return math.sqrt(-2 * math.log(area / 2**31)) * math.sin(math.pi * angle / 2**32)

    wanted = [exact(position) for position in range(500)]
    np.testing.assert_allclose(default_rng(4).normal(size=500), wanted, rtol=2e-15)
    np.testing.assert_allclose(default_rng(4).normal(size=500, dtype="float32"), wanted, 1e-6, 1e-6)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64", "uint64"])
@pytest.mark.parametrize("target", ["numpy", "strict", "torch"], indirect=True)
def test_integers_are_exact(target, dtype):
    least, end = np.iinfo(dtype).min, np.iinfo(dtype).max + 1
    ranges = [(least, end), (least + 1, end), (end - 1, end), (least + 3, end // 3)]
    for low, high in ranges:
        got = target.numpy(on(target, 5).integers(low, high - 1, 40, dtype, endpoint=True))
        assert (got.dtype, got.tolist()) == (dtype, [exact_integer(5, i, low, high) for i in range(40)])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_continuous_distributions(dtype):
    rng, size = default_rng(6), 200_000
    assert stats.kstest(rng.uniform(-2, 3, size, dtype), stats.uniform(-2, 5).cdf).pvalue > 1e-3
    assert stats.kstest(rng.normal(4, 3, size, dtype), stats.norm(4, 3).cdf).pvalue > 1e-3
    tails = int((np.abs(rng.normal(size=10 * size, dtype=dtype)) > 4).sum())
    assert stats.binomtest(tails, 10 * size, 2 * stats.norm.sf(4)).pvalue > 1e-3


def test_discrete_distributions():
    rng, size = default_rng(7), 100_000
    assert stats.chisquare(np.bincount(rng.integers(-3, 8, size) + 3)).pvalue > 1e-3
    # A remainder, or a product with one word, would favour a third of this range twice over.
    large = rng.integers(3 << 30, size=size, dtype="uint32")
    assert stats.chisquare(np.bincount((large >> 30) * 3 + large % 3)).pvalue > 1e-3
    never, some, always = rng.bernoulli([0, 0.2, 1], (size, 3), "int8").sum(0).tolist()
    assert (never, always) == (0, size)
    assert stats.binomtest(some, size, 0.2).pvalue > 1e-3
    assert (
        stats.chisquare(list(Counter(tuple(rng.permutation(3)) for _ in range(600)).values())).pvalue > 1e-3
    )


def test_neighbours_calls_seeds_and_children_are_independent():
    rng, size = default_rng(8), 50_000
    children = [*rng.spawn(2), *rng.spawn(1)]
    sources = [rng, rng, default_rng(9), default_rng([8, 0]), *children, *children[0].spawn(1)]
    rows = [each.random(size) for each in sources]
    for other in [np.roll(rows[0], 1), np.roll(rows[0], 4096), *rows[1:]]:
        assert stats.chisquare(np.histogram2d(rows[0], other, 8)[0].ravel()).pvalue > 1e-4
    assert np.abs(np.corrcoef(rows) - np.eye(len(rows))).max() < 4.5 / math.sqrt(size)
    assert default_rng().state != default_rng().state


def test_categorical():
    rng, size = default_rng(10), 50_000
    for chosen, p in zip(rng.categorical(LOGITS.T + 1e4, 0, (size, 2)).T, LOGITS.astype(float), strict=True):
        counts, p = np.bincount(chosen, minlength=5), special.softmax(p)
        assert not counts[p == 0].any()
        assert stats.chisquare(counts[p > 0], size * p[p > 0]).pvalue > 1e-3
    assert rng.categorical([-np.inf, 3, -np.inf]).tolist() == 1
    assert rng.categorical(np.zeros((2, 1), np.float16)).tolist() == [0, 0]
    assert rng.categorical(np.zeros((0, 3))).shape == (0,)
    assert stats.chisquare(np.bincount(rng.categorical(np.zeros(1000, np.int8), size=size))).pvalue > 1e-3


def test_permutation():
    x = np.arange(12).reshape(4, 3)
    np.testing.assert_array_equal(default_rng(1).permutation(x), x[default_rng(1).permutation(4)])
    assert x.ravel().tolist() == list(range(12))
    assert sorted(default_rng(1).permutation([5, 6, 7]).tolist()) == [5, 6, 7]
    assert [default_rng(1).permutation(n).tolist() for n in (0, 1)] == [[], [0]]
    order = default_rng(1).permutation(200_000)  # So many that some first words are equal.
    np.testing.assert_array_equal(np.sort(order), np.arange(200_000))
    np.testing.assert_array_equal(default_rng(1, like=jax.numpy.ones(1)).permutation(200_000), order)


def test_dask_keeps_the_chunks_of_like_and_of_parameters():
    like = da.ones((6, 4), chunks=((1, 5), 2), dtype=np.float32)
    rng = default_rng(0, like=like)
    for x in (rng.random(like.shape), rng.normal(like), default_rng(0, like=da.ones(1)).normal(like)):
        assert (x.chunks, x.dtype) == (like.chunks, like.dtype)
    assert rng.random(5).name != rng.random(5).name
    late = rng.normal(scale=-like)
    with pytest.raises(ValueError, match="scale must not be negative"):
        late.compute()


@pytest.mark.parametrize("shape", [(2**32 + 100,), (3, 2**31), (2**16 + 1, 2**15)], ids=str)
def test_a_late_chunk_of_a_huge_dask_array(shape):
    chunks = tuple([(size - 2, 2) for size in shape])
    with TARGETS["dask"]().calling():
        x = default_rng(11, like=da.ones(1)).random(shape, chunks=chunks)
        n = default_rng(11, like=da.ones(1)).integers(-9, 10**6, shape, "int32", chunks=chunks)
    last, corner = math.prod(shape) - 1, (-1,) * len(shape)
    assert x.blocks[corner].compute()[corner] == exact_uniform(11, last)
    assert n.blocks[corner].compute()[corner] == exact_integer(11, last, -9, 10**6)


def test_state_copies_and_pickles(target):
    rng, other = on(target), default_rng()
    rng.random(3)
    other.state = rng.state
    twins = [pickle.loads(pickle.dumps(rng)), copy.copy(rng), copy.deepcopy(rng)]
    wanted = other.random(3, "float32")
    for each in (rng, *twins):
        got = each.random(3)
        assert target.is_native(got)
        np.testing.assert_array_equal(target.numpy(got), wanted, strict=True)
    assert target.is_native(rng.spawn(1)[0].random(3))


def test_the_meta_device():
    x = torch.empty(2, 3, device="meta")
    rng = default_rng(0, like=x)
    for result in (rng.normal(x, x), rng.integers(5, size=3), rng.categorical(x), rng.permutation(x)):
        assert result.device == x.device


@pytest.mark.parametrize(
    ("name", "options", "variance"),
    [
        ("xavier", {"gain": 3}, 9 * 2 / (300 + 600)),
        ("kaiming", {}, 2 / 300),
        ("kaiming", {"mode": "fan_out", "gain": 1}, 1 / 600),
    ],
)
def test_initialisers(name, options, variance):
    bound = math.sqrt(3 * variance)
    for kind, law in (
        ("normal", stats.norm(0, variance**0.5)),
        ("uniform", stats.uniform(-bound, 2 * bound)),
    ):
        function = getattr(pt.random, f"{name}_{kind}")
        x = function(default_rng(12), (100, 50, 2, 3), dtype="float32", **options)
        assert (x.shape, x.dtype) == ((100, 50, 2, 3), np.float32)
        assert stats.kstest(x.ravel(), law.cdf).pvalue > 1e-3
        assert function(default_rng(0, like=da.ones(1)), (4, 1), chunks=2).chunks == ((2, 2), (1,))
        assert function(default_rng(0), (0, 0)).shape == (0, 0)


@pytest.mark.parametrize("name", ["numpy", "strict", "dask"])
def test_inside_grad_and_fuse(name):
    target = TARGETS[name]()

    def loss(x):
        rng, xp = default_rng(13, like=x), pt.array_namespace(x)
        terms = rng.normal(x, x) + rng.uniform(x, 3 * x) + x * rng.bernoulli(x / 9, dtype=x.dtype)
        return xp.sum(terms + xp.astype(rng.categorical(x), x.dtype)) + rng.permutation(x)[0]

    x, rng = np.arange(1, 6, dtype=np.float32), default_rng(13, like=np.ones(1, np.float32))
    slope = 2 + rng.normal(size=5) + 2 * rng.random(5) + rng.bernoulli(x / 9)
    chosen = rng.categorical(x)
    slope[rng.permutation(5)[0]] += 1
    for run in (pt.value_and_grad(loss), pt.fuse(pt.value_and_grad(loss)), pt.value_and_grad(pt.fuse(loss))):
        value, gradient = run(target.array(x))
        np.testing.assert_allclose(target.numpy(value), slope @ x + 5 * chosen, rtol=1e-5)
        np.testing.assert_allclose(target.numpy(gradient), slope, rtol=1e-5, atol=1e-6)


def test_a_captured_generator_moves_on_under_fuse_and_repeats_under_checkpoint():
    rng, twin, x = default_rng(14), default_rng(14), np.ones(4)
    noisy = pt.fuse(lambda x: rng.normal(x))
    for _ in range(2):
        np.testing.assert_allclose(noisy(x), twin.normal(x))
    gradient = pt.grad(pt.checkpoint(lambda x: (x * x * rng.random(4)).sum()))(x)
    np.testing.assert_allclose(gradient, 2 * twin.random(4))


def test_the_hosts_own_machinery():
    def noisy(x):
        return default_rng(15, like=x).normal(0.0, x)

    x, wanted = torch.ones(4, requires_grad=True), noisy(np.ones(4, np.float32))
    noisy(x).sum().backward()
    for got in (x.grad, jax.jit(noisy)(jax.numpy.ones(4)), torch.vmap(noisy)(torch.ones(2, 4))[1]):
        np.testing.assert_allclose(got, wanted, rtol=1e-6)


REFUSALS = [
    (lambda r: default_rng(1.5), TypeError, "default_rng: seed"),
    (lambda r: default_rng(0, like=[1]), TypeError, "default_rng: like must be an array"),
    (lambda r: r.random(-1), ValueError, "random: size must not be negative"),
    (lambda r: r.random(2.0), TypeError, "random: size"),
    (lambda r: r.random(2, "int32"), TypeError, "random: dtype must be real floating"),
    (lambda r: r.random(2, torch.float32), TypeError, "random: dtype must be one of numpy's"),
    (lambda r: r.random(2, chunks=1), TypeError, "random: chunks is for Dask"),
    (lambda r: r.uniform(2, 1), ValueError, "uniform: high - low"),
    (lambda r: r.uniform(0, np.asarray([np.inf])), ValueError, "uniform: high - low"),
    (lambda r: r.uniform(-3e38, 3e38, dtype="float32"), ValueError, "uniform: .* must fit float32"),
    (lambda r: r.uniform(np.asarray([-1e308]), 1e308), ValueError, "uniform: high - low"),
    (lambda r: r.normal(scale=np.nan), ValueError, "normal: scale"),
    (lambda r: r.normal("0"), TypeError, "normal: loc must be a real number or an array"),
    (lambda r: r.normal(np.ones(3, complex)), TypeError, "normal: loc must be real"),
    (lambda r: r.normal(np.ma.ones(3)), TypeError, "normal: .*masked"),
    (lambda r: r.normal(np.ones(3), size=2), ValueError, r"normal: loc .*\(3,\)"),
    (lambda r: r.normal(torch.ones(3)), TypeError, "normal: .*torch"),
    (lambda r: r.integers(3, 3), ValueError, "integers: the range from 3 to 3 is empty"),
    (lambda r: r.integers(257, dtype="uint8"), ValueError, "integers: .* does not fit uint8"),
    (lambda r: r.integers(3, dtype=float), TypeError, "integers: dtype must be an integer"),
    (lambda r: r.integers(0, 2.5), TypeError, "integers: high"),
    (lambda r: r.bernoulli([0.5, 1.5]), ValueError, "bernoulli: p must be from 0 to 1"),
    (lambda r: r.categorical(np.ones((2, 0))), ValueError, "categorical: .*nothing to draw"),
    (lambda r: r.categorical(np.ones((2, 3)), size=3), ValueError, "categorical: logits without"),
    (lambda r: r.categorical(np.ones(3), 1), ValueError, "categorical: axis"),
    (lambda r: r.categorical([-np.inf, -np.inf]), ValueError, "categorical: .*finite maximum"),
    (lambda r: r.categorical([0, np.nan]), ValueError, "categorical: .*NaN"),
    (lambda r: r.permutation(-1), ValueError, "permutation: .*negative"),
    (lambda r: r.permutation(torch.ones(3)), TypeError, "permutation: .*torch"),
    (lambda r: r.spawn(-1), ValueError, "spawn: .*negative"),
    (lambda r: setattr(r, "state", {"calls": 1}), ValueError, "state must have .*key0"),
    (lambda r: default_rng(like=jax.numpy.ones(1)).random(2, "float64"), TypeError, "random: .*float64"),
    (lambda r: pt.random.xavier_normal(r, 3), ValueError, "xavier_normal: size needs at least two axes"),
    (lambda r: pt.random.xavier_uniform(r, (3, 3), -1), ValueError, "xavier_uniform: gain"),
    (lambda r: pt.random.kaiming_normal(r, (3, 3), mode="both"), ValueError, "kaiming_normal: mode"),
    (lambda r: pt.random.kaiming_uniform(0, (3, 3)), TypeError, "kaiming_uniform: rng must come from"),
]


@pytest.mark.parametrize(("call", "error", "message"), REFUSALS, ids=[each[2] for each in REFUSALS])
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call(default_rng(0))
