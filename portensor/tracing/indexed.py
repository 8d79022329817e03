"""The primitives that gather, scatter and select, with the rules that record them.

Each takes one axis whole, and is independent along the others.
"""

from collections.abc import Callable, Sequence
from typing import Any

from ..backends import Shape
from ..backends.dtypes import KIND
from ..backends.gathering import resized
from ..backends.shapes import broadcast, one_axis
from .primitives import ASTYPE, THREEFRY, Following, Primitive, aligned, define
from .promotion import cast
from .rules import RULES
from .trace import NotRecordable, Scalar, Traced
from .trace import PrimitiveTrace as Trace


def on_host(name: str) -> Callable[..., Any]:
    """Return the definition of a primitive that is a function of the namespace."""
    return lambda backend, args, dtype, *params: getattr(backend.xp, name)(*args, *params)


def whole_along(shape: Shape, axis: int, number: int) -> Following:
    """Follow every axis but one, which is consumed."""
    following = aligned(shape, len(shape))
    return (*following[:axis], None if shape[axis] == 1 else number, *following[axis + 1 :])


def _of_indices(shape: Shape, axis: int, number: int) -> Following:
    return whole_along(shape, axis if len(shape) > 1 else 0, number)


def _along(
    name: str, place: int, size: Callable[..., int], run: Callable[..., Any] | None = None
) -> Primitive:
    """Define a primitive of one operand. Its axis is the parameter at ``place``."""
    return define(
        name,
        "other",
        lambda shapes, *params: resized(shapes[0], params[place], size(shapes[0][params[place]], *params)),
        run or on_host(name),
        lambda shapes, result, *params: [whole_along(shapes[0], params[place], len(result))],
    )


def _gathered_shape(shapes: Sequence[Shape], axis: int) -> Shape:
    x, indices = shapes
    return resized(x, axis, indices[0]) if len(indices) == 1 else broadcast(resized(x, axis, 1), indices)


def _distances_shape(shapes: Sequence[Shape]) -> Shape:
    a, b = shapes
    return (*broadcast(a[:-2], b[:-2]), a[-2], b[-2])


def _follows_distances(shapes: Sequence[Shape], result: Shape) -> list[Following]:
    rank = len(result)
    a, b = (aligned(shape, rank) for shape in shapes)
    return [(*a[:-1], rank), (*b[:-2], None if b[-2] is None else rank - 1, rank)]


def _follows_sampled(shapes: Sequence[Shape], result: Shape, *params: Any) -> list[Following]:
    rank = len(result)
    return [
        whole_along(shapes[0], rank - 1, rank),
        *[whole_along(each, rank - 2, rank + 1) for each in shapes[1:]],
    ]


def _over_chains(name: str) -> Primitive:
    """Define a recurrence, which takes its first and last axes whole."""

    def follows(shapes: Sequence[Shape], result: Shape, *params: Any) -> list[Following]:
        rank = len(result)
        return [(*whole_along(shape, 0, rank)[:-1], None if shape[-1] == 1 else rank + 1) for shape in shapes]

    return define(name, "other", lambda shapes, *params: shapes[0], on_host(name), follows)


#: Its one operand is a scalar, which is not read.
POSITIONS = define("positions", "other", lambda shapes, size: (size,), on_host("positions"))
CHECK = define(
    "check_indices",
    "other",
    lambda shapes, size, negative: shapes[0],
    on_host("check_indices"),
    lambda shapes, result, size, negative: [aligned(result, len(result))],
)
GATHER = define(
    "gather",
    "other",
    _gathered_shape,
    on_host("gather"),
    lambda shapes, result, axis: [
        whole_along(shapes[0], axis, len(result)),
        _of_indices(shapes[1], axis, axis),
    ],
)
SCATTER = define(
    "scatter_reduce",
    "other",
    lambda shapes, size, axis, reduce: resized(shapes[0], axis, size),
    on_host("scatter_reduce"),
    lambda shapes, result, size, axis, reduce: [_of_indices(each, axis, len(result)) for each in shapes],
)
SCATTER_INTO = define(
    "scatter_into",
    "other",
    lambda shapes, axis, reduce: shapes[0],
    on_host("scatter_into"),
    lambda shapes, result, axis, reduce: [
        _of_indices(each, axis, len(result) + bool(place)) for place, each in enumerate(shapes)
    ],
)
#: Its first operand, in the chunks of the second.
CHUNK_LIKE = define("chunk_like", "other", lambda shapes: shapes[0], on_host("chunk_like"))
#: The indices that ``top_k`` gives.
TOP = _along(
    "top_k",
    1,
    lambda _, k, *rest: k,
    lambda backend, args, dtype, *params: backend.xp.top_k(*args, *params)[1],
)
MIDDLES = _along("middles", 0, lambda *_: 2)
RUNNING = _along("running", 1, lambda size, *_: size)
DISTANCES = define("distances", "other", _distances_shape, on_host("distances"), _follows_distances)
SAMPLED = define(
    "sampled",
    "other",
    lambda shapes, *params: (*shapes[0][:-1], shapes[1][-1]),
    on_host("sampled"),
    _follows_sampled,
)
PATH_SUMS, FLOW = _over_chains("path_sums"), _over_chains("flow")


