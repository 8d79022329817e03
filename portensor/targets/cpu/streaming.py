"""Streaming (non-temporal) stores, which write a cache line without first reading it from memory."""

from collections.abc import Sequence

from ...base import system
from ...base.dtypes import BITS
from ...compiler.llvm.builder import Function, Value, type_of
from ...compiler.loop_nest import Access, Nest
from .blocking import Blocking

# The alignment that the narrowest such store needs, and that NumPy's arrays have. Wider ones are no faster.
_ALIGN = 16
# The most lanes in a kernel's vector, and the elements in a run so long that its ends do not matter.
_VECTOR, _LONG = 64, 1 << 13


def least_bytes() -> int:
    """Return the size that a result must exceed. A smaller one may still be in the cache when it is read."""
    return max(system.cache_bytes(), 1 << 24)


def pays(nest: Nest, store: Access, blocking: Blocking) -> bool:
    """Whether to stream a result that is contiguous along the lanes.

    A line that is only partly streamed costs as much as hundreds of whole ones, so the stores must come in
    long runs, which no masked tail of a row breaks.
    """
    if not system.STREAMS or store.volume(nest.sizes) * store.item <= least_bytes():
        return False
    width, rows = blocking.lane_block, blocking.rows
    if rows is not None and blocking.reduced_dim == rows:
        return False
    joined = rows is not None and store.strides[rows] == width * store.item
    seamless = joined and (blocking.flat or width % _VECTOR == 0)
    return width * (blocking.row_block if seamless else 1) >= _LONG


def is_wanted(allowed: Value, result: Value, operands: Sequence[Value]) -> Value:
    """Whether to stream in this call. An update in place has its lines in the cache already."""
    wanted, address = allowed.differs(0), result.convert("ptrtoint", "int64")
    for operand in operands:
        wanted &= operand.convert("ptrtoint", "int64").differs(address)
    return wanted


def store(address: Value, vector: Value, wanted: Value) -> None:
    """Store a vector, past the cache if that is ``wanted`` and it is aligned."""
    code = address.code
    if vector.lanes * BITS[vector.dtype] // 8 % _ALIGN:
        address.store(vector)
        return
    streams = wanted & (address.convert("ptrtoint", "int64") & _ALIGN - 1).equals(0)
    with code.when(streams):
        # As another type, or LLVM would merge the two stores into an ordinary one.
        dtype = "int32" if BITS[vector.dtype] == 64 else "int64"
        lanes = vector.lanes * BITS[vector.dtype] // BITS[dtype]
        bits = code.emit(f"bitcast {vector} to {type_of(dtype, lanes)}", dtype, lanes)
        code.line(f"store {bits}, {address}, align {_ALIGN}, !nontemporal !{{i32 1}}")
    with code.when(~streams):
        address.store(vector)


def fence(code: Function) -> None:
    """Order the streamed stores before whatever tells another thread that they are done."""
    code.call("llvm.x86.sse.sfence", [])
