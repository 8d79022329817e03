"""``take`` and ``embedding`` of a quantized array, which expand only what they take."""

from __future__ import annotations

import math
from typing import Any

from ...backends import Array, Index, Shape, array_namespace
from ...base.containers import refuse_containers
from ...base.shapes import one_axis, resized
from ...core.gather import THREADED_SIZE, checked
from ...dispatch import op
from ..nn.layers import looked_up
from .array import QuantizedArray
from .converting import at_least_float32, scaled
from .layout import Blocks, picked, unpacked


def _slices(limits: Any, codes: Any, indices: Any, axis: int, blocks: Blocks, bits: int, format: str) -> Any:
    """Return the values of the slices at checked indices of any rank."""
    xp, (shape, block) = array_namespace(limits, codes, indices), blocks
    flat = xp.reshape(indices, (count := math.prod(indices.shape),))
    if axis == len(shape) - 1:
        signed = picked(codes, bits, flat)
    else:
        signed = unpacked(xp.gather(codes, flat, axis), bits, shape[-1])
    own = xp.gather(limits, flat // block[axis] if block[axis] > 1 else flat, axis)
    taken = Blocks(resized(shape, axis, count), resized(block, axis, 1))
    values = xp.astype(scaled(at_least_float32(own), signed, taken, bits, format), limits.dtype, copy=False)
    return xp.reshape(values, (*shape[:axis], *indices.shape, *shape[axis + 1 :]))


# These are "ordered" so that the decorator does not widen the limits of the whole table.
@op("ordered", fuse_from=THREADED_SIZE)
def _take(
    limits: Array, codes: Index, indices: Index, axis: int, shape: Shape, block: Shape, bits: int, format: str
) -> Array:
    axis = one_axis(axis, shape)
    indices = checked(indices, shape[axis])
    result: Array = _slices(limits, codes, indices, axis, Blocks(shape, block), bits, format)
    return result


@op("ordered", fuse_from=THREADED_SIZE)
def _embedding(
    limits: Array,
    codes: Index,
    ids: Index,
    padding_idx: int | None,
    shape: Shape,
    block: Shape,
    bits: int,
    format: str,
) -> Array:
    def rows_at(ids: Index) -> Any:
        return _slices(limits, codes, ids, 0, Blocks(shape, block), bits, format)

    result: Array = looked_up(ids, shape, padding_idx, rows_at)
    return result


def _take_hook(x: Any, indices: Any, axis: int) -> Any:
    refuse_containers(indices=indices)
    return _take(x.limits, x.codes, indices, axis, x.shape, x.block, x.bits, x.format)


def _embedding_hook(ids: Any, table: Any, padding_idx: int | None) -> Any:
    refuse_containers(ids=ids)
    layout = table.shape, table.block, table.bits, table.format
    return _embedding(table.limits, table.codes, ids, padding_idx, *layout)


QuantizedArray.hooks.update(take=_take_hook, embedding=_embedding_hook)
