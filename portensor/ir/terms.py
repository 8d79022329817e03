"""Recording: terms that point at their operands, and the trace that makes a graph of them."""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ..backends.base import Backend
from ..base.dtypes import HALVES, KIND, SCALAR_KINDS
from ..base.types import Shape
from .graph import Graph, Node
from .primitive import INPUT, RESULT, SCALAR, Primitive
from .trace import NotRecordable, Trace, Tracer, bind, dtype_of, same_sequence

# These do no arithmetic, so they give the same halves on every library.
_EXACT = frozenset(("astype", "full_like", "isfinite", "isinf", "isnan", "signbit", "where"))


class Scalar(NamedTuple):
    """A Python scalar that a graph takes when it runs, with the dtype that it has there."""

    value: Any
    dtype: str


class Term:
    """A value that is known (an input or a scalar), or a primitive applied to other terms."""

    __slots__ = ("args", "dtype", "params", "primitive", "shape", "strides", "value", "visited")

    def __init__(
        self,
        primitive: Primitive,
        shape: Shape,
        dtype: str,
        value: Any = None,
        args: Sequence["Term"] = (),
        params: tuple[Any, ...] = (),
    ) -> None:
        self.primitive, self.shape, self.dtype = primitive, shape, dtype
        self.value, self.args, self.params = value, args, params
        #: The strides that the array library would give it, once someone has asked.
        self.strides: Shape | None = None
        #: Whether it has been computed, as a step towards another value, and not kept.
        self.visited = False

    def settle(self, value: Any) -> None:
        """Become a known value, and let go of the operands."""
        self.primitive, self.value, self.args, self.params, self.strides = INPUT, value, (), (), None


def operand_terms(
    primitive: Primitive, args: Sequence[Any], dtype: str, term_of: Callable[[Any], Term]
) -> list[Term]:
    """Return the terms of a primitive's operands. A Python scalar takes the dtype of the arithmetic."""
    if primitive.dtype == "bool":
        dtype = dtype_of(args[type(args[0]) in SCALAR_KINDS])
    return [Term(SCALAR, (), dtype, x) if type(x) in SCALAR_KINDS else term_of(x) for x in args]


def check_compilable(primitive: Primitive, operands: Sequence[Term], dtype: str) -> None:
    """Raise unless the compiler gives what the array library would."""
    if primitive.kind in ("elementwise", "reduction"):
        given = operands[0].dtype
        if given in HALVES and primitive.name not in _EXACT:  # Libraries differ in where they round.
            raise NotRecordable(primitive.name)
        if KIND[given] == "c" and KIND[dtype] not in "cb" and primitive.name != "full_like":
            raise NotRecordable(primitive.name)
    elif primitive.kind == "library" or primitive.shape is None:
        raise NotRecordable(primitive.name)


def ancestors(roots: Sequence[Term], known: Callable[[Term], bool] | None = None) -> list[Term]:
    """Return the roots and all that they depend on, operands first, short of any that are ``known``."""
    done: dict[Term, None] = {}
    stack: list[tuple[Any, Iterator[Term]]] = [(None, iter(roots))]
    while stack:
        for arg in stack[-1][1]:
            if arg not in done and not (known and known(arg)):
                if arg.args:
                    stack.append((arg, iter(arg.args)))
                    break
                done[arg] = None
        else:
            done[stack.pop()[0]] = None
    return list(done)[:-1]


def to_graph(terms: Sequence[Term], roots: Sequence[Term]) -> tuple[Graph, list[Any], list[Any]]:
    """Return the graph of ``terms``, which come operands first, with its inputs and its scalars."""
    index: dict[Term, int] = {}
    by_value: dict[int, int] = {}
    nodes: list[Node] = []
    inputs: list[Any] = []
    scalars: list[Any] = []
    for term in terms:
        index[term] = place = len(nodes)
        if term.args:
            nodes.append(
                Node(term.primitive, tuple([index[arg] for arg in term.args]), term.dtype, term.params)
            )
            continue
        if term.primitive is INPUT and term.value is not None:
            index[term] = by_value.setdefault(id(term.value), place)
        if index[term] == place:
            values = inputs if term.primitive is INPUT else scalars
            nodes.append(Node(term.primitive, (), term.dtype, (len(values),)))
            values.append(term.value)
    return Graph(tuple(nodes), tuple([index[root] for root in roots])), inputs, scalars


