"""The steps that run recurrences over a chain of states. A part takes one chain through the whole of time."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...backends.chains import MOVES
from ...backends.dtypes import BITS
from ...backends.numpy import BACKEND as NUMPY
from ...tracing.indexed import FLOW, PATH_SUMS
from ..codegen.builder import Value
from ..codegen.expressions import emit, from_memory
from ..programs.steps import HostStep, Scalars, new_array
from ..settings import Settings
from .indexed import NativeStep
from .jit import VECTOR_BYTES, Compiled
from .routines import begin_part, pointer

_MARGIN = MOVES[-1]
#: From what each move brings and the operands, to the result and what it sends along each move.
_Turn = Callable[[Sequence[Value], Sequence[Value]], tuple[Value, Sequence[Value]]]


def _summing(brought: Sequence[Value], now: Sequence[Value]) -> tuple[Value, Sequence[Value]]:
    code, dtype = now[0].code, now[0].dtype
    sources = [*brought[:2], code.where(now[1], brought[2], -math.inf)]
    top = functools.reduce(lambda a, b: emit("maximum", dtype, [a, b]), sources)
    # Beside the greatest, whose exponential is 1, anything lower is lost, and would only be slow to compute.
    lowest = -float(BITS[dtype])
    a, b, c = (emit("exp", dtype, [code.at_least(each - top, lowest)]) for each in sources)
    sums = code.where(top.equals(-math.inf), top, top + emit("log", dtype, [a + b + c])) + now[0]
    return sums, [sums] * len(MOVES)


def _returning(brought: Sequence[Value], now: Sequence[Value]) -> tuple[Value, Sequence[Value]]:
    y = now[0] + (brought[0] + brought[1] + brought[2])
    return y, [share * y for share in now[1:]]


@functools.cache
def _scanning(turn: _Turn, dtypes: tuple[str, ...], lanes: int, direction: int) -> Compiled:
    """Compile a recurrence whose moves go in a ``direction`` along chains of at least ``lanes`` states.

    Each array, the result first, has an address and steps in time and from chain to chain. A chain's scratch
    memory has a row between margins for each move, twice over: times read one set and write the other.
    """
    code, chain, (times, states, scratch, *words) = begin_part(6 + 3 * len(dtypes))
    dtype, item = dtypes[0], BITS[dtypes[0]] // 8
    row = (states + 2 * _MARGIN) * item
    rows = pointer(scratch) + chain * row * (2 * len(MOVES)) + _MARGIN * item
    with code.loop(0, times) as time:
        read, written = (rows + (each & 1) * row * len(MOVES) for each in (time, time + 1))
        result, *operands = (
            pointer(words[i]) + time * words[i + 1] + chain * words[i + 2] for i in range(0, len(words), 3)
        )
        with code.loop(0, states, lanes) as start:
            state = code.at_most(start, states - lanes)  # The last vector overlaps the one before.
            brought = [(read + row * k + (state - direction * k) * item).load(dtype, lanes) for k in MOVES]
            now = [
                from_memory((x + state).load("uint8", lanes), each)
                if each == "bool"
                else (x + state * item).load(dtype, lanes)
                for x, each in zip(operands, dtypes, strict=True)
            ]
            value, sent = turn(brought, now)
            (result + state * item).store(value)
            for move, each in zip(MOVES, sent, strict=True):
                (written + row * move + state * item).store(each)
    return Compiled([(code, None)])


class ChainStep(NativeStep):
    """Path sums, and the flow back that is their derivative."""

    def compute(self, values: dict[int, Any], scalars: Scalars, settings: Settings) -> Any:
        sums, dtype = self.node.primitive is PATH_SUMS, self.node.dtype
        if not sums and not self.node.params[0]:
            return super().compute(values, scalars, settings)
        times, chains, states = self.shape[0], math.prod(self.shape[1:-1]), self.shape[-1]
        result = new_array(self.machine, self.shape, dtype)
        arrays = [
            self.in_rows(x, (x.shape[0], chains, states), scalars, settings)
            for x in (result, *[values[node] for node in self.reads])
        ]
        scratch = np.full((chains, 2, len(MOVES), states + 2 * _MARGIN), -math.inf if sums else 0, dtype)
        scratch[:, 0, :, _MARGIN] = 0
        words = [times, states, NUMPY.address(scratch)]
        for x in arrays:
            address, (time, chain, _) = self.machine.address(x), self.machine.strides(x)
            time *= x.shape[0] > 1
            words += [address, time, chain] if sums else [address + (times - 1) * time, -time, chain]
        lanes = min(2 * VECTOR_BYTES // result.itemsize, 1 << states.bit_length() - 1)
        dtypes = tuple([self.graph.nodes[node].dtype for node in self.reads])
        routine = _scanning(_summing if sums else _returning, dtypes, lanes, 1 if sums else -1)
        self.launch(routine, chains, 32 * math.prod(self.shape), words, settings)
        return result


STEPS: dict[Any, type[HostStep]] = {FLOW: ChainStep, PATH_SUMS: ChainStep}
