"""NumPy's and torch's own spellings of standard functions, so that tracers can follow them too.

Only forms that mean just what the standard's function means are restated. A method's name starts with a dot.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .base import Call
from .dtypes import KIND
from .registry import array_namespace, backend_of

#: Takes the library's arguments. Gives the standard's call, or None if the standard has nothing the same.
Form = Callable[..., Call | None]

#: These give the standard function's values, but promise a layout in memory, or a copy, that it does not.
LAID_OUT = frozenset(("clone", "contiguous", "copy", "flatten", "ravel", "view", "view_as"))


def _call(name: str, /, *args: Any, **options: Any) -> Call:
    return name, args, {option: value for option, value in options.items() if value is not None}


def _positional(name: str, count: int) -> Form:
    return lambda *args: (name, args, {}) if len(args) == count else None


def _with_options(name: str, count: int, options: str) -> Form:
    """Restate a function of ``count`` arguments and some options, written ``theirs:ours`` if they differ."""
    ours = {each.partition(":")[0]: each.rpartition(":")[2] for each in options.split()}

    def form(*args: Any, **kwargs: Any) -> Call | None:
        given = dict(zip(ours, args[count:], strict=False), **kwargs)
        given = {each: value for each, value in given.items() if value is not None}
        if not count <= len(args) <= count + len(ours) or any(ours.get(each, "_") == "_" for each in given):
            return None
        return _call(name, *args[:count], **{ours[each]: value for each, value in given.items()})

    return form


def _spread(args: Sequence[Any]) -> tuple[Any, ...]:
    """Read ``f((2, 3))`` and ``f(2, 3)`` alike."""
    return tuple(args[0]) if len(args) == 1 and isinstance(args[0], (tuple, list)) else tuple(args)


def _swapped(x: Any, first: int, second: int) -> Call:
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return _call("permute_dims", x, tuple(order))


def _transposed(x: Any, *order: Any, axes: Any = None) -> Call:
    axes = _spread(order) if order and order[0] is not None else axes
    return _call("permute_dims", x, (*range(x.ndim),)[::-1] if axes is None else tuple(axes))


def _squeezed(x: Any, axis: Any = None) -> Call:
    return _call("squeeze", x, tuple(i for i, n in enumerate(x.shape) if n == 1) if axis is None else axis)


def _copied(x: Any) -> Call:
    return _call("astype", x, x.dtype)


def _ranks(*arrays: Any) -> set[int]:
    return {getattr(x, "ndim", 0) for x in arrays}


def _dot(a: Any, b: Any) -> Call | None:
    return _call("matmul", a, b) if min(_ranks(a, b)) and b.ndim <= 2 else None


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Call | None:
    if ord is None or isinstance(axis, int) or x.ndim == 1:
        return _call("linalg.vector_norm", x, axis=axis, keepdims=keepdims, ord=ord)
    whole = axis is None and x.ndim == 2
    return _call("linalg.matrix_norm", x, keepdims=keepdims, ord=ord) if whole else None


def _kind(x: Any, dtype: Any = None) -> str:
    """Return the kind of an array's dtype, or of another dtype of its library."""
    return KIND[backend_of(x).named(x.dtype if dtype is None else dtype)]


def _cast(x: Any, dtype: Any) -> Any:
    return x if dtype is None or dtype == x.dtype else array_namespace(x).astype(x, dtype)


def _clip(x: Any, min: Any = None, max: Any = None) -> Call:
    # The standard's keeps the dtype of x, while the libraries' own promote it with arrays of bounds.
    bounds = [b for b in (min, max) if hasattr(b, "ndim") and (b.ndim or _kind(b) == "f" != _kind(x))]
    return _call("clip", _cast(x, array_namespace(x).result_type(x, *bounds)), min=min, max=max)


