"""Records matrix products: thin ones as sums that fuse, and others as a routine, or failing that on BLAS."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..backends.numpy import BACKEND as NUMPY
from ..base.dtypes import HALVES
from ..base.shapes import broadcast
from ..ir.trace import Frontend
from ..primitives.products import CONTRACT, MATMUL, contract
from ..primitives.reductions import SUM
from ..targets.cpu.matmul import Matmul, panel_width
from .arithmetic import apply, reduced
from .geometry import reshaped
from .library import on_library
from .nodes import View
from .shapes import along, with_shape
from .trace import PARTS, JitTrace, records

# With more terms than this, a product may have too few parts for the threads, and BLAS splits the sum.
_BLAS_TERMS = 1 << 14
# NumPy computes only half of a.T @ a, which pays from this many multiplications.
_SYMMETRIC_FROM = 1 << 27
# An operand is packed if it is read this many times, and one pass over it strides through this many bytes.
_REUSED, _SPAN = 64, 1 << 19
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
            return trace.row_major(_transposed(_routine(trace, _transposed(b), _transposed(a))))
    return _routine(trace, a, b)


def _packed(trace: JitTrace, b: View, width: int) -> View:
    """Copy a stack of matrices so that each panel of columns is dense."""
    count, terms, columns = b.shape if b.strides[0] else (1, *b.shape[1:])
    whole, rest = divmod(columns, width)
    stack, term, column = b.strides
    panels = b.moved(0, (count, whole, terms, width), (stack, column * width, term, column))
    if not rest:
        return trace.row_major(panels)
    y = trace.empty((count, whole + 1, terms, width), b.dtype_name, b.backend)
    y = y.on(trace.write(along(y, 1, 0, whole), panels).node)
    last = panels.moved(whole * width * column, (count, 1, terms, rest), panels.strides)
    return y.on(trace.write(along(along(y, 1, whole, whole + 1), 3, 0, rest), last).node)


def _routine(trace: JitTrace, a: View, b: View) -> View:
    (count, rows, terms), columns, dtype = a.shape, b.shape[-1], a.dtype_name
    width = panel_width(dtype, rows, columns)
    if columns >= 4 * _REUSED and terms * abs(a.strides[2]) >= _SPAN:
        a = trace.row_major(a if a.strides[0] else along(a, 0, 0, 1)).stretched(a.shape)
    if (b.strides[2] != b.item and columns > 1) or (rows >= _REUSED and terms * abs(b.strides[1]) >= _SPAN):
        b = _packed(trace, b, min(width, columns))
        b = b.stretched((count, *b.shape[1:]))

    def lower(table: Any, args: Sequence[View], results: Sequence[View]) -> None:
        steps = args[1].strides
        steps = steps[:3] if len(steps) == 4 else (steps[0], width * steps[2], steps[1])
        table.parts(Matmul.of(dtype, a.shape, columns, args[0].strides, steps), [*args, *results])

    return trace.step(lower, [a, b], [trace.empty((count, rows, columns), dtype, a.backend)])[0]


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
    elif terms > _BLAS_TERMS or (
        work >= _SYMMETRIC_FROM and a.backend is NUMPY and _transposed(a).key == b.key
    ):
        y = _on_blas(trace, a, b, MATMUL.shape([a.shape, b.shape]))
    else:
        y = _with_routine(trace, with_shape(a, (count, rows, terms)), with_shape(b, (count, terms, columns)))
    return with_shape(y, shape)


records(CONTRACT)(
    lambda trace, args, dtype, labels: Frontend.with_namespace(args[0].backend, contract, *args, labels)
)
