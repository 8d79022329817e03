"""A custom kernel that interpolates an image at given points without materialising the taps."""

import functools
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from ...base.dtypes import BITS
from ...base.settings import Settings
from ...compiler.llvm.builder import Value
from ...compiler.steps import LibraryCallStep, Scalars, new_array
from ...ir.graph import Graph, Node
from ...primitives.sampling import SAMPLED, tap
from .custom_kernels import begin_part, pointer
from .gather_scatter import CustomKernelStep
from .jit import VECTOR_BYTES, Compiled

# How many taps a part takes. Their weights stay in the nearest cache for all the channels.
_PART_TAPS = 2048


def _block(places: Sequence[Value], sizes: Sequence[Value], count: int) -> tuple[Value, list[Value]]:
    """Move each point's block of taps into the image. Return its first index, and each pixel's weight.

    A pixel that is not one of the point's taps has NaN for a weight.
    """
    code, weights = places[0].code, [places[0].like(1)]
    registers = SimpleNamespace(
        where=code.where,
        floor=functools.partial(code.intrinsic, "floor"),
        round=functools.partial(code.intrinsic, "roundeven"),
    )
    corner = code.constant(0, "int32")
    for place, size in zip(places, sizes, strict=True):
        length = size.convert("sitofp", place.dtype)
        first = tap(registers, place, place.like(0), count, length)[0].convert("fptosi", "int32")
        start, along = code.at_least(code.at_most(first, size - count), 0), []
        for k in range(count):
            number = start + k - first
            weight = tap(registers, place, number.convert("sitofp", place.dtype), count, length)[1]
            along.append(code.where((number.view("uint32") < count) & (size > k), weight, math.nan))
        corner, weights = corner * size + start, [a * b for a in weights for b in along]
    return corner, weights


def _read(addresses: Sequence[Value], dtype: str, count: int) -> list[Value]:
    """Return a vector for each of ``count`` pixels in a row. Loads beat a processor's own gather."""
    parts = [address.load(dtype, count) for address in addresses]
    while len(parts) > 1:
        parts = [a.shuffle(range(2 * a.lanes), b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return [parts[0].shuffle(range(k, parts[0].lanes, count)) for k in range(count)]


@functools.cache
def _compile_sample(dtype: str, rank: int, count: int, lanes: int) -> Compiled:
    """Compile for at least ``lanes`` points. A part is a run of the points of one image.

    The result, the image and each axis's places have an address, and steps along their first two axes.
    """
    code, number, (channels, points, runs, *words) = begin_part(9 + 4 * rank)
    item, taps, run = BITS[dtype] // 8, count**rank, _PART_TAPS // count**rank
    result, x, *places = (pointer(words[i]) + number / runs * words[i + 1] for i in range(0, 6 + 3 * rank, 3))
    result_step, x_step = words[2], words[5]
    sizes = [size.convert("trunc", "int32") for size in words[-rank:]]
    corners, weights = code.allocate(f"[{run} x i32]"), code.allocate(f"[{_PART_TAPS * item} x i8]")
    rows = [code.constant(0)]  # how far each row of a block is from its first, in rows of the image
    for size in words[-rank:-1]:
        rows = [row * size + code.at_most(size - 1, k) for row in rows for k in range(count)]
    first = number % runs * run
    length = code.at_most(points - first, run)
    with code.loop(0, length, lanes) as start:
        point = code.at_most(first + start, points - lanes)  # The last vector overlaps the one before.
        given = [(each + point * item).load(dtype, lanes) for each in places]
        corner, shares = _block(given, sizes, count)
        (corners + start * 4).store(corner)
        for k, weight in enumerate(shares):
            (weights + (start * taps + k * lanes) * item).store(weight)
    with code.loop(0, channels) as channel, code.loop(0, length, lanes) as start:
        point, terms = code.at_most(first + start, points - lanes), list[Value]()
        blocks = [(corners + (start + k) * 4).load("uint32").convert("zext", "int64") for k in range(lanes)]
        for row in rows:
            line = x + channel * x_step + row * words[-1] * item
            for pixels in _read([line + block * item for block in blocks], dtype, count):
                weight = (weights + (start * taps + len(terms) * lanes) * item).load(dtype, lanes)
                terms.append(code.where(weight.equals(weight), pixels * weight, 0))
        (result + channel * result_step + point * item).store(sum(terms[1:], terms[0]))
    return Compiled([(code, None)])


class SampleStep(CustomKernelStep):
    @staticmethod
    def covers(graph: Graph, node: Node) -> bool:
        sizes, count = node.params
        return node.dtype in ("float32", "float64") and count <= sizes[-1] and math.prod(sizes) < 1 << 30

    def compute(self, values: dict[int, Any], scalars: Scalars, settings: Settings) -> Any:
        (*batch, channels, points), (sizes, count) = self.shape, self.node.params
        result, images = new_array(self.target, self.shape, self.node.dtype), math.prod(batch)
        arrays = [
            self.in_rows(x, (images, *x.shape[-2:]), scalars, settings)
            for x in (result, *[values[node] for node in self.reads])
        ]
        lanes, taps = VECTOR_BYTES // result.itemsize, count ** len(sizes)
        runs = -(-points // (_PART_TAPS // taps))
        words = [channels, points, runs]
        for x in arrays:
            words += [self.target.address(x), *self.target.strides(x)[:2]]
        kernel = _compile_sample(self.node.dtype, len(sizes), count, lanes if points >= lanes else 1)
        self.launch(kernel, images * runs, 4 * taps * math.prod(self.shape), [*words, *sizes], settings)
        return result


STEPS: dict[Any, type[LibraryCallStep]] = {SAMPLED: SampleStep}
