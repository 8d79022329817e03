"""The tape: a node for each differentiated value, and the walk that carries cotangents back through them."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..backends import Backend, Shape
from ..backends.registry import BY_TYPE
from ..base import slicing
from ..base.dtypes import INEXACT, KIND
from ..base.settings import LARGE, LARGE_TRACED
from ..frontend.array import with_namespace
from ..ir.batching import stretched, with_shape
from ..ir.cotangents import Erased, Masked, Patch
from ..ir.primitive import PRIMITIVES, Primitive
from ..ir.trace import LAZY, Tracer, backend_among, bind, dtype_of, ground, sample
from ..primitives.elementwise import ADD, ASTYPE, FULL_LIKE, REAL
from ..primitives.items import GETITEM, WITH_ITEM, emptied
from ..primitives.reductions import REDUCTIONS, SUM
from ..primitives.shapes import ARRANGE, BROADCAST_TO, CONCAT, RESHAPE, SLICE
from ..primitives.windows import spread_along

# It counts down, so that a heap gives the youngest node first.
_next_order = itertools.count(0, -1).__next__
#: Their rules only move elements, so they move a mask as they do a cotangent.
MOVERS = (ARRANGE, BROADCAST_TO, CONCAT, GETITEM, RESHAPE)
_NUMPY = {name: np.dtype(name) for name in INEXACT if name != "bfloat16"}
_NUMPY_TYPES = frozenset((np.ndarray, np.float32, np.float64))
_PARTIAL = (Erased, Masked)
_PARTS = {"complex64": "float32", "complex128": "float64"}


class Node:
    """A value on the tape. With no ``edges`` it is a leaf."""

    __slots__ = "__weakref__ backend dtype edges like masks order params primitive shape vjp xp".split()
    primitive: Primitive
    params: tuple[Any, ...]
    #: For a node that is no primitive's, whether a mask on its cotangent could spare a NaN.
    masks: bool

    def __init__(self, x: Tracer | None, edges: Any = None, vjp: Callable[..., Any] | None = None) -> None:
        #: For each parent, ``(parent, rule, saved)``.
        self.edges = edges
        #: ``vjp(node, g, keep)`` gives a cotangent for each edge.
        self.vjp = vjp
        #: The plain namespace, if the rules can run on it as they are.
        self.xp: Any = None
        self.order = _next_order()
        if x is None:  # A call with several results, whose cotangent is a dict of theirs by position.
            self.shape: Any = None
            return
        self.shape, self.dtype, self.backend = x.shape, x.dtype_name, x.backend
        #: The value itself if it is lazy, for the sake of its chunks.
        self.like = x.value if x.backend.lazy else None

    @property
    def takes_mask(self) -> bool:
        """Whether a mask on its cotangent is carried on to its parents."""
        if (primitive := getattr(self, "primitive", None)) is None:
            return getattr(self, "masks", False)
        return primitive.kind in ("elementwise", "reduction") or primitive in MOVERS


class Buffer(NamedTuple):
    """A cotangent that nothing else can see. Writing to it saves memory, and keeps loops linear in time."""

    array: Any


def _broadcast_axes(shape: Shape, target: Shape) -> tuple[int, ...]:
    extra = len(shape) - len(target)
    return tuple([i for i, n in enumerate(shape) if i < extra or (n != 1 and target[i - extra] == 1)])


def _reduced(primitive: Primitive, x: Any, dtype: str, target: Shape) -> Any:
    axes, extra = _broadcast_axes(x.shape, target), max(len(x.shape) - len(target), 0)
    if not axes:
        return x
    x = bind(primitive, (x,), dtype, axes, len(axes) > extra)
    return with_shape(x, x.shape[extra:]) if len(axes) > extra else x


def conform(part: Any, shape: Shape, dtype: str, like: Any = None) -> Any:
    """Undo broadcasting and promotion: sum, expand and cast a cotangent until it fits a value."""
    if type(part) in _NUMPY_TYPES and like is None and part.dtype is _NUMPY.get(dtype) and part.size < LARGE:
        if part.shape == shape:
            return part
        if not shape:
            return np.add.reduce(part, None)
        if not part.shape and math.prod(shape) < LARGE:  # quicker than a broadcast view, and than its copy
            return np.full(shape, part)
    given = dtype_of(part)
    if given == dtype and part.shape == shape:
        return part
    if KIND[given] == "c" and KIND[dtype] != "c":
        part, given = bind(REAL, (part,), _PARTS[given]), _PARTS[given]
    part = _reduced(SUM, part, given, shape)
    part = part if given == dtype else bind(ASTYPE, (part,), dtype)
    if like is None or part.shape == shape:
        return stretched(part, shape)
    # Dask's broadcast_to would make one chunk of each new axis.
    return bind(ADD, (bind(FULL_LIKE, (like, 0.0), dtype), part), dtype)


def zeros(backend: Backend, shape: Shape, dtype: str, beside: Any, like: Any = None) -> Any:
    """Return zeros on the device of one value, and in the chunks of another if there is one."""
    if like is not None:
        return bind(FULL_LIKE, (like, 0.0), dtype)
    beside = sample(beside)
    device = backend.device(beside) if backend_among([beside]) is backend else None
    return backend.xp.zeros(tuple(shape), dtype=backend.dtypes[dtype], device=device)


def _placed(xp: Any, values: Any, taken: Sequence[range], shape: Shape, like: Any) -> Any:
    """Put values among zeros without an assignment, which the compiler cannot take."""
    values, margins = xp.reshape(values, tuple(map(len, taken))), []
    for axis, (indices, size) in enumerate(zip(taken, shape, strict=True)):
        if indices.step < 0:
            values, indices = xp.flip(values, axis=axis), indices[::-1]
        if indices.step > 1 and len(indices) > 1:
            values = spread_along(xp, values[..., None], indices[-1] - indices[0] + 1, axis, indices.step, 1)
        margins.append((indices[0], size - 1 - indices[-1]))
    values = xp.padded(values, tuple(margins), 0) if any(map(any, margins)) else values
    return values if like is None else xp.chunk_like(values, like)


def _patched(total: Any, patch: Patch, node: Node) -> Any:
    key, values = patch
    if 0 in values.shape:
        return total if total is not None else zeros(node.backend, node.shape, node.dtype, values, node.like)
    if type(values) is np.ndarray and values.size < LARGE_TRACED and node.like is None and LAZY.get() is None:
        if total is None and slicing.is_basic(key):
            total = np.zeros(node.shape, values.dtype)
            total[key] = values
            return Buffer(total)
        if type(total) is Buffer and type(total.array) is np.ndarray and slicing.is_basic(key):
            total.array[key] += values
            return total
    if slicing.is_basic(key):
        if math.prod(values.shape) == math.prod(node.shape) and not slicing.backwards(key):
            return _summed(total, with_shape(values, node.shape), node)
        if isinstance(bottom := ground(values), Tracer) and not bottom.trace.writes_in_place:
            taken = slicing.spans(key, node.shape)
            placed = with_namespace(backend_among([values]), _placed, values, taken, node.shape, node.like)
            return _summed(total, placed, node)
        if not node.backend.assigns_any_view and (None in key or slicing.backwards(key)):
            taken = slicing.spans(key, node.shape)
            key, flipped = slicing.forwards(taken)
            ranges = [range(len(each))[:: -1 if axis in flipped else 1] for axis, each in enumerate(taken)]
            values = bind(SLICE, (with_shape(values, tuple(map(len, taken))),), node.dtype, tuple(ranges))
    template, arrays = emptied(key)
    donate = type(total) is Buffer or total is None
    if total is None:
        target = zeros(node.backend, node.shape, node.dtype, values, node.like)
    else:
        target = total.array if donate else total
        values = bind(ADD, (bind(GETITEM, (target, *arrays), node.dtype, template), values), node.dtype)
    return Buffer(bind(WITH_ITEM, (target, values, *arrays), node.dtype, template, donate))


def _summed(total: Any, part: Any, node: Node) -> Any:
    if type(part) is Patch:
        return _patched(total, part, node)
    if type(part) is not Buffer:
        part = conform(part, node.shape, node.dtype, node.like)
    if total is None:
        return part
    if type(part) is Buffer:
        total, part = part, total.array if type(total) is Buffer else total
    if type(total) is Buffer:
        if type(total.array) is type(part) is np.ndarray and LAZY.get() is None:
            np.add(total.array, part, out=total.array)
            return total
        total = total.array
    return bind(ADD, (total, part), node.dtype)


def _added(total: Any, part: Any, node: Node) -> Any:
    """Return a node's running total with one more cotangent."""
    if node.shape is None:
        return part if total is None else total | part
    keep = None
    if type(part) is Masked:
        part, keep = part
        wanted = node.takes_mask and (total is None or type(total) is Masked)
        keep = _reduced(REDUCTIONS["any"], keep, "bool", node.shape) if wanted else None
    if type(total) is Masked:
        total, before = total
        if keep is not None and keep is not before:
            keep = bind(PRIMITIVES["logical_or"], (before, keep), "bool")
    total = _summed(total, part, node)
    return total if keep is None else Masked(total, keep)


