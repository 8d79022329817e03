"""Lowers a contraction to the GEMM kernel: picks the row and column operands, and the block sizes."""

import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...backends import Shape
from ...backends.openmp import OpenMp
from ...base.cache import BoundedCache
from ...base.dtypes import BITS
from ...base.labels import Labels, groups_of, label_sizes
from ...base.settings import Settings
from ...compiler.loop_nest import dense_strides
from ...compiler.steps import LibraryCallStep, Scalars, dense_copy, new_array
from ...compiler.target import Target
from ...ir.graph import Graph, Node
from .blocking import even_block
from .gemm import BLOCK, DEPTH, REGISTER_BLOCKS, SCRATCH, GemmSpec, Word, compile_gemm
from .jit import VECTOR_BYTES, Compiled
from .launch import Grid, custom_grid

# With fewer parts than this, the summed axes are split too (split-K), in shares of at least this many terms.
_ENOUGH_PARTS, _LEAST_SHARE = 32, 4 * DEPTH
_pack_addresses = struct.Struct("3Q").pack


class _Plan(NamedTuple):
    """How to run on operands of one layout."""

    swapped: bool
    #: The order in memory to copy the first operand into, if its terms lie far apart.
    order: list[int] | None
    shares: int
    #: Keeps the code alive: the grid holds only its address, and a cache may drop it.
    kernel: Compiled
    grid: Grid
    words: bytes


def _walk(letters: Sequence[str], sizes: dict[str, int], strides: dict[str, int]) -> list[int]:
    axes: list[int] = []
    for letter in reversed(letters):
        if axes and strides[letter] == axes[-2] * axes[-1]:
            axes[-2] *= sizes[letter]
        else:
            axes += [sizes[letter], strides[letter]]
    return [len(axes) // 2, *axes] if axes else [1, 1, 0]


class _Orientation:
    """One choice of which operand gives the GEMM's rows and which its columns."""

    def __init__(self, labels: Labels, strides: Sequence[Shape], sizes: dict[str, int], dtype: str) -> None:
        self.sizes, self.dtype, self.item = sizes, dtype, BITS[dtype] // 8
        self.strides = [dict(zip(*pair, strict=True)) for pair in zip(labels, strides, strict=True)]
        groups = [[letter for letter in group if sizes[letter] > 1] for group in groups_of(labels)]
        self.stack, self.rows, self.columns, self.terms = groups
        self.counts = [
            math.prod(map(sizes.__getitem__, each)) for each in (self.rows, self.columns, self.terms)
        ]
        self.order = None
        choppy = (
            _walk(self.terms, sizes, self.strides[0])[1] < min(16, self.counts[2]) and self.counts[1] >= 256
        )
        if self._step(0, self.terms) > 2 or choppy:
            slowest = [letter for letter in labels[0] if letter not in self.terms] + self.terms
            self.order = list(map(labels[0].index, slowest))
            dense = dense_strides([sizes[letter] for letter in labels[0]], self.order, dtype)
            self.strides[0] = dict(zip(labels[0], dense, strict=True))
        self.lanes = VECTOR_BYTES // self.item
        self.spec = GemmSpec(
            dtype, *min(REGISTER_BLOCKS, key=self._work), 2 if self._step(1, self.columns) == 2 else 1
        )

    def _step(self, array: int, letters: Sequence[str]) -> float:
        return abs(self.strides[array][letters[-1]]) / self.item if letters else 1

    def _work(self, block: tuple[int, int]) -> int:
        rows, width = block[0], block[1] * self.lanes
        return -(-self.counts[0] // rows) * rows * -(-self.counts[1] // width) * width * self.counts[2]

    def cost(self) -> float:
        """Estimate the cycles: to multiply, to pack the columns, to write the result and to copy the rows."""
        rows, columns, terms = self.counts
        packing = columns * terms * -(-rows // BLOCK) * (0.3 if self._step(1, self.columns) <= 2 else 1)
        writing = rows * columns * (0.3 if self._step(2, self.columns) == 1 else 2)
        copying = 2 * rows * terms if self.order else 0
        return self._work(self.spec[1:3]) / (2 * self.lanes) + packing + writing + copying

    def plan(self, swapped: bool, openmp: OpenMp | None) -> _Plan:
        (rows, columns, terms), spec = self.counts, self.spec
        height, width = spec.rows, spec.vectors * self.lanes
        row_block = even_block(-(-rows // height), BLOCK // height) * height
        column_block = even_block(-(-columns // width), BLOCK // width) * width
        stack = math.prod(map(self.sizes.__getitem__, self.stack))
        parts = stack * -(-rows // row_block) * -(-columns // column_block)
        share = even_block(terms, max(_LEAST_SHARE, -(-terms // max(1, _ENOUGH_PARTS // parts))))
        shares = -(-terms // share)
        words = [rows, columns, terms, row_block, column_block, even_block(share, DEPTH), share]
        words.append(stack * rows * columns * self.item)
        groups = [(self.stack, (0, 1, 2)), (self.rows, (0, 2)), (self.columns, (1, 2)), (self.terms, (0, 1))]
        walks: list[int] = []
        for letters, arrays in groups:
            for array in arrays:
                words.append(len(Word) + len(walks))
                walks += _walk(letters, self.sizes, self.strides[array])
        work = row_block * column_block * share // 2
        kernel = compile_gemm(spec)
        grid = custom_grid(kernel.addresses["part"], parts * shares, work, openmp, SCRATCH)
        packed = struct.pack(f"{len(words) + len(walks)}q", *words, *walks)
        return _Plan(swapped, self.order, shares, kernel, grid, packed)


class ContractStep(LibraryCallStep):
    def __init__(self, target: Target, graph: Graph, shapes: Sequence[Shape], index: int) -> None:
        super().__init__(target, graph, shapes, index)
        self.plans: BoundedCache[Any, _Plan] = BoundedCache(8)

    @staticmethod
    def covers(graph: Graph, node: Node) -> bool:
        return node.dtype in ("float32", "float64")

    def _plan(self, a: Any, b: Any, key: tuple[Shape, Shape]) -> _Plan:
        (first, second, result), dtype = self.node.params[0], self.node.dtype
        sizes = label_sizes(a.shape, b.shape, self.node.params[0])
        strides = dense_strides(self.shape, range(len(self.shape)), dtype)
        straight = _Orientation((first, second, result), [*key, strides], sizes, dtype)
        swapped = _Orientation((second, first, result), [*key[::-1], strides], sizes, dtype)
        best = min(straight, swapped, key=_Orientation.cost)
        return self.plans.keep(key, best.plan(best is swapped, self.backend.openmp))

    def compute(self, values: dict[int, Any], scalars: Scalars, settings: Settings) -> Any:
        backend, (a, b) = self.backend, [values[node] for node in self.reads]
        key = self.target.strides(a), self.target.strides(b)
        plan = self.plans.get(key) or self._plan(a, b, key)
        a, b = (b, a) if plan.swapped else (a, b)
        a = a if plan.order is None else dense_copy(self.target, a, scalars, settings, plan.order)
        result = new_array(
            self.target, self.shape if plan.shares == 1 else (plan.shares, *self.shape), self.node.dtype
        )
        if settings.log is not None:
            settings.note(f"kernel: contract -> {self.node.dtype}{list(self.shape)}")
            settings.note(f"  pass in {plan.grid.blocks} part(s)")
        plan.grid.run(
            _pack_addresses(*map(self.target.address, (a, b, result))) + plan.words, settings.threaded
        )
        return result if plan.shares == 1 else backend.finish(backend.without_warnings(result.sum, 0))
