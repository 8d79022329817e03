"""Gaussian elimination, Cholesky's method and substitution, for stacks of small real matrices, in float64.

A routine's operands are a workspace, its inputs and its results, and its length is that of the stack. If a
pivot is not finite, or is so small that rounding decides whether it is 0, it stops the walker. The library
then makes the call, so errors and NaN are exactly its own. Those of our own primitives never stop it.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from ...base.dtypes import BITS
from ...compiler.llvm.builder import Function, Value, Variable
from ...compiler.llvm.expressions import astype, emit
from . import small_expm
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

    def pivot(self, k: Value, column: Value) -> tuple[Value, Value]:
        """Return the first row from ``k`` on with the largest element in a column, and that one's size."""
        code, best, size = self.code, Variable(k), Variable(abs(self.rows.get(k, column)))
        with code.loop(k + 1, self.order) as i:
            larger = (other := abs(self.rows.get(i, column))) > size.get()
            best.set(code.where(larger, i, best.get()))
            size.set(code.where(larger, other, size.get()))
        return best.get(), size.get()

    def exchange(self, i: Value, k: Value, start: Value | int) -> None:
        with self.code.loop(start & -_LANES, self.width, _LANES) as j:
            upper, lower = self.rows.get(i, j, _LANES), self.rows.get(k, j, _LANES)
            self.rows.set(i, j, lower)
            self.rows.set(k, j, upper)

    def eliminate(self, a: _Matrix) -> Value:
        """Make a matrix upper triangular, with partial pivoting, and return the permutation's sign."""
        code, rows, sign = self.code, self.rows, Variable(self.one)
        self.fill(0, self.order, a.get)
        with code.loop(0, self.order) as k:
            (best, size), terms = self.pivot(k, k), Variable(self.zero)
            with code.loop(0, k) as i:
                terms.set(terms.get() + abs(rows.get(i, k)))
            self.require(size, terms.get())
            with code.when(best.differs(k)):
                sign.set(-sign.get())
                self.exchange(k, best, k)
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

    def lu(self, a: _Matrix, permutation: _Matrix, lower: _Matrix, upper: _Matrix) -> None:
        """The matrix is the right side. Left of it go the multipliers, and last the row's number."""
        code, rows, right, last = self.code, self.rows, self.right, self.order - 1
        rank = code.at_most(self.order, self.columns)
        self.fill(right, self.columns, a.get)
        with code.loop(0, self.order) as i:
            rows.at(i, last).store(i)
        with code.loop(0, rank) as k:
            self.exchange(k, self.pivot(k, right + k)[0], 0)
            pivot = code.where((found := rows.get(k, right + k)).equals(0.0), self.one, found)
            with code.loop(k + 1, self.order) as i:
                rows.set(i, k, factor := rows.get(i, right + k) / pivot)
                self.subtract(i, factor, k, right + k + 1)
        with code.loop(0, self.order) as i:
            with code.loop(0, self.order) as j:
                permutation.set(i, j, astype(rows.at(j, last).load().equals(i), _WIDE))
            with code.loop(0, rank) as j:
                lower.set(i, j, code.where(j < i, rows.get(i, j), astype(i.equals(j), _WIDE)))
        with code.loop(0, rank) as i, code.loop(0, self.columns) as j:
            upper.set(i, j, code.where(j < i, self.zero, rows.get(i, right + j)))

    def substitute(self, a: _Matrix, b: _Matrix, x: _Matrix, lower: bool, unit: bool) -> None:
        """Solve with one triangle. With its rows and columns reversed, an upper triangle is a lower one."""
        code, rows, last = self.code, self.rows, self.order - 1
        if not lower:
            a = _Matrix(a.at(last, last), -a.row, -a.column, a.dtype)
            b, x = (_Matrix(each.at(last, 0), -each.row, each.column, each.dtype) for each in (b, x))
        self.fill(self.right, self.columns, b.get)
        with code.loop(0, self.order) as k:
            if not unit:
                self.divide(k, a.get(k, k), self.right)
            with code.loop(self.right, self.width, _LANES) as j:
                known = -rows.get(k, j, _LANES)
                with code.loop(k + 1, self.order) as i:
                    rows.set(i, j, code.intrinsic("fmuladd", known, a.get(i, k), rows.get(i, j, _LANES)))
            with code.loop(0, self.columns) as j:
                x.set(k, j, rows.get(k, self.right + j))

    def exponential(self, a: _Matrix, x: _Matrix, lanes: int) -> None:
        small_expm.Exponential(self.code, self.rows.start, self.order, lanes, BITS[self.dtype]).emit(
            a.get, x.set
        )


#: By primitive, the number of its inputs and results, and what it does with a matrix of each.
_BODIES: dict[str, tuple[int, Callable[..., None]]] = {
    "linalg.solve": (3, _Work.solve),
    "linalg.inv": (2, lambda work, a, x: work.solve(a, None, x)),
    "cofactors": (2, lambda work, a, x: work.solve(a, None, x, cofactors=True)),
    "linalg.det": (2, lambda work, a, x: x.set(0, 0, work.determinant(work.eliminate(a)))),
    "linalg.slogdet": (3, _Work.log_determinant),
    "linalg.cholesky": (2, _Work.cholesky),
    "lu": (4, _Work.lu),
    "solve_triangular": (3, _Work.substitute),
    "expm": (2, _Work.exponential),
}


@cache
def _compile(name: str, dtype: str, *options: int) -> Compiled:
    code, (count, body) = Function("routine", ROUTINE_ARGUMENTS), _BODIES[name]
    pointers, params, _, length = code.args
    work = _Work(code, dtype)
    strides = [[field(params, Param.STRIDES + 3 * k + axis) for axis in range(3)] for k in range(count)]
    starts = [field(pointers, 1 + k, "ptr") for k in range(count)]
    with code.loop(0, length) as number:
        pairs = zip(starts, strides, strict=True)
        matrices = [_Matrix(at + number * apart, row, column, dtype) for at, (apart, row, column) in pairs]
        body(work, *matrices, *options)
    helpers = [(small_expm.product(*options), None)] if name == "expm" else []
    return Compiled([(code, code.where(work.sound.get(), code.constant(0), Status.STOP)), *helpers])


def routine_for(name: str, dtype: str, order: int, columns: int, *options: int) -> tuple[Compiled, int]:
    """Return a primitive's routine, and how many elements of float64 its workspace needs."""
    if name == "expm":
        return _compile(name, dtype, small_expm.lanes_for(order)), small_expm.workspace_size(order)
    # A matrix and its right side, with each row padded to whole vectors.
    return _compile(name, dtype, *options), order * sum(each + -each % _LANES for each in (order, columns))
