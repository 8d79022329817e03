"""The table of decompositions.

Each takes the library's own function and the call's arguments, in which every array is traced. If it raises,
the library's function runs instead. So it covers only what it can reproduce, and errors are the library's
own.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ...ir.primitive import PRIMITIVES, Primitive
from ..array import TracedArray, apply, lift

Function = Callable[..., Any]


class Decomposition(NamedTuple):
    """One function of the namespace."""

    function: Function
    #: Whether the library may give a view of an operand.
    views: bool = False
    #: Whether the compiler gains from it. If not, only derivatives and batches use it.
    fuses: bool = True
    #: Whether NumPy gives an array, rather than a scalar, when the result has no axes.
    array: bool = False
    #: Whether each result belongs to the operand in its place, and not to the first.
    paired: bool = False


_TABLE: dict[str, Decomposition] = {}


def decomposes(names: str, **traits: bool) -> Callable[[Function], Function]:
    """Enter a function in the table under some names."""

    def enter(function: Function) -> Function:
        _TABLE.update(dict.fromkeys(names.split(), Decomposition(function, **traits)))
        return function

    return enter


def as_called(primitive: Primitive) -> Function:
    """Return the decomposition of a function that takes a primitive's operands and then its parameters."""

    def function(host: Any, *args: Any) -> Any:
        count = len(args) - primitive.param_count
        arrays = list(map(lift, args[:count]))
        dtype = (
            index_dtype(arrays[0]) if primitive.dtype == "index" else primitive.dtype or arrays[0].dtype_name
        )
        return apply(primitive, arrays, "" if primitive.shape is None else dtype, *args[count:])

    return function


def decomposition_of(name: str) -> Decomposition | None:
    """Look a function up. A primitive with a portable definition needs no entry."""
    if name not in _TABLE and (primitive := PRIMITIVES.get(name)) is not None and primitive.portable:
        return Decomposition(as_called(primitive), primitive.kind == "view", primitive.kind != "library")
    return _TABLE.get(name)


def index_dtype(like: TracedArray) -> str:
    """Return the default integer dtype beside an array."""
    return like.backend.default_dtype("i", like)
