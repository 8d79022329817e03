"""The exponential of one small real matrix, in float64, by the method of `primitives.expm`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ...compiler.llvm.builder import Function, Value, Variable
from ...primitives.expm import BLOCKS, LARGEST_EXPONENT, reach
from .jit import VECTOR_BYTES

_WIDE, _ITEM, _ROWS = "float64", 8, 4
#: The workspace holds four powers, two more matrices, and the diagonal both as it is and less 1.
_MATRICES, _VECTORS = 6, 2


def lanes_for(order: int) -> int:
    """Return how many columns of a product are computed together."""
    return 4 if order <= 4 else min(8 if order <= 24 else 16, VECTOR_BYTES // 4)


def workspace_size(order: int) -> int:
    """Return the elements of the workspace, with room to align it."""
    width = order + -order % lanes_for(order)
    return width * (width * _MATRICES + _VECTORS) + 8


def product(lanes: int) -> Function:
    """``product(c, a, b, order, width)`` multiplies matrices whose rows and columns are padded."""
    code = Function("product", ["ptr", "ptr", "ptr", "int64", "int64"])
    c, a, b, order, width = code.args
    pitch = width * _ITEM
    with code.loop(0, pitch, lanes * _ITEM) as column, code.loop(0, order, _ROWS) as i:
        sums = [Variable(code.constant(0, _WIDE, lanes)) for _ in range(_ROWS)]
        rows = [(i + r) * pitch for r in range(_ROWS)]
        starts, down = [a + row for row in rows], Variable(b + column)
        with code.loop(0, order * _ITEM, _ITEM) as k:
            right = down.get().load(_WIDE, lanes)
            for start, total in zip(starts, sums, strict=True):
                total.set(code.intrinsic("fmuladd", (start + k).load(_WIDE).splat(lanes), right, total.get()))
            down.set(down.get() + pitch)
        for row, total in zip(rows, sums, strict=True):
            (c + (row + column)).store(total.get())
    return code


class Exponential:
    """Emits the steps. The padding holds zeros, unless a matrix overflows, and never reaches the result."""

    def __init__(self, code: Function, memory: Value, order: Value, lanes: int, bits: int) -> None:
        self.code, self.order, self.lanes, self.bits = code, order, lanes, bits
        self.width = (order + lanes - 1) & -lanes
        self.pitch, self.zero = self.width * _ITEM, code.constant(0, _WIDE)
        self.size = ((order + _ROWS - 1) & -_ROWS) * self.pitch
        start = memory + (-memory.convert("ptrtoint", "int64") & 63)
        *self.powers, self.total, self.spare, self.diagonal = (
            start + self.size * k for k in range(_MATRICES + 1)
        )
        self.less_one = self.diagonal + self.pitch

    def _load(self, address: Value) -> Value:
        return address.load(_WIDE, self.lanes)

    def _multiply(self, c: Value, a: Value, b: Value) -> None:
        self.code.call("product", [c, a, b, self.order, self.width], "int64")

    @contextmanager
    def _vectors(self) -> Iterator[Value]:
        with self.code.loop(0, self.size, self.lanes * _ITEM) as offset:
            yield offset

    def _at(self, matrix: Value, i: Value, j: Value) -> Value:
        return matrix + (i * self.pitch + j * _ITEM)

    def _norm(self, matrix: Value) -> Value:
        code, top = self.code, Variable(self.zero.splat(self.lanes))
        with code.loop(0, self.pitch, self.lanes * _ITEM) as column:
            total = Variable(self.zero.splat(self.lanes))
            with code.loop(column, self.size, self.pitch) as offset:
                total.set(total.get() + abs(self._load(matrix + offset)))
            top.set(code.at_least(top.get(), total.get()))
        return code.call(f"llvm.vector.reduce.fmax.v{self.lanes}f64", [top.get()], _WIDE)

    def _halved(self, count: Variable, too_large: Callable[[Value], Value]) -> Value:
        """Return the first power of a half that is not too large, and add its exponent to a count."""
        scale = Variable(self.code.constant(1, _WIDE))
        with self.code.repeat(more := Variable(too_large(scale.get()))):
            scale.set(scale.get() * 0.5)
            count.set(count.get() + 1)
            more.set(too_large(scale.get()))
        return scale.get()

    def _read(self, element: Callable[[Value, Value], Value], count: Variable) -> None:
        code, first, top, spoilt = self.code, self.powers[0], Variable(self.zero), Variable(self.zero)
        with self._vectors() as offset:
            (first + offset).store(self.zero.splat(self.lanes))
        with code.loop(0, self.order) as i, code.loop(0, self.order) as j:
            self._at(first, i, j).store(x := element(i, j))
            top.set(code.at_least(top.get(), abs(x)))
            spoilt.set(spoilt.get() + x * 0.0)
        size = top.get() + spoilt.get()
        scale = self._halved(count, lambda scale: size * scale > 2.0**LARGEST_EXPONENT) + spoilt.get()
        with code.when(scale.differs(1.0)), self._vectors() as offset:
            (first + offset).store(self._load(first + offset) * scale)

    def _polynomial(self, count: Variable) -> None:
        """Leave the polynomial, less the identity, in ``total``."""
        code, (first, second, third, fourth), most = self.code, self.powers, BLOCKS[self.bits]
        self._multiply(second, first, first)
        self._multiply(third, second, first)
        self._multiply(fourth, second, second)
        cube, last = self._norm(third), self._norm(fourth)

        def beyond(scale: Value, blocks: int) -> Value:
            limit, cubed = reach(blocks, self.bits), scale * scale * scale
            return (cube * cubed > limit**3) | (last * cubed * scale > limit**4)

        scale = self._halved(count, lambda scale: beyond(scale, most))
        blocks = sum(
            [beyond(scale, each).convert("zext", "int64") for each in range(1, most)], code.constant(1)
        )
        scales = [scale, scale * scale, scale * scale * scale, scale * scale * scale * scale]
        table = code.allocate(f"[{4 * most + 1} x double]")
        for k in range(4 * most + 1):
            (table + k * _ITEM).store(code.constant(1 / math.factorial(k), _WIDE))
        with code.loop(0, blocks) as turn:
            terms = table + (blocks - 1 - turn) * (4 * _ITEM)
            factors = [(terms + k * _ITEM).load(_WIDE) * scales[k - 1] for k in range(1, 5)]
            with code.when(turn > 0):
                self._multiply(self.spare, self.total, fourth)
            source, weight = (
                code.where(turn > 0, self.spare, fourth),
                code.where(turn > 0, scales[3], factors[3]),
            )
            with self._vectors() as offset:
                total = self._load(source + offset) * weight
                for k in (2, 1, 0):
                    total = code.intrinsic("fmuladd", self._load(self.powers[k] + offset), factors[k], total)
                (self.total + offset).store(total)
            with code.when(turn < blocks - 1), code.loop(0, self.order) as i:
                self._at(self.total, i, i).store(self._at(self.total, i, i).load(_WIDE) + terms.load(_WIDE))

    def _square(self) -> None:
        code, rest = self.code, self.total
        self._multiply(self.spare, rest, rest)
        with code.loop(0, self.order) as i:
            own = (self.diagonal + i * _ITEM).load(_WIDE)
            with code.loop(0, self.order, self.lanes) as j:
                sums, here = self._load(self.diagonal + j * _ITEM) + own, self._at(rest, i, j)
                here.store(
                    code.intrinsic("fmuladd", self._load(here), sums, self._load(self._at(self.spare, i, j)))
                )
        with code.loop(0, self.order) as i:
            places = self.diagonal + i * _ITEM, self.less_one + i * _ITEM
            whole, less, loops = (each.load(_WIDE) for each in (*places, self._at(self.spare, i, i)))
            whole, less = whole * whole + loops, less * (whole + 1.0) + loops
            places[0].store(code.where(near := abs(less) < 0.5, less + 1.0, whole))
            places[1].store(code.where(near, less, whole - 1.0))
            self._at(rest, i, i).store(self.zero)

    def emit(self, get: Callable[[Value, Value], Value], put: Callable[[Value, Value, Value], None]) -> None:
        """Read a matrix's elements with ``get(i, j)``, and write its exponential with ``put(i, j, x)``."""
        code, count = self.code, Variable(self.code.constant(0))
        self._read(get, count)
        self._polynomial(count)
        with code.loop(0, self.pitch, self.lanes * _ITEM) as offset:
            (self.diagonal + offset).store(self.zero.splat(self.lanes))
        with code.loop(0, self.order) as i:
            (self.less_one + i * _ITEM).store(less := self._at(self.total, i, i).load(_WIDE))
            (self.diagonal + i * _ITEM).store(less + 1.0)
            self._at(self.total, i, i).store(self.zero)
        with code.loop(0, count.get()):
            self._square()
        with code.loop(0, self.order) as i:
            with code.loop(0, self.order) as j:
                put(i, j, self._at(self.total, i, j).load(_WIDE))
            put(i, i, (self.diagonal + i * _ITEM).load(_WIDE))
