"""Derivatives of the functions that create, cast, reshape and join arrays."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from ...backends import Proxy, Shape
from .table import along, composite, define, zeros


def _moved_back(xp: Any, g: Any, origin: Any, device: Any = None) -> Any:
    return g if device is None else xp.astype(g, g.dtype, copy=False, device=origin)


def _reshaped(xp: Any, g: Any, shapes: dict[str, Shape]) -> Any:
    return xp.reshape(g, shapes["x"])


def _unpermuted(xp: Any, g: Any, axes: Shape) -> Any:
    return xp.permute_dims(g, tuple(sorted(range(g.ndim), key=lambda axis: axes[axis] % g.ndim)))


def _pieces(xp: Any, g: Any, shape: Sequence[Shape], axis: int | None = 0) -> list[Any]:
    sizes = [math.prod(each) if axis is None else each[axis] for each in shape]
    spans = itertools.pairwise([0, *itertools.accumulate(sizes)])
    pieces = [
        g[along((axis or 0) % g.ndim, slice(*span) if span[1] > span[0] else slice(0))] for span in spans
    ]
    return pieces if axis is not None else list(map(xp.reshape, pieces, shape))


def _restacked(xp: Any, g: list[Any], axis: int = 0) -> Any:
    some = next(each for each in g if each is not None)
    nothing = xp.zeros_like(some)
    return xp.stack([nothing if each is None else each for each in g], axis=axis)


def _unrolled(xp: Any, g: Any, shift: Any, axis: Any = None) -> Any:
    return xp.roll(
        g, tuple([-each for each in shift]) if isinstance(shift, (tuple, list)) else -shift, axis=axis
    )


def _untiled(xp: Any, g: Any, shape: Shape) -> Any:
    if 0 in g.shape:
        return None
    padded = (1,) * (g.ndim - len(shape)) + tuple(shape)
    split = [each for whole, size in zip(g.shape, padded, strict=True) for each in (whole // size, size)]
    return xp.sum(xp.reshape(g, tuple(split)), axis=tuple(range(0, len(split), 2)))


def _towards_stop(xp: Any, g: Any, endpoint: bool) -> Any:
    """Return how far along each point of a linspace is."""
    count = g.shape[0]
    real = xp.real(zeros(xp, (), g))
    steps = xp.arange(count, dtype=real.dtype, device=getattr(g, "device", None))
    return xp.reshape(steps / max(count - endpoint, 1), (count, *[1] * (g.ndim - 1)))


@composite("broadcast_arrays")
def _broadcast_arrays(xp: Any, *arrays: Any) -> Any:
    results = xp.broadcast_arrays(*map(xp.stop_gradient, arrays))
    return type(results)([xp.broadcast_to(x, results[0].shape) for x in arrays])


@composite("meshgrid")
def _meshgrid(xp: Any, *arrays: Any, indexing: str = "xy") -> Any:
    grids = xp.meshgrid(*map(xp.stop_gradient, arrays), indexing=indexing)
    axes = list(range(len(arrays)))
    axes[:2] = axes[1::-1] if indexing == "xy" else axes[:2]
    return type(grids)(
        [
            xp.reshape(x, (-1, *[1] * (len(axes) - 1 - axis))) * xp.ones_like(grid)
            for x, axis, grid in zip(arrays, axes, grids, strict=True)
        ]
    )


@composite("from_dlpack")
def _from_dlpack(xp: Any, x: Any, /, *, device: Any = None, copy: bool | None = None) -> Any:
    return xp.asarray(x, device=device, copy=copy)


def from_nested(xp: Any, items: Sequence[Any], /, dtype: Any = None, **options: Any) -> Any:
    """Make one array of nested sequences that hold tracers."""

    def tracers(item: Any) -> list[Any]:
        if isinstance(item, (list, tuple)):
            return [x for each in item for x in tracers(each)]
        return [item] if isinstance(item, Proxy) else []

    def build(item: Any) -> Any:
        if isinstance(item, (list, tuple)) and tracers(item):
            return xp.stack([build(each) for each in item])
        return xp.asarray(item, dtype=dtype, device=device)

    found = tracers(items)
    device = options.get("device") or found[0].device
    dtype = xp.result_type(*{x.dtype_name: x.dtype for x in found}.values()) if dtype is None else dtype
    return build(items)


define("asarray", "x dtype device copy", x=_moved_back)
define("astype", "x dtype copy device", x=_moved_back)
define("widened", "x", x=lambda g: g)
define("chunk_like", "x like", x=lambda g: g, like=None)
define("full", "shape fill_value dtype device", fill_value=lambda g: g)
define("full_like", "x fill_value dtype device", x=None, fill_value=lambda g: g)
define(
    "linspace",
    "start stop num dtype device endpoint",
    start=lambda xp, g, endpoint=True: g * (1 - _towards_stop(xp, g, endpoint)),
    stop=lambda xp, g, endpoint=True: g * _towards_stop(xp, g, endpoint),
)
define("broadcast_to", "x shape", views=True, x=lambda g: g)
define("reshape", "x shape copy", views=True, x=_reshaped)
define("expand_dims squeeze", "x axis", views=True, x=_reshaped)
define("permute_dims", "x axes", views=True, x=_unpermuted)
define("matrix_transpose linalg.matrix_transpose", "x", views=True, x=lambda xp, g: xp.matrix_transpose(g))
define(
    "moveaxis",
    "x source destination",
    views=True,
    x=lambda xp, g, source, destination: xp.moveaxis(g, destination, source),
)
define("flip", "x axis", views=True, x=lambda xp, g, axis=None: xp.flip(g, axis=axis))
define("roll", "x shift axis", x=_unrolled)
define("tile", "x repetitions", x=_untiled)
define("tril", "x k", x=lambda xp, g, k=0: xp.tril(g, k=k))
define("triu", "x k", x=lambda xp, g, k=0: xp.triu(g, k=k))
define("concat", "arrays axis", arrays=_pieces)
define("stack", "arrays axis", arrays=lambda xp, g, axis=0: xp.unstack(g, axis=axis))
define("unstack", "x axis", views=True, x=_restacked)
