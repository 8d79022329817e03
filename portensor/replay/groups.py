"""Lowers a fused group to launches, through the planner and the kernels that ops and ``fuse`` use.

An unrolled loop repeats a few groups, often at growing sizes. So a group is planned for stand-in sizes,
and each stage of the lowering is cached.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from ..backends.numpy import BACKEND as NUMPY
from ..base.types import Shape
from ..compiler.fusion import LibraryCall, plan
from ..compiler.kernel import Kernel
from ..compiler.launches import Schedule
from ..ir.graph import Graph
from ..ir.graph import Node as GraphNode
from ..ir.primitive import INPUT
from ..primitives.elementwise import ASTYPE
from ..primitives.shapes import ARRANGE, BROADCAST_TO
from ..targets.cpu.target import cpu_for
from ..targets.cpu.walker import Descriptor, describe_launch, describe_scalar_kernel
from .geometry import ITEM, dense_bytes
from .nodes import NEVER, WRITE, Node, View
from .schedule import arrangement

# A recording is compiled once, so its kernels may be longer than those of one call. Each leaf costs 1, so
# this also bounds a row's operands.
_MAX_COST = 1000


class Launch(NamedTuple):
    """A row whose operands are places among a group's arrays, each with an offset."""

    descriptor: Descriptor
    lanes: int
    operands: tuple[tuple[int, int], ...]


class Lowered(NamedTuple):
    """A group's launches. Its arrays are its leaves, its results, and temporaries of these sizes."""

    launches: list[Launch]
    temporaries: list[int]


class Plan:
    """The kernels of a group."""

    def __init__(self, entries: tuple[Any, ...], outputs: tuple[int, ...]) -> None:
        nodes: list[GraphNode] = []
        shapes = []
        #: The graph's node for each leaf and then each result.
        self.arrays: list[int] = []
        for primitive, args, dtype, params in entries:
            if primitive is INPUT:
                self.arrays.append(len(nodes))
                shapes.append(params)
                params = (len(shapes) - 1,)
            nodes.append(GraphNode(primitive, args, dtype, params))
        self.graph = Graph(tuple(nodes), outputs)
        self.steps: list[Any] = plan(
            self.graph, self.graph.shapes(shapes), lambda node, dtypes: True, _MAX_COST, "all"
        )
        last: Any = self.steps[-1]
        loads, written = last.loads, last.stores[0][1]
        #: The leaves that the last kernel reads while it writes, and those that it reads only where it
        #: writes.
        self.exposed: list[int] = []
        self.in_step: set[int] = set()
        views = {step.node: nodes[step.node].args[0] for step in self.steps if type(step) is LibraryCall}
        for place, index in enumerate(self.arrays):
            through_view = index in views.values()
            found = [dims for node, dims in loads if node == index]
            if (found or through_view) and any(dim is not None for dim in written):
                self.exposed.append(place)
                if not through_view and all(dims == written for dims in found):
                    self.in_step.add(place)
        self.arrays += outputs


_plan_for = lru_cache(maxsize=1024)(Plan)


class Group:
    """A group as a graph over the views that it reads from memory."""

    def __init__(self, last: Node) -> None:
        self.leaves: list[View] = []
        #: The nodes that it stores.
        self.results: list[Node] = []
        entries: list[Any] = []
        places: dict[Any, int] = {}
        outputs = []
        self._stand_ins: dict[int, int] = {1: 1}
        for node in reversed(last.members):
            args = []
            for x in node.args:
                source = x.node
                inside = source.group is last and source is not last
                if inside and x.shape == source.shape and x.strides == source.strides:
                    args.append(places[source])
                    continue
                if (place := places.get(key := (source, x.offset, x.shape, x.strides, x.dtype_name))) is None:
                    if inside:
                        entries.append((ARRANGE, (places[source],), x.dtype_name, (arrangement(x),)))
                        if 0 in x.strides:
                            entries.append(
                                (BROADCAST_TO, (len(entries) - 1,), x.dtype_name, (self._shape(x.shape),))
                            )
                    else:
                        entries.append((INPUT, (), x.dtype_name, x.shape and self._shape(x.shape)))
                        self.leaves.append(x)
                    place = places[key] = len(entries) - 1
                args.append(place)
            places[node] = len(entries)
            if node is last or node.needed != NEVER:
                outputs.append(len(entries))
                self.results.append(node)
            entries.append((ASTYPE if node.kind is WRITE else node.op, tuple(args), node.dtype, node.params))
        self.plan = _plan_for(tuple(entries), tuple(outputs))

    def _shape(self, shape: Shape) -> Shape:
        """Give each size a stand-in that is near it, and equal only to those of equal sizes."""
        known = self._stand_ins
        for size in shape:
            if size not in known:
                near = max(1 << (size - 1).bit_length(), 8)
                while near in known.values():
                    near += 1
                known[size] = near
        return tuple([known[size] for size in shape])

    def lowered(self, strides: tuple[Shape, ...]) -> Lowered:
        """Return the launches, given the strides of each leaf and each result."""
        return _lowered(self.plan, tuple(self._stand_ins.items()), strides)


