"""The trace behind ``fuse``: it defers large work until a value is needed, and then compiles it."""

import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..backends import Backend, Executor, Shape, backend_of
from ..backends.layout import dense, shares_memory
from ..backends.registry import plain_like
from ..base.dtypes import BITS, KIND, SCALAR_KINDS
from ..base.settings import SETTINGS
from ..ir.primitive import INPUT, SCALAR, Primitive
from ..ir.terms import Term, ancestors, check_compilable, operand_terms, to_graph
from ..ir.trace import LAZY, Call, NotRecordable, Trace, Tracer, backend_among, concrete
from ..primitives.calls import CALL
from ..primitives.elementwise import ASTYPE
from ..primitives.gather_scatter import CHECK_INDICES
from ..primitives.items import GETITEM, WITH_ITEM
from ..primitives.order import ARGMAX, ARGMIN
from ..primitives.shapes import IOTA, ROLL
from .compile import Runner, plan_for, runner_for
from .layouts import is_copy, laid_out, may_be_permuted, strides_of
from .payoff import Ledger, traffic

#: An array up to this many elements is cheap to copy or to hold.
SMALL = 1 << 16
# Pending work is run once it has this many terms, or keeps this many bytes of temporaries alive. On Dask,
# where each cut costs a pass over the data, it may have sixteen times as many terms.
_MAX_TERMS, _MAX_BYTES = 256, 1 << 27
_FEW_NAMES = 16


class Symbol(Tracer):
    """A value that may not have been computed yet."""

    __slots__ = ("__weakref__", "term")
    trace: "LazyTrace"

    def __init__(self, trace: "LazyTrace", term: Term) -> None:
        self.trace, self.backend, self.term = trace, trace.backend, term
        self.shape, self.dtype_name = term.shape, term.dtype

    @property
    def value(self) -> Any:
        return self.term.value


def _broadcast_size(shapes: Sequence[Shape]) -> int:
    """Return a bound on the size of what arrays of these shapes broadcast to."""
    if len(shapes) == 1 or (len(shapes) == 2 and shapes[0] == shapes[1]):
        return math.prod(shapes[0])
    return math.prod(map(max, itertools.zip_longest(*map(reversed, shapes), fillvalue=1)))


def _owner(x: Any) -> int:
    """Return the id of the array that owns the memory of ``x``."""
    base = x.base if isinstance(x, np.ndarray) else getattr(x, "_base", None)
    return id(x if base is None else base)


def may_overlap(a: Any, b: Any) -> bool:
    """Whether two arrays may have an element in common."""
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return bool(np.may_share_memory(a, b))
    return shares_memory(a, b) is not False


