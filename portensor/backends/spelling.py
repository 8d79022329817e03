"""NumPy's and torch's own spellings of standard functions, so that tracers can follow them too.

Only forms that mean just what the standard's function means are restated. A method's name starts with a dot.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from .base import Call

#: Takes the library's arguments. Gives the standard's call, or None if the standard has nothing the same.
Form = Callable[..., Call | None]

#: These give the standard function's values, but promise a layout in memory, or a copy, that it does not.
LAID_OUT = frozenset(("clone", "contiguous", "copy", "flatten", "ravel", "view"))


def _call(name: str, /, *args: Any, **options: Any) -> Call:
    return name, args, {option: value for option, value in options.items() if value is not None}


def _positional(name: str, count: int) -> Form:
    return lambda *args: (name, args, {}) if len(args) == count else None


def _with_options(name: str, count: int, options: str) -> Form:
    """Restate a function of ``count`` arguments and some options, written ``theirs:ours`` if they differ."""
    ours = {each.partition(":")[0]: each.rpartition(":")[2] for each in options.split()}

    def form(*args: Any, **kwargs: Any) -> Call | None:
        given = dict(zip(ours, args[count:], strict=False), **kwargs)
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


def _transposed(x: Any, *axes: Any) -> Call:
    return _call(
        "permute_dims", x, _spread(axes) if axes and axes[0] is not None else (*range(x.ndim),)[::-1]
    )


def _squeezed(x: Any, axis: Any = None) -> Call:
    return _call("squeeze", x, tuple(i for i, n in enumerate(x.shape) if n == 1) if axis is None else axis)


def _copied(x: Any) -> Call:
    return _call("astype", x, x.dtype)


def _flat(x: Any) -> Call:
    return _call("reshape", x, (-1,))


def _ranks(*arrays: Any) -> set[int]:
    return {getattr(x, "ndim", 0) for x in arrays}


def _dot(a: Any, b: Any) -> Call | None:
    return _call("matmul", a, b) if min(_ranks(a, b)) and b.ndim <= 2 else None


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Call | None:
    if ord is None or isinstance(axis, int) or x.ndim == 1:
        return _call("linalg.vector_norm", x, axis=axis, keepdims=keepdims, ord=ord)
    whole = axis is None and x.ndim == 2
    return _call("linalg.matrix_norm", x, keepdims=keepdims, ord=ord) if whole else None


def _running(name: str) -> Form:
    return lambda x, axis=None: None if axis is None and x.ndim != 1 else _call(name, x, axis=axis)


_UNARY = (
    "abs ceil conj cos cosh exp expm1 floor imag isfinite isinf isnan log log10 log1p log2 logical_not "
    "negative positive real reciprocal round signbit sin sinh sqrt square tan tanh trunc"
)
_BINARY = (
    "add bitwise_and bitwise_or bitwise_xor copysign divide greater greater_equal hypot less less_equal "
    "logaddexp logical_and logical_or logical_xor matmul maximum minimum multiply not_equal pow remainder "
    "subtract"
)
_INVERSES = dict.fromkeys(("sin", "cos", "tan", "sinh", "cosh", "tanh"), 1) | {"tan2": 2}
_BOTH: dict[str, Form] = {
    **{name: _positional(name, 1) for name in _UNARY.split()},
    **{name: _positional(name, 2) for name in _BINARY.split()},
    **{arc + name: _positional(f"a{name}", n) for name, n in _INVERSES.items() for arc in ("a", "arc")},
    "where": _positional("where", 3),
    "broadcast_to": lambda x, shape: _call("broadcast_to", x, _spread([shape])),
    "clip": lambda x, min=None, max=None: _call("clip", x, min=min, max=max),
    "dot": _dot,
    "moveaxis": _positional("moveaxis", 3),
    "outer": lambda a, b: _call("linalg.outer", a, b) if _ranks(a, b) == {1} else None,
    "ravel": _flat,
    "reshape": lambda x, first, *rest: _call("reshape", x, _spread((first, *rest))),
    "swapaxes": _swapped,
    "trace": lambda x: _call("linalg.trace", x) if x.ndim == 2 else None,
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
_FFTS = ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")

_NUMPY: dict[str, Form] = {
    **_BOTH,
    **{f"linalg.{name}": form for name, form in _LINALG.items()},
    **{f"fft.{name}": _with_options(f"fft.{name}", 1, "n axis norm") for name in _FFTS},
    **{f"fft.{name}n": _with_options(f"fft.{name}n", 1, "s axes norm") for name in _FFTS[:4]},
    **{name: _with_options(name, 1, "axis out:_ keepdims") for name in ("all", "any", "max", "min")},
    **{name: _with_options(name, 1, "axis dtype:_ out:_ keepdims") for name in ("mean", "prod", "sum")},
    **{
        name: _with_options(name, 1, "axis dtype:_ out:_ ddof:correction keepdims") for name in ("std", "var")
    },
    **{name: _positional(name, 2) for name in ("astype", "equal", "floor_divide", "tile")},
    **{name: _with_options(name, 1, "axis") for name in ("expand_dims", "flip", "stack")},
    **{name: _with_options(name, 1, "k") for name in ("tril", "triu")},
    **{name: _with_options(name, 1, "dtype") for name in ("ones_like", "zeros_like")},
    **{name: _with_options(name, 2, "axis") for name in ("repeat", "roll")},
    "absolute": _positional("abs", 1),
    "concatenate": lambda arrays, axis=0: ("concat", (arrays,), {"axis": axis}),
    "conjugate": _positional("conj", 1),
    "copy": _copied,
    "cross": _positional("linalg.cross", 2),
    "cumprod": _running("cumulative_prod"),
    "cumsum": _running("cumulative_sum"),
    "diagonal": lambda x, offset=0: _call("linalg.diagonal", x, offset=offset) if x.ndim == 2 else None,
    "diff": _with_options("diff", 1, "n axis"),
    "flatten": lambda x: _call("reshape", x, (-1,), copy=True),
    "invert": _positional("bitwise_invert", 1),
    "left_shift": _positional("bitwise_left_shift", 2),
    "power": _positional("pow", 2),
    "right_shift": _positional("bitwise_right_shift", 2),
    "rint": _positional("round", 1),
    "sign": _positional("sign", 1),
    "squeeze": _squeezed,
    "take": lambda x, i, axis=None: _call("take", x, i, axis=axis) if _ranks(i) == {1} else None,
    "take_along_axis": lambda x, i, axis=-1: (
        None if axis is None else _call("take_along_axis", x, i, axis=axis)
    ),
    "tensordot": _with_options("tensordot", 2, "axes"),
    "transpose": _transposed,
    "ufunc erf": _positional("erf", 1),
    "ufunc erfc": _positional("erfc", 1),
}
_NUMPY_FUNCTIONS = _NUMPY | {"sort": lambda x, axis=-1: None if axis is None else _call("sort", x, axis=axis)}


def _reduced(name: str, **fixed: Any) -> Form:
    def form(x: Any, dim: Any = None, keepdim: bool = False) -> Call | None:
        if isinstance(dim, bool):  # std(x, unbiased)
            return None
        axis = tuple(dim) or None if isinstance(dim, (list, tuple)) else dim
        return _call(name, x, axis=axis, keepdims=keepdim, **fixed)

    return form


def _spread_of(name: str) -> Form:
    return lambda x, dim=None, *, correction=1, keepdim=False: _reduced(name, correction=correction)(
        x, dim, keepdim
    )


_TORCH: dict[str, Form] = {
    **_BOTH,
    **{f"linalg_{name}": form for name, form in _LINALG.items()},
    **{f"fft_{name}": _with_options(f"fft.{name}", 1, "n dim:axis norm") for name in _FFTS},
    **{name: _positional(name, 1) for name in ("erf", "erfc", "max", "min", "prod")},
    **{name: _with_options("concat", 1, "dim:axis") for name in ("cat", "concat")},
    **{name: _positional("matmul", 2) for name in ("bmm", "mm", "mv")},
    **{name: _positional(name, 1) for name in ("ones_like", "zeros_like")},
    **{name: _with_options(name, 1, "diagonal:k") for name in ("tril", "triu")},
    "amax": _reduced("max"),
    "amin": _reduced("min"),
    "clamp": _BOTH["clip"],
    "clone": _copied,
    "contiguous": _copied,
    "cumprod": lambda x, dim: _call("cumulative_prod", x, axis=dim),
    "cumsum": lambda x, dim: _call("cumulative_sum", x, axis=dim),
    "detach": _positional("stop_gradient", 1),
    "div": _positional("divide", 2),
    "flatten": _flat,
    "flip": lambda x, *dims: _call("flip", x, axis=_spread(dims)),
    "linalg_norm": lambda x, ord=None, dim=None, keepdim=False: _norm(x, ord, dim, keepdim),
    "mean": _reduced("mean"),
    "mul": _positional("multiply", 2),
    "neg": _positional("negative", 1),
    "permute": lambda x, first, *rest: _transposed(x, first, *rest),
    "squeeze": lambda x, dim=None: _squeezed(x, dim) if dim is None or x.shape[dim] == 1 else None,
    "stack": _with_options("stack", 1, "dim:axis"),
    "std": _spread_of("std"),
    "sub": _positional("subtract", 2),
    "sum": _reduced("sum"),
    "t": lambda x: _transposed(x) if x.ndim <= 2 else None,
    "transpose": _swapped,
    "unsqueeze": lambda x, dim: _call("expand_dims", x, axis=dim),
    "var": _spread_of("var"),
    "view": lambda x, first, *rest: _call("reshape", x, tuple(map(operator.index, _spread((first, *rest))))),
}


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
    return _restate(_TORCH.get(name.removeprefix(".")), args, kwargs)
