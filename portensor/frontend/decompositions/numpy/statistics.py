"""NumPy's averages, order statistics, covariances and histograms."""

from __future__ import annotations

import math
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
    array,
    as_dtype,
    as_rows,
    common_dtype,
    flat,
    in_dtype,
    inexact,
    option,
    promoted,
    reduced_shape,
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


def _quantiles(xp: Any, a: Any, q: Any, axis: Any, method: str, keepdims: bool, skips: bool) -> Any:
    """Return the quantiles of floats, in their dtype."""
    axes = some_axes(axis, a.shape)
    require(a.size and KIND[a.dtype_name] in "iuf", "nothing to order")
    rows = xp.sort(as_rows(xp, a, axes), axis=-1)  # NaN goes last.
    counts = xp.count_nonzero(~xp.isnan(rows), axis=-1, keepdims=True)
    last = xp.maximum(counts - 1, 0)
    position = flat(xp, q) * last

    def at(places: Any) -> Any:
        return xp.take_along_axis(rows, cast(places, last.dtype_name), axis=-1)

    if rounding := {"lower": xp.floor, "higher": xp.ceil, "nearest": xp.round}.get(method):
        found = at(rounding(position))
    elif method == "midpoint":
        found = at(xp.floor(position)) / 2 + at(xp.ceil(position)) / 2
    else:
        require(method == "linear", "the method")
        low = xp.floor(position)
        share, below, above = cast(position - low, a.dtype_name), at(low), at(xp.minimum(low + 1, last))
        gap = above - below
        found = xp.where(share < 0.5, below + gap * share, above - gap * (1 - share))
    if not skips and a.dtype_name in INEXACT:
        found = xp.where(counts < rows.shape[-1], math.nan, found)
    return xp.reshape(xp.moveaxis(found, -1, 0), (*q.shape, *reduced_shape(a, axes, keepdims)))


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
        return cast(_quantiles(xp, a, q, axis, method, keepdims, name.startswith("nan")), dtype)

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
    return _quantiles(xp, inexact(a), array(0.5), axis, "midpoint", keepdims, True)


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
    rows = xp.concat([cast(x[None] if x.ndim == 1 else x if rowvar else x.T, name) for x in given])
    count, lost, weights = rows.shape[1], int(not bias) if ddof is None else ddof, None
    require(name in INEXACT and lost == int(lost), "dtype or ddof")
    for each in (fweights, aweights):
        if each is not None:
            require(each.shape == (count,), "the shape of weights")
            valid = (each >= 0) & (each == xp.round(each)) if each is fweights else each >= 0
            each = xp.checked(in_dtype(each, float), valid, "a weight is negative, or a frequency a fraction")
            weights = each if weights is None else weights * each
    centred = rows - _average(xp, rows, 1, weights, keepdims=True)
    if weights is None:
        weighted, freedom = centred, float(max(count - lost, 0))
    else:
        total = xp.sum(weights)
        share = 1 if aweights is None else xp.sum(weights * aweights) / total
        weighted, freedom = centred * weights, xp.maximum(total - lost * share, 0.0)
    result = xp.matmul(centred, xp.conj(weighted).T) / freedom
    return xp.reshape(result, ()) if result.size == 1 else result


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


def _tallied(xp: Any, bins: Any, weights: Any, size: int) -> Any:
    require(weights is None or weights.shape == bins.shape, "the shape of weights")
    bins = cast(bins, "int64")
    weights = xp.ones_like(bins) if weights is None else weights
    return xp.scatter_reduce(flat(xp, weights), flat(xp, bins), size, 0, "add")


@entry("bincount", "i, v", "k, minlength=5", "k, v, 4")
def _bincount(xp: Any, x: Array, /, weights: Array = None, minlength: int = 0) -> Any:
    """Where the values of `x` are not known, they must be under `minlength`."""
    require(x.ndim == 1 and KIND[x.dtype_name] in "biu" and minlength >= 0, "x")
    require(weights is None or KIND[weights.dtype_name] != "c", "complex weights")
    x, size = cast(x, "int64"), minlength
    if x.size and not (minlength and (x.backend.lazy or layers(x.value))):
        size = max(option(xp.max(x)) + 1, minlength)
    x = xp.checked(
        x, (x >= 0) & (x < size), "bincount: x must not be negative, and here must be under minlength"
    )
    return _tallied(xp, x, None if weights is None else cast(weights, "float64"), size)


@entry("histogram", "x, 3", "x, 4, (-1, 1), weights=p", "v, [-2, 0, 0.5, 3], density=True")
def _histogram(
    xp: Any, a: Array, bins: Array = None, range: Raw = None, density: Any = None, weights: Array = None
) -> Any:
    """The bins are a number or their edges."""
    require(a.size and KIND[a.dtype_name] in "iuf", "a")
    edges = bins
    if bins is None or not bins.ndim:
        count = 10 if bins is None else option(bins)
        low, high = (xp.min(a), xp.max(a)) if range is None else range
        dtype = common_dtype(low, high, a)
        dtype = dtype if dtype in INEXACT else "float64"
        low, high = (as_dtype(each, dtype if range is None else "float64") for each in (low, high))
        require(type(count) is int and count > 0, "bins")
        low = xp.checked(low, xp.isfinite(high - low) & (low <= high), "histogram: the range is not finite")
        low, high = xp.where(low == high, low - 0.5, low), xp.where(low == high, high + 0.5, high)
        places = cast(xp.iota(a, count + 1), low.dtype_name)
        edges = cast(xp.where(places == count, high, places * ((high - low) / count) + low), dtype)
    require(edges.ndim == 1 and edges.size > 1, "bins")
    edges, count = xp.checked(edges, xp.all(edges[:-1] <= edges[1:]), "bins must increase"), edges.size - 1
    ordered, values = promoted(edges, a)
    # Bin 0 takes what is below the range, and the last what is above it.
    found = xp.where(values == ordered[-1], count, xp.searchsorted(ordered, values, side="right"))
    counts = _tallied(xp, found, weights, count + 2)[1:-1]
    return counts / cast(xp.diff(edges), "float64") / xp.sum(counts) if density else counts, edges
