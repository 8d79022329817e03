"""The functions that our namespace adds to the standard, where one is more than a call of its primitive."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...base.labels import Labels, groups_of, label_sizes
from ...base.windows import Window
from ...ir.primitive import Primitive
from ...ir.terms import AbstractTrace
from ...ir.trace import Tracer, ground, sample
from ...primitives import windows
from ...primitives.elementwise import CHECKED
from ...primitives.order import TOP_K
from ...primitives.products import CONTRACT
from ...primitives.shapes import CHUNK_LIKE, IOTA
from ...primitives.sparse import SAMPLED_PRODUCT, SPARSE_PRODUCT
from ...primitives.threefry import THREEFRY
from ..array import TracedArray, apply, lift
from ..namespace import namespace_for
from ..promotion import backend_beside, cast
from ..scope import traced_in
from .table import Function, as_called, decomposes, index_dtype


@decomposes("iota")
def _iota(host: Any, like: Any, size: int, /) -> Any:
    bottom = ground(like.value)
    if isinstance(bottom, Tracer) and type(bottom.trace) is AbstractTrace:
        return TracedArray(bottom.trace.process_primitive(IOTA, (0,), index_dtype(like), (size,)))
    return TracedArray(like.backend.xp.iota(sample(bottom), size))


@decomposes("chunk_like", views=True)
def _chunk_like(host: Any, x: Any, like: Any, /) -> Any:
    return apply(CHUNK_LIKE, (x, like), x.dtype_name) if backend_beside([x, like]).lazy else x


@decomposes("checked", fuses=False)
def _checked(host: Any, x: Any, valid: Any, message: str, /) -> Any:
    return apply(CHECKED, (lift(x), lift(valid)), x.dtype_name, message)


@decomposes("top_k")
def _top_k(host: Any, x: Any, k: int, axis: int, largest: bool, /) -> tuple[Any, Any]:
    indices = apply(TOP_K, (x,), index_dtype(x), k, axis, largest)
    return namespace_for(x.backend).gather(x, indices, axis), indices


@decomposes("threefry")
def _threefry(host: Any, *words: Any) -> tuple[Any, ...]:
    given = [cast(x, "int32") for x in words]
    return tuple([apply(primitive, given, "int32") for primitive in THREEFRY])


@decomposes("windows", views=True)
def _windows(host: Any, x: Any, size: int, axis: int, step: int, dilation: int = 1, /) -> Any:
    return apply(windows.WINDOWS, (x,), x.dtype_name, size, axis, step, dilation)


@decomposes("im2col", views=True)
def _im2col(host: Any, x: Any, geometry: Sequence[Window], fill: Any = 0, /) -> Any:
    return apply(windows.IM2COL, (x,), x.dtype_name, tuple(geometry), fill)


def _pays(sizes: dict[str, int], labels: Labels, geometry: Sequence[Window]) -> bool:
    """Whether a correlation's extra products cost less than the col2im, at about a cycle for each element."""
    (_, rows, columns, summed), rank = groups_of(labels), len(geometry)
    taps, places = labels[2][-2 * rank : -rank], labels[2][-rank:]
    channels = math.prod([sizes[each] for each in (rows if taps[0] in rows else columns) if each not in taps])
    # It multiplies the padding too, and few channels fill little of a GEMM's tile.
    work = math.prod([window.length / sizes[each] for window, each in zip(geometry, places, strict=False)])
    return (work * max(1, 8 / channels) - 1) * math.prod([sizes[each] for each in summed]) < 32


def _as_correlation(
    x: TracedArray, operands: Sequence[Any], params: tuple[Any, ...], geometry: Sequence[Window]
) -> Any:
    """Restate the col2im of a contraction as a contraction of an im2col, which needs no large temporary.

    That holds with steps of 1, if one operand has the windows' axes, and the other ends in the places'.
    """
    xp, rank, (*labels, result) = namespace_for(x.backend), len(geometry), params[0]
    taps, places = result[-2 * rank : -rank], result[-rank:]
    pairs = zip(map(TracedArray, operands), labels, strict=True)
    (weight, of_weight), (image, of_image) = sorted(pairs, key=lambda pair: places in pair[1])
    counts = image.shape[-rank:]
    behind = [w.reach - 1 - w.before for w in geometry]
    ahead = [w.length + w.before - count for w, count in zip(geometry, counts, strict=False)]
    apart = of_image.endswith(places) and not set(taps) & set(of_image) and not set(places) & set(of_weight)
    if (
        not apart
        or not set(taps) <= set(of_weight)
        or min(behind + ahead) < 0
        or any(window.step > 1 for window in geometry)
    ):
        return None
    if not _pays(label_sizes(weight.shape, image.shape, (of_weight, of_image, result)), params[0], geometry):
        return None
    turned = [
        replace(window, length=count, before=before, after=after)
        for window, count, before, after in zip(geometry, counts, behind, ahead, strict=True)
    ]
    flipped = xp.flip(weight, axis=tuple(map(of_weight.index, taps)))
    labels = of_weight, of_image[:-rank] + taps + places, result[: -2 * rank] + places
    return xp.contract(flipped, xp.im2col(image, turned), labels)


@decomposes("col2im")
def _col2im(host: Any, x: Any, geometry: Sequence[Window], /) -> Any:
    contraction = x.value.trace.pending(x.value, CONTRACT) if isinstance(x.value, Tracer) else None
    if contraction is not None and (found := _as_correlation(x, *contraction, geometry)) is not None:
        return found
    params = zip(*[(window.padded, window.step, window.dilation) for window in geometry], strict=True)
    return windows.unpadded(
        namespace_for(x.backend), apply(windows.COL2IM, (x,), x.dtype_name, *params), geometry
    )


def _over_entries(primitive: Primitive) -> Function:
    def function(host: Any, *args: Any) -> Any:
        backend = backend_beside(traced_in(args))
        if backend.lazy and primitive.portable:  # Gathers and scatters already know how to cross chunks.
            return primitive.portable(namespace_for(backend), *args)
        return as_called(primitive)(host, *args)

    return function


for _primitive in (SPARSE_PRODUCT, SAMPLED_PRODUCT):
    decomposes(_primitive.name)(_over_entries(_primitive))
