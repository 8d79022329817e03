"""Products, the ``linalg`` extension and the ``fft`` extension."""

import operator
import string
from collections.abc import Sequence
from functools import partial
from typing import Any

from ...base.dtypes import HALVES, KIND
from ...base.shapes import integer, one_axis, some_axes
from ...ir.primitive import PRIMITIVES, Primitive
from ...ir.trace import NotRecordable, concrete
from ...primitives import fft, triangular
from ...primitives.formulas import conj
from ...primitives.linalg import SOLVE
from ...primitives.products import MATMUL, contract
from ..array import TracedArray, apply, lift
from ..namespace import namespace_for
from ..promotion import backend_beside, cast, operands, result_dtype
from ..scope import SEQUENCES
from .table import Function, decomposes


def _promoted(a: Any, b: Any) -> tuple[Any, Any, Any]:
    """Return a namespace, and two arrays in the dtype of their product."""
    a, b = map(lift, operands((a, b)))
    backend = backend_beside([a, b])
    dtype = a.dtype_name if a.dtype_name == b.dtype_name else result_dtype(backend.xp.multiply, (a, b))
    return namespace_for(backend), cast(a, dtype), cast(b, dtype)


@decomposes("matmul linalg.matmul")
def _matmul(host: Function, a: Any, b: Any, /) -> Any:
    a, b = map(lift, operands((a, b)))
    if not a.shape or not b.shape:
        raise NotRecordable("a 0-d operand")
    if a.dtype_name != b.dtype_name and a.backend.autocasting():
        _, a, b = _promoted(a, b)
    dtype = result_dtype(host, (a, b))
    return apply(MATMUL, (cast(a, dtype), cast(b, dtype)), dtype)


@decomposes("tensordot linalg.tensordot", fuses=False, array=True)
def _tensordot(host: Function, a: Any, b: Any, /, axes: Any = 2) -> Any:
    xp, a, b = _promoted(a, b)
    pairs = axes if isinstance(axes, SEQUENCES) else (list(range(-axes, 0)), list(range(axes)))
    ours, theirs = (
        [one_axis(axis, x.shape) for axis in (each if isinstance(each, SEQUENCES) else [each])]
        for x, each in zip((a, b), pairs, strict=True)
    )
    if [a.shape[axis] for axis in ours] != [b.shape[axis] for axis in theirs]:
        raise NotRecordable("shapes")
    first, second = string.ascii_letters[: a.ndim], list(string.ascii_letters[a.ndim : a.ndim + b.ndim])
    for mine, its in zip(ours, theirs, strict=True):
        second[its] = first[mine]
    letters = first + "".join(second)
    labels = first, "".join(second), "".join(each for each in letters if letters.count(each) == 1)
    return xp.contract(a, b, labels) if backend_beside([a, b]).lazy else contract(xp, a, b, labels)


@decomposes("vecdot linalg.vecdot", fuses=False)
def _vecdot(host: Function, a: Any, b: Any, /, *, axis: int = -1) -> Any:
    xp, a, b = _promoted(a, b)
    a, b = xp.moveaxis(a, axis, -1), xp.moveaxis(b, axis, -1)
    if a.shape[-1] != b.shape[-1]:
        raise NotRecordable("shapes")
    return xp.sum(conj(xp, a) * b, axis=-1, dtype=a.dtype)


@decomposes("linalg.outer")
def _outer(host: Function, a: Any, b: Any, /) -> Any:
    _, a, b = _promoted(a, b)
    if a.ndim != 1 or b.ndim != 1:
        raise NotRecordable("ranks")
    return a[:, None] * b


@decomposes("linalg.cross", fuses=False)
def _cross(host: Function, a: Any, b: Any, /, *, axis: int = -1) -> Any:
    xp, a, b = _promoted(a, b)
    a, b = xp.moveaxis(a, axis, -1), xp.moveaxis(b, axis, -1)
    if a.shape[-1] != 3 or b.shape[-1] != 3:
        raise NotRecordable("shapes")
    turned = a * xp.roll(b, -1, axis=-1) - xp.roll(a, -1, axis=-1) * b
    return xp.moveaxis(xp.roll(turned, -1, axis=-1), -1, axis)


@decomposes("linalg.trace", fuses=False)
def _trace(host: Function, x: Any, /, *, offset: int = 0, dtype: Any = None) -> Any:
    xp = namespace_for(x.backend)
    return xp.sum(xp.linalg.diagonal(x, offset=offset), axis=-1, dtype=dtype)


@decomposes("linalg.matrix_power", fuses=False, views=True)
def _matrix_power(host: Function, x: Any, n: int, /) -> Any:
    xp = namespace_for(x.backend)
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise NotRecordable("shape")
    result, square = None, xp.linalg.inv(x) if (n := integer(n, "n")) < 0 else x
    for place, bit in enumerate(reversed(f"{abs(n):b}")):
        square = xp.matmul(square, square) if place else square
        if bit == "1":
            result = square if result is None else xp.matmul(result, square)
    if result is None:
        return xp.zeros_like(x) + xp.eye(x.shape[-1], dtype=x.dtype, device=x.device)
    return xp.astype(x, x.dtype) if result is x else result


