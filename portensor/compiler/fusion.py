"""Fusion: groups a graph's nodes into kernels and decides which values are materialised.

Each primitive's indexing map says along which axes it is independent. `plan` uses the maps to put nodes in
one loop nest, as `graph_slices.slice_graph` uses them to slice a graph.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from ..backends import Shape
from ..base.dtypes import KIND
from ..base.labels import groups_of
from ..base.shapes import resized
from ..ir.graph import Graph, Node
from ..ir.primitive import INPUT, SCALAR
from ..primitives.elementwise import ASTYPE
from ..primitives.products import CONTRACT, MATMUL, PRODUCTS
from ..primitives.shapes import ARRANGE, CONCAT
from .kernel import Dims, Expr, Kernel, fuse_horizontally
from .llvm.costs import COSTLY, cost_of
from .llvm.expressions import op_name
from .product_fusion import Gemms, epilogue_ends, extents, is_gemm, is_prologue, is_thin, under_views

# A kernel's total cost is bounded, which bounds the time to compile it.
MAX_COST = 160
# The longest chain of nodes in a kernel, which is built by recursion.
_MAX_DEPTH = 160
# The cost of reading a temporary array. It limits how many temporaries one kernel keeps live.
_TEMPORARY_COST = 24
# A concatenation of more pieces than this, or of smaller ones, becomes a library call.
_MAX_PIECES, _MIN_PIECE = 64, 1 << 13
# How many earlier steps to search for a kernel to merge with.
_LOOK_BACK = 6
# From this many terms, a matrix-vector product gains more than another launch costs.
_LARGE_PRODUCT = 1 << 16


def _summed_shape(node: Node, shapes: Sequence[Shape]) -> Shape:
    """Return the sizes of the axes that a reduction or a product consumes."""
    first = shapes[node.args[0]]
    if node.primitive is MATMUL:
        return first[-1:]
    if node.primitive is CONTRACT:
        return tuple([first[node.params[0][0].index(letter)] for letter in groups_of(node.params[0])[3]])
    return tuple([first[axis] for axis in node.params[0]])


def _operand_dims(
    graph: Graph, shapes: Sequence[Shape], index: int, dims: Dims, consumed: Dims = ()
) -> list[Dims]:
    """Apply a node's indexing maps: from the loops of its result and reduced axes to its operands'."""
    node = graph.nodes[index]
    assert node.primitive.indexing is not None
    loops = dict(enumerate((*dims, *consumed)))
    maps = node.primitive.indexing([shapes[arg] for arg in node.args], shapes[index], *node.params)
    return [tuple([None if axis is None else loops.get(axis) for axis in each]) for each in maps]


class LibraryCall(NamedTuple):
    """A node that the array library runs."""

    node: int


class Concat(NamedTuple):
    """A concatenation, whose kernels write each piece in its place."""

    node: int
    pieces: tuple[Kernel, ...]
    #: Where each piece starts, along each axis.
    offsets: tuple[Shape, ...]


Step = Kernel | LibraryCall | Concat


class _Nest:
    """Builds one kernel. Nodes that cannot be computed inside its loops are collected in ``cuts``."""

    def __init__(self, planner: "_Planner", inline: Collection[int]) -> None:
        self.planner, self.inline = planner, inline
        self.sizes: list[int] = []
        self.reduced: tuple[int, ...] = ()
        self.exprs: dict[Expr, int] = {}
        self.loads: dict[tuple[int, Dims], int] = {}
        self.stores: list[tuple[int, Dims, int]] = []
        self.values: dict[tuple[int, Dims], int] = {}
        self.inlined: set[int] = set()
        self.cuts: set[int] = set()
        #: The matrix product that one of its results ends, which is then its only reduction.
        self.product = next((planner.products[root] for root in inline if root in planner.products), None)

    def kernel(self) -> Kernel:
        parts = tuple(self.exprs), tuple(self.loads), tuple(self.stores)
        return Kernel(
            tuple(self.sizes), self.reduced, *parts, self.product in self.inlined and bool(self.reduced)
        )

    def store(self, root: int) -> bool:
        """Make ``root`` a result of the kernel, if it fits the loops."""
        shape = self.planner.shapes[root]
        extents = [size for size in shape if size != 1]
        if not self.stores:
            self.sizes = list(extents)
        everywhere = list(range(len(self.sizes)))
        choices = [everywhere, [dim for dim in everywhere if dim not in self.reduced]]
        choices = choices if self.product is None else choices[1:]
        met = [_loops(dims) for node, dims in self.values if node == root]
        for loops in [*(each for each in met if sorted(each) in choices), *choices]:
            if [self.sizes[dim] for dim in loops] == extents:
                dims = _spread(loops, shape)
                self.stores.append((root, dims, self.value(root, dims)))
                return True
        return False

    def emit(self, op: str, dtype: str, *args: int) -> int:
        return self.exprs.setdefault(Expr(op, dtype, args), len(self.exprs))

    def value(self, index: int, dims: Dims) -> int:
        if (index, dims) not in self.values:
            self.values[index, dims] = self._compute(index, dims)
        return self.values[index, dims]

    def _load(self, index: int, dims: Dims, dtype: str) -> int:
        return self.emit("load", dtype, self.loads.setdefault((index, dims), len(self.loads)))

    def _compute(self, index: int, dims: Dims) -> int:
        planner = self.planner
        node = planner.graph.nodes[index]
        if node.primitive is SCALAR:
            passed_as = "float64" if KIND[node.dtype] == "f" else "int64"
            return self.emit("astype", node.dtype, self._load(index, dims, passed_as))
        if index in planner.materialised and (index not in self.inline or not planner.fusable[index]):
            return self._load(index, dims, node.dtype)
        consumed = self._consumed(index, dims) if planner.fusable[index] else None
        if consumed is None:
            self.cuts.add(index)
            return self._load(index, dims, node.dtype)
        self.inlined.add(index)
        each_dims = _operand_dims(planner.graph, planner.shapes, index, dims, consumed)
        name = node.primitive.name
        if name == "full_like":
            return self.value(node.args[1], ())
        args = [self.value(*pair) for pair in zip(node.args, each_dims, strict=True)]
        if node.primitive.kind == "elementwise":
            return self.emit(op_name(name, node.params), node.dtype, *args)
        if node.primitive in PRODUCTS:
            name, args = "sum", [self.emit("multiply", node.dtype, *args)]
        if not _loops(consumed):
            return args[0]
        if node.dtype == "bool":
            reduction = "max" if name in ("any", "max") else "min"
            reduced = self.emit(reduction, "uint8", self.emit("astype", "uint8", *args))
            return self.emit("astype", "bool", reduced)
        return self.emit(name, node.dtype, *args)

    def _consumed(self, index: int, dims: Dims) -> Dims | None:
        """Return the loops for a node's reduced axes, or None if the node cannot be fused here."""
        planner = self.planner
        node = planner.graph.nodes[index]
        if node.primitive.kind != "reduction" and node.primitive not in PRODUCTS:
            if self.product is not None:
                # The kernel computes each operand about once, but any work on a bias again for each tile.
                size, beside = math.prod(planner.shapes[index]), not set(dims) & set(self.reduced)
                repeated = beside and 1 < size <= math.prod(planner.shapes[self.product]) // 8
                work = node.primitive.kind == "elementwise" and node.primitive is not ASTYPE
                return None if repeated and work and index not in self.inline else ()
            # A costly value that is broadcast is cheaper to compute once, ahead of the loops.
            repeated = math.prod(planner.shapes[index]) * 8 <= math.prod(self.sizes)
            loops, large = _loops(dims), math.prod(self.sizes) >= _LARGE_PRODUCT
            cost = (planner.chain_costs if large and loops else planner.costs)[index]
            costly = cost >= COSTLY and not planner.after_reduction[index]
            # So is any work on the vector of a large matrix-vector product, which each row would do again.
            vector = node.primitive.kind == "elementwise" and loops and set(loops) <= set(self.reduced)
            return None if (costly or (vector and large)) and repeated and index not in self.inline else ()
        fits = index == self.product and not self.reduced and len(_loops(dims)) == len(self.sizes)
        if (self.product is not None or index in planner.gemms) and not fits:
            return None
        shape = _summed_shape(node, planner.shapes)
        extents = [size for size in shape if size != 1]
        if not extents:
            return _spread((), shape)
        others = tuple([dim for dim in range(len(self.sizes)) if dim not in dims])
        if not self.reduced and not others:
            others = tuple(range(len(self.sizes), len(self.sizes) + len(extents)))
            self.sizes += extents
        if [self.sizes[dim] for dim in others] != extents or self.reduced not in ((), others):
            return None
        self.reduced = others
        return _spread(others, shape)


