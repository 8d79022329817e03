"""The steps of a program: kernels, library calls, concatenations and reshapes."""

import struct
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise, starmap
from typing import Any

from ..backends import Shape
from ..base.cache import BoundedCache
from ..base.dtypes import KIND, wrap_integer
from ..base.settings import Settings
from ..base.slicing import as_slice, backwards
from ..ir.graph import Graph, Node
from ..ir.primitive import INPUT, SCALAR
from ..primitives.products import MATMUL
from .fusion import Concat
from .kernel import Expr, Kernel
from .launches import Schedule
from .loop_nest import dense_strides
from .target import Target


class Scalars:
    """A graph's run-time scalars, as Python numbers and as kernels read them."""

    __slots__ = ("packed", "values")

    def __init__(self, graph: Graph, values: Sequence[Any]) -> None:
        self.values = values
        words = [bytes(8)] * len(values)
        for node in graph.nodes:
            if node.primitive is SCALAR and (kind := KIND[node.dtype]) != "c":
                value = values[node.params[0]]
                word = (
                    struct.pack("d", value) if kind == "f" else struct.pack("q", wrap_integer(value, "int64"))
                )
                words[node.params[0]] = word
        self.packed = b"".join(words)


class Step:
    """Reads some of a program's values and sets others."""

    reads: Sequence[int]
    results: Sequence[int]
    #: Whether the result may share memory with what the step reads.
    is_view = False
    #: Whether ``run`` honours ``into``.
    writes_into = True

    def run(self, values: dict[int, Any], scalars: Scalars, settings: Settings, into: Any = None) -> None:
        """Run the step. A step with one result can be asked to put it ``into`` an array."""
        raise NotImplementedError


class KernelStep(Step):
    """Generated code. It trusts the shapes and dtypes of its arrays, so other steps check theirs."""

    def __init__(self, target: Target, graph: Graph, shapes: Sequence[Shape], kernel: Kernel) -> None:
        self.target, self.kernel = target, kernel
        sources = [graph.nodes[node] for node, _ in kernel.loads]
        self.slots = [node.params[0] if node.primitive is SCALAR else None for node in sources]
        self.reads = [node for (node, _), slot in zip(kernel.loads, self.slots, strict=True) if slot is None]
        self.results = [node for node, _, _ in kernel.stores]
        self.types = [(shapes[node], graph.nodes[node].dtype) for node in self.results]
        #: A value that is dead after this step, whose buffer can be reused for the result.
        self.spare: int | None = None
        #: Whether the result must be in row-major order, whatever the layout of the operands.
        self.row_major = False
        self.schedules: BoundedCache[Any, Schedule] = BoundedCache(8)
        self.pack = struct.Struct(f"{1 + len(self.reads) + len(self.results)}Q").pack

    def overwrites_safely(self, node: int) -> bool:
        """Whether the one result may replace ``node``: each element is read only where it is written."""
        (_, written, _), *others = self.kernel.stores
        return not others and all(dims == written for source, dims in self.kernel.loads if source == node)

    def run(self, values: dict[int, Any], scalars: Scalars, settings: Settings, into: Any = None) -> None:
        if into is None and self.row_major:
            into = new_array(self.target, *self.types[0])
        elif into is None and self.spare is not None:
            into = values[self.spare]
        results = self.call(
            [values[node] for node in self.reads], scalars, settings, () if into is None else [into]
        )
        values.update(zip(self.results, results, strict=True))

    def call(
        self, arrays: Sequence[Any], scalars: Scalars, settings: Settings, into: Sequence[Any] = ()
    ) -> list[Any]:
        """Run the kernel on the arrays that it reads, and return its results."""
        target = self.target
        key = (*map(target.strides, (*arrays, *into) if into else arrays),)
        schedule = self.schedules.get(key) or self._schedule(key)
        results = [*(into or starmap(target.empty, schedule.results))]
        memory = target.empty((schedule.memory,), "uint8", (1,)) if schedule.memory else None
        start = 0 if memory is None else target.address(memory)
        arguments = self.pack(start, *map(target.address, (*arrays, *results))) + scalars.packed
        for launch in schedule.launches:
            launch.run(arguments, settings.threaded)
        if settings.log is not None:
            self._describe(schedule, settings)
        return results

    def _schedule(self, key: tuple[Any, ...]) -> Schedule:
        reads, writes = key[: len(self.reads)], key[len(self.reads) :] or [None] * len(self.results)
        return self.schedules.keep(key, Schedule(self.target, self.kernel, self.slots, reads, writes))

    def _describe(self, schedule: Schedule, settings: Settings) -> None:
        ops = dict.fromkeys(expr.op for expr in self.kernel.exprs if expr.op not in ("load", "astype"))
        results = ", ".join(f"{dtype}{list(shape)}" for shape, dtype in self.types)
        settings.note(f"kernel: {', '.join(ops) or 'copy'} -> {results}")
        for launch in schedule.launches:
            settings.note(f"  {launch}")


