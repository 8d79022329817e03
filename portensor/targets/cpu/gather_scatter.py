"""The steps that launch the custom kernels for gather, scatter and top-k."""

import itertools
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...backends import Shape
from ...backends.numpy import BACKEND as NUMPY
from ...backends.summation import BLOCK, piles_up
from ...base.dtypes import HALVES
from ...base.indices import identity
from ...base.settings import Settings, changed
from ...base.shapes import resized
from ...compiler.compile import run_fused
from ...compiler.steps import LibraryCallStep, Scalars, dense_copy, new_array, reshaped
from ...compiler.target import Target
from ...ir.graph import Graph, Node
from ...primitives.distances import DISTANCES, distances
from ...primitives.gather_scatter import GATHER, SCATTER, SCATTER_INTO
from ...primitives.order import TOP_K
from .custom_kernels import Inner, compile_gather, compile_scatter, compile_top_k
from .jit import Compiled
from .launch import custom_grid
from .pool import thread_count

# About how many bytes one part moves, and how long a row must be to be moved as one.
_PART_BYTES, _ROW_BYTES = 1 << 18, 32


def _one_step(shape: Shape, strides: Shape) -> int | None:
    """Return the stride of some axes merged into one, or None if they cannot be merged."""
    axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
    if any(outer != size * inner for (_, outer), (size, inner) in itertools.pairwise(axes)):
        return None
    return axes[-1][1] if axes else 0


def new_zeros(target: Target, shape: Shape, dtype: str) -> Any:
    """Allocate zeros in row-major order."""
    if target.backend is NUMPY:
        return np.zeros(shape, dtype)  # whose pages are cleared only when they are touched
    zeros = new_array(target, shape, dtype)
    zeros[...] = 0
    return zeros


class CustomKernelStep(LibraryCallStep):
    """A step that launches a custom kernel. It can fall back to the library call."""

    @staticmethod
    def covers(graph: Graph, node: Node) -> bool:
        return graph.nodes[node.args[0]].dtype not in ("bool", *HALVES)

    def steps(self, x: Any, shape: Shape, axis: int) -> list[int] | None:
        """Return a custom kernel's strides for ``x`` broadcast to ``shape``. A vector lies along ``axis``."""
        strides = self.target.strides(x)
        if x.ndim == 1:
            return [0, strides[0], 0, 1, 0]
        strides = tuple([0 if size == 1 else stride for size, stride in zip(x.shape, strides, strict=True)])
        after = _one_step(shape[axis + 1 :], strides[axis + 1 :])
        for split in range(axis + 1):
            slow, fast = (
                _one_step(shape[each], strides[each]) for each in (slice(split), slice(split, axis))
            )
            if slow is not None and fast is not None and after is not None:
                return [fast, strides[axis], after, math.prod(shape[split:axis]), slow]
        return None

    def in_rows(self, x: Any, shape: Shape, scalars: Scalars, settings: Settings) -> Any:
        """Reshape an array, and copy it unless its last axis is contiguous."""
        x = reshaped(self.target, x, shape, scalars, settings)
        contiguous = shape[-1] == 1 or self.target.strides(x)[-1] == x.itemsize
        return x if contiguous else dense_copy(self.target, x, scalars, settings)

    def launch(
        self, kernel: Compiled, parts: int, work: int, words: Sequence[int], settings: Settings
    ) -> None:
        if settings.log is not None:
            settings.note(f"kernel: {self.node.primitive} -> {self.node.dtype}{list(self.shape)}")
            settings.note(f"  pass in {parts} part(s)")
        custom_grid(kernel.addresses["part"], parts, work // parts, self.backend.openmp).run(
            struct.pack(f"{len(words)}q", *words), settings.threaded
        )


def _inner(width: int, item: int, steps: Sequence[int], index_steps: Sequence[int]) -> Inner:
    row = steps[2] == item and not index_steps[2] and width * item >= _ROW_BYTES
    return "one" if width == 1 else "row" if row else "any"


