"""A CPU launch: the tables that describe a nest's blocks to the runtime, and the call that runs them."""

import array
import math
import struct
from collections.abc import Sequence

from ...backends.buffer_pool import byte_limit
from ...backends.openmp import OpenMp
from ...base import system
from ...compiler.llvm.costs import cost_of
from ...compiler.loop_nest import Access, Nest
from . import streaming
from .blocking import Blocking, is_packed
from .jit import Compiled
from .kernel import KernelSpec, compile_kernel
from .packing import VECTOR_STEPS, compile_copy
from .pool import thread_count, wake
from .runtime import WORDS_PER_OPERAND, Call, Head, Mode, Operand, runtime

# Work is counted in instructions on one element. This much pays for waking a thread.
_WORK_PER_THREAD = 1 << 18
# The least that a thread claims at once, and the most that it does before Python can notice Ctrl-C.
_WORK_PER_CLAIM, _WORK_PER_CALL = 1 << 16, 1 << 30
_COST_OF_PACKING = 6

_pack_call = struct.Struct(f"{Call.ARRAYS}q").pack


def _padded(size: int) -> int:
    """Round up to an odd number of cache lines, so that rows and buffers do not evict one another."""
    return (-(-size // 64) | 1) * 64


class Grid:
    """The numbered blocks of one launch, described to the runtime by a table."""

    def __init__(self, table: "array.array[int]", blocks: int, work: int, openmp: OpenMp | None) -> None:
        self.table, self.blocks, self.work, self.openmp = table, blocks, work, openmp
        self.useful_threads = max(1, min(blocks, blocks * work // _WORK_PER_THREAD))
        self.batch = max(1, _WORK_PER_CALL // work)
        self.address = table.buffer_info()[0]
        self.alone = _pack_call(self.address, 0, 0, 0, 0, blocks, 1)
        self.entry_point = runtime().launch

    def run(self, arguments: bytes, threaded: bool) -> None:
        """Run every block. ``arguments`` holds the arrays' addresses, then the scalars."""
        if self.useful_threads == 1:
            if not self.entry_point(self.alone + arguments):
                raise MemoryError
            return
        threads = min(self.useful_threads, thread_count(self.openmp)) if threaded else 1
        # OpenMP ends the threads that a smaller team omits, so ask for all of them and let some idle.
        entry, team = (self.openmp.entry(), self.openmp.threads()) if self.openmp and threads > 1 else (0, 0)
        for first in range(0, self.blocks, self.batch * threads):
            pool = wake(threads - 1) if threads > 1 and not entry else 0
            stop = min(self.blocks, first + self.batch * threads)
            if not self.entry_point(
                _pack_call(self.address, pool, entry, team, first, stop, threads) + arguments
            ):
                raise MemoryError


def custom_grid(
    address: int, parts: int, work: int, openmp: OpenMp | None, scratch: int = 0, params: Sequence[int] = ()
) -> Grid:
    """Return a grid that calls the custom kernel at an address once for each number in ``range(parts)``.

    The kernel gets two pointers: one to the call's arguments, and that plus the number. Its thread has
    ``scratch`` bytes of its own, starting 64 bytes after where those pointers are stored. Its second
    argument points at ``params``.
    """
    head = {Head.KERNEL: address, Head.OPERANDS: 2, Head.LOOPS: 1, Head.GRAIN: 1}
    loop = [parts, 0, 0, 0, 1]
    head |= {Head.SCRATCH: 64 + scratch, Head.LOOP_TABLE: 8 * len(Head)}
    head[Head.OPERAND_TABLE] = 8 * (len(Head) + len(loop))
    record = {Operand.ARRAY: -1, Operand.OFFSET: 8 * Call.ARRAYS}
    operands = [record.get(column, 0) for column in Operand] * 2
    head[Head.ROW_STRIDES] = head[Head.OPERAND_TABLE] + 8 * len(operands)
    table = array.array("q", [*(head.get(column, 0) for column in Head), *loop, *operands, *params])
    return Grid(table, parts, max(1, work), openmp)


def _streamed(nest: Nest, blocking: Blocking) -> list[int]:
    """Return the places of the stores that are worth streaming."""
    return [
        place
        for place, x in enumerate(nest.stores)
        if streaming.pays(nest, x, blocking)
        and not is_packed(nest, x, blocking.lanes, blocking.rows, blocking.flat)
    ]


class CpuLaunch(Grid):
    """A nest, ready to run on any arrays with its strides."""

    def __init__(self, nest: Nest, blocking: Blocking, openmp: OpenMp | None) -> None:
        self.nest, self.blocking = nest, blocking
        extents = {blocking.lanes: blocking.lane_block, blocking.rows: blocking.row_block}
        self.block_shape = [extents.get(dim, 1) for dim in range(len(nest.sizes))]
        self.compiled = compile_kernel(self._spec())

        count = len(nest.loads) + len(nest.stores) + len(self.compiled.buffers)
        self.scratch = _padded(8 * WORDS_PER_OPERAND * count)
        #: Keeps the code alive: the table holds only addresses, and a cache may drop it.
        self.copies: list[Compiled] = []
        self.records: list[dict[Operand, int]] = []
        #: For each operand, its step in bytes from one block to the next along each loop.
        self.steps: list[list[int]] = []
        for access in nest.loads:
            self._add_array(access, Mode.PACK)
        for access in nest.stores:
            self._add_array(access, Mode.UNPACK)
        for item, every_row in self.compiled.buffers:
            self.records.append(
                {Operand.ARRAY: -1, Operand.MODE: Mode.SCRATCH} | self._reserve(item, every_row)
            )
            self.steps.append([0] * len(self.block_shape))

        self.counts = [-(-size // block) for size, block in zip(nest.sizes, self.block_shape, strict=True)]
        self.blocks = math.prod(self.counts)
        self.packed = sum(Operand.COPY in record for record in self.records)
        cost = sum(cost_of(expr.op, expr.dtype) for expr in nest.exprs) + _COST_OF_PACKING * self.packed
        widest = max(x.item for x in (*nest.loads, *nest.stores) if x.array >= 0)
        work = max(1, math.prod(nest.sizes) * (cost + len(nest.stores)) * widest // 4 // self.blocks)
        super().__init__(self._table(grain=max(1, _WORK_PER_CLAIM // work)), self.blocks, work, openmp)

    def _is_packed(self, access: Access) -> bool:
        return is_packed(self.nest, access, self.blocking.lanes, self.blocking.rows, self.blocking.flat)

    def _spec(self) -> KernelSpec:
        nest, lanes, reduced_dim = self.nest, self.blocking.lanes, self.blocking.reduced_dim
        along_lanes = reduced_dim in (None, lanes)
        loads = []
        for access in nest.loads:
            moves = access.strides[lanes] != 0 or self._is_packed(access)
            loads.append((moves, moves if along_lanes else access.strides[reduced_dim or 0] != 0))
        varying = [
            reduced_dim is None or (not self.blocking.partial and x.strides[reduced_dim] != 0)
            for x in nest.stores
        ]
        stores = tuple(zip(nest.results, varying, strict=True))
        streamed = tuple([place for place in _streamed(nest, self.blocking) if varying[place]])
        return KernelSpec(nest.exprs, "lanes" if along_lanes else "rows", tuple(loads), stores, streamed)

    def _add_array(self, access: Access, mode: Mode) -> None:
        blocking, item = self.blocking, access.item
        steps = [stride * block for stride, block in zip(access.strides, self.block_shape, strict=True)]
        strides: dict[int | None, int] = {None: 0, **dict(enumerate(access.strides))}
        if mode is Mode.UNPACK and blocking.partial and blocking.reduced_dim is not None:
            steps[blocking.reduced_dim], strides[blocking.reduced_dim] = strides[blocking.reduced_dim], 0
        row_stride, lane_stride = strides[blocking.rows], strides[blocking.lanes]
        record = {
            Operand.ARRAY: access.array,
            Operand.OFFSET: access.offset + 8 * Call.ARRAYS * (access.array < 0),
            Operand.ITEM: item,
            Operand.ROW_STRIDE: row_stride,
            Operand.LANE_STRIDE: lane_stride,
            Operand.BLOCK_STRIDE: row_stride,
        }
        if (lane_stride or blocking.flat) and self._is_packed(access):
            every_row = blocking.flat or row_stride != 0
            # A transposition reads along whichever side is contiguous. Otherwise the longer side is inside.
            transposes = row_stride == item and min(blocking.row_block, blocking.lane_block) >= 4
            rows_inside = (
                mode is Mode.PACK if transposes else every_row and blocking.row_block > blocking.lane_block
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
        """Set scratch memory aside for a whole block, or for one row."""
        row = self.blocking.lane_block * item
        row = row if self.blocking.flat else _padded(row)
        start = self.scratch
        self.scratch += _padded(row * self.blocking.row_block if every_row else row)
        return {Operand.BUFFER: start, Operand.BLOCK_STRIDE: row if every_row else 0}

    def _table(self, grain: int) -> "array.array[int]":
        blocking, sizes, count = self.blocking, self.nest.sizes, len(self.records)
        # Blocks that are near in memory are near in number.
        order = [dim for dim, blocks in enumerate(self.counts) if blocks > 1]
        order.sort(key=lambda dim: sum(abs(steps[dim]) for steps in self.steps))
        loops = []
        for dim in order:
            loops.append(self.counts[dim])
            loops += [self.block_shape[dim] if dim == each else 0 for each in (blocking.rows, blocking.lanes)]
            loops += [steps[dim] for steps in self.steps]
        head = {
            Head.KERNEL: self.compiled.code.addresses["kernel"],
            Head.OPERANDS: count,
            Head.LOOPS: len(order),
            Head.SCRATCH: self.scratch,
            Head.FLAT: blocking.flat,
            Head.GRAIN: grain,
            Head.ROWS: 1 if blocking.rows is None else sizes[blocking.rows],
            Head.ROW_BLOCK: blocking.row_block,
            Head.LANES: sizes[blocking.lanes],
            Head.LANE_BLOCK: blocking.lane_block,
            Head.ROW_STRIDES: 8 * len(Head),
            Head.LOOP_TABLE: 8 * (len(Head) + count + 1),
            Head.OPERAND_TABLE: 8 * (len(Head) + count + 1 + len(loops)),
        }
        row_strides = [record[Operand.BLOCK_STRIDE] for record in self.records]
        columns = list(Operand)
        operands = [record.get(column, 0) for record in self.records for column in columns]
        return array.array("q", [*(head[column] for column in Head), *row_strides, 0, *loops, *operands])

    def __str__(self) -> str:
        blocking = self.blocking
        notes = [f"{self.blocks} tile(s) of {blocking.row_block} x {blocking.lane_block}"]
        if blocking.partial:
            notes.append("partial reductions")
        if self.packed:
            notes.append(f"{self.packed} operand(s) repacked")
        return f"pass over {' x '.join(map(str, self.nest.sizes))}: {', '.join(notes)}"


class StreamingLaunch(CpuLaunch):
    """A launch that streams its stores, except to fresh pages, which are in the cache from being zeroed."""

    def __init__(self, nest: Nest, blocking: Blocking, openmp: OpenMp | None) -> None:
        super().__init__(nest, blocking, openmp)
        store, flag = nest.stores[_streamed(nest, blocking)[0]], len(Head) + len(self.records)
        self.array = store.array
        self.middle = store.offset + sum(s * (n // 2) for s, n in zip(store.strides, nest.sizes, strict=True))
        self.grids = [Grid(self.table[:], self.blocks, self.work, openmp) for _ in range(2)]
        self.grids[True].table[flag] = 1
        # The walker cannot ask about pages. Its results are seldom fresh if the pool can keep them.
        self.table[flag] = store.volume(nest.sizes) * store.item <= byte_limit()

    def run(self, arguments: bytes, threaded: bool) -> None:
        (address,) = struct.unpack_from("Q", arguments, 8 * self.array)
        self.grids[system.is_resident(address + self.middle)].run(arguments, threaded)


def lower(nest: Nest, blocking: Blocking, openmp: OpenMp | None) -> CpuLaunch:
    """Return the launch of a nest."""
    return (StreamingLaunch if _streamed(nest, blocking) else CpuLaunch)(nest, blocking, openmp)
