"""The steps that launch the custom kernels for gather, scatter and top-k."""

import itertools
import math
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ...backends import Shape, array_namespace
from ...backends.numpy import BACKEND as NUMPY
from ...backends.summation import BLOCK, piles_up
from ...base.cache import BoundedCache
from ...base.dtypes import BITS, HALVES
from ...base.indices import identity
from ...base.settings import Settings, changed
from ...base.shapes import resized
from ...compiler.compile import run_fused
from ...compiler.loop_nest import dense_strides
from ...compiler.steps import LibraryCallStep, Scalars, dense_copy, new_array, reshaped
from ...compiler.target import Target
from ...ir.graph import Graph, Node
from ...primitives.distances import AWAY_FROM, DISTANCES, away_from, distances
from ...primitives.gather_scatter import CHECK_INDICES, GATHER, SCALED_SUMS, SCATTER, SCATTER_INTO
from ...primitives.order import TOP_K
from .custom_kernels import Inner, compile_gather, compile_scatter, compile_top_k
from .jit import Compiled
from .launch import custom_grid
from .pool import thread_count

# About how many bytes one part moves, and how long a row must be to be moved as one.
_PART_BYTES, _ROW_BYTES = 1 << 18, 32
# From this many elements, zeros are left to the system, which clears only the pages that are touched.
_LAZY_ZEROS = 1 << 23


def one_step(shape: Shape, strides: Shape) -> int | None:
    """Return the stride of some axes merged into one, or None if they cannot be merged."""
    axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
    if any(outer != size * inner for (_, outer), (size, inner) in itertools.pairwise(axes)):
        return None
    return axes[-1][1] if axes else 0


@lru_cache(maxsize=1024)
def _steps(own: Shape, strides: Shape, shape: Shape, axis: int) -> Shape | None:
    if len(own) == 1:
        return 0, strides[0], 0, 1, 0
    strides = tuple([0 if size == 1 else stride for size, stride in zip(own, strides, strict=True)])
    after = one_step(shape[axis + 1 :], strides[axis + 1 :])
    for split in range(axis + 1):
        slow, fast = (one_step(shape[each], strides[each]) for each in (slice(split), slice(split, axis)))
        if slow is not None and fast is not None and after is not None:
            return fast, strides[axis], after, math.prod(shape[split:axis]), slow
    return None


# A grid holds only numbers, so any kernel at that address may use it.
_grid = lru_cache(maxsize=256)(custom_grid)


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

    def run(self, values: dict[int, Any], scalars: Scalars, settings: Settings, into: Any = None) -> None:
        if into is not None and self.target.strides(into) == dense_strides(
            self.shape, range(into.ndim), self.node.dtype
        ):
            values[self.results[0]] = into  # for `new_result` to find
        super().run(values, scalars, settings)
        if into is not None and values[self.results[0]] is not into:
            self.backend.write(into, values[self.results[0]])
            values[self.results[0]] = into

    def new_result(self, values: dict[int, Any]) -> Any:
        """Return an array to fill, in row-major order: the one that the step writes into, or a new one."""
        given = values.get(self.results[0])
        return new_array(self.target, self.shape, self.node.dtype) if given is None else given

    def steps(self, x: Any, shape: Shape, axis: int) -> Shape | None:
        """Return a custom kernel's strides for ``x`` broadcast to ``shape``. A vector lies along ``axis``."""
        return _steps(tuple(x.shape), self.target.strides(x), shape, axis)

    def in_rows(self, x: Any, shape: Shape, scalars: Scalars, settings: Settings) -> Any:
        """Reshape an array, and copy it unless its last axis is contiguous."""
        x = reshaped(self.target, x, shape, scalars, settings)
        contiguous = shape[-1] == 1 or self.target.strides(x)[-1] == x.itemsize
        return x if contiguous else dense_copy(self.target, x, scalars, settings)

    def launch(
        self,
        kernel: Compiled,
        parts: int,
        work: int,
        words: Sequence[int],
        settings: Settings,
        scratch: int = 0,
    ) -> None:
        if settings.log is not None:
            settings.note(f"kernel: {self.node.primitive} -> {self.node.dtype}{list(self.shape)}")
            settings.note(f"  pass in {parts} part(s)")
        _grid(kernel.addresses["part"], parts, work // parts, self.backend.openmp, scratch).run(
            struct.pack(f"{len(words)}q", *words), settings.threaded
        )


