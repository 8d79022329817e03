"""Attention."""

from __future__ import annotations

import itertools
import math
from functools import reduce
from numbers import Real
from typing import Any

from ...backends import Array, Mask, Operand, Proxy, Shape, array_namespace, backend_of
from ...backends.registry import is_array
from ...base.dtypes import KIND
from ...base.shapes import broadcast, check_expands
from ...dispatch import op

# Causal attention takes its queries in bands, each with only the keys that it can see.
_MOST_BANDS, _LEAST_ROWS = 8, 128


def scaled_dot_product_attention(
    q: Array,
    k: Operand,
    v: Operand,
    attn_mask: Operand | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    *,
    softcap: float | None = None,
) -> Array:
    """Compute ``softmax(scale * q @ k.mT) @ v``.

    A query that may see no key gives zeros, with finite gradients. Nothing leaks from what a mask leaves out,
    not even NaN. With a mask, a query gives NaN throughout if it or anything that it sees is not finite. On
    the CPU and on Dask the scores exist only in tiles, forwards and backwards.

    Parameters
    ----------
    q : array
        ``(..., heads, queries, width)``. The leading axes are optional, and broadcast.
    k, v : array
        ``(..., heads, keys, width)`` and ``(..., heads, keys, any width)``. With fewer heads than ``q`` has,
        each serves that many neighbouring heads of ``q``.
    attn_mask : array, optional
        Broadcasts to ``(..., heads, queries, keys)``. If it is boolean, True takes part. If it is floating,
        it is added to the scores, and ``-inf`` leaves a key out.
    is_causal : bool
        Whether query ``i`` sees only the keys up to ``i``. It combines with ``attn_mask``.
    scale : float, optional
        By default, ``1 / sqrt(width)``.
    softcap : float, optional
        Replaces the scaled scores ``s`` by ``softcap * tanh(s / softcap)``, before any mask.

    Examples
    --------
    >>> zeros, values = np.zeros((2, 1)), np.asarray([[3.0], [5.0]])
    >>> pt.nn.scaled_dot_product_attention(zeros, zeros, values, [[False, False], [True, True]])
    array([[0.],
           [4.]])
    """
    if isinstance(is_causal, float) or isinstance(scale, bool):
        raise TypeError(
            f"scaled_dot_product_attention: is_causal is {is_causal!r} and scale is {scale!r}; "
            "torch's dropout_p does not come before them here, so pass them by keyword"
        )
    kind = "b" if attn_mask is None else _kind_of(attn_mask)
    if kind in "iu":
        raise TypeError(
            "scaled_dot_product_attention: attn_mask must be boolean, to select, or floating, to be added, "
            "but it holds integers; for 1 to mean that a key takes part, pass attn_mask == 1"
        )
    mask, bias = (attn_mask, None) if kind == "b" else (None, attn_mask)
    return _scaled_dot_product_attention(q, k, v, mask, bias, bool(is_causal), scale, softcap)


def _kind_of(mask: Any) -> str:
    if isinstance(mask, (list, tuple)):
        kinds = set(map(_kind_of, mask))
        return kinds.pop() if len(kinds) == 1 else "f"
    if is_array(mask) or isinstance(mask, Proxy):
        return KIND[backend_of(mask).dtype_name(mask.dtype)]
    return {bool: "b", int: "i"}.get(type(mask), "f")


def _leading_shape(q: Any, k: Any, v: Any) -> tuple[Shape, int]:
    """Return the axes that the result has before its last two, and how many heads of ``q`` share a key."""
    shapes = [tuple(x.shape) for x in (q, k, v)]
    given = "q, k and v are {}, {} and {}".format(*shapes)
    if min(map(len, shapes)) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ValueError(
            f"expected (..., queries, width), (..., keys, width) and (..., keys, any), but {given}"
        )
    try:
        of_keys, heads = broadcast(shapes[1][:-2], shapes[2][:-2]), math.prod(shapes[0][-3:-2])
        shared = math.prod(of_keys[-1:])
        group = heads // shared if 1 < shared < heads and not heads % shared else 1
        return broadcast(shapes[0][:-2], (*of_keys[:-1], heads) if group > 1 else of_keys), group
    except ValueError:
        raise ValueError(
            f"{given}: the heads of k and v must divide those of q, and batches broadcast"
        ) from None


