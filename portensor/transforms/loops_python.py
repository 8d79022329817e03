"""A user's loop as a loop in Python. The body gets arrays of its own, as it does when it is traced once."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..backends import backend_of
from ..frontend.aliasing import alias_of, peek
from ..frontend.array import TracedArray
from ..frontend.functional import FunctionalScope
from ..frontend.guards import fingerprint
from ..frontend.namespace import array_namespace
from ..frontend.scope import Scope
from ..ir.trace import Tracer
from ..primitives.loops import holds, row
from .loops_carry import Carry, home_of


def writes_in_condition() -> TypeError:
    """Return the error for a condition that changes the carry."""
    return TypeError("while_loop: cond_fun writes to the carry, which only body_fun may change")


class _Copier:
    """Makes arrays that share no memory with any other. In a functional scope that costs nothing."""

    def __init__(self, outer: Scope, carry: Carry) -> None:
        names = {outer.backend.name, carry.backend.name} if isinstance(outer, FunctionalScope) else set()
        self.scope: Any = outer if len(names) == 1 or names == {"numpy", "dask"} else None
        self.carry = carry

    def own(self, x: Any, scalar: bool = False) -> Any:
        """Return a copy of an array, or with ``scalar`` a NumPy scalar."""
        if self.scope is not None:
            return self.scope.adopt(self.scope.reader()(x), scalar)
        if isinstance(x, (np.ndarray, np.generic)):
            return np.asarray(x)[()] if scalar else np.array(x)
        if isinstance(x, TracedArray):
            if x.scalar:
                return x if scalar else copy.copy(x[...])
            return x[()] if scalar and x.backend.scalar_results else copy.copy(x)
        return backend_of(x).snapshot(x)

    def first(self) -> list[Any]:
        """Return the carry of the first step."""
        return [self.carry.lazy(x) for x in map(self.own, self.carry.start(), self.carry.scalars)]

    def next(self, given: Sequence[Any], new: Sequence[Any], ys: Sequence[Any] = ()) -> list[Any]:
        """Return the carry of the next step. What was only written in place is not copied."""
        autograd = self.carry.backend.autograd
        # The library's tape may hold an array, and would object to the next write.
        watched = self.scope is None and autograd and autograd.watching(_known([*new, *ys]))
        free = set() if watched else set(map(id, given))
        leaves = []
        for x, scalar in zip(new, self.carry.scalars, strict=True):
            leaves.append(x if id(x) in free and not scalar and x.shape else self.own(x, scalar))
            free.discard(id(x))
        return leaves

    def rows(self, x: Any, order: range) -> Iterator[Any]:
        """Yield copies of an array's slices."""
        scalar = x.ndim == 1
        if self.scope is not None:
            value = self.scope.reader()(x)
            return (self.scope.adopt(row(value, index), scalar) for index in order)
        if not isinstance(x, TracedArray) and backend_of(x).autograd is not None:
            slices = backend_of(x).xp.unstack(x)  # The gradient of each single slice would be as large as x.
            return (self.own(slices[index]) for index in order)
        return (self.own(x[index, ...], scalar) for index in order)

    def last(self, leaves: Sequence[Any]) -> list[Any]:
        """Return the last carry, with arrays for NumPy's scalars."""
        if self.scope is not None:  # Its values may be the caller's, and may leave the scope as they are.
            return [copy.copy(self.own(x)) for x in leaves]
        return [self.own(x) if scalar else x for x, scalar in zip(leaves, self.carry.scalars, strict=True)]


def unchanged(outer: Scope, carry: Carry) -> list[Any]:
    """Return the leaves of the carry after no steps."""
    copier = _Copier(outer, carry)
    return copier.last(copier.first())


def _known(arrays: Sequence[Any]) -> list[Any]:
    return [x for x in map(peek, arrays) if not isinstance(x, Tracer)]


def _stacked(rows: Sequence[Any]) -> Any:
    if all(isinstance(y, (np.ndarray, np.generic)) for y in rows):
        return np.array(rows)
    return array_namespace(*rows).stack(rows)


def python_scan(
    outer: Scope,
    step: Callable[[Any, list[Any]], tuple[Any, Any]],
    carry: Carry,
    xs: Sequence[Any],
    length: int,
    reverse: bool,
) -> tuple[list[Any], list[Any], Any]:
    """Return the leaves of the last carry, and the leaves and the structure of the stacked results."""
    copier, direction = _Copier(outer, carry), -1 if reverse else 1
    leaves, order = copier.first(), range(length)[::direction]
    first: Any = None
    rows = []
    for _, *slices in zip(order, *[copier.rows(x, order) for x in xs], strict=True):
        new, y = step(carry.structure.unflatten(leaves), slices)
        ys, structure = carry.outputs(y, first)
        carry.notice(ys)
        new = carry.checked(new)
        rows.append([y if isinstance(y, np.generic) else copier.own(y) for y in ys])
        first = first or (rows[0], structure)
        leaves = copier.next(leaves, new, ys)
    return copier.last(leaves), list(map(_stacked, zip(*rows[::direction], strict=True))), first[1]


def _version(x: Any) -> Any:
    return alias_of(x).family[0] if isinstance(x, TracedArray) else fingerprint(x)


def _read_only(x: Any) -> Any:
    view = x.view()
    view.flags.writeable = False
    return view


def _goes_on(copier: _Copier, condition: Callable[[Any], Any], leaves: Sequence[Any]) -> bool:
    """Ask the condition. Copies of the carry would make a loop that fills an array take quadratic time."""
    given, watched = list(leaves), []
    for place, x in enumerate(leaves):
        if type(x) is np.ndarray:
            given[place] = _read_only(x)
        elif isinstance(x, TracedArray) and copier.scope is None:
            given[place] = copier.own(x, x.scalar)
        elif not isinstance(x, np.generic):
            watched.append((x, _version(x)))
    try:
        truth = copier.carry.truth(condition(copier.carry.structure.unflatten(given)))
    except ValueError as error:
        if "read-only" in str(error):
            raise writes_in_condition() from error
        raise
    if any(_version(x) != before for x, before in watched):
        raise writes_in_condition()
    return holds(peek(truth)) if type(truth) is not bool and home_of(truth).lazy else bool(truth)


def python_while(
    outer: Scope, condition: Callable[[Any], Any], body: Callable[[Any], Any], carry: Carry
) -> list[Any]:
    """Return the leaves of the last carry."""
    copier = _Copier(outer, carry)
    leaves = copier.first()
    while _goes_on(copier, condition, leaves):
        leaves = copier.next(leaves, carry.checked(body(carry.structure.unflatten(leaves))))
        if carry.backend.lazy:  # Each condition would otherwise compute all the steps before it again.
            leaves = carry.backend.persisted(leaves)
    return copier.last(leaves)
