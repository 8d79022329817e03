"""Custom kernels for rolling sums and means. They add in float64, in the portable definition's blocks.

An array is seen as three axes, with the windows along the middle one. A part is a run of the first axis, a
run of rows, and some columns.
"""

import functools
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...base.dtypes import BITS
from ...base.settings import Settings
from ...compiler.llvm.builder import Value, Variable, suffix_of
from ...compiler.llvm.expressions import astype
from ...compiler.steps import LibraryCallStep, Scalars, new_array
from ...primitives.rolling import ROLLING, clipped_reach, mean_scale
from .custom_kernels import begin_part, pointer, prefetch
from .gather_scatter import CustomKernelStep
from .jit import VECTOR_BYTES, Compiled
from .launch import custom_grid

_LANES = VECTOR_BYTES // 8
# About how many elements one part takes, how many suffix sums it keeps, and the most columns that it has.
_PART, _SUFFIXES, _COLUMNS = 1 << 16, 1 << 16, 1 << 10
# Along a contiguous axis, a window up to this long is added term by term.
_SHORT = 8
# How many bytes ahead a contiguous axis is prefetched.
_AHEAD = 1 << 11


class _Part:
    """A kernel under construction: its arguments, and its accesses to memory."""

    def __init__(self, dtype: str, skipna: bool, mean: bool) -> None:
        self.dtype, self.skipna, self.mean, self.item = dtype, skipna, mean, BITS[dtype] // 8
        self.code, number, words = begin_part(16)
        code, self.scale = (
            self.code,
            words[15].view("float64").splat(_LANES) if mean and dtype == "float64" else None,
        )
        self.result, self.x = map(pointer, words[:2])
        self.outer, self.size, self.width, self.outer_step, self.step = words[2:7]
        self.before, self.after, self.least = words[7:10]
        self.outer_run, row_run, row_parts, self.columns, column_parts = words[10:15]
        self.column, self.first_row = (
            number % column_parts * self.columns,
            number / column_parts % row_parts * row_run,
        )
        self.first_outer = number / column_parts / row_parts * self.outer_run
        self.last_row = code.at_most(self.first_row + row_run, self.size)
        self.window, self.scratch = self.before + self.after + 1, code.args[0] + 64
        self.zero = code.constant(0, "float64", _LANES)
        # What the loops need in every lane is made once, here.
        self._size = self.size.view("uint64").splat(_LANES)
        self._before, self._after, self._least, self._last = (
            astype(each, "float64").splat(_LANES)
            for each in (self.before, self.after, self.least, self.size - 1)
        )
        self.lanes = code.vector_of([code.constant(lane) for lane in range(_LANES)])

    @contextmanager
    def each_outer(self) -> Iterator[tuple[Value, Value]]:
        """Loop over the part's run of the first axis. Give the addresses of its input and its result."""
        stop = self.code.at_most(self.first_outer + self.outer_run, self.outer)
        with self.code.loop(self.first_outer, stop) as o:
            source = self.x + (o * self.outer_step + self.column * self.item)
            yield source, self.result + (o * self.size * self.width + self.column) * self.item

    def inside(self, rows: Value) -> Value:
        return rows.view("uint64") < (self._size if rows.lanes else self.size.view("uint64"))

    def _masked(self, access: str) -> tuple[str, Value]:
        return f"llvm.masked.{access}.{suffix_of(self.dtype, _LANES)}.p0", self.code.constant(1, "int32")

    def terms(self, address: Value, valid: Value, masked: bool = True) -> tuple[Value, Value]:
        """Return what some elements add to sums, and to counts. Unless ``masked``, all can be read."""
        code = self.code
        if masked:
            (name, align), nothing = self._masked("load"), code.constant(0, self.dtype, _LANES)
            values = code.call(name, [address, align, valid, nothing], self.dtype, _LANES)
        else:
            values = address.load(self.dtype, _LANES)
        values = astype(values, "float64")
        if self.skipna:
            valid = valid & values.equals(values)
        values = code.where(valid, values, 0) if self.skipna or not masked else values
        return values if self.scale is None else values * self.scale, code.where(valid, self.zero.like(1), 0)

    def finish(self, address: Value, sums: Value, counts: Value, rows: Value, room: Value) -> None:
        """Store the results of some rows, in at most ``room`` lanes. Only skipna needs the counts."""
        code = self.code
        if not self.skipna:
            rows = astype(rows, "float64")
            counts = code.at_most(rows, self._before) + code.at_most(self._last - rows, self._after) + 1
        if self.mean:
            sums = sums / (counts if self.scale is None else counts * self.scale)
        results = astype(code.where(counts < self._least, math.nan, sums), self.dtype)
        with code.when(room >= _LANES):
            address.store(results)
        with code.when(room < _LANES):
            name, align = self._masked("store")
            code.call(name, [results, address, align, self.lanes < room])


