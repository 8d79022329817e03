"""Hoists a sum out of the pass that follows the reductions it waits for.

``sum((x - mean) ** 2)`` and ``sum(exp(x - top))`` seem to need a pass of their own, after ``mean`` or
``top``. But the terms are a function of ``x`` alone, once the values that are uniform along the sum are
known. If that function is affine, or affine around one square or one exponential, the sum follows from a
summary of ``x``, which can be taken before those values are.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...backends import Backend, Shape
from ...base.scaling import frame
from ...compiler.compile import PLANS
from ...compiler.graph_slices import combiner, indexing_maps
from ...ir.graph import Graph
from ...ir.primitive import INPUT, SCALAR
from ...ir.terms import AbstractTrace, Term, ancestors, to_graph
from ...ir.trace import Frontend
from ...primitives.reductions import SUM
from ...primitives.summaries import EXPONENTIALS, SPREAD

_AFFINE = ("add", "subtract", "multiply", "divide")


class _Step(NamedTuple):
    """An elementwise function of one varying operand."""

    name: str
    operand: Term
    #: The other operand, which is uniform along the sum, and whether the varying one comes before it.
    other: Term | None = None
    first: bool = True
    #: The condition of a ``where``.
    mask: Term | None = None


def _step(term: Term, axes: Shape) -> _Step | None:
    """Read a term as a step, if it is one."""
    name, args = term.primitive.name, term.args
    if name in ("square", "exp") or (name == "multiply" and args[0] is args[1]):
        return _Step("exp" if name == "exp" else "square", args[0])
    if name not in (*_AFFINE, "where"):
        return None
    for first, (operand, other) in zip((True, False), (args[-2:], args[:-3:-1]), strict=True):
        sizes = enumerate(other.shape, len(term.shape) - len(other.shape))
        uniform = all(size == 1 for axis, size in sizes if axis in axes)
        if uniform and operand.shape == term.shape and (first or name != "divide"):
            return _Step(name, operand, other, first, args[0] if name == "where" else None)
    return None


def _may_precede(step: _Step, later: Sequence[_Step]) -> bool:
    """Whether a sum of ``later`` steps of ``step`` still follows from one summary."""
    names = {each.name for each in later}
    if step.mask is not None:
        return all(each.mask is None or (each.mask, each.first) == (step.mask, step.first) for each in later)
    if "exp" in names:
        return step.name == "add" or (step.name == "subtract" and step.first)
    return "square" not in names or step.name in _AFFINE


def _earliest_steps(term: Term, axes: Shape, passes: dict[Term, int]) -> list[_Step]:
    """Return the fewest steps that lead to ``term`` from the earliest pass, in the order that they run."""
    steps: list[_Step] = []
    best, earliest = steps, passes[term]
    while (step := _step(term, axes)) is not None and _may_precede(step, steps):
        steps, term = [step, *steps], step.operand
        ready = max([passes[term], *[passes[each.mask] for each in steps if each.mask is not None]])
        if ready < earliest:
            best, earliest = steps, ready
    return best


def _applied(xp: Any, step: _Step, value: Any, other: Any) -> Any:
    if step.mask is not None:
        return value
    operands = (value,) if step.other is None else (value, other) if step.first else (other, value)
    return getattr(xp, step.name)(*operands)


def _value(xp: Any, steps: Sequence[_Step], others: Sequence[Any], value: Any) -> Any:
    """Return what some steps make of a value that is not masked out."""
    for step, other in zip(steps, others, strict=True):
        value = _applied(xp, step, value, other)
    return xp.astype(value, xp.float64)


def _mean(xp: Any, steps: Sequence[_Step], others: Sequence[Any], fields: Sequence[Any]) -> Any:
    """Return the mean of what some steps make of the finite values behind a summary.

    The values so far are ``origin + slope * moved``. The origin is kept apart from the mean of ``moved``,
    since their sum would round away what a later subtraction leaves.
    """
    count, slope = xp.maximum(fields[0], 1.0), None
    if any(step.name == "exp" for step in steps):
        origin = fields[1]
    else:
        origin, scale = frame(xp, fields[1], fields[2])
        slope, mean, variance = 1 / scale, fields[3] / count, fields[4] / count
    for step, other in zip(steps, others, strict=True):
        other = xp.astype(other, xp.float64) if hasattr(other, "shape") else other
        if step.name == "square":
            origin, slope = xp.square(origin + slope * mean) + slope * variance * slope, None
        elif step.name == "exp":
            origin = xp.exp(origin) * (fields[2] / count)
        else:
            origin = _applied(xp, step, origin, other)
        if slope is not None and step.name in ("multiply", "divide"):
            slope = _applied(xp, step, slope, other)
        elif slope is not None and step.name == "subtract" and not step.first:
            slope = -slope
    return origin if slope is None else origin + slope * mean


def _total(xp: Any, steps: Sequence[_Step], others: Sequence[Any], summary: Any, size: int) -> Any:
    """Return the sum of ``size`` terms, in float64."""
    fields, dtype = (
        [summary[field, ...] for field in range(summary.shape[0])],
        getattr(xp, steps[0].operand.dtype),
    )
    ends = fields[1:2] if any(step.name == "exp" for step in steps) else fields[1:3]
    # The terms of the smallest and the largest value show whether any term is infinite or NaN.
    extremes = [_value(xp, steps, others, xp.astype(end, dtype)) * 0.5 for end in ends]
    odd, count = extremes[0] + extremes[-1], fields[0]
    mean = xp.where(xp.isfinite(odd) & xp.isfinite(ends[0]), _mean(xp, steps, others, fields), odd)
    total = xp.where(count > 0, count * mean, 0.0)
    for place in reversed(range(len(steps))):
        if steps[place].mask is not None:
            fill = xp.zeros_like(count, dtype=dtype) + others[place]
            rest = (size - count) * _value(xp, steps[place:], others[place:], fill)
            return total + xp.where(count < size, rest, 0.0)
    return total


class _Hoister:
    """Builds the terms of the new graph, and knows the first pass in which each can be computed."""

    def __init__(self, backend: Backend, like: Any) -> None:
        self.trace = AbstractTrace(backend, like)
        self.passes: dict[Term, int] = {}
        self.summaries: dict[Any, Term] = {}

    def add(self, term: Term, crosses: bool) -> Term:
        """Return a term, or one of equal value that is known earlier, given whether it ends a pass."""
        if crosses and term.primitive is SUM and term.dtype in ("float32", "float64"):
            steps = _earliest_steps(term.args[0], term.params[0], self.passes)
            if steps:
                return self._from_summary(term, steps)
        return self._counted(term, crosses)

    def _counted(self, term: Term, crosses: bool = False) -> Term:
        for each in ancestors([term], self.passes.__contains__):
            self.passes[each] = max([self.passes[arg] for arg in each.args], default=0)
        self.passes[term] += crosses
        return term

    def _summary(self, steps: Sequence[_Step], axes: Shape) -> Term:
        primitive, x = EXPONENTIALS if any(step.name == "exp" for step in steps) else SPREAD, steps[0].operand
        masks = [(step.mask, step.first) for step in steps if step.mask is not None][:1]
        if (key := (primitive, x, axes, *masks)) not in self.summaries:
            valid = [mask if first else self._traced(lambda xp, y: ~y, mask) for mask, first in masks]
            shape = primitive.shape([x.shape], axes)
            summary = Term(primitive, shape, "float64", None, [x, *valid], (axes,))
            self.summaries[key] = self._counted(summary, True)
        return self.summaries[key]

    def _from_summary(self, term: Term, steps: Sequence[_Step]) -> Term:
        axes, keepdims = term.params
        arrays = [
            step.other for step in steps if step.other is not None and step.other.primitive is not SCALAR
        ]
        size = math.prod([term.args[0].shape[axis] for axis in axes])

        def formula(xp: Any, summary: Any, *given: Any) -> Any:
            values = dict(zip(arrays, given, strict=True))
            others = [step.other and values.get(step.other, _number(step.other)) for step in steps]
            total = xp.astype(_total(xp, steps, others, summary, size), getattr(xp, term.dtype))
            return total if keepdims else xp.squeeze(total, axis=axes)

        return self._counted(self._traced(formula, self._summary(steps, axes), *arrays))

    def _traced(self, formula: Any, *terms: Term) -> Term:
        trace = self.trace
        return trace.term_of(Frontend.with_namespace(trace.backend, formula, *map(trace.name, terms)))


def _number(term: Term) -> float | None:
    """Return the value of a scalar, as its dtype rounds it."""
    if term.primitive is not SCALAR:
        return None
    with np.errstate(over="ignore"):
        return float(np.asarray(term.value, term.dtype))


def _ends_of_passes(graph: Graph, shapes: Sequence[Shape], inputs: Sequence[Any]) -> set[int]:
    """Return the reductions that cross chunks. A node with no indexing map is taken to be cut everywhere."""
    found = set()
    cut: list[set[int]] = []
    for index, node in enumerate(graph.nodes):
        rank = len(shapes[index])
        axes: set[Any] = set()
        if node.primitive is INPUT:
            axes = {axis for axis, count in enumerate(inputs[node.params[0]].numblocks) if count > 1}
        elif any(cut[arg] for arg in node.args):
            maps = indexing_maps(graph, shapes, index)
            pairs = zip(node.args, maps or (), strict=False)
            axes = {each[axis] for arg, each in pairs for axis in cut[arg]} if maps else set(range(rank))
            if any(axis is not None and axis >= rank for axis in axes):
                if combiner(node):
                    found.add(index)
                else:
                    axes = set(range(rank))
        cut.append({axis for axis in axes if axis is not None and axis < rank and shapes[index][axis] > 1})
    return found


def hoisted(
    backend: Backend, graph: Graph, scalars: Sequence[Any], inputs: Sequence[Any]
) -> tuple[Graph, Sequence[Any]]:
    """Return a graph of the same results on these Dask arrays, in as few passes or fewer, and its scalars."""
    shapes = graph.shapes([x.shape for x in inputs])
    if len(ends := _ends_of_passes(graph, shapes, inputs)) < 2:
        return graph, scalars
    key = (hoisted, graph, repr(scalars), tuple(shapes), frozenset(ends))
    if (found := PLANS.get(key)) is None:
        found = _rewritten(_Hoister(backend, inputs[0]), graph, scalars, shapes, ends)
        PLANS.keep(key, found)
    return found


def _rewritten(
    hoister: _Hoister, graph: Graph, scalars: Sequence[Any], shapes: Sequence[Shape], ends: set[int]
) -> tuple[Graph, Sequence[Any]]:
    terms: list[Term] = []
    for index, (primitive, args, dtype, params) in enumerate(graph.nodes):
        value = scalars[params[0]] if primitive is SCALAR else None
        term = Term(primitive, shapes[index], dtype, value, [terms[arg] for arg in args], params)
        terms.append(hoister.add(term, index in ends and 0 not in shapes[args[0]]))
    if not hoister.summaries:
        return graph, scalars
    leaves = sorted([term for term in terms if term.primitive is INPUT], key=lambda term: term.params)
    roots = [terms[index] for index in graph.outputs]
    graph, _, scalars = to_graph(ancestors([*leaves, *roots]), roots)
    return graph, scalars
