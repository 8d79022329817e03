"""Factorisations of tall Dask matrices agree with NumPy's, and hold only a few chunks at any size."""

from collections import Counter

import dask
import dask.array as da
import numpy as np
import pytest
from dask.callbacks import Callback
from numpy.testing import assert_allclose, assert_array_equal

import portensor as pt
from portensor.backends import lapack

ROWS, COLUMNS = 32, 8
CHUNK_BYTES = ROWS * COLUMNS * 8
RNG = np.random.default_rng(0)
TALL, SIDE, WEIGHTS = (RNG.standard_normal(shape) for shape in [(150, COLUMNS), (150, 2), COLUMNS])


@pytest.fixture(autouse=True)
def small_limits():
    limits = {"portensor.hold": CHUNK_BYTES // 2, "portensor.chunk-size": CHUNK_BYTES}
    with dask.config.set(limits, scheduler="synchronous"):
        yield


def linalg(x):
    return pt.array_namespace(x).linalg


def everything(x, b):
    return (
        *linalg(x).qr(x),
        *linalg(x).svd(x, full_matrices=False),
        *[getattr(linalg(x), name)(x) for name in ("svdvals", "pinv", "matrix_rank")],
        *pt.lstsq(x, b),
    )


@pytest.mark.parametrize(
    ("x", "chunks"),
    [
        (TALL, (40, -1)),
        (TALL, ((3, 2, 1, 100, 44), 3)),
        (TALL.astype("f4"), (7, -1)),
        (TALL + 1j * TALL[::-1], (40, -1)),
        (np.stack([TALL, TALL**2]), (1, 50, -1)),
    ],
    ids=["even", "short first chunks", "float32", "complex", "a stack"],
)
def test_the_factors_are_numpys_with_their_signs(x, chunks):
    b = SIDE.astype(x.dtype)
    found = everything(da.from_array(x, chunks), da.from_array(b, 60))
    for lazy, actual, expected in zip(found, pt.compute(found), everything(x, b), strict=True):
        assert any(name.startswith("tsqr") for name in lazy.dask.layers)
        assert (lazy.shape, lazy.dtype) == (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert_allclose(actual, expected, atol=200 * np.finfo(x.dtype).eps * abs(expected).max(), rtol=0)


def test_a_stack_keeps_its_chunks():
    values = np.stack([TALL, TALL**2, TALL**3])
    q, _ = linalg(x := da.from_array(values, (2, 50, -1))).qr(x)
    assert q.chunks == x.chunks
    assert_allclose(q, np.linalg.qr(values).Q, atol=1e-12)


def test_chunks_of_many_slabs_with_and_without_lapack(monkeypatch):
    values = np.random.default_rng(2).standard_normal((2500, 70))
    for _ in range(2):
        x = da.from_array(values, (1100, -1), name=False)
        for actual, expected in zip(pt.compute(linalg(x).qr(x)), np.linalg.qr(values), strict=True):
            assert_allclose(actual, expected, rtol=0, atol=1e-13)
        monkeypatch.setattr(lapack, "_routines", lambda char: None)


def test_a_wide_matrix_of_integers():
    values = (TALL.T * 9).astype(int)
    x = da.from_array(values, (-1, 40))
    u, sizes, vh = pt.compute(linalg(x).svd(x, full_matrices=False))
    assert_allclose((u * sizes) @ vh, values, atol=1e-12)
    assert_allclose(linalg(x).pinv(x), np.linalg.pinv(values), atol=1e-15)


def _conditioned(exponent):
    u, _, vh = np.linalg.svd(TALL, full_matrices=False)
    return (u * np.logspace(0, -exponent, COLUMNS)) @ vh


HARD = {
    **{f"condition 1e{exponent}": _conditioned(exponent) for exponent in (8, 15, 30)},
    "zeros": np.zeros_like(TALL),
    "ones": np.ones_like(TALL),
    "equal and zero columns": TALL[:, [0, 0, 1, 2, 1, 3, 4, 5]] * [1, 1, 1, 0, 1, 1, 0, 1],
    "one row": TALL * (np.arange(150) == 77)[:, None],
    "columns of any scale": TALL * np.logspace(-300, 300, COLUMNS),
}


@pytest.mark.parametrize("values", HARD.values(), ids=HARD)
def test_the_basis_is_orthonormal_whatever_the_condition(values):
    x = da.from_array(values, (40, -1))
    (q, r), (u, sizes, vh) = pt.compute((linalg(x).qr(x), linalg(x).svd(x, full_matrices=False)))
    for basis in (q, u):
        assert_allclose(basis.T @ basis, np.eye(COLUMNS), rtol=0, atol=1e-14)
    assert_array_equal(r, np.triu(r))
    scales = abs(values).max(0)
    assert (abs(q @ r - values) <= 5e-14 * scales).all()
    assert (abs((u * sizes) @ vh - values) <= 5e-14 * scales.max()).all()


def test_a_matrix_that_is_not_finite():
    x = da.from_array(np.where(abs(TALL) == abs(TALL).max(), np.nan, TALL), (40, -1))
    assert np.isnan(linalg(x).qr(x)[0].compute()).all()
    assert np.isnan(pt.lstsq(x, SIDE)[0].compute()).all()


LOSSES = {
    "svdvals": lambda x: linalg(x).svdvals(x).sum(),
    "q": lambda x: (linalg(x).qr(x)[0] ** 3).sum(),
    "u": lambda x: (linalg(x).svd(x, full_matrices=False)[0] ** 4).sum(),
    "lstsq": lambda x: sum((y**2).sum() for y in pt.lstsq(x[:, 2:], x[:, :2])[:2]),
}


def gradient_of(loss):
    return lambda x: pt.grad(lambda w, x: loss(x * w + w))(WEIGHTS, x)


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_gradients_are_numpys(loss):
    assert_allclose(pt.grad(loss)(da.from_array(TALL, (50, -1))), pt.grad(loss)(TALL), rtol=1e-9, atol=1e-11)


class Source:
    """Stands for an array on disk, and counts its reads."""

    def __init__(self, count):
        self.values, self.reads = np.random.default_rng(1).standard_normal((ROWS * count, COLUMNS)), Counter()
        self.shape, self.dtype, self.ndim = self.values.shape, self.values.dtype, 2

    def __getitem__(self, key):
        self.reads[key[0].start] += 1
        return self.values[key].copy()

    def lazy(self):
        return da.from_array(self, (ROWS, -1), name=False, meta=self.values)


def held_chunks(result):
    """Compute a result, and return the most that the scheduler held, in chunks of the source."""
    peak = [0]

    def size_of(x):
        parts = getattr(x, "arrays", x)
        return sum(map(size_of, parts)) if isinstance(parts, (list, tuple)) else getattr(x, "nbytes", 0)

    def watch(key, value, graph, state, worker):
        peak[0] = max(peak[0], size_of(list(state["cache"].values())))

    with Callback(posttask=watch):
        result.sum().compute()
    return peak[0] / CHUNK_BYTES


def _error(x):
    u, sizes, vh = linalg(x).svd(x, full_matrices=False)
    return abs((u * sizes) @ vh - x).max()


JOBS = {
    **LOSSES,
    **{f"gradient of {name}": gradient_of(loss) for name, loss in LOSSES.items()},
    "gradient beside other data": lambda x: pt.grad(lambda w, x, y: (pt.lstsq(x + w, y)[0] ** 2).sum())(
        WEIGHTS, x, da.random.default_rng(0).random(len(x), chunks=ROWS)
    ),
    "fused": pt.fuse(_error),
}


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_memory_does_not_follow_the_data(job):
    assert held_chunks(job(Source(48).lazy())) < 16


@pytest.mark.parametrize(("name", "passes"), [("svdvals", 1), ("q", 3), ("u", 3), ("lstsq", 1)])
def test_how_often_the_data_is_read(name, passes):
    source = Source(6)
    LOSSES[name](source.lazy()).compute()
    assert set(source.reads.values()) == {passes}
