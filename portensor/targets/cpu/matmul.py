"""GEMM for plain matrices, as a row of a table. Any packing is a copy that comes before it, and can fuse."""

from __future__ import annotations

import math
from enum import IntEnum
from functools import cache, lru_cache
from typing import NamedTuple

from ...base import system
from ...base.dtypes import BITS
from ...base.types import Shape
from ...compiler.llvm.builder import Function, Value, Variable, suffix_of
from .blocking import even_block
from .jit import VECTOR_BYTES, Compiled
from .runtime import field
from .walker import ROUTINE_ARGUMENTS

# The vector registers that hold sums, and the tiles of rows in one part.
_ACCUMULATORS = 24 if VECTOR_BYTES == 64 or system.ARM else 12
_TILES_PER_PART = 8


# The most terms that are added in one run, and the bytes of ``a`` that all the panels go over in turn.
_RUN, _GROUP_BYTES = 512, 1 << 19


class _Param(IntEnum):
    """A part is a band of rows times a panel of columns. Bands come in groups that share the cache."""

    PARTS, ROWS, TERMS, COLUMNS, RUN, PANELS, BANDS, GROUPS = range(8)
    A_STACK, A_ROW, A_TERM, B_STACK, B_PANEL, B_TERM = range(8, 14)


def _tile_columns(dtype: str, rows: int, columns: int) -> tuple[int, int]:
    item = BITS[dtype] // 8
    lanes = min(VECTOR_BYTES // item, max(16 // item, 1 << (columns - 1).bit_length()))
    return lanes, min(-(-columns // lanes), 4 if _ACCUMULATORS > 12 or rows == 1 else 2)


def panel_width(dtype: str, rows: int, columns: int) -> int:
    """Return how many columns of a result are computed together."""
    return math.prod(_tile_columns(dtype, rows, columns))


class Matmul(NamedTuple):
    """``c = a @ b`` for stacks, in parts. ``c`` is dense, and within a panel the rows of ``b`` are too."""

    code: Compiled
    params: tuple[int, ...]
    count: int  # type: ignore[assignment]
    work: int

    @staticmethod
    @lru_cache(maxsize=1024)
    def of(dtype: str, shape: Shape, columns: int, a_strides: Shape, b_strides: Shape) -> Matmul:
        """Choose the tiles for an ``a`` of some shape. The axes of ``b`` are the stack, panels and terms."""
        (stack, rows, terms), item = shape, BITS[dtype] // 8
        lanes, vectors = _tile_columns(dtype, rows, columns)
        most = min(_ACCUMULATORS // vectors, 8)
        # The last tile repeats rows, so choose a height that wastes few.
        height = min({1, 2, 4, min(6, most), most}, key=lambda each: -(-rows // each) * (each + 1.5))
        band, panels = height * _TILES_PER_PART, -(-columns // (lanes * vectors))
        groups = -(-rows // (band * max(4, _GROUP_BYTES // (band * terms * item))))
        bands = -(-rows // (band * groups))
        parts, run = stack * groups * panels * bands, even_block(terms, _RUN)
        params = (parts, rows, terms, columns, run, panels, bands, groups, *a_strides, *b_strides)
        code = _compile(
            dtype,
            lanes,
            vectors,
            height,
            (False,) * (columns >= lanes * vectors) + (True,) * (columns % (lanes * vectors) != 0),
        )
        return Matmul(code, params, parts, stack * rows * terms * max(columns, lanes) * item // 16)


@cache
def _compile(dtype: str, lanes: int, vectors: int, height: int, variants: tuple[bool, ...]) -> Compiled:
    item = BITS[dtype] // 8
    code = Function("one_part", ["ptr", "ptr", "int64"])
    pointers, params, number = code.args
    given = {each: field(params, each) for each in _Param}
    rows, columns, panels, bands = (given[_Param[name]] for name in ("ROWS", "COLUMNS", "PANELS", "BANDS"))
    band, rest = number % bands, number / bands
    panel, rest = rest % panels, rest / panels
    band, matrix = band + rest % given[_Param.GROUPS] * bands, rest / given[_Param.GROUPS]
    first = panel * (lanes * vectors)
    a = field(pointers, 0, "ptr") + matrix * given[_Param.A_STACK]
    b = field(pointers, 1, "ptr") + (matrix * given[_Param.B_STACK] + panel * given[_Param.B_PANEL])
    c = field(pointers, 2, "ptr") + (matrix * rows * columns + first) * item
    steps = Value(code, f"<{', '.join(f'i64 {lane}' for lane in range(lanes))}>", "int64", lanes)
    masks = [steps < columns - first - lanes * v for v in range(vectors)]
    suffix, one, zero = (
        f"{suffix_of(dtype, lanes)}.p0",
        code.constant(1, "int32"),
        code.constant(0, dtype, lanes),
    )

    def multiply(masked: bool) -> None:
        def load(address: Value, v: int) -> Value:
            if not masked:
                return address.load(dtype, lanes)
            return code.call(f"llvm.masked.load.{suffix}", [address, one, masks[v], zero], dtype, lanes)

        top, terms, run = band * (height * _TILES_PER_PART), given[_Param.TERMS], given[_Param.RUN]
        bottom = code.at_most(top + height * _TILES_PER_PART, rows)
        with code.loop(0, terms, run) as done, code.loop(top, bottom, height) as row:
            numbers = [code.at_most(row + r, rows - 1) for r in range(height)]
            starts = [a + each * given[_Param.A_ROW] for each in numbers]
            places = [[c + (each * columns + v * lanes) * item for v in range(vectors)] for each in numbers]
            sums = [[Variable(zero) for _ in range(vectors)] for _ in numbers]
            along, down = Variable(done * given[_Param.A_TERM]), Variable(b + done * given[_Param.B_TERM])
            with code.loop(0, code.at_most(terms - done, run)):
                right = [load(down.get() + v * lanes * item, v) for v in range(vectors)]
                for start, totals in zip(starts, sums, strict=True):
                    left = (start + along.get()).load(dtype).splat(lanes)
                    for total, vector in zip(totals, right, strict=True):
                        total.set(code.intrinsic("fmuladd", left, vector, total.get()))
                along.set(along.get() + given[_Param.A_TERM])
                down.set(down.get() + given[_Param.B_TERM])
            results = [
                (v, *pair)
                for line in zip(places, sums, strict=True)
                for v, pair in enumerate(zip(*line, strict=True))
            ]
            with code.when(done > 0):  # All are read before any is written, as a row may repeat.
                for v, address, total in results:
                    total.set(total.get() + load(address, v))
            for v, address, total in results:
                if masked:
                    code.call(f"llvm.masked.store.{suffix}", [total.get(), address, one, masks[v]])
                else:
                    address.store(total.get())

    # Masked loads are slower, so only the last panel has them.
    last = columns - first < lanes * vectors
    for masked in variants:
        with code.when(last if masked else ~last):
            multiply(masked)

    routine = Function("routine", ROUTINE_ARGUMENTS)
    with routine.loop(0, field(routine.args[1], _Param.PARTS)) as each:
        routine.call("one_part", [*routine.args[:2], each], "int64")
    part = Function("part", ROUTINE_ARGUMENTS)
    arguments, place = (field(part.args[0], k, "ptr") for k in range(2))
    distance = place.convert("ptrtoint", "int64") - arguments.convert("ptrtoint", "int64")
    part.call("one_part", [arguments, part.args[1], distance], "int64")
    return Compiled([(code, None), (routine, None), (part, None)])
