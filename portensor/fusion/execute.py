"""Hands a graph to the executor that suits its arrays."""

import math
import warnings
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any, Self

from ..backends import Backend, Executor, Shape
from ..tracing.graph import Graph
from .settings import LARGE, Settings


class Runner:
    """A graph with its scalars, for inputs of given shapes."""

    def __init__(
        self, backend: Backend, graph: Graph, scalars: Sequence[Any], shapes: tuple[Shape, ...]
    ) -> None:
        self.backend, self.graph, self.scalars = backend, graph, scalars
        self.input_shapes = shapes

    @cached_property
    def result_shape(self) -> Shape:
        """The shape of the first output."""
        return self.graph.shapes(self.input_shapes)[self.graph.outputs[0]]

    def with_scalars(self, first: list[Any]) -> Self:
        """Return a runner of the same graph, with other values for its first few scalars."""
        if self.scalars[: len(first)] == first:
            return self
        other = object.__new__(type(self))
        vars(other).update(vars(self), scalars=[*first, *self.scalars[len(first) :]])
        vars(other).pop("packed", None)
        return other

    def run(self, inputs: Sequence[Any], settings: Settings) -> list[Any]:
        """Return the graph's outputs."""
        if settings.log is not None:
            names = dict.fromkeys(node.primitive.name for node in self.graph.nodes if node.args)
            settings.note(f"on {self.backend.name}: {', '.join(names)}, as written")
        outputs: list[Any] = self.backend.quietly(self.graph.replay, self.backend, inputs, self.scalars)
        return outputs

    def run_into(self, inputs: Sequence[Any], settings: Settings, out: Any) -> None:
        """Put the graph's one output in ``out``."""
        self.backend.write(out, self.run(inputs, settings)[0])


def largest(graph: Graph, shapes: Sequence[Shape], inputs: bool = True) -> int:
    """Return the size of the largest array in a graph, with or without its ``inputs``."""
    pairs = zip(graph.nodes, graph.shapes(shapes), strict=True)
    return max([math.prod(shape) for node, shape in pairs if inputs or node.args], default=0)


@cache
def _start_jit() -> str | None:
    """Compile the runtime. Return why that failed, if it did."""
    try:
        from .cpu.runtime import runtime

        runtime()
    except (ImportError, OSError, RuntimeError) as error:
        return f"{type(error).__name__}: {error}"
    return None


_warned = False


def can_compile() -> bool:
    """Whether kernels can be compiled in this process. If not, the first call warns."""
    global _warned
    if (failure := _start_jit()) is not None and not _warned:
        _warned = True
        message = f"portensor cannot compile kernels here, so ops run as written, and more slowly ({failure})"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return failure is None


def runner_for(
    executor: Executor,
    backend: Backend,
    graph: Graph,
    scalars: Sequence[Any],
    shapes: tuple[Shape, ...],
    settings: Settings,
    fuse_from: float = LARGE,
) -> Runner:
    """Choose how to run a graph. Executors are imported here, so that LLVM and Dask load when needed."""
    if executor == "chunks":
        from .chunked import ChunkedRunner

        return ChunkedRunner(backend, graph, scalars, shapes)
    if executor is None or (fuse_from and not settings.wants(largest(graph, shapes), fuse_from)):
        return Runner(backend, graph, scalars, shapes)
    if not can_compile():
        return Runner(backend, graph, scalars, shapes)
    from .programs.runner import ProgramRunner

    if executor == "gpu":
        from .gpu.machine import gpu_for

        return ProgramRunner(gpu_for(backend, backend.gpu), graph, scalars, shapes)
    from .cpu.machine import cpu_for

    return ProgramRunner(cpu_for(backend), graph, scalars, shapes)
