"""Loops, whose bodies are functions of values. Their rules are in ``transforms/loops_rules.py``."""

from collections.abc import Callable, Sequence
from typing import Any

from ..backends.base import Backend
from ..ir.batching import arranged
from ..ir.primitive import Primitive
from ..ir.trace import Call, backend_among, bind, concrete, dtype_of
from .items import GETITEM
from .shapes import CONCAT


def row(x: Any, index: int) -> Any:
    """Return a value's slice at an index of its first axis."""
    return bind(GETITEM, (x,), dtype_of(x), (index, ...))


def stacked(rows: Sequence[Any]) -> Any:
    """Join values along a new first axis."""
    return bind(CONCAT, [arranged(y, (None, *range(len(y.shape)))) for y in rows], dtype_of(rows[0]), 0)


def holds(truth: Any) -> bool:
    """Read a 0-d boolean value. A lazy one is computed."""
    truth = concrete(truth, "while_loop", False)
    return bool(backend_among([truth]).finish(truth))


def _scan(
    backend: Backend,
    args: Sequence[Any],
    dtype: str,
    body: Call,
    carried: int,
    scanned: int,
    length: int,
    reverse: bool,
) -> tuple[Any, ...]:
    carry, xs, constants = args[:carried], args[carried : carried + scanned], args[carried + scanned :]

    def step(carry: Sequence[Any], slices: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        results = body.function(*carry, *slices, *constants)
        return list(results[:carried]), list(results[carried:])

    if backend is not None and backend.loops is not None:
        carry, ys = backend.loops.scan(step, list(carry), list(xs), length, reverse)
        return *carry, *ys
    order, rows = -1 if reverse else 1, []
    for index in range(length)[::order]:
        carry, ys = step(carry, [row(x, index) for x in xs])
        rows.append(ys)
    return *carry, *map(stacked, zip(*rows[::order], strict=True))


def repeated(
    condition: Callable[..., Any], body: Callable[..., Any], args: Sequence[Any], carried: int
) -> tuple[Any, ...]:
    """Run a while loop in Python, on values that can be read."""
    carry, constants = args[:carried], args[carried:]
    while holds(condition(*carry, *constants)[0]):
        carry = body(*carry, *constants)
    return tuple(carry)


def _while(
    backend: Backend, args: Sequence[Any], dtype: str, condition: Call, body: Call, carried: int
) -> tuple[Any, ...]:
    if backend is None or backend.loops is None:
        return repeated(condition.function, body.function, args, carried)
    constants = args[carried:]
    return tuple(
        backend.loops.while_loop(
            lambda carry: condition.function(*carry, *constants)[0],
            lambda carry: list(body.function(*carry, *constants)),
            list(args[:carried]),
        )
    )


#: Its operands are ``carried`` carries, ``scanned`` arrays whose first axis has a ``length`` of at least 1,
#: and constants. ``body`` takes the carries, a slice of each array and the constants, and gives the new
#: carries and then any other values. The results are the last carries, and those others stacked.
SCAN = Primitive("scan", "call", "*operands; body carried scanned length reverse", _scan)
#: Its operands are ``carried`` carries and then constants. Both calls take them all. ``condition`` gives one
#: 0-d boolean in a tuple, and ``body`` the new carries.
WHILE = Primitive("while", "call", "*operands; condition body carried", _while)
