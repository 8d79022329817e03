"""Closure conversion: a loop's body, traced on the values of one step, becomes a graph and its constants."""

import textwrap
from collections.abc import Sequence
from typing import Any

from ..base.dtypes import KIND, SCALAR_KINDS
from ..ir.errors import GradientError
from ..ir.graph import Graph
from ..ir.primitive import INPUT, Primitive
from ..ir.terms import GraphTrace, Recorded, Term, ancestors, to_graph
from ..ir.trace import Call, Tracer, backend_among, bind, dtype_of, layers
from ..primitives.calls import CUSTOM_VJP, LIBRARY
from ..primitives.elementwise import FULL_LIKE
from ..primitives.items import GETITEM
from ..primitives.loops import row


class Body(Call):
    """A loop's body or condition, as a graph."""

    def __init__(self, name: str, terms: Sequence[Term], roots: Sequence[Term], checkpoint: bool) -> None:
        graph, _, scalars = to_graph(terms, roots)
        super().__init__(name, lambda *values: tuple(graph.evaluate(values, scalars)), None)
        self.graph: Graph = graph
        self.scalars, self.shapes = scalars, [term.shape for term in terms]
        #: Whether a backward pass runs each step again, rather than keep its residuals.
        self.checkpoint = checkpoint

    def __repr__(self) -> str:
        lines = "\n".join(self.graph.lines(self.shapes, self.scalars))
        return f"{self.name} {{\n{textwrap.indent(lines, '    ')}\n}}"


class StepTrace(GraphTrace):
    """Records one step of a loop. Work on other values alone goes to the traces below, and so is hoisted."""

    confined = True

    def __init__(self, name: str, checkpoint: bool = False) -> None:
        super().__init__()
        self.name, self.checkpoint = name, checkpoint

    def inputs(self, values: Sequence[Any]) -> list[Recorded]:
        """Return tracers for what changes from step to step, given its values at one of them."""
        return [self.tracer(x, Term(INPUT, tuple(x.shape), dtype_of(x))) for x in values]

    def owns(self, x: Any) -> bool:
        """Whether a value changes from step to step."""
        return type(x := self._below(x)) is Recorded and x.trace is self

    def _below(self, x: Any) -> Any:
        """Take off the tracers of the body's checkpoints, which have ended."""
        while isinstance(x, Tracer) and x.trace.level > self.level and not x.trace.confined:
            x = x.value
        return x

    def term_of(self, x: Any) -> Term:
        return super().term_of(self._below(x))

    def close(self, inputs: Sequence[Any], *outputs: Sequence[Any]) -> tuple[list[Body], list[Any]]:
        """Return a function for each list of outputs, and the constants that all take after the inputs.

        An input may be any tracer or term. The graphs leave out how it was computed.
        """
        given = [x if type(x) is Term else x.term for x in inputs]
        copies = {term: Term(INPUT, term.shape, term.dtype) for term in given}
        roots = [[y if type(y) is Term else self.term_of(y) for y in each] for each in outputs]
        leaves = list(copies.values())
        constants: dict[int, Term] = {}
        for term in ancestors([root for each in roots for root in each], copies.__contains__):
            if term.primitive is INPUT:
                copies[term] = constants.setdefault(id(term.value), term)
            else:
                args = [copies[arg] for arg in term.args]
                copies[term] = Term(term.primitive, term.shape, term.dtype, term.value, args, term.params)
        leaves += constants.values()
        bodies = []
        for place, each in enumerate(roots):
            results = [copies[root] for root in each]
            name = "body" if place == len(roots) - 1 else "condition"
            bodies.append(Body(name, ancestors([*leaves, *results]), results, self.checkpoint))
        return bodies, [as_array(term.value) for term in constants.values()]

    def _needs_value(self, what: str) -> GradientError:
        return GradientError(
            f"{self.name}: {what} needs the values of an array that changes from step to step, but here the "
            "body is traced once for all steps. Use xp.where in place of an if or a boolean index, and "
            "xp.asarray(table)[i] to index an array that is not traced"
        )

    def _escaped(self) -> GradientError:
        return GradientError(
            f"a value from inside the body of {self.name} is used after the loop; return it from the body"
        )

    def lower(self, x: Any, reader: str, smooth: bool) -> Any:
        raise self._needs_value(reader.partition(",")[0] or "a call") if self.open else self._escaped()

    def process_primitive(
        self, primitive: Primitive, args: Sequence[Any], dtype: str, params: tuple[Any, ...]
    ) -> Any:
        if not self.open:
            raise self._escaped()
        if primitive is GETITEM and any(self.owns(x) and x.dtype_name == "bool" for x in args[1:]):
            raise self._needs_value("a boolean index")
        return super().process_primitive(primitive, args, dtype, params)

    def compute(
        self, primitive: Primitive, values: Sequence[Any], dtype: str, params: tuple[Any, ...]
    ) -> tuple[Any, tuple[Any, ...]]:
        try:
            result, params = super().compute(primitive, values, dtype, params)
        except IndexError:  # Only types matter here, and the loop may never take this step.
            result, params = super().compute(primitive, list(map(_in_range, values)), dtype, params)
        if primitive is LIBRARY and (
            params[0].other or any(x in params[0].name for x in ("nonzero", "unique"))
        ):
            raise self._needs_value(params[0].name)
        if primitive is CUSTOM_VJP:
            known = {x.trace for value in values for x in layers(value)}
            if any(x.trace.level and x.trace not in known for y in result for x in layers(y)):
                raise GradientError(
                    f"custom_vjp: {params[0]}: it uses a traced value that is not an argument; "
                    "pass that value as one"
                )
        return result, params


def _in_range(x: Any) -> Any:
    if type(x) in SCALAR_KINDS or KIND[dtype_of(x)] not in "iu":
        return x
    return bind(FULL_LIKE, (x, 0), dtype_of(x))


def as_array(x: Any) -> Any:
    """Return a value, as an array if it is one of NumPy's scalars."""
    return x if isinstance(x, Tracer) else backend_among([x]).finish(x)


def first_rows(xs: Sequence[Any], reverse: bool) -> list[Any]:
    """Return the slices that a scan's first step gets."""
    return [row(x, x.shape[0] - 1 if reverse else 0) for x in xs]
