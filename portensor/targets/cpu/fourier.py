"""A custom kernel for a batched real FFT, with one row in each vector lane.

A row of even length is transformed in place as half as many complex numbers, and then unpacked.
"""

import cmath
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...backends.numpy import BACKEND as NUMPY
from ...base.dtypes import BITS
from ...base.settings import Settings
from ...compiler.llvm.builder import Value
from ...compiler.steps import LibraryCallStep, Scalars, new_array
from ...ir.graph import Graph, Node
from ...primitives.fft import RFFT
from .custom_kernels import begin_part, pointer
from .gather_scatter import CustomKernelStep
from .jit import VECTOR_BYTES, Compiled
from .packing import transposed

_RADICES = (4, 2, 3, 5, 7, 11, 13)
# What a part may take of its thread's stack.
_STACK_BYTES = 1 << 17


@dataclass(frozen=True)
class _Complex:
    real: Value
    imag: Value

    def __add__(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: "_Complex") -> "_Complex":
        return self.scaled(other.real) - self.scaled(other.imag).turned()

    def scaled(self, factor: Any) -> "_Complex":
        return _Complex(self.real * factor, self.imag * factor)

    def turned(self) -> "_Complex":
        """Multiply by ``-1j``."""
        return _Complex(self.imag, -self.real)


def _butterfly(xs: Sequence[_Complex]) -> list[_Complex]:
    """Return the transform of 2, 4 or an odd number of values."""
    if (size := len(xs)) == 2:
        return [xs[0] + xs[1], xs[0] - xs[1]]
    if size == 4:
        (a, b), (c, d) = _butterfly(xs[::2]), _butterfly(xs[1::2])
        return [a + c, b + d.turned(), a - c, b - d.turned()]
    pairs = {j: _butterfly([xs[j], xs[-j]]) for j in range(1, size // 2 + 1)}
    ys = [sum([total for total, _ in pairs.values()], xs[0])] * size
    for k in pairs:
        roots = {j: cmath.rect(1, math.tau * (j * k % size) / size) for j in pairs}
        even = sum([pairs[j][0].scaled(roots[j].real) for j in pairs], xs[0])
        first, *others = [pairs[j][1].scaled(roots[j].imag) for j in pairs]
        ys[k], ys[-k] = _butterfly([even, sum(others, first).turned()])
    return ys


def _radices(size: int) -> list[int]:
    """Return those factors of a length that have butterflies."""
    radix = next((each for each in _RADICES if size % each == 0), None)
    return [] if radix is None else [radix, *_radices(size // radix)]


def _lanes(size: int, item: int) -> int:
    """Return how many rows to take at once."""
    most = min(VECTOR_BYTES // item, size, _STACK_BYTES // (size * item))
    return 1 << most.bit_length() >> 1


def _tables(size: int, dtype: str) -> tuple[Any, Any]:
    """Return the twiddle factors, and the digit-reversed position of each frequency."""
    roots = np.exp(-2j * np.pi * (np.arange(size, dtype=np.longdouble) / size))
    roots[size // 2] = -1  # so that the highest frequency is exactly real
    places = np.arange(size // 2).reshape(_radices(size // 2)).ravel(order="F")
    return roots.astype(np.result_type(dtype, np.complex64)), np.append(places, 0).astype(np.int64)


@functools.lru_cache(maxsize=64)
def _compile_rfft(size: int, dtype: str, scale: float) -> tuple[Compiled, Any, Any]:
    """Compile for rows of one length, and return the tables too. A part is a vector of rows."""
    code, number, (*addresses, count, step) = begin_part(6)
    result, x, roots, places = map(pointer, addresses)
    code.contracting = True
    item, half = BITS[dtype] // 8, size // 2
    lanes = _lanes(size, item)
    vector = lanes * item
    work = code.allocate(f"[{size * vector} x i8]")
    # Spare lanes repeat the last row.
    rows = [code.at_most(number * lanes + lane, count - 1) for lane in range(lanes)]

    def held(place: Value) -> _Complex:
        return _Complex(*[(work + (place * 2 + part) * vector).load(dtype, lanes) for part in (0, 1)])

    def root(power: Value) -> _Complex:
        return _Complex(*[(roots + (power * 2 + part) * item).load(dtype).splat(lanes) for part in (0, 1)])

    with code.loop(0, size, lanes) as start:
        first = code.at_most(start, size - lanes)  # The last block overlaps the one before.
        block = [(x + row * step + first * item).load(dtype, lanes) for row in rows]
        for k, column in enumerate(transposed(block)):
            (work + (first + k) * vector).store(column)
    length = half
    for radix in _radices(half):
        gap = length // radix
        with code.loop(0, half, length) as start, code.loop(0, gap) as j:
            spots = [start + j + k * gap for k in range(radix)]
            for k, y in enumerate(_butterfly(list(map(held, spots)))):
                twisted = y * root(j * (k * size // length)) if k and gap > 1 else y
                (work + spots[k] * 2 * vector).store(twisted.real)
                (work + (spots[k] * 2 + 1) * vector).store(twisted.imag)
        length = gap
    with code.loop(0, half + 1, lanes // 2) as start:
        first, block = code.at_most(start, half + 1 - lanes // 2), []
        for frequency in (first + k for k in range(lanes // 2)):
            z, mirror = (held((places + each * 8).load()) for each in (frequency, half - frequency))
            even, odd = _butterfly(
                [z.scaled(scale / 2), _Complex(mirror.real, -mirror.imag).scaled(scale / 2)]
            )
            y = even + odd.turned() * root(frequency)
            block += [y.real, y.imag]
        for row, values in zip(rows, transposed(block), strict=True):
            (result + (row * (half + 1) + first) * (2 * item)).store(values)
    return Compiled([(code, None)]), *_tables(size, dtype)


class RfftStep(CustomKernelStep):
    """Falls back to a library call for few rows, or a length that is odd or has a large prime factor."""

    @staticmethod
    def covers(graph: Graph, node: Node) -> bool:
        size = node.params[0]
        return 2 * math.prod(_radices(max(size // 2, 1))) == size and _lanes(size, BITS[node.dtype] // 16) > 1

    def compute(self, values: dict[int, Any], scalars: Scalars, settings: Settings) -> Any:
        x, (size, axis, norm), count = values[self.reads[0]], self.node.params, math.prod(self.shape[:-1])
        lanes = _lanes(size, x.itemsize)
        if axis != x.ndim - 1 or x.shape[-1] != size or 2 * count < lanes:
            return super().compute(values, scalars, settings)
        scale = size ** {"backward": 0, "ortho": -0.5, "forward": -1}[norm]
        kernel, *tables = _compile_rfft(size, self.backend.names[x.dtype], scale)
        x = self.in_rows(x, (count, size), scalars, settings)
        result = new_array(self.target, self.shape, self.node.dtype)
        words = [*map(self.target.address, (result, x)), *map(NUMPY.address, tables)]
        words += [count, self.target.strides(x)[0]]
        self.launch(kernel, -(-count // lanes), 16 * count * size, words, settings)
        return result


STEPS: dict[Any, type[LibraryCallStep]] = {RFFT: RfftStep}
