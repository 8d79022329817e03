"""Tile and fuse: runs regions of a graph one tile at a time, so large temporaries are never materialised.

A tile is one slice of a region along one axis. A region grows from an anchor (a matmul, col2im, sampling or
FFT) over the producers and consumers that can be sliced along that axis. It becomes a single node, whose own
graph is planned in turn, and so may be tiled along another axis.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ..backends import Shape
from ..base.dtypes import BITS, HALVES, KIND
from ..ir.graph import Graph, Node
from ..ir.primitive import RESULT, Primitive
from ..primitives.fft import TRANSFORMS
from ..primitives.products import CONTRACT, MATMUL, PRODUCTS
from ..primitives.sampling import SAMPLED
from ..primitives.windows import COL2IM
from .graph_slices import Cut, combiner, indexing_maps, operand_cuts, slice_graph
from .product_fusion import is_gemm, is_prologue
from .scheduling import in_order, product_siblings
from .target import Target

#: BLAS repacks a shared operand for each tile. That is negligible if each element is used this many times.
REUSE = 256
_SQUARE = 1024
_ANCHORS = (*PRODUCTS, COL2IM, SAMPLED, *TRANSFORMS)


class Result(NamedTuple):
    """One result of a region. Tiles give either its slices along ``axis`` or partial results to combine."""

    shape: Shape
    axis: int | None
    combiner: str | None


class Region(NamedTuple):
    """A graph that runs on tiles of length ``step`` along an axis of length ``extent``."""

    graph: Graph
    #: The axis along which each input is cut, or None if every tile takes it whole.
    axes: tuple[int | None, ...]
    results: tuple[Result, ...]
    extent: int
    step: int


#: Runs a region. Its value is the list of the results, which `RESULT` takes by position.
TILED = Primitive("tiled", "other", "*operands; region", shape=lambda shapes, region: ())


class _Choice(NamedTuple):
    region: Region
    inputs: list[int]
    roots: list[int]
    #: The bytes that it materialises, and the bytes that every tile reads or writes again.
    cost: tuple[int, int]


class _Search:
    def __init__(self, graph: Graph, shapes: Sequence[Shape], target: Target) -> None:
        self.tile, self.has_gemm, allowed = target.tile_bytes, target.gemms != "none", target.can_tile
        self.graph, self.nodes, self.shapes = graph, graph.nodes, shapes
        self.sizes = [math.prod(shape) for shape in shapes]
        self.bytes = [size * BITS[node.dtype] // 8 for size, node in zip(self.sizes, self.nodes, strict=True)]
        self.movable = [
            bool(node.args) and all(allowed(self.nodes[i]) and self.sizes[i] for i in (index, *node.args))
            for index, node in enumerate(self.nodes)
        ]
        self.indexing_maps = functools.cache(functools.partial(indexing_maps, graph, shapes))
        #: The size of the largest array that each node is an elementwise function of.
        self.origins: list[int] = []
        for index, node in enumerate(self.nodes):
            light = node.primitive.kind in ("elementwise", "view")
            self.origins.append(max([self.origins[arg] for arg in node.args]) if light else self.sizes[index])

    def _is_view(self, index: int) -> bool:
        return self.nodes[index].primitive.kind == "view"

    def _cut(self, index: int, axis: int) -> Cut:
        """Return a node cut along ``axis``. An axis past its rank is a reduced axis."""
        rank = len(self.shapes[index])
        dims = tuple([0 if each == axis else None for each in range(max(rank, axis + 1))])
        return Cut(index, dims[:rank], dims[rank:])

    def _operand_axes(self, index: int, axis: int) -> list[int | None] | None:
        """Return the axis to cut each operand along, or None if the node cannot run in such tiles."""
        node, partial = self.nodes[index], axis >= len(self.shapes[index])
        # The library sums half floats in float32. A tile's partial sum would be rounded, and might overflow.
        if not self.movable[index] or (partial and (not combiner(node) or node.dtype in HALVES)):
            return None
        cuts = operand_cuts(self.graph, self.shapes, self._cut(index, axis))
        return None if cuts is None else [dims.index(0) if 0 in dims else None for dims in cuts]

    def _grow_region(self, anchor: int, axis: int) -> dict[int, int]:
        """Grow a region from an anchor over its consumers and large producers. Return each node's axis."""
        seeds = {anchor: axis}
        while True:
            inside: dict[int, int] = {}
            found: dict[int, int] = {}
            late: set[int] = set()  # nodes that need the results of all tiles
            for index in range(min(seeds), len(self.nodes)):
                args = self.nodes[index].args
                cut = [(place, inside[arg]) for place, arg in enumerate(args) if arg in inside]
                if late.intersection(args):
                    late.add(index)
                elif cut or index in seeds:
                    maps = self.indexing_maps(index)
                    along = seeds.get(index) if not cut or not maps else maps[cut[0][0]][cut[0][1]]
                    axes = None if along is None else self._operand_axes(index, along)
                    if along is None or axes is None or any(axes[place] != each for place, each in cut):
                        if cut:
                            late.add(index)
                        continue
                    inside[index] = along
                    if along >= len(self.shapes[index]):
                        late.add(index)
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
        """Return the region's nodes that are used outside it. Views stay outside, so that they alias."""
        needed, roots = set(self.graph.outputs), []
        for index in reversed(range(len(self.nodes))):
            if index in inside and not self._is_view(index):
                if index in needed:
                    roots.append(index)
            elif index not in inside or index in needed:
                needed.update(self.nodes[index].args)
        return roots[::-1]

    def _temporaries(self, inside: dict[int, int], roots: Sequence[int]) -> list[int]:
        """Return the anchors' operands and results that tiling avoids materialising."""
        found = []
        for index, axis in inside.items():
            node = self.nodes[index]
            if node.primitive in _ANCHORS:
                if index not in roots and axis < len(self.shapes[index]):
                    found.append(index)
                for arg, each in zip(node.args, self._operand_axes(index, axis) or (), strict=True):
                    made = arg in inside and arg not in roots and not self._is_view(arg)
                    if made and self.has_gemm and is_gemm(self.graph, self.shapes, index):
                        made = not is_prologue(self.graph, self.shapes, arg)
                    # The library copies the operands of a contraction, unless it is of real floats.
                    copied = node.primitive is CONTRACT and KIND[node.dtype] != "f" and each is not None
                    if made or copied:
                        found.append(arg)
        return found

    def _extents(self, index: int) -> dict[int, int]:
        """Return the size of each result axis and reduced axis that a node's operands run along."""
        pairs = zip(self.nodes[index].args, self.indexing_maps(index) or (), strict=False)
        return {
            axis: size
            for arg, indexing_map in pairs
            for axis, size in zip(indexing_map, self.shapes[arg], strict=True)
            if axis is not None and size > 1
        }

    def _is_square(self, index: int) -> bool:
        """Whether a node is one product that is long in every direction, which BLAS does best whole."""
        extents = self._extents(index).values()
        return self.nodes[index].primitive is MATMUL and len(extents) == 3 and min(extents) >= _SQUARE

    def _count(self, inside: dict[int, int], extent: int, largest: int, shared: Sequence[int]) -> int:
        """Return the number of tiles. Each rereads the shared arrays, so each needs enough work."""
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
        # A small number of tiles divides evenly among threads only if it is a power of two.
        return count if count in (0, extent) or count > 16 else 1 << count.bit_length() - 1

    def _choice(self, anchor: int, axis: int, extent: int) -> _Choice | None:
        inside = self._grow_region(anchor, axis)
        roots = self._roots(inside)
        largest = max([self.bytes[index] for index in self._temporaries(inside, roots)], default=0)
        if anchor not in inside or largest < 2 * self.tile:
            return None
        # The library's FFT uses one thread, so tiling it pays even if that saves little memory.
        spares = largest > max(self.bytes[root] for root in roots)
        if not spares and self.nodes[anchor].primitive not in TRANSFORMS:
            return None

        def whole(index: int) -> bool:
            # A cheap value much larger than its sources, such as a causal mask, is recomputed per tile.
            cheap = self.nodes[index].primitive.kind == "elementwise" and self.movable[index]
            return index not in inside and not (cheap and self.sizes[index] > 2 * self.origins[index])

        sliced = slice_graph(
            self.graph, self.shapes, [self._cut(root, inside[root]) for root in roots], whole
        )
        modest = largest <= 2 * max([self.bytes[index] for index, _ in sliced.inputs], default=0)
        if modest and all(
            self._is_square(index) for index in inside if self.nodes[index].primitive in _ANCHORS
        ):
            return None
        axes = [dims.index(0) if 0 in dims else None for _, dims in sliced.inputs]
        partial = [root for root in roots if inside[root] >= len(self.shapes[root])]
        shared = [*partial, *[index for index, dims in sliced.inputs if 0 not in dims]]
        if (count := self._count(inside, extent, largest, shared)) < 2:
            return None
        results = [
            Result(self.shapes[root], None, combiner(self.nodes[root]))
            if root in partial
            else Result(self.shapes[root], inside[root], None)
            for root in roots
        ]
        region = Region(sliced.graph, tuple(axes), tuple(results), extent, -(-extent // count))
        cost = sum(self.bytes[root] for root in roots), sum(self.bytes[index] for index in shared)
        return _Choice(region, [index for index, _ in sliced.inputs], roots, cost)

    def best(self) -> _Choice | None:
        """Return the cheapest tiling of the largest anchor that can be tiled."""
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


def tile_and_fuse(graph: Graph, inputs: Sequence[Shape], target: Target) -> Graph:
    """Return a graph in which each region is one `TILED` node."""
    while any(node.primitive in _ANCHORS for node in graph.nodes):
        shapes = graph.shapes(inputs)
        if (choice := _Search(graph, shapes, target).best()) is None:
            return in_order(graph, siblings) if (siblings := product_siblings(graph, shapes)) else graph
        graph = _replaced(graph, shapes, choice)
    return graph
