"""The host library's own promotion, found by trying it, so that traced code means what it meant untraced."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..backends.dtypes import KIND, SCALAR_KINDS, integer_range
from .primitives import ASTYPE
from .trace import NotRecordable, Scalar, Traced
from .trace import PrimitiveTrace as Trace

_found: dict[tuple[Any, ...], str | None] = {}


def operand(trace: Trace, x: Any) -> Any:
    """Return a scalar as it is, and anything else as a tracer of ``trace``."""
    return x if type(x) in SCALAR_KINDS or isinstance(x, np.generic) else trace.lift(x)


def result_dtype(trace: Trace, function: Callable[..., Any], operands: Sequence[Any]) -> str:
    """Return the dtype that the host's ``function`` gives for tracers and scalars like these."""
    # Rank matters, as torch's operators ignore the dtype of a 0-d operand.
    kinds = [(x.dtype_name, bool(x.shape)) if isinstance(x, Traced) else type(x) for x in operands]
    key = (trace.backend, trace.default_float, function, *kinds)
    if key not in _found:
        _found[key] = _probe(trace, function, kinds)
    dtype = _found[key]
    if dtype is None:
        raise NotRecordable
    return dtype


def _probe(trace: Trace, function: Callable[..., Any], kinds: Sequence[Any]) -> str | None:
    backend = trace.backend
    try:
        samples = [
            backend.xp.ones((1, 1) if kind[1] else (), dtype=backend.dtypes[kind[0]])
            if isinstance(kind, tuple)
            else kind(1)
            for kind in kinds
        ]
        return backend.names.get(function(*samples).dtype)
    except Exception:  # The host refuses such operands, and will say why when it gets the real ones.
        return None


def cast(trace: Trace, x: Any, dtype: str) -> Any:
    """Return a tracer or a scalar as an operand of ``dtype``."""
    if isinstance(x, Traced):
        return x if x.dtype_name == dtype else trace.apply(ASTYPE, (x,), dtype)
    value = x.item() if isinstance(x, np.generic) else x
    kind = KIND[dtype]
    if kind in "iu":
        low, high = integer_range(dtype)
        if not isinstance(value, int) or not low <= value <= high:
            raise NotRecordable  # hosts differ: some raise, some wrap
        return Scalar(int(value), dtype)
    return Scalar({"b": bool, "f": float, "c": complex}[kind](value), dtype)
