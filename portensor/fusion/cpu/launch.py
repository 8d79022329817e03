"""One pass over memory: a nest's tiles, described for the runtime, and the call that runs them."""

import array
import math
import struct

from ..codegen.costs import cost_of
from .nest import Nest
from .pool import thread_count, wake
from .runtime import WORDS_PER_OPERAND, Call, Head, Mode, Operand, runtime
from .tile import Tile, compile_tile
from .tiling import Tiling, is_packed

# Work is counted in instructions on one element. This much pays for waking a thread.
_WORK_PER_THREAD = 1 << 18
# The least that a thread claims at once, and the most that it does before Python can notice Ctrl-C.
_WORK_PER_CLAIM, _WORK_PER_CALL = 1 << 16, 1 << 30

_pack_call = struct.Struct(f"{Call.ARRAYS}q").pack


def _padded(size: int) -> int:
    """Round up to an odd number of cache lines, so that rows and buffers do not evict one another."""
    return (-(-size // 64) | 1) * 64


class Launch:
    """A nest, ready to run on any arrays with its strides.

    With a partial tiling, a store's stride along the folded loop is its step from one tile to the next.
    """

    def __init__(self, nest: Nest, tiling: Tiling) -> None:
        lanes, rows, lane_block, row_block, flat, folded, partial = tiling
        self.nest, self.tiling = nest, tiling
        along = lanes if folded is None else folded
        loads = tuple(
            (x.strides[lanes] != 0 or self._packed(k), x.strides[along] != 0)
            for k, x in enumerate(nest.loads)
        )
        if along == lanes:
            loads = tuple((moves, moves) for moves, _ in loads)
        wide = [folded is None or (not partial and x.strides[along] != 0) for x in nest.stores]
        tile = Tile(
            nest.exprs,
            "lanes" if along == lanes else "rows",
            loads,
            tuple(zip(nest.results, wide, strict=True)),
        )
        self.compiled = compile_tile(tile)

        count = len(nest.loads) + len(nest.stores) + len(self.compiled.buffers)
        self.scratch = _padded(8 * WORDS_PER_OPERAND * count)
        records, row_strides, steps = [], [], []
        blocks = [
            lane_block if dim == lanes else row_block if dim == rows else 1 for dim in range(len(nest.sizes))
        ]
        for k, access in enumerate((*nest.loads, *nest.stores)):
            stored = k >= len(nest.loads)
            steps.append([stride * block for stride, block in zip(access.strides, blocks, strict=True)])
            strides = dict(enumerate(access.strides))
            if stored and partial:
                steps[-1][along], strides[along] = strides[along], 0
            row_stride, lane_stride = 0 if rows is None else strides[rows], strides[lanes]
            mode, buffer, pitch = Mode.DIRECT, 0, row_stride
            if (lane_stride or flat) and self._packed(k):
                mode = Mode.UNPACK if stored else Mode.PACK
                buffer, pitch = self._reserve(access.item, every_row=flat or row_stride != 0)
            # A transposition reads along whichever side is contiguous. Otherwise the longer side is inside.
            transposes = row_stride == access.item and min(row_block, lane_block) >= 4 and access.item >= 4
            inside = not stored if transposes else pitch != 0 and row_block > lane_block
            records += [
                access.array,
                access.offset,
                mode,
                access.item,
                row_stride,
                lane_stride,
                buffer,
                pitch,
                inside,
            ]
            row_strides.append(pitch)
        for item, every_row in self.compiled.buffers:
            buffer, pitch = self._reserve(item, every_row)
            records += [-1, 0, Mode.SCRATCH, item, 0, 0, buffer, pitch, 0]
            row_strides.append(pitch)
            steps.append([0] * len(blocks))
        assert len(records) == count * len(Operand)

        # Tiles that are near in memory are near in number.
        counts = [-(-size // block) for size, block in zip(nest.sizes, blocks, strict=True)]
        order = sorted(
            (dim for dim, n in enumerate(counts) if n > 1), key=lambda d: sum(abs(s[d]) for s in steps)
        )
        loops = [
            word
            for dim in order
            for word in (
                counts[dim],
                row_block * (dim == rows),
                lane_block * (dim == lanes),
                *[s[dim] for s in steps],
            )
        ]
        self.tiles = math.prod(counts)
        cost = sum(cost_of(expr.op, expr.dtype) for expr in nest.exprs) + 4 * sum(
            records[Operand.MODE :: len(Operand)]
        )
        work = max(1, math.prod(nest.sizes) * cost // self.tiles)
        self.useful_threads = max(1, min(self.tiles, self.tiles * work // _WORK_PER_THREAD))
        self.batch = max(1, _WORK_PER_CALL // work)
        head = {
            Head.TILE: self.compiled.code.addresses["tile"],
            Head.OPERANDS: count,
            Head.LOOPS: len(order),
            Head.SCRATCH: self.scratch,
            Head.FLAT: flat,
            Head.GRAIN: max(1, _WORK_PER_CLAIM // work),
            Head.ROWS: 1 if rows is None else nest.sizes[rows],
            Head.ROW_BLOCK: row_block,
            Head.LANES: nest.sizes[lanes],
            Head.LANE_BLOCK: lane_block,
            Head.ROW_STRIDES: 8 * len(Head),
            Head.LOOP_TABLE: 8 * (len(Head) + count),
            Head.OPERAND_TABLE: 8 * (len(Head) + count + len(loops)),
        }
        self.table = array.array("q", [*(head[column] for column in Head), *row_strides, *loops, *records])
        self.address = self.table.buffer_info()[0]
        self.alone = _pack_call(self.address, 0, 0, self.tiles, 1)
        self.native = runtime().launch

    def _packed(self, operand: int) -> bool:
        access = (*self.nest.loads, *self.nest.stores)[operand]
        return is_packed(self.nest, access, self.tiling.lanes, self.tiling.rows, self.tiling.flat)

    def _reserve(self, item: int, every_row: bool) -> tuple[int, int]:
        """Set scratch memory aside for a tile or a row. Return its offset and its row stride."""
        row = self.tiling.lane_block * item
        row = row if self.tiling.flat else _padded(row)
        start = self.scratch
        self.scratch += _padded(row * self.tiling.row_block if every_row else row)
        return start, row if every_row else 0

    def run(self, arguments: bytes, threaded: bool) -> None:
        """Run every tile. ``arguments`` holds the arrays' addresses, then the scalars."""
        if self.useful_threads == 1:
            if not self.native(self.alone + arguments):
                raise MemoryError
            return
        threads = min(self.useful_threads, thread_count()) if threaded else 1
        for first in range(0, self.tiles, self.batch * threads):
            pool = wake(threads - 1) if threads > 1 else 0
            stop = min(self.tiles, first + self.batch * threads)
            if not self.native(_pack_call(self.address, pool, first, stop, threads) + arguments):
                raise MemoryError

    def __str__(self) -> str:
        tiling = self.tiling
        packed = sum(map(self._packed, range(len(self.nest.loads) + len(self.nest.stores))))
        notes = [f"{self.tiles} tile(s) of {tiling.row_block} x {tiling.lane_block}"]
        notes += ["partial reductions"] * tiling.partial + [f"{packed} operand(s) repacked"] * bool(packed)
        return f"pass over {' x '.join(map(str, self.nest.sizes))}: {', '.join(notes)}"


def scalar_offset(arrays: int, slot: int) -> int:
    """Return where a scalar lies in a call with this many arrays."""
    return 8 * (Call.ARRAYS + arrays + slot)
