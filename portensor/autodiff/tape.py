"""The tape: a node for each differentiated value, and the walk that carries cotangents back through them."""

import heapq
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ..backends import Proxy, Shape, array_namespace, backend_of, slicing
from ..backends.dtypes import KIND
from ..backends.windowing import spread_along
from ..tracing.trace import Traced

_next_order = itertools.count().__next__


class Layout:
    """What a value's cotangent must be like."""

    __slots__ = ("dtype", "like", "shape")

    def __init__(self, shape: Shape, dtype: str, like: Any = None) -> None:
        self.shape, self.dtype = shape, dtype
        #: The value itself if it is lazy, for the sake of its chunks.
        self.like = like


class Node:
    """A value on the tape. ``pull`` turns its cotangent into a part for each of ``parents``."""

    __slots__ = ("layout", "order", "parents", "pull")

    def __init__(
        self,
        layout: Layout | None,
        parents: Sequence["Node | None"] = (),
        pull: Callable[[Any], Iterable[Any]] | None = None,
    ) -> None:
        #: None for a call with several results. Its cotangent is a dict of theirs, by position.
        self.layout = layout
        self.parents, self.pull = parents, pull
        self.order = _next_order()


class Patch(NamedTuple):
    """A part that is ``values`` at a key without duplicates, and 0 elsewhere."""

    key: Any
    values: Any


class Erased(NamedTuple):
    """A part that is the node's whole cotangent, but 0 at a key."""

    key: Any


class Buffer(NamedTuple):
    """A cotangent that nothing else can see. Writing to it saves memory, and keeps loops linear in time."""

    array: Any


def conform(part: Any, layout: Layout) -> Any:
    """Undo broadcasting and promotion: sum, expand and cast a part until it fits a value."""
    shape, dtype, like = layout.shape, layout.dtype, layout.like
    backend = backend_of(part)
    if part.dtype != (wanted := backend.dtypes[dtype]) or part.shape != shape:
        xp = array_namespace(part)
        if KIND[backend.dtype_name(part.dtype)] == "c" and KIND[dtype] != "c":
            part = xp.real(part)
        extra = len(part.shape) - len(shape)
        if summed := [i for i, n in enumerate(part.shape) if i < extra or (n != 1 and shape[i - extra] == 1)]:
            part = xp.sum(part, axis=tuple(summed), keepdims=True)
        if extra > 0:
            part = xp.reshape(part, part.shape[extra:])
        part = xp.astype(part, wanted, copy=False)
        if part.shape != shape:
            # Dask's broadcast_to would make one chunk of each new axis.
            part = (
                xp.broadcast_to(part, shape)
                if like is None
                else array_namespace(like).zeros_like(like) + part
            )
    return part


def plain_key(array: Any, key: Any) -> bool:
    """Whether the library's own assignment reads a key as our namespace does. torch's may not."""
    if backend_of(array).assigns_any_view:
        return True
    keys = key if isinstance(key, tuple) else (key,)
    return slicing.is_basic(keys) and not slicing.backwards(keys)


def _in_memory(x: Any) -> bool:
    return not isinstance(x, Proxy) and backend_of(x).writable


def _zeros(layout: Layout, beside: Any) -> Any:
    if layout.like is not None:
        return array_namespace(layout.like).zeros_like(layout.like)
    device = backend_of(beside).device(beside)
    return array_namespace(beside).zeros(layout.shape, dtype=beside.dtype, device=device)


def _array(total: Any) -> Any:
    return total.array if type(total) is Buffer else total


def _buffer(total: Any) -> Buffer:
    return (
        total
        if type(total) is Buffer
        else Buffer(backend_of(total).snapshot(backend_of(total).finish(total)))
    )


def _placed(values: Any, taken: Sequence[range], layout: Layout) -> Any:
    """Put values among zeros without an assignment, which a graph cannot hold."""
    xp = array_namespace(values)
    values, margins = xp.reshape(values, tuple(map(len, taken))), []
    for axis, (indices, size) in enumerate(zip(taken, layout.shape, strict=True)):
        if indices.step < 0:
            values, indices = xp.flip(values, axis=axis), indices[::-1]
        if indices.step > 1 and len(indices) > 1:
            values = spread_along(xp, values[..., None], indices[-1] - indices[0] + 1, axis, indices.step, 1)
        margins.append((indices[0], size - 1 - indices[-1]) if indices else (size, 0))
    values = xp.padded(values, tuple(margins), 0) if any(map(any, margins)) else values
    return values if layout.like is None else xp.chunk_like(values, layout.like)


def _added(total: Any, part: Any, layout: Layout | None) -> Any:
    """Return a node's running total with one more part."""
    if layout is None:
        return part if total is None else total | part
    if type(part) is Patch:
        key, values = part
        keys = key if isinstance(key, tuple) else (key,)
        direct = layout.like is None and not any(isinstance(each, Proxy) for each in keys)
        direct = direct and plain_key(values, key)
        if direct and _in_memory(values) and (total is None or _in_memory(_array(total))):
            if total is None:
                total = Buffer(_zeros(layout, values))
                total.array[key] = values
            else:
                total = _buffer(total)
                total.array[key] += values
            return total
        if isinstance(values, Traced) and not values.owner.level and slicing.is_basic(keys):
            part = _placed(values, slicing.spans(keys, layout.shape), layout)
        else:
            zeros, traced = _zeros(layout, values), [each for each in keys if isinstance(each, Proxy)]
            part = array_namespace(zeros, values, *traced).with_item(zeros, key, values)
    elif type(part) is not Buffer:
        part = conform(part, layout)
    if total is None:
        return part
    if type(total) is Buffer and type(part) is Buffer:
        array = total.array
        array += part.array
        return total
    return _array(total) + _array(part)


def _erased(total: Any, key: Any) -> Any:
    array = _array(total)
    keys = key if isinstance(key, tuple) else (key,)
    traced = [each for each in keys if isinstance(each, Proxy)]
    if traced or not _in_memory(array) or not plain_key(array, key):
        return array_namespace(array, *traced).with_item(array, key, 0)
    total = _buffer(total)
    total.array[key] = 0
    return total


def backward(seeds: Iterable[tuple[Node, Any]], once: bool) -> dict[Node, Any]:
    """Return the cotangent of each leaf that the seeds reach. With ``once``, the tape is freed on the way."""
    totals: dict[Node, Any] = {}
    for node, g in seeds:
        totals[node] = totals[node] + g if node in totals else g
    # A node is younger than its parents, so the youngest always has all its parts.
    queue = [(-node.order, node) for node in totals]
    heapq.heapify(queue)
    leaves = {}
    while queue:
        node = heapq.heappop(queue)[1]
        total, parents, pull = totals.pop(node), node.parents, node.pull
        if pull is None:
            leaves[node] = _array(total)
            continue
        if once:
            node.parents, node.pull = (), None
        g = total.array if type(total) is Buffer else total
        for parent, part in zip(parents, pull(g), strict=False):
            if parent is not None and part is not None:
                if type(part) is Erased:
                    part = _erased(total, part.key)
                if (before := totals.get(parent)) is None:
                    heapq.heappush(queue, (-parent.order, parent))
                totals[parent] = _added(before, part, parent.layout)
        total = g = pull = part = before = None
    return leaves
