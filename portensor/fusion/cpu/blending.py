"""The step that gathers elements and adds them up by weight, with no array between the two."""

import functools
import math
from typing import Any

from ...backends.dtypes import BITS
from ...tracing.graph import Graph, Node
from ...tracing.indexed import BLEND
from ..codegen.builder import suffix_of
from ..programs.steps import HostStep, Scalars, new_array
from ..settings import Settings
from .indexed import NativeStep
from .jit import VECTOR_BYTES, Compiled
from .routines import begin_part, pointer

# How many indices a part takes. With their weights they stay in the nearest cache for all the channels.
_PART_INDICES = 2048
# More taps than this are not unrolled.
_MOST_TAPS = 64


@functools.cache
def _blending(dtype: str, taps: int, lanes: int) -> Compiled:
    """Compile a blend of at least ``lanes`` points. A part is a run of the points of one item of the batch."""
    code, number, (channels, size, points, run, runs, *words) = begin_part(17)
    item, batch, first = BITS[dtype] // 8, number / runs, number % runs * run
    result, x, indices, weights = (pointer(words[i]) + batch * words[i + 1] for i in range(0, 12, 3))
    result_step, x_step, index_step, weight_step = words[2::3]
    bound = size.convert("trunc", "uint32")
    stop = code.where((number % runs).equals(runs - 1), points, first + run)
    with code.loop(0, channels) as channel, code.loop(first, stop, lanes) as start:
        point, plane = code.at_most(start, stop - lanes), x + channel * x_step  # The last vector overlaps.
        total = None
        for tap in range(taps):
            index = (indices + index_step * tap + point * 4).load("int32", lanes)
            places = code.emit(f"getelementptr i{8 * item}, {plane}, {index}", "ptr", lanes)
            found = code.call(
                f"llvm.masked.gather.{suffix_of(dtype, lanes)}.v{lanes}p0",
                [
                    places,
                    code.constant(1, "int32"),
                    index.view("uint32") < bound,
                    code.constant(0, dtype, lanes),
                ],
                dtype,
                lanes,
            )
            term = found * (weights + weight_step * tap + point * item).load(dtype, lanes)
            total = term if total is None else total + term
        assert total is not None
        (result + channel * result_step + point * item).store(total)
    return Compiled([(code, None)])


class BlendStep(NativeStep):
    @staticmethod
    def covers(graph: Graph, node: Node) -> bool:
        return node.dtype in ("float32", "float64") and graph.nodes[node.args[1]].dtype == "int32"

    def compute(self, values: dict[int, Any], scalars: Scalars, settings: Settings) -> Any:
        operands, (*batch, channels, points) = [values[node] for node in self.reads], self.shape
        size, taps, count = operands[0].shape[-1], operands[1].shape[-2], math.prod(batch)
        if taps > _MOST_TAPS or size >= 1 << 31:
            return super().compute(values, scalars, settings)
        result = new_array(self.machine, self.shape, self.node.dtype)
        arrays = [self.in_rows(x, (count, *x.shape[-2:]), scalars, settings) for x in (result, *operands)]
        lanes, run = VECTOR_BYTES // result.itemsize, _PART_INDICES // taps
        runs = max(1, points // run)
        words = [channels, size, points, run, runs]
        for x in arrays:
            words += [self.machine.address(x), *self.machine.strides(x)[:2]]
        routine = _blending(self.node.dtype, taps, lanes if points >= lanes else 1)
        self.launch(routine, count * runs, 4 * taps * math.prod(self.shape), words, settings)
        return result


STEPS: dict[Any, type[HostStep]] = {BLEND: BlendStep}