def _places(axis: int, shapes: Sequence[Shape]) -> list[Any]:
    """Return the index of each piece of a concatenation."""
    bounds = accumulate([shape[axis] for shape in shapes], initial=0)
    return [(*[slice(None)] * axis, slice(start, stop)) for start, stop in pairwise(bounds)]


class ConcatStep(Step):
    """A concatenation whose pieces are computed in place."""

    def __init__(self, target: Target, graph: Graph, shapes: Sequence[Shape], join: Concat) -> None:
        self.target, self.shape, self.dtype = target, shapes[join.node], graph.nodes[join.node].dtype
        self.pieces = [KernelStep(target, graph, shapes, piece) for piece in join.pieces]
        self.reads = [node for piece in self.pieces for node in piece.reads]
        self.results = [join.node]
        self.shapes = [shape for piece in self.pieces for shape, _ in piece.types]
        self.places = [
            tuple([slice(start, start + size) for start, size in zip(offset, shape, strict=True)])
            for offset, shape in zip(join.offsets, self.shapes, strict=True)
        ]
        self.strides: BoundedCache[Any, Shape] = BoundedCache(8)

    def _strides(self, layouts: tuple[Shape, ...]) -> Shape:
        """Use the pieces' layout if they are plain copies and agree on one, or else row-major order."""
        axes = list(range(len(self.shape)))
        copied = all(piece.reads == piece.results for piece in self.pieces)
        pairs = zip(layouts, self.shapes, strict=True) if copied else ()
        telling = [each for each, shape in pairs if 1 not in shape]
        order = min([sorted(axes, key=lambda axis: -abs(each[axis])) for each in telling], default=axes)
        return self.strides.keep(layouts, dense_strides(self.shape, order, self.dtype))

    def run(self, values: dict[int, Any], scalars: Scalars, settings: Settings, into: Any = None) -> None:
        if into is None:
            layouts = tuple([self.target.strides(values[node]) for node in self.reads])
            into = self.target.empty(
                self.shape, self.dtype, self.strides.get(layouts) or self._strides(layouts)
            )
        places = map(into.__getitem__, self.places)
        for piece in self.pieces:
            arrays = [values[node] for node in piece.reads]
            piece.call(arrays, scalars, settings, [next(places) for _ in piece.results])
        values[self.results[0]] = into


class LibraryCallStep(Step):
    """One primitive, run by the array library."""

    writes_into = False

    def __init__(self, target: Target, graph: Graph, shapes: Sequence[Shape], index: int) -> None:
        self.target, self.backend = target, target.backend
        self.graph, self.node, self.shape = graph, graph.nodes[index], shapes[index]
        self.reads = [arg for arg in self.node.args if graph.nodes[arg].primitive is not SCALAR]
        self.results = [index]
        self.is_view = self.node.primitive.kind == "view"
        self.dtypes = sorted({self.node.dtype, *(graph.nodes[arg].dtype for arg in self.node.args)})

    @staticmethod
    def covers(graph: Graph, node: Node) -> bool:
        """Whether this class supports the node's dtypes and parameters."""
        return True

    def compute(self, values: dict[int, Any], scalars: Scalars, settings: Settings) -> Any:
        if settings.log is not None:
            name, kind = self.node.primitive.name, self.node.primitive.kind
            reason = f", as no kernel covers it for {' and '.join(self.dtypes)}"
            reason = "" if kind in ("view", "other") else reason
            reason = reason if all(self.shape) else ", as it is empty"
            settings.note(f"{'view' if kind == 'view' else 'on ' + self.backend.name}: {name}{reason}")
        if self.node.primitive is MATMUL:
            return self.backend.without_warnings(
                self.target.product, *[values[arg] for arg in self.reads], self.shape
            )
        arguments = self.results[0], self.backend, values, scalars.values, next(iter(values.values()))
        return self.backend.without_warnings(self.graph.run_node, *arguments)

    def run(self, values: dict[int, Any], scalars: Scalars, settings: Settings, into: Any = None) -> None:
        values[self.results[0]] = result = self.compute(values, scalars, settings)
        if result.shape != self.shape or result.dtype != self.backend.dtypes[self.node.dtype]:
            raise RuntimeError(
                f"{self.backend.name}'s {self.node.primitive} gave {result.dtype}{list(result.shape)}, "
                f"where {self.node.dtype}{list(self.shape)} was planned"
            )


