"""Records solves, determinants, factors and exponentials of small real matrices as native routines."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from ..backends.numpy import BACKEND as NUMPY
from ..base.cache import BoundedCache
from ..base.dtypes import KIND
from ..base.shapes import broadcast
from ..base.types import Shape
from ..ir.primitive import PRIMITIVES, Primitive
from ..ir.trace import same_sequence
from ..primitives.expm import EXPM
from ..primitives.linalg import COFACTORS, SOLVE
from ..primitives.lu import LU
from ..primitives.triangular import SOLVE_TRIANGULAR
from ..targets.cpu.linalg import EXPM_UP_TO, LU_UP_TO
from ..targets.cpu.small_linalg import routine_for
from .arithmetic import cast
from .geometry import reshaped
from .library import _Trial, _tried
from .nodes import View
from .shapes import with_shape
from .trace import RULES, JitTrace

# Past this many multiplications for one matrix, LAPACK's blocks make up for the return to Python.
_LAPACK_FROM, _BLAS_FROM = 1 << 18, 1 << 16
_INV, _CHOLESKY = PRIMITIVES["linalg.inv"], PRIMITIVES["linalg.cholesky"]
_trials: BoundedCache[Any, _Trial] = BoundedCache(256)


def _as_stack(x: View, stack: Shape) -> View:
    return with_shape(x.stretched((*stack, *x.shape[-2:])), (math.prod(stack), *x.shape[-2:]))


def _sizes(primitive: Primitive, args: Sequence[View]) -> tuple[int, int, int] | None:
    """Return a routine's order, its columns and its multiplications, or None if the library is quicker."""
    order, columns = args[-1].shape[-2:]
    if any(0 in x.shape for x in args) or (primitive is not LU and args[0].shape[-2:] != (order, order)):
        return None
    if primitive is LU:
        return (order, columns, order * order * columns) if max(order, columns) <= LU_UP_TO else None
    if primitive is EXPM:
        return (order, order, 2 * order**3) if order <= EXPM_UP_TO else None
    if primitive is SOLVE_TRIANGULAR:
        work = order * order * max(columns, 4)
        return (order, columns, work) if work <= _BLAS_FROM else None
    columns = columns if primitive in (SOLVE, _INV, COFACTORS) else 0
    work = order * order * (order // 3 + columns + 1)
    return (order, columns, work) if work <= _LAPACK_FROM else None


def _small(primitive: Primitive, trace: JitTrace, args: Sequence[View], dtype: str, *params: Any) -> Any:
    if (sizes := _sizes(primitive, args)) is None:
        return None
    backend, (order, columns, work) = args[0].backend, sizes
    if backend is NUMPY:
        args = [cast(x, "float64") if KIND[x.dtype_name] in "biu" else x for x in args]

    def on_library(*arrays: Any) -> Any:
        return primitive.impl(backend, arrays, dtype, *params)

    # The library's own call gives the results' dtype and layout, or its error for operands that do not fit.
    key = (primitive, backend, params, *[(x.shape, x.strides, x.dtype_name) for x in args])
    trial = _trials.get(key) or _trials.keep(key, _tried(primitive.name, on_library, args, False, False))
    blanks, stack = trial.blanks(trace), broadcast(args[0].shape[:-2], args[-1].shape[:-2])
    real, count = blanks[0].dtype_name, math.prod(stack)
    shapes = [(count, *(y.shape[len(stack) :] or (1, 1))) for y in blanks]
    layouts = [reshaped(y.shape, y.strides, y.item, shape) for y, shape in zip(blanks, shapes, strict=True)]
    if real not in ("float32", "float64") or None in layouts:
        return None
    results = [
        y.moved(0, shape, steps or ()) for y, shape, steps in zip(blanks, shapes, layouts, strict=True)
    ]
    code, room = routine_for(
        primitive.name, real, order, columns, *params if primitive is SOLVE_TRIANGULAR else ()
    )

    def instead(workspace: Any, *arrays: Any) -> None:
        # With the stack's own shape, an error names the matrix as the library would.
        made = on_library(*[x.reshape((*stack, *x.shape[1:])) for x in arrays[: len(args)]])
        for y, out in zip([made] if trial.sequence is None else made, arrays[len(args) :], strict=True):
            out[...] = y.reshape(out.shape)

    def lower(table: Any, args: Sequence[View], results: Sequence[View]) -> None:
        workspace, *outs = results
        seen = [*args, *outs]
        if primitive is _CHOLESKY and params[0]:  # NumPy's namespace still reads the lower triangle.
            seen = [args[0] if backend is NUMPY else args[0].arranged((0, 2, 1)), outs[0].arranged((0, 2, 1))]
        words = (order, columns, *[stride for x in seen for stride in x.strides])
        table.routine(code, words, count, [workspace, *args, *outs], count * work, instead)

    workspace = trace.empty((room,), "float64", backend)
    _, *made = trace.step(lower, [_as_stack(cast(x, real), stack) for x in args], [workspace, *results])
    made = [blank.on(y.node) for blank, y in zip(blanks, made, strict=True)]
    return made[0] if trial.sequence is None else same_sequence(trial.sequence, made)


_DETERMINANTS = PRIMITIVES["linalg.det"], PRIMITIVES["linalg.slogdet"]
for _primitive in (SOLVE, SOLVE_TRIANGULAR, _INV, _CHOLESKY, COFACTORS, LU, EXPM, *_DETERMINANTS):
    RULES[_primitive] = partial(_small, _primitive)
