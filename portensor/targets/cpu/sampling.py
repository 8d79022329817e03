"""Custom kernels that interpolate an image at given points, and the transpose. No tap is materialised."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from ...base.dtypes import BITS
from ...base.settings import Settings
from ...base.types import Shape
from ...compiler.llvm.builder import Value
from ...compiler.llvm.expressions import astype
from ...compiler.steps import LibraryCallStep, Scalars
from ...ir.graph import Graph, Node
from ...primitives.sampling import SAMPLED, SPLATTED, tap
from .custom_kernels import begin_part, pointer
from .gather_scatter import CustomKernelStep
from .jit import VECTOR_BYTES, Compiled

# How many taps a part takes. Their weights stay in the nearest cache for all the channels.
_PART_TAPS = 2048
# How many channels of a pixel are added to at once.
_GROUP = 4


def _block(
    places: Sequence[Value], sizes: Sequence[Value], count: int, orders: Shape
) -> tuple[Value, list[Value]]:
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
    for place, size, order in zip(places, sizes, orders, strict=True):
        length = size.convert("sitofp", place.dtype)
        first = tap(registers, place, place.like(0), count, length)[0].convert("fptosi", "int32")
        start, along = code.at_least(code.at_most(first, size - count), 0), []
        for k in range(count):
            number = start + k - first
            weight = tap(registers, place, number.convert("sitofp", place.dtype), count, length, order)[1]
            along.append(code.where((number.view("uint32") < count) & (size > k), weight, math.nan))
        corner, weights = corner * size + start, [a * b for a in weights for b in along]
    return corner, weights


def _read(addresses: Sequence[Value], dtype: str, count: int) -> list[Value]:
    """Return a vector for each of ``count`` pixels in a row. Loads beat a processor's own gather."""
    parts = [address.load(dtype, count) for address in addresses]
    while len(parts) > 1:
        parts = [a.shuffle(range(2 * a.lanes), b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return [parts[0].shuffle(range(k, parts[0].lanes, count)) for k in range(count)]


class _Points:
    """The arguments of either kernel, and the taps of one run of the points of one image.

    The result, the operand and each axis's places have an address, and steps along their first two axes.
    """

    def __init__(self, dtype: str, count: int, orders: Shape, lanes: int) -> None:
        self.dtype, self.count, self.orders, self.lanes, rank = dtype, count, orders, lanes, len(orders)
        code, number, (self.channels, self.points, parts, *words) = begin_part(9 + 4 * rank)
        #: The function, and which of the parts of its image it does.
        self.code, self.part, self.item = code, number % parts, BITS[dtype] // 8
        self.result, self.x, *self.places = (
            pointer(words[i]) + number / parts * words[i + 1] for i in range(0, 6 + 3 * rank, 3)
        )
        self.result_step, self.x_step, self.sizes = words[2], words[5], words[-rank:]
        self.run = _PART_TAPS // count**rank
        self.room = self.run + lanes
        self.corners: Value = code.allocate(f"[{self.room} x i32]") + 4 * lanes
        self.weights: Value = (
            code.allocate(f"[{self.room * count**rank * self.item} x i8]") + self.item * lanes
        )
        rows = [code.constant(0)]
        for size in self.sizes[:-1]:
            rows = [row * size + code.at_most(size - 1, k) for row in rows for k in range(count)]
        #: How many pixels each row of a block of taps is from its first.
        self.rows = [row * self.sizes[-1] for row in rows]

    @contextmanager
    def vectors(self, first: Value) -> Iterator[Value]:
        """Yield where each vector of a run starts in it. The last overlaps the one before, or the margin."""
        left = self.points - first
        with self.code.loop(0, self.code.at_most(left, self.run), self.lanes) as start:
            yield self.code.at_most(start, left - self.lanes)

    def find_taps(self, first: Value) -> None:
        sizes = [size.convert("trunc", "int32") for size in self.sizes]
        with self.vectors(first) as start:
            given = [
                (each + (first + start) * self.item).load(self.dtype, self.lanes) for each in self.places
            ]
            corner, shares = _block(given, sizes, self.count, self.orders)
            (self.corners + start * 4).store(corner)
            for k, weight in enumerate(shares):
                self.weight(k, start).store(weight)

    def corner(self, point: Value) -> Value:
        return (self.corners + point * 4).load("uint32").convert("zext", "int64")

    def weight(self, k: int, point: Value) -> Value:
        """Return the address of the weight of one of a point's taps."""
        offset: Value = (point + k * self.room) * self.item
        return self.weights + offset


@functools.cache
def _compile_sample(dtype: str, count: int, orders: Shape, lanes: int) -> Compiled:
    """Compile for at least ``lanes`` points. A part is a run of the points of one image."""
    own = _Points(dtype, count, orders, lanes)
    code, item, first = own.code, own.item, own.part * own.run
    own.find_taps(first)
    with code.loop(0, own.channels) as channel, own.vectors(first) as start:
        blocks, terms = [own.corner(start + k) for k in range(lanes)], list[Value]()
        for row in own.rows:
            line = own.x + channel * own.x_step + row * item
            for pixels in _read([line + block * item for block in blocks], dtype, count):
                weight = own.weight(len(terms), start).load(dtype, lanes)
                terms.append(code.where(weight.equals(weight), pixels * weight, 0))
        (own.result + channel * own.result_step + (first + start) * item).store(sum(terms[1:], terms[0]))
    return Compiled([(code, None)])


@functools.cache
def _compile_splat(dtype: str, count: int, orders: Shape, lanes: int, group: int) -> Compiled:
    """Compile the transpose. A part is a ``group`` of the channels of one image, and takes points in order.

    Its totals are in 64 bits, in scratch memory, with the channels of a pixel side by side.
    """
    own = _Points(dtype, count, orders, lanes)
    code, item, pixels = own.code, own.item, math.prod(own.sizes[1:], start=own.sizes[0])
    totals, pitch = code.args[0] + 64, 8 * group
    # A last group that is short repeats its last channel.
    channels = [code.at_most(own.part * group + k, own.channels - 1) for k in range(group)]
    with code.loop(0, pixels) as pixel:
        (totals + pixel * pitch).store(code.constant(0, "float64", group))
    with code.loop(0, own.points, own.run) as first:
        own.find_taps(first)
        with code.loop(0, code.at_most(own.points - first, own.run)) as point:
            given = [(own.x + each * own.x_step + (first + point) * item).load(dtype) for each in channels]
            values, corner = astype(code.vector_of(given), "float64"), own.corner(point)
            for k, (row, column) in enumerate(itertools.product(own.rows, range(count))):
                weight, total = own.weight(k, point).load(dtype), totals + (corner + row + column) * pitch
                with code.when(weight.equals(weight)):
                    total.store(total.load("float64", group) + values * astype(weight, "float64"))
    with code.loop(0, pixels) as pixel:
        found = astype((totals + pixel * pitch).load("float64", group), dtype)
        for k, each in enumerate(channels):
            (own.result + each * own.result_step + pixel * item).store(found.lane(k))
    return Compiled([(code, None)])


class SampleStep(CustomKernelStep):
    writes_into = True

    @staticmethod
    def covers(graph: Graph, node: Node) -> bool:
        sizes, count, _ = node.params
        return node.dtype in ("float32", "float64") and count <= sizes[-1] and math.prod(sizes) < 1 << 30

    def compute(self, values: dict[int, Any], scalars: Scalars, settings: Settings) -> Any:
        (*batch, channels, _), (sizes, count, orders), dtype = self.shape, self.node.params, self.node.dtype
        result, images, points = self.new_result(values), math.prod(batch), values[self.reads[1]].shape[-1]
        arrays = [
            self.in_rows(x, (images, *x.shape[-2:]), scalars, settings)
            for x in (result, *[values[node] for node in self.reads])
        ]
        lanes, taps = VECTOR_BYTES // result.itemsize, count ** len(sizes)
        lanes = lanes if points >= lanes else 1
        if self.node.primitive is SAMPLED:
            kernel, scratch = _compile_sample(dtype, count, orders, lanes), 0
            parts = -(-points // (_PART_TAPS // taps))
        else:
            group = channels if channels < 3 else _GROUP
            kernel, scratch = _compile_splat(dtype, count, orders, lanes, group), 8 * group * math.prod(sizes)
            parts = -(-channels // group)
        words = [channels, points, parts]
        for x in arrays:
            words += [self.target.address(x), *self.target.strides(x)[:2]]
        work = 4 * taps * images * channels * points
        self.launch(kernel, images * parts, work, [*words, *sizes], settings, scratch)
        return result


STEPS: dict[Any, type[LibraryCallStep]] = {SAMPLED: SampleStep, SPLATTED: SampleStep}
