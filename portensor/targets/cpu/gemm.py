"""The GEMM kernel: a sum of products, with a prologue on either operand and an epilogue on the sums.

The stack, rows, columns and terms are each a walk, so a convolution needs no im2col copy. A part packs a
block of ``b`` that stays in the second-level cache, and multiplies it by a few rows of ``a`` at a time. The
prologues run while an operand is packed, and the epilogue on each tile of sums as it leaves the registers. If
the results lie along the rows, it runs on a band of sums instead, which it transposes.

For a few rows and a ``b`` that lies along its terms, the matrix-vector form takes dot products instead. Then
``b`` is not packed, and its prologue runs in registers.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import lru_cache, partial
from typing import Literal, NamedTuple

from ...base.dtypes import BITS
from ...compiler.kernel import Expr, reachable
from ...compiler.llvm.builder import Function, Value, Variable
from ...compiler.llvm.expressions import emit, from_memory, in_memory, to_memory
from .custom_kernels import prefetch
from .jit import VECTOR_BYTES, Compiled
from .packing import transposed
from .runtime import field
from .walks import Segment, Walk

#: How many rows of ``a`` are packed at a time. Every tile's height and every vector's length divides it.
BAND = 48
#: How many columns the matrix-vector form takes at once.
DOTS = 4 if VECTOR_BYTES == 64 else 2
_LINE, _DOTS_AHEAD = 64, 16

#: How an operand is read: where it lies, or packed by vectors along its terms or along its other walk. "Dots"
#: is for ``b`` in the matrix-vector form.
Reading = Literal["direct", "terms", "across", "dots"]


class Word(IntEnum):
    """The parameters. Then each walk has its sizes, and the strides of each access that moves along it."""

    ROWS, COLUMNS, TERMS, ROW_BLOCK, COLUMN_BLOCK, SHARE, DEPTH, ROW_PARTS, COLUMN_PARTS, SHARES = range(10)
    #: The bytes from one share's results to the next, and from one band's or one tile's sums to the next.
    SHARE_BYTES, BAND_BYTES, TILE_BYTES = range(10, 13)
    #: For how many indices on end the vectors of each operand, and of the epilogue, are evenly spaced.
    A_RUN, B_RUN, EPILOGUE_RUN = range(13, 16)
    #: The length of a list of offsets, and where each buffer is in the scratch memory.
    LIST, PACKED_A, PACKED_B, SUMS = range(16, 20)


class WalkSpec(NamedTuple):
    """A walk's number of loops, and the step of each access that moves along the innermost."""

    rank: int
    steps: tuple[tuple[int, int], ...]
    #: The length of a vector if it is only ever read in whole ones, and otherwise 1.
    unit: int


class GemmSpec(NamedTuple):
    """All that the compiled loops depend on."""

    exprs: tuple[Expr, ...]
    #: The expressions of the two operands, of their sum of products, and of each store.
    a: int
    b: int
    total: int
    results: tuple[int, ...]
    #: The array and the offset of each load, and then of each store.
    places: tuple[tuple[int, int], ...]
    #: The stack, the rows, the columns and the terms.
    walks: tuple[WalkSpec, ...]
    #: The microkernel's accumulators.
    height: int
    vectors: int
    reads_a: Reading
    reads_b: Reading
    #: Whether the epilogue's vectors run along the rows.
    transposes: bool


def _sums_of(vectors: list[Value]) -> Value:
    """Return a vector of the sum of each of some vectors."""
    count = len(vectors)
    while len(vectors) > 1 or vectors[0].lanes > count:
        lanes = vectors[0].lanes * min(2, len(vectors))
        pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        vectors = [a.shuffle(range(0, lanes, 2), b) + a.shuffle(range(1, lanes, 2), b) for a, b in pairs]
    return vectors[0]


