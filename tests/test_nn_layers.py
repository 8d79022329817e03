"""Dropout, and what the specs of the other layers do not reach."""

import dask.array as da
import numpy as np
import pytest
from optional import optional

import portensor as pt
from portensor.transforms import forced

jax, torch, F = optional("jax"), optional("torch"), optional("torch.nn.functional")

X = np.random.default_rng(0).uniform(1, 2, (6, 50)).astype(np.float32)


def drop(x, p=0.25, seed=3):
    return pt.nn.dropout(x, p, rng=pt.random.default_rng(seed))


def total(x):
    return pt.array_namespace(x).sum(drop(x))


@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_dropout_drops_its_share_and_scales_the_rest(p):
    y = drop(np.ones((200, 500), np.float32), p)
    assert y.dtype == np.float32
    np.testing.assert_allclose(np.unique(y), [0, 1 / (1 - p)], rtol=1e-6)
    assert abs(np.mean(y == 0) - p) < 5 * np.sqrt(p * (1 - p) / y.size)


@pytest.mark.parametrize(
    "transform", [lambda f: f, pt.fuse, pt.checkpoint], ids=["plain", "fuse", "checkpoint"]
)
@pytest.mark.parametrize("context", [pt.plain, forced])
def test_dropout_has_one_mask_on_every_backend_and_in_both_directions(target, transform, context):
    expected, x = drop(X), target.array(X)
    with target.calling(), context():
        y, gradient = transform(drop)(x), pt.grad(transform(total))(x)
    assert target.is_native(y)
    assert getattr(y, "chunks", None) == getattr(gradient, "chunks", None) == getattr(x, "chunks", None)
    np.testing.assert_allclose(target.numpy(y), expected, rtol=1e-6)
    np.testing.assert_allclose(target.numpy(gradient), (expected != 0) / 0.75, rtol=1e-6)


def test_checkpoint_does_not_draw_again():
    rng = pt.random.default_rng(0)
    value, gradient = pt.value_and_grad(pt.checkpoint(lambda x: pt.nn.dropout(x, rng=rng).sum()))(X)
    np.testing.assert_allclose((gradient * X).sum(), value, rtol=1e-5)
    assert rng.state["calls"] == 1


def test_dropout_under_the_hosts_autograd():
    expected, tensor = (drop(X) != 0) / 0.75, torch.tensor(X, requires_grad=True)
    total(tensor).backward()
    np.testing.assert_allclose(tensor.grad, expected, rtol=1e-6)
    np.testing.assert_allclose(jax.jit(jax.grad(total))(jax.numpy.asarray(X)), expected, rtol=1e-6)
    assert drop(tensor.to("meta")).device.type == "meta"


def test_each_dropout_has_a_new_mask_whatever_the_dtype():
    rng = pt.random.default_rng(3)
    first, second = (pt.nn.dropout(X, 0.25, rng=rng) == 0 for _ in range(2))
    assert (first != second).any()
    for dtype in (np.float16, np.float64):
        y = drop(X.astype(dtype))
        assert y.dtype == dtype
        np.testing.assert_array_equal(y == 0, first)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("channels", [(9,), (4, 9)])
def test_channel_dropout_drops_what_dropout_would_of_the_channels(rank, channels):
    op, x = getattr(pt.nn, f"dropout{rank}d"), np.ones((*channels, *[3] * rank))
    expected = x * drop(np.ones(channels), 0.25).reshape(*channels, *[1] * rank)
    assert 0 < np.count_nonzero(expected) < x.size

    def f(x):
        return op(x, 0.25, rng=pt.random.default_rng(3))

    for given in (x, da.from_array(x, 2)):
        np.testing.assert_array_equal(f(given), expected)
        np.testing.assert_array_equal(pt.grad(lambda x: f(x).sum())(given), expected)
    np.testing.assert_array_equal(pt.jit(f)(x), expected)
    assert op(x, training=False, rng=None) is x
    with pytest.raises(ValueError, match=f"^dropout{rank}d: x must have an optional batch axis"):
        f(np.ones((3,) * rank))


