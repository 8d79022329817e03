"""Cumulative sums, products and extremes, and linear recurrences, along a chunked axis.

Each chunk is scanned alone and combined with a carry from those before it, or for a product, scanned from the
carry. If all the carries are small, they are found in a pass of their own, and chunks of the result can then
be made in any order. Otherwise the chunks are read in turn.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.task_spec import Task, TaskRef

from ...backends.dask.arithmetic import REPAIRS as ARITHMETIC
from ...backends.dask.chunks import OURS, known, lazy, meta, on_chunks, plain_chunk, without_empty_chunks
from ...backends.dask.memory import check_fits, held_bytes
from ...backends.dask.results import Results
from ...backends.numpy_dtypes import is_half
from ...backends.numpy_internals import without_warnings
from ...base.shapes import one_axis, resized
from ...base.slicing import span
from ...primitives.reductions import absorbing_product
from .grids import Chunks
from .joins import IN_TURN, bounded, in_one_pass, self_contained
from .layers import Layers, first, starts
from .mosaics import rechunked
from .stages import WAIT, end_of_pass, is_large
from .tasks import with_kernels

# How many chunks may be read ahead of the carry.
_AHEAD = 4
#: Gives a chunk of the result from its carry, which is None at first, and the chunk's local result.
Finish = Callable[[Any, Any], Any]


def _carried(combiner: str, carry: Any, scanned: Any) -> Any:
    return scanned if carry is None else on_chunks(combiner, 2, carry, scanned)


def _last(axis: int, scanned: Any) -> Any:
    return scanned[span(axis, -1, None)].copy()


def _one_slice_each(x: Any, axis: int) -> Chunks:
    return (*x.chunks[:axis], (1,) * x.numblocks[axis], *x.chunks[axis + 1 :])


def _carries(ends: Any, combine: Callable[[Any, Any], Any], axis: int, step: int = 1) -> Any:
    """Return what is carried into each chunk, which is None at first. A ``step`` of -1 goes backwards.

    A chain starts after all its ends. If each link added a root, ``dask.order`` would take quadratic memory.
    """
    name, tasks = f"carry-{tokenize(ends.name, combine, step)}", {}
    places = range(ends.numblocks[axis])[::step]
    for index in np.ndindex(*ends.numblocks):
        if index[axis] == places[0]:
            waits = [TaskRef((ends.name, *resized(index, axis, place))) for place in places[:-1]]
            tasks[name, *index] = Task((name, *index), first, None, *waits)
        else:
            before = resized(index, axis, index[axis] - step)
            operands = TaskRef((name, *before)), TaskRef((ends.name, *before))
            tasks[name, *index] = Task((name, *index), combine, *operands)
    graph = Layers([ends.dask])
    return graph.array(graph.add(name, tasks, [ends.name]), ends)


def _chained(x: Any, finish: Finish, axis: int, prefix: str) -> Any:
    """Finish each chunk after the one before it. If it can, a read waits until the carry is near."""
    graph, token, tasks = Layers([x.dask]), tokenize(x.name, finish, axis, prefix), {}
    # Chunks that come in turn already, perhaps from the other end, cannot be held back.
    free = is_large(x) and not any(starts(name, IN_TURN) for name in graph.layers)
    found = self_contained(graph, x.name) if free else None
    reads, outside = found or ({key: TaskRef(key) for key in graph.keys(x.name)}, {x.name})
    name, local, carry, pause = (each + token for each in (prefix, "scanned-", "carry-", "pause-"))
    start = WAIT + token  # The pauses share one root, for the same reason as in `_carries`.
    waits = [TaskRef(each) for each in sorted(outside, key=str) if starts(each, WAIT)]
    graph.add(start, {start: Task(start, first, None, *waits)}, [each.key for each in waits])
    for (_, *index), read in reads.items():
        gates = [TaskRef((carry, *resized(index, axis, index[axis] - back))) for back in (1, _AHEAD)]
        for kind, *task in (
            # A local scheduler runs the newest task first, so the chain would leave its results behind if
            # each read did not also need a task that has been ready since the pass began.
            (pause, first, TaskRef(start)),
            (local, first, read, TaskRef((pause, *index)), *gates[1:] * (index[axis] >= _AHEAD)),
            (name, finish, gates[0] if index[axis] else None, TaskRef((local, *index))),
            (carry, _last, axis, TaskRef((name, *index))),
        ):
            tasks[kind, *index] = Task((kind, *index), *task)
    return graph.array(graph.add(name, tasks, {*outside, start}), x)


def _later(carry: Any, end: Any) -> Any:
    return end


def _scan(
    x: Any, local: Callable[[Any], Any], finish: Finish, axis: int, dtype: Any, associative: bool = True
) -> Any:
    """Apply ``local`` to each chunk, and then ``finish`` with the carry from those before it.

    If the scan is ``associative``, the carries follow from the last slices of the local results.
    """
    (x,) = bounded([without_empty_chunks(x)])
    scanned = da.map_blocks(local, x, meta=meta(x, x.ndim, dtype), token=f"{OURS}scan")
    if x.numblocks[axis] == 1:
        return da.map_blocks(
            functools.partial(finish, None), scanned, meta=scanned._meta, token=f"{OURS}scan"
        )
    size = math.prod(resized(x.shape, axis, x.numblocks[axis])) * scanned.itemsize
    if size > held_bytes():
        return _chained(scanned, finish, axis, IN_TURN)
    whole = scanned if associative else _chained(scanned, finish, axis, "chained-")
    if not (associative or is_large(scanned)):
        return whole
    last, chunks = functools.partial(_last, axis), _one_slice_each(scanned, axis)
    ends = da.map_blocks(last, whole, chunks=chunks, meta=scanned._meta, token="last")
    carries = _carries(ends, finish if associative else _later, axis)
    if is_large(scanned):
        scanned, carries = in_one_pass([scanned, end_of_pass(carries)])
    axes = tuple(range(x.ndim))
    return da.blockwise(
        finish,
        axes,
        *(carries, axes, scanned, axes),
        align_arrays=False,
        adjust_chunks=dict(enumerate(x.chunks)),
        meta=scanned._meta,
        token="carried",
    )


def _cast(dtype: Any, chunk: Any) -> Any:
    return plain_chunk(chunk).astype(dtype, copy=False)


def _running_product(axis: int, carry: Any, chunk: Any) -> Any:
    """Start from the carry, since the product of a chunk's own factors may overflow or underflow."""
    if carry is not None:
        start = on_chunks("multiply", 2, carry, chunk[span(axis, 0, 1)])
        chunk = np.concatenate([start, chunk[span(axis, 1, None)]], axis)
    return _local("cumulative_prod", axis, chunk.dtype, chunk)


