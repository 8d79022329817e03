"""torch's own routines for our primitives of linear algebra."""

from collections.abc import Callable
from typing import Any

import torch

from . import internals


def _solve_triangular(a: Any, b: Any, lower: bool, unit: bool, /) -> Any:
    return torch.linalg.solve_triangular(a, b, upper=not lower, unitriangular=unit)


def _lu(x: Any, /) -> Any:
    # LAPACK compares complex pivots by the sums of their parts, and torch.vmap has no rule for it.
    if x.is_complex() or not x.numel() or (not torch.compiler.is_compiling() and internals.in_functorch()):
        return None
    return tuple(torch.linalg.lu(x))


#: Each gives None for a call that the portable definition should take.
REPAIRS: dict[str, Callable[..., Any]] = {"lu": _lu, "solve_triangular": _solve_triangular}
