"""Calls that cubed, pydata sparse or marray get wrong or lack are right through our ops and namespace."""

import math

import minimal
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import portensor as pt
from portensor.backends.generic import Generic


def library(name):
    module = pytest.importorskip(name) if name != "minimal" else minimal
    return getattr(module, {"marray": "numpy", "minimal": "xp"}[name]) if name[0] == "m" else module


@pytest.fixture(params=["cubed", "marray", "minimal", "sparse"])
def make(request):
    xp = library(request.param)
    return lambda values: xp.asarray(np.asarray(values))


M = np.asarray([[1.0, 10, 100], [2, -20, 200]])


def test_as_many_indices_as_elements(make):
    x, order = make(M), make([2, 1, 0])
    xp = pt.array_namespace(x)
    assert_array_equal(pt.to_numpy(pt.take(x, order, axis=1)), M[:, ::-1])
    assert_array_equal(pt.to_numpy(xp.take(x, order, axis=-1)), M[:, ::-1])
    assert_array_equal(pt.to_numpy(xp.take(x, make([1]), axis=-1)), M[:, 1:2])
    assert_array_equal(pt.to_numpy(pt.take_along_axis(x, make([[2, 1, 0]] * 2), axis=1)), M[:, ::-1])


@pytest.mark.parametrize("key", ["[1, 0]", "..., order", "None, :, order"])
def test_indexing_a_traced_cubed_array(key):
    cubed = library("cubed")
    scope = {"x": M, "order": np.asarray([2, 1, 0])}

    def indexed(x):
        return eval(f"x[{key}]", {"x": x, "order": cubed.asarray(scope["order"])})

    assert_array_equal(pt.to_numpy(pt.vjp(indexed, cubed.asarray(M))[0]), eval(f"x[{key}]", scope))


def test_norms_are_supplied(make):
    x = make(M)
    linalg = pt.array_namespace(x).linalg
    for order in (0, 0.5, 1, 2, 3, -1, math.inf, -math.inf):
        found = pt.to_numpy(linalg.vector_norm(x, axis=1, ord=order))
        assert_allclose(found, np.linalg.vector_norm(M, axis=1, ord=order))
    for order in ("fro", 1, -1, math.inf, -math.inf):
        found = pt.to_numpy(linalg.matrix_norm(x, ord=order, keepdims=True))
        assert_allclose(found, np.linalg.matrix_norm(M, ord=order, keepdims=True), strict=True)
    assert_allclose(pt.to_numpy(linalg.vector_norm(make([3e300, 4e300]))), 5e300)


def test_the_portable_transform_is_exact_at_quarter_turns():
    x = minimal.xp.asarray([3.0, 1, 3, 1])
    assert pt.to_numpy(pt.array_namespace(x).fft.fft(x)).tolist() == [8, 0, 4, 0]


def test_sparse_products_keep_nan():
    sparse = library("sparse")
    x, weight = np.ones((1, 1, 2)), np.asarray([[[1, np.nan]], [[1, 1]]])
    found = pt.nn.conv1d(sparse.asarray(x), sparse.asarray(weight), padding=1)
    assert_array_equal(pt.to_numpy(found), [[[np.nan] * 3, [1, 2, 1]]])


def test_lu_of_a_sparse_column():
    x = np.asarray([[[1.0], [2.0]]])
    for found, expected in zip(pt.lu(library("sparse").asarray(x)), pt.lu(x), strict=True):
        assert_array_equal(pt.to_numpy(found), expected, strict=True)


def test_a_descending_argsort_on_marray_is_stable():
    x = library("marray").asarray([1, 3, 1, 3])
    assert pt.to_numpy(pt.array_namespace(x).argsort(x, descending=True)).tolist() == [1, 3, 0, 2]


@pytest.mark.parametrize("name", ["cubed", "sparse"])
def test_a_missing_function_is_named_with_its_library(name):
    x = library(name).asarray(M)
    with pytest.raises(AttributeError, match=f"{name}.*argsort"):
        pt.top_k(x, 1)
    with pytest.raises(AttributeError, match=f"{name}.*linalg.*eigh"):
        pt.array_namespace(x).linalg.eigh(x)


def test_default_dtypes_without_the_inspection_api(monkeypatch):
    monkeypatch.delattr(type(minimal.xp), "__array_namespace_info__")
    backend, x = Generic("minimal", minimal.xp), minimal.xp.zeros(1)
    assert [backend.default_dtype(kind, x) for kind in "if"] == ["int64", "float64"]
