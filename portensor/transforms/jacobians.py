"""``jacobian`` and ``hessian``: batches of backward passes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ..backends import backend_of
from ..frontend.array import TracedArray, with_namespace
from ..ir.batching import arranged, with_shape
from ..ir.errors import GradientError
from ..ir.trace import backend_among, bind, dtype_of, sample
from ..primitives.elementwise import ASTYPE
from ..primitives.shapes import CONCAT
from .batch import BatchTrace
from .gradients import Argnums, Function, transformed
from .linearization import Linearization
from .reverse import ReverseTrace, ReverseTracer
from .session import Session, check_callable, describe, dtype_kind
from .tape import backward, zeros

# A batch of rows is cut so that its largest value has about this many elements.
_BATCH_ELEMENTS = 1 << 21
#: Takes a cotangent, or None, for each output, and gives one for each input.
_Pullback = Callable[[list[Any]], Sequence[Any]]


def _units(y: Any, start: int, stop: int) -> Any:
    """Return some rows of the identity, each in the shape of a value."""
    backend = backend_among([y])
    backend = backend_of(sample(y)._meta) if backend.lazy else backend
    device = None if backend_among([y]).lazy else backend.device(sample(y))
    size, dtype = math.prod(y.shape), backend.dtypes[dtype_of(y)]
    rows = backend.xp.arange(start, stop, device=device)[:, None] == backend.xp.arange(size, device=device)
    return backend.xp.reshape(backend.xp.astype(rows, dtype), (stop - start, *y.shape))


def _rows(pullback: _Pullback, outputs: Sequence[Any], inputs: Sequence[Any], step: int) -> list[list[Any]]:
    """Return the block for each output and input. A ``step`` of 0 takes the rows one by one, unbatched."""
    blocks = []
    for place, y in enumerate(outputs):
        pieces, size = [], math.prod(y.shape)
        for start in range(0, size, step or 1):
            stop = min(start + (step or 1), size)
            trace, units = BatchTrace(stop - start), _units(y, start, stop)
            seed = trace.tracer(units) if stop - start > 1 else with_shape(units, y.shape)
            found = pullback([seed if each == place else None for each in range(len(outputs))])
            pieces.append(list(map(trace.batched, found)))
        row = []
        for index, x in enumerate(inputs):
            parts, dtype, shape = [each[index] for each in pieces], dtype_of(x), (*y.shape, *x.shape)
            if not parts:
                row.append(zeros(backend_among([x]), shape, dtype, x))
            else:
                row.append(with_shape(parts[0] if len(parts) == 1 else bind(CONCAT, parts, dtype, 0), shape))
        blocks.append(row)
    return blocks


def _columns(run: Linearization, outputs: Sequence[Any], inputs: Sequence[Any], step: int) -> list[list[Any]]:
    """The same from a pass for each element of the inputs, by transposing the linear backward pass."""
    trace = ReverseTrace()
    seeds = [
        trace.leaf(with_namespace(backend_among([y]), lambda xp, y: xp.ones_like(y), y)) for y in outputs
    ]
    gradients = run.pull(seeds, once=False)
    trace.open = False

    def pushforward(tangents: list[Any]) -> list[Any]:
        pairs = [(g, t) for g, t in zip(gradients, tangents, strict=True) if t is not None]
        roots = [(g.node, t) for g, t in pairs if type(g) is ReverseTracer and g.trace is trace]
        found = run.backend.without_warnings(backward, roots, False)
        return [
            found[g.node] if g.node in found else zeros(g.backend, g.shape, g.dtype_name, g) for g in seeds
        ]

    def inputs_last(block: Any, x: Any) -> Any:
        block = arranged(block, (*range(len(x.shape), len(block.shape)), *range(len(x.shape))))
        return block if dtype_of(block) == dtype_of(x) else bind(ASTYPE, (block,), dtype_of(x))

    blocks = _rows(pushforward, inputs, outputs, step)
    return [[inputs_last(blocks[i][place], x) for i, x in enumerate(inputs)] for place in range(len(outputs))]


def _blocks(session: Session, run: Linearization) -> list[list[Any]]:
    inputs, outputs = [x.value for x in run.inputs], []
    for y in run.outputs:
        if dtype_kind(y) != "f":
            raise GradientError(
                f"{session.name}: the outputs must be real floating, but one is {describe(y)}"
            )
        if not isinstance(y, TracedArray):
            y = TracedArray(
                zeros(run.inputs[0].backend, getattr(y, "shape", ()), dtype_of(inputs[0]), inputs[0])
            )
        outputs.append(y.value)
    wide, tall = (sum(math.prod(x.shape) for x in each) for each in (inputs, outputs))
    # A user's own derivative may call compiled code, which cannot be batched or transposed.
    step = 0 if run.trace.customized else max(_BATCH_ELEMENTS // max(run.trace.largest, wide), 1)
    if step and 2 * wide + 2 < tall and all(dtype_of(x).startswith(("float", "bfloat")) for x in inputs):
        return _columns(run, outputs, inputs, step)
    return _rows(lambda seeds: run.pull(seeds, once=False), outputs, inputs, step)


def _jacobian(name: str, function: Function, argnums: Argnums, has_aux: bool) -> Function:
    def assemble(structure: Any, outputs: Any, derivatives: Any, aux: Any) -> Any:
        return (structure.unflatten(derivatives), aux) if has_aux else structure.unflatten(derivatives)

    return transformed(name, function, argnums, has_aux, _blocks, assemble)


def jacobian(function: Function, /, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Return a function that gives the Jacobian of a function with real outputs.

    Each block has the shape of an output followed by that of an input. The blocks are nested as the inputs
    are, inside the nesting of the output. The function runs once. The rows, or the columns if those are far
    fewer, are then computed in batches.

    Examples
    --------
    >>> pt.jacobian(lambda x: x * x[0])(np.asarray([2.0, 3.0]))
    array([[4., 0.],
           [3., 2.]])
    """
    return _jacobian("jacobian", function, argnums, has_aux)


def hessian(function: Function, /, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Return a function that gives the second derivatives of a function with real outputs.

    This is the Jacobian of the Jacobian, so for a scalar function of one array of shape ``s`` it has shape
    ``(*s, *s)``. To multiply a vector by it, `hvp` is far cheaper.

    Examples
    --------
    >>> pt.hessian(lambda x: x[0] ** 2 * x[1])(np.asarray([1.0, 2.0]))
    array([[4., 2.],
           [2., 0.]])
    """
    check_callable("hessian", function)
    return _jacobian("hessian", _jacobian("hessian", function, argnums, has_aux), argnums, has_aux)
