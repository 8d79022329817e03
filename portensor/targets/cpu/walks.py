"""Walks: several strided loops under one flat index, which lets a GEMM read any layout where it lies."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from ...base.dtypes import BITS
from ...compiler.llvm.builder import Function, Value, Variable, suffix_of
from .jit import VECTOR_BYTES

#: The steps, in elements, that are read or written a vector at a time. Any other is `ANY_STEP`.
VECTOR_STEPS, ANY_STEP = (0, 1, 2, 3, 4), -1


def _ramp(code: Function, lanes: int, dtype: str) -> Value:
    return Value(code, f"<{', '.join(f'i{BITS[dtype]} {lane}' for lane in range(lanes))}>", dtype, lanes)


class Segment(NamedTuple):
    """The lanes from ``low`` to ``high`` of one vector, which lie in one evenly spaced run of a walk."""

    #: The walk's index at lane 0, and at the first lane of the segment.
    slot: Value
    first: Value
    low: Value
    high: Value
    lanes: int
    #: None if it has every lane.
    mask: Value | None

    def load(self, address: Value, dtype: str, step: int, stride: Value) -> Value:
        """Read the segment's elements, the first of which is at an address. The other lanes are undefined."""
        code, lanes = address.code, self.lanes
        if step == 0:
            return address.load(dtype).splat(lanes)
        start, align = address + -(self.low * stride), code.constant(1, "int32")
        if step == 1 and self.mask is None:
            return start.load(dtype, lanes)
        mask = self.mask or code.constant(True, "bool", lanes)
        if step == ANY_STEP:
            places = code.emit(
                f"getelementptr i8, {start}, {_ramp(code, lanes, 'int64') * stride}", "ptr", lanes
            )
            name = f"llvm.masked.gather.{suffix_of(dtype, lanes)}.v{lanes}p0"
            return code.call(name, [places, align, mask, code.constant(0, dtype, lanes)], dtype, lanes)
        wide = lanes * step
        picks = [lanes if lane % step else lane // step for lane in range(wide)]
        operands = [start, align, mask.shuffle(picks, mask.like(False)), code.constant(0, dtype, wide)]
        span = code.call(f"llvm.masked.load.{suffix_of(dtype, wide)}.p0", operands, dtype, wide)
        return span.shuffle(range(0, wide, step))

    def store(self, address: Value, vector: Value, step: int, stride: Value) -> None:
        """Write the segment's lanes of a vector, the first of them at an address."""
        code, start = address.code, address + -(self.low * stride)
        if step != 1:
            (spilt := code.allocate(vector.type)).store(vector)
            with code.loop(self.low, self.high) as lane:
                (start + lane * stride).store((spilt + lane * (BITS[vector.dtype] // 8)).load(vector.dtype))
        elif self.mask is None:
            start.store(vector)
        else:
            name = f"llvm.masked.store.{suffix_of(vector.dtype, self.lanes)}.p0"
            code.call(name, [vector, start, code.constant(1, "int32"), self.mask])


class Walk:
    """A range of a walk's indices. One loop has offsets by multiplication; several have them in lists."""

    def __init__(
        self,
        sizes: Sequence[Value],
        strides: dict[int, Sequence[Value]],
        lists: Value,
        room: Value,
        unit: int,
    ) -> None:
        """Loops are given innermost first. ``strides`` has those of each access that moves.

        A ``unit`` above 1 promises that only whole vectors of that length are asked for.
        """
        self.code, self.sizes, self.strides = lists.code, sizes, strides
        self.is_listed, self.unit = len(sizes) > 1, unit
        #: Each access's offsets.
        self.lists = {access: lists + room * (8 * place) for place, access in enumerate(strides)}
        self.start = self.count = self.code.constant(0)

    def _digits(self, index: Value) -> list[Value]:
        digits = []
        for size in self.sizes[:-1]:
            digits.append(index % size)
            index = index / size
        return [*digits, index]

    def _offset_of(self, access: int, digits: Sequence[Value]) -> Value:
        first, *rest = [digit * stride for digit, stride in zip(digits, self.strides[access], strict=True)]
        return sum(rest, first)

    def offset_at(self, access: int, index: Value) -> Value | int:
        """Return an access's offset at any index of the whole walk."""
        return self._offset_of(access, self._digits(index)) if access in self.strides else 0

    def select(self, start: Value, count: Value) -> None:
        """Move to another range."""
        self.start, self.count, code = start, count, self.code
        if not self.is_listed:
            return
        digits = list(map(Variable, self._digits(start)))
        with code.loop(0, count, self.unit) as index:
            now = [digit.get() for digit in digits]
            for access in self.strides:
                (self.lists[access] + index * 8).store(self._offset_of(access, now))
            with ExitStack() as carries:
                for digit, size in zip(digits, self.sizes, strict=True):
                    digit.set(digit.get() + (self.unit if digit is digits[0] else 1))
                    carries.enter_context(code.when(digit.get().equals(size)))
                    digit.set(0)

    def offset(self, access: int, index: Value) -> Value | int:
        """Return an access's offset at an index of the range."""
        if self.is_listed and access in self.strides:
            return (self.lists[access] + index * 8).load()
        return self.offset_at(access, self.start + index)

    def stride(self, access: int) -> Value:
        """Return an access's stride along the innermost loop."""
        return self.strides[access][0] if access in self.strides else self.code.constant(0)

    def clamped(self, index: Value) -> Value:
        """Return an index, or the last one of the range if it is past that."""
        return self.code.at_most(index, self.count - 1)

    @contextmanager
    def _runs(self, slot: Value, lanes: int, run: Value) -> Iterator[tuple[Value, Value, Value]]:
        code, end = self.code, self.code.at_most(self.count - slot, lanes)
        if not self.is_listed:
            yield self.clamped(slot), code.constant(0), end
            return
        done, more = Variable(code.constant(0)), Variable(code.constant(True, "bool"))
        with code.repeat(more):
            first = self.clamped(slot + (low := done.get()))
            done.set(high := code.at_most(low + run - (self.start + first) % run, end))
            more.set(high < end)
            yield first, low, high

    def segments(self, start: Value, stop: Value, lanes: int, run: Value) -> Iterator[Segment]:
        """Emit loops over vectors, and yield in each variant of their body. Past the end, masks are empty.

        The accesses that the body makes are evenly spaced within each ``run`` of indices.
        """
        code, ramp = self.code, _ramp(self.code, lanes, "int32")
        if self.unit == lanes:
            with code.loop(start, stop, lanes) as slot:
                yield Segment(slot, slot, code.constant(0), code.constant(lanes), lanes, None)
            return
        with code.loop(start, stop, lanes) as slot, self._runs(slot, lanes, run) as (first, low, high):
            mask = (ramp >= low.convert("trunc", "int32")) & (ramp < high.convert("trunc", "int32"))
            segment = Segment(slot, first, low, high, lanes, mask)
            if VECTOR_BYTES == 64:  # Its masks cost next to nothing.
                yield segment
                return
            whole = (high - low).equals(lanes)
            with code.when(whole):
                yield segment._replace(mask=None)
            with code.when(~whole):
                yield segment
