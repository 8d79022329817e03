"""Records the calls that have no kernel. Each is a step, for which the replay returns to Python.

Where no rule gives the types of a call's results, it is tried on made-up operands.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..backends import backend_of
from ..backends.layout import shares_memory
from ..backends.numpy import BACKEND as NUMPY
from ..base.cache import BoundedCache
from ..base.dtypes import KIND
from ..base.settings import SETTINGS
from ..compiler.compile import is_large, plan_for, run_call
from ..compiler.product_fusion import is_prologue
from ..ir.errors import JitError, needs_value
from ..ir.primitive import Primitive
from ..ir.trace import Call, NotRecordable, bind, same_sequence
from ..primitives.calls import CALL, LIBRARY, Opaque
from ..primitives.products import PRODUCTS
from ..targets.cpu.target import CpuTarget
from .geometry import ITEM, extent, packed
from .nodes import View
from .trace import FALLBACK, LARGE, RULES, JitTrace, records

# An op with a product and a temporary of this many elements, well over its operands and results, keeps its
# own plan, whose tiles bound its memory.
_TILED_FROM = 1 << 21
# These tell nothing about values.
_INERT = ("dtype", "type", "DType")


def on_library(
    trace: JitTrace,
    name: str,
    function: Callable[..., Any],
    args: Sequence[View],
    results: Sequence[View],
    pure: bool = True,
    into: bool = False,
) -> list[View]:
    """Record ``function(*args)``, which returns its results, or with ``into`` is given them to fill."""

    def copying(*arrays: Any) -> None:
        made = function(*arrays[: len(args)])
        made = [y for y in made if y is not None] if isinstance(made, (tuple, list)) else [made]
        outs = arrays[len(args) :]
        if len(made) != len(outs):
            raise needs_value(f"The number of results of {name}", False)
        for y, out in zip(made, outs, strict=True):
            if y.shape != out.shape or y.dtype != out.dtype:
                raise needs_value(f"The shape or dtype of the result of {name}", False)
            out[...] = y

    run = function if into else copying
    return trace.step(lambda table, args, results: table.python(run, [*args, *results]), args, results, pure)


def _compiled(trace: JitTrace, call: Call, args: Sequence[View], blanks: Sequence[View]) -> list[View]:
    """Record a call that has its own plan. A large result is computed straight into its buffer."""
    if len(blanks) == 1 and math.prod(blanks[0].shape) >= LARGE and is_large(call, args):
        runner = plan_for(call, args[0].backend, "cpu", args).runner
        if runner is not None:

            def assign(*arrays: Any) -> None:
                runner.assign(arrays[:-1], SETTINGS.get(), arrays[-1])

            return on_library(trace, call.name, assign, args, blanks, into=True)
    return on_library(trace, call.name, lambda *arrays: run_call(call, arrays), args, blanks)


def _made_up(x: View, attempt: int) -> Any:
    """Return an array with the layout of a value: random, then zeros, then increasing."""
    low, high = extent(x.shape, x.strides, x.item)
    memory = np.empty(high - low + 1, np.uint8)
    array = x.backend.at(NUMPY.address(memory) - low, x.shape, x.strides, x.dtype_name, memory)
    size = math.prod(x.shape)
    if attempt == 1:
        values: Any = np.zeros(x.shape)
    elif KIND[x.dtype_name] not in "fc":
        values = ((np.arange(size) + 1) % 2 if attempt == 0 else np.arange(size) + 1).reshape(x.shape)
    else:
        values = np.random.default_rng(0).random(size) if attempt == 0 else np.arange(size) / max(size, 1)
        values = (values / 2 + 0.25).reshape(x.shape)
        if attempt == 0 and len(x.shape) > 1 and x.shape[-1] == x.shape[-2]:  # positive definite
            values = (values + values.mT) / (2 * x.shape[-1] + 1) + np.eye(x.shape[-1])
    x.backend.to_host(array)[...] = values
    return array


def _state(x: Any) -> tuple[Any, ...]:
    """Return an array's layout, and then what a write changes."""
    backend = backend_of(x)
    return (x.shape, backend.memory(x)), backend.autograd.version(x) if backend.autograd else x.tobytes()


def _refused_writes(function: Callable[..., Any], given: Sequence[Any]) -> set[int]:
    """Return the NumPy operands that a call wants to write, even if it would change none of these values."""

    def refuses(places: Sequence[int]) -> bool:
        arrays = [x.copy("K") if type(x) is np.ndarray else backend_of(x).snapshot(x) for x in given]
        for place in places:
            arrays[place].flags.writeable = False
        try:
            function(*arrays)
        except ValueError as error:
            return "read-only" in str(error)
        return False

    places = [place for place, x in enumerate(given) if type(x) is np.ndarray]
    return {place for place in places if refuses([place])} if places and refuses(places) else set()


