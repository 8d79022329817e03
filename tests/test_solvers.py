"""Triangular solves, least squares, the matrix exponential and LU, at sizes and in ways that specs omit."""

import itertools

import array_api_strict as strict
import dask.array as da
import jax
import jax.numpy as jnp
import minimal
import mpmath
import numpy as np
import pytest
import scipy.linalg
import torch
from numpy.testing import assert_allclose, assert_array_equal

import portensor as pt
from portensor.backends import lapack


def normals(*shape, dtype="f8"):
    rng = np.random.default_rng(shape)
    x = rng.standard_normal(shape)
    return (x + 1j * rng.standard_normal(shape) if np.dtype(dtype).kind == "c" else x).astype(dtype)


def assert_near(actual, expected, epsilons):
    actual = pt.to_numpy(actual)
    allowed = epsilons * np.finfo(actual.dtype).eps * abs(np.asarray(expected)).max()
    assert_allclose(actual, expected, rtol=0, atol=allowed)


def plainly(function, *args):
    with pt.plain():
        return function(*args)


WAYS = {
    "direct": lambda f, *args: f(*args),
    "plain": plainly,
    "jit": lambda f, *args: pt.jit(f)(*args),
    "strict": lambda f, *args: f(*map(strict.asarray, args)),
    "torch": lambda f, *args: f(*map(torch.asarray, args)),
}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def layouts(x):
    padded = np.zeros((*x.shape[:-2], 2 * x.shape[-2], 2 * x.shape[-1]), x.dtype)
    padded[..., ::2, ::2] = x
    corner = np.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, 3)] * 2)[..., :-3, :-3]
    return x, x.mT.copy().mT, padded[..., ::2, ::2], corner, x[..., ::-1, :].copy()[..., ::-1, :]


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16"])
@pytest.mark.parametrize(("stack", "columns"), [((), 1), ((), 3), ((2, 1), 3), ((3, 4), 1)])
def test_triangular_solves_in_every_layout(dtype, stack, columns):
    a, b = (
        normals(*stack, 6, 6, dtype=dtype) / 4 + np.eye(6, dtype=dtype) * 2,
        normals(6, columns, dtype=dtype),
    )
    for lower, unit in itertools.product([False, True], repeat=2):
        expected = scipy.linalg.solve_triangular(a, b, lower=lower, unit_diagonal=unit)
        for x, y in itertools.product(layouts(a), layouts(b)):
            assert_near(pt.solve_triangular(x, y, lower=lower, unit_diagonal=unit), expected, 16)


@each_way
@pytest.mark.parametrize("order", [37, 270])
def test_large_triangular_solves(way, order):
    a, b = normals(order, order), normals(2, order, 7)
    a = a @ a.T / order + np.eye(order)
    for lower in (False, True):
        factor, _ = scipy.linalg.cho_factor(a, lower)  # which leaves the other triangle as it was
        assert_near(
            way(lambda c, b, lower=lower: pt.cho_solve((c, lower), b), factor, b), np.linalg.solve(a, b), 64
        )


def test_cho_solve_takes_one_lower():
    with pytest.raises(TypeError, match="lower is given twice"):
        pt.cho_solve((np.eye(2), True), np.ones(2), lower=True)


def test_numpy_without_its_lapack_in_reach(monkeypatch):
    a, b = normals(60, 60) + 9 * np.eye(60), normals(60, 2)

    def results():
        return pt.solve_triangular(a, b), *pt.lu(a), *pt.lstsq(a[:, :9], b)

    expected = results()
    monkeypatch.setattr(lapack, "_routines", lambda char: None)
    monkeypatch.setattr(lapack, "_GELSD", None)
    for actual, wanted in zip(results(), expected, strict=True):
        assert_near(actual * 1.0, wanted, 64)


@each_way
@pytest.mark.parametrize("shape", [(5, 5), (3, 2, 9, 4), (13, 48), (2, 70, 50), (50, 70)])
def test_lu_has_scipys_pivots(way, shape):
    for actual, expected in zip(way(pt.lu, x := normals(*shape)), scipy.linalg.lu(x), strict=True):
        assert_near(actual, expected, 256)


@pytest.mark.parametrize("scale", [1e-310, 5e307])
def test_lu_with_pivots_that_have_no_reciprocal(scale):
    x = np.eye(60) * 2 + np.eye(60, k=-1)
    assert_array_equal(pt.lu(x * scale)[1], x / 2)


@each_way
@pytest.mark.parametrize(("order", "dtype"), [(3, "f8"), (7, "c16"), (27, "f4"), (27, "f8"), (200, "f8")])
def test_expm_at_each_degree(way, order, dtype):
    basis = np.linalg.qr(normals(order, order, dtype=np.promote_types(dtype, "f8")))[0]
    for scale in (1e-5, 0.01, 0.1, 0.4, 9) if order < 100 else (9,):
        values = normals(order) * scale
        a, expected = ((basis * x) @ basis.conj().T for x in (values, np.exp(values)))
        assert_near(way(pt.expm, a.astype(dtype)), expected, 16 * (1 + 2 * scale))


@each_way
def test_expm_of_stiff_and_far_from_normal_matrices(way):
    decay = np.diag([-1e9, -3, -1e-6, -40]) + np.diag([1e9, 3, 1e-6], -1)
    hump = np.triu(normals(4, 4), 1) * 1e4 + np.diag([1, -1, 2, 0.5])
    with mpmath.workprec(200):
        expected = np.array([mpmath.expm(mpmath.matrix(x.tolist())).tolist() for x in (decay, hump)], float)
    assert_allclose(pt.to_numpy(way(pt.expm, np.stack([decay, hump]))), expected, rtol=1e-13)


