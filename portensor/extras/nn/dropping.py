"""Dropout, of single elements and of whole channels."""

from __future__ import annotations

from typing import Any

from ...backends import Array, Mask, array_namespace, backend_of
from ...backends.registry import is_array, is_array_or_tracer
from ...dispatch import op
from ..random import Generator
from . import scalars
from .geometry import spatial_shape


@op("floating")
def _dropout(x: Array, kept: Mask, p: float) -> Array:
    return array_namespace(x, kept).where(kept, x, 0.0) * (1 / (1 - p) if p < 1 else 1.0)


def dropout(x: Array, p: float = 0.5, training: bool = True, *, rng: Generator | None) -> Array:
    """Set each element to 0 with probability ``p``, and divide the others by ``1 - p``.

    The mask depends on the state of ``rng`` and the shape of ``x`` alone, so it is the same on every backend,
    dtype and chunking. It selects: a NaN that is dropped gives 0.

    Parameters
    ----------
    x : array
    p : float
        From 0 to 1.
    training : bool
        If false, or if ``p`` is 0, ``x`` itself is returned, and ``rng`` is not used and may be None.
    rng : Generator
        From `pt.random.default_rng`, for any backend. It moves on by one call.

    Examples
    --------
    >>> pt.nn.dropout(np.ones(6), 0.5, rng=pt.random.default_rng(0))
    array([2., 0., 0., 2., 2., 0.])
    """
    return _dropped(x, p, training, rng, 0)


def dropout1d(x: Array, p: float = 0.5, training: bool = True, *, rng: Generator | None) -> Array:
    """Drop whole channels of ``(batch, channels, length)``, as `dropout` drops elements.

    The batch is optional. Each channel of each sample is dropped or kept by itself.

    Examples
    --------
    >>> pt.nn.dropout1d(np.ones((2, 2)), rng=pt.random.default_rng(0)).reshape(2, 2)
    array([[2., 2.],
           [0., 0.]])
    """
    return _dropped(x, p, training, rng, 1)


def dropout2d(x: Array, p: float = 0.5, training: bool = True, *, rng: Generator | None) -> Array:
    """Drop whole channels of ``(batch, channels, height, width)``, as `dropout` drops elements.

    The batch is optional. Each channel of each sample is dropped or kept by itself.

    Examples
    --------
    >>> pt.nn.dropout2d(np.ones((2, 1, 2)), rng=pt.random.default_rng(0)).reshape(2, 2)
    array([[2., 2.],
           [0., 0.]])
    """
    return _dropped(x, p, training, rng, 2)


def dropout3d(x: Array, p: float = 0.5, training: bool = True, *, rng: Generator | None) -> Array:
    """Drop whole channels of ``(batch, channels, depth, height, width)``, as `dropout` drops elements.

    The batch is optional. Each channel of each sample is dropped or kept by itself.

    Examples
    --------
    >>> pt.nn.dropout3d(np.ones((2, 1, 1, 2)), rng=pt.random.default_rng(0)).reshape(2, 2)
    array([[2., 2.],
           [0., 0.]])
    """
    return _dropped(x, p, training, rng, 3)


def _dropped(x: Array, p: float, training: bool, rng: Generator | None, rank: int) -> Array:
    """Apply one mask along the last ``rank`` axes."""
    try:
        p = scalars.fraction(p, "p")
        if not is_array_or_tracer(x):
            raise TypeError(f"x must be an array, got {type(x).__name__}; convert it with asarray")
        if rank:
            spatial_shape(x.shape, rank)
        kept = _mask(x, 1 - p, rng, rank) if training and p else None
    except (TypeError, ValueError) as error:
        raise type(error)(f"dropout{f'{rank}d' if rank else ''}: {error}") from None
    return x if kept is None else _dropout(x, kept, p)


def _mask(x: Any, share: float, rng: Generator | None, rank: int) -> Mask:
    """Draw where ``x`` lives, and in its chunks, whatever ``rng`` was made for."""
    if not isinstance(rng, Generator):
        raise TypeError(f"rng must come from pt.random.default_rng, got {type(rng).__name__}")
    backend = backend_of(x)
    if is_array(x):
        backend.check([backend.adopt(x)])  # which refuses unknown sizes
    state = rng.spawn(1)[0].state
    beside = Generator((state["key0"], state["key1"]), like=x)
    chunks = (*x.chunks[: x.ndim - rank], *[(1,)] * rank) if backend.lazy else None
    return beside.bernoulli(share, (*x.shape[: x.ndim - rank], *[1] * rank), chunks=chunks)
