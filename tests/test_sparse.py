"""Sparse matrices against SciPy. The product also has a conformance spec."""

import itertools
import tracemalloc

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import torch
from portensor.sparse import SparseMatrix, from_dense, from_scipy, sum_duplicates, to_dense, to_scipy

import portensor as pt
from portensor.base.settings import changed
from portensor.primitives import sparse as sparsity
from portensor.transforms import forced


def drawn(rng, shape, count, dtype="float32"):
    """Return one of SciPy's matrices, unsorted and with duplicates. Its values add up exactly."""
    coordinates = [rng.integers(max(size, 1), size=count * (0 not in shape)) for size in shape]
    return scipy.sparse.coo_array((whole(rng, len(coordinates[0]), dtype=dtype), coordinates), shape)


def whole(rng, *shape, dtype="float32"):
    return rng.integers(-4, 5, shape).astype(dtype)


def ours(coo, array=np.asarray):
    return SparseMatrix(*map(array, (coo.data, coo.row.astype("int32"), coo.col.astype("int32"))), coo.shape)


def founding(a, b, x, stack, scales, bias):
    """Each result, for matrices that are sparse or dense."""
    return [
        pt.matrix_mul(a, x, alpha=2, c=bias, beta=-1),
        pt.matrix_mul(stack, a, transpose_b=True),
        pt.matrix_mul(a, stack, transpose_b=True),
        pt.mul_and_shift(a, x, bias, alpha=0.5),
        pt.mul_and_shift(x, a, 3, transpose_x=True, transpose_w=True),
        pt.multiply_dim(a, scales, -1),
        pt.multiply_dim(a, scales, 1, c=b, alpha=-2),
        pt.concatenate([a, b, a]),
        pt.concatenate([a, b], axis=-1),
    ]


@pytest.mark.parametrize(("shape", "count"), [((3, 4), 9), ((2, 3), 0), ((0, 2), 0), ((2, 0), 0)])
def test_founding_ops_agree_with_dense_ones(target, shape, count):
    rng, k = np.random.default_rng(count), shape[1]
    matrices = [drawn(rng, shape, count) for _ in range(2)]
    arrays = [whole(rng, *each) for each in ((k, 2), (2, 3, k), (k,), (2,))]
    expected = founding(*[each.toarray() for each in matrices], *arrays)

    def densely(*args):
        results = founding(*args)
        assert [isinstance(y, SparseMatrix) for y in results] == [False] * 5 + [True] * 4
        return results[:5] + [to_dense(y) for y in results[5:]]

    ways = [(pt.plain, densely), (forced, pt.fuse(densely))]
    for context, function in ways if target.fuses and count else ways[:1]:
        with target.calling(), context():
            given = [*[ours(each, target.array) for each in matrices], *map(target.array, arrays)]
            results = (target.screen() or target).at_once(function)(*given)
        for result, wanted in zip(results, expected, strict=True):
            assert target.is_native(result)
            np.testing.assert_array_equal(target.numpy(result), wanted, strict=True)


def test_nothing_becomes_dense():
    size = 1 << 40
    a = SparseMatrix(np.asarray([1.0, 2.0]), [0, size - 1], [2, 0], (size, 3))
    joined = pt.concatenate([pt.multiply_dim(a, [10, 20, 30], 1), a])
    assert (joined.shape, joined.values.tolist()) == ((2 * size, 3), [30, 20, 1, 2])
    assert joined.rows.tolist() == [0, size - 1, size, 2 * size - 1]
    narrow = SparseMatrix(np.ones(1), [2**31 - 2], [0], (2**31 - 1, 1))
    assert pt.concatenate([narrow, narrow]).rows.tolist() == [2**31 - 2, 2**32 - 3]


@pytest.mark.parametrize("size", [3, 100])
def test_out_may_be_an_operand(size):
    rng = np.random.default_rng(size)
    coo, x = drawn(rng, (size, size), 5 * size), whole(rng, size, size)
    expected = coo @ x + 2 * x
    assert pt.matrix_mul(ours(coo), x, c=x, beta=2, out=x) is x
    np.testing.assert_array_equal(x, expected)


