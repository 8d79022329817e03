"""What ``explain`` says of a Dask graph: its passes, its tasks and its projected peak of memory."""

import math
from collections.abc import Sequence
from typing import Any

import dask.array as da
import psutil
from dask.utils import format_bytes

from ...backends import Shape
from ...backends.dask.chunks import known
from ...backends.dask.memory import cluster, local_threads, waiting_bytes
from ...base.dtypes import BITS
from ...base.settings import Log, Settings
from ...compiler.fusion import plan, results_of
from ...compiler.kernel import Dims
from ...ir.graph import Graph, Node
from . import graph_statistics
from .grids import Chunks

# About what the first kernels and Dask's threads add to a process.
_COMPILER = 48 << 20


def block_bytes(shape: Shape, dims: Dims, grid: Chunks, dtype: str) -> int:
    """Return the size of a node's largest block."""
    sizes = [size if cut is None else max(grid[cut]) for size, cut in zip(shape, dims, strict=True)]
    return math.prod(sizes) * BITS[dtype] // 8


def _chunk_bytes(x: Any) -> int:
    return int(graph_statistics.result_bytes(x)) if isinstance(x, da.Array) and known(x) else 0


def _add(log: Log, operands: Sequence[Any], made: int) -> None:
    """Count a layer of tasks. Reading a chunk may take its size twice: once encoded, and once decoded."""
    arrays = [x for x in operands if isinstance(x, da.Array)]
    log.working = max(log.working, made + sum(2 * _chunk_bytes(x) for x in arrays if x.npartitions > 1))


def tasks(settings: Settings, graph: Graph, operands: Sequence[Any], result: Any) -> None:
    """Describe a layer of fused tasks."""
    if (log := settings.log) is None:
        return
    shapes = graph.shapes([x.chunksize for x in operands])
    materialised = [index for step in plan(graph, shapes, lambda *_: True) for index in results_of(step)]
    nodes = [(graph.nodes[index], shapes[index]) for index in materialised]
    _add(
        log, operands, sum(math.prod(s) * BITS[n.dtype] // 8 for n, s in nodes if n.primitive.kind != "view")
    )
    names = dict.fromkeys(node.primitive.name for node in graph.nodes if node.args)
    settings.note(f"tasks: {result.npartitions}, one for each chunk: {', '.join(names)}")


def across_chunks(settings: Settings, node: Node, operands: Sequence[Any], result: Any) -> None:
    """Describe a node that Dask's own functions run."""
    if settings.log is not None:
        _add(settings.log, operands, 2 * _chunk_bytes(result))
        settings.note(f"on dask: {node.primitive}, across chunks")


def summary(log: Log, results: Sequence[Any]) -> str:
    """Return the first line of an explanation, given the Dask arrays that the function returned."""
    reads, projected = graph_statistics.reads(results), graph_statistics.projection(results)
    client = cluster()
    threads = max(client.nthreads().values()) if client else local_threads()
    start = f"{reads} pass(es) over the data, {projected.tasks} task(s), and"
    if projected.unknown is not None:
        return f"{start} no projected peak, as the sizes of the step {projected.unknown!r} are not known"
    held = projected.held if client else min(projected.held, waiting_bytes(projected.largest, threads))
    peak = threads * max(log.working, 2 * projected.largest) + held
    line = f"{start} a projected peak of {format_bytes(int(peak))} on {threads} thread(s)"
    process = format_bytes(int(peak + psutil.Process().memory_info().rss + _COMPILER))
    disk = (
        f", and {format_bytes(int(projected.held - held))} spilled to disk" if held < projected.held else ""
    )
    return f"{line}, apart from the results" + ("" if client else f"; {process} for the process{disk}")
