"""NumPy's averages, order statistics, covariances and histograms."""

from __future__ import annotations

from typing import Any

import numpy as np

from ....base.dtypes import INEXACT, KIND
from ....base.shapes import one_axis, some_axes
from ....ir.trace import layers
from ...aliases.common import spread
from ...promotion import cast
from ..table import Function
from .operands import (
    Array,
    Operand,
    Raw,
    as_dtype,
    common_dtype,
    inexact,
    known,
    option,
    promoted,
    require,
)
from .table import OPS, Family

entry = Family("Statistics")


@entry(
    "average", "x", "x, 1, p[0]", "x, weights=p, keepdims=True", "t, (2, 1), p.T, True", "x, 0, None, True"
)
def _average(
    xp: Any,
    a: Array,
    axis: Any = None,
    weights: Array = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    if weights is None:
        mean = xp.mean(a, axis=axis, keepdims=keepdims)
        return (mean, xp.full_like(mean, a.size / mean.size)) if returned else mean
    if weights.shape != a.shape:
        axes = [one_axis(each, a.shape) for each in spread([axis])]
        require(list(weights.shape) == [a.shape[each] for each in axes], "the shape of weights")
        weights = xp.moveaxis(weights[(..., *[None] * (a.ndim - len(axes)))], list(range(len(axes))), axes)
    a, weights = promoted(inexact(a), weights)
    total = xp.sum(weights, axis=axis, keepdims=keepdims)
    total = xp.checked(total, total != 0, "Weights sum to zero, can't be normalized")
    mean = xp.sum(a * weights, axis=axis, keepdims=keepdims) / total
    return (mean, total + xp.zeros_like(mean)) if returned else mean


@entry("median", "x", "n, 1", "t, (0, 2), keepdims=True")
def _median(
    xp: Any,
    a: Array,
    axis: Any = None,
    out: None = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Any:
    return OPS["median"](inexact(a), axis, keepdims)


def _quantile(name: str) -> Function:
    def function(
        xp: Any,
        a: Array,
        q: Operand,
        axis: Any = None,
        out: None = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
    ) -> Any:
        """The method is "linear", "lower", "higher", "midpoint" or "nearest"."""
        sample = np.zeros((1,) * q.ndim, q.dtype) if hasattr(q, "ndim") else q
        dtype = getattr(np, name)(np.ones(1, a.dtype), sample, method=method).dtype.name
        exact = method in ("lower", "higher", "nearest")
        q = as_dtype(q, "float64") / (100 if "percent" in name else 1)
        q = xp.checked(q, (q >= 0) & (q <= 1), "q is out of range")
        a = a if exact else cast(a, common_dtype(inexact(a), np.empty(0, dtype)))
        require(a.size and q.size and KIND[a.dtype_name] in "iuf", "nothing to order")
        require(exact or method in ("linear", "midpoint"), "the method")
        axes, skipna = some_axes(axis, a.shape), name.startswith("nan")
        return cast(OPS["quantiles"](a, q, axes, keepdims, skipna, method, limits=False), dtype)

    return function


for _name, _x in (("", "x"), ("nan", "n")):
    _examples = f"{_x}, 0.3", "n, [0, 0.4, 1], 1", f"{_x}, p[0] / 9 % 1, 0, keepdims=True"
    entry(f"{_name}quantile", *_examples)(_quantile(f"{_name}quantile"))
    _examples = f"{_x}, 30", f"{_x}, [10, 60], 1, method='midpoint'", f"{_x}, 70, method='nearest'"
    entry(f"{_name}percentile", *_examples)(_quantile(f"{_name}percentile"))


@entry("nanmedian", "n", "n, 0")
def _nanmedian(
    xp: Any,
    a: Array,
    axis: Any = None,
    out: None = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Any:
    return OPS["median"](inexact(a), axis, keepdims, skipna=True)


@entry("cov", "x", "v, p[0]", "x, rowvar=False, ddof=0", "z", "v", "x, fweights=i, aweights=p[0]", array=True)
def _cov(
    xp: Any,
    m: Array,
    y: Array = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    fweights: Array = None,
    aweights: Array = None,
    *,
    dtype: Any = None,
) -> Any:
    given = [m] if y is None else [m, y]
    require(all(x.ndim in (1, 2) and x.size for x in given), "ranks")
    require(
        rowvar or all(x.ndim == 1 or len(x) > 1 for x in given), "one row, which NumPy's versions differ on"
    )
    name = common_dtype(*given, np.empty(0)) if dtype is None else np.dtype(dtype).name
    lost = int(not bias) if ddof is None else ddof
    require(name in INEXACT and lost == int(lost), "dtype or ddof")
    m, y = (x if x is None else cast(x, name) for x in (m, y))
    return OPS["cov"](m, y, rowvar, ddof=lost, fweights=fweights, aweights=aweights)


@entry("corrcoef", "x", "v, p[0]", "x, rowvar=False")
def _corrcoef(xp: Any, x: Array, y: Array = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    """Real input."""
    covariances = _cov(xp, x, y, rowvar, dtype=dtype)
    if not covariances.ndim:
        return covariances / covariances
    deviations = xp.sqrt(xp.linalg.diagonal(covariances))
    result = covariances / deviations[:, None] / deviations
    # Only rounding takes it past 1, which is no reason to drop its derivative.
    return result + xp.stop_gradient(xp.clip(result, -1, 1) - result)


@entry("bincount", "i, v", "k, minlength=5", "k, v, 4")
def _bincount(xp: Any, x: Array, /, weights: Array = None, minlength: int = 0) -> Any:
    """Where the values of `x` are not known, they must be under `minlength`."""
    require(x.ndim == 1 and KIND[x.dtype_name] in "biu" and minlength >= 0, "x")
    require(weights is None or KIND[weights.dtype_name] != "c", "complex weights")
    size = minlength
    if x.size and not (minlength and (x.backend.lazy or layers(x.value))):
        size = max(int(known(x).max()) + 1, minlength)
    x = cast(x, "int64")
    x = xp.checked(
        x, (x >= 0) & (x < size), "bincount: x must not be negative, and here must be under minlength"
    )
    require(weights is None or weights.shape == x.shape, "the shape of weights")
    return xp.scatter_reduce(
        xp.ones_like(x) if weights is None else cast(weights, "float64"), x, size, 0, "add"
    )


@entry("histogram", "x, 3", "x, 4, (-1, 1), weights=p", "v, [-2, 0, 0.5, 3], density=True")
def _histogram(
    xp: Any, a: Array, bins: Array = None, range: Raw = None, density: Any = None, weights: Array = None
) -> Any:
    """The bins are a number or their edges."""
    require(a.size and KIND[a.dtype_name] in "iuf", "a")
    if bins is None or not bins.ndim:
        bins = 10 if bins is None else option(bins)
        dtype = common_dtype(a, *(() if range is None else range))
        a = cast(a, dtype if dtype in INEXACT else "float64")
    counts, edges = OPS["histogram"](
        a, bins, None if range is None else tuple(range), weights=weights, density=bool(density)
    )
    return counts if density or weights is None else cast(counts, weights.dtype_name), edges
