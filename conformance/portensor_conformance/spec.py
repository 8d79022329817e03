"""A spec is data: what to call an op with, what it must give, and what it must refuse."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from hypothesis.strategies import SearchStrategy

from portensor.base.trees import tree_map


class Call:
    """The arguments of one call, with NumPy arrays wherever the op takes arrays.

    They may be nested in lists, tuples, dicts, dataclasses and containers.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs

    def map(self, function: Callable[[Any], Any]) -> "Call":
        """Return the call with ``function`` applied to each array, in order."""

        def visit(value: Any) -> Any:
            return tree_map(lambda leaf: function(leaf) if isinstance(leaf, np.ndarray) else leaf, value)

        args = [visit(value) for value in self.args]
        return Call(*args, **{name: visit(value) for name, value in self.kwargs.items()})

    def arrays(self) -> list[Any]:
        """Return the arrays, in order."""
        found: list[Any] = []
        self.map(found.append)
        return found

    def on(self, function: Callable[..., Any], arrays: Sequence[Any], **more: Any) -> Any:
        """Call ``function`` with other arrays in place of this call's."""
        remaining = iter(arrays)
        call = self.map(lambda _: next(remaining))
        return function(*call.args, **call.kwargs, **more)

    def __repr__(self) -> str:
        return f"Call({', '.join([*map(repr, self.args), *(f'{k}={v!r}' for k, v in self.kwargs.items())])})"


class Expected(NamedTuple):
    """A reference result, and the size of the terms that its rounding error grows with."""

    value: Any
    magnitude: Any


class Typed(NamedTuple):
    """A reference result whose dtype does not come from promotion."""

    value: Any
    #: A dtype's name, ``"integer"`` or ``"floating"`` for the backend's default of that kind, or ``"real"``
    #: or ``"complex"`` for that kind at the precision of the promoted dtype.
    dtype: str
    magnitude: Any = 0


Result = Expected | Typed


class Edge(NamedTuple):
    """A call with a fixed result, or a tuple of them. A result's dtype counts, unless it is a list."""

    call: Call
    result: Any


class Refusal(NamedTuple):
    """A call that must raise, and a pattern that the message must contain."""

    call: Call
    error: type[Exception]
    pattern: str


#: Given a way to run ops on NumPy arguments, and a call, returns two results that must agree.
Law = Callable[[Callable[..., Any], Call], tuple[Any, Any]]


@dataclass(frozen=True)
class Spec:
    """Everything that the checks know about one op."""

    op: Callable[..., Any]
    #: The dtypes it works in: as they come ("any") or at least floats ("floating"). "ordered" and "real" are
    #: the same two with complex numbers refused.
    domain: Literal["any", "ordered", "floating", "real"]
    #: Given a strategy for the dtype of each array, returns a strategy for calls.
    calls: Callable[[SearchStrategy[str]], SearchStrategy[Call]]
    #: Takes the op's arguments, with arrays of exact integers or of 64-bit floats. Never the op's own body.
    reference: Callable[..., Result | tuple[Result, ...]]
    #: The error allowed, in units of the dtype's epsilon times the reference's magnitude.
    ulps: float
    #: A typical call on finite floats, which leaves the first array's leading axis alone, or else its last.
    example: Call
    laws: Sequence[Law] = ()
    edges: Sequence[Edge] = ()
    refusals: Sequence[Refusal] = ()
    #: Calls with a fixed gradient for the first array, of the finite results weighted by 1, 2, 3 and so on.
    kinks: Sequence[Edge] = ()
    #: The place, among a call's arrays, of one that holds indices or a mask. It takes no part in promotion,
    #: unless a call gives floats there.
    indices: int | None = None
    #: The share of the usual examples that a run that is not full gives it, for an op with many kernels.
    pace: float = 1.0
    #: Whether it keeps the promises of the op decorator: promotion, lists, ``out``, errors that name it, and
    #: fusion. If not, a call's operands have one dtype of its domain, and it is called only as written.
    decorated: bool = True
    #: The dtypes to try it in, if not all.
    dtypes: Sequence[str] | None = None
    #: Moves floats of sizes from 0.5 to 2 into the op's domain and away from its poles, for finite
    #: differences.
    interior: Callable[[Any], Any] | None = None

    @property
    def name(self) -> str:
        return self.op.__name__

    def places(self, call: Call) -> list[int]:
        """Return the places of a call's arrays, but for its indices."""
        floats_only = not self.decorated and self.domain in ("floating", "real")
        return [
            place
            for place, x in enumerate(call.arrays())
            if x.dtype.kind in "fc" or not (floats_only or place == self.indices)
        ]

    def operands(self, call: Call) -> list[Any]:
        """Return a call's arrays, but for its indices."""
        return [call.arrays()[place] for place in self.places(call)]

    def changed(self, call: Call, function: Callable[[Any], Any]) -> Call:
        """Return a call with ``function`` applied to each array but its indices."""
        places = self.places(call)
        arrays = [function(x) if place in places else x for place, x in enumerate(call.arrays())]
        changed: Call = call.on(Call, arrays)
        return changed
