"""CuPy."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, ClassVar

import array_api_compat.cupy as compat
import cupy
from cupyx.scipy import special

from ..base.types import Shape
from .base import Backend, Executor, check_distinct_elements
from .clipping import clip
from .gpu import KERNELS, Gpu
from .numpy import window_layout
from .numpy_dtypes import own_dtypes

_CREATORS = "arange empty empty_like eye full full_like linspace ones ones_like zeros zeros_like".split()


def _windows(x: Any, *geometry: int) -> Any:
    return cupy.lib.stride_tricks.as_strided(x, *window_layout(x, *geometry))


def _on_device(create: Callable[..., Any], *args: Any, device: Any = None, **options: Any) -> Any:
    # array-api-compat ignores the device, and CuPy uses the current one.
    if device is None and args and isinstance(args[0], cupy.ndarray):
        device = args[0].device
    with cupy.cuda.Device(device):
        return create(*args, **options)


def _remainder(a: Any, b: Any, /) -> Any:
    # CuPy's is a - floor(a / b) * b, which is 4 for 1e17 and 3. Its fmod is exact for floats.
    rest = cupy.fmod(a, b)
    if rest.dtype.kind != "f":
        return cupy.remainder(a, b)
    opposed = (rest != 0) & ((rest < 0) != (b < 0))
    return cupy.copysign(cupy.where(opposed, rest + b, rest), b)


def _keeping_dtype(function: Callable[[Any], Any], x: Any, /) -> Any:
    # cupyx widens float16 to float64.
    return function(x).astype(x.dtype) if x.dtype == cupy.float16 else function(x)


class CuPy(Backend):
    """CuPy arrays."""

    sorts_nan = True
    natives: ClassVar[dict[str, Any]] = {
        name: partial(_keeping_dtype, getattr(special, name)) for name in ("erf", "erfc")
    }

    def find_dtypes(self) -> dict[str, Any]:
        return own_dtypes()

    def repairs(self) -> dict[str, Any]:
        return super().repairs() | {
            **{name: partial(_on_device, getattr(compat, name)) for name in _CREATORS},
            # array-api-compat's assign through a mask, which waits for the device.
            "clip": partial(clip, compat),
            "sign": cupy.sign,
            "remainder": _remainder,
            "take": self._take,
            "take_along_axis": self._take_along_axis,
            "windows": _windows,
        }

    # CuPy wraps indices that are out of range.

    def _take(self, x: Any, indices: Any, /, *, axis: int | None = None) -> Any:
        return compat.take(
            x, self.xp.check_indices(indices, x.size if axis is None else x.shape[axis]), axis=axis
        )

    def _take_along_axis(self, x: Any, indices: Any, /, *, axis: int = -1) -> Any:
        return compat.take_along_axis(x, self.xp.check_indices(indices, x.shape[axis]), axis=axis)

    def has_float64(self, x: Any) -> bool:
        return True

    def default_dtype(self, kind: str, like: Any) -> str:
        return "int64" if kind == "i" else "float64"

    def selecting(self, x: Any) -> AbstractContextManager[Any] | None:
        return None if x.device.id == cupy.cuda.runtime.getDevice() else cupy.cuda.Device(x.device)

    def asarray(self, value: Any, dtype: str, like: Any) -> Any:
        if isinstance(value, list):
            return super().asarray(value, dtype, like)
        with like.device:  # A copy to the device would wait for it.
            return cupy.full((), value, self.dtypes[dtype])

    def executor(self, arrays: Sequence[Any]) -> Executor:
        if self.gpu is None:
            return None
        usual = all(type(x) is cupy.ndarray and x.dtype in self.names for x in arrays)
        return "gpu" if usual and len(set(map(self.gpu.device_of, arrays))) == 1 else None

    def to_host(self, x: Any) -> Any:
        return x.get()

    def receive(self, x: Any, source: Backend, like: Any) -> Any:
        if source is not self:
            on_gpu = getattr(x, "is_cuda", False)
            x = compat.from_dlpack(x.detach().resolve_conj().resolve_neg()) if on_gpu else source.to_host(x)
        return compat.asarray(x, device=like.device)

    def check_out(self, out: Any) -> None:
        check_distinct_elements(out.shape, out.strides)

    def memory(self, x: Any) -> tuple[int, Shape] | None:
        return x.data.ptr, x.strides

    def is_view(self, x: Any) -> bool:
        return x.base is not None


class CuPyGpu(Gpu):
    def device_of(self, x: Any) -> int:
        return int(x.data.device_id)

    def current(self) -> int:
        return int(cupy.cuda.runtime.getDevice())

    def using(self, device: int) -> Any:
        return cupy.cuda.Device(device)

    def stream(self, device: int) -> int:
        return int(cupy.cuda.get_current_stream(device).ptr)

    def strides(self, x: Any) -> Shape:
        return tuple(x.strides)

    def address(self, x: Any) -> int:
        return int(x.data.ptr)

    def empty(self, shape: Shape, dtype: str, strides: Shape) -> Any:
        kind = BACKEND.dtypes[dtype]
        return cupy.ndarray(shape, kind, cupy.cuda.alloc(math.prod(shape) * kind.itemsize), strides)


BACKEND = CuPy("cupy", compat)
BACKEND.gpu = CuPyGpu() if KERNELS and not cupy.cuda.runtime.is_hip else None
