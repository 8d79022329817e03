"""Gaussian elimination and Cholesky's method, for stacks of small real matrices, in float64.

A routine's operands are a workspace, its inputs and its results, and its length is that of the stack. If a
pivot is not finite, or is so small that rounding decides whether it is 0, it stops the walker. The library
then makes the call, so errors and NaN are exactly its own.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from ...compiler.llvm.builder import Function, Value, Variable
from ...compiler.llvm.expressions import astype, emit
from .jit import Compiled
from .runtime import field
from .walker import ROUTINE_ARGUMENTS, Status

_WIDE, _ITEM, _LANES = "float64", 8, 4
# A pivot must be at least this share of the terms that cancelled to give it.
_DOUBT = {"float32": 2.0**-20, "float64": 2.0**-46}
# Between this and its reciprocal, a number is far from underflow and overflow.
_LEAST = {"float32": 2.0**-120, "float64": 2.0**-1000}


class Param(IntEnum):
    """A routine's parameters. Three strides follow for each input and result."""

    ORDER, COLUMNS, STRIDES = range(3)


def workspace_size(order: int, columns: int) -> int:
    """Return the elements that a matrix and its right side take, with each row padded to whole vectors."""
    return order * sum(each + -each % _LANES for each in (order, columns))


class _Matrix(NamedTuple):
    start: Value
    row: Value
    column: Value | int
    dtype: str

    def at(self, i: Value | int, j: Value | int) -> Value:
        return self.start + (self.row * i + self.column * j)

    def get(self, i: Value, j: Value, lanes: int = 0) -> Value:
        return astype(self.at(i, j).load(self.dtype, lanes), _WIDE)

    def set(self, i: Value | int, j: Value | int, value: Value) -> None:
        self.at(i, j).store(astype(value, self.dtype))


