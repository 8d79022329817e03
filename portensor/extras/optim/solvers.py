"""SciPy's solvers, which know one flat NumPy vector, for nested parameters on any backend."""

import math
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

from ...backends import array_namespace, backend_of
from ...backends.conversion import convert, to_numpy
from ...backends.registry import plain_like
from ...transforms import hvp, value_and_grad
from .leaves import dtype_of, floating_leaves, leaves_of

_USE_HESSIAN = ("newton-cg", "trust-ncg", "trust-krylov", "trust-constr")
_USE_NO_GRADIENT = ("nelder-mead", "powell", "cobyla", "cobyqa")


def _flat(arrays: Any) -> Any:
    """Join NumPy arrays into one float64 vector."""
    xp = array_namespace(plain_like(None))
    return xp.concat([xp.reshape(x, (-1,)) for x in leaves_of(arrays)[0].values()], dtype=xp.float64)


def _shaped_as(x: Any, values: Any) -> Any:
    values = convert(values.reshape(x.shape).astype(dtype_of(x)), like=x)
    return backend_of(x).xp.chunk_like(values, x)


def minimize(
    function: Callable[..., Any],
    params: Any,
    args: tuple[Any, ...] = (),
    method: str = "L-BFGS-B",
    **more: Any,
) -> Any:
    """Minimise ``function(params, *args)`` with ``scipy.optimize.minimize``, which needs SciPy.

    The gradient comes from `grad`, and for the methods that take them, products with the Hessian from `hvp`.
    The function gets parameters with the nesting, backend and dtypes of ``params``. SciPy's result is
    returned, with ``x`` and ``jac`` in that form too.

    Parameters
    ----------
    function : callable
        It returns a real scalar.
    params : arrays nested in lists, tuples, dicts and dataclasses
        Where to start. float32 or float64; SciPy's default tolerances suit float64.
    args : tuple
        Further arguments, such as the data, which may be Dask arrays.
    method : str
        One of SciPy's, apart from those that need the whole Hessian.
    more : keywords
        For SciPy, such as ``tol`` and ``options``. Its ``bounds``, ``constraints`` and ``callback`` see one
        flat vector of the arrays in order, with the keys of dicts sorted and fields as declared.

    Examples
    --------
    >>> def loss(params, x, y):
    ...     return ((params["slope"] * x + params["shift"] - y) ** 2).sum()
    >>> data = np.asarray([0.0, 1.0, 2.0]), np.asarray([1.0, 3.0, 5.0])
    >>> found = pt.optim.minimize(loss, {"slope": 0.0, "shift": 0.0}, data).x
    >>> print(f"{found['slope']:.3f} {found['shift']:.3f}")
    2.000 1.000
    """
    try:
        import scipy.optimize
    except ImportError as error:
        raise ImportError(
            f"minimize needs the scipy extra: pip install 'portensor[scipy]' ({error})"
        ) from error

    leaves, structure = floating_leaves("minimize: params", params)
    arrays, args = list(leaves.values()), args if isinstance(args, tuple) else (args,)
    if not arrays or (dtypes := set(map(dtype_of, arrays))) - {"float32", "float64"}:
        got = ", ".join(sorted(dtypes)) if arrays else "none"
        raise TypeError(f"minimize: params must hold float32 or float64 arrays, got {got}")
    spans = list(pairwise(accumulate([math.prod(x.shape) for x in arrays], initial=0)))
    both = value_and_grad(function)

    def nested(flat: Any) -> Any:
        return structure.unflatten(
            [_shaped_as(x, flat[a:b]) for x, (a, b) in zip(arrays, spans, strict=True)]
        )

    def value(flat: Any) -> float:
        return float(to_numpy(function(nested(flat), *args)))

    def with_gradient(flat: Any) -> tuple[float, Any]:
        found, gradient = to_numpy(both(nested(flat), *args))
        return float(found), _flat(gradient)

    if method.lower() in _USE_HESSIAN:
        more.setdefault("hessp", lambda x, v: _flat(to_numpy(hvp(function, nested(x), nested(v), *args))))
    jac = method.lower() not in _USE_NO_GRADIENT
    start = _flat(to_numpy(arrays))
    result = scipy.optimize.minimize(with_gradient if jac else value, start, method=method, jac=jac, **more)
    # trust-constr keeps the constraints' Jacobians under "jac", and the gradient under "grad".
    for name in result.keys() & {"x", "grad" if "grad" in result else "jac"}:
        result[name] = nested(result[name])
    return result
