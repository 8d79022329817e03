"""Tensor ops written once for the array API: fused on NumPy and torch, lazy on Dask, the same everywhere."""

import sys

from . import primitives, targets  # noqa: F401  They register themselves, before any backend is made.
from .backends.buffer_pool import release_memory
from .backends.conversion import compute, convert, to_numpy
from .base.trees import tree_map
from .core.along_axis import add_dim, div_dim, multiply_broadcast, multiply_dim
from .core.covariance import cov
from .core.einsum import einsum
from .core.gather import gather_nd, one_hot, take, take_along_axis
from .core.histogram import histogram
from .core.linalg import cdist, cosine_similarity, lu, normalize
from .core.order import cumulative_max, cumulative_min, top_k
from .core.padding import pad
from .core.products import matrix_mul, mul_and_shift, outer, outer_dim
from .core.quantiles import median, quantile
from .core.quantiles import quantiles as _quantiles
from .core.rolling import rolling_mean, rolling_sum
from .core.scatter import scatter, scatter_along_axis, scatter_nd
from .core.segments import segment_max, segment_mean, segment_min, segment_sum, segment_var
from .core.shape import chunk, concatenate, flatten, merge, sliding_window, split, swapaxes
from .core.solvers import cho_solve, expm, lstsq, solve_triangular
from .core.special import erf, erfc, fmod
from .core.statistics import average, logsumexp, moments, standardize
from .extras import io, nn, optim, quantize, random, signal, sparse, special
from .extras import torch_scientific as _torch_scientific  # noqa: F401  It fills a table.
from .frontend.decompositions.numpy import OPS as _NUMPY_OPS
from .frontend.namespace import array_namespace
from .transforms import (
    GradientError,
    JitError,
    checkpoint,
    custom_vjp,
    explain,
    fuse,
    grad,
    hessian,
    hvp,
    jacobian,
    jit,
    jvp,
    make_graph,
    plain,
    scan,
    stop_gradient,
    value_and_grad,
    vjp,
    vmap,
    while_loop,
)

__version__ = "0.3.0"

_NUMPY_OPS.update({name: getattr(special, name) for name in special.__all__})
_NUMPY_OPS.update(
    cov=cov, einsum=einsum, fmod=fmod, histogram=histogram, median=median, pad=pad, quantiles=_quantiles
)

sys.modules.update(
    {
        f"{__name__}.io": io,
        f"{__name__}.nn": nn,
        f"{__name__}.optim": optim,
        f"{__name__}.random": random,
        f"{__name__}.signal": signal,
        f"{__name__}.sparse": sparse,
        f"{__name__}.special": special,
        f"{__name__}.quantize": quantize,
    }
)  # for ``from portensor.nn import ...``

__all__ = [
    "GradientError",
    "JitError",
    "add_dim",
    "array_namespace",
    "average",
    "cdist",
    "checkpoint",
    "cho_solve",
    "chunk",
    "compute",
    "concatenate",
    "convert",
    "cosine_similarity",
    "cov",
    "cumulative_max",
    "cumulative_min",
    "custom_vjp",
    "div_dim",
    "einsum",
    "erf",
    "erfc",
    "explain",
    "expm",
    "flatten",
    "fmod",
    "fuse",
    "gather_nd",
    "grad",
    "hessian",
    "histogram",
    "hvp",
    "io",
    "jacobian",
    "jit",
    "jvp",
    "logsumexp",
    "lstsq",
    "lu",
    "make_graph",
    "matrix_mul",
    "median",
    "merge",
    "moments",
    "mul_and_shift",
    "multiply_broadcast",
    "multiply_dim",
    "nn",
    "normalize",
    "one_hot",
    "optim",
    "outer",
    "outer_dim",
    "pad",
    "plain",
    "quantile",
    "quantize",
    "random",
    "release_memory",
    "rolling_mean",
    "rolling_sum",
    "scan",
    "scatter",
    "scatter_along_axis",
    "scatter_nd",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_sum",
    "segment_var",
    "signal",
    "sliding_window",
    "solve_triangular",
    "sparse",
    "special",
    "split",
    "standardize",
    "stop_gradient",
    "swapaxes",
    "take",
    "take_along_axis",
    "to_numpy",
    "top_k",
    "tree_map",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]
