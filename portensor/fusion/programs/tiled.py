"""The steps that run a region in tiles."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from ...backends import Backend, Shape
from ...backends.gathering import resized
from ...backends.ordering import span
from ...tracing.graph import Graph
from ..regions import Region
from ..settings import Log, Settings
from .machine import Machine
from .steps import Scalars, Step, new_array


class _Tree:
    """Combines numbered partial results in pairs, the same pairs in whatever order they come."""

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
                part = self.backend.finish(self.backend.quietly(self.combine, left, right))
            number, count = number // 2, -(-count // 2)
        self.total = part


class TiledStep(Step):
    """A region, with a program for each size of tile."""

    writes_into = False

    def __init__(
        self,
        machine: Machine,
        graph: Graph,
        shapes: Sequence[Shape],
        index: int,
        plan: Callable[..., Any],
    ) -> None:
        self.machine, self.results = machine, [index]
        self.reads = graph.nodes[index].args
        self.region: Region = graph.nodes[index].params[0]
        region = self.region
        self.dtypes = [region.graph.nodes[output].dtype for output in region.graph.outputs]
        self.starts = range(0, region.extent, region.step)
        self.programs = {}
        for size in (region.step, region.extent - self.starts[-1]):
            pairs = zip(self.reads, region.axes, strict=True)
            inputs = [shapes[i] if axis is None else resized(shapes[i], axis, size) for i, axis in pairs]
            self.programs[size] = plan(machine.for_tiles, region.graph, tuple(inputs))

    def run(self, values: dict[int, Any], scalars: Scalars, settings: Settings, into: Any = None) -> None:
        machine, region, count = self.machine, self.region, len(self.starts)
        arrays = [machine.seen_by_tiles(values[node]) for node in self.reads]
        results = [
            new_array(machine, result.shape, dtype)
            for result, dtype in zip(region.results, self.dtypes, strict=True)
        ]
        targets = list(map(machine.seen_by_tiles, results))
        trees = [
            result.combiner and _Tree(machine.for_tiles.backend, result.combiner, count)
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
            for part, target, tree, result in zip(parts, targets, trees, region.results, strict=True):
                if tree:
                    tree.add(number, part)
                else:
                    target[span(result.axis or 0, start, stop)] = part

        machine.share_out(run_tile, count, settings)
        for target, tree in zip(targets, trees, strict=True):
            if tree:
                target[...] = tree.total
        if log is not None:
            made = ", ".join(
                f"{x}{list(result.shape)}" for x, result in zip(self.dtypes, region.results, strict=True)
            )
            for line in (
                f"kernel: in tiles -> {made}",
                f"  pass in {count} tile(s), each of:",
                *[f"    {x}" for x in log],
            ):
                settings.note(line)
        values[self.results[0]] = results


class ResultStep(Step):
    """Takes one result of a region."""

    writes_into = False

    def __init__(self, graph: Graph, index: int) -> None:
        self.reads, self.results, self.position = (
            graph.nodes[index].args,
            [index],
            graph.nodes[index].params[0],
        )

    def run(self, values: dict[int, Any], scalars: Scalars, settings: Settings, into: Any = None) -> None:
        results = values[self.reads[0]]
        values[self.results[0]], results[self.position] = results[self.position], None
