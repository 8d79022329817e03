"""Cache blocking of a nest. It depends on sizes and strides alone, so results are reproducible."""

import itertools
import math
from typing import NamedTuple

from ...compiler.kernel import levels
from ...compiler.loop_nest import Access, Nest
from .jit import VECTOR_BYTES

# Sizes are in elements. A block that is packed stays in the first-level cache if it can.
_BLOCK, _PACKED_BLOCK = 1 << 14, 1 << 11
# The longest reductions that one block holds whole, along lanes and along rows.
_LANE_REDUCTION, _ROW_REDUCTION = 1 << 17, 1 << 10
# Rows shorter than this may be flattened into one.
_SHORT = 64
_CACHE_LINE = 64
_VAST = 1 << 28


class Blocking(NamedTuple):
    """Which two loops make a block, and how much of each."""

    lanes: int
    rows: int | None
    lane_block: int
    row_block: int
    #: Whether a block's rows are laid end to end and computed as one.
    flat: bool
    #: The loop that is reduced, if any.
    reduced_dim: int | None
    #: Whether a block holds only part of each reduction.
    partial: bool

    @property
    def reduced_block(self) -> int:
        return self.lane_block if self.reduced_dim == self.lanes else self.row_block


def is_packed(nest: Nest, access: Access, lanes: int, rows: int | None, flat: bool) -> bool:
    """Whether an access has to go through scratch memory to be contiguous or constant along the lanes."""
    stride = access.strides[lanes]
    if nest.sizes[lanes] == 1:
        return False
    if flat and rows is not None and access.strides[rows] != stride * nest.sizes[lanes]:
        return True
    return stride not in (0, access.item)


def _cost(nest: Nest, stages: int, lanes: int, rows: int | None, flat: bool) -> float:
    """Estimate the cycles per element that are spent on anything but arithmetic."""
    sizes = nest.sizes
    width, height = sizes[lanes], 1 if rows is None else sizes[rows]
    cost = 200 / min(_BLOCK, width * height)
    if not flat:
        tail = 24 if nest.reduced or VECTOR_BYTES < 64 else 6  # AVX-512 has quick masked stores.
        per_row = 12 + tail * bool(width % 8) + 28 * stages * (lanes in nest.reduced)
        if nest.reduced == (rows,) and height >= _SHORT:  # Totals stay in registers all down a column.
            per_row = min(per_row, 4 * -(-width // 8))
        cost += per_row / width
    if len(nest.reduced) > 1:
        cost += 4 / (width if lanes in nest.reduced else height)
    elif rows in nest.reduced and height > _ROW_REDUCTION:
        cost += 0.03  # for the partial results
    total = math.prod(sizes)
    for access in (*nest.loads, *nest.stores):
        steps = {dim: abs(stride) for dim, stride in enumerate(access.strides) if stride}
        if not steps:
            continue
        share = access.volume(sizes) / total
        if is_packed(nest, access, lanes, rows, flat):
            once = steps.keys() <= {lanes, rows} and access.volume(sizes) <= _SHORT**2
            cost += 1 if rows in steps and not (once and flat) else max(share, 1 / min(height, 32))
        nearest = min(steps, key=steps.__getitem__)
        if nearest not in (lanes, rows):
            cost += share * min(4, sizes[nearest] / 4)  # other blocks fetch each cache line again
            cost += share * (
                steps.get(lanes, 0) > steps.get(-1 if rows is None else rows, math.inf)
            )  # a transposition by elements
        elif (other := rows if nearest == lanes else lanes) in steps:
            # Short runs that lie far apart defeat the prefetcher. Of two transpositions, the lesser wins.
            apart = steps[other or 0] > max(_CACHE_LINE, 2 * steps[nearest] * sizes[nearest])
            cost += share * (apart * min(2, 40 / sizes[nearest]) + (nearest != lanes) / 8)
    return cost


def even_block(size: int, limit: int, multiple: int = 1) -> int:
    """Return a block length near ``limit`` that leaves no small remainder."""
    if size <= limit:
        return size
    block = -(-size // -(-size // limit))
    return min(size, block + -block % multiple)


def choose_blocking(nest: Nest) -> Blocking:
    """Choose the blocks of a coalesced nest."""
    sizes, reduced = nest.sizes, nest.reduced
    stages = max(levels(nest.exprs))
    choices: list[tuple[int, int | None, bool]] = [
        (lanes, rows, flat)
        for lanes, rows in itertools.permutations(reversed(range(len(sizes))), 2)
        if not reduced or lanes in reduced or rows in reduced
        for flat in ((False, True) if not reduced and sizes[lanes] < _SHORT else (False,))
    ]
    lanes, rows, flat = min(
        choices, key=lambda choice: _cost(nest, stages, *choice), default=(0, None, False)
    )

    width, height = sizes[lanes], 1 if rows is None else sizes[rows]
    packed = [x for x in (*nest.loads, *nest.stores) if is_packed(nest, x, lanes, rows, flat)]
    # Such an operand lies along the rows, so a block must be tall enough to use its cache lines up.
    across = rows is not None and any(0 < abs(x.strides[rows]) < abs(x.strides[lanes]) for x in packed)
    budget = _PACKED_BLOCK if packed and (not across or height < 24) else _BLOCK
    # Prefer to reduce short rows down the columns, which avoids a horizontal reduction for each row.
    down = rows in reduced and width < 2 * _SHORT and height >= 16
    reduced_dim = None if not reduced else lanes if lanes in reduced and not down else rows
    partial = len(reduced) > 1 or (
        reduced_dim is not None
        and sizes[reduced_dim] > (_LANE_REDUCTION if reduced_dim == lanes else _ROW_REDUCTION)
    )

    least_height = min(height, 128 if across else 1)
    # Where partial results would take much memory, blocks are as long as can be summed accurately.
    vast = partial and math.prod(sizes) > _VAST
    if reduced_dim == lanes and (vast or not partial):
        lane_block = even_block(width, _LANE_REDUCTION, _CACHE_LINE)
        row_block = even_block(
            height, max(1, budget // width, min(least_height, _LANE_REDUCTION // width, 16))
        )
    elif reduced_dim is not None and reduced_dim == rows:
        if partial:
            lane_block = even_block(width, 128 if across else 2048, _CACHE_LINE)
            row_block = even_block(
                height, _ROW_REDUCTION if vast else 128 if across or width > 512 else 512, 8
            )
        else:
            lane_block = even_block(width, max(budget // height, 32 if across else 128), _CACHE_LINE // 2)
            row_block = height
    else:
        lane_block = width if flat else even_block(width, budget // least_height, _CACHE_LINE)
        row_block = even_block(height, max(1, budget // lane_block), 8 if flat or across else 1)
    return Blocking(lanes, rows, lane_block, row_block, flat, reduced_dim, partial)
