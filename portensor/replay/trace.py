"""The trace behind ``jit``. It computes nothing, and states each primitive as views, kernels and steps."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..backends import Backend, backend_of
from ..backends.numpy import BACKEND as NUMPY
from ..base.dtypes import HALVES, KIND, SCALAR_KINDS
from ..base.shapes import broadcast
from ..base.types import Shape
from ..compiler.layouts import _inferred
from ..compiler.llvm.costs import COSTLY, cost_of
from ..ir.errors import JitError, needs_value, outlived_jit
from ..ir.primitive import Primitive
from ..ir.trace import Trace, Tracer, concrete
from ..primitives.elementwise import ASTYPE
from .geometry import ITEM, axis_map, dense_bytes, extent, packed
from .nodes import EMPTY, EXTERNAL, MAP, REDUCE, RESULT, STEP, WRITE, Node, View

#: The most operations that one recording may hold. Views do not count.
MAX_OPERATIONS = 2_000_000
#: From this many elements, sparing a pass over memory is worth more arithmetic or a longer compilation.
LARGE = 1 << 15
# The most instructions that a value may cost, for each slice of it to be computed again.
_RECOMPUTED = 64
# How many recent operations are searched for a common subexpression.
_REMEMBERED = 1 << 14

PARTS = {"complex64": "float32", "complex128": "float64"}
#: ``rule(trace, operands, dtype, *params)`` records a primitive, or gives None to leave it to the next way.
Rule = Callable[..., Any]
RULES: dict[Primitive, Rule] = {}
#: The rule for the primitives that have none, which `library` provides.
FALLBACK: list[Rule] = []
#: ``lower(table, operands, results)`` adds a step's rows to a table.
Lowering = Callable[[Any, Sequence[View], Sequence[View]], None]


def records(*primitives: Primitive) -> Callable[[Rule], Rule]:
    """Enter a function as the rule of some primitives."""

    def enter(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(primitives, rule))
        return rule

    return enter


@functools.lru_cache(maxsize=4096)
def _layout(
    backend: Backend, primitive: Primitive, dtype: str, params: Any, *operands: Any
) -> tuple[Shape, Shape]:
    """Return the shape of a result, and the strides that the library would give it."""
    if primitive.kind == "elementwise":
        shape = functools.reduce(broadcast, [each[0] for each in operands])
    else:
        shape = primitive.shape([each[0] for each in operands], *params)
    if len(shape) < 2:
        return shape, (ITEM[dtype],) * len(shape)
    given = tuple(
        [(sizes, name, tuple([abs(n) // ITEM[name] for n in steps])) for sizes, steps, name in operands]
    )
    return shape, tuple([n * ITEM[dtype] for n in _inferred(backend, primitive, given, shape, dtype, params)])


class JitTrace(Trace):
    """One recording."""

    confined = writes_in_place = True

    def __init__(self, backend: Backend, like: Any) -> None:
        super().__init__()
        self.backend, self.like = backend, like
        #: The nodes outside any loop, and those of each loop that is being recorded.
        self.blocks: list[list[Node]] = [[]]
        #: How many operations it has, and how many primitives have had no rule.
        self.count = self.library_steps = 0
        #: Recent results, by their operations.
        self.seen: dict[Any, View] = {}
        #: The buffers at fixed addresses, and those of them whose values have been read while recording.
        self.fixed: list[Node] = []
        self.read: set[Node] = set()
        self._scalars: dict[Any, View] = {}

    def process_primitive(
        self, primitive: Primitive, args: Sequence[Any], dtype: str, params: tuple[Any, ...]
    ) -> Any:
        if not self.open:
            raise outlived_jit()
        for x in args:
            if type(x) is not float and (type(x) is not View or x.trace is not self):
                args = [each if type(each) in SCALAR_KINDS else self.view_of(each) for each in args]
                break
        if (rule := RULES.get(primitive)) is not None and (y := rule(self, args, dtype, *params)) is not None:
            return y
        return FALLBACK[0](self, primitive, args, dtype, params)

    def lower(self, x: Any, reader: str, smooth: bool) -> Any:
        if not self.open:
            raise outlived_jit()
        if (array := self.known(x)) is None:
            converts = reader.startswith(("Conversion", "complex", "float", "int"))
            raise needs_value(reader.partition(",")[0] or "This call", plain=converts)
        return x.backend.snapshot(array)

    def pending(self, x: View, primitive: Primitive) -> tuple[Sequence[View], tuple[Any, ...]] | None:
        node = x.node
        is_whole = node.op is primitive and x.key == self.whole(node, x.backend).key
        return (node.args, node.params) if is_whole else None

    def known(self, x: View) -> Any:
        """Return the values of a constant or a captured array, which then must not change, or None."""
        if (array := x.node.array) is None:
            return None
        self.read.add(x.node)
        return x.backend.at(fixed_address(x.node) + x.offset, x.shape, x.strides, x.dtype_name, array)

    def free(self) -> None:
        """Take the nodes apart. They point at each other, and a step or a stray array may point at them."""
        nodes = [node for block in self.blocks for node in block]
        nodes += [x.node for node in nodes for x in node.results]
        for node in [*nodes, *[node.buffer for node in nodes], *self.fixed]:
            node.__dict__.clear()
        self.blocks, self.seen, self.fixed, self._scalars = [], {}, [], {}

    # Leaves

    def whole(self, node: Node, backend: Backend) -> View:
        """Return all of a new node."""
        return View(self, backend, node, 0, node.shape, node.strides, node.dtype)

    def external(self, array: Any) -> View:
        """Return an array that is read where it lies, on every call."""
        backend = backend_of(array)
        shape, strides, dtype = tuple(array.shape), backend.strides(array), backend.names[array.dtype]  # type: ignore[attr-defined]
        low, high = extent(shape, strides, ITEM[dtype])
        node = Node(EXTERNAL, "uint8", (high - low,), (1,))
        node.array, node.slot = array, 0
        self.fixed.append(node)
        return View(self, backend, node, -low, shape, strides, dtype)

    def scalar(self, value: Any, dtype: str, backend: Backend) -> View:
        """Return a Python number as a constant."""
        key = (value or repr(value), type(value), dtype, backend)  # 0.0 equals -0.0.
        if (x := self._scalars.get(key)) is None:
            x = self._scalars[key] = self.external(backend.without_warnings(_zero_d, backend, value, dtype))
        return x

    def view_of(self, x: Any) -> View:
        """Return a value as a view. An array becomes a constant."""
        if type(x) is View:
            if x.trace is not self:
                raise outlived_jit()
            return x
        x = concrete(x) if isinstance(x, Tracer) else x
        backend = backend_of(x)
        if backend.executor([x := backend.adopt(backend.finish(x))]) != "cpu":
            raise JitError(f"jit cannot record a call that takes this {backend.name} array; use pt.fuse")
        shape, dtype, host = tuple(x.shape), backend.names[x.dtype], backend.to_host(x)
        if not host.size:
            return self.empty(shape, dtype, backend)
        first = host[(slice(1),) * host.ndim]
        if not shape or (KIND[dtype] != "c" and dtype not in HALVES and _is_uniform(host, first)):
            value = self.scalar(first.item(), dtype, backend)
            return (
                self.copy(value.stretched(shape), packed(shape, host.strides, ITEM[dtype]))
                if shape
                else value
            )
        return self.external(backend.snapshot(x))

    # Nodes

    def add(self, node: Node, hoisted: bool = False) -> Node:
        """Put a node in the program. If ``hoisted``, it goes outside the loops that it does not depend on."""
        if (depth := len(self.blocks) - 1) != 0:
            node.depth = depth = max([x.node.depth for x in node.args]) if hoisted else depth
        self.blocks[depth].append(node)
        self.count += 1
        if self.count > MAX_OPERATIONS:
            raise JitError(
                f"jit: the recording has passed {MAX_OPERATIONS:,} operations, as Python loops are unrolled. "
                "Write the long loop with pt.scan, or give jit the loop's body alone"
            )
        return node

    def empty(self, shape: Shape, dtype: str, backend: Backend, strides: Shape | None = None) -> View:
        """Return a new buffer."""
        node = Node(EMPTY, dtype, shape, strides or dense_bytes(shape, ITEM[dtype]))
        node.depth = len(self.blocks) - 1
        return self.whole(node, backend)

    def compute(
        self, primitive: Primitive, args: Sequence[View], dtype: str, params: Any = (), strides: Any = None
    ) -> View:
        """Record an elementwise primitive or a reduction that kernels cover."""
        operands, keys, cost = [], [], cost_of(primitive.name, dtype)
        cost, backend = cost if cost < COSTLY else _RECOMPUTED, args[0].backend
        types = [(x.shape, x.strides, x.dtype_name) for x in args]
        shape, usual = _layout(backend, primitive, dtype, params, *types)
        if 0 in shape:
            return self.empty(shape, dtype, backend)
        for x in args:
            if x.node.kind is MAP:
                x = self._pushed_down(x)
            elif (
                x.node.kind is WRITE
                and (fill := x.node.args[0]).node.kind is EXTERNAL
                and not any(fill.strides)
            ):
                x = fill if x.coincides(x.node.region) and x.dtype_name == fill.dtype_name else x  # type: ignore[arg-type]
            operands.append(x)
            keys.append((x.node, x.offset, x.shape, x.strides, x.dtype_name))
            cost += x.node.cost
        key = (primitive, dtype, params, strides, backend, *keys)
        if (y := self.seen.get(key)) is not None and y.node.after is None:
            return y
        if len(self.seen) > _REMEMBERED:
            self.seen.clear()
        elementwise = primitive.kind == "elementwise"
        node = Node(MAP if elementwise else REDUCE, dtype, shape, strides or usual, operands)
        node.op, node.params, node.cost = primitive, params, cost if elementwise else 1
        y = self.seen[key] = View(self, backend, self.add(node, True), 0, shape, node.strides, dtype)
        return y

    def _pushed_down(self, x: View) -> View:
        """Take a slice of a cheap value from that value's operands instead, so that a stencil is one pass."""
        node, first = x.node, x.node.args[0]
        if x.dtype_name != node.dtype:
            return x
        if node.op is ASTYPE and first.dtype_name == node.dtype and not any(first.strides):
            return first.moved(0, x.shape, (0,) * len(x.shape)) if first.node.kind is EXTERNAL else x
        if x.shape is node.shape or node.cost > _RECOMPUTED or math.prod(x.shape) < LARGE:
            return x
        found = axis_map(node.shape, node.strides, x.offset, x.shape, x.strides)
        if found is None or found.order is not None or any(each.node.after for each in node.args):
            return x
        parts = []
        for each in node.args:
            steps = each.stretched(node.shape).strides
            offset = sum(start * step for start, step in zip(found.starts, steps, strict=True))
            part = each.moved(offset, x.shape, tuple([steps[axis] * by for axis, by in found.moves]))
            parts.append(part if each.shape else each)
        return self.compute(node.op, parts, node.dtype, node.params).stretched(x.shape)

    def copy(self, x: View, strides: Shape | None = None) -> View:
        """Return a dense copy, by default with its axes in the same order."""
        strides = strides or packed(x.shape, x.strides, x.item)
        if x.dtype_name in PARTS:
            return self.write(self.empty(x.shape, x.dtype_name, x.backend, strides), x)
        return self.compute(ASTYPE, [x], x.dtype_name, (), strides)

    def row_major(self, x: View) -> View:
        """Return a value in row-major order, with no gaps."""
        strides = dense_bytes(x.shape, x.item)
        return x if x.coincides(x.moved(0, x.shape, strides)) else self.copy(x, strides)

    def own(self, x: View) -> View:
        """Return a value that takes up all of one of the program's own buffers."""
        return x if x.node.buffer.kind is not EXTERNAL and x.covers() else self.copy(x)

    # Writes

    def duplicate(self, node: Node) -> Node:
        """Return a new buffer with the contents of a node."""
        buffer = node.buffer
        if node.kind is EMPTY:
            return self.empty(node.shape, node.dtype, NUMPY, node.strides).node
        if node.kind is MAP and node.op is ASTYPE and not any(x.node.after for x in node.args):
            args = node.args
        else:
            real = PARTS.get(buffer.dtype, buffer.dtype)
            args = [View(self, NUMPY, node, 0, (buffer.size // ITEM[real],), (ITEM[real],), real)]
            if real != buffer.dtype:
                blank = self.empty(buffer.shape, buffer.dtype, NUMPY, buffer.strides).node
                return self.write(args[0].on(blank), args[0]).node
            args = [args[0].moved(0, buffer.shape, buffer.strides)]
        copy = Node(MAP, buffer.dtype, buffer.shape, buffer.strides, args)
        copy.op = ASTYPE
        return self.add(copy)

    def _next_state(self, target: View, node: Node) -> View:
        before = target.node
        # Another write has taken the buffer, or it must be the same in each turn of a loop.
        if before.after is not None or before.depth != len(self.blocks) - 1:
            before = self.duplicate(before)
        node.before, node.buffer, before.after = before, before.buffer, node
        node.region = region = target.on(node)
        return region

    def write(self, target: View, value: View) -> View:
        """Store a value of the same dtype, and return the target as it is then."""
        given, value = value, value.stretched(target.shape)
        if 0 in target.shape or (value.node is target.node and value.coincides(target)):
            return target
        if (real := PARTS.get(target.dtype_name)) is not None:
            return target.on(self._write_complex(target, given, real))
        if value.node.kind is MAP:
            value = self._pushed_down(value)
        node = Node(WRITE, target.dtype_name, target.shape, target.strides, (value,))
        region = self._next_state(target, node)
        before: Any = self.add(node).before
        if before.kind is WRITE and before.region.coincides(region):
            before.shadowed = True
        return region

    def _write_complex(self, target: View, value: View, real: str) -> Node:
        def pairs(x: View) -> View:
            return x.moved(0, (*x.shape, 2), (*x.strides, ITEM[real]), real)

        if value.node.parts is None or not value.coincides(value.node.parts[0]):
            return self.write(pairs(target), pairs(value)).node
        for place, part in enumerate(value.node.parts[1:]):
            half = target.moved(place * ITEM[real], target.shape, target.strides, real)
            target = target.on(self.write(half, part).node)
        return target.node

    def step(
        self, lower: Lowering, args: Sequence[View], results: Sequence[View] = (), pure: bool = True
    ) -> list[View]:
        """Record a step that writes ``results``, and return them. A step that is not ``pure`` always runs."""
        written = {x.node.buffer for x in results}
        node = Node(STEP, "", (), (), [self.copy(x) if x.node.buffer in written else x for x in args])
        node.op, node.live = lower, not pure
        node.results = [self._next_state(x, Node(RESULT, x.dtype_name, x.shape, x.strides)) for x in results]
        self.add(node)
        for x in node.results:
            x.node.depth = node.depth
        return list(node.results)

    def boundary(self, lower: Lowering, args: Sequence[View], variables: Sequence[View]) -> list[View]:
        """Record a step of a loop's control. It gives each variable a new state, and changes no byte."""
        node = self.add(Node(STEP, "", (), (), args))
        node.op, node.live = lower, True
        node.results = [x.on(Node(RESULT, x.dtype_name, x.shape, x.strides)) for x in variables]
        for old, new in zip(variables, node.results, strict=True):
            new.node.before, new.node.buffer, new.node.depth = old.node, old.node.buffer, node.depth
            old.node.after = new.node
        return list(node.results)


def fixed_address(node: Node) -> int:
    """Return the first byte of a buffer that is over a known array."""
    array, backend = node.array, backend_of(node.array)
    return int(backend.address(array) + extent(tuple(array.shape), backend.strides(array), 0)[0])  # type: ignore[attr-defined]


def _zero_d(backend: Backend, value: Any, dtype: str) -> Any:
    x = backend.xp.empty((), dtype=backend.dtypes[dtype], device="cpu")
    x[...] = value
    return x


def _is_uniform(x: Any, first: Any) -> bool:
    bits = f"u{x.itemsize}"
    return bool(x.flat[-1] == first.flat[0] and np.all(x.view(bits) == first.view(bits)))
