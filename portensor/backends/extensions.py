"""What ops need of the ``linalg`` and ``fft`` extensions, for libraries that lack them."""

import cmath
import math
from collections.abc import Callable
from functools import partial
from typing import Any

from ..base.shapes import some_axes
from ..base.types import Axes
from . import jacobi

# A Fourier transform of up to this length, or of a prime one, is a product with a matrix.
_DIRECT = 32


def _diagonal(xp: Any, x: Any, /, *, offset: int = 0) -> Any:
    x = x[..., min(max(-offset, 0), x.shape[-2]) :, min(max(offset, 0), x.shape[-1]) :]
    size = min(x.shape[-2:])
    return xp.reshape(x[..., :size, :size], (*x.shape[:-2], size * size))[..., :: size + 1]


def _solve(xp: Any, a: Any, b: Any, /) -> Any:
    """Gauss-Jordan elimination with partial pivoting, one column at a time."""
    if b.ndim == 1:
        return _solve(xp, a, b[:, None])[..., 0]
    batch = xp.broadcast_arrays(a[..., :0, :0], b[..., :0, :0])[0].shape[:-2]
    both = xp.concat([xp.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b)], axis=-1)
    rows = xp.iota(a, a.shape[-1])[:, None]
    for j in range(a.shape[-1]):
        pivot = j + xp.argmax(xp.abs(both[..., j:, j : j + 1]), axis=-2, keepdims=True)
        both = xp.gather(both, xp.where(rows == j, pivot, xp.where(rows == pivot, j, rows)), both.ndim - 2)
        row = both[..., j : j + 1, :] / both[..., j : j + 1, j : j + 1]
        both = xp.where(rows == j, row, both - both[..., j : j + 1] * row)
    return both[..., a.shape[-1] :]


def _vector_norm(xp: Any, x: Any, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Any:
    sizes, options = xp.abs(x), {"axis": some_axes(axis, x.shape), "keepdims": keepdims}
    if math.isinf(ord):
        return (xp.max if ord > 0 else xp.min)(sizes, **options)
    if ord == 0:
        return xp.sum(xp.astype(sizes != 0, sizes.dtype), **options)
    return xp.sum(sizes ** float(ord), **options) ** (1 / ord)


def _matrix_norm(xp: Any, x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    """Take any norm but Frobenius's, which `norms.matrix_norm` takes as a vector's."""
    if x.ndim < 2:
        raise ValueError(f"matrix_norm: x must have at least 2 axes, but is {tuple(x.shape)}")
    if ord in (1, -1, math.inf, -math.inf):
        sizes = xp.sum(xp.abs(x), axis=-2 if abs(ord) == 1 else -1)
    elif ord in (2, -2, "nuc"):
        sizes = xp.linalg.svdvals(x)
    else:
        raise ValueError(
            f"matrix_norm: ord must be 'fro', 'nuc', 1, 2, inf or a negative of those, got {ord!r}"
        )
    result = (xp.sum if ord == "nuc" else xp.max if ord > 0 else xp.min)(sizes, axis=-1)
    return xp.reshape(result, (*x.shape[:-2], 1, 1)) if keepdims else result


def _root_of_unity(power: int, size: int) -> complex:
    """Return ``exp(2j * pi * power / size)``, exactly at each quarter turn."""
    quarters, rest = divmod(4 * (power % size), size)
    return cmath.rect(1, math.pi / 2 * rest / size) * (1, 1j, -1, -1j)[quarters]


def _twiddles(xp: Any, like: Any, rows: int, columns: int, size: int, sign: int) -> Any:
    """Return the matrix whose element (j, k) is ``exp(sign * 2j * pi * j * k / size)``."""
    roots = [_root_of_unity(sign * k, size) for k in range(size)]
    table = xp.asarray(roots, dtype=like.dtype, device=getattr(like, "device", None))
    powers = xp.iota(like, rows)[:, None] * xp.iota(like, columns) % size
    return xp.reshape(xp.gather(table, xp.reshape(powers, (-1,)), 0), (rows, columns))


def _cooley_tukey(xp: Any, x: Any, sign: int) -> Any:
    """Transform the last axis without scaling, by splitting its length into two factors."""
    *batch, size = x.shape
    rows = max(factor for factor in range(1, math.isqrt(size) + 1) if size % factor == 0)
    if size <= _DIRECT or rows == 1:
        return xp.matmul(x, _twiddles(xp, x, size, size, size, sign))
    columns = size // rows
    inner = _cooley_tukey(xp, xp.matrix_transpose(xp.reshape(x, (*batch, rows, columns))), sign)
    outer = _cooley_tukey(xp, xp.matrix_transpose(inner * _twiddles(xp, x, columns, rows, size, sign)), sign)
    return xp.reshape(xp.matrix_transpose(outer), x.shape)


def _cut_or_padded(xp: Any, x: Any, size: int) -> Any:
    if size <= x.shape[-1]:
        return x[..., :size]
    return xp.padded(x, (*[(0, 0)] * (x.ndim - 1), (0, size - x.shape[-1])), 0)


def _transform(
    name: str, xp: Any, x: Any, /, *, n: int | None = None, axis: int = -1, norm: str | None = "backward"
) -> Any:
    x = xp.moveaxis(x, axis, -1)
    x = xp.astype(x, xp.complex64 if xp.finfo(x.dtype).bits <= 32 else xp.complex128, copy=False)
    size = n if n is not None else 2 * x.shape[-1] - 2 if name == "irfft" else x.shape[-1]
    if size < 1:
        raise ValueError(f"{name}: n must be positive, got {size}")
    inverse, half = name.startswith("i"), size // 2 + 1
    if name == "irfft":  # The negative frequencies are the conjugates of the positive ones.
        x = _cut_or_padded(xp, x, half)
        x = xp.concat([x, xp.conj(xp.flip(x[..., 1 : (size + 1) // 2], axis=-1))], axis=-1)
    result = _cooley_tukey(xp, _cut_or_padded(xp, x, size), 1 if inverse else -1)
    result = xp.real(result) if name == "irfft" else result[..., :half] if name == "rfft" else result
    if norm == "ortho":
        result = result / math.sqrt(size)
    elif (norm == "forward") != inverse:
        result = result / size
    return xp.moveaxis(result, -1, axis)


#: By extension and name, functions that take the namespace first.
PORTABLE: dict[str, dict[str, Callable[..., Any]]] = {
    "linalg": {
        "diagonal": _diagonal,
        "matrix_norm": _matrix_norm,
        "pinv": jacobi.pinv,
        "solve": _solve,
        "svd": jacobi.svd,
        "vector_norm": _vector_norm,
    },
    "fft": {name: partial(_transform, name) for name in ("fft", "ifft", "rfft", "irfft")},
}
