"""NVIDIA's driver, which every CUDA library sits on, so that neither torch nor CuPy needs the other."""

import ctypes
import functools
import sys
import threading
from array import array
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_void_p
from typing import Any, NamedTuple

from .kernel import Spec
from .ptx import ptx_of

_HANDLE = POINTER(c_void_p)
#: The parameters of each function that is used, as cuda.h has them.
SIGNATURES: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuGetErrorString": [c_int, POINTER(c_char_p)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDevicePrimaryCtxRetain": [_HANDLE, c_int],
    "cuCtxGetCurrent": [_HANDLE],
    "cuCtxSetCurrent": [c_void_p],
    "cuModuleLoadData": [_HANDLE, c_char_p],
    "cuModuleGetFunction": [_HANDLE, c_void_p, c_char_p],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p],
}
# The options of a launch, which say where its parameters are, and where their size is.
_BUFFER, _BUFFER_SIZE, _END = 1, 2, 0


class Loaded(NamedTuple):
    """A kernel on one device."""

    function: int | None
    context: int | None
    threads: int


class Driver:
    """Kernels live in each device's primary context, which is the one that CUDA libraries share."""

    def __init__(self, library: Any) -> None:
        self.library = library
        for name, parameters in SIGNATURES.items():
            getattr(library, name).argtypes = parameters
        self._check(library.cuInit(0))
        #: They are never unloaded: that would wait for the device, and a captured graph may still use one.
        self.loaded: dict[tuple[Spec, int], Loaded] = {}
        self.lock = threading.Lock()

    def _check(self, status: int) -> None:
        if status:
            message = c_char_p()
            self.library.cuGetErrorString(status, byref(message))
            raise RuntimeError(
                f"CUDA error {status} in a generated kernel: {(message.value or b'').decode()}"
            )

    def _enter(self, context: int | None) -> None:
        # A new thread has no context until its library first needs one.
        current = c_void_p()
        self._check(self.library.cuCtxGetCurrent(byref(current)))
        if current.value != context:
            self._check(self.library.cuCtxSetCurrent(context))

    def load(self, spec: Spec, device: int) -> Loaded:
        """Compile a kernel for a device, once."""
        with self.lock:
            if (spec, device) not in self.loaded:
                cuda, handle = self.library, c_int()
                context, module, function = c_void_p(), c_void_p(), c_void_p()
                self._check(cuda.cuDeviceGet(byref(handle), device))
                self._check(cuda.cuDevicePrimaryCtxRetain(byref(context), handle))
                self._enter(context.value)
                self._check(cuda.cuModuleLoadData(byref(module), ptx_of(spec).encode()))
                self._check(cuda.cuModuleGetFunction(byref(function), module, b"kernel"))
                self.loaded[spec, device] = Loaded(function.value, context.value, spec.mapping.threads)
            return self.loaded[spec, device]

    def launch(self, kernel: Loaded, blocks: int, parameters: "array[int]", stream: int) -> None:
        """Put a kernel on a stream. The driver copies the parameters, and does not wait."""
        self._enter(kernel.context)
        options = array(
            "q", (_BUFFER, parameters.buffer_info()[0], _BUFFER_SIZE, 0, _END, 8 * len(parameters))
        )
        start = options.buffer_info()[0]
        options[3] = start + 40
        self._check(
            self.library.cuLaunchKernel(
                kernel.function, blocks, 1, 1, kernel.threads, 1, 1, 0, stream, None, start
            )
        )


@functools.cache
def cuda_driver() -> Driver:
    """Open the driver."""
    return Driver(ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"))
