"""torch's spellings."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from ...backends.registry import array_namespace, backend_of
from .common import (
    BINARY,
    BOTH,
    FFTS,
    LINALG,
    Call,
    Form,
    call,
    cast_to,
    clipped,
    copied,
    diagonal_of,
    grids,
    kind_of,
    norm_of,
    positional,
    restate,
    spread,
    squeezed,
    swapped,
    transposed,
    with_options,
)


def _reduced(name: str, **fixed: Any) -> Form:
    def form(x: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Call | None:
        if isinstance(dim, bool) or kind_of(x, dtype) == "u":  # std(x, unbiased), and sums that are int64
            return None
        axis = tuple(dim) or None if isinstance(dim, (list, tuple)) else dim
        if name in ("sum", "prod"):
            return call(name, x, axis=axis, keepdims=keepdim, dtype=dtype)
        return call(name, cast_to(x, dtype), axis=axis, keepdims=keepdim, **fixed)

    return form


def _spread_of(name: str) -> Form:
    return lambda x, dim=None, unbiased=True, keepdim=False, *, correction=None: _reduced(
        name, correction=int(unbiased) if correction is None else correction
    )(x, dim, keepdim)


def _weak(a: Any, b: Any) -> tuple[Any, Any]:
    """Cast a 0-d tensor as torch does, which lets it widen only a tensor of a lower kind."""
    if hasattr(a, "ndim") and hasattr(b, "ndim") and a.dtype != b.dtype and bool(a.ndim) != bool(b.ndim):
        kinds = {kind_of(x).replace("u", "i") for x in (a, b)}
        if len(kinds) == 1:
            return (a, cast_to(b, a.dtype)) if a.ndim else (cast_to(a, b.dtype), b)
    return a, b


def _binary(name: str) -> Form:
    return lambda a, b: call(name, *_weak(a, b))


def _to(x: Any, first: Any = None, dtype: Any = None, *, device: Any = None, copy: bool = False) -> Call:
    """``first`` is a dtype, a device, or a tensor that has both."""
    if hasattr(first, "dtype"):
        dtype, device = first.dtype, first.device
    elif isinstance(first, type(x.dtype)):
        dtype = first
    elif first is not None:
        device = first
    device = None if device is None or type(x.device)(device) == x.device else device
    return call("astype", x, dtype or x.dtype, copy=copy, device=device)


def _to_dtype(name: str) -> Form:
    return lambda x: _to(x, backend_of(x).dtypes[name])


def _expanded(x: Any, *sizes: Any) -> Call:
    sizes = spread(sizes)
    kept = (*[-1] * (len(sizes) - x.ndim), *x.shape)
    return call("broadcast_to", x, tuple([kept[i] if n == -1 else n for i, n in enumerate(sizes)]))


def _flattened(x: Any, start_dim: int = 0, end_dim: int = -1) -> Call | None:
    first, last = (range(x.ndim or 1)[dim] for dim in (start_dim, end_dim))
    shape = (*x.shape[:first], math.prod(x.shape[first : last + 1]), *x.shape[last + 1 :])
    return call("reshape", x, shape) if first <= last else None


def _gathered(x: Any, dim: int, index: Any) -> Call | None:
    others = [[n for axis, n in enumerate(each.shape) if axis != dim % x.ndim] for each in (x, index)]
    return call("take_along_axis", x, index, axis=dim) if x.ndim and others[0] == others[1] else None


def _p_norm(x: Any, p: Any, dim: Any, keepdim: bool) -> Call | None:
    order = 2 if p in ("fro", None) else p
    return None if p == "nuc" else call("linalg.vector_norm", x, axis=dim, keepdims=keepdim, ord=order)


def _masked_fill(x: Any, mask: Any, value: Any) -> Call | None:
    plain = kind_of(x) == "f" and kind_of(mask) == "b" and isinstance(value, (int, float))
    return call("where", mask, value, x) if plain else None


def _joined(tensors: Sequence[Any], dim: int = 0) -> Call:
    """torch passes over an empty vector, whatever the rank of the others."""
    kept = [x for x in tensors if tuple(x.shape) != (0,)] or list(tensors)
    dtype = array_namespace(*tensors).result_type(*tensors)
    return call("concat", [cast_to(x, dtype) for x in kept], axis=dim)


def _split(x: Any, split_size: Any, dim: Any = 0) -> Call | None:
    length = x.shape[dim := operator.index(dim)]
    if isinstance(split_size, (list, tuple)):
        sizes = list(map(operator.index, split_size))
    else:
        size = operator.index(split_size)
        sizes = [min(size, length - start) for start in range(0, length, size)] if length else [min(size, 0)]
    fits = sizes and sum(sizes) == length and min(sizes) >= 0
    return call("pieces", x, tuple(itertools.accumulate(sizes, initial=0)), dim % x.ndim) if fits else None


def _chunk(x: Any, chunks: Any, dim: Any = 0) -> Call | None:
    length, count = x.shape[operator.index(dim)], operator.index(chunks)
    return _split(x, -(-length // count) or [0] * count, dim) if count > 0 else None


def _are_matrices(a: Any, b: Any) -> bool:
    """Whether ``a`` is square, and torch would take it beside ``b`` in a routine of LAPACK's."""
    square = min(a.ndim, b.ndim) > 1 and a.shape[-1] == a.shape[-2]
    return square and a.dtype == b.dtype and kind_of(a) in "fc" and a.dtype.itemsize > 2


