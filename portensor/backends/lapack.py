"""The routines of NumPy's own BLAS and LAPACK that NumPy has no function for.

SciPy has them, but it is optional, and its copy of BLAS has threads of its own that would fight NumPy's.
Each function here gives None if it cannot take a call, which the portable definition then gets.
"""

import ctypes
import math
import sys
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..base.locks import NO_FORK
from .numpy_internals import address_of

#: How builds of NumPy spell the symbols: the wheels' OpenBLAS, Apple's Accelerate, and the rest.
_SPELLINGS = ("scipy_{}_64_", "scipy_{}_", "{}$NEWLAPACK$ILP64", "{}$NEWLAPACK", "{}_64_", "{}_")
_PREFIXES = {"f": "s", "d": "d", "F": "c", "D": "z"}
#: The arguments of each routine, with the lengths that Fortran passes for its letters.
_ARGUMENTS = {"trsm": 11 + 4, "trsv": 8 + 3, "tpqrt": 12, "getrf": 6}
_LIMIT = 1 << 31
_EXTENSION: Any = getattr(np.linalg, "_umath_linalg", None)
_GELSD = getattr(_EXTENSION, "lstsq", None)
if getattr(_GELSD, "signature", "").replace(" ", "") != "(m,n),(m,nrhs),()->(n,nrhs),(nrhs),(),(p)":
    _GELSD = None


class _Routines(NamedTuple):
    trsm: Callable[..., None]
    trsv: Callable[..., None]
    tpqrt: Callable[..., None]
    getrf: Callable[..., None]
    one: bytes
    #: The dtype of the library's integers.
    integer: Any


@lru_cache(maxsize=256)
def _by_reference(number: int) -> bytes:
    """With the low bytes first, the same bytes serve a library whose integers have 32 bits or 64."""
    return number.to_bytes(8, "little")


@cache
def _routines(char: str) -> _Routines | None:
    """Look a dtype's routines up through the extension that links to them."""
    if char not in _PREFIXES or sys.byteorder != "little" or not hasattr(_EXTENSION, "__file__"):
        return None
    with NO_FORK:  # Loading holds a lock of the dynamic loader.
        try:
            library = ctypes.CDLL(_EXTENSION.__file__)
        except OSError:
            return None
        for spelling in _SPELLINGS:
            found: list[Any] = [
                getattr(library, spelling.format(_PREFIXES[char] + k), None) for k in _ARGUMENTS
            ]
            if None not in found:
                break
        else:
            return None
    for function, count in zip(found, _ARGUMENTS.values(), strict=True):
        function.argtypes, function.restype = [ctypes.c_void_p] * count, None
    one, words, size = np.ones(1, char), np.full(2, -1, np.int64), _by_reference(1)
    found[-1](size, size, address_of(one), size, address_of(words), address_of(words) + 8)
    trsm, trsv, tpqrt, getrf = found
    return _Routines(trsm, trsv, tpqrt, getrf, one.tobytes(), np.int64 if words[0] == 1 else np.int32)


def _addresses(x: Any, stack: tuple[int, ...]) -> Iterable[int]:
    """Return the address of each matrix of ``x``, broadcast to a stack."""
    if not stack:
        return (address_of(x),)
    found = np.full((), address_of(x), np.int64)
    for size, stride in zip(stack, np.broadcast_to(x, (*stack, *x.shape[-2:])).strides, strict=False):
        found = found[..., None] + np.arange(size) * stride
    return found.ravel().tolist()


def _for_blas(a: Any) -> tuple[Any, bool, int]:
    """Return square matrices in a layout that BLAS reads, whether that is by rows, and the leading size."""
    (down, across), item, order = a.strides[-2:], a.itemsize, a.shape[-1]
    lead, rest = divmod(down if across == item else across, item)
    if item in (down, across) and order <= lead < _LIMIT and not rest and a.flags.aligned:
        return a, across == item, lead
    return a.copy(), True, order


