"""``grad`` and its relatives."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ..backends.staging import uncompiled
from ..base.labelled import unlabelled
from ..base.shapes import integer
from ..ir.errors import GradientError
from .linearization import Linearization, matching, nested, value_from_outside
from .session import Session, beside, check_callable, describe, dtype_kind, recorded_like

Function = Callable[..., Any]
Argnums = int | Sequence[int]


def transformed(
    name: str, function: Function, argnums: Argnums, has_aux: bool, derive: Function, assemble: Function
) -> Function:
    """Return the function that linearizes ``function``, and gives ``assemble(output, derivatives, aux)``.

    ``derive(session, run)`` gives a list of rows, each with a value for every input.
    """
    check_callable(name, function)
    several = isinstance(argnums, Sequence)
    wanted = [integer(each, f"{name}: argnums") for each in (argnums if several else [argnums])]  # type: ignore[union-attr]

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        places = wanted
        if wanted != [0] or not args:
            if not all(-len(args) <= place < len(args) for place in wanted):
                raise TypeError(
                    f"{name}: argnums is {argnums}, but there are {len(args)} positional argument(s)"
                )
            places = [place % len(args) for place in wanted]
            if len(set(places)) < len(places):
                raise ValueError(f"{name}: argnums {argnums} names an argument twice")
        with Session(name, args, kwargs) as session:
            run = Linearization(session, function, places, has_aux)
            try:
                rows = [list(map(session.fresh, row)) for row in derive(session, run)]
            finally:
                run.trace.free()
            if name != "value_and_grad":  # so that it is not computed
                run.outputs = []
        derivatives = []
        for row in rows:
            trees = nested(run.structures, list(map(session.deliver_value, row)))
            derivatives.append(tuple(trees) if several else trees[0])
        aux = run.aux_structure.unflatten(map(session.deliver, run.aux)) if has_aux else None
        return assemble(run.output_structure, list(map(session.deliver, run.outputs)), derivatives, aux)

    return recorded_like(function, uncompiled(call), name, argnums, has_aux)


def _gradients(session: Session, run: Linearization) -> list[list[Any]]:
    y = unlabelled(run.output_structure.unflatten(run.outputs))
    if dtype_kind(y) != "f" or getattr(y, "shape", ()) != ():
        several = isinstance(y, (tuple, list))
        advice = "Pass has_aux=True, or use vjp" if several else "Sum it, or use vjp or jacobian"
        advice = "Take its real part or its abs" if dtype_kind(y) == "c" else advice
        raise GradientError(
            f"{session.name}: the function must return a real floating scalar, not {describe(y)}. {advice}"
        )
    return [run.pull([run.roots[0] and beside(y, 1)], once=True)]


def _gradient(name: str, function: Function, argnums: Argnums, has_aux: bool) -> Function:
    def assemble(structure: Any, outputs: Any, derivatives: Any, aux: Any) -> Any:
        return (derivatives[0], aux) if has_aux else derivatives[0]

    return transformed(name, function, argnums, has_aux, _gradients, assemble)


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
        lists, tuples, dicts and dataclasses. A sequence gives a tuple of gradients.
    has_aux : bool
        Whether the function returns ``(value, anything)``. The result is then ``(gradient, anything)``.

    Examples
    --------
    >>> def loss(params, x):
    ...     return ((params["w"] * x + params["b"]) ** 2).sum()
    >>> pt.grad(loss)({"w": np.ones(2), "b": 1.0}, np.asarray([1.0, 2.0]))
    {'w': array([ 4., 12.]), 'b': array(10.)}
    """
    return _gradient("grad", function, argnums, has_aux)


def value_and_grad(function: Function, /, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Return a function that gives ``(value, gradient)``, from one run. The arguments are those of `grad`.

    With ``has_aux`` it gives ``((value, anything), gradient)``.

    Examples
    --------
    >>> pt.value_and_grad(pt.logsumexp)(np.zeros(2))
    (array(0.69314718), array([0.5, 0.5]))
    """

    def assemble(structure: Any, outputs: Any, derivatives: Any, aux: Any) -> Any:
        value = structure.unflatten(outputs)
        return (value, aux) if has_aux else value, derivatives[0]

    return transformed("value_and_grad", function, argnums, has_aux, _gradients, assemble)


def _pulled(session: Session, run: Linearization, what: str, cotangent: Any, once: bool) -> list[Any]:
    given = matching(session.name, what, cotangent, run.output_structure, run.outputs)
    gradients = run.pull([value_from_outside(session, g) for g in given], once)
    return list(map(session.fresh, gradients))


@uncompiled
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
    check_callable("vjp", function)
    with Session("vjp", primals, {}) as session:
        run = Linearization(session, function, range(len(primals)), has_aux, outlives=True)
    output = run.output_structure.unflatten(map(session.deliver, run.outputs))
    detaches = session.detaches

    @uncompiled
    def pull(cotangent: Any) -> tuple[Any, ...]:
        with Session("vjp", (cotangent,), {}) as back:
            back.detaches = detaches
            back.defer_like(run.inputs)
            gradients = _pulled(back, run, "the cotangent", cotangent, once=False)
        return tuple(nested(run.structures, list(map(back.deliver_value, gradients))))

    if has_aux:
        return output, pull, run.aux_structure.unflatten(map(session.deliver, run.aux))
    return output, pull


@uncompiled
def hvp(function: Function, x: Any, v: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Multiply the Hessian of a real scalar function at ``x`` by ``v``, without forming the Hessian.

    ``v`` and the result are nested and shaped as ``x`` is. Further arguments go to the function, as the
    ``hessp`` of ``scipy.optimize.minimize`` passes them.

    Examples
    --------
    >>> pt.hvp(lambda x: (x**3).sum(), np.asarray([1.0, 2.0]), np.asarray([1.0, 0.5]))
    array([6., 6.])
    """
    slope = _gradient("hvp", function, 0, False)
    with Session("hvp", (x, *args), kwargs, beside=v) as session:
        run = Linearization(session, slope, [0])
        try:
            products = _pulled(session, run, "v", v, once=True)
        finally:
            run.trace.free()
        run.outputs = []
    return nested(run.structures, list(map(session.deliver_value, products)))[0]
