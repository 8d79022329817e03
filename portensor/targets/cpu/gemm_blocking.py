"""Lowers a product's nest to the GEMM kernel: which operand gives the rows, how to read each, the blocks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...backends.openmp import OpenMp
from ...base import system
from ...base.dtypes import BITS
from ...compiler.kernel import WINDOW_LIMIT, reachable
from ...compiler.llvm.costs import cost_of
from ...compiler.loop_nest import Access, Nest
from .blocking import even_block
from .gemm import BAND, DOTS, GemmSpec, Reading, WalkSpec, Word, compile_gemm
from .jit import VECTOR_BYTES
from .launch import Grid, custom_grid
from .pool import thread_count
from .walks import ANY_STEP, VECTOR_STEPS

# The vector registers that hold sums. There are general registers for the addresses of eight rows.
_ACCUMULATORS, _MOST_ROWS = 24 if VECTOR_BYTES == 64 or system.ARM else 12, 8
# The most bytes of a row's terms in one run, of a packed block of b, and of a part's unfinished sums.
_RUN_BYTES, _BLOCK_BYTES, _SUM_BYTES = 2048, 384 << 10, 512 << 10
# An operand is read in place if it is used by this few tiles, or if a run of its terms spans this few bytes.
_FEW_TILES, _SPAN = 4, 64 << 10
# The terms are shared out too (split-K) if there are fewer blocks than this, in shares of this many runs.
_ENOUGH_BLOCKS, _LEAST_RUNS = 32, 4
# The cycles that it takes to start a part, to transpose a vector, and to fetch an element from far memory.
_PART_COST, _TRANSPOSING, _FETCH = 2000, 6, 0.3

#: A vector times a matrix of up to this many elements is quicker here than in an ordinary kernel.
SMALL_MATRIX = 1 << 16

Loops = list[int]
_ALONG_TERMS = ("terms", "dots")


def is_narrow(*sides: int) -> bool:
    """Whether a long matrix is too narrow for an ordinary kernel to multiply a vector by it quickly."""
    return 12 < min(sides) <= 64 and math.prod(sides) > SMALL_MATRIX


def _parts(size: int, block: int) -> int:
    return -(-size // block)


def _rounded(size: int, multiple: int) -> int:
    return _parts(size, multiple) * multiple


def _step(access: Access, loop: int) -> int:
    step, rest = divmod(access.strides[loop], access.item)
    return step if step in VECTOR_STEPS and not rest else ANY_STEP


def _last(loops: Loops, loop: int | None) -> Loops:
    return sorted(loops, key=lambda each: each == loop)


def _loads(nest: Nest, roots: Sequence[int], known: Sequence[int] = ()) -> list[Access]:
    exprs = [nest.exprs[index] for index in reachable(nest.exprs, roots, known)]
    return [nest.loads[expr.args[0]] for expr in exprs if expr.op == "load"]


def _finishing(nest: Nest, total: int) -> list[Access]:
    """Return the accesses of the epilogue."""
    return [*_loads(nest, nest.results, [total]), *nest.stores]


class _Way(NamedTuple):
    """How an operand is read: the cycles that each element takes, and the loop that the vectors run along."""

    cost: float
    reading: Reading
    loop: int | None


class Gemm:
    """A product, with one choice of the operand that gives the rows, and of the form."""

    def __init__(self, nest: Nest, total: int, a: int, b: int, dots: bool) -> None:
        self.nest, self.total, self.a, self.b = nest, total, a, b
        self.item = BITS[nest.exprs[total].dtype] // 8
        self.lanes, self.dots = VECTOR_BYTES // self.item, dots
        self.depth = _RUN_BYTES // self.item * (4 if dots else 1)  # Each lane of a dot has its own sum.
        of_a, of_b = _loads(nest, [a]), _loads(nest, [b])
        finishing = _finishing(nest, total)
        kept = [loop for loop in range(len(nest.sizes)) if loop not in nest.reduced]
        in_a, in_b = ({loop for loop in kept if any(x.strides[loop] for x in each)} for each in (of_a, of_b))
        rows, columns, terms = [x for x in kept if x not in in_b], sorted(in_b - in_a), list(nest.reduced)
        self.stack = sorted(in_a & in_b)
        self.counts = m, n, k = [self._size(each) for each in (rows, columns, terms)]
        # The cycles of a prologue, some of whose instructions are shared.
        self.decoding = (
            sum(cost_of(*nest.exprs[i][:2]) for i in reachable(nest.exprs, [b]) if not self._is_load(i)) / 6
        )
        b_ways = [self._way(of_b, "terms", terms)]
        tiles = self._dot_tiles(b_ways[0]) if dots else self._tiles()
        work, self.height, self.vectors = min(tiles)
        self.width = self.vectors * self.lanes
        b_ways.append(self._way(of_b, "across", columns))
        if self._is_load(b) and len(columns) == len(terms) == 1 and _step(of_b[0], columns[0]) == 1:
            b_ways += [_Way(0, "direct", columns[0])] * (m <= _FEW_TILES * self.height)
        self.b_way = _Way(0, "dots", b_ways[0].loop) if dots else min(b_ways)
        along_terms = self.b_way.reading in _ALONG_TERMS
        terms = _last(terms, self.b_way.loop) if along_terms else terms
        a_ways = [self._way(of_a, "terms", terms, only_last=along_terms)]
        if not dots:
            a_ways.append(self._way(of_a, "across", rows))
            nearest = min(abs(of_a[0].strides[loop]) for loop in (terms[-1:] if along_terms else terms))
            a_ways += [_Way(0, "direct", a_ways[0].loop)] * (
                self._is_load(a) and nearest * min(k, self.depth) <= _SPAN
            )
        self.a_way = min(a_ways)
        if not along_terms:
            terms, columns = _last(terms, self.a_way.loop), _last(columns, self.b_way.loop)
        rows, along_rows = _last(rows, self.a_way.loop), self.a_way.reading == "across"
        writings = [self._way(finishing, "across", columns, only_last=not along_terms)]
        if rows and not dots:  # The sums are transposed, as an operand that lies along its terms is.
            writings.append(self._way(finishing, "terms", rows, only_last=along_rows))
        writing = min(writings)
        self.transposes = writing.reading == "terms"
        self.loops = self.stack, _last(rows, writing.loop), _last(columns, writing.loop), terms
        #: The microkernel's cycles for each multiplication.
        self.pace = work / (m * n)
        #: About how many cycles one matrix of the stack takes.
        self.cost = k * (work + self._packing(min(m, 768), min(n, 192)) * m * n) + m * n * writing.cost

    def _size(self, loops: Loops) -> int:
        return math.prod([self.nest.sizes[loop] for loop in loops])

    def _run(self, accesses: Sequence[Access], loops: Loops) -> int:
        """Return for how many indices on end some accesses are evenly spaced, along a walk."""
        run = 1
        for loop in reversed(loops):
            if any(x.strides[loop] != run * x.strides[loops[-1]] for x in accesses):
                break
            run *= self.nest.sizes[loop]
        return run

    def _is_load(self, index: int) -> bool:
        return self.nest.exprs[index].op == "load"

    def _tiles(self) -> list[tuple[float, int, int]]:
        """Return each shape of the microkernel, after the cycles that it would take for one term."""
        (rows, columns, _), found = self.counts, []
        for vectors in range(1, 5):
            most = min(_ACCUMULATORS // vectors, _MOST_ROWS)
            for height in {each for each in (1, 2, 4, 6, 8) if each <= most}:
                # Two multiplications or two loads can start in a cycle, and a sum takes four.
                cycles = max(height * vectors / 2, (height + vectors) / 2, 4) + (height + vectors) / 16 + 0.5
                found.append(
                    (_parts(rows, height) * _parts(columns, vectors * self.lanes) * cycles, height, vectors)
                )
        return found

    def _dot_tiles(self, way: _Way) -> list[tuple[float, int, int]]:
        """The same for the matrix-vector form, which reads and decodes ``b`` again for each tile of rows."""
        (rows, columns, terms), reading = self.counts, max(way.cost * self.lanes - _TRANSPOSING - 2.5, 0.5)
        found = []
        for height in (1, 2, 3, 4, 6):
            cycles = (reading + self.decoding + 0.55 * height) / self.lanes + 3 * height / min(
                terms, self.depth
            )
            if height * DOTS <= _ACCUMULATORS - 4 * (self.decoding > 0) and rows <= BAND:
                found.append((_parts(rows, height) * _rounded(columns, self.lanes) * cycles, height, 1))
        return found or [(math.inf, 1, 1)]

    def _way(
        self, accesses: Sequence[Access], reading: Reading, loops: Loops, only_last: bool = False
    ) -> _Way:
        """Return the best of some loops to put the vectors of some accesses along."""
        ways = [_Way(self.lanes * 3.0, reading, None)] * (not loops)
        for loop in loops[-1:] if only_last else loops:
            size, steps = self._run(accesses, _last(loops, loop)), [_step(x, loop) for x in accesses]
            segments = size / self.lanes + bool(size % self.lanes)
            cycles = 2 + sum(2 * self.lanes if step == ANY_STEP else step for step in steps)
            ways.append(_Way((cycles + _TRANSPOSING * (reading == "terms")) * segments / size, reading, loop))
        return min(ways, key=lambda way: way.cost)

    def _packing(self, rows: int, columns: int) -> float:
        """Return the cycles of packing for each multiplication, in blocks of some size."""
        return (self.a_way.cost + _FETCH) / columns + (self.b_way.cost + _FETCH) / rows

    @property
    def pays(self) -> bool:
        """Whether it beats an ordinary kernel, which needs no reuse but has larger fixed costs."""
        least, middle, most = sorted(self.counts)
        direct = self.a_way.reading == self.b_way.reading == "direct" or self.counts[1] < self.width
        small = self.counts[0] == 1 and direct and not self.dots and math.prod(self.counts) <= SMALL_MATRIX
        unrolls = len(self.loops[-1]) > 1 and self.counts[2] <= WINDOW_LIMIT
        return least > 1 or (
            middle > 1
            and (small or (is_narrow(middle, most) and not unrolls) or (self.dots and self.decoding > 0))
        )

    @property
    def share(self) -> int:
        """How many terms one part sums. It depends on sizes alone, since it changes the rounding."""
        m, n, k = self.counts
        blocks = self._size(self.stack) * _parts(m, 96) * _parts(n, 96)
        shares = max(1, min(_ENOUGH_BLOCKS // blocks, k // (_LEAST_RUNS * self.depth)))
        return _rounded(_parts(k, shares), self.lanes)

    @property
    def shares(self) -> int:
        """How many partial results each sum has."""
        return _parts(self.counts[2], self.share)

    def _blocks(self, depth: int, threads: int) -> tuple[int, int]:
        """Return a part's rows and columns, so that little is packed twice and the threads end together."""
        (m, n, _), terms, others = self.counts, self.share, self._size(self.stack) * self.shares
        widest = _BLOCK_BYTES * (4 if self.dots else 1) // (depth * self.item)
        widest = max(self.width, widest // self.width * self.width)

        def choices(size: int, most: int, multiple: int) -> set[int]:
            least = _parts(size, most)
            counts = [*range(least, least + 4), *[least << shift for shift in range(2, 7)]]
            return {_rounded(_parts(size, count), multiple) for count in counts}

        def cycles(block: tuple[int, int]) -> float:
            rows, columns = block
            each = rows * columns * terms * (self.pace + self._packing(rows, columns)) + _PART_COST
            # A thread that starts late ends late, by some share of a part.
            return (
                _parts(others * _parts(m, rows) * _parts(n, columns), threads) + 0.15 * (threads > 1)
            ) * each

        blocks = [
            (rows, columns)
            for columns in choices(n, widest, self.width)
            for rows in choices(
                m, max(BAND, _SUM_BYTES // (columns * self.item)) if terms > depth else 2048, self.height
            )
        ]
        return min(sorted(blocks), key=cycles)

    def _runs(self, nest: Nest) -> list[int]:
        """Return the run of each operand's vectors, and of the epilogue's."""
        _, rows, columns, terms = self.loops
        return [
            self._run(_loads(nest, [self.a]), rows if self.a_way.reading == "across" else terms),
            self._run(_loads(nest, [self.b]), terms if self.b_way.reading in _ALONG_TERMS else columns),
            self._run(_finishing(nest, self.total), rows if self.transposes else columns),
        ]

    def lower(self, nest: Nest, openmp: OpenMp | None) -> "GemmLaunch":
        """Return the launch of the nest, or of the same product with a store for the partial results."""
        accesses, (m, n, _), item = (*nest.loads, *nest.stores), self.counts, self.item
        share, shares = self.share, self.shares
        depth = _rounded(even_block(share, self.depth), self.lanes)
        whole = self.dots and nest.sizes[self.loops[-1][-1]] % self.lanes == 0
        rows, columns = self._blocks(depth, thread_count(openmp))
        walks, strides = [], []
        for loops in self.loops:
            inwards, moving = loops[::-1], nest.loads if loops is self.loops[-1] else accesses
            moves = {place: x for place, x in enumerate(moving) if any(x.strides[loop] for loop in loops)}
            steps = tuple([(place, _step(x, loops[-1])) for place, x in moves.items()])
            walks.append(
                WalkSpec(max(1, len(loops)), steps, self.lanes if whole and loops is self.loops[-1] else 1)
            )
            strides += [nest.sizes[loop] for loop in inwards] or [1]
            strides += [x.strides[loop] for x in moves.values() for loop in inwards]
        room = _rounded(max(rows, columns, depth), 8)
        # Sums are kept for the whole block if more terms will follow, or else until the epilogue has run.
        tile, band, unfinished = self.height * self.width * item, BAND * columns * item, share > depth
        buffers = [
            8 * room * sum(len(walk.steps) for walk in walks if walk.rank > 1),
            (depth * item + 64) * {"direct": 0, "terms": min(rows, BAND), "across": BAND}[self.a_way.reading],
            depth * item * {"dots": 0, "direct": self.width}.get(self.b_way.reading, columns),
            rows * columns * item if unfinished else band if self.transposes else tile,
        ]
        words = [*self.counts, rows, columns, share, depth, _parts(m, rows), _parts(n, columns), shares]
        words += [nest.stores[0].strides[nest.reduced[0]], band * unfinished]
        words += [tile * (unfinished or self.transposes), *self._runs(nest), room]
        words += [sum(buffers[:place]) for place in range(1, 4)]
        places = tuple([(x.array, x.offset) for x in accesses])
        ways = self.a_way.reading, self.b_way.reading
        spec = GemmSpec(
            nest.exprs,
            self.a,
            self.b,
            self.total,
            nest.results,
            places,
            tuple(walks),
            self.height,
            self.vectors,
            *ways,
            self.transposes,
        )
        parts = self._size(self.stack) * shares * words[Word.ROW_PARTS] * words[Word.COLUMN_PARTS]
        work = int(self._size(self.stack) * self.cost * 8 / parts)
        return GemmLaunch(spec, words + strides, parts, work, sum(buffers), openmp)


class GemmLaunch(Grid):
    """A product, ready to run on any arrays with its strides."""

    def __init__(
        self, spec: GemmSpec, words: list[int], parts: int, work: int, scratch: int, openmp: OpenMp | None
    ) -> None:
        self.spec, self.words, self.code = spec, words, compile_gemm(spec)
        grid = custom_grid(self.code.addresses["part"], parts, work, openmp, scratch, words)
        super().__init__(grid.table, parts, grid.work, openmp)

    def __str__(self) -> str:
        m, n, k, rows, columns = self.words[: Word.SHARE]
        packed = 2 - sum(each in ("direct", "dots") for each in (self.spec.reads_a, self.spec.reads_b))
        notes = f"{self.blocks} tile(s) of {rows} x {columns}, {packed} operand(s) repacked"
        return f"pass over {m} x {n} x {k}: GEMM in {notes}"


def gemm_for(nest: Nest) -> Gemm:
    """Return the better way round to multiply, for a nest whose one reduction is a sum of products."""
    (total,) = [index for index, expr in enumerate(nest.exprs) if expr.op == "sum"]
    a, b = nest.exprs[nest.exprs[total].args[0]].args
    choices = [Gemm(nest, total, *pair, dots) for pair in ((a, b), (b, a)) for dots in (False, True)]
    return min(choices, key=lambda each: each.cost)
