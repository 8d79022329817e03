"""Custom kernels for sparse products (SpMM and SDDMM) that do not materialise the terms.

They view a dense array as contiguous rows. Floats accumulate in 64 bits, in an order that does not depend on
the number of threads. On an index out of range, a kernel sets a flag and stays inside its arrays.
"""

import ctypes
import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...backends import Shape
from ...backends.numpy import BACKEND as NUMPY
from ...backends.numpy_internals import array_at
from ...base.dtypes import BITS, KIND
from ...base.settings import Settings
from ...compiler.llvm.builder import Function, Value, Variable
from ...compiler.llvm.expressions import astype
from ...compiler.loop_nest import dense_strides
from ...compiler.steps import LibraryCallStep, Scalars, dense_copy, new_array
from ...compiler.target import Target
from ...ir.graph import Graph
from ...primitives.sparse import SAMPLED_PRODUCT, SPARSE_PRODUCT
from .custom_kernels import begin_part, pointer, prefetch
from .gather_scatter import CustomKernelStep, new_zeros
from .jit import Compiled

# How many elements of a row are held in registers, and the prefetch distance in entries.
_LANES, _AHEAD = 32, 12
# About how many products make a part, and the most sets of totals that unsorted entries are added into.
_PART, _GROUPS = 1 << 16, 8
# About how many totals take as long to clear and collect as one entry takes to sort.
_SORTING = 32


def _wide(dtype: str) -> str:
    return "float64" if KIND[dtype] == "f" else dtype


