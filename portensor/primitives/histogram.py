"""Adding up weights by the bin that each value falls in."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from ..base.types import Shape
from ..ir.primitive import IndexingMap, Primitive


def _bins(xp: Any, x: Any, edges: Any) -> Any:
    """Return the bin of each value, as a vector. One more bin, at the end, takes what is in no other."""
    values, count = xp.astype(xp.reshape(x, (math.prod(x.shape),)), edges.dtype), edges.shape[0] - 1
    inner = xp.astype(edges[1:count], edges.dtype)  # a dense copy, or torch.vmap warns
    found = xp.searchsorted(inner, values, side="right") if count > 1 else 0
    inside = (values >= edges[:1]) & (values <= edges[count:])
    return xp.where(inside, found + xp.zeros_like(values, dtype=xp.iota(x, 1).dtype), count)


def _tally(xp: Any, weights: Any, x: Any, edges: Any, /) -> Any:
    flat = xp.reshape(xp.broadcast_to(weights, x.shape), (math.prod(x.shape),))
    return xp.scatter_reduce(flat, _bins(xp, x, edges), edges.shape[0], 0, "add")[: edges.shape[0] - 1]


def _tally_vjp(xp: Any, g: Any, x: Any, edges: Any) -> Any:
    return xp.reshape(xp.gather(xp.padded(g, ((0, 1),), 0), _bins(xp, x, edges), 0), x.shape)


def _maps(shapes: Sequence[Shape], result: Shape) -> list[IndexingMap]:
    """The axes of the values are consumed, and may be cut. Each part needs all the edges."""
    weights, x, _ = shapes
    numbers = itertools.count(1)
    of_x = tuple([None if size == 1 else next(numbers) for size in x])
    return [of_x if weights else (), of_x, (None,)]


#: The total weight in each bin. Weights have the shape of ``x``, or no axes. ``x`` is cast to the dtype of
#: the edges, which are in order. A bin includes its left edge, and the last its right edge too.
TALLY = Primitive(
    "tally",
    "other",
    "weights x edges",
    portable=_tally,
    shape=lambda shapes: (shapes[2][0] - 1,),
    indexing=_maps,
    vjp=[_tally_vjp],
    linear=(0,),
)
