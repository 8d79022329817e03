"""What runs on the workers."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ...backends import Backend, backend_of, common_backend
from ...backends.buffer_pool import without_pool
from ...backends.dask.chunks import on_chunks, plain_chunk
from ...backends.dask.results import Results
from ...base.settings import LARGE, Settings, changed
from ...compiler.compile import plan_for, run_fused, runner_for
from ...ir.graph import Graph
from ...ir.primitive import INPUT
from ...ir.trace import LAZY, Call
from ...primitives.products import PRODUCTS
from ...primitives.summaries import MERGES
from ..blas import with_one_blas_thread


@dataclass(frozen=True)
class Task:
    """A graph for one chunk. Each worker compiles it for its own processor."""

    graph: Graph
    scalars: tuple[Any, ...]
    settings: Settings
    #: Whether it gives `Results`, rather than one array.
    several: bool

    def __dask_tokenize__(self) -> str:
        return repr(self)

    def __call__(self, *blocks: Any) -> Any:
        chunks = list(map(plain_chunk, _chunks(list(blocks[:-1]))))
        backend = common_backend(chunks)
        # A Dask array's dtype is only a promise about its chunks, and a kernel must be sure.
        dtypes = [node.dtype for node in self.graph.nodes if node.primitive is INPUT]
        inputs = [
            backend.astype(backend.adopt(backend.finish(x)), to) for x, to in zip(chunks, dtypes, strict=True)
        ]
        shapes = tuple([x.shape for x in inputs])
        graph, scalars = self._expanded(backend, inputs)
        runner = runner_for(backend.executor(inputs), backend, graph, scalars, shapes, self.settings)
        with without_pool():
            if not self.settings.threaded and any(node.primitive in PRODUCTS for node in self.graph.nodes):
                results = with_one_blas_thread(runner.run, inputs, self.settings)
            else:
                results = runner.run(inputs, self.settings)
        return Results(results) if self.several else results[0]

    def _traced(self, *values: Any) -> tuple[Any, ...]:
        token = LAZY.set(values[0].trace)  # which then gets the nodes that read no array, such as an iota
        try:
            return tuple(self.graph.evaluate(values, self.scalars))
        finally:
            LAZY.reset(token)

    def _expanded(self, backend: Backend, inputs: Sequence[Any]) -> tuple[Graph, Sequence[Any]]:
        """Return the graph and its scalars, with any summary spelt out so that it fuses with the rest."""
        if not any(node.primitive.name in MERGES for node in self.graph.nodes):
            return self.graph, self.scalars
        key = (self.graph, repr(self.scalars))
        plan = plan_for(Call("a chunk", self._traced, key), backend, None, inputs)
        return (self.graph, self.scalars) if plan.graph is None else (plan.graph, plan.scalars)


def _chunks(nested: Any) -> Iterator[Any]:
    """Unwrap the lists in which Dask passes the chunks along an axis that a result lacks."""
    if isinstance(nested, list):
        for each in nested:
            yield from _chunks(each)
    else:
        yield nested


def combined(names: Sequence[str], parts: Any, axis: Any, keepdims: bool) -> Any:
    """Combine partial results, in order, each with the function of its name."""
    if hasattr(parts, "shape"):  # Dask is finding out what the result is like.
        return parts
    totals = []
    for name, arrays in zip(names, zip(*[part.arrays for part in _chunks(parts)], strict=True), strict=True):
        backend = backend_of(arrays[0])
        totals.append(
            backend.finish(backend.without_warnings(functools.reduce, backend.function(name), arrays))
        )
    return Results(totals)


def picked(place: int, results: Any, shape: Any) -> Any:
    """Return one of a task's results."""
    return next(_chunks(results)).arrays[place]


def with_kernels(name: str, count: int, /, *args: Any, **options: Any) -> Any:
    """Call a primitive on chunks, which are the first ``count`` arguments, with kernels on one thread."""

    def formula(*chunks: Any) -> tuple[Any, ...]:
        result = on_chunks(name, count, *chunks, *args[count:], **options)
        return result if isinstance(result, tuple) else (result,)

    if sum(x.size for x in args[:count]) < LARGE:
        return on_chunks(name, count, *args, **options)
    with changed(threaded=False), without_pool():
        results = run_fused((name, args[count:], *options.items()), formula, args[:count])
    return results if len(results) > 1 else results[0]
