"""What the specs' small inputs miss: long axes, huge means, close rows and long contractions."""

import itertools
import math
import string

import dask.array as da
import numpy as np
import pytest
import scipy.linalg
import scipy.spatial

import portensor as pt
from portensor_conformance import TARGETS

DTYPES = pytest.mark.parametrize("dtype", ["float32", "float64"])


@pytest.fixture(params=["numpy", "plain", "torch", "dask"])
def run(request):
    """Run an op on NumPy arguments, by way of one backend."""
    if request.param == "torch":
        pytest.importorskip("torch")
    target = TARGETS[request.param.replace("plain", "numpy")]()

    def call(op, *args, **kwargs):
        result = op(*[target.array(x) if isinstance(x, np.ndarray) else x for x in args], **kwargs)
        return tuple(map(target.numpy, result)) if isinstance(result, tuple) else target.numpy(result)

    return pt.plain()(call) if request.param == "plain" else call


def normals(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def assert_within(actual, exact, ulps, dtype, magnitude=None):
    assert (actual.dtype, actual.shape) == (dtype, exact.shape)
    allowed = ulps * np.finfo(dtype).eps * np.abs(exact if magnitude is None else magnitude)
    assert (np.abs(actual - exact) <= allowed).all(), np.nanmax(np.abs(actual - exact) / (allowed + 1e-300))


def total(x):
    """Add up each row exactly."""
    return np.asarray([[math.fsum(row)] for row in x.tolist()])


@DTYPES
@pytest.mark.parametrize(
    ("run", "axis"), [("numpy", 0), ("numpy", 1), ("plain", 0), ("torch", 1), ("dask", 0)], indirect=["run"]
)
def test_long_slices_with_a_huge_mean(run, dtype, axis):
    size, offset = 70_003, 0.01 / np.finfo(dtype).eps
    x = (normals(3, size) + np.c_[[offset, -offset, 0.1]]).astype(dtype)
    x[1, 0] += 1000  # The first value is what one sweep measures from.
    other = (np.abs(normals(3, size)) + 0.1).astype(dtype)
    wide, weights = x.astype(float), other.astype(float)
    mean, size_of_terms = total(wide) / size, total(abs(wide)) / size
    centred = wide - mean
    centred -= total(centred) / size
    variance, norm = total(centred**2) / size, np.sqrt(total(wide**2))

    def laid(y):
        return np.ascontiguousarray(y if axis else y.T)

    def check(actual, exact, magnitude=None):
        assert_within(actual if axis else actual.T, exact, 8, dtype, magnitude)

    x, other = laid(x), laid(other)
    found = run(pt.moments, x, axis, keepdims=True)
    check(found[0], mean, size_of_terms)
    check(found[1], variance)
    check(run(pt.standardize, x, axis), centred / variance**0.5, 4 + abs(centred) / variance**0.5)
    check(
        run(pt.average, x, axis, other, keepdims=True), total(wide * weights) / total(weights), size_of_terms
    )
    check(run(pt.normalize, x, axis), wide / norm)
    cosine = total(wide * weights) / norm / np.sqrt(total(weights**2))
    check(run(pt.cosine_similarity, x, other, axis), cosine[:, 0], 1)


@pytest.mark.parametrize("name", ["numpy", "strict"])
def test_long_slices_that_are_summed_in_float32(name):
    """Without a wider dtype, or with NaNs to skip, the sums are in float32."""
    target, x = TARGETS[name](), (normals(200_000, 2) + 1e5).astype(np.float32)
    x[::7, 1] = np.nan
    mean, variance = map(target.numpy, pt.moments(target.array(x), 0, skipna=True))
    assert_within(mean, np.nanmean(x.astype(float), 0), 1, "float32")
    assert_within(variance, np.nanvar(x.astype(float), 0), 8, "float32")


@DTYPES
@pytest.mark.parametrize("run", ["numpy", "plain"], indirect=True)
def test_a_cosine_never_passes_one(run, dtype):
    x = normals(2000, 7).astype(dtype)
    assert run(pt.cosine_similarity, x, x * 3).max() == -run(pt.cosine_similarity, x, x * -3).min() == 1


def test_average_of_a_dask_array_of_unknown_size():
    x = da.from_array(np.asarray([4.0, -1, 9, 2]), chunks=2)
    with pytest.raises(ValueError, match=r"average: .*compute_chunk_sizes\(\)"):
        pt.average(x[x > 0])
    assert pt.average(x[x > 0].compute_chunk_sizes()).compute() == 5


def point_sets(dtype):
    eps, a = np.finfo(dtype).eps, normals(90, 16)
    clusters = np.repeat(normals(3, 16) * 1000, 30, axis=0)
    nudges = normals(16, 90).T * np.geomspace(eps, 1, 90)[:, None]
    yield "near duplicates", a, np.concatenate([a + nudges, a[:5]])
    yield "tight, distant clusters", clusters + a * eps * 1e5, clusters + a[::-1] * eps * 2e5
    yield "far from the origin", a + 0.01 / eps, a[:40] * 2 + 0.01 / eps
    yield "many columns", normals(12, 20_000), normals(13, 20_000)
    yield "batches", a.reshape(2, 1, 45, 16), np.stack([a + nudges, a, -a])
    yield "huge", a / 100 * np.finfo(dtype).max, a[:40] / -100 * np.finfo(dtype).max
    yield "tiny", a * 1e6 * np.finfo(dtype).tiny, a[:40] * -1e6 * np.finfo(dtype).tiny


def gaps_and_distances(a, b):
    gaps = a.astype(float)[..., None, :] - b.astype(float)[..., None, :, :]
    scale = 2.0 ** np.frexp(abs(gaps).max())[1]
    return gaps, np.sqrt(np.sum((gaps / scale) ** 2, axis=-1)) * scale


@DTYPES
def test_distances(run, dtype):
    for name, *points in point_sets(dtype):
        a, b = (x.astype(dtype) for x in points)
        exact = gaps_and_distances(a, b)[1]
        np.testing.assert_allclose(run(pt.cdist, a, b), exact, rtol=16 * np.finfo(dtype).eps, err_msg=name)


def test_a_bad_row_spoils_only_its_own_distances(run):
    a, b = normals(40, 8), normals(50, 8)
    a[3, 1], b[4, 2], b[5, 0] = np.nan, np.inf, 1e100
    np.testing.assert_allclose(run(pt.cdist, a, b), scipy.spatial.distance.cdist(a, b), rtol=4e-15)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("numpy", "float32"), ("numpy", "float64"), ("torch", "float64"), ("strict", "float32")],
)
def test_gradients_of_distances_between_close_rows(name, dtype):
    if name == "torch":
        pytest.importorskip("torch")
    target, sets = TARGETS[name](), list(point_sets(dtype))
    lone = ("one tiny gap", np.asarray([[1, 1e-20]]), np.asarray([[5.0, 3], [1, 0], [1, 0]]))
    for label, *points in (lone, sets[0], sets[1], sets[4]):
        a, b = (x.astype(dtype) for x in points)
        gaps, lengths = gaps_and_distances(a, b)
        weights = normals(*lengths.shape).astype(dtype)
        terms = gaps * (weights / np.where(lengths == 0, 1, lengths))[..., None]
        found = pt.vjp(pt.cdist, target.array(a), target.array(b))[1](target.array(weights))
        wanted = terms.sum(-2), -terms.sum(-3)
        wanted = (wanted[0].sum(1, keepdims=True), wanted[1].sum(0)) if a.ndim > 2 else wanted
        for x, y in zip(found, wanted, strict=True):
            # A term loses at most 8 bits, and the errors of a row's terms add up at random.
            allowed = 256 * np.finfo(dtype).eps * math.sqrt(lengths.shape[-1])
            np.testing.assert_allclose(target.numpy(x), y, rtol=0, atol=allowed, err_msg=label)