def _triangular(
    a: Any, b: Any, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Call | None:
    if not _are_matrices(a, b) or a.shape[-1] != b.shape[-2 if left else -1]:
        return None
    name, operands = ("solve_triangular", (a, b)) if left else ("divided_on_the_right", (b, a))
    return call(name, *operands, not upper, unitriangular)


def _cholesky_solve(b: Any, c: Any, upper: bool = False) -> Call | None:
    return call("cho_solve", c, b, not upper) if _are_matrices(c, b) and c.shape[-1] == b.shape[-2] else None


_SHORT = (
    "div:divide eq:equal ge:greater_equal gt:greater le:less_equal lt:less mul:multiply ne:not_equal "
    "sub:subtract true_divide:divide atan2 arctan2:atan2"
)
_CASTS = "bfloat16 bool double:float64 float:float32 half:float16 int:int32 long:int64"
_TORCH: dict[str, Form] = {
    **BOTH,
    **{f"linalg_{name}": form for name, form in LINALG.items()},
    **{f"fft_{name}": with_options(f"fft.{name}", 1, "n dim:axis norm") for name in FFTS},
    **{each.split(":")[0]: _binary(each.split(":")[-1]) for each in f"{BINARY} {_SHORT}".split()},
    **{"." + each.split(":")[0]: _to_dtype(each.split(":")[-1]) for each in _CASTS.split()},
    **{name: positional(name, 1) for name in ("erf", "erfc", "max", "min", "ones_like", "zeros_like")},
    **dict.fromkeys(("cat", "concat", "concatenate"), _joined),
    **{name: positional("matmul", 2) for name in ("bmm", "mm", "mv")},
    **{name: with_options(name, 1, "diagonal:k") for name in ("tril", "triu")},
    **{name: _reduced(name) for name in ("mean", "prod", "sum")},
    **dict.fromkeys(
        ("linalg_matrix_exp", "matrix_exp"), lambda x: call("expm", x) if _are_matrices(x, x) else None
    ),
    ".expand": _expanded,
    ".expand_as": lambda x, other: _expanded(x, other.shape),
    ".repeat": lambda x, *counts: call("tile", x, spread(counts)),
    ".reshape_as": lambda x, other: call("reshape", x, tuple(other.shape)),
    ".to": _to,
    ".type_as": lambda x, other: _to(x, other),
    ".view_as": lambda x, other: call("reshape", x, tuple(other.shape)),
    ".where": lambda x, condition, other: call("where", condition, *_weak(x, other)),
    "amax": _reduced("max"),
    "amin": _reduced("min"),
    "broadcast_tensors": lambda *tensors: call("broadcast_arrays", *tensors),
    "cholesky_solve": _cholesky_solve,
    "clamp": clipped,
    "clamp_max": lambda x, max: clipped(x, max=max),
    "clamp_min": lambda x, min: clipped(x, min),
    "clone": copied,
    "contiguous": copied,
    "chunk": _chunk,
    "cumprod": with_options("cumulative_prod", 1, "dim:axis dtype"),
    "cumsum": with_options("cumulative_sum", 1, "dim:axis dtype"),
    "det": LINALG["det"],
    "detach": positional("stop_gradient", 1),
    "diagonal": lambda x, offset=0, dim1=0, dim2=1: diagonal_of(x, offset, dim1, dim2),
    "diff": with_options("diff", 1, "n dim:axis prepend append"),
    "flatten": _flattened,
    "flip": lambda x, *rest, dims=(): call("flip", x, axis=spread(rest) or tuple(dims)),
    "gather": _gathered,
    "index_select": lambda x, dim, index: call("take", x, index, axis=dim) if index.ndim == 1 else None,
    "inverse": LINALG["inv"],
    "linalg_cross": with_options("linalg.cross", 2, "dim:axis"),
    "linalg_norm": lambda x, ord=None, dim=None, keepdim=False: norm_of(x, ord, dim, keepdim),
    "linalg_solve_triangular": _triangular,
    "linalg_vecdot": with_options("linalg.vecdot", 2, "dim:axis"),
    "linalg_vector_norm": with_options("linalg.vector_norm", 1, "ord dim:axis keepdim:keepdims"),
    "masked_fill": _masked_fill,
    "meshgrid": lambda *arrays, indexing=None: grids(*spread(arrays), indexing=indexing or "ij"),
    "movedim": BOTH["moveaxis"],
    "neg": positional("negative", 1),
    "norm": lambda x, p="fro", dim=None, keepdim=False, dtype=None: _p_norm(
        cast_to(x, dtype), p, dim, keepdim
    ),
    "permute": lambda x, first, *rest: transposed(x, first, *rest),
    "repeat_interleave": lambda x, repeats, dim=None: call("repeat", x, repeats, axis=dim),
    "roll": lambda x, shifts, dims=None: call("roll", x, shifts, axis=dims),
    "split": _split,
    "squeeze": lambda x, dim=None: squeezed(x, () if dim is not None and x.shape[dim] != 1 else dim),
    "stack": with_options("stack", 1, "dim:axis"),
    "std": _spread_of("std"),
    "t": lambda x: transposed(x) if x.ndim <= 2 else None,
    "take_along_dim": lambda x, indices, dim: call("take_along_axis", x, indices, axis=operator.index(dim)),
    "tensordot": with_options("tensordot", 2, "dims:axes"),
    "tile": lambda x, *counts, dims=(): call("tile", x, spread(counts) or tuple(dims)),
    "transpose": swapped,
    "unbind": with_options("unstack", 1, "dim:axis"),
    "unsqueeze": lambda x, dim: call("expand_dims", x, axis=dim),
    "var": _spread_of("var"),
    "view": lambda x, first, *rest: call("reshape", x, tuple(map(operator.index, spread((first, *rest))))),
    "where": lambda condition, a, b: call("where", condition, *_weak(a, b)),
}
# torch takes NumPy's keywords too.
_ALIASES = {"axis": "dim", "keepdims": "keepdim", "split_size_or_sections": "split_size"}

# The names of the leading parameters that have no default, in their order.
_FIRST = ("input", "self", "x", "x1", "a", "A", "tensors")
_OPERANDS = ("condition", *_FIRST, "other", "x2", "y", "exponent", "mat2", "vec", "vec2", "tensor", "B")
# Those that only some functions have. An empty entry admits a function that `_TORCH` lacks.
_MORE_OPERANDS = {
    **dict.fromkeys(("broadcast_to", "expand", "view"), ("size",)),
    **dict.fromkeys(("moveaxis", "movedim"), ("source", "destination")),
    "cholesky_solve": ("input2",),
    "copy": (),
    "fill": ("value",),
    "full_like": ("fill_value",),
    "linalg_matrix_power": ("n",),
    "permute": ("dims",),
    "relu": (),
    "repeat": ("repeats",),
    "reshape": ("shape",),
    "swapaxes": ("axis0", "axis1"),
    "transpose": ("dim0", "dim1"),
}


def by_position(
    name: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """Return a call's arguments, with the operands of a restated function moved out of its keywords."""
    bare = name.removeprefix(".").removesuffix("_")
    known = bare in _TORCH or f".{bare}" in _TORCH or bare in _MORE_OPERANDS
    if not known or (name.startswith(".") and not kwargs.keys().isdisjoint(_FIRST)):  # torch refuses those
        return args, kwargs
    rest = dict(kwargs)
    moved = [rest.pop(each) for each in (*_OPERANDS, *_MORE_OPERANDS.get(bare, ())) if each in rest]
    return (*args, *moved), rest


def spellings() -> list[str]:
    """Return the names that are restated. That of a method that is no function too starts with a dot."""
    return list(_TORCH)


def torch_call(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Call | None:
    """Restate a torch function or tensor method."""
    form = _TORCH.get(name) or _TORCH.get(name.removeprefix("."))
    return restate(form, args, {_ALIASES.get(option, option): value for option, value in kwargs.items()})