def _bounds(indices: Any) -> tuple[Any, Any]:
    xp = array_namespace(indices)
    return xp.min(indices), xp.max(indices)


class CheckIndicesStep(LibraryCallStep):
    """One pass on all the threads settles the usual case. The library takes the rest, and raises."""

    def compute(self, values: dict[int, Any], scalars: Scalars, settings: Settings) -> Any:
        indices = values[self.reads[0]]
        if math.prod(self.shape) * 8 >= 4 * _PART_BYTES and self.dtypes == ["int64"]:
            with changed(**settings._asdict()):
                low, high = map(int, run_fused(_bounds, _bounds, [indices]))
            if low >= 0 and high < self.node.params[0]:
                return indices
        return super().compute(values, scalars, settings)


def _inner(width: int, item: int, steps: Sequence[int], index_steps: Sequence[int]) -> Inner:
    row = steps[2] == item and not index_steps[2] and width * item >= _ROW_BYTES
    return "one" if width == 1 else "row" if row else "any"


class _Launch(NamedTuple):
    """All of a launch that follows from the layout of its arrays. The words come after their addresses."""

    kernel: Compiled
    parts: int
    words: Sequence[int]
    scratch: int = 0


@lru_cache(maxsize=256)
def _gather_launch(
    shape: Shape, axis: int, size: int, item: int, steps: Shape, index_steps: Shape
) -> _Launch:
    outer, width = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    if shape[axis] == width == 1 and outer == steps[3] == index_steps[3]:
        # With one element of each line, the loop over the lines goes inside.
        steps, index_steps = ((0, each[1], each[0], 1, 0) for each in (steps, index_steps))
        outer, width = 1, outer
    run = max(1, _PART_BYTES // (width * item))
    kernel = compile_gather(item, _inner(width, item, steps, index_steps))
    words = (outer, shape[axis], width, size, run, *steps, *index_steps)
    return _Launch(kernel, -(-outer * shape[axis] // run), words)


class GatherStep(CustomKernelStep):
    writes_into = True

    @staticmethod
    def covers(graph: Graph, node: Node) -> bool:
        return True

    def compute(self, values: dict[int, Any], scalars: Scalars, settings: Settings) -> Any:
        (x, indices), (axis,), shape = [values[node] for node in self.reads], self.node.params, self.shape
        steps, index_steps = self.steps(x, shape, axis), self.steps(indices, shape, axis)
        if steps is None and 4 * math.prod(shape) >= math.prod(x.shape):
            steps = self.steps(x := dense_copy(self.target, x, scalars, settings), shape, axis)
        if steps is None or index_steps is None or indices.itemsize != 8:
            return super().compute(values, scalars, settings)
        kernel, parts, words, _ = _gather_launch(shape, axis, x.shape[axis], x.itemsize, steps, index_steps)
        addresses = map(self.target.address, (result := self.new_result(values), x, indices))
        self.launch(kernel, parts, 4 * math.prod(shape), [*addresses, *words], settings)
        return result


class ScatterStep(CustomKernelStep):
    writes_into = True

    def __init__(self, target: Target, graph: Graph, shapes: Sequence[Shape], index: int) -> None:
        super().__init__(target, graph, shapes, index)
        self.axis, last = self.node.params[-2:]
        self.reduce: str = "add" if self.node.primitive is SCALED_SUMS else last
        self.scale: float = last if self.node.primitive is SCALED_SUMS else 1.0
        #: Where the values are among the operands.
        self.place = 2 if self.node.primitive is SCATTER_INTO else 0
        self.values_shape = shapes[self.reads[self.place]]
        self.launches: BoundedCache[Any, _Launch] = BoundedCache(8)

    def _operand(self, place: int, values: dict[int, Any], shape: Shape, *context: Any) -> tuple[Any, Shape]:
        x = values[self.reads[place]]
        if (steps := self.steps(x, shape, self.axis)) is None:
            steps = self.steps(x := dense_copy(self.target, x, *context), shape, self.axis)
        return x, steps or ()

    def _start(self, values: dict[int, Any], scalars: Scalars, settings: Settings) -> tuple[Any, Any]:
        """Return the result, and the array that its totals start as, or None for the identity."""
        shape, dtype = self.shape, self.node.dtype
        if self.place:
            x = values[self.reads[0]]
            if self.target.strides(x) == dense_strides(shape, range(len(shape)), dtype):
                return self.new_result(values), x
            return (dense_copy(self.target, x, scalars, settings),) * 2
        if self.reduce == "add" and self.backend is NUMPY and math.prod(shape) > _LAZY_ZEROS:
            return (np.zeros(shape, dtype),) * 2
        return self.new_result(values), None

    def _plan(self, steps: Shape, index_steps: Shape, wide: bool, threads: int) -> _Launch:
        shape, axis, dtype = self.values_shape, self.axis, self.node.dtype
        outer, width, size = math.prod(shape[:axis]), math.prod(shape[axis + 1 :]), self.shape[axis]
        item = BITS[dtype] // 8
        row, inner = width * item, _inner(width, item, steps, index_steps)
        # Owners keep their totals in the cache. Each reads every index, so that must be little of the work.
        reads = shape[axis] * (1 if inner == "row" else width)
        owners = max(1, min(size * row // (2 * _PART_BYTES), max(size, shape[axis]) * row // (128 * reads)))
        if inner == "row" and outer < threads:  # The threads get equal numbers of them.
            owners += -owners % threads
        owners = min(size, owners)
        run, share = max(1, _PART_BYTES // (max(shape[axis], size) * row)), -(-size // owners)
        fill = np.asarray(0 if self.place else identity(NUMPY.xp, self.reduce, np.dtype(dtype)), dtype)
        words = [outer, shape[axis], width, size, run, owners, share]
        words += [int(x.view(f"i{x.itemsize}")) for x in (fill, np.float64(self.scale))]
        kernel = compile_scatter(dtype, "float64" if wide else dtype, self.reduce, inner, self.scale != 1)
        parts = -(-outer // run) * owners
        return _Launch(kernel, parts, [*words, *steps, *index_steps], 8 * share * width * wide)

    def compute(self, values: dict[int, Any], scalars: Scalars, settings: Settings) -> Any:
        shape, axis = self.values_shape, self.axis
        if values[self.reads[1]].itemsize != 8:
            return super().compute(values, scalars, settings)
        (updates, steps), (indices, index_steps) = (
            self._operand(place, values, shape, scalars, settings) for place in (self.place, 1)
        )
        wide = (self.reduce, self.node.dtype) == ("add", "float32") and shape[axis] > BLOCK
        wide = wide and (indices.ndim > 1 or piles_up(self.target.tile_view(indices), self.shape[axis]))
        key = steps, index_steps, wide, thread_count(self.backend.openmp) if settings.threaded else 1
        kernel, parts, words, scratch = self.launches.get(key) or self.launches.keep(key, self._plan(*key))
        result, start = self._start(values, scalars, settings)
        addresses = [0 if x is None else self.target.address(x) for x in (result, updates, indices, start)]
        work = 4 * math.prod(shape) + math.prod(self.shape)
        self.launch(kernel, parts, work, [*addresses, *words], settings, scratch)
        return result


class TopKStep(CustomKernelStep):
    def compute(self, values: dict[int, Any], scalars: Scalars, settings: Settings) -> Any:
        x, (k, axis, largest), backend = values[self.reads[0]], self.node.params, self.backend
        others = [each for each in range(x.ndim) if each != axis]

        def row_step(x: Any) -> int | None:
            strides = self.target.strides(x)
            step = one_step(tuple(x.shape[each] for each in others), tuple(strides[each] for each in others))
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
            function: Any = distances if self.node.primitive is DISTANCES else away_from
            return function(*[values[node] for node in self.reads], fused)


#: The lowering of each primitive.
STEPS: dict[Any, type[LibraryCallStep]] = {
    AWAY_FROM: DistancesStep,
    CHECK_INDICES: CheckIndicesStep,
    DISTANCES: DistancesStep,
    GATHER: GatherStep,
    SCALED_SUMS: ScatterStep,
    SCATTER: ScatterStep,
    SCATTER_INTO: ScatterStep,
    TOP_K: TopKStep,
}