class GatherStep(CustomKernelStep):
    @staticmethod
    def covers(graph: Graph, node: Node) -> bool:
        return True

    def compute(self, values: dict[int, Any], scalars: Scalars, settings: Settings) -> Any:
        (x, indices), (axis,), shape = [values[node] for node in self.reads], self.node.params, self.shape
        if self.steps(x, shape, axis) is None and 4 * math.prod(shape) >= math.prod(x.shape):
            x = dense_copy(self.target, x, scalars, settings)
        steps, index_steps = self.steps(x, shape, axis), self.steps(indices, shape, axis)
        if steps is None or index_steps is None or indices.itemsize != 8:
            return super().compute(values, scalars, settings)
        outer, width, item = math.prod(shape[:axis]), math.prod(shape[axis + 1 :]), x.itemsize
        result, run = new_array(self.target, shape, self.node.dtype), max(1, _PART_BYTES // (width * item))
        words = [*map(self.target.address, (result, x, indices))]
        words += [outer, shape[axis], width, x.shape[axis], run]
        kernel = compile_gather(item, _inner(width, item, steps, index_steps))
        parts = -(-outer * shape[axis] // run)
        self.launch(kernel, parts, 4 * math.prod(shape), [*words, *steps, *index_steps], settings)
        return result


class ScatterStep(CustomKernelStep):
    def __init__(self, target: Target, graph: Graph, shapes: Sequence[Shape], index: int) -> None:
        super().__init__(target, graph, shapes, index)
        self.axis, self.reduce = self.node.params[-2:]
        #: Where the values are among the operands.
        self.place = 0 if self.node.primitive is SCATTER else 2

    def _operand(
        self, place: int, values: dict[int, Any], shape: Shape, *context: Any
    ) -> tuple[Any, list[int]]:
        x = values[self.reads[place]]
        if self.steps(x, shape, self.axis) is None:
            x = dense_copy(self.target, x, *context)
        return x, self.steps(x, shape, self.axis) or []

    def _start(self, values: dict[int, Any], dtype: str, scalars: Scalars, settings: Settings) -> Any:
        if self.place and dtype == self.node.dtype:
            return dense_copy(self.target, values[self.reads[0]], scalars, settings)
        if not self.place and self.reduce == "add":
            return new_zeros(self.target, self.shape, dtype)
        total = new_array(self.target, self.shape, dtype)
        total[...] = (
            values[self.reads[0]] if self.place else identity(self.backend.xp, self.reduce, total.dtype)
        )
        return total

    def compute(self, values: dict[int, Any], scalars: Scalars, settings: Settings) -> Any:
        shape, axis, dtype = tuple(values[self.reads[self.place]].shape), self.axis, self.node.dtype
        if values[self.reads[1]].itemsize != 8 or (dtype == "uint64" and self.reduce == "min"):
            return super().compute(values, scalars, settings)
        (updates, steps), (indices, index_steps) = (
            self._operand(place, values, shape, scalars, settings) for place in (self.place, 1)
        )
        outer, width, size = math.prod(shape[:axis]), math.prod(shape[axis + 1 :]), self.shape[axis]
        wide = (self.reduce, dtype) == ("add", "float32") and (
            piles_up(self.backend.to_host(indices), size) if indices.ndim == 1 else shape[axis] > BLOCK
        )
        total = self._start(values, total_dtype := "float64" if wide else dtype, scalars, settings)
        inner = _inner(width, updates.itemsize, steps, index_steps)
        threads = thread_count(self.backend.openmp) if settings.threaded else 1
        owners = min(threads, size) if inner == "row" and outer < threads else 1
        run = max(1, _PART_BYTES // (shape[axis] * width * updates.itemsize))
        words = [*map(self.target.address, (total, updates, indices)), outer, shape[axis], width, size]
        words += [run, owners, -(-size // owners), *steps, *index_steps]
        kernel = compile_scatter(dtype, total_dtype, self.reduce, inner)
        self.launch(kernel, -(-outer // run) * owners, 4 * math.prod(shape), words, settings)
        return self.backend.without_warnings(self.backend.astype, total, dtype)


class TopKStep(CustomKernelStep):
    def compute(self, values: dict[int, Any], scalars: Scalars, settings: Settings) -> Any:
        x, (k, axis, largest), backend = values[self.reads[0]], self.node.params, self.backend
        others = [each for each in range(x.ndim) if each != axis]

        def row_step(x: Any) -> int | None:
            strides = self.target.strides(x)
            step = _one_step(tuple(x.shape[each] for each in others), tuple(strides[each] for each in others))
            return step if strides[axis] == x.itemsize else None

        if row_step(x) is None:
            x = dense_copy(self.target, x, scalars, settings, [*others, axis])
        size, rows = x.shape[axis], math.prod(resized(x.shape, axis, 1))
        run = max(1, _PART_BYTES // (size * x.itemsize))
        parts = -(-rows // run)
        result = new_array(self.target, self.shape, "int64", [*others, axis])
        keys = np.empty(parts * k, np.int64)
        words = [self.target.address(result), NUMPY.address(keys), self.target.address(x)]
        words += [rows, size, k, run]
        kernel = compile_top_k(backend.names[x.dtype], largest)
        self.launch(kernel, parts, rows * (2 * size + 200 * k), [*words, row_step(x) or 0], settings)
        return result


class DistancesStep(CustomKernelStep):
    def compute(self, values: dict[int, Any], scalars: Scalars, settings: Settings) -> Any:
        def fused(function: Any, *arrays: Any) -> Any:
            return run_fused(function, function, arrays)

        with changed(**settings._asdict()):
            a, b = [values[node] for node in self.reads]
            return distances(a, b, fused)


#: The lowering of each primitive.
STEPS: dict[Any, type[LibraryCallStep]] = {
    DISTANCES: DistancesStep,
    GATHER: GatherStep,
    SCATTER: ScatterStep,
    SCATTER_INTO: ScatterStep,
    TOP_K: TopKStep,
}
