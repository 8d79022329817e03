"""torch's special functions, statistics and matrix helpers, which likelihoods are written with."""

import math
from typing import Any

from ..backends import array_namespace
from ..core.covariance import cov
from ..core.quantiles import quantile
from ..core.softmax import softmax
from ..core.solvers import cho_solve
from ..core.special import erf, erfc
from ..core.statistics import logsumexp
from ..dispatch import restates
from . import special
from .nn.probabilities import log_softmax
from .nn.torch_functions.families import Op

# Special functions


def _unary(op: Op) -> Op:
    return lambda input: op(input)


def _binary(op: Op) -> Op:
    return lambda input, other: op(input, other)


for _names, _op in {
    "torch.lgamma .lgamma torch.special.gammaln": special.gammaln,
    "torch.digamma .digamma torch.special.digamma torch.special.psi": special.digamma,
    "torch.erfinv .erfinv torch.special.erfinv": special.erfinv,
    "torch.i0 .i0 torch.special.i0": special.i0,
    "torch.special.i0e": lambda x: array_namespace(x).i0_derivative(x, 0, 1),
    "torch.special.i1": lambda x: array_namespace(x).i0_derivative(x, 1, 0),
    "torch.special.i1e": lambda x: array_namespace(x).i0_derivative(x, 1, 1),
    "torch.special.entr": special.entr,
    "torch.special.erf": erf,
    "torch.special.erfc": erfc,
    "torch.special.expm1": lambda x: array_namespace(x).expm1(x),
    "torch.special.log1p": lambda x: array_namespace(x).log1p(x),
    "torch.special.log_ndtr": special.log_ndtr,
    "torch.special.ndtr": special.ndtr,
    "torch.special.ndtri": special.ndtri,
    "torch.rsqrt .rsqrt": lambda x: 1 / array_namespace(x).sqrt(x),
}.items():
    restates(_names, "batched", "p")(_unary(_op))
restates("torch.xlogy .xlogy torch.special.xlogy", "batched", "x, p", "x, 2.0")(_binary(special.xlogy))
restates("torch.special.xlog1py", "batched", "x, p", "2, p")(_binary(special.xlog1py))
restates("torch.polygamma torch.special.polygamma", "batched", "0, p")(
    lambda n, input: special.polygamma(n, input)
)
restates(".polygamma", "batched", "p, 2")(lambda input, n: special.polygamma(n, input))
restates("torch.special.softmax", "op", "x, 0")(lambda input, dim: softmax(input, dim))
restates("torch.special.log_softmax", "op", "x, 0")(lambda input, dim: log_softmax(input, dim))
restates("torch.special.logsumexp", "batched", "x, 1")(
    lambda input, dim, keepdim=False: logsumexp(input, dim, keepdims=keepdim)
)


@restates("torch.logit .logit torch.special.logit", "batched", "p", "p, eps=0.3")
def _logit(input: Any, eps: float | None = None) -> Any:
    if eps is None or eps < 0:
        return special.logit(input)
    return special.logit(array_namespace(input).clip(input, eps, 1 - eps)) if eps <= 0.5 else None


@restates("torch.mvlgamma .mvlgamma torch.special.multigammaln", "torch", "p + 1, 3")
def _multigammaln(input: Any, p: int) -> Any:
    terms = [special.gammaln(input - j / 2) for j in range(p)]
    return sum(terms, p * (p - 1) / 4 * math.log(math.pi)) if terms else None


# Statistics


def _quantile(skipna: bool) -> Op:
    def function(
        input: Any, q: Any, dim: Any = None, keepdim: bool = False, *, interpolation: Any = "linear"
    ) -> Any:
        return quantile(input, q, dim, keepdims=keepdim, skipna=skipna, method=interpolation)

    return function


restates("torch.quantile .quantile", "torch", "x, 0.3", "x, p[0], 1, True")(_quantile(False))
restates("torch.nanquantile .nanquantile", "torch", "x, 0.3, 0, interpolation='lower'")(_quantile(True))
restates("torch.cov .cov", "torch", "x", "v", "x, correction=0, aweights=p[0]")(
    lambda input, *, correction=1, fweights=None, aweights=None: cov(
        input, ddof=correction, fweights=fweights, aweights=aweights
    )
)


@restates("torch.nansum .nansum", "torch", "x", "x.where(x > 0, torch.nan), 1, True")
def _nansum(input: Any, dim: Any = None, keepdim: bool = False) -> Any:
    xp = array_namespace(input)
    return xp.where(xp.isnan(input), 0.0, input).sum(dim, keepdim)


@restates("torch.nanmean .nanmean", "torch", "x, 0", "x.where(x > 0, torch.nan)")
def _nanmean(input: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return _nansum(input, dim, keepdim) / (input == input).sum(dim, keepdim)


# Matrices


@restates("torch.diag_embed .diag_embed", "batched", "x", "v, -1", "x, 2, 0, 2")
def _diag_embed(input: Any, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Any:
    xp, ends = array_namespace(input), (max(offset, 0), max(-offset, 0))
    row = xp.padded(input, (*[(0, 0)] * (input.ndim - 1), ends), 0) if offset else input
    places = xp.iota(row, row.shape[-1])
    return xp.moveaxis(
        xp.where(places[:, None] + offset == places, row[..., None, :], 0.0), (-2, -1), (dim1, dim2)
    )


restates("torch.diag .diag", "batched", "v", "v, 1")(
    lambda input, diagonal=0: _diag_embed(input, diagonal) if input.ndim == 1 else None
)


@restates("torch.logdet .logdet", "torch", "x @ x.mT")
def _logdet(input: Any) -> Any:
    xp = array_namespace(input)
    sign, size = xp.linalg.slogdet(input)
    return xp.where(sign < 0, math.nan, size)


@restates("torch.cholesky_inverse .cholesky_inverse", "torch", "torch.linalg.cholesky(x @ x.mT)")
def _cholesky_inverse(input: Any, upper: bool = False) -> Any:
    identity = _diag_embed(array_namespace(input).ones_like(input[..., 0]))
    return cho_solve(input, identity, lower=not upper)