def _down_columns(part: _Part) -> None:
    """The lanes are columns. Scratch memory has a row of sums, one of counts, and rows of suffix sums."""
    code, item, window = part.code, part.item, part.window
    count, pitch = (
        code.at_most(part.width - part.column, part.columns),
        ((part.columns + _LANES - 1) & -_LANES) * 8,
    )
    totals, counts, suffixes = (part.scratch + pitch * row for row in range(3))

    def across() -> Iterator[tuple[Value, bool]]:
        """Emit the caller's loop body for whole vectors, and again for a last one that needs a mask."""
        for start, stop, masked in ((0, count & -_LANES, False), (count & -_LANES, count, True)):
            with code.loop(start, stop, _LANES) as i:
                yield i, masked

    def terms(row: Value, i: Value, masked: bool) -> tuple[Value, Value]:
        address = source + code.where(part.inside(row), row, 0) * part.step + i * item
        return part.terms(
            address, part.inside(row) & (part.lanes < count - i) if masked else part.inside(row), masked
        )

    def load(row: Value, i: Value) -> Value:
        return (row + i * 8).load("float64", _LANES)

    def add(row: Value, i: Value, amount: Value) -> Value:
        (row + i * 8).store(total := load(row, i) + amount)
        return total

    def clear(row: Value) -> None:
        with code.loop(0, count, _LANES) as i:
            (row + i * 8).store(part.zero)

    with part.each_outer() as (source, dest), code.loop(part.first_row, part.last_row, window) as start:
        clear(totals)
        clear(counts)
        with code.loop(0, window) as turn:
            place = window - 1 - turn
            for i, masked in across():
                values, ones = terms(start - part.before + place, i, masked)
                (suffixes + place * pitch + i * 8).store(add(totals, i, values))
                if part.skipna:
                    add(counts, i, ones)
        clear(totals)
        with code.loop(start, code.at_most(start + window, part.last_row)) as row:
            for i, masked in across():
                sums = load(suffixes + (row - start) * pitch, i) + load(totals, i)
                room = count - i if masked else code.constant(_LANES)
                part.finish(dest + (row * part.width + i) * item, sums, load(counts, i), row, room)
                values, ones = terms(row + part.after + 1, i, masked)
                add(totals, i, values)
                if part.skipna:
                    add(counts, i, ones - terms(row - part.before, i, masked)[1])


def _term_by_term(part: _Part) -> None:
    """The lanes are neighbouring windows, which are short."""
    code, item = part.code, part.item
    with part.each_outer() as (source, dest), code.loop(part.first_row, part.last_row, _LANES) as row:
        prefetch(source + (row * item + _AHEAD))
        prefetch(dest + (row * item + _AHEAD))
        sums, counts = Variable(part.zero), Variable(part.zero)
        with code.loop(row - part.before, row + part.after + 1) as first:
            values, ones = part.terms(source + first * item, part.inside(part.lanes + first))
            sums.set(sums.get() + values)
            counts.set(counts.get() + ones)
        part.finish(dest + row * item, sums.get(), counts.get(), part.lanes + row, part.last_row - row)