class _Vectors:
    """Expressions over one segment of a walk, at any index of another. What those share is computed once."""

    def __init__(
        self,
        part: "_Part",
        roots: Sequence[int],
        along: Walk,
        segment: Segment,
        across: Walk,
        total: int = -1,
    ) -> None:
        self.exprs, self.roots, self.total = part.spec.exprs, roots, total
        self.along, self.segment, self.across, self.steps = along, segment, across, part.steps[along]
        self.offsets = [along.offset(access, segment.first) for access in range(len(part.starts))]
        self.order = [index for index in reachable(self.exprs, roots, [total]) if index != total]
        self.loads = [self.exprs[index].args[0] for index in self.order if self.exprs[index].op == "load"]
        self.shared: dict[int, Value] = {}
        for index in self.order:
            op, _, args = self.exprs[index]
            if args[0] not in across.strides if op == "load" else self.shared.keys() >= set(args):
                self.shared[index] = self._value(index, part.starts, self.shared)

    def _value(self, index: int, lines: Sequence[Value], values: dict[int, Value]) -> Value:
        op, dtype, args = self.exprs[index]
        if op != "load":
            return emit(op, dtype, [values[arg] for arg in args])
        (access,) = args
        address, step = lines[access] + self.offsets[access], self.steps.get(access, 0)
        return from_memory(
            self.segment.load(address, in_memory(dtype), step, self.along.stride(access)), dtype
        )

    def at(self, lines: Sequence[Value], total: Value | None = None) -> list[Value]:
        """Compute the expressions, given each access's address at the other walk's index."""
        values = self.shared | ({} if total is None else {self.total: total})
        for index in self.order:
            values[index] = values.get(index) or self._value(index, lines, values)
        return [values[root] for root in self.roots]

    def prefetch(self, lines: Sequence[Value], walk: Walk, ahead: Value, stores: Sequence[int] = ()) -> None:
        """Prefetch what is some steps ``ahead``, along one of the two walks."""
        for access in (*self.loads, *stores):
            if self.steps.get(access) and access in self.across.strides:
                prefetch(lines[access] + (self.offsets[access] + ahead * walk.stride(access)))


