"""Runs the GPU's kernels on the CPU, so that their logic is tested without a GPU.

The IR is the one that becomes PTX. Each thread of a block is a coroutine: a shuffle hands over to the next
thread of its warp, and a barrier to the next of its block. So a warp runs ahead as far as it may, and a
missing barrier shows. Every access is checked for its alignment, and against the arrays of the launch.
"""

import ctypes
import re
import sys
import threading
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from portensor.backends import MemoryBackend, Shape
from portensor.backends.gpu import Gpu
from portensor.compiler.into_out import extent
from portensor.targets.cpu.jit import Compiled
from portensor.targets.cuda.kernel import Spec, kernel_text

#: Whether this system lays a coroutine's context out as `_HARNESS` expects.
AVAILABLE = sys.platform == "linux"
# The bytes of one thread: its context, and then its stack.
_CONTEXT, _ROOM = 1 << 13, 1 << 16
_memory, _lock = np.empty(513 * _ROOM, np.uint8), threading.Lock()

_HARNESS = """
@thread = internal global i32 0
@block = internal global i32 0
@memory = internal global ptr null
@parameters = internal global ptr null
@ranges = internal global ptr null
@faults = internal global i64 0
@offered = internal global [1024 x i32] zeroinitializer
@turns = internal global [512 x i32] zeroinitializer
@nowhere = internal global [64 x i8] zeroinitializer, align 64
declare i32 @getcontext(ptr)
declare void @makecontext(ptr, ptr, i32, ...)
declare i32 @swapcontext(ptr, ptr)
declare ptr @memset(ptr, i32, i64)

define i32 @emulated.read.ptx.sreg.tid.x() {
  %number = load i32, ptr @thread
  ret i32 %number
}
define i32 @emulated.read.ptx.sreg.ctaid.x() {
  %number = load i32, ptr @block
  ret i32 %number
}
define ptr @context(i32 %thread) {
  %memory = load ptr, ptr @memory
  %context = getelementptr [$ROOM x i8], ptr %memory, i32 %thread
  ret ptr %context
}
; Hands over to the next thread of a group whose size is a power of two.
define void @hand_over(i32 %last) {
  %me = load i32, ptr @thread
  %after = add i32 %me, 1
  %changed = xor i32 %me, %after
  %within = and i32 %changed, %last
  %next = xor i32 %me, %within
  store i32 %next, ptr @thread
  %from = call ptr @context(i32 %me)
  %to = call ptr @context(i32 %next)
  call i32 @swapcontext(ptr %from, ptr %to)
  ret void
}
define void @emulated.barrier0() {
  %last = sub i32 $THREADS, 1
  call void @hand_over(i32 %last)
  ret void
}
; Shuffles use two tables in turn, as a thread offers its next word before the others have read this one.
define i32 @emulated.shfl.sync.bfly.i32(i32 %mask, i32 %word, i32 %distance, i32 %last) {
  %me = load i32, ptr @thread
  %turn = getelementptr i32, ptr @turns, i32 %me
  %before = load i32, ptr %turn
  %table = xor i32 %before, 512
  store i32 %table, ptr %turn
  %own = or i32 %table, %me
  %mine = getelementptr i32, ptr @offered, i32 %own
  store i32 %word, ptr %mine
  call void @hand_over(i32 %last)
  %other = xor i32 %own, %distance
  %theirs = getelementptr i32, ptr @offered, i32 %other
  %result = load i32, ptr %theirs
  ret i32 %result
}
; The ranges are pairs of addresses, and end in 0.
define ptr @checked(ptr %pointer, i64 %size, i64 %alignment) {
start:
  %low = ptrtoint ptr %pointer to i64
  %high = add i64 %low, %size
  %rest = urem i64 %low, %alignment
  %aligned = icmp eq i64 %rest, 0
  %ranges = load ptr, ptr @ranges
  br i1 %aligned, label %search, label %fault
search:
  %range = phi ptr [%ranges, %start], [%next, %search.on]
  %first = load i64, ptr %range
  %end = icmp eq i64 %first, 0
  br i1 %end, label %fault, label %search.on
search.on:
  %second = getelementptr i64, ptr %range, i32 1
  %stop = load i64, ptr %second
  %above = icmp uge i64 %low, %first
  %below = icmp ule i64 %high, %stop
  %inside = and i1 %above, %below
  %next = getelementptr i64, ptr %range, i32 2
  br i1 %inside, label %fine, label %search
fine:
  ret ptr %pointer
fault:
  store i64 1, ptr @faults
  ret ptr @nowhere
}
define void @one_thread() {
  %parameters = load ptr, ptr @parameters
  $CALL
  %me = load i32, ptr @thread
  %next = add i32 %me, 1
  store i32 %next, ptr @thread
  ret void
}
; The first range is for the shared memory. A thread that ends resumes the next, and the last, the caller.
define i64 @one_block(i32 %block, ptr %memory, ptr %parameters, ptr %ranges) {
start:
  store i32 %block, ptr @block
  store i32 0, ptr @thread
  store i64 0, ptr @faults
  store ptr %memory, ptr @memory
  store ptr %parameters, ptr @parameters
  store ptr %ranges, ptr @ranges
  store ptr @shared, ptr %ranges
  %end = getelementptr i64, ptr %ranges, i32 1
  store ptr getelementptr (i8, ptr @shared, i32 $SHARED), ptr %end
  call ptr @memset(ptr @shared, i32 -1, i64 $SHARED)
  br label %each
each:
  %thread = phi i32 [0, %start], [%next, %step]
  %next = add i32 %thread, 1
  br i1 $COOPERATES, label %prepare, label %alone
alone:
  call void @one_thread()
  br label %step
prepare:
  %context = call ptr @context(i32 %thread)
  %link = call ptr @context(i32 %next)
  call i32 @getcontext(ptr %context)
  %uc_link = getelementptr i8, ptr %context, i32 8
  %ss_sp = getelementptr i8, ptr %context, i32 16
  %ss_size = getelementptr i8, ptr %context, i32 32
  %stack = getelementptr i8, ptr %context, i32 $CONTEXT
  %size = sub i64 $ROOM, $CONTEXT
  store ptr %link, ptr %uc_link
  store ptr %stack, ptr %ss_sp
  store i64 %size, ptr %ss_size
  call void (ptr, ptr, i32, ...) @makecontext(ptr %context, ptr @one_thread, i32 0)
  br label %step
step:
  %more = icmp slt i32 %next, $THREADS
  br i1 %more, label %each, label %ready
ready:
  br i1 $COOPERATES, label %run, label %done
run:
  %caller = call ptr @context(i32 $THREADS)
  call i32 @swapcontext(ptr %caller, ptr %memory)
  br label %done
done:
  %faults = load i64, ptr @faults
  ret i64 %faults
}
"""
_ACCESS = re.compile(
    r"^(?P<head>(?:%\w+ = load|store) (?P<type><.*?>|\w+).*?), ptr (?P<pointer>%\w+), align (?P<align>\d+)$",
    re.M,
)


