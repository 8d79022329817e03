"""``checkpoint``: a function whose intermediate values are computed again on the way back."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

from ..backends.trees import flattened
from ..tracing.arguments import Copies, arrays_in
from ..tracing.trace import ACTIVE, WholeOp, dispatch, innermost
from . import writes
from .tape import Node
from .trace import Forward, GradTrace
from .tracer import GradTracer, Opened, frozen
from .whole_ops import pull_through

P = ParamSpec("P")
R = TypeVar("R")


class _Slot(NamedTuple):
    """Stands for a differentiated argument of a logged call."""

    position: int


def _nested(function: Callable[[Any], Any], x: Any) -> Any:
    if isinstance(x, dict):
        return {name: _nested(function, each) for name, each in x.items()}
    if isinstance(x, (list, tuple)) and type(x) is not _Slot:
        return (list if isinstance(x, list) else tuple)([_nested(function, each) for each in x])
    return function(x)


class _Recorder(GradTrace):
    """Logs calls in place of derivatives: a node's ``pull`` computes its value from those of its parents."""

    def __init__(self, outer: GradTrace) -> None:
        super().__init__(outer.backend, [])
        self.outer, self.parent, self.fusable = outer, outer.parent, outer.fusable
        self.mixed = True  # so that every call is logged
        #: For each differentiated value from outside: that value, and its node here.
        self.inputs: dict[Node, tuple[GradTracer, Node]] = {}

    def take(self, x: Any) -> Any:
        """Return a tracer of the outer trace, be it an argument or captured, as one of this trace."""
        if not self.outer.owns(x):
            if isinstance(self.outer, _Recorder) and (taken := self.outer.take(x)) is not x:
                return self.take(taken)
            return x
        Opened(self.outer, (x,), {})
        self.accepts(x.value)
        if x.node is not None and x.node not in self.inputs:
            self.inputs[x.node] = frozen(x), Node(x.node.layout)
        taken = GradTracer(self, x.value, x.node and self.inputs[x.node][1])
        taken.borrowed = x.borrowed
        return taken

    def call(self, name: str, host: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return super().call(name, host, *_nested(self.take, (args, kwargs)))

    def native(self, name: str, host: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return super().native(name, host, *_nested(self.take, (args, kwargs)))

    def call_op(self, op: WholeOp, operands: Sequence[Any], out: Any = None) -> Any:
        return super().call_op(op, _nested(self.take, operands), out)

    def set_item(self, target: Any, key: Any, value: Any) -> None:
        super().set_item(target, *_nested(self.take, (key, value)))

    def _logged(self, function: Callable[..., Any], arguments: Sequence[Any], result: Any) -> Any:
        parents: list[Node] = []

        def placed(x: Any) -> Any:
            if not self.owns(x) or x.node is None:
                return self.keep(x)
            parents.append(x.node)
            return _Slot(len(parents) - 1)

        template = _nested(placed, arguments)

        def again(values: list[Any]) -> Any:
            return function(*_nested(lambda x: values[x.position] if type(x) is _Slot else x, template))

        return self.outputs(result, parents, again)

    def recorded(self, name: str, host: Any, args: Any, kwargs: Any, result: Any, *rule: Any) -> Any:
        self.check_result(name, result)
        return self._logged(functools.partial(dispatch, name, host), (args, kwargs), result)

    def joint(self, again: Callable[..., Any], operands: Sequence[Any], forward: Forward) -> Any:
        operands = _nested(self.take, operands)
        values = Opened(self, operands, {}).args
        result, _ = self.below(forward, values, (False,) * len(values))
        self.check_result(getattr(again, "__name__", "a function"), result)
        return self._logged(again, operands, result)

    def selector(self, position: int) -> Callable[[Any], Any]:
        return lambda values: values[0][position]


def _replay(leaves: Sequence[Node], roots: Sequence[Node], *inputs: Any) -> tuple[Any, ...]:
    values = dict(zip(leaves, inputs, strict=True))
    needed, waiting = set(roots), list(roots)
    while waiting:
        fresh = set(waiting.pop().parents) - needed
        needed |= fresh  # type: ignore[arg-type]
        waiting += fresh  # type: ignore[arg-type]
    for node in sorted(needed - values.keys(), key=lambda node: node.order):
        values[node] = node.pull([values[parent] for parent in node.parents])  # type: ignore[misc, index]
    return tuple([values[root] for root in roots])


def _run(outer: GradTrace, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    recorder, copies = _Recorder(outer), Copies("checkpoint")
    passed: list[tuple[Any, Any, Any]] = []

    def argument(x: Any) -> Any:
        if twins := [taken for given, taken, _ in passed if given is x]:
            return twins[0]
        taken = recorder.take(x)
        if taken is not x:
            passed.append((x, taken, taken.value))
        return taken

    values = [copies.with_tracers(x, argument) if arrays_in(x) else x for x in (*args, *kwargs.values())]
    with recorder:
        result = function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
        written = [(x, taken) for x, taken, value in passed if taken.value is not value]
        results, structure = flattened((result, [taken for _, taken in written]))
        Opened(recorder, results, {})
    copies.check_unchanged()

    roots = [x for x in results if recorder.owns(x) and x.node is not None]
    found: Any = ()
    if roots:
        inputs, leaves = zip(*recorder.inputs.values(), strict=True)
        replay, computed = (
            functools.partial(_replay, leaves, [x.node for x in roots]),
            [x.value for x in roots],
        )

        def forward(held: list[Any], needs: tuple[bool, ...]) -> Any:
            return tuple(computed), lambda cotangents: pull_through(replay, needs, cotangents, held)

        outer.customized |= recorder.customized
        found = outer.joint(checkpoint(replay), inputs, forward)
    for root, output in zip(roots, found, strict=True):
        for given, taken, _ in passed:
            if (
                root.writes is not None and root.writes is taken.writes and not written
            ):  # a view of an argument
                output.share_with(given)
    traced = iter(found)
    result, new = structure.unflatten(
        [
            x
            if not recorder.owns(x)
            else outer.constant(x.value, x.borrowed)
            if x.node is None
            else next(traced)
            for x in results
        ]
    )
    for (target, _), value in zip(written, new, strict=True):
        writes.overwrite(outer, target, value)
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
    if not callable(function):
        raise TypeError(f"checkpoint: expected a function, got {type(function).__name__}")

    @functools.wraps(function)
    def checkpointed(*args: P.args, **kwargs: P.kwargs) -> R:
        outer = ACTIVE.get() or innermost(arrays_in((args, kwargs)))
        if not isinstance(outer, GradTrace) or not outer.open:
            return function(*args, **kwargs)
        result: R = _run(outer, function, args, kwargs)
        return result

    return checkpointed
