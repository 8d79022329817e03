"""How much of the suite to run. What a default run leaves out depends on names and the seed alone."""

import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from .spec import Spec
from .targets import Target

Way = Callable[..., Any]
#: The costliest of the checks that do not take turns anyway. A survey gives each to a fifth of the ops.
_COSTLY = {
    "numpy": ("batches", "derivatives"),
    "dask": ("edges", "repeatable"),
    "jax": ("refusals",),
}


class Effort(NamedTuple):
    """How many examples each property gets, the seed that draws them, and whether nothing takes turns."""

    examples: int = 24
    seed: int = 0
    full: int = 0
    #: Whether more checks take turns, for a quick look at every op on every backend.
    survey: int = 0
    #: The seed that chooses whose turn it is, if not `seed`. It changes no example.
    sample: int | None = None

    def _turn(self, spec: Spec) -> int:
        return zlib.crc32(spec.name.encode()) + (self.seed if self.sample is None else self.sample)

    def runs(self, check: str, spec: Spec, target: Target) -> bool:
        """Whether it is this op's turn for a check on a target."""
        if self.survey and not self.full and check in _COSTLY.get(target.name, ()):
            return self._turn(spec) % 5 == 0
        if self.full or check not in target.in_turns:
            return True
        return (self._turn(spec) + target.in_turns[check]) % (max(target.in_turns.values()) + 1) == 0

    def examples_for(self, spec: Spec, target: Target, share: float) -> int:
        """Return the number of examples for a check that gets some share of the usual ones."""
        return max(3, round(self.examples * share * target.pace * (1 if self.full else spec.pace)))

    def some(self, ways: Iterable[Way], spec: Spec, target: Target, case: int) -> list[Way]:
        """Return the ways to make one of a check's calls: all of them, or where they are slow, the next."""
        every = [target.at_once(way) for way in ways]
        return every if self.full or not target.one_way else [every[(self._turn(spec) + case) % len(every)]]
