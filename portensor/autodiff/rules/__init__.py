"""The derivative of each function of the standard, written in the standard's functions.

Cotangents follow JAX's convention: for a holomorphic function they are ``g * f'(z)``, with no conjugate.
"""

from . import (  # noqa: F401  (they fill the table)
    chains,
    elementwise,
    factorisations,
    fft,
    indexing,
    linalg,
    ordering,
    reductions,
    shapes,
    sparse,
    windows,
)
from .table import COMPOSITES, CONSTANT, RULES, Pull, Rule

__all__ = ["COMPOSITES", "CONSTANT", "RULES", "Pull", "Rule"]
