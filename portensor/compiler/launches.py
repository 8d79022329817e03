"""Lowers a kernel, given the strides of its arrays, to a list of launches."""

import itertools
import math
from collections.abc import Sequence

from ..backends import Shape
from ..base.dtypes import BITS
from ..base.shapes import resized
from .kernel import REDUCTIONS, WINDOW_LIMIT, Dims, Expr, Kernel, carried, find_varying, levels
from .llvm.costs import cost_of
from .loop_nest import Access, Nest, dense_strides
from .target import Launch, Target

# The most instructions in an unrolled window, which bounds the time to compile.
_MAX_UNROLLED = 400
# The longest window along one axis that is unrolled, and the same for any other reduction.
_SLIDING, _FEW_ROWS = 7, 4
# A contiguous run of up to this many elements is slow to reduce by itself.
_SHORT = 32


def _along_loops(kernel: Kernel, dims: Dims, strides: Shape) -> Shape:
    by_loop = dict(zip(dims, strides, strict=True))
    return tuple([by_loop.get(dim, 0) for dim in range(len(kernel.sizes))])


def _shape(kernel: Kernel, dims: Dims) -> Shape:
    return tuple([1 if dim is None else kernel.sizes[dim] for dim in dims])


def result_strides(kernel: Kernel, reads: Sequence[Shape], dims: Dims, dtype: str) -> Shape:
    """Lay a result out as its inputs are, if they agree, so that a transposed input needs no transposing."""
    axes = [axis for axis, dim in enumerate(dims) if dim is not None]
    # Small windows overlap in memory, so their strides are no guide to the layout of a result that has them.
    windowed = (
        len(kernel.reduced) > 1 and math.prod([kernel.sizes[dim] for dim in kernel.reduced]) <= WINDOW_LIMIT
    )
    windowed = windowed and (kernel.is_product or not set(dims).isdisjoint(kernel.reduced))
    orders = [
        sorted(axes, key=lambda axis: -abs(steps[dims[axis] or 0]))
        for steps in ([] if windowed else reads)
        if all(steps[dims[axis] or 0] for axis in axes)
    ]
    order = min(orders, default=axes)
    if order == axes:
        order = list(range(len(dims)))
    else:
        order = [axis for axis, dim in enumerate(dims) if dim is None] + order
    return dense_strides(_shape(kernel, dims), order, dtype)


def _slides(nest: Nest) -> bool:
    """Whether the one reduced loop is a window that another loop moves, and not a dense array's row."""
    (dim,) = nest.reduced
    for x in nest.loads:
        step, others = x.strides[dim], [each for d, each in enumerate(x.strides) if d != dim and each > 0]
        span = step * nest.sizes[dim]
        if step > 0 and any(each % step == 0 and each < span + (min(others) < step) for each in others):
            return True
    return False


def _largest(nest: Nest) -> Access:
    return max(nest.loads, key=lambda x: x.volume(nest.sizes))


def _cramps_blocks(nest: Nest) -> bool:
    """Whether the one reduced loop would take the place of a block's rows, and leave it only a few."""
    (dim,), x = nest.reduced, _largest(nest)
    return len(nest.sizes) > 2 and nest.sizes[dim] <= _FEW_ROWS and abs(x.strides[dim]) > x.item


def _worth_unrolling(nest: Nest) -> bool:
    """Whether the reductions run over a small window, which one block cannot reduce, or only slowly."""
    taps = math.prod([nest.sizes[dim] for dim in nest.reduced])
    cost = sum(
        1 if expr.op in REDUCTIONS else cost_of(expr.op, expr.dtype)
        for expr in nest.exprs
        if expr.op != "load"
    )
    small = 0 < len(nest.reduced) < len(nest.sizes) and taps <= WINDOW_LIMIT and taps * cost <= _MAX_UNROLLED
    return small and (len(nest.reduced) > 1 or (taps <= _SLIDING and _slides(nest)) or _cramps_blocks(nest))


