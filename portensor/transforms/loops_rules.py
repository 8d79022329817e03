"""The derivatives and the batches of loops, each of which is a loop of the transformed body.

A carry may gain a derivative or a batch axis only after some steps. So each rule traces the body until the
set of carries that have one stops growing.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple, TypeVar

from ..frontend.array import with_namespace
from ..ir.batching import moved, stretched
from ..ir.errors import GradientError
from ..ir.primitive import INPUT, RESULT
from ..ir.terms import Term, ancestors
from ..ir.trace import Call, Tracer, backend_among, bind, dtype_of, ground, layers
from ..primitives.loops import SCAN, WHILE, repeated
from ..primitives.shapes import ARRANGE, BROADCAST_TO, RESHAPE
from .batch import BatchTrace
from .forward import JvpTrace
from .loops_recording import StepTrace, as_array, first_rows
from .reverse import ReverseTrace
from .tape import backward, zeros

T = TypeVar("T")
Flags = tuple[bool, ...]
#: A residual is never one of these, which cost nothing to make again, and are no smaller than their operands.
_REMADE = (ARRANGE, BROADCAST_TO, RESHAPE)


def _fixed_point(
    flags: Sequence[bool], attempt: Callable[[Flags], tuple[T, Sequence[bool]]]
) -> tuple[T, Flags]:
    """Grow flags on the carries until a step sets no more. ``attempt`` gives a result and its own flags."""
    while True:
        result, found = attempt(before := tuple(flags))
        flags = tuple([a or b for a, b in zip(before, found, strict=False)])
        if flags == before:
            return result, before


def _present(values: Sequence[Any]) -> list[bool]:
    return [x is not None for x in values]


def _spread(values: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    """Undo ``compress``, with None for the rest."""
    remaining = iter(values)
    return [next(remaining) if flag else None for flag in flags]


def _zeros_like(x: Any) -> Any:
    backend = backend_among([x])
    return zeros(backend, x.shape, dtype_of(x), x, x if backend.lazy else None)


def _or_zeros(values: Sequence[Any], like: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    """Return the flagged values, with zeros for None."""
    pairs = compress(zip(values, like, strict=False), flags)
    return [_zeros_like(y) if x is None else as_array(x) for x, y in pairs]


class _Scan(NamedTuple):
    """The parameters of a scan."""

    body: Call
    carried: int
    scanned: int
    length: int
    reverse: bool

    def split(self, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """Return what belongs to the carries, to the scanned arrays and to the constants."""
        middle = self.carried + self.scanned
        return list(operands[: self.carried]), list(operands[self.carried : middle]), list(operands[middle:])

    def recording(self) -> StepTrace:
        """Return a trace for a body that is derived from this one."""
        return StepTrace("scan", getattr(self.body, "checkpoint", False))

    def bind(
        self, step: StepTrace, inputs: Any, outputs: Any, carry: Sequence[Any], xs: Sequence[Any]
    ) -> Any:
        """Scan with a recorded step, over the same range."""
        (body,), constants = step.close(inputs, outputs)
        return bind(SCAN, [*carry, *xs, *constants], "", body, len(carry), len(xs), self.length, self.reverse)


def _bind_while(step: StepTrace, inputs: Any, truth: Any, outputs: Any, carry: Sequence[Any]) -> Any:
    calls, constants = step.close(inputs, [truth], outputs)
    return bind(WHILE, [*carry, *constants], "", *calls, len(carry))


# Forward mode


def _pushed(body: Call, values: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Return a body's results and their tangents."""
    trace = JvpTrace()
    pairs = list(map(trace.split, body.function(*map(trace.tracer, values, tangents))))
    return [y for y, _ in pairs], [t for _, t in pairs]


