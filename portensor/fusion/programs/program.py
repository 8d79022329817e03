"""A graph planned for inputs of given shapes, ready to run."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from ...backends import Shape
from ...backends.dtypes import KIND
from ...tracing.fourier import RFFT
from ...tracing.graph import Graph
from ...tracing.primitives import CONCAT, INPUT, RESHAPE
from ...tracing.windowed import PRODUCTS
from ..kernel import Kernel
from ..planner import Join, plan
from ..regions import RESULT, TILED, with_regions
from ..settings import Settings
from .machine import Machine
from .steps import HostJoinStep, HostStep, JoinStep, KernelStep, ReshapeStep, Scalars, Step
from .tiled import ResultStep, TiledStep


def _host_step(machine: Machine, graph: Graph, shapes: Sequence[Shape], index: int) -> Step:
    node = graph.nodes[index]
    if node.primitive is TILED:
        return TiledStep(machine, graph, shapes, index, tiled_program_for)
    if node.primitive is RESULT:
        return ResultStep(graph, index)
    usual = all(
        0 not in shapes[each] and (KIND[graph.nodes[each].dtype] != "c" or node.primitive is RFFT)
        for each in (index, *node.args)
    )
    kind = ReshapeStep if node.primitive is RESHAPE else machine.steps.get(node.primitive)
    if not (usual and kind and kind.covers(graph, node)):
        kind = HostJoinStep if node.primitive is CONCAT else HostStep
    return kind(machine, graph, shapes, index)


class Program:
    """The steps that compute a graph, each followed by the values that it was the last to need."""

    def __init__(self, machine: Machine, graph: Graph, input_shapes: tuple[Shape, ...]) -> None:
        self.machine, self.graph = machine, graph
        self.shapes = graph.shapes(input_shapes)
        positions = {
            node.params[0]: index for index, node in enumerate(graph.nodes) if node.primitive is INPUT
        }
        self.inputs = [positions[position] for position in range(len(input_shapes))]
        self.steps: list[Step] = []
        for planned in plan(graph, self.shapes, machine.emits):
            if isinstance(planned, Kernel):
                self.steps.append(KernelStep(machine, graph, self.shapes, planned))
            elif isinstance(planned, Join):
                self.steps.append(JoinStep(machine, graph, self.shapes, planned))
            else:
                self.steps.append(_host_step(machine, graph, self.shapes, planned.node))
        last_use = {node: step for step in self.steps for node in step.reads if node not in graph.outputs}
        self.finished: dict[Step, list[int]] = {step: [] for step in self.steps}
        for node, step in last_use.items():
            if node not in positions.values():
                self.finished[step].append(node)
        self._reuse_memory()
        # A copy that is then reshaped would otherwise be made twice.
        reshaped = {step.reads[0] for step in self.steps if isinstance(step, ReshapeStep)}
        for step in self.steps:
            if isinstance(step, KernelStep) and len(step.results) == 1 and step.results[0] in reshaped:
                step.row_major = all(expr.op in ("load", "astype") for expr in step.kernel.exprs)

    def _reuse_memory(self) -> None:
        """Let a kernel write over a temporary array that nothing else can see."""
        nodes = self.graph.nodes
        fresh = {node for step in self.steps if isinstance(step, KernelStep) for node in step.results}
        fresh |= {index for index, node in enumerate(nodes) if node.primitive in (*PRODUCTS, RESULT)}
        fresh -= {node for step in self.steps if step.is_view for node in step.reads}
        for step, finished in self.finished.items():
            if isinstance(step, KernelStep):
                for node in fresh.intersection(finished):
                    if (self.shapes[node], nodes[node].dtype) == step.types[0] and step.overwrites_safely(
                        node
                    ):
                        step.spare = node

    def run(self, inputs: Sequence[Any], scalars: Scalars, settings: Settings, into: Any = None) -> list[Any]:
        """Return the outputs. The last step writes ``into`` an array, if one is given."""
        values = dict(zip(self.inputs, inputs, strict=True))
        for step, finished in self.finished.items():
            step.run(values, scalars, settings, into if step is self.steps[-1] else None)
            for node in finished:
                del values[node]
        return [values[node] for node in self.graph.outputs]


@lru_cache(maxsize=512)
def program_for(machine: Machine, graph: Graph, input_shapes: tuple[Shape, ...]) -> Program:
    """Return the program for a graph."""
    return Program(machine, graph, input_shapes)


@lru_cache(maxsize=512)
def tiled_program_for(machine: Machine, graph: Graph, input_shapes: tuple[Shape, ...]) -> Program:
    """Return a program that works in tiles wherever that spares a large temporary."""
    tiled = with_regions(graph, input_shapes, machine.fits_tiles, machine.tile_bytes)
    return program_for(machine, tiled, input_shapes)