def _scanned(values: Value, carry: Variable, backwards: bool = False) -> Value:
    """Return the cumulative sums of a vector, starting from a carry, which is then moved past it."""
    for level in range(_LANES.bit_length() - 1):
        sources = [lane + (1 << level) * (1 if backwards else -1) for lane in range(_LANES)]
        values = values + values.shuffle(
            [each if 0 <= each < _LANES else _LANES for each in sources], values.like(0)
        )
    earlier = carry.get()
    carry.set(earlier + values.shuffle([0 if backwards else _LANES - 1] * _LANES))
    return earlier + values


def _along_lines(part: _Part) -> None:
    """The lanes are neighbouring windows, summed by scans across them. Scratch memory has the suffix sums."""
    code, item, window = part.code, part.item, part.window

    def terms(first: Value, wanted: Value) -> tuple[Value, Value]:
        return part.terms(source + first * item, wanted & part.inside(part.lanes + first))

    with part.each_outer() as (source, dest), code.loop(part.first_row, part.last_row, window) as start:
        carry, present, oldest = Variable(part.zero), Variable(part.zero), start - part.before
        with code.loop(0, window, _LANES) as turn:
            place = ((window - 1) & -_LANES) - turn
            values, ones = terms(oldest + place, part.lanes < window - place)
            (part.scratch + place * 8).store(_scanned(values, carry, backwards=True))
            present.set(present.get() + ones)
        count = Variable(part.zero)
        _scanned(present.get(), count)
        carry.set(0)
        # Lanes past the end of a block hold nonsense, which the next block writes over.
        with code.loop(0, code.at_most(window, part.last_row - start), _LANES) as place:
            row, moved = start + place, part.lanes > -place
            prefetch(source + ((row + part.after) * item + _AHEAD))
            prefetch(dest + (row * item + _AHEAD))
            values, ones = terms(row + part.after, moved)
            sums = (part.scratch + place * 8).load("float64", _LANES) + _scanned(values, carry)
            counts = _scanned(ones - terms(oldest + place - 1, moved)[1], count) if part.skipna else ones
            part.finish(dest + row * item, sums, counts, part.lanes + row, part.last_row - row)


@functools.cache
def _compile(emit: Any, dtype: str, skipna: bool, mean: bool) -> Compiled:
    emit(part := _Part(dtype, skipna, mean))
    return Compiled([(part.code, None)])


class RollingStep(CustomKernelStep):
    def compute(self, values: dict[int, Any], scalars: Scalars, settings: Settings) -> Any:
        (axis, before, after, least, skipna, mean), shape = self.node.params, self.shape
        outer, size, width = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
        x = self.in_rows(values[self.reads[0]], (outer, size, width)[: 2 + (width > 1)], scalars, settings)
        result, address = new_array(self.target, shape, self.node.dtype), self.target.address
        before, after = clipped_reach(size, before, after)
        window = before + after + 1
        columns = min(width, _COLUMNS, max(2 * _LANES, (_SUFFIXES // window) & (-2 * _LANES)))
        outer_run, row_run = max(1, _PART // (size * columns)), max(1, _PART // (window * columns)) * window
        row_parts, column_parts = -(-size // row_run), -(-width // columns)
        parts = -(-outer // outer_run) * row_parts * column_parts
        words = [address(result), address(x), outer, size, width, *self.target.strides(x)[:2]]
        words += [before, after, min(least, window + 1), outer_run, row_run, row_parts, columns, column_parts]
        emit = _down_columns if width > 1 else _term_by_term if window <= _SHORT else _along_lines
        kernel = _compile(emit, self.node.dtype, skipna, mean)
        scratch = 8 * ((window + 2) * ((columns + _LANES - 1) & -_LANES) if width > 1 else window + _LANES)
        settings.note(f"kernel: {ROLLING} -> {self.node.dtype}{list(shape)}")
        grid = custom_grid(
            kernel.addresses["part"], parts, 8 * math.prod(shape) // parts, self.backend.openmp, scratch
        )
        grid.run(struct.pack("15qd", *words, mean_scale(window)), settings.threaded)
        return result


STEPS: dict[Any, type[LibraryCallStep]] = {ROLLING: RollingStep}