class Recorded(Tracer):
    """A name for a term."""

    __slots__ = ("__weakref__", "term")

    def __init__(self, trace: Trace, backend: Backend, term: Term, value: Any = None) -> None:
        self.trace, self.backend, self.term, self.value = trace, backend, term, value
        self.shape, self.dtype_name = term.shape, term.dtype


class AbstractTrace(Trace):
    """Records a function for the compiler, from the types of its arguments alone."""

    def __init__(self, backend: Backend, like: Any) -> None:
        super().__init__()
        self.backend, self.like = backend, like

    def term_of(self, x: Any) -> Term:
        """Return the term of one of this trace's values."""
        if type(x) is Recorded and x.trace is self:
            return x.term
        raise NotRecordable("a constant")

    def process_primitive(
        self, primitive: Primitive, args: Sequence[Any], dtype: str, params: tuple[Any, ...]
    ) -> Any:
        if primitive.expand is not None and (result := primitive.expand(args, dtype, *params)) is not None:
            return result
        operands = operand_terms(primitive, args, dtype, self.term_of)
        check_compilable(primitive, operands, dtype)
        shape = primitive.shape([term.shape for term in operands], *params)
        return self.name(Term(primitive, shape, dtype, None, operands, params))

    def pending(self, x: Any, primitive: Primitive) -> tuple[Sequence[Any], tuple[Any, ...]] | None:
        # The compiler's tiles bound a value that is not much larger than its operands.
        term = x.term
        is_large = all(2 * math.prod(each.shape) < math.prod(term.shape) for each in term.args)
        wanted = term.primitive is primitive and is_large and not self.backend.lazy
        return (list(map(self.name, term.args)), term.params) if wanted else None

    def name(self, term: Term) -> Recorded:
        """Return the value that a term stands for."""
        return Recorded(self, self.backend, term)

    def lower(self, x: Any, reader: str, smooth: bool) -> Any:
        raise NotRecordable(reader)


class GraphTrace(Trace):
    """Records every primitive that it sees, and has each computed a level below.

    Values from outside become the graph's constants. Once closed, its tracers just stand for their values.
    """

    def __init__(self, keeps: Callable[[Any], bool] | None = None) -> None:
        super().__init__()
        #: Says which results to record. The others count as constants.
        self.keeps = keeps
        self._tracers: list[weakref.ref[Recorded]] = []

    def tracer(self, value: Any, term: Term | None = None) -> Recorded:
        """Return a name for a term whose value is known. With no term, it is an input."""
        x = Recorded(self, None, term or self.term_of(value), value)  # type: ignore[arg-type]
        x.wrap(self, value)
        self._tracers.append(weakref.ref(x))
        return x

    def alive(self) -> list[Recorded]:
        """Return the tracers that can still be reached, oldest first."""
        return [x for ref in self._tracers if (x := ref()) is not None]

    def term_of(self, x: Any) -> Term:
        """Return the term of a value."""
        if type(x) is Recorded and x.trace is self:
            return x.term
        return Term(INPUT, tuple(x.shape), dtype_of(x), x)

    def process_primitive(
        self, primitive: Primitive, args: Sequence[Any], dtype: str, params: tuple[Any, ...]
    ) -> Any:
        values = [x.value if type(x) is Recorded and x.trace is self else x for x in args]
        if not self.open:
            return bind(primitive, values, dtype, *params)
        result, params = self.compute(primitive, values, dtype, params)
        operands = operand_terms(primitive, args, dtype, self.term_of)
        if not isinstance(result, (tuple, list)):
            return self._result(result, primitive, operands, params)
        whole = [Term(primitive, (), "", None, operands, params)]
        return same_sequence(
            result,
            [
                self._result(y, RESULT, whole, (place, tuple(getattr(y, "shape", ()))))
                for place, y in enumerate(result)
            ],
        )

    def compute(
        self, primitive: Primitive, values: Sequence[Any], dtype: str, params: tuple[Any, ...]
    ) -> tuple[Any, tuple[Any, ...]]:
        """Return a primitive's result, and the parameters to record it with."""
        if primitive.name == "with_item":  # A graph may run again, so it keeps its operand.
            params = (params[0], False)
        return bind(primitive, values, dtype, *params), params

    def _result(self, y: Any, primitive: Primitive, operands: list[Term], params: tuple[Any, ...]) -> Any:
        if y is None or (self.keeps is not None and not self.keeps(y)):
            return y
        return self.tracer(y, Term(primitive, tuple(y.shape), dtype_of(y), None, operands, params))

    def lower(self, x: Any, reader: str, smooth: bool) -> Any:
        return x.value