def _fuse_pieces(pieces: Sequence[Kernel]) -> tuple[Kernel, ...]:
    """Fuse adjacent pieces of one shape horizontally, so that one launch writes them all."""
    kernels: list[Kernel] = []
    for piece in pieces:
        last = kernels[-1] if kernels else piece
        same_loops = last.sizes == piece.sizes and last.stores[0][1] == piece.stores[0][1]
        alike = same_loops and not last.reduced and not piece.reduced
        cost = sum(cost_of(expr.op, expr.dtype) for expr in last.exprs + piece.exprs)
        if kernels and alike and len(last.stores) < 4 and cost <= MAX_COST // 2:
            kernels[-1] = fuse_horizontally(last, piece)
        else:
            kernels.append(piece)
    return tuple(kernels)


def _loops(dims: Dims) -> list[int]:
    return [dim for dim in dims if dim is not None]


def _transposes(kernel: Kernel) -> bool:
    """Whether a kernel's arrays disagree on the order of its loops, as square ones can."""
    orders = [_loops(dims) for _, dims in kernel.loads] + [_loops(dims) for _, dims, _ in kernel.stores]
    pairs = {pair for order in orders for pair in itertools.combinations(order, 2)}
    return any(pair[::-1] in pairs for pair in pairs)


def _spread(loops: Sequence[int], shape: Shape) -> Dims:
    """Assign loops, in order, to the axes of ``shape`` that are longer than 1."""
    remaining = iter(loops)
    return tuple([None if size == 1 else next(remaining) for size in shape])