def _index(indices: Value, dtype: str, entry: Value) -> Value:
    return astype((indices + entry * (BITS[dtype] // 8)).load(dtype), "int64")


def _strips(code: Function, width: Value, long: bool, rest: int) -> Iterator[tuple[Value, int]]:
    """Yield the start and lanes of each strip of a row: full strips of `_LANES`, then the ``rest``."""
    if long:
        with code.loop(0, width - rest, _LANES) as start:
            yield start, _LANES
    if rest:
        yield width - rest if long else code.constant(0), 0 if rest == 1 else rest


def _checked(flag: Value, index: Value, size: Value) -> Value:
    """Return an index if it is in range. Otherwise raise the flag, and return 0."""
    code, safe = flag.code, Variable(index)
    with code.when(index.view("uint64") >= size.view("uint64")):
        flag.store(code.constant(1))
        safe.set(0)
    return safe.get()


def _prefetch_row(row: Value, lanes: int, item: int) -> None:
    for offset in range(0, lanes * item if lanes * item >= 16 else 0, 64):
        prefetch(row + offset)


@functools.cache
def _sorted(dtype: str, index_dtype: str, long: bool, rest: int) -> Compiled:
    """Compile the product for entries that are sorted by target. It raises the flag if they are not.

    A part has ``run`` entries, and adds up each target whose first entry is among them.
    """
    code, number, words = begin_part(11)
    flag, result, values, x, sources, targets = map(pointer, words[:6])
    count, rows, width, size, run = words[6:]
    item, wide, last = BITS[dtype] // 8, _wide(dtype), count - 1
    pitch = width * item if long else code.constant(rest * item)
    start, stop = Variable(number * run), code.at_most((number + 1) * run, count)
    before = code.where(number > 0, _index(targets, index_dtype, code.at_least(start.get() - 1, 0)), -1)
    previous, running = Variable(before), Variable(flag.load().equals(0))
    with code.repeat(running):
        first, end = start.get(), Variable(start.get() + 1)
        target = _checked(flag, _index(targets, index_dtype, first), size)
        with code.when(target < previous.get()):
            flag.store(code.constant(1))
        with code.when(target > previous.get()):
            for place, lanes in _strips(code, width, long, rest):
                total, same = Variable(code.constant(0, wide, lanes)), Variable(code.constant(True, "bool"))
                end.set(first)
                with code.repeat(same):
                    entry = end.get()
                    ahead = _index(sources, index_dtype, code.at_most(entry + _AHEAD, last))
                    _prefetch_row(x + ahead * pitch + place * item, lanes, item)
                    source = _checked(flag, _index(sources, index_dtype, entry), rows)
                    row = astype((x + source * pitch + place * item).load(dtype, lanes), wide)
                    total.set(total.get() + row * astype((values + entry * item).load(dtype), wide))
                    end.set(entry + 1)
                    same.set(False)
                    with code.when(entry < last):
                        same.set(_index(targets, index_dtype, entry + 1).equals(target))
                (result + target * pitch + place * item).store(astype(total.get(), dtype))
        start.set(end.get())
        previous.set(target)
        running.set((end.get() < stop) & flag.load().equals(0))
    return Compiled([(code, None)])


@functools.cache
def _unsorted(dtype: str, index_dtype: str, long: bool, rest: int) -> Compiled:
    """Compile the product for entries in any order. Each ``run`` of them has its own totals.

    A part is one strip of the rows, for one run. Its totals are contiguous, apart from other threads'.
    """
    code, number, words = begin_part(11)
    flag, result, values, x, sources, targets = map(pointer, words[:6])
    count, rows, width, size, run = words[6:]
    item, wide, width = BITS[dtype] // 8, _wide(dtype), width if long else code.constant(rest)
    wide_item, strips = BITS[wide] // 8, (width + _LANES - 1) / _LANES
    group, mine = number / strips, number % strips * _LANES
    for place, lanes in _strips(code, width, long, rest):
        totals, columns = result + (group * width + place) * size * wide_item, x + place * item
        pitch = max(lanes, 1) * wide_item
        with (
            code.when(place.equals(mine)),
            code.loop(group * run, code.at_most((group + 1) * run, count)) as i,
        ):
            ahead = code.at_most(i + _AHEAD, count - 1)
            _prefetch_row(totals + _index(targets, index_dtype, ahead) * pitch, lanes, wide_item)
            _prefetch_row(columns + _index(sources, index_dtype, ahead) * (width * item), lanes, item)
            total = totals + _checked(flag, _index(targets, index_dtype, i), size) * pitch
            row = columns + _checked(flag, _index(sources, index_dtype, i), rows) * (width * item)
            term = astype(row.load(dtype, lanes), wide) * astype((values + i * item).load(dtype), wide)
            total.store(total.load(wide, lanes) + term)
    return Compiled([(code, None)])


def _added_up(x: Value) -> Value:
    while x.lanes > 1:
        half = -(-x.lanes // 2)
        x = x.shuffle(range(half)) + x.shuffle(range(half, 2 * half), x.like(0))
    return x.lane(0) if x.lanes else x


@functools.cache
def _compile_sddmm(dtype: str, index_dtype: str, long: bool, rest: int) -> Compiled:
    """Compile the sampled product. A part is a run of the entries."""
    code, number, words = begin_part(11)
    flag, result, a, b, in_a, in_b = map(pointer, words[:6])
    count, a_rows, b_rows, width, run = words[6:]
    item, wide = BITS[dtype] // 8, _wide(dtype)
    with code.loop(number * run, code.at_most((number + 1) * run, count)) as entry:
        later, total = code.at_most(entry + _AHEAD, count - 1), Variable(code.constant(0, wide))
        for place, lanes in _strips(code, width, long, rest):
            factors = []
            for x, indices, size in ((a, in_a, a_rows), (b, in_b, b_rows)):
                _prefetch_row(x + (_index(indices, index_dtype, later) * width + place) * item, lanes, item)
                row = _checked(flag, _index(indices, index_dtype, entry), size)
                factors.append(astype((x + (row * width + place) * item).load(dtype, lanes), wide))
            total.set(total.get() + _added_up(factors[0] * factors[1]))
        (result + entry * item).store(astype(total.get(), dtype))
    return Compiled([(code, None)])


def _collect(totals: Any, result: Any) -> None:
    """Add up what `_unsorted` made, and put it in rows."""
    total, (size, width) = functools.reduce(operator.iadd, totals), result.shape
    for start in range(0, width, _LANES):
        result[:, start : start + _LANES] = total[start * size : (start + _LANES) * size].reshape(size, -1)


class _EntriesStep(CustomKernelStep):
    """A step with two arrays of numbers and then two of indices."""

    def __init__(self, target: Target, graph: Graph, shapes: Sequence[Shape], index: int) -> None:
        super().__init__(target, graph, shapes, index)
        self.shapes, dtypes = [shapes[i] for i in self.reads], [graph.nodes[i].dtype for i in self.reads]
        self.count, self.width = self.shapes[2][0], math.prod(self.shapes[1][1:])
        self.alike = dtypes[2] == dtypes[3]
        dtypes[2:] = dtypes[2:] if self.alike else ["int64"] * 2
        self.strides = [
            dense_strides(shape, range(len(shape)), dtype)
            for shape, dtype in zip(self.shapes, dtypes, strict=True)
        ]
        self.variant = (self.node.dtype, dtypes[2], self.width >= _LANES, self.width % _LANES)
        self.run_length = max(1, _PART // self.width)

    def run_kernel(self, operands: list[int], settings: Settings) -> Any:
        """Return the result for contiguous operands at some addresses, or None for an index out of range."""
        raise NotImplementedError

    def succeeds(
        self, compile_kernel: Any, parts: int, result: Any, words: list[int], settings: Settings
    ) -> bool:
        """Launch a custom kernel, and return whether it left its error flag clear."""
        flag = ctypes.c_int64()
        owner = NUMPY if type(result) is np.ndarray else self.target
        words = [ctypes.addressof(flag), owner.address(result), *words]
        self.launch(compile_kernel(*self.variant), parts, self.count * (16 + 4 * self.width), words, settings)
        return not flag.value

    def compute(self, values: dict[int, Any], scalars: Scalars, settings: Settings) -> Any:
        arrays, target = [values[node] for node in self.reads], self.target
        if not self.alike:
            arrays[2:] = [self.backend.astype(x, "int64") for x in arrays[2:]]
        arrays = [
            x if target.strides(x) == strides else dense_copy(target, x, scalars, settings)
            for x, strides in zip(arrays, self.strides, strict=True)
        ]
        result = self.run_kernel([*map(target.address, arrays), self.count], settings)
        return super().compute(values, scalars, settings) if result is None else result  # The library raises.


class SparseProductStep(_EntriesStep):
    def run_kernel(self, operands: list[int], settings: Settings) -> Any:
        dtype, count, size, width = self.node.dtype, self.count, self.shape[0], self.width
        words = [*operands, self.shapes[1][0], width, size]
        # Try the sorted kernel first: it soon detects unsorted entries, which saves a separate check.
        result = new_zeros(self.target, self.shape, dtype)
        if self.succeeds(_sorted, -(-count // self.run_length), result, [*words, self.run_length], settings):
            return result
        if size * width > _SORTING * count:  # Sorting the entries costs less than so many totals would.
            values, sources, targets = (
                array_at(operands[place], (count,), (BITS[each] // 8,), each, None)
                for place, each in ((0, dtype), (2, self.variant[1]), (3, self.variant[1]))
            )
            order = np.argsort(targets, kind="stable")
            in_order = [each[order] for each in (values, sources, targets)]
            words[0], words[2], words[3] = map(NUMPY.address, in_order)
            done = self.succeeds(
                _sorted, -(-count // self.run_length), result, [*words, self.run_length], settings
            )
            return result if done else None
        # More sets of totals let more threads work, but together they stay smaller than the entries.
        strips = -(-width // _LANES)
        groups = max(1, min(_GROUPS // strips, count // (size * width), count // self.run_length))
        groups = 1 << groups.bit_length() - 1
        totals = np.zeros((groups, width * size), _wide(dtype))
        if not self.succeeds(_unsorted, groups * strips, totals, [*words, -(-count // groups)], settings):
            return None
        NUMPY.without_warnings(_collect, totals, self.target.tile_view(result).reshape(size, width))
        return result


class SampledProductStep(_EntriesStep):
    def run_kernel(self, operands: list[int], settings: Settings) -> Any:
        result, run = new_array(self.target, self.shape, self.node.dtype), self.run_length
        words = [*operands, self.shapes[0][0], self.shapes[1][0], self.width, run]
        return (
            result if self.succeeds(_compile_sddmm, -(-self.count // run), result, words, settings) else None
        )


#: The lowering of each primitive.
STEPS: dict[Any, type[LibraryCallStep]] = {
    SPARSE_PRODUCT: SparseProductStep,
    SAMPLED_PRODUCT: SampledProductStep,
}
