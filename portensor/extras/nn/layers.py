"""Dense layers, embeddings and dropout."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ...backends import Array, Index, Mask, Operand, Shape, array_namespace, backend_of
from ...backends.registry import is_array, is_array_or_tracer
from ...base.shapes import check_expands, integer
from ...core.gather import THREADED_SIZE, checked, slices_at
from ...dispatch import op
from ..random import Generator
from . import scalars


@op("arithmetic", fuse_from=1 << 16, expands=True)
def linear(x: Array, weight: Operand, bias: Operand | None = None) -> Array:
    """Compute ``x @ weight.T + bias``.

    Parameters
    ----------
    x : array
        Of shape ``(..., in_features)``.
    weight : array
        Of shape ``(out_features, in_features)``, or ``(in_features,)`` for a result without that last axis.
    bias : array, optional
        Of shape ``(out_features,)``, or any other that broadcasts to the result.

    Examples
    --------
    >>> pt.nn.linear(np.asarray([1.0, 2.0]), [[1, 0], [0, 1], [1, 1]], [10, 20, 30])
    array([11., 22., 33.])
    """
    if not x.ndim or weight.ndim not in (1, 2) or x.shape[-1] != weight.shape[-1]:
        raise ValueError(
            f"x is {tuple(x.shape)} and weight is {tuple(weight.shape)}, but they must be "
            "(..., in_features) and (out_features, in_features)"
        )
    xp, leading = array_namespace(x, weight), x.shape[:-1]
    columns = array_namespace(weight).matrix_transpose(weight) if weight.ndim == 2 else weight
    # One large product is quicker than a stack of small ones. Merging chunked axes would move data.
    if x.ndim > 2 and not backend_of(x).lazy:
        rows = array_namespace(x).reshape(x, (math.prod(leading), x.shape[-1]))
        product = xp.reshape(xp.matmul(rows, columns), (*leading, *weight.shape[:-1]))
    else:
        product = xp.matmul(x, columns)
    if bias is not None:
        check_expands("bias", bias.shape, product.shape)
        product = product + bias
    return product


@op("any", fuse_from=THREADED_SIZE * 32, expands=True)
def embedding(ids: Index, table: Array, padding_idx: int | None = None) -> Array:
    """Look up a row of a table for each id. An id outside ``range(len(table))`` is an ``IndexError``.

    Parameters
    ----------
    ids : integer array
        Of any shape. The result has one more axis.
    table : array or QuantizedArray
        Of shape ``(num_embeddings, embedding_dim)``. Of a quantized one, only the chosen rows are expanded.
    padding_idx : int, optional
        A row that gets no gradient, counted from the end if negative. It is looked up like any other.

    Examples
    --------
    >>> pt.nn.embedding([2, 0], np.asarray([[0.0, 0.5], [1.0, 1.5], [2.0, 2.5]]))
    array([[2. , 2.5],
           [0. , 0.5]])
    """
    rows: Array = looked_up(ids, tuple(table.shape), padding_idx, lambda ids: slices_at(table, ids, 0))
    return rows


def looked_up(ids: Index, shape: Shape, padding_idx: int | None, rows_at: Callable[[Index], Any]) -> Any:
    """Carry out `embedding`, given the shape of a table and a function from checked ids to its rows."""
    if len(shape) != 2:
        raise ValueError(f"table must be (num_embeddings, embedding_dim), but is {shape}")
    count = shape[0]
    if padding_idx is not None and not -count <= integer(padding_idx, "padding_idx") < count:
        raise ValueError(f"padding_idx {padding_idx} is out of range for a table of {count} rows")
    rows = rows_at(ids := checked(ids, count, False))
    if padding_idx is None:
        return rows
    xp = array_namespace(rows, ids)
    return xp.where(ids[..., None] == int(padding_idx) % count, xp.stop_gradient(rows), rows)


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
    try:
        p = scalars.fraction(p, "p")
        if not is_array_or_tracer(x):
            raise TypeError(f"x must be an array, got {type(x).__name__}; convert it with asarray")
        kept = _mask(x, 1 - p, rng) if training and p else None
    except (TypeError, ValueError) as error:
        raise type(error)(f"dropout: {error}") from None
    return x if kept is None else _dropout(x, kept, p)


def _mask(x: Any, share: float, rng: Generator | None) -> Mask:
    """Draw where ``x`` lives, and in its chunks, whatever ``rng`` was made for."""
    if not isinstance(rng, Generator):
        raise TypeError(f"rng must come from pt.random.default_rng, got {type(rng).__name__}")
    backend = backend_of(x)
    if is_array(x):
        backend.check([backend.adopt(x)])  # which refuses unknown sizes
    state = rng.spawn(1)[0].state
    beside = Generator((state["key0"], state["key1"]), like=x)
    return beside.bernoulli(share, tuple(x.shape), chunks=x.chunks if backend.lazy else None)
