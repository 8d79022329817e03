"""Restates the calls that involve stand-ins for numbers and selections, in terms of traced arrays alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...backends import Backend, backend_of
from ...backends.registry import is_array_or_tracer
from ...base.dtypes import BITS, KIND, RANK, promote
from ...base.slicing import items_of
from ...replay.trace import PARTS
from ..array import OPTIONS, TracedArray
from ..calls import standard_forms
from ..scope import Invocation
from .numbers import Number, fixed, holds_numbers
from .selections import Selection, is_elementwise, is_unknown_mask

_PLAIN = OPTIONS - {slice} | {TracedArray}
#: The exponents that are worth a recording of their own.
_QUICK_POWERS = (-1, 0.5, 1, 2, 3, 4)
#: By function, the places of the arguments that may be run-time numbers of their own dtype.
_VALUES = {
    "asarray": (0,),
    "array": (0,),
    "fill": (1,),
    "full": (1,),
    "full_like": (1,),
    "stack": (0,),
    "linspace": (0, 1),
}


def _own_dtype(x: Number, backend: Backend, like: Any) -> str:
    if isinstance(x.value, np.generic):
        return x.value.dtype.name
    dtype = backend.default_dtype("i" if type(x.value) is int else "f", like)
    return promote([dtype, "complex64"]) if type(x.value) is complex else dtype


def _beside(scope: Any, x: Number, backend: Backend, others: Sequence[Any]) -> Any:
    """Return a number as an array that promotes as it would: a Python number raises the kind alone."""
    if not x.varies:
        return x.value
    dtypes = [backend_of(each).names.get(each.dtype, "bool") for each in others if is_array_or_tracer(each)]
    widest = max(dtypes, key=lambda name: (RANK[KIND[name]], BITS[name]), default="bool")
    dtype = _own_dtype(x, backend, scope.trace.like)
    weak = not isinstance(x.value, np.generic) or backend.name != "numpy"
    if weak and RANK[KIND[widest]] >= RANK[KIND[dtype]]:
        dtype = widest if KIND[dtype] == "c" else PARTS.get(widest, widest)
    elif weak and KIND[dtype] == "c" and KIND[widest] == "f":
        dtype = promote([widest, "complex64"])
    if KIND[dtype] in "iu" and not (np.iinfo(dtype).min <= x <= np.iinfo(dtype).max):  # type: ignore[operator]
        return x.fixed()
    return scope.number(x, backend, dtype)


def _as_values(scope: Any, x: Any, backend: Backend) -> Any:
    if type(x) is Number:
        return scope.number(x, backend, _own_dtype(x, backend, scope.trace.like)) if x.varies else x.value
    return type(x)([_as_values(scope, each, backend) for each in x]) if type(x) in (list, tuple) else x


def _key(scope: Any, key: Any, backend: Backend) -> Any:
    """An integer that varies is an index array. The bounds of slices decide sizes, so they are fixed."""
    items = [
        scope.number(x, backend, "int64")
        if type(x) is Number and x.varies and isinstance(x, (int, np.integer))
        else fixed(x)
        for x in items_of(key)
    ]
    return tuple(items) if type(key) is tuple else items[0]


def _holds_scalars(x: Any) -> bool:
    """Whether an argument is a NumPy scalar, or has one in it."""
    if type(x) is slice:
        return any(map(_holds_scalars, (x.start, x.stop, x.step)))
    return issubclass(type(x), np.generic) or (type(x) in (list, tuple) and any(map(_holds_scalars, x)))


def restated_call(scope: Any, call: Invocation) -> Any:
    """Return a call whose arguments are arrays and plain options, or else its result."""
    name, host, args, kwargs, backend, _ = call
    if name == "getitem" and is_unknown_mask(*args):
        return Selection.of(*args)
    given = (*args, *kwargs.values()) if kwargs else args
    if _PLAIN.issuperset(map(type, given)):
        return call
    for x in given:
        if type(x) is Selection:
            return x.call(name.lstrip("."), host, args, kwargs, call.native)
        scope.captures.derives |= _holds_scalars(x)
    if not any(map(holds_numbers, given)):
        return call
    if name == "getitem":
        return call._replace(args=(args[0], _key(scope, args[1], backend)))
    examples = call._replace(args=[x.value if type(x) is Number else x for x in args])
    names = {name.strip("._"), *[form.name for form, _ in standard_forms(examples)]}
    if (places := _VALUES.get(name.strip("._"))) is not None:
        args = [
            _as_values(scope, x, backend) if place in places else fixed(x) for place, x in enumerate(args)
        ]
    elif "round" not in names and (
        any(map(is_elementwise, names)) or (isinstance(host, np.ufunc) and not host.signature)
    ):
        arrays = [x for x in (given[1:] if "where" in names else given) if type(x) is not Number]
        if (
            not names.isdisjoint(("pow", "power"))
            and type(args[-1]) is Number
            and args[-1].apply(_QUICK_POWERS.__contains__, args[-1:])
        ):
            args[-1].fixed()

        def operand(x: Any) -> Any:
            return _beside(scope, x, backend, arrays) if type(x) is Number else fixed(x)

        return call._replace(
            args=list(map(operand, args)), kwargs={key: operand(x) for key, x in kwargs.items()}
        )
    return call._replace(args=fixed(tuple(args)), kwargs={key: fixed(x) for key, x in kwargs.items()})


def restated_item(scope: Any, target: TracedArray, key: Any, value: Any) -> tuple[Any, Any] | None:
    """The same for the key and the value of an assignment. It gives None if it has made that."""
    if type(value) is Selection:
        value.assign(target, key)
        return None
    if type(value) is Number:
        value = _beside(scope, value, target.backend, [target])
    elif holds_numbers(value):
        value = _as_values(scope, value, target.backend)
    scope.captures.derives |= _holds_scalars(key) or _holds_scalars(value)
    return _key(scope, key, target.backend) if holds_numbers(key) else key, value
