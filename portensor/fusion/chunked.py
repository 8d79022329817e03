"""The Dask executor: work that stays within a chunk becomes one task for each chunk."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
from dask.layers import ArrayChunkShapeDep

from ..backends import Backend, common_backend
from ..backends.dask.chunks import filled, on_chunks, without_empty_chunks
from ..backends.dask.ordering import top_k
from ..backends.dask.scattering import scatter_into, scatter_reduce
from ..tracing.graph import Graph, Node
from ..tracing.indexed import GATHER, SCATTER, SCATTER_INTO, TOP
from ..tracing.primitives import BROADCAST_TO, INPUT, SCALAR
from .execute import Runner, runner_for
from .kernel import Dims
from .planner import Block, carve
from .recorded import run_fused
from .settings import LARGE, Settings, changed

Chunks = tuple[tuple[int, ...], ...]
_SCATTERS: dict[Any, Any] = {SCATTER: scatter_reduce, SCATTER_INTO: scatter_into}


@dataclass(frozen=True)
class Task:
    """A graph for one chunk. Each worker compiles it for its own processor."""

    graph: Graph
    scalars: tuple[Any, ...]
    settings: Settings

    def __dask_tokenize__(self) -> str:
        return repr(self)

    def __call__(self, *blocks: Any) -> Any:
        chunks = [_only(block) for block in blocks[:-1]]
        backend = common_backend(chunks)
        # A Dask array's dtype is only a promise about its chunks, and a kernel must be sure.
        dtypes = [node.dtype for node in self.graph.nodes if node.primitive is INPUT]
        inputs = [
            backend.astype(backend.adopt(backend.finish(x)), to) for x, to in zip(chunks, dtypes, strict=True)
        ]
        shapes = tuple([x.shape for x in inputs])
        runner = runner_for(
            backend.executor(inputs), backend, self.graph, self.scalars, shapes, self.settings
        )
        return runner.run(inputs, self.settings)[0]


def with_kernels(name: str, count: int, /, *args: Any) -> Any:
    """Call a primitive on chunks, which are the first ``count`` arguments, with kernels on one thread."""

    def formula(*chunks: Any) -> tuple[Any, ...]:
        result = on_chunks(name, count, *chunks, *args[count:])
        return result if isinstance(result, tuple) else (result,)

    if sum(x.size for x in args[:count]) < LARGE:
        return on_chunks(name, count, *args)
    with changed(threaded=False):
        results = run_fused((name, args[count:]), formula, args[:count])
    return results if len(results) > 1 else results[0]


def _only(block: Any) -> Any:
    """Unwrap the lists in which ``blockwise`` passes the one chunk along an axis that the result lacks."""
    while isinstance(block, list):
        (block,) = block
    return block


def _common_refinement(choices: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    """Return the coarsest chunks along one axis that every operand's chunks can be cut into."""
    if all(sizes == choices[0] for sizes in choices):
        return choices[0]
    ends = sorted({end for sizes in choices for end in itertools.accumulate(sizes)})
    return tuple(end - start for start, end in itertools.pairwise([0, *ends]))


