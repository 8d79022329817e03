"""Hypothesis strategies for shapes, axes and arrays."""

import random
from typing import Any

import numpy as np
from hypothesis import strategies as st

Shape = tuple[int, ...]
_SPECIALS = (np.nan, np.inf, -np.inf, 0.0, -0.0)
_INDEX_DTYPES = ("int64", "int32", "int64", "int8", "int16", "uint8", "uint16", "uint32", "uint64")
SIZES = st.sampled_from([1, 2, 3, 3, 4, 5, 0])
WEIGHTS = st.sampled_from([1, 0, -1, 2, 0.5, -1.25])


@st.composite
def shapes(draw: st.DrawFn, least: int = 0, most: int = 3, long: bool = True) -> Shape:
    """Draw a small shape. One axis may be long enough for a kernel's full-width loop."""
    shape = draw(st.lists(SIZES, min_size=least, max_size=most))
    if long and shape and draw(st.booleans()):
        shape[draw(st.integers(0, len(shape) - 1))] = draw(st.integers(6, 70))
    return tuple(shape)


def axis_of(shape: Shape) -> st.SearchStrategy[int]:
    return st.integers(-len(shape), len(shape) - 1)


def axes_of(shape: Shape) -> st.SearchStrategy[Any]:
    """Draw an axis, a tuple of them, or None."""
    if not shape:
        return st.sampled_from([None, (), -1])
    several = st.lists(axis_of(shape), unique_by=lambda axis: axis % len(shape)).map(tuple)
    return st.one_of(axis_of(shape), several, st.none())


@st.composite
def broadcastable_to(draw: st.DrawFn, shape: Shape) -> Shape:
    kept = shape[draw(st.integers(0, len(shape))) :]
    return tuple(1 if draw(st.booleans()) else size for size in kept) if draw(st.booleans()) else shape


@st.composite
def arrays(draw: st.DrawFn, dtypes: st.SearchStrategy[str], shape: Shape, extreme: bool = False) -> Any:
    """Draw an array. If ``extreme``, floats may have any scale or a large mean."""
    dtype = np.dtype(draw(dtypes))
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.6)
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        low, high = (info.min, info.max) if draw(st.booleans()) else (max(info.min, -9), 9)
        return np.asarray(rng.integers(low, high, shape, dtype, endpoint=True))
    values = np.asarray(rng.standard_normal(shape))
    if dtype.kind == "c":
        return np.asarray(values + 1j * rng.standard_normal(shape), dtype)
    if extreme:
        largest = float(np.finfo(dtype).max)
        scale, mean = draw(
            st.sampled_from([(1, 0), (8, 0), (60, 0), (1, 1e4), (largest / 3, 0), (largest**-0.7, 0)])
        )
        values = np.asarray(np.clip(values, -2.9, 2.9) * scale + mean)
    if values.size:
        for special in draw(st.one_of(st.just([]), st.lists(st.sampled_from(_SPECIALS), max_size=3))):
            values.flat[rng.integers(values.size)] = special
    return values.astype(dtype)


@st.composite
def indices(draw: st.DrawFn, shape: Shape, size: int, negative: bool = True) -> Any:
    """Draw indices into an axis, of any integer dtype. If the axis is empty, ``shape`` must be."""
    dtype = np.dtype(draw(st.sampled_from(_INDEX_DTYPES)))
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    low = -size if negative and dtype.kind == "i" else 0
    return np.asarray(rng.integers(low, max(size, 1), shape), dtype)


def index_shapes(size: int) -> st.SearchStrategy[Shape]:
    """Draw a shape for indices into an axis. An empty axis can only have none."""
    return shapes(0, 2).map(lambda shape: shape if size else (*shape[1:], 0))


def choosers() -> st.SearchStrategy[random.Random]:
    """Draw a source of choices that need no shrinking."""
    return st.integers(0, 2**16).map(random.Random)
