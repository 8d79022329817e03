"""A user's loop as one primitive, whose body is traced once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..backends.staging import OUR_STAGE, Stage
from ..frontend.aliasing import alias_of, root_of
from ..frontend.array import TracedArray
from ..frontend.functional import FunctionalScope
from ..frontend.scope import Scope
from ..ir.errors import GradientError
from ..ir.trace import bind
from ..primitives.loops import SCAN, WHILE
from .loops_carry import Carry
from .loops_python import writes_in_condition
from .loops_recording import StepTrace, as_array, first_rows
from .reach import Reach
from .vmap import _generator_states


class _BodyScope(FunctionalScope):
    """The one run of a body. What it does to anything outside would not be repeated, and is refused."""

    def __init__(self, carry: Carry) -> None:
        super().__init__(carry.name, carry.backend)
        #: By id, each array from outside that has been read, and the count of writes to its memory then.
        self._outside: dict[int, tuple[TracedArray, int]] = {}

    def operand(self, x: Any) -> Any:
        if isinstance(x, TracedArray) and isinstance(x.scope, FunctionalScope) and x.scope.level < self.level:
            self._outside.setdefault(id(x), (x, alias_of(x).family[0]))
        return super().operand(x)

    def run(self, function: Callable[..., Any], *args: Any, inside: Any = None) -> Any:
        """Call a user's function, or one that has a user's ``inside``."""
        before = _generator_states(inside or function, ())
        reach = Reach(inside or function) if self.recording is not None else None
        result = self.backend.without_warnings(function, *args)
        if reach is not None:
            reach.check_effects(f"{self.name}: the body")
        if before != _generator_states(inside or function, ()):
            raise TypeError(
                f"{self.name}: the body drew from a library's own generator, which would give every step the "
                "same numbers. Draw outside and scan over the result, or use pt.random's fold_in"
            )
        read = self._outside.values()
        if any(x.alias.family[0] > count and root_of(x).alias.written > count for x, count in read):
            raise GradientError(
                f"{self.name}: the body writes to an array from outside it, but here it is traced once for "
                "all steps; make that array a part of the carry"
            )
        return result

    def arrays(self, values: Sequence[Any], scalars: Sequence[bool]) -> list[TracedArray]:
        """Return arrays that the body may write to."""
        return [self.adopt(x, scalar) for x, scalar in zip(values, scalars, strict=True)]


@contextmanager
def _tracing(carry: Carry, checkpoint: bool = False) -> Iterator[tuple[_BodyScope, StepTrace]]:
    trace = StepTrace(carry.name, checkpoint)
    with _BodyScope(carry) as scope:
        stage = OUR_STAGE.set(Stage(f"the body of pt.{carry.name}", trace.level))
        try:
            yield scope, trace
        finally:
            trace.open = False
            OUR_STAGE.reset(stage)


def _values(scope: FunctionalScope, arrays: Sequence[Any]) -> list[Any]:
    return [as_array(scope.reader()(x)) for x in arrays]


def _changing(trace: StepTrace, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[int]:
    """Return the places of the carries that a step changes. The others can be constants."""
    pairs = enumerate(zip(inputs, outputs, strict=False))
    return [place for place, (x, y) in pairs if trace.term_of(y) is not x.term]


def _constant(init: Sequence[Any], inputs: Sequence[Any], changing: Sequence[int]) -> None:
    for place in set(range(len(init))).difference(changing):
        inputs[place].term.value = init[place]


def _delivered(outer: Scope, init: Sequence[Any], changing: Sequence[int], results: Sequence[Any]) -> Any:
    new = dict(zip(changing, results, strict=False))
    values = [*[new.get(place, x) for place, x in enumerate(init)], *results[len(changing) :]]
    return list(map(outer.adopt, values))


def staged_scan(
    outer: Scope,
    step: Callable[[Any, list[Any]], tuple[Any, Any]],
    function: Callable[..., Any],
    carry: Carry,
    xs: Sequence[Any],
    length: int,
    reverse: bool,
    checkpoint: bool,
) -> tuple[list[Any], list[Any], Any]:
    """Return the leaves of the last carry, and the leaves and the structure of the stacked results."""
    with _tracing(carry, checkpoint) as (scope, trace):
        init, xs = _values(scope, carry.start()), _values(scope, xs)
        inputs, slices = trace.inputs(init), trace.inputs(first_rows(xs, reverse))
        given = carry.structure.unflatten(scope.arrays(inputs, carry.scalars))
        new, y = scope.run(step, given, scope.arrays(slices, [not x.shape for x in slices]), inside=function)
        ys, structure = carry.outputs(y)
        outputs, ys = _values(scope, carry.checked(new)), _values(scope, ys)
        changing = _changing(trace, inputs, outputs)
        _constant(init, inputs, changing)
        (body,), constants = trace.close(
            [*[inputs[place] for place in changing], *slices], [*[outputs[place] for place in changing], *ys]
        )
    operands = [*[init[place] for place in changing], *xs, *constants]
    results = bind(SCAN, operands, "", body, len(changing), len(xs), length, reverse)
    arrays = _delivered(outer, init, changing, results)
    return arrays[: len(init)], arrays[len(init) :], structure


def staged_while(
    outer: Scope, condition: Callable[[Any], Any], body: Callable[[Any], Any], carry: Carry
) -> list[Any]:
    """Return the leaves of the last carry."""
    with _tracing(carry) as (scope, trace):
        init = _values(scope, carry.start())
        inputs = trace.inputs(init)
        given = scope.arrays(inputs, carry.scalars)
        truth = _values(
            scope, [carry.array(carry.truth(scope.run(condition, carry.structure.unflatten(given))))]
        )
        if any(x.alias is not None and x.alias.written for x in given):
            raise writes_in_condition()
        new = scope.run(body, carry.structure.unflatten(scope.arrays(inputs, carry.scalars)))
        outputs = _values(scope, carry.checked(new))
        changing = _changing(trace, inputs, outputs)
        _constant(init, inputs, changing)
        calls, constants = trace.close(
            [inputs[place] for place in changing], truth, [outputs[place] for place in changing]
        )
    results = bind(WHILE, [*[init[place] for place in changing], *constants], "", *calls, len(changing))
    arrays: list[Any] = _delivered(outer, init, changing, results)
    return arrays
