"""A loop nest: a kernel together with the strides of the arrays that it reads and writes."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ..backends import Shape
from ..base.dtypes import BITS
from .kernel import REDUCTIONS, Expr, extract, find_varying


class Access(NamedTuple):
    """An array as a nest reads or writes it."""

    #: Its index among the arrays of a call, or -1 for a scalar, which is read from the arguments.
    array: int
    item: int
    #: Bytes per step of each loop.
    strides: Shape
    offset: int = 0

    def volume(self, sizes: Shape) -> int:
        """Return how many distinct elements it has."""
        return math.prod([size for size, stride in zip(sizes, self.strides, strict=True) if stride])


class Nest(NamedTuple):
    """Loops, the expressions inside them, and the memory that they touch."""

    sizes: Shape
    reduced: tuple[int, ...]
    exprs: tuple[Expr, ...]
    loads: tuple[Access, ...]
    stores: tuple[Access, ...]
    #: The expression of each store.
    results: tuple[int, ...]

    def varies(self, access: Access) -> bool:
        """Whether an access varies along the reduced loops."""
        return any(access.strides[dim] for dim in self.reduced)

    def part(self, results: Sequence[int], stores: Sequence[Access], known: dict[int, Access]) -> "Nest":
        """Return a nest over the same loops for some expressions, reading the ``known`` ones from memory."""
        sources = [*self.loads, *known.values()]
        replaced = {index: place for place, index in enumerate(known, len(self.loads))}
        exprs, loads, roots = extract(self.exprs, results, replaced)
        reduced = self.reduced if any(expr.op in REDUCTIONS for expr in exprs) else ()
        return Nest(self.sizes, reduced, exprs, tuple(sources[i] for i in loads), tuple(stores), tuple(roots))

    def coalesced(self) -> "Nest":
        """Drop loops of size 1, and merge loops that are contiguous with each other in every access."""
        accesses = [*self.loads, *self.stores]
        sizes = {dim: size for dim, size in enumerate(self.sizes) if size != 1}
        for inner in list(sizes):
            while inner in sizes:
                for outer in sizes:
                    if (
                        outer != inner
                        and (outer in self.reduced) == (inner in self.reduced)
                        and all(x.strides[outer] == x.strides[inner] * sizes[inner] for x in accesses)
                    ):
                        sizes[inner] *= sizes.pop(outer)
                        break
                else:
                    break
        # Keep one loop of size 1 if there would be no loop at all, or none to reduce over.
        reduced = [place for place, dim in enumerate(sizes) if dim in self.reduced]
        spare = not sizes or (self.reduced and not reduced)
        if spare and self.reduced:
            reduced = [len(sizes)]
        extra_size, extra_stride = ([1], [0]) if spare else ([], [])
        accesses = [x._replace(strides=(*[x.strides[dim] for dim in sizes], *extra_stride)) for x in accesses]
        loads, stores = tuple(accesses[: len(self.loads)]), tuple(accesses[len(self.loads) :])
        return Nest((*sizes.values(), *extra_size), tuple(reduced), self.exprs, loads, stores, self.results)

    def unrolled(self) -> "Nest":
        """Unroll the reduced loops, with a separate access for each iteration."""
        varying = find_varying(self.exprs, [self.varies(x) for x in self.loads])
        taps = list(itertools.product(*[range(self.sizes[dim]) for dim in self.reduced]))
        exprs: dict[Expr, int] = {}
        loads: dict[Access, int] = {}

        def emit(op: str, dtype: str, *args: int) -> int:
            return exprs.setdefault(Expr(op, dtype, args), len(exprs))

        def at(x: Access, tap: Shape) -> Access:
            return x._replace(
                offset=x.offset + sum(x.strides[dim] * i for dim, i in zip(self.reduced, tap, strict=True))
            )

        @functools.cache
        def value(index: int, tap: Shape) -> int:
            op, dtype, args = self.exprs[index]
            if not varying[index] and tap != taps[0]:
                return value(index, taps[0])
            if op == "load":
                return emit(op, dtype, loads.setdefault(at(self.loads[args[0]], tap), len(loads)))
            if op not in REDUCTIONS:
                return emit(op, dtype, *[value(arg, tap) for arg in args])
            total = value(args[0], taps[0])
            for each in taps[1:]:
                total = emit(REDUCTIONS[op], dtype, value(args[0], each), total)
            return total

        stores = {
            at(x, tap): value(index, tap)
            for x, index in zip(self.stores, self.results, strict=True)
            for tap in (taps if self.varies(x) else taps[:1])
        }
        sizes = tuple([1 if dim in self.reduced else size for dim, size in enumerate(self.sizes)])
        return Nest(sizes, (), tuple(exprs), tuple(loads), tuple(stores), tuple(stores.values())).coalesced()

    def order(self) -> list[int]:
        """Return the loops in order of decreasing stride."""
        return sorted(range(len(self.sizes)), key=lambda dim: -max(abs(x.strides[dim]) for x in self.loads))


def dense_strides(sizes: Sequence[int], order: Sequence[int], dtype: str) -> Shape:
    """Return the strides of a dense array whose axes lie in ``order``, slowest first. Others get 0."""
    strides, step = [0] * len(sizes), BITS[dtype] // 8
    for dim in reversed(order):
        strides[dim] = step
        step *= sizes[dim]
    return tuple(strides)