class _Work:
    """Emits operations on the workspace, whose rows hold a matrix and then its right side."""

    def __init__(self, code: Function, dtype: str) -> None:
        pointers, params = code.args[:2]
        self.code, self.dtype, self.sound = code, dtype, Variable(code.constant(True, "bool"))
        self.order, self.columns = field(params, Param.ORDER), field(params, Param.COLUMNS)
        #: The first column of the right side, and the length of a row.
        self.right = (self.order + _LANES - 1) & -_LANES
        self.width = self.right + ((self.columns + _LANES - 1) & -_LANES)
        self.rows = _Matrix(field(pointers, 0, "ptr"), self.width * _ITEM, _ITEM, _WIDE)
        self.zero, self.one = code.constant(0, _WIDE), code.constant(1, _WIDE)

    def require(self, size: Value, terms: Value) -> None:
        """Leave the call to the library unless a size is ordinary, and more than rounding error."""
        least = _LEAST[self.dtype]
        self.sound.set(self.sound.get() & (size > terms * _DOUBT[self.dtype] + least) & (size < 1 / least))

    def fill(self, start: Value | int, count: Value, element: Callable[[Value, Value], Value]) -> None:
        """Set some columns. The padding repeats the last, as stale bytes could be slow subnormals."""
        code = self.code
        with code.loop(0, self.order) as i, code.loop(0, count, _LANES) as j:
            lanes = [element(i, code.at_most(j + lane, count - 1)) for lane in range(_LANES)]
            self.rows.set(i, j + start, code.vector_of(lanes))

    def subtract(self, i: Value, factor: Value, k: Value, start: Value) -> None:
        """Take a multiple of row ``k`` from row ``i``, from the vector that holds column ``start``."""
        rows, minus = self.rows, (-factor).splat(_LANES)
        with self.code.loop(start & -_LANES, self.width, _LANES) as j:
            rows.set(i, j, self.code.intrinsic("fmuladd", minus, *[rows.get(r, j, _LANES) for r in (k, i)]))

    def divide(self, k: Value, divisor: Value, start: Value) -> None:
        with self.code.loop(start & -_LANES, self.width, _LANES) as j:
            self.rows.set(k, j, self.rows.get(k, j, _LANES) / divisor)

    def eliminate(self, a: _Matrix) -> Value:
        """Make a matrix upper triangular, with partial pivoting, and return the permutation's sign."""
        code, rows, sign = self.code, self.rows, Variable(self.one)
        self.fill(0, self.order, a.get)
        with code.loop(0, self.order) as k:
            best, size, terms = Variable(k), Variable(abs(rows.get(k, k))), Variable(self.zero)
            with code.loop(k + 1, self.order) as i:
                larger = (other := abs(rows.get(i, k))) > size.get()
                best.set(code.where(larger, i, best.get()))
                size.set(code.where(larger, other, size.get()))
            with code.loop(0, k) as i:
                terms.set(terms.get() + abs(rows.get(i, k)))
            self.require(size.get(), terms.get())
            with code.when(best.get().differs(k)):
                sign.set(-sign.get())
                with code.loop(k & -_LANES, self.width, _LANES) as j:
                    upper, lower = rows.get(k, j, _LANES), rows.get(best.get(), j, _LANES)
                    rows.set(k, j, lower)
                    rows.set(best.get(), j, upper)
            pivot = rows.get(k, k)
            with code.loop(k + 1, self.order) as i:
                self.subtract(i, rows.get(i, k) / pivot, k, k + 1)
        return sign.get()

    def solve(self, a: _Matrix, b: _Matrix | None, x: _Matrix, cofactors: bool = False) -> None:
        """Solve for ``b``, or else for the identity. The cofactors are the determinant times the inverse."""
        code, rows = self.code, self.rows
        self.fill(self.right, self.columns, b.get if b else lambda i, j: astype(i.equals(j), _WIDE))
        sign = self.eliminate(a)
        with code.loop(0, self.order) as turn:
            k = self.order - 1 - turn
            self.divide(k, rows.get(k, k), self.right)
            with code.loop(0, k) as i:
                self.subtract(i, rows.get(i, k), k, self.right)
        scale = self.determinant(sign) if cofactors else None
        with code.loop(0, self.order) as i, code.loop(0, self.columns) as j:
            value = rows.get(i, self.right + j)
            if scale is None:
                x.set(i, j, value)
            else:
                x.set(j, i, value * scale)

    def determinant(self, sign: Value) -> Value:
        product = Variable(sign)
        with self.code.loop(0, self.order) as k:
            product.set(product.get() * self.rows.get(k, k))
            self.require(abs(product.get()), self.zero)
        return product.get()

    def log_determinant(self, a: _Matrix, of_sign: _Matrix, of_size: _Matrix) -> None:
        code = self.code
        sign, total = Variable(self.eliminate(a)), Variable(self.zero)
        with code.loop(0, self.order) as k:
            pivot = self.rows.get(k, k)
            sign.set(code.where(pivot < 0, -sign.get(), sign.get()))
            total.set(total.get() + emit("log", _WIDE, [abs(pivot)]))
        of_sign.set(0, 0, sign.get())
        of_size.set(0, 0, total.get())

    def cholesky(self, a: _Matrix, lower: _Matrix) -> None:
        """Only the lower triangle is read. The rows of the workspace become the factor's columns."""
        code, rows = self.code, self.rows
        self.fill(0, self.order, lambda i, j: a.get(code.at_least(i, j), code.at_most(i, j)))
        with code.loop(0, self.order) as k:
            self.require(square := rows.get(k, k), abs(a.get(k, k)))
            self.divide(k, root := code.intrinsic("sqrt", square), k + 1)
            lower.set(k, k, root)
            with code.loop(k + 1, self.order) as i:
                lower.set(i, k, factor := rows.get(k, i))
                lower.set(k, i, self.zero)
                self.subtract(i, factor, k, i)


#: By primitive, the number of its inputs and results, and what it does with a matrix of each.
_BODIES: dict[str, tuple[int, Callable[..., None]]] = {
    "linalg.solve": (3, _Work.solve),
    "linalg.inv": (2, lambda work, a, x: work.solve(a, None, x)),
    "cofactors": (2, lambda work, a, x: work.solve(a, None, x, cofactors=True)),
    "linalg.det": (2, lambda work, a, x: x.set(0, 0, work.determinant(work.eliminate(a)))),
    "linalg.slogdet": (3, _Work.log_determinant),
    "linalg.cholesky": (2, _Work.cholesky),
}


@cache
def compile_linalg(name: str, dtype: str) -> Compiled:
    """Compile a primitive's routine."""
    code, (count, body) = Function("routine", ROUTINE_ARGUMENTS), _BODIES[name]
    pointers, params, _, length = code.args
    work = _Work(code, dtype)
    strides = [[field(params, Param.STRIDES + 3 * k + axis) for axis in range(3)] for k in range(count)]
    starts = [field(pointers, 1 + k, "ptr") for k in range(count)]
    with code.loop(0, length) as number:
        pairs = zip(starts, strides, strict=True)
        body(work, *[_Matrix(at + number * apart, row, column, dtype) for at, (apart, row, column) in pairs])
    return Compiled([(code, code.where(work.sound.get(), code.constant(0), Status.STOP))])