def _scan_jvp(trace: JvpTrace, args: Sequence[Any], *params: Any) -> tuple[Any, ...]:
    loop, (values, tangents) = _Scan(*params), zip(*map(trace.split, args), strict=True)
    (init, xs, constants), (of_init, of_xs, of_constants) = loop.split(values), loop.split(tangents)
    scanned, count = [*xs, *compress(of_xs, _present(of_xs))], loop.carried
    rows = first_rows(scanned, loop.reverse)

    def attempt(moving: Flags) -> Any:
        step, first = loop.recording(), [*init, *_or_zeros(of_init, init, moving)]
        carry, slices = step.inputs(first), step.inputs(rows)
        given = [*_spread(carry[count:], moving), *_spread(slices[len(xs) :], _present(of_xs)), *of_constants]
        results, found = _pushed(loop.body, [*carry[:count], *slices[: len(xs)], *constants], given)
        return (step, first, [*carry, *slices], results, found), _present(found)

    (step, first, inputs, results, found), moving = _fixed_point(_present(of_init), attempt)
    of_ys = _present(found[count:])
    outputs = [*results[:count], *_or_zeros(found, init, moving), *results[count:]]
    flat = loop.bind(step, inputs, [*outputs, *compress(found[count:], of_ys)], first, scanned)
    values = (*flat[:count], *flat[len(first) : len(outputs)])
    tangents = (*_spread(flat[count : len(first)], moving), *_spread(flat[len(outputs) :], of_ys))
    return tuple(map(trace.tracer, values, tangents))


def _while_jvp(trace: JvpTrace, args: Sequence[Any], condition: Call, body: Call, count: int) -> Any:
    values, tangents = zip(*map(trace.split, args), strict=True)
    init, constants = values[:count], values[count:]

    def attempt(moving: Flags) -> Any:
        step, first = StepTrace("while_loop"), [*init, *_or_zeros(tangents, init, moving)]
        carry = step.inputs(first)
        given = [*_spread(carry[count:], moving), *tangents[count:]]
        results, found = _pushed(body, [*carry[:count], *constants], given)
        return (step, first, carry, results, found), _present(found)

    (step, first, carry, results, found), moving = _fixed_point(_present(tangents[:count]), attempt)
    (truth,) = condition.function(*carry[:count], *constants)
    flat = _bind_while(step, carry, truth, [*results, *_or_zeros(found, init, moving)], first)
    return tuple(map(trace.tracer, flat[:count], _spread(flat[count:], moving)))


# Batching


def _mapped(call: Call, size: int, values: Sequence[Any], mapped: Sequence[bool]) -> tuple[list[Any], Flags]:
    """Return a body's results for a batch, and which of them have a batch axis."""
    trace = BatchTrace(size)
    results = call.function(*trace.tracers(values, mapped))
    return [y.value if trace.owns(y) else y for y in results], tuple(map(trace.owns, results))


def _widened(values: Sequence[Any], size: int, mapped: Sequence[bool], wanted: Sequence[bool]) -> list[Any]:
    """Give a batch axis to the values that should have one and do not."""
    triples = zip(values, mapped, wanted, strict=False)
    return [stretched(x, (size, *x.shape)) if want and not has else x for x, has, want in triples]


def _scan_batch(trace: BatchTrace, args: Sequence[Any], *params: Any) -> tuple[Any, ...]:
    loop, mapped, size = _Scan(*params), list(map(trace.owns, args)), trace.size
    init, xs, constants = loop.split([x.value if each else x for x, each in zip(args, mapped, strict=True)])
    xs = [moved(x, 0, 1) if each else x for x, each in zip(xs, loop.split(mapped)[1], strict=True)]
    rows, count = first_rows(xs, loop.reverse), loop.carried

    def attempt(wanted: Flags) -> Any:
        step, first = loop.recording(), _widened(init, size, mapped, wanted)
        inputs = step.inputs([*first, *rows])
        results, found = _mapped(loop.body, size, [*inputs, *constants], [*wanted, *mapped[count:]])
        return (step, first, inputs, results, found), found

    (step, first, inputs, results, found), wanted = _fixed_point(mapped[:count], attempt)
    flat = loop.bind(step, inputs, [*_widened(results, size, found, wanted), *results[count:]], first, xs)
    ys = [moved(y, 1, 0) if each else y for y, each in zip(flat[count:], found[count:], strict=True)]
    return tuple(trace.tracers([*flat[:count], *ys], [*wanted, *found[count:]]))


