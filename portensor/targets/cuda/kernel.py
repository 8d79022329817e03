"""Lowers a nest to LLVM IR for one GPU thread. It has no loops: a thread takes a fixed number of elements.

Sizes, strides, addresses and scalars are parameters, so one compiled kernel serves many shapes.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from ...base.dtypes import BITS
from ...compiler.kernel import REDUCTIONS, Expr, levels
from ...compiler.llvm.builder import Function, Value
from ...compiler.llvm.expressions import emit, from_memory, identity, in_memory, to_memory
from .mapping import VECTOR_BYTES, WARP, Mapping

# No card loads a kernel that declares more shared memory.
_SHARED_LIMIT = 48 << 10


class Operand(NamedTuple):
    """How a kernel reaches an array."""

    #: Which of the sets of strides it has. None is for a scalar, which is passed by value.
    layout: int | None
    #: Whether a thread's neighbouring elements are one and the same, an aligned vector, or apart.
    lanes: Literal["same", "vector", "apart"]


class Spec(NamedTuple):
    """All that a kernel depends on.

    Its parameters are one for each load and store; the counts of rows and of terms; a size, a multiplier and
    a shift for each digit; and for each layout, its step along the lanes and its strides along the digits
    where it has any. Digits are the loops of the rows and then those of the terms, counted in vectors.
    """

    exprs: tuple[Expr, ...]
    results: tuple[int, ...]
    operands: tuple[Operand, ...]
    #: For each layout, whether it moves along each digit.
    layouts: tuple[tuple[bool, ...], ...]
    #: The mapping, with digit numbers in place of loops. If partial, the last row digit is the part.
    mapping: Mapping
    #: int32 if every count and offset fits that.
    counter: str


class _Spot(NamedTuple):
    """Where a thread takes one vector. A spot past the end repeats the last, and is not ``valid``."""

    digits: list[Value]
    valid: Value


class _Thread:
    def __init__(self, spec: Spec) -> None:
        self.spec, self.mapping, self.exprs = spec, spec.mapping, spec.exprs
        mapping, self.loads = spec.mapping, len(spec.operands) - len(spec.results)
        scalars = {expr.args[0]: expr.dtype for expr in spec.exprs if expr.op == "load"}
        dtypes = ["ptr" if x.layout is not None else scalars[place] for place, x in enumerate(spec.operands)]
        count = len(mapping.kept) + len(mapping.reduced)
        words = 2 + 3 * count + sum(1 + sum(moves) for moves in spec.layouts)
        self.code = code = Function("kernel", [*dtypes, *["int64"] * words])
        given = iter(code.args[len(dtypes) :])
        self.rows, self.terms = self._indices(given, 2)
        self.sizes = [(*self._indices(given, 1), next(given), next(given)) for _ in range(count)]
        self.steps, self.strides = [], []
        for moves in spec.layouts:
            self.steps += self._indices(given, 1)
            digits = [digit for digit, moving in enumerate(moves) if moving]
            self.strides.append(dict(zip(digits, self._indices(given, len(digits)), strict=True)))

        thread, block = (
            self._widened(code.call(f"llvm.nvvm.read.ptx.sreg.{name}.x", [], "int32"))
            for name in ("tid", "ctaid")
        )
        self.thread, self.column = thread, thread & mapping.columns - 1
        self.member = thread >> _log(mapping.columns) & mapping.team - 1
        self.spots = self._reduction_spots(block) if mapping.reduced else self._elementwise_spots(block)
        self.shared_bytes = self.shared_used = 0
        self.slot_bytes = 8 * mapping.columns * mapping.threads // WARP
        self.totals: dict[int, list[Value]] = {}
        self.value = functools.cache(self._value)
        self.offset, self.vector = functools.cache(self._offset), functools.cache(self._vector)
        #: Whether each expression varies from spot to spot, and from lane to lane.
        self.varies: list[tuple[bool, bool]] = []
        for expr in self.exprs:
            if expr.op == "load":
                self.varies.append((self._moves(expr.args[0]), spec.operands[expr.args[0]].lanes != "same"))
            elif expr.op in REDUCTIONS:
                self.varies.append((False, mapping.lanes in mapping.kept))
            else:
                by_spot, by_lane = zip(*[self.varies[arg] for arg in expr.args], strict=True)
                self.varies.append((any(by_spot), any(by_lane)))

    def _indices(self, words: Iterator[Value], count: int) -> list[Value]:
        taken = [next(words) for _ in range(count)]
        return taken if self.spec.counter == "int64" else [word.convert("trunc", "int32") for word in taken]

    def _widened(self, x: Value) -> Value:
        return x if self.spec.counter == "int32" else x.convert("zext", "int64")

    def _moves(self, operand: int) -> bool:
        layout, mapping = self.spec.operands[operand].layout, self.mapping
        return layout is not None and any(
            self.spec.layouts[layout][i] for i in mapping.reduced or mapping.kept
        )

    # Addressing

    def _digits(self, number: Value, count: Value, digits: Sequence[int]) -> tuple[list[Value], Value]:
        """Split a number into digits, the quickest first. Also return whether it is below ``count``."""
        valid, found = number < count, []
        rest = self.code.where(valid, number, count - 1)
        for size, multiplier, shift in [self.sizes[digit] for digit in digits[:-1]]:
            if rest.dtype == "int32":  # GPUs have no instruction that divides.
                product = rest.convert("zext", "uint64") * multiplier.view("uint64")
                quotient = (product >> shift.view("uint64")).convert("trunc", "int32")
            else:
                quotient = rest / size
            found.append(rest - quotient * size)
            rest = quotient
        return [*found, rest][: len(digits)], valid

    def _elementwise_spots(self, block: Value) -> list[_Spot]:
        threads, spots = self.mapping.threads, self.mapping.spots
        rows = [block * (threads * spots) + self.thread + spot * threads for spot in range(spots)]
        return [_Spot(*self._digits(row, self.rows, self.mapping.kept)) for row in rows]

    def _reduction_spots(self, block: Value) -> list[_Spot]:
        mapping = self.mapping
        teams = self.thread >> _log(mapping.columns * mapping.team)
        row = block * (mapping.threads // mapping.team) + teams * mapping.columns + self.column
        digits, self.has_row = self._digits(row, self.rows, mapping.kept)
        first = self.member + digits[-1] * (mapping.team * mapping.spots) if mapping.partial else self.member
        terms = [
            self._digits(first + spot * mapping.team, self.terms, mapping.reduced)
            for spot in range(mapping.spots)
        ]
        return [_Spot(digits + more, valid) for more, valid in terms]

    def _offset(self, layout: int, spot: int) -> Value:
        terms = [self.spots[spot].digits[digit] * stride for digit, stride in self.strides[layout].items()]
        return sum(terms, self.code.constant(0, self.spec.counter))

    def _address(self, operand: int, spot: int, lane: int) -> Value:
        layout = self.spec.operands[operand].layout or 0
        offset = self.offset(layout, spot)
        return self.code.args[operand] + (offset + self.steps[layout] * lane if lane else offset)

    # Values

    def _vector(self, operand: int, dtype: str, spot: int) -> Value:
        width = self.mapping.width
        return self._address(operand, spot, 0).load(dtype, width, min(VECTOR_BYTES, width * BITS[dtype] // 8))

    def at(self, index: int, spot: int, lane: int) -> Value:
        by_spot, by_lane = self.varies[index]
        return self.value(index, spot * by_spot, lane * by_lane)

    def _value(self, index: int, spot: int, lane: int) -> Value:
        op, dtype, args = self.exprs[index]
        if op in REDUCTIONS:
            return self.totals[index][lane]
        if op != "load":
            return emit(op, dtype, [self.at(arg, spot, lane) for arg in args])
        operand, raw = self.spec.operands[args[0]], in_memory(dtype)
        if operand.layout is None:
            return self.code.args[args[0]]
        if operand.lanes == "vector":
            return from_memory(self.vector(args[0], raw, spot).lane(lane), dtype)
        return from_memory(self._address(args[0], spot, lane).load(raw, 0, BITS[raw] // 8), dtype)

    # Reductions

    def _combined(self, reduction: int, terms: Sequence[Value]) -> Value:
        """Combine in pairs, which is accurate, and lets instructions overlap."""
        if len(terms) == 1:
            return terms[0]
        halves = terms[: len(terms) // 2], terms[len(terms) // 2 :]
        return emit(
            REDUCTIONS[self.exprs[reduction].op],
            terms[0].dtype,
            [self._combined(reduction, half) for half in halves],
        )

    def _own_totals(self, reduction: int) -> list[Value]:
        """Reduce this thread's terms: per lane if the lanes are different rows, or else all together."""
        op, dtype, (term,) = self.exprs[reduction]
        lanes = range(self.mapping.width)
        nothing, totals = self.code.constant(identity(op, dtype), dtype), []
        for group in [[lane] for lane in lanes] if self.varies[reduction][1] else [list(lanes)]:
            parts = [
                self._combined(reduction, [self.at(term, spot, lane) for lane in group])
                for spot in range(len(self.spots))
            ]
            masked = [self.code.where(s.valid, x, nothing) for s, x in zip(self.spots, parts, strict=True)]
            totals.append(self._combined(reduction, masked))
        return totals

    def _from_neighbour(self, x: Value, distance: int) -> Value:
        """Return the value of the thread of this warp whose number differs by one bit."""
        code, bits = self.code, BITS[x.dtype]

        def swapped(word: Value) -> Value:
            mask, apart, last = (code.constant(n, "int32") for n in (-1, distance, WARP - 1))
            return code.call("llvm.nvvm.shfl.sync.bfly.i32", [mask, word, apart, last], "int32")

        if bits < 32:
            return swapped(x.convert("zext", "int32")).convert("trunc", x.dtype)
        if bits == 32:
            return swapped(x.view("int32")).view(x.dtype)
        low, high = (swapped((x.view("uint64") >> shift).convert("trunc", "int32")) for shift in (0, 32))
        return (high.convert("zext", "uint64") << 32 | low.convert("zext", "uint64")).view(x.dtype)

    def _reduce(self, reductions: Sequence[int]) -> None:
        """All-reduce over a team: by shuffles within a warp, and through shared memory between warps."""
        mapping = self.mapping
        span = mapping.columns * mapping.team
        for reduction in reductions:
            totals = self._own_totals(reduction)
            for bit in range(_log(mapping.columns), _log(min(span, WARP))):
                totals = [self._combined(reduction, [x, self._from_neighbour(x, 1 << bit)]) for x in totals]
            self.totals[reduction] = totals
        if span > WARP:
            totals_at = [(r, lane) for r in reductions for lane in range(len(self.totals[r]))]
            most = _SHARED_LIMIT // self.slot_bytes
            for start in range(0, len(totals_at), most):
                self._reduce_warps(totals_at[start : start + most])

    def _reduce_warps(self, totals_at: Sequence[tuple[int, int]]) -> None:
        """Combine the warps' totals of some reductions and lanes, each in a slot of shared memory."""
        code, mapping = self.code, self.mapping
        warp, warps = self.thread >> _log(WARP), mapping.columns * mapping.team // WARP
        shared = Value(code, "addrspacecast (ptr addrspace(3) @shared to ptr)", "ptr")
        if self.shared_used + len(totals_at) * self.slot_bytes > _SHARED_LIMIT:
            code.call("llvm.nvvm.barrier0", [])  # The slots are free once every thread has read them.
            self.shared_used = 0
        places, stride = {}, 8 * mapping.columns
        for total in totals_at:
            places[total] = shared + (self.column * 8 + self.shared_used)
            self.shared_used += self.slot_bytes
        self.shared_bytes = max(self.shared_bytes, self.shared_used)
        with code.when((self.thread & WARP - 1) < mapping.columns):
            for (reduction, lane), place in places.items():
                (place + warp * stride).store(
                    self.totals[reduction][lane], BITS[self.exprs[reduction].dtype] // 8
                )
        code.call("llvm.nvvm.barrier0", [])
        for (reduction, lane), place in places.items():
            dtype, first = self.exprs[reduction].dtype, place + (warp & -warps) * stride
            parts = [(first + each * stride).load(dtype, 0, BITS[dtype] // 8) for each in range(warps)]
            self.totals[reduction][lane] = self._combined(reduction, parts)

    # Stores

    def _store(self, operand: int, spot: int, values: list[Value], wanted: Value) -> None:
        code, kind, item = self.code, self.spec.operands[operand].lanes, BITS[values[0].dtype] // 8
        addresses = [
            self._address(operand, spot, lane) for lane in range(len(values) if kind == "apart" else 1)
        ]
        with code.when(wanted):
            if kind == "vector":
                addresses[0].store(code.vector_of(values), min(VECTOR_BYTES, item * len(values)))
            else:
                for address, value in zip(addresses, values, strict=False):
                    address.store(value, item)

    def emit(self) -> None:
        level, reducing = levels(self.exprs), bool(self.mapping.reduced)
        for stage in range(1, max(level) + 1):
            self._reduce(
                [i for i, expr in enumerate(self.exprs) if expr.op in REDUCTIONS and level[i] == stage]
            )
        # Every load comes before any store, so a result may take the place of an operand.
        stores = []
        for operand, index in enumerate(self.spec.results, self.loads):
            lanes = range(1 if self.spec.operands[operand].lanes == "same" else self.mapping.width)
            every = self._moves(operand) or not reducing
            for spot in range(len(self.spots) if every else 1):
                wanted = self.spots[spot].valid if every else self.member.equals(0)
                values = [to_memory(self.at(index, spot, lane)) for lane in lanes]
                stores.append((operand, spot, values, wanted & self.has_row if reducing else wanted))
        for store in stores:
            self._store(*store)


def _log(power: int) -> int:
    return power.bit_length() - 1


def kernel_text(spec: Spec) -> str:
    """Return a module with one function, ``kernel``."""
    thread = _Thread(spec)
    thread.emit()
    shared = f"@shared = internal addrspace(3) global [{thread.shared_bytes} x i8] undef, align 16"
    lines = [*sorted(thread.code.declarations), thread.code.kernel_text()]
    return "\n".join([shared, *lines] if thread.shared_bytes else lines)