def _mean(x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Call | None:
    inexact = dtype is None or _kind(x, dtype) in "fc"
    return _call("mean", _cast(x, dtype), axis=axis, keepdims=keepdims) if inexact else None


def _running(name: str) -> Form:
    return lambda x, axis=None, dtype=None: _call(
        name, x.reshape(-1) if axis is None and x.ndim != 1 else x, axis=axis, dtype=dtype
    )


def _rounded(x: Any, decimals: int = 0) -> Call:
    return _call("round", x, decimals=decimals or None)  # Each library's round takes it, and is flat.


def _at_least(rank: int, x: Any) -> Any:
    if not hasattr(x, "ndim"):
        return np.array(x, ndmin=rank)
    return x if x.ndim >= rank else x[(*[None] * (rank - x.ndim), ...)]


def _side_by_side(arrays: Sequence[Any]) -> Call:
    arrays = [_at_least(1, x) for x in arrays]
    return _call("concat", arrays, axis=min(arrays[0].ndim - 1, 1))


def _grids(*arrays: Any, indexing: str = "xy") -> Call | None:
    return _call("meshgrid", *arrays, indexing=indexing) if _ranks(*arrays) == {1} else None


def _diagonal(x: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Call | None:
    last = x.ndim > 1 and axis1 in (-2, x.ndim - 2) and axis2 in (-1, x.ndim - 1)
    return _call("linalg.diagonal", x, offset=offset) if last else None


_UNARY = (
    "abs ceil conj cos cosh exp expm1 floor imag isfinite isinf isnan log log10 log1p log2 logical_not "
    "negative positive real reciprocal signbit sin sinh sqrt square tan tanh trunc"
)
_BINARY = (
    "add bitwise_and bitwise_or bitwise_xor copysign divide greater greater_equal hypot less less_equal "
    "logaddexp logical_and logical_or logical_xor matmul maximum minimum multiply nextafter not_equal pow "
    "floor_divide remainder subtract"
)
_INVERSES = dict.fromkeys(("sin", "cos", "tan", "sinh", "cosh", "tanh"), 1) | {"tan2": 2}
_BOTH: dict[str, Form] = {
    **{name: _positional(name, 1) for name in _UNARY.split()},
    **{name: _positional(name, 2) for name in _BINARY.split()},
    **{arc + name: _positional(f"a{name}", n) for name, n in _INVERSES.items() for arc in ("a", "arc")},
    "where": _positional("where", 3),
    "broadcast_to": lambda x, shape: _call("broadcast_to", x, _spread([shape])),
    "clip": _clip,
    "absolute": _positional("abs", 1),
    "diag": lambda x, k=0: _diagonal(x, k) if x.ndim == 2 else None,
    "dot": _dot,
    "hstack": _side_by_side,
    "moveaxis": _positional("moveaxis", 3),
    "outer": lambda a, b: _call("linalg.outer", a, b) if _ranks(a, b) == {1} else None,
    "ravel": lambda x: _call("reshape", x, (-1,)),
    "reshape": lambda x, first, *rest: _call("reshape", x, _spread((first, *rest))),
    "round": _rounded,
    "swapaxes": _swapped,
    "trace": lambda x: _call("linalg.trace", x) if x.ndim == 2 else None,
    "vstack": lambda arrays: _call("concat", [_at_least(2, x) for x in arrays], axis=0),
}
_LINALG: dict[str, Form] = {
    **{
        name: _positional(f"linalg.{name}", 1)
        for name in "cholesky det eig eigh eigvals eigvalsh inv pinv slogdet svdvals".split()
    },
    **{name: _positional(f"linalg.{name}", 2) for name in ("matrix_power", "solve")},
    "qr": lambda x, mode="reduced": _call("linalg.qr", x) if mode == "reduced" else None,
    "svd": _with_options("linalg.svd", 1, "full_matrices"),
    "norm": _norm,
}
_CUMULATIVE = ("cumulative_prod", "cumulative_sum")
_FFTS = ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")

_NUMPY: dict[str, Form] = {
    **_BOTH,
    **{f"linalg.{name}": form for name, form in _LINALG.items()},
    **{f"fft.{name}": _with_options(f"fft.{name}", 1, "n axis norm") for name in _FFTS},
    **{f"fft.{name}n": _with_options(f"fft.{name}n", 1, "s axes norm") for name in _FFTS[:4]},
    **{name: _with_options(name, 1, "axis out:_ keepdims") for name in ("all", "any", "max", "min")},
    **{f"fft.{name}": _with_options(f"fft.{name}", 1, "axes") for name in ("fftshift", "ifftshift")},
    **{f"a{name}": _with_options(name, 1, "axis out:_ keepdims") for name in ("max", "min")},
    **{name: _with_options(name, 1, "axis dtype out:_ keepdims") for name in ("prod", "sum")},
    **{name: _with_options(name, 1, "axis dtype include_initial") for name in _CUMULATIVE},
    **{name: _with_options(name, 2, "axis") for name in ("linalg.cross", "linalg.vecdot", "vecdot")},
    **{name: _with_options(name, 2, "axes") for name in ("linalg.tensordot", "tensordot")},
    **{name: _positional(name, 1) for name in ("linalg.matrix_transpose", "matrix_transpose")},
    **{name: _with_options(name, 1, "offset") for name in ("linalg.diagonal", "linalg.trace")},
    **{
        name: _with_options(name, 1, "axis dtype:_ out:_ ddof:correction keepdims") for name in ("std", "var")
    },
    **{name: _positional(name, 2) for name in ("equal", "linalg.matmul", "linalg.outer", "tile")},
    **{name: _with_options(name, 1, "axis") for name in ("expand_dims", "flip", "stack", "unstack")},
    **{name: _with_options(name, 1, "k") for name in ("tril", "triu")},
    **{name: _with_options(name, 1, "dtype") for name in ("ones_like", "zeros_like")},
    "append": lambda x, values, axis=None: ("concat", ([x, _at_least(1, values)],), {"axis": axis}),
    "around": _rounded,
    "astype": lambda x, dtype, *, copy=True: _call("astype", x, dtype, copy=copy),
    "broadcast_arrays": lambda *arrays: _call("broadcast_arrays", *arrays),
    "concatenate": lambda arrays, axis=0: ("concat", (arrays,), {"axis": axis}),
    "conjugate": _positional("conj", 1),
    "copy": _copied,
    "cross": _positional("linalg.cross", 2),
    "cumprod": _running("cumulative_prod"),
    "cumsum": _running("cumulative_sum"),
    "diagonal": _diagonal,
    "diff": _with_options("diff", 1, "n axis prepend append"),
    "flatten": lambda x: _call("reshape", x, (-1,), copy=True),
    "invert": _positional("bitwise_invert", 1),
    "left_shift": _positional("bitwise_left_shift", 2),
    "linalg.matrix_norm": _with_options("linalg.matrix_norm", 1, "keepdims ord"),
    "linalg.vector_norm": _with_options("linalg.vector_norm", 1, "axis keepdims ord"),
    "mean": _mean,
    "meshgrid": _grids,
    "power": _positional("pow", 2),
    "repeat": lambda x, repeats, axis=None: _call("repeat", x, repeats, axis=axis),
    "right_shift": _positional("bitwise_right_shift", 2),
    "rint": _positional("round", 1),
    "roll": lambda x, shift, axis=None: _call("roll", x, shift, axis=axis),
    "sign": _positional("sign", 1),
    "squeeze": _squeezed,
    "take": lambda x, i, axis=None: _call("take", x, i, axis=axis) if _ranks(i) == {1} else None,
    "take_along_axis": lambda x, i, axis=-1: (
        None if axis is None else _call("take_along_axis", x, i, axis=axis)
    ),
    "transpose": _transposed,
    "ufunc erf": _positional("erf", 1),
    "ufunc erfc": _positional("erfc", 1),
}
_NUMPY_FUNCTIONS = _NUMPY | {"sort": lambda x, axis=-1: None if axis is None else _call("sort", x, axis=axis)}


def _reduced(name: str, **fixed: Any) -> Form:
    def form(x: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Call | None:
        if isinstance(dim, bool) or _kind(x, dtype) == "u":  # std(x, unbiased), and sums that are int64
            return None
        axis = tuple(dim) or None if isinstance(dim, (list, tuple)) else dim
        if name in ("sum", "prod"):
            return _call(name, x, axis=axis, keepdims=keepdim, dtype=dtype)
        return _call(name, _cast(x, dtype), axis=axis, keepdims=keepdim, **fixed)

    return form


def _spread_of(name: str) -> Form:
    return lambda x, dim=None, unbiased=True, keepdim=False, *, correction=None: _reduced(
        name, correction=int(unbiased) if correction is None else correction
    )(x, dim, keepdim)


def _weak(a: Any, b: Any) -> tuple[Any, Any]:
    """Cast a 0-d tensor as torch does, which lets it widen only a tensor of a lower kind."""
    if hasattr(a, "ndim") and hasattr(b, "ndim") and a.dtype != b.dtype and bool(a.ndim) != bool(b.ndim):
        kinds = {_kind(x).replace("u", "i") for x in (a, b)}
        if len(kinds) == 1:
            return (a, _cast(b, a.dtype)) if a.ndim else (_cast(a, b.dtype), b)
    return a, b


def _binary(name: str) -> Form:
    return lambda a, b: _call(name, *_weak(a, b))


def _to(x: Any, first: Any = None, dtype: Any = None, *, device: Any = None, copy: bool = False) -> Call:
    """``first`` is a dtype, a device, or a tensor that has both."""
    if hasattr(first, "dtype"):
        dtype, device = first.dtype, first.device
    elif isinstance(first, type(x.dtype)):
        dtype = first
    elif first is not None:
        device = first
    device = None if device is None or type(x.device)(device) == x.device else device
    return _call("astype", x, dtype or x.dtype, copy=copy, device=device)


def _to_dtype(name: str) -> Form:
    return lambda x: _to(x, backend_of(x).dtypes[name])


def _expanded(x: Any, *sizes: Any) -> Call:
    sizes = _spread(sizes)
    kept = (*[-1] * (len(sizes) - x.ndim), *x.shape)
    return _call("broadcast_to", x, tuple([kept[i] if n == -1 else n for i, n in enumerate(sizes)]))


def _flattened(x: Any, start_dim: int = 0, end_dim: int = -1) -> Call | None:
    first, last = (range(x.ndim or 1)[dim] for dim in (start_dim, end_dim))
    shape = (*x.shape[:first], math.prod(x.shape[first : last + 1]), *x.shape[last + 1 :])
    return _call("reshape", x, shape) if first <= last else None


def _gathered(x: Any, dim: int, index: Any) -> Call | None:
    others = [[n for axis, n in enumerate(each.shape) if axis != dim % x.ndim] for each in (x, index)]
    return _call("take_along_axis", x, index, axis=dim) if x.ndim and others[0] == others[1] else None


def _p_norm(x: Any, p: Any, dim: Any, keepdim: bool) -> Call | None:
    order = 2 if p in ("fro", None) else p
    return None if p == "nuc" else _call("linalg.vector_norm", x, axis=dim, keepdims=keepdim, ord=order)


def _masked_fill(x: Any, mask: Any, value: Any) -> Call | None:
    plain = _kind(x) == "f" and _kind(mask) == "b" and isinstance(value, (int, float))
    return _call("where", mask, value, x) if plain else None


_SHORT = (
    "div:divide eq:equal ge:greater_equal gt:greater le:less_equal lt:less mul:multiply ne:not_equal "
    "sub:subtract true_divide:divide atan2 arctan2:atan2"
)
_CASTS = "bfloat16 bool double:float64 float:float32 half:float16 int:int32 long:int64"
_TORCH: dict[str, Form] = {
    **_BOTH,
    **{f"linalg_{name}": form for name, form in _LINALG.items()},
    **{f"fft_{name}": _with_options(f"fft.{name}", 1, "n dim:axis norm") for name in _FFTS},
    **{each.split(":")[0]: _binary(each.split(":")[-1]) for each in f"{_BINARY} {_SHORT}".split()},
    **{"." + each.split(":")[0]: _to_dtype(each.split(":")[-1]) for each in _CASTS.split()},
    **{name: _positional(name, 1) for name in ("erf", "erfc", "max", "min", "ones_like", "zeros_like")},
    **{name: _with_options("concat", 1, "dim:axis") for name in ("cat", "concat", "concatenate")},
    **{name: _positional("matmul", 2) for name in ("bmm", "mm", "mv")},
    **{name: _with_options(name, 1, "diagonal:k") for name in ("tril", "triu")},
    **{name: _reduced(name) for name in ("mean", "prod", "sum")},
    ".expand": _expanded,
    ".expand_as": lambda x, other: _expanded(x, other.shape),
    ".repeat": lambda x, *counts: _call("tile", x, _spread(counts)),
    ".reshape_as": lambda x, other: _call("reshape", x, tuple(other.shape)),
    ".to": _to,
    ".type_as": lambda x, other: _to(x, other),
    ".view_as": lambda x, other: _call("reshape", x, tuple(other.shape)),
    ".where": lambda x, condition, other: _call("where", condition, *_weak(x, other)),
    "amax": _reduced("max"),
    "amin": _reduced("min"),
    "clamp": _clip,
    "clamp_max": lambda x, max: _clip(x, max=max),
    "clamp_min": lambda x, min: _clip(x, min),
    "clone": _copied,
    "contiguous": _copied,
    "cumprod": _with_options("cumulative_prod", 1, "dim:axis dtype"),
    "cumsum": _with_options("cumulative_sum", 1, "dim:axis dtype"),
    "det": _LINALG["det"],
    "detach": _positional("stop_gradient", 1),
    "diagonal": lambda x, offset=0, dim1=0, dim2=1: _diagonal(x, offset, dim1, dim2),
    "diff": _with_options("diff", 1, "n dim:axis prepend append"),
    "flatten": _flattened,
    "flip": lambda x, *rest, dims=(): _call("flip", x, axis=_spread(rest) or tuple(dims)),
    "gather": _gathered,
    "index_select": lambda x, dim, index: _call("take", x, index, axis=dim) if index.ndim == 1 else None,
    "inverse": _LINALG["inv"],
    "linalg_cross": _with_options("linalg.cross", 2, "dim:axis"),
    "linalg_norm": lambda x, ord=None, dim=None, keepdim=False: _norm(x, ord, dim, keepdim),
    "linalg_vecdot": _with_options("linalg.vecdot", 2, "dim:axis"),
    "linalg_vector_norm": _with_options("linalg.vector_norm", 1, "ord dim:axis keepdim:keepdims"),
    "masked_fill": _masked_fill,
    "meshgrid": lambda *arrays, indexing=None: _grids(*_spread(arrays), indexing=indexing or "ij"),
    "movedim": _BOTH["moveaxis"],
    "neg": _positional("negative", 1),
    "norm": lambda x, p="fro", dim=None, keepdim=False, dtype=None: _p_norm(_cast(x, dtype), p, dim, keepdim),
    "permute": lambda x, first, *rest: _transposed(x, first, *rest),
    "repeat_interleave": lambda x, repeats, dim=None: _call("repeat", x, repeats, axis=dim),
    "roll": lambda x, shifts, dims=None: _call("roll", x, shifts, axis=dims),
    "squeeze": lambda x, dim=None: _squeezed(x, () if dim is not None and x.shape[dim] != 1 else dim),
    "stack": _with_options("stack", 1, "dim:axis"),
    "std": _spread_of("std"),
    "t": lambda x: _transposed(x) if x.ndim <= 2 else None,
    "take_along_dim": lambda x, indices, dim: _call("take_along_axis", x, indices, axis=operator.index(dim)),
    "tensordot": _with_options("tensordot", 2, "dims:axes"),
    "tile": lambda x, *counts, dims=(): _call("tile", x, _spread(counts) or tuple(dims)),
    "transpose": _swapped,
    "unbind": _with_options("unstack", 1, "dim:axis"),
    "unsqueeze": lambda x, dim: _call("expand_dims", x, axis=dim),
    "var": _spread_of("var"),
    "view": lambda x, first, *rest: _call("reshape", x, tuple(map(operator.index, _spread((first, *rest))))),
    "where": lambda condition, a, b: _call("where", condition, *_weak(a, b)),
}
# torch takes NumPy's keywords too.
_ALIASES = {"axis": "dim", "keepdims": "keepdim"}


def _restate(form: Form | None, args: Sequence[Any], kwargs: dict[str, Any]) -> Call | None:
    try:
        return None if form is None else form(*args, **kwargs)
    except (TypeError, IndexError, AttributeError):  # arguments that the form does not know
        return None


def numpy_call(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Call | None:
    """Restate a NumPy function, ufunc or array method. Dask, CuPy and JAX spell them the same way."""
    return _restate(_NUMPY.get(name[1:]) if name[:1] == "." else _NUMPY_FUNCTIONS.get(name), args, kwargs)


def torch_call(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Call | None:
    """Restate a torch function or tensor method."""
    form = _TORCH.get(name) or _TORCH.get(name.removeprefix("."))
    return _restate(form, args, {_ALIASES.get(option, option): value for option, value in kwargs.items()})
