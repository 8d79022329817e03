"""Forward mode: ``jvp``, and the trace that carries a tangent beside each value."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from ..backends import backend_of
from ..backends.staging import uncompiled
from ..base.dtypes import INEXACT
from ..base.trees import VARYING, flattened
from ..compiler.compile import is_large
from ..frontend.array import TracedArray, is_traceable, with_namespace
from ..ir.cotangents import Masked
from ..ir.errors import escaped
from ..ir.primitive import Primitive, Rule
from ..ir.trace import Call, Tracer, backend_among, bind, dtype_of, same_sequence
from ..primitives.calls import CALL, CHECKPOINT, CUSTOM_VJP
from ..primitives.elementwise import ADD, FULL_LIKE
from .differentiating import DifferentiatingTrace
from .linearization import matching, nested, split_aux, varying
from .reverse import pull_through
from .session import Session, check_callable, taken_out
from .tape import conform
from .vjp_rules import can_fuse


class JvpTracer(Tracer):
    """A value with its tangent."""

    __slots__ = ("tangent",)
    tangent: Any


def _transposed(linear: Callable[..., Any], results: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
    """Push tangents forwards by going backwards through a VJP, which is linear in the results' cotangents."""
    needs = [dtype_of(y) in INEXACT for y in results]
    # Not zeros, which the rules of factorisations read as "unused".
    ones = [bind(FULL_LIKE, (y, 1), dtype_of(y)) for y in results]
    return pull_through(
        lambda *gs: linear([g if need else None for g, need in zip(gs, needs, strict=True)]),
        needs,
        (),
        tangents,
        ones,
    )


def _through_tape(primitive: Primitive, values: Sequence[Any], dtype: str, params: Any, needs: Any) -> Any:
    """Return a primitive's VJP, as a function of the cotangents."""

    def function(*args: Any) -> Any:
        return bind(primitive, args, dtype, *params)

    return lambda cotangents: pull_through(function, needs, (), cotangents, values)


class JvpTrace(DifferentiatingTrace):
    """One run of a function whose directional derivative is wanted."""

    #: ``rule(trace, operands, *params)`` for each loop. Such a rule needs this class, so it is added later.
    loop_rules: ClassVar[dict[Primitive, Rule]] = {}

    def tracer(self, value: Any, tangent: Any) -> Any:
        """Return a value with a tangent, of which None stands for 0."""
        if tangent is None or dtype_of(value) not in INEXACT:
            return value
        x = JvpTracer()
        x.wrap(self, value)
        x.tangent = conform(tangent, x.shape, x.dtype_name, value if x.backend.lazy else None)
        return x

    def split(self, x: Any) -> tuple[Any, Any]:
        """Undo `tracer`."""
        return (x.value, x.tangent) if type(x) is JvpTracer and x.trace is self else (x, None)

    def _each(self, results: Any, tangents: Sequence[Any]) -> Any:
        return same_sequence(
            results,
            [None if y is None else self.tracer(y, t) for y, t in zip(results, tangents, strict=True)],
        )

    def process_primitive(
        self, primitive: Primitive, args: Sequence[Any], dtype: str, params: tuple[Any, ...]
    ) -> Any:
        if not self.open:
            raise escaped()
        values, tangents = map(list, zip(*map(self.split, args), strict=True))
        backend, needs = backend_among(values), tuple([t is not None for t in tangents])
        if primitive.rules is None:
            return self._without_rules(primitive, args, values, tangents, params)
        y = bind(primitive, values, dtype, *params)
        rules = [*primitive.rules, *[None] * len(args)]
        wanted = [place for place, need in enumerate(needs) if need and (rules[place] or not primitive.arity)]
        if not wanted or (dtype and dtype not in INEXACT):
            return y

        def tangent() -> Any:
            if primitive.jvp is not None:
                return with_namespace(backend, primitive.jvp, tangents, *values, *params)
            if primitive.linear:
                terms = [
                    bind(primitive, [*values[:i], tangents[i], *values[i + 1 :]], dtype, *params)
                    for i in wanted
                ]
            elif primitive.kind == "elementwise":  # Its Jacobian is diagonal, and so its own transpose.
                terms = []
                for i in wanted:
                    rule: Any = rules[i]
                    saved = rule.pick((y, values[i].shape, None, *values, *params))
                    term = with_namespace(backend, rule.rule, tangents[i], *saved)
                    terms += [] if term is None else [term.values if type(term) is Masked else term]
            else:
                vjp = _through_tape(primitive, values, dtype, params, needs)
                found = _transposed(vjp, y if isinstance(y, (tuple, list)) else [y], tangents)
                return found if isinstance(y, (tuple, list)) else found[0]
            return functools.reduce(lambda a, b: bind(ADD, (a, b), dtype_of(a)), terms) if terms else None

        found = backend.without_warnings(tangent)
        return self._each(y, found) if isinstance(y, (tuple, list)) else self.tracer(y, found)

    def _without_rules(
        self, primitive: Primitive, args: Sequence[Any], values: list[Any], tangents: list[Any], params: Any
    ) -> Any:
        needs = tuple([t is not None for t in tangents])
        if primitive is CALL:
            if not is_large(params[0], values) or not can_fuse(values):
                return params[0].function(*args)
            flat = bind(
                CALL, [*values, *[t for t in tangents if t is not None]], "", _call_jvp(params[0], needs)
            )
            count = len(flat) // 2
            results = self._each(flat[:count], flat[count : 2 * count])
            return results[0] if len(flat) % 2 else results
        if primitive is CHECKPOINT:  # The results that it knows have their tangents already.
            return self._each(bind(CHECKPOINT, values, "", *params), tangents[params[1] :])
        if primitive in self.loop_rules:
            return self.loop_rules[primitive](self, args, *params)
        if primitive is CUSTOM_VJP:
            results, residuals, backward = params[0].forward(values, needs, self.level)
            return self._each(results, _transposed(lambda gs: backward(residuals, gs), results, tangents))
        return self.with_no_derivative(primitive, args, values, params)


