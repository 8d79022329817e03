"""The walker, which runs a table of rows in one native call, and the descriptors that its rows point at.

A row is the address of a descriptor, a length, and a word for each operand. It calls
``routine(pointers, parameters, rows, lanes)``, which is the signature of every kernel. The routine returns
0 to go on, a `Status`, or how many bytes to jump.
"""

from __future__ import annotations

import array
import ctypes
import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cache, lru_cache
from typing import Any, NamedTuple

from ...compiler.kernel import Expr
from ...compiler.llvm.builder import Function, Value, Variable
from ...compiler.llvm.expressions import emit, from_memory, in_memory, to_memory
from .gemm_blocking import GemmLaunch
from .jit import Compiled
from .launch import CpuLaunch
from .runtime import WORDS_PER_OPERAND, Call, Head, Pool, call_at, field, observe, runtime

#: An operand's word is the number of a base address, shifted by this much, plus an offset from that.
SLOT_SHIFT = 48
# The walker returns after this much work, and counts at least this much for a row.
_WORK_PER_CALL, _WORK_PER_ROW = 1 << 30, 1 << 8
# Work that pays for a thread which is already polling.
_WORK_PER_THREAD = 1 << 17
_MAX_OPERANDS = 4096

ROUTINE_ARGUMENTS = ["ptr", "ptr", "int64", "int64"]


class Frame(IntEnum):
    """The head of a call's memory, which says who may help. The base addresses follow."""

    POOL, OPENMP, TEAM, THREADS = range(4)


class Status(IntEnum):
    """Why the walker returns. It adds this to the address of the next row, but gives 0 at the end."""

    STOP, NO_MEMORY, END = range(1, 4)


class Field(IntEnum):
    """A descriptor's words. The routine's parameters follow."""

    ROUTINE, OPERANDS, ROWS, WORK, PARAMETERS = range(5)


class Grid(IntEnum):
    """The parameters of a launch that goes through the runtime."""

    TABLE, BLOCKS, THREADS, SCRATCH = range(4)


class Descriptor:
    """What the rows that call one routine have in common. It keeps alive all that its words point at."""

    #: How many threads it can use, and the bytes of scratch memory that its last operand must have.
    threads = 1
    scratch = 0
    #: Whether a row's length is a distance to jump.
    jumps = False

    def __init__(
        self, routine: int, operands: int, rows: int, work: int, params: Sequence[int], *owners: Any
    ) -> None:
        if operands > _MAX_OPERANDS:
            raise RuntimeError(f"a kernel has {operands} operands")
        self.words = array.array("q", [routine, operands, rows, max(work, _WORK_PER_ROW), *params])
        self.address, self.owners = self.words.buffer_info()[0], owners


def _walk() -> tuple[Function, Value]:
    """``walk(row, frame)`` runs rows. A routine's pointers come just after the head of a runtime's call."""
    code = Function("walk", ["ptr", "ptr"])
    start, frame = code.args
    call = code.allocate(f"[{8 + Call.ARRAYS + _MAX_OPERANDS} x i64]") + 8
    (call + -8).store(frame)
    pointers, bases = call + 8 * Call.ARRAYS, frame + 8 * len(Frame)
    row, status = Variable(start), Variable(code.constant(0))
    budget, going = Variable(code.constant(_WORK_PER_CALL)), Variable(code.constant(True, "bool"))
    with code.repeat(going):
        here = row.get()
        descriptor = here.load("ptr")
        count = field(descriptor, Field.OPERANDS)
        with code.loop(0, count) as k:
            word = field(here, k + 2, "uint64")
            base = field(bases, (word >> SLOT_SHIFT).view("int64"), "ptr")
            (pointers + k * 8).store(base + (word & (1 << SLOT_SHIFT) - 1))
        extents = field(descriptor, Field.ROWS), field(here, 1)
        result = call_at(
            field(descriptor, Field.ROUTINE, "ptr"), pointers, descriptor + 8 * Field.PARAMETERS, *extents
        )
        row.set(here + (count + 2) * 8)
        with code.when(result.differs(0)):  # a branch, so that the next row need not wait for the result
            row.set(row.get() + (result & -8))
            status.set(result & 7)
            budget.set(code.where((result & 7).differs(0), 0, budget.get()))
        budget.set(budget.get() - field(descriptor, Field.WORK))
        going.set(budget.get() > 0)
    address = row.get().convert("ptrtoint", "int64")
    return code, code.where(status.get().equals(Status.END), 0, address + status.get())


