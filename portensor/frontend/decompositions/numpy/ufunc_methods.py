"""The methods of ufuncs: ``outer``, ``reduce``, ``accumulate``, ``reduceat`` and ``at``."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ....base.dtypes import KIND
from ....base.shapes import one_axis, some_axes
from ....base.slicing import is_basic, items_of, span
from ....primitives.items import emptied, flat_positions
from ...promotion import cast
from .elementwise import UFUNCS
from .operands import (
    Array,
    Operand,
    Raw,
    array,
    as_dtype,
    as_rows,
    common_dtype,
    copied,
    flat,
    in_dtype,
    reduced_shape,
    require,
)
from .reductions import reduced
from .table import Family

entry = Family("Methods of ufuncs")
_REDUCTIONS = {
    "add": "sum",
    "multiply": "prod",
    "maximum": "max",
    "minimum": "min",
    "logical_and": "all",
    "logical_or": "any",
}
_ASSOCIATIVE = [
    *_REDUCTIONS,
    *"bitwise_and bitwise_or bitwise_xor fmax fmin logaddexp logaddexp2 logical_xor".split(),
]
_SCATTERS = {"add": "add", "multiply": "mul", "maximum": "max", "minimum": "min"}


def _accumulator(name: str, a: Any, dtype: Any) -> Any:
    """Return an array in the dtype that a ufunc reduces it in."""
    return in_dtype(a, getattr(np, name).reduce(np.ones(1, a.dtype), dtype=dtype).dtype, "unsafe")


def _enter_outer(name: str, example: str) -> None:
    @entry(f"{name}.outer", example, fuses=True)
    def outer(xp: Any, a: Array, b: Array, /) -> Any:
        return UFUNCS[name](xp, a[(..., *[None] * b.ndim)] if b.ndim else a, b)


def _enter_folds(name: str, x: str) -> None:
    @entry(f"{name}.reduce", x, f"{x}, axis=None, keepdims=True", f"{x}, -1, initial=1", fuses=True)
    def reduce(
        xp: Any,
        a: Array,
        /,
        axis: Any = 0,
        dtype: Any = None,
        keepdims: bool = False,
        initial: Operand = None,
        where: Operand = True,
    ) -> Any:
        a = _accumulator(name, a, dtype)
        if name in _REDUCTIONS:
            return reduced(xp, _REDUCTIONS[name], a, axis, a.dtype, keepdims, initial, where)
        require(where is True and 0 not in a.shape, "an identity")
        rows = as_rows(xp, a, axes := some_axes(axis, a.shape))
        while half := rows.shape[-1] // 2:
            pairs = UFUNCS[name](xp, rows[..., :half], rows[..., half : 2 * half])
            rows = xp.concat([pairs, rows[..., 2 * half :]], axis=-1) if rows.shape[-1] % 2 else pairs
        rows = (
            copied(xp, rows) if initial is None else UFUNCS[name](xp, rows, as_dtype(initial, a.dtype_name))
        )
        return xp.reshape(rows, reduced_shape(a, axes, keepdims))

    @entry(f"{name}.accumulate", x, f"{x}, axis=1")
    def accumulate(xp: Any, a: Array, /, axis: int = 0, dtype: Any = None) -> Any:
        a, axis, step = _accumulator(name, a, dtype), one_axis(axis, a.shape), 1
        if name in ("add", "multiply"):
            return getattr(xp, f"cumulative_{_REDUCTIONS[name]}")(a, axis=axis, dtype=a.dtype)
        if name in ("maximum", "minimum") and KIND[a.dtype_name] in "iuf":
            return xp.cumulative_extreme(a, name, axis)
        while step < a.shape[axis]:  # a scan by doubling
            later = UFUNCS[name](xp, a[span(axis, None, -step)], a[span(axis, step, None)])
            a, step = xp.concat([a[span(axis, None, step)], later], axis=axis), 2 * step
        return copied(xp, a) if step == 1 else a


def _enter_reduceat(name: str) -> None:
    @entry(f"{name}.reduceat", "v, [0, 2, 3]", "x, np.array([1, 1, 3, 0]), axis=1")
    def reduceat(xp: Any, a: Array, indices: Any, /, axis: int = 0, dtype: Any = None) -> Any:
        a, axis, starts = _accumulator(name, a, dtype), one_axis(axis, a.shape), np.asarray(indices)
        require(KIND[a.dtype_name] in "iuf" and 0 <= starts.min() <= starts.max() < a.shape[axis], "indices")
        lengths = np.maximum(np.diff(starts, append=a.shape[axis]), 1)
        segments = np.repeat(np.arange(len(starts)), lengths)
        places = np.arange(len(segments)) + (starts - np.cumsum(lengths) + lengths)[segments]
        taken = xp.take(a, array(places), axis=axis)
        return xp.scatter_reduce(taken, array(segments), len(starts), axis, _SCATTERS[name])


def _enter_at(name: str) -> None:
    examples = (
        "v * 1, i, x[0]",
        "x * 1, ([0, 2, 0], [1, 1, 1]), s",
        "x * 1, (slice(None), k), 2",
        "x * 1, 1, v",
    )

    @entry(f"{name}.at", *examples, writes=True)
    def at(xp: Any, a: Array, indices: Raw, b: Array, /) -> Any:
        dtype = common_dtype(a, b)
        require(KIND[dtype] == KIND[a.dtype_name] != "b" or dtype == a.dtype_name != "bool", "a cast")
        items = items_of(indices)
        if is_basic(items):
            return xp.with_item(a, items, UFUNCS[name](xp, a[items], b))
        key, arrays = emptied(tuple([item if is_basic((item,)) else array(item) for item in items]))
        positions = flat_positions(xp, a, a.shape, key, arrays)
        values = flat(xp, xp.broadcast_to(cast(b, dtype), positions.shape))
        values, how = (-values, "add") if name == "subtract" else (values, _SCATTERS[name])
        whole = xp.reshape(cast(a, dtype), (math.prod(a.shape),))
        return xp.reshape(xp.scatter_into(whole, flat(xp, positions), values, 0, how), a.shape)


for _name in UFUNCS:
    _bits = "bitwise" in _name or "shift" in _name
    if (getattr(np, _name).nin, getattr(np, _name).nout) == (2, 1):
        _enter_outer(_name, "k, i" if _bits else "p, v")
    if _name in _ASSOCIATIVE:
        _enter_folds(_name, "k + i[:3, None]" if _bits else "x > 0" if "logical" in _name else "x")
for _name in _SCATTERS:
    _enter_reduceat(_name)
for _name in (*_SCATTERS, "subtract"):
    _enter_at(_name)
