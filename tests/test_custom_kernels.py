"""The CPU's custom kernels at sizes that the specs do not reach, against NumPy and torch."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from optional import optional

import portensor as pt
from portensor.backends import Array, Weight
from portensor.dispatch import op
from portensor.transforms import forced

torch, F = optional("torch"), optional("torch.nn.functional")
UFUNCS = {"add": np.add, "max": np.maximum}


def normal(*shape, dtype="float64", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def indices(size, *shape):
    return np.random.default_rng(size).integers(size, size=shape)


@pytest.mark.parametrize("reduce", ["add", "max", "set"])
@pytest.mark.parametrize(("size", "count", "width"), [(701, 900, 517), (3, 999, 35), (300_001, 40, 1)])
def test_scatters_in_shares_of_the_result(reduce, size, count, width):
    x, updates = normal(size, width, dtype="float32"), normal(count, width, dtype="float32")
    ids, expected = indices(size, count), x.astype(float)
    if reduce == "set":
        expected[ids] = updates
    else:
        UFUNCS[reduce].at(expected, ids, updates)
    for run, start in itertools.product((pt.scatter, pt.jit(pt.scatter)), (x, np.asfortranarray(x))):
        assert_allclose(run(start, ids, updates, 0, reduce), expected, rtol=2e-7, atol=2e-6)
    assert_array_equal(x, normal(size, width, dtype="float32"))


@pytest.mark.parametrize("dtype", ["int8", "uint64", "float32"])
def test_empty_segments_hold_the_identity(dtype):
    x, ids = indices(100, 500, 67).astype(dtype), indices(40, 500) * 2
    found = pt.segment_min(x, ids, 80)
    assert_array_equal(found[1::2], np.inf if dtype == "float32" else np.iinfo(dtype).max)
    assert_array_equal(found[::2], [x[ids == i].min(0) for i in range(0, 80, 2)])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_large_segment_mean_does_not_overflow(dtype):
    x, ids = np.full((3000, 100), np.finfo(dtype).max / 2), indices(50, 3000)
    assert_allclose(pt.segment_mean(x, ids, 50), x[:50], rtol=1e-5)
    gradient = pt.grad(lambda x: pt.segment_mean(x, ids, 50).sum())(np.ones_like(x))
    assert_allclose(gradient[:, 7], 1 / np.bincount(ids)[ids], rtol=1e-6)


def test_the_gradient_of_bags_of_wide_rows():
    table, ids = normal(300, 100), indices(300, 40, 5)
    gradient = pt.grad(lambda table: pt.nn.embedding_bag(ids, table).sum())(table)
    assert_allclose(gradient, np.bincount(ids.ravel(), minlength=300)[:, None] / 5 + 0 * table)


def test_only_the_last_duplicate_of_a_large_scatter_has_a_gradient():
    x, updates, ids = normal(60, 300), normal(60, 200), indices(300, 60, 200)
    g, pullback = (
        normal(60, 300, seed=1),
        pt.vjp(lambda x, u: pt.scatter_along_axis(x, ids, u), x, updates)[1],
    )
    last = np.full(x.shape, -1)
    np.put_along_axis(last, ids, np.arange(200), 1)
    of_x, of_updates = pullback(g)
    assert_array_equal(of_x, np.where(last < 0, g, 0))
    assert_array_equal(
        of_updates, np.take_along_axis(g, ids, 1) * (np.take_along_axis(last, ids, 1) == range(200))
    )


@pytest.mark.parametrize("dtype", ["int8", "float32", "float64"])
@pytest.mark.parametrize(("k", "largest"), [(1, True), (3, False), (8, True), (9, True)])
def test_top_k_of_long_rows_with_ties(dtype, k, largest):
    x = (normal(7, 2500) * [[0], [0.4], [1], [3], [30], [30], [30]]).astype(int).astype(dtype)
    x[5], x[6] = np.sort(x[5]), np.sort(x[6])[::-1]
    order = np.argsort(-x.astype(float) if largest else x, axis=1, kind="stable")
    assert_array_equal(pt.top_k(x, k, largest=largest)[1], order[:, :k])


@pytest.mark.parametrize("axis", [0, 1])
def test_large_cumulative_extremes_keep_nan(axis):
    x = normal(500, 600)
    x[100::7, 300::9] = np.nan
    assert_array_equal(pt.cumulative_max(x, axis), np.maximum.accumulate(x, axis))
    assert_array_equal(pt.cumulative_min(torch.tensor(x), axis), np.minimum.accumulate(x, axis))


@pytest.mark.parametrize("width", [1, 7, 8, 15, 17, 100])
def test_padding_rows_of_any_width(width):
    x = normal(3, 5, 6, width, dtype="float32")[:, :3]
    for margins in ([(0, 0)] * 3 + [(2, 1)], [(0, 0)] * 2 + [(1, 1)] * 2):
        with forced():
            assert_array_equal(pt.pad(x, margins), np.pad(x, margins))


@pytest.mark.parametrize(
    ("mode", "channels"), [("bilinear", 1), ("bilinear", 6), ("bicubic", 3), ("nearest", 2)]
)
def test_gradients_of_sampling_many_points(mode, channels):
    x, grid, g = normal(2, channels, 9, 11), normal(2, 1, 2051, 2), normal(2, channels, 1, 2051)
    leaves = [torch.tensor(each, requires_grad=True) for each in (x, grid)]
    expected = torch.autograd.grad(F.grid_sample(*leaves, mode, align_corners=False), leaves, torch.tensor(g))
    found = pt.vjp(lambda *args: pt.nn.grid_sample(*args, mode), x, grid)[1](g)
    for ours, theirs in zip(found, expected, strict=True):
        assert_allclose(ours, theirs, atol=1e-11)


def test_points_that_pile_up_on_a_pixel_have_an_accurate_gradient():
    grid = np.zeros((1, 1, 200_000, 2), "float32")
    gradient = pt.grad(lambda x: (pt.nn.grid_sample(x, grid) * 0.1).sum())(np.ones((1, 1, 3, 3), "float32"))
    assert_allclose(gradient[0, 0, 1, 1], 20_000, rtol=1e-6)


def test_higher_derivatives_of_cubic_sampling():
    x = normal(1, 2, 5, 6)

    def derivative(t):
        return pt.nn.grid_sample(x * (1 + t), t * np.array([[[[1, 0.5]]]]), "bicubic").sum()

    for _ in range(5):
        function, derivative = derivative, pt.grad(derivative)
        assert_allclose(derivative(0.11), (function(0.11001) - function(0.10999)) / 2e-5, rtol=1e-6)


@pytest.mark.parametrize(("spread", "width"), [(1, 8), (1e-4, 8), (1e-4, 3)])
def test_the_gradient_of_cdist_is_accurate_in_clusters(spread, width):
    centres = 100 + normal(4, width)
    a, b = ((centres[indices(4, n)] + spread * normal(n, width)).astype("float32") for n in (300, 200))
    a[:3], a[3:6] = b[:3], b[3:6] + np.float32(1e-5)
    gaps, g = a[:, None].astype(float) - b, normal(300, 200, dtype="float32")
    lengths = np.linalg.norm(gaps, axis=-1, keepdims=True)
    terms = g[..., None] * gaps / np.where(lengths == 0, 1, lengths)
    for found, expected in zip(pt.vjp(pt.cdist, a, b)[1](g), (terms.sum(1), -terms.sum(0)), strict=True):
        assert_allclose(found, expected, atol=5e-5)


@pytest.mark.parametrize("channels", [3, 9])
def test_pooling_with_the_channels_last(channels):
    x = normal(2, 301, channels).transpose(0, 2, 1)
    for name, args in {"max_pool1d": (3, 2), "avg_pool1d": (2,), "adaptive_avg_pool1d": (1,)}.items():
        assert_allclose(getattr(pt.nn, name)(x, *args), getattr(F, name)(torch.tensor(x), *args), atol=1e-14)


def test_tiles_leave_torchs_storages_resizable():
    q = torch.ones(1, 2, 2048, 8)
    assert "in tiles" in pt.explain(pt.nn.scaled_dot_product_attention, q, q, q)
    result = pt.nn.scaled_dot_product_attention(q, q, q)
    assert q.untyped_storage().resizable()
    assert result.untyped_storage().resizable()


@pytest.mark.parametrize("last", [-1, -301, 300])
def test_many_indices_are_checked_in_a_kernel(last):
    x, ids = normal(500, 300), indices(300, 500, 300)
    ids[-1, -1] = last
    if last == -1:
        assert_array_equal(pt.take_along_axis(x, ids), np.take_along_axis(x, ids, 1))
    else:
        with pytest.raises(IndexError, match=f"index {last} is out of range"):
            pt.take_along_axis(x, ids)


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_padding_a_transposed_array(dtype):
    x, margins = (normal(9, 700, 30) * 9).astype(dtype).transpose(2, 0, 1), ((0, 2), (0, 0), (3, 1))
    assert_array_equal(
        pt.pad(x, margins, constant_values=7), np.pad(x, margins, constant_values=7), strict=True
    )


def test_constants_are_kept_only_for_the_same_scalars_and_never_returned():
    @op("real", fuse_from=1)
    def ramps(x: "Array", *, slope: "Weight", alone: bool) -> "Array":
        xp = pt.array_namespace(x)
        ramp = xp.flip(xp.cumulative_sum(xp.astype(xp.iota(x, 5), x.dtype) * slope))
        return ramp if alone else ramp + x

    for alone, slope in itertools.product((False, True), (2.0, 2.0, 3.0, 3.0, 2.0)):
        found = ramps(np.ones(5), slope=slope, alone=alone)
        assert_array_equal(found, np.cumsum(np.arange(5) * slope)[::-1] + (not alone))
        found[...] = -1
