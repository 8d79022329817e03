"""The steps that run a region in tiles."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from ..backends import Backend, Shape
from ..base.settings import Log, Settings
from ..base.shapes import resized
from ..base.slicing import span
from ..ir.graph import Graph
from .steps import Scalars, Step, new_array
from .target import Target
from .tiling import Region


class _Tree:
    """A tree reduction of numbered partial results. The order in which they arrive does not affect it."""

    def __init__(self, backend: Backend, combiner: str, count: int) -> None:
        self.backend, self.combine, self.count = backend, backend.function(combiner), count
        self.waiting: dict[tuple[int, int], Any] = {}
        self.lock = threading.Lock()
        self.total: Any = None

    def add(self, number: int, part: Any) -> None:
        count = self.count
        while count > 1:
            if number ^ 1 < count:
                with self.lock:
                    if (other := self.waiting.pop((count, number ^ 1), None)) is None:
                        self.waiting[count, number] = part
                        return
                left, right = (other, part) if number & 1 else (part, other)
                part = self.backend.finish(self.backend.without_warnings(self.combine, left, right))
            number, count = number // 2, -(-count // 2)
        self.total = part


class TiledStep(Step):
    """Runs a tiled region, with one program for each size of tile."""

    writes_into = False

    def __init__(
        self,
        target: Target,
        graph: Graph,
        shapes: Sequence[Shape],
        index: int,
        plan: Callable[..., Any],
    ) -> None:
        self.target, self.results = target, [index]
        self.reads = graph.nodes[index].args
        self.region: Region = graph.nodes[index].params[0]
        region = self.region
        self.dtypes = [region.graph.nodes[output].dtype for output in region.graph.outputs]
        self.starts = range(0, region.extent, region.step)
        self.programs = {}
        for size in (region.step, region.extent - self.starts[-1]):
            pairs = zip(self.reads, region.axes, strict=True)
            inputs = [shapes[i] if axis is None else resized(shapes[i], axis, size) for i, axis in pairs]
            self.programs[size] = plan(target.tile_target, region.graph, tuple(inputs))

    def run(self, values: dict[int, Any], scalars: Scalars, settings: Settings, into: Any = None) -> None:
        target, region, count = self.target, self.region, len(self.starts)
        arrays = [target.tile_view(values[node]) for node in self.reads]
        results = [
            new_array(target, result.shape, dtype)
            for result, dtype in zip(region.results, self.dtypes, strict=True)
        ]
        dests = list(map(target.tile_view, results))
        trees = [
            result.combiner and _Tree(target.tile_target.backend, result.combiner, count)
            for result in region.results
        ]
        log = None if settings.log is None else Log()

        def run_tile(number: int, threaded: bool) -> None:
            start = self.starts[number]
            stop = min(start + region.step, region.extent)
            pairs = zip(arrays, region.axes, strict=True)
            inputs = [x if axis is None else x[span(axis, start, stop)] for x, axis in pairs]
            inside = Settings(settings.fuse, threaded, None if number else log)
            parts = self.programs[stop - start].run(inputs, scalars, inside)
            for part, dest, tree, result in zip(parts, dests, trees, region.results, strict=True):
                if tree:
                    tree.add(number, part)
                else:
                    dest[span(result.axis or 0, start, stop)] = part

        target.run_tiles(run_tile, count, settings)
        for dest, tree in zip(dests, trees, strict=True):
            if tree:
                dest[...] = tree.total
        if log is not None:
            made = ", ".join(
                f"{x}{list(result.shape)}" for x, result in zip(self.dtypes, region.results, strict=True)
            )
            settings.note(f"kernel: in tiles -> {made}")
            settings.note(f"  pass in {count} tile(s), each of:")
            for line in log:
                settings.note(f"    {line}")
        values[self.results[0]] = results


class ResultStep(Step):
    """Takes one result of a region."""

    writes_into = False

    def __init__(self, graph: Graph, index: int) -> None:
        node = graph.nodes[index]
        self.reads, self.results, self.position = node.args, [index], node.params[0]

    def run(self, values: dict[int, Any], scalars: Scalars, settings: Settings, into: Any = None) -> None:
        results = values[self.reads[0]]
        values[self.results[0]], results[self.position] = results[self.position], None