def _with_check(access: re.Match[str]) -> str:
    if f"\n{access['pointer']} = alloca " in access.string:  # a variable, which becomes a register
        return access[0]
    size, name = (
        f"ptrtoint (ptr getelementptr ({access['type']}, ptr null, i32 1) to i64)",
        f"%checked{access.start()}",
    )
    check = f"{name} = call ptr @checked(ptr {access['pointer']}, i64 {size}, i64 {access['align']})"
    return f"{check}\n{access['head']}, ptr {name}, align 1"


def _for_the_cpu(text: str, threads: int) -> str:
    """Return a kernel's module with the harness, in place of what only a GPU has."""
    (parameters,) = re.findall(r"@kernel\((.*)\)", text)
    types = [each.split()[0] for each in parameters.split(", ")]
    call = [
        f"%at{n} = getelementptr i64, ptr %parameters, i32 {n}\n%word{n} = load {kind}, ptr %at{n}"
        for n, kind in enumerate(types)
    ]
    call.append(f"call void @kernel({', '.join(f'{kind} %word{n}' for n, kind in enumerate(types))})")
    shared = max(map(int, re.findall(r"global \[(\d+) x i8\]", text)), default=0)
    values = {
        "ROOM": _ROOM,
        "CONTEXT": _CONTEXT,
        "THREADS": threads,
        "SHARED": shared,
        "CALL": "\n".join(call),
    }
    values["COOPERATES"] = str("shfl" in text or "barrier" in text).lower()
    text = re.sub(r"^(declare .*@llvm\.nvvm\.|@shared = ).*$", "", text, flags=re.M)
    text = text.replace("addrspacecast (ptr addrspace(3) @shared to ptr)", "@shared")
    text = _ACCESS.sub(_with_check, text.replace("@llvm.nvvm.", "@emulated.").replace("ptx_kernel ", ""))
    harness = re.sub(r"\$(\w+)", lambda name: str(values[name[1]]), _HARNESS)
    return f"@shared = internal global [{shared} x i8] undef, align 16\n{text}\n{harness}"


