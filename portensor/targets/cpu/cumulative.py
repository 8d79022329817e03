"""A custom kernel for cumulative operations. It takes the terms in order, so it has NumPy's bits."""

import functools
import math
from typing import Any

from ...backends.numpy import BACKEND as NUMPY
from ...base.dtypes import BITS
from ...base.settings import Settings
from ...compiler.llvm.builder import Variable
from ...compiler.llvm.expressions import emit
from ...compiler.steps import LibraryCallStep, Scalars
from ...primitives.order import CUMULATIVE_EXTREME
from ...primitives.reductions import CUMULATIVE_PROD, CUMULATIVE_SUM
from .custom_kernels import begin_part, pointer
from .gather_scatter import CustomKernelStep
from .jit import VECTOR_BYTES, Compiled

_COMBINERS = {CUMULATIVE_SUM: "add", CUMULATIVE_PROD: "multiply"}
# About how many elements one part takes, and the most columns.
_PART, _COLUMNS = 1 << 15, 1 << 10


@functools.cache
def _compile(combiner: str, dtype: str, one_column: bool) -> Compiled:
    """Compile a scan along the middle of three axes. A part is a run of the first and a block of the last."""
    code, number, (result, x, outer, size, width, outer_step, step, run, blocks) = begin_part(9)
    item, lanes = BITS[dtype] // 8, VECTOR_BYTES * 8 // BITS[dtype]
    first, column = number / blocks * run, number % blocks * _COLUMNS
    count = code.at_most(width - column, _COLUMNS)
    with code.loop(first, code.at_most(first + run, outer)) as o:
        source = pointer(x) + (o * outer_step + column * item)
        dest = pointer(result) + (o * size * width + column) * item
        if one_column:
            total = Variable(source.load(dtype))
            dest.store(total.get())
            with code.loop(1, size) as j:
                term, changes = (source + j * step).load(dtype), code.constant(True, "bool")
                if combiner in ("maximum", "minimum"):  # A branch is quicker than their chain of selects.
                    changes = ~(total.get() > term if combiner == "maximum" else total.get() < term)
                with code.when(changes):
                    total.set(emit(combiner, dtype, [total.get(), term]))
                (dest + j * item).store(total.get())
        else:
            code.call("memcpy", [dest, source, count * item], "ptr")
            with code.loop(1, size) as j:
                before, terms = dest + (j - 1) * width * item, source + j * step
                for start, stop, each in ((0, count & -lanes, lanes), (count & -lanes, count, 0)):
                    with code.loop(start, stop, each or 1) as i:
                        pair = [(row + i * item).load(dtype, each) for row in (before, terms)]
                        (before + (width + i) * item).store(emit(combiner, dtype, pair))
    return Compiled([(code, None)])


class CumulativeStep(CustomKernelStep):
    writes_into = True

    def compute(self, values: dict[int, Any], scalars: Scalars, settings: Settings) -> Any:
        (*named, axis), shape, dtype = self.node.params, self.shape, self.node.dtype
        if self.backend is not NUMPY and not named:  # torch accumulates in a wider dtype.
            return super().compute(values, scalars, settings)
        outer, size, width = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
        x = self.in_rows(values[self.reads[0]], (outer, size, width), scalars, settings)
        result, address = self.new_result(values), self.target.address
        run, blocks = max(1, _PART // (size * width)), -(-width // _COLUMNS)
        words = [address(result), address(x), outer, size, width, *self.target.strides(x)[:2], run, blocks]
        kernel = _compile(named[0] if named else _COMBINERS[self.node.primitive], dtype, width == 1)
        self.launch(kernel, -(-outer // run) * blocks, 4 * math.prod(shape), words, settings)
        return result


STEPS: dict[Any, type[LibraryCallStep]] = dict.fromkeys((*_COMBINERS, CUMULATIVE_EXTREME), CumulativeStep)
