"""Products of a sparse matrix and a dense array."""

from __future__ import annotations

from typing import Any

from ...backends import Array, Index, Operand, Shape, array_namespace
from ...base.containers import refuse_containers
from ...dispatch import named, op
from .matrix import SparseMatrix, check_sparse


def product(values: Any, x: Any, rows: Index, columns: Index, shape: Shape, left: bool) -> Any:
    """Return ``a @ x`` if the matrix ``a`` with these entries is on the ``left``, and otherwise ``x @ a``."""
    axis = max(0, x.ndim - 1 - left)
    if not x.ndim or x.shape[axis] != shape[int(left)]:
        first, second = (shape, tuple(x.shape))[:: 1 if left else -1]
        raise ValueError(f"after any transposes the factors are {first} and {second}, which do not match")
    xp, (sources, targets) = array_namespace(values, x, rows), (columns, rows) if left else (rows, columns)
    if not axis:
        return xp.sparse_product(values, x, sources, targets, shape[1 - left])
    moved = array_namespace(x).moveaxis(x, axis, 0)
    return xp.moveaxis(xp.sparse_product(values, moved, sources, targets, shape[1 - left]), 0, axis)


def factors(a: Any, b: Any, names: tuple[str, str]) -> dict[str, Any]:
    """Return what `product` needs of two factors, of which one is sparse, as an op's keywords."""
    left = isinstance(a, SparseMatrix)
    matrix, x = (a, b) if left else (b, a)
    check_sparse(" or ".join(names), matrix)
    refuse_containers(**{names[int(left)]: x})
    return {**matrix.fields(), "dense": x, "left": left}


@op("arithmetic")
def _matmul(values: Array, dense: Operand, rows: Index, columns: Index, shape: Shape, left: bool) -> Array:
    result: Array = product(values, dense, rows, columns, shape, left)
    return result


@named
def matmul(a: Any, b: Any) -> Any:
    """Multiply a sparse matrix and a dense array, in either order. The result is dense.

    The dense one may be a vector, a matrix or a stack of matrices, as in the standard's ``matmul``. Elements
    that have no entry take no part, so they make no NaN of an infinity.

    Examples
    --------
    >>> a = pt.sparse.from_dense(np.asarray([[0, 2], [1, 0]]))
    >>> pt.sparse.matmul(a, [10, 100]), pt.sparse.matmul([10, 100], a)
    (array([200,  10]), array([100,  20]))
    """
    return _matmul(**factors(a, b, ("a", "b")))
