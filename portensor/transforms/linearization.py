"""One differentiated call of a user's function: from nested arguments to a tape, and on to gradients."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..backends import Proxy, array_namespace, backend_of
from ..backends.registry import RunTimeNumber, is_array, is_array_or_tracer
from ..base.dtypes import KIND
from ..base.paths import Place, spelled
from ..base.trees import ARRAYS, VARYING, flattened
from ..frontend.array import TracedArray
from ..frontend.functional import FunctionalScope
from ..ir.errors import GradientError, escaped
from ..ir.trace import Tracer, bind, dtype_of, layers
from ..primitives.elementwise import ASTYPE
from ..primitives.shapes import CHUNK_LIKE
from .reverse import ReverseTrace, ReverseTracer
from .session import Session, beside, describe, dtype_kind, from_scalar, taken_out
from .tape import Node, backward, zeros


@functools.cache
def _leaf() -> Any:
    return flattened(0)[1]


def _flattened(tree: Any, namespace: str = ARRAYS) -> tuple[list[Any], Any]:
    """A lone array is the usual tree, and a small call would notice the time that looking into it takes."""
    alone = type(tree) is np.ndarray or type(tree) is TracedArray
    return ([tree], _leaf()) if alone else flattened(tree, namespace=namespace)


def _as_array(leaf: Any, session: Session) -> Any:
    if isinstance(leaf, RunTimeNumber) and isinstance(leaf, (float, np.floating)):
        example = _as_array(leaf.__class__(0), session)
        return leaf.as_array(backend_of(example), dtype_of(example))
    return from_scalar(leaf, session.arrays) if type(leaf) in (float, complex) else leaf


def _not_floating(argument: str, leaf: Any, path: Place) -> GradientError:
    where, advice = "", "or leave it out of argnums"
    if path:
        where = f" at {spelled('', path)}"
        advice = "move it to an argument that is not in argnums, or make it a static field of a dataclass"
    return GradientError(
        f"{argument} holds {describe(leaf)}{where}, but only floating and complex values have gradients; "
        f"cast it to a floating dtype, {advice}"
    )


def varying(session: Session, places: Sequence[int]) -> tuple[list[Any], list[Any]]:
    """Return the arrays to differentiate in some arguments, and the structure of each argument."""
    inputs, structures = [], []
    for place in places:
        leaves, structure = _flattened(session.given[place], VARYING)
        structures.append(structure)
        for number, leaf in enumerate(leaves):
            x = leaf if type(leaf) is np.ndarray else _as_array(leaf, session)
            if type(x) is np.ndarray and x.dtype.char in "fd":
                pass
            elif not is_array_or_tracer(x) or KIND[backend_of(x).dtype_name(x.dtype)] not in "fc":
                raise _not_floating(f"{session.name}: argument {place}", x, structure.paths()[number])
            inputs.append(x)
    return inputs, structures


def nested(structures: Sequence[Any], leaves: Sequence[Any]) -> list[Any]:
    """Nest one value for each input as the arguments are."""
    if len(structures) == 1:
        return [structures[0].unflatten(leaves)]
    remaining = iter(leaves)
    return [each.unflatten([next(remaining) for _ in range(each.num_leaves)]) for each in structures]


def split_aux(name: str, output: Any, has_aux: bool) -> tuple[Any, Any]:
    """Return a function's output and what it returned beside it."""
    if has_aux and (not isinstance(output, (tuple, list)) or len(output) != 2):
        raise GradientError(f"{name}: with has_aux, the function must return a pair, not {describe(output)}")
    return tuple(output) if has_aux else (output, None)


def matching(name: str, what: str, tree: Any, structure: Any, like: Sequence[Any]) -> list[Any]:
    """Return the leaves of ``tree`` as arrays, or as None where ``like`` has no derivative."""
    try:
        leaves = structure.flatten_up_to(tree)
        if any(isinstance(g, dict) for g in leaves):
            raise ValueError
    except ValueError:
        raise ValueError(f"{name}: {what} must be nested as {structure}, got {flattened(tree)[1]}") from None
    checked: list[Any] = []
    for g, y in zip(leaves, like, strict=True):
        if g is None or dtype_kind(y) not in ("f", "c") or not hasattr(y, "shape"):
            checked.append(None)
            continue
        g = g if isinstance(g, Proxy) or is_array(g) else beside(y, g)
        array_namespace(g, y)  # which refuses a mixture of libraries
        if tuple(g.shape) != tuple(y.shape):
            raise ValueError(f"{name}: {what} has shape {tuple(g.shape)}, but {tuple(y.shape)} is needed")
        checked.append(g)
    return checked


