"""A finished recording, which runs on any memory of the right layout."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

from ..backends import Backend
from ..base.settings import SETTINGS
from ..ir.errors import JitError
from ..targets.cpu.pool import thread_count, wake
from ..targets.cpu.walker import SLOT_SHIFT, Frame, walker
from . import arena as arenas
from .nodes import Node
from .schedule import schedule
from .table import ARENA, FIRST_ARRAY, Table
from .trace import JitTrace


class Executable:
    """The table of a recording. A call gives it the addresses of its arrays, and its numbers."""

    def __init__(
        self, trace: JitTrace, arrays: Sequence[Node], numbers: Sequence[Node], kept: Sequence[Node]
    ) -> None:
        """``arrays`` are the buffers of the arguments and the results, and ``kept`` the states to compute."""
        if len(arrays) + FIRST_ARRAY >= 1 << 64 - SLOT_SHIFT:
            raise JitError(f"jit: {len(arrays):,} arguments and results are too many; stack some of them")
        head = len(Frame) + FIRST_ARRAY + len(arrays)
        for slot, node in enumerate(arrays, FIRST_ARRAY):
            node.slot = slot
        for place, node in enumerate(numbers, head):
            node.slot, node.start = ARENA, 8 * place
        table = Table(schedule(trace.blocks[0], kept))
        self.words, self.actions, self.arena_size = table.finish(8 * (head + len(numbers)))
        self.rows, self.threaded, self.backend = len(table.rows), table.threaded, trace.backend
        #: What the table points at.
        self.owners = {row.descriptor for row in table.rows}, [x.array for x in trace.fixed if x.start >= 0]
        self.start, self.walk = self.words.buffer_info()[0], walker().walk
        formats = "".join("d" if node.dtype == "float64" else "q" for node in numbers)
        self.pack = struct.Struct(f"{head}Q{formats}").pack_into

    def run(self, addresses: Sequence[int], numbers: Sequence[Any]) -> None:
        """Replay the program."""
        arena = arenas.borrow(self.arena_size)
        team = _team(self.backend) if self.threaded else (0, 0, 0, 1)
        self.pack(arena.memory, 0, *team, 0, arena.address, *addresses, *numbers)
        if row := self.walk(self.start, arena.address):
            self.backend.without_warnings(self._resume, row, (0, arena.address, *addresses), team[-1])
        arenas.give_back(arena)

    def _resume(self, row: int, bases: Sequence[int], threads: int) -> None:
        """Do what the walker stopped for, until it ends. It also stops now and then, for Ctrl-C."""
        while row:
            if row & 1:
                row -= 1
                if (action := self.actions.get(row - self.start)) is not None:
                    action.function(
                        *[at(bases[slot] + offset, *layout) for at, slot, offset, *layout in action.operands]
                    )
                else:
                    wake(threads - 1)
            elif row & 2:
                raise MemoryError
            row = self.walk(row, bases[ARENA])


def _team(backend: Backend) -> tuple[int, int, int, int]:
    """Return the words of `Frame`."""
    openmp = backend.openmp
    threads = thread_count(openmp) if SETTINGS.get().threaded else 1
    if threads > 1 and openmp and (entry := openmp.entry()):
        return 0, entry, openmp.threads(), threads
    return wake(0) if threads > 1 else 0, 0, 0, threads
