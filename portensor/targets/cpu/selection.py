"""Order statistics in tiles, so that NumPy's vectorised sorts run in the cache and on all the threads."""

import itertools
from functools import lru_cache
from typing import Any

from ...backends import Shape
from ...backends.numpy import BACKEND as NUMPY
from ...base.settings import Settings
from ...compiler.steps import LibraryCallStep, Scalars, new_array
from ...primitives.order import ORDER_STATISTICS
from .gather_scatter import CustomKernelStep

# About how many bytes a tile has, and the fewest bytes of neighbouring lines that it reads together.
_TILE_BYTES, _RUN_BYTES = 1 << 19, 64


@lru_cache(maxsize=64)
def _tiles(shape: Shape, strides: Shape, item: int, ranks: Shape, axis: int) -> list[tuple[Any, Any]]:
    """Return the key of each tile, and that of its ranks."""
    lines, cuts = _TILE_BYTES // (shape[axis] * item), [[slice(None)]] * len(shape)
    for each in sorted(range(len(shape)), key=lambda each: abs(strides[each])):
        if each != axis and shape[each] > 1:
            run = max(1, lines, _RUN_BYTES // max(abs(strides[each]), item))
            cuts[each] = [slice(start, start + run) for start in range(0, shape[each], run)]
            lines //= shape[each]
    return [
        (tile, tuple([cut if size > 1 else slice(None) for cut, size in zip(tile, ranks, strict=True)]))
        for tile in itertools.product(*cuts)
    ]


class SelectionStep(CustomKernelStep):
    def compute(self, values: dict[int, Any], scalars: Scalars, settings: Settings) -> Any:
        (axis,), result = self.node.params, new_array(self.target, self.shape, self.node.dtype)
        x, ranks, into = map(self.backend.to_host, (*[values[node] for node in self.reads], result))
        tiles = _tiles(x.shape, x.strides, x.itemsize, ranks.shape, axis)

        def select(number: int, threaded: bool) -> None:
            tile, own = tiles[number]
            into[tile] = NUMPY.xp.order_statistics(x[tile], ranks[own], axis)

        settings.note(f"on numpy: {ORDER_STATISTICS}, in {len(tiles)} tile(s)")
        self.target.run_tiles(select, len(tiles), settings)
        return result


STEPS: dict[Any, type[LibraryCallStep]] = {ORDER_STATISTICS: SelectionStep}
