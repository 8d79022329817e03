"""Primitives that hold a function: an op, a checkpoint, a custom derivative, or a call of the library."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..ir.primitive import Primitive
from ..ir.trace import Call

#: An op, or a function that a transform made of one. On arrays, the compiler provides its ``impl``.
CALL = Primitive("call", "call", "*operands; call", expand=lambda args, dtype, call: call.function(*args))


def _known_results(args: Sequence[Any], call: Call, count: int) -> tuple[Any, ...]:
    return tuple(args[count:])


#: A function that the backward pass runs again. Its first ``count`` operands are the function's, and the rest
#: are its results, which are known already.
CHECKPOINT = Primitive(
    "checkpoint",
    "call",
    "*operands; call count",
    lambda backend, args, dtype, *params: _known_results(args, *params),
    expand=lambda args, dtype, *params: _known_results(args, *params),
)

#: ``backward(residuals, cotangents)`` gives a cotangent, or None, for each operand.
CustomBackward = Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]]


@dataclass(eq=False, slots=True)
class Custom:
    """A function from values to a tuple of them, with a derivative that the user chose."""

    name: str
    function: Callable[..., tuple[Any, ...]]
    #: ``forward(values, needs, level)`` gives the results, the residual values, and the backward function.
    forward: Callable[
        [Sequence[Any], tuple[bool, ...], int], tuple[tuple[Any, ...], list[Any], CustomBackward]
    ]

    def __repr__(self) -> str:
        return self.name


CUSTOM_VJP = Primitive(
    "custom_vjp",
    "call",
    "*operands; custom",
    lambda backend, args, dtype, custom: custom.function(*args),
    expand=lambda args, dtype, custom: custom.function(*args),
)


@dataclass(eq=False, slots=True)
class Opaque:
    """A function of the array library that has no primitive.

    It gives its results, and then for each operand its new value if it wrote to that one, or else None.
    """

    name: str
    function: Callable[..., tuple[Any, ...]]
    #: The same call on the arrays as they are, which gives its results alone. The first sets the fields below
    #: as ``function`` does, and the second is safe in any number of threads.
    probe: Callable[..., list[Any]]
    replay: Callable[..., list[Any]]
    #: Whether it may write to an operand, and whether the shapes of its results may depend on values.
    may_write: bool
    sized_by_values: bool
    #: A call sets these: the type of a result that is not an array, whether that one may vary smoothly with
    #: the operands, and whether some array of the result shares memory with the first operand.
    other: str = ""
    smooth: bool = False
    views: bool = False

    def __repr__(self) -> str:
        return self.name


LIBRARY = Primitive(
    "library", "library", "*operands; opaque", lambda backend, args, dtype, opaque: opaque.function(*args)
)