def value_from_outside(session: Session, x: Any) -> Any:
    """Return the value of an array that no user code will run beside, such as a cotangent."""
    if x is None:
        return None
    scope = FunctionalScope(session.name, backend_of(x))
    if isinstance(x, TracedArray):
        value, scope.open = scope.operand(x), False
    else:
        value = backend_of(x).adopt(np.asarray(x) if isinstance(x, np.generic) else x)
        value = value if scope.parent is None else scope.parent.capture(value)
    session.taken.add(id(value))
    return value


class Linearization:
    """Calls a function on a new tape, and keeps its outputs, as traced arrays of no scope, and that tape."""

    aux: Sequence[Any] = ()
    aux_structure: Any = None

    def __init__(
        self,
        session: Session,
        function: Callable[..., Any],
        places: Sequence[int],
        has_aux: bool = False,
        outlives: bool = False,
    ) -> None:
        self.trace = trace = ReverseTrace()
        inputs, self.structures = varying(session, places)
        with session.scope(inputs, differentiates=True, outlives=outlives) as scope:
            try:
                traced = [scope.argument(x, trace.leaf) for x in inputs]
                #: The tracers that gradients are taken for.
                self.inputs: list[ReverseTracer] = [x.value for x in traced]
                ready = dict(zip(places, nested(self.structures, traced), strict=True))
                output, aux = split_aux(session.name, session.call(scope, function, ready), has_aux)
                results, self.output_structure = _flattened(output)
                self.outputs = [taken_out(scope, y) for y in results]
                if has_aux:
                    results, self.aux_structure = flattened(aux)
                    self.aux = [taken_out(scope, y) for y in results]
            except BaseException:
                trace.free()
                raise
            finally:
                trace.open = False
        self.backend = scope.backend
        #: The inputs as the caller gave them, with their own chunks if they are lazy.
        self._given = inputs
        #: The node of each output, or None for one that does not depend on the inputs.
        self.roots: list[Node | None] = [self._lowered(y, outlives) for y in self.outputs]
        for y in self.aux:
            self._lowered(y, outlives)

    def _lowered(self, y: Any, copy: bool) -> Node | None:
        """Take this trace off an output, and return its node."""
        if not isinstance(y, TracedArray):
            return None
        node = None
        while isinstance(y.value, Tracer) and y.value.trace.level >= self.trace.level:
            if y.value.trace is self.trace:
                node = y.value.node  # type: ignore[attr-defined]
            elif y.value.trace.confined:
                raise escaped()
            y.value = y.value.value
        if isinstance(y.value, Tracer) and any(
            x.trace.confined and not x.trace.open for x in layers(y.value)
        ):
            raise escaped()
        if copy and y.backend.writable:  # The tape may hold it.
            y.value = bind(ASTYPE, (y.value,), y.dtype_name)
        return node

    def pull(self, cotangents: Sequence[Any], once: bool) -> list[Any]:
        """Return the gradient of each input, given a value, or None, for each output."""
        pairs = zip(self.roots, cotangents, strict=True)
        seeds = [(root, g) for root, g in pairs if root is not None and g is not None]
        found = self.backend.without_warnings(backward, seeds, once)
        gradients = []
        for x, given in zip(self.inputs, self._given, strict=False):
            like = None if not x.backend.lazy else x.value if isinstance(given, Proxy) else given
            if (g := found.get(x.node)) is None:
                g = zeros(x.backend, x.shape, x.dtype_name, x.value, like)
            if like is not None:
                g = bind(CHUNK_LIKE, (g, like), x.dtype_name)
            gradients.append(g)
        return gradients
