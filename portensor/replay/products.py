"""Records matrix products: thin ones as sums that fuse, small ones as a routine, and large ones on BLAS."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..base.dtypes import HALVES
from ..base.shapes import broadcast
from ..ir.trace import Frontend
from ..primitives.products import CONTRACT, MATMUL, contract
from ..primitives.reductions import SUM
from ..targets.cpu.small_gemm import SmallGemm
from .arithmetic import apply, reduced
from .geometry import reshaped
from .library import on_library
from .nodes import View
from .shapes import with_shape
from .trace import PARTS, JitTrace, records

# From this many multiplications in one product, or terms in one sum, BLAS's packing pays for itself.
_BLAS_FROM, _BLAS_TERMS = 1 << 25, 1 << 11
# A vector times a matrix of up to this many elements is quicker without a general kernel's blocks.
_SMALL_MATRIX = 1 << 16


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


def _with_routine(trace: JitTrace, a: View, b: View) -> View:
    """Multiply stacks of the same length. The routine reads the rows of ``b`` as vectors."""
    (_, rows, terms), columns = a.shape, b.shape[-1]
    if b.strides[-1] != b.item:
        # Copy whichever is less: b, or else a and the result.
        copied = rows * columns + (0 if a.strides[1] == a.item else rows * terms)
        if rows > 1 and (columns == 1 or 2 * copied < terms * columns):
            return trace.row_major(_transposed(_routine(trace, _transposed(b), _rows(trace, _transposed(a)))))
    return _routine(trace, a, _rows(trace, b))


def _rows(trace: JitTrace, x: View) -> View:
    if x.strides[-1] == x.item or x.shape[-1] == 1:
        return x
    return trace.row_major(x if x.strides[0] else x.arranged((1, 2))).stretched(x.shape)


def _routine(trace: JitTrace, a: View, b: View) -> View:
    def lower(table: Any, args: Sequence[View], results: Sequence[View]) -> None:
        gemm = SmallGemm.of(a.dtype_name, a.shape, b.shape[-1], args[0].strides, args[1].strides)
        table.parts(gemm, [*args, *results])

    return trace.step(lower, [a, b], [trace.empty((*a.shape[:2], b.shape[-1]), a.dtype_name, a.backend)])[0]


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
    if dtype in HALVES or dtype == "bool":
        return _on_blas(trace, a, b, shape)
    if not shape:
        total: View = reduced(SUM, trace, [apply("multiply", a, b)], dtype, (0,), False)
        return total
    a, b = a if len(a.shape) > 1 else a.arranged((None, 0)), b if len(b.shape) > 1 else b.arranged((0, None))
    stack = broadcast(a.shape[:-2], b.shape[:-2])
    a, b = a.stretched((*stack, *a.shape[-2:])), b.stretched((*stack, *b.shape[-2:]))
    (rows, terms), columns, count = a.shape[-2:], b.shape[-1], math.prod(stack)
    tall = (count * rows, terms)
    if count > 1 and not any(b.strides[:-2]) and reshaped(a.shape, a.strides, a.item, tall) is not None:
        a, b, rows, count = with_shape(a, tall), b.arranged((len(stack), len(stack) + 1)), tall[0], 1
    work, thin = rows * terms * columns, min(rows, terms, columns) <= 1
    if dtype in PARTS:
        y = _as_sum(trace, a, b) if terms <= 4 else _on_blas(trace, a, b, MATMUL.shape([a.shape, b.shape]))
        return with_shape(y, shape)
    # The rows of the matrix must lie along the result, or the sum runs down vectors anyway.
    across = b.strides[-1] == b.item and columns > 1 if rows == 1 else a.strides[-2] == a.item
    direct = across and terms > 1 and work <= _SMALL_MATRIX and terms <= _BLAS_TERMS
    if dtype not in ("float32", "float64") or not work * count or (thin and not direct):
        y = _as_sum(trace, a, b)
    elif work >= _BLAS_FROM or terms > _BLAS_TERMS:
        y = _on_blas(trace, a, b, MATMUL.shape([a.shape, b.shape]))
    else:
        y = _with_routine(trace, with_shape(a, (count, rows, terms)), with_shape(b, (count, terms, columns)))
    return with_shape(y, shape)


records(CONTRACT)(
    lambda trace, args, dtype, labels: Frontend.with_namespace(args[0].backend, contract, *args, labels)
)
