"""The array library's own promotion, found by trying it, so that traced code means what it meant untraced."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..backends import Backend, backend_of
from ..base.dtypes import KIND, SCALAR_KINDS, integer_range
from ..ir.trace import NotRecordable
from ..primitives.elementwise import ASTYPE
from .array import TracedArray, apply, lift
from .namespace import namespace_for
from .scope import SEQUENCES, traced_in

_found: dict[tuple[Any, ...], str | None] = {}
_PYTHON_TYPES = {"b": bool, "f": float, "c": complex}


def backend_beside(arrays: Sequence[TracedArray]) -> Backend:
    """Return the backend that runs a call on some traced arrays."""
    backend = arrays[0].backend
    for x in arrays[1:]:
        if x.backend is not backend:
            if {x.backend.name, backend.name} != {"numpy", "dask"}:
                raise NotRecordable("a mixture of libraries")
            backend = backend if backend.lazy else x.backend
    return backend


def as_array(x: Any, like: Any) -> TracedArray:
    """Return an array, a scalar or a nested list as a traced array, beside ``like``."""
    if isinstance(x, TracedArray) or not (isinstance(x, (*SEQUENCES, range)) or type(x) in SCALAR_KINDS):
        return lift(x)
    backend = backend_of(np.empty(0)) if like.backend.lazy and not traced_in([x]) else like.backend
    return lift(namespace_for(backend).asarray(x, device=like.device))


def operands(args: Sequence[Any]) -> list[Any]:
    """Return scalars as they are, and anything else as a traced array."""
    return [
        x
        if isinstance(x, TracedArray) or type(x) in SCALAR_KINDS or isinstance(x, np.generic)
        else as_array(x, traced_in(args)[0])
        for x in args
    ]


def result_dtype(function: Callable[..., Any], args: Sequence[Any]) -> str:
    """Return the dtype that the library's ``function`` gives for traced arrays and scalars like these."""
    arrays = [x for x in args if isinstance(x, TracedArray)]
    backend = backend_beside(arrays)
    # Rank matters, as torch's operators ignore the dtype of a 0-d operand.
    kinds = [(x.dtype_name, bool(x.shape)) if isinstance(x, TracedArray) else type(x) for x in args]
    default = None if KIND[arrays[0].dtype_name] == "f" else backend.default_dtype("f", arrays[0])
    key = (backend, default, function, *kinds)
    if key not in _found:
        _found[key] = backend.without_warnings(_probe, backend, function, kinds)
    dtype = _found[key]
    if dtype is None:
        raise NotRecordable("these dtypes")
    return dtype


def _probe(backend: Backend, function: Callable[..., Any], kinds: Sequence[Any]) -> str | None:
    try:
        samples = [
            backend.xp.ones((1, 1) if kind[1] else (), dtype=backend.dtypes[kind[0]])
            if isinstance(kind, tuple)
            else kind(1)
            for kind in kinds
        ]
        return backend.names.get(function(*samples).dtype)
    except Exception:  # The library refuses such operands, and will say why when it gets the real ones.
        return None


def cast(x: Any, dtype: str) -> Any:
    """Return a traced array or a scalar as an operand of ``dtype``."""
    if isinstance(x, TracedArray):
        return x if x.dtype_name == dtype else apply(ASTYPE, (x,), dtype)
    value, kind = x.item() if isinstance(x, np.generic) else x, KIND[dtype]
    if dtype == "bfloat16" and type(value) is int:  # Before ml_dtypes 0.7, a float would widen the result.
        return value
    if kind not in "iu":
        return _PYTHON_TYPES[kind](value)
    low, high = integer_range(dtype)
    if not isinstance(value, int) or not low <= value <= high:
        raise NotRecordable("an integer out of range")  # Libraries differ: some raise, some wrap.
    return int(value)


def dtype_name(backend: Backend, dtype: Any) -> str:
    """Return the name of a dtype that a user gave."""
    for name, candidate in backend.dtypes.items():
        if candidate == dtype:  # not a lookup: np.float32 equals its dtype, but hashes differently
            return name
    raise NotRecordable("a dtype")
