"""The routine that moves runs of elements between a dense array and scattered places in another."""

from __future__ import annotations

from enum import Enum
from functools import cache

from ...base.dtypes import BITS
from ...base.indices import COMBINERS
from ...compiler.llvm.builder import Function, Value
from ...compiler.llvm.expressions import emit
from .jit import VECTOR_BYTES, Compiled
from .runtime import field
from .walker import ROUTINE_ARGUMENTS


class Move(Enum):
    """Which way the elements go, and how they combine with what is there."""

    GATHER, SET, ADD, MUL, MIN, MAX = range(6)


@cache
def compile_move(move: Move, dtype: str) -> Compiled:
    """Its operands are the scattered array, the offsets and the dense array, and its length the runs.

    Its parameters are what to add to an offset, what to multiply that by first, and the elements in a run.
    """
    code = Function("routine", ROUTINE_ARGUMENTS)
    pointers, params, _, count = code.args
    scattered, offsets, dense = (field(pointers, place, "ptr") for place in range(3))
    origin, scale, run = (field(params, place) for place in range(3))
    item = BITS[dtype] // 8
    unit = min(item, 8)
    combiner = COMBINERS.get(move.name.lower())
    raw = dtype if combiner else f"uint{8 * unit}"
    size = run * item
    whole = size & -VECTOR_BYTES

    def transfer(far: Value, near: Value, lanes: int) -> None:
        source, target = (far, near) if move is Move.GATHER else (near, far)
        value = source.load(raw, lanes)
        target.store(emit(combiner, raw, [target.load(raw, lanes), value]) if combiner else value)

    with code.when(size.equals(unit)), code.loop(0, count) as number:
        transfer(scattered + (origin + field(offsets, number) * scale), dense + number * unit, 0)
    with code.when(size > unit), code.loop(0, count) as number:
        far, near = scattered + (origin + field(offsets, number) * scale), dense + number * size
        with code.loop(0, whole, VECTOR_BYTES) as at:
            transfer(far + at, near + at, VECTOR_BYTES // unit)
        with code.loop(whole, size, unit) as at:
            transfer(far + at, near + at, 0)
    return Compiled([(code, None)])