def _interleaved(nest: Nest) -> list[int]:
    """Return the reduced loops that lie in memory inside a kept loop, itself inside a long reduced one.

    The channels of a group do so in a channels-last image. Until the long loop is reduced, it pays to treat
    them as kept, so that they merge with the loop around them.
    """
    strides = _largest(nest).strides
    loops = sorted([dim for dim, stride in enumerate(strides) if stride], key=lambda dim: abs(strides[dim]))
    inner = list(itertools.takewhile(nest.reduced.__contains__, loops))
    width = math.prod([nest.sizes[dim] for dim in inner])
    height = math.prod([nest.sizes[dim] for dim in nest.reduced]) // width
    return inner if width <= _SHORT <= height else []


class Schedule:
    """The launches of one kernel on arrays of one layout.

    A call's arrays are a workspace, then the kernel's array loads, then its stores.
    """

    def __init__(
        self,
        target: Target,
        kernel: Kernel,
        scalars: Sequence[int | None],
        reads: Sequence[Shape],
        writes: Sequence[Shape | None],
    ) -> None:
        """``scalars`` has the slot of each load that is a scalar. ``writes`` has None for new arrays."""
        self.target = target
        arrays = 1 + len(reads) + len(writes)
        dtypes = {expr.args[0]: expr.dtype for expr in kernel.exprs if expr.op == "load"}
        numbered = enumerate(reads, 1)
        loads = []
        for place, ((_, dims), slot) in enumerate(zip(kernel.loads, scalars, strict=True)):
            if slot is None:
                array, strides = next(numbered)
                loads.append(Access(array, BITS[dtypes[place]] // 8, _along_loops(kernel, dims, strides)))
            else:
                loads.append(Access(-1, 8, (0,) * len(kernel.sizes), 8 * (arrays + slot)))
        #: The shape, dtype and strides of each result.
        self.results: list[tuple[Shape, str, Shape]] = []
        stores = []
        for array, ((_, dims, index), given) in enumerate(
            zip(kernel.stores, writes, strict=True), 1 + len(reads)
        ):
            dtype = kernel.exprs[index].dtype
            strides = (
                result_strides(kernel, [x.strides for x in loads], dims, dtype) if given is None else given
            )
            self.results.append((_shape(kernel, dims), dtype, strides))
            stores.append(Access(array, BITS[dtype] // 8, _along_loops(kernel, dims, strides)))
        self.launches: list[Launch] = []
        #: Bytes of workspace, for partial results.
        self.memory = 0
        results = tuple([index for _, _, index in kernel.stores])
        nest = Nest(kernel.sizes, kernel.reduced, kernel.exprs, tuple(loads), tuple(stores), results)
        if not (kernel.is_product and self._add_product(nest.coalesced())):
            self._add(nest)

    def _add_product(self, nest: Nest) -> bool:
        """Add a GEMM, if that pays. If it shares out the terms, another launch sums and runs the epilogue."""
        target, openmp = self.target, self.target.backend.openmp
        if (whole := target.gemm(nest)) is None:
            return False
        if whole.shares == 1:
            self.launches.append(whole.lower(nest, openmp))
            return True
        totals = [index for index, expr in enumerate(nest.exprs) if expr.op in REDUCTIONS]
        kept = [dim for dim in range(len(nest.sizes)) if dim not in nest.reduced]
        sizes = tuple([1 if dim in nest.reduced else size for dim, size in enumerate(nest.sizes)])
        sizes = resized(sizes, nest.reduced[0], whole.shares)
        kept.sort(key=lambda dim: -abs(nest.stores[0].strides[dim]))
        partials = [self._temporary(sizes, [nest.reduced[0], *kept], nest.exprs[totals[0]].dtype)]
        self.launches.append(whole.lower(nest._replace(stores=(*partials,), results=(*totals,)), openmp))
        exprs, loads = _over_partials(nest, totals, partials)
        finishing = nest._replace(sizes=sizes, exprs=exprs, loads=loads)
        self._add(finishing.part([index + 1 for index in nest.results], nest.stores, {}))
        return True

    def _add(self, nest: Nest) -> None:
        nest = nest.coalesced()
        nest = nest.unrolled() if _worth_unrolling(nest) else nest
        layout = self.target.layout(nest)
        if layout.partial:
            self._split(nest)
        else:
            self.launches.append(self.target.lower(nest, layout))

    def _temporary(self, sizes: Shape, order: Sequence[int], dtype: str) -> Access:
        item = BITS[dtype] // 8
        access = Access(0, item, dense_strides(sizes, order, dtype), self.memory)
        self.memory += -(-math.prod([sizes[dim] for dim in order]) * item // 64) * 64
        return access

    def _split(self, nest: Nest) -> None:
        """Give each stage its own launches, because no block holds a whole reduction."""
        exprs = nest.exprs
        level, varying = levels(exprs), find_varying(exprs, [nest.varies(x) for x in nest.loads])
        order = nest.order()
        inner = _interleaved(nest)
        kept = [dim for dim in order if dim not in nest.reduced] + inner[::-1]
        stores = list(zip(nest.results, nest.stores, strict=True))
        needed = carried(exprs, varying, nest.results)
        known: dict[int, Access] = {}
        for stage in range(1, max(level) + 1):
            reductions = [
                index for index, expr in enumerate(exprs) if expr.op in REDUCTIONS and level[index] == stage
            ]
            sizes, partials = (
                self._reduce_around(nest, reductions, known, kept)
                if inner
                else self._reduce_partially(nest, reductions, known, order)
            )
            # Reduce the partial results, and compute the uniform values that depend on the totals.
            finishing, loads = _over_partials(nest, reductions, partials)
            shift = len(reductions)
            results = [
                (index, x) for index, x in stores if not nest.varies(x) and max(1, level[index]) == stage
            ]
            fresh = {i: self._temporary(sizes, kept, exprs[i].dtype) for i in needed if level[i] == stage}
            results += [
                (index, x)
                for index, x in fresh.items()
                if stage < max(level) or any(map(nest.varies, nest.stores))
            ]
            rest = nest._replace(sizes=sizes, exprs=finishing, loads=loads)
            earlier = {index + shift: access for index, access in known.items()}
            self._add(rest.part([index + shift for index, _ in results], [x for _, x in results], earlier))
            known |= fresh
        if remaining := [(index, x) for index, x in stores if nest.varies(x)]:
            self._add(nest.part([index for index, _ in remaining], [x for _, x in remaining], known))

    def _reduce_around(
        self, nest: Nest, reductions: Sequence[int], known: dict[int, Access], kept: Sequence[int]
    ) -> tuple[Shape, list[Access]]:
        """Do as `_reduce_partially` does, but by reducing all of each loop that is not ``kept``."""
        sizes = tuple([n if dim in kept else 1 for dim, n in enumerate(nest.sizes)])
        partials = [self._temporary(sizes, kept, nest.exprs[r].dtype) for r in reductions]
        outer = tuple([dim for dim in nest.reduced if dim not in kept])
        self._add(nest.part(reductions, partials, known)._replace(reduced=outer))
        return sizes, partials

    def _reduce_partially(
        self, nest: Nest, reductions: Sequence[int], known: dict[int, Access], order: Sequence[int]
    ) -> tuple[Shape, list[Access]]:
        """Add a launch that reduces each block. Return the loop sizes and accesses of the partial results."""
        part = nest.part(reductions, [], known)
        layout = self.target.layout(part, partial=True)
        block = layout.reduced_block
        sizes = tuple(
            [-(-n // block) if dim == layout.reduced_dim else n for dim, n in enumerate(nest.sizes)]
        )
        order = sorted(order, key=lambda dim: dim == layout.lanes)
        partials = [self._temporary(sizes, order, nest.exprs[r].dtype) for r in reductions]
        self.launches.append(self.target.lower(part._replace(stores=tuple(partials)), layout))
        return sizes, partials


def _over_partials(
    nest: Nest, reductions: Sequence[int], partials: Sequence[Access]
) -> tuple[tuple[Expr, ...], tuple[Access, ...]]:
    """Return a nest's expressions and loads, rewritten so that ``reductions`` read ``partials``."""
    exprs = [
        Expr("load", nest.exprs[r].dtype, (place,)) for place, r in enumerate(reductions, len(nest.loads))
    ]
    for index, expr in enumerate(nest.exprs):
        args = (
            (reductions.index(index),)
            if index in reductions
            else tuple([arg + len(reductions) for arg in expr.operands])
        )
        exprs.append(expr if expr.op == "load" else expr._replace(args=args))
    return tuple(exprs), (*nest.loads, *partials)
