"""GEMM for matrices that fit the cache. It reads them where they lie, as packing would not pay."""

from __future__ import annotations

from enum import IntEnum
from functools import cache, lru_cache
from typing import NamedTuple

from ...base import system
from ...base.dtypes import BITS
from ...base.types import Shape
from ...compiler.llvm.builder import Function, Value, Variable, suffix_of
from .jit import VECTOR_BYTES, Compiled
from .runtime import field
from .walker import ROUTINE_ARGUMENTS

# The vector registers that hold sums, and the tiles of rows in one part.
_ACCUMULATORS = 24 if VECTOR_BYTES == 64 or system.ARM else 12
_TILES_PER_PART = 8


class _Param(IntEnum):
    PARTS, ROWS, TERMS, COLUMNS, PANELS, BANDS, A_STACK, A_ROW, A_TERM, B_STACK, B_TERM = range(11)


class SmallGemm(NamedTuple):
    """``c = a @ b`` for stacks, in parts. ``c`` is dense, and the rows of ``b`` are contiguous."""

    code: Compiled
    params: tuple[int, ...]
    count: int  # type: ignore[assignment]
    work: int

    @staticmethod
    @lru_cache(maxsize=1024)
    def of(dtype: str, shape: Shape, columns: int, a_strides: Shape, b_strides: Shape) -> SmallGemm:
        """Choose the tiles for an ``a`` of some shape."""
        (stack, rows, terms), item = shape, BITS[dtype] // 8
        lanes = min(VECTOR_BYTES // item, max(16 // item, 1 << (columns - 1).bit_length()))
        vectors = min(-(-columns // lanes), 4 if _ACCUMULATORS > 12 or rows == 1 else 2)
        most = min(_ACCUMULATORS // vectors, 8)
        # The last tile repeats rows, so choose a height that wastes few.
        height = min({1, 2, 4, most}, key=lambda each: -(-rows // each) * (each + 1.5))
        panels, bands = -(-columns // (lanes * vectors)), -(-rows // (height * _TILES_PER_PART))
        params = (stack * panels * bands, rows, terms, columns, panels, bands, *a_strides, *b_strides[:2])
        code = _compile(dtype, lanes, vectors, height, columns % (lanes * vectors) != 0)
        return SmallGemm(code, params, params[0], stack * rows * terms * max(columns, lanes) * item // 16)


@cache
def _compile(dtype: str, lanes: int, vectors: int, height: int, ragged: bool) -> Compiled:
    item = BITS[dtype] // 8
    code = Function("one_part", ["ptr", "ptr", "int64"])
    pointers, params, number = code.args
    given = {each: field(params, each) for each in _Param}
    rows, columns, panels, bands = (given[_Param[name]] for name in ("ROWS", "COLUMNS", "PANELS", "BANDS"))
    band, rest = number % bands, number / bands
    first, matrix = rest % panels * (lanes * vectors), rest / panels
    a = field(pointers, 0, "ptr") + matrix * given[_Param.A_STACK]
    b = field(pointers, 1, "ptr") + (matrix * given[_Param.B_STACK] + first * item)
    c = field(pointers, 2, "ptr") + (matrix * rows * columns + first) * item
    steps = Value(code, f"<{', '.join(f'i64 {lane}' for lane in range(lanes))}>", "int64", lanes)
    masks = [steps < columns - first - lanes * v for v in range(vectors)]
    suffix, one, zero = (
        f"{suffix_of(dtype, lanes)}.p0",
        code.constant(1, "int32"),
        code.constant(0, dtype, lanes),
    )

    def load(address: Value, v: int) -> Value:
        if not ragged:
            return address.load(dtype, lanes)
        return code.call(f"llvm.masked.load.{suffix}", [address, one, masks[v], zero], dtype, lanes)

    top = band * (height * _TILES_PER_PART)
    with code.loop(top, code.at_most(top + height * _TILES_PER_PART, rows), height) as row:
        numbers = [code.at_most(row + r, rows - 1) for r in range(height)]
        starts = [a + each * given[_Param.A_ROW] for each in numbers]
        sums = [[Variable(zero) for _ in range(vectors)] for _ in numbers]
        along, down = Variable(code.constant(0)), Variable(b)
        with code.loop(0, given[_Param.TERMS]):
            right = [load(down.get() + v * lanes * item, v) for v in range(vectors)]
            for start, totals in zip(starts, sums, strict=True):
                left = (start + along.get()).load(dtype).splat(lanes)
                for total, vector in zip(totals, right, strict=True):
                    total.set(code.intrinsic("fmuladd", left, vector, total.get()))
            along.set(along.get() + given[_Param.A_TERM])
            down.set(down.get() + given[_Param.B_TERM])
        for each, totals in zip(numbers, sums, strict=True):
            for v, total in enumerate(totals):
                address = c + (each * columns + v * lanes) * item
                if ragged:
                    code.call(f"llvm.masked.store.{suffix}", [total.get(), address, one, masks[v]])
                else:
                    address.store(total.get())

    routine = Function("routine", ROUTINE_ARGUMENTS)
    with routine.loop(0, field(routine.args[1], _Param.PARTS)) as each:
        routine.call("one_part", [*routine.args[:2], each], "int64")
    part = Function("part", ROUTINE_ARGUMENTS)
    arguments, place = (field(part.args[0], k, "ptr") for k in range(2))
    distance = place.convert("ptrtoint", "int64") - arguments.convert("ptrtoint", "int64")
    part.call("one_part", [arguments, part.args[1], distance], "int64")
    return Compiled([(code, None), (routine, None), (part, None)])