def _chosen(xp: Any, active: Any, a: Any, b: Any) -> Any:
    return xp.where(xp.reshape(active, (*active.shape, *[1] * (a.ndim - 1))), a, b)


def _all_active(xp: Any, active: Any, x: Any) -> Any:
    """Replace each example that takes no step with one that does."""
    place = xp.argmax(xp.astype(active, xp.int32), axis=0, keepdims=True)
    return _chosen(xp, active, x, xp.take(x, place, axis=0))


def _array_code(function: Callable[..., Any], *values: Any) -> Any:
    return with_namespace(backend_among(values), function, *values)


def _while_batch(trace: BatchTrace, args: Sequence[Any], condition: Call, body: Call, count: int) -> Any:
    mapped, size = list(map(trace.owns, args)), trace.size
    values = [x.value if each else x for x, each in zip(args, mapped, strict=True)]

    def attempt(wanted: Flags) -> Any:
        step, first = StepTrace("while_loop"), _widened(values, size, mapped, wanted)
        inputs = step.inputs(first)
        operands, flags = [*inputs, *values[count:]], [*wanted, *mapped[count:]]
        (truth,), (differs,) = _mapped(condition, size, operands, flags)
        if differs:
            return None, [True] * count
        results, found = _mapped(body, size, operands, flags)
        return (step, inputs, truth, _widened(results, size, found, wanted), first), found

    together, wanted = _fixed_point(mapped[:count], attempt)
    if together is not None:
        return tuple(trace.tracers(_bind_while(*together), wanted))
    operands, flags = [*_widened(values, size, mapped, wanted), *values[count:]], [*wanted, *mapped[count:]]
    last = _until_all_done(condition, body, size, operands, flags, count) if size else operands[:count]
    return tuple(map(trace.tracer, last))


def _until_all_done(
    condition: Call, body: Call, size: int, operands: list[Any], mapped: Sequence[bool], count: int
) -> list[Any]:
    """Run a batch whose examples take different numbers of steps.

    An example that is done takes its last step again and again. So the body never sees a carry that fails the
    condition, for which an index may be out of range, or an inner loop may never end.
    """
    (started,), _ = _mapped(condition, size, operands, mapped)
    safe = [_array_code(_all_active, started, x) if m else x for x, m in zip(operands, mapped, strict=True)]
    step, first, constants = StepTrace("while_loop"), [started, *safe[:count], *safe[:count]], safe[count:]
    inputs = step.inputs(first)
    before = inputs[1 : 1 + count]
    results, found = _mapped(body, size, [*before, *constants], mapped)
    after = _widened(results, size, found, mapped)
    (active,), _ = _mapped(condition, size, [*after, *constants], mapped)
    again = [_array_code(_chosen, active, new, old) for new, old in zip(after, before, strict=True)]
    truth = _array_code(lambda xp, active: xp.any(active), inputs[0])
    last = _bind_while(step, inputs, truth, [active, *again, *after], first)[1 + count :]
    return [_array_code(_chosen, started, new, old) for new, old in zip(last, operands, strict=False)]


# Reverse mode


class _Backward(NamedTuple):
    """One recorded step of a backward scan."""

    #: The cotangents that it takes, of the carries and of the ys, and the running sums of the constants'.
    of_carry: list[Any]
    of_ys: list[Any]
    sums: list[Any]
    #: A cotangent, or None, for each operand of the body. A constant's includes its running sum.
    parts: list[Any]


