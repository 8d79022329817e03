"""Records matrix products: as reductions, which fuse with the work around them, or failing that on BLAS."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..backends.numpy import BACKEND as NUMPY
from ..base.dtypes import HALVES
from ..base.labels import Labels
from ..base.shapes import broadcast
from ..ir.trace import Frontend
from ..primitives.elementwise import ASTYPE
from ..primitives.products import CONTRACT, MATMUL, contract
from ..primitives.reductions import SUM
from ..targets.cpu.gemm_blocking import SMALL_MATRIX, is_narrow
from ..targets.cpu.jit import CONVERTS_FLOAT16
from .arithmetic import apply, reduced
from .geometry import dense_bytes
from .library import on_library
from .nodes import MAP, View
from .shapes import with_shape
from .trace import PARTS, JitTrace, records

_FLOATS = ("float32", "float64")
# NumPy computes only half of a.T @ a, which pays from this many multiplications.
_SYMMETRIC_FROM = 1 << 27
_SLENDER_FROM = 1 << 19


def _transposed(x: View) -> View:
    return x.arranged([*range(len(x.shape) - 2), len(x.shape) - 1, len(x.shape) - 2])


def _as_sum(trace: JitTrace, a: View, b: View) -> View:
    """Multiply stacks of one rank, elementwise along a third axis that is then summed."""
    rank = len(a.shape)
    terms = apply(
        "multiply", a.arranged([*range(rank), None]), b.arranged([*range(rank - 2), None, rank - 2, rank - 1])
    )
    total: View = reduced(SUM, trace, [terms], a.dtype_name, (rank - 1,), False)
    return trace.row_major(total)


def _on_blas(trace: JitTrace, a: View, b: View, shape: Any) -> View:
    matmul = np.matmul if a.backend.name == "numpy" else a.backend.xp.matmul

    def function(a: Any, b: Any, out: Any) -> None:
        if a.dtype == b.dtype and matmul is np.matmul:
            matmul(a, b, out=out)
        else:
            out[...] = matmul(a, b)

    return on_library(
        trace, "matmul", function, [a, b], [trace.empty(shape, a.dtype_name, a.backend)], into=True
    )[0]


@records(MATMUL)
def _matmul(trace: JitTrace, args: Sequence[View], dtype: str) -> View:
    a, b = args
    shape = MATMUL.shape([a.shape, b.shape])
    if dtype == "bool" or (dtype == "float16" and not CONVERTS_FLOAT16):
        return _on_blas(trace, a, b, shape)
    if dtype in HALVES:
        wide = [trace.compute(ASTYPE, [x], "float32") for x in args]
        return trace.compute(ASTYPE, [_matmul(trace, wide, "float32")], dtype)
    if not shape:
        total: View = reduced(SUM, trace, [apply("multiply", a, b)], dtype, (0,), False)
        return total
    a, b = a if len(a.shape) > 1 else a.arranged((None, 0)), b if len(b.shape) > 1 else b.arranged((0, None))
    stack, whole = broadcast(a.shape[:-2], b.shape[:-2]), MATMUL.shape([a.shape, b.shape])
    terms, columns = b.shape[-2:]
    rows = a.shape[-2] * math.prod(stack) // max(1, math.prod(b.shape[:-2]))
    work, thin = rows * terms * columns, min(rows, terms, columns) <= 1
    # The rows of the matrix must lie along the result, or the sum runs down vectors anyway.
    across = b.strides[-1] == b.item and columns > 1 if rows == 1 else a.strides[-2] == a.item
    symmetric = work >= _SYMMETRIC_FROM and a.backend is NUMPY and _transposed(a).key == b.key
    # BLAS has kernels of its own for a vector and a long matrix that is narrower than our vectors.
    side, stored = min(terms, rows * columns), MAP not in (a.node.kind, b.node.kind)
    slender = thin and not stack and stored and work >= _SLENDER_FROM and (1 if across else 4) < side <= 12
    if symmetric or (slender and dtype in _FLOATS) or (dtype in PARTS and terms > 4):
        y = _on_blas(trace, a, b, whole)
    elif (
        dtype in _FLOATS
        and work
        and (not thin or (across and terms > 1 and work <= SMALL_MATRIX) or is_narrow(terms, rows * columns))
    ):
        y = trace.compute(MATMUL, [a, b], dtype, (), dense_bytes(whole, a.item))
    else:
        y = _as_sum(trace, a.stretched((*stack, *a.shape[-2:])), b.stretched((*stack, *b.shape[-2:])))
    return with_shape(y, shape)


@records(CONTRACT)
def _contract(trace: JitTrace, args: Sequence[View], dtype: str, labels: Labels) -> Any:
    if dtype not in _FLOATS or any(0 in x.shape for x in args):
        return Frontend.with_namespace(args[0].backend, contract, *args, labels)
    shape = CONTRACT.shape([x.shape for x in args], labels)
    return trace.compute(CONTRACT, args, dtype, (labels,), dense_bytes(shape, args[0].item))
