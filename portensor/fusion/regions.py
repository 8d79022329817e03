"""Finds the stretches of a graph that should run in tiles, so that their large temporaries never exist whole.

A region grows from a matrix product, a sum of windows, a sampling or a Fourier transform, along one axis,
through all that is independent along it. It becomes a single node, whose own graph is planned in turn, and so
may be cut along another axis.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..backends import Shape
from ..backends.dtypes import BITS, HALVES, KIND
from ..tracing.fourier import TRANSFORMS
from ..tracing.graph import Graph, Node
from ..tracing.indexed import SAMPLED
from ..tracing.primitives import define
from ..tracing.windowed import CONTRACT, OVERLAY, PRODUCTS
from .blocks import Cut, carve, combiner, independent, operand_cuts
from .ordering import in_order, product_siblings

#: BLAS packs a shared operand again for each tile. That is small beside this many products with each element.
REUSE = 256
_ANCHORS = (*PRODUCTS, OVERLAY, SAMPLED, *TRANSFORMS)


class Result(NamedTuple):
    """One result of a region: the tiles are its slices along an axis, or else partial results to combine."""

    shape: Shape
    axis: int | None
    combiner: str | None


class Region(NamedTuple):
    """A graph that runs on ``step`` at a time of an axis of length ``extent``."""

    graph: Graph
    #: The axis along which each input is cut, or None if every tile takes it whole.
    axes: tuple[int | None, ...]
    results: tuple[Result, ...]
    extent: int
    step: int


#: Runs a region. Its value is the list of the results, which `RESULT` takes by position.
TILED = define("tiled", "other", lambda shapes, region: (), None)
RESULT = define("result", "other", lambda shapes, position, shape: shape, None)


class _Choice(NamedTuple):
    region: Region
    inputs: list[int]
    roots: list[int]
    #: The bytes that it stores, and those that each tile goes through again.
    cost: tuple[int, int]


class _Search:
    def __init__(
        self, graph: Graph, shapes: Sequence[Shape], allowed: Callable[[Node], bool], tile: int
    ) -> None:
        self.tile = tile
        self.graph, self.nodes, self.shapes = graph, graph.nodes, shapes
        self.sizes = [math.prod(shape) for shape in shapes]
        self.bytes = [size * BITS[node.dtype] // 8 for size, node in zip(self.sizes, self.nodes, strict=True)]
        self.movable = [
            bool(node.args) and all(allowed(self.nodes[i]) and self.sizes[i] for i in (index, *node.args))
            for index, node in enumerate(self.nodes)
        ]
        self.followings = functools.cache(functools.partial(independent, graph, shapes))
        #: The size of the largest array that each node is an elementwise function of.
        self.origins: list[int] = []
        for index, node in enumerate(self.nodes):
            light = node.primitive.kind in ("elementwise", "view")
            self.origins.append(max([self.origins[arg] for arg in node.args]) if light else self.sizes[index])

    def _is_view(self, index: int) -> bool:
        return self.nodes[index].primitive.kind == "view"

    def _cut(self, index: int, axis: int) -> Cut:
        """Return a node cut along one of its axes, or past its rank, along one that it consumes."""
        rank = len(self.shapes[index])
        dims = tuple([0 if each == axis else None for each in range(max(rank, axis + 1))])
        return Cut(index, dims[:rank], dims[rank:])

    def _operand_axes(self, index: int, axis: int) -> list[int | None] | None:
        """Return the axis to cut each operand along, or None if the node cannot run in such tiles."""
        node, partial = self.nodes[index], axis >= len(self.shapes[index])
        # The host adds halves in float32. A tile's part of the sum would be rounded, and might overflow.
        if not self.movable[index] or (partial and (not combiner(node) or node.dtype in HALVES)):
            return None
        cuts = operand_cuts(self.graph, self.shapes, self._cut(index, axis))
        return None if cuts is None else [dims.index(0) if 0 in dims else None for dims in cuts]

    def _flooded(self, anchor: int, axis: int) -> dict[int, int]:
        """Return the axis of each node in an anchor's tiles: all that can follow, and the large before it."""
        seeds = {anchor: axis}
        while True:
            inside: dict[int, int] = {}
            found: dict[int, int] = {}
            late: set[int] = set()  # what is known only when every tile is done
            for index in range(min(seeds), len(self.nodes)):
                args = self.nodes[index].args
                cut = [(place, inside[arg]) for place, arg in enumerate(args) if arg in inside]
                if late.intersection(args):
                    late.add(index)
                elif cut or index in seeds:
                    followings = self.followings(index)
                    along = (
                        seeds.get(index) if not cut or not followings else followings[cut[0][0]][cut[0][1]]
                    )
                    axes = None if along is None else self._operand_axes(index, along)
                    if along is None or axes is None or any(axes[place] != each for place, each in cut):
                        late.update([index] if cut else [])
                        continue
                    inside[index] = along
                    late.update([index] if along >= len(self.shapes[index]) else [])
                    for arg, each in zip(args, axes, strict=True):
                        if each is not None and arg not in inside and self.bytes[arg] > self.tile:
                            found[arg] = each
            if found.keys() <= seeds.keys():
                break
            seeds = found | seeds
        for index in list(inside):  # A view of something outside is taken once, not in each tile.
            if self._is_view(index) and self.nodes[index].args[0] not in inside:
                del inside[index]
        return inside

    def _roots(self, inside: dict[int, int]) -> list[int]:
        """Return what the rest of the graph needs. A view must stay one, so it is taken outside."""
        needed, roots = set(self.graph.outputs), []
        for index in reversed(range(len(self.nodes))):
            if index in inside and not self._is_view(index):
                roots += [index] * (index in needed)
            elif index not in inside or index in needed:
                needed.update(self.nodes[index].args)
        return roots[::-1]

    def _temporaries(self, inside: dict[int, int], roots: Sequence[int]) -> list[int]:
        """Return the arrays around the anchors that tiles would make in pieces."""
        found = []
        for index, axis in inside.items():
            node = self.nodes[index]
            if node.primitive in _ANCHORS:
                found += [index] * (index not in roots and axis < len(self.shapes[index]))
                for arg, each in zip(node.args, self._operand_axes(index, axis) or (), strict=True):
                    made = arg in inside and arg not in roots and not self._is_view(arg)
                    # The host copies the operands of a contraction, unless it is of real floats.
                    copied = node.primitive is CONTRACT and KIND[node.dtype] != "f" and each is not None
                    found += [arg] * (made or copied)
        return found

    def _extents(self, index: int) -> dict[int, int]:
        """Return the size of each axis that a node's operands run along, its own or consumed."""
        pairs = zip(self.nodes[index].args, self.followings(index) or (), strict=False)
        return {
            axis: size
            for arg, following in pairs
            for axis, size in zip(following, self.shapes[arg], strict=True)
            if axis is not None and size > 1
        }

    def _count(self, inside: dict[int, int], extent: int, largest: int, shared: Sequence[int]) -> int:
        """Return how many tiles to cut. Each goes through what they share, so each needs enough work."""
        work = sum(
            math.prod(self._extents(index).values()) * (1 if self.nodes[index].primitive in PRODUCTS else 16)
            for index in inside
            if self.nodes[index].primitive in _ANCHORS
        )
        worthwhile = max(
            work // max(1, REUSE * sum(self.sizes[index] for index in shared)),
            largest // max(1, sum(self.bytes[index] for index in shared)),
        )
        count = min(extent, -(-largest // self.tile), worthwhile)
        # A few tiles are shared out evenly only if they are a power of two.
        return count if count in (0, extent) or count > 16 else 1 << count.bit_length() - 1

    def _choice(self, anchor: int, axis: int, extent: int) -> _Choice | None:
        inside = self._flooded(anchor, axis)
        roots = self._roots(inside)
        largest = max([self.bytes[index] for index in self._temporaries(inside, roots)], default=0)
        if anchor not in inside or largest < 2 * self.tile:
            return None
        # The host transforms on one thread, so there tiles pay even if they spare little memory.
        spares = largest > max(self.bytes[root] for root in roots)
        if not spares and self.nodes[anchor].primitive not in TRANSFORMS:
            return None

        def whole(index: int) -> bool:
            # What is cheap and much larger than its sources, such as a causal mask, is made in each tile.
            cheap = self.nodes[index].primitive.kind == "elementwise" and self.movable[index]
            return index not in inside and not (cheap and self.sizes[index] > 2 * self.origins[index])

        block = carve(self.graph, self.shapes, [self._cut(root, inside[root]) for root in roots], whole)
        axes = [dims.index(0) if 0 in dims else None for _, dims in block.inputs]
        partial = [root for root in roots if inside[root] >= len(self.shapes[root])]
        shared = [*partial, *[index for index, dims in block.inputs if 0 not in dims]]
        if (count := self._count(inside, extent, largest, shared)) < 2:
            return None
        results = [
            Result(
                self.shapes[root],
                *((None, combiner(self.nodes[root])) if root in partial else (inside[root], None)),
            )
            for root in roots
        ]
        region = Region(block.graph, tuple(axes), tuple(results), extent, -(-extent // count))
        cost = sum(self.bytes[root] for root in roots), sum(self.bytes[index] for index in shared)
        return _Choice(region, [index for index, _ in block.inputs], roots, cost)

    def best(self) -> _Choice | None:
        """Return the cheapest way to cut the largest anchor that can be cut."""
        weights = {
            index: max(self.bytes[each] for each in (index, *node.args))
            for index, node in enumerate(self.nodes)
            if node.primitive in _ANCHORS and self.movable[index]
        }
        for anchor in sorted(weights, key=lambda index: -weights[index]):
            if weights[anchor] < 2 * self.tile:
                break
            choices = [self._choice(anchor, *pair) for pair in sorted(self._extents(anchor).items())]
            if found := [choice for choice in choices if choice is not None]:
                return min(found, key=lambda choice: choice.cost)
        return None


def _replaced(graph: Graph, shapes: Sequence[Shape], choice: _Choice) -> Graph:
    """Put a region's node in the place of its roots, and drop what is no longer needed."""
    nodes = [*graph.nodes, Node(TILED, tuple(choice.inputs), "bool", (choice.region,))]
    for position, root in enumerate(choice.roots):
        nodes[root] = Node(RESULT, (len(graph.nodes),), nodes[root].dtype, (position, shapes[root]))
    return in_order(Graph(tuple(nodes), graph.outputs))


def with_regions(graph: Graph, inputs: Sequence[Shape], allowed: Callable[[Node], bool], tile: int) -> Graph:
    """Return a graph with a `TILED` node for each region. It holds only ``allowed`` nodes.

    ``tile`` is about how many bytes the largest temporary of a tile should take.
    """
    while any(node.primitive in _ANCHORS for node in graph.nodes):
        shapes = graph.shapes(inputs)
        if (choice := _Search(graph, shapes, allowed, tile).best()) is None:
            return in_order(graph, siblings) if (siblings := product_siblings(graph, shapes)) else graph
        graph = _replaced(graph, shapes, choice)
    return graph
