"""Tensor ops written once for the array API: fused on NumPy and torch, lazy on Dask, the same everywhere."""

import sys

from .autodiff import (
    GradientError,
    checkpoint,
    custom_vjp,
    grad,
    hvp,
    jacobian,
    stop_gradient,
    value_and_grad,
    vjp,
)
from .backends import array_namespace
from .backends.moving import compute, convert, to_numpy
from .core.along_axis import add_dim, div_dim, multiply_broadcast, multiply_dim
from .core.products import matrix_mul, mul_and_shift, outer, outer_dim
from .core.shape import concatenate, merge, split
from .core.special import erf
from .core.statistics import logsumexp
from .extras import nn
from .fusion import explain, fuse, plain

sys.modules[f"{__name__}.nn"] = nn  # for ``from portensor.nn import softmax``

__all__ = [
    "GradientError",
    "add_dim",
    "array_namespace",
    "checkpoint",
    "compute",
    "concatenate",
    "convert",
    "custom_vjp",
    "div_dim",
    "erf",
    "explain",
    "fuse",
    "grad",
    "hvp",
    "jacobian",
    "logsumexp",
    "matrix_mul",
    "merge",
    "mul_and_shift",
    "multiply_broadcast",
    "multiply_dim",
    "nn",
    "outer",
    "outer_dim",
    "plain",
    "split",
    "stop_gradient",
    "to_numpy",
    "value_and_grad",
    "vjp",
]
