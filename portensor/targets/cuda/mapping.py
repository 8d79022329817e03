"""Chooses how a nest is mapped to a GPU's threads.

A *row* is one iteration of the kept loops, and a *term* one iteration of the reduced loops. A team of threads
takes a row. Each thread keeps its few terms in registers through every stage, so memory is read once. A
reduction that is too long for one team is done in parts.
"""

import math
from typing import NamedTuple

from ...base.dtypes import BITS
from ...compiler.kernel import find_varying, levels
from ...compiler.llvm.costs import cost_of
from ...compiler.loop_nest import Access, Nest

WARP, THREADS, _LARGEST_TEAM = 32, 256, 512
#: The widest access to memory.
VECTOR_BYTES = 16
# About how many words one thread of an elementwise kernel moves at most.
_LOADS = 32


class Mapping(NamedTuple):
    """A nest's threads. Within a block, they count through ``columns``, then the team, then further rows."""

    #: The loops of the rows and of the terms, each from the one with the shortest steps in memory.
    kept: tuple[int, ...]
    reduced: tuple[int, ...]
    #: The loop along which each thread takes ``width`` neighbouring elements at once.
    lanes: int
    width: int
    columns: int
    team: int
    #: How many such vectors a thread takes: of one row if there are reductions, or else of several.
    spots: int
    partial: bool

    @property
    def reduced_dim(self) -> int | None:
        return self.reduced[0] if self.reduced else None

    @property
    def reduced_block(self) -> int:
        return self.team * self.spots * (self.width if self.lanes in self.reduced else 1)

    @property
    def threads(self) -> int:
        return max(THREADS, self.team)


def _power_above(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _by_memory(nest: Nest, arrays: list[Access]) -> list[int]:
    """Order the loops from the innermost, which is the one that the most bytes lie along."""
    weights = [0] * len(nest.sizes)
    for x in arrays:
        if moving := [dim for dim, stride in enumerate(x.strides) if stride]:
            weights[min(moving, key=lambda dim: abs(x.strides[dim]))] += x.item * x.volume(nest.sizes)
    largest = max(arrays, key=lambda x: x.volume(nest.sizes))
    order = sorted(range(len(weights)), key=lambda dim: abs(largest.strides[dim]) or math.inf)
    inner = max(order, key=weights.__getitem__)
    return [inner, *[dim for dim in order if dim != inner]]


def _elements(nest: Nest) -> int:
    """Return how many elements of a row one thread has the registers for."""
    varying = find_varying(nest.exprs, [nest.varies(x) for x in nest.loads])
    exprs = [expr for expr, varies in zip(nest.exprs, varying, strict=True) if varies]
    cost = sum(4 if expr.op == "load" else cost_of(expr.op, expr.dtype) for expr in exprs)
    streaming = max(levels(nest.exprs)) == 1 and not any(map(nest.varies, nest.stores))
    elements = 32 if streaming and cost <= 12 else 16 if cost <= 48 else 8
    return elements // 2 if any(BITS[expr.dtype] == 64 for expr in exprs) else elements


def choose_mapping(nest: Nest, partial: bool = False) -> Mapping:
    """Map a nest. With ``partial``, or if it is too long, only part of one loop is reduced."""
    sizes, arrays = nest.sizes, [x for x in (*nest.loads, *nest.stores) if x.array >= 0]
    order = _by_memory(nest, arrays or list(nest.loads))
    lanes = order[0]
    width = min(8, VECTOR_BYTES // max([x.item for x in arrays if x.strides[lanes]], default=VECTOR_BYTES))
    width = math.gcd(width, sizes[lanes])
    if not nest.reduced:
        light = sum(cost_of(expr.op, expr.dtype) for expr in nest.exprs) <= 64
        # Each load of each element takes registers, and a stencil has dozens.
        elements = min(
            8 if light else 4, _power_above(-(-_LOADS // sum(max(x.item, 4) // 4 for x in arrays)))
        )
        width = min(width, elements)
        return Mapping(tuple(order), (), lanes, width, 1, 1, elements // width, False)

    elements = _elements(nest)
    width = min(width, elements)

    def reducing(reduced: list[int], partial: bool) -> Mapping:
        along = lanes in reduced
        terms = math.prod([sizes[dim] for dim in reduced]) // (width if along else 1)
        columns = 1 if along else min(WARP // 2, _power_above(sizes[lanes] // width))
        largest = _LARGEST_TEAM if along and not partial else THREADS // columns
        team = min(largest, _power_above(-(-terms * width // elements)))
        spots = min(elements // width, -(-terms // team))
        kept = tuple([dim for dim in order if dim not in reduced])
        return Mapping(
            kept, tuple(reduced), lanes, width, columns, team, spots, partial or team * spots < terms
        )

    reduced = [dim for dim in order if dim in nest.reduced]
    if not (whole := reducing(reduced, partial)).partial:
        return whole
    return reducing([max(reduced, key=lambda dim: min(sizes[dim], WARP))], True)
