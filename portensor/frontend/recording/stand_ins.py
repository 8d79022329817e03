"""Restates the calls that involve stand-ins for numbers and selections, in terms of traced arrays alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...backends import Backend, backend_of
from ...backends.registry import is_array_or_tracer
from ...base.dtypes import BITS, KIND, RANK
from ...base.slicing import items_of
from ...replay.trace import PARTS
from ..array import OPTIONS, TracedArray
from ..calls import standard_forms
from ..scope import Invocation
from .numbers import Number, fixed, holds_numbers
from .selections import Selection, is_elementwise, is_unknown_mask

_PLAIN = OPTIONS - {slice} | {TracedArray}
#: By function, the places of the arguments that may be run-time numbers of their own dtype.
_VALUES = {"asarray": (0,), "array": (0,), "full": (1,), "full_like": (1,), "stack": (0,), "linspace": (0, 1)}


def _own_dtype(x: Number, backend: Backend, like: Any) -> str:
    if isinstance(x.value, np.generic):
        return x.value.dtype.name
    return backend.default_dtype("i" if type(x.value) is int else "f", like)


def _beside(scope: Any, x: Number, backend: Backend, others: Sequence[Any]) -> Any:
    """Return a number as an array that promotes as it would: a Python number raises the kind alone."""
    if not x.varies:
        return x.value
    dtypes = [backend_of(each).names.get(each.dtype, "bool") for each in others if is_array_or_tracer(each)]
    widest = max(dtypes, key=lambda name: (RANK[KIND[name]], BITS[name]), default="bool")
    dtype = _own_dtype(x, backend, scope.trace.like)
    weak = not isinstance(x.value, np.generic) or backend.name != "numpy"
    if weak and RANK[KIND[widest]] >= RANK[KIND[dtype]]:
        dtype = PARTS.get(widest, widest)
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
            return x.call(name.lstrip("."), host, args, kwargs)
        scope.captures.derives |= type(x) is not Number and isinstance(x, np.generic)
    if not any(map(holds_numbers, given)):
        return call
    if name == "getitem":
        return call._replace(args=(args[0], _key(scope, args[1], backend)))
    forms = [
        name,
        *[
            form.name
            for form, _ in standard_forms(
                call._replace(args=[getattr(x, "value", x) if type(x) is Number else x for x in args])
            )
        ],
    ]
    if name in _VALUES or name == ".fill":
        places = _VALUES.get(name, (1,))
        args = [
            _as_values(scope, x, backend) if place in places else fixed(x) for place, x in enumerate(args)
        ]
    elif (isinstance(host, np.ufunc) and not host.signature) or any(
        is_elementwise(each.rstrip("_")) for each in forms
    ):
        others = args[1:] if "where" in forms else args
        args = [
            _beside(scope, x, backend, [each for each in others if type(each) is not Number])
            if type(x) is Number and "round" not in forms
            else fixed(x)
            for x in args
        ]
    else:
        args = fixed(tuple(args))
    return call._replace(args=args, kwargs={option: fixed(x) for option, x in kwargs.items()})


def restated_item(scope: Any, target: TracedArray, key: Any, value: Any) -> tuple[Any, Any] | None:
    """The same for the key and the value of an assignment. It gives None if it has made that."""
    if type(value) is Selection:
        value.assign(target, key)
        return None
    if type(value) is Number:
        value = _beside(scope, value, target.backend, [target])
    elif holds_numbers(value):
        value = _as_values(scope, value, target.backend)
    scope.captures.derives |= isinstance(value, np.generic)
    return _key(scope, key, target.backend) if holds_numbers(key) else key, value
