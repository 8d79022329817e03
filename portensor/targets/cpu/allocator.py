"""The buffer pool's allocator, in native code. NumPy calls it whenever and wherever an array dies.

It keeps freed blocks in a table, oldest first, on top of NumPy's own allocator. It never calls Python and
never waits: a caller that finds the table locked goes straight to NumPy's allocator.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from ...backends.buffer_pool import MAX_BUFFERS, MIN_BYTES
from ...backends.numpy_allocation import Callbacks, context_with, default_callbacks
from ...compiler.llvm.builder import Function, Value, Variable
from .jit import Compiled
from .runtime import call_at, field

# What a block takes beyond its capacity. It covers the header and the alignment, and keeps every request out
# of NumPy's cache of small blocks, which needs the GIL.
_MARGIN, _LINE = 4096, 64


class State(IntEnum):
    """The allocator's words: NumPy's allocator, a lock, the byte limit, and the idle blocks."""

    CONTEXT, MALLOC, FREE, LOCKED, LIMIT, TICK, BYTES, COUNT, BLOCKS = range(9)


class Header(IntEnum):
    """The words before a block: where NumPy's block starts, its bytes, those in use, and when it died."""

    START, CAPACITY, SIZE, TICK = range(-4, 0)


def _set(table: Value, column: int | Value, value: Value | int) -> None:
    (table + column * 8).store(value if isinstance(value, Value) else table.code.constant(value))


@contextmanager
def _if_unlocked(state: Value) -> Iterator[None]:
    code, lock = state.code, state + 8 * State.LOCKED
    with code.when(code.emit(f"atomicrmw xchg {lock}, i64 1 acquire", "int64").equals(0)):
        yield
        code.line(f"store atomic i64 0, {lock} release, align 8")


def _remove(state: Value, place: Value) -> Value:
    """Take a block out of the table."""
    block, count = field(state, place + State.BLOCKS, "ptr"), field(state, State.COUNT) - 1
    with state.code.loop(place, count) as k:
        _set(state, k + State.BLOCKS, field(state, k + (State.BLOCKS + 1)))
    _set(state, State.COUNT, count)
    _set(state, State.BYTES, field(state, State.BYTES) - field(block, Header.CAPACITY))
    return block


def _release(state: Value, block: Value) -> None:
    args = field(block, Header.START), field(block, Header.CAPACITY) + _MARGIN
    call_at(field(state, State.FREE, "ptr"), field(state, State.CONTEXT), *args)


def _evict(state: Value, room: Value, tick: Value) -> None:
    """Release the oldest blocks, until the rest fit in some room, leave a place, and date from a tick."""
    code = state.code
    more = Variable(field(state, State.COUNT) > 0)
    with code.repeat(more):
        full = (field(state, State.BYTES) > room) | field(state, State.COUNT).equals(MAX_BUFFERS)
        more.set(full | (field(field(state, State.BLOCKS, "ptr"), Header.TICK) < tick))
        with code.when(more.get()):
            _release(state, _remove(state, code.constant(0)))
            more.set(field(state, State.COUNT) > 0)


def _trim() -> tuple[Function, None]:
    code = Function("pool_trim", ["ptr", "int64", "int64"])
    with _if_unlocked(code.args[0]):
        _evict(*code.args)
    return code, None


def _malloc() -> tuple[Function, Value]:
    """Take the latest block that wastes at most an eighth, as it is the likeliest to be in the cache."""
    code = Function("pool_malloc", ["ptr", "int64"])
    state, size = code.args
    found, zero = Variable(code.constant(0)), code.constant(0)
    with _if_unlocked(state):
        place = Variable(code.constant(-1))
        with code.loop(0, field(state, State.COUNT)) as k:
            spare = field(field(state, k + State.BLOCKS, "ptr"), Header.CAPACITY) - size
            place.set(code.where((spare >= 0) & (spare <= size >> 3), k, place.get()))
        with code.when(place.get() >= 0):
            found.set(_remove(state, place.get()).convert("ptrtoint", "int64"))
    with code.when(found.get().equals(0) & (size >= 0) & (size < 1 << 62)):
        request = field(state, State.MALLOC, "ptr"), field(state, State.CONTEXT), size + _MARGIN
        start = Variable(call_at(*request))
        with code.when(start.get().equals(0)):
            code.call("pool_trim", [state, zero, zero], "int64")
            start.set(call_at(*request))
        with code.when(start.get().differs(0)):
            found.set((start.get() + (2 * _LINE - 1)) & -_LINE)
            block = found.get().convert("inttoptr", "ptr")
            _set(block, Header.START, start.get())
            _set(block, Header.CAPACITY, size)
    with code.when(found.get().differs(0)):
        _set(found.get().convert("inttoptr", "ptr"), Header.SIZE, size)
    return code, found.get()


