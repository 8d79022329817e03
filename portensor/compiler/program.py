"""A graph planned for inputs of given shapes, ready to run."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from ..backends import Shape
from ..base.dtypes import KIND
from ..base.settings import Settings
from ..ir.graph import Graph
from ..ir.passes import eliminate_common_subexpressions, eliminate_dead_code
from ..ir.primitive import INPUT, RESULT
from ..primitives.fft import RFFT
from ..primitives.products import PRODUCTS
from ..primitives.shapes import CONCAT, RESHAPE, SLICE
from .fusion import Concat, plan
from .kernel import Kernel
from .payoff import traffic
from .stencils import fuse_stencils
from .steps import (
    ConcatStep,
    KernelStep,
    LibraryCallStep,
    LibraryConcatStep,
    ReshapeStep,
    Scalars,
    SliceStep,
    Step,
)
from .target import Target
from .thin_products import expand_thin_products
from .tiled_steps import ResultStep, TiledStep
from .tiling import TILED, tile_and_fuse

# The most elements of constants that a program keeps from one run to the next.
_CONSTANT_ELEMENTS = 1 << 14
_VIEWS = {RESHAPE: ReshapeStep, SLICE: SliceStep}


def _lower_node(target: Target, graph: Graph, shapes: Sequence[Shape], index: int) -> Step:
    node = graph.nodes[index]
    if node.primitive is TILED:
        return TiledStep(target, graph, shapes, index, tiled_program_for)
    if node.primitive is RESULT:
        return ResultStep(graph, index)
    usual = all(
        0 not in shapes[each] and (KIND[graph.nodes[each].dtype] != "c" or node.primitive is RFFT)
        for each in (index, *node.args)
    )
    kind = _VIEWS.get(node.primitive) or target.lowerings.get(node.primitive)
    if not (usual and kind and kind.covers(graph, node)):
        kind = LibraryConcatStep if node.primitive is CONCAT else LibraryCallStep
    return kind(target, graph, shapes, index)


class Program:
    """The steps that compute a graph. Liveness decides which values are freed after each step."""

    def __init__(self, target: Target, graph: Graph, input_shapes: tuple[Shape, ...]) -> None:
        self.target, self.graph = target, graph
        self.shapes = graph.shapes(input_shapes)
        positions = {
            node.params[0]: index for index, node in enumerate(graph.nodes) if node.primitive is INPUT
        }
        self.inputs = [positions[position] for position in range(len(input_shapes))]
        self.steps: list[Step] = []
        for planned in plan(graph, self.shapes, target.emits, gemms=target.gemms):
            if isinstance(planned, Kernel):
                self.steps.append(KernelStep(target, graph, self.shapes, planned))
            elif isinstance(planned, Concat):
                self.steps.append(ConcatStep(target, graph, self.shapes, planned))
            else:
                self.steps.append(_lower_node(target, graph, self.shapes, planned.node))
        last_use = {node: step for step in self.steps for node in step.reads if node not in graph.outputs}
        self.dead_after: dict[Step, list[int]] = {step: [] for step in self.steps}
        for node, step in last_use.items():
            if node not in positions.values():
                self.dead_after[step].append(node)
        constants = self._constants()
        self._reuse_buffers(constants)
        #: The steps that depend on an input, the constants that they read, and the latest values of those.
        self._varying = {
            step: dead for step, dead in self.dead_after.items() if step.results[0] not in constants
        }
        self._kept = constants.intersection([node for step in self._varying for node in step.reads])
        self._folded: tuple[bytes | None, dict[int, Any]] = None, {}
        # A copy that is then reshaped would otherwise be made twice.
        reshaped = {step.reads[0] for step in self.steps if isinstance(step, ReshapeStep)}
        for step in self.steps:
            if isinstance(step, KernelStep) and len(step.results) == 1 and step.results[0] in reshaped:
                step.row_major = all(expr.op in ("load", "astype") for expr in step.kernel.exprs)

    def _constants(self) -> set[int]:
        """Return the small values that follow from shapes and scalars alone, such as tables of indices."""
        nodes, found, room = self.graph.nodes, set[int](), _CONSTANT_ELEMENTS
        if self.target.executor != "cpu" or any(node.dtype.startswith("complex") for node in nodes):
            return found
        for step in self.steps:
            size = sum(math.prod(self.shapes[node]) for node in step.results)
            size = 0 if step.is_view and not isinstance(step, ReshapeStep) else size
            if size <= room and found.issuperset(step.reads) and nodes[step.results[0]].dtype:
                found.update(step.results)
                room -= size
        return found if found.isdisjoint(self.graph.outputs) else set()  # A caller may write to an output.

    def _reuse_buffers(self, constants: set[int]) -> None:
        """Buffer assignment: let a kernel overwrite a dead temporary that no view aliases."""
        nodes = self.graph.nodes
        fresh = {node for step in self.steps if isinstance(step, KernelStep) for node in step.results}
        fresh |= {index for index, node in enumerate(nodes) if node.primitive in (*PRODUCTS, RESULT)}
        fresh -= constants | {node for step in self.steps if step.is_view for node in step.reads}
        for step, dead_after in self.dead_after.items():
            if isinstance(step, KernelStep):
                for node in fresh.intersection(dead_after):
                    same_type = (self.shapes[node], nodes[node].dtype) == step.types[0]
                    if same_type and step.overwrites_safely(node):
                        step.spare = node

    def work(self) -> tuple[int, float]:
        """Return the number of steps that move data, and the cost of what they move."""
        steps = [each for step in self.steps if not step.is_view for each in getattr(step, "pieces", [step])]
        total, nodes = 0.0, self.graph.nodes
        for step in steps:
            reads, results = (
                [traffic(self.shapes[node], nodes[node].dtype) for node in each if nodes[node].dtype]
                for each in (set(step.reads), step.results)
            )
            if isinstance(step, KernelStep):  # It has threads, and the reads of a stencil share cache lines.
                total += 0.75 * (sum(results) + (sum(reads) + max(reads, default=0)) / 2)
            else:
                total += sum(results) + sum(reads)
        return len(steps), total

    def run(self, inputs: Sequence[Any], scalars: Scalars, settings: Settings, into: Any = None) -> list[Any]:
        """Return the outputs. The last step writes ``into`` an array, if one is given."""
        values = dict(zip(self.inputs, inputs, strict=True))
        key, constants = self._folded
        known = key == scalars.packed and settings.log is None
        if known:
            values |= constants
        constants = {}
        for step, dead_after in (self._varying if known else self.dead_after).items():
            step.run(values, scalars, settings, into if step is self.steps[-1] else None)
            for node in dead_after:
                if not known and node in self._kept:
                    constants[node] = values[node]
                del values[node]
        if constants:
            self._folded = scalars.packed, constants
        return [values[node] for node in self.graph.outputs]


def optimised(target: Target, graph: Graph, input_shapes: tuple[Shape, ...]) -> Graph:
    """Run the passes that come before tiling and fusion."""
    graph = eliminate_common_subexpressions(eliminate_dead_code(graph))
    if target.executor == "cpu":
        graph = expand_thin_products(graph, graph.shapes(input_shapes), target.backend.slow_gemv)
    return fuse_stencils(graph, graph.shapes(input_shapes), target.emits)


@lru_cache(maxsize=512)
def program_for(target: Target, graph: Graph, input_shapes: tuple[Shape, ...]) -> Program:
    """Return the program for a graph."""
    return Program(target, graph, input_shapes)


@lru_cache(maxsize=512)
def tiled_program_for(target: Target, graph: Graph, input_shapes: tuple[Shape, ...]) -> Program:
    """Return a program that tiles and fuses wherever that avoids a large temporary."""
    tiled = tile_and_fuse(graph, input_shapes, target)
    return program_for(target, tiled, input_shapes)