def _by_group(x: Any, heads: int, group: int) -> Any:
    """Split the axis of heads into the heads of the keys, and the queries' heads for each."""
    if x is None or x.ndim < 3:
        return x
    split = (heads // group, group) if x.shape[-3] == heads else (x.shape[-3], 1)
    return array_namespace(x).reshape(x, (*x.shape[:-3], *split, *x.shape[-2:]))


def _cleaned(x: Any) -> tuple[Any, Any]:
    """Return ``x`` with 0 for what is not finite, and for each row, NaN if it had any such, or else 0."""
    xp = array_namespace(x)
    return xp.where(xp.isfinite(x), x, 0.0), xp.sum(xp.stop_gradient(x) * 0.0, axis=-1, keepdims=True)


def _attend(q: Any, k: Any, v: Any, masks: list[Any], terms: list[Any], softcap: float | None) -> Any:
    xp = array_namespace(q)
    scores = xp.matmul(q, xp.matrix_transpose(k))
    if softcap is not None:
        scores = xp.tanh(scores * (1 / softcap)) * softcap
    scores = sum(terms, scores)
    if masks:
        scores = xp.where(reduce(xp.logical_and, masks), scores, -math.inf)
    if not scores.shape[-1]:
        return xp.matmul(scores, v)
    top = xp.max(xp.stop_gradient(scores), axis=-1, keepdims=True)
    weights = xp.exp(scores - xp.where(top == -math.inf, 0.0, top))
    total = xp.sum(weights, axis=-1, keepdims=True)
    return xp.matmul(weights * xp.reciprocal(xp.where(total == 0, 1.0, total)), v)


def _causally(q: Any, k: Any, v: Any, masks: list[Any], terms: list[Any], softcap: float | None) -> Any:
    xp, queries, keys = array_namespace(q), q.shape[-2], k.shape[-2]
    rows, columns = (xp.astype(xp.iota(x, x.shape[-2]), xp.int32) for x in (q, k))
    count, bands = max(1, min(_MOST_BANDS, min(queries, 2 * keys) // _LEAST_ROWS)), []
    for start, stop in itertools.pairwise([queries * band // count for band in range(count + 1)]):
        own, seen = slice(start, stop), slice(min(stop, keys))

        def within(x: Any, own: slice = own, seen: slice = seen) -> Any:
            x = x[..., own if x.shape[-2] == queries else slice(None), :]
            return x[..., seen] if x.shape[-1] == keys else x

        band_masks = [rows[own, None] >= columns[seen], *map(within, masks)]
        parts = q[..., own, :], k[..., seen, :], v[..., seen, :]
        bands.append(_attend(*parts, band_masks, list(map(within, terms)), softcap))
    return xp.concat(bands, axis=-2) if count > 1 else bands[0]


@op("real", fuse_from=1 << 14, expands=True)
def _scaled_dot_product_attention(
    q: Array,
    k: Operand,
    v: Operand,
    attn_mask: Mask | None = None,
    bias: Operand | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
) -> Array:
    xp, (leading, group) = array_namespace(q), _leading_shape(q, k, v)
    for name, value in (("scale", scale), ("softcap", softcap)):
        if value is not None and not isinstance(value, Real):
            raise TypeError(f"{name} must be a real number, got {type(value).__name__}")
    if scale is not None and not math.isfinite(scale):
        raise ValueError(f"scale must be finite, got {scale}")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be positive and finite, got {softcap}")
    shape, mask = (*leading, q.shape[-2], v.shape[-1]), bias if attn_mask is None else attn_mask
    if mask is not None:
        check_expands("attn_mask", tuple(mask.shape), (*shape[:-1], k.shape[-2]), "the scores")
        mask = xp.reshape(mask, (*[1] * (2 - mask.ndim), *mask.shape))
    if group > 1:
        q, k, v, mask = (_by_group(x, leading[-1], group) for x in (q, k, v, mask))
    masks = [] if mask is None else [mask if bias is None else mask != -math.inf]
    terms = [] if bias is None else [mask]
    if masks or is_causal:
        # A weight of 0 would not keep NaN out of a product. So it goes into the scores, where a mask selects.
        (q, of_q), (k, of_k), (v, of_v) = map(_cleaned, (q, k, v))
        terms += [of_q, xp.matrix_transpose(of_k + of_v)]
    q = q * (max(q.shape[-1], 1) ** -0.5 if scale is None else float(scale))
    result: Array = (_causally if is_causal else _attend)(q, k, v, masks, terms, softcap and float(softcap))
    return xp.reshape(result, shape) if group > 1 else result