def _local(name: str, axis: int, dtype: Any, chunk: Any) -> Any:
    return with_kernels(name, 1, chunk.astype(dtype, copy=False), axis=axis).astype(dtype, copy=False)


def _cumulative(
    name: str, x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Any:
    x = lazy(x)
    if not known(x) or not x.size or not x.ndim or (axis is None and x.ndim > 1):
        return ARITHMETIC[name](x, axis=axis, dtype=dtype, include_initial=include_initial)
    axis, dtype = one_axis(axis or 0, x.shape), on_chunks(name, 1, np.ones(1, x.dtype), dtype=dtype).dtype
    wide = np.dtype(np.float32) if is_half(dtype) else dtype
    if associative := name == "cumulative_sum":
        local, finish = functools.partial(_local, name, axis, wide), functools.partial(_carried, "add")
    else:
        local, finish = functools.partial(_cast, wide), functools.partial(_running_product, axis)
    result = _scan(x, local, finish, axis, wide, associative).astype(dtype)
    if include_initial:
        initial = da.full_like(result[span(axis, 0, 1)], int(name == "cumulative_prod"))
        return da.concatenate([initial, result], axis)
    return result


def _local_extreme(name: str, axis: int, chunk: Any) -> Any:
    return with_kernels("cumulative_extreme", 1, chunk, name, axis)


def _cumulative_extreme(x: Any, name: str, axis: int, /) -> Any:
    x = lazy(x)
    local, finish = functools.partial(_local_extreme, name, axis), functools.partial(_carried, name)
    return _scan(x, local, finish, axis, x.dtype) if x.size else x.copy()


def _widened(chunk: Any) -> Any:
    return plain_chunk(chunk).astype(np.promote_types(chunk.dtype, np.float32), copy=False)


def _solved(axis: int, carry: Any, terms: Any, x: Any) -> Any:
    """Solve a chunk of a recurrence, whose last term gains a carry."""
    terms = _widened(terms).copy()
    if carry is not None:
        terms[span(axis, -1, None)] += carry
    return with_kernels("linear_recurrence", 2, terms, _widened(x), axis)


def _affine_map(axis: int, terms: Any, x: Any) -> Results:
    """Return the offset and the slope by which a chunk of a recurrence makes one carry of another."""
    start, x = span(axis, 0, 1), _widened(x)
    offset = absorbing_product(np, x[start], _solved(axis, None, terms, x)[start])
    return Results([offset, np.where((x == 0).any(axis, keepdims=True), 0, x.prod(axis, keepdims=True))])


def _mapped(carry: Any, affine: Results) -> Any:
    offset, slope = affine.arrays
    return offset if carry is None else offset + absorbing_product(np, slope, carry)


def _linear_recurrence(terms: Any, x: Any, axis: int, /) -> Any:
    """One pass finds the carries, from the last chunk to the first, and another solves each chunk."""
    x = lazy(x)
    terms, x = in_one_pass([rechunked(lazy(terms), x.chunks), x])
    axes, chunks = tuple(range(x.ndim)), _one_slice_each(x, axis)
    kind = meta(x, x.ndim, np.promote_types(x.dtype, np.float32))
    check_fits("the gradient of a cumulative product", 3 * math.prod(map(sum, chunks)) * kind.itemsize)
    affine = functools.partial(without_warnings, _affine_map, axis)
    maps = da.map_blocks(affine, terms, x, chunks=chunks, meta=kind, token="affine")
    carries = _carries(maps, functools.partial(without_warnings, _mapped), axis, -1)
    operands = in_one_pass([end_of_pass(carries), terms, x])
    return da.blockwise(
        functools.partial(without_warnings, _solved, axis),
        axes,
        *[item for each in operands for item in (each, axes)],
        align_arrays=False,
        adjust_chunks=dict(enumerate(x.chunks)),
        meta=kind,
        token=f"{OURS}recurrence",
    ).astype(x.dtype)


REPAIRS: dict[str, Any] = {
    "linear_recurrence": _linear_recurrence,
    "cumulative_extreme": _cumulative_extreme,
    **{name: functools.partial(_cumulative, name) for name in ("cumulative_sum", "cumulative_prod")},
}
