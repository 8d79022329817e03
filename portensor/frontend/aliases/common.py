"""The spellings that NumPy and torch have in common, and the pieces of their own."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...backends.registry import array_namespace, backend_of
from ...base.dtypes import KIND
from ..scope import traced_in

#: A call in the standard's terms: a function's name, its arguments and its keywords.
Call = tuple[str, Sequence[Any], dict[str, Any]]
#: Takes the library's arguments. Gives the standard's call, or None if the standard has nothing the same.
Form = Callable[..., Call | None]

#: These give the standard function's values, but promise a layout in memory, or a copy, that it does not.
LAID_OUT = frozenset(("clone", "contiguous", "copy", "flatten", "ravel", "view", "view_as"))


def call(name: str, /, *args: Any, **options: Any) -> Call:
    return name, args, {option: value for option, value in options.items() if value is not None}


def positional(name: str, count: int) -> Form:
    return lambda *args: (name, args, {}) if len(args) == count else None


def with_options(name: str, count: int, options: str) -> Form:
    """Restate a function of ``count`` arguments and some options, written ``theirs:ours`` if they differ."""
    ours = {each.partition(":")[0]: each.rpartition(":")[2] for each in options.split()}

    def form(*args: Any, **kwargs: Any) -> Call | None:
        given = dict(zip(ours, args[count:], strict=False), **kwargs)
        given = {each: value for each, value in given.items() if value is not None}
        if not count <= len(args) <= count + len(ours) or any(ours.get(each, "_") == "_" for each in given):
            return None
        return call(name, *args[:count], **{ours[each]: value for each, value in given.items()})

    return form


def spread(args: Sequence[Any]) -> tuple[Any, ...]:
    """Read ``f((2, 3))`` and ``f(2, 3)`` alike."""
    return tuple(args[0]) if len(args) == 1 and isinstance(args[0], (tuple, list)) else tuple(args)


def swapped(x: Any, first: int, second: int) -> Call:
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return call("permute_dims", x, tuple(order))


def transposed(x: Any, *order: Any, axes: Any = None) -> Call:
    axes = spread(order) if order and order[0] is not None else axes
    return call("permute_dims", x, (*range(x.ndim),)[::-1] if axes is None else tuple(axes))


def squeezed(x: Any, axis: Any = None) -> Call:
    return call("squeeze", x, tuple(i for i, n in enumerate(x.shape) if n == 1) if axis is None else axis)


def copied(x: Any) -> Call:
    return call("astype", x, x.dtype)


def ranks(*arrays: Any) -> set[int]:
    return {getattr(x, "ndim", 0) for x in arrays}


def _dot(a: Any, b: Any) -> Call | None:
    return call("matmul", a, b) if a.ndim and 0 < b.ndim <= 2 else None


def norm_of(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Call | None:
    if ord is None or isinstance(axis, int) or x.ndim == 1:
        return call("linalg.vector_norm", x, axis=axis, keepdims=keepdims, ord=ord)
    whole = axis is None and x.ndim == 2
    return call("linalg.matrix_norm", x, keepdims=keepdims, ord=ord) if whole else None


def kind_of(x: Any, dtype: Any = None) -> str:
    """Return the kind of an array's dtype, or of another dtype of its library."""
    return KIND[backend_of(x).named(x.dtype if dtype is None else dtype)]


def cast_to(x: Any, dtype: Any) -> Any:
    return x if dtype is None or dtype == x.dtype else array_namespace(x).astype(x, dtype)


def clipped(x: Any, min: Any = None, max: Any = None) -> Call:
    # The standard's keeps the dtype of x, while the libraries' own promote it with arrays of bounds.
    bounds = [b for b in (min, max) if hasattr(b, "ndim") and (b.ndim or kind_of(b) == "f" != kind_of(x))]
    return call("clip", cast_to(x, array_namespace(x).result_type(x, *bounds)), min=min, max=max)


