"""The CPU runtime, compiled once: it distributes blocks to threads and packs strided operands.

A launch is described by tables of int64, whose columns are the enumerations below.
"""

import ctypes
from collections.abc import Callable
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from ...compiler.llvm.builder import Function, Value, Variable
from .jit import Compiled

MAX_THREADS = 64
# How often an idle worker yields the processor before it goes to sleep: for some hundreds of microseconds.
_PATIENCE = 600


class Call(IntEnum):
    """One call: the launch, our pool or OpenMP's entry and team size, the range of blocks and the threads.

    The arrays' addresses follow.
    """

    LAUNCH, POOL, OPENMP, TEAM, FIRST, STOP, THREADS, ARRAYS = range(8)


class Head(IntEnum):
    """The head of a launch. The last three are the byte offsets of its tables."""

    KERNEL, OPERANDS, LOOPS, SCRATCH, FLAT, GRAIN, ROWS, ROW_BLOCK, LANES, LANE_BLOCK = range(10)
    ROW_STRIDES, LOOP_TABLE, OPERAND_TABLE = range(10, 13)


class Loop(IntEnum):
    """One loop over blocks: its length, the rows and lanes that a step uses up, and each operand's step."""

    COUNT, ROWS, LANES, STEPS = range(4)


class Operand(IntEnum):
    """One operand. ARRAY is its place in the call, or -1 for the call itself, which ends in the scalars."""

    ARRAY, OFFSET, MODE, ITEM, ROW_STRIDE, LANE_STRIDE, BLOCK_STRIDE, BUFFER, COPY, ROWS_INSIDE = range(10)


class Mode(IntEnum):
    """How a block reaches an operand."""

    DIRECT, PACK, UNPACK, SCRATCH = range(4)


class Pool(IntEnum):
    """What the threads share. JOB is the address of the job on offer, or 0. AWAKE counts pollers."""

    TAKEN, JOB, GENERATION, HELPERS, AWAKE = range(5)


#: Each operand has this many words of bookkeeping at the start of a thread's scratch memory.
WORDS_PER_OPERAND = 3


def field(table: Value, column: int | Value, dtype: str = "int64") -> Value:
    """Read one word of a table."""
    return (table + column * 8).load(dtype)


def _atomic(action: str, word: Value, amount: Value | int) -> Value:
    amount = amount if isinstance(amount, Value) else word.code.constant(amount)
    return word.code.emit(f"atomicrmw {action} {word}, {amount} seq_cst", "int64")


def observe(word: Value) -> Value:
    """Read a word that other threads write."""
    return word.code.emit(f"load atomic i64, {word} seq_cst, align 8", "int64")


def call_at(function: Value, *args: Value) -> Value:
    """Call the function at an address."""
    return function.code.emit(f"call i64 {function.ref}({', '.join(map(str, args))})", "int64")


