"""One pass over memory: a nest's tiles, described for the runtime, and the call that runs them."""

import array
import math
import struct

from ...backends.openmp import OpenMp
from ..codegen.costs import cost_of
from ..programs.nest import Access, Nest
from .jit import Compiled
from .packing import VECTOR_STEPS, compile_copy
from .pool import thread_count, wake
from .runtime import WORDS_PER_OPERAND, Call, Head, Mode, Operand, runtime
from .tile import Tile, compile_tile
from .tiling import Tiling, is_packed

# Work is counted in instructions on one element. This much pays for waking a thread.
_WORK_PER_THREAD = 1 << 18
# The least that a thread claims at once, and the most that it does before Python can notice Ctrl-C.
_WORK_PER_CLAIM, _WORK_PER_CALL = 1 << 16, 1 << 30
_COST_OF_PACKING = 6

_pack_call = struct.Struct(f"{Call.ARRAYS}q").pack


def _padded(size: int) -> int:
    """Round up to an odd number of cache lines, so that rows and buffers do not evict one another."""
    return (-(-size // 64) | 1) * 64


class Tiles:
    """Numbered pieces of work, described for the runtime by a table."""

    def __init__(self, table: "array.array[int]", tiles: int, work: int, openmp: OpenMp | None) -> None:
        self.table, self.tiles, self.openmp = table, tiles, openmp
        self.useful_threads = max(1, min(tiles, tiles * work // _WORK_PER_THREAD))
        self.batch = max(1, _WORK_PER_CALL // work)
        self.address = table.buffer_info()[0]
        self.alone = _pack_call(self.address, 0, 0, 0, 0, tiles, 1)
        self.native = runtime().launch

    def run(self, arguments: bytes, threaded: bool) -> None:
        """Run every tile. ``arguments`` holds the arrays' addresses, then the scalars."""
        if self.useful_threads == 1:
            if not self.native(self.alone + arguments):
                raise MemoryError
            return
        threads = min(self.useful_threads, thread_count(self.openmp)) if threaded else 1
        # OpenMP ends the threads that a smaller team leaves out, so ask for them all, and let some do
        # nothing.
        entry, team = (self.openmp.entry(), self.openmp.threads()) if self.openmp and threads > 1 else (0, 0)
        for first in range(0, self.tiles, self.batch * threads):
            pool = wake(threads - 1) if threads > 1 and not entry else 0
            stop = min(self.tiles, first + self.batch * threads)
            if not self.native(_pack_call(self.address, pool, entry, team, first, stop, threads) + arguments):
                raise MemoryError


def parts_of(routine: int, parts: int, work: int, openmp: OpenMp | None, scratch: int = 0) -> Tiles:
    """Return calls of the routine at an address, one for each number in ``range(parts)``.

    It gets two pointers, as a tile does: one to the call's words, and that plus the number. The thread
    has ``scratch`` bytes of its own, from 64 bytes after where those pointers lie.
    """
    head = {Head.TILE: routine, Head.OPERANDS: 2, Head.LOOPS: 1, Head.GRAIN: 1}
    loop = [parts, 0, 0, 0, 1]
    head |= {Head.SCRATCH: 64 + scratch, Head.LOOP_TABLE: 8 * len(Head)}
    head[Head.OPERAND_TABLE] = 8 * (len(Head) + len(loop))
    record = {Operand.ARRAY: -1, Operand.OFFSET: 8 * Call.ARRAYS}
    operands = [record.get(column, 0) for column in Operand] * 2
    return Tiles(
        array.array("q", [*(head.get(column, 0) for column in Head), *loop, *operands]),
        parts,
        max(1, work),
        openmp,
    )


class Launch(Tiles):
    """A nest, ready to run on any arrays with its strides."""

    def __init__(self, nest: Nest, tiling: Tiling, openmp: OpenMp | None) -> None:
        self.nest, self.tiling = nest, tiling
        extents = {tiling.lanes: tiling.lane_block, tiling.rows: tiling.row_block}
        self.blocks = [extents.get(dim, 1) for dim in range(len(nest.sizes))]
        self.compiled = compile_tile(self._tile())

        count = len(nest.loads) + len(nest.stores) + len(self.compiled.buffers)
        self.scratch = _padded(8 * WORDS_PER_OPERAND * count)
        #: The table holds only their addresses, and a cache keeps just one of two that were compiled at once.
        self.copies: list[Compiled] = []
        self.records: list[dict[Operand, int]] = []
        #: For each operand, its step in bytes from one tile to the next along each loop.
        self.steps: list[list[int]] = []
        for access in nest.loads:
            self._add_array(access, Mode.PACK)
        for access in nest.stores:
            self._add_array(access, Mode.UNPACK)
        for item, every_row in self.compiled.buffers:
            self.records.append(
                {Operand.ARRAY: -1, Operand.MODE: Mode.SCRATCH} | self._reserve(item, every_row)
            )
            self.steps.append([0] * len(self.blocks))

        self.counts = [-(-size // block) for size, block in zip(nest.sizes, self.blocks, strict=True)]
        self.tiles = math.prod(self.counts)
        self.packed = sum(Operand.COPY in record for record in self.records)
        cost = sum(cost_of(expr.op, expr.dtype) for expr in nest.exprs) + _COST_OF_PACKING * self.packed
        widest = max(x.item for x in (*nest.loads, *nest.stores) if x.array >= 0)
        work = max(1, math.prod(nest.sizes) * (cost + len(nest.stores)) * widest // 4 // self.tiles)
        super().__init__(self._table(grain=max(1, _WORK_PER_CLAIM // work)), self.tiles, work, openmp)

    def _is_packed(self, access: Access) -> bool:
        return is_packed(self.nest, access, self.tiling.lanes, self.tiling.rows, self.tiling.flat)

    def _tile(self) -> Tile:
        nest, lanes, folded = self.nest, self.tiling.lanes, self.tiling.folded
        along_lanes = folded in (None, lanes)
        loads = []
        for access in nest.loads:
            moves = access.strides[lanes] != 0 or self._is_packed(access)
            loads.append((moves, moves if along_lanes else access.strides[folded or 0] != 0))
        wide = [folded is None or (not self.tiling.partial and x.strides[folded] != 0) for x in nest.stores]
        stores = tuple(zip(nest.results, wide, strict=True))
        return Tile(nest.exprs, "lanes" if along_lanes else "rows", tuple(loads), stores)

    def _add_array(self, access: Access, mode: Mode) -> None:
        tiling, item = self.tiling, access.item
        steps = [stride * block for stride, block in zip(access.strides, self.blocks, strict=True)]
        strides: dict[int | None, int] = {None: 0, **dict(enumerate(access.strides))}
        if mode is Mode.UNPACK and tiling.partial and tiling.folded is not None:
            steps[tiling.folded], strides[tiling.folded] = strides[tiling.folded], 0
        row_stride, lane_stride = strides[tiling.rows], strides[tiling.lanes]
        record = {
            Operand.ARRAY: access.array,
            Operand.OFFSET: access.offset + 8 * Call.ARRAYS * (access.array < 0),
            Operand.ITEM: item,
            Operand.ROW_STRIDE: row_stride,
            Operand.LANE_STRIDE: lane_stride,
            Operand.TILE_STRIDE: row_stride,
        }
        if (lane_stride or tiling.flat) and self._is_packed(access):
            every_row = tiling.flat or row_stride != 0
            # A transposition reads along whichever side is contiguous. Otherwise the longer side is inside.
            transposes = row_stride == item and min(tiling.row_block, tiling.lane_block) >= 4
            rows_inside = (
                mode is Mode.PACK if transposes else every_row and tiling.row_block > tiling.lane_block
            )
            step = lane_stride / item
            vector = mode is Mode.PACK and not rows_inside and step in VECTOR_STEPS
            copy = compile_copy(item, transposes, int(step) if vector else None)
            self.copies.append(copy)
            record |= {
                Operand.MODE: mode,
                Operand.COPY: copy.addresses["copy"],
                Operand.ROWS_INSIDE: rows_inside,
            }
            record |= self._reserve(item, every_row)
        self.records.append(record)
        self.steps.append(steps)

    def _reserve(self, item: int, every_row: bool) -> dict[Operand, int]:
        """Set scratch memory aside for a whole tile, or for one row."""
        row = self.tiling.lane_block * item
        row = row if self.tiling.flat else _padded(row)
        start = self.scratch
        self.scratch += _padded(row * self.tiling.row_block if every_row else row)
        return {Operand.BUFFER: start, Operand.TILE_STRIDE: row if every_row else 0}

    def _table(self, grain: int) -> "array.array[int]":
        tiling, sizes, count = self.tiling, self.nest.sizes, len(self.records)
        # Tiles that are near in memory are near in number.
        order = [dim for dim, tiles in enumerate(self.counts) if tiles > 1]
        order.sort(key=lambda dim: sum(abs(steps[dim]) for steps in self.steps))
        loops = []
        for dim in order:
            loops += [
                self.counts[dim],
                *(self.blocks[dim] * (dim == each) for each in (tiling.rows, tiling.lanes)),
            ]
            loops += [steps[dim] for steps in self.steps]
        head = {
            Head.TILE: self.compiled.code.addresses["tile"],
            Head.OPERANDS: count,
            Head.LOOPS: len(order),
            Head.SCRATCH: self.scratch,
            Head.FLAT: tiling.flat,
            Head.GRAIN: grain,
            Head.ROWS: 1 if tiling.rows is None else sizes[tiling.rows],
            Head.ROW_BLOCK: tiling.row_block,
            Head.LANES: sizes[tiling.lanes],
            Head.LANE_BLOCK: tiling.lane_block,
            Head.ROW_STRIDES: 8 * len(Head),
            Head.LOOP_TABLE: 8 * (len(Head) + count),
            Head.OPERAND_TABLE: 8 * (len(Head) + count + len(loops)),
        }
        row_strides = [record[Operand.TILE_STRIDE] for record in self.records]
        columns = list(Operand)
        operands = [record.get(column, 0) for record in self.records for column in columns]
        return array.array("q", [*(head[column] for column in Head), *row_strides, *loops, *operands])

    def __str__(self) -> str:
        tiling = self.tiling
        notes = [f"{self.tiles} tile(s) of {tiling.row_block} x {tiling.lane_block}"]
        notes += ["partial reductions"] * tiling.partial + [f"{self.packed} operand(s) repacked"] * bool(
            self.packed
        )
        return f"pass over {' x '.join(map(str, self.nest.sizes))}: {', '.join(notes)}"