def _index_dtype(trace: Trace) -> str:
    return trace.backend.default_dtype("i", None)


def as_called(primitive: Primitive, count: int) -> Callable[..., Traced]:
    """Return the rule for a function that takes a primitive's operands and then its parameters."""

    def rule(trace: Trace, host: Any, *args: Any) -> Traced:
        operands = [trace.lift(x) for x in args[:count]]
        return trace.apply(primitive, operands, operands[0].dtype_name, *args[count:])

    return rule


def _check_indices(trace: Trace, host: Any, indices: Any, size: int, negative: bool = True, /) -> Traced:
    indices = trace.lift(indices)
    if KIND[indices.dtype_name] not in "iu":
        raise NotRecordable
    return trace.apply(CHECK, (indices,), _index_dtype(trace), size, negative)


def _taken(trace: Trace, x: Any, indices: Any, axis: int, slices: bool) -> Traced:
    x, indices = trace.lift(x), trace.lift(indices)
    axis = one_axis(axis, x.shape)
    if len(indices.shape) != (1 if slices else len(x.shape)) or 0 in x.shape:
        raise NotRecordable
    _gathered_shape([x.shape, indices.shape], axis)
    return trace.apply(GATHER, (x, _check_indices(trace, None, indices, x.shape[axis])), x.dtype_name, axis)


def _top_k(trace: Trace, host: Any, x: Any, k: int, axis: int, largest: bool, /) -> tuple[Traced, Traced]:
    x = trace.lift(x)
    indices = trace.apply(TOP, (x,), _index_dtype(trace), k, axis, largest)
    return trace.apply(GATHER, (x, indices), x.dtype_name, axis), indices


def _chunk_like(trace: Trace, host: Any, x: Any, like: Any, /) -> Traced:
    x = trace.lift(x)
    return trace.apply(CHUNK_LIKE, (x, trace.lift(like)), x.dtype_name) if trace.backend.lazy else x


def _widened(trace: Trace, host: Any, x: Any, /) -> Traced:
    lifted = trace.lift(x)
    return trace.apply(ASTYPE, (lifted,), "float64") if lifted.dtype_name == "float32" else lifted


def _threefry(trace: Trace, host: Any, *words: Any) -> tuple[Traced, ...]:
    operands = [cast(trace, x if isinstance(x, int) else trace.lift(x), "int32") for x in words]
    return tuple([trace.apply(primitive, operands, "int32") for primitive in THREEFRY])


RULES.update(
    {each.name: as_called(each, 1) for each in (MIDDLES, RUNNING)},
    **{each.name: as_called(each, 2) for each in (GATHER, SCATTER, DISTANCES, PATH_SUMS)},
    flow=as_called(FLOW, 4),
    sampled=lambda trace, host, *args: as_called(SAMPLED, len(args) - 2)(trace, host, *args),
    scatter_into=as_called(SCATTER_INTO, 3),
    check_indices=_check_indices,
    chunk_like=_chunk_like,
    positions=lambda trace, host, like, size: trace.apply(
        POSITIONS, (Scalar(0, _index_dtype(trace)),), _index_dtype(trace), size
    ),
    take=lambda trace, host, x, indices, /, *, axis=None: _taken(trace, x, indices, axis, True),
    take_along_axis=lambda trace, host, x, indices, /, *, axis=-1: _taken(trace, x, indices, axis, False),
    threefry=_threefry,
    top_k=_top_k,
    widened=_widened,
)