class _Linearized:
    """One step of a scan, recorded under a tape. Its backward steps are recorded in the same trace."""

    def __init__(self, loop: _Scan, varying: Sequence[Any], constants: list[Any], needs: Flags) -> None:
        self.loop, self.constants, self.step = loop, constants, loop.recording()
        self.inputs, trace = self.step.inputs(varying), ReverseTrace()
        given: list[Any] = [
            trace.leaf(x) if n else x for x, n in zip([*self.inputs, *constants], needs, strict=True)
        ]
        self.leaves = [x.node if trace.owns(x) else None for x in given]
        results = loop.body.function(*given)
        self.roots = [y.node if trace.owns(y) else None for y in results]
        self.outputs = [y if root is None else y.value for y, root in zip(results, self.roots, strict=True)]
        trace.open, self.customized = False, trace.customized
        #: The terms that the forward scan has at hand, and may stack.
        self._forward = {x.term for x in self.inputs}
        if not self.step.checkpoint:
            self._forward.update(ancestors(list(map(self.step.term_of, self.outputs))))
        self._backward: dict[Flags, _Backward] = {}

    def backward(self, given: Flags) -> _Backward:
        """Record the backward step, for cotangents of the flagged results."""
        if given not in self._backward:
            step, count, first = self.step, self.loop.carried, len(self.inputs)
            like = [y.value if step.owns(y) else y for y in self.outputs]
            cotangents = _spread(step.inputs(list(compress(like, given))), given)
            needed = _present(self.leaves[first:])
            sums = _spread(step.inputs(list(compress(self.constants, needed))), needed)
            seeds = zip([*self.leaves[first:], *self.roots], [*sums, *cotangents], strict=True)
            live = [(node, g) for node, g in seeds if node is not None and g is not None]
            found = backend_among(like).without_warnings(backward, live, False)
            parts = [None if leaf is None else found.get(leaf) for leaf in self.leaves]
            parts[first:] = [
                None if new is old else new for new, old in zip(parts[first:], sums, strict=True)
            ]
            self._backward[given] = _Backward(cotangents[:count], cotangents[count:], sums, parts)
        return self._backward[given]

    def _is_residual(self, term: Term) -> bool:
        if term.primitive is RESULT:
            return term.args[0] in self._forward
        if term.primitive is INPUT:
            return term.value is None and term in self._forward
        return bool(term in self._forward and term.args and term.dtype and term.primitive not in _REMADE)

    def residuals(self, step: _Backward) -> list[Term]:
        """Return what a backward step reads of the forward one. No constant is among them."""
        roots = [self.step.term_of(x) for x in step.parts if x is not None]
        read = [arg for term in ancestors(roots, self._is_residual) for arg in term.args]
        return list(filter(self._is_residual, dict.fromkeys([*roots, *read])))

    def forward(
        self, init: list[Any], xs: list[Any], residuals: Sequence[Term]
    ) -> tuple[Any, dict[Term, Any]]:
        """Run the scan. Return its results, and by term all that is now stacked."""
        count, total = self.loop.carried, len(self.outputs)
        ys = [self.step.term_of(y) for y in self.outputs[count:]]
        stacks = {x.term: whole for x, whole in zip(self.inputs[count:], xs, strict=True)}
        extra = [term for term in residuals if term not in stacks and term not in ys]
        flat = self.loop.bind(self.step, self.inputs, [*self.outputs, *extra], init, xs)
        return flat[:total], dict(zip([*ys, *extra], flat[count:], strict=True)) | stacks


