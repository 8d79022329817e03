"""Lowers a graph to Dask arrays.

Chunk-local work is not materialised: it is fused into whichever tasks need it. Reductions across chunks that
do not depend on each other share one task for each chunk, and so one pass over the data.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.layers import ArrayChunkShapeDep

from ...backends import Backend, backend_of
from ...backends.dask.chunks import (
    OURS,
    as_it_is,
    chunk_like,
    filled,
    is_iota,
    lazy,
    meta,
    positions,
    without_empty_chunks,
)
from ...backends.dask.memory import chunk_bytes, held_bytes
from ...base.dtypes import BITS
from ...base.settings import Settings
from ...compiler.compile import Runner
from ...compiler.graph_slices import Cut, combiner, indexing_maps, slice_graph
from ...compiler.kernel import Dims
from ...ir.primitive import INPUT, SCALAR, IndexingMap
from ...primitives.elementwise import ASTYPE
from ...primitives.gather_scatter import GATHER, SCATTER, SCATTER_INTO
from ...primitives.order import TOP_K
from ...primitives.products import PRODUCTS
from ...primitives.shapes import BROADCAST_TO, CHUNK_LIKE, CONCAT, IOTA, SLICE
from ...primitives.windows import PAD
from . import joins, report, stages
from .ascending import scatter_ascending
from .gather import is_table
from .graph_statistics import RESULT_BYTES
from .grids import Chunks, common_refinement, largest_block, numbered, too_large, within
from .hoisting import hoisted
from .invariants import computed_once, invariants
from .mosaics import Mosaic, can_assemble, in_chunks, joined
from .scatter import scatter_into, scatter_reduce
from .tasks import Task, combined, picked, with_kernels
from .top_k import top_k

# The most partial results that one task combines, and the most pieces that one task joins.
_FAN_IN, _PIECES = 16, 8


def _labels(cuts: Dims) -> tuple[str, ...]:
    # Axes that are whole are named from the end, so that they mostly match the result's.
    return tuple(
        [f"whole{len(cuts) - axis}" if cut is None else f"cut{cut}" for axis, cut in enumerate(cuts)]
    )


class Builder:
    """One graph, on arrays with particular chunks."""

    def __init__(self, runner: Runner, inputs: Sequence[Any], settings: Settings) -> None:
        self.backend: Backend = runner.backend
        inputs = self.backend.together(inputs)
        self.graph, scalars = hoisted(self.backend, runner.graph, runner.scalars, inputs)
        self.scalars, self.settings = tuple(scalars), settings
        self.shapes = self.graph.shapes([x.shape for x in inputs])
        self.like = max(inputs, key=lambda x: x.npartitions)
        chunked = [x for x in inputs if x.npartitions > 1]
        self.limit = max([chunk_bytes(), *[math.prod(x.chunksize) * x.itemsize for x in chunked]])
        #: The nodes that are materialised as Dask arrays. The others are computed inside tasks.
        self.arrays: dict[int, Any] = {}
        #: The same, with any empty chunks still in them.
        self.as_made: dict[int, Any] = {}
        #: The nodes that only move elements between chunks. Each task that reads one assembles its part.
        self.mosaics: dict[int, Mosaic] = {}
        self.chunks: dict[int, Chunks] = {}
        #: By node, the axes that no operand cuts. Any cuts there only bound a size, and give way to others.
        self.free: dict[int, set[int]] = {}
        #: The nodes that are cut only as an iota is. Their cuts give way even to those of a mosaic.
        self.counting: set[int] = set()
        #: The values that top-k found along with its indices, which save a later gather.
        self.best: dict[Any, Any] = {}
        for index, node in enumerate(self.graph.nodes):
            if node.primitive is INPUT:
                self._materialise(index, inputs[node.params[0]])
            elif node.primitive is SCALAR:
                self.chunks[index] = ()
        remaining = [index for index, node in enumerate(self.graph.nodes) if node.args]
        while remaining:
            remaining = self._one_pass(remaining)

    def _materialise(self, index: int, array: Any) -> None:
        self.as_made[index] = array
        self.arrays[index] = array = without_empty_chunks(array)
        self.chunks[index], self.free[index] = array.chunks, {0} if is_iota(array) else set()
        self.counting = self.counting | {index} if self.free[index] else self.counting - {index}

    def _one_pass(self, remaining: Sequence[int]) -> list[int]:
        """Lower the nodes that wait for no further reduction across chunks, and return the rest."""
        later, partial = [], {}
        for index in remaining:
            node, rank = self.graph.nodes[index], len(self.shapes[index])
            if any(arg not in self.chunks for arg in node.args):
                later.append(index)
            elif node.primitive is CHUNK_LIKE and self._is_chunked_like(*node.args):
                nodes, copy = self.graph.nodes, node._replace(primitive=ASTYPE, args=node.args[:1])
                self.graph = self.graph._replace(nodes=(*nodes[:index], copy, *nodes[index + 1 :]))
                self.chunks[index] = self.chunks[node.args[0]]
            elif (grid := self._grid(index)) is not None and all(len(sizes) == 1 for sizes in grid[rank:]):
                self.chunks[index] = grid[:rank]
            elif grid is not None and combiner(node) and largest_block(grid[:rank]) <= 2 * self._room(index):
                partial[index] = grid
            elif self._only_moves(index) and can_assemble(self.like):
                self.mosaics[index] = self._mosaic(index)
                self.chunks[index] = self.mosaics[index].chunks
            else:
                self._materialise(index, self._across_chunks(index))
        self._together(partial)
        return later

    def _is_chunked_like(self, index: int, like: int) -> bool:
        return self.chunks[index] == (
            self.as_made[like].chunks if like in self.as_made else self.chunks[like]
        )

    def _only_moves(self, index: int) -> bool:
        """Whether a node can be a mosaic of its operands."""
        primitive, args, *_ = self.graph.nodes[index]
        if not self.shapes[index] or any(0 in self.shapes[each] for each in (index, *args)):
            return False
        if primitive is CHUNK_LIKE:
            return args[1] not in self.as_made or self.as_made[args[1]].chunks == self.chunks[args[1]]
        return primitive in (SLICE, PAD) or (primitive is CONCAT and len(args) <= _PIECES)

    def _mosaic(self, index: int) -> Mosaic:
        """Return a node as boxes of materialised ones."""
        if index in self.mosaics:
            return self.mosaics[index]
        primitive, args, _, params = self.graph.nodes[index]
        if index in self.arrays or not self._only_moves(index):
            if index not in self.arrays:
                self._materialise(index, self.array(index))
            return Mosaic.of(self.arrays[index])
        if primitive is CONCAT:
            return joined(list(map(self._mosaic, args)), *params)
        x = self._mosaic(args[0])
        if primitive is CHUNK_LIKE:
            return x._replace(chunks=self.chunks[args[1]])
        return x.sliced(*params) if primitive is SLICE else x.padded(*params)

    def _room(self, index: int) -> int:
        """Return how many elements one chunk of a node should have at most."""
        return max(1, self.limit * 8 // BITS[self.graph.nodes[index].dtype])

    def _sized(self, index: int, chunks: Chunks) -> Chunks:
        """Split the chunks of a node that will be materialised, if they are too large."""
        if not too_large(chunks, self._room(index)):
            return chunks
        mapped = {axis for each in indexing_maps(self.graph, self.shapes, index) or () for axis in each}
        return within(chunks, self._room(index), [axis for axis in range(len(chunks)) if axis in mapped])

    def _grid(self, index: int) -> Chunks | None:
        """Return the chunks along a node's result axes and reduced axes, or None if it cannot be sliced."""
        node, shape = self.graph.nodes[index], self.shapes[index]
        if node.primitive is BROADCAST_TO or (node.primitive is CONCAT and len(node.args) > _PIECES):
            return None
        maps = indexing_maps(self.graph, self.shapes, index)
        if maps is None or any(0 in self.shapes[each] for each in (index, *node.args)):
            return None
        materialised = node.primitive.kind == "other"
        choices: dict[int, list[tuple[int, ...]]] = {}
        given: dict[int, list[tuple[int, ...]]] = {}
        preferred: dict[int, list[tuple[int, ...]]] = {}
        for arg, indexing_map in zip(node.args, maps, strict=True):
            # A task takes a view as it is, and bounds any copy of it by working in tiles.
            if materialised and arg not in self.arrays and self.graph.nodes[arg].primitive.kind != "view":
                self.chunks[arg] = self._sized(arg, self.chunks[arg])
            chunks, free = self._as_operand(arg, index), self.free.get(arg, ())
            for own, (axis, sizes) in enumerate(zip(indexing_map, chunks, strict=True)):
                if axis is not None:
                    choices.setdefault(axis, []).append(sizes)
                if axis is not None and len(sizes) > 1 and own not in free:
                    given.setdefault(axis, []).append(sizes)
                if axis is not None and len(sizes) > 1 and arg not in self.counting:
                    preferred.setdefault(axis, []).append(sizes)
        if not preferred and not self.counting.isdisjoint(node.args):
            self.counting.add(index)
        extents = [*shape, *[1] * (max(choices, default=-1) + 1 - len(shape))]
        grid, kept = (
            tuple([common_refinement(each.get(axis, [(size,)])) for axis, size in enumerate(extents)])
            for each in (choices, choices | preferred | given)
        )
        grid = grid if too_large(kept, max(self._room(index), largest_block(grid))) else kept
        if node.primitive in PRODUCTS:
            grid = self._with_whole_sums(index, grid, maps)
        self.free[index] = {axis for axis in range(len(shape)) if axis not in given}
        if node.primitive is CONCAT and all(len(each) == 1 for each in grid):
            return None  # Pieces of one chunk each stay chunks of their own.
        if node.primitive is SCATTER and too_large(grid[: len(shape)], self._room(index)):
            return None  # It is the scattered axis that should be cut.
        return (*self._sized(index, grid[: len(shape)]), *grid[len(shape) :]) if materialised else grid

    def _with_whole_sums(self, index: int, grid: Chunks, maps: Sequence[IndexingMap]) -> Chunks:
        """Join a product's inner chunks if they fit, rather than end a pass with a large result."""
        node, shape = self.graph.nodes[index], self.shapes[index]
        whole = (*grid[: len(shape)], *[(sum(sizes),) for sizes in grid[len(shape) :]])
        if whole == grid or math.prod(shape) * BITS[node.dtype] // 8 <= held_bytes():
            return grid
        for arg, axes in zip(node.args, maps, strict=True):
            pairs = zip(axes, self.shapes[arg], strict=True)
            block = math.prod([size if axis is None else max(whole[axis]) for axis, size in pairs])
            if block > self._room(arg):
                return grid
        return whole

    def _as_operand(self, arg: int, index: int) -> Chunks:
        """Return the chunks in which a node reads an operand. A gather has a small table in each task."""
        node, chunks = self.graph.nodes[index], self.chunks[arg]
        if node.primitive is not GATHER or arg == node.args[1] or len(chunks[axis := node.params[0]]) == 1:
            return chunks
        if not is_table(chunks, BITS[node.dtype] // 8, axis, self.shapes[index][axis]):
            return chunks
        if arg not in self.arrays:
            self._materialise(arg, self.array(arg))
        return (*self.chunks[arg][:axis], (self.shapes[arg][axis],), *self.chunks[arg][axis + 1 :])

    def _across_chunks(self, index: int) -> Any:
        """Lower a node that crosses chunks, with Dask's own functions or our replacements."""
        node, shape = self.graph.nodes[index], self.shapes[index]
        if node.primitive is CHUNK_LIKE:
            source, like = node.args
            return chunk_like(
                self.array(source), self.as_made[like] if like in self.as_made else self.array(like)
            )
        if node.primitive is IOTA and len({each for each in self.like.chunks if sum(each) == shape[0]}) == 1:
            return positions(self.like, *shape)
        # Dask mishandles arrays with no elements, and what follows from them needs no computing.
        if 0 in shape or (
            node.primitive not in (SCATTER, PAD) and all(0 in self.shapes[arg] for arg in node.args)
        ):
            return filled(
                self.like, shape, self.backend.dtypes[node.dtype], node.primitive.name in ("prod", "all")
            )
        if node.primitive is GATHER and (chosen := self.best.get((node.args, node.params[0]))) is not None:
            return chosen
        args = [arg for arg in node.args if self.graph.nodes[arg].primitive is not SCALAR]
        operands = list(map(self.array, args))
        if node.primitive is GATHER and (indices := self._known(node.args[1])) is not None:
            operands[1] = indices
        if node.primitive is not CONCAT:  # whose operands meet in no task
            operands = joins.in_one_pass(operands)
        if node.primitive is TOP_K:
            k, axis, largest = node.params
            self.best[(args[0], index), axis], result = top_k(operands[0], k, axis, largest, with_kernels)
        elif node.primitive is SCATTER and (result := self._spread(index, operands[0])) is not None:
            pass
        elif node.primitive is SCATTER:
            result = scatter_reduce(*operands, *node.params, local=with_kernels, like=self.like)
        elif node.primitive is SCATTER_INTO:
            result = scatter_into(*operands, *node.params, local=with_kernels)
        else:
            values = dict(zip(args, operands, strict=True))
            result = self.graph.run_node(index, self.backend, values, self.scalars, self.like)
        report.across_chunks(self.settings, node, operands, result)
        return result

    def _spread(self, index: int, values: Any) -> Any:
        """Scatter within the chunks of the data, if the result is like it and the indices ascend."""
        node = self.graph.nodes[index]
        if self.shapes[index] != self.like.shape or not values.size or len(self.shapes[node.args[1]]) > 1:
            return None
        _, axis, reduce = node.params
        return scatter_ascending(values, self._known(node.args[1]), self.like.chunks[axis], axis, reduce)

    def _known(self, index: int) -> Any:
        """Return a node's value if it follows from arrays in memory, since Dask can plan by known indices."""
        root = Cut(index, (None,) * len(self.shapes[index]))
        sliced = slice_graph(
            self.graph, self.shapes, [root], lambda node: self.graph.nodes[node].primitive is INPUT
        )
        values = [node in self.arrays and stages.in_memory(self.arrays[node]) for node, _ in sliced.inputs]
        if not values or any(type(x) is not np.ndarray for x in values):
            return None
        backend = backend_of(values[0])
        try:
            return backend.without_warnings(sliced.graph.replay, backend, values, self.scalars)[0]
        except IndexError:  # It is raised again when the result is computed.
            return None

    def outputs(self) -> list[Any]:
        """Return the graph's outputs. Those that are far smaller than their inputs share their tasks."""
        pending = {index: self.chunks[index] for index in self.graph.outputs if index not in self.arrays}
        moved = set(self.mosaics)  # Slices of one chunk each may come from anywhere, so they share no task.
        for i, node in enumerate(self.graph.nodes):
            if i not in self.arrays and not moved.isdisjoint(node.args):
                moved.add(i)
        small = {
            i: grid
            for i, grid in pending.items()
            if 8 * largest_block(grid) <= largest_block(self.like.chunks)
            and (i not in moved or numbered(grid)[1])
        }
        if len(small) > 1:
            self._together(small)
        return [self.as_made[i] if i in self.as_made else self.array(i) for i in self.graph.outputs]

    def array(self, index: int) -> Any:
        """Return a node as a Dask array."""
        if index in self.arrays:
            return self.arrays[index]
        if index in self.mosaics:
            return self.mosaics[index].array()
        chunks = self._sized(index, self.chunks[index])
        dims, grid = numbered(chunks)
        dtype = self.backend.dtypes[self.graph.nodes[index].dtype]
        return self._tasks([Cut(index, dims)], grid, _labels(dims), chunks, dtype)

    def _together(self, grids: dict[int, Chunks]) -> None:
        """Compute nodes in shared tasks wherever their chunks agree, and combine any partial results."""
        groups: dict[tuple[Chunks, Dims], list[Cut]] = {}
        for index, grid in grids.items():
            (dims, cuts), rank = numbered(grid), len(self.shapes[index])
            consumed = tuple([cut for cut in dims[rank:] if cut is not None])
            groups.setdefault((cuts, consumed), []).append(Cut(index, dims[:rank], dims[rank:]))
        found = {}
        for (cuts, reduced), roots in groups.items():
            labels, ones = _labels(tuple(range(len(cuts)))), tuple([(1,) * len(sizes) for sizes in cuts])
            results = self._tasks(roots, cuts, labels, ones, None)
            if reduced:
                results = self._combined(results, roots, cuts, reduced)
                labels = tuple([label for cut, label in enumerate(labels) if cut not in reduced])
            labels += tuple([f"spare{axis}" for axis in range(results.ndim - len(labels))])
            for place, (index, dims, _) in enumerate(roots):
                chunks, dtype = grids[index][: len(dims)], self.backend.dtypes[self.graph.nodes[index].dtype]
                pick = functools.partial(picked, place)
                found[index] = self._layer(pick, [results, labels], _labels(dims), chunks, dtype, "result")
        for index, array in found.items():
            self._materialise(index, array)

    def _result_bytes(self, roots: Sequence[Cut], grid: Chunks) -> int:
        nodes = self.graph.nodes
        return sum(report.block_bytes(self.shapes[i], dims, grid, nodes[i].dtype) for i, dims, _ in roots)

    def _combined(self, parts: Any, roots: Sequence[Cut], cuts: Chunks, consumed: Dims) -> Any:
        nodes = [self.graph.nodes[root.node] for root in roots]
        size = self._result_bytes(roots, cuts)
        step = functools.partial(combined, [combiner(node) or "" for node in nodes])
        fan_in = max(2, min(_FAN_IN, self.limit // max(size, 1)))
        options = {"split_every": fan_in, "concatenate": False, "name": "combine"}
        return da.reduction(parts, as_it_is, step, consumed, dtype=parts.dtype, **options)

    def _tasks(
        self, roots: Sequence[Cut], grid: Chunks, labels: tuple[str, ...], chunks: Chunks, dtype: Any
    ) -> Any:
        """Compute some nodes on every block of a grid. With no ``dtype``, the tasks give `Results`."""
        made = self.arrays, self.mosaics
        for index in invariants(self.graph, self.shapes, self.chunks, *made, roots, len(grid)):
            known = None if index in self.arrays else self._known(index)
            self.arrays[index] = computed_once(self.array(index)) if known is None else lazy(known)
        sliced = slice_graph(
            self.graph, self.shapes, roots, lambda node: any(node in each for each in made), iotas=True
        )
        wanted = [
            tuple(
                [(n,) if cut is None else grid[cut] for n, cut in zip(self.shapes[node], cuts, strict=True)]
            )
            for node, cuts in sliced.inputs
        ]
        sources = in_chunks([self.mosaics.get(node) or self.array(node) for node, _ in sliced.inputs], wanted)
        pairs = zip(joins.in_one_pass(sources), sliced.inputs, strict=True)
        operands = [each for x, (_, cuts) in pairs for each in (x, _labels(cuts))]
        task = Task(
            sliced.graph, self.scalars, Settings(self.settings.fuse, threaded=not grid), dtype is None
        )
        if dtype is None:  # Dask joins the reads to a task only if its result has all its operands' axes.
            whole = sorted({label for each in operands[1::2] for label in each}.difference(labels))
            labels, chunks = (*labels, *whole), (*chunks, *[(1,)] * len(whole))
        array = self._layer(task, operands, labels, chunks, dtype, "fused")
        if dtype is None:
            array.dask.layers[array.name].collection_annotations[RESULT_BYTES] = self._result_bytes(
                roots, grid
            )
        (array,) = joins.bounded([array])
        report.tasks(self.settings, sliced.graph, sources, array)
        return array

    def _layer(
        self, task: Any, operands: list[Any], labels: tuple[str, ...], chunks: Chunks, dtype: Any, name: str
    ) -> Any:
        # The last operand names the result's axes. With blockwise's new_axes instead, Dask's optimiser would
        # drop chunks from a later operation that broadcasts along one of them.
        return da.blockwise(
            task,
            labels,
            *operands,
            *(ArrayChunkShapeDep(chunks), labels),
            token=OURS + name,
            align_arrays=False,
            adjust_chunks=dict(zip(labels, chunks, strict=True)),
            meta=meta(self.like, len(chunks), dtype or np.uint8),
        )


class ChunkedRunner(Runner):
    """Runs a graph on Dask arrays, lazily."""

    def run(self, inputs: Sequence[Any], settings: Settings) -> list[Any]:
        return Builder(self, inputs, settings).outputs()