def test_dropout_at_its_ends():
    rng = pt.random.default_rng(0)
    assert pt.nn.dropout(X, 0, rng=rng) is X
    assert pt.nn.dropout(X, training=False, rng=None) is X
    assert rng.state["calls"] == 0
    assert drop(np.asarray([np.nan, np.inf, 1.0]), 1).tolist() == [0, 0, 0]
    assert [drop(np.ones(shape)).shape for shape in [(), (2, 0)]] == [(), (2, 0)]


@pytest.mark.parametrize(
    ("arguments", "error", "pattern"),
    [
        ({"p": 1.5}, ValueError, "p must be from 0 to 1, got 1.5"),
        ({"p": np.nan, "training": False}, ValueError, "p must be from 0 to 1"),
        ({"p": "half"}, TypeError, "p must be a real number"),
        ({"rng": None}, TypeError, "rng must come from pt.random.default_rng"),
        ({"rng": np.random.default_rng(0)}, TypeError, "rng must come from pt.random.default_rng"),
        ({"x": [1.0]}, TypeError, "x must be an array, got list"),
        ({"x": np.ma.masked_array(X)}, TypeError, "masked"),
        ({"x": (lazy := da.ones(4, chunks=2))[lazy > 0]}, ValueError, "compute_chunk_sizes"),
    ],
)
def test_dropout_refuses(arguments, error, pattern):
    with pytest.raises(error, match=f"^dropout: .*{pattern}"):
        pt.nn.dropout(**{"x": X, "rng": pt.random.default_rng(0)} | arguments)


def test_layers_keep_leading_chunks():
    x = da.from_array(X.reshape(6, 5, 10), chunks=((1, 5), (2, 3), (4, 6)))
    assert pt.nn.linear(x, X[:, :10], X[:, 0]).chunks[:2] == x.chunks[:2]
    ids = da.zeros((6, 5), dtype=int, chunks=((1, 5), (5,)))
    assert pt.nn.embedding(ids, X).chunks[:2] == ids.chunks


def test_batch_norm_of_float16_on_dask_agrees_with_float64():
    x = (np.random.default_rng(0).standard_normal((12, 3, 5)) * 2000).astype("float16")

    def result_and_gradient(x):
        return pt.nn.batch_norm(x), pt.grad(lambda x: pt.nn.softplus(pt.nn.batch_norm(x)).sum())(x)

    found = pt.compute(result_and_gradient(da.from_array(x, chunks=(5, 2, 3))))
    for actual, expected in zip(found, result_and_gradient(x.astype(float)), strict=True):
        assert actual.dtype == x.dtype
        np.testing.assert_allclose(actual, expected, atol=3e-3 * abs(expected).max())


@pytest.mark.parametrize("padding_idx", [None, 0, -2])
def test_a_large_embedding_has_torchs_gradient(padding_idx):
    rng = np.random.default_rng(0)
    ids, table = rng.integers(0, 100, (20, 30)), rng.standard_normal((100, 64))
    tensor = torch.tensor(table, requires_grad=True)
    (F.embedding(torch.tensor(ids), tensor, padding_idx) ** 2).sum().backward()
    gradient = pt.grad(lambda table: (pt.nn.embedding(ids, table, padding_idx) ** 2).sum())(table)
    np.testing.assert_allclose(gradient, tensor.grad, rtol=1e-12)


@pytest.mark.parametrize("options", [(0.1,), (0.0, True), (0, False)])
def test_attention_refuses_options_in_torchs_order(options):
    with pytest.raises(TypeError, match="dropout_p"):
        pt.nn.scaled_dot_product_attention(*[np.eye(2)] * 3, None, *options)


@pytest.mark.parametrize("offsets", [[1], [0, 3], [0, 2, 1], [0, -1]])
@pytest.mark.parametrize("transform", [lambda f: f, pt.jit])
def test_embedding_bag_refuses_offsets_out_of_order(offsets, transform):
    for table in (X, da.from_array(X, 2))[: 1 if transform is pt.jit else 2]:
        with pytest.raises(
            ValueError, match="offsets must start at 0, never decrease, and not pass the 2 ids"
        ):
            np.asarray(transform(pt.nn.embedding_bag)(np.arange(2), table, np.asarray(offsets)))