class _Trial:
    """What a function did with made-up operands."""

    def __init__(self, function: Callable[..., Any], args: Sequence[View], attempt: int, watch: bool) -> None:
        given = [_made_up(x, attempt) if x.node.array is None else _with_values(x) for x in args]
        before = list(map(_state, given)) if watch else []
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            refused = _refused_writes(function, given) if watch else set()
            result = function(*given)
        after = list(map(_state, given)) if watch else []
        if [each[0] for each in before] != [each[0] for each in after]:
            raise JitError("jit cannot follow a call that changes the shape of an array in place")
        self.sequence = (
            same_sequence(result, [None] * len(result)) if isinstance(result, (tuple, list)) else None
        )
        results = [backend_of(y).finish(y) for y in ([result] if self.sequence is None else result)]
        self.types = [(backend_of(y), tuple(y.shape), backend_of(y).dtype_name(y.dtype)) for y in results]
        self.strides = [backend_of(y).strides(y) for y in results]  # type: ignore[attr-defined]
        self.written = refused | {place for place, old in enumerate(before) if after[place] != old}
        #: For each result that is a view, its operand's place, and its offset from that operand.
        self.views = {
            number: (place, backend_of(y).address(y) - backend_of(x).address(x))  # type: ignore[attr-defined]
            for number, y in enumerate(results)
            for place, x in enumerate(given)
            if shares_memory(y, x)
        }

    def blanks(self, trace: JitTrace) -> list[View]:
        """Return a new buffer for each result that is no view."""
        return [
            trace.empty(shape, dtype, backend, packed(shape, strides, ITEM[dtype]))
            for number, ((backend, shape, dtype), strides) in enumerate(
                zip(self.types, self.strides, strict=True)
            )
            if number not in self.views
        ]

    def results(self, args: Sequence[View], made: Sequence[View]) -> list[View]:
        """Return all the results, given those that are no views."""
        remaining, found = iter(made), []
        for number, ((_, shape, dtype), strides) in enumerate(zip(self.types, self.strides, strict=True)):
            place, offset = self.views.get(number, (None, 0))
            found.append(
                next(remaining) if place is None else args[place].moved(offset, shape, strides, dtype)
            )
        return found


def _with_values(x: View) -> Any:
    array = _made_up(x, 1)
    trace: JitTrace = x.trace
    was_read = x.node in trace.read
    x.backend.to_host(array)[...] = x.backend.to_host(trace.known(x))
    if not was_read:  # Only the types of the results are kept, and those are checked on each call.
        trace.read.discard(x.node)
    return array


def _tried(name: str, function: Callable[..., Any], args: Sequence[View], twice: bool, watch: bool) -> _Trial:
    trials: list[_Trial] = []
    errors = []
    for attempt in range(3):
        try:
            trials.append(_Trial(function, args, attempt, watch and not trials))
        except JitError:
            raise
        except Exception as error:  # Other values may suit it.
            errors.append(error)
        if len(trials) > twice:
            break
    if not trials:
        if any(not x.shape and KIND[x.dtype_name] in "iu" and x.node.array is None for x in args):
            errors[0].add_note(f"jit tried {name} on made-up values. Give sizes and axes as Python integers")
        raise errors[0]
    if trials[0].types != trials[-1].types:
        raise needs_value(f"The size of the result of {name}")
    trials[-1].written |= trials[0].written
    return trials[-1]


def _check_views(trace: JitTrace, name: str, args: Sequence[View], trial: _Trial) -> None:
    """A view's layout is fixed in the recording, so the sizes, offsets and axes that set it must be known."""
    sources = {place for place, _ in trial.views.values()}
    if sources <= trial.written or name.endswith("_as") or name == "to":  # These read only an operand's type.
        return
    for place, x in enumerate(args):
        if (
            place not in sources
            and len(x.shape) < 2
            and KIND[x.dtype_name] in "iub"
            and trace.known(x) is None
        ):
            raise needs_value(f"The view that {name} returns")


