"""What a batching rule is given, and the rules that many primitives share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..base.types import Shape
from .primitive import PRIMITIVES, IndexingMap, Primitive, Rule
from .trace import bind, dtype_of


def arranged(x: Any, order: Sequence[int | None]) -> Any:
    """Permute a value's axes. None adds an axis of size 1, and an axis that is left out must have size 1."""
    if list(order) == list(range(len(x.shape))):
        return x
    return bind(PRIMITIVES["arrange"], (x,), dtype_of(x), tuple(order))


def moved(x: Any, source: int, destination: int) -> Any:
    """Move one axis of a value."""
    order = list(range(len(x.shape)))
    order.insert(destination % len(order), order.pop(source))
    return arranged(x, order)


def stretched(x: Any, shape: Shape) -> Any:
    """Broadcast a value."""
    return x if x.shape == shape else bind(PRIMITIVES["broadcast_to"], (x,), dtype_of(x), tuple(shape))


def with_shape(x: Any, shape: Shape) -> Any:
    """Reshape a value."""
    if x.shape == shape:
        return x
    if [size for size in shape if size != 1] != [size for size in x.shape if size != 1]:
        return bind(PRIMITIVES["reshape"], (x,), dtype_of(x), tuple(shape))
    sources = (axis for axis, size in enumerate(x.shape) if size != 1)
    order: IndexingMap = tuple([None if size == 1 else next(sources) for size in shape])
    return arranged(x, order)


class BatchedCall(NamedTuple):
    """A primitive's operands, of which the ``mapped`` ones have a batch axis in front."""

    primitive: Primitive
    args: Sequence[Any]
    mapped: Sequence[bool]
    dtype: str
    size: int

    def again(self, args: Sequence[Any], *params: Any) -> Any:
        """Bind the same primitive."""
        return bind(self.primitive, args, self.dtype, *params)

    def shapes(self) -> list[Shape]:
        """Return the operands' shapes for one example."""
        return [tuple(getattr(x, "shape", ())[m:]) for x, m in zip(self.args, self.mapped, strict=True)]

    def all_mapped(self) -> list[Any]:
        """Return the operands, with the others broadcast along the batch."""
        pairs = zip(self.args, self.mapped, strict=True)
        return [x if mapped else stretched(x, (self.size, *x.shape)) for x, mapped in pairs]

    def aligned(self) -> list[Any]:
        """Return the operands such that they broadcast as those of one example do."""
        rank = max(map(len, self.shapes()))
        return [
            arranged(x, (0, *[None] * (rank + 1 - len(x.shape)), *range(1, len(x.shape)))) if mapped else x
            for x, mapped in zip(self.args, self.mapped, strict=True)
        ]


def broadcasting(call: BatchedCall, *params: Any) -> Any:
    """The rule for a primitive whose leading axes broadcast."""
    return call.again(call.aligned(), *params)


def stacking(call: BatchedCall, *params: Any) -> Any:
    """The rule for a primitive that takes any leading axes, which do not broadcast."""
    return call.again(call.all_mapped(), *params)


def shifting(place: int) -> Rule:
    """Return the rule for a primitive whose parameter at ``place`` is an axis or a tuple of them."""

    def rule(call: BatchedCall, *params: Any) -> Any:
        axes = params[place]
        axes = tuple([axis + 1 for axis in axes]) if isinstance(axes, tuple) else axes + 1
        return call.again(call.all_mapped(), *params[:place], axes, *params[place + 1 :])

    return rule
