"""Runs a program into the caller's ``out``, which may overlap its inputs, without a full-size temporary."""

import math
from collections.abc import Sequence
from typing import Any

from ..backends import MemoryBackend
from ..base.dtypes import BITS
from ..base.settings import Settings
from ..ir.passes import eliminate_dead_code
from ..ir.primitive import INPUT
from .graph_slices import Cut, slice_graph
from .program import Program, program_for
from .steps import KernelStep, Scalars
from .target import Target

# Work that needs temporaries is done in at most this many slabs, of at least this many bytes.
_SLABS, _SLAB_BYTES = 8, 1 << 19


def extent(target: Target | MemoryBackend, x: Any) -> tuple[int, int]:
    """Return the addresses at which an array's memory starts and ends."""
    low = high = target.address(x)
    for size, stride in zip(x.shape, target.strides(x), strict=True):
        if stride < 0:
            low += (size - 1) * stride
        else:
            high += (size - 1) * stride
    return low, high + x.itemsize


def _overlaps(target: Target, inputs: Sequence[Any], out: Any) -> dict[int, bool]:
    """Return the positions of the inputs that may overlap ``out``, and whether each coincides with it."""
    low, high = extent(target, out)
    found = {}
    for position, x in enumerate(inputs):
        start, stop = (low, high) if x is out else extent(target, x)
        if start < high and low < stop:
            same = (start, stop, x.shape, target.strides(x)) == (low, high, out.shape, target.strides(out))
            found[position] = same
    return found


def _writes_directly(program: Program, overlaps: dict[int, bool]) -> bool:
    last = program.steps[-1]
    if not last.writes_into:
        return False
    nodes = program.graph.nodes
    for read in last.reads:
        source = read
        while nodes[source].primitive.kind == "view":
            source = nodes[source].args[0]
        if nodes[source].primitive is INPUT and (position := nodes[source].params[0]) in overlaps:
            in_step = isinstance(last, KernelStep) and source == read and last.overwrites_safely(read)
            if not (in_step and overlaps[position]):
                return False
    return True


def _has_large_temporary(program: Program, size: int) -> bool:
    return any(
        not step.is_view and 4 * math.prod(program.shapes[node]) > size
        for step in program.steps[:-1]
        for node in step.results
    )


def _run_in_slabs(
    program: Program,
    inputs: Sequence[Any],
    scalars: Scalars,
    settings: Settings,
    out: Any,
    overlaps: dict[int, bool],
) -> bool:
    """Run in slabs along an axis on which the whole graph can be sliced. Return False if there is none."""
    graph, target, backend = program.graph, program.target, program.target.backend
    slabs = min(_SLABS, math.prod(out.shape) * BITS[backend.names[out.dtype]] // 8 // _SLAB_BYTES)
    strides = target.strides(out)
    # Long axes first, and of those the one whose slabs are most nearly contiguous.
    for axis in sorted(range(out.ndim), key=lambda axis: (-min(out.shape[axis], slabs), -abs(strides[axis]))):
        if min(out.shape[axis], slabs) < 2:
            break
        cuts = tuple([0 if each == axis else None for each in range(out.ndim)])
        sliced = slice_graph(graph, program.shapes, [Cut(graph.outputs[0], cuts)], lambda node: False)
        sources = [node for node, _ in sliced.inputs]
        if any(graph.nodes[node].primitive is not INPUT and 0 in dims for node, dims in sliced.inputs):
            continue
        positions = {node: position for position, node in enumerate(program.inputs)}
        if any(
            positions.get(n) in overlaps and not (overlaps[positions[n]] and d == cuts)
            for n, d in sliced.inputs
        ):
            continue
        # What the slabs share is computed first, and copied if it could be a view of out.
        shared = eliminate_dead_code(graph._replace(outputs=tuple(sources)))
        arrays = program_for(target, shared, tuple(x.shape for x in inputs)).run(inputs, scalars, settings)
        arrays = [
            x if node in positions else backend.snapshot(x) for node, x in zip(sources, arrays, strict=True)
        ]
        step = -(-out.shape[axis] // slabs)
        for start in range(0, out.shape[axis], step):
            span = slice(start, start + step)
            *parts, dest = (
                x[tuple([span if cut == 0 else slice(None) for cut in dims])] if 0 in dims else x
                for x, dims in zip([*arrays, out], [*(dims for _, dims in sliced.inputs), cuts], strict=True)
            )
            part = program_for(target, sliced.graph, tuple(x.shape for x in parts))
            run_into(part, parts, scalars, settings, dest, whole=True)
        return True
    return False


def run_into(
    program: Program,
    inputs: Sequence[Any],
    scalars: Scalars,
    settings: Settings,
    out: Any,
    whole: bool = False,
) -> bool:
    """Put a program's one result in ``out``, as if it had been computed first. Say if it needed no copy."""
    target, backend = program.target, program.target.backend
    overlaps = _overlaps(target, inputs, out)
    # A small operand inside out, such as one of its rows, is cheaper to copy than the result is.
    small = [position for position in overlaps if 4 * backend.size(inputs[position]) <= backend.size(out)]
    inputs = [backend.snapshot(x) if position in small else x for position, x in enumerate(inputs)]
    overlaps = {position: same for position, same in overlaps.items() if position not in small}
    direct = _writes_directly(program, overlaps)
    whole = whole or (direct and not _has_large_temporary(program, math.prod(out.shape)))
    if whole or not _run_in_slabs(program, inputs, scalars, settings, out, overlaps):
        if direct:
            backend.written(out)
            program.run(inputs, scalars, settings, out)
        else:
            backend.write(out, program.run(inputs, scalars, settings)[0])
    return direct
