"""Normalisation of each channel of each sample."""

from __future__ import annotations

from ...backends import Array, Operand
from ...dispatch import ALWAYS, op
from . import scalars
from .normalization import layer_norm
from .parameters import laid_over


@op("real", fuse_from=ALWAYS)
def instance_norm(
    x: Array, *, weight: Operand | None = None, bias: Operand | None = None, eps: float = 1e-5
) -> Array:
    """Normalise each channel of each sample as `layer_norm` does, then scale and shift each channel.

    It always uses the statistics of ``x``. To use running statistics, give them to `batch_norm`.

    Parameters
    ----------
    x : array
        Real input of shape ``(batch, channels, *spatial)``, with at least one spatial axis.
    weight, bias : array, optional
        Of shape ``(channels,)``. They are keywords, since torch has the running statistics in these places.
    eps : float
        Added to the variance. Finite, and not negative.

    Examples
    --------
    >>> pt.nn.instance_norm(np.asarray([[[1.0, 3.0], [50.0, 10.0]]]), bias=[0, 10], eps=0)
    array([[[-1.,  1.],
            [11.,  9.]]])
    """
    if x.ndim < 3:
        raise ValueError(f"x must have a batch, channels and a spatial axis, but is {tuple(x.shape)}")
    result = layer_norm(x, axis=tuple(range(2, x.ndim)), eps=scalars.not_negative(eps, "eps"))
    if weight is not None:
        result = result * laid_over("weight", weight, x, (1,), "the channels of x")
    return result if bias is None else result + laid_over("bias", bias, x, (1,), "the channels of x")
