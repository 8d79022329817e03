"""A GEMM kernel for contractions, which reads both operands in place (implicit im2col).

BLAS takes only matrices, so a convolution would need an im2col copy first, which adds a third to its time.
Here each operand's batch, rows, columns and summed axes are *walks*: any number of strided axes under one
flat index. The result's columns run along the vector lanes.
"""

from enum import IntEnum
from functools import cache
from typing import NamedTuple

from ...base.dtypes import BITS
from ...compiler.llvm.builder import Function, Value, Variable
from .custom_kernels import begin_part, pointer, prefetch
from .jit import VECTOR_BYTES, Compiled

#: The microkernel's shapes, as (rows, vectors) of accumulators that fill the registers.
REGISTER_BLOCKS = ((6, 4), (8, 3)) if VECTOR_BYTES == 64 else ((4, 3), (6, 2))
#: The most rows and columns of one part, and the most terms that are added in one run.
BLOCK, DEPTH = 192, 192
_LIST = 8 * BLOCK
#: A thread's working memory: six lists of offsets, a panel of the second operand, and a part's sums.
SCRATCH = 6 * _LIST + 4 * VECTOR_BYTES * DEPTH + 8 * BLOCK**2


class Word(IntEnum):
    """The arguments. A part is a block of rows and columns, one batch index and a share of the terms."""

    A, B, RESULT, ROWS, COLUMNS, TERMS, ROW_BLOCK, COLUMN_BLOCK, DEPTH, SHARE, SHARE_BYTES = range(11)
    #: Where each walk starts among the arguments: a count of axes, then sizes and strides, innermost first.
    A_STACK, B_STACK, RESULT_STACK, A_ROWS, RESULT_ROWS, B_COLUMNS, RESULT_COLUMNS, A_TERMS, B_TERMS = range(
        11, 20
    )


class GemmSpec(NamedTuple):
    """All that the compiled loops depend on."""

    dtype: str
    rows: int
    vectors: int
    #: How many elements apart neighbouring columns of the second operand mostly are: 1 or 2.
    step: int


def _offsets() -> Function:
    """``offsets(walk, start, count, room, list)`` lists a walk's byte offsets, padded with the last."""
    code = Function("offsets", ["ptr", "int64", "int64", "int64", "ptr"])
    walk, start, count, room, found = code.args
    size, step = (walk + 8).load(), (walk + 16).load()
    done, more = Variable(code.constant(0)), Variable(code.constant(True, "bool"))
    with code.repeat(more):
        place = (start + done.get()) % size
        rest, offset = Variable((start + done.get()) / size), Variable(place * step)
        with code.loop(1, walk.load()) as axis:
            outer = (walk + axis * 16 + 8).load()
            offset.set(offset.get() + rest.get() % outer * (walk + axis * 16 + 16).load())
            rest.set(rest.get() / outer)
        run = code.at_most(size - place, count - done.get())
        with code.loop(0, run) as index:
            (found + (done.get() + index) * 8).store(offset.get() + index * step)
        done.set(done.get() + run)
        more.set(done.get() < count)
    with code.loop(count, room) as index:
        (found + index * 8).store((found + (count - 1) * 8).load())
    return code


def _ramp(code: Function, lanes: int, step: int) -> Value:
    return Value(code, f"<{', '.join(f'i64 {lane * step}' for lane in range(lanes))}>", "int64", lanes)


def _everywhere(mask: Value) -> Value:
    return mask.code.call(f"llvm.vector.reduce.and.v{mask.lanes}i1", [mask], "bool")


