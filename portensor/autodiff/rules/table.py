"""The table of rules, and how one is written.

A rule has a *pull* for each operand: a function that gives that operand's part of the cotangent. It names
what it needs as its parameters, and the tape keeps nothing else:

- ``g``, the result's cotangent, or a list of them, with None for the unused, if there are several results;
- ``y``, the result, and ``xp``, the namespace;
- any parameter of the function itself, with the function's default;
- ``shape`` and ``origin``, this operand's shape and device, and ``shapes``, the shapes of all by name.

A part may be larger or smaller than its operand by broadcasting, and of another dtype. An operand that is a
sequence of arrays gets a sequence of parts.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

Function = Callable[..., Any]


class Pull(NamedTuple):
    """A pull, with the names of its parameters but for ``g`` and ``xp``."""

    function: Function
    wants: tuple[str, ...]
    takes_namespace: bool


class Rule(NamedTuple):
    """The derivative of one function."""

    parameters: tuple[str, ...]
    #: By parameter. None stands for a derivative of 0.
    pulls: dict[str, Pull | None]
    #: Whether the result may be a view of the first operand.
    views: bool
    #: Whether the pulls are worth a kernel on large arrays.
    fuses: bool


RULES: dict[str, Rule] = {}
#: Functions that are differentiated by running them as other functions. Each takes the namespace first.
COMPOSITES: dict[str, Function] = {}
#: Functions whose derivative is 0 wherever it exists.
CONSTANT = frozenset(
    "bitwise_and bitwise_invert bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor "
    "all any argmax argmin argsort ceil check_indices count_nonzero empty_like equal floor floor_divide "
    "greater greater_equal isfinite isin isinf isnan less less_equal linalg.matrix_rank logical_and "
    "logical_not logical_or logical_xor nonzero not_equal ones_like round searchsorted signbit stop_gradient "
    "trunc zeros_like grid positions threefry".split()
)


def _pull(function: Function) -> Pull:
    code = function.__code__
    names = code.co_varnames[: code.co_argcount]
    return Pull(function, tuple([name for name in names if name not in ("g", "xp")]), "xp" in names)


def define(
    names: str, parameters: str, /, *, views: bool = False, fuses: bool = False, **pulls: Function | None
) -> None:
    """Give the functions in ``names`` a rule. ``parameters`` lists all of theirs, in order."""
    rule = Rule(
        tuple(parameters.split()),
        {name: function and _pull(function) for name, function in pulls.items()},
        views,
        fuses,
    )
    RULES.update(dict.fromkeys(names.split(), rule))


def composite(name: str) -> Callable[[Function], Function]:
    """Differentiate a function by running the decorated one in its place."""
    return lambda function: COMPOSITES.setdefault(name, function)


def is_complex(xp: Any, x: Any) -> bool:
    """Whether an array or a scalar is complex."""
    return bool(xp.isdtype(x.dtype, "complex floating")) if hasattr(x, "dtype") else isinstance(x, complex)


def conj(xp: Any, x: Any) -> Any:
    """Return the conjugate, which for a real array is the array."""
    return xp.conj(x) if is_complex(xp, x) else x


def along(axis: int, item: Any) -> tuple[Any, ...]:
    """Return the key that takes ``item`` along an axis, counted from the front."""
    return (*[slice(None)] * axis, item, ...)


def zeros(xp: Any, shape: Any, like: Any) -> Any:
    """Return zeros with the dtype and the device of ``like``."""
    return xp.zeros(tuple(shape), dtype=like.dtype, device=getattr(like, "device", None))


def resized(xp: Any, x: Any, axis: int, size: int) -> Any:
    """Cut an axis to ``size``, or extend it with zeros."""
    axis %= x.ndim
    if size <= x.shape[axis]:
        return x if size == x.shape[axis] else x[along(axis, slice(size))]
    rest = zeros(xp, (*x.shape[:axis], size - x.shape[axis], *x.shape[axis + 1 :]), x)
    return xp.concat([x, rest], axis=axis)
