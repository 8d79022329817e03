"""Reverse mode: the trace that has each primitive computed a level below, and notes how to go backwards."""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from ..base.dtypes import INEXACT
from ..base.settings import DEFAULT, LARGE_TRACED, SETTINGS
from ..compiler.compile import is_large
from ..ir.cotangents import Masked
from ..ir.errors import UnknownSizesError, escaped
from ..ir.primitive import Primitive, Rule
from ..ir.trace import LAZY, Call, Tracer, backend_among, bind, dtype_of, same_sequence
from ..primitives.calls import CALL, CHECKPOINT, CUSTOM_VJP
from .differentiating import DifferentiatingTrace
from .tape import Node, backward
from .vjp_rules import can_fuse, joint_vjp, rules_vjp, several_results_vjp

# Values under this many elements are not worth freeing early, or fusing.
_TINY = 1 << 10


class ReverseTracer(Tracer):
    """A differentiated value, with its node on the tape."""

    __slots__ = ("node",)
    node: Node


class ReverseTrace(DifferentiatingTrace):
    """One run of a function that is being differentiated."""

    #: ``rule(trace, operands, *params)`` for each loop. Such a rule needs this class, so it is added later.
    loop_rules: ClassVar[dict[Primitive, Rule]] = {}

    def __init__(self) -> None:
        super().__init__()
        #: Whether any derivative is a user's own, and so perhaps not traceable.
        self.customized = False
        #: The number of elements in the largest value.
        self.largest = 1
        self._nodes: list[weakref.ref[Node]] = []

    def leaf(self, value: Any) -> ReverseTracer:
        """Return a tracer to take a gradient for."""
        self.largest = max(self.largest, math.prod(value.shape))
        return self._tracer(value, None, None, False)

    def owns(self, x: Any) -> bool:
        """Whether a value is on this tape."""
        return type(x) is ReverseTracer and x.trace is self

    def _tracer(self, value: Any, edges: Any, vjp: Any, tracked: bool = True) -> ReverseTracer:
        x = ReverseTracer()
        x.wrap(self, value)
        if x.backend.lazy and math.isnan(sum(x.shape)):
            raise UnknownSizesError(
                f"a Dask array of unknown sizes, {x.shape}, cannot be differentiated; select with xp.where "
                "in place of a boolean mask, or call compute_chunk_sizes() on the argument"
            )
        x.node = node = Node(x, edges, vjp)
        if tracked:
            self._nodes.append(weakref.ref(node))
        return x

    def free(self) -> None:
        """Empty the tape, which a value that was stored away would keep alive."""
        for ref in self._nodes:
            if (node := ref()) is not None:
                node.edges = node.vjp = node.like = None
        self._nodes = []

    def process_primitive(
        self, primitive: Primitive, args: Sequence[Any], dtype: str, params: tuple[Any, ...]
    ) -> Any:
        if not self.open:
            raise escaped()
        own: list[tuple[int, Any]] = []
        values, plain, place = list(args), True, 0
        for x in args:
            if type(x) is ReverseTracer and x.trace is self:
                own.append((place, x))
                values[place] = x = x.value
            if isinstance(x, Tracer):
                plain = False
            place += 1  # noqa: SIM113  Every line here is on the path of the smallest steps.
        rules, backend = primitive.rules, own[0][1].backend
        if rules is None:
            return self._without_rules(primitive, args, values, own, params)
        if plain and LAZY.get() is None and not backend.lazy:
            y = primitive.impl(backend, values, dtype, *params)
        else:
            y = bind(primitive, values, dtype, *params)
            plain = (
                plain
                and not isinstance(y, Tracer)
                and not backend_among([y[0] if isinstance(y, tuple) else y]).lazy
            )
        if not rules or (dtype not in INEXACT and dtype):
            return y
        if primitive.variadic:
            values = [*values[: primitive.arity], tuple(values[primitive.arity :])]
            if not primitive.arity:
                return self._joined(primitive, y, own, values[0], params)
        edges = []
        for place, x in own:
            if place < len(rules) and (rule := rules[place]) is not None:
                edges.append((x.node, rule.rule, rule.pick((y, x.shape, None, *values, *params))))
        if not edges:
            return y
        if not dtype and isinstance(y, (tuple, list)):
            return self._several(y, edges, several_results_vjp(len(y), y), False)
        if (size := math.prod(y.shape)) > self.largest:
            self.largest = size
        small = self.largest < _TINY
        result = self._tracer(y, edges, rules_vjp, not small or primitive.kind != "elementwise")
        node = result.node
        node.primitive, node.params = primitive, params
        if plain and (
            (small and SETTINGS.get() is DEFAULT)
            or not (primitive.fuses or LAZY.get())
            or self._is_small(size, own)
        ):
            node.xp = backend.xp
        return result

    def _joined(self, primitive: Primitive, y: Any, own: Sequence[Any], values: Any, params: Any) -> Any:
        """Record a primitive of any number of operands, whose one rule gives all their cotangents."""
        rule: Any = (primitive.rules or ())[0]
        saved = rule.pick((y, None, [x.shape for x in values], values, *params))
        vjp = joint_vjp(primitive, rule.rule, saved, [place for place, _ in own])
        result = self._tracer(y, [(x.node,) for _, x in own], vjp)
        result.node.primitive, self.largest = primitive, max(self.largest, math.prod(y.shape))
        return result

    def _is_small(self, size: int, own: Sequence[tuple[int, Any]]) -> bool:
        return not SETTINGS.get().wants(max(size, *[math.prod(x.shape) for _, x in own]), LARGE_TRACED)

    def _several(self, results: Any, edges: Any, vjp: Any, masks: bool, which: Sequence[bool] = ()) -> Any:
        """Return the results of one node. Those that are not floating are constants."""
        hub = Node(None, edges, vjp)
        self._nodes.append(weakref.ref(hub))

        def output(place: int, y: Any) -> Any:
            if y is None or dtype_of(y) not in INEXACT or (which and not which[place]):
                return y
            x = self._tracer(
                y, [(hub,)], lambda node, g, keep: [{place: g if keep is None else Masked(g, keep)}]
            )
            x.node.masks, self.largest = masks, max(self.largest, math.prod(x.shape))
            return x

        return same_sequence(results, [output(place, y) for place, y in enumerate(results)])

    def joint(
        self, results: Any, own: Sequence[tuple[int, Any]], pullback: Callable[..., Any], *how: Any
    ) -> Any:
        """Record a function as one node. ``pullback`` gives a cotangent, or None, for every operand."""
        several, places = isinstance(results, tuple), [place for place, _ in own]
        count = len(results) if several else 1

        def vjp(node: Node, g: dict[int, Any], keep: Any) -> list[Any]:
            parts = pullback([g.get(place) for place in range(count)])
            return [parts[place] for place in places]

        outputs = self._several(results if several else (results,), [(x.node,) for _, x in own], vjp, *how)
        return outputs if several else outputs[0]

    def _without_rules(
        self, primitive: Primitive, args: Sequence[Any], values: list[Any], own: list[Any], params: Any
    ) -> Any:
        nodes = {place: x.node for place, x in own}
        needs = tuple([place in nodes for place in range(len(args))])
        masks = tuple([place in nodes and nodes[place].takes_mask for place in range(len(args))])
        if primitive is CALL:
            call = params[0]
            if not is_large(call, values) or not can_fuse(values):
                return call.function(*args)
            # The backward pass runs what it needs of the function again, so only the operands are kept.
            y = bind(CALL, values, "", call)
            return self.joint(y, own, lambda gs: call_vjp(call, needs, masks, gs, values), True)
        if primitive is CHECKPOINT:
            call, count = params
            y, inputs = bind(CHECKPOINT, values, "", *params), values[:count]
            own = [(place, x) for place, x in own if place < count]
            return self.joint(
                y, own, lambda gs: pull_through(call.function, needs, masks, gs, inputs), True, needs[count:]
            )
        if primitive in self.loop_rules:
            return self.loop_rules[primitive](self, args, *params)
        if primitive is CUSTOM_VJP:
            self.customized = True
            results, residuals, custom_backward = params[0].forward(values, needs, self.level)
            return self.joint(results, own, lambda gs: custom_backward(residuals, gs), False)
        return self.with_no_derivative(primitive, args, values, params)


