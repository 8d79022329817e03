"""``make_graph``: the primitives that a function is made of."""

import functools
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

from ..backends import Shape, backend_of
from ..backends.staging import OUR_STAGE, Stage, uncompiled
from ..base.trees import flattened
from ..frontend.array import TracedArray, is_traceable
from ..ir.errors import GradientError
from ..ir.primitive import Primitive
from ..ir.terms import GraphTrace, Recorded, Term, ancestors, to_graph
from ..ir.trace import Call, backend_among, each_result
from ..primitives.calls import CALL, LIBRARY
from ..primitives.items import GETITEM
from ..primitives.products import PRODUCTS
from .session import Session, check_callable, describe


def _needs_value(what: str) -> GradientError:
    return GradientError(
        f"make_graph: {what} needs the values of an array, which a graph does not have. Use xp.where in "
        "place of an if or a boolean index"
    )


class _Closed:
    """A graph with the type of each node, and with its constants, which are its last inputs."""

    def __init__(self, trace: GraphTrace, inputs: Sequence[Recorded], outputs: Sequence[Any]) -> None:
        roots = list(map(trace.term_of, outputs))
        terms = ancestors([*[x.term for x in inputs], *roots])
        self.graph, values, self.scalars = to_graph(terms, roots)
        self.constants = values[len(inputs) :]
        # to_graph gives the terms of one constant a single node.
        once = {
            term
            if term.args or term.value is None or term.primitive.name == "scalar"
            else id(term.value): term
            for term in terms
        }
        self.shapes: list[Shape] = [term.shape for term in once.values()]
        self.graph.check(self.shapes)

    def __call__(self, *values: Any) -> list[Any]:
        return self.graph.evaluate([*values, *self.constants], self.scalars)

    def __str__(self) -> str:
        count = sum(node.primitive.name == "input" for node in self.graph.nodes) - len(self.constants)
        lines = self.graph.lines(self.shapes, self.scalars)
        for number in range(len(self.constants)):
            lines = [
                line.replace(f"= input({count + number})", f"= constant({number})")
                if line[:1] == "%"
                else line
                for line in lines
            ]
        return "\n".join(lines)


class _Subgraph(Call):
    """A call whose function is a graph."""

    closed: _Closed

    def __repr__(self) -> str:
        return f"{self.name} {{\n{textwrap.indent(str(self.closed), '    ')}\n}}"


class _Recording(GraphTrace):
    confined = True

    def input(self, value: Any) -> Recorded:
        """Return the tracer of an argument."""
        x = self.tracer(value)
        x.term = Term(x.term.primitive, x.term.shape, x.term.dtype)
        return x

    def compute(
        self, primitive: Primitive, values: Sequence[Any], dtype: str, params: tuple[Any, ...]
    ) -> tuple[Any, tuple[Any, ...]]:
        if primitive in PRODUCTS and backend_among(values).autocasting():
            raise GradientError("make_graph: a graph cannot hold autocast; cast the operands instead")
        if primitive is CALL:
            return _called(params[0], values)
        if primitive is GETITEM and any(TracedArray(x).dtype_name == "bool" for x in values[1:]):
            raise _needs_value("a boolean index")
        result, params = super().compute(primitive, values, dtype, params)
        if primitive is LIBRARY and (
            params[0].other or any(x in params[0].name for x in ("nonzero", "unique"))
        ):
            raise _needs_value(params[0].name)
        return result, params

    def lower(self, x: Any, reader: str, smooth: bool) -> Any:
        if self.open:
            raise _needs_value(reader.partition(",")[0])
        return x.value