@pytest.mark.parametrize(("shape", "dtype"), [((300, 300), "f8"), ((2, 70, 33), "f4"), ((33, 70), "c16")])
def test_a_large_lu(run, shape, dtype):
    x = (normals(*shape) * (np.exp(1j * normals(*shape)[::-1]) if dtype == "c16" else 1)).astype(dtype)
    p, lower, upper = run(pt.lu, x)
    assert_within(p @ lower @ upper, x, 8, dtype, p.real @ abs(lower) @ abs(upper))
    assert abs(lower).max() == 1
    assert (np.triu(lower) == np.eye(*lower.shape[-2:])).all()
    assert not np.tril(upper, -1).any()
    if dtype == "f8":
        np.testing.assert_array_equal(p, scipy.linalg.lu(x)[0])


def test_lu_of_singular_and_spoiled_matrices(run):
    x = np.stack([normals(12, 3) @ normals(3, 12), np.zeros((12, 12)), normals(12, 12), normals(12, 12)])
    x[2, :, 5], x[3, 2, 1] = 0, np.nan
    p, lower, upper = run(pt.lu, x)
    np.testing.assert_allclose((p @ lower @ upper)[:3], x[:3], atol=1e-14)
    assert np.isnan(upper[3]).any()


def test_einsum_of_many_operands(run):
    matrices, labels = normals(30, 3, 3), string.ascii_letters
    subscripts = ",".join(labels[i : i + 2] for i in range(30))
    exact = np.linalg.multi_dot(matrices).T  # The last label is a capital, so it comes first.
    np.testing.assert_allclose(run(pt.einsum, subscripts, *matrices), exact, atol=1e-13 * abs(exact).max())


