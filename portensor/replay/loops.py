"""Records loops. The body's rows stand in the table once, and each carry has a buffer that it overwrites."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..ir.trace import Call
from ..primitives.loops import SCAN, WHILE
from .indexing import gathered, places, scattered
from .nodes import View
from .trace import JitTrace, Lowering, records


@contextmanager
def _inside_loop(trace: JitTrace) -> Iterator[None]:
    """The block's nodes come after any that it hoists, and none of them is reused outside it."""
    outside = trace.seen
    trace.seen = dict(outside)
    trace.blocks.append([])
    yield
    block = trace.blocks.pop()
    trace.blocks[-1] += block
    trace.seen = outside


def _variable(trace: JitTrace, x: View) -> View:
    return trace.write(trace.empty(x.shape, x.dtype_name, x.backend), x)


def _marker(trace: JitTrace, lower: Lowering, args: Sequence[View], variables: Sequence[View]) -> list[View]:
    """Record the start or the end of a loop, across which each variable keeps its buffer."""
    return trace.boundary(lower, args, [x.on(x.node.latest()) for x in variables])


def _assign(trace: JitTrace, variables: Sequence[View], values: Sequence[Any]) -> None:
    for x, value in zip(variables, values, strict=True):
        trace.write(x.on(x.node.latest()), trace.view_of(value))


def _begin(table: Any, args: Sequence[View], results: Sequence[View]) -> None:
    table.begin_loop()


@records(SCAN)
def _scan(
    trace: JitTrace,
    args: Sequence[View],
    dtype: str,
    body: Call,
    carried: int,
    scanned: int,
    length: int,
    reverse: bool,
) -> tuple[View, ...]:
    xs, constants, backend = args[carried : carried + scanned], args[carried + scanned :], trace.backend
    first, step, stop = (length - 1, -1, -1) if reverse else (0, 1, length)
    variables = [_variable(trace, x) for x in (trace.scalar(first, "int64", backend), *args[:carried])]
    stacks, loop = [], len(trace.blocks)
    with _inside_loop(trace):
        index, *carry = _marker(trace, _begin, [], variables)
        results = body.function(*carry, *[gathered(x, places(x, {0: index}, 0)) for x in xs], *constants)
        for y in map(trace.view_of, results[carried:]):
            stack = trace.empty((length, *y.shape), y.dtype_name, y.backend)
            stacks.append(scattered(stack, places(stack, {0: index}, 0), y))
        _assign(trace, carry, results[:carried])

        def end(table: Any, args: Sequence[View], results: Sequence[View]) -> None:
            table.end_loop(results[0], step, stop, results[1:])

        last = _marker(trace, end, [], [index, *carry, *stacks])
    for x in last:
        x.node.depth = loop - 1
    return tuple(last[1:])


@records(WHILE)
def _while(
    trace: JitTrace, args: Sequence[View], dtype: str, condition: Call, body: Call, carried: int
) -> tuple[View, ...]:
    variables, constants = [_variable(trace, x) for x in args[:carried]], args[carried:]
    with _inside_loop(trace):
        carry = _marker(trace, _begin, [], variables)
        # The loop can end just after the condition, so that gets copies, which it may write to.
        going = trace.view_of(condition.function(*map(trace.copy, carry), *constants)[0])
        trace.boundary(lambda table, args, results: table.leave_unless(args[0]), [going], [])
        _assign(trace, carry, body.function(*carry, *constants))
        last = _marker(trace, lambda table, args, results: table.end_loop(), [], carry)
    for x in last:
        x.node.depth -= 1
    return tuple(last)
