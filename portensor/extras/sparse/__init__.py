"""Sparse matrices in coordinate format, made of any backend's arrays."""

from . import hooks  # noqa: F401  It tells the matrix which ops take it.
from .converting import from_dense, from_scipy, sum_duplicates, to_dense, to_scipy
from .matrix import SparseMatrix
from .products import matmul

__all__ = ["SparseMatrix", "from_dense", "from_scipy", "matmul", "sum_duplicates", "to_dense", "to_scipy"]