def test_to_and_from_dense(target):
    x = np.asarray([[0, np.nan, 0], [-0.0, 2, np.inf]], "float32")
    with target.calling():
        padded = (target.screen() or target).at_once(lambda x: from_dense(x, count=5))(target.array(x))
    assert [target.numpy(each).tolist() for each in (padded.rows, padded.columns)] == [
        [0, 1, 1, 0, 0],
        [1, 1, 2, 0, 0],
    ]
    np.testing.assert_array_equal(target.numpy(to_dense(padded)), x)
    if target.name != "jax":  # which would compile for seconds
        with pytest.raises(ValueError, match="more non-zeros than count"):
            target.numpy(from_dense(target.array(x), count=2).values)
    if not target.lazy:
        np.testing.assert_array_equal(target.numpy(from_dense(target.array(x)).values), [np.nan, 2, np.inf])


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float16", "complex64"])
@pytest.mark.parametrize("shape", [(3, 4), (0, 4), (3, 0)])
def test_dense_round_trip_in_any_dtype(dtype, shape):
    x = (np.arange(np.prod(shape)).reshape(shape) % 3).astype(dtype)
    for count in None, 12:
        np.testing.assert_array_equal(to_dense(from_dense(x, count=count)), x, strict=True)


def test_to_and_from_scipy(target):
    coo = drawn(np.random.default_rng(0), (4, 5), 30)
    for matrix in coo, coo.tocsr(), coo.tocsc(), scipy.sparse.lil_matrix(coo):
        a = from_scipy(matrix, like=target.array(np.zeros(1, "float32")))
        assert target.is_native(a.values)
        assert (np.diff(target.numpy(a.rows)) >= 0).all()
        np.testing.assert_array_equal(to_scipy(a).toarray(), coo.toarray(), strict=True)


@pytest.mark.parametrize("count", [0, 1, 30])
@pytest.mark.parametrize("target", ["numpy", "strict", "torch"], indirect=True)
def test_sum_duplicates(target, count):
    coo = drawn(np.random.default_rng(count), (4, 5), count)
    a = pt.to_numpy(sum_duplicates(ours(coo, target.array)))
    coo.sum_duplicates()
    np.testing.assert_array_equal([a.values, a.rows, a.columns], [coo.data, coo.row, coo.col])


