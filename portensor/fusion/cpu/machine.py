"""The CPU executor's entry point."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar

from ...backends import MemoryBackend
from ...backends.dtypes import KIND
from ...backends.numpy import BACKEND as NUMPY
from ...tracing.graph import Node
from ...tracing.windowed import CONTRACT
from ..blas import with_one_blas_thread
from ..programs.machine import Machine
from ..programs.nest import Nest
from ..settings import Settings
from . import chains, fourier, indexed, sampling, sparse, windowed
from .contraction import ContractStep
from .jit import CONVERTS_FLOAT16
from .launch import Launch, parts_of
from .pool import thread_count
from .tiling import Tiling, choose_tiling

_Part = ctypes.CFUNCTYPE(ctypes.c_int64)


class Cpu(Machine):
    """Tiles see any library's memory as NumPy arrays, whose views are the quickest to take."""

    backend: MemoryBackend
    executor = "cpu"
    steps: ClassVar[dict[Any, Any]] = (
        chains.STEPS
        | fourier.STEPS
        | indexed.STEPS
        | sampling.STEPS
        | sparse.STEPS
        | windowed.STEPS
        | {CONTRACT: ContractStep}
    )
    tile_bytes = 1 << 21

    def __init__(self, backend: MemoryBackend) -> None:
        super().__init__(backend)
        self.strides, self.address = backend.strides, backend.address
        self.empty, self.product = backend.empty, backend.product

    def emits(self, node: Node, operand_dtypes: list[str]) -> bool:
        converts = node.primitive.kind == "elementwise" and "float16" in (node.dtype, *operand_dtypes)
        return (CONVERTS_FLOAT16 or not converts) and super().emits(node, operand_dtypes)

    def layout(self, nest: Nest, partial: bool = False) -> Tiling:
        tiling = choose_tiling(nest)
        return tiling._replace(partial=True) if partial else tiling

    def prepared(self, nest: Nest, layout: Tiling) -> Launch:
        return Launch(nest, layout, self.backend.openmp)

    @property
    def for_tiles(self) -> Machine:
        return cpu_for(NUMPY)

    def fits_tiles(self, node: Node) -> bool:
        if node.primitive.name == "pow" and KIND[node.dtype] == "i" and self.backend is not NUMPY:
            return False  # Only NumPy refuses a negative power.
        return node.dtype in NUMPY.dtypes and not self.is_checked(node)

    def seen_by_tiles(self, x: Any) -> Any:
        return self.backend.to_host(x)

    def share_out(self, run: Callable[[int, bool], None], count: int, settings: Settings) -> None:
        """Run tiles side by side on the kernels' threads, each with its kernels and BLAS on one."""
        threads = thread_count(self.backend.openmp) if settings.threaded else 1
        # With too few tiles to share out evenly, the threads work inside each one instead.
        if threads == 1 or 4 * count <= 3 * threads * -(-count // threads):
            super().share_out(run, count, settings)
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
        parts = parts_of(ctypes.cast(part, ctypes.c_void_p).value or 0, threads, 1 << 24, self.backend.openmp)
        with_one_blas_thread(parts.run, b"", True)
        work()  # in case Ctrl-C kept the caller's part from starting
        if errors:
            raise errors[0]


cpu_for = cache(Cpu)