class _Part:
    def __init__(self, spec: GemmSpec) -> None:
        self.spec, self.dtype, self.item = spec, spec.dtype, BITS[spec.dtype] // 8
        self.lanes = VECTOR_BYTES // self.item
        self.width = spec.vectors * self.lanes
        self.code, number, self.words = begin_part(len(Word))
        code, words, scratch = self.code, self.words, self.code.args[0] + 64
        self.lists = {word: scratch + place * _LIST for place, word in enumerate(list(Word)[Word.A_ROWS :])}
        self.panel = scratch + 6 * _LIST
        self.sums = self.panel + 4 * VECTOR_BYTES * DEPTH

        ranges = []
        for total, block in (
            (Word.ROWS, Word.ROW_BLOCK),
            (Word.COLUMNS, Word.COLUMN_BLOCK),
            (Word.TERMS, Word.SHARE),
        ):
            count = (words[total] + words[block] - 1) / words[block]
            start, number = number % count * words[block], number / count
            ranges.append((start, code.at_most(words[total] - start, words[block])))
        (row, self.rows), (column, self.columns), (self.term, self.terms) = ranges
        starts = []
        for array, walk in zip(words[:3], (Word.A_STACK, Word.B_STACK, Word.RESULT_STACK), strict=True):
            self._list(walk, number, code.constant(1), code.constant(1), scratch)
            starts.append(pointer(array) + scratch.load())
        self.a, self.b = starts[:2]
        self.result = starts[2] + self.term / words[Word.SHARE] * words[Word.SHARE_BYTES]
        for walk in (Word.A_ROWS, Word.RESULT_ROWS):
            self._list(walk, row, self.rows, words[Word.ROW_BLOCK])
        for walk in (Word.B_COLUMNS, Word.RESULT_COLUMNS):
            self._list(walk, column, self.columns, words[Word.COLUMN_BLOCK])

    def _list(self, walk: Word, start: Value, count: Value, room: Value, into: Value | None = None) -> None:
        table = self.code.args[0].load("ptr") + self.words[walk] * 8
        self.code.call("offsets", [table, start, count, room, into or self.lists[walk]], "int64")

    def _listed(self, walk: Word, index: Value, lanes: int = 0) -> Value:
        return (self.lists[walk] + index * 8).load("int64", lanes)

    def _run(self, start: Value) -> Value:
        """Read a vector of columns that are evenly spaced, and nothing past the last."""
        first = start.load(self.dtype, self.lanes)
        if self.spec.step == 1:
            return first
        second = (start + (self.lanes - 1) * self.item).load(self.dtype, self.lanes)
        return first.shuffle([2 * lane + (2 * lane >= self.lanes) for lane in range(self.lanes)], second)

    def _pack(self, column: Value, depth: Value) -> None:
        """Copy a panel of the second operand. A vector is mostly one run, or two where a row ends."""
        code, lanes, step = self.code, self.lanes, self.spec.step * self.item
        with code.loop(0, self.width, lanes) as lane:
            each = [self._listed(Word.B_COLUMNS, column + lane + place) for place in range(lanes)]
            first, second = each[0], each[-1] - (lanes - 1) * step
            starts = self._listed(Word.B_COLUMNS, column + lane, lanes) - _ramp(code, lanes, step)
            later = each[-1] + self.width * step  # where the next panel is likely to be
            early = starts.equals(first)
            one, two = _everywhere(early), _everywhere(early | starts.equals(second)) & (second >= first)

            def lane_by_lane(row: Value) -> Value:
                return code.vector_of([(row + offset).load(self.dtype) for offset in each])

            for chosen, read in (
                (one, lambda row: self._run(row + first)),
                (two & ~one, lambda row: code.where(early, self._run(row + first), self._run(row + second))),
                (~two, lane_by_lane),
            ):
                with code.when(chosen), code.loop(0, depth) as term:
                    row = self.b + self._listed(Word.B_TERMS, term)
                    prefetch(row + later)
                    vector = read(row)
                    (self.panel + (term * self.width + lane) * self.item).store(vector)

    def _microkernel(self, row: Value, depth: Value, sums: Value, first: Value) -> None:
        """The microkernel: multiply some rows by the packed panel, accumulating in registers."""
        code, (dtype, rows, vectors, _), lanes = self.code, self.spec, self.lanes
        starts = [self.a + self._listed(Word.A_ROWS, row + place) for place in range(rows)]
        totals = [Variable(code.constant(0, dtype, lanes)) for _ in range(rows * vectors)]
        with code.loop(0, depth) as term:
            offset, line = self._listed(Word.A_TERMS, term), self.panel + term * (self.width * self.item)
            columns = [(line + place * VECTOR_BYTES).load(dtype, lanes) for place in range(vectors)]
            for place, start in enumerate(starts):
                factor = (start + offset).load(dtype).splat(lanes)
                for total, column in zip(totals[place * vectors :], columns, strict=False):
                    total.set(code.intrinsic("fmuladd", factor, column, total.get()))
        with code.when(~first):
            for place, total in enumerate(totals):
                total.set(total.get() + (sums + place * VECTOR_BYTES).load(dtype, lanes))
        for place, total in enumerate(totals):
            (sums + place * VECTOR_BYTES).store(total.get())

    def _write(self, row: Value, column: Value, sums: Value) -> None:
        code, lanes, item = self.code, self.lanes, self.item
        with code.loop(0, code.at_most(self.columns - column, self.width), lanes) as lane:
            first = self._listed(Word.RESULT_COLUMNS, column + lane)
            offsets = self._listed(Word.RESULT_COLUMNS, column + lane, lanes)
            contiguous = _everywhere((offsets - _ramp(code, lanes, item)).equals(first))
            # Rows and columns past the end repeat the last, so they write the same value to the same place.
            lines = [
                (
                    self.result + self._listed(Word.RESULT_ROWS, row + place),
                    sums + (lane + place * self.width) * item,
                )
                for place in range(self.spec.rows)
            ]
            with code.when(contiguous):
                for target, source in lines:
                    (target + first).store(source.load(self.dtype, lanes))
            with code.when(~contiguous), code.loop(0, lanes) as place:
                offset = self._listed(Word.RESULT_COLUMNS, column + lane + place)
                for target, source in lines:
                    (target + offset).store((source + place * item).load(self.dtype))

    def emit(self) -> None:
        code, words = self.code, self.words
        with code.loop(0, self.terms, words[Word.DEPTH]) as done:
            depth = code.at_most(self.terms - done, words[Word.DEPTH])
            for walk in (Word.A_TERMS, Word.B_TERMS):
                self._list(walk, self.term + done, depth, depth)
            with code.loop(0, self.columns, self.width) as column:
                self._pack(column, depth)
                with code.loop(0, self.rows, self.spec.rows) as row:
                    place = column * words[Word.ROW_BLOCK] + row * self.width
                    sums = self.sums + code.where(depth < self.terms, place * self.item, 0)
                    self._microkernel(row, depth, sums, done.equals(0))
                    with code.when((done + depth).equals(self.terms)):
                        self._write(row, column, sums)


@cache
def compile_gemm(spec: GemmSpec) -> Compiled:
    """Compile the GEMM kernel for one part of a contraction."""
    part = _Part(spec)
    part.emit()
    return Compiled([(_offsets(), None), (part.code, None)])
