"""Norms, dense layers, embeddings and attention."""

import math
from typing import Any

from ....backends import array_namespace
from ....core.einsum import einsum
from ....core.linalg import cdist
from ....core.statistics import logsumexp
from ....dispatch import restates
from .. import (
    normalization,
)
from ..attention import scaled_dot_product_attention
from ..bags import embedding_bag
from ..instance_normalization import instance_norm
from ..layers import embedding, linear

# Norms


def _last_axes(x: Any, sizes: Any) -> tuple[int, ...]:
    sizes = (sizes,) if isinstance(sizes, int) else tuple(sizes)
    if not sizes or tuple(x.shape[-len(sizes) :]) != sizes:
        raise ValueError("normalized_shape is not the end of the shape")
    return tuple(range(-len(sizes), 0))


@restates("F.layer_norm", "op", "x, (6,)", "x, [6], v, v, 0.1", "x2, x2.shape[-2:]")
def _layer_norm(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    return normalization.layer_norm(input, weight, bias, _last_axes(input, normalized_shape), eps)


@restates("F.rms_norm", "op", "x, (6,)", "x, [6], v, 0.1")
def _rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    return normalization.rms_norm(input, weight, _last_axes(input, normalized_shape), eps)


@restates("F.group_norm", "batched", "x2, 2", "x2, 4, c, c, 0.1")
def _group_norm(input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    return normalization.group_norm(input, num_groups, weight, bias, eps)


@restates("F.batch_norm", "batched", "x2, None, None, c, c, True", "x2, c.detach(), c.detach() ** 2, c")
def _batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if math.prod(input.shape) == input.shape[1] if training else running_mean is None:
        return None
    return normalization.batch_norm(input, running_mean, running_var, weight, bias, eps=eps)


@restates(
    "F.instance_norm",
    "batched",
    "x2",
    "x1, weight=c, bias=c, eps=0.1",
    "x2, *[c.detach() ** 2] * 2, c, c, False",
)
def _instance_norm(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if not use_input_stats:
        return _batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    return instance_norm(input, weight=weight, bias=bias, eps=eps) if math.prod(input.shape[2:]) > 1 else None


@restates("F.normalize", "batched", "x", "x, 1, 0", "x, eps=2.5")
def _normalize(input: Any, p: float = 2.0, dim: Any = 1, eps: float = 1e-12, out: None = None) -> Any:
    # Unlike ours, torch's divides by at least eps.
    xp, axis = array_namespace(input), tuple(dim) if isinstance(dim, list) else dim
    return input / xp.maximum(xp.linalg.vector_norm(input, axis=axis, keepdims=True, ord=p), float(eps))


@restates("F.cosine_similarity", "batched", "x, y", "x, v, -1")
def _cosine_similarity(x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> Any:
    xp = array_namespace(x1, x2)
    a, b = (_normalize(x, 2, dim, eps) for x in xp.broadcast_arrays(x1, x2))
    return xp.sum(a * b, axis=dim)


# Layers

restates("F.linear", "batched", "x, y", "x2, y, c")(
    lambda input, weight, bias=None: linear(input, weight, bias)
)


@restates("F.embedding", "batched", "ids, x", "ids, x, 1")
def _embedding(
    input: Any,
    weight: Any,
    padding_idx: Any = None,
    max_norm: None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    """``max_norm`` and ``scale_grad_by_freq`` must keep their defaults. The gradient is dense."""
    return None if scale_grad_by_freq else embedding(input, weight, padding_idx)


@restates(
    "F.embedding_bag",
    "batched",
    "ids.reshape(2, 2), x, mode='max'",
    "ids, x, torch.tensor([0, 1, 1]), padding_idx=0",
    "ids, x, torch.tensor([0, 1, 4]), mode='sum', per_sample_weights=c, include_last_offset=True",
)
def _embedding_bag(
    input: Any,
    weight: Any,
    offsets: Any = None,
    max_norm: None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: Any = "mean",
    sparse: bool = False,
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: Any = None,
) -> Any:
    """``max_norm`` and ``scale_grad_by_freq`` must keep their defaults. The gradient is dense."""
    options = {"mode": mode, "per_sample_weights": per_sample_weights, "padding_idx": padding_idx}
    last = include_last_offset and offsets is not None
    return (
        None
        if scale_grad_by_freq
        else embedding_bag(input, weight, offsets, include_last_offset=last, **options)
    )


@restates("F.dropout F.dropout2d F.dropout3d", "torch", "x2, 0.5, False", "x2, p=0.0")
@restates("F.dropout1d", "torch", "x1, training=False")
def _dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> None:
    """Only if nothing is dropped. To train, call ``pt.nn.dropout`` with a generator as ``rng``."""


@restates(
    "F.scaled_dot_product_attention",
    "torch",
    "x2, x2, x2, is_causal=True",
    "x2, x2[:, :2], x2[:, 2:], scale=0.3, enable_gqa=True",
    "x, y, y, attn_mask=p[:, :4] > 0.3",
)
def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Any:
    """``dropout_p`` must be 0."""
    return None if dropout_p else scaled_dot_product_attention(query, key, value, attn_mask, is_causal, scale)


# Beyond torch.nn.functional


@restates("torch.einsum", "batched", "'ij,kj->ik', x, y", "'...ij,j', [x2, v]")
def _einsum(equation: Any, *operands: Any) -> Any:
    return einsum(equation, *(operands[0] if isinstance(operands[0], (list, tuple)) else operands))


restates("torch.logsumexp .logsumexp", "batched", "x, 1", "x, (0, 1), True")(
    lambda input, dim, keepdim=False: logsumexp(input, dim, keepdims=keepdim)
)


@restates("torch.cdist", "batched", "x, y")
def _cdist(
    x1: Any, x2: Any, p: float = 2.0, compute_mode: str = "use_mm_for_euclid_dist_if_necessary"
) -> Any:
    """``p`` must be 2."""
    return cdist(x1, x2) if p == 2 else None
