"""The CPU target."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar

from ...backends import MemoryBackend
from ...backends.buffer_pool import POOL
from ...backends.numpy import BACKEND as NUMPY
from ...base import system
from ...base.dtypes import KIND
from ...base.settings import Settings
from ...compiler.loop_nest import Nest
from ...compiler.target import Target
from ...ir.graph import Node
from ..blas import with_one_blas_thread
from . import (
    ctc,
    cumulative,
    fourier,
    gather_scatter,
    histogram,
    rolling,
    sampling,
    selection,
    sparse,
    windows,
)
from .allocator import NativeAllocator
from .blocking import Blocking, choose_blocking
from .gemm_blocking import Gemm, gemm_for
from .jit import CONVERTS_FLOAT16, VECTOR_BYTES
from .launch import CpuLaunch, custom_grid, lower
from .pool import thread_count

POOL.compile_allocator = NativeAllocator

_Part = ctypes.CFUNCTYPE(ctypes.c_int64)


class CpuTarget(Target):
    """Tiled regions view any library's memory as NumPy arrays, which are the quickest to slice."""

    backend: MemoryBackend
    executor = "cpu"
    lowerings: ClassVar[dict[Any, Any]] = ctc.STEPS | cumulative.STEPS | fourier.STEPS | gather_scatter.STEPS
    lowerings |= sampling.STEPS | sparse.STEPS | windows.STEPS
    lowerings |= histogram.STEPS | rolling.STEPS | selection.STEPS
    tile_bytes = 1 << 21
    # BLAS on Arm may have matrix units, which our kernel does not use.
    gemms = "contractions" if system.ARM or VECTOR_BYTES < 32 else "fused"

    def __init__(self, backend: MemoryBackend) -> None:
        super().__init__(backend)
        self.strides, self.address = backend.strides, backend.address
        self.empty, self.product = backend.empty, backend.product

    def emits(self, node: Node, operand_dtypes: list[str]) -> bool:
        converts = node.primitive.kind == "elementwise" and "float16" in (node.dtype, *operand_dtypes)
        return (CONVERTS_FLOAT16 or not converts) and super().emits(node, operand_dtypes)

    def layout(self, nest: Nest, partial: bool = False) -> Blocking:
        blocking = choose_blocking(nest)
        return blocking._replace(partial=True) if partial else blocking

    def lower(self, nest: Nest, layout: Blocking) -> CpuLaunch:
        return lower(nest, layout, self.backend.openmp)

    def gemm(self, nest: Nest) -> Gemm | None:
        return best if (best := gemm_for(nest)).pays else None

    @property
    def tile_target(self) -> Target:
        return cpu_for(NUMPY)

    def can_tile(self, node: Node) -> bool:
        if node.primitive.name == "pow" and KIND[node.dtype] == "i" and self.backend is not NUMPY:
            return False  # Only NumPy refuses a negative power.
        if node.dtype == "bfloat16" and self.backend is not NUMPY:
            return False  # NumPy's view of it would need ml_dtypes.
        return not self.is_checked(node)

    def tile_view(self, x: Any) -> Any:
        dtype = self.backend.names[x.dtype]
        if self.backend is NUMPY or dtype == "bfloat16" or 0 in x.shape:
            return self.backend.to_host(x)
        # torch's own conversion would fix the size of the storage for good, and so keep it out of the pool.
        return NUMPY.at(self.address(x), tuple(x.shape), self.strides(x), dtype, x)

    def run_tiles(self, run: Callable[[int, bool], None], count: int, settings: Settings) -> None:
        """Run tiles in parallel on the thread pool. Within a tile, kernels and BLAS use one thread."""
        threads = thread_count(self.backend.openmp) if settings.threaded and count > 1 else 1
        # With too few tiles to share out evenly, the threads work inside each one instead.
        if threads == 1 or 4 * count <= 3 * threads * -(-count // threads):
            super().run_tiles(run, count, settings)
            return
        waiting = list(reversed(range(count)))
        errors: list[BaseException] = []

        def work() -> None:
            while not errors:
                try:
                    number = waiting.pop()
                except IndexError:
                    break
                run(number, False)

        def guarded() -> int:
            try:
                with_one_blas_thread(work)
            except BaseException as error:  # It cannot pass through native code.
                errors.append(error)
            return 0

        part = _Part(guarded)
        parts = custom_grid(
            ctypes.cast(part, ctypes.c_void_p).value or 0, threads, 1 << 24, self.backend.openmp
        )
        with_one_blas_thread(parts.run, b"", True)
        work()  # in case Ctrl-C kept the caller's part from starting
        if errors:
            raise errors[0]


cpu_for = cache(CpuTarget)