@lru_cache(maxsize=4096)
def _schedule(kernel: Kernel, reads: tuple[Shape, ...], writes: tuple[Shape | None, ...]) -> Schedule:
    return Schedule(cpu_for(NUMPY), kernel, [None] * len(reads), reads, writes)


def _scheduled(kernel: Kernel, sizes: Shape, reads: Any, writes: Any) -> tuple[Schedule, int | None]:
    """Return a kernel's schedule, and the true length if it was made for a stand-in."""
    if len(sizes) == 1:  # The length of one loop is an argument.
        schedule = _schedule(kernel, reads, writes)
        if len(schedule.launches) == 1:
            return schedule, sizes[0]
    return _schedule(kernel._replace(sizes=sizes), reads, writes), None


@lru_cache(maxsize=4096)
def _lowered(planned: Plan, stand_ins: tuple[tuple[int, int], ...], given: Sequence[Shape]) -> Lowered:
    true = {stand_in: size for size, stand_in in stand_ins}
    #: For each node in memory, its place among the arrays and its strides.
    arrays = {node: (place, given[place]) for place, node in enumerate(planned.arrays)}
    found = Lowered([], [])

    def temporary(size: int) -> int:
        found.temporaries.append(size)
        return len(given) + len(found.temporaries) - 1

    for step in planned.steps:
        if type(step) is LibraryCall:  # a view
            node = planned.graph.nodes[step.node]
            place, strides = arrays[node.args[0]]
            if node.primitive is ARRANGE:
                strides = tuple([0 if axis is None else strides[axis] for axis in node.params[0]])
            arrays[step.node] = place, strides
            continue
        sizes = tuple([true[size] for size in step.sizes])
        reads = tuple([_moving(arrays[node][1], dims) for node, dims in step.loads])
        writes = tuple(
            [_moving(arrays[node][1], dims) if node in arrays else None for node, dims, _ in step.stores]
        )
        schedule, length = _scheduled(step, sizes, reads, writes) if sizes else (None, None)
        for number, (node, dims, index) in enumerate(step.stores):
            if node not in arrays:
                shape, item = (
                    tuple([1 if dim is None else sizes[dim] for dim in dims]),
                    ITEM[step.exprs[index].dtype],
                )
                strides = schedule.results[number][2] if schedule else dense_bytes(shape, item)
                arrays[node] = temporary(math.prod(shape) * item), _moving(strides, dims)
        places = [arrays[each[0]][0] for each in (*step.loads, *step.stores)]
        if schedule is None:
            descriptor = describe_scalar_kernel(step.exprs, tuple([index for _, _, index in step.stores]))
            found.launches.append(Launch(descriptor, 1, tuple([(place, 0) for place in places])))
            continue
        places.insert(0, temporary(schedule.memory) if schedule.memory else places[0])
        for launch in schedule.launches:
            descriptor, lanes, accesses = describe_launch(launch, len(places), length)  # type: ignore[arg-type]
            operands = [(places[array], offset) for array, offset in accesses]
            operands += [(temporary(descriptor.scratch), 0)] if descriptor.scratch else []
            found.launches.append(Launch(descriptor, lanes, tuple(operands)))
    return found


def _moving(strides: Shape, dims: Sequence[int | None]) -> Shape:
    """Zero the strides of the axes of size 1, which vary for no reason."""
    return tuple([0 if dim is None else stride for stride, dim in zip(strides, dims, strict=True)])
