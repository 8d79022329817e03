"""Triangular solves, least squares, the matrix exponential and LU, beside SciPy."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import scipy.linalg

import portensor as pt

from .timing import check_agreement, medians, table

OPS = {"cho_solve", "expm", "lstsq", "lu", "solve_triangular"}


def _cases() -> Iterator[tuple[str, str, tuple[Any, ...], dict[str, Any]]]:
    """Yield an op's name, a label, and arguments that suit both libraries."""
    draw = np.random.default_rng(0).standard_normal
    for stack, n in [((), 4), ((), 32), ((), 100), ((), 300), ((), 1000), ((1000,), 4), ((100,), 64)]:
        label, a = " x ".join(map(str, (*stack, n, n))), draw((*stack, n, n)) / n**0.5
        factor = np.linalg.cholesky(a @ a.mT + np.eye(n))
        for side, b in [("a vector", draw((*stack, n, 1)) if stack else draw(n)), ("a square", a)]:
            yield "solve_triangular", f"{label}, {side}", (factor, b), {"lower": True}
            yield "cho_solve", f"{label}, {side}", ((factor, True), b), {}
        yield "expm", label, (a,), {}
        yield "lu", label, (a,), {}
        tall = draw((*stack, 2 * n, n // 2))
        yield "lstsq", " x ".join(map(str, tall.shape)), (tall, draw((*stack, 2 * n, 1))), {}
    yield "lstsq", "100000 x 20", (draw((100_000, 20)), draw(100_000)), {}


def _first(function: Any) -> Any:
    return result[0] if isinstance(result := function(), (tuple, list)) else result


def against_scipy(ops: list[str]) -> None:
    rows = []
    for name, label, args, options in sorted(_cases(), key=lambda case: case[0]):
        if not ops or name in ops:
            runs = {
                library.__name__: partial(getattr(library, name), *args, **options)
                for library in (pt, scipy.linalg)
            }
            check_agreement(f"{name}, {label}", {key: partial(_first, run) for key, run in runs.items()})
            # Each has a BLAS of its own, whose threads spin for about 0.1 s after a call.
            ours, theirs = medians(runs, rounds=2, seconds=0.02, rest=0.12).values()
            rows.append([name, label, ours * 1e6, theirs * 1e6, ours / theirs])
    table(
        "Linear algebra in float64, in microseconds",
        ["op", "shape", "portensor", "SciPy", "ours / SciPy"],
        rows,
    )
