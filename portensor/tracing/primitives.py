"""The primitives: the few operations that graphs are made of. They never promote.

Each has its shape rule, its definition on a backend, and the axes along which it is independent.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal, TypeAlias

from ..backends import Backend, Shape
from ..backends.shapes import broadcast
from ..backends.slicing import as_slice

#: For each axis of an operand, the axis of the result that it runs along. Numbers past the result's rank
#: are axes that the primitive consumes. None is an axis of size 1, which is broadcast or dropped.
Following: TypeAlias = tuple[int | None, ...]
Kind: TypeAlias = Literal["leaf", "elementwise", "reduction", "view", "other"]


@dataclass(frozen=True, eq=False, slots=True)
class Primitive:
    """An operation on arrays with static parameters."""

    name: str
    kind: Kind
    #: ``shape(operand_shapes, *params)``; raises ``ValueError`` if they do not fit.
    shape: Callable[..., Shape]
    #: ``run(backend, operands, dtype, *params)``.
    run: Callable[..., Any]
    #: ``follows(operand_shapes, result_shape, *params)``, or None if no axis is known to be independent.
    follows: Callable[..., Sequence[Following]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return primitive, (self.name,)

    def __repr__(self) -> str:
        return self.name


_BY_NAME: dict[str, Primitive] = {}


def primitive(name: str) -> Primitive:
    """Look a primitive up by name."""
    return _BY_NAME[name]


def define(name: str, kind: Kind, *rules: Any) -> Primitive:
    """Make a primitive."""
    _BY_NAME[name] = Primitive(name, kind, *rules)
    return _BY_NAME[name]


#: A graph's array argument and its run-time scalar. The parameter is the position among them.
INPUT = define("input", "leaf", None, None)
SCALAR = define("scalar", "leaf", None, None)


# Elementwise


def aligned(shape: Shape, rank: int) -> Following:
    """Return the axes of a result that those of a broadcast operand run along."""
    return tuple([None if size == 1 else axis for axis, size in enumerate(shape, rank - len(shape))])


def _follows_broadcast(shapes: Sequence[Shape], result: Shape, *params: Any) -> list[Following]:
    return [aligned(shape, len(result)) for shape in shapes]


def _elementwise(name: str, run: Callable[..., Any] | None = None) -> Primitive:
    def call(backend: Backend, args: Sequence[Any], dtype: str) -> Any:
        return getattr(backend.xp, name)(*args)

    return define(
        name, "elementwise", lambda shapes: reduce(broadcast, shapes), run or call, _follows_broadcast
    )


#: Functions whose operands have the dtype of their result.
UNARY = frozenset(
    "abs acos acosh asin asinh atan atanh bitwise_invert ceil conj cos cosh erf erfc exp expm1 floor log "
    "log10 log1p log2 logical_not negative reciprocal round sign sin sinh sqrt square tan tanh trunc".split()
)
BINARY = frozenset(
    "add atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor copysign divide "
    "floor_divide hypot logaddexp logical_and logical_or logical_xor maximum minimum multiply nextafter pow "
    "remainder subtract".split()
)
#: Functions with a boolean result.
PREDICATES = frozenset(("isfinite", "isinf", "isnan", "signbit"))
COMPARISONS = frozenset(("equal", "greater", "greater_equal", "less", "less_equal", "not_equal"))

for _name in (*UNARY, *BINARY, *PREDICATES, *COMPARISONS):
    _elementwise(_name)
WHERE = _elementwise("where")
#: A cast, which to the same dtype is a copy.
ASTYPE = _elementwise(
    "astype", lambda backend, args, dtype: backend.xp.astype(args[0], backend.dtypes[dtype])
)
#: The second operand, a scalar, in the shape (and the chunks) of the first.
FULL_LIKE = _elementwise(
    "full_like", lambda backend, args, dtype: backend.xp.full_like(*args, dtype=backend.dtypes[dtype])
)
#: The two words of a Threefry block. A kernel that holds both computes their common part once.
THREEFRY = [
    _elementwise(f"threefry{word}", lambda backend, args, dtype, word=word: backend.xp.threefry(*args)[word])
    for word in range(2)
]


# Reductions. Their parameters are the sorted axes and keepdims.


def _reduced_shape(shapes: Sequence[Shape], axes: Shape, keepdims: bool) -> Shape:
    if keepdims:
        return tuple([1 if axis in axes else size for axis, size in enumerate(shapes[0])])
    return tuple([size for axis, size in enumerate(shapes[0]) if axis not in axes])


def _follows_reduction(
    shapes: Sequence[Shape], result: Shape, axes: Shape, keepdims: bool
) -> list[Following]:
    following: list[int | None] = []
    for axis, size in enumerate(shapes[0]):
        consumed = sum(each < axis for each in axes)
        place = len(result) + consumed if axis in axes else axis if keepdims else axis - consumed
        following.append(None if size == 1 else place)
    return [tuple(following)]


def _reduction(name: str) -> Primitive:
    def run(backend: Backend, args: Sequence[Any], dtype: str, axes: Shape, keepdims: bool) -> Any:
        result = getattr(backend.xp, name)(args[0], axis=axes, keepdims=keepdims)
        return backend.astype(result, dtype)  # sums of narrow integers are widened, and wrap back exactly

    return define(name, "reduction", _reduced_shape, run, _follows_reduction)


REDUCTIONS = {name: _reduction(name) for name in ("sum", "prod", "max", "min", "all", "any")}


# Views


def _arranged_shape(shapes: Sequence[Shape], order: Following) -> Shape:
    return tuple([1 if axis is None else shapes[0][axis] for axis in order])


def _arrange(backend: Backend, args: Sequence[Any], dtype: str, order: Following) -> Any:
    (x,) = args
    kept = [axis for axis in order if axis is not None]
    if len(kept) < x.ndim:
        x = backend.xp.squeeze(x, axis=tuple(axis for axis in range(x.ndim) if axis not in kept))
    if kept != (ascending := sorted(kept)):
        x = backend.xp.permute_dims(x, tuple(ascending.index(axis) for axis in kept))
    return x[tuple(None if axis is None else slice(None) for axis in order)] if None in order else x


def _follows_arrange(shapes: Sequence[Shape], result: Shape, order: Following) -> list[Following]:
    return [tuple([None if size == 1 else order.index(axis) for axis, size in enumerate(shapes[0])])]


#: Permutes axes, and adds and drops axes of size 1. ``order`` gives the source of each axis of the result.
ARRANGE = define("arrange", "view", _arranged_shape, _arrange, _follows_arrange)


def _expanded_shape(shapes: Sequence[Shape], sizes: tuple[int | None, ...]) -> Shape:
    shape = tuple([shapes[0][axis] if size is None else size for axis, size in enumerate(sizes, -len(sizes))])
    if broadcast(tuple(shapes[0]), shape) != shape:
        raise ValueError(f"shape {shapes[0]} does not broadcast to {shape}")
    return shape


#: A size of None is that of the operand.
BROADCAST_TO = define(
    "broadcast_to",
    "view",
    _expanded_shape,
    lambda backend, args, dtype, shape: backend.xp.broadcast_to(
        args[0], _expanded_shape([args[0].shape], shape)
    ),
    _follows_broadcast,
)


def _reshaped(shapes: Sequence[Shape], shape: tuple[int | None, ...]) -> Shape:
    return tuple([shapes[0][axis] if size is None else size for axis, size in enumerate(shape)])


#: A size of None is that of the operand's axis in the same place.
RESHAPE = define(
    "reshape",
    "view",
    _reshaped,
    lambda backend, args, dtype, shape: backend.xp.reshape(args[0], _reshaped([args[0].shape], shape)),
)


def _sliced_shape(shapes: Sequence[Shape], ranges: tuple[range | None, ...]) -> Shape:
    return tuple(
        [size if taken is None else len(taken) for size, taken in zip(shapes[0], ranges, strict=True)]
    )


def _slice(backend: Backend, args: Sequence[Any], dtype: str, ranges: tuple[range | None, ...]) -> Any:
    return backend.xp.getitem(
        args[0], tuple([slice(None) if each is None else as_slice(each) for each in ranges])
    )


#: Takes a range of indices along each axis, or with None, all of them.
SLICE = define("slice", "view", _sliced_shape, _slice)


# The rest


def _joined_shape(shapes: Sequence[Shape], axis: int) -> Shape:
    before, after = shapes[0][:axis], shapes[0][axis + 1 :]
    if any(len(s) != len(shapes[0]) or s[:axis] != before or s[axis + 1 :] != after for s in shapes):
        raise ValueError(f"shapes {list(shapes)} cannot be joined along axis {axis}")
    return (*before, sum(shape[axis] for shape in shapes), *after)


CONCAT = define(
    "concat", "other", _joined_shape, lambda backend, args, dtype, axis: backend.xp.concat(args, axis=axis)
)


def _product_shape(shapes: Sequence[Shape]) -> Shape:
    a, b = shapes
    if a[-1] != b[-2]:
        raise ValueError(f"matrices of shapes {a} and {b} cannot be multiplied")
    return (*broadcast(a[:-2], b[:-2]), a[-2], b[-1])


def _follows_product(shapes: Sequence[Shape], result: Shape) -> list[Following]:
    rank = len(result)
    a, b = (aligned(shape, rank) for shape in shapes)
    return [(*a[:-1], rank), (*b[:-2], rank, b[-1])]


#: The product of two stacks of matrices, each of rank 2 or more.
MATMUL = define(
    "matmul", "other", _product_shape, lambda backend, args, dtype: backend.xp.matmul(*args), _follows_product
)