def test_expm_where_values_cannot_be_read():
    a = np.asarray([[[-3e4, 3e4], [1, -1]], [[0, 1], [0, 0]], [[-1e20, 0], [0, 0]]], "f4")
    for found in (jax.jit(pt.expm)(jnp.asarray(a)), torch.vmap(pt.expm)(torch.asarray(a))):
        assert_allclose(found[:2], pt.expm(a[:2]), rtol=1e-5)
        assert np.isnan(np.asarray(found[2])).all()


def test_the_derivatives_of_expm():
    a, step = normals(5, 5) * 2, normals(2, 5, 5)[0] * 1e30
    assert_near(pt.jvp(pt.expm, (a,), (step,))[1], scipy.linalg.expm_frechet(a, step)[1], 64)
    derivative = lambda t: pt.expm(t * a)[0, 1]  # noqa: E731
    for _ in range(3):
        derivative = pt.grad(derivative)
    assert_allclose(derivative(np.asarray(0.5)), (a @ a @ a @ scipy.linalg.expm(a / 2))[0, 1], rtol=1e-12)


@each_way
@pytest.mark.parametrize("shape", [(40, 9), (9, 40)])
def test_lstsq_without_full_rank(way, shape):
    a, b = normals(shape[0], 4) @ normals(4, shape[1]), normals(shape[0], 2)
    x, residuals, rank, values = pt.to_numpy(way(pt.lstsq, a, b))
    expected = np.linalg.lstsq(a, b)
    assert rank == 4
    assert_near(x, expected[0], 64)
    assert_near(values, expected[3], 16)
    assert_near(residuals, ((a @ x - b) ** 2).sum(0), 16)


@pytest.mark.parametrize(
    "x",
    [normals(2, 9, 6), normals(5, 8, dtype="c16") * 1e200, normals(3, 2), np.ones((4, 4)), np.zeros((3, 1))],
    ids=["tall", "wide", "two columns", "rank 1", "zeros"],
)
def test_the_svd_for_a_library_that_has_none(x):
    given = minimal.xp.asarray(x)
    linalg = pt.array_namespace(given).linalg
    u, values, vh = pt.to_numpy(linalg.svd(given, full_matrices=False))
    assert_near(values, np.linalg.svdvals(x), 16)
    assert_near((u * values[..., None, :]) @ vh, x, 32)
    for basis in (u, vh.mT):
        assert_allclose(basis.mT.conj() @ basis - np.eye(values.shape[-1]), 0, atol=1e-14)
    assert_near(linalg.pinv(given), np.linalg.pinv(x), 64)


def test_the_gradient_of_lstsq_at_a_fixed_rank():
    left, right, b, step = normals(7, 2), normals(2, 5), normals(7), normals(2, 2, 5)[0]

    def loss(t):
        x, residuals, _, _ = pt.lstsq((left + t * left[::-1]) @ (right + t * step), b * (1 + t), 1e-9)
        return (x**3).sum() + residuals[0]

    assert_allclose(pt.grad(loss)(0.0), (loss(1e-6) - loss(-1e-6)) / 2e-6, rtol=1e-6)


def test_the_default_threshold_keeps_a_tall_matrix_of_float32():
    t = np.linspace(0, 1, 1 << 18, dtype="f4")
    x, _, rank, _ = pt.lstsq(np.stack([t**0, t / 100], 1), 1 + t)
    assert rank == 2
    assert_allclose(x, [1, 100], rtol=1e-2)


def test_a_wide_right_side_keeps_its_chunks():
    a, b = normals(2, 4, 4) + 4 * np.eye(4), da.from_array(normals(4, 30), chunks=(2, 7))
    for lazy, exact in [
        (pt.solve_triangular(a, b), pt.solve_triangular(a, b.compute())),
        (pt.array_namespace(b).linalg.solve(a, b), np.linalg.solve(a, b.compute())),
    ]:
        assert lazy.chunks[-1] == b.chunks[-1]
        assert_near(lazy, exact, 16)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: torch.linalg.solve_triangular(a, b, upper=True),
        lambda a, b: torch.linalg.solve_triangular(a, b.mT, upper=False, left=False, unitriangular=True),
        lambda a, b: torch.cholesky_solve(b, a.tril()),
        lambda a, b: b.cholesky_solve(a.triu(), upper=True),
        lambda a, b: torch.linalg.matrix_exp(a) @ b + a.matrix_exp() @ b,
    ],
)
def test_torchs_spellings(function):
    a, b = torch.asarray(normals(3, 3) + 3 * np.eye(3)), torch.asarray(normals(2, 3, 2))

    def loss(a, b):
        return function(a, b).sin().sum()

    for actual, expected in zip(
        pt.grad(loss, (0, 1))(a, b), torch.func.grad(loss, (0, 1))(a, b), strict=True
    ):
        assert_allclose(actual, expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("transform", [pt.grad, pt.jit, lambda f: lambda a: pt.vmap(f)(a[None])])
@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda a: scipy.linalg.solve_triangular(a, np.ones(2)), "pt.solve_triangular in place"),
        (lambda a: scipy.linalg.cho_solve((np.eye(2), True), a), "pt.cho_solve in place"),
        (lambda a: scipy.linalg.cho_factor(a)[0], "np.linalg.cholesky, whose lower factor pt.cho_solve"),
        (lambda a: scipy.linalg.lstsq(a, np.ones(2))[0], "pt.lstsq in place of scipy.linalg.lstsq"),
        (scipy.linalg.expm, "pt.expm in place"),
        (scipy.linalg.inv, "np.linalg.inv in place"),
    ],
)
def test_a_refused_call_of_scipy_names_ours(transform, call, advice):
    with pytest.raises(pt.GradientError, match=f"Use {advice}"):
        transform(lambda a: call(a).sum())(np.eye(2))
