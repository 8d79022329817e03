"""NumPy's products, and the forms of its ``linalg`` and ``fft`` functions that the standard lacks."""

from __future__ import annotations

import itertools
import string
from typing import Any

import numpy as np

from ....base.dtypes import KIND
from ....base.shapes import one_axis
from ....primitives.linalg import adjoint
from ...promotion import cast
from ..table import Function
from .operands import Array, Arrays, Raw, array, flat, in_dtype, inexact, option, promoted, require
from .table import OPS, Family

entry = Family("Products")
linalg = Family("Linear algebra")
fft = Family("Fourier transforms")

entry.aliases("matmul linalg.matmul", "x, m", "v, m")
entry.aliases("vecdot linalg.vecdot", "z, v")
entry.aliases("tensordot linalg.tensordot", "t, x", "t, m, axes=(2, 0)")
entry.aliases("linalg.outer", "u, v")
entry.aliases("linalg.cross", "u, x[:, 0]")


@entry("dot .dot", "x, v", "v, v", "x, 2.0", "v, t.mT", "x, t.mT", "v, [1, 2, 3, 4]", "v[:0], v[:0]")
def _dot(xp: Any, a: Array, b: Array, out: None = None) -> Any:
    if not a.ndim or not b.ndim:
        return a * b
    return xp.matmul(a, b) if b.ndim <= 2 else xp.tensordot(a, b, axes=(-1, -2))


@entry("inner", "v, v", "x, t", "s, v")
def _inner(xp: Any, a: Array, b: Array, /) -> Any:
    if not a.ndim or not b.ndim:
        return a * b
    return xp.matmul(a, b) if b.ndim == 1 else xp.tensordot(a, b, axes=(-1, -1))


@entry("vdot", "x, p", "z, x.T")
def _vdot(xp: Any, a: Array, b: Array, /) -> Any:
    return xp.matmul(flat(xp, xp.conj(a) if KIND[a.dtype_name] == "c" else a), flat(xp, b))


@entry("outer", "u, v", "x, [1, 2]", fuses=True)
def _outer(xp: Any, a: Array, b: Array, out: None = None) -> Any:
    return flat(xp, a)[:, None] * flat(xp, b)


@entry("matvec", "t, v", "t, x[:2]")
def _matvec(xp: Any, a: Array, b: Array, /) -> Any:
    require(a.ndim > 1 and b.ndim, "ranks")
    return xp.matmul(a, b[..., None])[..., 0]


@entry("vecmat", "z, m")
def _vecmat(xp: Any, a: Array, b: Array, /) -> Any:
    require(a.ndim and b.ndim > 1, "ranks")
    return xp.matmul((xp.conj(a) if KIND[a.dtype_name] == "c" else a)[..., None, :], b)[..., 0, :]


@entry("kron", "x, m", "np.eye(2), u", "s, v")
def _kron(xp: Any, a: Array, b: Array) -> Any:
    rank = max(a.ndim, b.ndim)
    first, second = ((1,) * (rank - x.ndim) + tuple(x.shape) for x in (a, b))
    a = xp.reshape(a, tuple([n for size in first for n in (size, 1)]))
    b = xp.reshape(b, tuple([n for size in second for n in (1, size)]))
    return xp.reshape(a * b, tuple([m * n for m, n in zip(first, second, strict=True)]))


