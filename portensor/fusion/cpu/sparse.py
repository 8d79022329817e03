"""The products over a list of entries, as native loops that make no array of terms.

They see a dense array as contiguous rows. Floats add up in 64 bits, in the order of the entries, so no result
depends on how the work is shared. A routine that meets an index out of range raises a flag, and reads nothing.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from ...backends.dtypes import BITS, KIND
from ...backends.numpy import BACKEND as NUMPY
from ...tracing.sparse import SAMPLED_PRODUCT, SPARSE_PRODUCT
from ..codegen.builder import Function, Value, Variable
from ..codegen.expressions import astype
from ..programs.nest import dense_strides
from ..programs.steps import HostStep, Scalars, dense_copy, new_array
from ..settings import Settings
from .indexed import NativeStep
from .jit import Compiled
from .pool import thread_count
from .routines import begin_part, pointer, prefetch

# How many elements of a row are held in registers, and how many entries ahead rows are asked for.
_LANES, _AHEAD = 32, 12
# About how many products make a part, and how many entries are sifted at once.
_PART, _SIFTED = 1 << 17, 512


def _wide(dtype: str) -> str:
    return "float64" if KIND[dtype] == "f" else dtype


def _index(indices: Value, dtype: str, entry: Value) -> Value:
    return astype((indices + entry * (BITS[dtype] // 8)).load(dtype), "int64")


def _within(index: Value, size: Value) -> Value:
    return index.view("uint64") < size.view("uint64")


def _stretches(code: Function, width: Value, long: bool, rest: int) -> Iterator[tuple[Value, int]]:
    """Yield the start and the lanes of each stretch of a row: any of `_LANES`, and then the ``rest``."""
    if long:
        with code.loop(0, width - rest, _LANES) as start:
            yield start, _LANES
    if rest:
        yield width - rest if long else code.constant(0), 0 if rest == 1 else rest


@contextmanager
def _guarded(flag: Value, valid: Value) -> Iterator[None]:
    """Run the block if ``valid``, and otherwise raise the flag."""
    with flag.code.when(~valid):
        flag.store(flag.code.constant(1))
    with flag.code.when(valid):
        yield


def _ask_for(row: Value, lanes: int, item: int) -> None:
    for offset in range(0, lanes * item if lanes * item >= 16 else 0, 64):
        prefetch(row + offset)


@cache
def _by_runs(dtype: str, index_dtype: str, long: bool, rest: int) -> Compiled:
    """Compile the product for entries that are sorted by target. It raises the flag if they are not.

    A part has the entries between two of ``bounds``, and the targets between two of ``cuts``.
    """
    code, number, words = begin_part(11)
    flag, result, values, x, sources, targets, bounds, cuts = map(pointer, words[:8])
    count, rows, width = words[8:]
    first, stop, low, high = [
        (each + number * 8 + offset).load() for each in (bounds, cuts) for offset in (0, 8)
    ]
    item, wide = BITS[dtype] // 8, _wide(dtype)
    pitch = width * item if long else code.constant(rest * item)
    start, end, least, running = Variable(first), Variable(first), Variable(low), Variable(first < stop)
    with code.repeat(running):
        target = _index(targets, index_dtype, start.get())
        running.set(False)
        with _guarded(flag, (target >= least.get()) & (target < high)):
            for place, lanes in _stretches(code, width, long, rest):
                total, same = Variable(code.constant(0, wide, lanes)), Variable(code.constant(True, "bool"))
                end.set(start.get())
                with code.repeat(same):
                    entry = end.get()
                    ahead = _index(sources, index_dtype, code.at_most(entry + _AHEAD, count - 1))
                    _ask_for(x + ahead * pitch + place * item, lanes, item)
                    source = _index(sources, index_dtype, entry)
                    with _guarded(flag, _within(source, rows)):
                        row = astype((x + source * pitch + place * item).load(dtype, lanes), wide)
                        total.set(total.get() + row * astype((values + entry * item).load(dtype), wide))
                    end.set(entry + 1)
                    same.set(False)
                    with code.when(entry + 1 < stop):
                        same.set(_index(targets, index_dtype, entry + 1).equals(target))
                (result + target * pitch + place * item).store(astype(total.get(), dtype))
            start.set(end.get())
            least.set(target + 1)
            running.set(end.get() < stop)
    return Compiled([(code, None)])


@cache
def _by_owners(dtype: str, index_dtype: str, long: bool, rest: int) -> Compiled:
    """Compile the product for entries in any order. A part sifts out those with its share of the targets."""
    code, number, words = begin_part(11)
    flag, result, values, x, sources, targets = map(pointer, words[:6])
    count, rows, width, size, share = words[6:]
    item, wide, kept = BITS[dtype] // 8, _wide(dtype), code.allocate(f"[{_SIFTED} x i64]")
    wide_item, width = BITS[wide] // 8, width if long else code.constant(rest)
    with code.loop(0, count, _SIFTED) as start:
        found = Variable(code.constant(0))
        with code.loop(start, code.at_most(start + _SIFTED, count)) as entry:
            target, source = (_index(each, index_dtype, entry) for each in (targets, sources))
            with _guarded(flag, _within(target, size) & _within(source, rows)):
                (kept + found.get() * 8).store(entry)
                found.set(found.get() + _within(target - number * share, share).convert("zext", "int64"))

        def rows_of(entry: Value) -> tuple[Value, Value]:
            target, source = (_index(each, index_dtype, entry) * width for each in (targets, sources))
            return result + target * wide_item, x + source * item

        with code.loop(0, found.get()) as turn:
            entry = (kept + turn * 8).load()
            weight, (into, row) = astype((values + entry * item).load(dtype), wide), rows_of(entry)
            next_into, next_row = rows_of((kept + code.at_most(turn + _AHEAD, found.get() - 1) * 8).load())
            for place, lanes in _stretches(code, width, long, rest):
                _ask_for(next_into + place * wide_item, lanes, wide_item)
                _ask_for(next_row + place * item, lanes, item)
                total = into + place * wide_item
                term = astype((row + place * item).load(dtype, lanes), wide) * weight
                total.store(total.load(wide, lanes) + term)
    return Compiled([(code, None)])


def _added_up(x: Value) -> Value:
    while x.lanes > 1:
        half = -(-x.lanes // 2)
        x = x.shuffle(range(half)) + x.shuffle(range(half, 2 * half), x.like(0))
    return x.lane(0) if x.lanes else x


@cache
def _sampling(dtype: str, index_dtype: str, long: bool, rest: int) -> Compiled:
    """Compile the sampled product. A part is a run of the entries."""
    code, number, words = begin_part(11)
    flag, result, a, b, in_a, in_b = map(pointer, words[:6])
    count, a_rows, b_rows, width, run = words[6:]
    item, wide = BITS[dtype] // 8, _wide(dtype)
    with code.loop(number * run, code.at_most((number + 1) * run, count)) as entry:
        i, j = (_index(each, index_dtype, entry) for each in (in_a, in_b))
        ahead = [_index(each, index_dtype, code.at_most(entry + _AHEAD, count - 1)) for each in (in_a, in_b)]
        with _guarded(flag, _within(i, a_rows) & _within(j, b_rows)):
            total = Variable(code.constant(0, wide))
            for place, lanes in _stretches(code, width, long, rest):
                factors = []
                for x, now, later in zip((a, b), (i, j), ahead, strict=True):
                    _ask_for(x + (later * width + place) * item, lanes, item)
                    factors.append(astype((x + (now * width + place) * item).load(dtype, lanes), wide))
                total.set(total.get() + _added_up(factors[0] * factors[1]))
            (result + entry * item).store(astype(total.get(), dtype))
    return Compiled([(code, None)])


class _EntriesStep(NativeStep):
    """A step with two arrays of numbers and then two of indices."""

    def native(self, arrays: list[Any], settings: Settings) -> Any:
        """Return the result for contiguous operands, or None if an index is out of range."""
        raise NotImplementedError

    def succeeds(
        self, routine: Any, parts: int, arrays: list[Any], words: list[int], settings: Settings
    ) -> bool:
        """Run a routine on the result, the operands and any NumPy arrays, and say if its flag stayed down."""
        width, flag = math.prod(arrays[2].shape[1:]), np.zeros(1, np.int64)
        index_dtype = self.backend.names[arrays[3].dtype]
        compiled = routine(self.node.dtype, index_dtype, width >= _LANES, width % _LANES)
        addresses = [(NUMPY if type(x) is np.ndarray else self.machine).address(x) for x in (flag, *arrays)]
        self.launch(compiled, parts, arrays[3].shape[0] * (16 + 4 * width), [*addresses, *words], settings)
        return not flag[0]

    def compute(self, values: dict[int, Any], scalars: Scalars, settings: Settings) -> Any:
        arrays, machine = [values[node] for node in self.reads], self.machine
        if arrays[2].dtype != arrays[3].dtype:
            arrays[2:] = [self.backend.astype(x, "int64") for x in arrays[2:]]
        for place, x in enumerate(arrays):
            wanted = dense_strides(x.shape, range(x.ndim), self.backend.names[x.dtype])
            if any(n > 1 and a != b for n, a, b in zip(x.shape, machine.strides(x), wanted, strict=True)):
                arrays[place] = dense_copy(machine, x, scalars, settings)
        result = self.native(arrays, settings)
        return super().compute(values, scalars, settings) if result is None else result  # which raises


class SparseProductStep(_EntriesStep):
    def _zeros(self, dtype: str) -> Any:
        if self.backend is NUMPY:
            return np.zeros(self.shape, dtype)  # whose pages are cleared only when they are touched
        total = new_array(self.machine, self.shape, dtype)
        total[...] = 0
        return total

    def native(self, arrays: list[Any], settings: Settings) -> Any:
        dtype, size, width = self.node.dtype, self.shape[0], math.prod(self.shape[1:])
        targets = self.backend.to_host(arrays[3])
        sizes = [len(targets), arrays[1].shape[0], width]
        # Checking the order would take a pass. If a sample is sorted, the routine finds out about the rest.
        sample = targets[:: max(1, min(_PART // width, len(targets) // 16))]
        if sample[0] >= 0 and sample[-1] < size and (sample[1:] >= sample[:-1]).all():
            bounds = np.maximum.accumulate([0, *np.searchsorted(targets, sample[1:]).tolist(), len(targets)])
            cuts, result = np.asarray([0, *sample[1:].tolist(), size]), self._zeros(dtype)
            if self.succeeds(_by_runs, len(sample), [result, *arrays, bounds, cuts], sizes, settings):
                return result
        owners = min(thread_count(), size) if settings.threaded and width >= 4 else 1
        total = self._zeros(_wide(dtype))
        if self.succeeds(_by_owners, owners, [total, *arrays], [*sizes, size, -(-size // owners)], settings):
            return self.backend.quietly(self.backend.astype, total, dtype)
        return None


class SampledProductStep(_EntriesStep):
    def native(self, arrays: list[Any], settings: Settings) -> Any:
        (a, b, *_), (count,) = arrays, self.shape
        result, width = new_array(self.machine, self.shape, self.node.dtype), math.prod(a.shape[1:])
        words = [count, a.shape[0], b.shape[0], width, run := max(1, _PART // width)]
        return (
            result if self.succeeds(_sampling, -(-count // run), [result, *arrays], words, settings) else None
        )


#: The steps that stand in for the host, by primitive.
STEPS: dict[Any, type[HostStep]] = {SPARSE_PRODUCT: SparseProductStep, SAMPLED_PRODUCT: SampledProductStep}