def _run_block() -> Function:
    """``run_block(call, scratch, number)`` finds a block's operands, packs them, computes and unpacks."""
    code = Function("run_block", ["ptr", "ptr", "int64"])
    call, scratch, number = code.args
    launch = field(call, Call.LAUNCH, "ptr")
    count = field(launch, Head.OPERANDS)
    given, found, packed = (scratch + count * (8 * k) for k in range(WORDS_PER_OPERAND))

    def operand(k: Value) -> Value:
        return launch + field(launch, Head.OPERAND_TABLE) + k * (8 * len(Operand))

    with code.loop(0, count) as k:
        array = field(operand(k), Operand.ARRAY)
        base = code.where(array < 0, call, field(call, array + Call.ARRAYS, "ptr"))
        (found + k * 8).store(base + field(operand(k), Operand.OFFSET))
    rest, rows_left, lanes_left = map(Variable, (number, field(launch, Head.ROWS), field(launch, Head.LANES)))
    with code.loop(0, field(launch, Head.LOOPS)) as depth:
        loop = launch + field(launch, Head.LOOP_TABLE) + depth * (count + Loop.STEPS) * 8
        index = rest.get() % field(loop, Loop.COUNT)
        rest.set(rest.get() / field(loop, Loop.COUNT))
        rows_left.set(rows_left.get() - index * field(loop, Loop.ROWS))
        lanes_left.set(lanes_left.get() - index * field(loop, Loop.LANES))
        with code.loop(0, count) as k:
            (found + k * 8).store(field(found, k, "ptr") + index * field(loop, k + Loop.STEPS))
    rows = code.at_most(rows_left.get(), field(launch, Head.ROW_BLOCK))
    lanes = code.at_most(lanes_left.get(), field(launch, Head.LANE_BLOCK))

    def move(k: Value, inwards: bool) -> None:
        record = operand(k)
        item, pitch = field(record, Operand.ITEM), field(record, Operand.BLOCK_STRIDE)
        swap = field(record, Operand.ROWS_INSIDE).differs(0)

        def oriented(along_rows: Value, along_lanes: Value) -> list[Value]:
            return [code.where(swap, along_lanes, along_rows), code.where(swap, along_rows, along_lanes)]

        strides = field(record, Operand.ROW_STRIDE), field(record, Operand.LANE_STRIDE)
        array = [field(found, k, "ptr"), *oriented(*strides)]
        buffer = [field(given, k, "ptr"), *oriented(pitch, item)]
        extent = oriented(code.where(pitch.equals(0), 1, rows), lanes)
        call_at(field(record, Operand.COPY, "ptr"), *(buffer + array if inwards else array + buffer), *extent)

    whole = rows.equals(field(launch, Head.ROW_BLOCK)) & lanes.equals(field(launch, Head.LANE_BLOCK))
    with code.loop(0, count) as k:
        mode, place = field(operand(k), Operand.MODE), field(found, k, "ptr")
        (given + k * 8).store(
            code.where(mode.equals(Mode.DIRECT), place, scratch + field(operand(k), Operand.BUFFER))
        )
        # A broadcast operand is often the same block as last time.
        with code.when(mode.equals(Mode.PACK) & field(found, k).differs(field(packed, k))):
            move(k, inwards=True)
            (packed + k * 8).store(code.where(whole, field(found, k), 0))
    flat = field(launch, Head.FLAT).differs(0)
    shape = code.where(flat, 1, rows), code.where(flat, rows * lanes, lanes)
    call_at(field(launch, Head.KERNEL, "ptr"), given, launch + field(launch, Head.ROW_STRIDES), *shape)
    with code.loop(0, count) as k, code.when(field(operand(k), Operand.MODE).equals(Mode.UNPACK)):
        move(k, inwards=False)
    return code


def _share_start(call: Value, share: Value) -> Value:
    first = field(call, Call.FIRST)
    return first + (field(call, Call.STOP) - first) * share / field(call, Call.THREADS)


def _work() -> tuple[Function, Value]:
    """``work(job, thread)`` runs blocks until none are left. It returns 0 if it cannot allocate scratch.

    A job is a call's address, then one counter for each thread's share, a cache line apart. A thread starts
    on its own share, so that threads seldom fault on the same page, and then steals work from the others.
    """
    code = Function("work", ["ptr", "int64"])
    job, thread = code.args
    call = job.load("ptr")
    launch, threads = field(call, Call.LAUNCH, "ptr"), field(call, Call.THREADS)
    count, grain = field(launch, Head.OPERANDS), field(launch, Head.GRAIN)
    memory = code.call("portensor_malloc", [field(launch, Head.SCRATCH) + 64], "ptr")
    address = memory.convert("ptrtoint", "int64")
    with code.when(address.differs(0)):
        scratch = memory + (-address & 63)
        with code.loop(0, count * WORDS_PER_OPERAND) as k:
            (scratch + k * 8).store(code.constant(0))
        with code.loop(thread, thread + threads) as turn:
            share = turn % threads
            stop, more = _share_start(call, share + 1), Variable(code.constant(True, "bool"))
            with code.repeat(more):
                first = _atomic("add", job + (share + 1) * 64, grain)
                with code.loop(first, code.at_most(first + grain, stop)) as number:
                    code.call("run_block", [call, scratch, number], "int64")
                more.set(first + grain < stop)
        code.call("portensor_free", [memory])
    return code, address


