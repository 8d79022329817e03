"""The graph tracer: records primitives as terms, and turns terms into a ``Graph``."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from ..backends import Backend, Shape
from ..backends.spelling import LAID_OUT
from . import fourier, indexed, sparse, windowed  # noqa: F401  They add their rules.
from .graph import Graph, Node
from .primitives import INPUT, SCALAR, Primitive
from .rules import RULES
from .trace import ACTIVE, NotRecordable, PrimitiveTrace, Scalar, Traced, innermost
from .tracer import Tracer

# The namespace's functions that have no rule. Unlike a library's own, they write to no argument.
_PURE = frozenset(
    "arange argmax argmin argsort asarray broadcast_arrays broadcast_shapes checked chunk_like "
    "count_nonzero cumulative_prod cumulative_sum diff empty empty_like eye flip from_dlpack full imag isin "
    "linspace meshgrid nonzero ones repeat roll grid lu searchsorted sort "
    "tensordot tile tril triu unique_all unique_counts unique_inverse unique_values unstack vecdot with_item "
    "zeros".split()
)
_NO_RULE_FITS = (NotRecordable, TypeError, ValueError, IndexError, OverflowError)


class Term:
    """A value that is known (an input or a scalar), or a primitive that has yet to run."""

    __slots__ = (
        "__weakref__",
        "args",
        "borrowed",
        "dtype",
        "params",
        "primitive",
        "shape",
        "value",
        "visited",
    )

    def __init__(
        self,
        primitive: Primitive,
        shape: Shape,
        dtype: str,
        value: Any = None,
        args: Sequence["Term"] = (),
        params: tuple[Any, ...] = (),
    ) -> None:
        self.primitive = primitive
        self.shape = shape
        self.dtype = dtype
        self.value = value
        self.args = args
        self.params = params
        #: Whether it reads memory that untraced code may change.
        self.borrowed = False
        #: Whether it has been computed, as a step towards another value, and not kept.
        self.visited = False

    def settle(self, value: Any) -> None:
        """Become a known value, and let go of the operands."""
        self.primitive, self.value, self.args, self.params = INPUT, value, (), ()


class GraphTracer(Tracer):
    """A name for a term. In-place operations point it at another."""

    __slots__ = ("__weakref__", "sharing", "term")

    owner: PrimitiveTrace

    def __init__(self, trace: PrimitiveTrace, term: Term, sharing: str = "shared") -> None:
        self.owner = trace
        self.term = term
        self.shape = term.shape
        self.dtype_name = term.dtype
        #: "own" if nothing else can see its memory, "scalar" if the host's value would be immutable.
        self.sharing = sharing

    @property
    def device(self) -> Any:
        return self.owner.device

    @property
    def array_type(self) -> Any:
        return self.owner.array_type

    @property
    def immutable(self) -> bool:
        return self.sharing == "scalar" or not self.backend.writable

    def share(self) -> None:
        """Note that something else may see this tracer's memory."""
        if self.sharing == "own":
            self.sharing = "shared"


