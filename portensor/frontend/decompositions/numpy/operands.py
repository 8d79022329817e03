"""The kinds of argument that NumPy's functions take, and NumPy's rules for their dtypes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ....base.dtypes import INEXACT, SCALAR_KINDS
from ....base.shapes import one_axis
from ....ir.trace import NotRecordable, concrete
from ...array import TracedArray, lift
from ...promotion import as_array, cast, dtype_name
from ...scope import SEQUENCES, traced_in

#: What NumPy would pass through ``asarray``. It arrives as a traced array.
Array: TypeAlias = Any
#: A sequence of those.
Arrays: TypeAlias = Any
#: The same as `Array`, except that a Python scalar stays one, and so does not widen a dtype.
Operand: TypeAlias = Any
#: An argument that arrives as it was given.
Raw: TypeAlias = Any
_LITERALS = (*SCALAR_KINDS, *SEQUENCES, range)


def array(x: Any) -> Any:
    """Return an array, a scalar or a nested list as a traced array."""
    if isinstance(x, TracedArray):
        return x
    if isinstance(x, SEQUENCES) and (found := traced_in(x)):
        items = list(map(array, x))
        return as_array(promoted(*items), found[0])
    return lift(np.asarray(x) if type(x) in _LITERALS or isinstance(x, np.generic) else x)


def operand(x: Any) -> Any:
    """Return a Python scalar as it is, and anything else as a traced array."""
    return x if type(x) in SCALAR_KINDS else array(x)


def known(x: TracedArray) -> Any:
    """Return the values of an array. Under `jit`, those of a captured array are known, but of no result."""
    require(not x.backend.lazy, "a lazy option")
    return concrete(x.value, "An array that is given as an option")


def option(x: Any) -> Any:
    """Return an argument that decides a shape or a method, with Python values in place of arrays."""
    if isinstance(x, TracedArray):
        return known(x).tolist()
    return type(x)(map(option, x)) if type(x) in SEQUENCES else x


CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "Array": array,
    "Arrays": lambda items: list(map(array, items)),
    "Operand": operand,
    "Raw": lambda x: x,
}


def require(condition: object, otherwise: str) -> None:
    """Leave the call to NumPy unless a condition holds."""
    if not condition:
        raise NotRecordable(otherwise)


def common_dtype(*operands: Any) -> str:
    """Return the dtype that NumPy promotes some arrays and Python scalars to."""
    return str(np.result_type(*[getattr(x, "dtype", x) for x in operands]).name)


def as_dtype(x: Any, dtype: str) -> Any:
    """Return an array or a Python scalar as an array of a dtype."""
    return cast(x, dtype) if isinstance(x, TracedArray) else lift(np.asarray(cast(x, dtype), dtype))


def promoted(*operands: Any) -> list[Any]:
    """Return arrays and Python scalars as arrays of their common dtype."""
    dtype = common_dtype(*operands)
    return [as_dtype(x, dtype) for x in operands]


def inexact(x: Any) -> Any:
    """Return integers and booleans as float64, and anything else as it is."""
    return x if x.dtype_name in INEXACT else cast(x, "float64")


def in_dtype(x: Any, dtype: Any, casting: Any = "same_kind") -> Any:
    """Apply a ``dtype`` argument, which may be None."""
    if dtype is None:
        return x
    require(np.can_cast(x.dtype, dtype, casting), "a cast that NumPy refuses")
    return cast(x, dtype_name(x.backend, np.dtype(dtype)))


def copied(xp: Any, x: Any) -> Any:
    """Return an array that shares no memory with an operand."""
    return xp.astype(x, x.dtype)


def flat(xp: Any, x: Any) -> Any:
    """Return an array as a vector."""
    return x if x.ndim == 1 else xp.reshape(x, (math.prod(x.shape),))


def along(xp: Any, x: Any, axis: int | None) -> tuple[Any, int]:
    """Return an array and one of its axes, where None stands for the only axis of the flattened array."""
    return (flat(xp, x), 0) if axis is None else (x, one_axis(axis, x.shape))


def as_rows(xp: Any, x: Any, axes: Sequence[int]) -> Any:
    """Merge some axes into a new last one."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    shape = (*[x.shape[axis] for axis in kept], math.prod([x.shape[axis] for axis in axes]))
    return xp.reshape(xp.permute_dims(x, (*kept, *axes)), shape)


def reduced_shape(x: Any, axes: Sequence[int], keepdims: bool) -> tuple[int, ...]:
    """Return the shape of a reduction."""
    return tuple([1 if axis in axes else n for axis, n in enumerate(x.shape) if keepdims or axis not in axes])
