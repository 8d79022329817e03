"""The CPU executor's entry point."""

from collections.abc import Sequence
from typing import Any

from ...backends import MemoryBackend, Shape
from ...tracing.graph import Graph
from ..execute import Runner
from ..settings import Settings
from .into import run_into
from .program import program_for, tiled_program_for
from .steps import KernelStep, Scalars


class CpuRunner(Runner):
    """Runs a graph as kernels."""

    def __init__(
        self, backend: MemoryBackend, graph: Graph, scalars: Sequence[Any], shapes: tuple[Shape, ...]
    ) -> None:
        super().__init__(backend, graph, scalars, shapes)
        self.program = tiled_program_for(backend, graph, shapes)
        self.packed = Scalars(graph, scalars)
        # Most ops are a single kernel, which needs none of a program's bookkeeping.
        steps = self.program.steps
        alone = len(steps) == 1 and tuple(steps[0].results) == self.program.graph.outputs
        self.kernel = steps[0] if alone and isinstance(steps[0], KernelStep) else None
        self.reads = [self.program.inputs.index(node) for node in self.kernel.reads] if self.kernel else []

    def run(self, inputs: Sequence[Any], settings: Settings) -> list[Any]:
        if self.kernel is not None:
            return self.kernel.call([inputs[place] for place in self.reads], self.packed, settings)
        return self.program.run(inputs, self.packed, settings)

    def run_into(self, inputs: Sequence[Any], settings: Settings, out: Any) -> None:
        if self.backend.executor([out]) == "cpu" and 0 not in out.shape:
            plain = self.program.graph is self.graph or self.kernel is not None
            program = self.program if plain else program_for(self.backend, self.graph, self.input_shapes)
            run_into(program, inputs, self.packed, settings, out)
        else:
            super().run_into(inputs, settings, out)