def solve_triangular(a: Any, b: Any, lower: bool, unit: bool, /) -> Any:
    """Solve in a copy of ``b``, which keeps its layout. A row-major matrix is its transpose to BLAS."""
    order, columns = b.shape[-2:]
    if (found := _routines(a.dtype.char)) is None or a.dtype != b.dtype or not a.dtype.isnative:
        return None
    if a.shape[-2:] != (order, order) or not 0 < columns < _LIMIT or not order:
        return None
    stack: tuple[int, ...] = ()
    if a.ndim == b.ndim == 2:
        x = b.copy("F" if b.strides[0] == b.itemsize else "C")
    else:
        stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        x = np.broadcast_to(b, (*stack, order, columns)).copy()
    a, by_rows, lead = _for_blas(a)
    side, diagonal = b"L" if lower != by_rows else b"U", b"U" if unit else b"N"
    n, lda, k = _by_reference(order), _by_reference(lead), _by_reference(columns)
    same, other = (b"T", b"N") if by_rows else (b"N", b"T")
    for matrix, right in zip(_addresses(a, stack), _addresses(x, stack), strict=True):
        if columns == 1:
            found.trsv(side, same, diagonal, n, matrix, lda, right, k, 1, 1, 1)
        elif x.strides[-1] == x.itemsize:
            found.trsm(b"R", side, other, diagonal, k, n, found.one, matrix, lda, right, k, 1, 1, 1, 1)
        else:
            found.trsm(b"L", side, same, diagonal, n, k, found.one, matrix, lda, right, n, 1, 1, 1, 1)
    return x


def _transposed_copy(x: Any) -> Any:
    """Copy in bands that stay in the cache. NumPy's own transposition does not."""
    result = np.empty(x.mT.shape, x.dtype)
    for start in range(0, x.shape[-2], 64):
        result[..., start : start + 64] = x[..., start : start + 64, :].mT
    return result


def lu(x: Any, /) -> Any:
    """Factorise real matrices. LAPACK would compare complex pivots by the sums of their parts."""
    *stack, rows, columns = x.shape
    if (found := _routines(x.dtype.char)) is None or x.dtype.kind != "f" or not x.dtype.isnative:
        return None
    if not x.size or max(rows, columns) >= _LIMIT:
        return None
    count, rank, packed = math.prod(stack), min(rows, columns), _transposed_copy(x)
    pivots, status = np.empty((count, rank), found.integer), np.empty(1, np.int64)
    m, n = _by_reference(rows), _by_reference(columns)
    for place, matrix in enumerate(_addresses(packed, tuple(stack))):
        found.getrf(m, n, matrix, m, address_of(pivots) + place * pivots.strides[0], address_of(status))
    # It multiplies by the reciprocal of each pivot, or skips a pivot that has none.
    sizes, least = abs(packed.diagonal(0, -2, -1)), np.finfo(x.dtype).smallest_normal
    if not ((sizes <= 1 / least) & ((sizes >= least) | (sizes == 0))).all():
        return None
    permutation, places = np.zeros((*stack, rows, rows), x.dtype), np.arange(rows)
    for ones, exchanges in zip(permutation.reshape(count, rows, rows), (pivots - 1).tolist(), strict=True):
        order = list(range(rows))
        for k, other in enumerate(exchanges):
            order[k], order[other] = order[other], order[k]
        ones[order, places] = 1
    above, zero = np.tri(columns, rows, dtype=bool).T, x.dtype.type(0)
    lower = np.where(above[:, :rank], zero, packed.mT[..., :rank])
    lower[..., places[:rank], places[:rank]] = 1
    return permutation, lower, np.where(above[:rank], packed.mT[..., :rank, :], zero)


def stacked_triangle(r: Any, rows: Any) -> Any:
    """Return the ``R`` of a triangle with more rows below it. It may be made in place of ``r``."""
    if type(r) is not np.ndarray or (found := _routines(r.dtype.char)) is None or not 0 < len(rows) < _LIMIT:
        return None
    r, rows, size = np.asfortranarray(r), np.array(rows, r.dtype, order="F"), len(r)
    block, status = min(size, 8 if size <= 128 else 32), np.empty(1, np.int64)
    factors, scratch = np.empty((2, block * size), r.dtype)
    m, n, nb = map(_by_reference, (len(rows), size, block))
    operands = address_of(r), n, address_of(rows), m, address_of(factors), nb, address_of(scratch)
    found.tpqrt(m, n, _by_reference(0), nb, *operands, address_of(status))
    return r


def lstsq(a: Any, b: Any, rcond: float, /) -> Any:
    """Call the loop behind ``np.linalg.lstsq``, which takes stacks and single precision too."""
    if _GELSD is None or a.dtype != b.dtype or a.dtype.char not in _PREFIXES or not (a.size and b.size):
        return None
    # It would factorise a shared matrix again for each right side, and takes a threshold of 0 or 1 for eps.
    shared = b.ndim > 2 and a.shape[:-2] != np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if shared or not 1e-30 < rcond < 0.99 or not (np.isfinite(a).all() and np.isfinite(b).all()):
        return None
    x, _, rank, values = _GELSD(a, b, np.asarray(rcond, a.dtype.char.lower()))
    errors = b - a @ x
    return x, np.vecdot(errors.mT, errors.mT).real.copy(), np.asarray(rank, int), values