class _Builder:
    """Builds the Dask arrays of one graph."""

    def __init__(self, runner: Runner, inputs: Sequence[Any], settings: Settings) -> None:
        self.backend: Backend = runner.backend
        self.graph, self.scalars, self.settings = runner.graph, tuple(runner.scalars), settings
        self.shapes = self.graph.shapes([x.shape for x in inputs])
        self.like = inputs[0]
        #: The nodes that exist as Dask arrays. The others are computed inside tasks.
        self.arrays: dict[int, Any] = {}
        #: The values that a selection across chunks has found along with their indices.
        self.best: dict[Any, Any] = {}
        self.chunks: list[Chunks] = []
        for index, node in enumerate(self.graph.nodes):
            chunks: Chunks | None = () if node.primitive is SCALAR else None
            if node.primitive is INPUT:
                self.arrays[index] = inputs[node.params[0]]
            elif node.args:
                chunks = self._local_chunks(index, node)
                if chunks is None:
                    self.arrays[index] = self._across_chunks(index, node)
            if chunks is None:
                self.arrays[index] = without_empty_chunks(self.arrays[index])
                chunks = self.arrays[index].chunks
            self.chunks.append(chunks)

    def _local_chunks(self, index: int, node: Node) -> Chunks | None:
        """Return the chunks of a node, or None unless each depends on one chunk of each operand."""
        shape, shapes = self.shapes[index], [self.shapes[arg] for arg in node.args]
        if node.primitive.follows is None or node.primitive is BROADCAST_TO or any(0 in s for s in shapes):
            return None
        choices: dict[int, list[tuple[int, ...]]] = {}
        for arg, following in zip(
            node.args, node.primitive.follows(shapes, shape, *node.params), strict=True
        ):
            for axis, sizes in zip(following, self.chunks[arg], strict=True):
                if axis is not None:
                    choices.setdefault(axis, []).append(sizes)
        if any(axis >= len(shape) and max(map(len, each)) > 1 for axis, each in choices.items()):
            return None
        return tuple(_common_refinement(choices.get(axis, [(size,)])) for axis, size in enumerate(shape))

    def _across_chunks(self, index: int, node: Node) -> Any:
        # Dask mishandles arrays with no elements, and what follows from them needs no computing.
        if 0 in self.shapes[index] or (
            node.primitive is not SCATTER and all(0 in self.shapes[arg] for arg in node.args)
        ):
            value = node.primitive.name in ("prod", "all")
            return filled(self.like, self.shapes[index], self.backend.dtypes[node.dtype], value)
        if node.primitive is GATHER and (chosen := self.best.get((node.args, node.params[0]))) is not None:
            return chosen
        if node.primitive is TOP:
            k, axis, largest = node.params
            values, indices = top_k(self.array(node.args[0]), k, axis, largest, with_kernels)
            self.best[(node.args[0], index), axis] = values
            return indices
        if node.primitive in _SCATTERS:
            return _SCATTERS[node.primitive](*map(self.array, node.args), *node.params, local=with_kernels)
        if node.primitive.kind == "reduction":
            axes, (source,) = node.params[0], node.args
            graph, inputs = self._block(source)
            folded = Node(node.primitive, graph.outputs, node.dtype, (axes, True))
            block = Block(Graph((*graph.nodes, folded), (len(graph.nodes),)), inputs)
            chunks = tuple((1,) * len(n) if axis in axes else n for axis, n in enumerate(self.chunks[source]))
            operands = {source: self._tasks(block, self.chunks[source], chunks)}
        else:
            operands = {
                arg: self.array(arg) for arg in node.args if self.graph.nodes[arg].primitive is not SCALAR
            }
        reason = ", which runs across chunks" if node.primitive.follows else ""
        self.settings.note(f"on dask: {node.primitive}{reason}")
        return self.graph.run_node(index, self.backend, operands, self.scalars, self.like)

    def _block(self, index: int) -> Block:
        cuts = tuple(axis if len(sizes) > 1 else None for axis, sizes in enumerate(self.chunks[index]))
        return carve(self.graph, self.shapes, index, cuts, self.arrays.__contains__)

    def array(self, index: int) -> Any:
        """Return a node as a Dask array."""
        if index in self.arrays:
            return self.arrays[index]
        return self._tasks(self._block(index), self.chunks[index], self.chunks[index])

    def _tasks(self, block: Block, grid: Chunks, chunks: Chunks) -> Any:
        """Run a block on every chunk of ``grid``, giving a result with ``chunks``."""

        def labels(cuts: Dims) -> tuple[str, ...]:
            # Axes that are whole are named from the end, so that they mostly match the result's.
            return tuple(
                f"whole{len(cuts) - axis}" if cut is None else f"cut{cut}" for axis, cut in enumerate(cuts)
            )

        operands: list[Any] = []
        for node, cuts in block.inputs:
            x = self.array(node)
            wanted = tuple(
                (size,) if cut is None else grid[cut] for size, cut in zip(x.shape, cuts, strict=True)
            )
            operands += [x if x.chunks == wanted else x.rechunk(wanted), labels(cuts)]
        result = labels(tuple(axis if len(sizes) > 1 else None for axis, sizes in enumerate(grid)))
        # This operand names the result's axes. With blockwise's new_axes instead, Dask's optimiser would drop
        # chunks from a later operation that broadcasts along one of them.
        operands += [ArrayChunkShapeDep(chunks), result]
        dtype = self.backend.dtypes[block.graph.nodes[-1].dtype]
        array = da.blockwise(
            Task(block.graph, self.scalars, Settings(self.settings.fuse, threaded=False)),
            result,
            *operands,
            token="fused",
            align_arrays=False,
            adjust_chunks=dict(zip(result, chunks, strict=True)),
            meta=np.empty_like(self.like._meta, shape=(0,) * len(chunks), dtype=dtype),
        )
        names = dict.fromkeys(node.primitive.name for node in block.graph.nodes if node.args)
        self.settings.note(f"tasks: {array.npartitions}, one for each chunk: {', '.join(names)}")
        return array


class ChunkedRunner(Runner):
    """Runs a graph on Dask arrays, lazily."""

    def run(self, inputs: Sequence[Any], settings: Settings) -> list[Any]:
        builder = _Builder(self, inputs, settings)
        return [builder.array(index) for index in self.graph.outputs]
