"""Runs a graph as a program."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

from ...backends import Shape
from ...tracing.graph import Graph
from ..execute import Runner
from ..settings import Settings
from .into import run_into
from .machine import Machine
from .program import Program, program_for, tiled_program_for
from .steps import KernelStep, Scalars


class ProgramRunner(Runner):
    """Runs a graph as kernels."""

    def __init__(
        self, machine: Machine, graph: Graph, scalars: Sequence[Any], shapes: tuple[Shape, ...]
    ) -> None:
        super().__init__(machine.backend, graph, scalars, shapes)
        self.machine, self.program = machine, tiled_program_for(machine, graph, shapes)
        # Most ops are a single kernel, which needs none of a program's bookkeeping.
        steps = self.program.steps
        alone = len(steps) == 1 and tuple(steps[0].results) == self.program.graph.outputs
        self.kernel = steps[0] if alone and isinstance(steps[0], KernelStep) else None
        self.reads = [self.program.inputs.index(node) for node in self.kernel.reads] if self.kernel else []

    @cached_property
    def packed(self) -> Scalars:
        """The scalars as kernels read them."""
        return Scalars(self.graph, self.scalars)

    def run(self, inputs: Sequence[Any], settings: Settings) -> list[Any]:
        if inputs and (elsewhere := self.machine.selecting(inputs[0])) is not None:
            with elsewhere:
                return self.run(inputs, settings)
        if self.kernel is not None:
            return self.kernel.call([inputs[place] for place in self.reads], self.packed, settings)
        return self.program.run(inputs, self.packed, settings)

    @cached_property
    def _untiled(self) -> Program:
        """With ``out``, a program is cut into slabs instead, which go straight to their places."""
        return program_for(self.machine, self.graph, self.input_shapes)

    def run_into(self, inputs: Sequence[Any], settings: Settings, out: Any) -> None:
        if self.backend.executor([out]) == self.machine.executor and 0 not in out.shape:
            with self.machine.selecting(out) or nullcontext():
                run_into(self._untiled, inputs, self.packed, settings, out)
        else:
            super().run_into(inputs, settings, out)