def _frame_of(pointers: Value) -> Value:
    return field(pointers, -Call.ARRAYS - 1, "ptr")


def _run_grid() -> tuple[Function, Value]:
    """Run a launch's blocks here, with the row's own scratch memory, or else share them among threads."""
    code = Function("grid", ROUTINE_ARGUMENTS)
    pointers, params = code.args[:2]
    call, frame, table = pointers + -8 * Call.ARRAYS, _frame_of(pointers), field(params, Grid.TABLE, "ptr")
    threads = code.at_most(field(params, Grid.THREADS), field(frame, Frame.THREADS))
    entries = {
        name: code.constant(address).convert("inttoptr", "ptr")
        for name, address in runtime().code.addresses.items()
    }
    status = Variable(code.constant(0))
    (call + 8 * Call.LAUNCH).store(table)
    with code.when(threads <= 1):
        scratch = field(pointers, field(params, Grid.SCRATCH), "ptr")
        with code.loop(0, field(table, Head.OPERANDS) * WORDS_PER_OPERAND) as k:
            (scratch + k * 8).store(code.constant(0))
        with code.loop(0, field(params, Grid.BLOCKS)) as number:
            call_at(entries["run_block"], call, scratch, number)
    with code.when(threads > 1):
        for name in ("POOL", "OPENMP", "TEAM"):
            (call + 8 * Call[name]).store(field(frame, Frame[name]))
        for column, value in (
            (Call.FIRST, code.constant(0)),
            (Call.STOP, field(params, Grid.BLOCKS)),
            (Call.THREADS, threads),
        ):
            (call + 8 * column).store(value)
        status.set(code.where(call_at(entries["launch"], call).equals(0), code.constant(Status.NO_MEMORY), 0))
    return code, status.get()


def _routine(name: str, body: Callable[..., Value]) -> tuple[Function, Value]:
    code = Function(name, ROUTINE_ARGUMENTS)
    pointers, params, _, lanes = code.args
    return code, body(code, pointers, params, lanes)


def _wake(code: Function, pointers: Value, params: Value, lanes: Value) -> Value:
    """Stop if a worker that the next row could use has gone to sleep, as only Python can wake it."""
    frame, status = _frame_of(pointers), Variable(code.constant(0))
    with code.when(field(frame, Frame.POOL).differs(0)):
        wanted = code.at_most(params.load(), field(frame, Frame.THREADS)) - 1
        asleep = observe(field(frame, Frame.POOL, "ptr") + 8 * Pool.AWAKE) < wanted
        status.set(code.where(asleep, code.constant(Status.STOP), 0))
    return status.get()


def _count(code: Function, pointers: Value, params: Value, lanes: Value) -> Value:
    counter = pointers.load("ptr")
    counter.store(now := counter.load() + params.load())
    return code.where(now.differs(field(params, 1)), lanes, 0)


def _is_false(pointers: Value) -> Value:
    return pointers.load("ptr").load("uint8").equals(0)


_CONTROL: dict[str, Callable[..., Value]] = {
    "count": _count,
    "end": lambda code, pointers, params, lanes: code.constant(Status.END),
    "jump": lambda code, pointers, params, lanes: lanes,
    "require": lambda code, pointers, params, lanes: code.where(
        _is_false(pointers), code.constant(Status.STOP), 0
    ),
    "stop": lambda code, pointers, params, lanes: code.constant(Status.STOP),
    "unless": lambda code, pointers, params, lanes: code.where(_is_false(pointers), lanes, 0),
    "wake": _wake,
}


class Walker(NamedTuple):
    """The compiled walker, which releases the GIL."""

    code: Compiled
    walk: Callable[[int, int], int]


@cache
def walker() -> Walker:
    """Compile the walker."""
    code = Compiled(
        [_walk(), _run_grid(), *[_routine(f"row_{name}", body) for name, body in _CONTROL.items()]]
    )
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(code))  # Two threads may compile it at once, and use either.
    return Walker(
        code, ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)(code.addresses["walk"])
    )


