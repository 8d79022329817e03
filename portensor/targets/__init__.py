"""Who runs a graph: kernels on the CPU or a GPU, or tasks on Dask. Each loads when it is first needed."""

from typing import Any

from ..backends.base import LOWERINGS, Backend
from ..base.locks import NO_FORK
from ..compiler.compile import TARGETS, Runner, can_compile
from ..compiler.runner import ProgramRunner


def start_jit() -> None:
    """Load the compiler, or raise."""
    with NO_FORK:
        from .cpu.runtime import runtime

    runtime()


def _on_cpu(backend: Backend, *program: Any) -> Runner:
    if not can_compile(start_jit):
        return Runner(backend, *program)
    with NO_FORK:
        from .cpu.target import cpu_for

    return ProgramRunner(cpu_for(backend), *program)


def _on_gpu(backend: Backend, *program: Any) -> Runner:
    if not can_compile(start_jit):
        return Runner(backend, *program)
    with NO_FORK:
        from .cuda.target import gpu_for

    return ProgramRunner(gpu_for(backend, backend.gpu), *program)


def _on_chunks(backend: Backend, *program: Any) -> Runner:
    with NO_FORK:
        from .dask.builder import ChunkedRunner

    return ChunkedRunner(backend, *program)


def _across_chunks() -> dict[str, Any]:
    with NO_FORK:
        from .dask import (
            ctc,
            gather,
            halos,
            joins,
            keys,
            rolling,
            scans,
            scatter,
            selection,
            sort,
            top_k,
            tsqr,
        )

    modules = (ctc, gather, halos, joins, keys, rolling, scans, scatter, selection, sort, top_k, tsqr)
    return {name: each for module in modules for name, each in module.REPAIRS.items()}


def _on_numpy() -> dict[str, Any]:
    with NO_FORK:
        from .cpu.linalg import REPAIRS

    return REPAIRS


TARGETS.update({"cpu": _on_cpu, "gpu": _on_gpu, "chunks": _on_chunks})
LOWERINGS.update(dask=_across_chunks, numpy=_on_numpy)