class _Weight(GraphTracer):
    """A run-time scalar that is neither 0 nor 1, which are the values that an op's body asks about."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        if other not in (0, 1):
            raise NotRecordable("a weight's value")
        return False


def value_of(x: Any) -> Any:
    """Return what an evaluated tracer stands for, and anything else as it is."""
    if not isinstance(x, GraphTracer):
        return x
    return x.term.value[()] if x.sharing == "scalar" else x.term.value


def ancestors(roots: Sequence[Term]) -> list[Term]:
    """Return the roots and all that they depend on, operands first."""
    done: dict[Term, None] = {}
    stack = list(reversed(roots))
    while stack:
        term = stack[-1]
        waiting = [arg for arg in term.args if arg not in done]
        if waiting:
            stack.extend(reversed(waiting))
        else:
            done[stack.pop()] = None
    return list(done)


def to_graph(terms: Sequence[Term], roots: Sequence[Term]) -> tuple[Graph, list[Any], list[Any]]:
    """Return the graph of ``terms``, which come operands first, with its inputs and its scalars."""
    index: dict[Term, int] = {}
    nodes: list[Node] = []
    inputs: list[Any] = []
    scalars: list[Any] = []
    for term in terms:
        index[term] = len(nodes)
        if term.args:
            nodes.append(
                Node(term.primitive, tuple([index[arg] for arg in term.args]), term.dtype, term.params)
            )
        else:
            values = inputs if term.primitive is INPUT else scalars
            nodes.append(Node(term.primitive, (), term.dtype, (len(values),)))
            values.append(term.value)
    return Graph(tuple(nodes), tuple([index[root] for root in roots])), inputs, scalars


class GraphTrace(PrimitiveTrace):
    """Records a function of which only the shapes and dtypes of the arguments are known."""

    def records(self, args: Sequence[Any]) -> bool:
        """Whether a call with these arguments should be reduced to primitives."""
        return True

    def call(self, name: str, host: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        rule = RULES.get(name)
        if rule is not None and args and self.records(args) and innermost(args):
            try:
                return rule(self, host, *args, **kwargs)
            except _NO_RULE_FITS:
                pass
        standard = rule is not None or name in _PURE or "." in name
        pure = standard and "out" not in kwargs and len(args) <= getattr(host, "nin", len(args))
        return self.on_backend(host, args, kwargs, pure=pure)

    def native(self, name: str, host: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        wanted = args and name.lstrip(".") not in LAID_OUT and self.records(args)
        standard = self.backend.standard_call(name, args, kwargs) if wanted else None
        if standard is not None and standard[0] in RULES:
            name, standard_args, options = standard
            try:
                return RULES[name](self, self.backend.function(name), *standard_args, **options)
            except _NO_RULE_FITS:
                pass
        return self.on_backend(host, args, kwargs, pure=False)

    def convert(self, host: Callable[..., Any], x: Any, *args: Any) -> Any:
        return self.on_backend(host, (x, *args), {})

    def set_item(self, target: Any, key: Any, value: Any) -> None:
        self.on_backend(operator.setitem, (target, key, value), {}, pure=False)

    def lift(self, x: Any) -> Traced:
        if isinstance(x, GraphTracer) and x.owner is self:
            return x
        raise NotRecordable

    def tracer_of(self, term: Term) -> GraphTracer:
        """Return a name for a term of this trace."""
        return GraphTracer(self, term)

    def term(self, primitive: Primitive, args: Sequence[Any], dtype: str, params: tuple[Any, ...]) -> Term:
        """Return the term for a primitive applied to tracers and scalars."""
        terms = [Term(SCALAR, (), x.dtype, x.value) if type(x) is Scalar else x.term for x in args]
        shape = primitive.shape([term.shape for term in terms], *params)
        return Term(primitive, shape, dtype, None, terms, params)

    def apply(
        self, primitive: Primitive, args: Sequence[Traced | Scalar], dtype: str, *params: Any
    ) -> Traced:
        return GraphTracer(self, self.term(primitive, args, dtype, params))

    def on_backend(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], *, pure: bool = True
    ) -> Any:
        """Call a function of the backend on the values behind any tracers, and trace its result.

        A function that is not ``pure`` may write to its arguments, or hand out their memory.
        """
        raise NotRecordable(getattr(function, "__name__", "a call"))


def record(
    function: Callable[..., Any], backend: Backend, arrays: Sequence[Any], weights: Sequence[Scalar] = ()
) -> tuple[Graph, list[Any], bool]:
    """Trace ``function(*arrays, *weights)`` without reading them.

    They become the graph's inputs and its first scalars, in order. Return the graph, its scalars, and whether
    the function returned a tuple.
    """
    trace = GraphTrace(backend, arrays[0])
    leaves = [Term(INPUT, tuple(x.shape), backend.names[x.dtype]) for x in arrays]
    leaves += [Term(SCALAR, (), x.dtype, x.value) for x in weights]
    token = ACTIVE.set(trace)
    try:
        result = function(*[(GraphTracer if x.primitive is INPUT else _Weight)(trace, x) for x in leaves])
    finally:
        ACTIVE.reset(token)
    roots = [trace.lift(x).term for x in (result if isinstance(result, tuple) else (result,))]  # type: ignore[attr-defined]
    graph, _, scalars = to_graph(ancestors([*leaves, *roots]), roots)
    return graph, scalars, isinstance(result, tuple)
