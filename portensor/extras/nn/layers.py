"""Dense layers and embeddings."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...backends import Array, Index, Operand, Shape, array_namespace
from ...base.shapes import check_expands, integer
from ...core.gather import THREADED_SIZE, checked, slices_at
from ...dispatch import op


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
    columns = array_namespace(weight).matrix_transpose(weight) if weight.ndim == 2 else weight
    product = array_namespace(x, weight).matmul(x, columns)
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
    padding = padding_row(shape, padding_idx)
    rows = rows_at(ids := checked(ids, shape[0], False))
    if padding is None:
        return rows
    xp = array_namespace(rows, ids)
    return xp.where(ids[..., None] == padding, xp.stop_gradient(rows), rows)


def padding_row(shape: Shape, padding_idx: int | None) -> int | None:
    """Check the shape of a table, and return ``padding_idx`` counted from the front."""
    if len(shape) != 2:
        raise ValueError(f"table must be (num_embeddings, embedding_dim), but is {shape}")
    if padding_idx is None:
        return None
    if not -shape[0] <= (row := integer(padding_idx, "padding_idx")) < shape[0]:
        raise ValueError(f"padding_idx {padding_idx} is out of range for a table of {shape[0]} rows")
    return row % shape[0]
