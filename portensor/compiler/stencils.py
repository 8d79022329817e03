"""Moves slices from computed values to what they are computed from, so that a stencil is one pass.

A slice of an elementwise result is that operation on slices of its operands. A slice that lies within one
piece of a concatenation, such as a ``roll``, is a slice of that piece. So work on a concatenation is split
at its seams, and each part reads the pieces where they lie.
"""

import itertools
import math
from bisect import bisect_left
from collections.abc import Callable, Sequence

from ..backends import Shape
from ..ir.graph import Graph, Node
from ..ir.passes import exposed
from ..ir.primitive import INPUT
from ..primitives.shapes import ARRANGE, CONCAT, SLICE
from .llvm.costs import cost_of

#: The indices that are taken along each axis.
Window = tuple[range, ...]
#: For each axis, the indices at which a new piece starts.
Seams = tuple[frozenset[int], ...]

# Computing an element again is cheaper than storing it, up to this many instructions.
_RECOMPUTE = 40
# Each part is a launch, so there are few of them, and on average they have at least this many elements.
_MAX_PARTS, _MIN_PART = 27, 1 << 14


def _whole(shape: Shape) -> Window:
    return tuple(map(range, shape))


def _within(outer: range | None, inner: range) -> range:
    """Return the indices of an axis that a slice of a slice takes."""
    if outer is None:
        return inner
    start, step = outer[inner[0]], outer.step * inner.step
    return range(start, start + len(inner) * step, step)


def _seams_in(taken: range | None, seams: frozenset[int]) -> frozenset[int]:
    if taken is None:
        return seams
    places = [
        bisect_left(taken, seam) if taken.step > 0 else len(taken) - bisect_left(taken[::-1], seam)
        for seam in seams
    ]
    return frozenset(place for place in places if 0 < place < len(taken))


