"""Linear algebra on NumPy arrays: our routines for small matrices, and LAPACK for large ones.

Each function gives None for a call that the portable definition should take.
"""

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ...backends import lapack
from ...backends.numpy_internals import address_of
from ...base.locks import NO_FORK
from ...base.settings import SETTINGS
from ...base.types import Shape
from ...compiler.compile import can_compile

#: The largest order at which our routines are quicker than LAPACK, or than separate products.
LU_UP_TO, EXPM_UP_TO = 48, 192
# A stack of this many small triangular systems is worth a routine, and this many multiplications are small.
_STACK_FROM, _SMALL = 8, 1 << 12
_REAL = {np.dtype(name): name for name in ("float32", "float64")}
_Routine = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)


def _start() -> None:
    with NO_FORK:
        from . import small_linalg  # noqa: F401


class _Launch(NamedTuple):
    run: Callable[..., int]
    pack: Callable[..., bytes]
    params: bytes
    workspace: int
    owner: Any


@lru_cache(maxsize=256)
def _prepared(name: str, dtype: str, sizes: Shape, options: Shape, *strides: Shape) -> _Launch:
    from .small_linalg import routine_for

    code, workspace = routine_for(name, dtype, *sizes, *options)
    words = [*sizes, *[step for each in strides for step in (0, *each)[-3:]]]
    params, pack = struct.pack(f"{len(words)}q", *words), struct.Struct(f"{1 + len(strides)}Q").pack
    return _Launch(_Routine(code.addresses["routine"]), pack, params, workspace, code)


def _is_native(x: Any) -> bool:
    return x.dtype in _REAL and x.size > 0 and SETTINGS.get().fuse != "never" and can_compile(_start)


def _run(name: str, sizes: Shape, options: Shape, arrays: Sequence[Any]) -> None:
    """Run a routine on inputs and new results, which all have the same leading axes."""
    if arrays[0].ndim > 3:
        arrays = [x.reshape(-1, *x.shape[-2:]) for x in arrays]
    first = arrays[0]
    launch = _prepared(name, _REAL[first.dtype], sizes, options, *[x.strides for x in arrays])
    workspace = np.empty(launch.workspace)
    pointers = launch.pack(address_of(workspace), *map(address_of, arrays))
    launch.run(pointers, launch.params, 0, len(first) if first.ndim == 3 else 1)


def _solve_triangular(a: Any, b: Any, lower: bool, unit: bool, /) -> Any:
    if a.ndim > 2 or b.ndim > 2:
        stack, (order, columns) = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), b.shape[-2:]
        fits = a.dtype == b.dtype and a.shape[-2:] == (order, order) and order * order * columns <= _SMALL
        if fits and math.prod(stack) >= _STACK_FROM and _is_native(b):
            x = np.empty((*stack, order, columns), b.dtype)
            given = np.broadcast_to(a, (*stack, order, order)), np.broadcast_to(b, x.shape)
            _run("solve_triangular", (order, columns), (lower, unit), (*given, x))
            return x
    return lapack.solve_triangular(a, b, lower, unit)


def _lu(x: Any, /) -> Any:
    *stack, rows, columns = x.shape
    if max(rows, columns) > LU_UP_TO or not _is_native(x):
        return lapack.lu(x)
    rank, dtype = min(rows, columns), x.dtype
    factors = tuple(
        [np.empty((*stack, *each), dtype) for each in ((rows, rows), (rows, rank), (rank, columns))]
    )
    _run("lu", (rows, columns), (), (x, *factors))
    return factors


def _expm(a: Any, /) -> Any:
    order = a.shape[-1]
    if a.dtype.kind == "c" and 2 * order <= EXPM_UP_TO and _is_native(a.real):
        # Each number becomes the real 2 by 2 matrix that multiplies as it does.
        blocks = np.empty((*a.shape[:-2], order, 2, order), a.dtype)
        blocks[..., 0, :], blocks[..., 1, :] = a, a * 1j
        real = _expm(blocks.view(a.real.dtype).reshape(*a.shape[:-2], 2 * order, 2 * order))
        return real[..., ::2, :].view(a.dtype).copy()
    if order > EXPM_UP_TO or a.shape[-2] != order or not _is_native(a):
        return None
    _run("expm", (order, order), (), (a, result := np.empty(a.shape, a.dtype)))
    return result


REPAIRS: dict[str, Callable[..., Any]] = {
    "expm": _expm,
    "lstsq": lapack.lstsq,
    "lu": _lu,
    "solve_triangular": _solve_triangular,
}
