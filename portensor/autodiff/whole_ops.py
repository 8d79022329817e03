"""A fused op as one node, on our tape or in the host's autograd, with a backward pass that is fused too.

The backward pass runs what it needs of the op's body again, so only the operands are kept.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..backends import Backend, array_namespace, common_backend
from ..fusion.recorded import as_op
from ..tracing.trace import WholeOp
from .tape import backward
from .trace import GradTrace


def pull_through(
    function: Callable[..., Any], needs: Sequence[bool], cotangents: Sequence[Any], values: Sequence[Any]
) -> list[Any]:
    """Run a function of arrays, and return the cotangents of those that need one. None stands for 0."""
    with GradTrace(common_backend(list(values)), values) as trace:
        tracers = [
            trace.differentiated(x) if trace.accepts(x) and need else trace.constant(x)
            for x, need in zip(values, needs, strict=True)
        ]
        leaves = [x.node if need else None for x, need in zip(tracers, needs, strict=True)]
        results = function(*tracers)
    seeds = [
        (y.node, g)
        for y, g in zip(results if isinstance(results, tuple) else (results,), cotangents, strict=True)
        if g is not None and trace.owns(y) and y.node is not None
    ]
    del results, tracers
    found = backward(seeds, once=True)
    return [found.get(leaf) for leaf in leaves]  # type: ignore[arg-type]


def _backward(op: WholeOp, needs: tuple[bool, ...], cotangents: Sequence[Any], values: Sequence[Any]) -> Any:
    used = tuple([g is not None for g in cotangents])

    def formula(*arrays: Any) -> tuple[Any, ...]:
        given, operands = iter(arrays[len(needs) :]), arrays[: len(needs)]
        parts = pull_through(op.formula, needs, [next(given) if each else None for each in used], operands)
        return tuple(
            [
                array_namespace(x).zeros_like(x) if part is None else part
                for x, part, need in zip(operands, parts, needs, strict=True)
                if need
            ]
        )

    derivative = as_op(f"the derivative of {op.name}", op.key and (op.key, needs, used), formula)
    parts = iter(derivative.direct(*values, *[g for g in cotangents if g is not None]))
    return [next(parts) if need else None for need in needs]


def on_tape(trace: GradTrace, op: WholeOp, operands: Sequence[Any]) -> Any:
    """Run an op on tracers, as one node."""

    def forward(values: list[Any], needs: tuple[bool, ...]) -> Any:
        return op.direct(*values), lambda cotangents: _backward(op, needs, cotangents, values)

    return trace.joint(op.direct, operands, forward)


def in_host_autograd(backend: Backend, op: WholeOp, arrays: Sequence[Any]) -> Any:
    """Run an op on arrays that the host's autograd follows, as one node of its graph."""
    return backend.attach(op.direct, partial(_backward, op), arrays)
