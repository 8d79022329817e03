"""One differentiated call of a user's function: from nested arguments to a tape, and on to gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..backends import Backend, Proxy, array_namespace, backend_of, common_backend
from ..backends.dtypes import KIND
from ..backends.registry import is_array_or_tracer
from ..backends.trees import VARYING, flattened
from ..tracing.arguments import Copies, arrays_in, mapped
from .errors import GradientError
from .tape import Layout, Node, backward, conform
from .trace import GradTrace
from .tracer import GradTracer, Opened, frozen


def adopted(x: Any) -> Any:
    """Return an array in the form that tracers hold, or raise if it would lose its meaning."""
    return (
        x if isinstance(x, Proxy) else backend_of(x).adopt(np.asarray(x) if isinstance(x, np.generic) else x)
    )


def _from_scalar(value: complex, neighbours: Sequence[Any]) -> Any:
    """Make an array of a Python scalar, which like the scalar does not widen the other arguments."""
    arrays = [x for x in neighbours if x.dtype in backend_of(x).names]
    widths = [x for x in arrays if KIND[backend_of(x).names[x.dtype]] in "fc"]
    like = (widths or arrays or [np.zeros(())])[0]
    backend = backend_of(like)
    names = {backend_of(x).names[x.dtype] for x in widths} or {backend.default_dtype("f", like)}
    wide = bool(names & {"float64", "complex128"})
    dtype = ("float32", "float64", "complex64", "complex128")[wide + 2 * isinstance(value, complex)]
    return np.asarray(value, dtype) if backend.lazy else backend.asarray(value, dtype, like)


class Run:
    """Calls a function on tracers, and keeps its outputs and its tape."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        argnums: Sequence[int],
        has_aux: bool,
        outlives_call: bool = False,
    ) -> None:
        self.name = name
        given = [*args, *kwargs.values()]
        found = list(map(arrays_in, given))
        arrays = [x for each in found for x in each]
        self.structures, self.inputs = [], []
        for place in argnums:
            leaves, structure = flattened(args[place], namespace=VARYING)
            self.structures.append(structure)
            self.inputs += [self._input(place, x, arrays) for x in leaves]
        values = [frozen(x) if outlives_call else x for x in map(adopted, self.inputs)]
        trace = GradTrace(self._backend(values, arrays), values)

        def constant(x: Any) -> Any:
            if isinstance(x, np.ndarray) and type(x) is np.ndarray:
                x = adopted(x)
            return trace.constant(x, borrowed=outlives_call) if arrays_in(x) else x

        copies = Copies(name)
        tracers = [trace.differentiated(x) for x in values if trace.accepts(x)]
        self.leaves: list[Node] = [x.node for x in tracers]
        remaining = iter(tracers)
        for place, structure in zip(argnums, self.structures, strict=True):
            given[place] = structure.unflatten([next(remaining) for _ in range(structure.num_leaves)])
            if len(found[place]) > structure.num_leaves:  # the integer parts of containers
                given[place] = mapped(lambda x: x if trace.owns(x) else constant(x), given[place])
        for place, x in enumerate(given):
            if place not in argnums and found[place]:
                given[place] = copies.with_tracers(x, constant)
        with trace:
            output = function(*given[: len(args)], **dict(zip(kwargs, given[len(args) :], strict=True)))
            self.aux = None
            if has_aux:
                if not isinstance(output, (tuple, list)) or len(output) != 2:
                    raise GradientError(
                        f"{name}: with has_aux, the function must return a pair, not {describe(output)}"
                    )
                output, self.aux = output[0], mapped(lambda x: _value(trace, x, outlives_call), output[1])
            results, self.output_structure = flattened(output)
            self.outputs = [_value(trace, y, outlives_call) for y in results]
        copies.check_unchanged()
        #: The node of each output, or None for one that does not depend on the inputs.
        self.roots: list[Node | None] = [y.node if trace.owns(y) else None for y in results]
        self.backend, self.customized = trace.backend, trace.customized

    def _input(self, place: int, x: Any, arrays: Sequence[Any]) -> Any:
        x = _from_scalar(x, arrays) if type(x) in (float, complex) else x
        kind = KIND[backend_of(x).dtype_name(x.dtype)] if is_array_or_tracer(x) else None
        if kind not in ("f", "c"):
            raise GradientError(
                f"{self.name}: argument {place} holds {describe(x)}, but only floating and complex values "
                "have gradients; cast it to a floating dtype, or leave it out of argnums"
            )
        return x

    def _backend(self, values: list[Any], arrays: Sequence[Any]) -> Backend:
        """Return the backend of the inputs, or Dask's if they are NumPy parameters beside Dask data."""
        backend = common_backend(values or [np.zeros(())])
        lazy = [backend_of(x) for x in arrays if backend_of(x).lazy]
        return lazy[0] if lazy and backend.name == "numpy" else backend

    @property
    def output(self) -> Any:
        """What the function returned, untraced."""
        return self.output_structure.unflatten(self.outputs)

    def pull(self, cotangents: Sequence[Any], once: bool) -> list[Any]:
        """Return the gradient of each input, given a cotangent, or None, for each output."""
        seeds = [
            (root, g if root.layout is None else conform(g, root.layout))
            for root, g in zip(self.roots, cotangents, strict=True)
            if root is not None and g is not None
        ]
        found = self.backend.quietly(backward, seeds, once)
        taken = {id(g) for g in cotangents}
        return [
            _finished(found.get(leaf), leaf.layout, x, taken)  # type: ignore[arg-type]
            for leaf, x in zip(self.leaves, self.inputs, strict=True)
        ]

    def nested(self, gradients: Sequence[Any]) -> tuple[Any, ...]:
        """Nest one value for each input as the arguments are."""
        remaining = iter(gradients)
        return tuple([s.unflatten([next(remaining) for _ in range(s.num_leaves)]) for s in self.structures])


