"""How generated kernels reach a library's arrays on a GPU, and whether they are used."""

import os
from contextlib import AbstractContextManager
from typing import Any

from ..base.types import Shape

#: They have yet to pass the conformance suite on a real GPU, so they are off unless asked for. This holds for
#: the whole process, since torch runs a backward pass, and Dask its tasks, on threads of their own.
KERNELS = os.environ.get("PORTENSOR_GPU_KERNELS") == "1"


class Gpu:
    """One library's CUDA arrays. Devices go by the driver's numbers."""

    def holds(self, x: Any) -> bool:
        """Whether an array of the library is on a GPU."""
        raise NotImplementedError

    def device_of(self, x: Any) -> int:
        """Return the device of an array."""
        raise NotImplementedError

    def current(self) -> int:
        """Return the device that this thread's new arrays go to."""
        raise NotImplementedError

    def using(self, device: int) -> AbstractContextManager[Any]:
        """Return a context in which a device is the current one."""
        raise NotImplementedError

    def stream(self, device: int) -> int:
        """Return the handle of this thread's current stream on a device."""
        raise NotImplementedError

    def strides(self, x: Any) -> Shape:
        """Return the strides of ``x`` in bytes."""
        raise NotImplementedError

    def address(self, x: Any) -> int:
        """Return the address of the first element of ``x``."""
        raise NotImplementedError

    def empty(self, shape: Shape, dtype: str, strides: Shape) -> Any:
        """Allocate an array on the current device, from the library's own pool."""
        raise NotImplementedError

    def driver(self) -> Any:
        """Return what loads and launches kernels, or None for NVIDIA's driver."""
        return None