@lru_cache(maxsize=1024)
def _compiled(spec: Spec) -> tuple[Compiled, Any]:
    text = _for_the_cpu(kernel_text(spec), spec.mapping.threads)
    module: Any = SimpleNamespace(name="one_block", declarations=set(), text=lambda result: text)
    code = Compiled([(module, None)])
    return code, ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int32, *[ctypes.c_void_p] * 3)(
        code.addresses["one_block"]
    )


class EmulatedGpu(Gpu):
    """A library's arrays in memory as those of one GPU, and that GPU's driver."""

    def __init__(self, backend: MemoryBackend) -> None:
        self.backend, self.local = backend, threading.local()
        #: Every kernel that has been launched.
        self.launched: set[Spec] = set()

    def holds(self, x: Any) -> bool:
        return str(x.device) == "cpu"

    def device_of(self, x: Any) -> int:
        return 0

    def current(self) -> int:
        return 0

    def stream(self, device: int) -> int:
        return 0

    def strides(self, x: Any) -> Shape:
        return self.backend.strides(x)

    def address(self, x: Any) -> int:
        """Also note that the next launches may touch this array."""
        if getattr(self.local, "stale", True):
            self.local.ranges, self.local.stale = [], False
        self.local.ranges += extent(self.backend, x)
        return self.backend.address(x)

    def empty(self, shape: Shape, dtype: str, strides: Shape) -> Any:
        """Allocate an array with every bit set, which is NaN, so that an element that is left out shows."""
        x = self.backend.empty(shape, dtype, strides)
        ctypes.memset(self.backend.address(x), 255, x.nbytes)
        return x

    def driver(self) -> Any:
        return self

    def load(self, spec: Spec, device: int) -> Spec:
        return spec

    def launch(self, spec: Spec, blocks: int, parameters: "array[int]", stream: int) -> None:
        self.launched.add(spec)
        (_, one_block), ranges = _compiled(spec), array("Q", [0, 0, *self.local.ranges, 0])
        self.local.stale = True
        with _lock:
            for block in range(blocks):
                if one_block(
                    block, _memory.ctypes.data, parameters.buffer_info()[0], ranges.buffer_info()[0]
                ):
                    raise AssertionError(
                        f"block {block} made an access out of bounds, or misaligned, in {spec}"
                    )


@contextmanager
def emulated_gpu(backend: MemoryBackend) -> Iterator[EmulatedGpu]:
    """Inside the block, send a library's arrays to the GPU's kernels."""
    before, backend.gpu = backend.gpu, _gpu_for(backend)
    try:
        yield _gpu_for(backend)
    finally:
        backend.gpu = before


_gpu_for = cache(EmulatedGpu)
