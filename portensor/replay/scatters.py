"""Records the small scatters that combine in any way, or start from an array."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ..base.dtypes import HALVES, KIND
from ..compiler.llvm.expressions import identity
from ..primitives.gather_scatter import SCATTER, SCATTER_INTO
from ..targets.cpu.moves import Move
from .geometry import dense_bytes, packed
from .indexing import _SERIAL_TERMS, _along_axis, _scatter, scattered
from .nodes import View
from .trace import LARGE, JitTrace, records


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
