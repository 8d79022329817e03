"""What the specs of convolution and pooling share: the geometry of windows, and the way to torch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pytest
from hypothesis import strategies as st

from ..strategies import Shape

Pairs = list[tuple[int, int]]
RANKS = (1, 2, 3)
#: The ops for each rank have one body, so between them they get one op's examples.
PACES = {1: 0.25, 2: 0.5, 3: 0.25}
#: The axes before the channels. Hypothesis starts from the first of any choice, so that is never trivial.
BATCHES = st.sampled_from([(2,), (), (1,), (3,), (2,), (0,)])


def in_torch(name: str, *args: Any, **options: Any) -> Any:
    """Call a function of ``torch.nn.functional`` on NumPy arrays."""
    torch = pytest.importorskip("torch", reason="the reference needs torch")
    given = [torch.from_numpy(x.copy()) if isinstance(x, np.ndarray) else x for x in args]
    return getattr(torch.nn.functional, name)(*given, **options).numpy()


def by_parts(average: Callable[[Any], Any], x: Any) -> Any:
    """Apply a linear function that torch has for real numbers only."""
    return average(x.real) + 1j * average(x.imag) if x.dtype.kind == "c" else average(x)


def each(value: Any, rank: int) -> tuple[Any, ...]:
    """Return an option for each axis."""
    return tuple(value) if isinstance(value, (tuple, list)) else (value,) * rank


def line(rank: int, values: Any, dtype: Any = np.float32) -> Any:
    """Return one channel of one image, whose last axis holds the values."""
    return np.asarray(values, dtype).reshape(*[1] * (rank + 1), -1)


def last(rank: int, value: Any, others: int = 1) -> tuple[Any, ...]:
    """Return an option that concerns the last axis only."""
    return (*[others] * (rank - 1), value)


def margins(padding: Any, sizes: Shape, kernel: Any, stride: Any, dilation: Any) -> Pairs:
    """Return how much any form of padding puts before and after each axis."""
    rank = len(sizes)
    if padding != "same":
        return [
            p if isinstance(p, tuple) else (p, p) for p in each(0 if padding == "valid" else padding, rank)
        ]
    axes = zip(sizes, each(kernel, rank), each(stride, rank), each(dilation, rank), strict=True)
    totals = [max(0, (n - 1) // s * s + (k - 1) * d + 1 - n) for n, k, s, d in axes]
    return [(total // 2, total - total // 2) for total in totals]


def padded(x: Any, pairs: Pairs, fill: float = 0) -> Any:
    return np.pad(x, [(0, 0)] * (x.ndim - len(pairs)) + pairs, constant_values=fill)


def for_torch(x: Any, pairs: Pairs) -> tuple[Any, list[int]]:
    """Return an array and its padding for torch, which pads both ends alike. The excess is added here."""
    shared = [min(pair) for pair in pairs]
    return padded(x, [(a - both, b - both) for (a, b), both in zip(pairs, shared, strict=True)]), shared


@st.composite
def spelled(draw: st.DrawFn, values: Sequence[Any]) -> Any:
    """Draw a way to write an option that has a value for each axis."""
    alike = len(set(values)) == 1 and not isinstance(values[0], tuple)
    return values[0] if alike and draw(st.booleans()) else draw(st.sampled_from([tuple, tuple, list]))(values)


class Geometry(NamedTuple):
    """Spatial sizes, and windows that fit them. The options are as a user might write them."""

    sizes: Shape
    kernel: Any
    stride: Any
    dilation: Any
    padding: Any


@st.composite
def geometries(draw: st.DrawFn, rank: int, dilated: bool = True, named: bool = True) -> Geometry:
    """Draw windows over some axes. If ``named``, the padding may be "same" or "valid"."""

    def per_axis(*choices: Any) -> list[Any]:
        one = st.sampled_from(choices)
        return [draw(one)] * rank if draw(st.booleans()) else [draw(one) for _ in range(rank)]

    kernel, stride = per_axis(3, 2, 1, 3, 4), per_axis(2, 1, 1, 3)
    dilation = per_axis(1, 2, 1, 3) if dilated else [1] * rank
    widths = per_axis(1, 0, (0, 1), 0, 2, (2, 1), (3, 0), 1)
    name = draw(st.sampled_from([None, None, None, "same", "same", "valid"])) if named else None
    pairs = margins(0 if name else widths, (0,) * rank, 1, 1, 1)
    sizes = [
        (1 if name == "same" else max(1, (k - 1) * d + 1 - sum(pair)))
        + draw(st.sampled_from([3, 0, 1, 2, 4]))
        for k, d, pair in zip(kernel, dilation, pairs, strict=True)
    ]
    sizes[-1] += draw(st.sampled_from([0, 0, 0, 13, 40] if rank < 3 else [0, 0, 0, 13]))
    options = [draw(spelled(values)) for values in (kernel, stride, dilation)]
    return Geometry(tuple(sizes), options[0], options[1], options[2], name or draw(spelled(widths)))