def mean_of(x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Call | None:
    inexact = dtype is None or kind_of(x, dtype) in "fc"
    return call("mean", cast_to(x, dtype), axis=axis, keepdims=keepdims) if inexact else None


def cumulative(name: str) -> Form:
    return lambda x, axis=None, dtype=None: call(
        name, x.reshape(-1) if axis is None and x.ndim != 1 else x, axis=axis, dtype=dtype
    )


def rounded(x: Any, decimals: int = 0) -> Call:
    return call("round", x, decimals=decimals or None)  # Each library's round takes it, and is flat.


def at_least(rank: int, x: Any) -> Any:
    if not hasattr(x, "ndim"):
        if traced_in([x]):
            raise TypeError("a list of traced arrays")
        return np.array(x, ndmin=rank)
    return x if x.ndim >= rank else x[(*[None] * (rank - x.ndim), ...)]


def _side_by_side(arrays: Sequence[Any]) -> Call:
    arrays = [at_least(1, x) for x in arrays]
    return call("concat", arrays, axis=min(arrays[0].ndim - 1, 1))


def grids(*arrays: Any, indexing: str = "xy") -> Call | None:
    return call("meshgrid", *arrays, indexing=indexing) if ranks(*arrays) == {1} else None


def diagonal_of(x: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Call | None:
    moved = array_namespace(x).moveaxis(x, (axis1, axis2), (-2, -1)) if x.ndim > 1 else None
    return None if moved is None else call("linalg.diagonal", moved, offset=offset)


_UNARY = (
    "abs ceil conj cos cosh exp expm1 floor imag isfinite isinf isnan log log10 log1p log2 logical_not "
    "negative positive real reciprocal signbit sin sinh sqrt square tan tanh trunc"
)
BINARY = (
    "add bitwise_and bitwise_or bitwise_xor copysign divide greater greater_equal hypot less less_equal "
    "logaddexp logical_and logical_or logical_xor matmul maximum minimum multiply nextafter not_equal pow "
    "floor_divide remainder subtract"
)
_INVERSES = dict.fromkeys(("sin", "cos", "tan", "sinh", "cosh", "tanh"), 1) | {"tan2": 2}
BOTH: dict[str, Form] = {
    **{name: positional(name, 1) for name in _UNARY.split()},
    **{name: positional(name, 2) for name in BINARY.split()},
    **{arc + name: positional(f"a{name}", n) for name, n in _INVERSES.items() for arc in ("a", "arc")},
    "where": positional("where", 3),
    "broadcast_to": lambda x, shape: call("broadcast_to", x, spread([shape])),
    "clip": clipped,
    "absolute": positional("abs", 1),
    "diag": lambda x, k=0: diagonal_of(x, k) if x.ndim == 2 else None,
    "dot": _dot,
    "hstack": _side_by_side,
    "moveaxis": positional("moveaxis", 3),
    "outer": lambda a, b: call("linalg.outer", a, b) if ranks(a, b) == {1} else None,
    "ravel": lambda x: call("reshape", x, (-1,)),
    "reshape": lambda x, first, *rest, copy=None: call("reshape", x, spread((first, *rest)), copy=copy),
    "round": rounded,
    "swapaxes": swapped,
    "trace": lambda x: call("linalg.trace", x) if x.ndim == 2 else None,
    "vstack": lambda arrays: call("concat", [at_least(2, x) for x in arrays], axis=0),
}
LINALG: dict[str, Form] = {
    **{
        name: positional(f"linalg.{name}", 1)
        for name in "cholesky det eig eigh eigvals eigvalsh inv pinv slogdet svdvals".split()
    },
    **{name: positional(f"linalg.{name}", 2) for name in ("matrix_power", "solve")},
    "qr": lambda x, mode="reduced": call("linalg.qr", x) if mode == "reduced" else None,
    "svd": with_options("linalg.svd", 1, "full_matrices"),
    "norm": norm_of,
}
CUMULATIVE = ("cumulative_prod", "cumulative_sum")
FFTS = ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")


def restate(form: Form | None, args: Sequence[Any], kwargs: dict[str, Any]) -> Call | None:
    try:
        return None if form is None else form(*args, **kwargs)
    except (TypeError, ValueError, IndexError, AttributeError):  # arguments that the form does not know
        return None