@pytest.mark.parametrize(
    ("width", "dtype", "array"),
    [
        (1, "float32", np.asarray),
        (3, "float64", torch.asarray),
        (32, "int32", np.asarray),
        (71, "float32", torch.asarray),
    ],
)
def test_native_products_in_any_order(width, dtype, array):
    rng = np.random.default_rng(width)
    coo = drawn(rng, (300, 200), 300_000 // width, dtype)
    coo.row[: coo.nnz // 2] = 7  # a row that runs through several parts
    x, g = whole(rng, width, 200, dtype=dtype).T, whole(rng, 300, width, dtype=dtype)
    by_row = np.argsort(coo.row)
    for order in by_row, np.roll(by_row, -1), np.roll(by_row, 1), slice(None):
        a = SparseMatrix(*[array(each[order]) for each in (coo.data, coo.row, coo.col)], coo.shape)
        np.testing.assert_array_equal(np.asarray(a @ array(x)), coo @ x, strict=True)
    if dtype != "int32":
        by_a, by_x = pt.grad(lambda a, x: ((a @ x) * array(g)).sum(), (0, 1))(a, array(x))
        np.testing.assert_array_equal(by_a.values, (g @ x.T)[coo.row, coo.col])
        np.testing.assert_array_equal(by_x, coo.T @ g)


def test_long_sums_are_accurate_and_the_same_on_any_number_of_threads():
    count, rng = 1 << 20, np.random.default_rng(0)
    for rows, dtype in itertools.product(
        (np.zeros(count, int), np.arange(count) % 2), ("float32", "float64")
    ):
        a = SparseMatrix(rng.random(count, dtype), rows, rows, (2, 2))
        found = a @ np.ones(2, dtype)
        np.testing.assert_allclose(found, np.bincount(rows, a.values, 2), rtol=1e-7)
        with changed(threaded=False):
            assert (a @ np.ones(2, dtype)).tobytes() == found.tobytes()


@pytest.mark.parametrize("index", [-1, 100, 2**31 - 1])
@pytest.mark.parametrize("field", ["rows", "columns"])
def test_a_coordinate_that_was_overwritten_is_caught(field, index):
    a = from_dense(np.ones((100, 100)))
    getattr(a, field)[-1] = index
    for context, matrix in itertools.product((forced, pt.plain), (a, a.T)):
        with context(), pytest.raises(IndexError, match=f"^matmul: index {index} is out of range"):
            matrix @ np.ones((100, 3))


@pytest.mark.parametrize("context", [forced, pt.plain])
def test_memory_does_not_grow_with_entries_times_columns(monkeypatch, context):
    monkeypatch.setattr(sparsity, "_GATHERED", 1 << 15)
    rng = np.random.default_rng(0)
    coo, x = drawn(rng, (500, 500), 50_000), whole(rng, 500, 64)
    a, both = ours(coo), pt.value_and_grad(lambda a, x: (a @ x).sum(), (0, 1))
    with context():
        both(a, x)
        tracemalloc.start()
        value, (by_a, _) = both(a, x)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < coo.nnz * 64 * 4 / 8
    assert value == (coo @ x).sum()
    np.testing.assert_array_equal(by_a.values, x.sum(1)[coo.col])


X = np.ones((2, 2))
A = from_dense(X)


def test_the_operator_takes_either_side(target):
    x = target.array(np.asarray([[1, 2]], "float32"))
    a = pt.convert(from_dense(np.asarray([[0, 1], [3, 0]], "float32")), like=x)
    if target.name != "strict":  # whose operators raise instead of giving way
        assert target.numpy(x @ a).tolist() == [[6, 1]]
    assert target.numpy(a @ x.T).tolist() == [[2], [3]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: SparseMatrix(X[0], [0, 0], [0, 0], (2,)), ValueError, "^SparseMatrix: shape must have two"),
        (lambda: SparseMatrix(X[0], [0, 0], [0, 0], (2, -1)), ValueError, "negative size"),
        (lambda: SparseMatrix(X[0], [0, 0], [0, 0], 2), TypeError, "tuple of integers"),
        (lambda: SparseMatrix(X[0], [0, 0], [0, 0], (0, 2)), IndexError, "out of range"),
        (lambda: from_dense(X[0]), ValueError, "^from_dense: x must be a matrix"),
        (lambda: from_dense(X, count=-1), ValueError, "count must not be negative"),
        (lambda: from_dense(da.ones((2, 2))), ValueError, "pass count"),
        (lambda: sum_duplicates(pt.convert(A, like=da.ones(1))), ValueError, r"pt.compute\(a\)"),
        (lambda: from_scipy(X), TypeError, "one of SciPy's"),
        (lambda: to_scipy(from_dense(X.astype("float16"))), TypeError, "no float16"),
        (lambda: to_dense(X), TypeError, "must be a SparseMatrix"),
        (lambda: A @ A, TypeError, r"^matmul: b is a SparseMatrix.*to_dense\(b\)"),
        (lambda: A @ torch.ones(2), TypeError, "cannot mix"),
        (lambda: pt.matrix_mul(A, X[0]), ValueError, "^matrix_mul: .*rank of 2"),
        (lambda: pt.matrix_mul(X, X, c=A), TypeError, "c is a SparseMatrix"),
        (lambda: pt.mul_and_shift(X, X, A), TypeError, "b is a SparseMatrix"),
        (lambda: pt.mul_and_shift(A, pt.quantize.quantize(X), 0), TypeError, "w is a QuantizedArray"),
        (lambda: pt.multiply_dim(A, [1, 2, 3], 0), ValueError, "^multiply_dim: b has 3 elements"),
        (lambda: pt.multiply_dim(A, [1, 2], 0, c=X), TypeError, "c must be a SparseMatrix"),
        (lambda: pt.multiply_dim(A, [1, 2], 0, alpha=2), ValueError, "c was not given"),
        (lambda: pt.multiply_dim(A, [1, 2], 0, out=X), TypeError, "out cannot take a sparse result"),
        (lambda: pt.multiply_dim(X, [1, 2], 0, c=A), TypeError, "c is a SparseMatrix"),
        (lambda: pt.concatenate([X, A]), TypeError, r"^concatenate: .*arrays\[0\] must be a SparseMatrix"),
        (lambda: pt.concatenate([A, from_dense(X[:1])], 1), ValueError, "may differ along axis 1 only"),
        (lambda: pt.add_dim(A, [1, 2], 0), TypeError, "^add_dim: a is a SparseMatrix"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
