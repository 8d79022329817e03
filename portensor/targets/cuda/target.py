"""The CUDA target."""

from contextlib import AbstractContextManager
from functools import cache
from typing import Any, ClassVar

from ...backends import Backend
from ...backends.gpu import Gpu
from ...compiler.loop_nest import Nest
from ...compiler.target import Target
from .driver import cuda_driver
from .launch import CudaLaunch
from .mapping import Mapping, choose_mapping


class GpuTarget(Target):
    """It runs on the current device and stream of the caller's library, and does not wait for them."""

    executor = "gpu"
    lowerings: ClassVar[dict[Any, Any]] = {}
    # Large enough that launching a tile's kernels takes far less time than running them.
    tile_bytes = 1 << 28

    def __init__(self, backend: Backend, gpu: Gpu) -> None:
        super().__init__(backend)
        self.gpu, self.driver = gpu, gpu.driver() or cuda_driver()
        self.strides, self.address, self.empty = gpu.strides, gpu.address, gpu.empty
        self.product = lambda a, b, shape: backend.xp.matmul(a, b)

    def layout(self, nest: Nest, partial: bool = False) -> Mapping:
        return choose_mapping(nest, partial)

    def lower(self, nest: Nest, layout: Mapping) -> CudaLaunch:
        return CudaLaunch(nest, layout, self.gpu, self.driver)

    def selecting(self, x: Any) -> AbstractContextManager[Any] | None:
        device = self.gpu.device_of(x)
        return None if device == self.gpu.current() else self.gpu.using(device)


gpu_for = cache(GpuTarget)
