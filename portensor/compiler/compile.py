"""From a function to something that runs it: one size policy, one recording, and one cache of plans."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Self

from ..backends import Backend, Executor, Shape, backend_of
from ..base.cache import BoundedCache, cached_property
from ..base.settings import SETTINGS, Settings
from ..ir.graph import Graph
from ..ir.primitive import INPUT, SCALAR
from ..ir.terms import AbstractTrace, Recorded, Scalar, Term, ancestors, to_graph
from ..ir.trace import LAZY, Call, Frontend, NotRecordable, backend_among, dtype_of, ground, sample
from ..primitives.calls import CALL


class Runner:
    """A graph with its scalars, for inputs of given shapes."""

    #: Whether it runs matrix products in tiles or in its own kernel, and so rounds otherwise than the
    #: library.
    own_products = False
    #: The number of its steps and the cost of their memory traffic, as `payoff` counts them.
    work: tuple[int, float] = 0, 0

    def __init__(
        self, backend: Backend, graph: Graph, scalars: Sequence[Any], shapes: tuple[Shape, ...]
    ) -> None:
        self.backend, self.graph, self.scalars = backend, graph, scalars
        self.input_shapes = shapes

    @cached_property
    def result_shape(self) -> Shape:
        """The shape of the first output."""
        return self.graph.shapes(self.input_shapes)[self.graph.outputs[0]]

    def with_scalars(self, first: list[Any]) -> Self:
        """Return a runner of the same graph, with other values for its first few scalars."""
        if self.scalars[: len(first)] == first and 0 not in first:  # 0.0 equals -0.0.
            return self
        other = object.__new__(type(self))
        vars(other).update(vars(self), scalars=[*first, *self.scalars[len(first) :]])
        vars(other).pop("packed", None)
        return other

    def run(self, inputs: Sequence[Any], settings: Settings) -> list[Any]:
        """Return the graph's outputs."""
        if settings.log is not None:
            names = dict.fromkeys(node.primitive.name for node in self.graph.nodes if node.args)
            settings.note(f"on {self.backend.name}: {', '.join(names)}, as written")
        outputs: list[Any] = self.backend.without_warnings(
            self.graph.replay, self.backend, inputs, self.scalars
        )
        return outputs

    def run_into(self, inputs: Sequence[Any], settings: Settings, out: Any) -> None:
        """Put the graph's one output in ``out``."""
        self.backend.write(out, self.run(inputs, settings)[0])

    def assign(self, inputs: Sequence[Any], settings: Settings, out: Any) -> bool:
        """The same, with the bits and the temporaries of `run`. Return whether it needed no copy."""
        Runner.run_into(self, inputs, settings, out)
        return False


def largest(graph: Graph, shapes: Sequence[Shape], inputs: bool = True) -> int:
    """Return the size of the largest array in a graph, with or without its ``inputs``."""
    pairs = zip(graph.nodes, graph.shapes(shapes), strict=True)
    return max([math.prod(shape) for node, shape in pairs if inputs or node.args], default=0)


#: By executor, ``make(backend, graph, scalars, shapes)``. The targets provide them.
TARGETS: dict[Executor, Callable[..., Runner]] = {}


@cache
def _failure(start: Callable[[], None]) -> list[str]:
    try:
        start()
    except (ImportError, OSError, RuntimeError) as error:
        return [f"{type(error).__name__}: {error}"]
    return []


def can_compile(start: Callable[[], None]) -> bool:
    """Whether a compiler starts in this process. If not, the first call warns."""
    if (failure := _failure(start)) and (cause := failure[0]):
        failure[0] = ""
        message = f"portensor cannot compile kernels here, so ops run as written, and more slowly ({cause})"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return not failure


#: The `Plan` of each recent call, and the `Runner` of each recent graph.
PLANS: BoundedCache[Any, Any] = BoundedCache(1024)


