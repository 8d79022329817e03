"""NumPy's and torch's own spellings of standard functions, so that tracers can record them too.

Only forms that mean exactly what the standard's function means are restated. The rest run on the library.
"""

from collections.abc import Sequence
from typing import Any

from .base import Call

_SAME_IN_BOTH = frozenset(
    "abs add bitwise_and bitwise_or bitwise_xor ceil copysign cos cosh divide exp expm1 floor greater "
    "greater_equal isfinite isinf isnan less less_equal log log10 log1p log2 logaddexp logical_and "
    "logical_not logical_or logical_xor matmul maximum minimum multiply negative not_equal positive "
    "reciprocal remainder round signbit sin sinh sqrt square subtract tan tanh trunc".split()
)
_INVERSES = {f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")}
_ARGUMENT_COUNT = {"round": 1, "where": 3, "clip": 3}

_NUMPY_NAMES = {
    **{name: name for name in (*_SAME_IN_BOTH, "clip", "equal", "floor_divide", "hypot", "sign", "where")},
    **_INVERSES,
    "absolute": "abs",
    "conjugate": "conj",
    "invert": "bitwise_invert",
    "left_shift": "bitwise_left_shift",
    "power": "pow",
    "right_shift": "bitwise_right_shift",
    "rint": "round",
}
_NUMPY_REDUCTIONS = frozenset(("all", "any", "max", "mean", "min", "prod", "std", "sum", "var"))

_TORCH_NAMES = {
    **{name: name for name in (*_SAME_IN_BOTH, *_INVERSES.values(), "erf", "erfc", "pow", "where")},
    **_INVERSES,
    "clamp": "clip",
    "div": "divide",
    "mul": "multiply",
    "neg": "negative",
    "sub": "subtract",
}
_TORCH_REDUCTIONS = {"amax": "max", "amin": "min", "mean": "mean", "sum": "sum"}


def _elementwise(name: str | None, args: Sequence[Any], kwargs: dict[str, Any]) -> Call | None:
    if name is None or kwargs or _ARGUMENT_COUNT.get(name, len(args)) != len(args):
        return None
    return name, args, kwargs


def _spread(args: Sequence[Any]) -> tuple[Any, ...]:
    """Read ``f((2, 3))`` and ``f(2, 3)`` alike."""
    return tuple(args[0]) if len(args) == 1 and isinstance(args[0], (tuple, list)) else tuple(args)


def numpy_call(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Call | None:
    """Restate a NumPy function, ufunc or array method. Dask spells them the same way."""
    x, rest = args[0], args[1:]
    if name in _NUMPY_REDUCTIONS and len(rest) <= 1 and kwargs.keys() <= {"axis", "keepdims"}:
        return name, (x,), {"axis": rest[0], **kwargs} if rest else kwargs
    if kwargs:
        return None
    if name == "astype" and len(rest) == 1:
        return name, args, {}
    if name == "reshape" and rest:
        return name, (x, _spread(rest)), {}
    if name == "transpose" and rest != (None,):
        return "permute_dims", (x, _spread(rest) or tuple(reversed(range(x.ndim)))), {}
    return _elementwise(_NUMPY_NAMES.get(name), args, kwargs)


def torch_call(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Call | None:
    """Restate a torch function or tensor method."""
    x, rest = args[0], args[1:]
    if name in _TORCH_REDUCTIONS and len(rest) <= 2 and kwargs.keys() <= {"dim", "keepdim"}:
        given = dict(zip(("dim", "keepdim"), rest, strict=False), **kwargs)
        axis = given.get("dim")
        options = {"axis": None if axis in ((), []) else axis, "keepdims": given.get("keepdim", False)}
        return _TORCH_REDUCTIONS[name], (x,), options
    if kwargs:
        return None
    if name in ("reshape", "permute") and rest:
        return "reshape" if name == "reshape" else "permute_dims", (x, _spread(rest)), {}
    if name == "unsqueeze" and len(rest) == 1:
        return "expand_dims", (x,), {"axis": rest[0]}
    return _elementwise(_TORCH_NAMES.get(name), args, kwargs)