def pull_through(
    function: Callable[..., Any],
    needs: Sequence[bool],
    masks: Sequence[bool],
    cotangents: Sequence[Any],
    values: Sequence[Any],
) -> list[Any]:
    """Run a function of values, and return the cotangents of those that need one. None stands for 0."""
    trace = ReverseTrace()
    tracers = [trace.leaf(x) if need else x for x, need in zip(values, needs, strict=False)]
    leaves = [x.node if need else None for x, need in zip(tracers, needs, strict=False)]
    for leaf, mask in zip(leaves, masks, strict=False):
        if leaf is not None:
            leaf.masks = mask
    results = function(*tracers)
    seeds = [
        (y.node, g)
        for y, g in zip(
            results if isinstance(results, (tuple, list)) else (results,), cotangents, strict=True
        )
        if g is not None and type(y) is ReverseTracer and y.trace is trace
    ]
    del results, tracers
    trace.open = False
    found = backward(seeds, once=True)
    return [None if leaf is None else found.get(leaf) for leaf in leaves]


def _flat(cotangents: Sequence[Any]) -> list[Any]:
    return [x for g in cotangents for x in (g if type(g) is Masked else (g, None))]


def _paired(flat: Sequence[Any]) -> list[Any]:
    return [g if keep is None else Masked(g, keep) for g, keep in zip(flat[::2], flat[1::2], strict=True)]


def call_vjp(
    call: Call,
    needs: tuple[bool, ...],
    masks: tuple[bool, ...],
    cotangents: Sequence[Any],
    values: Sequence[Any],
) -> list[Any]:
    """Return the cotangents of a call's operands, by another call."""
    flat = _flat(cotangents)
    given = tuple([x is not None for x in flat])

    def function(*args: Any) -> tuple[Any, ...]:
        rest = iter(args[len(needs) :])
        seeds = _paired([next(rest) if each else None for each in given])
        return tuple(_flat(pull_through(call.function, needs, masks, seeds, args[: len(needs)])))

    derived = replace(call.derived("the VJP", function, needs, masks, given), fuse_from=0, expands=False)
    return _paired(bind(CALL, [*values, *[x for x in flat if x is not None]], "", derived))
