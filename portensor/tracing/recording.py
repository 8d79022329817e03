"""The graph tracer: records primitives as terms, and turns terms into a ``Graph``."""

from collections.abc import Callable, Sequence
from typing import Any

from ..backends import Backend, Shape
from .graph import Graph, Node
from .primitives import INPUT, SCALAR, Primitive
from .trace import NotRecordable, Scalar, Trace, Traced
from .tracer import Tracer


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

    def __init__(self, trace: Trace, term: Term, sharing: str = "shared") -> None:
        self.trace = trace
        self.term = term
        self.shape = term.shape
        self.dtype_name = term.dtype
        #: "own" if nothing else can see its memory, "scalar" if the host's value would be immutable.
        self.sharing = sharing

    def share(self) -> None:
        """Note that something else may see this tracer's memory."""
        if self.sharing == "own":
            self.sharing = "shared"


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


class GraphTrace(Trace):
    """Records a function of which only the shapes and dtypes of the arguments are known."""

    def lift(self, x: Any) -> Traced:
        if isinstance(x, GraphTracer) and x.trace is self:
            return x
        raise NotRecordable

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
        raise NotRecordable(getattr(function, "__name__", "a call"))


def record(
    function: Callable[..., Any], backend: Backend, arrays: Sequence[Any]
) -> tuple[Graph, list[Any], bool]:
    """Trace ``function(*arrays)`` without reading the arrays, which become the graph's inputs in order.

    Return the graph, its scalars, and whether the function returned a tuple.
    """
    trace = GraphTrace(backend, arrays[0])
    leaves = [Term(INPUT, tuple(x.shape), backend.names[x.dtype]) for x in arrays]
    result = function(*[GraphTracer(trace, leaf) for leaf in leaves])
    roots = [x.term for x in (result if isinstance(result, tuple) else (result,))]
    graph, _, scalars = to_graph(ancestors([*leaves, *roots]), roots)
    return graph, scalars, isinstance(result, tuple)
