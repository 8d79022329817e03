"""A library's attributes and functions that read an array's type and layout, and none of its values."""

from typing import Any

from ..base.dtypes import BITS
from ..ir.trace import Tracer, concrete, ground
from .array import TracedArray
from .scope import Invocation
from .views import blank_like, strides_in_memory

_NAMES = (
    "_meta chunks chunksize dim element_size flags is_complex is_contiguous is_cpu is_cuda is_floating_point "
    "iscomplexobj isrealobj itemsize layout nbytes ndim npartitions numblocks numel requires_grad shape size "
    "stride strides "
    "is_meta is_mps is_nested is_quantized is_sparse diag_indices_from tril_indices_from triu_indices_from"
).split()
METADATA = frozenset([*_NAMES, *[f".{name}" for name in _NAMES]])
#: These create an array, and read no more than that of their first argument.
LIKE = frozenset("empty_like full_like new_empty new_full new_ones new_zeros ones_like zeros_like".split())


def described(call: Invocation, value: Any) -> Any:
    """Answer such a call about a value."""
    array = ground(value)
    if (
        call.name.lstrip(".") in ("stride", "strides")
        and isinstance(array, Tracer)
        and not array.backend.lazy
    ):
        # A blank's gaps differ.
        unit = BITS[value.dtype_name] // 8 if call.name.endswith("s") else 1
        strides = tuple([unit * stride for stride in strides_in_memory(value)])
        axes = [axis for axis in (*call.args[1:], *call.kwargs.values()) if axis is not None]
        return strides[axes[0]] if axes else strides
    if isinstance(array, Tracer) or array.shape != value.shape:
        x = TracedArray(value)
        array = concrete(value, call.name, False) if x.backend.lazy else blank_like(x)
    return call.host(array, *call.args[1:], **call.kwargs)
