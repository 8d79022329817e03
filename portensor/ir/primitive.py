"""The record of a primitive, with all its rules. Primitives never promote.

A VJP rule is ``rule(xp, g, ...)``, and gives one operand's cotangent from the result's. It names whatever
else it needs as its other parameters, and the tape keeps nothing more:

- any operand or parameter in the primitive's ``signature``;
- ``y``, the result;
- ``shape``, the shape of this operand, or for a primitive of ``*operands`` alone, ``shapes``.

With several results, ``g`` is a list that has None for the unused. A cotangent may differ from its operand by
broadcasting and in dtype. The convention is JAX's: a holomorphic function gives ``g * f'(z)``.
"""

import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from ..backends.base import Backend, add_portable
from ..base.types import Shape

#: For each axis of an operand, the axis of the result that it runs along. Numbers past the result's rank
#: are axes that the primitive consumes. None is an axis of size 1, which is broadcast or dropped.
IndexingMap: TypeAlias = tuple[int | None, ...]
#: The compiler takes the first five. A library primitive always runs on the array library, and a call holds
#: a function of other primitives.
Kind: TypeAlias = Literal["leaf", "elementwise", "reduction", "view", "other", "library", "call"]
Rule: TypeAlias = Callable[..., Any]

#: Every primitive, by name.
PRIMITIVES: dict[str, "Primitive"] = {}


class Vjp(NamedTuple):
    """A VJP rule, with what picks its arguments from ``(y, shape, shapes, *operands, *params)``."""

    rule: Rule
    pick: Callable[[tuple[Any, ...]], tuple[Any, ...]]


def _with_picker(rule: Rule, names: Sequence[str]) -> Vjp:
    wanted = list(inspect.signature(rule).parameters)[2:]
    places = [names.index(name) for name in wanted]
    start = places[0] if places else 0
    # With one index, itemgetter would not give a tuple.
    pick = operator.itemgetter(*places if len(places) > 1 else [slice(start, start + len(places))])
    return Vjp(rule, pick)


@dataclass(eq=False, slots=True)
class Primitive:
    """An operation on arrays with static parameters. Making one registers it."""

    name: str
    kind: Kind
    #: The names of the operands, a semicolon, and the names of the parameters. The last operand may be
    #: ``*name``, for any number of them.
    signature: str = "x"
    #: ``impl(backend, operands, dtype, *params)``. The default calls the namespace's function of this name.
    impl: Rule = None  # type: ignore[assignment]
    #: ``portable(xp, *operands, *params)``, in the standard's terms. It becomes a function of every
    #: namespace, and a transform that finds no rule of its own traces it.
    portable: Rule | None = None
    #: ``shape(operand_shapes, *params)``, which raises ``ValueError`` if they do not fit.
    shape: Callable[..., Shape] = None  # type: ignore[assignment]
    #: The result's dtype, ``"index"`` for the default integer, or None if it is the first operand's.
    dtype: str | None = None
    #: ``indexing(operand_shapes, result_shape, *params)``, or None if no axis is known to be independent.
    indexing: Callable[..., Sequence[IndexingMap]] | None = None
    #: A rule for each of the first few operands, with None for a derivative of 0. For a primitive of
    #: ``*operands`` alone, one rule gives all the cotangents.
    vjp: Sequence[Rule | None] | None = None
    #: The operands in each of which it is linear.
    linear: tuple[int, ...] = ()
    #: ``jvp(xp, tangents, *operands, *params)``. Most follow from ``linear`` or from ``vjp``.
    jvp: Rule | None = None
    #: ``batch(call, *params)``, for a `BatchedCall`. The result has the batch axis first. A rule may also
    #: give a function like ``portable`` to trace, or None for a loop over the examples.
    batch: Rule | None = None
    #: ``expand(operands, dtype, *params)`` restates a call for the compiler, or gives None to keep it.
    expand: Rule | None = None
    #: Whether its VJP is worth a kernel on large arrays.
    fuses: bool = False

    #: The number of operands before any ``*name``, whether there is one, and the number of parameters.
    arity: int = field(init=False)
    variadic: bool = field(init=False)
    param_count: int = field(init=False)
    rules: tuple[Vjp | None, ...] | None = field(init=False)

    def __post_init__(self) -> None:
        operands, _, params = (each.split() for each in self.signature.partition(";"))
        self.variadic = any(name.startswith("*") for name in operands)
        self.arity, self.param_count = len(operands) - self.variadic, len(params)
        names = ["y", "shape", "shapes", *[name.lstrip("*") for name in operands], *params]
        self.rules = None
        if self.vjp is not None:
            self.rules = tuple([_with_picker(rule, names) if rule else None for rule in self.vjp])
        if self.impl is None:
            self.impl = self._from_namespace
        PRIMITIVES[self.name] = self
        if self.portable is not None:
            add_portable(self.name, self.portable)

    def _from_namespace(self, backend: Backend, args: Sequence[Any], dtype: str, *params: Any) -> Any:
        return getattr(backend.xp, self.name)(*args, *params)

    def __reduce__(self) -> tuple[Any, ...]:
        return primitive, (self.name,)

    def __repr__(self) -> str:
        return self.name


def primitive(name: str) -> Primitive:
    """Look a primitive up by name."""
    return PRIMITIVES[name]


#: A graph's array argument and its run-time scalar. The parameter is the position among them.
INPUT = Primitive("input", "leaf", "; position")
SCALAR = Primitive("scalar", "leaf", "; position")
#: One of the results of a node that has several.
RESULT = Primitive(
    "result",
    "other",
    "results; position result_shape",
    lambda backend, args, dtype, position, shape: args[0][position],
    shape=lambda shapes, position, shape: shape,
)