def _erased(total: Any, part: Any, node: Node) -> Any:
    if type(part) is Masked:
        return Masked(_erased(total, part.values, node), part.keep) if type(part.values) is Erased else part
    template, arrays = emptied(part.key)
    donate = type(total) is Buffer
    return Buffer(
        bind(WITH_ITEM, (total.array if donate else total, 0, *arrays), node.dtype, template, donate)
    )


def _plain(total: Any) -> Any:
    if type(total) is Masked:
        return Masked(_plain(total.values), total.keep)
    return total.array if type(total) is Buffer else total


def backward(seeds: Iterable[tuple[Node, Any]], once: bool) -> dict[Node, Any]:
    """Return the cotangent of each leaf that the seeds reach. With ``once``, the tape is freed on the way."""
    totals: dict[Node, Any] = {}
    # A node is younger than its parents, so the youngest always has all its parts.
    queue: list[tuple[int, Node]] = []
    for node, g in seeds:
        if node not in totals:
            heapq.heappush(queue, (node.order, node))
        totals[node] = _added(totals.get(node), g, node)
    leaves = {}
    while queue:
        node = heapq.heappop(queue)[1]
        total, edges, keep = totals.pop(node), node.edges, None
        if edges is None:
            leaves[node] = total if type(total) is np.ndarray else _plain(total)
            continue
        if type(total) is Masked:
            total, keep = total
        g, xp = total.array if type(total) is Buffer else total, node.xp
        direct = xp is not None and keep is None and BY_TYPE.get(type(g)) is node.backend
        parts = None if direct else node.vjp(node, g, keep)  # type: ignore[misc]
        if once:
            node.edges, node.vjp = (), None
        # Backwards, as an assignment's first rule writes over the cotangent that its second reads.
        for edge in reversed(edges):
            part, parent = edge[1](xp, g, *edge[2]) if parts is None else parts.pop(), edge[0]
            if part is None:
                continue
            kind, before = type(part), totals.get(parent)
            if before is None:
                heapq.heappush(queue, (parent.order, parent))
            fits = (
                kind in _NUMPY_TYPES and part.shape == parent.shape and part.dtype is _NUMPY.get(parent.dtype)
            )
            if fits and before is None:
                totals[parent] = part
            elif fits and type(before) is kind and part.size < LARGE_TRACED:
                totals[parent] = before + part
            else:
                totals[parent] = _added(
                    before, _erased(total, part, node) if kind in _PARTIAL else part, parent
                )
        total = g = keep = edges = edge = parts = part = before = None
    return leaves
