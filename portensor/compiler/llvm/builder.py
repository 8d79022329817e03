"""Writes LLVM IR as text, with Python's operators on typed scalars and vectors.

llvmlite's own builder has no signedness, and spells every vector constant out lane by lane, which takes
longer than compiling the result.
"""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ...base.dtypes import BITS, DTYPES, KIND, wrap_integer

_TYPES = {
    **{name: f"i{bits}" for name, (kind, bits) in DTYPES.items() if kind in "iu"},
    **{
        "bool": "i1",
        "float16": "half",
        "bfloat16": "i16",
        "float32": "float",
        "float64": "double",
        "ptr": "ptr",
    },
}


def type_of(dtype: str, lanes: int = 0) -> str:
    """Return the LLVM type of a scalar (no lanes) or a vector."""
    return f"<{lanes} x {_TYPES[dtype]}>" if lanes else _TYPES[dtype]


def suffix_of(dtype: str, lanes: int) -> str:
    """Return a type as the names of overloaded intrinsics spell it."""
    scalar = f"f{BITS[dtype]}" if KIND[dtype] == "f" else _TYPES[dtype]
    return f"v{lanes}{scalar}" if lanes else scalar


def _index(place: "int | Value") -> str:
    return str(place) if isinstance(place, Value) else f"i32 {place}"


class Value:
    """A register or a constant. Operators broadcast scalars, and take Python numbers in its dtype."""

    __slots__ = ("code", "dtype", "lanes", "ref")

    def __init__(self, code: "Function", ref: str, dtype: str, lanes: int = 0) -> None:
        self.code, self.ref, self.dtype, self.lanes = code, ref, dtype, lanes

    @property
    def type(self) -> str:
        return type_of(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    def binary(self, other: Any, real: str, signed: str, unsigned: str = "", dtype: str = "") -> "Value":
        """Emit the instruction that suits this value's dtype."""
        a, b = self.code.align(self, other)
        kind = KIND[a.dtype]
        op = real if kind == "f" else signed if kind == "i" else unsigned or signed
        if self.code.contracting and op in ("fadd", "fsub", "fmul"):
            op += " contract"
        return self.code.emit(f"{op} {a}, {b.ref}", dtype or a.dtype, a.lanes)

    def __add__(self, other: Any) -> "Value":
        if self.dtype == "ptr":
            offset = other if isinstance(other, Value) else self.code.constant(other)
            return self.code.emit(f"getelementptr i8, {self}, {offset}", "ptr")
        return self.binary(other, "fadd", "add")

    def __sub__(self, other: Any) -> "Value":
        return self.binary(other, "fsub", "sub")

    def __rsub__(self, other: Any) -> "Value":
        return self.like(other) - self

    def __mul__(self, other: Any) -> "Value":
        return self.binary(other, "fmul", "mul")

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Any) -> "Value":
        """Divide; integers truncate, and must not be divided by zero."""
        return self.binary(other, "fdiv", "sdiv", "udiv")

    def __rtruediv__(self, other: Any) -> "Value":
        return self.like(other) / self

    def __mod__(self, other: Any) -> "Value":
        return self.binary(other, "frem", "srem", "urem")

    def __neg__(self) -> "Value":
        return self.code.emit(f"fneg {self}", self.dtype, self.lanes) if KIND[self.dtype] == "f" else 0 - self

    def __abs__(self) -> "Value":
        if KIND[self.dtype] == "f":
            return self.code.intrinsic("fabs", self)
        return self.code.where(self < 0, -self, self)

    def __and__(self, other: Any) -> "Value":
        return self.binary(other, "", "and")

    def __or__(self, other: Any) -> "Value":
        return self.binary(other, "", "or")

    def __xor__(self, other: Any) -> "Value":
        return self.binary(other, "", "xor")

    def __invert__(self) -> "Value":
        return self ^ -1

    def __lshift__(self, other: Any) -> "Value":
        return self.binary(other, "", "shl")

    def __rshift__(self, other: Any) -> "Value":
        return self.binary(other, "", "ashr", "lshr")

    def __lt__(self, other: Any) -> "Value":
        return self.binary(other, "fcmp olt", "icmp slt", "icmp ult", "bool")

    def __le__(self, other: Any) -> "Value":
        return self.binary(other, "fcmp ole", "icmp sle", "icmp ule", "bool")

    def __gt__(self, other: Any) -> "Value":
        return self.binary(other, "fcmp ogt", "icmp sgt", "icmp ugt", "bool")

    def __ge__(self, other: Any) -> "Value":
        return self.binary(other, "fcmp oge", "icmp sge", "icmp uge", "bool")

    def equals(self, other: Any) -> "Value":
        return self.binary(other, "fcmp oeq", "icmp eq", dtype="bool")

    def differs(self, other: Any) -> "Value":
        return self.binary(other, "fcmp une", "icmp ne", dtype="bool")

    def like(self, number: Any) -> "Value":
        """Return a constant of this value's type."""
        return self.code.constant(number, self.dtype, self.lanes)

    def convert(self, instruction: str, dtype: str) -> "Value":
        """Emit one of LLVM's conversions."""
        return self.code.emit(f"{instruction} {self} to {type_of(dtype, self.lanes)}", dtype, self.lanes)

    def view(self, dtype: str) -> "Value":
        """Read the same bits as another dtype."""
        return self.convert("bitcast", dtype)

    def splat(self, lanes: int) -> "Value":
        """Repeat a scalar in every lane."""
        if self.lanes == lanes:
            return self
        first = self.code.emit(f"insertelement {type_of(self.dtype, 1)} poison, {self}, i32 0", self.dtype, 1)
        return first.shuffle([0] * lanes)

    def shuffle(self, picks: Sequence[int], other: "Value | None" = None) -> "Value":
        """Pick lanes from this vector, followed by ``other``."""
        mask = ", ".join([f"i32 {pick}" for pick in picks])
        text = f"shufflevector {self}, {other or self}, <{len(picks)} x i32> <{mask}>"
        return self.code.emit(text, self.dtype, len(picks))

    def lane(self, place: "int | Value") -> "Value":
        """Return one element of this vector."""
        return self.code.emit(f"extractelement {self}, {_index(place)}", self.dtype)

    def with_lane(self, place: "int | Value", element: "Value") -> "Value":
        """Return this vector with one element replaced."""
        return self.code.emit(f"insertelement {self}, {element}, {_index(place)}", self.dtype, self.lanes)

    def load(self, dtype: str = "int64", lanes: int = 0, align: int = 1) -> "Value":
        """Read from this pointer, which is a multiple of ``align``."""
        return self.code.emit(f"load {type_of(dtype, lanes)}, {self}, align {align}", dtype, lanes)

    def store(self, value: "Value", align: int = 1) -> None:
        """Write through this pointer, which is a multiple of ``align``."""
        self.code.line(f"store {value}, {self}, align {align}")