def runner_for(
    executor: Executor,
    backend: Backend,
    graph: Graph,
    scalars: Sequence[Any],
    shapes: Any,
    settings: Settings,
) -> Runner:
    """Choose how to run a graph: compiled if it is large, or else by the array library."""
    key = (executor, backend, graph, shapes, settings.fuse)
    runner: Runner | None = PLANS.get(key)
    if runner is None:
        large = executor is not None and (backend.lazy or settings.wants(largest(graph, shapes)))
        runner = (TARGETS[executor] if large else Runner)(backend, graph, scalars, shapes)
        PLANS.keep(key, runner)
        return runner
    return runner.with_scalars(list(scalars))


class Plan:
    """A function's graph for arguments of given types, or no graph if the compiler cannot take it."""

    def __init__(
        self,
        function: Callable[..., Any],
        backend: Backend,
        executor: Executor,
        values: Sequence[Any],
        weights: Sequence[Scalar] = (),
    ) -> None:
        """Record ``function(*values, *weights)`` without reading them."""
        self.backend, self.executor = backend, executor
        self.shapes = tuple([tuple(x.shape) for x in values])
        self.graph: Graph | None = None
        trace = AbstractTrace(backend, sample(values[0]))
        leaves = [Term(INPUT, shape, dtype_of(x)) for shape, x in zip(self.shapes, values, strict=True)]
        leaves += [Term(SCALAR, (), x.dtype, x.value) for x in weights]
        try:
            result = function(*[Recorded(trace, backend, term) for term in leaves])
            results = result if isinstance(result, tuple) else (result,)
            roots = [trace.term_of(y) for y in results if y is not None]
        except NotRecordable:
            return
        #: Which of several results are not None, or None if there is just one.
        self.present = [y is not None for y in result] if isinstance(result, tuple) else None
        if roots:
            self.graph, _, self.scalars = to_graph(ancestors([*leaves, *roots]), roots)

    @cached_property
    def runner(self) -> Runner | None:
        """What runs the graph, if that is more than the array library."""
        if self.graph is None:
            return None
        runner = TARGETS[self.executor](self.backend, self.graph, self.scalars, self.shapes)
        return None if type(runner) is Runner else runner

    def results(self, outputs: Sequence[Any]) -> Any:
        """Return the graph's outputs as the function would."""
        if self.present is None:
            return outputs[0]
        remaining = iter(outputs)
        return tuple([next(remaining) if each else None for each in self.present])


def plan_for(call: Call, backend: Backend, executor: Executor, values: Sequence[Any]) -> Plan:
    """Return the plan of a call on values of these types."""
    key = (call.key, backend, executor, *[x.shape for x in values], *map(dtype_of, values))
    plan: Plan | None = PLANS.get(key)
    if plan is None:
        plan = Plan(call.function, backend, executor, values)
        if call.key is not None:
            PLANS.keep(key, plan)
    return plan


def is_large(call: Call, values: Sequence[Any]) -> bool:
    """Whether a call is worth compiling. A batch counts in full."""
    sizes = [math.prod(ground(x).shape) for x in values]
    size = math.prod(sizes[:2]) if call.expands else sum(sizes)
    return SETTINGS.get().wants(size, 0 if backend_among(values).lazy else call.fuse_from)


def run_call(call: Call, arrays: Sequence[Any]) -> Any:
    """Run a call on arrays, compiled if that pays."""
    if call.direct is not None:
        return call.direct(*arrays)
    backend, token = backend_among(arrays), LAZY.set(None)
    try:
        if is_large(call, arrays):
            arrays = [backend.adopt(backend_of(x).finish(x)) for x in arrays]
            if (executor := backend.executor(arrays)) is not None:
                plan = plan_for(call, backend, executor, arrays)
                if plan.runner is not None:
                    return plan.results(plan.runner.run(arrays, SETTINGS.get()))
        return backend.without_warnings(call.function, *arrays)
    finally:
        LAZY.reset(token)


CALL.impl = lambda backend, args, dtype, call: run_call(call, args)


def run_fused(key: Any, formula: Callable[..., tuple[Any, ...]], arrays: Sequence[Any]) -> tuple[Any, ...]:
    """Run a pure function of array code, compiled at any size. Equal keys mean equal functions."""

    def function(*values: Any) -> Any:
        return Frontend.with_namespace(backend_among(values), lambda xp, *given: formula(*given), *values)

    return tuple(run_call(Call("a function", function, key, 0), arrays))
