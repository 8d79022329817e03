"""NumPy's own functions, methods and keywords, in terms of the namespace's."""

from . import calculus, elementwise, picking, products, reductions, shapes, special, statistics, ufunc_methods  # noqa: F401
from .advice import advice
from .table import OPS, TABLE, numpy_rule

__all__ = ["OPS", "TABLE", "advice", "numpy_rule"]
