"""Order statistics in tiles, so that NumPy's vectorised sorts run in the cache and on all the threads."""

import itertools
from typing import Any

from ...backends.numpy import BACKEND as NUMPY
from ...base.settings import Settings
from ...compiler.steps import LibraryCallStep, Scalars, new_array
from ...primitives.order import ORDER_STATISTICS
from .gather_scatter import CustomKernelStep

# About how many bytes a tile has, and the fewest bytes of neighbouring lines that it reads together.
_TILE_BYTES, _RUN_BYTES = 1 << 19, 64


class SelectionStep(CustomKernelStep):
    def compute(self, values: dict[int, Any], scalars: Scalars, settings: Settings) -> Any:
        (axis,), result = self.node.params, new_array(self.target, self.shape, self.node.dtype)
        x, ranks, into = map(self.backend.to_host, (*[values[node] for node in self.reads], result))
        lines, cuts = _TILE_BYTES // (x.shape[axis] * x.itemsize), [[slice(None)]] * x.ndim
        for each in sorted(range(x.ndim), key=lambda each: abs(x.strides[each])):
            if each != axis and x.shape[each] > 1:
                run = max(1, lines, _RUN_BYTES // max(abs(x.strides[each]), x.itemsize))
                cuts[each] = [slice(start, start + run) for start in range(0, x.shape[each], run)]
                lines //= x.shape[each]
        tiles = list(itertools.product(*cuts))

        def select(number: int, threaded: bool) -> None:
            own = tuple(
                [
                    cut if size > 1 else slice(None)
                    for cut, size in zip(tiles[number], ranks.shape, strict=True)
                ]
            )
            into[tiles[number]] = NUMPY.xp.order_statistics(x[tiles[number]], ranks[own], axis)

        settings.note(f"on numpy: {ORDER_STATISTICS}, in {len(tiles)} tile(s)")
        self.target.run_tiles(select, len(tiles), settings)
        return result


STEPS: dict[Any, type[LibraryCallStep]] = {ORDER_STATISTICS: SelectionStep}