@records(LIBRARY)
def _library(trace: JitTrace, args: Sequence[View], dtype: str, opaque: Opaque) -> tuple[Any, ...]:
    name, replay = opaque.name.lstrip("."), opaque.replay
    trial = _tried(name, opaque.probe, args, opaque.sized_by_values, opaque.may_write)
    if opaque.other and not opaque.other.endswith(_INERT) and any(x.node.array is None for x in args):
        raise needs_value(f"{name}, which gives a {opaque.other},")
    if opaque.other:
        opaque.probe(
            *[x.backend.snapshot(y) if (y := trace.known(x)) is not None else _made_up(x, 0) for x in args]
        )
    _check_views(trace, name, args, trial)
    opaque.views = any(place == 0 for place, _ in trial.views.values())
    written, blanks = sorted(trial.written), trial.blanks(trace)

    def function(*arrays: Any) -> list[Any]:
        given = [backend_of(x).snapshot(x) if place in written else x for place, x in enumerate(arrays)]
        for place, x in enumerate(given):
            if place not in written and type(x) is np.ndarray:
                x.flags.writeable = False  # so that a write that was not seen is an error
        results = [y for number, y in enumerate(replay(*given)) if number not in trial.views]
        return results + [given[place] for place in written]

    blanks += [
        trace.empty(args[place].shape, args[place].dtype_name, args[place].backend) for place in written
    ]
    made = on_library(trace, name, function, args, blanks, bool(blanks)) if blanks or not trial.types else []
    new = dict(zip(written, made[len(made) - len(written) :], strict=True))
    return *trial.results(args, made), *map(new.get, range(len(args)))


_trials: BoundedCache[Any, _Trial] = BoundedCache(256)


def _primitive(trace: JitTrace, primitive: Primitive, args: Sequence[Any], dtype: str, params: Any) -> Any:
    """The rule for a primitive that has no other: its expansion, or else a step."""
    if primitive.expand is not None and primitive not in RULES:
        try:
            if (result := primitive.expand(args, dtype, *params)) is not None:
                return result
        except NotRecordable:
            pass
    views = [x for x in args if type(x) is View]
    backend = views[0].backend
    trace.library_steps += primitive not in CpuTarget.lowerings

    def operands(arrays: Sequence[Any]) -> list[Any]:
        remaining = iter(arrays)
        return [next(remaining) if type(x) is View else x for x in args]

    def function(*arrays: Any) -> Any:
        return primitive.impl(backend, operands(arrays), dtype, *params)

    types = [(x.shape, x.strides, x.dtype_name) if type(x) is View else repr(x) for x in args]
    key = (primitive, backend, dtype, repr(params), *types)
    if primitive.shape is not None and dtype:
        blank = trace.empty(primitive.shape([getattr(x, "shape", ()) for x in args], *params), dtype, backend)
        if primitive.kind == "other":  # It may have a custom kernel.
            call = Call(
                primitive.name, lambda *values: bind(primitive, operands(values), dtype, *params), key
            )
            return _compiled(trace, call, views, [blank])[0]
        return on_library(trace, primitive.name, function, views, [blank])[0]
    trial = _trials.get(key) or _trials.keep(key, _tried(primitive.name, function, views, False, False))

    def without_views(*arrays: Any) -> list[Any]:
        made = function(*arrays)
        made = [made] if trial.sequence is None else made
        return [y for number, y in enumerate(made) if number not in trial.views]

    made = on_library(
        trace, primitive.name, without_views if trial.views else function, views, trial.blanks(trace)
    )
    results = trial.results(views, made)
    return results[0] if trial.sequence is None else same_sequence(trial.sequence, results)


FALLBACK.append(_primitive)


@records(CALL)
def _call(trace: JitTrace, args: Sequence[View], dtype: str, call: Call) -> Any:
    """An op is recorded by its body, unless its own plan has tiles or custom kernels that would be lost."""
    backend = args[0].backend
    plan = plan_for(call, backend, "cpu", args) if call.key is not None and is_large(call, args) else None
    if plan is None or (graph := plan.graph) is None:
        return call.function(*args)
    used = {node.primitive for node in graph.nodes if node.args}
    shapes = graph.shapes(plan.shapes)
    ends = [*plan.shapes, *[shapes[index] for index in graph.outputs]]
    bound = max(_TILED_FROM, 2 * max(map(math.prod, ends)))
    stored = [
        math.prod(shape)
        for index, (node, shape) in enumerate(zip(graph.nodes, shapes, strict=True))
        if node.args and node.primitive.kind != "view" and not is_prologue(graph, shapes, index)
    ]
    tiled = not used.isdisjoint(PRODUCTS) and max(stored, default=0) >= bound
    if not tiled and used <= RULES.keys():
        return call.function(*args)
    blanks = [trace.empty(shapes[index], graph.nodes[index].dtype, backend) for index in graph.outputs]
    return plan.results(_compiled(trace, call, args, blanks))
