"""``checkpoint``: a function whose intermediate values are computed again on the way back."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from ..frontend.aliasing import peek
from ..frontend.arguments import arrays_in
from ..frontend.array import TracedArray
from ..ir.terms import GraphTrace, Recorded, ancestors, to_graph
from ..ir.trace import Call, bind, is_differentiated
from ..primitives.calls import CHECKPOINT
from .session import check_callable

P = ParamSpec("P")
R = TypeVar("R")


def _rejoin(trace: GraphTrace) -> None:
    """Make all that is left of a recording the results of one node, and so let go of the tape behind them."""
    outputs = [x for x in trace.alive() if x.term.args]
    if outputs:
        roots = [x.term for x in outputs]
        graph, inputs, scalars = to_graph(ancestors(roots), roots)
        call = Call("checkpoint", lambda *values: tuple(graph.evaluate(values, scalars)), None)
        results = bind(CHECKPOINT, [*inputs, *[x.value for x in outputs]], "", call, len(inputs))
        for x, value in zip(outputs, results, strict=True):
            x.value = value
    for x in trace.alive():
        del x.term


def _run(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    arrays = [x for x in arrays_in((args, kwargs)) if isinstance(x, TracedArray) and x.scope is not None]
    if not (arrays := [x for x in arrays if is_differentiated(peek(x))]):
        return function(*args, **kwargs)
    # The function gets the caller's own arrays, so its views and writes mean what they would without this.
    trace = GraphTrace(keeps=is_differentiated)
    for x in arrays:
        while type(x.value) is Recorded and not x.value.trace.open:
            x.value = x.value.value
        if type(x.value) is not Recorded or x.value.trace is not trace:
            x.value = trace.tracer(x.scope.read(x))
    try:
        result = function(*args, **kwargs)
    finally:
        trace.open = False
    _rejoin(trace)
    return result


def checkpoint(function: Callable[P, R], /) -> Callable[P, R]:
    """Return the same function, but one whose intermediate values `grad` computes again rather than keeps.

    The backward pass replays the array operations that were recorded, never the Python function. So a random
    mask is the same both times, and side effects happen once. Outside a gradient transform it has no effect.

    Examples
    --------
    >>> block = pt.checkpoint(lambda x: np.sin(np.sin(x)))
    >>> pt.grad(lambda x: block(block(x)))(0.0)
    array(1.)
    """
    check_callable("checkpoint", function)

    @functools.wraps(function)
    def checkpointed(*args: P.args, **kwargs: P.kwargs) -> R:
        result: R = _run(function, args, kwargs)
        return result

    return checkpointed
