"""The Fourier transforms along one axis and the real part, with the rules that record them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ..backends import Backend, Shape
from ..backends.gathering import resized
from ..backends.shapes import integer, one_axis
from .indexed import on_host, whole_along
from .primitives import Primitive, define
from .rules import RULES
from .trace import NotRecordable, Traced
from .trace import PrimitiveTrace as Trace

_REAL = {"complex64": "float32", "complex128": "float64"}
#: For each transform, the dtypes that it is recorded for, with those of its results.
_DTYPES = {
    "fft.fft": {name: name for name in _REAL},
    "fft.ifft": {name: name for name in _REAL},
    "fft.rfft": {part: name for name, part in _REAL.items()},
    "fft.irfft": _REAL,
}


def _transform(name: str) -> Primitive:
    def shape(shapes: Sequence[Shape], n: int, axis: int, norm: str) -> Shape:
        return resized(shapes[0], axis, n // 2 + 1 if name == "fft.rfft" else n)

    def run(backend: Backend, args: Sequence[Any], dtype: str, n: int, axis: int, norm: str) -> Any:
        return backend.function(name)(args[0], n=n, axis=axis, norm=norm)

    return define(
        name,
        "other",
        shape,
        run,
        lambda shapes, result, n, axis, norm: [whole_along(shapes[0], axis, len(result))],
    )


TRANSFORMS = FFT, IFFT, RFFT, IRFFT = tuple(map(_transform, _DTYPES))
REAL = define("real", "view", lambda shapes: shapes[0], on_host("real"))


def _transformed(
    primitive: Primitive,
    trace: Trace,
    host: Any,
    x: Any,
    /,
    *,
    n: int | None = None,
    axis: int = -1,
    norm: str = "backward",
) -> Traced:
    x = trace.lift(x)
    axis, dtype = one_axis(axis, x.shape), _DTYPES[primitive.name].get(x.dtype_name)
    usual = 2 * x.shape[axis] - 2 if primitive.name == "fft.irfft" else x.shape[axis]
    n = usual if n is None else integer(n, "n")
    if dtype is None or n < 1 or 0 in x.shape or norm not in ("backward", "ortho", "forward"):
        raise NotRecordable
    return trace.apply(primitive, (x,), dtype, n, axis, norm)


def _real(trace: Trace, host: Any, x: Any, /) -> Traced:
    lifted = trace.lift(x)
    if lifted.dtype_name not in _REAL or not lifted.shape:
        raise NotRecordable
    return trace.apply(REAL, (lifted,), _REAL[lifted.dtype_name])


RULES.update({each.name: partial(_transformed, each) for each in TRANSFORMS}, real=_real)
