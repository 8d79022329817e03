"""Lowers a kernel to LLVM loops over one block of ``rows`` by ``lanes`` elements.

Along the lanes an operand is contiguous or constant; the runtime packs any other into scratch memory. Sizes,
strides and scalars are arguments, so one compiled kernel serves them all.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from ...base.dtypes import BITS
from ...compiler.kernel import REDUCTIONS, Expr, carried, find_varying, levels, reachable
from ...compiler.llvm.builder import Function, Value, Variable, suffix_of
from ...compiler.llvm.costs import cost_of
from ...compiler.llvm.expressions import emit, from_memory, identity, in_memory, to_memory
from . import streaming
from .jit import VECTOR_BYTES, Compiled

# How many terms a partial sum takes before it joins the total. Two levels keep long sums accurate.
_LANE_RUN, _ROW_RUN = 64, 8
# How far ahead a reduction along the rows prefetches bytes.
_ROWS_AHEAD = 32
# The most rows that go through a stage together, and the most elements, which fit the L1 cache.
_GROUP, _GROUP_ELEMENTS = 16, 2048
# How many instructions caching a value in scratch between stages must save.
_WORTH_CACHING = 4


class KernelSpec(NamedTuple):
    """All that a compiled kernel depends on."""

    exprs: tuple[Expr, ...]
    #: The direction of any reductions.
    along: Literal["lanes", "rows"]
    #: For each load, whether it varies along the lanes, and whether it varies along the reduced loop.
    loads: tuple[tuple[bool, bool], ...]
    #: For each store, its expression, and whether it varies along the reduced loop.
    stores: tuple[tuple[int, bool], ...]
    #: The places among the stores of those that should bypass the cache.
    streamed: tuple[int, ...] = ()


class CompiledKernel(NamedTuple):
    """``kernel(pointers, row_strides, rows, lanes)``, whose operands are the loads, stores and buffers.

    A word after the row strides says whether it may stream its stores.
    """

    code: Compiled
    #: The item size of each scratch buffer, and whether it needs every row of the block.
    buffers: tuple[tuple[int, bool], ...]


class _Spot(NamedTuple):
    """A run of lanes. In the tail of a row, ``left`` says how many remain."""

    start: Value
    lanes: int
    left: Value | None = None


def _masked(action: str, spot: _Spot, dtype: str) -> tuple[str, Value, Value]:
    """Return the name of a masked load or store, and its alignment and mask arguments."""
    name = f"llvm.masked.{action}.{suffix_of(dtype, spot.lanes)}.p0"
    return name, spot.start.code.constant(1, "int32"), _mask(spot)


def _mask(spot: _Spot) -> Value:
    assert spot.left is not None
    steps = ", ".join(f"i32 {lane}" for lane in range(spot.lanes))
    return Value(spot.start.code, f"<{steps}>", "int32", spot.lanes) < spot.left


def _read(row: Value, dtype: str, spot: _Spot | None) -> Value:
    raw = in_memory(dtype)
    if spot is None:
        value = row.load(raw)
    elif spot.left is None:
        value = (row + spot.start * (BITS[raw] // 8)).load(raw, spot.lanes)
    else:
        name, *options = _masked("load", spot, raw)
        args = [row + spot.start * (BITS[raw] // 8), *options, row.code.constant(0, raw, spot.lanes)]
        value = row.code.call(name, args, raw, spot.lanes)
    return from_memory(value, dtype)


def _write(row: Value, value: Value, spot: _Spot | None) -> None:
    raw = in_memory(value.dtype)
    value = to_memory(value)
    if spot is None:
        row.store(value)
        return
    address, value = row + spot.start * (BITS[raw] // 8), value.splat(spot.lanes)
    if spot.left is None:
        address.store(value)
        return
    # Masked stores are slow on some processors, so they are kept for the very end of a row.
    with row.code.when(spot.left >= spot.lanes):
        address.store(value)
    with row.code.when(spot.left < spot.lanes):
        name, *options = _masked("store", spot, raw)
        row.code.call(name, [value, address, *options])


class _Loops:
    def __init__(self, spec: KernelSpec) -> None:
        self.spec, self.exprs = spec, spec.exprs
        self.code = Function("kernel", ["ptr", "ptr", "int64", "int64"])
        self.rows, self.lanes = self.code.args[2:]
        self.level = levels(self.exprs)
        self.varying = find_varying(self.exprs, [varying for _, varying in spec.loads])
        self.uniform = [index for index, varying in enumerate(self.varying) if not varying]
        self.first_store = len(spec.loads)
        #: The operand that holds an expression between stages.
        self.held: dict[int, int] = {}
        self.buffers: list[tuple[int, bool]] = []

        last = max(self.level) + 1
        self.reductions = {
            stage: [
                i for i, expr in enumerate(self.exprs) if expr.op in REDUCTIONS and self.level[i] == stage
            ]
            for stage in range(1, last + 1)
        }
        self.roots = {
            stage: [self.exprs[i].args[0] for i in reductions]
            for stage, reductions in self.reductions.items()
        }
        self.roots[last] = [expr for expr, varying in spec.stores if varying]
        self.cached = self._cache_in_scratch()
        self.carried = carried(self.exprs, self.varying, [expr for expr, _ in spec.stores])
        if spec.along == "rows":
            for index in sorted(
                {*self.carried, *(i for reductions in self.reductions.values() for i in reductions)}
            ):
                self._hold(index, every_row=False)

        count = self.first_store + len(spec.stores) + len(self.buffers)
        self.pointers = [(self.code.args[0] + 8 * k).load("ptr") for k in range(count)]
        self.strides = [(self.code.args[1] + 8 * k).load() for k in range(count)]
        #: For each operand that may be streamed, whether it is in this call.
        self.streams = {
            operand: streaming.is_wanted(
                (self.code.args[1] + 8 * count).load(),
                self.pointers[operand],
                self.pointers[: self.first_store],
            )
            for operand in [self.first_store + place for place in spec.streamed]
        }

    def _hold(self, index: int, every_row: bool) -> None:
        self.held[index] = self.first_store + len(self.spec.stores) + len(self.buffers)
        self.buffers.append((BITS[self.exprs[index].dtype] // 8, every_row))

    def _cache_in_scratch(self) -> dict[int, int]:
        """Choose the values to cache in scratch for later stages. Return the stage that computes each."""
        cached: dict[int, int] = {}

        def computed(roots: Sequence[int]) -> list[int]:
            found = reachable(self.exprs, roots, [*self.uniform, *cached])
            return [i for i in found if self.varying[i] and i not in cached and self.exprs[i].op != "load"]

        for stage, roots in self.roots.items():
            for index in reversed(computed(roots)):
                uses = sum(index in computed(later) for each, later in self.roots.items() if each > stage)
                if (
                    uses
                    and uses * sum(cost_of(*self.exprs[i][:2]) for i in computed([index])) >= _WORTH_CACHING
                ):
                    cached[index] = stage
                    self._hold(index, every_row=True)
        return cached

    def _needs(self, stage: int) -> list[int]:
        kept = [index for index, when in self.cached.items() if when < stage]
        return reachable(self.exprs, self.roots[stage], [*self.uniform, *kept])

    def _vector_lanes(self, stage: int) -> tuple[int, int]:
        """Return the lanes of a stage's main loop and of its tail."""
        needs = self._needs(stage)
        exprs = [self.exprs[i] for i in needs if self.varying[i]] or [self.exprs[i] for i in needs]
        register = VECTOR_BYTES * 8 // max(BITS[expr.dtype] for expr in exprs)
        cost = sum(cost_of(expr.op, expr.dtype) for expr in exprs)
        # Several registers at once hide latency, but multiply the time to compile. The many operands of a
        # window do that by themselves, and its rows are often short.
        several = 1 if sum(expr.op == "load" for expr in exprs) > 8 else 4 if cost <= 48 else 2
        return min(64, register * several), min(8, register)

    def _unmasked_lanes(self, stage: int) -> int | None:
        """Return one register's lanes if a stage widens bytes, whose masked loads are slow."""
        exprs = [self.exprs[i] for i in self._needs(stage) if self.varying[i]]
        widest = max([BITS[expr.dtype] for expr in exprs], default=0)
        widens = widest >= 32 and any(x.op == "load" and x.dtype in ("int8", "uint8") for x in exprs)
        return VECTOR_BYTES * 8 // widest if widens else None

    def _row(self, number: Value, in_buffers: Value) -> list[Value]:
        """Return the start of a row of each operand."""
        arrays = self.first_store + len(self.spec.stores)
        pairs = enumerate(zip(self.pointers, self.strides, strict=True))
        return [start + (number if k < arrays else in_buffers) * stride for k, (start, stride) in pairs]

    def _evaluate(
        self, wanted: Iterable[int], known: dict[int, Value], row: Sequence[Value], spot: _Spot | None
    ) -> dict[int, Value]:
        """Return ``known`` with the values of ``wanted`` added."""
        known = dict(known)
        for index in reachable(self.exprs, wanted, known):
            if index not in known:
                op, dtype, args = self.exprs[index]
                if op == "load":
                    known[index] = _read(row[args[0]], dtype, spot if self.spec.loads[args[0]][0] else None)
                else:
                    known[index] = emit(op, dtype, [known[arg] for arg in args])
        return known

    def _step(self, stage: int, known: dict[int, Value], row: Sequence[Value], spot: _Spot) -> list[Value]:
        """Emit a stage's work on one run of lanes. Return the terms of its reductions."""
        needs = self._needs(stage)
        kept = [index for index in needs if self.cached.get(index, stage) < stage]
        known = known | {index: _read(row[self.held[index]], self.exprs[index].dtype, spot) for index in kept}
        known = self._evaluate(self.roots[stage], known, row, spot)
        for index in needs:
            if self.cached.get(index) == stage:
                _write(row[self.held[index]], known[index], spot)
        if not self.reductions[stage]:
            self._store(True, known, row, spot)
        return [known[self.exprs[r].args[0]].splat(spot.lanes) for r in self.reductions[stage]]

    def _store(
        self, varying: bool, known: dict[int, Value], row: Sequence[Value], spot: _Spot | None
    ) -> None:
        for operand, (index, moves) in enumerate(self.spec.stores, self.first_store):
            if moves != varying or index not in known:
                continue
            if operand in self.streams and spot is not None and spot.left is None:
                value = to_memory(known[index]).splat(spot.lanes)
                address = row[operand] + spot.start * (BITS[value.dtype] // 8)
                streaming.store(address, value, self.streams[operand])
            else:
                _write(row[operand], known[index], spot)

    def _identity(self, reduction: int, lanes: int) -> Value:
        op, dtype, _ = self.exprs[reduction]
        return self.code.constant(identity(op, dtype), dtype, lanes)

    def _combine(self, reduction: int, total: Value, term: Value) -> Value:
        return emit(REDUCTIONS[self.exprs[reduction].op], total.dtype, [term, total])

    def _reduce_lanes(self, reduction: int, value: Value, lanes: int) -> Value:
        """Combine the halves of a vector until it has ``lanes`` lanes."""
        while value.lanes > lanes:
            half = value.lanes // 2
            value = self._combine(reduction, value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
        return value

    def _accumulate(self, stage: int, totals: Sequence[Variable], terms: Iterable[Value]) -> None:
        for reduction, total, term in zip(self.reductions[stage], totals, terms, strict=True):
            total.set(self._combine(reduction, total.get(), term))

    def _tail(self, start: Value, lanes: int, body: Callable[[_Spot], None]) -> None:
        with self.code.loop(start, self.lanes, lanes) as at:
            body(_Spot(at, lanes, (self.lanes - at).convert("trunc", "int32")))

    def reduce_along_lanes(self) -> None:
        """Reduce along the lanes, a few rows at a time, so that they stay in cache for all the stages.

        Each stage runs over the whole group, so the slow scalar epilogues of different rows overlap.
        """
        code, uniform_results = self.code, [index for index, varying in self.spec.stores if not varying]
        reductions = [r for each in self.reductions.values() for r in each]
        slots = {index: code.allocate(f"[{_GROUP} x i64]") for index in {*reductions, *self.carried}}
        size = self.rows
        if reductions:
            size = code.at_most(code.at_least(code.constant(_GROUP_ELEMENTS) / self.lanes, 1), _GROUP)

        def recall(
            wanted: Iterable[int], ready: Iterable[int], row: list[Value], place: Value
        ) -> dict[int, Value]:
            needed = set(reachable(self.exprs, wanted, ready)).intersection(ready)
            known = {i: _read(slots[i] + place * 8, self.exprs[i].dtype, None) for i in sorted(needed)}
            return self._evaluate(wanted, known, row, None)

        with code.loop(0, self.rows, size) as first:
            count = code.at_most(self.rows - first, size)
            for stage, roots in self.roots.items():
                ready = [index for index in self.carried if self.level[index] < stage]
                if roots:
                    with code.loop(0, count) as place:
                        row = self._row(first + place, place)
                        known = recall(
                            [i for i in self._needs(stage) if not self.varying[i]], ready, row, place
                        )
                        for reduction, total in self._stage_on_row(stage, known, row, size).items():
                            _write(slots[reduction] + place * 8, total, None)
                if self.reductions[stage]:
                    finished = [index for index in self.carried if self.level[index] == stage]
                    results = [index for index in uniform_results if max(1, self.level[index]) == stage]
                    with code.loop(0, count) as place:
                        row = self._row(first + place, place)
                        known = recall([*finished, *results], [*ready, *self.reductions[stage]], row, place)
                        for index in finished:
                            _write(slots[index] + place * 8, known[index], None)
                        self._store(False, {index: known[index] for index in results}, row, None)

    def _prefetch(self, stage: int, row: Sequence[Value], spot: _Spot, ahead: Value) -> None:
        """Prefetch during the stages whose operands are already in cache, or during a lone reduction."""
        code, wanted = self.code, []
        if stage == 2 or (stage == 1 and self.roots.get(2) == []):
            loads = [expr for i in self._needs(1) if (expr := self.exprs[i]).op == "load" and self.varying[i]]
            wanted += [(row[x.args[0]] + self.strides[x.args[0]] * ahead, x.dtype) for x in loads]
        if stage == len(self.roots) - 1:
            stores = enumerate(self.spec.stores, self.first_store)
            wanted += [
                (row[operand], self.exprs[index].dtype)
                for operand, (index, varying) in stores
                if varying and operand not in self.streams  # That would fetch what streaming does not read.
            ]
        for start, dtype in wanted:
            item = BITS[dtype] // 8
            for offset in range(0, spot.lanes * item, 64):
                hints = [code.constant(hint, "int32") for hint in (0, 3, 1)]  # to read, into all caches, data
                code.call("llvm.prefetch.p0", [start + (spot.start * item + offset), *hints])

    def _stage_on_row(
        self, stage: int, known: dict[int, Value], row: Sequence[Value], group: Value
    ) -> dict[int, Value]:
        code, reductions = self.code, self.reductions[stage]
        main, tail = self._vector_lanes(stage)
        whole = self.lanes & -main
        totals = [Variable(self._identity(r, tail)) for r in reductions]
        run = main * _LANE_RUN if reductions else 1 << 62
        with code.loop(0, whole, run) as first:
            partials = [Variable(self._identity(r, main)) for r in reductions]
            with code.loop(first, code.at_most(first + run, whole), main) as at:
                self._prefetch(stage, row, _Spot(at, main), group)
                self._accumulate(stage, partials, self._step(stage, known, row, _Spot(at, main)))
            halved = [self._reduce_lanes(r, x.get(), tail) for r, x in zip(reductions, partials, strict=True)]
            self._accumulate(stage, totals, halved)

        def end(spot: _Spot) -> None:
            terms = zip(reductions, self._step(stage, known, row, spot), strict=True)
            self._accumulate(
                stage, totals, [code.where(_mask(spot), x, self._identity(f, tail)) for f, x in terms]
            )

        self._tail(whole, tail, end)
        singles = {
            r: self._reduce_lanes(r, total.get(), 1) for r, total in zip(reductions, totals, strict=True)
        }
        return {r: x.lane(0) for r, x in singles.items()}

    def reduce_along_rows(self) -> None:
        """Reduce along the rows, a few at a time, with one accumulator for each lane."""
        for stage, roots in self.roots.items():
            if roots:
                self._stage_on_rows(stage)

    def _stage_on_rows(self, stage: int) -> None:
        main, tail = self._vector_lanes(stage)
        whole, single = self.lanes & -main, self._unmasked_lanes(stage)
        with self.code.loop(0, self.rows, _ROW_RUN) as first:
            stop = self.code.at_most(first + _ROW_RUN, self.rows)
            with self.code.loop(0, whole, main) as at:
                self._column_run(stage, first, stop, _Spot(at, main))
            run, rest = functools.partial(self._column_run, stage, first, stop), Variable(whole)
            # Many narrow columns would read memory out of order, and defeat the prefetcher.
            if single:
                rest.set(self.lanes & -single)
                with self.code.loop(whole, rest.get(), single) as at:
                    run(_Spot(at, single))
            elif main > 4 * tail:
                with self.code.when(self.lanes - whole > 3 * tail):
                    self._tail(whole, main, run)
                    rest.set(self.lanes)
            self._tail(rest.get(), tail, run)

    def _column_run(self, stage: int, first: Value, stop: Value, spot: _Spot) -> None:
        code, reductions, top = self.code, self.reductions[stage], self.pointers

        def recall(wanted: Iterable[int], known: dict[int, Value]) -> dict[int, Value]:
            earlier = [index for index in self.carried if self.level[index] < stage]
            needed = reachable(self.exprs, wanted, [*earlier, *known])
            held = {i: _read(top[self.held[i]], self.exprs[i].dtype, spot) for i in earlier if i in needed}
            return self._evaluate(wanted, held | known, top, spot)

        uniform_results = [index for index, varying in self.spec.stores if not varying]
        known = recall([index for index in self._needs(stage) if not self.varying[index]], {})
        partials = [Variable(self._identity(r, spot.lanes)) for r in reductions]
        with code.loop(first, stop) as number:
            row = self._row(number, number)
            # Runs of bytes are too short for the processor to prefetch them by itself.
            if spot.lanes > (self._unmasked_lanes(stage) or spot.lanes):
                self._prefetch(stage, row, spot, code.constant(_ROWS_AHEAD))
            self._accumulate(stage, partials, self._step(stage, known, row, spot))
        if not reductions:
            return
        with code.when(first > 0):
            so_far = [_read(top[self.held[r]], self.exprs[r].dtype, spot) for r in reductions]
            self._accumulate(stage, partials, so_far)
        totals = {r: partial.get() for r, partial in zip(reductions, partials, strict=True)}
        with code.when(stop < self.rows):
            for reduction, total in totals.items():
                _write(top[self.held[reduction]], total, spot)
        with code.when(stop.equals(self.rows)):
            finished = [index for index in self.carried if self.level[index] == stage]
            results = [index for index in uniform_results if max(1, self.level[index]) == stage]
            known = recall([*finished, *results], totals)
            for index in finished:
                _write(top[self.held[index]], known[index], spot)
            self._store(False, {index: known[index] for index in results}, top, spot)


@functools.lru_cache(maxsize=256)
def compile_kernel(spec: KernelSpec) -> CompiledKernel:
    """Return a kernel's machine code."""
    loops = _Loops(spec)
    if spec.along == "lanes":
        loops.reduce_along_lanes()
    else:
        loops.reduce_along_rows()
    if spec.streamed:
        streaming.fence(loops.code)
    return CompiledKernel(Compiled([(loops.code, None)]), tuple(loops.buffers))