def _called(call: Call, values: Sequence[Any]) -> tuple[Any, tuple[Call]]:
    """Return a call's result, and the call with its function as a graph."""
    trace = _Recording()
    inputs = list(map(trace.input, values))
    result = call.function(*inputs)
    several = isinstance(result, tuple)
    present = [y is not None for y in (result if several else [result])]
    closed = _Closed(trace, inputs, [y for y in (result if several else [result]) if y is not None])
    trace.open = False

    def function(*args: Any) -> Any:
        outputs = iter(closed(*args))
        return tuple([next(outputs) if each else None for each in present]) if several else next(outputs)

    recorded = _Subgraph(call.name, function, call.key, call.fuse_from, call.expands, call.direct)
    recorded.closed = closed
    return each_result(lambda y: y.value if type(y) is Recorded and y.trace is trace else y, result), (
        recorded,
    )


def _is_array(x: Any) -> bool:
    return isinstance(x, TracedArray) or is_traceable(x)


def _type_of(x: Any) -> Any:
    return (backend_of(x), tuple(x.shape), backend_of(x).names[x.dtype]) if _is_array(x) else x


class FunctionGraph:
    """What a function does for arguments of some shapes and dtypes. Print it, or call it on others."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        leaves, self._structure = flattened((args, kwargs))
        self._types = list(map(_type_of, leaves))
        trace = _Recording()
        stage = OUR_STAGE.set(Stage("pt.make_graph", trace.level))
        try:
            with (
                Session("make_graph", args, kwargs) as session,
                session.scope([], differentiates=True, outlives=True) as scope,
            ):
                traced = [scope.argument(x, trace.input) if _is_array(x) else x for x in leaves]
                inputs = [x.value for x in traced if isinstance(x, TracedArray)]
                given, keywords = self._structure.unflatten(traced)
                results, self._output_structure = flattened(function(*given, **keywords))
                if any(
                    isinstance(x, TracedArray) and x.alias is not None and x.alias.written for x in traced
                ):
                    raise GradientError(
                        "make_graph: the function writes to an argument; return the new value"
                    )
                self._closed = _Closed(trace, inputs, [scope.operand(y) for y in results if _is_array(y)])
        finally:
            trace.open = False
            OUR_STAGE.reset(stage)
        self._outputs = [(_is_array(y), None if _is_array(y) else y) for y in results]

    @property
    def primitives(self) -> list[str]:
        """The names of the graph's operations, in order."""
        return [node.primitive.name for node in self._closed.graph.nodes if node.args]

    @uncompiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = flattened((args, kwargs))
        if structure != self._structure:
            raise TypeError(f"the graph was made for arguments nested as {self._structure}, not {structure}")
        for x, expected in zip(leaves, self._types, strict=True):
            if _type_of(x) != expected:
                raise TypeError(f"the graph was made for another argument than {describe(x)}; make it again")
        arrays = list(filter(_is_array, leaves))
        with Session("make_graph", arrays, {}) as session:
            session.taken.update(map(id, self._closed.constants))
            with session.scope([]) as scope:
                results = self._closed(*[scope.reader()(scope.argument(x)) for x in arrays])
            results = list(map(session.fresh, results))
        found = map(session.deliver_value, results)
        return self._output_structure.unflatten([next(found) if array else y for array, y in self._outputs])

    def __repr__(self) -> str:
        return str(self._closed)


def make_graph(function: Callable[..., Any], /) -> Callable[..., FunctionGraph]:
    """Return a function that records the primitives of one, for the shapes and dtypes of its arguments.

    The function runs once. Arrays that it captures become constants, and Python loops are unrolled. It may
    not branch on values. The graph prints one operation on each line, and can be called and transformed.

    Examples
    --------
    >>> pt.make_graph(pt.grad(lambda x: np.tanh(x).sum()))(np.ones(3))
    %0: float64[3] = input(0)
    %1: float64[3] = constant(0)
    %3: float64[3] = astype(%0)
    %4: float64[3] = tanh(%3)
    %5: float64[3] = multiply(%4, %4)
    %6: float64[3] = subtract(1.0, %5)
    %7: float64[3] = multiply(%1, %6)
    return %7
    """
    check_callable("make_graph", function)

    @functools.wraps(function, updated=())
    def recorded(*args: Any, **kwargs: Any) -> FunctionGraph:
        return FunctionGraph(function, args, kwargs)

    return uncompiled(recorded)
