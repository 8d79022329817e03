"""Routines that scan, rank and search along one axis of a small array, an element at a time.

A scan or a ranking takes an input and a result of three axes, and works along the middle one.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from ...base.dtypes import BITS
from ...compiler.llvm.builder import Function, Value, Variable
from ...compiler.llvm.expressions import astype, emit, from_memory, in_memory, to_memory
from .jit import Compiled
from .runtime import field
from .walker import ROUTINE_ARGUMENTS


class _Param(IntEnum):
    """The input's shape, the length of a line of the result, and three strides of each."""

    OUTER, SIZE, INNER, KEPT = range(4)
    INPUT, RESULT = 4, 7


class _Line(NamedTuple):
    start: Value
    step: Value | int
    dtype: str

    def get(self, place: Value | int) -> Value:
        return from_memory((self.start + self.step * place).load(in_memory(self.dtype)), self.dtype)

    def set(self, place: Value | int, value: Value) -> None:
        (self.start + self.step * place).store(to_memory(astype(value, self.dtype)))


@contextmanager
def _each_line(code: Function, dtype: str, result: str) -> Iterator[tuple[_Line, _Line]]:
    pointers, params = code.args[:2]
    with code.loop(0, field(params, _Param.OUTER)) as i, code.loop(0, field(params, _Param.INNER)) as j:

        def line(place: int, strides: _Param, name: str) -> _Line:
            outer, step, inner = (field(params, strides + axis) for axis in range(3))
            return _Line(field(pointers, place, "ptr") + (i * outer + j * inner), step, name)

        yield line(0, _Param.INPUT, dtype), line(1, _Param.RESULT, result)


def _precedes(a: Value, b: Value) -> Value:
    """Compare as a sort does, with NaN last."""
    return (a < b) | (a.equals(a) & b.differs(b))


@cache
def compile_scan(combiner: str, dtype: str, working: str) -> Compiled:
    """Compile a cumulative operation, whose running value has the dtype ``working``."""
    code = Function("routine", ROUTINE_ARGUMENTS)
    size = field(code.args[1], _Param.SIZE)
    with _each_line(code, dtype, dtype) as (x, y):
        total = Variable(astype(x.get(0), working))
        y.set(0, total.get())
        with code.loop(1, size) as place:
            total.set(emit(combiner, working, [total.get(), astype(x.get(place), working)]))
            y.set(place, total.get())
    return Compiled([(code, None)])


@cache
def compile_ranking(dtype: str, descending: bool) -> Compiled:
    """Compile a stable insertion sort, which gives the indices of the first few elements."""
    code = Function("routine", ROUTINE_ARGUMENTS)
    size, kept = field(code.args[1], _Param.SIZE), field(code.args[1], _Param.KEPT)
    with _each_line(code, dtype, "int64") as (x, y), code.loop(0, size) as place:
        value, gap = x.get(place), Variable(code.at_most(place, kept))
        moving = Variable(place > 0)
        with code.repeat(moving):
            other = x.get(index := y.get(gap.get() - 1))
            moving.set(_precedes(other, value) if descending else _precedes(value, other))
            with code.when(moving.get()):
                with code.when(gap.get() < kept):
                    y.set(gap.get(), index)
                gap.set(gap.get() - 1)
                moving.set(gap.get() > 0)
        with code.when(gap.get() < kept):
            y.set(gap.get(), place)
    return Compiled([(code, None)])


@cache
def compile_search(dtype: str, right: bool, nan_last: bool) -> Compiled:
    """Its operands are a sorted vector, dense values and their places, and its length that of the values.

    Its parameters are the vector's size and stride. Without ``nan_last``, any NaN sends a search rightwards.
    """
    code = Function("routine", ROUTINE_ARGUMENTS)
    pointers, params, _, count = code.args
    ordered = _Line(field(pointers, 0, "ptr"), field(params, 1), dtype)
    values = _Line(field(pointers, 1, "ptr"), BITS[dtype] // 8, dtype)
    with code.loop(0, count) as number:
        value, low, high = values.get(number), Variable(code.constant(0)), Variable(field(params, 0))
        going = Variable(high.get() > 0)
        with code.repeat(going):
            other = ordered.get(middle := (low.get() + high.get()) >> 1)
            if nan_last:
                before = _precedes(value, other) if right else ~_precedes(other, value)
            else:
                before = value < other if right else value <= other
            low.set(code.where(before, low.get(), middle + 1))
            high.set(code.where(before, middle, high.get()))
            going.set(low.get() < high.get())
        _Line(field(pointers, 2, "ptr"), 8, "int64").set(number, low.get())
    return Compiled([(code, None)])