class LibraryConcatStep(LibraryCallStep):
    """A concatenation that kernels do not take: it has too many pieces, or an unsupported dtype."""

    writes_into = True

    def run(self, values: dict[int, Any], scalars: Scalars, settings: Settings, into: Any = None) -> None:
        if into is None:
            super().run(values, scalars, settings)
            return
        pieces, (axis,) = [values[node] for node in self.reads], self.node.params
        for piece, place in zip(pieces, _places(axis, [x.shape for x in pieces]), strict=True):
            self.backend.write(into[place], piece)
        values[self.results[0]] = into


def new_array(target: Target, shape: Shape, dtype: str, order: Sequence[int] | None = None) -> Any:
    """Allocate a dense array. Its axes lie in memory in ``order``, or else in row-major order."""
    return target.empty(shape, dtype, _strides_of(shape, order and tuple(order), dtype))


@lru_cache(maxsize=256)
def _strides_of(shape: Shape, order: Shape | None, dtype: str) -> Shape:
    return dense_strides(shape, order or range(len(shape)), dtype)


@lru_cache(maxsize=256)
def _copy_step(target: Target, shape: Shape, dtype: str) -> KernelStep:
    """Return a kernel that copies an array."""
    loops = iter(range(len(shape)))
    dims = tuple([None if size == 1 else next(loops) for size in shape])
    sizes = tuple([size for size in shape if size != 1])
    kernel = Kernel(sizes, (), (Expr("load", dtype, (0,)),), ((0, dims),), ((0, dims, 0),))
    return KernelStep(target, Graph((Node(INPUT, (), dtype),), ()), [shape], kernel)


def copy_into(target: Target, x: Any, out: Any, scalars: Scalars, settings: Settings) -> Any:
    """Copy an array into another of its shape and dtype, with a kernel."""
    step = _copy_step(target, tuple(x.shape), target.backend.names[x.dtype])
    return step.call([x], scalars, settings, [out])[0]


def dense_copy(
    target: Target, x: Any, scalars: Scalars, settings: Settings, order: Sequence[int] | None = None
) -> Any:
    """Copy an array with a kernel, into the layout that `new_array` gives."""
    copy = new_array(target, tuple(x.shape), target.backend.names[x.dtype], order)
    return copy_into(target, x, copy, scalars, settings)


def reshaped(target: Target, x: Any, shape: Shape, scalars: Scalars, settings: Settings) -> Any:
    """Reshape an array. Where that cannot be a view, a kernel makes the copy."""
    try:
        return target.backend.xp.reshape(x, shape, copy=False)
    except (ValueError, AttributeError):  # CuPy raises the second.
        return target.backend.xp.reshape(dense_copy(target, x, scalars, settings), shape)


class SliceStep(LibraryCallStep):
    """A slice with its key worked out, as a stencil has many."""

    def __init__(self, target: Target, graph: Graph, shapes: Sequence[Shape], index: int) -> None:
        super().__init__(target, graph, shapes, index)
        self.key = (*[slice(None) if each is None else as_slice(each) for each in self.node.params[0]], ...)
        self.direct = self.backend.assigns_any_view or not backwards(self.key)

    def run(self, values: dict[int, Any], scalars: Scalars, settings: Settings, into: Any = None) -> None:
        if self.direct:
            values[self.results[0]] = values[self.reads[0]][self.key]
        else:
            super().run(values, scalars, settings)


class ReshapeStep(LibraryCallStep):
    def compute(self, values: dict[int, Any], scalars: Scalars, settings: Settings) -> Any:
        return reshaped(self.target, values[self.reads[0]], self.shape, scalars, settings)
