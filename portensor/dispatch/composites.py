"""For public functions that are not ops themselves: their errors and their operands, as ops have them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

from ..backends import LITERALS, Proxy, array_namespace, backend_of
from ..backends.registry import is_array, selecting
from ..base.shapes import AxisError
from .operands import Domain, resolve, widest

P = ParamSpec("P")
R = TypeVar("R")


def put_name(name: str, error: Exception) -> None:
    """Put a name in front of a plain error's message, once."""
    if type(error) in (TypeError, ValueError, IndexError, AxisError) and len(error.args) == 1:
        error.args = (f"{name}: " + str(error).removeprefix(f"{name}: "),)


def named(function: Callable[P, R]) -> Callable[P, R]:
    """Put a function's name in front of its errors, or a constructor's class."""
    name = function.__qualname__.removesuffix(".__init__").rpartition(".")[2]

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            if (elsewhere := selecting((*args, *kwargs.values()))) is not None:
                with elsewhere:
                    return function(*args, **kwargs)
            return function(*args, **kwargs)
        except (TypeError, ValueError, IndexError) as error:
            put_name(name, error)
            raise

    return call


def beside(x: Any, value: Any) -> Any:
    """Return a float or a list of them as an array on the device of ``x``, and anything else as it is.

    An op would do the same for an ``Unpromoted`` operand, but more slowly, and through NumPy, which
    ``torch.compile`` cannot follow.
    """
    items = value if type(value) in (list, tuple) else [value]
    plain = isinstance(x, Proxy) or (is_array(x) and not isinstance(x, LITERALS))
    if not plain or not all(type(each) in (int, float) for each in items):
        return value
    backend = backend_of(x)
    return backend.asarray(value, widest(backend, "f", x), x)


def promoted(domain: Domain, operands: Mapping[str, Any], **indices: Any) -> list[Any]:
    """Return operands, in the dtype of an op's result, and then indices, all as arrays of one backend."""
    typing, arrays = resolve(domain, {**operands, **indices}, dict.fromkeys(indices, "Index"), ())
    if plain := [x for x in arrays.values() if not isinstance(x, Proxy)]:
        typing.backend.check(plain)
    dtype = typing.backend.dtypes[typing.result]
    for name in operands:
        if (x := arrays[name]).dtype != dtype:
            arrays[name] = array_namespace(x).astype(x, dtype)
    return [arrays[name] for name in (*operands, *indices)]