class _Planner:
    def __init__(
        self,
        graph: Graph,
        shapes: Sequence[Shape],
        emits: Callable[[Node, list[str]], bool],
        max_cost: int,
        gemms: Gemms,
    ) -> None:
        self.graph, self.shapes, self.max_cost = graph, shapes, max_cost
        self.costs = [cost_of(node.primitive.name, node.dtype) for node in graph.nodes]
        self.emittable = [emits(node, [graph.nodes[arg].dtype for arg in node.args]) for node in graph.nodes]
        self.fusable = [
            emittable
            and (node.primitive.kind != "other" or is_thin(node, shapes))
            and node.primitive.indexing is not None
            and all(0 not in shapes[each] for each in (index, *node.args))
            for index, (node, emittable) in enumerate(zip(graph.nodes, self.emittable, strict=True))
        ]
        #: The nodes whose values are arrays in memory.
        self.materialised = {
            *graph.outputs,
            *(i for i, node in enumerate(graph.nodes) if node.primitive is INPUT),
        }
        self.uses = Counter([*graph.outputs, *(arg for node in graph.nodes for arg in node.args)])
        self.factors = {arg for node in graph.nodes if node.primitive in PRODUCTS for arg in node.args}
        self.after_reduction: list[bool] = []
        #: The cost of each elementwise node with all that would be fused into it.
        self.chain_costs: list[int] = []
        self._limit_costs()
        #: The products that become kernels, and the same by each node that may be such a kernel's result.
        self.gemms: set[int] = set()
        self.products: dict[int, int] = {}
        if gemms != "none" and self.factors:
            self._choose_gemms(gemms)

    def _choose_gemms(self, which: Gemms) -> None:
        """Materialise the end of each GEMM's epilogue, and each operand that is no prologue."""
        graph, shapes, nodes = self.graph, self.shapes, self.graph.nodes
        found = [index for index in range(len(nodes)) if is_gemm(graph, shapes, index)]
        stored = self.materialised | {index for index, fusable in enumerate(self.fusable) if not fusable}
        prologues = {
            arg for index in found for arg in nodes[index].args if is_prologue(graph, shapes, arg, stored)
        }
        needed = [i for i in found if nodes[i].primitive is CONTRACT or prologues.intersection(nodes[i].args)]
        # BLAS is as good at a matrix times a vector.
        found = [i for i in found if i in needed or which == "all" or min(extents(nodes[i], shapes)) > 1]
        ends = epilogue_ends(graph, shapes, found, self.fusable, self.materialised)
        fused = which == "fused" and any(index != end for index, end in ends.items())
        for index in found if fused or which == "all" else needed:
            self.gemms.add(index)
            self.fusable[index] = True
            self.products |= {index: index, ends[index]: index}
            operands = [under_views(graph, arg) for arg in nodes[index].args if arg not in prologues]
            self.materialised.update([ends[index], *operands])

    def _limit_costs(self) -> None:
        """Materialise a node wherever a fusion would exceed the cost limit."""
        fusions: list[dict[int, int]] = []
        depths: list[int] = []
        for index, node in enumerate(self.graph.nodes):
            fusable = self.fusable[index]
            after = node.primitive.kind == "reduction" or any(self.after_reduction[arg] for arg in node.args)
            self.after_reduction.append(fusable and after)
            fusion = {index: 1 if node.primitive.kind == "leaf" else _TEMPORARY_COST}
            while fusable:
                fusion = {index: self.costs[index]}
                for arg in node.args:
                    fusion.update(fusions[arg])
                depth = 1 + max([depths[arg] for arg in node.args], default=0)
                if sum(fusion.values()) <= self.max_cost and depth <= _MAX_DEPTH:
                    break
                longest = max(
                    node.args,
                    key=lambda arg: depths[arg] if depth > _MAX_DEPTH else sum(fusions[arg].values()),
                )
                self.materialised.add(longest)
                fusions[longest], depths[longest] = {longest: _TEMPORARY_COST}, 0
            fusions.append(fusion)
            inside = [
                cost for each, cost in fusion.items() if self.fusable[each] and each not in self.materialised
            ]
            self.chain_costs.append(sum(inside) if node.primitive.kind == "elementwise" else 0)
            depths.append(depth if fusable else 0)

    def _nest(self, roots: Sequence[int], inline: Collection[int]) -> _Nest | None:
        nest = _Nest(self, inline)
        return nest if all(nest.store(root) for root in roots) else None

    def _nests(self, index: int) -> list[_Nest]:
        """Return the kernels that produce a materialised node, or none if it is a library call."""
        node = self.graph.nodes[index]
        if self.fusable[index] and (node.primitive.kind != "view" or self._only_view(index)):
            roots, inline = [index], [index]
        elif node.primitive is CONCAT and self._can_fuse_concat(index):
            roots, inline = [piece for piece, _ in self._pieces(index)], []
        else:
            return []
        return [nest for root in roots if (nest := self._nest([root], inline))]

    def _pieces(self, index: int) -> list[tuple[int, Shape]]:
        """Return the operands of a concatenation, with nested ones flattened, and their offsets."""
        node, start, found = self.graph.nodes[index], 0, []
        (axis,) = node.params
        for arg in node.args:
            nested = (
                self.graph.nodes[arg].primitive is CONCAT
                and self.uses[arg] == 1
                and self._can_fuse_concat(arg, 3)
            )
            nested = nested and self.graph.nodes[arg].params > node.params  # which bounds the depth
            for piece, offset in self._pieces(arg) if nested else [(arg, (0,) * len(self.shapes[arg]))]:
                found.append((piece, resized(offset, axis, offset[axis] + start)))
            start += self.shapes[arg][axis]
        return found

    def _only_view(self, index: int) -> bool:
        """Whether a view only permutes an unmaterialised value, so that a kernel can produce it."""
        node = self.graph.nodes[index]
        (base,) = node.args
        if index in self.factors:  # A product reads its operands in any layout.
            return False
        computed = self.fusable[base] and self.graph.nodes[base].primitive.kind != "view"
        return node.primitive is ARRANGE and computed and base not in self.materialised

    def _can_fuse_concat(self, index: int, pieces: int = 2) -> bool:
        args = self.graph.nodes[index].args
        few = len(args) <= max(pieces, min(_MAX_PIECES, math.prod(self.shapes[index]) // _MIN_PIECE))
        return few and self.emittable[index] and all(0 not in self.shapes[arg] for arg in args)

    def _assign_buffers(self) -> dict[int, list[_Nest]]:
        """Choose the nodes to materialise, working back from the outputs, and return their kernels."""
        made: dict[int, list[_Nest]] = {}
        while True:
            for index in reversed(range(len(self.graph.nodes))):
                if index in self.materialised and index not in made and self.graph.nodes[index].args:
                    made[index] = nests = self._nests(index)
                    cuts = {cut for nest in nests for cut in nest.cuts}
                    needs = cuts if nests else self.graph.nodes[index].args
                    self.materialised.update(i for i in needs if self.graph.nodes[i].primitive is not SCALAR)
            stale = [
                i for i, nests in made.items() if any(n.inlined & self.materialised - {i} for n in nests)
            ]
            if not stale:
                return made
            for index in stale:
                del made[index]

    def _merged(self, earlier: Kernel, nest: _Nest, pending: Collection[int]) -> Kernel | None:
        """Return one kernel that does the work of two, if they share data and fit the same loops."""
        roots = [nest.stores[0][0], *(node for node, _, _ in earlier.stores)]
        touched = {node for node, dims in earlier.loads if _loops(dims)} | set(roots[1:])
        # A product takes on only more of an epilogue.
        touched = set(roots[1:]) if earlier.is_product else touched
        if nest.product is not None or not any(node in touched for node, _ in nest.loads):
            return None
        for order in (roots, sorted(roots, key=lambda root: -math.prod(self.shapes[root]))):
            both = self._nest(order, roots)
            if (
                both is not None
                and both.cuts <= self.materialised
                and both.kernel().is_product == earlier.is_product
                and (not _transposes(both.kernel()) or _transposes(earlier) or _transposes(nest.kernel()))
                and not any(node in pending or node in roots for node, _ in both.loads)
                and sum(self.costs[index] for index in both.inlined) <= self.max_cost
            ):
                return both.kernel()
        return None

    def steps(self) -> list[Step]:
        steps: list[Step] = []
        for index, nests in sorted(self._assign_buffers().items()):
            if not nests:
                steps.append(LibraryCall(index))
            elif self.graph.nodes[index].primitive is CONCAT:
                offsets = tuple([offset for _, offset in self._pieces(index)])
                steps.append(Concat(index, _fuse_pieces([nest.kernel() for nest in nests]), offsets))
            else:
                pending: set[int] = set()
                for place in range(len(steps) - 1, max(len(steps) - 1 - _LOOK_BACK, -1), -1):
                    step = steps[place]
                    if isinstance(step, Kernel) and (both := self._merged(step, nests[0], pending)):
                        steps[place] = both
                        break
                    pending.update(results_of(step))
                else:
                    steps.append(nests[0].kernel())
        needed = {*self.graph.outputs, *(node for step in steps for node in self._reads(step))}
        # A value need not be materialised if all its consumers were fused into its kernel.
        return [
            step._replace(stores=tuple([each for each in step.stores if each[0] in needed]) or step.stores)
            if isinstance(step, Kernel)
            else step
            for step in steps
        ]

    def _reads(self, step: Step) -> list[int]:
        if isinstance(step, LibraryCall):
            return list(self.graph.nodes[step.node].args)
        return [
            node
            for kernel in (step.pieces if isinstance(step, Concat) else [step])
            for node, _ in kernel.loads
        ]


def plan(
    graph: Graph,
    shapes: Sequence[Shape],
    emits: Callable[[Node, list[str]], bool],
    max_cost: int = MAX_COST,
    gemms: Gemms = "none",
) -> list[Step]:
    """Partition a graph into kernels and library calls, in execution order.

    ``emits(node, operand_dtypes)`` says whether the target can generate code for a node.
    """
    return _Planner(graph, shapes, emits, max_cost, gemms).steps()


def results_of(step: Step) -> list[int]:
    """Return the nodes that a step materialises."""
    return [node for node, _, _ in step.stores] if isinstance(step, Kernel) else [step.node]
