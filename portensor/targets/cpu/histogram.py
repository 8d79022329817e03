"""A custom kernel for histograms. Each part has a tally of its own, and those are added in order."""

import functools
import math
from typing import Any

import numpy as np

from ...backends.numpy import BACKEND as NUMPY
from ...base.dtypes import BITS, HALVES, KIND
from ...base.settings import Settings
from ...compiler.llvm.builder import Value, Variable
from ...compiler.llvm.expressions import astype
from ...compiler.steps import LibraryCallStep, Scalars, dense_copy, new_array
from ...ir.graph import Graph, Node
from ...primitives.histogram import TALLY
from .custom_kernels import begin_part, pointer
from .gather_scatter import CustomKernelStep
from .jit import Compiled

# The fewest values in a part, the most parts, and how many searches run side by side.
_PART, _PARTS, _ABREAST = 1 << 15, 16, 8
# Fewer values than this are searched for more quickly than the edges are found to be even.
_SEARCHED = 1 << 12


@functools.cache
def _compile(weight_dtype: str, dtype: str, edge_dtype: str, total_dtype: str, even: bool) -> Compiled:
    """Compile the tally of a run of a vector.

    With ``even``, arithmetic finds each bin. Only a value within ``margin`` bins of an edge is compared with
    it.
    """
    code, number, words = begin_part(12)
    tallies, weights, x, edges = map(pointer, words[:4])
    size, run, bins, pitch, weight_step = words[4:9]
    origin, density, margin = (word.view("float64") for word in words[9:])
    tally, item = tallies + number * pitch, BITS[dtype] // 8

    def edge(place: Value | int) -> Value:
        return (edges + place * (BITS[edge_dtype] // 8)).load(edge_dtype)

    def guessed(value: Value) -> Value:
        share = (astype(value, "float64") - origin) * density
        share = code.at_most(code.where(share > 0, share, 0), astype(bins - 1, "float64"))
        place = share.convert("fptosi", "int64")
        return place + astype(value >= edge(place + 1), "int64") - astype(value < edge(place), "int64")

    def searched(values: list[Value]) -> list[Value]:
        """Search with no branch on the values, several at once, so that their loads overlap."""
        places, length = [Variable(code.constant(0)) for _ in values], Variable(bins)
        with code.repeat(going := Variable(bins > 1)):
            half = length.get() >> 1
            for value, place in zip(values, places, strict=True):
                place.set(place.get() + (half & -astype(value >= edge(place.get() + half), "int64")))
            length.set(length.get() - half)
            going.set(length.get() > 1)
        return [place.get() for place in places]

    def add(i: Value, place: Value) -> None:
        weight = astype((weights + i * weight_step).load(weight_dtype), total_dtype)
        (tally + place * 8).store((tally + place * 8).load(total_dtype) + weight)

    def compared(i: Value, abreast: int) -> None:
        values = [astype((x + (i + j) * item).load(dtype), edge_dtype) for j in range(abreast)]
        places = list(map(guessed, values)) if even else searched(values)
        for j, (value, place) in enumerate(zip(values, places, strict=True)):
            add(i + j, code.where((value >= low) & (value <= high), code.at_most(place, bins - 1), bins))

    def computed(i: Value) -> None:
        values = astype(astype((x + i * item).load(dtype, _ABREAST), edge_dtype), "float64")
        shares = (values - origins) * densities
        shares = code.where((shares > -0.5) & (shares < beyond), shares, beyond)
        floors = code.intrinsic("floor", shares)
        doubtful = code.any(abs(shares - floors - 0.5) >= safe)
        with code.when(doubtful), code.loop(i, i + _ABREAST) as each:
            compared(each, 1)
        with code.when(~doubtful):
            places.store(code.where(floors < 0, beyond, floors).convert("fptosi", "int64"))
            for j in range(_ABREAST):
                add(i + j, (places + 8 * j).load())

    low, high, first, places = edge(0), edge(bins), number * run, code.allocate(f"[{_ABREAST} x i64]")
    constants = origin, density, astype(bins, "float64") + 0.5, 0.5 - margin
    origins, densities, beyond, safe = (each.splat(_ABREAST) for each in constants)
    stop = code.at_most(first + run, size)
    whole = first + ((stop - first) & -_ABREAST)
    with code.loop(first, whole, _ABREAST) as i:
        if even:
            computed(i)
        else:
            compared(i, _ABREAST)
    with code.loop(whole, stop) as i:
        compared(i, 1)
    return Compiled([(code, None)])


def _spacing(edges: Any) -> tuple[float, float, float] | None:
    """Return the first edge, the bins in a unit, and how far in bins edges are from even, if not far."""
    with np.errstate(all="ignore"):
        edges = edges.astype(np.float64)
        density = (len(edges) - 1) / (edges[-1] - edges[0])
        errors = abs((edges - edges[0]) * density - np.arange(len(edges)))
    return (edges[0], density, errors.max() + 2.0**-20) if errors.max() < 0.25 else None


class TallyStep(CustomKernelStep):
    @staticmethod
    def covers(graph: Graph, node: Node) -> bool:
        dtypes = [graph.nodes[arg].dtype for arg in node.args]
        return all(KIND[dtype] in "iuf" and dtype not in HALVES for dtype in dtypes)

    def compute(self, values: dict[int, Any], scalars: Scalars, settings: Settings) -> Any:
        weights, x, edges = (values[node] for node in self.reads)
        size, (bins,), dtypes = (
            math.prod(x.shape),
            self.shape,
            [self.backend.names[each.dtype] for each in (weights, x, edges)],
        )
        if not size:
            return super().compute(values, scalars, settings)
        # Any order of the values will do, if the weights have the same.
        order = sorted(range(x.ndim), key=lambda axis: -abs(self.target.strides(x)[axis]))

        def dense(array: Any, axes: list[int]) -> Any:
            contiguous = self.backend.to_host(array).transpose(axes).flags.c_contiguous
            return array if contiguous else dense_copy(self.target, array, scalars, settings, axes)

        x, edges, weights = dense(x, order), dense(edges, [0]), dense(weights, order if weights.ndim else [])
        parts = max(1, min(_PARTS, size // max(_PART, 8 * bins)))
        total_dtype = "float64" if KIND[self.node.dtype] == "f" else "int64"
        tallies = np.zeros((parts, bins + 16), total_dtype)  # No two parts share a cache line.
        spacing = _spacing(self.backend.to_host(edges)) if size >= _SEARCHED else None
        words = [NUMPY.address(tallies), *map(self.target.address, (weights, x, edges))]
        words += [size, -(-size // parts), bins, tallies.strides[0], weights.itemsize if weights.ndim else 0]
        words += np.asarray(spacing or (0, 0, 0), np.float64).view(np.int64).tolist()
        self.launch(_compile(*dtypes, total_dtype, spacing is not None), parts, 8 * size, words, settings)
        result = new_array(self.target, self.shape, self.node.dtype)
        with np.errstate(all="ignore"):
            self.backend.to_host(result)[...] = tallies[:, :bins].sum(0)
        return result


STEPS: dict[Any, type[LibraryCallStep]] = {TALLY: TallyStep}