def _call_jvp(call: Call, needs: tuple[bool, ...]) -> Call:
    """Return the call that gives the results, their tangents, and a None if there is just one result."""

    def function(*args: Any) -> tuple[Any, ...]:
        trace, tangents = JvpTrace(), iter(args[len(needs) :])
        pairs = zip(args, needs, strict=False)
        result = call.function(*[trace.tracer(x, next(tangents)) if need else x for x, need in pairs])
        values, found = zip(
            *map(trace.split, result if isinstance(result, tuple) else (result,)), strict=True
        )
        return *values, *found, *[None] * (not isinstance(result, tuple))

    return call.derived("the JVP", function, needs)


def _split_output(session: Session, trace: JvpTrace, y: Any) -> tuple[Any, Any]:
    """Return an output's value and its tangent, which is zeros if it does not depend on the inputs."""
    if not isinstance(y, TracedArray):
        if not is_traceable(y):
            return y, type(y)(0) if type(y) in (int, float, complex) else None
        return y, TracedArray(bind(FULL_LIKE, (y, 0), dtype_of(y)))
    value = y.value
    while isinstance(value, Tracer) and value.trace.level > trace.level and not value.trace.confined:
        value = value.value
    y.value, tangent = trace.split(value)
    tangent = bind(FULL_LIKE, (y.value, 0), y.dtype_name) if tangent is None else session.fresh(tangent)
    return y, TracedArray(tangent)


@uncompiled
def jvp(
    function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], /, has_aux: bool = False
) -> Any:
    """Run a function, and multiply its Jacobian by some tangents on the way, as ``jax.jvp`` does.

    It keeps no tape, so its memory does not grow with the length of the function. A `custom_vjp` is
    transposed, for which its ``backward`` must be array code.

    Parameters
    ----------
    function : callable
    primals, tangents : tuple or list
        The arguments, and the direction to move each in, nested and shaped alike.
    has_aux : bool
        Whether the function returns ``(output, anything)``. That is then a third result.

    Returns
    -------
    output, tangent
        The function's output, and its derivative along the tangents. That of an integer is 0.

    Examples
    --------
    >>> pt.jvp(lambda x: x**2, (np.asarray([1.0, 2.0]),), (np.asarray([1.0, 10.0]),))
    (array([1., 4.]), array([ 2., 40.]))
    """
    check_callable("jvp", function)
    if not isinstance(primals, (tuple, list)) or not isinstance(tangents, (tuple, list)):
        kinds = " and ".join(type(each).__name__ for each in (primals, tangents))
        raise TypeError(f"jvp: primals and tangents must be tuples or lists of arguments, got {kinds}")
    with Session("jvp", primals, {}, beside=tangents) as session:
        trace, places = JvpTrace(), range(len(primals))
        inputs, structures = varying(session, places)
        structure = flattened(tuple(primals), namespace=VARYING)[1]
        directions = matching("jvp", "tangents", tuple(tangents), structure, inputs)
        try:
            with session.scope(inputs, differentiates=True) as scope:
                given = [
                    None
                    if t is None
                    else scope.operand(
                        t if isinstance(t, TracedArray) else backend_of(t).adopt(backend_of(t).finish(t))
                    )
                    for t in directions
                ]
                session.taken.update(map(id, given))
                traced = [
                    scope.argument(x, functools.partial(trace.tracer, tangent=t))
                    for x, t in zip(inputs, given, strict=True)
                ]
                ready = dict(zip(places, nested(structures, traced), strict=True))
                output, aux = split_aux("jvp", session.call(scope, function, ready), has_aux)
                leaves, output_structure = flattened(output)
                extras, aux_structure = flattened(aux)
                pairs = [_split_output(session, trace, taken_out(scope, y)) for y in leaves]
                extras = [_split_output(session, trace, taken_out(scope, y))[0] for y in extras]
                del output, aux, leaves, traced, ready
        finally:
            trace.open = False
    results = [
        output_structure.unflatten([session.deliver(pair[side]) for pair in pairs]) for side in range(2)
    ]
    return (*results, aux_structure.unflatten(map(session.deliver, extras))) if has_aux else tuple(results)