def _free() -> tuple[Function, None]:
    code = Function("pool_free", ["ptr", "int64", "int64"])
    state, address, _ = code.args
    with code.when(address.differs(0)):
        block, kept = address.convert("inttoptr", "ptr"), Variable(code.constant(False, "bool"))
        capacity = field(block, Header.CAPACITY)
        room = field(state, State.LIMIT) - capacity
        with code.when((capacity >= MIN_BYTES) & (room >= 0)), _if_unlocked(state):
            _evict(state, room, code.constant(0))
            _set(block, Header.TICK, field(state, State.TICK))
            _set(state, field(state, State.COUNT) + State.BLOCKS, block)
            _set(state, State.COUNT, field(state, State.COUNT) + 1)
            _set(state, State.BYTES, field(state, State.BYTES) + capacity)
            kept.set(True)
        with code.when(~kept.get()):
            _release(state, block)
    return code, None


def _calloc() -> tuple[Function, Value]:
    code = Function("pool_calloc", ["ptr", "int64", "int64"])
    state, count, item = code.args
    size = code.call("llvm.umul.fix.sat.i64", [count, item, code.constant(0, "int32")], "int64")
    address = code.call("pool_malloc", [state, size], "int64")
    with code.when(address.differs(0)):
        args = [code.constant(0, "uint8"), size, code.constant(False, "bool")]
        code.call("llvm.memset.p0.i64", [address.convert("inttoptr", "ptr"), *args])
    return code, address


def _realloc() -> tuple[Function, Value]:
    """Move an array into zeroed memory, so that growing it shows nothing old."""
    code = Function("pool_realloc", ["ptr", "int64", "int64"])
    state, old, size = code.args
    new = code.call("pool_calloc", [state, size, code.constant(1)], "int64")
    with code.when(new.differs(0) & old.differs(0)):
        target, source = (x.convert("inttoptr", "ptr") for x in (new, old))
        count = code.at_most(field(source, Header.SIZE), size)
        code.call("llvm.memcpy.p0.p0.i64", [target, source, count, code.constant(False, "bool")])
        code.call("pool_free", [state, old, size], "int64")
    return code, new


class NativeAllocator:
    """Implements `buffer_pool.Allocator`. Raises ``LookupError`` if NumPy's hook cannot be found."""

    def __init__(self) -> None:
        default = default_callbacks()
        code = Compiled([_trim(), _malloc(), _free(), _calloc(), _realloc()])
        words = ctypes.c_int64 * (State.BLOCKS + MAX_BUFFERS)
        self._state = words(default.context, default.malloc, default.free)
        # Never freed: arrays may die at any point of the interpreter's shutdown.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((code, self._state)))
        # It keeps the GIL, as NumPy does, so it finds the table unlocked, and no fork comes in the middle.
        signature = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
        self._trim = signature(code.addresses["pool_trim"])
        functions = [code.addresses[f"pool_{name}"] for name in Callbacks._fields[1:]]
        self.callbacks = Callbacks(ctypes.addressof(self._state), *functions)
        self.context = context_with("portensor", self.callbacks)

    @property
    def idle_bytes(self) -> int:
        return int(self._state[State.BYTES])

    def trim(self, limit: int, now: int, oldest: int) -> None:
        self._state[State.LIMIT], self._state[State.TICK] = limit, now
        self._trim(self._state, limit, oldest)
