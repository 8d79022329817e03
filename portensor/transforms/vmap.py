"""``vmap``: a function of one example, on a batch."""

import functools
import pickle
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from ..backends import backend_of
from ..backends.registry import is_array_or_tracer
from ..backends.staging import OUR_STAGE, Stage, uncompiled
from ..base.dtypes import SCALAR_KINDS
from ..base.shapes import one_axis
from ..base.trees import flattened
from ..frontend.arguments import named_by
from ..frontend.array import TracedArray, is_traceable
from ..frontend.functional import FunctionalScope
from ..ir.batching import moved
from ..ir.errors import GradientError, into_plain_array
from ..ir.trace import Tracer
from .batch import BatchTrace
from .session import Session, check_callable, describe, recorded_like, taken_out

_DRAWS = frozenset(("rand", "randint", "randn", "randperm"))


def _axes_of(what: str, axes: Any, tree: Any) -> list[Any]:
    """Return an axis, or None, for each leaf of a tree, from a prefix of it."""
    given, prefix = flattened(axes, lambda x: x is None)
    flattened(tree)  # which makes its dataclasses known
    try:
        subtrees = prefix.flatten_up_to(tree)
    except ValueError:
        raise ValueError(f"vmap: {what} is {axes!r}, which does not fit {flattened(tree)[1]}") from None
    return [axis for axis, subtree in zip(given, subtrees, strict=True) for _ in flattened(subtree)[0]]


def _generator_states(function: Any, args: Sequence[Any]) -> list[Any]:
    """Return the states of NumPy's and torch's generators that a function's own code can draw from."""
    names, states = getattr(getattr(function, "__code__", None), "co_names", ()), []
    for x in (*args, *named_by(function)):
        kind = type(x).__module__
        if x is np and "random" in names and not {"default_rng", "RandomState"} & set(names):
            states.append(pickle.dumps(np.random.get_state()))
        elif kind.startswith("numpy.random"):
            states.append(pickle.dumps(x))
        elif kind.startswith("torch") and type(x).__name__ == "Generator":
            states.append(x.get_state().numpy().tobytes())
        elif type(x) is ModuleType and x.__name__ == "torch" and not _DRAWS.isdisjoint(names):
            states.append(x.get_rng_state().numpy().tobytes())
    return states


def _below(trace: BatchTrace, value: Any) -> Any:
    """Take off the tracers of checkpoints that have ended."""
    while isinstance(value, Tracer) and value.trace.level > trace.level and not value.trace.confined:
        value = value.value
    return value


def _output(session: Session, scope: FunctionalScope, trace: BatchTrace, y: Any, axis: Any) -> Any:
    if axis is None:
        y = taken_out(scope, y)
        if isinstance(y, TracedArray) and trace.owns(_below(trace, y.value)):
            raise ValueError("vmap: out_axes is None for an output that differs between the examples")
        return y
    if type(y) in SCALAR_KINDS or isinstance(y, np.generic):
        like = session.arrays[0]
        y = (
            np.asarray(y)
            if backend_of(like).lazy
            else backend_of(like).xp.asarray(y, device=backend_of(like).device(like))
        )
    if not isinstance(y, TracedArray) and not is_traceable(y):
        raise TypeError(f"vmap: the function returned {describe(y)}; give that output an out_axes of None")
    value = trace.batched(_below(trace, scope.operand(y)))
    return TracedArray(session.fresh(moved(value, 0, one_axis(axis, value.shape, "vmap: out_axes"))))


def _written(
    scope: FunctionalScope, trace: BatchTrace, axes: dict[int, int]
) -> list[tuple[Any, TracedArray]]:
    """Return the arguments that the function wrote to, each with its new value."""
    found = []
    for x, given, _ in scope.arguments.values():
        if x.alias is not None and x.alias.written:
            if id(x) not in axes:
                raise GradientError(
                    "vmap: the function writes to an argument that is not mapped, which every example would "
                    "write in turn; map it, or write to a copy"
                )
            value = trace.batched(_below(trace, scope.operand(x)))
            found.append((given, TracedArray(moved(value, 0, axes[id(x)]))))
    return found


