"""Runs a region's tiles side by side, each with its kernels and BLAS on one thread."""

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...backends import MemoryBackend, Shape
from ...backends.gathering import resized
from ...backends.numpy import BACKEND as NUMPY
from ...backends.ordering import span
from ...tracing.graph import Graph
from ..blas import one_blas_thread
from ..regions import Region
from ..settings import Log, Settings
from .launch import parts_of
from .pool import thread_count
from .steps import Scalars, Step, new_array

_Part = ctypes.CFUNCTYPE(ctypes.c_int64)


def _on_threads(run: Callable[[int], None], count: int, threads: int) -> None:
    """Call a function with each number in ``range(count)``, on the kernels' own threads."""
    waiting = list(reversed(range(count)))
    errors: list[BaseException] = []

    def work() -> int:
        try:
            while not errors:
                try:
                    number = waiting.pop()
                except IndexError:
                    break
                run(number)
        except BaseException as error:  # It cannot pass through native code.
            errors.append(error)
        return 0

    part = _Part(work)
    with one_blas_thread(True):
        parts_of(ctypes.cast(part, ctypes.c_void_p).value or 0, threads, 1 << 24).run(b"", True)
        work()  # in case Ctrl-C kept the caller's part from starting
    if errors:
        raise errors[0]


class _Tree:
    """Combines numbered partial results in pairs, the same pairs in whatever order they come."""

    def __init__(self, combiner: str, count: int) -> None:
        self.combine, self.count = getattr(np, combiner), count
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
                part = np.asarray(NUMPY.quietly(self.combine, left, right))
            number, count = number // 2, -(-count // 2)
        self.total = part


class TiledStep(Step):
    """A region. Tiles see any library's memory as NumPy arrays, whose views are the quickest to take."""

    writes_into = False

    def __init__(
        self,
        backend: MemoryBackend,
        graph: Graph,
        shapes: Sequence[Shape],
        index: int,
        plan: Callable[..., Any],
    ) -> None:
        self.backend, self.results = backend, [index]
        self.reads = graph.nodes[index].args
        self.region: Region = graph.nodes[index].params[0]
        region = self.region
        self.dtypes = [region.graph.nodes[output].dtype for output in region.graph.outputs]
        self.starts = range(0, region.extent, region.step)
        self.programs = {}
        for size in (region.step, region.extent - self.starts[-1]):
            pairs = zip(self.reads, region.axes, strict=True)
            inputs = [shapes[i] if axis is None else resized(shapes[i], axis, size) for i, axis in pairs]
            self.programs[size] = plan(NUMPY, region.graph, tuple(inputs))

    def run(self, values: dict[int, Any], scalars: Scalars, settings: Settings, into: Any = None) -> None:
        backend, region, count = self.backend, self.region, len(self.starts)
        arrays = [backend.to_host(values[node]) for node in self.reads]
        results = [
            new_array(backend, result.shape, dtype)
            for result, dtype in zip(region.results, self.dtypes, strict=True)
        ]
        targets = list(map(backend.to_host, results))
        trees = [result.combiner and _Tree(result.combiner, count) for result in region.results]

        def run_tile(settings: Settings, log: Log | None, number: int) -> None:
            start = self.starts[number]
            stop = min(start + region.step, region.extent)
            pairs = zip(arrays, region.axes, strict=True)
            inputs = [x if axis is None else x[span(axis, start, stop)] for x, axis in pairs]
            parts = self.programs[stop - start].run(
                inputs, scalars, settings if number else settings._replace(log=log)
            )
            for part, target, tree, result in zip(parts, targets, trees, region.results, strict=True):
                if tree:
                    tree.add(number, part)
                else:
                    target[span(result.axis or 0, start, stop)] = part

        # With too few tiles to share out evenly, the threads work inside each one instead.
        threads = thread_count() if settings.threaded else 1
        shared = threads > 1 and 4 * count > 3 * threads * -(-count // threads)
        log = None if settings.log is None else Log()
        run = functools.partial(run_tile, Settings(settings.fuse, settings.threaded and not shared), log)
        if shared:
            _on_threads(run, count, threads)
        else:
            for number in range(count):
                run(number)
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
