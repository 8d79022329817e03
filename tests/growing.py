"""Grows a small call into a large one, by trying on NumPy which axes of its arrays can grow together."""

import itertools
import warnings
from typing import NamedTuple

import numpy as np

from portensor.base.trees import flattened


def arrays_in(result):
    return [x for x in flattened(result)[0] if hasattr(x, "shape")]


def size_of(arrays):
    return sum(x.nbytes for x in arrays)


class Growth(NamedTuple):
    """A way to make a call larger."""

    #: The ``(operand, axis)`` pairs that grow.
    axes: tuple
    #: Whether indices can be spread over the longer axes.
    spreads: bool = False

    def __str__(self):
        return "+".join(f"{'abcdefgh'[place]}{axis}" for place, axis in self.axes)

    def axes_of(self, place):
        return tuple(axis for each, axis in self.axes if each == place)

    def grown(self, arrays, factor):
        """Repeat the arrays along their axes. Floats are shaken, to leave no ties."""
        rng, grown = np.random.default_rng(0), []
        for place, x in enumerate(arrays):
            x = np.tile(x, [factor if axis in self.axes_of(place) else 1 for axis in range(x.ndim)])
            if x.dtype.kind in "fc":
                x = np.asarray(x * rng.uniform(0.9, 1, x.shape))
            elif x.dtype.kind == "i" and self.spreads:
                x = x * factor + rng.integers(factor, size=x.shape)
            grown.append(x)
        return grown


def _results(function, arrays, growth, factor):
    try:
        with warnings.catch_warnings(action="ignore"):
            return arrays_in(function(*growth.grown(arrays, factor)))
    except (ValueError, IndexError):
        return None


def growths(function, arrays):
    """Return the ways in which a call's operands can grow while its results grow no faster.

    Each axis grows with the fewest others of its size that the function accepts. Indices also grow
    together with the axis that they point into, which makes a gather or a scatter a shuffle.
    """
    axes = [(place, axis) for place, x in enumerate(arrays) for axis in range(x.ndim) if x.shape[axis] > 1]
    first = _results(function, arrays, Growth(()), 1)

    def works(growth):
        results = _results(function, arrays, growth, 8)
        return results is not None and len(results) == len(first) and size_of(results) <= 32 * size_of(first)

    def operands(group):
        return {place for place, _ in group}

    groups = {}
    for place, axis in axes:
        size = arrays[place].shape[axis]
        alike = [
            (other, each) for other, each in axes if other != place and arrays[other].shape[each] == size
        ]
        subsets = (more for count in range(len(arrays)) for more in itertools.combinations(alike, count))
        tried = (
            tuple(sorted([(place, axis), *more])) for more in subsets if len(operands(more)) == len(more)
        )
        groups[next((group for group in tried if works(Growth(group))), None)] = None
    groups.pop(None, None)
    if not any(x.dtype.kind == "i" for x in arrays):
        return list(map(Growth, groups))
    pairs = [a + b for a, b in itertools.combinations(groups, 2) if not operands(a) & operands(b)]
    alone = [next(filter(works, [Growth(group, True), Growth(group)]), None) for group in groups]
    return [*filter(None, alone), *filter(works, [Growth(pair, True) for pair in pairs])]
