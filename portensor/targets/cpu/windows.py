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
from ...base.slicing import span
from ...compiler.llvm.builder import Value
from ...compiler.steps import LibraryCallStep, Scalars, copy_into, reshaped
from ...primitives.windows import COL2IM, PAD
from .custom_kernels import begin_part, pointer
from .gather_scatter import CustomKernelStep, one_step
from .jit import VECTOR_BYTES, Compiled

_PART_ELEMENTS = 1 << 16
# Rows of this many elements are worth transposing in blocks.
_LONG_ROW = 8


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
        done = code.constant(0)
        if spacing and not adds:  # A copy can end with a vector that overlaps the one before.
            for lanes in widths:
                with code.when(done.equals(0) & (width >= lanes)), code.loop(0, width, lanes) as index:
                    offset = code.at_most(index, width - lanes) * item
                    (result + offset).store((source + offset).load(dtype, lanes))
                done = code.where(width >= lanes, width, done)
            width -= done
        # With gaps, a vector covers the one after its last element too, so the final element goes alone.
        for index, lanes in in_vectors(width, width - (spacing == 2), widths if spacing and adds else []):
            terms, target = (source + index * step).load(dtype, lanes), result + index * result_step
            if lanes and spacing == 2:
                terms = terms.shuffle(
                    [lanes if lane % 2 else lane // 2 for lane in range(2 * lanes)], terms.like(0)
                )
            target.store(target.load(dtype, terms.lanes) + terms if adds else terms)
    return Compiled([(code, None)])


class _Placing(CustomKernelStep):
    writes_into = True

    def placed(
        self,
        values: dict[int, Any],
        steps: Sequence[int],
        inner: Sequence[int],
        start: int,
        fill: Any,
        *context: Any,
    ) -> Any:
        """Put the last axes of the operand into the result's planes, where they take these steps in elements.

        The innermost loop is one of the ``inner`` axes: a contiguous one, unless it is short.
        """
        x, dtype = values[self.reads[0]], self.node.dtype
        item = x.itemsize
        planes = math.prod(x.shape[: -len(steps)])
        x = reshaped(self.target, x, (planes, *x.shape[-len(steps) :]), *context)
        targets = [step * item for step in (math.prod(self.shape) // planes, *steps)]
        loops = list(zip(x.shape, self.target.strides(x), targets, strict=True))
        loops.append(
            loops.pop(max(inner, key=lambda i: (loops[i][1] == item and loops[i][0] >= 8, loops[i][0])))
        )
        adds = self.node.primitive is COL2IM
        spacing = loops[-1][2] // item if loops[-1][1] == item and loops[-1][2] <= (1 + adds) * item else None
        result = self.new_result(values)
        run = max(1, _PART_ELEMENTS // math.prod(x.shape[1:]))
        bits = int(np.asarray(fill, dtype).view(f"i{item}"))
        words = [*map(self.target.address, (x, result)), run, start * item, bits, *itertools.chain(*loops)]
        kernel = _compile_pad_or_col2im(dtype, adds, len(loops), spacing)
        self.launch(kernel, -(-planes // run), 4 * math.prod(x.shape), words, context[1])
        return result


def _steps_along(lengths: Sequence[int]) -> list[int]:
    return [math.prod(lengths[axis + 1 :]) for axis in range(len(lengths))]


class PadStep(_Placing):
    def _around_copy(self, values: dict[int, Any], scalars: Scalars, settings: Settings) -> Any:
        """Fill the margins alone. An ordinary kernel, which can transpose, copies the inside."""
        x, (margins, fill), result = values[self.reads[0]], self.node.params, self.new_result(values)
        host, value = self.target.tile_view(result), np.asarray(fill, self.node.dtype)
        inside = [slice(before, before + size) for (before, _), size in zip(margins, x.shape, strict=True)]
        for axis, each in enumerate(inside):
            host[span(axis, None, each.start)] = host[span(axis, each.stop, None)] = value
        copy_into(self.target, x, result[tuple(inside)], scalars, settings)
        return result

    def compute(self, values: dict[int, Any], scalars: Scalars, settings: Settings) -> Any:
        x, (margins, fill) = values[self.reads[0]], self.node.params
        if x.ndim > 1 and self.target.strides(x)[-1] != x.itemsize and x.shape[-1] >= _LONG_ROW:
            return self._around_copy(values, scalars, settings)
        first = min([axis for axis, widths in enumerate(margins) if any(widths)], default=0)
        # Short rows are copied down their columns, so a plane takes in the axis before them.
        short = len(self.shape) > 1 and self.shape[-1] < 8
        first = min(first, len(self.shape) - 2) if short else first
        strides = self.target.strides(x)
        while first > 1 and strides[-1] == x.itemsize and one_step(x.shape[:first], strides[:first]) is None:
            first -= 1  # since merging the planes would copy them
        steps = _steps_along(self.shape[first:])
        start = sum(before * step for (before, _), step in zip(margins[first:], steps, strict=True))
        return self.placed(values, steps, [-1, -2] if short else [-1], start, fill, scalars, settings)


class Col2imStep(_Placing):
    def compute(self, values: dict[int, Any], scalars: Scalars, settings: Settings) -> Any:
        lengths, strides, dilations = self.node.params
        steps = [a * b for a, b in zip((*dilations, *strides), _steps_along(lengths) * 2, strict=True)]
        return self.placed(values, steps, [-1, -1 - len(lengths)], 0, 0, scalars, settings)


STEPS: dict[Any, type[LibraryCallStep]] = {COL2IM: Col2imStep, PAD: PadStep}