class _Part:
    """Emits the work on a block of rows and columns, at one index of the stack, for a share of the terms."""

    def __init__(self, spec: GemmSpec) -> None:
        self.spec, self.dtype = spec, spec.exprs[spec.total].dtype
        self.item = BITS[self.dtype] // 8
        self.lanes = VECTOR_BYTES // self.item
        self.width = spec.vectors * self.lanes
        self.code = code = Function("part", ["ptr", "ptr", "int64", "int64"])
        given, params = code.args[:2]
        self.words = words = [field(params, word) for word in Word]
        lists = scratch = given + 64
        self.packed_a, self.packed_b, self.sums = (scratch + each for each in words[Word.PACKED_A :])
        #: For each walk, the step of each access that moves along it.
        self.steps: dict[Walk, dict[int, int]] = {}
        place = len(Word)
        for rank, steps, unit in spec.walks:
            sizes, *strides = [
                [field(params, place + rank * line + loop) for loop in range(rank)]
                for line in range(1 + len(steps))
            ]
            walk = Walk(sizes, dict(zip(dict(steps), strides, strict=True)), lists, words[Word.LIST], unit)
            self.steps[walk], place = dict(steps), place + rank * (1 + len(steps))
            lists += words[Word.LIST] * (8 * len(walk.lists) * walk.is_listed)
        stack, self.rows, self.columns, self.terms = self.steps

        number, digits = field(given, 1) - field(given, 0), []
        for count in (Word.COLUMN_PARTS, Word.ROW_PARTS, Word.SHARES):
            digits.append(number % words[count])
            number = number / words[count]
        column, row, self.share = digits
        self.columns.select(*self._range(column, Word.COLUMN_BLOCK, Word.COLUMNS))
        self.rows.select(*self._range(row, Word.ROW_BLOCK, Word.ROWS))
        #: How many columns of ``b`` are read where they lie. A last panel that is not full is always packed.
        self.in_place = self.columns.count / self.width * (self.width * (spec.reads_b == "direct"))
        arguments, self.first_store = given.load("ptr"), len(spec.places) - len(spec.results)
        self.starts = [
            (arguments if array < 0 else field(arguments, array, "ptr"))
            + offset
            + stack.offset_at(access, number)
            + (self.share * words[Word.SHARE_BYTES] if access >= self.first_store else 0)
            for access, (array, offset) in enumerate(spec.places)
        ]

    def _range(self, number: Value, block: Word, total: Word) -> tuple[Value, Value]:
        start = number * self.words[block]
        return start, self.code.at_most(self.words[total] - start, self.words[block])

    def _lines(self, walk: Walk, index: Value) -> list[Value]:
        """Return each access's address at an index of one walk."""
        return [start + walk.offset(access, index) for access, start in enumerate(self.starts)]

    def _fill(
        self,
        operand: int,
        along: Walk,
        segment: Segment,
        across: Walk,
        start: Value,
        count: Value,
        target: Value,
        pitch: Value | int,
    ) -> None:
        """Compute one segment of an operand at some indices of another walk, into vectors ``pitch`` apart."""
        code, vectors = self.code, _Vectors(self, [operand], along, segment, across)
        with code.loop(0, count) as place:
            # A square of a transposition may reach past the end.
            lines = self._lines(
                across, across.clamped(start + place) if across is self.columns else start + place
            )
            if not across.is_listed:  # Listed offsets are mostly those of windows, which overlap.
                vectors.prefetch(lines, across, count)
            (vector,), slot = vectors.at(lines), target + place * pitch
            if (
                segment.mask is not None
            ):  # Lanes past the end are zero, since a subnormal there would be slow.
                earlier = (
                    code.where(segment.low > 0, slot.load(self.dtype, self.lanes), 0)
                    if along.is_listed
                    else 0
                )
                vector = code.where(segment.mask, vector, earlier)
            slot.store(vector)

    def _panel(self, column: Value) -> Value:
        """Return where a column's first term is among the packed panels of ``b``."""
        within = column % self.width
        return (
            self.packed_b + ((column - within - self.in_place) * self.words[Word.DEPTH] + within) * self.item
        )

    def _pack_b(self) -> None:
        """Pack the columns that are not read in place, so that each panel is dense, term after term."""
        code, lanes, columns, terms, start = self.code, self.lanes, self.columns, self.terms, self.in_place
        stop, pitch = (columns.count + self.width - 1) / self.width * self.width, self.width * self.item
        if self.spec.reads_b != "terms":
            with code.loop(0, terms.count, 16) as term:
                count = code.at_most(terms.count - term, 16)
                for segment in columns.segments(start, stop, lanes, self.words[Word.B_RUN]):
                    target = self._panel(segment.slot) + term * pitch
                    self._fill(self.spec.b, columns, segment, terms, term, count, target, pitch)
            return
        square = code.allocate(f"[{lanes * VECTOR_BYTES} x i8]")
        with code.loop(start, stop, lanes) as column, code.loop(0, terms.count, lanes) as term:
            for segment in terms.segments(term, term + 1, lanes, self.words[Word.B_RUN]):
                self._fill(
                    self.spec.b, terms, segment, columns, column, code.constant(lanes), square, VECTOR_BYTES
                )
            self._transpose(square, self._panel(column) + term * pitch, pitch)

    def _transpose(self, square: Value, target: Value, pitch: int) -> None:
        lines = [(square + place * VECTOR_BYTES).load(self.dtype, self.lanes) for place in range(self.lanes)]
        for place, vector in enumerate(transposed(lines)):
            (target + place * pitch).store(vector)

    def _pack_a(self, row: Value, stop: Value) -> tuple[Value | int, int]:
        """Pack a band of rows, in whichever order needs no transposing. Return the two strides."""
        code, rows, terms, item = self.code, self.rows, self.terms, self.item
        if self.spec.reads_a == "terms":
            pitch = self.words[Word.DEPTH] * item + _LINE
            for segment in terms.segments(code.constant(0), terms.count, self.lanes, self.words[Word.A_RUN]):
                target = self.packed_a + segment.slot * item
                self._fill(self.spec.a, terms, segment, rows, row, stop - row, target, pitch)
            return pitch, item
        with code.loop(0, terms.count, 16) as term:
            count = code.at_most(terms.count - term, 16)
            for segment in rows.segments(row, stop, self.lanes, self.words[Word.A_RUN]):
                target = self.packed_a + (term * BAND + segment.slot - row) * item
                self._fill(self.spec.a, rows, segment, terms, term, count, target, BAND * item)
        return item, BAND * item

    def _microkernel(
        self,
        rows: Sequence[Value],
        a_offset: Callable[[Value], Value | int],
        ahead: Value | None,
        b: Value,
        b_stride: Value | int,
    ) -> list[Value]:
        """Multiply some rows by a panel, in registers. Meanwhile prefetch the rows that are ``ahead``."""
        code, dtype, lanes, vectors = self.code, self.dtype, self.lanes, self.spec.vectors
        totals = [Variable(code.constant(0, dtype, lanes)) for _ in range(len(rows) * vectors)]
        line, stretch = Variable(b), _LINE // self.item
        # Rows that are side by side share their cache lines, and each term has other ones.
        adjacent = ahead is not None and self.steps[self.rows].get(self._source(self.spec.a), 0) > 0
        with code.loop(0, self.terms.count, stretch) as first:
            if ahead is not None and not adjacent:
                later = ahead + a_offset(first)
                for row in rows:
                    prefetch(row + later)
            with code.loop(first, code.at_most(first + stretch, self.terms.count)) as term:
                offset = a_offset(term)
                if adjacent:
                    prefetch(rows[-1] + offset + _LINE)
                columns = [(line.get() + place * VECTOR_BYTES).load(dtype, lanes) for place in range(vectors)]
                for place, row in enumerate(rows):
                    factor = (row + offset).load(dtype).splat(lanes)
                    for total, column in zip(totals[place * vectors :], columns, strict=False):
                        total.set(code.intrinsic("fmuladd", factor, column, total.get()))
                line.set(line.get() + b_stride)
        return [total.get() for total in totals]

    def _dots(self, rows: Sequence[Value], column: Value) -> list[Value]:
        """Take the dot products of some packed rows with a vector's worth of columns."""
        code, dtype, lanes, terms = self.code, self.dtype, self.lanes, self.terms
        found = code.allocate(f"[{len(rows) * VECTOR_BYTES} x i8]")
        with code.loop(0, lanes, DOTS) as first:
            columns = [
                self._lines(self.columns, self.columns.clamped(column + first + n)) for n in range(DOTS)
            ]
            totals = [[Variable(code.constant(0, dtype, lanes)) for _ in rows] for _ in columns]
            for segment in terms.segments(code.constant(0), terms.count, lanes, self.words[Word.B_RUN]):
                vectors = _Vectors(self, [self.spec.b], terms, segment, self.columns)
                decoded = [vectors.at(lines)[0] for lines in columns]
                for lines in columns:
                    vectors.prefetch(lines, self.columns, code.constant(_DOTS_AHEAD))
                for row, sums in zip(rows, zip(*totals, strict=True), strict=True):
                    factors = (row + segment.slot * self.item).load(dtype, lanes)
                    for vector, total in zip(decoded, sums, strict=True):
                        more = code.intrinsic("fmuladd", factors, vector, total.get())
                        total.set(
                            more if segment.mask is None else code.where(segment.mask, more, total.get())
                        )
            for place, sums in enumerate(zip(*totals, strict=True)):
                (found + place * VECTOR_BYTES + first * self.item).store(_sums_of([x.get() for x in sums]))
        return [(found + place * VECTOR_BYTES).load(dtype, lanes) for place in range(len(rows))]

    def _epilogue(self, row: Value, column: Value, height: int, width: int, sums: Value) -> None:
        """Compute and store the results of some dense sums. Each element is read and written once."""
        code, spec, stores = self.code, self.spec, range(self.first_store, len(self.spec.places))
        sides = [(self.rows, row, height), (self.columns, column, width)]
        (across, start, count), (along, first, length) = sides[::-1] if spec.transposes else sides
        stop, ahead = code.at_most(first + length, along.count), BAND if spec.transposes else height
        for segment in along.segments(first, stop, self.lanes, self.words[Word.EPILOGUE_RUN]):
            vectors = _Vectors(self, spec.results, along, segment, across, spec.total)
            with code.loop(0, code.at_most(across.count - start, count)) as place:
                total = (sums + (place * length + segment.slot - first) * self.item).load(
                    self.dtype, self.lanes
                )
                lines = self._lines(across, start + place)
                vectors.prefetch(lines, self.rows, code.constant(ahead), stores)
                for access, vector in zip(stores, vectors.at(lines, total), strict=True):
                    address, step = lines[access] + vectors.offsets[access], self.steps[along].get(access, 0)
                    segment.store(address, to_memory(vector), step, along.stride(access))

    def _sums_at(self, top: Value, row: Value, column: Value) -> Value:
        """Return the address of one of a band's sums. They are kept tile after tile."""
        words, height, width = self.words, self.spec.height, self.width
        tile = (row - top) / height * (words[Word.COLUMN_BLOCK] / width) + column / width
        within = ((row - top) % height * width + column % width) * self.item
        return self.sums + (top / BAND * words[Word.BAND_BYTES] + tile * words[Word.TILE_BYTES] + within)

    def _transposed_epilogue(self, top: Value, bottom: Value) -> None:
        """Run the epilogue on a band, a square at a time."""
        code, lanes = self.code, self.lanes
        square = code.allocate(f"[{lanes * VECTOR_BYTES} x i8]")
        with code.loop(0, self.columns.count, lanes) as column, code.loop(top, bottom, lanes) as row:
            with code.loop(0, lanes) as place:
                source = self._sums_at(top, self.rows.clamped(row + place), column)
                (square + place * VECTOR_BYTES).store(source.load(self.dtype, lanes))
            self._transpose(square, square, VECTOR_BYTES)
            self._epilogue(row, column, lanes, lanes, square)

    def _source(self, operand: int) -> int:
        """Return the access of an operand that is a plain load."""
        return self.spec.exprs[operand].args[0]

    def _tile(self, top: Value, row: Value, column: Value, strides: tuple[Value | int, int]) -> list[Value]:
        """Return the sums of a tile over one run of terms. ``strides`` are those of the packed band."""
        code, spec, rows, terms = self.code, self.spec, self.rows, self.terms
        a, b, direct = self._source(spec.a), self._source(spec.b), spec.reads_a == "direct"
        # Rows past the end repeat the last. Their sums are not used.
        starts = [
            self.starts[a] + rows.offset(a, each) if direct else self.packed_a + (each - top) * strides[0]
            for each in [rows.clamped(row + place) for place in range(spec.height)]
        ]
        if spec.reads_b == "dots":
            return self._dots(starts, column)
        panel, stride = self._panel(column), code.constant(self.width * self.item)
        if spec.reads_b == "direct":
            source = self.starts[b] + self.columns.offset(b, column) + terms.offset(b, code.constant(0))
            panel = code.where(column < self.in_place, source, panel)
            stride = code.where(column < self.in_place, terms.stride(b), stride)
        if direct:
            return self._microkernel(
                starts, partial(terms.offset, a), rows.stride(a) * spec.height, panel, stride
            )
        return self._microkernel(starts, lambda term: term * strides[1], None, panel, stride)

    def _band(self, top: Value, first: Value, last: Value) -> None:
        """Multiply a band of rows by every column, over a run of terms that may be the first or the last."""
        code, spec = self.code, self.spec
        bottom = code.at_most(top + BAND, self.rows.count)
        strides = (0, 0) if spec.reads_a == "direct" else self._pack_a(top, bottom)
        loops = [code.loop(top, bottom, spec.height), code.loop(0, self.columns.count, self.width)]
        # The operand that comes from far memory is the one whose tile stays in the first-level cache.
        rows_outside = spec.reads_b not in ("dots", "direct")
        outside, inside = loops if rows_outside else reversed(loops)
        with outside as outer, inside as inner:
            row, column = (outer, inner) if rows_outside else (inner, outer)
            totals = list(map(Variable, self._tile(top, row, column, strides)))
            sums = self._sums_at(top, row, column)
            with code.when(~first):
                for place, total in enumerate(totals):
                    total.set(total.get() + (sums + place * VECTOR_BYTES).load(self.dtype, self.lanes))
            for place, total in enumerate(totals):
                (sums + place * VECTOR_BYTES).store(total.get())
            if not spec.transposes:
                with code.when(last):
                    self._epilogue(row, column, spec.height, self.width, sums)
        if spec.transposes:
            with code.when(last):
                self._transposed_epilogue(top, bottom)

    def emit(self) -> Function:
        code, depth = self.code, self.words[Word.DEPTH]
        start, count = self._range(self.share, Word.SHARE, Word.TERMS)
        with code.loop(0, count, depth) as done:
            self.terms.select(start + done, code.at_most(count - done, depth))
            if self.spec.reads_b != "dots":
                with code.when(self.in_place < self.columns.count):
                    self._pack_b()
            with code.loop(0, self.rows.count, BAND) as top:
                self._band(top, done.equals(0), done + depth >= count)
        return code


@lru_cache(maxsize=512)
def compile_gemm(spec: GemmSpec) -> Compiled:
    """Compile the function ``part``, for `launch.custom_grid`."""
    return Compiled([(_Part(spec).emit(), None)])
