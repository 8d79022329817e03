"""Runs a graph as a program."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from ..backends import Shape
from ..base.cache import cached_property
from ..base.settings import Settings
from ..ir.graph import Graph
from .compile import Runner
from .into_out import run_into
from .program import Program, optimised, program_for, tiled_program_for
from .steps import KernelStep, Scalars
from .target import Target
from .tiled_steps import TiledStep


class ProgramRunner(Runner):
    """Runs a graph as kernels."""

    def __init__(
        self, target: Target, graph: Graph, scalars: Sequence[Any], shapes: tuple[Shape, ...]
    ) -> None:
        super().__init__(target.backend, graph, scalars, shapes)
        self.target, self.optimised = target, optimised(target, graph, shapes)
        self.program = tiled_program_for(target, self.optimised, shapes)
        self.own_products = any(
            isinstance(step, TiledStep) or (isinstance(step, KernelStep) and step.kernel.is_product)
            for step in self.program.steps
        )
        self.work = self.program.work()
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
        if inputs and (elsewhere := self.target.selecting(inputs[0])) is not None:
            with elsewhere:
                return self.run(inputs, settings)
        if self.kernel is not None:
            return self.kernel.call([inputs[place] for place in self.reads], self.packed, settings)
        return self.program.run(inputs, self.packed, settings)

    @cached_property
    def _untiled(self) -> Program:
        """The program for ``out``. It is not tiled, as `run_into` writes slabs directly to ``out``."""
        return program_for(self.target, self.optimised, self.input_shapes)

    def run_into(self, inputs: Sequence[Any], settings: Settings, out: Any) -> None:
        if self.backend.executor([out]) == self.target.executor and 0 not in out.shape:
            with self.target.selecting(out) or nullcontext():
                run_into(self._untiled, inputs, self.packed, settings, out)
        else:
            super().run_into(inputs, settings, out)

    def assign(self, inputs: Sequence[Any], settings: Settings, out: Any) -> bool:
        return run_into(self.program, inputs, self.packed, settings, out, whole=True)