def _value(trace: GradTrace, x: Any, copy: bool) -> Any:
    if type(x) is not GradTracer:
        return x
    Opened(x.owner, (x,), {})
    return x if not trace.owns(x) else frozen(x.value) if copy else x.value


def _finished(g: Any, layout: Layout, x: Any, taken: set[int]) -> Any:
    """Return a gradient as an array of its own, with the chunks of its input."""
    if g is None:
        g = array_namespace(x).zeros_like(x if isinstance(x, Proxy) else backend_of(x).finish(x))
    if layout.like is not None:
        return array_namespace(g, x).chunk_like(g, x)
    if isinstance(g, Proxy):
        shared = getattr(g, "sharing", "shared") == "shared" if not isinstance(g, GradTracer) else True
    else:
        shared = backend_of(g).is_view(g := backend_of(g).finish(g))
    if shared or id(g) in taken:
        g = frozen(g)
    taken.add(id(g))
    return g


def describe(x: Any) -> str:
    """Name a value's type in an error, or its dtype and shape."""
    if not is_array_or_tracer(x):
        return f"a value of type {type(x).__name__}"
    return f"an array of dtype {backend_of(x).names.get(x.dtype, x.dtype)} and shape {tuple(x.shape)}"


def dtype_kind(x: Any) -> str | None:
    """Return the kind of an array's or a scalar's dtype."""
    if is_array_or_tracer(x):
        return KIND.get(backend_of(x).names.get(x.dtype, ""))
    return {float: "f", complex: "c"}.get(type(x))


def beside(y: Any, values: Any) -> Any:
    """Return NumPy values as an array with the dtype of ``y``, that can stand beside it."""
    backend = backend_of(y)
    dtype = backend.names[y.dtype]
    if backend.lazy or backend.name == "numpy":
        return np.asarray(values, dtype)
    return backend.asarray(np.asarray(values).tolist(), dtype, y)