@uncompiled
def _call(
    function: Callable[..., Any], in_axes: Any, out_axes: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    if isinstance(in_axes, (tuple, list)) and len(in_axes) != len(args):
        raise ValueError(
            f"vmap: in_axes has {len(in_axes)} entries, but there are {len(args)} positional argument(s)"
        )
    each_axes = [
        *(in_axes if isinstance(in_axes, (tuple, list)) else [in_axes] * len(args)),
        *[0] * len(kwargs),
    ]
    with Session("vmap", args, kwargs) as session:
        trees = {place: flattened(x) for place, x in enumerate(session.given) if each_axes[place] is not None}
        axes = {place: _axes_of("in_axes", each_axes[place], session.given[place]) for place in trees}
        inputs = []
        for place, (leaves, _) in trees.items():
            for index, (x, axis) in enumerate(zip(leaves, axes[place], strict=True)):
                if axis is not None:
                    if not is_array_or_tracer(x) or not x.shape:
                        raise ValueError(
                            f"vmap: argument {place} holds {describe(x)}, which has no axis to map; "
                            "give it an in_axes of None"
                        )
                    axes[place][index] = axis = one_axis(axis, x.shape, "vmap: in_axes")
                    inputs.append((x, axis))
        sizes = list(dict.fromkeys([x.shape[axis] for x, axis in inputs]))
        if len(sizes) != 1 or np.isnan(sizes[0]):
            raise ValueError(f"vmap: the mapped axes must have one known size, but their sizes are {sizes}")
        trace, mapped = BatchTrace(sizes[0]), {}

        def example(scope: FunctionalScope, x: Any, axis: Any) -> Any:
            if axis is None:
                return x
            traced = scope.argument(x, lambda value: trace.tracer(moved(value, axis, 0)))
            traced.scalar = traced.backend.scalar_results and not traced.shape
            mapped[id(traced)] = axis
            return traced

        stage = OUR_STAGE.set(Stage("pt.vmap", trace.level))
        try:
            with session.scope([x for x, _ in inputs]) as scope:
                ready = {
                    place: structure.unflatten(map(partial(example, scope), leaves, axes[place]))
                    for place, (leaves, structure) in trees.items()
                }
                before = _generator_states(function, session.given)
                output = session.call(scope, function, ready)
                if before and trace.size > 1 and before != _generator_states(function, session.given):
                    raise TypeError(
                        "vmap: the function drew from a library's own generator, which gave every example "
                        "the same numbers. Draw outside and map over the result, or use pt.random's fold_in"
                    )
                leaves, structure = flattened(output)
                pairs = zip(leaves, _axes_of("out_axes", out_axes, output), strict=True)
                results = [_output(session, scope, trace, *pair) for pair in pairs]
                written = _written(scope, trace, mapped)
                del output, leaves, pairs, ready
        finally:
            trace.open = False
            OUR_STAGE.reset(stage)
    delivered = structure.unflatten(list(map(session.deliver, results)))
    for target, new in written:
        if isinstance(target, TracedArray):
            target[...] = session.deliver(new)
        elif backend_of(target).writable:
            if isinstance(new.value, Tracer) and new.value.trace.level:
                raise into_plain_array()
            target[...] = new.exported(lambda array: array)
    return delivered


def vmap(function: Callable[..., Any], /, in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """Return a function that maps one over an axis of its arguments, as ``jax.vmap`` does.

    The result is that of a loop over the examples and a ``stack``, but the function runs once. So it cannot
    branch on a value that differs between examples. A write to a mapped argument reaches the caller's array.
    A library function with no batching rule is called for each example. On Dask the result is lazy.

    Parameters
    ----------
    function : callable
    in_axes : int, None, or a tuple with one for each positional argument
        The axis to map, or None for an argument that all examples share. Each may also be nested as its
        argument is. Keyword arguments are mapped along axis 0.
    out_axes : int, None, or nested as the output is
        Where the batch axis goes.

    Examples
    --------
    >>> loss = lambda w, x: (w @ x) ** 2
    >>> pt.vmap(pt.grad(loss), in_axes=(None, 0))(np.ones(2), np.asarray([[1.0, 0.0], [1.0, 2.0]]))
    array([[ 2.,  0.],
           [ 6., 12.]])
    """
    check_callable("vmap", function)

    @functools.wraps(function, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        return _call(function, in_axes, out_axes, args, kwargs)

    return recorded_like(function, mapped, "vmap", in_axes, out_axes)
