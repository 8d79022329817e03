"""``grad`` and its relatives."""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..backends import Proxy, array_namespace, backend_of
from ..backends.registry import is_array
from ..backends.shapes import integer
from ..backends.trees import flattened
from ..fusion.deferred import fuse, unfused
from ..tracing.arguments import arrays_in
from ..tracing.trace import ACTIVE
from .errors import GradientError
from .running import Run, adopted, beside, describe, dtype_kind

Function = Callable[..., Any]
Argnums = int | Sequence[int]


def _needs_fusing(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the arguments are lazy. Only the fused executor keeps a gradient's memory bounded."""
    if "dask.array" not in sys.modules or ACTIVE.get() is not None:
        return False
    return any(backend_of(x).lazy for value in (*args, *kwargs.values()) for x in arrays_in(value))


def _transformed(
    name: str, function: Function, argnums: Argnums, has_aux: bool, finish: Callable[[Run, Function], Any]
) -> Function:
    """Return the function that runs ``function`` on tracers, and then ``finish``."""
    if not callable(function):
        raise TypeError(f"{name}: expected a function, got {type(function).__name__}")
    if (inner := unfused(function)) is not None:  # so that the backward pass is fused too
        return fuse(_transformed(name, inner, argnums, has_aux, finish))
    several = isinstance(argnums, Sequence)
    wanted = [integer(each, f"{name}: argnums") for each in (argnums if several else [argnums])]  # type: ignore[union-attr]

    @functools.wraps(function, updated=())
    def transformed(*args: Any, **kwargs: Any) -> Any:
        if not all(-len(args) <= place < len(args) for place in wanted):
            raise TypeError(f"{name}: argnums is {argnums}, but there are {len(args)} positional argument(s)")
        places = [place % len(args) for place in wanted]
        if len(set(places)) < len(places):
            raise ValueError(f"{name}: argnums {argnums} names an argument twice")
        if _needs_fusing(args, kwargs):
            return fuse(once)(*args, **kwargs)
        return once(*args, **kwargs)

    def once(*args: Any, **kwargs: Any) -> Any:
        run = Run(name, function, args, kwargs, [place % len(args) for place in wanted], has_aux)
        return finish(run, lambda leaves: run.nested(leaves) if several else run.nested(leaves)[0])

    return transformed


def _gradients(run: Run) -> list[Any]:
    y = run.output
    if dtype_kind(y) != "f" or getattr(y, "shape", ()) != ():
        advice = (
            "Pass has_aux=True, or use vjp"
            if isinstance(y, (tuple, list))
            else "Sum it, or use vjp or jacobian"
        )
        advice = "Take its real part or its abs" if dtype_kind(y) == "c" else advice
        raise GradientError(
            f"{run.name}: the function must return a real floating scalar, not {describe(y)}. {advice}"
        )
    return run.pull([run.roots[0] and beside(y, 1)], once=True)


def grad(function: Function, /, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Return a function that gives the gradient of a real scalar function.

    Each gradient has the shape, dtype, device and chunks of its input. On Dask it is lazy. For a complex
    input it is ``df/dx - i df/dy``, as in JAX, so descend along its conjugate.

    Parameters
    ----------
    function : callable
        Array API code, which may use portensor's ops.
    argnums : int or sequence of int
        The positional arguments to differentiate: floating arrays or Python floats, which may be nested in
        lists, tuples and dicts. A sequence gives a tuple of gradients.
    has_aux : bool
        Whether the function returns ``(value, anything)``. The result is then ``(gradient, anything)``.

    Examples
    --------
    >>> def loss(params, x):
    ...     return ((params["w"] * x + params["b"]) ** 2).sum()
    >>> pt.grad(loss)({"w": np.ones(2), "b": 1.0}, np.asarray([1.0, 2.0]))
    {'w': array([ 4., 12.]), 'b': array(10.)}
    """

    def finish(run: Run, nested: Function) -> Any:
        gradient = nested(_gradients(run))
        return (gradient, run.aux) if has_aux else gradient

    return _transformed("grad", function, argnums, has_aux, finish)


def value_and_grad(function: Function, /, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Return a function that gives ``(value, gradient)``, from one run. The arguments are those of `grad`.

    With ``has_aux`` it gives ``((value, anything), gradient)``.

    Examples
    --------
    >>> pt.value_and_grad(pt.logsumexp)(np.zeros(2))
    (array(0.69314718), array([0.5, 0.5]))
    """

    def finish(run: Run, nested: Function) -> Any:
        return (run.output, run.aux) if has_aux else run.output, nested(_gradients(run))

    return _transformed("value_and_grad", function, argnums, has_aux, finish)


def _matching(name: str, what: str, tree: Any, structure: Any, values: Sequence[Any]) -> list[Any]:
    """Return the leaves of ``tree`` as arrays, having checked them against ``values``."""
    try:
        leaves = structure.flatten_up_to(tree)
        if any(isinstance(g, dict) for g in leaves):
            raise ValueError
    except ValueError:
        raise ValueError(f"{name}: {what} must be nested as {structure}, got {flattened(tree)[1]}") from None
    checked: list[Any] = []
    for g, y in zip(leaves, values, strict=True):
        if g is None or dtype_kind(y) not in ("f", "c") or not hasattr(y, "shape"):
            checked.append(None)
            continue
        g = g if isinstance(g, Proxy) or is_array(g) else beside(y, g)
        array_namespace(g, y)  # which refuses a mixture of libraries
        if tuple(g.shape) != tuple(y.shape):
            raise ValueError(f"{name}: {what} has shape {tuple(g.shape)}, but {tuple(y.shape)} is needed")
        checked.append(adopted(g))
    return checked


def vjp(function: Function, /, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Run a function, and return its output with a function that multiplies a cotangent by its Jacobian.

    The second takes a cotangent that is nested and shaped as the output is, and returns a tuple with one for
    each of ``primals``. It may be called any number of times. With ``has_aux`` there is a third result.

    Examples
    --------
    >>> y, pull = pt.vjp(lambda x: x**2, np.asarray([1.0, 2.0]))
    >>> pull(np.asarray([1.0, 10.0]))
    (array([ 2., 40.]),)
    """
    if not callable(function):
        raise TypeError(f"vjp: expected a function, got {type(function).__name__}")
    run = Run("vjp", function, primals, {}, range(len(primals)), has_aux, outlives_call=True)

    def pull(cotangent: Any) -> tuple[Any, ...]:
        given = _matching("vjp", "the cotangent", cotangent, run.output_structure, run.outputs)
        return run.nested(run.pull(given, once=False))

    return (run.output, pull, run.aux) if has_aux else (run.output, pull)


def hvp(function: Function, x: Any, v: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Multiply the Hessian of a real scalar function at ``x`` by ``v``, without forming the Hessian.

    ``v`` and the result are nested and shaped as ``x`` is. Further arguments go to the function, as the
    ``hessp`` of ``scipy.optimize.minimize`` passes them.

    Examples
    --------
    >>> pt.hvp(lambda x: (x**3).sum(), np.asarray([1.0, 2.0]), np.asarray([1.0, 0.5]))
    array([6., 6.])
    """
    if (inner := unfused(function)) is not None:
        return fuse(functools.partial(hvp, inner))(x, v, *args, **kwargs)
    slope = _transformed("hvp", function, 0, False, lambda run, nested: nested(_gradients(run)))

    def product(x: Any, v: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = Run("hvp", slope, (x, *args), kwargs, [0], False)
        return run.nested(run.pull(_matching("hvp", "v", v, run.output_structure, run.outputs), once=True))[0]

    return (fuse(product) if _needs_fusing((x, *args), kwargs) else product)(x, v, *args, **kwargs)


def _size(arrays: Sequence[Any]) -> int:
    return sum(math.prod(x.shape) for x in arrays)


def _rows(run: Run, outputs: Sequence[Any]) -> list[list[Any]]:
    """Return the Jacobian's block for each output and input, from one backward pass for each element."""
    blocks = []
    for place, y in enumerate(outputs):
        rows = []
        for index in np.ndindex(*y.shape):
            unit = np.zeros(tuple(y.shape))
            unit[index] = 1
            rows.append(
                run.pull([beside(y, unit) if i == place else None for i in range(len(outputs))], False)
            )
        blocks.append([_stacked([row[i] for row in rows], y, x) for i, x in enumerate(run.inputs)])
    return blocks


def _stacked(rows: list[Any], y: Any, x: Any) -> Any:
    if not rows:
        return array_namespace(x).zeros((*y.shape, *x.shape), dtype=x.dtype, device=backend_of(x).device(x))
    xp = array_namespace(*rows)
    return xp.reshape(xp.stack(rows), (*y.shape, *x.shape))


def _columns(run: Run, outputs: Sequence[Any]) -> list[list[Any]]:
    """The same from a pass for each element of the inputs, by going back through the linear backward pass."""
    zeros = [array_namespace(y).zeros_like(y) for y in outputs]
    transposed = Run(run.name, lambda gs: run.pull(gs, once=False), (zeros,), {}, [0], False)
    blocks = _rows(transposed, transposed.outputs)
    return [
        [_inputs_last(blocks[i][place], x) for i, x in enumerate(transposed.outputs)]
        for place in range(len(outputs))
    ]


def _inputs_last(block: Any, x: Any) -> Any:
    xp = array_namespace(block)
    return xp.astype(xp.permute_dims(block, (*range(x.ndim, block.ndim), *range(x.ndim))), x.dtype)


def jacobian(function: Function, /, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Return a function that gives the Jacobian of a function with real outputs.

    Each block has the shape of an output followed by that of an input. The blocks are nested as the inputs
    are, inside the nesting of the output. The function runs once, and there is then a pass for each element
    of the output or of the inputs, whichever are far fewer. ``jacobian(grad(f))`` is the Hessian.

    Examples
    --------
    >>> pt.jacobian(lambda x: x * x[0])(np.asarray([2.0, 3.0]))
    array([[4., 0.],
           [3., 2.]])
    """

    def finish(run: Run, nested: Function) -> Any:
        for y in run.outputs:
            if dtype_kind(y) != "f":
                raise GradientError(f"jacobian: the outputs must be real floating, but one is {describe(y)}")
        outputs = [y if hasattr(y, "shape") else beside(run.inputs[0], y) for y in run.outputs]
        real = all(dtype_kind(x) == "f" for x in run.inputs)
        by_columns = real and not run.customized and 2 * _size(run.inputs) + 2 < _size(outputs)
        blocks = (_columns if by_columns else _rows)(run, outputs)
        result = run.output_structure.unflatten([nested(each) for each in blocks])
        return (result, run.aux) if has_aux else result

    return _transformed("jacobian", function, argnums, has_aux, finish)
