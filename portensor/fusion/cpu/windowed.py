"""The steps that pad, add windows up and contract, with kernels for their passes over memory."""

import functools
from collections.abc import Sequence
from typing import Any

from ...backends import MemoryBackend, Shape
from ...backends.contraction import contract
from ...backends.dtypes import HALVES
from ...backends.ordering import span
from ...tracing.graph import Graph, Node
from ...tracing.windowed import CONTRACT, OVERLAP_ADD, PAD
from ..settings import Settings
from .steps import HostStep, Scalars, elementwise_step, new_array, reshaped


class PadStep(HostStep):
    def __init__(self, backend: MemoryBackend, graph: Graph, shapes: Sequence[Shape], index: int) -> None:
        super().__init__(backend, graph, shapes, index)
        (margins, self.value), inner = self.node.params, shapes[self.reads[0]]
        self.inner = tuple(
            [slice(before, before + size) for (before, _), size in zip(margins, inner, strict=True)]
        )
        self.borders = [
            (*self.inner[:axis], part)
            for axis, (inside, widths) in enumerate(zip(self.inner, margins, strict=True))
            for part, width in zip((slice(inside.start), slice(inside.stop, None)), widths, strict=True)
            if width
        ]
        self.copy = elementwise_step(backend, inner, self.node.dtype)

    def compute(self, values: dict[int, Any], scalars: Scalars, settings: Settings) -> Any:
        result = new_array(self.backend, self.shape, self.node.dtype)
        self.copy.call([values[self.reads[0]]], scalars, settings, [result[self.inner]])
        for border in self.borders:
            result[border] = self.value
        return result


class OverlapAddStep(HostStep):
    @staticmethod
    def covers(graph: Graph, node: Node) -> bool:
        return node.dtype not in ("bool", *HALVES)

    def compute(self, values: dict[int, Any], scalars: Scalars, settings: Settings) -> Any:
        backend, x, (_, axis, step, dilation) = self.backend, values[self.reads[0]], self.node.params
        count, size = x.shape[axis], x.shape[-1]
        total = new_array(backend, self.shape, self.node.dtype)
        total[...] = 0
        places = backend.xp.windows(total, size, axis, step, dilation)[span(axis, 0, count)]
        # Each pass adds parts that do not overlap: a few elements of every window, or else one window.
        group = -(-step // dilation) if abs(backend.strides(x)[-1]) == x.itemsize else 1
        along, group = (axis, 1) if count * group < size else (x.ndim - 1, group)
        for start in range(0, x.shape[along], group):
            key = span(along, start, start + group)
            part, target = x[key], places[key]
            add = elementwise_step(backend, tuple(part.shape), self.node.dtype, "add")
            add.call([target, part], scalars, settings, [target])
        return total


class ContractStep(HostStep):
    def compute(self, values: dict[int, Any], scalars: Scalars, settings: Settings) -> Any:
        backend, (a, b) = self.backend, [values[node] for node in self.node.args]
        settings.note(f"on {backend.name}: contract")
        reshape = functools.partial(reshaped, backend, scalars=scalars, settings=settings)
        return backend.quietly(contract, backend.xp, a, b, *self.node.params, reshape)


STEPS: dict[Any, type[HostStep]] = {CONTRACT: ContractStep, OVERLAP_ADD: OverlapAddStep, PAD: PadStep}
