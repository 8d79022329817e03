"""The namespace's functions in terms of primitives."""

from . import elementwise, extensions, indexing, linalg, reductions, shapes  # noqa: F401  They fill the table.
from .table import Decomposition, decomposition_of

__all__ = ["Decomposition", "decomposition_of"]