@entry("cross", "u, x[:, 0]", "x.T, [0, 0, 1]", "x, p, axis=0", "x, u, axisa=0, axisc=0")
def _cross(
    xp: Any, a: Array, b: Array, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Any:
    """Vectors of 3 elements."""
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    require(a.shape[axisa] == b.shape[axisb] == 3, "vectors in the plane")
    return xp.moveaxis(xp.linalg.cross(xp.moveaxis(a, axisa, -1), xp.moveaxis(b, axisb, -1)), -1, axisc)


def _letters(labels: Any) -> str:
    alphabet = string.ascii_uppercase + string.ascii_lowercase
    require(all(each is ... or each >= 0 for each in labels), "labels")
    return "".join(["..." if each is ... else alphabet[each] for each in labels])


@entry(
    "einsum",
    "'ij,jk->ik', x, m",
    "'ii', m",
    "'ii->i', m",
    "'ij->ji', x",
    "'...j,jk,k', t, m, i, optimize=True",
    "x, [0, 1], v, [1], [0]",
    views=lambda first, *rest: len(rest) == 1 or (not isinstance(first, str) and len(rest) == 2),
)
def _einsum(xp: Any, *operands: Raw, optimize: Any = False, dtype: Any = None) -> Any:
    subscripts, *given = operands
    if not isinstance(subscripts, str):
        given, terms = list(operands[: len(operands) // 2 * 2 : 2]), map(_letters, option(operands[1::2]))
        subscripts = ",".join(terms) + (f"->{_letters(option(operands[-1]))}" if len(operands) % 2 else "")
    return OPS["einsum"](subscripts, *promoted(*[in_dtype(array(x), dtype, "safe") for x in given]))


@linalg("linalg.multi_dot", "[x, m, m]", "[u, x, m, v]")
def _multi_dot(xp: Any, arrays: Arrays, *, out: None = None) -> Any:
    if len(arrays) == 2:
        return _dot(xp, *arrays)
    terms = [string.ascii_letters[place : place + 2] for place in range(len(arrays))]
    terms[0], terms[-1] = terms[0][-arrays[0].ndim :], terms[-1][: arrays[-1].ndim]
    require(len(arrays) > 2 and all(x.dtype_name != "bool" for x in arrays), "one array, or booleans")
    require(all(a.shape[-1] == b.shape[0] for a, b in itertools.pairwise(arrays)), "shapes")
    return OPS["einsum"](f"{','.join(terms)}->{terms[0][:-1]}{terms[-1][1:]}", *promoted(*arrays))


linalg.aliases("linalg.det linalg.inv linalg.slogdet linalg.svdvals linalg.trace", "m")
linalg.aliases("linalg.eig linalg.eigvals", "m * (1 + 1j)")
linalg.aliases("linalg.diagonal linalg.matrix_transpose linalg.matrix_norm linalg.vector_norm", "x")
linalg.aliases("linalg.matrix_power", "m, 3")


@linalg("linalg.solve", "m, v", "m, x.T", "m, [1, 2, 3, 4]")
def _solve(xp: Any, a: Array, b: Array) -> Any:
    return xp.linalg.solve(inexact(a), inexact(b))


@linalg("linalg.norm", "x", "v, 1", "x, axis=1, keepdims=True", "t, 'fro', (2, 0)", "t, 1, (0, 1), True")
def _norm(xp: Any, x: Array, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    axes = [one_axis(each, x.shape) for each in axis]
    if len(axes) == 1:
        return xp.linalg.vector_norm(x, axis=axes[0], keepdims=keepdims, ord=2 if ord is None else ord)
    norm = xp.linalg.matrix_norm(xp.moveaxis(inexact(x), axes, (-2, -1)), ord="fro" if ord is None else ord)
    return xp.expand_dims(norm, axis=tuple(axes)) if keepdims else norm


@linalg("linalg.svd", "x, full_matrices=False", "x, compute_uv=False", fixed="hermitian")
def _svd(
    xp: Any, a: Array, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    return xp.linalg.svd(a, full_matrices=full_matrices) if compute_uv else xp.linalg.svdvals(a)


@linalg("linalg.qr", "m", "x.T, mode='r'", "m, 'complete'")
def _qr(xp: Any, a: Array, mode: str = "reduced") -> Any:
    """The mode is "reduced", "complete" or "r"."""
    require(mode in ("reduced", "complete", "r"), "the mode")
    factors = xp.linalg.qr(a, mode="complete" if mode == "complete" else "reduced")
    return factors[1] if mode == "r" else factors


@linalg("linalg.cholesky", "m @ m.T", "m @ m.T, upper=True")
def _cholesky(xp: Any, a: Array, /, *, upper: bool = False) -> Any:
    return adjoint(xp, xp.linalg.cholesky(adjoint(xp, a))) if upper else xp.linalg.cholesky(a)


def _hermitian(name: str) -> Function:
    def function(xp: Any, a: Array, UPLO: str = "L") -> Any:
        require(UPLO in ("L", "U"), "UPLO")
        return getattr(xp.linalg, name)(a if UPLO == "L" else adjoint(xp, a))

    return function


linalg("linalg.eigh", "m + m.T", "m + m.T, 'L'")(_hermitian("eigh"))
linalg("linalg.eigvalsh", "m + m.T", "m + m.T, UPLO='U'")(_hermitian("eigvalsh"))


@linalg("linalg.pinv", "x", "x, rcond=1e-5", fixed="hermitian")
def _pinv(xp: Any, a: Array, rcond: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Any:
    require((rcond is None) != (rtol is None), "tolerances")
    return xp.linalg.pinv(a, rtol=rtol if rcond is None else rcond)


@linalg("linalg.cond", "x", "m, 1")
def _cond(xp: Any, x: Array, p: Any = None) -> Any:
    require(0 not in x.shape, "an empty matrix")
    if p in (None, 2, -2):
        values = xp.linalg.svdvals(x)
        top, bottom = (values[..., -1], values[..., 0]) if p == -2 else (values[..., 0], values[..., -1])
        return xp.where(bottom == 0, np.inf, top / xp.where(bottom == 0, 1, bottom))
    return xp.linalg.matrix_norm(inexact(x), ord=p) * xp.linalg.matrix_norm(xp.linalg.inv(x), ord=p)


@linalg("linalg.lstsq", "m, v", "x.T, m[:, :2], rcond=None", "x.T, v", "x, u, -1")
def _lstsq(xp: Any, a: Array, b: Array, rcond: Any = None) -> Any:
    """A tall matrix must have full rank, as the shape of the residuals depends on that."""
    require(a.ndim == 2 and b.ndim in (1, 2) and 0 not in a.shape and len(a) == len(b), "shapes")
    require(rcond is None or rcond < 1, "the threshold")
    a, b = promoted(inexact(a), inexact(b))
    dtype, wide = a.dtype_name, "complex128" if KIND[a.dtype_name] == "c" else "float64"
    real, a, b = np.finfo(dtype).dtype.name, cast(a, wide), cast(b, wide)  # NumPy solves in double precision.
    # LAPACK takes a threshold that is not positive for the unit of rounding.
    rcond = 2.0**-52 * max(a.shape) if rcond is None else rcond if rcond > 0 else 2.0**-53
    solution, residuals, rank, values = xp.lstsq(a, b if b.ndim == 2 else b[:, None], float(rcond))
    solution = solution if b.ndim == 2 else solution[:, 0]
    if a.shape[0] > a.shape[1]:
        solution = xp.checked(solution, rank == a.shape[1], "lstsq: a lacks full rank; use pt.lstsq(a, b)")
    else:
        residuals = residuals[:0]
    return cast(solution, dtype), cast(residuals, real), cast(rank, "int32"), cast(values, real)


def _planar(name: str) -> Function:
    def function(xp: Any, a: Array, s: Any = None, axes: Any = (-2, -1), norm: Any = None) -> Any:
        return getattr(xp.fft, f"{name}n")(inexact(a), s=s, axes=axes, norm=norm or "backward")

    return function


def _linear(name: str) -> Function:
    def function(xp: Any, a: Array, n: Any = None, axis: int = -1, norm: Any = None) -> Any:
        return getattr(xp.fft, name)(inexact(a), n=n, axis=axis, norm=norm or "backward")

    return function


for _name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    fft(f"fft.{_name}", "x", "x, 6, 0, 'ortho'")(_linear(_name))
for _name in ("fft", "ifft", "rfft", "irfft"):
    fft(f"fft.{_name}2", "x", "t, (4, 2), norm='forward'")(_planar(_name))
    fft.aliases(f"fft.{_name}n", "t * 1.0")
fft.aliases("fft.fftshift fft.ifftshift", "x", "x, axes=0")