def test_einsum_takes_the_cheap_order(monkeypatch):
    xp, shapes = pt.backends.array_namespace(np.ones(1)), []
    monkeypatch.setitem(vars(xp), "matmul", lambda a, b: shapes.append((a @ b).shape) or a @ b)
    a, v = normals(200, 200), normals(200)
    with pt.plain():
        result = pt.einsum("ij,jk,kl,l->i", a, a, a, v)
    assert [math.prod(shape) for shape in shapes] == [200] * 3
    np.testing.assert_allclose(result, a @ (a @ (a @ v)), atol=1e-9)


def test_large_einsums(run):
    a, b = normals(6, 40, 5, 50).astype(np.float32), normals(50, 6, 7, 5).astype(np.float32)
    for subscripts, *arrays in [("bihd,dbjh->jbi", a, b), ("bihd,dbjh->hji", a, b), ("...i,...i", a, a)]:
        exact, magnitude = (np.einsum(subscripts, *map(f, arrays), dtype=float) for f in (np.array, abs))
        assert_within(run(pt.einsum, subscripts, *arrays), exact, 6, "float32", magnitude)


@pytest.mark.parametrize("size", [3, 300])
def test_einsum_never_returns_a_view(size):
    x = normals(size, size)
    for subscripts in ("ij", "ji", "ii->i"):
        assert not np.shares_memory(pt.einsum(subscripts, x), x)


@DTYPES
def test_fmod_is_exact_at_any_scale(run, dtype):
    powers = np.random.default_rng(0).uniform(-0.99, 0.99, (2, 5001)) * np.finfo(dtype).maxexp
    a, b = (np.sign(normals(2, 5001)) * 2**powers).astype(dtype)
    np.testing.assert_array_equal(run(pt.fmod, a, b), np.fmod(a, b), strict=True)


@pytest.mark.parametrize("name", ["numpy", "strict", "dask"])
@pytest.mark.parametrize("x", [np.diag([1.0, 1, 0]), np.zeros((2, 2)), np.outer([1, 2j, 4], [1, 0.5, 2])])
def test_the_hessian_of_a_singular_determinant(name, x):
    target, v, exact = TARGETS[name](), normals(*x.shape).astype(x.dtype), np.zeros_like(x)
    # Up to a size of 3 the cofactors are quadratic, so central differences are exact at any step.
    for index, s, t in itertools.product(np.ndindex(x.shape), (1, -1), (1, -1)):
        moved = x + s * v
        moved[index] += t
        exact[index] += s * t * np.linalg.det(moved) / 4

    def det(x):
        xp = pt.array_namespace(x)
        return xp.real(xp.linalg.det(x))

    np.testing.assert_allclose(target.numpy(pt.hvp(det, target.array(x), target.array(v))), exact, atol=1e-13)