class Variable:
    """A mutable local. LLVM turns it into registers."""

    def __init__(self, initial: Value) -> None:
        self.dtype, self.lanes = initial.dtype, initial.lanes
        self.slot = initial.code.allocate(initial.type)
        self.set(initial)

    def get(self) -> Value:
        return self.slot.load(self.dtype, self.lanes)

    def set(self, value: Any) -> None:
        given = isinstance(value, Value)
        self.slot.store(
            value.splat(self.lanes) if given else self.slot.code.constant(value, self.dtype, self.lanes)
        )


class Function:
    """One function under construction. It returns an int64."""

    def __init__(self, name: str, dtypes: Sequence[str]) -> None:
        self.name = name
        self.args = [Value(self, f"%arg{index}", dtype) for index, dtype in enumerate(dtypes)]
        #: What the module must hold for this function: declarations, and shared definitions.
        self.declarations: set[str] = set()
        #: Whether a multiply and an add may contract to an FMA. Users' own arithmetic never does.
        self.contracting = False
        self._locals: list[str] = []
        self._lines: list[str] = []

    def line(self, text: str) -> None:
        self._lines.append(text)

    def emit(self, text: str, dtype: str, lanes: int = 0) -> Value:
        """Add an instruction that gives a value."""
        ref = f"%v{len(self._lines)}"
        self._lines.append(f"{ref} = {text}")
        return Value(self, ref, dtype, lanes)

    def allocate(self, llvm_type: str) -> Value:
        """Return a pointer to stack memory that lasts for the call."""
        ref = f"%local{len(self._locals)}"
        self._locals.append(f"{ref} = alloca {llvm_type}, align 64")
        return Value(self, ref, "ptr")

    def constant(self, number: Any, dtype: str = "int64", lanes: int = 0) -> Value:
        if KIND[dtype] == "f":
            exact = struct.unpack("f", struct.pack("f", number))[0] if dtype == "float32" else number
            ref = "0x" + struct.pack(">d", exact).hex()
        elif dtype == "bool":
            ref = "true" if number else "false"
        else:
            ref = str(wrap_integer(number, f"int{BITS[dtype]}"))
        return Value(self, f"splat ({_TYPES[dtype]} {ref})" if lanes else ref, dtype, lanes)

    def align(self, *operands: Any, lanes: int = 0) -> list[Value]:
        """Bring values and Python numbers to the same lanes, and the numbers to the first value's dtype."""
        values = [x for x in operands if isinstance(x, Value)]
        lanes = max(lanes, *[x.lanes for x in values])
        return [
            x.splat(lanes) if isinstance(x, Value) else self.constant(x, values[0].dtype, lanes)
            for x in operands
        ]

    def vector_of(self, elements: Sequence[Value]) -> Value:
        """Build a vector from scalars."""
        vector = Value(self, "poison", elements[0].dtype, len(elements))
        for place, element in enumerate(elements):
            vector = vector.with_lane(place, element)
        return vector

    def where(self, condition: Value, a: Any, b: Any) -> Value:
        a, b = self.align(a, b, lanes=condition.lanes)
        return self.emit(f"select {condition}, {a}, {b}", a.dtype, a.lanes)

    def at_least(self, x: Value, bound: Any) -> Value:
        """Clamp from below. A NaN in ``x`` is kept."""
        return self.where(x < bound, bound, x)

    def at_most(self, x: Value, bound: Any) -> Value:
        """Clamp from above. A NaN in ``x`` is kept."""
        return self.where(x > bound, bound, x)

    def call(self, name: str, args: Sequence[Value], dtype: str | None = None, lanes: int = 0) -> Value:
        """Call a function that is defined elsewhere. With no ``dtype`` it returns nothing."""
        returns = "void" if dtype is None else type_of(dtype, lanes)
        self.declarations.add(f"declare {returns} @{name}({', '.join(x.type for x in args)})")
        text = f"call {returns} @{name}({', '.join(map(str, args))})"
        if dtype is not None:
            return self.emit(text, dtype, lanes)
        self.line(text)
        return self.constant(0)

    def intrinsic(self, name: str, *operands: Any) -> Value:
        """Call an LLVM intrinsic whose operands and result have one type."""
        args = self.align(*operands)
        return self.call(
            f"llvm.{name}.{suffix_of(args[0].dtype, args[0].lanes)}", args, args[0].dtype, args[0].lanes
        )

    def fma(self, a: Any, b: Any, c: Any) -> Value:
        """Return ``a * b + c`` with one rounding, on any processor."""
        return self.intrinsic("fma", a, b, c)

    def any(self, condition: Value) -> Value:
        """Whether a condition holds in some lane."""
        if not condition.lanes:
            return condition
        return self.call(f"llvm.vector.reduce.or.v{condition.lanes}i1", [condition], "bool")

    def _label(self) -> str:
        self.line("")
        return f"block{len(self._lines)}"

    @contextmanager
    def when(self, condition: Value, then_go_to: str = "") -> Iterator[None]:
        """Run the block if ``condition`` holds."""
        inside, after = self._label(), self._label()
        self.line(f"br {condition}, label %{inside}, label %{after}\n{inside}:")
        yield
        self.line(f"br label %{then_go_to or after}\n{after}:")

    @contextmanager
    def repeat(self, running: Variable) -> Iterator[None]:
        """Run the block for as long as ``running`` is true."""
        head = self._label()
        self.line(f"br label %{head}\n{head}:")
        with self.when(running.get(), head):
            yield

    @contextmanager
    def loop(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
        """Run the block for each index in ``range(start, stop, step)``."""
        counter = Variable(start if isinstance(start, Value) else self.constant(start))
        running = Variable(counter.get() < stop)
        with self.repeat(running):
            index = counter.get()
            yield index
            counter.set(index + step)
            running.set(counter.get() < stop)

    def text(self, result: Value | None = None) -> str:
        """Finish the function."""
        return self._text("i64", "nounwind", f"ret {result or 'i64 0'}")

    def kernel_text(self) -> str:
        """Finish the function as the entry of a GPU kernel."""
        return self._text("ptx_kernel void", "convergent nounwind", "ret void")

    def _text(self, kind: str, attributes: str, end: str) -> str:
        head = f"define {kind} @{self.name}({', '.join(map(str, self.args))}) {attributes} {{"
        return "\n".join([head, *self._locals, *self._lines, end, "}"])
