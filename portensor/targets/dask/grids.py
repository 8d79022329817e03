"""Chooses the chunks of results."""

import itertools
import math
from collections.abc import Collection, Sequence

from ...compiler.kernel import Dims

Chunks = tuple[tuple[int, ...], ...]

# Matrix products are slow on fewer rows than this, so the columns are cut first.
_LEAST_ROWS = 64


def _irregularity(sizes: tuple[int, ...]) -> tuple[int, int]:
    """Zarr wants chunks of one size, but for a shorter last one."""
    return len({*sizes[:-1], max(sizes)}), len(sizes)


def common_refinement(choices: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    """Return the coarsest chunks along one axis that every operand's chunks can be cut into.

    Of chunks that are alike in size and number, as those of shifted slices are, only the most regular count.
    Cutting at all their boundaries would multiply the chunks at each step of a stencil.
    """
    several = [sizes for sizes in choices if len(sizes) > 1] or choices
    if all(sizes == several[0] for sizes in several):
        return several[0]
    kept: list[tuple[int, ...]] = []
    for sizes in sorted(several, key=_irregularity):
        if not any(
            abs(len(sizes) - len(each)) <= 2 and 2 / 3 <= max(sizes) / max(each) <= 3 / 2 for each in kept
        ):
            kept.append(sizes)
    ends = sorted({end for sizes in kept for end in itertools.accumulate(sizes)})
    return tuple(end - start for start, end in itertools.pairwise([0, *ends]))


def largest_block(chunks: Chunks) -> int:
    """Return how many elements the largest chunk has."""
    return math.prod(map(max, chunks))


def too_large(chunks: Chunks, elements: int) -> bool:
    """Whether some chunk has more than 1.5 times ``elements`` elements."""
    return 2 * largest_block(chunks) > 3 * elements


def within(chunks: Chunks, elements: int, axes: Collection[int]) -> Chunks:
    """Cut some axes further until no chunk has many more than ``elements``. Rows stay whole if they can."""
    if not too_large(chunks, elements):
        return chunks
    result = list(chunks)
    for least in (_LEAST_ROWS, 1):
        for axis in sorted(axes):
            longest = max(result[axis])
            wanted = max(
                least if axis == len(chunks) - 2 else 1, elements * longest // largest_block(tuple(result))
            )
            if 2 * longest > 3 * wanted:
                counts = [(size, -(-size // wanted)) for size in result[axis]]
                result[axis] = tuple(
                    [(size + part) // count for size, count in counts for part in range(count)]
                )
    return tuple(result)


def numbered(grid: Chunks) -> tuple[Dims, Chunks]:
    """Number the axes that have several chunks. Return each axis's number, and the chunks of each number."""
    numbers = itertools.count()
    dims = tuple([next(numbers) if len(sizes) > 1 else None for sizes in grid])
    return dims, tuple([sizes for sizes in grid if len(sizes) > 1])
