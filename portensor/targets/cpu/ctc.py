"""Custom kernels for the CTC recurrence. A part runs one sequence through all its time steps."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...backends.numpy import BACKEND as NUMPY
from ...base.dtypes import BITS
from ...base.settings import Settings
from ...compiler.llvm.builder import Value
from ...compiler.llvm.expressions import emit, from_memory
from ...compiler.steps import LibraryCallStep, Scalars, new_array
from ...primitives.ctc import CTC_FLOW, CTC_FORWARD, MOVES
from .custom_kernels import begin_part, pointer
from .gather_scatter import CustomKernelStep
from .jit import VECTOR_BYTES, Compiled

_HALO = MOVES[-1]
#: Scan body: ``(incoming value per transition, operands) -> (result, outgoing value per transition)``.
_ScanBody = Callable[[Sequence[Value], Sequence[Value]], tuple[Value, Sequence[Value]]]


def _forward(incoming: Sequence[Value], now: Sequence[Value]) -> tuple[Value, Sequence[Value]]:
    code, dtype = now[0].code, now[0].dtype
    sources = [*incoming[:2], code.where(now[1], incoming[2], -math.inf)]
    top = functools.reduce(lambda a, b: emit("maximum", dtype, [a, b]), sources)
    # The largest term is exp(0) = 1. Terms below this bound cannot change the sum, and are slow to compute.
    lowest = -float(BITS[dtype])
    a, b, c = (emit("exp", dtype, [code.at_least(each - top, lowest)]) for each in sources)
    sums = code.where(top.equals(-math.inf), top, top + emit("log", dtype, [a + b + c])) + now[0]
    return sums, [sums] * len(MOVES)


def _backward(incoming: Sequence[Value], now: Sequence[Value]) -> tuple[Value, Sequence[Value]]:
    y = now[0] + (incoming[0] + incoming[1] + incoming[2])
    return y, [share * y for share in now[1:]]


@functools.cache
def _compile_recurrence(body: _ScanBody, dtypes: tuple[str, ...], lanes: int, direction: int) -> Compiled:
    """Compile a recurrence whose transitions go in ``direction``, over at least ``lanes`` states.

    Each array, the result first, has an address, a time stride and a sequence stride. A sequence's scratch
    has one row with a halo for each transition, and is double-buffered between time steps.
    """
    code, sequence, (times, states, scratch, *words) = begin_part(6 + 3 * len(dtypes))
    dtype, item = dtypes[0], BITS[dtypes[0]] // 8
    row = (states + 2 * _HALO) * item
    rows = pointer(scratch) + sequence * row * (2 * len(MOVES)) + _HALO * item
    with code.loop(0, times) as time:
        read, written = (rows + (each & 1) * row * len(MOVES) for each in (time, time + 1))
        result, *operands = (
            pointer(words[i]) + time * words[i + 1] + sequence * words[i + 2] for i in range(0, len(words), 3)
        )
        with code.loop(0, states, lanes) as start:
            state = code.at_most(start, states - lanes)  # The last vector overlaps the one before.
            incoming = [(read + row * k + (state - direction * k) * item).load(dtype, lanes) for k in MOVES]
            now = [
                from_memory((x + state).load("uint8", lanes), each)
                if each == "bool"
                else (x + state * item).load(dtype, lanes)
                for x, each in zip(operands, dtypes, strict=True)
            ]
            value, outgoing = body(incoming, now)
            (result + state * item).store(value)
            for move, each in zip(MOVES, outgoing, strict=True):
                (written + row * move + state * item).store(each)
    return Compiled([(code, None)])


class CtcStep(CustomKernelStep):
    """The CTC forward recurrence, and the backward one that is its derivative."""

    def compute(self, values: dict[int, Any], scalars: Scalars, settings: Settings) -> Any:
        sums, dtype = self.node.primitive is CTC_FORWARD, self.node.dtype
        if not sums and not self.node.params[0]:
            return super().compute(values, scalars, settings)
        times, sequences, states = self.shape[0], math.prod(self.shape[1:-1]), self.shape[-1]
        result = new_array(self.target, self.shape, dtype)
        arrays = [
            self.in_rows(x, (x.shape[0], sequences, states), scalars, settings)
            for x in (result, *[values[node] for node in self.reads])
        ]
        scratch = np.full((sequences, 2, len(MOVES), states + 2 * _HALO), -math.inf if sums else 0, dtype)
        scratch[:, 0, :, _HALO] = 0
        words = [times, states, NUMPY.address(scratch)]
        for x in arrays:
            address, (time, sequence, _) = self.target.address(x), self.target.strides(x)
            time = time if x.shape[0] > 1 else 0
            words += [address, time, sequence] if sums else [address + (times - 1) * time, -time, sequence]
        lanes = min(2 * VECTOR_BYTES // result.itemsize, 1 << states.bit_length() - 1)
        dtypes = tuple([self.graph.nodes[node].dtype for node in self.reads])
        kernel = _compile_recurrence(_forward if sums else _backward, dtypes, lanes, 1 if sums else -1)
        self.launch(kernel, sequences, 32 * math.prod(self.shape), words, settings)
        return result


STEPS: dict[Any, type[LibraryCallStep]] = {CTC_FLOW: CtcStep, CTC_FORWARD: CtcStep}
