"""Sums, means and maxima of embeddings."""

from __future__ import annotations

import math
from typing import Any, Literal

from ...backends import Array, Index, Operand, array_namespace
from ...core.gather import checked
from ...dispatch import named, op, promoted
from .layers import padding_row


def _bags_from(offsets: Index, ids: Index, include_last_offset: bool) -> tuple[Index, int]:
    """Return the bag of each id, and the number of bags. That number also stands for no bag."""
    if ids.ndim != 1 or offsets.ndim != 1:
        raise ValueError(
            f"with offsets, both it and ids must be vectors, but they are {tuple(offsets.shape)} and "
            f"{tuple(ids.shape)}"
        )
    xp, total, count = array_namespace(ids, offsets), ids.shape[0], offsets.shape[0] - include_last_offset
    dtype = xp.iota(ids, 0).dtype
    if count < 0:
        raise ValueError("with include_last_offset, offsets must not be empty")
    if not offsets.shape[0]:
        return xp.zeros_like(ids, dtype=dtype), 0
    starts = xp.astype(offsets, dtype)
    valid = (starts[0] == 0) & (starts[-1] <= total) & xp.all(starts[1:] >= starts[:-1])
    message = f"embedding_bag: offsets must start at 0, never decrease, and not pass the {total} ids"
    starts = xp.checked(xp.clip(starts, 0, total), valid, message)
    begun = xp.scatter_reduce(xp.ones_like(starts), starts, total + 1, 0, "add")
    return xp.chunk_like(xp.cumulative_sum(begun)[:total] - 1, ids), count


@op("real", fuse_from=1 << 12)
def _embedding_bag(
    ids: Index,
    table: Array,
    bags: Index | None = None,
    per_sample_weights: Operand | None = None,
    *,
    count: int,
    spare: bool,
    mode: str,
    padding_idx: int | None,
) -> Array:
    """Without ``bags``, each row of ``ids`` is one. With ``spare``, some of them may be ``count``."""
    xp, weights = array_namespace(ids, table), per_sample_weights
    padding = padding_row(tuple(table.shape), padding_idx)
    if mode not in ("mean", "sum", "max"):
        raise ValueError(f"mode must be 'mean', 'sum' or 'max', got {mode!r}")
    if weights is not None and mode != "sum":
        raise ValueError(f"per_sample_weights is for mode 'sum', not for {mode!r}")
    if weights is not None and weights.shape != ids.shape:
        raise ValueError(f"per_sample_weights is {tuple(weights.shape)}, but ids is {tuple(ids.shape)}")
    if bags is None and ids.ndim != 2:
        raise ValueError(f"ids must be (bags, length), or a vector with offsets, but is {tuple(ids.shape)}")
    ids = checked(ids, table.shape[0], False)
    if bags is None:
        bags, count = xp.iota(ids, ids.shape[0])[:, None] + xp.zeros_like(ids), ids.shape[0]
    if padding is not None:
        bags, spare = xp.where(ids == padding, count, bags), True

    def flat(x: Any) -> Any:
        return xp.reshape(x, (math.prod(x.shape),))

    # What belongs to no bag goes to a spare one, which is dropped with any NaN in it.
    ids, bags = flat(ids), flat(bags)
    sizes = xp.scatter_reduce(xp.ones_like(bags), bags, count + spare, 0, "add")
    if mode == "max":
        tops = xp.scatter_reduce(xp.gather(table, ids, 0), bags, count + spare, 0, "max")
        result = xp.where(sizes[:, None] > 0, tops, 0.0)
    else:
        shares = xp.ones_like(bags, dtype=table.dtype) if weights is None else flat(weights)
        if mode == "mean":  # Dividing first keeps the sum from overflowing.
            shares = shares / xp.astype(xp.gather(sizes, bags, 0), table.dtype)
        elif weights is not None and spare:
            shares = xp.where(bags < count, shares, 0.0)
        result = xp.sparse_product(shares, table, ids, bags, count + spare)
    rows: Array = xp.astype(result[:count, :], table.dtype) if spare else result
    return rows


@named
def embedding_bag(
    ids: Index,
    table: Array,
    offsets: Index | None = None,
    *,
    mode: Literal["mean", "sum", "max"] = "mean",
    per_sample_weights: Operand | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Array:
    """Look up the rows of a table for bags of ids, and reduce each bag to one row. An empty bag gives zeros.

    A sum or a mean is a sparse product, so the rows that it looks up are never all held at once.

    Parameters
    ----------
    ids : integer array
        ``(bags, length)``, or with ``offsets``, a vector of all the bags in order. An id outside
        ``range(len(table))`` is an ``IndexError``.
    table : array
        Of shape ``(num_embeddings, embedding_dim)``. The result is ``(bags, embedding_dim)``.
    offsets : integer array, optional
        Where each bag starts in ``ids``. The first is 0, and they never decrease.
    mode : {"mean", "sum", "max"}
        Rows that tie for a maximum share its gradient.
    per_sample_weights : array, optional
        For ``"sum"``: a factor for each id, with the shape of ``ids``.
    include_last_offset : bool
        Whether ``offsets`` has one more element, which is the end of the last bag.
    padding_idx : int, optional
        An id to leave out of its bag, and of a mean's count. It is counted from the end if negative.

    Examples
    --------
    >>> table = np.asarray([[0.0, 1.0], [2.0, 3.0], [10.0, 10.0]])
    >>> pt.nn.embedding_bag([0, 1, 2], table, [0, 2, 2])
    array([[ 1.,  2.],
           [ 0.,  0.],
           [10., 10.]])
    """
    bags, count, last = None, 0, bool(include_last_offset)
    if offsets is not None:  # Their check reads values, so it is kept apart from the op, which is compiled.
        _, ids, offsets = promoted("any", {"table": table}, ids=ids, offsets=offsets)
        bags, count = _bags_from(offsets, ids, last)
    elif last:
        raise ValueError("include_last_offset is for a vector of ids with offsets")
    spare = bags is not None and (last or not count)
    return _embedding_bag(
        ids, table, bags, per_sample_weights, count=count, spare=spare, mode=mode, padding_idx=padding_idx
    )