def _scan_vjp(trace: ReverseTrace, args: Sequence[Any], *params: Any) -> Any:
    loop, needs = _Scan(*params), tuple(map(trace.owns, args))
    init, xs, constants = loop.split([x.value if need else x for x, need in zip(args, needs, strict=True)])
    varying, count = [*init, *first_rows(xs, loop.reverse)], loop.carried

    def attempt(moving: Flags) -> tuple[_Linearized, list[bool]]:
        linear = _Linearized(loop, varying, constants, (*moving, *needs[count:]))
        return linear, _present(linear.roots)

    linear, moving = _fixed_point(needs[:count], attempt)
    trace.customized |= linear.customized
    if not any(which := tuple(_present(linear.roots))):
        return bind(SCAN, [*init, *xs, *constants], "", *params)
    results, stacks = linear.forward(init, xs, linear.residuals(linear.backward((*moving, *which[count:]))))

    def pullback(cotangents: Sequence[Any]) -> list[Any]:
        of_ys = tuple(_present(cotangents[count:]))

        def attempt(live: Flags) -> tuple[_Backward, list[bool]]:
            step = linear.backward((*live, *of_ys))
            return step, _present(step.parts)

        step, live = _fixed_point(_present(cotangents[:count]), attempt)
        residuals = linear.residuals(step)
        # With fewer cotangents, a rule may read a value that it did not read with all of them.
        missing = [term for term in residuals if term not in stacks]
        known = stacks | (linear.forward(init, xs, missing)[1] if missing else {})
        to_carry, to_xs, to_constants = loop.split(step.parts)
        summed, sliced = _present(to_constants), _present(to_xs)
        inputs = [*compress(step.of_carry, live), *compress(step.sums, summed), *compress(step.of_ys, of_ys)]
        outputs = [
            *_or_zeros(to_carry, init, live),
            *compress(to_constants, summed),
            *compress(to_xs, sliced),
        ]
        first = [*_or_zeros(cotangents, init, live), *map(_zeros_like, compress(constants, summed))]
        scanned = [*compress(cotangents[count:], of_ys), *[known[term] for term in residuals]]
        backwards = loop._replace(reverse=not loop.reverse)
        flat = backwards.bind(linear.step, [*inputs, *residuals], outputs, first, scanned)
        return [
            *_spread(flat, live),
            *_spread(flat[len(first) :], sliced),
            *_spread(flat[sum(live) :], summed),
        ]

    return trace.joint(results, list(compress(enumerate(args), needs)), pullback, False, which)


def _is_readable(x: Any) -> bool:
    """Whether a value is known, and is the same on every run of the code that reads it."""
    bottom = ground(x)
    if not all(each.trace.differentiates or not each.trace.level for each in layers(x)):
        return False
    backend = backend_among([bottom])
    return isinstance(bottom, Tracer) or backend.lazy or backend.readable(bottom)


def _no_reverse(cotangents: Sequence[Any]) -> Any:
    raise GradientError(
        "while_loop has no gradient under jit or make_graph, or inside vmap, where its number of steps is "
        "not known. Use pt.scan with a bound on the steps, and xp.where to keep a carry that is done; or use "
        "pt.jvp, or give the loop a derivative with pt.custom_vjp"
    )


def _while_vjp(trace: ReverseTrace, args: Sequence[Any], condition: Call, body: Call, count: int) -> Any:
    needs = tuple(map(trace.owns, args))
    values = [x.value if need else x for x, need in zip(args, needs, strict=True)]
    if all(map(_is_readable, values)):
        return repeated(condition.function, body.function, args, count)

    def attempt(moving: Flags) -> tuple[None, list[bool]]:
        inner, inputs = ReverseTrace(), [*StepTrace("while_loop").inputs(values[:count]), *values[count:]]
        pairs = zip(inputs, (*moving, *needs[count:]), strict=True)
        return None, list(map(inner.owns, body.function(*[inner.leaf(x) if n else x for x, n in pairs])))

    results, moving = bind(WHILE, values, "", condition, body, count), _fixed_point(needs[:count], attempt)[1]
    return trace.joint(results, list(compress(enumerate(args), needs)), _no_reverse, False, moving)


JvpTrace.loop_rules.update({SCAN: _scan_jvp, WHILE: _while_jvp})
BatchTrace.loop_rules.update({SCAN: _scan_batch, WHILE: _while_batch})
ReverseTrace.loop_rules.update({SCAN: _scan_vjp, WHILE: _while_vjp})