class LazyTrace(Trace):
    """The lowest trace. It sees plain arrays too, through `LAZY`, which nothing may write to meanwhile."""

    def __init__(self, backend: Backend, executor: Executor, like: Any) -> None:
        self.level, self.open = 0, True
        self.backend, self.executor, self.like = backend, executor, plain_like(like)
        #: Whether anything has been deferred.
        self.used = False
        self.ledger = Ledger()
        self._held: set[int] = set()
        self._counted: set[int] = set()
        self._pending: list[weakref.ref[Symbol]] = []
        self._terms = self._bytes = self._inside_call = 0

    def hold(self, x: Any) -> None:
        """Note that someone else keeps an array alive, so that pending work adds nothing by reading it."""
        self._held.add(_owner(x))

    def pending(self, x: Any, primitive: Primitive) -> tuple[Sequence[Any], tuple[Any, ...]] | None:
        return (list(map(self.name, x.term.args)), x.term.params) if x.term.primitive is primitive else None

    # What to defer

    def defers(self, values: Sequence[Any], size: float = 0) -> bool:
        """Whether work on some values, or else of the given size, should wait to be fused."""
        settings, pending, known = SETTINGS.get(), False, []
        for x in values:
            if type(x) is Symbol:
                if x.term.args and x.trace is self:
                    pending = True
                    continue
                x = concrete(x)
            if type(x) not in SCALAR_KINDS:
                known.append(x)
        if not self.open or settings.fuse == "never":
            return False
        if pending and not known and self.backend.autograd is None:
            return True
        if self.backend.lazy:
            return (pending or any(backend_of(x).lazy for x in known)) and self._accepts(known)
        # Small work on known values is left to the library, exactly as if it were not traced.
        if not pending and not self._inside_call:
            size = max(size, _broadcast_size([x.shape for x in known]))
            if not settings.wants(size, self.ledger.fuse_from):
                return False
        return self._accepts(known)

    def must_raise(self) -> bool:
        """Whether floating-point errors are wanted, so that work which another call would fuse is not."""
        if wanted := self.backend.exact_errors():
            self.ledger.exact = False
        return wanted

    def _accepts(self, arrays: Sequence[Any]) -> bool:
        """Whether the executor takes these arrays, in the library's present state."""
        backend, given = self.backend, [self.like]
        for x in arrays:
            if (home := backend_of(x)) is not backend and not (backend.lazy and home.name == "numpy"):
                return False
            given.append(home.finish(x) if home.scalar_results and not x.shape else x)
        return backend.executor(given) == self.executor

    def process_primitive(
        self, primitive: Primitive, args: Sequence[Any], dtype: str, params: tuple[Any, ...]
    ) -> Any:
        if primitive is CALL:
            return self._call(args, params[0])
        if primitive is GETITEM and len(args) == 1 and type(args[0]) is not Symbol and not self.backend.lazy:
            return primitive.impl(backend_among(args), args, dtype, *params)
        deferred = (primitive.shape is not None or primitive.expand is not None) and self.defers(args)
        if primitive.expand is not None and (deferred or primitive.kind == "call"):
            try:
                if (result := primitive.expand(args, dtype, *params)) is not None:
                    if primitive in (ARGMAX, ARGMIN, ROLL) and type(result) is Symbol and result.term.args:
                        self._lay_out_as(result.term, primitive, args[0], params)
                    if primitive.name == "pow" and KIND[dtype] == "f" and args[1] not in (0.5, 2):
                        self.ledger.exact = False  # Each of its products rounds.
                    return result
            except (NotRecordable, IndexError):
                pass
        if deferred and primitive.shape is not None and not self.must_raise():
            try:
                operands = operand_terms(primitive, args, dtype, self._term_of)
                check_compilable(primitive, operands, dtype)
                term = self._term(primitive, operands, dtype, params)
            except (NotRecordable, ValueError):  # The library raises its own error.
                pass
            else:
                return self._bounded(self.name(term))
        if primitive is WITH_ITEM and params[1]:
            self.flush()
        return self._run(primitive, args, dtype, params)

    def _lay_out_as(self, term: Term, primitive: Primitive, operand: Any, params: tuple[Any, ...]) -> None:
        """Give a term the layout of the call that it restates."""
        if self.executor == "cpu" and len(term.shape) > 1:
            call = Term(primitive, term.shape, term.dtype, None, [self._term_of(operand)], params)
            term.strides = strides_of(self.backend, call)

    def _run(self, primitive: Primitive, args: Sequence[Any], dtype: str, params: tuple[Any, ...]) -> Any:
        values = self.values(args)
        backend = backend_among(values)
        if primitive.kind in ("reduction", "other"):  # The function that it stands for may round otherwise.
            self.ledger.exact = False
        if self.open and SETTINGS.get().log is not None:
            large = self.defers(values) or any(type(x) is Symbol for x in args)
            name = params[0] if primitive.name == "library" else primitive
            SETTINGS.get().note(
                f"on {backend.name}: {name}, {'on its values' if large else 'as it is small'}"
            )
        return primitive.impl(backend, backend.in_one_pass(values), dtype, *params)

    def _term_of(self, x: Any) -> Term:
        if type(x) is Symbol and x.term.args and x.trace is self:
            return x.term
        x, backend = concrete(x) if type(x) is Symbol else x, self.backend
        if backend.lazy:
            if not backend_of(x).lazy:
                x = backend.adopt(np.asarray(x))
        else:
            x = backend.finish(x)
            if (
                backend.autograd is not None and x.requires_grad
            ):  # Recording is off now, but may not be later.
                x = x.detach()
            self._count(x)
        return Term(INPUT, tuple(x.shape), backend.names[x.dtype], x)

    def _count(self, x: Any) -> None:
        """Count the memory that pending work keeps alive by reading an array."""
        size = self.backend.size(x)
        if size > SMALL and (owner := _owner(x)) not in self._held and owner not in self._counted:
            self._counted.add(owner)
            self._bytes += int(size) * BITS[self.backend.names[x.dtype]] // 8

    def _term(self, primitive: Primitive, operands: list[Term], dtype: str, params: tuple[Any, ...]) -> Term:
        shape, backend = primitive.shape([x.shape for x in operands], *params), self.backend
        if primitive is IOTA:
            return self._term_of(backend.xp.iota(self.like, *params))
        if primitive.kind == "view" and not backend.lazy and not operands[0].args:
            view = primitive.impl(backend, [operands[0].value], dtype, *params)
            return Term(INPUT, shape, dtype, backend.finish(view))
        term = Term(primitive, shape, dtype, None, operands, params)
        if primitive.kind != "view" or not backend.lazy:  # An unstack gives a view of each row.
            self._terms += 1
        self.ledger.deferred(term)
        if primitive is CHECK_INDICES and not backend.lazy:  # so that an error comes where it would untraced
            self.evaluate([term])
        return term

    def name(self, term: Term) -> Any:
        """Return the value that a term stands for."""
        if not term.args:
            return term.value
        x = Symbol(self, term)
        self._pending.append(weakref.ref(x))
        self.used = True
        return x

    def _bounded(self, result: Any) -> Any:
        limit = _MAX_TERMS * (16 if self.backend.lazy else 1)
        long = self._terms > limit
        if long and self._terms <= 4 * _MAX_TERMS:  # A long formula names many values that it need not store.
            self._pending = [ref for ref in self._pending if ref() is not None]
            long = len(self._pending) <= _FEW_NAMES
        if (long or self._bytes > _MAX_BYTES) and not self._inside_call:
            SETTINGS.get().note("evaluated, to bound the memory that pending work holds:")
            self.flush()
        return result

    def _call(self, args: Sequence[Any], call: Call) -> Any:
        """Take in the graph of a call from the cache of plans, which is much quicker than tracing it."""
        size = math.prod([math.prod(x.shape) for x in args[:2]]) if call.expands else 0
        if not self.defers(args, size):
            return self._run(CALL, args, "", (call,))
        plan = plan_for(call, self.backend, self.executor, args) if call.key is not None else None
        if plan is None or plan.graph is None:
            self._inside_call += 1
            try:
                result = self.backend.without_warnings(call.function, *args)
            finally:
                self._inside_call -= 1
            return self._bounded(result)
        terms: list[Term] = []
        for primitive, operands, dtype, params in plan.graph.nodes:
            if primitive is INPUT:
                terms.append(self._term_of(args[params[0]]))
            elif primitive is SCALAR:
                terms.append(Term(SCALAR, (), dtype, plan.scalars[params[0]]))
            else:
                terms.append(self._term(primitive, [terms[each] for each in operands], dtype, params))
        return self._bounded(plan.results([self.name(terms[each]) for each in plan.graph.outputs]))

    # Evaluation

    def lower(self, x: Any, reader: str, smooth: bool) -> Any:
        self.evaluate([x.term])
        return x.term.value

    def values(self, args: Sequence[Any]) -> list[Any]:
        """Return values as arrays. Those that are pending are computed together."""
        self.evaluate([x.term for x in args if type(x) is Symbol and x.trace is self])
        return list(map(concrete, args))

    def _alive(self) -> list[Term]:
        return [x.term for ref in self._pending if (x := ref()) is not None and x.term.args]

    def evaluate(self, terms: Sequence[Term]) -> None:
        """Give pending terms their values."""
        roots: dict[Term, None] = {}
        views: dict[Term, None] = {}
        for term in terms:
            chain = []
            while term.args and term.primitive.kind == "view" and not self.backend.lazy and term not in views:
                if self.executor == "cpu" and is_copy(self.backend, term):
                    break  # A kernel makes that copy, in the pass that computes its values.
                chain.append(term)
                term = term.args[0]
            if term.args and term not in views:
                roots[term] = None
            views.update(dict.fromkeys(reversed(chain)))
        if roots:
            self._compute(roots)
        for view in views:  # A view is a true view of its base, so that writes go through.
            result = view.primitive.impl(self.backend, [view.args[0].value], view.dtype, *view.params)
            view.settle(self.backend.finish(result))

    def _to_keep(self, needed: Sequence[Term]) -> list[Term]:
        """A named value is kept the second time that it is computed, or a loop would take quadratic time."""
        again = {term for term in needed if term.visited and term.args and term.primitive.kind != "view"}
        return [term for term in self._alive() if term in again] if again else []

    def _runner(self, needed: Sequence[Term], roots: Sequence[Term]) -> tuple[Runner, list[Any]]:
        graph, inputs, scalars = to_graph(needed, roots)
        shapes = tuple([tuple(x.shape) for x in inputs])
        runner = runner_for(self.executor, self.backend, graph, scalars, shapes, SETTINGS.get())
        self.ledger.evaluated(needed, hash((graph, shapes)), *runner.work)
        self.ledger.exact &= not runner.own_products
        return runner, inputs

    def _compute(self, roots: dict[Term, None]) -> None:
        needed, backend, settings = ancestors(list(roots)), self.backend, SETTINGS.get()
        roots.update(dict.fromkeys(self._to_keep(needed)))
        runner, inputs = self._runner(needed, list(roots))
        ordered = self.executor == "cpu" and any(len(term.shape) > 1 for term in roots)
        layouts = (
            [strides_of(backend, term) for term in roots]
            if ordered and may_be_permuted(backend, needed)
            else []
        )
        token = LAZY.set(None)
        try:
            values = runner.run(inputs, settings)
        finally:
            LAZY.reset(token)
        for term, value, strides in itertools.zip_longest(roots, values, layouts):
            term.settle(value if strides is None else laid_out(backend, value, strides))
        for term in needed:
            term.visited = True

    def flush(self) -> None:
        """Evaluate every value that can still be reached."""
        if self._pending:
            self.evaluate(self._alive())
            self._pending, self._counted, self._terms, self._bytes = [], set(), 0, 0

    # Writes to memory, on the CPU

    def flush_readers(self, region: Any, but: Term | None = None) -> None:
        """Evaluate the values that depend on some memory, so that it may be written."""
        alive = self._alive()
        if alive and alive != [but]:
            stale: set[Term] = set()
            for term in (terms := ancestors(alive)):
                reads = term.primitive is INPUT and may_overlap(term.value, region)
                if reads or not stale.isdisjoint(term.args):
                    stale.add(term)
            self.ledger.visited(terms)
            self.evaluate([term for term in alive if term in stale and term is not but])

    def store(self, term: Term, region: Any) -> bool:
        """Compute a term straight into an array of its type, after `flush_readers`, or return False.

        The term becomes a pending copy of ``region``, which costs nothing unless it is used again.
        """
        needed = ancestors([term])
        if kept := self._to_keep(needed):
            self.evaluate(kept)
            needed = ancestors([term])
        if not term.args:
            return False
        permuted = len(term.shape) > 1 and may_be_permuted(self.backend, needed)
        strides = strides_of(self.backend, term) if permuted else dense(term.shape)
        runner, inputs = self._runner(needed, [term])
        token = LAZY.set(None)
        try:
            if not runner.assign(inputs, SETTINGS.get(), region):
                self.ledger.moved(2 * traffic(term.shape, term.dtype))
        finally:
            LAZY.reset(token)
        for each in needed:
            each.visited = True
        term.primitive, term.args, term.params = ASTYPE, [Term(INPUT, term.shape, term.dtype, region)], ()
        term.strides, term.visited = strides, False
        return True

    def still_read(self, but: Term | None = None) -> list[Any]:
        """Forget what has been evaluated, and return the arrays that pending work reads."""
        self._pending = [ref for ref in self._pending if (x := ref()) is not None and x.term.args]
        terms = ancestors([term for term in self._alive() if term is not but]) if self._pending else []
        self._counted, self._terms, self._bytes = set(), sum(bool(term.args) for term in terms), 0
        inputs = [term.value for term in terms if term.primitive is INPUT]
        for x in inputs:
            self._count(x)
        return inputs

    def close(self) -> None:
        """Evaluate what is pending, and defer nothing more."""
        try:
            self.flush()
        finally:
            self.open = False


def start_deferring(values: Sequence[Any]) -> LazyTrace | None:
    """Return the lazy trace. If none is open, start one, provided that an executor takes these arrays."""
    trace: LazyTrace | None = LAZY.get()
    if trace is not None and trace.open:
        return trace
    backend = backend_among(values)
    if backend.compiling() or (executor := backend.executor(values)) is None:
        return None
    LAZY.set(trace := LazyTrace(backend, executor, next(x for x in values if backend_of(x) is backend)))
    return trace
