"""NumPy's spellings."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ...backends.registry import backend_of
from .common import (
    BOTH,
    CUMULATIVE,
    FFTS,
    LINALG,
    Call,
    Form,
    at_least,
    call,
    copied,
    cumulative,
    diagonal_of,
    grids,
    kind_of,
    mean_of,
    positional,
    ranks,
    restate,
    rounded,
    squeezed,
    swapped,
    transposed,
    with_options,
)


def _rounded(x: Any, decimals: int = 0) -> Call | None:
    """NumPy's floats have a decomposition that scales them, and so needs no call of the library."""
    scales = backend_of(x).name == "numpy" and x.dtype in ("float32", "float64") and 0 < abs(decimals) < 23
    return None if scales else rounded(x, decimals)


def _error_function(name: str, x: Any) -> Call | None:
    """NumPy and Dask arrays have a decomposition, which gives SciPy's dtypes."""
    return None if backend_of(x).name in ("numpy", "dask") else call(name, x)


_NUMPY: dict[str, Form] = {
    **BOTH,
    **{f"linalg.{name}": form for name, form in LINALG.items()},
    **{f"fft.{name}": with_options(f"fft.{name}", 1, "n axis norm") for name in FFTS},
    **{f"fft.{name}n": with_options(f"fft.{name}n", 1, "s axes norm") for name in FFTS[:4]},
    **{name: with_options(name, 1, "axis out:_ keepdims") for name in ("all", "any", "max", "min")},
    **{f"fft.{name}": with_options(f"fft.{name}", 1, "axes") for name in ("fftshift", "ifftshift")},
    **{name: with_options(name, 1, "axis out:_ keepdims") for name in ("argmax", "argmin")},
    **{f"a{name}": with_options(name, 1, "axis out:_ keepdims") for name in ("max", "min")},
    **{name: with_options(name, 1, "axis dtype out:_ keepdims") for name in ("prod", "sum")},
    **{name: with_options(name, 1, "axis dtype include_initial") for name in CUMULATIVE},
    **{name: with_options(name, 2, "axis") for name in ("linalg.cross", "linalg.vecdot", "vecdot")},
    **{name: with_options(name, 2, "axes") for name in ("linalg.tensordot", "tensordot")},
    **{name: positional(name, 1) for name in ("linalg.matrix_transpose", "matrix_transpose")},
    **{name: with_options(name, 1, "offset") for name in ("linalg.diagonal", "linalg.trace")},
    **{name: with_options(name, 1, "axis dtype:_ out:_ ddof:correction keepdims") for name in ("std", "var")},
    **{name: positional(name, 2) for name in ("equal", "linalg.matmul", "linalg.outer")},
    **{name: with_options(name, 1, "axis") for name in ("expand_dims", "flip", "stack", "unstack")},
    **{name: with_options(name, 1, "k") for name in ("tril", "triu")},
    **{name: with_options(name, 1, "dtype") for name in ("ones_like", "zeros_like")},
    "append": lambda x, values, axis=None: ("concat", ([x, at_least(1, values)],), {"axis": axis}),
    "around": _rounded,
    "astype": lambda x, dtype, *, copy=True: call("astype", x, dtype, copy=copy),
    "broadcast_arrays": lambda *arrays: call("broadcast_arrays", *arrays),
    "concatenate": lambda arrays, axis=0: ("concat", (arrays,), {"axis": axis}),
    "conjugate": positional("conj", 1),
    "copy": copied,
    "cross": positional("linalg.cross", 2),
    "cumprod": cumulative("cumulative_prod"),
    "cumsum": cumulative("cumulative_sum"),
    "diagonal": diagonal_of,
    "diff": with_options("diff", 1, "n axis prepend append"),
    "flatten": lambda x: call("reshape", x, (-1,), copy=True),
    "invert": positional("bitwise_invert", 1),
    "left_shift": positional("bitwise_left_shift", 2),
    "linalg.matrix_norm": with_options("linalg.matrix_norm", 1, "keepdims ord"),
    "linalg.solve": lambda a, b: (
        call("linalg.solve", a, b) if {kind_of(a), kind_of(b)} <= {"f", "c"} else None
    ),
    "linalg.vector_norm": with_options("linalg.vector_norm", 1, "axis keepdims ord"),
    "mean": mean_of,
    "meshgrid": grids,
    "moveaxis": lambda x, source, destination: call("moveaxis", x, source, destination),
    "power": positional("pow", 2),
    "repeat": lambda x, repeats, axis=None: call("repeat", x, repeats, axis=axis),
    "right_shift": positional("bitwise_right_shift", 2),
    "rint": lambda x: call("round", x) if kind_of(x) in "fc" else None,
    "roll": lambda x, shift, axis=None: call("roll", x, shift, axis=axis),
    "round": _rounded,
    "sign": positional("sign", 1),
    "squeeze": squeezed,
    "swapaxes": lambda x, axis1, axis2: swapped(x, axis1, axis2),
    "take": lambda x, i, axis=None: call("take", x, i, axis=axis) if ranks(i) == {1} else None,
    "take_along_axis": lambda x, i, axis=-1: (
        None if axis is None else call("take_along_axis", x, i, axis=axis)
    ),
    "tile": lambda x, reps: call("tile", x, reps),
    "transpose": transposed,
    **{f"ufunc {name}": partial(_error_function, name) for name in ("erf", "erfc")},
}


def _sorted(x: Any, axis: int | None = -1) -> Call | None:
    return None if axis is None else call("sort", x, axis=axis)


_NUMPY_FUNCTIONS: dict[str, Form] = {
    **_NUMPY,
    "copy": lambda x: None if getattr(x, "scalar", False) else copied(x),  # The method keeps a scalar one.
    "sort": _sorted,
}
NAMES = frozenset(_NUMPY_FUNCTIONS)


def numpy_call(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Call | None:
    """Restate a NumPy function, ufunc or array method. Dask, CuPy and JAX spell them the same way."""
    return restate(_NUMPY.get(name[1:]) if name[:1] == "." else _NUMPY_FUNCTIONS.get(name), args, kwargs)
