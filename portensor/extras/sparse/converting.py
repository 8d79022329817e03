"""To and from dense arrays and SciPy's matrices."""

from __future__ import annotations

import math
from typing import Any

from ...backends import Array, Index, Operand, Shape, array_namespace, backend_of
from ...backends.conversion import convert, to_numpy
from ...base.dtypes import HALVES
from ...base.shapes import integer
from ...core.gather import checked, take
from ...core.segments import segment_sum
from ...dispatch import named, op, promoted
from .matrix import SparseMatrix, check_sparse, entries, narrowed


def _first_marked(marks: Any, count: int) -> Index:
    """Return the places of the true elements of a vector, followed by -1s up to ``count``."""
    xp = array_namespace(marks)
    places = xp.chunk_like(xp.iota(marks, marks.shape[0]), marks)
    ranks = xp.cumulative_sum(xp.astype(marks, places.dtype))
    ranks = xp.checked(
        ranks, xp.all(ranks[-1:] <= count), f"x has more non-zeros than count, which is {count}"
    )
    slots = xp.where(marks & (ranks <= count), ranks - 1, count)
    return xp.scatter_reduce(places + 1, slots, count + 1, 0, "add")[:count] - 1


def _marked(marks: Any) -> Index:
    """Return the places of the true elements of a vector. A library need not have ``nonzero``."""
    xp = array_namespace(marks)
    if backend_of(marks).data_dependent_shapes:
        return xp.nonzero(marks)[0]
    return _first_marked(marks, int(xp.sum(xp.astype(marks, xp.iota(marks, 0).dtype))))


@named
def from_dense(x: Operand, *, count: int | None = None) -> SparseMatrix:
    """Keep the elements of a matrix that are not zero, NaN among them, sorted by row.

    Parameters
    ----------
    x : array
        Of rank 2.
    count : int, optional
        The number of entries to make, filled up with zeros at ``(0, 0)``. More non-zeros than that are a
        ``ValueError``. It is needed on Dask and under ``jax.jit``, where sizes cannot depend on values.

    Examples
    --------
    >>> a = pt.sparse.from_dense(np.asarray([[0, 5], [7, 0]]))
    >>> a.values, a.rows, a.columns
    (array([5, 7]), array([0, 1], dtype=int32), array([1, 0], dtype=int32))
    """
    (x,) = promoted("any", {"x": x})
    if x.ndim != 2:
        raise ValueError(f"x must be a matrix, but is {tuple(x.shape)}")
    xp, shape = array_namespace(x), tuple(x.shape)
    flat = xp.reshape(x, (math.prod(shape),))
    marks = xp.not_equal(flat, xp.zeros_like(flat))
    if count is not None and (count := integer(count, "count")) < 0:
        raise ValueError(f"count must not be negative, got {count}")
    if 0 in shape:
        places, values = xp.iota(x, 0), flat
    elif count is not None:
        found = _first_marked(marks, count)
        places = xp.where(found < 0, 0, found)
        values = take(flat, places)
        values = xp.where(found < 0, xp.zeros_like(values), values)
    elif backend_of(x).lazy:
        raise ValueError("the number of non-zeros of a lazy x is not known; pass count, or pt.compute(x)")
    else:
        places = _marked(marks)
        values = take(flat, places)
    width = max(shape[1], 1)
    return entries(values, narrowed(places // width, shape[0]), narrowed(places % width, shape[1]), shape)


@named
def sum_duplicates(a: SparseMatrix) -> SparseMatrix:
    """Return the same matrix with one entry for each pair of coordinates, sorted by row and then by column.

    No function needs that, but products are then quickest. The number of entries depends on the coordinates,
    so they cannot be lazy.

    Examples
    --------
    >>> a = pt.sparse.SparseMatrix(np.asarray([1, 2, 4]), [1, 0, 1], [0, 1, 0], (2, 2))
    >>> a = pt.sparse.sum_duplicates(a)
    >>> a.values, a.rows
    (array([2, 5]), array([0, 1], dtype=int32))
    """
    check_sparse("a", a)
    if backend_of(a.rows).lazy:
        raise ValueError("the number of distinct coordinates of a lazy a is not known; pass pt.compute(a)")
    if not a.values.shape[0]:
        return a
    xp = array_namespace(a.rows, a.columns)
    # One key for both coordinates could overflow.
    order = xp.argsort(a.columns, stable=True)
    order = take(order, xp.argsort(take(a.rows, order), stable=True))
    rows, columns = take(a.rows, order), take(a.columns, order)
    changes = (rows[1:] != rows[:-1]) | (columns[1:] != columns[:-1])
    firsts = _marked(xp.concat([xp.ones_like(rows[:1], dtype=xp.bool), changes]))
    ids = xp.cumulative_sum(xp.astype(changes, order.dtype), include_initial=True)
    values = segment_sum(take(a.values, order), ids, firsts.shape[0])
    return entries(values, take(rows, firsts), take(columns, firsts), a.shape)


@op("any")
def _places(rows: Array, columns: Operand, shape: Shape) -> Array:
    result: Array = checked(rows, shape[0], False) * shape[1] + checked(columns, shape[1], False)
    return result


@named
def to_dense(a: SparseMatrix) -> Any:
    """Return a sparse matrix as an array, with its duplicates added up.

    Examples
    --------
    >>> pt.sparse.to_dense(pt.sparse.SparseMatrix(np.asarray([1, 2]), [0, 0], [1, 1], (1, 3)))
    array([[0, 3, 0]])
    """
    check_sparse("a", a)
    flat = segment_sum(a.values, _places(a.rows, a.columns, a.shape), math.prod(a.shape))
    return array_namespace(flat).reshape(flat, a.shape)


@named
def from_scipy(matrix: Any, *, like: Any = None) -> SparseMatrix:
    """Copy a SciPy sparse matrix of any format, sorted by row, to the library and the device of ``like``.

    Examples
    --------
    >>> import scipy.sparse
    >>> pt.sparse.from_scipy(scipy.sparse.eye_array(2)) @ np.asarray([3.0, 4.0])
    array([3., 4.])
    """
    if not hasattr(matrix, "tocoo"):
        raise TypeError(f"matrix must be one of SciPy's sparse matrices, got {type(matrix).__name__}")
    if matrix.ndim != 2:
        raise ValueError(f"matrix must have two axes, but is {matrix.shape}")
    listed = matrix.tocoo()
    order = listed.row.argsort(kind="stable")
    made = SparseMatrix(listed.data[order], listed.row[order], listed.col[order], listed.shape)
    result: SparseMatrix = made if like is None else convert(made, like=like)
    return result


@named
def to_scipy(a: SparseMatrix) -> Any:
    """Copy a sparse matrix to a ``scipy.sparse.coo_array``. A lazy one is computed.

    Examples
    --------
    >>> pt.sparse.to_scipy(pt.sparse.from_dense(np.eye(2))).toarray()
    array([[1., 0.],
           [0., 1.]])
    """
    check_sparse("a", a)
    try:
        from scipy.sparse import coo_array
    except ImportError as error:
        raise ImportError(
            "to_scipy needs SciPy: pip install 'portensor[scipy]'. Without it, pt.sparse.to_dense gives an "
            "array, and a.rows, a.columns and a.values hold the entries"
        ) from error

    a = to_numpy(a)
    if a.dtype.name in HALVES:
        raise TypeError(f"SciPy's sparse matrices have no {a.dtype.name}; cast the values to float32")
    return coo_array((a.values, (a.rows, a.columns)), shape=a.shape, copy=True)
