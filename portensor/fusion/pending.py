"""The trace behind ``fuse``: it records until a value is needed, runs what is pending, and goes on."""

import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..backends import LITERALS, Backend, Executor, Shape, backend_of
from ..backends.dtypes import BITS
from ..backends.registry import is_array
from ..backends.trees import flattened, tree_map
from ..tracing.indexed import CHECK, POSITIONS
from ..tracing.primitives import ASTYPE, FULL_LIKE, INPUT, WHERE, Primitive
from ..tracing.recording import GraphTrace, GraphTracer, Term, ancestors, to_graph, value_of
from ..tracing.trace import NotRecordable, Scalar, Traced, WholeOp
from .execute import runner_for
from .settings import LARGE_TRACED, SETTINGS

# A captured array up to this size is copied, as it may change before its use is evaluated.
_COPY_LIMIT = 1 << 16
# Pending work is run once it has this many terms, or keeps this many bytes of temporaries alive. On Dask,
# where each cut costs a pass over the data, it may have sixteen times as many terms.
_MAX_TERMS, _MAX_BYTES = 256, 1 << 27


class PendingTrace(GraphTrace):
    """A trace whose tracers have values, or can get them at any time."""

    def __init__(self, backend: Backend, executor: Executor, like: Any) -> None:
        super().__init__(backend, like)
        self.executor, self.like = executor, like
        self.open = True
        #: Whether the arrays have all been small, and the function's path has not depended on their values.
        self.nothing_to_fuse = True
        self._tracers: list[weakref.ref[GraphTracer]] = []
        self._inside_op = 0
        self._terms = self._bytes = 0
        self._counted: weakref.WeakSet[Term] = weakref.WeakSet()

    def records(self, args: Sequence[Any]) -> bool:
        if not self.open or SETTINGS.get().fuse == "never":
            return False
        if self.backend.lazy or self._inside_op:
            return True
        shapes = []
        for x in [*args[0], *args[1:]] if isinstance(args[0], (list, tuple)) else args:
            if isinstance(x, GraphTracer) and x.term.args:
                return True
            if isinstance(x, GraphTracer) or is_array(x):
                shapes.append(x.shape)
        # Small work on known values is left to the host, exactly as if it were not traced.
        return SETTINGS.get().wants(_broadcast_size(shapes), LARGE_TRACED)

    # Into the trace

    def _tracer(self, term: Term, sharing: str) -> GraphTracer:
        tracer = GraphTracer(self, term, sharing)
        self._tracers.append(weakref.ref(tracer))
        return tracer

    def accepts(self, x: Any) -> bool:
        """Whether ``x`` is an array that this trace's executor can take."""
        if not is_array(x) or backend_of(x) is not self.backend:
            return False
        unsized = self.backend.lazy and x.dtype in self.backend.names and math.isnan(x.size)
        return unsized or self.backend.executor([x]) == self.executor

    def _known(self, x: Any, sharing: str, borrowed: bool = False) -> GraphTracer:
        term = Term(INPUT, tuple(x.shape), self.backend.names[x.dtype], x)
        term.borrowed = borrowed
        return self._tracer(term, sharing)

    def argument(self, x: Any) -> GraphTracer:
        """Return a tracer for an argument of the function."""
        tracer = self._known(x, "shared")
        self._counted.add(tracer.term)
        return tracer

    def lift(self, x: Any) -> Traced:
        if isinstance(x, GraphTracer):
            if x.owner is self and not (self.backend.lazy and math.isnan(sum(x.shape))):
                return x
            raise NotRecordable
        if self.backend.lazy and type(x) is np.ndarray:
            x = self.backend.adopt(x)
        if isinstance(x, LITERALS) or not self.accepts(x) or math.isnan(sum(x.shape)):
            raise NotRecordable
        if self.backend.lazy:
            return self._known(self.backend.snapshot(x), "shared")
        return self._known(x, "shared", borrowed=True)

    def apply(
        self, primitive: Primitive, args: Sequence[Traced | Scalar], dtype: str, *params: Any
    ) -> Traced:
        term = self.term(primitive, args, dtype, params)
        view = primitive.kind == "view"
        if view:
            args[0].share()  # type: ignore[union-attr]
        tracer = self._tracer(term, "shared" if view else "own")
        if not term.shape and not view and self.backend.scalar_results:
            array = primitive in (FULL_LIKE, WHERE) or (primitive is ASTYPE and not args[0].immutable)  # type: ignore[union-attr]
            tracer.sharing = "own" if array else "scalar"
        if view and not self.backend.lazy and not (base := term.args[0]).args:
            term.settle(primitive.run(self.backend, [base.value], dtype, *params))
            term.borrowed = base.borrowed
            return tracer
        if primitive is POSITIONS:
            term.settle(self.backend.xp.positions(self.like, *params))
            return tracer
        self.nothing_to_fuse = False
        term.args = [self._held(arg) for arg in term.args]
        term.borrowed = any(arg.borrowed for arg in term.args)
        self._terms += 1
        if primitive is CHECK and not self.backend.lazy:  # so that an error comes where it would untraced
            self.evaluate([term])
        if not self._inside_op:
            self._keep_bounded([term])
        return tracer

    def _held(self, term: Term) -> Term:
        """Return an operand in a form that can wait."""
        if term.primitive is INPUT and not self.backend.lazy:
            size = math.prod(term.shape)
            if term.borrowed and size <= _COPY_LIMIT:
                return Term(INPUT, term.shape, term.dtype, self.backend.snapshot(term.value))
            if size > _COPY_LIMIT and term not in self._counted:
                self._counted.add(term)
                self._bytes += size * BITS[term.dtype] // 8
        return term

    def _keep_bounded(self, terms: Sequence[Term]) -> None:
        if self._terms > _MAX_TERMS * (16 if self.backend.lazy else 1) or self._bytes > _MAX_BYTES:
            SETTINGS.get().note("evaluated, to bound the memory that pending work holds:")
            self.flush()
        elif borrowing := [term for term in terms if term.borrowed and term.args]:
            SETTINGS.get().note("evaluated at once, as it reads a large array that is not an argument:")
            self.evaluate(borrowing)

    def call_op(self, op: WholeOp, operands: Sequence[Any], out: Any = None) -> Any:
        if out is not None:
            self.on_backend(op.direct, operands, {"out": out}, pure=False)
            return out
        try:
            tracers: list[Any] = [self.lift(x) for x in operands]
        except NotRecordable:
            return self.on_backend(op.direct, operands, {})
        size = math.prod([math.prod(x.shape) for x in tracers[:2]]) if op.expands else 0
        if not self.records(tracers) and not (self.open and SETTINGS.get().wants(size, LARGE_TRACED)):
            return self.on_backend(op.direct, operands, {})
        self._inside_op += 1
        try:
            result = self.backend.quietly(op.formula, *tracers)
        finally:
            self._inside_op -= 1
        results = result if isinstance(result, tuple) else (result,)
        for x in results:
            x.sharing = "own" if x.sharing == "scalar" else x.sharing  # ops give 0-d arrays
        if not self._inside_op:
            self._keep_bounded([x.term for x in results])
        return result

    # Out of the trace

    def _alive(self) -> list[GraphTracer]:
        alive = [tracer for ref in self._tracers if (tracer := ref()) is not None]
        self._tracers = [weakref.ref(tracer) for tracer in alive]
        return alive

    def evaluate(self, terms: Sequence[Term]) -> None:
        """Give pending terms their values."""
        roots: dict[Term, None] = {}
        for term in terms:
            while term.args:  # A view is a true view of its base, so that writes go through.
                roots[term] = None
                if term.primitive.kind != "view" or self.backend.lazy:
                    break
                term = term.args[0]
        if not roots:
            return
        needed = ancestors(list(roots))
        # A named value is kept the second time that it is computed, or a loop would take quadratic time.
        again = {term for term in needed if term.visited and term.args and term.primitive.kind != "view"}
        if again:
            roots.update((x.term, None) for x in self._alive() if x.term in again)
        graph, inputs, scalars = to_graph(needed, list(roots))
        settings = SETTINGS.get()
        shapes = tuple([tuple(x.shape) for x in inputs])
        runner = runner_for(self.executor, self.backend, graph, scalars, shapes, settings)
        for term, value in zip(roots, runner.run(inputs, settings), strict=True):
            term.settle(value)
            term.borrowed = False
        for term in needed:
            term.visited = True

    def flush(self) -> None:
        """Evaluate every tracer that can still be reached."""
        self._terms = self._bytes = 0
        self.evaluate([tracer.term for tracer in self._alive()])

    def _expose(self) -> None:
        """Note that untraced code may now write to the memory of any tracer, since they may be views."""
        for tracer in self._alive():
            tracer.term.borrowed = not self.backend.lazy
            tracer.share()

    def export(self, x: Any, convert: Callable[[Any], Any]) -> Any:
        self.nothing_to_fuse = False
        self.flush()
        self._expose()
        return convert(value_of(x))

    def on_backend(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], *, pure: bool = True
    ) -> Any:
        leaves, structure = flattened((tuple(args), kwargs), _is_numbers)
        tracers = [x for x in leaves if isinstance(x, GraphTracer)]
        for trace in {self, *(x.owner for x in tracers)}:
            if isinstance(trace, PendingTrace):
                trace.evaluate([x.term for x in tracers if x.owner is trace]) if pure else trace.flush()
        values = list(map(value_of, leaves))
        args, kwargs = structure.unflatten(self.backend.in_one_pass(values) if pure else values)
        if tracers and self.open and SETTINGS.get().log is not None:
            name = getattr(function, "__name__", "an attribute")
            reason = "on its values" if self.records(tracers) else "as it is small"
            SETTINGS.get().note(f"on {self.backend.name}: {name}, {reason}")
        result = function(*args, **kwargs)
        if not self.open:
            return result
        for x in tracers:
            x.share()
            if not pure:  # its very shape may have changed
                x.shape = x.term.shape = tuple(x.term.value.shape)
        self.nothing_to_fuse &= not _sized_by_values(function, tracers)
        # The result may be a view of anything that went in.
        outside = any(x.term.borrowed if isinstance(x, GraphTracer) else _has_memory(x) for x in leaves)
        return tree_map(lambda x: self._result(x, tracers, outside, pure), result, is_leaf=_is_numbers)

    def _result(self, x: Any, operands: Sequence[GraphTracer], borrowed: bool, pure: bool) -> Any:
        for operand in operands:
            if x is operand.term.value:
                return operand
        if isinstance(x, np.generic) and self.backend.scalar_results and self.accepts(np.asarray(x)):
            return self._known(np.asarray(x), "scalar")
        if not isinstance(x, np.generic) and self.accepts(x):
            self.nothing_to_fuse &= math.prod(x.shape) < LARGE_TRACED
            sharing = "shared" if operands or borrowed or not x.shape else "own"
            return self._known(x, sharing, borrowed and not self.backend.lazy)
        self.nothing_to_fuse &= x is None or not operands
        if not pure and _has_memory(x):
            self._expose()
        return x

    def update(
        self, target: Any, binary: Callable[..., Any], in_place: Callable[..., Any], other: Any
    ) -> Any:
        if target.immutable:
            return binary(target, other)
        if target.sharing == "own" and self.records((target, other)):
            result = binary(target, other)
            if isinstance(result, GraphTracer) and (result.shape, result.dtype) == (
                target.shape,
                target.dtype,
            ):
                target.term = result.term
                return target
        return self.on_backend(in_place, (target, other), {}, pure=False)


def _broadcast_size(shapes: Sequence[Shape]) -> int:
    """Return a bound on the size of what arrays of these shapes broadcast to."""
    return math.prod(map(max, itertools.zip_longest(*map(reversed, shapes), fillvalue=1)))


def _is_numbers(x: Any) -> bool:
    """Whether ``x`` is a nested list of numbers, which may be too long to search for tracers."""
    inner = x
    while type(inner) is list and inner:
        inner = inner[0]
    return inner is not x and isinstance(inner, (int, float, complex)) and len(x) > 16


def _sized_by_values(function: Callable[..., Any], operands: Sequence[GraphTracer]) -> bool:
    """Whether the size of a call's result may depend on the values of its operands."""
    name = getattr(function, "__name__", "")
    masked = name in ("getitem", "_get_item") and any(x.dtype_name == "bool" for x in operands)
    return masked or any(word in name for word in ("nonzero", "unique", "repeat", "select", "compress"))


def _has_memory(x: Any) -> bool:
    """Whether an object could give access to an array's memory."""
    if is_array(x):
        return not isinstance(x, np.generic)
    return (
        isinstance(x, (memoryview, bytearray, np.flatiter, np.nditer))
        or hasattr(x, "__array__")
        or hasattr(x, "data_ptr")
    )
