"""What specs are written with."""

from collections.abc import Callable, Sequence
from typing import Any

import mpmath
import numpy as np
from hypothesis import strategies as st

from .. import strategies as some
from ..spec import Call, Expected, Refusal

NAN, INF = float("nan"), float("inf")
Index = tuple[int, ...]
#: Values, each with its magnitude.
Pairs = list[tuple[Any, Any]]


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


def axes_in(x: Any, axis: Any) -> list[int]:
    """Return the axes that an ``axis`` argument names, in order."""
    return sorted(
        each % x.ndim for each in (range(x.ndim) if axis is None else np.ravel(axis).tolist()) if x.ndim
    )


def by_slice(
    function: Callable[..., Pairs], axis: Any, x: Any, *beside: Any, reduces: bool = False
) -> Expected:
    """Apply a function from lists of numbers to (value, magnitude) pairs to each slice."""
    axes = axes_in(x, axis)
    shape = [1 if reduces and each in axes else size for each, size in enumerate(x.shape)]
    value, magnitude = np.zeros(shape), np.zeros(shape)
    for outside in np.ndindex(*[1 if each in axes else size for each, size in enumerate(x.shape)]):
        key = (*[slice(None) if each in axes else i for each, i in enumerate(outside)], ...)
        with mpmath.workprec(160):
            pairs = function(*[np.broadcast_to(y, x.shape)[key].ravel().tolist() for y in (x, *beside)])
        for column, result in enumerate((value, magnitude)):
            result[key] = np.reshape([float(pair[column]) for pair in pairs], result[key].shape)
    return Expected(value, magnitude)


def shifted(x: Any) -> Any:
    return np.asarray(x + np.float32(3))


def shift_changes_nothing(op: Callable[..., Any]) -> Any:
    """Return the law that adding a constant leaves an op's result as it is."""

    def law(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
        return run(op, shifted(*call.args), **call.kwargs), run(op, *call.args, **call.kwargs)

    return law


@st.composite
def elements(draw: st.DrawFn, /, dtypes: st.SearchStrategy[str], **choices: list[Any]) -> Call:
    """Draw one array of any scale, and one of the choices for each option."""
    options = {name: draw(st.sampled_from(each)) for name, each in choices.items()}
    return Call(draw(some.arrays(dtypes, draw(some.shapes()), extreme=True)), **options)


def by_torch(name: str, *args: Any, **kwargs: Any) -> Any:
    """Call a function of ``torch.nn.functional`` on NumPy arrays, in 64 bits."""
    import torch

    def tensor(x: Any) -> Any:
        return torch.from_numpy(x.astype(np.int64 if x.dtype.kind in "iu" else np.float64))

    call = Call(*args, **kwargs).map(tensor)
    return getattr(torch.nn.functional, name)(*call.args, **call.kwargs).numpy()


@st.composite
def moderate(draw: st.DrawFn, dtypes: st.SearchStrategy[str], shape: Index, finite: bool = False) -> Any:
    """Draw an array whose products and exponentials fit float32, but which may hold NaN and infinities."""
    x = draw(some.arrays(dtypes, shape))
    if x.dtype.kind in "iu":
        return np.asarray(np.fmod(x, 20))
    x = np.asarray(x * x.dtype.type(draw(st.sampled_from([1, 8]))))
    return np.asarray(np.nan_to_num(x, posinf=1, neginf=-1)) if finite else x


COMPLEX = Refusal(Call(np.array([1], "complex64")), TypeError, "expected real input")
LIMITS = f32([-INF, -3e38, 0, 3e38, INF, NAN])
BAD_SLICES = [
    Refusal(Call(ones(2, 3), axis=2), ValueError, r"axis 2 is out of range for shape \(2, 3\)"),
    Refusal(Call(ones(2, 3), axis=(1, -1)), ValueError, "twice"),
    Refusal(Call(np.array([1], "complex64")), TypeError, "expected real input, got complex64"),
]
