"""Records the small scatters that combine in any way or start from an array, and small sums of windows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..backends.layout import axis_order
from ..base.dtypes import HALVES, KIND
from ..base.types import Shape
from ..compiler.llvm.expressions import identity
from ..primitives.gather_scatter import SCATTER, SCATTER_INTO
from ..primitives.windows import COL2IM
from ..targets.cpu.moves import Move
from .geometry import dense_bytes, packed
from .indexing import _SERIAL_TERMS, Places, _along_axis, _scatter, scattered
from .nodes import View
from .trace import LARGE, JitTrace, records

# The most elements of windows that are added one by one.
_WINDOWED = LARGE


def _is_serial(values: View, axis: int, reduce: str) -> bool:
    """Whether taking the values in order is quick and accurate enough."""
    dtype = values.dtype_name
    if math.prod(values.shape) >= LARGE or 0 in values.shape:
        return False
    if reduce == "set":
        return True
    if KIND[dtype] not in "iuf" or dtype in HALVES:
        return False
    return reduce != "add" or dtype != "float32" or values.shape[axis] <= _SERIAL_TERMS


@records(SCATTER_INTO)
def _scatter_into(trace: JitTrace, args: Sequence[View], dtype: str, axis: int, reduce: str) -> Any:
    x, indices, values = args
    if not _is_serial(values, axis, reduce):
        return None
    x = trace.copy(x, packed(x.shape, x.strides, x.item))
    return scattered(x, _along_axis(trace, x, indices, axis), values, Move[reduce.upper()])


@records(SCATTER)
def _reducing(trace: JitTrace, args: Sequence[View], dtype: str, size: int, axis: int, reduce: str) -> Any:
    values, indices = args
    if reduce == "add":
        return _scatter(trace, args, dtype, size, axis, reduce)
    if not _is_serial(values, axis, reduce):
        return None
    shape = SCATTER.shape([values.shape], size, axis, reduce)
    start = trace.scalar(identity("prod" if reduce == "mul" else reduce, dtype), dtype, values.backend)
    x = trace.copy(start.stretched(shape), dense_bytes(shape, values.item))
    return scattered(x, _along_axis(trace, x, indices, axis), values, Move[reduce.upper()])


@records(COL2IM)
def _col2im(
    trace: JitTrace, args: Sequence[View], dtype: str, lengths: Shape, steps: Shape, dilations: Shape
) -> Any:
    """Add the windows, in the order that they lie in, at offsets that are constants."""
    (x,), rank = args, len(lengths)
    if not 0 < math.prod(x.shape) <= _WINDOWED or dtype not in ("float32", "float64"):
        return None
    if dtype == "float32" and math.prod(x.shape[-2 * rank : -rank]) > _SERIAL_TERMS:
        return None
    shape = COL2IM.shape([x.shape], lengths)
    layout = dense_bytes(shape, x.item)
    y = trace.copy(trace.scalar(0, dtype, x.backend).stretched(shape), layout)
    apart = [stride * by for stride, by in zip(layout[-rank:] * 2, dilations + steps, strict=True)]
    strides, order = (*layout[:-rank], *apart), axis_order(x.shape, x.strides)
    x = x.arranged(order)
    offsets = sum(
        np.ix_(*[np.arange(size) * strides[axis] for axis, size in zip(order, x.shape, strict=True)])
    )
    span = y.moved(0, (y.node.size,), (1,), "uint8")
    return scattered(y, Places(span, 0, trace.view_of(offsets), 1, x.shape, 0, len(order)), x, Move.ADD)
