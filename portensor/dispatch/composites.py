"""For public functions that are not ops themselves: their errors and their operands, as ops have them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

from ..backends import Proxy, array_namespace
from ..backends.registry import selecting
from ..base.shapes import AxisError
from .operands import Domain, resolve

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