@decomposes("linalg.solve", fuses=False)
def _solve(host: Function, a: Any, b: Any, /) -> Any:
    xp, a, b = _promoted(a, b)
    if a.ndim < 2 or not b.ndim:
        raise NotRecordable("ranks")
    if b.ndim == 1:
        return _solve(host, a, b[:, None])[..., 0]
    # torch reads a right side with one axis fewer as a stack of vectors.
    return apply(SOLVE, (a, xp.reshape(b, (*[1] * (a.ndim - b.ndim), *b.shape))), "")


def _of_system(function: Function, host: Function, a: Any, b: Any, /, *options: bool) -> Any:
    xp, a, b = _promoted(a, b)
    return function(xp, a, b, *options)


for _function in (triangular.cho_solve, triangular.divided_on_the_right):
    decomposes(_function.__name__, fuses=False)(partial(_of_system, _function))


@decomposes("linalg.eigvals", fuses=False)
def _eigvals(host: Function, x: Any, /) -> Any:
    return namespace_for(x.backend).linalg.eig(x)[0]  # A second factorisation might give another order.


def _of_matrices(primitive: Primitive, host: Function, x: Any, /, **options: Any) -> Any:
    params = [options.pop(name, None) for name in primitive.signature.partition(";")[2].split()]
    if options or x.ndim < 2 or (primitive.name == "linalg.qr" and params == ["r"]):
        raise NotRecordable("options")
    if primitive.name == "linalg.diagonal":
        params = [0 if params[0] is None else operator.index(params[0])]
    # The only array among them is pinv's rtol, a threshold, in which the result is piecewise constant.
    params = [concrete(p.value, "rtol", False) if isinstance(p, TracedArray) else p for p in params]
    return apply(primitive, (x,), "", *params)


for _name in "cholesky det diagonal eig eigh eigvalsh inv pinv qr slogdet svd svdvals".split():
    decomposes(f"linalg.{_name}", fuses=False, views=_name == "diagonal")(
        partial(_of_matrices, PRIMITIVES[f"linalg.{_name}"])
    )


# Fourier transforms

_COMPLEX = {"float32": "complex64", "float64": "complex128"}
_REAL = {whole: part for part, whole in _COMPLEX.items()}


def _transform(
    primitive: Primitive, host: Any, x: Any, /, n: int | None = None, axis: int = -1, norm: Any = "backward"
) -> Any:
    axis, norm = one_axis(axis, x.shape), norm or "backward"
    usual = 2 * x.shape[axis] - 2 if primitive is fft.IRFFT else x.shape[axis]
    n = usual if n is None else integer(n, "n")
    x = cast(x, "float32") if x.dtype_name in HALVES and x.backend.name == "numpy" else x
    whole = _COMPLEX.get(x.dtype_name, x.dtype_name)
    real = primitive is fft.RFFT
    if whole not in _REAL or (real and KIND[x.dtype_name] == "c") or n < 1 or norm not in fft.OPPOSITE:
        raise NotRecordable("options")
    dtype = _REAL[whole] if primitive is fft.IRFFT else whole
    return apply(primitive, (x if real else cast(x, whole),), dtype, n, axis, norm)


def _along_several(
    primitive: Primitive, host: Any, x: Any, /, s: Any = None, axes: Any = None, norm: Any = "backward"
) -> Any:
    axes = list(range(-len(s or x.shape), 0) if axes is None else axes)
    sizes = [None if n == -1 else n for n in s or [None] * len(axes)]
    if s is not None and s[-1] == -1:
        sizes[-1] = x.shape[axes[-1]]
    rest = fft.FFT if primitive in (fft.FFT, fft.RFFT) else fft.IFFT
    steps = list(zip([*[rest] * (len(axes) - 1), primitive], sizes, axes, strict=True))
    for step, n, axis in steps if primitive is fft.IRFFT else reversed(steps):
        x = _transform(step, host, x, n, axis, norm)
    return x


for _primitive in fft.TRANSFORMS:
    decomposes(_primitive.name)(partial(_transform, _primitive))
    decomposes(f"{_primitive.name}n", fuses=False)(partial(_along_several, _primitive))


@decomposes("fft.hfft", fuses=False)
def _hfft(host: Any, x: Any, /, n: int | None = None, axis: int = -1, norm: Any = "backward") -> Any:
    return _transform(
        fft.IRFFT, host, conj(namespace_for(x.backend), x), n, axis, fft.OPPOSITE[norm or "backward"]
    )


@decomposes("fft.ihfft", fuses=False)
def _ihfft(host: Any, x: Any, /, n: int | None = None, axis: int = -1, norm: Any = "backward") -> Any:
    half = _transform(fft.RFFT, host, x, n, axis, fft.OPPOSITE[norm or "backward"])
    return namespace_for(x.backend).conj(half)


def _shifted(sign: int, host: Any, x: Any, /, axes: Sequence[int] | None = None) -> Any:
    axes = some_axes(axes, x.shape)
    return namespace_for(x.backend).roll(x, tuple([sign * (x.shape[axis] // 2) for axis in axes]), axis=axes)


decomposes("fft.fftshift", fuses=False)(partial(_shifted, 1))
decomposes("fft.ifftshift", fuses=False)(partial(_shifted, -1))