@lru_cache(maxsize=256)
def describe(name: str, operands: int, *params: int) -> Descriptor:
    """Describe one of the walker's own routines."""
    descriptor = Descriptor(walker().code.addresses[f"row_{name}"], operands, 0, 0, params)
    descriptor.jumps = name in ("count", "jump", "unless")
    return descriptor


def describe_wake(threads: int) -> Descriptor:
    """Describe the row that comes before one that uses threads."""
    return describe("wake", 0, threads)


@lru_cache(maxsize=1024)
def describe_routine(code: Compiled, operands: int, params: tuple[int, ...], work: int) -> Descriptor:
    """Describe a function named ``routine``."""
    return Descriptor(code.addresses["routine"], operands, 0, work, params, code)


@lru_cache(maxsize=1024)
def describe_scalar_kernel(exprs: tuple[Expr, ...], results: tuple[int, ...]) -> Descriptor:
    """Describe a kernel that has no loops."""
    code = Function("routine", ROUTINE_ARGUMENTS)
    values: list[Value] = []
    for op, dtype, args in exprs:
        if op == "load":
            values.append(from_memory(field(code.args[0], args[0], "ptr").load(in_memory(dtype)), dtype))
        else:
            values.append(emit(op, dtype, [values[arg] for arg in args]))
    loads = 1 + max(expr.args[0] for expr in exprs if expr.op == "load")
    for place, index in enumerate(results, loads):
        field(code.args[0], place, "ptr").store(to_memory(values[index]))
    return describe_routine(Compiled([(code, None)]), loads + len(results), (), 0)


def _describe_grid(table: array.array[int], blocks: int, work: int, arrays: int, *owners: Any) -> Descriptor:
    threads = max(1, min(blocks, work // _WORK_PER_THREAD))
    params = (table.buffer_info()[0], blocks, threads, arrays)
    descriptor = Descriptor(walker().code.addresses["grid"], arrays + 1, 0, work, params, table, *owners)
    descriptor.threads, descriptor.scratch = threads, table[Head.SCRATCH]
    return descriptor


@lru_cache(maxsize=1024)
def _describe_direct(launch: CpuLaunch) -> tuple[Descriptor, int, list[tuple[int, int]]]:
    table, accesses = launch.table, (*launch.nest.loads, *launch.nest.stores)
    rows, lanes = table[Head.ROWS], table[Head.LANES]
    rows, lanes = (1, rows * lanes) if table[Head.FLAT] else (rows, lanes)
    strides = table[len(Head) : len(Head) + len(accesses) + 1]  # and whether to stream
    descriptor = Descriptor(
        table[Head.KERNEL], len(accesses), rows, launch.work * launch.blocks, strides, launch
    )
    return descriptor, lanes, [(x.array, x.offset) for x in accesses]


def describe_launch(
    launch: CpuLaunch | GemmLaunch, arrays: int, length: int | None
) -> tuple[Descriptor, int, list[tuple[int, int]]]:
    """Return a launch's descriptor, its row's length, and the array and the offset of each operand.

    A launch of one loop can be given any smaller ``length``.
    """
    table, blocks, work = launch.table, launch.blocks, launch.work * launch.blocks
    everything = [(place, 0) for place in range(arrays)]
    if isinstance(launch, GemmLaunch):
        return _describe_grid(table, blocks, work, arrays, launch), 0, everything
    if length is not None:
        blocks, work = -(-length // launch.blocking.lane_block), work * length // table[Head.LANES]
    simple = not (launch.packed or launch.compiled.buffers or launch.blocking.partial)
    one_block = math.prod(launch.nest.sizes) == table[Head.ROWS] * table[Head.LANES]
    if simple and one_block and min(blocks, work // _WORK_PER_THREAD) <= 1:
        descriptor, lanes, operands = _describe_direct(launch)
        return descriptor, length or lanes, operands
    if length is not None:
        table = table[:]
        table[Head.LANES] = length
    return _describe_grid(table, blocks, work, arrays, launch), 0, everything
