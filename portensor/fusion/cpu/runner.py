"""The CPU executor's entry point."""

from collections.abc import Sequence
from typing import Any

from ...backends import MemoryBackend, Shape
from ...tracing.graph import Graph
from ..execute import Runner
from ..settings import Settings
from .into import run_into
from .program import program_for
from .steps import Scalars


class CpuRunner(Runner):
    """Runs a graph as kernels."""

    def __init__(
        self, backend: MemoryBackend, graph: Graph, scalars: Sequence[Any], shapes: tuple[Shape, ...]
    ) -> None:
        super().__init__(backend, graph, scalars, shapes)
        self.program = program_for(backend, graph, shapes)
        self.packed = Scalars(graph, scalars)

    def run(self, inputs: Sequence[Any], settings: Settings) -> list[Any]:
        return self.program.run(inputs, self.packed, settings)

    def run_into(self, inputs: Sequence[Any], settings: Settings, out: Any) -> None:
        if self.backend.executor([out]) == "cpu" and 0 not in out.shape:
            run_into(self.program, inputs, self.packed, settings, out)
        else:
            super().run_into(inputs, settings, out)