class _Rewrite:
    def __init__(
        self, graph: Graph, shapes: Sequence[Shape], emits: Callable[[Node, list[str]], bool]
    ) -> None:
        self.graph, self.shapes, nodes = graph, shapes, graph.nodes
        self.readers: list[list[int]] = [[] for _ in nodes]
        for index, node in enumerate(nodes):
            for arg in set(node.args):
                self.readers[arg].append(index)
        #: Whether a window of a node can be made from windows of its operands.
        self.separable = [
            (node.primitive.kind == "elementwise" or node.primitive in (SLICE, CONCAT))
            and emits(node, [nodes[arg].dtype for arg in node.args])
            and all(0 not in shapes[each] for each in (index, *node.args))
            for index, node in enumerate(nodes)
        ]
        self.exposed = exposed(graph)
        #: The nodes that are made whole, so that their windows are views.
        self.stored: set[int] = set()
        self.seams: dict[int, Seams] = {}
        self._choose_stored()

    def _choose_stored(self) -> None:
        cones: list[dict[int, int]] = []
        copies: set[int] = set()
        reduced: set[int] = set()
        for index, (primitive, args, dtype, _) in enumerate(self.graph.nodes):
            cone = {index: cost_of(primitive.name, dtype) if args else primitive is INPUT}
            if primitive is SLICE:  # Each slice computes its operand afresh.
                cone = {index: sum(cones[args[0]].values())}
            elif primitive is CONCAT:
                cone = {index: max(sum(cones[arg].values()) for arg in args)}
            elif self.separable[index]:
                for arg in args:
                    cone.update(cones[arg])
            if primitive.kind == "reduction" or (
                (self.separable[index] or primitive is ARRANGE) and not reduced.isdisjoint(args)
            ):
                reduced.add(index)
            # Parts would take a reduction out of its kernel. Computed pieces are written in place anyway.
            splits = primitive is not CONCAT or copies.issuperset(args)
            if splits and self.separable[index] and index not in reduced:
                self._find_seams(index)
                if primitive.kind != "elementwise":
                    copies.add(index)
            if not self.separable[index] or self._is_worth_storing(index, sum(cone.values())):
                self.stored.add(index)
                copies.add(index)
                cone = {index: primitive is INPUT or bool(args)}
            cones.append(cone)

    def _is_worth_storing(self, index: int, cost: int) -> bool:
        nodes, size = self.graph.nodes, math.prod(self.shapes[index])
        if index in self.exposed:
            return True
        slices = [each for each in self.readers[index] if nodes[each].primitive is SLICE]
        others = [each for each in self.readers[index] if nodes[each].primitive is not SLICE]
        if not all(self.separable[each] for each in self.readers[index]):
            # What reads a slice whole can have it computed alone, as long as that happens in its own kernel.
            return nodes[index].primitive is not SLICE
        for reader in itertools.chain(*[self.readers[each] for each in slices]):
            kind = nodes[reader].primitive.kind
            if not (self.separable[reader] or kind == "reduction" or nodes[reader].primitive is ARRANGE):
                return True
        repeats = sum(math.prod(self.shapes[each]) for each in slices) / size + bool(others) - 1
        if repeats > 0 and index in self.seams and nodes[index].primitive.kind == "elementwise":
            return True  # or the seams of a repeated stencil would multiply
        return repeats * cost > _RECOMPUTE

    def _find_seams(self, index: int) -> None:
        node, shape = self.graph.nodes[index], self.shapes[index]
        seams: list[set[int]] = [set() for _ in shape]
        starts = self._starts(index) if node.primitive is CONCAT else [0] * len(node.args)
        for arg, start in zip(node.args, starts, strict=False):
            inherited = self.seams.get(arg, ()) if arg not in self.stored else ()
            for axis, each in enumerate(inherited):
                if node.primitive is SLICE:
                    seams[axis] |= _seams_in(node.params[0][axis], each)
                elif node.primitive is CONCAT:
                    seams[axis] |= {seam + start * (axis == node.params[0]) for seam in each}
                elif self.shapes[arg] == shape:
                    seams[axis] |= each
        if node.primitive is CONCAT:
            seams[node.params[0]].update(starts[1:-1])
        if any(seams):
            self.seams[index] = tuple(map(frozenset, seams))

    def _starts(self, index: int) -> list[int]:
        """Return where each piece of a concatenation starts, and where the last one ends."""
        node = self.graph.nodes[index]
        return list(itertools.accumulate([self.shapes[arg][node.params[0]] for arg in node.args], initial=0))

    def _parts(self, index: int) -> list[list[range]]:
        """Return the spans along each axis that a stored node is computed in."""
        shape, nodes = self.shapes[index], self.graph.nodes
        # A reduction fuses with its operand, which then need not be stored at all.
        fused = index not in self.exposed and any(
            nodes[each].primitive.kind == "reduction" for each in self.readers[index]
        )
        if index in self.seams and nodes[index].primitive.kind == "elementwise" and not fused:
            spans = [
                list(itertools.starmap(range, itertools.pairwise([0, *sorted(seams), size])))
                for seams, size in zip(self.seams[index], shape, strict=True)
            ]
            if math.prod(map(len, spans)) <= min(_MAX_PARTS, math.prod(shape) // _MIN_PART):
                return spans
        return [[range(size)] for size in shape]

    def _sources(self, index: int, window: Window) -> list[tuple[int, Window]] | None:
        """Return the windows of its operands that a window of a node needs, or None if it crosses a seam."""
        node = self.graph.nodes[index]
        if node.primitive is SLICE:
            return [(node.args[0], tuple(map(_within, node.params[0], window)))]
        if node.primitive is not CONCAT:
            return [(arg, self._broadcast(window, self.shapes[arg])) for arg in node.args]
        (axis,) = node.params
        span = window[axis]
        for arg, (start, stop) in zip(node.args, itertools.pairwise(self._starts(index)), strict=True):
            if start <= span[0] < stop and start <= span[-1] < stop:
                shifted = range(span.start - start, span.stop - start, span.step)
                return [(arg, (*window[:axis], shifted, *window[axis + 1 :]))]
        return None

    @staticmethod
    def _broadcast(window: Window, shape: Shape) -> Window:
        spans = window[len(window) - len(shape) :]
        return tuple([range(1) if size == 1 else span for size, span in zip(shape, spans, strict=True)])

    def _is_split(self, index: int) -> bool:
        """Whether a stored node is made from windows of its operands, and not from the operands."""
        return self.separable[index] and self.graph.nodes[index].primitive.kind == "elementwise"

    def _wanted(self) -> list[dict[Window, None]]:
        """Return the windows of each node that something reads, working back from the outputs."""
        wanted: list[dict[Window, None]] = [{} for _ in self.shapes]
        for index in self.graph.outputs:
            wanted[index][_whole(self.shapes[index])] = None
        for index in reversed(range(len(wanted))):
            if not wanted[index]:
                continue
            found = [] if index in self.stored else [self._sources(index, each) for each in wanted[index]]
            if None in found:
                self.stored.add(index)
            if index in self.stored and self._is_split(index):
                found = [self._sources(index, part) for part in itertools.product(*self._parts(index))]
            elif index in self.stored:
                found = [[(arg, _whole(self.shapes[arg])) for arg in self.graph.nodes[index].args]]
            for sources in found:
                for arg, window in sources or ():
                    wanted[arg][window] = None
        return wanted

    def result(self) -> Graph:
        nodes: list[Node] = []
        made: dict[tuple[int, Window], int] = {}

        def emit(node: Node) -> int:
            nodes.append(node)
            return len(nodes) - 1

        def computed(index: int, window: Window) -> int:
            node, args = self.graph.nodes[index], [made[each] for each in self._sources(index, window) or ()]
            return emit(node._replace(args=tuple(args))) if node.primitive.kind == "elementwise" else args[0]

        def joined(index: int, spans: Sequence[list[range]], window: Window) -> int:
            if (axis := len(window)) == len(spans):
                return computed(index, window)
            parts = tuple([joined(index, spans, (*window, span)) for span in spans[axis]])
            dtype = self.graph.nodes[index].dtype
            return parts[0] if len(parts) == 1 else emit(Node(CONCAT, parts, dtype, (axis,)))

        for index, (node, windows) in enumerate(zip(self.graph.nodes, self._wanted(), strict=True)):
            whole = _whole(self.shapes[index])
            if index not in self.stored:
                made.update({(index, window): computed(index, window) for window in windows})
            elif windows or node.primitive is INPUT:
                if self._is_split(index):
                    base = joined(index, self._parts(index), ())
                else:
                    args = [made[arg, _whole(self.shapes[arg])] for arg in node.args]
                    base = emit(node._replace(args=tuple(args)))
                for window in windows:
                    view = Node(SLICE, (base,), node.dtype, (window,))
                    made[index, window] = base if window == whole else emit(view)
        outputs = [made[index, _whole(self.shapes[index])] for index in self.graph.outputs]
        return Graph(tuple(nodes), tuple(outputs))


def fuse_stencils(graph: Graph, shapes: Sequence[Shape], emits: Callable[[Node, list[str]], bool]) -> Graph:
    """Compute slices of cheap values, and read the pieces of concatenations, where they are used."""
    if not any(node.primitive in (SLICE, CONCAT) for node in graph.nodes):
        return graph
    return _Rewrite(graph, shapes, emits).result()
