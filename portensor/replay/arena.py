"""Memory for temporaries: where each lies in an arena, and the arenas that all recordings share."""

from __future__ import annotations

import bisect
from collections import defaultdict
from typing import Any, NamedTuple

from ..backends.buffer_pool import MIN_BYTES
from ..backends.numpy import BACKEND as NUMPY
from ..backends.numpy_internals import address_of

_LINE, _SMALL = 64, 1 << 12


def _rounded(size: int) -> int:
    """Small sizes come in a few classes. Large ones get an odd number of cache lines, so that they differ."""
    return 1 << max(size - 1, 15).bit_length() if size <= _SMALL else (-(-size // _LINE) | 1) * _LINE


class Allocator:
    """Gives out offsets, and reuses those that are given back."""

    def __init__(self, start: int) -> None:
        self.size = start
        self._small: defaultdict[int, list[int]] = defaultdict(list)
        #: The free ranges, in order.
        self._gaps: list[tuple[int, int]] = []

    def take(self, size: int) -> int:
        """Return the offset of some free bytes."""
        size = _rounded(size)
        if size <= _SMALL and (free := self._small[size]):
            return free.pop()
        if size > _SMALL and self._gaps:
            fitting = [
                (stop - start, place)
                for place, (start, stop) in enumerate(self._gaps)
                if stop - start >= size
            ]
            if fitting or self._gaps[-1][1] == self.size:
                start, stop = self._gaps.pop(place := min(fitting)[1] if fitting else -1)
                if start + size < stop:
                    self._gaps.insert(place, (start + size, stop))
                self.size = max(self.size, start + size)
                return start
        start = self.size + -self.size % min(size, _LINE)
        self.size = start + size
        return start

    def give_back(self, start: int, size: int) -> None:
        """Free what `take` gave."""
        size = _rounded(size)
        if size <= _SMALL:
            self._small[size].append(start)
            return
        stop, place = start + size, bisect.bisect(self._gaps, (start, 0))
        if place < len(self._gaps) and self._gaps[place][0] == stop:
            stop = self._gaps.pop(place)[1]
        if place and self._gaps[place - 1][1] == start:
            start = self._gaps.pop(place := place - 1)[0]
        self._gaps.insert(place, (start, stop))


class Arena(NamedTuple):
    """Memory that starts on a cache line."""

    memory: Any
    address: int
    size: int


#: The arenas that are too small for the buffer pool, one for each call that has run at the same time. A call
#: takes one and puts it back, which is atomic. So threads and forks need no lock.
IDLE: list[Arena] = []


def borrow(size: int) -> Arena:
    """Return an arena of at least some size, which nobody else is using."""
    try:
        if (arena := IDLE.pop()).size >= size:
            return arena
        del arena
    except IndexError:
        pass
    memory = NUMPY.empty((max(size, 1 << 16) + _LINE,), "uint8", (1,))
    memory = memory[-address_of(memory) % _LINE :]
    return Arena(memory, address_of(memory), len(memory))


def give_back(arena: Arena) -> None:
    """Keep an arena for the next call, if it is small. A large one goes to the pool as it dies."""
    if arena.size < MIN_BYTES - _LINE:
        IDLE.append(arena)