def _member() -> Function:
    """``member(job)`` is one thread of an OpenMP team. The job's next word notes success.

    A thread takes the share that has its number, as in the library's own loops. It then meets the same data
    on each call, which matters where cores do not share a cache.
    """
    code = Function("member", ["ptr"])
    (job,) = code.args
    number = (field(job.load("ptr"), Call.OPENMP, "ptr") + 8).load("ptr")
    thread = code.emit(f"call i32 {number.ref}()", "int32").convert("sext", "int64")
    with code.when(thread < field(job.load("ptr"), Call.THREADS)):
        _atomic("or", job + 8, code.call("work", [job, thread], "int64"))
    return code


def _launch() -> tuple[Function, Value]:
    """``launch(call)`` offers a job to the pool, works on it, and waits until no helper is inside it.

    All of that is one native call, so no Python exception can free memory that a helper still uses.
    """
    code = Function("launch", ["ptr"])
    (call,) = code.args
    pool, threads = field(call, Call.POOL, "ptr"), field(call, Call.THREADS)
    job = code.allocate(f"[{8 * (MAX_THREADS + 1)} x i64]")
    job.store(call)
    with code.loop(0, threads) as share:
        (job + (share + 1) * 64).store(_share_start(call, share))
    team, offered = field(call, Call.OPENMP), Variable(code.constant(False, "bool"))
    (job + 8).store(code.constant(0))
    with code.when(team.differs(0)):
        entry = team.convert("inttoptr", "ptr").load("ptr")
        count = field(call, Call.TEAM).convert("trunc", "int32")
        code.emit(f"call i64 {entry.ref}(ptr @member, {job}, {count}, i32 0)", "int64")
    # A caller that finds the pool taken works alone.
    with (
        code.when(field(call, Call.POOL).differs(0)),
        code.when(_atomic("xchg", pool + 8 * Pool.TAKEN, 1).equals(0)),
    ):
        offered.set(True)
        _atomic("xchg", pool + 8 * Pool.JOB, job.convert("ptrtoint", "int64"))
        _atomic("add", pool + 8 * Pool.GENERATION, 1)
    with code.when(team.equals(0)):
        (job + 8).store(code.call("work", [job, code.constant(0)], "int64"))
    with code.when(offered.get()):
        _atomic("xchg", pool + 8 * Pool.JOB, 0)
        waiting = Variable(observe(pool + 8 * Pool.HELPERS) > 0)
        with code.repeat(waiting):
            code.call("portensor_yield", [], "int32")
            waiting.set(observe(pool + 8 * Pool.HELPERS) > 0)
        _atomic("xchg", pool + 8 * Pool.TAKEN, 0)
    return code, (job + 8).load()


def _serve() -> Function:
    """``serve(pool, thread)`` helps with each job that is offered, until none has been for a while."""
    code = Function("serve", ["ptr", "int64"])
    pool, thread = code.args
    seen, idle = Variable(code.constant(-1)), Variable(code.constant(0))
    patient = Variable(code.constant(True, "bool"))
    _atomic("add", pool + 8 * Pool.AWAKE, 1)
    with code.repeat(patient):
        generation = observe(pool + 8 * Pool.GENERATION)
        with code.when(generation.differs(seen.get())):
            seen.set(generation)
            _atomic("add", pool + 8 * Pool.HELPERS, 1)  # before looking, so that the job cannot end unseen
            address = observe(pool + 8 * Pool.JOB)
            with code.when(address.differs(0)):
                job = address.convert("inttoptr", "ptr")
                with code.when(thread < field(job.load("ptr"), Call.THREADS)):
                    code.call("work", [job, thread], "int64")
                    idle.set(0)
            _atomic("sub", pool + 8 * Pool.HELPERS, 1)
        code.call("portensor_yield", [], "int32")
        idle.set(idle.get() + 1)
        patient.set(idle.get() < _PATIENCE)
    _atomic("sub", pool + 8 * Pool.AWAKE, 1)
    return code


class Runtime(NamedTuple):
    """The compiled entry points. Both release the GIL."""

    code: Compiled
    launch: Callable[[bytes], int]
    serve: Callable[[int, int], int]


@cache
def runtime() -> Runtime:
    """Compile the runtime."""
    code = Compiled([(_run_block(), None), _work(), (_member(), None), _launch(), (_serve(), None)])
    # Never freed: workers may be inside it while the interpreter shuts down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(code))
    launch = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(code.addresses["launch"])
    serve = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)(code.addresses["serve"])
    return Runtime(code, launch, serve)
