"""Custom kernels for pad and col2im. Both work on one plane at a time."""

import functools
import itertools
import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from ...base.dtypes import BITS
from ...base.settings import Settings
from ...compiler.llvm.builder import Value
from ...compiler.steps import LibraryCallStep, Scalars, new_array, reshaped
from ...primitives.windows import COL2IM, PAD
from .custom_kernels import begin_part, pointer
from .gather_scatter import CustomKernelStep
from .jit import VECTOR_BYTES, Compiled

_PART_ELEMENTS = 1 << 16


@functools.cache
def _compile_pad_or_col2im(dtype: str, adds: bool, loops: int, spacing: int | None) -> Compiled:
    """Compile loops that fill a result's planes, then copy the source in, or add it if positions repeat.

    Each loop has a size, a source stride and a result stride. The first is over the planes, of which a part
    takes a run. With a ``spacing``, the last is contiguous in the source and has that stride in the result.
    """
    code, number, (source, result, run, start, fill, *words) = begin_part(5 + 3 * loops)
    item = BITS[dtype] // 8
    (planes, plane_step, plane_bytes), *middle, (width, step, result_step) = zip(
        *[iter(words)] * 3, strict=True
    )
    widths = [VECTOR_BYTES // item, VECTOR_BYTES // item // 2]

    def in_vectors(count: Value, room: Value, widths: Sequence[int]) -> Any:
        done = code.constant(0)
        for lanes in (*widths, 0):
            stop = room & -lanes if lanes else count
            with code.loop(done, stop, lanes or 1) as index:
                yield index, lanes
            done = stop

    with ExitStack() as nest:
        plane = nest.enter_context(code.loop(number * run, code.at_most((number + 1) * run, planes)))
        source, result = pointer(source) + plane * plane_step, pointer(result) + plane * plane_bytes
        fill = fill if item == 8 else fill.convert("trunc", f"int{8 * item}")
        for index, lanes in in_vectors(plane_bytes / item, plane_bytes / item, [4 * widths[0], widths[0]]):
            (result + index * item).store(fill.splat(lanes))
        result += start
        for size, source_stride, result_stride in middle:
            index = nest.enter_context(code.loop(0, size))
            source, result = source + index * source_stride, result + index * result_stride
        # With gaps, a vector covers the one after its last element too, so the final element goes alone.
        for index, lanes in in_vectors(width, width - (spacing == 2), widths if spacing else []):
            terms, target = (source + index * step).load(dtype, lanes), result + index * result_step
            if lanes and spacing == 2:
                terms = terms.shuffle(
                    [lanes if lane % 2 else lane // 2 for lane in range(2 * lanes)], terms.like(0)
                )
            target.store(target.load(dtype, terms.lanes) + terms if adds else terms)
    return Compiled([(code, None)])


class _Placing(CustomKernelStep):
    def placed(
        self, x: Any, steps: Sequence[int], inner: Sequence[int], start: int, fill: Any, *context: Any
    ) -> Any:
        """Put the last axes of ``x`` into the result's planes, where they take these steps in elements.

        The innermost loop is one of the ``inner`` axes: a contiguous one, unless it is short.
        """
        item, dtype = x.itemsize, self.node.dtype
        planes = math.prod(x.shape[: -len(steps)])
        x = reshaped(self.target, x, (planes, *x.shape[-len(steps) :]), *context)
        targets = [step * item for step in (math.prod(self.shape) // planes, *steps)]
        loops = list(zip(x.shape, self.target.strides(x), targets, strict=True))
        loops.append(
            loops.pop(max(inner, key=lambda i: (loops[i][1] == item and loops[i][0] >= 8, loops[i][0])))
        )
        adds = self.node.primitive is COL2IM
        spacing = loops[-1][2] // item if loops[-1][1] == item and loops[-1][2] <= (1 + adds) * item else None
        result = new_array(self.target, self.shape, dtype)
        run = max(1, _PART_ELEMENTS // math.prod(x.shape[1:]))
        bits = int(np.asarray(fill, dtype).view(f"i{item}"))
        words = [*map(self.target.address, (x, result)), run, start * item, bits, *itertools.chain(*loops)]
        kernel = _compile_pad_or_col2im(dtype, adds, len(loops), spacing)
        self.launch(kernel, -(-planes // run), 4 * math.prod(x.shape), words, context[1])
        return result


def _steps_along(lengths: Sequence[int]) -> list[int]:
    return [math.prod(lengths[axis + 1 :]) for axis in range(len(lengths))]


class PadStep(_Placing):
    def compute(self, values: dict[int, Any], scalars: Scalars, settings: Settings) -> Any:
        margins, fill = self.node.params
        first = min([axis for axis, widths in enumerate(margins) if any(widths)], default=0)
        steps = _steps_along(self.shape[first:])
        start = sum(before * step for (before, _), step in zip(margins[first:], steps, strict=True))
        return self.placed(values[self.reads[0]], steps, [-1], start, fill, scalars, settings)


class Col2imStep(_Placing):
    def compute(self, values: dict[int, Any], scalars: Scalars, settings: Settings) -> Any:
        lengths, strides, dilations = self.node.params
        steps = [a * b for a, b in zip((*dilations, *strides), _steps_along(lengths) * 2, strict=True)]
        return self.placed(values[self.reads[0]], steps, [-1, -1 - len(lengths)], 0, 0, scalars, settings)


STEPS: dict[Any, type[LibraryCallStep]] = {COL2IM: Col2imStep, PAD: PadStep}
