"""A graph planned for inputs of given shapes, ready to run on the CPU."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

from ...backends import MemoryBackend, Shape
from ...backends.dtypes import HALVES, KIND
from ...tracing.graph import Graph, Node
from ...tracing.primitives import CONCAT, INPUT, RESHAPE
from ...tracing.windowed import CONTRACT, PRODUCTS
from ..codegen.expressions import can_emit
from ..kernel import Kernel
from ..planner import Join, plan
from ..regions import RESULT, TILED, with_regions
from ..settings import Settings
from . import indexed, windowed
from .contraction import ContractStep
from .jit import CONVERTS_FLOAT16
from .steps import HostJoinStep, HostStep, JoinStep, KernelStep, ReshapeStep, Scalars, Step
from .tiled import ResultStep, TiledStep

_STEPS = indexed.STEPS | windowed.STEPS | {RESHAPE: ReshapeStep, CONTRACT: ContractStep}


def _emits(backend: MemoryBackend, node: Node, operand_dtypes: list[str]) -> bool:
    name, kind = node.primitive.name, node.primitive.kind
    if kind == "elementwise":
        if KIND[node.dtype] in "iu" and name in backend.checked_integer_ops:
            return False
        converts = CONVERTS_FLOAT16 or "float16" not in (node.dtype, *operand_dtypes)
        return converts and can_emit(name, node.dtype, operand_dtypes)
    return KIND[node.dtype] != "c" and not (kind == "reduction" and node.dtype in HALVES)


def _host_step(graph: Graph, shapes: Sequence[Shape], index: int) -> type[HostStep]:
    node = graph.nodes[index]
    usual = all(
        0 not in shapes[each] and KIND[graph.nodes[each].dtype] != "c" for each in (index, *node.args)
    )
    if usual and node.primitive in _STEPS and _STEPS[node.primitive].covers(graph, node):
        return _STEPS[node.primitive]
    return HostJoinStep if node.primitive is CONCAT else HostStep


def _as_on_numpy(backend: MemoryBackend, node: Node) -> bool:
    """Whether a node means the same on a NumPy view of the library's memory."""
    checked = KIND[node.dtype] in "iu" and node.primitive.name in backend.checked_integer_ops
    return node.dtype != "bfloat16" and not checked


class Program:
    """The steps that compute a graph, each followed by the values that it was the last to need."""

    def __init__(self, backend: MemoryBackend, graph: Graph, input_shapes: tuple[Shape, ...]) -> None:
        self.backend, self.graph = backend, graph
        self.shapes = graph.shapes(input_shapes)
        positions = {
            node.params[0]: index for index, node in enumerate(graph.nodes) if node.primitive is INPUT
        }
        self.inputs = [positions[position] for position in range(len(input_shapes))]
        self.steps: list[Step] = []
        for planned in plan(graph, self.shapes, lambda node, dtypes: _emits(backend, node, dtypes)):
            if isinstance(planned, Kernel):
                self.steps.append(KernelStep(backend, graph, self.shapes, planned))
            elif isinstance(planned, Join):
                self.steps.append(JoinStep(backend, graph, self.shapes, planned))
            elif graph.nodes[planned.node].primitive is TILED:
                self.steps.append(TiledStep(backend, graph, self.shapes, planned.node, tiled_program_for))
            elif graph.nodes[planned.node].primitive is RESULT:
                self.steps.append(ResultStep(graph, planned.node))
            else:
                kind = _host_step(graph, self.shapes, planned.node)
                self.steps.append(kind(backend, graph, self.shapes, planned.node))
        last_use = {node: step for step in self.steps for node in step.reads if node not in graph.outputs}
        self.finished: dict[Step, list[int]] = {step: [] for step in self.steps}
        for node, step in last_use.items():
            if node not in positions.values():
                self.finished[step].append(node)
        self._reuse_memory()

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
def program_for(backend: MemoryBackend, graph: Graph, input_shapes: tuple[Shape, ...]) -> Program:
    """Return the program for a graph."""
    return Program(backend, graph, input_shapes)


@lru_cache(maxsize=512)
def tiled_program_for(backend: MemoryBackend, graph: Graph, input_shapes: tuple[Shape, ...]) -> Program:
    """Return a program that works in tiles wherever that spares a large temporary."""
    tiled = with_regions(graph, input_shapes, partial(_as_on_numpy, backend))
    return program_for(backend, tiled, input_shapes)
