"""What specs are written with."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..spec import Expected

NAN, INF = float("nan"), float("inf")
Index = tuple[int, ...]


def f32(values: Any) -> Any:
    return np.asarray(values, np.float32)


def i32(values: Any) -> Any:
    return np.asarray(values, np.int32)


def ones(*shape: int) -> Any:
    return np.ones(shape, np.float32)


def sample(*shape: int) -> Any:
    """Return unremarkable floats, none of them near 0."""
    rng = np.random.default_rng(shape)
    return rng.uniform(0.5, 2, shape) * rng.choice([-1, 1], shape)


def put(items: Sequence[Any], axis: int, *new: Any) -> tuple[Any, ...]:
    """Return a shape or an index with some entries, or none, in place of one."""
    place = axis % len(items)
    return (*items[:place], *new, *items[place + 1 :])


def by_element(shape: Sequence[int], like: Any, element: Callable[[Index], Any]) -> Expected:
    """Build an exact result one element at a time."""
    value = np.zeros(shape, like.dtype)
    for index in np.ndindex(*shape):
        value[index] = element(index)
    return Expected(value, 0)


def at(x: Any, index: Index) -> Any:
    """Return the element of ``x`` that broadcasts to ``index``."""
    return x[tuple(i % size for i, size in zip(index[len(index) - x.ndim :], x.shape, strict=True))]


def sum_of_terms(shape: Sequence[int], like: Any, terms: Callable[[Index], list[Any]]) -> Expected:
    """Build a result one element at a time, each the sum of some terms."""
    value, magnitude = np.zeros(shape, like.dtype), np.zeros(shape)
    for index in np.ndindex(*shape):
        each = terms(index)
        value[index], magnitude[index] = sum(each), sum(abs(term) for term in each)
    return Expected(value, magnitude)


def times(weight: Any, x: Any) -> Any:
    """Multiply by a weight. A complex product would turn an infinity into NaN even with a weight of 1."""
    return x if weight == 1 else weight * x


def addend(c: Any, weight: Any, index: Index) -> list[Any]:
    """Return the term ``weight * c``, if there is one."""
    return [] if c is None or weight == 0 else [times(weight, at(c, index))]
